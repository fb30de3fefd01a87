"""A chain's steps. They go in *strides*: two steps, checked by one of twice their length."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._precision import is_double, real_dtype, roundoff
from ..engines.xla.controller import Controller, equal_steps
from ..engines.xla.walk import Stepper
from ..errors import Status
from ..linalg.tables import with_row
from ..methods.step import select
from ..signals.passage import Passage, surveyed_time_scale
from ..solvers.arguments import worst_failed
from .bonds import Outline
from .contractions import distance
from .layers import Chain, with_centres
from .runs import (
    Losses,
    bond_stages,
    next_truncation,
    rounding_of_a_stride,
    splitting_error,
    tried_at_a_stage,
)
from .switching import (
    TIME_SCALES,
    Surveyed,
    allowed_stride,
    blank_survey,
    pinned,
    shifts,
    surveyed_signal,
)
from .task import Task, with_weight

# Of a bond's norm in one stride, so that errors fall as the order says.
MOST_RADIANS = 3.0
# Shares of `tol`. The last is for each stride, so that a jump in a user's function can be crossed.
_FOR_SPLITTING, _BELOW_MAX_BOND, _FOR_A_JUMP = 0.5, 0.05, 0.002
# Strides settle at about this multiple of the first: from 1.2 to 9 in Ising, XY and XXX chains.
_USUAL_GROWTH = 2.0
# About the error in a radian, at one radian a step.
_ERROR_CONSTANTS = {2: 0.1, 4: 3e-4}


def blind_stride(task: Task, rate: Array, time_scale: Array, error: Array) -> Array:
    """One that suits any state, for this error in a radian."""
    radians = (error / _ERROR_CONSTANTS[task.order]) ** (1 / task.order)
    return 2 * radians / (2 * rate + 1 / time_scale)


def _first_stride(task: Task, rate: Array, time_scale: Array) -> Array:
    radians = jnp.maximum(task.root_of_bonds * rate * task.span, 1)
    return blind_stride(task, rate, time_scale, _FOR_SPLITTING * task.tol / radians)


def expected_strides(task: Task) -> Array:
    """For the performance model."""

    def in_a_segment(index: Array) -> Array:
        bonds, (start, end, *_) = task.at(index)
        rate = bonds.outline(start, 0 * start, end - start).rate
        scale = bonds.time_scale((start + end) / 2, task.span)
        if signal := surveyed_signal(bonds):
            short = (start + end) / 2, (end - start) / 1024
            scale = jnp.minimum(scale, surveyed_time_scale(signal, *short))
        wish = _USUAL_GROWTH * _first_stride(task, rate, scale) if task.dt is None else 2 * task.dt
        longest = jnp.minimum(jnp.minimum(wish, TIME_SCALES * scale), MOST_RADIANS / rate)
        return jnp.where(end > start, _pieces(end - start, longest), 0)

    return jax.vmap(in_a_segment)(jnp.arange(len(task.segments.start))).sum()


def _pieces(length: Array, longest: Array) -> Array:
    return jnp.maximum(equal_steps(length, longest, 1e-5), 1)


class Report(NamedTuple):
    status: Array
    steps: Array
    rejected: Array
    bond: Array
    splitting: Array
    truncation: Array
    discarded: Array
    rounding: Array
    top_shares: Array  # the highest readings of the watch on oscillators' cuts


class Strides(NamedTuple):
    """One stride, or a table of them."""

    segments: Array
    shares: Array  # of the segment, at which it starts and ends
    survey: Surveyed | None  # of users' functions


class _Cursor(NamedTuple):
    share: Array  # of the segment that is done
    wish: Array  # the next stride's length, or zero before the first
    trusted: Array  # the longest stride that needs no check
    pace: Array  # the splitting error in unit time at the last check
    passage: Passage | None  # if users' functions are surveyed


def _next_stride(
    task: Task, index: Array, cursor: _Cursor, for_derivatives: bool
) -> tuple[Strides, Outline, Array]:
    """The stride, H over it, and the error from not knowing the time of a switch more closely."""
    bonds, (start, end, *_) = task.at(index)
    offset, left = cursor.share * (end - start), (1 - cursor.share) * (end - start)
    scale = bonds.time_scale(start + offset, task.span)
    wish = cursor.wish if task.dt is None else 2 * task.dt
    longest = jnp.minimum(jnp.minimum(left, TIME_SCALES * scale), jnp.where(wish > 0, wish, np.inf))
    allowed = None
    if cursor.passage is not None:
        # A little further, since equal strides may exceed `longest` by their slack.
        furthest = jnp.where(1.001 * longest < left, (offset + 1.001 * longest) / (end - start), 1)
        asked = jnp.stack([cursor.share, furthest])
        allowed = allowed_stride(task, index, cursor.passage, asked, for_derivatives)
        longest = (allowed.share - cursor.share) * (end - start)
        bonds = pinned(task, bonds, allowed.survey, for_derivatives)
    outline = bonds.outline(start, offset, longest)
    if task.dt is None:
        felt = scale if allowed is None else jnp.minimum(scale, allowed.time_scale)
        wish = jnp.where(wish > 0, wish, _first_stride(task, outline.rate, felt))
        if for_derivatives:
            # The state may stand still, and then tells nothing of its derivative's error.
            wish = jnp.minimum(wish, blind_stride(task, outline.rate, felt, task.tol))
    longest = jnp.minimum(jnp.minimum(wish, TIME_SCALES * scale), MOST_RADIANS / outline.rate)
    pieces = jnp.where(left > 0, _pieces(left, longest), 1)
    share = jnp.where(pieces == 1, 1, cursor.share + (1 - cursor.share) / pieces)
    survey, slip = None, jnp.zeros_like(share)
    if allowed is not None:
        share, survey, slip = allowed.up_to(task, index, share)
    return Strides(index, jnp.stack([cursor.share, share]), survey), outline, slip


def gates_in(task: Task, stride: Strides, stirred: bool, part: Array, first: Array) -> Array:
    """For a `part` of the stride. Only a run for derivatives is `stirred`."""
    (index, shares, survey), stir = stride, None
    bonds, (start, end, *_) = task.at(index)
    offset, length = shares[0] * (end - start), (shares[1] - shares[0]) * (end - start)
    if stirred:
        stir = task.stir(length) * (part[1] - part[0])
    if survey is not None:
        if stirred and (moved := shifts(bonds, survey, start + offset)):
            offset, length = offset + moved[0], length + (moved[1] - moved[0])
        bonds = pinned(task, bonds, survey, stirred)
    return bonds.gates(start, offset + length * part, first, stir=stir)


def _judged(
    task: Task,
    cursor: _Cursor,
    length: Array,
    checked: Array,
    losses: Losses,
    apart: Array,
    unseen: Array,
) -> tuple[Array, Array, _Cursor]:
    """Whether a stride is short enough, its splitting error, and how to go on."""
    noise = losses.truncation.sum() + rounding_of_a_stride(task.order, len(task.initial))
    error = jnp.where(checked, splitting_error(task.order, apart), cursor.pace * length)
    # What is cut off also sets the runs apart, and no shorter stride would cure that.
    sure = splitting_error(task.order, jnp.maximum(apart - noise, 0)) * checked
    sure += jnp.maximum(unseen - _FOR_A_JUMP * task.tol, 0)
    allowed = _FOR_SPLITTING * task.tol * task.share_of_time(length)
    fits = (sure <= allowed) | (length == 0) | (task.dt is not None)
    seen = jnp.where(fits, error, sure)
    factor = Controller(power=task.order, safety=0.9, most_growth=3).growth(seen / allowed)
    wish = length * jnp.where(seen > 0, factor, 3)
    # Neither noise nor the end of a segment is a reason to go slower.
    may_slow = ~fits | (checked & (sure > 0.65 * allowed))
    wish = jnp.where(may_slow, wish, jnp.maximum(wish, jnp.maximum(cursor.wish, length)))
    is_constant = all(signal is None for signal in task.bonds.signals)
    drowned = is_constant & fits & (losses.truncation[1] > 3 * jnp.maximum(error, allowed))
    trusted = jnp.where(drowned, jnp.where(checked, 1.1 * length, cursor.trusted), 0)
    pace = jnp.where(length > 0, error / length, cursor.pace)
    return fits, error + unseen, cursor._replace(wish=wish, trusted=trusted, pace=pace)


def march(task: Task, *, for_derivatives: bool = False) -> tuple[Any, Report, Strides]:
    """The saved states and values. The strides are listed only `for_derivatives`."""
    stages = bond_stages(task, for_derivatives=for_derivatives)

    def stride(index: Array, carry: tuple[Chain, _Cursor, Report, Strides]) -> Any:
        chain, cursor, report, strides = carry
        planned, outline, slip = _next_stride(task, index, cursor, for_derivatives)
        (start, end, *_), share = task.at(index)[1], planned.shares[1]
        length = (share - cursor.share) * (end - start)
        stage = (report.bond > np.array(stages, np.int32)).sum(dtype=np.int32)
        gates_of = functools.partial(gates_in, task, planned, for_derivatives)
        checked = length > cursor.trusted
        after, losses, apart = tried_at_a_stage(task, gates_of, stages, report.bond, chain, checked)
        unseen = task.root_of_bonds * length * outline.unseen
        fits, error, cursor = _judged(task, cursor, length, checked, losses, apart, unseen)
        negligible = _BELOW_MAX_BOND * task.tol * task.share_of_time(length)
        has_room = fits & (report.bond < task.max_bond)
        taken = fits & ~(has_room & (losses.truncation[1] > negligible))
        grows = has_room & (next_truncation(losses, outline.rate * length) > negligible)
        clock = length if is_double() else length + jnp.abs(start)
        rounding = 4 * roundoff() * clock * (task.root_of_bonds * outline.rate + outline.shift)
        rounding += rounding_of_a_stride(task.order, len(task.initial)) + slip
        if for_derivatives:
            rounding += task.root_of_bonds * task.stir(length)
            number = report.steps // 2
            strides = jax.tree.map(lambda table, x: with_row(table, number, x), strides, planned)
        gains = (error, losses.truncation[1], losses.discarded[1], rounding)
        ahead = 2 * (1 - share) * (end - start) * outline.lasting_rate / MOST_RADIANS
        spare = task.max_steps + 2 * index - report.steps - report.rejected
        moves = (share > cursor.share) | (end == start)
        if planned.survey is not None:
            moves |= planned.survey.new.differs_from(planned.survey.old)
            cursor = cursor._replace(passage=select(taken, planned.survey.new, cursor.passage))
        status = worst_failed(
            {
                Status.STEP_LIMIT: (ahead <= spare) & moves,
                Status.NOT_FINITE: jnp.isfinite(apart + error + outline.rate + slip),
                Status.NOT_HERMITIAN: outline.is_hermitian,
            }
        )
        counts = (
            report.steps + 2 * taken,
            report.rejected + 2 * ~taken,
            jnp.array(stages, np.int32)[stage + grows],
        )
        sums = (total + jnp.where(taken, x, 0) for total, x in zip(report[4:8], gains, strict=True))
        cursor = cursor._replace(share=jnp.where(taken, share, cursor.share))
        chain = select(taken, after, chain)
        tops = jnp.maximum(report.top_shares, task.top_shares(chain))
        return chain, cursor, Report._make((status, *counts, *sums, tops)), strides

    def enter(index: Array, carry: Any) -> Any:
        (chain, cursor, *rest), (start, end, *_) = carry, task.at(index)[1]
        # A derivative by an edge or a time needs a stride even where there is no time.
        share = jnp.where((end > start) | for_derivatives, 0 * start, 1)
        return chain, cursor._replace(share=share), *rest

    def save(index: Array, carry: Any, saves: Any) -> Any:
        *_, slot, is_save = task.at(index)[1]
        return task.saved(saves, slot, is_save, lambda: task.snapshot(carry[0].tensors))

    stepper = Stepper(enter, lambda _, own: (own[1].share < 1) & (own[2].status == 0), stride)
    zero, none, chain = jnp.zeros((), real_dtype()), jnp.int32(0), task.first_chain()
    lost = zero
    if task.initial.shape[1] > task.max_bond:
        whole = with_centres(with_weight(task.initial, zero + 1))
        lost = distance(whole, chain.tensors)
    count = len(task.segments.start)
    room = (task.max_steps // 2 + count + 1) * for_derivatives
    survey = blank_survey(zero) if surveyed_signal(task.bonds) else None
    blank = Strides(none, jnp.stack([zero, zero]), survey)
    strides = jax.tree.map(lambda x: jnp.broadcast_to(x, (room, *x.shape)), blank)
    errors, tops = (zero, lost, lost**2, zero), task.top_shares(chain)
    report = Report(task.input_status, none, none, none + stages[0], *errors, tops)
    first = (chain, _Cursor(zero, zero, zero, zero, survey and survey.new), report, strides)
    (*_, report, strides), saves = stepper.walk(count, jnp.int32, save, first, task.blank_saves())
    return saves, report, strides
