"""Reverse mode: carry the cotangent back through time, and collect the gradient on the way.

At each save time the cotangent takes in those of what was saved there. Between two of them one of
two adjoints carries it, `Reversible` or `Checkpointed`, by the reverse steps of the method.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg import planes
from ...linalg.tables import at_slots, with_row
from ...methods.reverse import Parameters
from ...methods.step import added, select
from ..status import nan_where_failed
from .adjoint_state import Adjoint, AdjointState, ParametrisedSegment, Place
from .checkpointed import Checkpointed
from .derivative_method import adapter, described
from .events import Saves
from .loop import initial_planes
from .problem import Problem, Values
from .reversible import Reversible
from .stepping import Mode


def pull_back(
    problem: Problem,
    lanes: int,
    mode: Mode,
    wanted: Sequence[int],
    cotangents: Values,
    final: Array | None,
) -> Parameters:
    """The cotangents of the `wanted` leaves, given those of the values.

    The `final` state of the solve, if it is known, spares unitary motion a forward pass.
    """
    structure, derivative = jax.tree.structure(problem), described(problem, wanted, mode)
    adapted = adapter(problem, lanes, derivative)
    if problem.method.fixed_step is not None and adapted(problem).method.fixed_step is None:
        final = None  # it may be far from the exact motion, which is what would be undone

    def segment_at(index: Array) -> ParametrisedSegment:
        leaves = jax.tree.leaves(problem.at(index))

        def problem_at(parameters: Parameters) -> Problem:
            changed = dict(zip(wanted, parameters, strict=True))
            merged = [changed.get(i, x) for i, x in enumerate(leaves)]
            return adapted(jax.tree.unflatten(structure, merged))

        return ParametrisedSegment([leaves[i] for i in wanted], problem_at, derivative)

    arguments = problem, wanted, segment_at, cotangents, final
    if problem.generator.hermitian:
        return _backward_pass(Reversible(adapted(problem), lanes, mode), *arguments)
    return _backward_pass(Checkpointed(adapted(problem), lanes, mode), *arguments)


def _backward_pass(
    adjoint: Adjoint[Place],
    problem: Problem,
    wanted: Sequence[int],
    segment_at: Callable[[Array], ParametrisedSegment],
    cotangents: Values,
    final: Array | None,
) -> Parameters:
    leaves, by_leaf = jax.tree.leaves(problem), problem.tabulated()
    tabulated = [by_leaf[i] for i in wanted]

    def cross_segment(count: Array, state: AdjointState[Place]) -> AdjointState[Place]:
        index, totals = problem.segment_count - 1 - count, state.gradient
        segment = segment_at(index)
        # A table's row gets a small gradient of its own, lest each step touch the whole table.
        rows = zip(tabulated, segment.parameters, totals, strict=True)
        own = [jnp.zeros_like(x) if is_table else total for is_table, x, total in rows]
        state = _with_saves(segment, cotangents, state._replace(gradient=own))
        state = adjoint.cross(index, segment, state)
        rows = zip(tabulated, totals, state.gradient, strict=True)
        gradient = [with_row(total, index, x) if is_table else x for is_table, total, x in rows]
        return state._replace(gradient=gradient)

    y, scratch, place = adjoint.start(final)
    zeros = [jnp.zeros_like(leaves[i]) for i in wanted]
    state = AdjointState(y, cotangents.final, zeros, scratch, place)
    state = lax.fori_loop(np.int32(0), np.int32(problem.segment_count), cross_segment, state)

    first, lanes = segment_at(jnp.int32(0)), y.shape[-1]
    vjp = jax.vjp(lambda own: initial_planes(first.problem_at(own), lanes), first.parameters)[1]
    rows = zip(tabulated, state.gradient, *vjp(state.cotangent), strict=True)
    gradient = [x if is_table else x + by_initial for is_table, x, by_initial in rows]
    # A lane that failed, here or in the solve itself, must not leave a plausible gradient.
    zero_or_nan = nan_where_failed(adjoint.status(state.place), 0 * planes.sum_over_state(y))
    return [_times(x, 1 + lax.stop_gradient(zero_or_nan)) for x in gradient]


def _with_saves(
    segment: ParametrisedSegment, cotangents: Values, state: AdjointState[Place]
) -> AdjointState[Place]:
    """Add the cotangents of what was saved at the segment's end."""
    of_saves, own = Saves(cotangents.states, cotangents.expect), segment.problem.segment
    if not jax.tree.leaves(of_saves):
        return state

    def saved(parameters: Parameters, y: Array) -> Saves:
        return Saves.row_of(segment.problem_at(parameters), y)

    def add(cotangent: Array, gradient: Parameters) -> tuple[Array, Parameters]:
        of_row = jax.tree.map(lambda table: at_slots(table, own.slot), of_saves)
        of_row = select(own.saves, of_row, jax.tree.map(jnp.zeros_like, of_row))
        by_parameters, by_state = jax.vjp(saved, segment.parameters, state.y)[1](of_row)
        return cotangent + by_state, added(gradient, by_parameters)

    cotangent, gradient = lax.cond(
        own.saves.any(), add, lambda *same: same, state.cotangent, state.gradient
    )
    return state._replace(cotangent=cotangent, gradient=gradient)


def _times(gradient: Array, factors: Array) -> Array:
    """Each lane's gradient times its factor. One that the lanes share gets all the factors."""
    factors = factors.prod(keepdims=True) if gradient.shape[-1] == 1 else factors
    return planes.scale(factors.astype(gradient.dtype), gradient)
