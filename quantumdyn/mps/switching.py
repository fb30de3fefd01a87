"""Event location for a chain: end a double step at a switch or a narrow pulse of a user's function.

A *switch* is a comparison, `abs`, `floor` or the like, and a *survey* bounds a function over an
interval. `signals/passage.py` has the survey and the derivative by a switch's time. This file
converts between its times and the shares of a segment in which double steps are given.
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

# The most time scales of a signal that one double step may span.
MOST_TIME_SCALES = 4.0


class Survey(NamedTuple):
    """The state of event location before and after a double step."""

    start: Array  # the time at which the survey began
    old: Passage
    new: Passage


def blank_survey(zero: Array) -> Survey:
    return Survey(zero, Passage.first(zero), Passage.first(zero))


class StepLimit(NamedTuple):
    """How far a survey lets a double step go."""

    share: Array  # of its segment
    time_scale: Array  # of the functions up to there
    timing_error: Array  # from not knowing the time of a switch there more closely, or NaN
    survey: Survey

    def applied_to(self, task: Task, index: Array, share: Array) -> tuple[Array, Survey, Array]:
        """Return the end, survey and timing error of a double step that aims for `share`."""
        ends_earlier, at_the_limit = share < self.share, self.survey.new
        _, segment = task.at(index)
        end = _survey_settings(task, for_derivatives=False).surveyed_to(_time(segment, share))
        earlier = at_the_limit._replace(before=end, after=end, crossed=jnp.asarray(ALL_CROSSED))
        survey = self.survey._replace(new=select(ends_earlier, earlier, at_the_limit))
        timing_error = jnp.where(ends_earlier, 0, 1) * self.timing_error  # which keeps a NaN
        return jnp.minimum(share, self.share), survey, timing_error


def _survey_settings(task: Task, for_derivatives: bool) -> Limits:
    last_time = lax.stop_gradient(task.segments.end[-1])
    return Limits(task.span, last_time, MOST_TIME_SCALES, order=int(for_derivatives))


def _time(segment: Segment, share: Array) -> Array:
    return jnp.where(share == 1, segment.end, segment.start + share * (segment.end - segment.start))


def surveyed_signal(bonds: Bonds) -> Combination | None:
    """Return the signals of H that need a survey as one signal, or None if there are none."""
    return Combination.of_surveyed(bonds.signals)


def surveyed_limit(
    task: Task, index: Array, passage: Passage, shares: Array, for_derivatives: bool
) -> StepLimit:
    """Shorten a double step between two `shares` of a segment until it holds no switch or pulse."""
    bonds, segment = task.at(index)
    signal, settings = surveyed_signal(bonds), _survey_settings(task, for_derivatives)
    assert signal is not None
    duration = segment.end - segment.start
    start = settings.resumed(passage, _time(segment, shares[0]), 2 * roundoff() * duration)
    found = reach(signal, passage, start, settings.surveyed_to(_time(segment, shares[1])), settings)
    before, after = found.passage.before, found.passage.after

    stop = (after - segment.start) / jnp.where(duration > 0, duration, 1)
    # Only a segment's very last double step ends at 1, which is how a derivative finds the saves.
    stop = jnp.maximum(jnp.minimum(stop, np.nextafter(shares.dtype.type(1), 0)), shares[0])
    share = jnp.where(found.is_whole, shares[1], jnp.where(passage.is_crossing, shares[0], stop))

    # A switch lies somewhere between `before` and `after`, and H changes by so much across it.
    error = (after - before + 2 * roundoff() * duration) * bonds.change(before, after)
    error = jnp.where(found.is_stopped & ~passage.is_crossing & jnp.isfinite(error), error, 0)
    if for_derivatives:
        change = bonds.change(start, found.smooth_until)
        is_blurred = blurs_derivatives(start, found.smooth_until, change, task.span, task.tol)
        error = jnp.where(is_blurred, np.nan, error)
    time_scale = jnp.where(found.turn > 0, (after - start) / found.turn, np.inf)
    return StepLimit(share, time_scale, error, Survey(start, passage, found.passage))


def with_switches_held(task: Task, bonds: Bonds, survey: Survey, for_derivatives: bool) -> Bonds:
    """Return H with each switch held on the branch that it takes in the surveyed double step."""
    signal, settings = surveyed_signal(bonds), _survey_settings(task, for_derivatives)
    assert signal is not None
    piece = piece_of_step(signal, survey.old, survey.new, survey.start, settings)
    return dataclasses.replace(bonds, signals=on_piece(bonds.signals, lax.stop_gradient(piece)))


def switch_shifts(bonds: Bonds, survey: Survey, t: Array) -> tuple[Array, Array] | None:
    """Return zeros whose tangents move the ends of a double step at `t` with their switches.

    It is None if a first derivative moves no switch.
    """
    signal = surveyed_signal(bonds)
    if signal is None or not moves_switches(signal, 1):
        return None
    start_shift, end_shift = shifts_of_step(signal, survey.old, survey.new, 1)
    # A switch does not follow the ends of the segment, as `t` does.
    drift = t - lax.stop_gradient(t)
    return (
        start_shift - jnp.where(survey.old.is_at_a_switch, drift, 0),
        end_shift - jnp.where(survey.new.is_at_a_switch, drift, 0),
    )
