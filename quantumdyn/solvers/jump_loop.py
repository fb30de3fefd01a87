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
from .loop import initial_planes
from .problem import Problem, Report, Values
from .stepping import Cursor, Mode, enter, new_cursor, plan_step
from .verdicts import final_status, spoil

_MOST_ROOT_ITERATIONS = 60


class Record(NamedTuple):
    times: Array  # NaN past the last jump
    channels: Array  # -1 past the last jump
    counts: Array


class _Walk(NamedTuple):
    segment: Array  # the number of each lane's
    cursor: Cursor
    y: Array  # of norm one
    history: Array
    hazard: Array  # the fall of log ‖y‖² that is left until the next jump
    choice: Array  # a uniform number that picks the next jump's channel
    record: Record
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
    summed: Summed, degree: int, hazard: Array, fall: Array, jumps: Array, tol: Array
) -> tuple[Array, Array, Array]:
    """The fraction of the step at which log ‖y‖² has fallen by `hazard`, y there, and the miss."""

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
    start = (np.int32(0), jumps, jnp.where(jumps, hazard / fall, 1), zero, zero + 1)
    _, _, s, _, _, y, miss = lax.while_loop(
        lambda c: c[1].any(), probe, (*start, summed.state, zero)
    )
    return s, y, jnp.where(jumps, jnp.abs(miss), 0)


def _jump(jumps: Sequence[Jump], y: Array, t: Array, choice: Array) -> tuple[Array, Array]:
    """The state after a jump, not normalised, and its channel, which is -1 if none is possible."""
    options = after_jumps(jumps, y, t)
    weights = [rate * squared_norm(acted) for rate, acted in options]
    left, channel = choice * sum(weights), jnp.full(t.shape, -1, np.int32)
    for k, (weight, (_, acted)) in enumerate(zip(weights, options, strict=True)):
        taken = (weight > 0) & ((left >= 0) | (channel < 0))
        y, channel = select(taken, acted, y), jnp.where(taken, k, channel)
        left -= weight
    return y, channel


def unravel(
    problem: Problem, jumps: Sequence[Jump], keys: Array, max_jumps: int
) -> tuple[Values, Report, Record]:
    """A trajectory for each key. The problem's leaves have one lane, and its method is `Taylor`."""
    lanes, mode, last = len(keys), Mode(), problem.segment_count - 1
    accuracy = jnp.maximum(problem.tol / 10, 32 * roundoff())

    def going(walk: _Walk) -> Array:
        return (walk.segment <= last) & (walk.cursor.status == 0)

    def iterate(walk: _Walk) -> _Walk:
        index, before, y, history, hazard, choice, record, saved = walk
        local = problem.at_each(jnp.minimum(index, last))
        start, end, slot, saves = local.segment
        step = plan_step(local, before._replace(done=before.done | (start == end)), mode)
        series, cursor = step.plan.series.where(step.accepted), step.cursor
        summed, degree = sum_series(series, y, history, complete=True), series.expansion.degree
        # Summed again from the history, which is cheaper than adding each term as it comes.
        summed = summed._replace(state=value_and_slope(summed, degree, jnp.ones_like(hazard))[0])

        fall = jnp.where(step.accepted, -jnp.log(squared_norm(summed.state)), 0)
        due = (fall > hazard) & (cursor.status == 0)
        s, there, miss = _locate(summed, degree, hazard, fall, due, accuracy)
        offset = before.offset + s * (cursor.offset - before.offset)
        there, channel = _jump(jumps, there, start + offset, choice)
        y = select(due, there, summed.state)
        y = planes.scale(jnp.where(step.accepted, lax.rsqrt(squared_norm(y)), 1), y)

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

        # Every table has a spare last row, for the lanes that have nothing to write.
        crossed = cursor.done & going(walk)
        slot = jnp.where(crossed & saves, slot, problem.time_count)
        now = y if problem.save_states else None, problem.measure(y)
        saved = jax.tree.map(lambda table, x: with_slots(table, slot, x), saved, now)
        index += crossed.astype(np.int32)
        finished = (index > last) | (cursor.status != 0)
        cursor = cursor._replace(offset=jnp.where(crossed, 0, cursor.offset), done=finished)
        return _Walk(index, cursor, y, summed.history, hazard, choice, record, saved)

    y, count = initial_planes(problem, lanes), jnp.zeros(lanes, np.int32)
    rows = (max_jumps + 1, lanes)
    walk = _Walk(
        count,
        enter(problem.at(jnp.int32(0)), new_cursor(problem, lanes), mode),
        y,
        problem.method._scratch(problem.generator, y, taped=True),
        *_draw(keys, count, y.dtype),
        Record(jnp.full(rows, np.nan, y.dtype), jnp.full(rows, -1, np.int32), count),
        jax.tree.map(
            lambda t: jnp.zeros((t.shape[0] + 1, *t.shape[1:]), t.dtype),
            tuple(problem.output_types(lanes)[0][1:]),
        ),
    )
    walk = lax.while_loop(lambda w: going(w).any(), iterate, walk)

    cursor, (times, channels, count) = walk.cursor, walk.record
    status = final_status(cursor.status, walk.y, cursor.error, problem.tol)
    values = Values(walk.y, *jax.tree.map(lambda table: table[:-1], walk.saved))
    values, error = spoil(status, (values, cursor.error))
    report = Report(error, status, cursor.steps, cursor.rejected)
    return values, report, Record(times[:-1], channels[:-1], count)
