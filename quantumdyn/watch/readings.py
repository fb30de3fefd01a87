"""The watch: one function of a state, which reads how much of it is at the edges of its space.

Those are the top levels of cut oscillators, and the ends and the highest momenta of grids.
`truncation.py` builds it from operators. Here it works on planes, inside the time loop.
"""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import complex_dtype
from .._pytree import Pytree
from ..linalg import planes, shards
from ..methods.generator import Generator
from ..operators.kernel import Kernel, with_lane
from ..operators.superoperator import pack_general
from . import pacing
from .grid_edges import Edges, populations_of
from .resolution import Resolution
from .seen import Gauge, Seen

# A long step may cover this share of the time that has passed, so that the number of looks grows
# only with the logarithm of the duration.
_GROWTH_OF_LOOKS = 0.25
# The least ‖hH‖ between two looks. A power series takes shorter steps anyway.
_RADIANS_BETWEEN_LOOKS = 8.0


class Watch(Pytree):
    """What to read from a state. In the time loop every leaf has a last axis of lanes."""

    # Those of the ladders, of the grid's edges and of its resolution, in that order.
    gauges: tuple[Gauge, ...] = eqx.field(static=True)
    exits: Array | None  # `(levels, ladders)` weights
    grid: Edges | None = eqx.field(static=True)
    resolution: Resolution | None
    kinetic: Kernel | None  # that of a grid, where `look` needs it
    # The fewest actions of H that carry the vacuum to the top of a ladder.
    climb: float = eqx.field(static=True)
    # The stride and the number of levels of each ladder.
    ladders: tuple[tuple[int, int], ...] = eqx.field(static=True)

    # How the loop holds its states, which `for_states` sets.
    density: bool = eqx.field(static=True, default=False)
    columns: tuple[int, ...] | None = eqx.field(static=True, default=None)  # those that count
    scales: Array | None = None  # for each of those, what takes its initial size to one
    # Whether shares are those of the state as it is now, even if it has lost norm.
    conditional: bool = eqx.field(static=True, default=False)
    elapsed: Array | None = None  # since the motion began or last changed abruptly

    def look(self, state: Array, *, density: bool = False) -> Seen:
        """The readings of a complex ket `(n,)`, of the worst of `(n, k)` kets, or of a matrix.

        They are shares of the state's own norm or trace, and carry no derivative.
        """
        state = lax.stop_gradient(jnp.asarray(state, complex_dtype()))
        if density:
            packed = pack_general(state)
            y = jnp.stack([packed.real, packed.imag], -1)[:, None]
        else:
            y = planes.from_complex(state.reshape(len(state), -1))
        watch = with_lane(self.for_states(y, density=density))
        y = watch.chosen(y[..., None])
        # A state at rest has no duration. A shift of its energy is set against its kinetic energy,
        # which is about the spacing of low levels.
        time = jnp.zeros(1, y.dtype)
        if self.kinetic is not None and not density:
            energies = planes.column_products(y, planes.collapse(with_lane(self.kinetic).act(y)))
            time = planes.reciprocal(jnp.abs(energies).mean(0))
        readings = watch.read_chosen(y)
        return self.seen(watch.updated(0 * readings, readings, time)[:, 0])

    def seen(self, readings: Array) -> Seen:
        return Seen(readings, self.gauges)

    def low_levels(self, size: int) -> tuple[int, ...]:
        """Those that lie in the lowest two levels of every ladder."""
        low = np.ones(size, bool)
        for stride, levels in self.ladders:
            low &= np.arange(size) // stride % levels < 2
        return tuple(np.flatnonzero(low).tolist())

    def for_states(
        self,
        initial: Array,
        *,
        density: bool = False,
        columns: tuple[int, ...] | None = None,
        conditional: bool = False,
    ) -> "Watch":
        """The watch for a motion from these planes, which have no lanes."""
        y = lax.stop_gradient(initial if columns is None else initial[:, :, np.array(columns)])
        sizes = planes.plain_column_norms(y[..., None])[:, 0]
        if density:
            # The trace, or the norm if that is more. Two columns are the parts of one matrix.
            traces = jnp.abs(_diagonal(y[..., None])).sum(0)[:, 0]
            sizes = jnp.broadcast_to(jnp.maximum(sizes, traces).max(), sizes.shape)
        own = (self.gauges, self.exits, self.grid, self.resolution, None, self.climb, self.ladders)
        return Watch(*own, density, columns, planes.reciprocal(sizes), conditional)

    def chosen(self, y: Array) -> Array:
        """The columns that count, each scaled to an initial size of one."""
        assert self.scales is not None
        count = len(self.scales)
        y = y[:, :, :count] if self.columns is None else y[:, :, np.array(self.columns)]
        return y * self.scales[None, None]

    def read(self, y: Array) -> Array:
        """The `(gauges, lanes)` readings of planes."""
        return self.read_chosen(self.chosen(y))

    def read_chosen(self, y: Array) -> Array:
        """`read`, for planes that `chosen` gave."""
        populations = jnp.abs(_diagonal(y)) if self.density else populations_of(y)
        readings, total = [], None
        if self.exits is not None:
            weights = jnp.concatenate([jnp.ones_like(self.exits[:, :1]), self.exits], 1)
            sums = planes.column_products(weights[:, None, :, None], populations[:, None, None])
            sums = sums.reshape(len(sums), len(populations[0]), -1)
            total, readings = sums[0], [sums[1:]]
        if self.grid is not None:
            readings.append(self.grid.probabilities(y, populations, self.density))
        if self.resolution is not None:
            readings.append(self.resolution.rates(y, populations, self.density))
        shares = jnp.concatenate(readings)
        if self.conditional:
            shares /= (populations.sum(0) if total is None else total)[None]
        elif total is not None:
            # Under gain the error is relative to the grown state, and under loss to the initial.
            shares /= jnp.maximum(total, 1)[None]
        return shares.max(1)

    @property
    def adds_up(self) -> np.ndarray:
        return np.array([gauge.adds_up for gauge in self.gauges])

    def updated(self, readings: Array, latest: Array, h: Array) -> Array:
        """The readings so far, after a step of length `h` that ended with the `latest`."""
        adds_up = self.adds_up[:, None]
        if not adds_up.any():
            return jnp.maximum(readings, latest)
        return jnp.where(adds_up, readings + h[None] * latest, jnp.maximum(readings, latest))

    @property
    def paces_a_packet(self) -> bool:
        """Whether steps follow the speed of a ket on a grid."""
        return self.grid is not None and not self.density and not self.conditional

    def longest_unseen(
        self, generator: Generator, t: Array, dt: Array, left: Array, y: Array
    ) -> Array:
        """How long the state may move before it is looked at again."""
        if self.grid is not None and self.paces_a_packet:
            unseen = pacing.longest_unseen(self.grid, generator, t, dt, left, self.chosen(y))
            if self.resolution is None:
                return unseen
            return self.resolution.shortened(unseen, generator, t + dt, left)
        if self.elapsed is None:
            return jnp.full_like(t, np.inf)
        rate = generator.constant_norm(t)
        first = jnp.where(rate > 0, max(self.climb / 2, _RADIANS_BETWEEN_LOOKS) / rate, np.inf)
        return jnp.maximum(first, _GROWTH_OF_LOOKS * self.elapsed)


def _diagonal(y: Array) -> Array:
    """The `(levels, k, lanes)` diagonals of packed matrices."""
    n = math.isqrt(y.shape[0] * y.shape[1])
    if not shards.current():
        return y.reshape(n**2, *y.shape[2:])[:: n + 1]
    # Each device sums its own rows, where a slice would gather them.
    square = y.reshape(n, n, *y.shape[2:])
    rows, columns = (lax.broadcasted_iota(np.int32, square.shape, axis) for axis in (0, 1))
    return jnp.where(rows == columns, square, 0).sum(1)
