"""Derivatives of an evolution, along the strides that it took.

A state of low rank gives its spare basis states no direction, and a derivative may need them: at
zero coupling, all entanglement is in the derivative. So a run that is differentiated is *stirred*
by a generic term, the square root of a rounding in all, which points them where any weak term
would send the state.

A cut discards a part of the derivative too, which can be large where that of the state is not. It
is measured, and a derivative that loses too much is NaN. Reverse mode does not know the change, so
it looks for the one that loses most: see `probes.py`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .._precision import real_dtype, roundoff
from ..engines.status import nan_where_failed
from ..linalg.linear import linear_map
from ..linalg.tables import row, with_row
from ..methods.step import added
from .bonds import stretches
from .contractions import squared_norm
from .gauge import as_a_change_of, only_once, regauged
from .layers import Chain, Cut, after_gates, around_the_cut
from .probes import SAMPLES, generic_start, leaning_to_the_worst, random_cotangents
from .stepping import Report, Strides, gates_in, march
from .task import Task

CHECKPOINTS = 20
# The layers that can be reversed with so many checkpoints, by running each so many more times.
_REACH = np.array(
    [[min(math.comb(s + t, s), 2**30) for t in range(16)] for s in range(CHECKPOINTS + 1)], np.int32
)
# The chain, and the saved states and values.
_State = tuple[Chain, tuple[Array, list[Array]]]
# Stirring gives any change of the gates an effect of about this share of itself, in roots of a
# rounding. The cuts may take all of that from a parameter that has no effect of its own.
_STIRRED = 3.0
# A state, its change, the norm that the cuts took from that change, and the largest that it had.
_Replay = tuple[_State, _State, Array, Array]


class _Run(NamedTuple):
    """A finished run. `layers` is zero if it failed."""

    strides: Strides
    layers: Array
    states: Array
    allowed: Array  # the share of a derivative that the cuts may discard

    def gates(self, task: Task, number: Array) -> tuple[Array, Array]:
        """Those of a layer, and its first site."""
        parts = jnp.asarray(stretches(task.order, 2), real_dtype())
        stride, within = jnp.divmod(number, len(parts))
        taken = jax.tree.map(lambda table: row(table, stride), self.strides)
        return gates_in(task, taken, True, row(parts, within), within % 2), within % 2

    def first_site(self, task: Task, number: Array) -> Array:
        return number % len(stretches(task.order, 2)) % 2

    def layer(self, task: Task, number: Array, chain: Chain) -> tuple[Chain, Cut]:
        return after_gates(chain, *self.gates(task, number))

    def save_after(self, task: Task, number: Array) -> tuple[Array, Array]:
        """The slot that comes next, and whether this layer ends there."""
        stride, within = jnp.divmod(number + 1, len(stretches(task.order, 2)))
        index, shares = (row(table, stride - (within == 0)) for table in self.strides[:2])
        segment = task.at(index)[1]
        return segment.slot, segment.saves & (within == 0) & (shares[1] == 1)

    def snapshot(self, task: Task, slot: Array, tensors: Array) -> tuple[Array, list[Array]]:
        tensors, values = task.snapshot(tensors)
        return as_a_change_of(row(self.states, slot), tensors), values


def _replayed(
    run: _Run,
    task_of: Callable[[list[Array]], Task],
    moving: list[Array],
    changes: list[Array],
    *,
    saving: bool,
) -> tuple[Array, Array]:
    """The flat change of the saves, and a factor that is NaN if the cuts discard too much of it."""

    def layer(number: Array, own: list[Array], state: _State) -> tuple[_State, tuple[Array, Array]]:
        task, (before, saves) = task_of(own), state
        gates, first = run.gates(task, number)
        chain = after_gates(before, gates, first, tangents=True)[0]
        if saving:
            slot, wanted = run.save_after(task, number)
            saves = task.saved(saves, slot, wanted, lambda: run.snapshot(task, slot, chain.tensors))
        return (chain, saves), (around_the_cut(before, chain, gates, first), gates)

    def advance(number: Array, carry: _Replay) -> _Replay:
        state, change, lost, largest = carry
        (state, _), (change, ((whole, kept), of_gates)) = jax.jvp(
            functools.partial(layer, number), (moving, state), (changes, change)
        )
        if task_of(moving).directions is not None:
            lost += jnp.sqrt(squared_norm(whole - kept))
            if not saving:
                lost -= _STIRRED * jnp.sqrt(roundoff() * squared_norm(of_gates))
            largest = jnp.maximum(largest, jnp.sqrt(squared_norm(whole)))
        return state, change, lost, largest

    def start(own: list[Array]) -> _State:
        return task_of(own).first_chain(), task_of(own).blank_saves()

    zero = jnp.zeros((), real_dtype())
    first = (*jax.jvp(start, (moving,), (changes,)), zero, zero)
    _, (_, saves), lost, largest = lax.fori_loop(np.int32(0), run.layers, advance, first)
    return _flat(saves), jnp.where(lost > run.allowed * largest, np.nan, 1)


def _ahead(remaining: Array, free: Array) -> Array:
    """Layers to the next checkpoint, in Griewank's binomial schedule, or all if there is none."""
    reach = jnp.asarray(_REACH)
    passes = jnp.minimum((reach[free + 1] < remaining).sum(), reach.shape[1] - 1)
    ahead = jnp.maximum(remaining - reach[free, passes], 1)
    return jnp.where(free == 0, remaining, ahead).astype(np.int32)


