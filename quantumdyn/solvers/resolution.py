"""What the watch needs to tell whether a grid resolves its potential and its absorbers."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import Numbers
from .._precision import real_dtype
from ..linalg import planes, shards
from ..operators.driven import TimeOperator
from ..operators.fourier import Fourier
from ..operators.kernel import Kernel, with_lane
from ..operators.pointwise import parts_of
from ..operators.sharded import for_shards
from ..signals.peaks import peak
from .grid_edges import Axis, Edges
from .reflection import layers_along, reflection_rate
from .seen import Gauge

# The limits, unless a grid's `edge_limit` allows more. docs/grids.md gives their errors.
_UNRESOLVED_AMPLITUDE, _REFLECTED_PROBABILITY = 1e-2, 1e-3
_LOOKS_IN_A_PASSAGE = 3


class Resolution(eqx.Module):
    """The sources of two rates of error, either of which may be absent."""

    aliased: Array | None  # δV at each level: see `grid/aliasing.py`
    layers: tuple[Array, ...]  # the absorbers along each of `axes`
    axes: tuple[Axis, ...] = eqx.field(static=True)
    gauges: tuple[Gauge, ...] = eqx.field(static=True)

    def rates(self, y: Array, populations: Array, density: bool) -> Array:
        """The `(gauges, k, lanes)` readings of planes."""
        rates = []
        if self.aliased is not None:
            shift = planes.column_products(populations[:, None], self.aliased[:, None, None])
            rates.append(jnp.abs(shift))
        if self.layers:
            pairs = zip(self.axes, self.layers, strict=True)
            rates.append(
                functools.reduce(jnp.add, [reflection_rate(*x, y, density) for x in pairs])
            )
        return jnp.stack(rates)

    def shortened(self, unseen: Array) -> Array:
        """The time between looks that see a packet's flank, cut to integrate ⟨δV⟩ if it matters."""
        if self.aliased is None:
            return unseen
        matters = jnp.abs(self.aliased).max(0) * unseen > self.gauges[0].limit
        return jnp.where(matters, unseen / _LOOKS_IN_A_PASSAGE, unseen)


def kinetic_part(H: TimeOperator) -> Fourier | None:
    parts = (parts_of(a._kernel) for signal, a in H._terms if signal is None)
    return next((part.momentum for part in parts if part), None)


def resolution_of(
    H: TimeOperator, grid: Edges, start: Numbers, duration: Numbers
) -> Resolution | None:
    gauges = []
    if (aliased := _aliased(H, start, duration)) is not None:
        gauges.append(Gauge("unresolved", max(_UNRESOLVED_AMPLITUDE, math.sqrt(grid.limit))))
    axes = tuple(axis for axis in grid.axes if not axis.periodic)
    layers: tuple[Array, ...] = ()
    if (losses := _losses(H)) is not None and axes:
        gauges.append(Gauge("reflected", max(_REFLECTED_PROBABILITY, grid.limit)))
        layers = tuple(layers_along(axis, losses) for axis in axes)
    return Resolution(aliased, layers, axes if layers else (), tuple(gauges)) if gauges else None


def _aliased(H: TimeOperator, start: Numbers, duration: Numbers) -> Array | None:
    parts = []
    for signal, a in H._terms:
        if a._aliased is not None:
            parts.append(_row_sums(a._aliased))
            # A potential that moves has been sampled with its signals' values already.
            if signal is not None and not signal._is_field:
                parts[-1] *= jnp.abs(peak(signal, (start, start + duration)))
    if not parts:
        return None
    total = functools.reduce(jnp.add, parts)
    if (kinetic := kinetic_part(H)) is None:
        return total
    # A wall can do no more than to turn back what reaches it, however high it is.
    return jnp.clip(total, -kinetic.bound(), kinetic.bound())


def _row_sums(kernel: Kernel) -> Array:
    """Their real parts, plus an uneven share of the imaginary ones, so that they do not cancel."""
    ones = shards.split(jnp.ones((kernel.size, 2, 1, 1), real_dtype()).at[:, 0].set(0.618))
    return planes.collapse(with_lane(for_shards(kernel)).act(ones))[:, 1, 0, 0]


def _losses(H: TimeOperator) -> Array | None:
    """W at each level, for a constant part of H that is T + V - iW."""
    nodes = jax.tree.leaves(H, is_leaf=lambda node: isinstance(node, Fourier))
    imaginary_time = any(isinstance(x, Fourier) and x.symbol.re is None for x in nodes)
    lossy = [a._kernel for signal, a in H._terms if signal is None and not a.hermitian]
    if imaginary_time or not lossy:
        return None
    diagonal, _ = lossy[0].split_diagonal()
    return None if diagonal is None or diagonal.im is None else -jnp.asarray(diagonal.im)
