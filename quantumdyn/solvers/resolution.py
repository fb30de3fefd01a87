"""What the watch needs to tell whether a grid resolves its potential and its absorbers."""

import dataclasses
import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import Numbers
from .._precision import real_dtype
from ..linalg import planes, shards
from ..methods.generator import Generator
from ..operators.driven import TimeOperator
from ..operators.fourier import Fourier
from ..operators.kernel import Kernel, with_lane
from ..operators.pointwise import parts_of
from ..operators.sharded import for_shards
from ..signals.field import missed_by
from ..signals.peaks import peak
from .grid_edges import Axis, Edges
from .reflection import Absorbers, absorbers_along, reflection_rate
from .seen import Gauge

# The limits, unless a grid's `edge_limit` allows more. docs/grids.md gives their errors.
_UNRESOLVED_AMPLITUDE, _REFLECTED_PROBABILITY = 1e-2, 1e-3
_LOOKS_IN_A_PASSAGE = 3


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
        return dataclasses.replace(self, aliased=_capped(total, self.ceiling), moves=False)

    def rates(self, y: Array, populations: Array, density: bool) -> Array:
        """The `(gauges, k, lanes)` readings of planes."""
        rates = []
        if self.aliased is not None:
            shift = planes.column_products(populations[:, None], self.aliased[:, None, None])
            rates.append(jnp.abs(shift))
        if self.absorbers:
            pairs = zip(self.axes, self.absorbers, strict=True)
            rates.append(
                functools.reduce(jnp.add, [reflection_rate(*x, y, density) for x in pairs])
            )
        return jnp.stack(rates)

    def shortened(self, unseen: Array) -> Array:
        """The time between looks that see a packet's flank, cut to integrate ⟨δV⟩ if it matters."""
        if self.aliased is None:
            return unseen
        if self.moves:
            return unseen / _LOOKS_IN_A_PASSAGE
        matters = jnp.abs(self.aliased).max(0) * unseen > self.gauges[0].limit
        return jnp.where(matters, unseen / _LOOKS_IN_A_PASSAGE, unseen)


def _capped(aliased: Array, ceiling: Array | None) -> Array:
    """A wall can do no more than to turn back what reaches it, however high it is."""
    return aliased if ceiling is None else jnp.clip(aliased, -ceiling[None], ceiling[None])


def kinetic_part(H: TimeOperator) -> Fourier | None:
    parts = (parts_of(a._kernel) for signal, a in H._terms if signal is None)
    return next((part.momentum for part in parts if part), None)


def resolution_of(
    H: TimeOperator, grid: Edges, start: Numbers, duration: Numbers
) -> Resolution | None:
    gauges, kinetic, ceiling = [], kinetic_part(H), None
    aliased = _aliased(H, start, duration)
    moves = any(missed_by(signal) is not None for signal, _ in H._terms)
    if moves and aliased is None:
        aliased = shards.split(jnp.zeros(H.shape[0], real_dtype()))
    if aliased is not None:
        ceiling = None if kinetic is None else kinetic.bound()
        aliased = _capped(aliased, ceiling)
        gauges.append(Gauge("unresolved", max(_UNRESOLVED_AMPLITUDE, math.sqrt(grid.limit))))
    axes = tuple(axis for axis in grid.axes if not axis.periodic)
    absorbers: tuple[Absorbers, ...] = ()
    if axes and (diagonal := _lossy_diagonal(H, start, duration)) is not None:
        gauges.append(Gauge("reflected", max(_REFLECTED_PROBABILITY, grid.limit)))
        # Slopes take time to compile, so they are left out where there can be none.
        sloped = any(a._tags.has_sloped_loss or not a._contracts for _, a in H._terms)
        energies = _energies(kinetic, H)
        absorbers = tuple(absorbers_along(x, *diagonal, energies, sloped=sloped) for x in axes)
    if not gauges:
        return None
    return Resolution(aliased, ceiling, absorbers, moves, axes if absorbers else (), tuple(gauges))


def _energies(kinetic: Fourier | None, H: TimeOperator) -> Array | None:
    """The kinetic energy of each plane wave, with one wave for each level."""
    energies = None if kinetic is None else kinetic.symbol.re
    return None if energies is None or energies.size != H.shape[0] else jnp.asarray(energies)


def _aliased(H: TimeOperator, start: Numbers, duration: Numbers) -> Array | None:
    """The δV of the potentials that keep their shape."""
    parts = []
    for signal, a in H._terms:
        if a._aliased is not None:
            parts.append(_row_sums(a._aliased))
            if signal is not None:
                parts[-1] *= jnp.abs(peak(signal, (start, start + duration)))
    return functools.reduce(jnp.add, parts) if parts else None


def _row_sums(kernel: Kernel) -> Array:
    """Their real parts, plus an uneven share of the imaginary ones, so that they do not cancel."""
    ones = shards.split(jnp.ones((kernel.size, 2, 1, 1), real_dtype()).at[:, 0].set(0.618))
    return planes.collapse(with_lane(for_shards(kernel)).act(ones))[:, 1, 0, 0]


def _lossy_diagonal(
    H: TimeOperator, start: Numbers, duration: Numbers
) -> tuple[Array, Array] | None:
    """W and V at each level, for H = T + V - iW. A loss under a real signal counts at its peak."""
    nodes = jax.tree.leaves(H, is_leaf=lambda node: isinstance(node, Fourier))
    if any(isinstance(x, Fourier) and x.symbol.re is None for x in nodes):
        return None  # imaginary time
    losses, potential = [], jnp.zeros(H.shape[0], real_dtype())
    for signal, a in H._terms:
        if a.hermitian or (signal is not None and (signal._is_field or not signal._is_real)):
            continue
        diagonal, _ = a._kernel.split_diagonal()
        if diagonal is not None and diagonal.im is not None:
            size = 1 if signal is None else peak(signal, (start, start + duration))
            losses.append(-size * jnp.asarray(diagonal.im))
    if not losses:
        return None
    for signal, a in H._terms:
        diagonal = a._kernel.split_diagonal()[0] if signal is None else None
        if diagonal is not None and diagonal.re is not None:
            potential += diagonal.re
    return functools.reduce(jnp.add, losses), potential
