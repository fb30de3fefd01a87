"""Step control: how long the next step is, and whether it stands.

Steps are chosen lane by lane, and carry no derivative except where they meet the ends of a segment.
The signals' time scales cap them, whatever a method makes of the state, and a survey of users'
functions may cut them short.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._precision import roundoff
from ...errors import Status
from ...linalg.elementary import computed_once, decided_once, rough_power
from ...methods.base import Goal, Method, select
from ...methods.generator import Interval
from ...signals.base import two_sum
from ...signals.passage import Passage
from .controller import equal_steps, limited_growth
from .faint_parts import has_faint_parts
from .problem import Problem
from .switching import Course, cut_short

# The share of `tol` that steps aim to spend. Gain may amplify what they leave.
_BUDGET = 0.9
_BUDGET_WITH_GAIN = 0.01
# A repeat that measures rounding spends this part of that, to leave room for what it finds.
_BUDGET_OF_A_REPEAT = 0.2
# Any step may spend this share of what remains, so that a short one can cross a jump.
_SHARE_OF_ANY_STEP = 1e-6
_JUMP_PENALTY = 64
# Two states of norm one are no further apart.
_UNKNOWN_ERROR = 2.0


class Mode(NamedTuple):
    """What a pass over the times is for."""

    derivatives: int = 0  # the order of those that must be accurate
    moving: bool = False  # whether they are by times or edges, so that empty segments matter
    pulled: bool = False  # whether one of them is in reverse mode
    backward: bool = False


class Cursor(NamedTuple):
    """Where each lane is."""

    offset: Array  # from the end at which it entered the segment
    done: Array  # with the segment
    proposal: Array
    error: Array
    steps: Array
    rejected: Array
    status: Array
    passage: Passage | None = None  # if users' functions are surveyed


class Step(NamedTuple):
    plan: Any
    accepted: Array
    error: Array
    cursor: Cursor  # after it


class Taken(NamedTuple):
    """A step that an earlier pass chose."""

    accepted: Array
    last: Array
    end: Array  # the offset after it, unless it is the segment's last
    passage: Passage | None  # that after it


def new_cursor(problem: Problem, lanes: int) -> Cursor:
    zero, count = jnp.zeros(lanes, problem.initial.dtype), jnp.zeros(lanes, np.int32)
    error, status = zero + lax.stop_gradient(problem.input_error), count + problem.input_status
    passage = Passage.first(zero) if problem.generator.surveyed else None
    return Cursor(zero, zero == 0, zero + np.inf, error, count, count, status, passage)


def enter(local: Problem, cursor: Cursor, mode: Mode) -> Cursor:
    done = cursor.status != 0
    if not mode.moving:
        done |= local.segment.end == local.segment.start
    passage = cursor.passage and cursor.passage._replace(has_set_out=jnp.zeros_like(done))
    return cursor._replace(offset=jnp.zeros_like(cursor.offset), done=done, passage=passage)


def _steps_at_once(method: Method, remaining: Array, fitting: Array) -> Array:
    """As many as the method likes, of those that remain and that fit between two looks."""
    fitting = jnp.floor(1.001 * jnp.where(fitting < method._stride, fitting, method._stride))
    whole = jnp.where(fitting > method._coarsening, fitting - fitting % method._coarsening, fitting)
    return jnp.maximum(jnp.where(remaining < whole, remaining, whole), 1)


def plan_step(
    local: Problem, cursor: Cursor, mode: Mode, taken: Taken | None = None, state: Any = None
) -> Step:
    method, generator = local.method, local.generator
    frozen: Problem = lax.stop_gradient(local)
    sign = -1 if mode.backward else 1
    origin, target = frozen.segment[:2][::sign]
    offset, active = cursor.offset, ~cursor.done
    left = jnp.maximum(jnp.abs(target - origin) - offset, 0)
    t, dt = two_sum(origin, sign * offset)

    elapsed = origin - frozen.first_time
    ahead = (elapsed if mode.backward else frozen.generator.span - elapsed) - offset
    share: Array | float = _BUDGET if generator.contracting else _BUDGET_WITH_GAIN
    if generator.is_repeat is not None:
        share = jnp.where(generator.is_repeat, _BUDGET_OF_A_REPEAT, 1) * share
    budget = jnp.maximum(share * frozen.tol - cursor.error, 0)
    per_time = jnp.where(left > 0, budget / jnp.maximum(ahead, left), 0)
    goal = Goal(per_time, frozen.tol, mode.derivatives, mode.pulled)
    if state is not None and method.resolves_faint_parts(generator):
        goal = goal._replace(faint=decided_once(has_faint_parts(frozen, state), t))

    most_turn = method.time_scales_in_a_step(generator, goal)
    resolved = frozen.generator.time_scale(t) * most_turn
    unseen = resolved
    if local.watch and not mode.derivatives:
        unseen = jnp.minimum(unseen, local.watch.longest_unseen(generator, t, dt, left, state))
    if method.fixed_step is None:
        longest = method.longest_step(frozen.generator, t, left, goal)
        wanted = jnp.minimum(jnp.minimum(cursor.proposal, unseen / method._coarsening), longest)
        shortest = 16 * roundoff() * (offset + jnp.abs(origin) if generator.rounds_time else offset)
        forced = wanted <= shortest
        count = equal_steps(left, jnp.maximum(wanted, shortest))
    else:
        longest, forced = lax.stop_gradient(method.fixed_step), active
        length = jnp.abs(target - origin)
        count = jnp.rint(left / length * equal_steps(length, longest, 8 * roundoff()))
    run: Any = 1
    if method._stride > 1:
        run = _steps_at_once(method, count, unseen * count / left)
        goal = goal._replace(steps=run.astype(np.int32))
    last = ~(count > run)
    size = computed_once(jnp.where(last, left, (offset + run * left / count) - offset))

    if taken is not None:
        last, size = taken.last, jnp.where(taken.last, left, taken.end - offset)
        size = jnp.where(taken.accepted, size, 0)

    first, cut = offset == 0, None
    if cursor.passage is not None:
        course = Course(origin, offset, jnp.where(active, size, 0), target, last & active, sign)
        # A fixed step is not shortened to suit a function, but its error is then unknown.
        allowed_turn = most_turn if method.fixed_step is None else np.inf
        known_end = None if taken is None else taken.passage
        cut = cut_short(
            generator, cursor.passage, course, allowed_turn, mode.derivatives, frozen.tol, known_end
        )
        first, generator = ~cursor.passage.has_set_out, cut.generator
        goal = goal._replace(surveyed_turn=cut.turn)
        if taken is None:
            size, last = computed_once(jnp.where(active, cut.size, size)), last & ~cut.is_shorter

    interval = Interval(t, dt, sign * size)
    # These are zero, but have the derivatives of the times at which the step starts and ends.
    shifts = [] if cut is None or cut.shifts is None else [cut.shifts]
    if mode.moving:
        start, end = local.segment[:2][::sign]
        shifts.append((jnp.where(first, start - origin, 0), jnp.where(last, end - target, 0)))
    for start, end in shifts:
        interval = Interval(interval.t + start, dt, interval.h + (end - start))
    assessment = method.attempt(generator, interval, goal, state)
    _, error, rounding, trusted, limit, residual, strain, timing = lax.stop_gradient(assessment)
    floor = rounding  # the error below which shorter steps gain nothing
    if generator.is_repeat is not None:
        # The rounding of the arithmetic is measured instead, as is a series cut off at that level.
        rounding = jnp.where(generator.is_repeat, timing + 0 * rounding, rounding)
        residual = jnp.where(generator.is_repeat & (residual <= roundoff()), 0, residual)

    if cut is not None and mode.derivatives:
        # Far out in the tail of a narrow edge, a function's slopes are mere rounding, which no step
        # resolves. So one that is well within the survey's and the signals' own limits stands.
        is_short = (size < 1e-3 * frozen.generator.span) & (size < resolved / 4)
        strain = jnp.where(is_short & (cut.turn < most_turn / 4), 0, strain)

    proposal, passed = cursor.proposal, trusted
    if method.order is not None and method.fixed_step is None:
        allowed = jnp.maximum(per_time * size, _SHARE_OF_ANY_STEP * budget) - rounding - residual
        ratio = jnp.maximum(error / jnp.maximum(allowed, floor), strain)
        passed &= ratio <= 1
        # An error that outlasts such a short step is a jump's, for which estimates run low.
        error = jnp.where(error > per_time * size + floor, _JUMP_PENALTY * error, error)
        # Gentler than the order suggests, since estimates also scatter from step to step.
        growth = limited_growth(0.83 * rough_power(ratio, -1 / (method.order + 2)), 5)
        # A step cut short by the segment's end or by a switch says little about the next.
        stopped = last if cut is None else last | cut.is_at_a_switch
        kept = jnp.where(stopped & passed & (growth >= 1), proposal, 0)
        limit = jnp.minimum(jnp.maximum(size / run * growth, kept), limit)
    if method.fixed_step is None:
        proposal = jnp.where(active, limit, proposal)

    finite = jnp.isfinite(rounding)
    if cut is not None:
        finite &= jnp.logical_not(cut.is_blurred)
    accepted = active & finite & (passed | forced) if taken is None else taken.accepted
    accepted = decided_once(accepted, t)
    known = trusted & (size <= 1.001 * run * resolved)
    if cut is not None:
        known, rounding = known & (cut.turn <= 1.001 * most_turn), rounding + cut.slip
    error = jnp.where(known, error + rounding + residual, _UNKNOWN_ERROR)
    steps = cursor.steps + goal.steps * accepted.astype(np.int32)
    rejected = cursor.rejected + (active & ~accepted).astype(np.int32)
    spare_steps = frozen.max_steps + local.segment_count - cursor.steps - cursor.rejected
    if method.order is None:
        longest = jnp.minimum(longest, jnp.where(last, np.inf, proposal))
    too_many = (spare_steps <= 0) | (0.5 * left > longest * spare_steps.astype(left.dtype))
    status = jnp.where(finite, jnp.where(too_many, Status.STEP_LIMIT, 0), Status.NOT_FINITE)
    negative = lax.stop_gradient(generator).has_negative_rate(
        lax.stop_gradient(interval), frozen.tol
    )
    status = jnp.where(accepted & negative, Status.BAD_RATE, status)
    status = jnp.where(active, status.astype(np.int32), cursor.status)
    error = jnp.where(accepted, error, 0)
    after = Cursor(
        offset=jnp.where(accepted, offset + size, offset),
        done=cursor.done | (accepted & last) | (status != 0),
        proposal=proposal,
        error=cursor.error + error,
        steps=steps,
        rejected=rejected,
        status=status,
        passage=cut and select(accepted, cut.passage, cursor.passage),
    )
    return Step(assessment.plan, accepted, error, after)
