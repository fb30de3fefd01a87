"""Choose the length of a double step, and accept or reject it.

The error is controlled per unit of time: a double step of length h may have a splitting error of
tol·h/(2·span). The next length is 0.9·h·(allowed/error)^(1/order), the elementary controller of
Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, section II.4.

A place in a segment of time is a *share* of it, from 0 to 1, so that it moves with the segment's
ends in a derivative.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engines.xla.controller import Controller, equal_steps
from ..signals.passage import Passage, surveyed_time_scale
from .bond_growth import Attempt
from .bonds import Bounds
from .double_step import FINE
from .splitting import double_step_rounding, splitting_error
from .switching import (
    MOST_TIME_SCALES,
    Survey,
    surveyed_limit,
    surveyed_signal,
    switch_shifts,
    with_switches_held,
)
from .task import Task

# The longest double step times the norm of a bond, so that errors fall as the order says.
MOST_RADIANS = 3.0
# The share of `tol` for the splitting error of the whole evolution.
_SPLITTING_SHARE = 0.5
# The share of `tol` that each double step may spend on the fit error of a user's function, so that
# a jump in one can be crossed.
_JUMP_SHARE = 0.002
# Double steps settle at about this multiple of the first: 1.2 to 9 in Ising, XY and XXX chains.
_USUAL_GROWTH = 2.0
# The largest factor from the length of one double step to that of the next.
_MOST_GROWTH = 3
# By order, about the error in a radian, at one radian a step.
_ERROR_CONSTANTS = {2: 0.1, 4: 3e-4}


class DoubleStep(NamedTuple):
    """Where a double step lies in time. In a table of them, each field has a leading axis."""

    segment: Array  # the index of its segment
    shares: Array  # (2,): those of the segment at which it starts and ends
    survey: Survey | None  # if users' functions are surveyed


class StepState(NamedTuple):
    """What the choice of a length carries from one double step to the next."""

    share: Array  # of the current segment that is done
    next_length: Array  # the proposal, or zero before the first double step
    unchecked_length: Array  # up to this length, the coarse run is skipped
    error_rate: Array  # the splitting error in unit time, at the last check
    passage: Passage | None  # the state of event location, if users' functions are surveyed


class Plan(NamedTuple):
    """The double step to attempt next."""

    step: DoubleStep
    bounds: Bounds  # of H over it
    timing_error: Array  # from not knowing the time of a switch more closely


class Assessment(NamedTuple):
    """What step control makes of an attempt."""

    is_short_enough: Array
    error: Array  # from the splitting, and from the fit of users' functions
    control: StepState  # with the next length, but still at the old share


def _a_priori_length(task: Task, bond_norm: Array, time_scale: Array, error: Array) -> Array:
    """Return the length of a double step that has about this `error` in a radian, in any state."""
    radians = (error / _ERROR_CONSTANTS[task.order]) ** (1 / task.order)
    return 2 * radians / (2 * bond_norm + 1 / time_scale)


def _first_length(task: Task, bond_norm: Array, time_scale: Array) -> Array:
    total_radians = jnp.maximum(task.sqrt_bonds * bond_norm * task.span, 1)
    error = _SPLITTING_SHARE * task.tol / total_radians
    return _a_priori_length(task, bond_norm, time_scale, error)


def _capped(length: Array, bond_norm: Array, time_scale: Array) -> Array:
    return jnp.minimum(jnp.minimum(length, MOST_TIME_SCALES * time_scale), MOST_RADIANS / bond_norm)


def _step_count(length: Array, longest: Array) -> Array:
    return jnp.maximum(equal_steps(length, longest, 1e-5), 1)


def expected_double_steps(task: Task) -> Array:
    """Estimate how many double steps the evolution will take, for the performance model."""

    def in_a_segment(index: Array) -> Array:
        bonds, (start, end, *_) = task.at(index)
        bond_norm = bonds.bounds(start, 0 * start, end - start).bond_norm
        time_scale = bonds.time_scale((start + end) / 2, task.span)
        if signal := surveyed_signal(bonds):
            surveyed = surveyed_time_scale(signal, (start + end) / 2, (end - start) / 1024)
            time_scale = jnp.minimum(time_scale, surveyed)
        if task.dt is None:
            usual = _USUAL_GROWTH * _first_length(task, bond_norm, time_scale)
        else:
            usual = 2 * task.dt
        longest = _capped(usual, bond_norm, time_scale)
        return jnp.where(end > start, _step_count(end - start, longest), 0)

    return jax.vmap(in_a_segment)(jnp.arange(len(task.segments.start))).sum()


def plan_double_step(task: Task, index: Array, control: StepState, for_derivatives: bool) -> Plan:
    """Plan the next double step in the segment `index`, as one of equal ones that finish it."""
    bonds, (start, end, *_) = task.at(index)
    done = control.share
    offset, remaining = done * (end - start), (1 - done) * (end - start)
    time_scale = bonds.time_scale(start + offset, task.span)
    proposed = control.next_length if task.dt is None else 2 * task.dt

    # H is bounded over a window that holds the double step, whose length depends on those bounds.
    window = jnp.minimum(remaining, MOST_TIME_SCALES * time_scale)
    window = jnp.minimum(window, jnp.where(proposed > 0, proposed, np.inf))
    limit = None
    if control.passage is not None:
        # A little further, since equal steps may exceed the window by their slack.
        furthest = jnp.where(
            1.001 * window < remaining, (offset + 1.001 * window) / (end - start), 1
        )
        shares = jnp.stack([done, furthest])
        limit = surveyed_limit(task, index, control.passage, shares, for_derivatives)
        window = (limit.share - done) * (end - start)
        bonds = with_switches_held(task, bonds, limit.survey, for_derivatives)
    bounds = bonds.bounds(start, offset, window)

    if task.dt is None:
        shortest_scale = time_scale if limit is None else jnp.minimum(time_scale, limit.time_scale)
        first_length = _first_length(task, bounds.bond_norm, shortest_scale)
        proposed = jnp.where(proposed > 0, proposed, first_length)
        if for_derivatives:
            # The state may stand still, and then tells nothing of its derivative's error.
            safe_length = _a_priori_length(task, bounds.bond_norm, shortest_scale, task.tol)
            proposed = jnp.minimum(proposed, safe_length)

    longest = _capped(proposed, bounds.bond_norm, time_scale)
    count = jnp.where(remaining > 0, _step_count(remaining, longest), 1)
    share = jnp.where(count == 1, 1, done + (1 - done) / count)
    survey, timing_error = None, jnp.zeros_like(share)
    if limit is not None:
        share, survey, timing_error = limit.applied_to(task, index, share)
    return Plan(DoubleStep(index, jnp.stack([done, share]), survey), bounds, timing_error)


def layer_gates(
    task: Task, step: DoubleStep, interval: Array, first: Array, *, for_derivatives: bool
) -> Array:
    """Return the gates of the layer that covers this `(2,)` `interval` of a double step."""
    bonds, (start, end, *_) = task.at(step.segment)
    offset = step.shares[0] * (end - start)
    length = (step.shares[1] - step.shares[0]) * (end - start)
    perturbation = None
    if for_derivatives:
        perturbation = task.perturbation(length) * (interval[1] - interval[0])
    if step.survey is not None:
        if for_derivatives and (shifts := switch_shifts(bonds, step.survey, start + offset)):
            start_shift, end_shift = shifts
            offset, length = offset + start_shift, length + (end_shift - start_shift)
        bonds = with_switches_held(task, bonds, step.survey, for_derivatives)
    return bonds.gates(start, offset + length * interval, first, perturbation=perturbation)


def assess_attempt(
    task: Task,
    control: StepState,
    attempt: Attempt,
    length: Array,
    checked: Array,
    fit_error: Array,
) -> Assessment:
    """Compare a double step's error with its share of `tol`, and propose the next length."""
    order, losses, difference = task.order, attempt.losses, attempt.difference
    error = jnp.where(checked, splitting_error(order, difference), control.error_rate * length)
    # Truncation and rounding also set the two runs apart, and no shorter step would cure that.
    noise = losses.truncation.sum() + double_step_rounding(order, len(task.initial))
    curable = splitting_error(order, jnp.maximum(difference - noise, 0)) * checked
    curable += jnp.maximum(fit_error - _JUMP_SHARE * task.tol, 0)
    allowed = _SPLITTING_SHARE * task.tol * task.share_of_time(length)
    is_short_enough = (curable <= allowed) | (length == 0) | (task.dt is not None)

    measured = jnp.where(is_short_enough, error, curable)
    growth = Controller(power=order, safety=0.9, most_growth=_MOST_GROWTH).growth(
        measured / allowed
    )
    next_length = length * jnp.where(measured > 0, growth, _MOST_GROWTH)
    # Neither noise nor the end of a segment is a reason to go slower.
    may_shrink = ~is_short_enough | (checked & (curable > 0.65 * allowed))
    unshrunk = jnp.maximum(next_length, jnp.maximum(control.next_length, length))

    # While truncation dominates the error of a constant H, steps of about this length go unchecked.
    is_constant = all(signal is None for signal in task.bonds.signals)
    truncation_dominates = losses.truncation[FINE] > 3 * jnp.maximum(error, allowed)
    skips_checks = is_constant & is_short_enough & truncation_dominates
    unchecked_length = jnp.where(checked, 1.1 * length, control.unchecked_length)

    control = control._replace(
        next_length=jnp.where(may_shrink, next_length, unshrunk),
        unchecked_length=jnp.where(skips_checks, unchecked_length, 0),
        error_rate=jnp.where(length > 0, error / length, control.error_rate),
    )
    return Assessment(is_short_enough, error + fit_error, control)
