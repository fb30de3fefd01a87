"""Watch for probability at the edges of a grid, where a packet would wrap around unnoticed."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg import planes
from ..linalg.split import total
from ..methods.generator import Generator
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
        y = y * planes.reciprocal(planes.column_norms(initial))[None, None]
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

    def longest_unseen(
        self, generator: Generator, t: Array, dt: Array, left: Array, y: Array
    ) -> Array:
        """How long the state may move before it is looked at again."""
        y, _ = planes.unit_columns(y)

        def act(y: Array, later: Array | float = 0.0) -> Array:
            terms = (
                d.kernel.act(planes.weighted(d.at(t, dt + later), y)) for d in generator.drives
            )
            return planes.collapse(total(list(terms)))

        def spread(later: Array | float) -> Array:
            moved = act(y, later)
            return planes.column_norms(
                moved - planes.column_products(y, moved)[None, None] * y
            ).max(0)

        rate = spread(0.0) / _UNSEEN_RADIANS
        if generator.varying:
            ahead = jnp.minimum(jnp.minimum(left, 4 * generator.time_scale(t)), 1 / rate)
            for share in (0.5, 1.0):
                rate = jnp.maximum(rate, spread(share * ahead) / _UNSEEN_RADIANS)
        for axis in self.axes:
            if not axis.periodic:
                rate = jnp.maximum(
                    rate, self._arrival_rate(axis, act, y[:, :, : generator.columns])
                )
        return jnp.where(rate > 0, 1 / rate, np.inf)

    def _arrival_rate(self, axis: Axis, act: Callable[[Array], Array], y: Array) -> Array:
        """The speed of the fastest part that matters, over the distance of the outermost one.

        A small, fast part, such as a freed electron, hardly shows in the spread of energies.
        """
        n, rows = axis.points, y.reshape(axis.before, axis.points, -1, *y.shape[1:])

        def within(x: Array, depth: np.ndarray) -> Array:
            """For each point, whether it and all that are no deeper hold less than the limit."""
            order = np.argsort(depth, kind="stable")
            weights = jnp.square(x).sum((0, 2, 3))
            return (jnp.cumsum(weights[order], 0) <= self.limit)[np.argsort(order)]

        inward = np.minimum(np.arange(n), np.arange(n)[::-1])
        empty = within(rows, inward).sum(0, dtype=y.dtype) / (2 * n)
        waves = jnp.fft.fft(lax.complex(rows[:, :, :, 0], rows[:, :, :, 1]), axis=1, norm="ortho")
        parts = jnp.stack([waves.real, waves.imag], 3)
        fast = within(parts, -inward).astype(waves.dtype)
        # One point more, so that the tail is never empty.
        fast = jnp.maximum(*(jnp.roll(fast.real, by, 0) for by in (1, -1))).at[n // 2].set(1)
        tail = jnp.fft.ifft(waves * fast[None, :, None].astype(waves.dtype), axis=1)
        # For U = exp(2πix/L), ‖[H, U]ψ‖ is 2π/L times the speed.
        turn = np.exp(2j * np.pi * np.arange(n) / n).astype(waves.dtype).reshape(1, n, 1, 1, 1)

        def as_planes(z: Array) -> Array:
            return jnp.stack([z.real, z.imag], 3).reshape(y.shape)

        moved = act(as_planes(tail)).reshape(rows.shape)
        turned = turn * lax.complex(moved[:, :, :, 0], moved[:, :, :, 1])
        change = planes.column_norms(act(as_planes(turn * tail)) - as_planes(turned))
        size = planes.column_norms(as_planes(tail))
        speed = jnp.where(size > 0, change / size, 0) / (2 * np.pi)
        return (speed / (empty + 2 / _PARTS_OF_AN_AXIS)).max(0)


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
