"""Build the `Resolution` of a Hamiltonian on a grid, from its potentials and its losses."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import Numbers
from .._precision import real_dtype
from ..engines.xla.sampling import sampled
from ..linalg import planes, shards
from ..linalg.split import Split
from ..operators.driven import TimeOperator
from ..operators.fourier import Fourier
from ..operators.kernel import Kernel, with_lane
from ..operators.pointwise import parts_of
from ..operators.sharded import for_shards
from ..signals import Signal
from ..signals.base import Sum
from ..signals.field import missed_by
from ..signals.peaks import peak
from ..watch.grid_edges import Edges
from ..watch.reflection import Absorbers, absorbers_along
from ..watch.resolution import Resolution, capped
from ..watch.seen import Gauge
from .arguments import MAX_STEPS

# The limits, unless a grid's `edge_limit` allows more. docs/grids.md gives their errors.
_UNRESOLVED_AMPLITUDE, _REFLECTED_PROBABILITY = 1e-2, 1e-3
# Where in a step a signal is sampled for its peak.
_NODES = (1 / 6, 1 / 2, 5 / 6)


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
        aliased = capped(aliased, ceiling)
        gauges.append(Gauge("unresolved", max(_UNRESOLVED_AMPLITUDE, math.sqrt(grid.limit))))
    axes = tuple(axis for axis in grid.axes if not axis.periodic)
    absorbers: tuple[Absorbers, ...] = ()
    if axes and (diagonal := _lossy_diagonal(H, start, duration)) is not None:
        gauges.append(Gauge("reflected", max(_REFLECTED_PROBABILITY, grid.limit)))
        # Slopes take time to compile, so they are left out where there can be none.
        sloped = any(
            a._tags.has_sloped_loss or not a._contracts or (a.hermitian and s and not s.is_real)
            for s, a in H._terms
        )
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
                parts[-1] *= _peak_magnitude(signal, start, start + duration)
    return functools.reduce(jnp.add, parts) if parts else None


def _peak_magnitude(signal: Signal, start: Numbers, end: Numbers) -> Array:
    if not signal.needs_survey:
        return jnp.abs(peak(signal, (start, end)))

    # The parameters of a user's function need not tell where its pulses are.
    def after_a_step(most: Array, local: Signal, t: Array, length: Array) -> Array:
        values = jax.vmap(lambda dt: local.value_at(t, dt))(length * jnp.asarray(_NODES, t.dtype))
        return jnp.maximum(most, jnp.abs(values).max().astype(most.dtype))

    ends = jnp.asarray([start, end], real_dtype())
    return sampled(signal, ends, after_a_step, jnp.zeros_like(ends[0]), MAX_STEPS)


def _row_sums(kernel: Kernel) -> Array:
    """Their real parts, plus an uneven share of the imaginary ones, so that they do not cancel."""
    ones = shards.split(jnp.ones((kernel.size, 2, 1, 1), real_dtype()).at[:, 0].set(0.618))
    return planes.collapse(with_lane(for_shards(kernel)).act(ones))[:, 1, 0, 0]


def _lossy_diagonal(
    H: TimeOperator, start: Numbers, duration: Numbers
) -> tuple[Array, Array] | None:
    """W and V at each level, for H = T + V - iW. A loss that changes counts at its peak."""
    nodes = jax.tree.leaves(H, is_leaf=lambda node: isinstance(node, Fourier))
    if any(isinstance(x, Fourier) and x.symbol.re is None for x in nodes):
        return None  # imaginary time
    constant, driven = list[Split](), list[tuple[Signal, Split]]()
    for signal, a in H._terms:
        is_real = signal is None or signal.is_real
        if signal is not None and is_real and a.hermitian:
            continue
        if (diagonal := a._kernel.split_diagonal()[0]) is None:
            continue
        if signal is None:
            constant.append(Split(diagonal.re, None if a.hermitian else diagonal.im))
        elif diagonal.im is not None or not is_real:
            driven.append((signal, diagonal))
    losses = [-jnp.asarray(diagonal.im) for diagonal in constant if diagonal.im is not None]
    if driven:
        losses.append(_peak_loss(driven, jnp.asarray([start, start + duration], real_dtype())))
    if not losses:
        return None
    potentials = [diagonal.re for diagonal in constant if diagonal.re is not None]
    zero = jnp.zeros(H.shape[0], real_dtype())
    return functools.reduce(jnp.add, losses), functools.reduce(jnp.add, potentials, zero)


def _peak_loss(terms: list[tuple[Signal, Split]], ends: Array) -> Array:
    """At each level, the most that -Im Σ signal · diagonal reaches between two times.

    The terms are summed first, since the losses of a term and of its conjugate cancel.
    """
    signals, diagonals = zip(*terms, strict=True)

    def after_a_step(most: Array, local: Signal, t: Array, length: Array) -> Array:
        assert isinstance(local, Sum)
        pairs = list(zip(local.operands, diagonals, strict=True))

        def loss(dt: Array) -> Array:
            return -jnp.imag(sum(s.value_at(t, dt) * diagonal.join() for s, diagonal in pairs))

        losses = jax.vmap(loss)(length * jnp.asarray(_NODES, t.dtype))
        return jnp.maximum(most, losses.max(0).astype(most.dtype))

    first = jnp.full(len(diagonals[0].parts[0]), -jnp.inf, real_dtype())
    most = sampled(Sum(signals), ends, after_a_step, first, MAX_STEPS)
    return jnp.where(jnp.isfinite(most), most, 0)
