"""Cut a chain's stride short where a survey of users' functions asks for it.

Strides are shares of their segment, so that they move with its ends in a derivative. The survey
and the moving of switches are those of dense states, in `signals/passage.py`.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..engines.xla.problem import Segment
from ..methods.step import select
from ..signals.base import Combination, on_piece
from ..signals.passage import (
    ALL_CROSSED,
    Limits,
    Passage,
    blurs_derivatives,
    moves_switches,
    piece_of_step,
    reach,
    shifts_of_step,
)
from .bonds import Bonds
from .task import Task

# The most time scales of a signal that one stride may span.
TIME_SCALES = 4.0


class Surveyed(NamedTuple):
    """A stride's survey, which began at `near` and led from one passage to the next."""

    near: Array
    old: Passage
    new: Passage


def blank_survey(zero: Array) -> Surveyed:
    return Surveyed(zero, Passage.first(zero), Passage.first(zero))


class Allowed(NamedTuple):
    """How far a stride may go: to this share of its segment."""

    share: Array
    time_scale: Array
    slip: Array  # the error from not knowing the time of a switch there more closely, or NaN
    survey: Surveyed

    def up_to(self, task: Task, index: Array, share: Array) -> tuple[Array, Surveyed, Array]:
        """The share, the survey and the slip of a stride that would like to end at `share`."""
        ends_earlier, furthest = share < self.share, self.survey.new
        end = _limits(task, False).surveyed_to(_time(task.at(index)[1], share))
        earlier = furthest._replace(before=end, after=end, crossed=jnp.asarray(ALL_CROSSED))
        survey = self.survey._replace(new=select(ends_earlier, earlier, furthest))
        return jnp.minimum(share, self.share), survey, jnp.where(ends_earlier, 0, 1) * self.slip


def _limits(task: Task, for_derivatives: bool) -> Limits:
    last_time = lax.stop_gradient(task.segments.end[-1])
    return Limits(task.span, last_time, TIME_SCALES, order=int(for_derivatives))


def _time(segment: Segment, share: Array) -> Array:
    return jnp.where(share == 1, segment.end, segment.start + share * (segment.end - segment.start))


def surveyed_signal(bonds: Bonds) -> Combination | None:
    return Combination.of_surveyed(bonds.signals)


def allowed_stride(
    task: Task, index: Array, passage: Passage, shares: Array, for_derivatives: bool
) -> Allowed:
    """Shorten a stride over these `shares` of a segment until it holds no switch or pulse."""
    bonds, segment = task.at(index)
    signal, limits = surveyed_signal(bonds), _limits(task, for_derivatives)
    assert signal is not None
    length = segment.end - segment.start
    near = limits.resumed(passage, _time(segment, shares[0]), 2 * roundoff() * length)
    found = reach(signal, passage, near, limits.surveyed_to(_time(segment, shares[1])), limits)
    before, after = found.passage[:2]
    end = (after - segment.start) / jnp.where(length > 0, length, 1)
    # Only a segment's very last stride ends at 1, which is how a derivative finds the saves.
    end = jnp.maximum(jnp.minimum(end, np.nextafter(shares.dtype.type(1), 0)), shares[0])
    share = jnp.where(found.is_whole, shares[1], jnp.where(passage.is_crossing, shares[0], end))
    slip = (after - before + 2 * roundoff() * length) * bonds.change(before, after)
    slip = jnp.where(found.is_stopped & ~passage.is_crossing & jnp.isfinite(slip), slip, 0)
    if for_derivatives:
        change = bonds.change(near, found.smooth_until)
        is_blurred = blurs_derivatives(near, found.smooth_until, change, task.span, task.tol)
        slip = jnp.where(is_blurred, np.nan, slip)
    time_scale = jnp.where(found.turn > 0, (after - near) / found.turn, np.inf)
    return Allowed(share, time_scale, slip, Surveyed(near, passage, found.passage))


def pinned(task: Task, bonds: Bonds, survey: Surveyed, for_derivatives: bool) -> Bonds:
    """With the switches held for the stride."""
    signal, limits = surveyed_signal(bonds), _limits(task, for_derivatives)
    assert signal is not None
    piece = piece_of_step(signal, survey.old, survey.new, survey.near, limits)
    return dataclasses.replace(bonds, signals=on_piece(bonds.signals, lax.stop_gradient(piece)))


def shifts(bonds: Bonds, survey: Surveyed, t: Array) -> tuple[Array, Array] | None:
    """Zeros that move the ends of a stride at the time `t` with the switches that they are at."""
    signal = surveyed_signal(bonds)
    if signal is None or not moves_switches(signal, 1):
        return None
    # A switch does not follow the ends of the segment, as `t` does.
    drift = t - lax.stop_gradient(t)
    start, end = (
        shift - jnp.where(passage.is_at_a_switch, drift, 0)
        for shift, passage in zip(shifts_of_step(signal, *survey[1:], 1), survey[1:], strict=True)
    )
    return start, end
