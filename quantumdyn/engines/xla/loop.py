"""The evolution of kets and density matrices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg import planes, shards
from ...linalg.tables import row, with_slots
from ...methods import Exponential, Taylor
from ...methods.base import select
from ...methods.taylor import probe_sizes
from ..status import final_status, nan_where_failed
from . import gain, long_steps
from .controller import Stepper
from .problem import Problem, Report, Segment, Values, replace
from .stepping import Cursor, Mode, enter, new_cursor, plan_step

FEWEST_SAVES_PASSED = 6
_HOPE = 1.03


class Progress(NamedTuple):
    cursor: Cursor
    state: Any
    scratch: Any
    amplified: gain.Amplified | None = None
    readings: Array | None = None  # those of the watch, so far
    passing: "Passing | None" = None


class Passing(NamedTuple):
    """The save times inside a stretch of segments that steps run across."""

    offsets: Array  # `(count, lanes)`
    states: Array


def for_derivatives(problem: Problem, lanes: int, sizes: Any = None) -> Problem:
    """The same problem for a series method, whose bounds hold for every perturbation too."""
    generator = problem.generator
    if sizes is None:
        sizes = probe_sizes(generator, jnp.broadcast_to(problem.first_time, (lanes,)))
    generator = replace(
        generator,
        constant=tuple(replace(drive, pauli=None) for drive in generator.constant),
        varying=tuple(replace(drive, pauli=None) for drive in generator.varying),
        probe_sizes=sizes,
    )
    method = Taylor() if generator.varying else Exponential()
    return replace(problem, generator=generator, method=method)


def initial_planes(problem: Problem, lanes: int) -> Array:
    return shards.split(jnp.broadcast_to(problem.initial, (*problem.initial.shape[:-1], lanes)))


def take_step(local: Problem, progress: Progress, mode: Mode) -> Progress:
    cursor, state, scratch, amplified, readings, passing = progress
    watch = None if readings is None else local.watch
    step = plan_step(_with_pace(local, cursor) if watch else local, cursor, mode, state=state)
    within = None  # the highest readings inside the step
    if watch and not watch.paces_a_packet and long_steps.may_square(local.method, step.plan, state):
        state, scratch, within = long_steps.advance_watched(
            watch, step.plan, state, scratch, step.accepted
        )
    elif passing is None:
        state, scratch = local.method.advance(step.plan, state, scratch, step.accepted)
    else:
        ahead, size = passing.offsets - cursor.offset[None], step.cursor.offset - cursor.offset
        fractions = jnp.where(ahead < size[None], jnp.maximum(ahead, 0) / size[None], 1)
        fractions = jnp.where(ahead < 0, 0, fractions)
        inside, scratch = local.method.advance_past(
            step.plan, state, scratch, step.accepted, fractions
        )
        # The last offset is the end of the stretch, so its state is the one after the step.
        reached = (step.accepted[None] & (ahead >= 0))[:, None, None, None]
        state = inside[-1]
        passing = passing._replace(states=jnp.where(reached, inside, passing.states))
        if watch and not watch.paces_a_packet:
            within = jnp.where(step.accepted[None], jax.vmap(watch.read)(inside).max(0), 0)
    if amplified is not None:
        updated = gain.update(state, amplified, step.error, planes.column_norms(local.initial))
        state, amplified = select(step.accepted, updated, (state, amplified))
    if watch and readings is not None:
        if watch.resolution is not None:  # a potential that moves counts as it is in mid-step
            middle = (local.segment.start, (cursor.offset + step.cursor.offset) / 2)
            watch = replace(watch, resolution=watch.resolution.at(local.generator, *middle))
        latest = watch.read(local.method._read(local.generator, state, local.initial))
        latest = latest if within is None else jnp.maximum(latest, within)
        readings = watch.updated(readings, latest, step.cursor.offset - cursor.offset)
    return Progress(step.cursor, state, scratch, amplified, readings, passing)


def _with_pace(local: Problem, cursor: Cursor) -> Problem:
    """With the time that has passed, from which the watch caps a method's long steps."""
    assert local.watch is not None
    if isinstance(local.method, Exponential):
        return local  # its long steps are watched from inside
    elapsed = cursor.offset
    # An edge of a piecewise-constant H may set off a new motion, so the looks start afresh.
    if local.generator.varying or local.segment_count == local.time_count:
        elapsed += local.segment.start - local.first_time
    return replace(local, watch=replace(local.watch, elapsed=elapsed))


