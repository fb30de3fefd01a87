"""Quantum jumps as an event of the time loop, with one trajectory in each lane.

Between jumps the weight of a state falls, and is the chance that none has happened yet. A lane ends
its step early where that reaches a random threshold, and then jumps by a random channel.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..engines.xla.dense_output import StepSeries
from ..engines.xla.events import Event, Events, StepOutcome
from ..engines.xla.loop import Progress, reported
from ..engines.xla.own_pace import walk_at_own_pace
from ..engines.xla.problem import Problem, Report, Values, replace
from ..engines.xla.stepping import Cursor
from ..errors import Status
from ..linalg.tables import with_slots
from ..methods.step import select
from .conditioned import Form
from .counting import Counting, Record
from .draws import uniform
from .jump_tallies import Looks, changing_rates
from .rare_jumps import Channels

_MOST_ROOT_ITERATIONS = 60


class Notes(NamedTuple):
    """For the means over trajectories. A part that nothing needs is None."""

    looks: Looks | None
    channels: Channels | None  # in the loop, the `(channels, lanes)` numbers so far
    kicks: Array | None  # `(terms, lanes)`: the most that one jump changed each observable by


class _Sample(NamedTuple):
    """A time in a step: that of the jump in a lane that is due, and else a random one."""

    is_due: Array
    y: Array  # just before it, not normalised
    options: list[tuple[Array, Array]]  # each channel's rate, and what its jump makes of `y`
    channel: Array  # that of the jump, or -1 if there is none


class Jumps(Event):
    """Finds and makes each lane's jumps, and keeps its state at the weight one."""

    counting: Counting
    keys: Array
    hazard: Array  # the fall of the weight's logarithm that is left until the next jump
    choice: Array  # a uniform number that picks the next jump's channel
    record: Record  # with a spare last row, for the lanes that have nothing to write
    notes: Notes
    measured: tuple[Array, ...]  # the observables after the latest step

    @classmethod
    def starting_from(
        cls,
        problem: Problem,
        counting: Counting,
        keys: Array,
        y: Array,
        starts: Array,
        max_jumps: int,
    ) -> Self:
        lanes = len(keys)
        count, rows = jnp.zeros(lanes, np.int32), (max_jumps + 1, lanes)
        times, channels = jnp.full(rows, np.nan, y.dtype), jnp.full(rows, -1, np.int32)
        notes = Notes(Looks.of(problem.watch, y) if problem.watch else None, None, None)
        if counting.channels and problem.observables:
            none = jnp.zeros((len(counting.channels), lanes), y.dtype)
            kicks = jnp.zeros((len(problem.observables), lanes), y.dtype)
            notes = Notes(notes.looks, Channels(none, none), kicks)
        blank = tuple(
            jnp.zeros(t.shape[1:], t.dtype) for t in problem.output_types(lanes)[0].expect
        )
        record = Record(times, channels, count, starts)
        return cls(counting, keys, *_draw(keys, count), record, notes, blank)

    def after_step(self, local: Problem, outcome: StepOutcome) -> tuple[Self, StepOutcome]:
        assert outcome.series is not None
        form, before, (accepted, _, cursor) = self.counting.form, outcome.before, outcome.verdict
        fall = jnp.where(accepted, -jnp.log(form.weight(outcome.state)), 0)
        is_due = (fall > self.hazard) & (cursor.status == 0)
        # A lane with no jump samples its rates at a random point of the step.
        guess = jnp.where(is_due, self.hazard / fall, self.choice)
        accuracy = jnp.maximum(local.tol / 10, 32 * roundoff())
        s, there, miss = _locate(form, outcome.series, self.hazard, guess, is_due, accuracy)
        offset = before.offset + s * (cursor.offset - before.offset)
        time = local.segment.start + offset
        options = self.counting.after_jumps(there, time)
        landed, channel = _jump(form, options, there, self.choice)
        sample = _Sample(is_due, there, options, jnp.where(is_due, channel, -1))

        is_lost = miss > 10 * accuracy
        cursor = cursor._replace(
            offset=jnp.where(is_due, offset, cursor.offset),
            done=(cursor.done & ~is_due) | is_lost,
            status=jnp.where(is_lost, np.int32(Status.NOT_FINITE), cursor.status),
        )
        y = _normalised(form, select(is_due, landed, outcome.state), accepted)
        outcome = outcome._replace(state=y, verdict=outcome.verdict._replace(cursor=cursor))

        record = _with_jump(self.record, time, sample.channel)
        drawn = _draw(self.keys, record.counts)
        hazard, choice = select(is_due, drawn, (self.hazard - fall, self.choice))
        notes, measured = self._noted(local, outcome, sample)
        waiting = replace(self, hazard=hazard, choice=choice)
        return replace(waiting, record=record, notes=notes, measured=measured), outcome

    def _noted(
        self, local: Problem, outcome: StepOutcome, sample: _Sample
    ) -> tuple[Notes, tuple[Array, ...]]:
        """The notes and the observables, after a step that has been cut short at any jump."""
        form, (looks, channels, kicks), y = self.counting.form, self.notes, outcome.state
        offset, has_jumped = outcome.verdict.cursor.offset, sample.channel >= 0
        length = offset - outcome.before.offset
        if looks is not None and local.watch:
            fraction = (local.segment.start + offset - local.first_time) / local.generator.span
            latest = looks.after(local.watch, y, length, fraction, has_jumped)
            looks = select(~outcome.before.done, latest, looks)
        if channels is None or kicks is None:
            return Notes(looks, None, None), local.measure(y)
        measured, changes = _measure_jump(local, _normalised(form, sample.y, sample.is_due), y)
        kicks = jnp.maximum(kicks, jnp.where(has_jumped[None], changes, 0))
        fired = np.arange(len(sample.options), dtype=np.int32)[:, None] == sample.channel[None]
        channels = Channels(
            channels.due + length[None] * changing_rates(form, sample.options, sample.y),
            channels.made + fired.astype(y.dtype),
        )
        return Notes(looks, channels, kicks), measured


