"""Event location: cut a proposed step short where a user's function switches or changes fast.

`signals/passage.py` does that for one lane. Here it is done for all the lanes of a step.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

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
from ...signals.pieces import Piece


class Course(NamedTuple):
    """A step of this `size`, from `offset` past the `origin` of a segment toward its `target`."""

    origin: Array
    offset: Array
    size: Array
    target: Array
    last: Array
    sign: int


class Survey(NamedTuple):
    """What the users' functions allow of a step."""

    piece: Piece  # on which their switches are held for the step
    earlier_passage: Passage
    passage: Passage  # after the step
    size: Array
    is_shorter: Array
    is_at_a_switch: Array
    turn: Array  # the time scales that the step covers
    timing_error: Array  # from not knowing the time of a switch more closely
    is_blurred: Array | bool  # see `blurs_derivatives`

    def shifts(self, generator: Generator, order: int) -> list[tuple[Array, Array]]:
        """Zeros with the derivatives of the step's two ends, if those can be moving switches."""
        signal = generator.surveyed
        if signal is None or not moves_switches(signal, order):
            return []
        of_a_lane = functools.partial(shifts_of_step, order=order)
        return [on_lanes(of_a_lane, signal, self.earlier_passage, self.passage)]


def survey_step(
    generator: Generator,
    passage: Passage,
    course: Course,
    most_turn: Array | float,
    order: int,
    tol: Array,
    known_end: Passage | None = None,
) -> Survey:
    """Shorten a step until it holds no switch, and at most `most_turn` time scales.

    `order` is that of the derivatives. With a `known_end`, the step is one that an earlier pass
    chose, and is not surveyed again.
    """
    signal = generator.surveyed
    assert signal is not None
    origin, offset, size, target, last, sign = course
    zero = jnp.zeros_like(offset)
    limits = Limits(
        generator.span + zero, generator.last_time + zero, most_turn + zero, sign, order
    )
    t, dt = two_sum(origin, sign * offset)
    near = limits.resumed(passage, t, roundoff() * offset)

    def reach_of_a_lane(
        own: Signal, passage: Passage, near: Array, far: Array, numbers: tuple[Array, Array, Array]
    ) -> Reach:
        return reach(own, passage, near, far, Limits(*numbers, sign, order))

    if known_end is None:
        far = limits.surveyed_to(jnp.where(last, target, origin + sign * (offset + size)))
        found = on_lanes(reach_of_a_lane, signal, passage, near, far, limits[:3])
    else:
        found = Reach(known_end, zero, zero == 0, near)
    new = found.passage

    # The step ends at the first time that has the switch's later state.
    end = jnp.maximum(new.before, new.after)
    allowed = jnp.clip(sign * ((end - t) - dt), 0, size)
    allowed = jnp.where(passage.is_crossing, 0, (offset + allowed) - offset)
    timing_error = zero
    is_blurred: Array | bool = False
    if not order:
        # A switch at an edge or a save time has been counted with that.
        is_inner = found.is_stopped & (new.before != target) & (new.after != target)
        width = jnp.abs(new.after - new.before) + roundoff() * offset * (origin != 0)
        timing_error = jnp.where(is_inner, width * _change(generator, new.before, new.after), 0)
    elif known_end is None:
        change = _change(generator, near, found.smooth_until)
        is_blurred = blurs_derivatives(near, found.smooth_until, change, generator.span, tol)
    return Survey(
        piece=piece_of_step(signal, passage, new, near, limits),
        earlier_passage=passage,
        passage=new,
        size=jnp.where(found.is_whole, size, allowed),
        is_shorter=~found.is_whole,
        is_at_a_switch=found.is_stopped,
        turn=found.turn,
        timing_error=jnp.where(jnp.isfinite(timing_error), timing_error, 0),
        is_blurred=is_blurred,
    )


def _change(generator: Generator, before: Array, after: Array) -> Array:
    """About the norm of the change of H between two times."""
    total = zero = jnp.zeros_like(after)
    for drive in generator.varying:
        if drive.signal and drive.signal.needs_survey:
            change = jnp.abs(drive.at(after, zero) - drive.at(before, zero))
            total += drive.bound * (change.mean(0) if drive.is_field else change)
    return total
