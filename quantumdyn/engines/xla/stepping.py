"""The two halves of a step that are the same for every method: `propose` it, and `judge` it.

Between them the method attempts it. Steps are chosen lane by lane. The signals' time scales cap
them, whatever a method makes of the state, and a survey of users' functions may cut them short. The
choice carries no derivative, except where a step meets the end of a segment or a function's switch.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._precision import roundoff
from ...errors import Status
from ...linalg.elementary import computed_once, decided_once
from ...methods.base import Method
from ...methods.generator import Generator, Interval
from ...methods.step import Attempt, Goal, State, select
from ...signals.base import two_sum
from ...signals.passage import Passage
from . import controller
from .controller import Controller, equal_steps
from .faint_parts import has_faint_parts
from .problem import Problem, Segment
from .switching import Course, Survey, survey_step


class Mode(NamedTuple):
    """What a pass over the times is for."""

    derivatives: int = 0  # the order of those that must be accurate
    moving: bool = False  # whether they are by times or edges, so that empty segments matter
    reverse: bool = False  # whether one of them is in reverse mode
    backward: bool = False  # whether this pass runs against time

    @property
    def sign(self) -> int:
        return -1 if self.backward else 1

    def ends(self, segment: Segment) -> tuple[Array, Array]:
        """The times at which this pass enters and leaves a segment."""
        return (segment.end, segment.start) if self.backward else (segment.start, segment.end)


class Position(NamedTuple):
    """The time `t + dt`, and how much of the segment is `left`."""

    t: Array
    dt: Array
    left: Array


class Cursor(NamedTuple):
    """Where each lane is, and what it has spent."""

    offset: Array  # from the time at which it entered the segment
    done: Array  # with the segment
    proposal: Array  # the length that the controller would like next
    error: Array
    steps: Array
    rejected: Array
    status: Array
    passage: Passage | None = None  # if users' functions are surveyed

    @classmethod
    def first(cls, problem: Problem, lanes: int) -> "Cursor":
        zero, count = jnp.zeros(lanes, problem.initial.dtype), jnp.zeros(lanes, np.int32)
        error, status = zero + lax.stop_gradient(problem.input_error), count + problem.input_status
        passage = Passage.first(zero) if problem.generator.surveyed else None
        return cls(zero, zero == 0, zero + np.inf, error, count, count, status, passage)

    def entering(self, segment: Segment, mode: Mode) -> "Cursor":
        """At the start of a segment. A lane that has failed skips it."""
        done = self.status != 0
        if not mode.moving:
            done |= segment.end == segment.start
        passage = self.passage and self.passage._replace(has_set_out=jnp.zeros_like(done))
        return self._replace(offset=jnp.zeros_like(self.offset), done=done, passage=passage)

    def position(self, segment: Segment, mode: Mode) -> Position:
        origin, target = mode.ends(segment)
        left = jnp.maximum(jnp.abs(target - origin) - self.offset, 0)
        return Position(*two_sum(origin, mode.sign * self.offset), left)

    @property
    def is_unfinished(self) -> Array:
        """Whether any lane has yet to cross the segment."""
        return ~self.done.all()


class Taken(NamedTuple):
    """A step that an earlier pass chose."""

    accepted: Array
    is_last: Array
    end: Array  # the offset after it, unless it is the segment's last
    steps: Array  # in its run
    passage: Passage | None  # that after it


class _Length(NamedTuple):
    """The length of a run of steps, before users' functions are surveyed."""

    size: Array
    steps: Array | int
    is_last: Array  # whether it ends the segment
    is_forced: Array  # whether it stands whatever its error, being fixed or as short as can be
    longest: Array  # the method's own cap on one step


