"""What the watch needs to tell whether a grid resolves its potential and its absorbers."""

import dataclasses
import functools

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from ..methods.generator import Generator, on_lanes
from ..scalar.bounds import BoundOptions
from ..signals import Signal
from ..signals.field import missed_by
from ..signals.pieces import Look
from .grid_edges import Axis
from .reflection import Absorbers, reflection_rate
from .seen import Gauge

_LOOKS_IN_A_PASSAGE = 3
# The time scales of a potential between the points that one look in mid-step may stand for.
_TURN_BETWEEN_LOOKS = 4.0
# Looks are never closer than this share of the whole time.
_BRIEFEST = 1e-6


class Resolution(eqx.Module):
    """The sources of two rates of error, either of which may be absent."""

    aliased: Array | None  # δV at each level: see `grid/aliasing.py`
    ceiling: Array | None  # the most that δV counts as
    absorbers: tuple[Absorbers, ...]  # those along each of `axes`
    moves: bool = eqx.field(static=True)  # whether `at` adds to δV
    axes: tuple[Axis, ...] = eqx.field(static=True)
    gauges: tuple[Gauge, ...] = eqx.field(static=True)

    def at(self, generator: Generator, t: Array, dt: Array) -> "Resolution":
        """With the δV of the potentials that move, as they are at `t + dt`."""
        if not self.moves or self.aliased is None:
            return self
        total = self.aliased
        for drive in generator.varying:
            if (missed := missed_by(drive.signal)) is not None:
                # The first level holds the number by which the potential has been multiplied.
                diagonal, _ = drive.kernel.split_diagonal()
                assert diagonal is not None
                factor = functools.reduce(jnp.add, [part[:1] for part in diagonal.parts])
                total += factor * dataclasses.replace(drive, signal=missed).at(t, dt)
        return dataclasses.replace(self, aliased=capped(total, self.ceiling), moves=False)

    def rates(self, y: Array, populations: Array, density: bool) -> Array:
        """The `(gauges, k, lanes)` readings of planes."""
        rates = []
        if self.aliased is not None:
            rates.append(jnp.abs((populations * self.aliased[:, None]).sum(0)))
        if self.absorbers:
            pairs = zip(self.axes, self.absorbers, strict=True)
            rates.append(
                functools.reduce(jnp.add, [reflection_rate(*x, y, density) for x in pairs])
            )
        return jnp.stack(rates)

    def shortened(self, unseen: Array, generator: Generator, t: Array, left: Array) -> Array:
        """The time between looks that see a packet's flank, cut to integrate ⟨δV⟩ if it matters."""
        if self.aliased is None:
            return unseen
        if self.moves:
            # What lasts less long than this cannot shift a phase by the limit.
            briefest = _BRIEFEST * generator.span
            if self.ceiling is not None:
                briefest = jnp.maximum(briefest, self.gauges[0].limit / self.ceiling)
            unseen /= _LOOKS_IN_A_PASSAGE
            for drive in lax.stop_gradient(generator.varying):
                if (missed := missed_by(drive.signal)) is not None:
                    spans = jnp.broadcast_arrays(t, unseen, left, briefest, generator.span)
                    unseen = on_lanes(_longest_surveyed, missed, *spans)
            return unseen
        matters = jnp.abs(self.aliased).max(0) * unseen > self.gauges[0].limit
        return jnp.where(matters, unseen / _LOOKS_IN_A_PASSAGE, unseen)


def _longest_surveyed(
    missed: Signal, t: Array, longest: Array, left: Array, briefest: Array, span: Array
) -> Array:
    """By backtracking, a time from `t` in which nothing comes and goes between the points."""

    def tried(state: tuple[Array, Array]) -> tuple[Array, Array]:
        h, _ = state
        survey = missed.survey(Look(t, t + h, BoundOptions(jnp.asarray(False), False)))
        fits = ~(survey.may_switch | (survey.turn > _TURN_BETWEEN_LOOKS)) | ~(h > briefest)
        share = jnp.clip(0.7 * _TURN_BETWEEN_LOOKS / survey.turn, 1 / 16, 0.7)
        share = jnp.where(survey.may_switch, jnp.minimum(share, 0.25), share)
        return jnp.where(fits, h, jnp.maximum(share * h, briefest)), fits

    # A survey takes the range of the signals from a few samples, so it must resolve them.
    resolved = _TURN_BETWEEN_LOOKS * missed.time_scale(t, span)
    first = jnp.minimum(jnp.minimum(longest, left), resolved).astype(t.dtype)
    h, _ = lax.while_loop(lambda state: ~state[1], tried, (first, jnp.bool_(False)))
    return jnp.where(h < left, h, longest)


def capped(aliased: Array, ceiling: Array | None) -> Array:
    """A wall can do no more than to turn back what reaches it, however high it is."""
    return aliased if ceiling is None else jnp.clip(aliased, -ceiling[None], ceiling[None])
