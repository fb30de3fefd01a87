"""The time loop for jump trajectories, one in each lane.

Steps are those of any other solve, but a lane cuts its step short where its weight falls to a
random threshold, and goes through the segments at its own pace.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..engines.status import final_status, nan_where_failed
from ..engines.xla.problem import Problem, Report, Values
from ..engines.xla.stepping import Cursor, Mode, judge, propose
from ..errors import Status
from ..linalg.tables import with_slots
from ..methods.series import Summed, sum_series, value_and_slope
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


class _Walk(NamedTuple):
    segment: Array  # the number of each lane's
    cursor: Cursor
    y: Array  # of weight one
    history: Array
    hazard: Array  # the fall of the weight's logarithm that is left until the next jump
    choice: Array  # a uniform number that picks the next jump's channel
    record: Record
    notes: Notes
    saved: Any


def _draw(keys: Array, count: Array) -> tuple[Array, Array]:
    return -jnp.log(uniform(keys, 2 * count + 1)), uniform(keys, 2 * count + 2)


def _locate(
    form: Form, summed: Summed, degree: int, hazard: Array, guess: Array, jumps: Array, tol: Array
) -> tuple[Array, Array, Array]:
    """The fraction of the step at which `hazard` is used up, y there, and the miss.

    It is safeguarded Newton, from the `guess`. Lanes with no jump stay there.
    """

    def probe(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        i, going, s, low, high, _, _ = carry
        y, slope = value_and_slope(summed, degree, s)
        weight = form.weight(y)
        miss = hazard + jnp.log(weight)
        going &= (jnp.abs(miss) > tol) & (i < _MOST_ROOT_ITERATIONS)
        low, high = jnp.where(miss > 0, s, low), jnp.where(miss > 0, high, s)
        newton = s - miss * weight / form.slope_of_weight(y, slope)
        better = jnp.where((low < newton) & (newton < high), newton, (low + high) / 2)
        return i + 1, going, jnp.where(going, better, s), low, high, y, miss

    zero = jnp.zeros_like(hazard)
    start = (np.int32(0), jumps, guess, zero, zero + 1)
    _, _, s, _, _, y, miss = lax.while_loop(
        lambda c: c[1].any() | (c[0] == 0), probe, (*start, summed.state, zero)
    )
    return s, y, jnp.where(jumps, jnp.abs(miss), 0)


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
    lanes, mode, last = len(keys), Mode(), problem.segment_count - 1
    form, jumps = counting.form, counting.channels
    accuracy = jnp.maximum(problem.tol / 10, 32 * roundoff())

    def going(walk: _Walk) -> Array:
        return (walk.segment <= last) & (walk.cursor.status == 0)

    def iterate(walk: _Walk) -> _Walk:
        index, before, y, history, hazard, choice, record, (looks, channels, kicks), saved = walk
        local = problem.at_each(jnp.minimum(index, last))
        start, end, slot, saves = local.segment
        proposal = propose(local, before._replace(done=before.done | (start == end)), mode)
        attempt = local.method.attempt(*proposal.step_of(local), proposal.goal, None)
        step = judge(local, proposal, attempt)
        series, cursor = attempt.plan.series.where(step.accepted), step.cursor
        summed, degree = sum_series(series, y, history, complete=True), series.expansion.degree
        # Summed again from the history, which is cheaper than adding each term as it comes.
        summed = summed._replace(state=value_and_slope(summed, degree, jnp.ones_like(hazard))[0])

        fall = jnp.where(step.accepted, -jnp.log(form.weight(summed.state)), 0)
        due = (fall > hazard) & (cursor.status == 0)
        # A lane with no jump samples its rates at a random point of the step.
        guess = jnp.where(due, hazard / fall, choice)
        s, there, miss = _locate(form, summed, degree, hazard, guess, due, accuracy)
        offset = before.offset + s * (cursor.offset - before.offset)
        options = counting.after_jumps(there, start + offset)
        landed, channel = _jump(form, options, there, choice)
        y = _normalised(form, select(due, landed, summed.state), step.accepted)

        jumped = due & (channel >= 0)
        place = jnp.where(jumped, jnp.minimum(record.counts, max_jumps), max_jumps)
        record = Record(
            with_slots(record.times, place, start + offset),
            with_slots(record.channels, place, channel),
            record.counts + jumped.astype(np.int32),
            starts,
        )
        drawn = _draw(keys, record.counts)
        hazard, choice = select(due, drawn, (hazard - fall, choice))
        cursor = cursor._replace(
            offset=jnp.where(due, offset, cursor.offset),
            done=cursor.done & ~due,
            status=jnp.where(miss > 10 * accuracy, np.int32(Status.NOT_FINITE), cursor.status),
        )

        length = cursor.offset - before.offset
        if looks is not None and problem.watch:
            fraction = (start + cursor.offset - problem.first_time) / problem.generator.span
            latest = looks.after(problem.watch, y, length, fraction, jumped)
            looks = select(going(walk), latest, looks)
        if channels is None or kicks is None:
            measured = problem.measure(y)
        else:
            measured, changes = _measure_jump(problem, _normalised(form, there, due), y)
            kicks = jnp.maximum(kicks, jnp.where(jumped[None], changes, 0))
            fired = jumped[None] & (np.arange(len(jumps), dtype=np.int32)[:, None] == channel[None])
            channels = Channels(
                channels.due + length[None] * changing_rates(form, options, there),
                channels.made + fired.astype(y.dtype),
            )

        # Every table has a spare last row, for the lanes that have nothing to write.
        crossed = cursor.done & going(walk)
        slot = jnp.where(crossed & saves, slot, problem.time_count)
        now = y if problem.save_states else None, measured, channels
        saved = jax.tree.map(lambda table, x: with_slots(table, slot, x), saved, now)
        index += crossed.astype(np.int32)
        finished = (index > last) | (cursor.status != 0)
        cursor = cursor._replace(offset=jnp.where(crossed, 0, cursor.offset), done=finished)
        notes = Notes(looks, channels, kicks)
        return _Walk(index, cursor, y, summed.history, hazard, choice, record, notes, saved)

    count = jnp.zeros(lanes, np.int32)
    rows = (max_jumps + 1, lanes)
    notes = Notes(Looks.of(problem.watch, y) if problem.watch else None, None, None)
    tables = None
    if jumps and problem.observables:
        none = jnp.zeros((len(jumps), lanes), y.dtype)
        kicks = jnp.zeros((len(problem.observables), lanes), y.dtype)
        notes = Notes(notes.looks, Channels(none, none), kicks)
        tables = Channels(*jnp.zeros((2, problem.time_count, *none.shape), y.dtype))
    walk = _Walk(
        count,
        Cursor.first(problem, lanes).entering(problem.at(jnp.int32(0)).segment, mode),
        y,
        problem.method.new_scratch(problem.generator, y, taped=True),
        *_draw(keys, count),
        Record(jnp.full(rows, np.nan, y.dtype), jnp.full(rows, -1, np.int32), count, starts),
        notes,
        jax.tree.map(
            lambda t: jnp.zeros((t.shape[0] + 1, *t.shape[1:]), t.dtype),
            (*problem.output_types(lanes)[0][1:], tables),
        ),
    )
    walk = lax.while_loop(lambda w: going(w).any(), iterate, walk)

    cursor, (times, channels, count, _) = walk.cursor, walk.record
    status = final_status(cursor.status, walk.y, cursor.error, problem.tol)
    states, expect, tables = jax.tree.map(lambda table: table[:-1], walk.saved)
    values, error = nan_where_failed(status, (Values(walk.y, states, expect), cursor.error))
    report = Report(error, status, cursor.steps, cursor.rejected)
    return (
        values,
        report,
        Record(times[:-1], channels[:-1], count, starts),
        walk.notes._replace(channels=tables),
    )