def _draw(keys: Array, count: Array) -> tuple[Array, Array]:
    """The hazard and the choice for the jump after `count` others."""
    return -jnp.log(uniform(keys, 2 * count + 1)), uniform(keys, 2 * count + 2)


def _with_jump(record: Record, time: Array, channel: Array) -> Record:
    """With a further jump in the lanes that have a `channel`. A full record only counts it."""
    has_jumped, spare = channel >= 0, len(record.times) - 1
    place = jnp.where(has_jumped, jnp.minimum(record.counts, spare), spare)
    return record._replace(
        times=with_slots(record.times, place, time),
        channels=with_slots(record.channels, place, channel),
        counts=record.counts + has_jumped.astype(np.int32),
    )


class _Root(NamedTuple):
    """A search for the fraction `s` of a step, which lies between `low` and `high`."""

    iteration: Array
    goes_on: Array
    s: Array
    low: Array
    high: Array
    y: Array
    miss: Array


def _locate(
    form: Form, series: StepSeries, hazard: Array, guess: Array, is_due: Array, tol: Array
) -> tuple[Array, Array, Array]:
    """The fraction of the step at which `hazard` is used up, y there, and the miss.

    It is safeguarded Newton, from the `guess`. Lanes with no jump stay there.
    """

    def improved(root: _Root) -> _Root:
        i, goes_on, s, low, high, _, _ = root
        y, slope = series.at(s)
        weight = form.weight(y)
        miss = hazard + jnp.log(weight)
        goes_on &= (jnp.abs(miss) > tol) & (i < _MOST_ROOT_ITERATIONS)
        low, high = jnp.where(miss > 0, s, low), jnp.where(miss > 0, high, s)
        newton = s - miss * weight / form.slope_of_weight(y, slope)
        better = jnp.where((low < newton) & (newton < high), newton, (low + high) / 2)
        return _Root(i + 1, goes_on, jnp.where(goes_on, better, s), low, high, y, miss)

    zero = jnp.zeros_like(hazard)
    start = _Root(jnp.int32(0), is_due, guess, zero, zero + 1, series.end, zero)
    root = lax.while_loop(lambda own: own.goes_on.any() | (own.iteration == 0), improved, start)
    return root.s, root.y, jnp.where(is_due, jnp.abs(root.miss), 0)


def _jump(
    form: Form, options: list[tuple[Array, Array]], y: Array, choice: Array
) -> tuple[Array, Array]:
    """The state after a jump, not normalised, and its channel, which is -1 if none is possible."""
    weights = [rate * form.weight(acted) for rate, acted in options]
    left, channel = choice * sum(weights), jnp.full(choice.shape, -1, np.int32)
    for k, (weight, (_, acted)) in enumerate(zip(weights, options, strict=True)):
        taken = (weight > 0) & ((left >= 0) | (channel < 0))
        y, channel = select(taken, acted, y), jnp.where(taken, k, channel)
        left -= weight
    return y, channel


def _measure_jump(problem: Problem, before: Array, after: Array) -> tuple[tuple[Array, ...], Array]:
    """The observables `after` a jump, and the `(terms, lanes)` sizes of their changes in it."""
    both = problem.measure(jnp.concatenate([after, before], 2))
    changes = [jnp.abs(x[..., 0, :] - x[..., 1, :]).reshape(-1, x.shape[-1]).sum(0) for x in both]
    return tuple(x[..., :1, :] for x in both), jnp.stack(changes)


def _normalised(form: Form, y: Array, where: Array) -> Array:
    return form.normalised(y, jnp.where(where, form.weight(y), 1))


def unravel(
    problem: Problem, counting: Counting, keys: Array, y: Array, starts: Array, max_jumps: int
) -> tuple[Values, Report, Record, Notes]:
    """A trajectory for each key. `y` holds their initial states, whose numbers are `starts`.

    The problem's leaves have one lane, and its method is `Taylor`.
    """

    def jumps_of(progress: Progress) -> Jumps:
        assert isinstance(progress.events.jumps, Jumps)
        return progress.events.jumps

    def to_save(progress: Progress) -> tuple[Array | None, tuple[Array, ...], Channels | None]:
        jumps = jumps_of(progress)
        return progress.state if problem.save_states else None, jumps.measured, jumps.notes.channels

    events = Events(jumps=Jumps.starting_from(problem, counting, keys, y, starts, max_jumps))
    scratch = problem.method.new_scratch(problem.generator, y, taped=True)
    progress = Progress(Cursor.first(problem, len(keys)), y, scratch, events)
    progress, (states, expect, channels) = walk_at_own_pace(problem, progress, to_save)

    record, notes = jumps_of(progress).record, jumps_of(progress).notes
    return (
        *reported(problem, progress, Values(progress.state, states, expect)),
        record._replace(times=record.times[:-1], channels=record.channels[:-1]),
        notes._replace(channels=channels),
    )