class Proposal(NamedTuple):
    """A step for the method to attempt, with what `judge` needs to know of its choice."""

    generator: Generator  # with users' switches held for the step, and with no derivatives
    interval: Interval
    goal: Goal
    mode: Mode
    cursor: Cursor  # before it
    length: _Length
    left: Array
    budget: Array  # the error that the rest of the solve may add
    most_turn: Array | float  # the time scales that a step may cover
    resolved: Array  # the length of so many
    survey: Survey | None

    def step_of(self, local: Problem) -> tuple[Generator, Interval]:
        """The generator and the interval, with the derivatives that they have from the problem."""
        if not self.mode.derivatives:
            return self.generator, self.interval
        generator, (t, dt, h), shifts = local.generator, self.interval, []
        if self.survey is not None:
            shifts += self.survey.shifts(generator, self.mode.derivatives)
            generator = generator.on_piece(self.survey.piece)
        if self.mode.moving:
            shifts.append(self._shifts_with_the_segment(local))
        for start, end in shifts:
            t, h = t + start, h + (end - start)
        return generator, Interval(t, dt, h)

    def _shifts_with_the_segment(self, local: Problem) -> tuple[Array, Array]:
        """Zeros, with the derivatives of the times at which the step starts and ends."""
        cursor, is_last = self.cursor, self.length.is_last
        origin, target = (t - lax.stop_gradient(t) for t in self.mode.ends(local.segment))
        is_first = cursor.offset == 0 if cursor.passage is None else ~cursor.passage.has_set_out
        surveyed = local.generator.surveyed
        if local.method.fixed_step is None or (surveyed and surveyed.switch_count):
            # To within `tol` it does not matter where the steps meet, so only the outer ones move.
            return jnp.where(is_first, origin, 0), jnp.where(is_last, target, 0)
        # Fixed steps divide the segment evenly, and so they all stretch with it.
        whole = cursor.offset + self.left
        start = jnp.where(is_first, 0, cursor.offset / whole)
        end = jnp.where(is_last, 1, (cursor.offset + self.length.size) / whole)
        start, end = (jnp.where(whole > 0, x, own) for x, own in ((start, 0), (end, 1)))
        return origin + start * (target - origin), origin + end * (target - origin)


class Verdict(NamedTuple):
    accepted: Array
    error: Array  # what the step added
    cursor: Cursor  # after it


def propose(
    local: Problem,
    cursor: Cursor,
    mode: Mode,
    state: State | None = None,
    *,
    longest_unseen: Array | float = np.inf,
    taken: Taken | None = None,
) -> Proposal:
    """The next step in a segment.

    Args:
        local: The problem within that segment.
        cursor: Where each lane is.
        mode: What the pass is for.
        state: The present state, if its faint parts are to be resolved.
        longest_unseen: How long the state may move before an event must look at it.
        taken: The step itself, if an earlier pass has chosen it.
    """
    local = lax.stop_gradient(local)
    method, generator = local.method, local.generator
    t, dt, left = cursor.position(local.segment, mode)
    budget, per_time = _allowance(local, cursor, mode, left)
    goal = Goal(per_time, local.tol, mode.derivatives, mode.reverse)
    if state is not None and method.resolves_faint_parts(generator):
        goal = goal._replace(faint=decided_once(has_faint_parts(local, state), t))

    most_turn = method.time_scales_in_a_step(generator, goal)
    resolved = generator.time_scale(t) * most_turn
    if taken is None:
        longest_run = jnp.minimum(longest_unseen, method.longest_run(generator, t, goal))
        length = _chosen_length(local, cursor, mode, goal, jnp.minimum(resolved, longest_run))
    else:
        size = jnp.where(
            taken.accepted, jnp.where(taken.is_last, left, taken.end - cursor.offset), 0
        )
        length = _Length(size, jnp.maximum(taken.steps, 1), taken.is_last, taken.accepted, size)
    if method.steps_in_a_run > 1:
        goal = goal._replace(steps=jnp.asarray(length.steps).astype(np.int32))

    survey = None
    if cursor.passage is not None:
        (origin, target), active = mode.ends(local.segment), ~cursor.done
        size = jnp.where(active, length.size, 0)
        course = Course(origin, cursor.offset, size, target, length.is_last & active, mode.sign)
        # A fixed step is not shortened to suit a function, but its error is then unknown.
        allowed_turn = most_turn if method.fixed_step is None else np.inf
        known_end = None if taken is None else taken.passage
        survey = survey_step(
            generator, cursor.passage, course, allowed_turn, mode.derivatives, local.tol, known_end
        )
        generator, goal = generator.on_piece(survey.piece), goal._replace(surveyed_turn=survey.turn)
        if taken is None:
            size = computed_once(jnp.where(active, survey.size, length.size))
            length = length._replace(size=size, is_last=length.is_last & ~survey.is_shorter)

    interval = Interval(t, dt, mode.sign * length.size)
    return Proposal(
        generator, interval, goal, mode, cursor, length, left, budget, most_turn, resolved, survey
    )