def take_cheaper_step(local: Problem, progress: Progress, mode: Mode) -> Progress:
    cursor, segment = progress.cursor, local.segment
    left = segment.end - segment.start - cursor.offset
    offer = local.method._stand_in(local.generator, left, cursor.proposal)
    if offer is None:
        return take_step(local, progress, mode)

    def exactly() -> Progress:
        unlimited = progress._replace(cursor=cursor._replace(proposal=left + np.inf))
        after = take_step(replace(local, method=offer[0]), unlimited, mode)
        # The state may turn smoother, so that the method's own steps are worth another try.
        return after._replace(cursor=after.cursor._replace(proposal=_HOPE * cursor.proposal))

    cheaper = (offer[1] | cursor.done).all()
    return lax.cond(cheaper, exactly, lambda: take_step(local, progress, mode))


def unfinished(cursor: Cursor) -> Array:
    return ~cursor.done.all()


def evolve(problem: Problem, lanes: int, mode: Mode) -> tuple[Values, Report]:
    method, generator = problem.method, problem.generator
    initial = start = initial_planes(problem, lanes)
    amplified = None
    if not generator.contracting and not mode.derivatives:
        start, amplified = gain.start(initial)

    def read(state: Any) -> Array:
        return method._read(generator, state, initial)[:, :, : generator.columns]

    stepper = Stepper(
        enter=lambda local, p: p._replace(cursor=enter(local, p.cursor, mode)),
        unfinished=lambda _, p: unfinished(p.cursor),
        step=lambda local, p: take_cheaper_step(local, p, mode),
    )

    def save(saved: Any, segment: Segment, state: Any) -> Any:
        def record() -> Any:
            y = read(state)
            return y if problem.save_states else None, problem.measure(y)

        # What an edge writes is overwritten by the save time that the slot belongs to.
        if problem.segment_count == problem.time_count:
            now = record()
        else:
            blank = jax.tree.map(lambda table: jnp.zeros(table.shape[1:], table.dtype), saved)
            now = lax.cond(segment.saves.any(), record, lambda: blank)
        return jax.tree.map(lambda table, x: with_slots(table, segment.slot, x), saved, now)

    def save_at_the_end(local: Problem, progress: Progress, saved: Any) -> Any:
        return save(saved, local.segment, progress.state) if jax.tree.leaves(saved) else saved

    def cross_stretch(carry: tuple[Array, Progress, Any]) -> tuple[Array, Progress, Any]:
        index, progress, saved = carry
        local, ends, count = problem.stretch(index, width)
        offsets = jnp.broadcast_to(ends - local.segment.start[None], (width, lanes))
        states = jnp.broadcast_to(progress.state, (width, *progress.state.shape))
        progress = stepper.cross(local, progress._replace(passing=Passing(offsets, states)))
        assert progress.passing is not None
        states = progress.passing.states

        def save_one(i: Array, saved: Any) -> Any:
            return save(saved, problem.at(index + i).segment, row(states, i))

        saved = lax.fori_loop(np.int32(0), count, save_one, saved)
        return index + count, progress._replace(passing=None), saved

    width = min(method.saves_in_a_step(generator), problem.time_count)
    passes = width >= FEWEST_SAVES_PASSED and not mode.derivatives
    state, watch = method._start(generator, start), None if mode.derivatives else problem.watch
    scratch = method._scratch(generator, state, taped=passes)
    readings = None
    if watch:
        first_look = watch.read(initial)
        readings = watch.updated(0 * first_look, first_look, jnp.zeros_like(first_look[0]))
    progress = Progress(new_cursor(problem, lanes), state, scratch, amplified, readings)
    saved = jax.tree.map(jnp.zeros_like, tuple(problem.output_types(lanes)[0][1:]))
    segments = problem.segment_count
    if passes:
        first = (jnp.int32(0), progress, saved)
        _, progress, saved = lax.while_loop(lambda c: c[0] < segments, cross_stretch, first)
    else:
        progress, saved = stepper.walk(segments, problem.at, save_at_the_end, progress, saved)

    cursor, final = progress.cursor, read(progress.state)
    error = cursor.error
    if progress.amplified is not None:
        error = gain.total_error(progress.amplified, error)
    status = final_status(cursor.status, final, error, problem.tol)
    if watch and progress.readings is not None:
        status = watch.seen(progress.readings.T).judged(status)
    values, error = nan_where_failed(status, (Values(final, *saved), error))
    counted = progress.scratch if method._counted else None
    return values, Report(error, status, cursor.steps, cursor.rejected, progress.readings, counted)
