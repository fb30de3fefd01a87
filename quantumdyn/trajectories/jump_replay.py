"""Follow jump trajectories again along their records, with first derivatives in both modes.

The *events* of a trajectory are its jumps and the save times. A record has room for `max_jumps`,
but the loop ends with the last event of any trajectory. JAX cannot reverse a loop of unknown
length, so its transpose is written out: the VJPs of the events, from the states before them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .._primitives import varying_alike
from ..engines.xla.primitive import solve
from ..engines.xla.problem import replace
from ..linalg.linear import linear_map
from ..linalg.tables import row, with_row
from ..methods import Taylor
from ..methods.step import Tree, added, select
from ..operators.kernel import with_lane
from ..solvers.arguments import Observables, Options
from ..solvers.marks import covered
from ..solvers.prepare import prepare
from .conditioned import Starts
from .counting import Counting, Record

# The kinds of events beside the jumps, whose kind is the number of their channel.
_SAVE, _NOTHING = -1, -2

# Arrays that go with some leaves of the `Inputs`, by the leaf's number.
ByLeaf = dict[int, Array]


class Inputs(NamedTuple):
    counting: Counting
    starts: Starts
    observables: Observables
    options: Options

    def leaves_like(self, some: ByLeaf) -> ByLeaf:
        leaves = jax.tree.leaves(self)
        return {i: leaves[i] for i in some}

    def with_leaves(self, some: ByLeaf) -> "Inputs":
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, [some.get(i, x) for i, x in enumerate(leaves)])


class Replayed(NamedTuple):
    """What each trajectory shows at the save times. Arrays are `(ntraj, times, ..., 1)`."""

    log_weights: Array  # the logarithm of the probability of its record so far
    measured: list[Array]  # for each term of the observables


class _Replay(NamedTuple):
    """The events in the order of time, with arrays `(events, ntraj)`."""

    inputs: Inputs
    start: Array  # the time of the event before
    end: Array
    kind: Array
    initial: Array  # `(ntraj,)`: which of the initial states
    turns: Array  # how many events the longest trajectory has

    def at(self, some: ByLeaf) -> "_Replay":
        return self._replace(inputs=self.inputs.with_leaves(some))

    def first_state(self) -> Array:
        return self.inputs.counting.form.in_lanes(self.inputs.starts.states, self.initial)

    def event(self, i: Array, y: Array) -> tuple[Array, Array]:
        """The state after event `i`, and its `(quantities, ntraj)` readings.

        Those are the change of the weight's logarithm, and then the observables as real numbers.
        """
        counting, _, observables, options = self.inputs
        form, equation = counting.form, counting.equation(jnp.int32(0))
        start, end, kind = (row(table, i) for table in (self.start, self.end, self.kind))

        @covered
        def drift(y: Array, start: Array, end: Array) -> Array:
            stretch = replace(
                options, times=jnp.stack([start, end]), save_states=False, method=Taylor()
            )
            return solve(prepare(equation, y, (), stretch))[0].final

        y = drifted = jax.vmap(drift, (-1, 0, 0), -1)(y, start, end)
        weight = jnp.ones_like(end)
        for k, (rate, acted) in enumerate(counting.after_jumps(drifted, end)):
            y, weight = select(kind == k, (acted, rate), (y, weight))
        left = form.weight(y)
        y = form.normalised(y, left)
        measured = [x.measure(y) for x in with_lane(form.measured(observables))]
        readings = [x.reshape(-1, len(end)) for x in (jnp.log(weight * left), *measured)]
        return y, jnp.concatenate(readings)

    def run(self) -> tuple[Array, Array]:
        """The readings after each event, and the state before it. Rows past `turns` are zero."""

        def one(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            y, readings, states = carry
            after, latest = self.event(i, y)
            return after, with_row(readings, i, latest), with_row(states, i, y)

        y, rows = self.first_state(), len(self.kind)
        shapes = (rows, 1 + sum(_parts(self.inputs)), y.shape[-1]), (rows, *y.shape)
        start = _varying_alike((y, *(jnp.zeros(shape, y.dtype) for shape in shapes)))
        return lax.fori_loop(np.int32(0), self.turns, one, start)[1:]


def _parts(inputs: Inputs) -> list[int]:
    """How many real numbers each term of the observables has."""
    return [1 if x.real else 2 for x in inputs.counting.form.measured(inputs.observables)]


def _varying_alike(tree: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, varying_alike(leaves))


@custom_vmap
def _largest(counts: Array) -> Array:
    """Over a whole batch too, since a loop of several lengths copies its tables in every turn."""
    return counts.max()


@_largest.def_vmap
def _largest_of_a_batch(size: int, batched: Sequence[bool], counts: Array) -> tuple[Array, bool]:
    return _largest(counts) if size else jnp.zeros((), counts.dtype), False


def replayed(inputs: Inputs, record: Record, changes: ByLeaf) -> tuple[Replayed, Replayed]:
    """The trajectories of this record, and their tangents for these `changes` of the inputs."""
    times, (ntraj, most) = inputs.options.times, record.times.shape
    happened = record.channels >= 0
    moments = jnp.hstack(
        [jnp.tile(times, (ntraj, 1)), jnp.where(happened, record.times, times[-1])]
    )
    kinds = jnp.where(happened, record.channels, _NOTHING)
    kinds = jnp.hstack([jnp.full((ntraj, len(times)), _SAVE, np.int32), kinds])
    # The sort is stable, so the unused places of a record stay behind the last save time.
    order = jnp.argsort(moments, axis=1, stable=True)
    ends, kinds = (jnp.take_along_axis(x, order, 1).T for x in (moments, kinds))
    turns = len(times) + jnp.minimum(_largest(record.counts), most)
    replay = _Replay(inputs, jnp.vstack([ends[:1], ends[:-1]]), ends, kinds, record.starts, turns)
    # Under `shard_map` each device has its own `turns`, so none may wait for another in the loop.
    replay, changes = _varying_alike((replay, changes))
    readings, states = replay.run()

    point = replay.inputs.leaves_like(changes)
    tangent = linear_map(_pushed_forward, _pulled_back, (replay, point, states), changes)
    saves, parts = jnp.argsort(order, axis=1)[:, : len(times)], _parts(inputs)

    def at_saves(readings: Array) -> Replayed:
        readings = readings.at[:, 0].set(jnp.cumsum(readings[:, 0], 0))
        saved = jax.vmap(lambda own, saves: own[saves], (-1, 0))(readings, saves)
        log_weights, *terms = jnp.split(saved, np.cumsum([1, *parts])[:-1], axis=2)
        # They get the shapes that `Observable.measure` gives for one column.
        return Replayed(log_weights, [x if x.shape[2] == 1 else x[..., None] for x in terms])

    return at_saves(readings), at_saves(tangent)


def _pushed_forward(known: tuple[_Replay, ByLeaf, Array], changes: ByLeaf) -> Array:
    replay, point, _ = known
    return jax.jvp(lambda some: replay.at(some).run()[0], (point,), (changes,))[1]


def _pulled_back(known: tuple[_Replay, ByLeaf, Array], by_readings: Array) -> ByLeaf:
    replay, point, states = known

    def undo(done: Array, carry: tuple[Array, ByLeaf]) -> tuple[Array, ByLeaf]:
        (cotangent, gradient), i = carry, replay.turns - 1 - done
        vjp = jax.vjp(lambda some, y: replay.at(some).event(i, y), point, row(states, i))[1]
        more, cotangent = vjp((cotangent, row(by_readings, i)))
        return cotangent, added(gradient, more)

    start = jax.tree.map(jnp.zeros_like, (states[0], point))
    cotangent, gradient = lax.fori_loop(np.int32(0), replay.turns, undo, start)
    by_the_start = jax.vjp(lambda some: replay.at(some).first_state(), point)[1](cotangent)
    return added(gradient, *by_the_start)
