"""The time loop for jump trajectories, one in each lane.

Steps are those of any other solve, but a lane cuts its step short where its norm falls to a random
threshold, and goes through the segments at its own pace.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import drawn_dtype, roundoff
from ..errors import Status
from ..linalg import planes
from ..linalg.split import Split, total
from ..linalg.tables import with_slots
from ..methods.base import select
from ..methods.series import Summed, sum_series, value_and_slope
from ..operators.kernel import with_lane
from ..signals import Signal
from .dissipation import Jump
from .jump_tallies import Looks, changing_rates
from .loop import initial_planes
from .problem import Problem, Report, Values
from .rare_jumps import Channels
from .stepping import Cursor, Mode, enter, new_cursor, plan_step
from .verdicts import final_status, spoil

_MOST_ROOT_ITERATIONS = 60


class Record(NamedTuple):
    times: Array  # NaN past the last jump
    channels: Array  # -1 past the last jump
    counts: Array


class Notes(NamedTuple):
    """For the means over trajectories. A part that nothing needs is None."""

    looks: Looks | None
    channels: Channels | None  # in the loop, the `(channels, lanes)` numbers so far
    kicks: Array | None  # `(terms, lanes)`: the most that one jump changed each observable by


class _Walk(NamedTuple):
    segment: Array  # the number of each lane's
    cursor: Cursor
    y: Array  # of norm one
    history: Array
    hazard: Array  # the fall of log ‖y‖² that is left until the next jump
    choice: Array  # a uniform number that picks the next jump's channel
    record: Record
    notes: Notes
    saved: Any


def after_jumps(jumps: Sequence[Jump], y: Array, t: Array) -> list[tuple[Array, Array]]:
    """For each jump, its rate at the lanes' times `t`, and its operator's action on planes."""

    def acted(signal: Signal | None, kernel: Any) -> Split:
        product = with_lane(kernel).act(y)
        return product if signal is None else Split.of(signal(t)).bilinear(product, planes.scale)

    return [
        (
            jnp.maximum(rate(t), 0) if isinstance(rate, Signal) else rate * jnp.ones_like(t),
            planes.collapse(total([acted(s, a._kernel) for s, a in operator._terms])),
        )
        for operator, rate in jumps
    ]


def squared_norm(y: Array) -> Array:
    return planes.sum_over_state(jnp.square(y))


def _draw(keys: Array, count: Array, dtype: Any) -> tuple[Array, Array]:
    def pair(key: Array, count: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(key, count), (2,), drawn_dtype()).astype(dtype)

    waiting, choice = jax.vmap(pair, out_axes=1)(keys, count)
    return -jnp.log1p(-waiting), choice


def _locate(
    summed: Summed, degree: int, hazard: Array, guess: Array, jumps: Array, tol: Array
) -> tuple[Array, Array, Array]:
    """The fraction of the step at which log ‖y‖² has fallen by `hazard`, y there, and the miss.

    It is safeguarded Newton, from the `guess`. Lanes with no jump stay there.
    """

    def probe(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        i, going, s, low, high, _, _ = carry
        y, slope = value_and_slope(summed, degree, s)
        norm = squared_norm(y)
        miss = hazard + jnp.log(norm)
        going &= (jnp.abs(miss) > tol) & (i < _MOST_ROOT_ITERATIONS)
        low, high = jnp.where(miss > 0, s, low), jnp.where(miss > 0, high, s)
        newton = s - miss * norm / (2 * planes.sum_over_state(y * slope))
        better = jnp.where((low < newton) & (newton < high), newton, (low + high) / 2)
        return i + 1, going, jnp.where(going, better, s), low, high, y, miss

    zero = jnp.zeros_like(hazard)
    start = (np.int32(0), jumps, guess, zero, zero + 1)
    _, _, s, _, _, y, miss = lax.while_loop(
        lambda c: c[1].any() | (c[0] == 0), probe, (*start, summed.state, zero)
    )
    return s, y, jnp.where(jumps, jnp.abs(miss), 0)


def _jump(options: list[tuple[Array, Array]], y: Array, choice: Array) -> tuple[Array, Array]:
    """The state after a jump, not normalised, and its channel, which is -1 if none is possible."""
    weights = [rate * squared_norm(acted) for rate, acted in options]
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


def _normalised(y: Array, where: Array) -> Array:
    return planes.scale(jnp.where(where, lax.rsqrt(squared_norm(y)), 1), y)


def unravel(
    problem: Problem, jumps: Sequence[Jump], keys: Array, max_jumps: int
) -> tuple[Values, Report, Record, Notes]:
    """A trajectory for each key. The problem's leaves have one lane, and its method is `Taylor`."""
    lanes, mode, last = len(keys), Mode(), problem.segment_count - 1
    accuracy = jnp.maximum(problem.tol / 10, 32 * roundoff())

    def going(walk: _Walk) -> Array:
        return (walk.segment <= last) & (walk.cursor.status == 0)

    def iterate(walk: _Walk) -> _Walk:
        index, before, y, history, hazard, choice, record, (looks, channels, kicks), saved = walk
        local = problem.at_each(jnp.minimum(index, last))
        start, end, slot, saves = local.segment
        step = plan_step(local, before._replace(done=before.done | (start == end)), mode)
        series, cursor = step.plan.series.where(step.accepted), step.cursor
        summed, degree = sum_series(series, y, history, complete=True), series.expansion.degree
        # Summed again from the history, which is cheaper than adding each term as it comes.
        summed = summed._replace(state=value_and_slope(summed, degree, jnp.ones_like(hazard))[0])

        fall = jnp.where(step.accepted, -jnp.log(squared_norm(summed.state)), 0)
        due = (fall > hazard) & (cursor.status == 0)
        # A lane with no jump samples its rates at a random point of the step.
        guess = jnp.where(due, hazard / fall, choice)
        s, there, miss = _locate(summed, degree, hazard, guess, due, accuracy)
        offset = before.offset + s * (cursor.offset - before.offset)
        options = after_jumps(jumps, there, start + offset)
        landed, channel = _jump(options, there, choice)
        y = _normalised(select(due, landed, summed.state), step.accepted)

        jumped = due & (channel >= 0)
        place = jnp.where(jumped, jnp.minimum(record.counts, max_jumps), max_jumps)
        record = Record(
            with_slots(record.times, place, start + offset),
            with_slots(record.channels, place, channel),
            record.counts + jumped.astype(np.int32),
        )
        drawn = _draw(keys, record.counts, y.dtype)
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
            measured, changes = _measure_jump(problem, _normalised(there, due), y)
            kicks = jnp.maximum(kicks, jnp.where(jumped[None], changes, 0))
            fired = jumped[None] & (np.arange(len(jumps), dtype=np.int32)[:, None] == channel[None])
            channels = Channels(
                channels.due + length[None] * changing_rates(options, there),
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

    y, count = initial_planes(problem, lanes), jnp.zeros(lanes, np.int32)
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
        enter(problem.at(jnp.int32(0)), new_cursor(problem, lanes), mode),
        y,
        problem.method._scratch(problem.generator, y, taped=True),
        *_draw(keys, count, y.dtype),
        Record(jnp.full(rows, np.nan, y.dtype), jnp.full(rows, -1, np.int32), count),
        notes,
        jax.tree.map(
            lambda t: jnp.zeros((t.shape[0] + 1, *t.shape[1:]), t.dtype),
            (*problem.output_types(lanes)[0][1:], tables),
        ),
    )
    walk = lax.while_loop(lambda w: going(w).any(), iterate, walk)

    cursor, (times, channels, count) = walk.cursor, walk.record
    status = final_status(cursor.status, walk.y, cursor.error, problem.tol)
    states, expect, tables = jax.tree.map(lambda table: table[:-1], walk.saved)
    values, error = spoil(status, (Values(walk.y, states, expect), cursor.error))
    report = Report(error, status, cursor.steps, cursor.rejected)
    return (
        values,
        report,
        Record(times[:-1], channels[:-1], count),
        walk.notes._replace(channels=tables),
    )