def _allowance(local: Problem, cursor: Cursor, mode: Mode, left: Array) -> tuple[Array, Array]:
    """The error that the rest of the solve may add: in all, and in a unit of time."""
    generator = local.generator
    share: Array | float = controller.BUDGET
    if not generator.contracting:
        share = controller.BUDGET_WITH_GAIN
    if generator.is_repeat is not None:
        share = jnp.where(generator.is_repeat, controller.BUDGET_OF_A_REPEAT, 1) * share
    budget = jnp.maximum(share * local.tol - cursor.error, 0)
    elapsed = mode.ends(local.segment)[0] - local.first_time
    ahead = (elapsed if mode.backward else generator.span - elapsed) - cursor.offset
    return budget, jnp.where(left > 0, budget / jnp.maximum(ahead, left), 0)


def _chosen_length(
    local: Problem, cursor: Cursor, mode: Mode, goal: Goal, longest_run: Array
) -> _Length:
    """Divide what is left of the segment into equal steps, and take a run of them."""
    method, offset = local.method, cursor.offset
    (origin, target), (t, _, left) = mode.ends(local.segment), cursor.position(local.segment, mode)
    if method.fixed_step is None:
        longest = method.longest_step(local.generator, t, left, goal)
        wanted = jnp.minimum(jnp.minimum(cursor.proposal, longest_run / method.coarsening), longest)
        # A shorter step would be lost in the rounding of the time.
        clock = offset + jnp.abs(origin) if local.generator.rounds_time else offset
        shortest = 16 * roundoff() * clock
        is_forced, count = wanted <= shortest, equal_steps(left, jnp.maximum(wanted, shortest))
    else:
        longest, is_forced, whole = method.fixed_step, ~cursor.done, jnp.abs(target - origin)
        count = jnp.rint(left / whole * equal_steps(whole, longest, 8 * roundoff()))
    steps = _steps_in_the_run(method, count, longest_run * count / left)
    is_last = ~(count > steps)
    # The length is rounded so that adding it to the offset is exact.
    size = computed_once(jnp.where(is_last, left, (offset + steps * left / count) - offset))
    return _Length(size, steps, is_last, is_forced, longest)


def _steps_in_the_run(method: Method, remaining: Array, fitting: Array) -> Array | int:
    """The method's usual number, unless fewer remain in the segment or fit the longest run."""
    most, multiple = method.steps_in_a_run, method.coarsening
    if most == 1:
        return 1
    fitting = jnp.floor(1.001 * jnp.where(fitting < most, fitting, most))
    whole = jnp.where(fitting > multiple, fitting - fitting % multiple, fitting)
    return jnp.maximum(jnp.where(remaining < whole, remaining, whole), 1)


