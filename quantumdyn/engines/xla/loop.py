"""The time loop: propose a step, attempt it, judge it, advance the state, and tell the events."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg import shards
from ...linalg.tables import row
from ...methods.step import FEWEST_SAVES_PASSED, Plan, Scratch, State
from ..status import final_status, nan_where_failed
from . import gain, long_steps
from .dense_output import StepSeries
from .events import Events, FollowingGain, Saves, StatesInside, StepOutcome, Watching
from .problem import Problem, Report, Values, replace
from .stepping import Cursor, Mode, Verdict, judge, propose
from .walk import Stepper

# After a step by its alternative, a method is credited with steps that are longer by this factor.
# The state may turn smoother, and so the method gets another try in time.
_RETRY_GROWTH = 1.03
# An alternative that is not exact tries steps this many times as long as the method's.
_ALTERNATIVE_FACTOR = 16.0

Moved = TypeVar("Moved")


class Progress(NamedTuple):
    """All that changes from step to step."""

    cursor: Cursor
    state: State
    scratch: Scratch
    events: Events = Events()


def initial_planes(problem: Problem, lanes: int) -> Array:
    return shards.split(jnp.broadcast_to(problem.initial, (*problem.initial.shape[:-1], lanes)))


def take_step(local: Problem, progress: Progress, mode: Mode) -> Progress:
    """One attempt at a step, in the segment that the problem is `local` to."""
    before, state, scratch, events = progress
    longest = events.longest_step(local, before, state)
    # The steps between jumps answer to `tol` alone, with no care for a state's faint parts.
    resolved = None if events.jumps else state

    def step(own: Problem, cursor: Cursor) -> tuple[Cursor, tuple[StepOutcome, Scratch]]:
        proposal = propose(own, cursor, mode, resolved, longest_unseen=longest)
        attempt = own.method.attempt(*proposal.step_of(own), proposal.goal, state)
        verdict = judge(own, proposal, attempt)
        return verdict.cursor, _advanced(own, progress, attempt.plan, verdict)

    cursor, (outcome, scratch) = by_the_cheaper_method(local, before, step)
    outcome = outcome._replace(verdict=outcome.verdict._replace(cursor=cursor))
    events, outcome = events.after_step(local, outcome)
    return Progress(outcome.verdict.cursor, outcome.state, scratch, events)


def _advanced(
    local: Problem, progress: Progress, plan: Plan, verdict: Verdict
) -> tuple[StepOutcome, Scratch]:
    """Carry out a plan, and keep what the events need to see of the inside of the step."""
    before, state, scratch, events = progress
    arguments = plan, state, scratch, verdict.accepted
    if events.jumps:
        series = StepSeries.of(*arguments)
        return StepOutcome(before, verdict, series.end, series=series), series.summed.history
    if events.watch and long_steps.is_watched_inside(local, plan, state):
        assert local.watch is not None
        state, scratch, peaks = long_steps.advance_watched(local.watch, *arguments)
        return StepOutcome(before, verdict, state, peaks=peaks), scratch
    if events.inside:
        fractions = events.inside.fractions(before, verdict.cursor)
        inside, scratch = local.method.advance_past(*arguments, fractions)
        return StepOutcome(before, verdict, inside[-1], inside), scratch
    state, scratch = local.method.advance(*arguments)
    return StepOutcome(before, verdict, state), scratch


def by_the_cheaper_method(
    local: Problem, cursor: Cursor, step: Callable[[Problem, Cursor], tuple[Cursor, Moved]]
) -> tuple[Cursor, Moved]:
    """A `step` by the problem's method, or by its alternative if every lane gains by that."""
    left = local.segment.end - local.segment.start - cursor.offset
    offer = local.method.alternative(local.generator, left, cursor.proposal)
    if offer is None:
        return step(local, cursor)
    (alternative, is_cheaper), tiny = offer, jnp.finfo(left.dtype).tiny

    def by_the_alternative() -> tuple[Cursor, Moved]:
        factor = np.inf if alternative.order is None else _ALTERNATIVE_FACTOR
        longer = cursor._replace(proposal=jnp.maximum(cursor.proposal, tiny) * factor)
        after, moved = step(replace(local, method=alternative), longer)
        proposal = _RETRY_GROWTH * cursor.proposal
        if alternative.order is not None:
            proposal = jnp.where(
                after.rejected > cursor.rejected, after.proposal / factor, proposal
            )
        return after._replace(proposal=proposal), moved

    return lax.cond(
        (is_cheaper | cursor.done).all(), by_the_alternative, lambda: step(local, cursor)
    )


