"""Watch for probability at the edges of a grid, where a packet would wrap around unnoticed."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers
from ..linalg import planes, shards
from ..linalg.elementary import computed_once, cos_and_sin
from ..methods.generator import Generator
from ..operators.kernel import Kernel
from ..operators.pointwise import layouts
from .seen import Gauge

# An edge is one part in this many of an axis, at each end.
_PARTS_OF_AN_AXIS = 64
# In a time 1/ΔE a packet moves by at most twice its width, and a look at its flank is enough.
_UNSEEN_RADIANS = 3.0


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

    def count_within(self, y: Array, rank: Callable[[Numbers], Numbers], limit: float) -> Array:
        """How many points, in the order of their `rank`, together hold no more than `limit`."""
        if not shards.current():
            weights = jnp.square(y).reshape(self.before, self.points, -1, *y.shape[2:]).sum((0, 2))
            in_order = weights[np.argsort(rank(np.arange(self.points)))]
            return (jnp.cumsum(in_order, 0) <= limit).sum(0, dtype=np.int32)
        ranks = _column(rank(self.places(len(y))))

        # By bisection, since a running sum would gather the state.
        def refine(i: Array, count: Array) -> Array:
            more = count + (np.int32(2 ** self.points.bit_length()) >> (i + 1))
            fits = (_weight(y, ranks < more[None, None]) <= limit) & (more <= self.points)
            return jnp.where(fits, more, count)

        start = jnp.zeros(y.shape[2:], np.int32)
        return lax.fori_loop(np.int32(0), np.int32(self.points.bit_length()), refine, start)

    def depth(self, place: Numbers) -> Numbers:
        """How far a point lies from the nearer end."""
        return abs(self.points - 1 - abs(2 * place - self.points + 1)) // 2

    def from_the_ends(self, place: Numbers) -> Numbers:
        return 2 * self.depth(place) + (2 * place >= self.points)

    def from_the_middle(self, place: Numbers) -> Numbers:
        return abs(2 * place - self.points + 1) - (2 * place < self.points - 1)


class Edges(NamedTuple):
    axes: tuple[Axis, ...]
    limit: float

    @property
    def gauges(self) -> list[Gauge]:
        return [Gauge("position_edge", self.limit), Gauge("momentum_edge", self.limit)]

    def probabilities(self, y: Array, populations: Array, density: bool) -> Array:
        """`(2, k, lanes)`: the most at an edge of any axis, in position and in momentum."""
        position = momentum = jnp.zeros_like(populations[0])
        for axis in self.axes:
            n, places = axis.points, _column(axis.places(len(populations)))
            width = max(n // _PARTS_OF_AN_AXIS, 1)
            if not axis.periodic:
                outer = (axis.depth(places) < width).astype(y.dtype)
                position = jnp.maximum(position, _summed(populations, outer))
            if density:
                fastest = axis.in_waves(y, np.arange((n + 1) // 2 - width, n // 2 + width + 1))
            else:
                chosen = (places >= (n + 1) // 2 - width) & (places <= n // 2 + width)
                fastest = _weight(axis.transform(y), chosen)
            momentum = jnp.maximum(momentum, fastest)
        return jnp.stack([position, momentum])

    def longest_unseen(
        self, generator: Generator, t: Array, dt: Array, left: Array, y: Array
    ) -> Array:
        """How long the state may move before it is looked at again."""
        y, _ = planes.unit_columns(y)

        def act(y: Array, later: Array | float = 0.0) -> Array:
            """H y, with H as it is this much later."""
            return planes.times_i(generator.act(t, dt + later, y))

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
        n, places, waves = axis.points, _column(axis.places(len(y))), axis.transform(y)
        empty = axis.count_within(y, axis.from_the_ends, self.limit).astype(y.dtype) / (2 * n)
        count = axis.count_within(waves, axis.from_the_middle, self.limit)[None, None]
        # One point more, so that the tail is never empty.
        before, after = (axis.from_the_middle((places + by) % n) < count for by in (1, -1))
        tail = axis.transform(
            jnp.where(before | after | (places == n // 2), waves, 0), inverse=True
        )
        # For U = exp(2πix/L), ‖[H, U]ψ‖ is 2π/L times the speed.
        cosine, sine = map(computed_once, cos_and_sin(places.astype(y.dtype) * (2 * np.pi / n)))

        def turned(y: Array) -> Array:
            return cosine * y + sine * planes.times_i(y)

        change = planes.column_norms(act(turned(tail)) - turned(act(tail)))
        size = planes.column_norms(tail)
        speed = jnp.where(size > 0, change / size, 0) / (2 * np.pi)
        return (speed / (empty + 2 / _PARTS_OF_AN_AXIS)).max(0)


def _column(values: Array) -> Array:
    return values[:, None, None, None]


def _weight(y: Array, chosen: Array) -> Array:
    """`(k, lanes)` probabilities of the `chosen` levels."""
    return planes.column_products(y, jnp.where(chosen, y, 0))


def _summed(populations: Array, weights: Array) -> Array:
    return planes.column_products(populations[:, None], weights)


def edges_of(kernels: Iterable[Kernel]) -> Edges | None:
    grids = sorted({grid for kernel in kernels for grid in layouts(kernel)})
    axes = {
        Axis(before * int(np.prod(layout.shape[:i])), n, layout.periodic[i])
        for before, layout in grids
        for i, n in enumerate(layout.shape)
    }
    return Edges(tuple(sorted(axes)), min(g.edge_limit for _, g in grids)) if grids else None
