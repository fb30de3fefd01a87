"""Step through users' functions: find how far a step may go, and move switches in derivatives.

A step is shortened until its survey shows a few time scales at most, and no switch. A switch is
then bracketed by bisection between two neighbouring floating-point times.

A switch at τ, where its argument g(τ, θ) meets a threshold, moves by dτ = −∂g/∂θ dθ / (∂g/∂t). A
derivative gets that from steps of no length, whose ends have such derivatives: from the fixed time
to the first switch in the bracket, on to each further one, and back to the fixed time.

Every function here takes one lane.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..scalar.bounds import BoundOptions
from .base import Signal
from .pieces import Look, Piece

NONE_CROSSED, ALL_CROSSED = np.int32(-1), np.int32(2**30)
# A zero under a root is approached no closer than this share of the span. It hides nothing, and
# rounding can leave the argument at exactly zero for a billion floating-point times.
_CLOSEST_TO_A_CUSP = 1e-7


class Passage(NamedTuple):
    """The state of event location: how far steps are surveyed, and a bracket about any switch."""

    before: Array
    after: Array
    crossed: Array  # the rank of the last of those that it has crossed
    has_set_out: Array  # whether it has taken a step in the current segment

    @classmethod
    def first(cls, zero: Array) -> "Passage":
        never = zero - jnp.finfo(zero.dtype).max / 4
        return cls(never, never, zero.astype(np.int32) + ALL_CROSSED, zero != 0)

    @property
    def is_crossing(self) -> Array:
        return self.crossed != ALL_CROSSED

    @property
    def is_at_a_switch(self) -> Array:
        return self.is_crossing & (self.crossed != NONE_CROSSED)

    def differs_from(self, other: "Passage") -> Array:
        moved = (self.after != other.after) | (self.crossed != other.crossed)
        return moved | (self.has_set_out != other.has_set_out)


class Limits(NamedTuple):
    """The settings that are fixed for one solve."""

    span: Array
    last_time: Array
    most_turn: Array | float
    sign: int = 1  # -1 for a walk backward in time
    order: int = 0  # that of the derivatives

    def later(self, a: Array, b: Array) -> Array:
        """The one that the walk reaches last."""
        return jnp.maximum(a, b) if self.sign > 0 else jnp.minimum(a, b)

    def margin(self, t: Array) -> Array:
        """A few floating-point times. Near zero there are too many of those to tell apart."""
        return 4 * roundoff() * (jnp.abs(t) + roundoff() * self.span)

    def surveyed_to(self, t: Array) -> Array:
        """The bound of the survey for a step that starts or ends at `t`.

        A switch at the end of a step or a segment belongs to the earlier one. One at the first or
        the last time is left out, and so moves with that time, as an edge does.
        """
        return jnp.minimum(t + self.margin(t), self.last_time - self.margin(self.last_time))

    def resumed(self, passage: Passage, t: Array, rounding: Array) -> Array:
        """Where the survey goes on, for a step from `t` whose time has this rounding."""
        # The walk may have been put back, as a trajectory is to the time of a jump.
        is_current = jnp.abs(passage.after - t) <= 4 * (self.margin(t) + rounding)
        return jnp.where(is_current, passage.after, self.surveyed_to(t))


class Reach(NamedTuple):
    """The result of a survey from `near` toward `far`."""

    passage: Passage
    turn: Array
    is_whole: Array  # whether it got to `far`
    smooth_until: Array  # the last time with no switch before it

    @property
    def is_stopped(self) -> Array:
        """Whether it ends at a switch, or at a feature too narrow for floating-point times."""
        return self.passage.before != self.passage.after


class _Search(NamedTuple):
    good: Array  # a step may end here
    bad: Array  # and may not end here
    trial: Array
    turn: Array  # up to `good`
    brackets_a_switch: Array
    may_switch: Array  # before `bad`
    is_collapsed: Array
    goes_on: Array


def _surveyed(signal: Signal, near: Array, far: Array, limits: Limits) -> _Search:
    """Backtrack and then bisect, for the longest step with no switch and a bounded turn."""

    def tried(search: _Search) -> _Search:
        trial = search.trial
        cusps = jnp.abs(trial - near) > _CLOSEST_TO_A_CUSP * limits.span
        survey = signal.survey(Look(near, trial, BoundOptions(cusps, limits.order > 0)))
        fits = ~survey.may_switch & ~(survey.turn > limits.most_turn) | (trial == near)
        good, bad = jnp.where(fits, trial, search.good), jnp.where(fits, search.bad, trial)
        brackets = jnp.where(fits, search.brackets_a_switch, survey.does_switch)
        may_switch = jnp.where(fits, search.may_switch, survey.may_switch)
        # Short of a switch, a step need not be the very longest that fits.
        is_enough = (good == far) | (~brackets & (jnp.abs(good - near) > 0.6 * jnp.abs(bad - near)))

        middle = good + (bad - good) / 2
        is_tiny = jnp.abs(bad - good) <= roundoff() ** 2 * limits.span
        is_collapsed = ~is_enough & ((middle == good) | (middle == bad) | is_tiny)
        share = jnp.clip(0.8 * limits.most_turn / survey.turn, 1 / 16, 0.75)
        shorter = near + jnp.where(survey.may_switch, jnp.minimum(share, 0.25), share) * (
            bad - near
        )
        # Until some step fits, shrink in proportion to the turn. After that, bisect.
        shrinks = (good == near) & (shorter != good) & (shorter != bad)
        goes_on = ~is_enough & ~is_collapsed & jnp.isfinite(middle)
        turn = jnp.where(fits, survey.turn, search.turn)
        trial = jnp.where(shrinks, shorter, middle)
        return _Search(good, bad, trial, turn, brackets, may_switch, is_collapsed, goes_on)

    no = near != near
    start = _Search(near, far, far, jnp.zeros_like(near), no, no, no, ~no)
    return lax.while_loop(lambda search: search.goes_on, tried, start)


def surveyed_time_scale(signal: Signal, t: Array, length: Array) -> Array:
    """That over a short `length` from `t`, for an estimate of how many steps a solve will take."""
    turn = signal.survey(Look(t, t + length, BoundOptions(jnp.asarray(False), False))).turn
    return jnp.where(jnp.isfinite(turn) & (turn > 0), length / turn, np.inf)


def moves_switches(signal: Signal, order: int) -> bool:
    """Whether derivatives of this order need the steps that move switches."""
    return signal.switch_count > 0 if order > 1 else order == 1 and signal.has_jumps


def reach(signal: Signal, passage: Passage, near: Array, far: Array, limits: Limits) -> Reach:
    """How far the next step may go. None of it has a derivative."""
    is_crossing = passage.is_crossing
    far = jnp.where(is_crossing, near, limits.later(near, far))
    search = _surveyed(signal, near, far, limits)
    after = jnp.where(search.is_collapsed, search.bad, search.good)
    crossed = jnp.full_like(passage.crossed, ALL_CROSSED)
    if moves_switches(signal, limits.order):
        following = _next_switch(signal, passage, limits.order)
        crossed = jnp.where(search.is_collapsed, NONE_CROSSED, crossed)
        crossed = jnp.where(is_crossing, following, crossed)
    before = jnp.where(is_crossing, passage.before, search.good)
    after = jnp.where(is_crossing, passage.after, after)
    found = Passage(before, after, crossed, jnp.ones_like(is_crossing))
    smooth_until = jnp.where(search.may_switch, search.good, after)
    smooth_until = jnp.where(is_crossing, near, smooth_until)
    return Reach(found, search.turn, (search.good == far) & ~is_crossing, smooth_until)


def blurs_derivatives(near: Array, far: Array, change: Array, span: Array, tol: Array) -> Array:
    """Whether H changes smoothly by `change` in too few floating-point times for a derivative.

    That by the place of an edge of width w is a peak of height 1/w, whose area comes out wrong by
    the rounding of t over w. The roundings of the samples are independent, so the error is some
    hundredths of that.
    """
    rounding, most = roundoff() * jnp.abs(far), jnp.maximum(100 * tol, 1e-7)
    return rounding * jnp.minimum(change * span, 1) > most * jnp.abs(far - near)


def _crossing_piece(passage: Passage) -> Piece:
    at = jnp.where(passage.crossed == NONE_CROSSED, passage.before, passage.after)
    return Piece(at, at, passage.before, passage.after, passage.crossed)


def piece_of_step(signal: Signal, old: Passage, new: Passage, near: Array, limits: Limits) -> Piece:
    """For the step that starts its survey at `near`, and leads from one passage to the next."""
    piece = Piece.between(near, limits.later(near, new.before))
    if not moves_switches(signal, limits.order):
        return piece
    pieces = _crossing_piece(old), piece._replace(crossed=old.crossed)
    return jax.tree.map(lambda a, b: jnp.where(old.is_crossing, a, b), *pieces)


def _arguments(signal: Signal, piece: Piece, dt: Array, order: int) -> tuple[Array, Array]:
    """Those of all switches, by rank, and whether each is crossed in a way that a derivative sees.

    Moving a kink changes the motion only at second order.
    """
    crossings = signal.pinned(piece).crossings(piece.after, dt)
    counted = [
        own.is_crossed & (own.switch.is_differentiated and (order > 1 or not own.switch.is_kink))
        for own in crossings
    ]
    arguments = [
        own.argument if order > 1 or not own.switch.is_kink else jnp.zeros_like(own.argument)
        for own in crossings
    ]
    return jnp.concatenate([x.astype(dt.dtype) for x in arguments]), jnp.concatenate(counted)


def _next_switch(signal: Signal, passage: Passage, order: int) -> Array:
    piece = _crossing_piece(passage)
    _, counted = _arguments(signal, piece, jnp.zeros_like(piece.after), order)
    ranks = np.arange(len(counted), dtype=np.int32)
    return jnp.where(counted & (ranks > passage.crossed), ranks, ALL_CROSSED).min()


def shifts_of_step(signal: Signal, old: Passage, new: Passage, order: int) -> tuple[Array, Array]:
    """Zeros with the tangents of a step's first and last time, by the implicit function theorem."""
    # Outside a crossing the arguments are not used, but they must be those of a real time.
    before, after = (jnp.where(old.is_crossing, t, new.before) for t in (old.before, old.after))
    piece = _crossing_piece(old._replace(before=before, after=after))
    zero = jnp.zeros_like(piece.after)

    def shift(rank: Array) -> Array:
        def argument(signal: Signal, dt: Array) -> Array:
            arguments, _ = _arguments(signal, piece, dt, order)
            return jnp.where(np.arange(len(arguments), dtype=np.int32) == rank, arguments, 0).sum()

        frozen = lax.stop_gradient(signal)
        _, slope = jax.jvp(lambda dt: argument(frozen, dt), (zero,), (zero + 1,))
        factor = jnp.where(old.is_crossing & jnp.isfinite(1 / slope), 1 / slope, 0)
        # Each step of Newton's method at a fixed slope makes one more order of derivative right.
        dt = zero
        for _ in range(order):
            change = argument(signal, dt)
            dt -= jnp.where(factor == 0, 0, factor * (change - lax.stop_gradient(change)))
        return dt

    start, end = jax.vmap(shift)(jnp.stack([old.crossed, new.crossed]))
    return start, end