def judge(local: Problem, proposal: Proposal, attempt: Attempt) -> Verdict:
    """Accept or reject an attempt in each lane, and account for its error."""
    local, attempt = lax.stop_gradient((local, attempt._replace(plan=None)))
    method, generator = local.method, proposal.generator
    cursor, length, survey = proposal.cursor, proposal.length, proposal.survey
    active = ~cursor.done

    floor = attempt.rounding  # the error below which shorter steps gain nothing
    if generator.is_repeat is not None:
        # The rounding of the arithmetic is measured instead, as is a series cut off at that level.
        is_measured = generator.is_repeat & (attempt.truncation <= roundoff())
        attempt = attempt._replace(
            rounding=jnp.where(generator.is_repeat, attempt.time_rounding + 0 * floor, floor),
            truncation=jnp.where(is_measured, 0, attempt.truncation),
        )
    passed, error, wanted = attempt.trusted, attempt.error, attempt.limit
    if method.order is not None and method.fixed_step is None:
        passed, error, wanted = _controlled(proposal, attempt, method.order, floor)
    wanted = (
        jnp.where(active, wanted, cursor.proposal) if method.fixed_step is None else cursor.proposal
    )

    is_finite, rounding = jnp.isfinite(attempt.rounding), attempt.rounding
    is_known = attempt.trusted & (length.size <= 1.001 * length.steps * proposal.resolved)
    if survey is not None:
        is_finite &= jnp.logical_not(survey.is_blurred)
        is_known &= survey.turn <= 1.001 * proposal.most_turn
        rounding += survey.timing_error
    accepted = decided_once(active & is_finite & (passed | length.is_forced), proposal.interval.t)
    error = jnp.where(is_known, error + rounding + attempt.truncation, controller.UNKNOWN_ERROR)
    error = jnp.where(accepted, error, 0)

    status = jnp.where(_exceeds_max_steps(local, proposal, wanted), Status.STEP_LIMIT, 0)
    status = jnp.where(is_finite, status, Status.NOT_FINITE)
    has_negative_rate = generator.has_negative_rate(proposal.interval, local.tol)
    status = jnp.where(accepted & has_negative_rate, Status.BAD_RATE, status)
    status = jnp.where(active, status.astype(np.int32), cursor.status)
    after = Cursor(
        offset=jnp.where(accepted, cursor.offset + length.size, cursor.offset),
        done=cursor.done | (accepted & length.is_last) | (status != 0),
        proposal=wanted,
        error=cursor.error + error,
        steps=cursor.steps + proposal.goal.steps * accepted.astype(np.int32),
        rejected=cursor.rejected + (active & ~accepted).astype(np.int32),
        status=status,
        passage=None if survey is None else select(accepted, survey.passage, cursor.passage),
    )
    return Verdict(accepted, error, after)


def _controlled(
    proposal: Proposal, attempt: Attempt, order: int, floor: Array
) -> tuple[Array, Array, Array]:
    """Whether an adaptive step passes, the error that it is charged, and the next length."""
    length, survey = proposal.length, proposal.survey
    share = proposal.goal.per_time * length.size
    allowed = jnp.maximum(share, controller.SHARE_OF_ANY_STEP * proposal.budget)
    allowed = jnp.maximum(allowed - attempt.rounding - attempt.truncation, floor)
    ratio = jnp.maximum(attempt.error / allowed, attempt.other_ratio)
    passed = attempt.trusted & (ratio <= 1)
    # A step that passes with more than its share is so short that it must hold a jump.
    error = attempt.error * jnp.where(attempt.error > share + floor, controller.JUMP_PENALTY, 1)

    growth = Controller(power=order + 2, safety=0.83, most_growth=5).growth(ratio)
    # A step cut short by the segment's end or by a switch says little about the next.
    was_stopped = length.is_last if survey is None else length.is_last | survey.is_at_a_switch
    kept = jnp.where(was_stopped & passed & (growth >= 1), proposal.cursor.proposal, 0)
    wanted = jnp.maximum(length.size / length.steps * growth, kept)
    return passed, error, jnp.minimum(wanted, attempt.limit)


def _exceeds_max_steps(local: Problem, proposal: Proposal, wanted: Array) -> Array:
    """Whether the steps are spent, or the method's cap shows already that they will be."""
    cursor, longest = proposal.cursor, proposal.length.longest
    spare = local.max_steps + local.segment_count - cursor.steps - cursor.rejected
    if local.method.order is None:
        longest = jnp.minimum(longest, jnp.where(proposal.length.is_last, np.inf, wanted))
    return (spare <= 0) | (0.5 * proposal.left > longest * spare.astype(wanted.dtype))