def _pulled(
    run: _Run, task_of: Any, moving: list[Array], of_saves: Any
) -> tuple[list[Array], list[Array] | None]:
    """The gradient, and if bonds are cut those of the random cotangents of `probes.py`.

    Every layer is run by one piece of code, so that its cuts come out the same each time.
    """
    task = task_of(moving)
    first, to_first = jax.vjp(lambda own: task_of(own).first_chain(), moving)
    blank = jax.eval_shape(lambda chain: run.layer(task, run.layers, chain)[1], first)

    def zeros(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tree)

    def through_a_save(slot: Array, chain: Chain) -> Any:
        of_state, of_values = jax.tree.map(lambda table: row(table, slot), of_saves)
        is_kept = task.save_states | (slot == task.time_count - 1)
        pull = jax.vjp(lambda own, x: run.snapshot(task_of(own), slot, x.tensors), moving, chain)[1]
        return pull((jnp.where(is_kept, of_state, 0), of_values))

    def with_random_cotangents(
        number: Array, before: Chain, after: Chain, gates: Array
    ) -> tuple[Chain, Chain, Array]:
        """Those of the chain before and after a layer, and of its gates."""
        site = run.first_site(task, number)
        _, pull = jax.vjp(functools.partial(around_the_cut, first=site), before, after, gates)
        is_lost = np.arange(SAMPLES).reshape(-1, 1, 1, 1) == 0
        on_pairs, on_gates = (draw(number) for draw in draws)
        pulled = jax.vmap(pull)(jnp.stack([on_pairs, jnp.where(is_lost, -on_pairs, 0)], 1))
        # No size counts as less than that whose loss stirring would explain.
        floor = _STIRRED * roundoff() ** 0.5 * run.layers.astype(real_dtype()) / run.allowed
        return *pulled[:2], pulled[2] + jnp.where(is_lost, 0, floor.astype(gates.dtype) * on_gates)

    def through_a_layer(number: Array, passed: tuple[Chain, Chain, Cut], both: Any) -> Any:
        (before, after, cut), (slopes, samples) = passed, both
        slot, wanted = run.save_after(task, number)
        slopes = lax.cond(
            wanted, lambda: added(slopes, through_a_save(slot, after)), lambda: slopes
        )

        def layer(own: list[Array], chain: Chain) -> tuple[Chain, Array]:
            gates, site = run.gates(task_of(own), number)
            return after_gates(chain, gates, site, cut=cut, tangents=True)[0], gates

        (_, gates), pull = jax.vjp(layer, moving, before)
        of_moving, of_chain = pull((slopes[1], jnp.zeros_like(gates)))
        slopes = added(slopes[0], of_moving), of_chain
        if samples is None:
            return slopes, None
        of_before, of_after, of_gates = with_random_cotangents(number, before, after, gates)
        of_moving, of_chain = jax.vmap(pull)((added(samples[1], of_after), of_gates))
        return slopes, (added(samples[0], of_moving), added(of_chain, of_before))

    def visit(carry: Any) -> Any:
        end, depth, starts, stored, slopes = carry
        start, chain = jax.tree.map(lambda table: row(table, depth), (starts, stored))
        stop = start + _ahead(end - start, CHECKPOINTS - 1 - depth)
        passed = lax.fori_loop(
            start,
            stop,
            lambda number, own: (own[1], *run.layer(task, number, own[1])),
            (chain, chain, zeros(blank)),
        )
        arrived = stop == end
        slopes = lax.cond(arrived, lambda: through_a_layer(end - 1, passed, slopes), lambda: slopes)
        starts, stored = jax.tree.map(
            lambda table, x: with_row(table, depth + 1, x), (starts, stored), (stop, passed[1])
        )
        depth += jnp.where(arrived, -(end - 1 == start).astype(np.int32), 1)
        return end - arrived, depth, starts, stored, slopes

    stored = jax.tree.map(lambda x: jnp.broadcast_to(x, (CHECKPOINTS + 1, *x.shape)), first)
    starts = jnp.zeros(CHECKPOINTS + 1, np.int32)
    slopes, samples = zeros((moving, first)), None
    if task.directions is not None:
        samples = jax.tree.map(lambda x: jnp.broadcast_to(x, (SAMPLES, *x.shape)), slopes)
        gates, site = jax.eval_shape(run.gates, task, run.layers)
        pairs = jax.eval_shape(around_the_cut, first, first, gates, site)
        draws = random_cotangents(pairs.shape[1:]), random_cotangents(gates.shape)
    carry = run.layers, np.int32(0), starts, stored, (slopes, samples)
    slopes, samples = lax.while_loop(lambda own: own[0] > 0, visit, carry)[-1]

    def by_the_leaves(slopes: tuple[list[Array], Chain]) -> list[Array]:
        return added(slopes[0], to_first(slopes[1])[0])

    return by_the_leaves(slopes), samples and jax.vmap(by_the_leaves)(samples)


