"""Watch for probability at the edges of a grid, where a packet would wrap around unnoticed."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg import planes
from ..linalg.split import Split, total
from ..methods.generator import Drive, Generator
from ..operators.kernel import Kernel
from ..operators.pointwise import layouts

# An edge is one part in this many of an axis, at each end.
_PARTS_OF_AN_AXIS = 64
# In a time 1/ΔE a packet moves by at most twice its width, and a look at its flank is enough.
_UNSEEN_RADIANS = 3.0


class Axis(NamedTuple):
    before: int  # the levels of the factors before it
    points: int
    periodic: bool


class Watch(NamedTuple):
    axes: tuple[Axis, ...]
    limit: float

    def probabilities(self, y: Array, initial: Array) -> Array:
        """`(2, lanes)`: the most at an edge of any axis and column, in position and momentum."""
        norms = planes.column_norms(initial)
        y = y * jnp.where(norms > 0, 1 / norms, 0)[None, None]
        position = momentum = jnp.zeros_like(y[0, 0])
        for before, n, periodic in self.axes:
            width, rows = max(n // _PARTS_OF_AN_AXIS, 1), y.reshape(before, n, -1, *y.shape[1:])
            if not periodic:
                position = jnp.maximum(
                    position, _weight(rows[:, :width]) + _weight(rows[:, -width:])
                )
            waves = jnp.fft.fft(lax.complex(rows[:, :, :, 0], rows[:, :, :, 1]), axis=1)
            fastest = waves[:, (n + 1) // 2 - width : n // 2 + width + 1]
            momentum = jnp.maximum(momentum, (_weight(fastest.real) + _weight(fastest.imag)) / n)
        return jnp.stack([position.max(0), momentum.max(0)])


def _weight(x: Array) -> Array:
    return jnp.square(x).sum(range(x.ndim - 2))


def watch_for(kernels: Iterable[Kernel]) -> Watch | None:
    grids = sorted({grid for kernel in kernels for grid in layouts(kernel)})
    axes = {
        Axis(before * int(np.prod(layout.shape[:i])), n, layout.periodic[i])
        for before, layout in grids
        for i, n in enumerate(layout.shape)
    }
    return Watch(tuple(sorted(axes)), min(g.edge_limit for _, g in grids)) if grids else None


def longest_unseen(generator: Generator, t: Array, dt: Array, left: Array, y: Array) -> Array:
    """How long the state may move before it is looked at again, from its spread of energies."""
    norms = planes.column_norms(y)
    y = y * jnp.where(norms > 0, 1 / norms, 0)[None, None]

    def acted(drives: Iterable[Drive], dt: Array) -> list[Split]:
        return [drive.kernel.act(planes.weighted(drive.at(t, dt), y)) for drive in drives]

    def spread(terms: list[Split]) -> Array:
        moved = planes.collapse(total(terms))
        return planes.column_norms(moved - planes.column_products(y, moved)[None, None] * y).max(0)

    steady = acted(generator.steady, dt)
    widest = spread(steady + acted(generator.varying, dt))
    if generator.varying:
        ahead = jnp.minimum(
            jnp.minimum(left, 4 * generator.time_scale(t)), _UNSEEN_RADIANS / widest
        )
        for share in (0.5, 1.0):
            widest = jnp.maximum(
                widest, spread(steady + acted(generator.varying, dt + share * ahead))
            )
    return jnp.where(widest > 0, _UNSEEN_RADIANS / widest, np.inf)
