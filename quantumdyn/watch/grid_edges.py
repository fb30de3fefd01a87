"""Watch for probability at the edges of a grid, where a packet would wrap around unnoticed."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg import shards
from ..methods.rows import to_rows
from ..operators.kernel import Kernel
from ..operators.pointwise import layouts
from .seen import Gauge

# An edge is one part in this many of an axis, at each end.
PARTS_OF_AN_AXIS = 64


class Axis(NamedTuple):
    before: int  # the levels of the factors before it
    points: int
    periodic: bool

    def places(self, levels: int) -> Array:
        """The point of this axis that each level lies at."""
        after = levels // (self.before * self.points)
        return shards.split(jnp.arange(levels)) // after % self.points

    def transform(self, y: Array, *, inverse: bool = False) -> Array:
        """Unitary, from planes to planes."""
        z = shards.transform(
            lax.complex(y[:, 0], y[:, 1]), self.before, self.points, inverse=inverse
        )
        return jnp.stack([z.real, z.imag], 1) * self.points ** (0.5 if inverse else -0.5)

    def lines(self, y: Array) -> Array:
        """Of packed matrices, the `(points, points, lines, k, lanes)` blocks along this axis."""
        levels, rest = math.isqrt(y.shape[0] * y.shape[1]), y.shape[2:]
        shape = (self.before, self.points, levels // (self.before * self.points))
        blocks = jnp.einsum("aibajb...->ijab...", y.reshape(*shape, *shape, *rest))
        return blocks.reshape(self.points, self.points, -1, *rest)

    def in_waves(self, y: Array, waves: np.ndarray) -> Array:
        """The `(k, lanes)` probabilities that packed matrices give these plane waves together."""
        apart = np.arange(self.points)
        angles = 2 * np.pi / self.points * np.outer(apart, waves)
        # The projector on them depends on i - j alone, and packing keeps inner products.
        packed = jnp.asarray((np.cos(angles) + np.sin(angles)).sum(1) / self.points, y.dtype)
        projector = packed[(apart[:, None] - apart[None]) % self.points]
        return jnp.abs((self.lines(y).sum(2) * projector[..., None, None]).sum((0, 1)))

    def marginal(self, populations: Array) -> Array:
        """Of `(levels, k, lanes)` probabilities, the sum at each point of this axis."""
        return populations.reshape(self.before, self.points, -1, *populations.shape[1:]).sum((0, 2))

    def within(self, populations: Array, *ranges: tuple[int, int]) -> Array:
        """The `(k, lanes)` probability at the points in these half-open ranges."""
        if shards.current():  # a marginal would gather the state
            places = self.places(len(populations))[:, None, None]
            parts = [jnp.where((a <= places) & (places < b), populations, 0) for a, b in ranges]
        else:
            marginal = self.marginal(populations)
            parts = [marginal[a:b] for a, b in ranges]
        return functools.reduce(jnp.add, [part.sum(0) for part in parts])


class Edges(NamedTuple):
    axes: tuple[Axis, ...]
    limit: float

    @property
    def gauges(self) -> list[Gauge]:
        return [Gauge("position_edge", self.limit), Gauge("momentum_edge", self.limit)]

    def spectra(self, y: Array) -> list[Array]:
        """For each axis, the `(levels, k, lanes)` probabilities of kets, with momenta along it.

        A transform along another axis changes no marginal of this one, by Parseval's theorem. So
        one transform serves all the axes of a grid that is the last factor of the space.
        """
        shape, ends = [x.points for x in self.axes], [x.before * x.points for x in self.axes]
        if shards.current() or ends != [*(x.before for x in self.axes[1:]), len(y)]:
            return [populations_of(axis.transform(y)) for axis in self.axes]
        rows = to_rows(y)
        unfolded = rows.reshape(*rows.shape[:2], -1, *shape)
        waves = jnp.fft.fftn(unfolded, axes=range(-len(shape), 0)).reshape(rows.shape)
        return [((waves.real**2 + waves.imag**2) / math.prod(shape)).T] * len(shape)

    def probabilities(self, y: Array, populations: Array, density: bool) -> Array:
        """`(2, k, lanes)`: the most at an edge of any axis, in position and in momentum."""
        position = momentum = jnp.zeros_like(populations[0])
        spectra = [] if density else self.spectra(y)
        for i, axis in enumerate(self.axes):
            n, width = axis.points, max(axis.points // PARTS_OF_AN_AXIS, 1)
            if not axis.periodic:
                outer = axis.within(populations, (0, width), (n - width, n))
                position = jnp.maximum(position, outer)
            waves = (n + 1) // 2 - width, n // 2 + width + 1
            if density:
                fastest = axis.in_waves(y, np.arange(*waves))
            else:
                fastest = axis.within(spectra[i], waves)
            momentum = jnp.maximum(momentum, fastest)
        return jnp.stack([position, momentum])


def populations_of(y: Array) -> Array:
    """The `(levels, k, lanes)` probabilities of kets."""
    return y[:, 0] ** 2 + y[:, 1] ** 2


def edges_of(kernels: Iterable[Kernel]) -> Edges | None:
    grids = sorted({grid for kernel in kernels for grid in layouts(kernel)})
    axes = {
        Axis(before * int(np.prod(layout.shape[:i])), n, layout.periodic[i])
        for before, layout in grids
        for i, n in enumerate(layout.shape)
    }
    return Edges(tuple(sorted(axes)), min(g.edge_limit for _, g in grids)) if grids else None
