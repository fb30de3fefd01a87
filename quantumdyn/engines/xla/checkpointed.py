"""The adjoint of motion with loss or gain, which would amplify errors if it were solved backward.

The forward steps are taken again and visited from the last to the first, from checkpoints. An
*iteration* is one attempt at a step in all lanes, whether or not they accept it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...errors import Status
from ...linalg.tables import row, with_row
from ...methods.step import Scratch
from .adjoint_state import AdjointState, ParametrisedSegment
from .checkpoints import Checkpoints, Store
from .loop import Progress, initial_planes, take_step
from .problem import Problem
from .stepping import Cursor, Mode, Taken, propose

# The checkpoints that are kept, by the most numbers in a state. With 64, 24 or 16 of them, one more
# pass reverses about 2000, 300 or 130 iterations, and two reverse 45,000, 2600 or 800.
_SLOTS = {1 << 12: 64, 1 << 16: 24, np.inf: 16}
# A method that takes a run of steps in each iteration has fewer of those, and keeps this many.
_MOST_SLOTS_FOR_RUNS = 24


class _Snapshot(NamedTuple):
    """The forward pass before an iteration."""

    segment: Array  # its number
    cursor: Cursor
    y: Array


class _Place(NamedTuple):
    """The iteration that was reversed last, and where it began."""

    iteration: Array
    segment: Array
    cursor: Cursor
    store: Store[_Snapshot]
    is_astray: Array  # whether a lane's repeated steps failed to meet


# The forward pass: the iterations so far in all and in each segment, the snapshot after them, the
# checkpoints and the scratch space.
_Forward = tuple[Array, Array, _Snapshot, Store[_Snapshot], Scratch]


class Checkpointed:
    """An `Adjoint` that repeats the forward pass."""

    def __init__(self, problem: Problem, lanes: int, mode: Mode) -> None:
        self.problem, self.lanes, self.mode = problem, lanes, mode
        numbers = problem.generator.numbers * lanes
        slots = next(slots for most, slots in _SLOTS.items() if numbers <= most)
        if problem.method.steps_in_a_run > 1:
            slots = min(slots, _MOST_SLOTS_FOR_RUNS)
        self.checkpoints = Checkpoints(self._iterate, slots)

    def _at_next_step(self, index: Array, cursor: Cursor, y: Array) -> _Snapshot:
        """Move on to the first segment in which some lane has a step to take."""
        last = self.problem.segment_count - 1

        def following(place: tuple[Array, Cursor]) -> tuple[Array, Cursor]:
            index = place[0] + 1
            return index, place[1].entering(self.problem.at(index).segment, self.mode)

        index, cursor = lax.while_loop(
            lambda place: ~place[1].is_unfinished & (place[0] < last), following, (index, cursor)
        )
        return _Snapshot(index, cursor, y)

    def _iterate(self, before: _Snapshot, scratch: Scratch) -> tuple[_Snapshot, Scratch]:
        local = self.problem.at(before.segment)
        after = take_step(local, Progress(before.cursor, before.y, scratch), self.mode)
        return self._at_next_step(before.segment, after.cursor, after.state), after.scratch

    def start(self, final: Array | None) -> tuple[Array, Scratch, _Place]:
        problem, y = self.problem, initial_planes(self.problem, self.lanes)
        first = self._at_next_step(jnp.int32(-1), Cursor.first(problem, self.lanes), y)
        scratch = problem.method.new_scratch(problem.generator, y, taped=True)

        def forward(carry: _Forward) -> _Forward:
            i, counts, now, store, scratch = carry
            counts = with_row(counts, now.segment, row(counts, now.segment) + 1)
            return i + 1, counts, *self.checkpoints.advance(i, now, store, scratch)

        counts = jnp.zeros(problem.segment_count, np.int32)
        start = jnp.int32(0), counts, first, self.checkpoints.new_store(first), scratch
        iterations, self.counts, last, store, scratch = lax.while_loop(
            lambda carry: carry[2].cursor.is_unfinished, forward, start
        )
        self.final_status = last.cursor.status
        # Under a smooth drive the cotangent has a series of its own.
        spare = jax.tree.map(jnp.zeros_like, scratch) if problem.generator.varying else None
        is_astray = jnp.zeros_like(last.cursor.done)
        return (
            last.y,
            (scratch, spare),
            _Place(iterations, last.segment, last.cursor, store, is_astray),
        )

    def cross(
        self, index: Array, segment: ParametrisedSegment, state: AdjointState[_Place]
    ) -> AdjointState[_Place]:
        def step_back(_: Array, state: AdjointState[_Place]) -> AdjointState[_Place]:
            later, (scratch, spare), local = state.place, state.scratch, segment.problem
            iteration = later.iteration - 1
            before, store, scratch = self.checkpoints.rewind(iteration, later.store, scratch)
            taken = _step_between(before.cursor, later.cursor, later.segment != index)
            proposal = propose(local, before.cursor, self.mode, before.y, taken=taken)
            step = local.method.pull_back(
                segment.step(proposal),
                (before.y, state.y),
                state.cotangent,
                (scratch, spare),
                taken.accepted,
            )
            is_astray = (before.segment != index) | ((taken.steps > 0) != taken.accepted)
            is_astray |= later.is_astray | (taken.steps > local.method.steps_in_a_run)
            place = _Place(iteration, before.segment, before.cursor, store, is_astray)
            return state.after(step, place)

        return lax.fori_loop(np.int32(0), row(self.counts, index), step_back, state)

    def status(self, place: _Place) -> Array:
        return jnp.where(place.is_astray, np.int32(Status.NOT_FINITE), self.final_status)


def _step_between(before: Cursor, after: Cursor, in_a_later_segment: Array) -> Taken:
    """Read a step off its two ends. Choosing it again could round to another choice."""
    has_ended = in_a_later_segment | after.done
    has_moved = after.offset != before.offset
    if before.passage is not None and after.passage is not None:
        has_moved |= after.passage.differs_from(before.passage)
    accepted = ~before.done & (has_ended | has_moved)
    steps = after.steps - before.steps
    return Taken(accepted, accepted & has_ended, after.offset, steps, after.passage)
