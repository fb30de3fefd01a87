"""Reverse mode: carry the cotangent back through time, collecting the gradient on the way."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg import planes
from ...linalg.tables import at_slots, with_row
from ...methods.base import select
from ...methods.chebyshev_adjoint import ChebyshevAdjoint
from ...methods.taylor import LARGEST_SQUARED
from ..status import nan_where_failed
from .backward import Replay, Retreat, Stretch, Undo, Unturn, added, can_unturn, with_live_pauli
from .loop import for_derivatives, initial_planes
from .problem import Problem, Values, replace
from .stepping import Mode


def pull_back(
    problem: Problem,
    lanes: int,
    mode: Mode,
    wanted: Sequence[int],
    cotangents: Values,
    final: Array | None,
) -> list[Array]:
    """The cotangents of the `wanted` leaves. `final`, the final state, saves a forward pass."""
    given, structure = jax.tree.flatten(problem)
    tabulated = [problem.tabulated()[i] for i in wanted]
    way: Undo | Replay
    if can_unturn(problem, final):
        way, adapt = Unturn(problem, lanes, mode), with_live_pauli
    elif _suits_chebyshev(problem, mode):
        adapt = functools.partial(replace, method=ChebyshevAdjoint())
        way = Undo(adapt(problem), lanes, mode)
    else:
        series = for_derivatives(problem, lanes)
        way = (Undo if problem.generator.hermitian else Replay)(series, lanes, mode)
        adapt = functools.partial(for_derivatives, lanes=lanes, sizes=series.generator.probe_sizes)

    def segment_at(index: Array) -> Stretch:
        local = jax.tree.leaves(problem.at(index))

        def rebuild(leaves: list[Array]) -> Problem:
            changed = dict(zip(wanted, leaves, strict=True))
            merged = jax.tree.unflatten(structure, [changed.get(i, x) for i, x in enumerate(local)])
            return adapt(merged)

        return Stretch([local[i] for i in wanted], rebuild)

    def take_in_saved(segment: Stretch, retreat: Retreat) -> Retreat:
        """Add the cotangents of what was saved at the segment's end."""
        _, _, slots, saves = segment.rebuild(segment.leaves).segment

        def record(leaves: list[Array], y: Array) -> Any:
            return y if problem.save_states else None, segment.rebuild(leaves).measure(y)

        def add(cotangent: Array, gradient: list[Array]) -> tuple[Array, list[Array]]:
            saved = jax.tree.map(lambda table: at_slots(table, slots), tuple(cotangents[1:]))
            saved = select(saves, saved, jax.tree.map(jnp.zeros_like, saved))
            by_leaves, by_state = jax.vjp(record, segment.leaves, retreat.y)[1](saved)
            return cotangent + by_state, added(gradient, by_leaves)

        if not jax.tree.leaves(cotangents[1:]):
            return retreat
        cotangent, gradient = lax.cond(saves.any(), add, lambda *same: same, *retreat[1:3])
        return retreat._replace(cotangent=cotangent, gradient=gradient)

    def cross_segment(count: Array, retreat: Retreat) -> Retreat:
        index, totals = problem.segment_count - 1 - count, retreat.gradient
        segment = segment_at(index)
        # A table's row gets its own small gradient, lest each step touch the whole table.
        rows = zip(tabulated, segment.leaves, totals, strict=True)
        retreat = retreat._replace(gradient=[jnp.zeros_like(x) if t else g for t, x, g in rows])
        retreat = way.cross(index, segment, take_in_saved(segment, retreat))
        rows = zip(tabulated, totals, retreat.gradient, strict=True)
        return retreat._replace(
            gradient=[with_row(all_, index, g) if t else g for t, all_, g in rows]
        )

    y, scratch, place = way.start(final)
    retreat = Retreat(
        y, cotangents.final, [jnp.zeros_like(given[i]) for i in wanted], scratch, place
    )
    retreat = lax.fori_loop(np.int32(0), np.int32(problem.segment_count), cross_segment, retreat)

    first = segment_at(jnp.int32(0))
    to_leaves = jax.vjp(lambda xs: initial_planes(first.rebuild(xs), lanes), first.leaves)[1]
    # A lane that failed, here or in the solve itself, must not leave a plausible gradient.
    marks = nan_where_failed(way.status(retreat.place), 0 * planes.sum_over_state(y))
    pairs = zip(tabulated, retreat.gradient, *to_leaves(retreat.cotangent), strict=True)
    return [_marked(g if t else g + by_initial, marks) for t, g, by_initial in pairs]


def _suits_chebyshev(problem: Problem, mode: Mode) -> bool:
    """A smaller system takes long steps by squaring, and higher derivatives need more terms."""
    generator = problem.generator
    is_steady = generator.hermitian and not generator.varying
    return is_steady and generator.size > LARGEST_SQUARED and mode.derivatives == 1


def _marked(gradient: Array, marks: Array) -> Array:
    marks = marks.sum(keepdims=True) if gradient.shape[-1] == 1 else marks
    return planes.scale((1 + lax.stop_gradient(marks)).astype(gradient.dtype), gradient)