def _probe(
    task: Task,
    apart: Callable[[Task], tuple[Callable[[list[Array]], Task], list[Array]]],
    samples: list[Array],
) -> list[Array]:
    """A change of the leaves that move, from the gradients of the random cotangents by them."""
    directions, dims = task.directions, task.bonds.dims
    assert directions is not None
    task_of, moving = apart(task)

    def change(of_terms: Array, of_sites: Array, others: list[Array]) -> list[Array]:
        # Each number of a signal, and each end of a segment, is a direction of its own.
        whole = task_of(others)
        matrices, means = directions.change(of_terms, dims)
        bonds = dataclasses.replace(whole.bonds, matrices=matrices, means=means)
        initial = generic_start(task.initial, of_sites, dims)
        return apart(dataclasses.replace(whole, bonds=bonds, initial=initial))[1]

    zero = [jnp.zeros(n, real_dtype()) for n in (directions.count, len(dims))]
    pull = jax.vjp(change, *zero, moving)[1]
    return change(*jax.tree.map(leaning_to_the_worst, jax.vmap(pull)(samples)))


def _flat(saves: Any) -> Array:
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(saves)])


@jax.custom_jvp
def evolved(task: Task) -> tuple[Any, Report]:
    return march(task)[:2]


def _evolved_jvp(primals: tuple[Task], tangents: tuple[Task]) -> Any:
    task, changes = only_once(primals[0]), jax.tree.leaves(tangents)
    moves = [not isinstance(x, SymbolicZero) for x in changes]
    structure = jax.tree.structure(task)
    (states, values), report, strides = march(task, for_derivatives=True)
    saves = lax.map(regauged, states), values
    layers = jnp.where(report.status == 0, report.steps // 2 * len(stretches(task.order, 2)), 0)
    shapes, of_saves = [x.shape for x in jax.tree.leaves(saves)], jax.tree.structure(saves)

    def unflat(x: Array) -> Any:
        parts = jnp.split(x, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return jax.tree.unflatten(of_saves, map(jnp.reshape, parts, shapes))

    def apart(task: Task) -> tuple[Any, list[Array]]:
        """The task as a function of the leaves that move, and those."""
        leaves = list(zip(jax.tree.leaves(task), moves, strict=True))

        def task_of(moving: list[Array]) -> Task:
            own = iter(moving)
            return jax.tree.unflatten(structure, [next(own) if m else x for x, m in leaves])

        return task_of, [x for x, m in leaves if m]

    def pushed(known: tuple[_Run, Task], changes: list[Array]) -> Array:
        change, factor = _replayed(known[0], *apart(known[1]), changes, saving=True)
        return factor.astype(change.dtype) * change

    def pulled(known: tuple[_Run, Task], cotangent: Array) -> list[Array]:
        run, task = known
        slopes, samples = _pulled(run, *apart(task), unflat(cotangent))
        if samples is None:
            return slopes
        factor = _replayed(run, *apart(task), _probe(task, apart, samples), saving=False)[1]
        return [factor.astype(x.dtype) * x for x in slopes]

    # What is cut off rises steeply with a parameter, so a derivative always loses more than the
    # state does. A state that misses `tol` has a status that says so.
    is_ok = report.splitting + report.truncation + report.rounding <= task.tol
    known = _Run(strides, layers, saves[0], jnp.where(is_ok, jnp.sqrt(task.tol), np.inf)), task
    # A failed run has no layers to pull back through, and its gradient would be zero.
    moving = nan_where_failed(
        report.status[None], [x[None] for x, m in zip(changes, moves, strict=True) if m]
    )
    change = linear_map(pushed, pulled, known, [x[0] for x in moving])
    return (saves, report), (unflat(change), zero_from_primal(report, symbolic_zeros=True))


evolved.defjvp(_evolved_jvp, symbolic_zeros=True)
