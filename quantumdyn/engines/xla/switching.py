"""Cut a proposed step short, in each lane, where a survey of users' functions asks for it."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._precision import roundoff
from ...methods.generator import Generator, on_lanes
from ...signals import Signal
from ...signals.base import two_sum
from ...signals.passage import (
    Limits,
    Passage,
    Reach,
    blurs_derivatives,
    moves_switches,
    piece_of_step,
    reach,
    shifts_of_step,
)


class Course(NamedTuple):
    """A step of this `size`, from `offset` past the `origin` of a segment toward its `target`."""

    origin: Array
    offset: Array
    size: Array
    target: Array
    last: Array
    sign: int


class Cut(NamedTuple):
    generator: Generator  # with its switches held for the step
    passage: Passage  # after the step
    size: Array
    is_shorter: Array
    is_at_a_switch: Array
    turn: Array  # the time scales that the step covers
    slip: Array  # the error from not knowing the time of a switch more closely
    is_blurred: Array | bool  # see `blurs_derivatives`
    shifts: tuple[Array, Array] | None  # see `shifts_of_step`


def cut_short(
    generator: Generator,
    passage: Passage,
    course: Course,
    most_turn: Array | float,
    order: int,
    tol: Array,
    known_end: Passage | None = None,
) -> Cut:
    """With a `known_end`, the step is one that an earlier pass chose, and is not surveyed again."""
    signal, frozen = generator.surveyed, lax.stop_gradient(generator)
    assert signal is not None
    origin, offset, size, target, last, sign = course
    zero = jnp.zeros_like(offset)
    limits = Limits(frozen.span + zero, frozen.last_time + zero, most_turn + zero, sign, order)
    t, dt = two_sum(origin, sign * offset)
    near = limits.resumed(passage, t, roundoff() * offset)

    def reach_of_a_lane(
        own: Signal, passage: Passage, near: Array, far: Array, numbers: tuple[Array, Array, Array]
    ) -> Reach:
        return reach(own, passage, near, far, Limits(*numbers, sign, order))

    if known_end is None:
        far = limits.surveyed_to(jnp.where(last, target, origin + sign * (offset + size)))
        found = on_lanes(reach_of_a_lane, frozen.surveyed, passage, near, far, limits[:3])
    else:
        found = Reach(known_end, zero, zero == 0, near)
    new = found.passage

    # The step ends at the first time that has the switch's later state.
    end = jnp.maximum(new.before, new.after)
    allowed = jnp.clip(sign * ((end - t) - dt), 0, size)
    allowed = jnp.where(passage.is_crossing, 0, (offset + allowed) - offset)
    slip = zero
    is_blurred: Array | bool = False
    if not order:
        # A switch at an edge or a save time has been counted with that.
        is_inner = found.is_stopped & (new.before != target) & (new.after != target)
        width = jnp.abs(new.after - new.before) + roundoff() * offset * (origin != 0)
        slip = jnp.where(is_inner, width * _change(frozen, new.before, new.after), 0)
    elif known_end is None:
        change = _change(frozen, near, found.smooth_until)
        is_blurred = blurs_derivatives(near, found.smooth_until, change, frozen.span, tol)
    shifts = None
    if moves_switches(signal, order):
        shifts = on_lanes(functools.partial(shifts_of_step, order=order), signal, passage, new)
    return Cut(
        generator=generator.on_piece(piece_of_step(signal, passage, new, near, limits)),
        passage=new,
        size=jnp.where(found.is_whole, size, allowed),
        is_shorter=~found.is_whole,
        is_at_a_switch=found.is_stopped,
        turn=found.turn,
        slip=jnp.where(jnp.isfinite(slip), slip, 0),
        is_blurred=is_blurred,
        shifts=shifts,
    )


def _change(generator: Generator, before: Array, after: Array) -> Array:
    """About the norm of the change of H between two times."""
    total = zero = jnp.zeros_like(after)
    for drive in generator.varying:
        if drive.signal and drive.signal.needs_survey:
            change = jnp.abs(drive.at(after, zero) - drive.at(before, zero))
            total += drive.bound * (change.mean(0) if drive.is_field else change)
    return total
