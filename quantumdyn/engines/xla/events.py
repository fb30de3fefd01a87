"""What happens beside the steps of a solve: saving, watching a truncation, and following gain.

An event is a pytree that holds its own record. The loop carries it along, and lets it cap each
step, and see and change the outcome. The jumps of trajectories are one too, in `trajectories/`.
"""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg import planes
from ...linalg.tables import with_slots
from ...methods import Exponential
from ...methods.step import State, select
from . import gain
from .dense_output import StepSeries
from .problem import Problem, Segment, replace
from .stepping import Cursor, Mode, Verdict


class StepOutcome(NamedTuple):
    """One attempt at a step, after the accepted lanes have moved."""

    before: Cursor
    verdict: Verdict
    state: State
    inside: Array | None = None  # the states at `StatesInside.fractions` of the step
    peaks: Array | None = None  # the watch's highest readings inside a step taken by squaring
    series: StepSeries | None = None  # the state at any time of the step, for `Events.jumps`


class Event(eqx.Module):
    def longest_step(self, local: Problem, cursor: Cursor, state: State) -> Array | float:
        """How long the state may move before this event must see it again."""
        return np.inf

    def after_step(self, local: Problem, outcome: StepOutcome) -> tuple[Self, StepOutcome]:
        """The event with its record brought up to date, and the outcome to go on with."""
        raise NotImplementedError


class FollowingGain(Event):
    """Measures how much a motion with gain amplifies errors, by a further column of the state."""

    amplified: gain.Amplified

    def after_step(self, local: Problem, outcome: StepOutcome) -> tuple[Self, StepOutcome]:
        accepted, error, _ = outcome.verdict
        norms = planes.column_norms(local.initial)
        updated = gain.update(outcome.state, self.amplified, error, norms)
        state, amplified = select(accepted, updated, (outcome.state, self.amplified))
        return replace(self, amplified=amplified), outcome._replace(state=state)


class Watching(Event):
    """Keeps the `(gauges, lanes)` readings of the problem's watch on its truncations."""

    readings: Array

    @classmethod
    def starting_from(cls, problem: Problem, initial: Array) -> Self:
        assert problem.watch is not None
        first = problem.watch.read(initial)
        return cls(problem.watch.updated(0 * first, first, jnp.zeros_like(first[0])))

    def longest_step(self, local: Problem, cursor: Cursor, state: State) -> Array:
        watch = local.watch
        assert watch is not None
        # Looks grow rarer as time passes. `Exponential` is watched from inside its long steps.
        if not isinstance(local.method, Exponential):
            elapsed = cursor.offset
            # An edge of a piecewise-constant H may set off a new motion, so looks start afresh.
            if local.generator.varying or local.segment_count == local.time_count:
                elapsed += local.segment.start - local.first_time
            watch = replace(watch, elapsed=elapsed)
        return watch.longest_unseen(local.generator, *cursor.position(local.segment, Mode()), state)

    def after_step(self, local: Problem, outcome: StepOutcome) -> tuple[Self, StepOutcome]:
        watch, peaks = local.watch, outcome.peaks
        assert watch is not None
        start, end = outcome.before.offset, outcome.verdict.cursor.offset
        if outcome.inside is not None and not watch.paces_a_packet:
            peaks = jax.vmap(watch.read)(outcome.inside).max(0)
            peaks = jnp.where(outcome.verdict.accepted[None], peaks, 0)
        if watch.resolution is not None:  # a potential that moves counts as it is in mid-step
            middle = local.segment.start, (start + end) / 2
            watch = replace(watch, resolution=watch.resolution.at(local.generator, *middle))
        latest = watch.read(local.method.as_planes(local.generator, outcome.state, local.initial))
        latest = latest if peaks is None else jnp.maximum(latest, peaks)
        readings = watch.updated(self.readings, latest, end - start)
        return replace(self, readings=readings), outcome


class StatesInside(Event):
    """Collects the states at save times that steps run across, from the method's dense output.

    The last of the `offsets` is the end of the whole stretch of time.
    """

    offsets: Array  # `(count, lanes)`
    states: Array

    def fractions(self, before: Cursor, after: Cursor) -> Array:
        """Where in a step the save times lie: 0 for an earlier one, and 1 for a later one."""
        ahead, size = self.offsets - before.offset[None], (after.offset - before.offset)[None]
        return jnp.where(ahead < 0, 0, jnp.where(ahead < size, jnp.maximum(ahead, 0) / size, 1))

    def after_step(self, local: Problem, outcome: StepOutcome) -> tuple[Self, StepOutcome]:
        assert outcome.inside is not None
        # A time beyond the step gets the state at its end, which a later step overwrites.
        is_ahead = outcome.verdict.accepted[None] & (self.offsets >= outcome.before.offset[None])
        states = jnp.where(is_ahead[:, None, None, None], outcome.inside, self.states)
        return replace(self, states=states), outcome


class Events(NamedTuple):
    """Those of one solve, in the order in which they see a step."""

    jumps: Event | None = None  # may end a step early, at a time that it finds on the step's series
    inside: StatesInside | None = None
    gain: FollowingGain | None = None
    watch: Watching | None = None

    def longest_step(self, local: Problem, cursor: Cursor, state: State) -> Array:
        longest = jnp.full_like(cursor.offset, np.inf)
        for event in filter(None, self):
            longest = jnp.minimum(longest, event.longest_step(local, cursor, state))
        return longest

    def after_step(self, local: Problem, outcome: StepOutcome) -> tuple["Events", StepOutcome]:
        updated = {}
        for name, event in self._asdict().items():
            if event is not None:
                updated[name], outcome = event.after_step(local, outcome)
        return self._replace(**updated), outcome


class Saves(NamedTuple):
    """The states and the observables, with a row for each save time.

    These tables are written between segments, and so stay out of the loop over steps.
    """

    states: Array | None
    expect: tuple[Array, ...]

    @classmethod
    def blank(cls, problem: Problem, lanes: int) -> "Saves":
        values = problem.output_types(lanes)[0]
        return jax.tree.map(jnp.zeros_like, cls(values.states, values.expect))

    @classmethod
    def row_of(cls, problem: Problem, y: Array) -> "Saves":
        return cls(y if problem.save_states else None, problem.measure(y))

    def after_segment(self, problem: Problem, segment: Segment, y: Array) -> "Saves":
        if not jax.tree.leaves(self):
            return self
        if problem.segment_count == problem.time_count:
            now = self.row_of(problem, y)
        else:
            # What an edge writes is overwritten by the save time that the slot belongs to.
            blank = jax.tree.map(lambda table: jnp.zeros(table.shape[1:], table.dtype), self)
            now = lax.cond(segment.saves.any(), lambda: self.row_of(problem, y), lambda: blank)
        return jax.tree.map(lambda table, x: with_slots(table, segment.slot, x), self, now)
