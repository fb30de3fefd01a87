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
from ..signals.base import Combination, on_piece
from ..signals.passage import (
    ALL_CROSSED,
    Limits,
    Passage,
    moves_switches,
    piece_of_step,
    reach,
    shifts_of_step,
)
from ..solvers.problem import Segment
from .bonds import Bonds
from .task import Task

TIME_SCALES_IN_A_STRIDE = 4.0


class Surveyed(NamedTuple):
    """A stride's survey, which began at `near` and led from one passage to the next."""

    near: Array
    old: Passage
    new: Passage


class Allowed(NamedTuple):
    """How far a stride may go: to this share of its segment."""

    share: Array
    is_shorter: Array  # whether that is short of what was asked for
    slip: Array  # how closely the time of a switch there is known, or zero
    survey: Surveyed

    def until(self, task: Task, segment: Segment, share: Array) -> Surveyed:
        """The survey of a stride that ends at this share."""
        end = _limits(task, 0).surveyed_to(_time(segment, share))
        earlier = Passage(end, end, ALL_CROSSED, self.survey.new.has_set_out)  # type: ignore[arg-type]
        pairs = zip(earlier, self.survey.new, strict=True)
        new = Passage(*(jnp.where(share < self.share, a, b) for a, b in pairs))
        return self.survey._replace(new=new)


def _limits(task: Task, order: int) -> Limits:
    last_time = lax.stop_gradient(task.segments.end[-1])
    return Limits(task.span, last_time, TIME_SCALES_IN_A_STRIDE, order=order)


def _time(segment: Segment, share: Array) -> Array:
    return jnp.where(share == 1, segment.end, segment.start + share * (segment.end - segment.start))


def surveyed_signal(bonds: Bonds) -> Combination | None:
    return Combination.of_surveyed(bonds.signals)


def allowed(task: Task, index: Array, passage: Passage, shares: Array, order: int) -> Allowed:
    """Of a stride that would cover these `shares` of a segment."""
    bonds, segment = task.at(index)
    signal, limits, length = surveyed_signal(bonds), _limits(task, order), segment.end - segment.start
    assert signal is not None
    near = limits.resumed(passage, _time(segment, shares[0]), 2 * roundoff() * length)
    found = reach(signal, passage, near, limits.surveyed_to(_time(segment, shares[1])), limits)
    end = (found.passage.after - segment.start) / jnp.where(length > 0, length, 1)
    # Only a segment's very last stride ends at 1, which is how a derivative finds the saves.
    end = jnp.maximum(jnp.minimum(end, np.nextafter(shares.dtype.type(1), 0)), shares[0])
    share = jnp.where(found.is_whole, shares[1], jnp.where(passage.is_crossing, shares[0], end))
    width = found.passage.after - found.passage.before + 2 * roundoff() * length
    slip = jnp.where(found.is_stopped & ~passage.is_crossing, width, 0)
    return Allowed(share, ~found.is_whole, slip, Surveyed(near, passage, found.passage))


def pinned(task: Task, bonds: Bonds, survey: Surveyed, order: int) -> Bonds:
    """With the switches held for the stride."""
    signal = surveyed_signal(bonds)
    assert signal is not None
    piece = piece_of_step(signal, survey.old, survey.new, survey.near, _limits(task, order))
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