def _stepper(mode: Mode) -> Stepper[Problem, Progress]:
    def enter(local: Problem, progress: Progress) -> Progress:
        return progress._replace(cursor=progress.cursor.entering(local.segment, mode))

    step = functools.partial(take_step, mode=mode)
    return Stepper(enter, lambda _, progress: progress.cursor.is_unfinished, step)


def _walk_across_saves(
    problem: Problem, most_saves: int, progress: Progress, saves: Saves
) -> tuple[Progress, Saves]:
    """Cross all segments, joining up to `most_saves` of those that only save times divide."""
    stepper, lanes = _stepper(Mode()), len(progress.cursor.offset)

    def cross_joined(carry: tuple[Array, Progress, Saves]) -> tuple[Array, Progress, Saves]:
        index, progress, saves = carry
        local, ends, count = problem.joined_from(index, most_saves)
        offsets = jnp.broadcast_to(ends - local.segment.start[None], (most_saves, lanes))
        states = jnp.broadcast_to(progress.state, (most_saves, *progress.state.shape))
        events = progress.events._replace(inside=StatesInside(offsets, states))
        progress = stepper.cross(local, progress._replace(events=events))
        inside = progress.events.inside
        assert inside is not None

        def save(i: Array, saves: Saves) -> Saves:
            y = row(inside.states, i)[:, :, : problem.generator.columns]
            return saves.after_segment(problem, problem.at(index + i).segment, y)

        saves = lax.fori_loop(np.int32(0), count, save, saves)
        return index + count, progress._replace(events=progress.events._replace(inside=None)), saves

    start = jnp.int32(0), progress, saves
    return lax.while_loop(lambda carry: carry[0] < problem.segment_count, cross_joined, start)[1:]


def evolve(problem: Problem, lanes: int, mode: Mode) -> tuple[Values, Report]:
    """The values at the save times, with their error and status. A failed lane's are NaN."""
    method, generator = problem.method, problem.generator
    initial = start = initial_planes(problem, lanes)
    # A derivative needs no event: the solve itself has reported on the error and the truncation.
    events, most_saves = Events(), 0
    if not mode.derivatives:
        most_saves = min(method.saves_in_a_step(generator), problem.time_count)
        if not generator.contracting:
            start, amplified = gain.start(initial)
            events = events._replace(gain=FollowingGain(amplified))
        if problem.watch:
            events = events._replace(watch=Watching.starting_from(problem, initial))

    def planes_of(progress: Progress) -> Array:
        return method.as_planes(generator, progress.state, initial)[:, :, : generator.columns]

    def save(local: Problem, progress: Progress, saves: Saves) -> Saves:
        return saves.after_segment(problem, local.segment, planes_of(progress))

    has_dense_output, state = most_saves >= FEWEST_SAVES_PASSED, method.own_state(generator, start)
    scratch = method.new_scratch(generator, state, taped=has_dense_output)
    progress = Progress(Cursor.first(problem, lanes), state, scratch, events)
    saves = Saves.blank(problem, lanes)
    if has_dense_output:
        progress, saves = _walk_across_saves(problem, most_saves, progress, saves)
    else:
        count = problem.segment_count
        progress, saves = _stepper(mode).walk(count, problem.at, save, progress, saves)
    return reported(problem, progress, Values(planes_of(progress), *saves))


def reported(problem: Problem, progress: Progress, values: Values) -> tuple[Values, Report]:
    """The `values` of a finished walk, which are NaN in a failed lane, and its report."""
    cursor, events = progress.cursor, progress.events
    error, readings = cursor.error, None
    if events.gain:
        error = gain.total_error(events.gain.amplified, error)
    status = final_status(cursor.status, values.final, error, problem.tol)
    if events.watch and problem.watch:
        readings = events.watch.readings
        status = problem.watch.seen(readings.T).judged(status)
    values, error = nan_where_failed(status, (values, error))
    counted = progress.scratch if problem.method.counters else None
    return values, Report(error, status, cursor.steps, cursor.rejected, readings, counted)
