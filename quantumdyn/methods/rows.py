"""States on a grid as complex rows, which Fourier transforms take as they are."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg import planes, shards
from ..linalg.split import Split, total
from ..operators.fourier import Layout, is_on_grid
from ..operators.kernel import Kernel
from ..operators.pointwise import Parts, parts_of

_IN_ONE_CACHE = range(1 << 13, 1 << 17)


def to_rows(y: Array) -> Array:
    """Planes as complex `(lanes, k, n)`."""
    return planes.to_complex(jnp.moveaxis(y, -1, 0)).swapaxes(1, 2)


def to_planes(rows: Array) -> Array:
    return jnp.moveaxis(planes.from_complex(rows.swapaxes(1, 2)), 0, -1)


def overwritten(f: Callable[..., Array], rows: Array, *others: Array) -> Array:
    """`f(rows, *others)`, which works level by level.

    XLA would share that out among threads, and the next transform would then miss the cache.
    """
    half = rows.shape[-1] // 2

    def one_half(i: Array, rows: Array) -> Array:
        parts = (lax.dynamic_slice_in_dim(x, i * half, half, 2) for x in (rows, *others))
        return lax.dynamic_update_slice_in_dim(rows, f(*parts), i * half, 2)

    if rows.size not in _IN_ONE_CACHE or rows.shape[-1] % 2 or shards.current():
        return f(rows, *others)
    in_halves = functools.partial(lax.fori_loop, np.int32(0), np.int32(2), one_half)
    return lax.platform_dependent(rows, cpu=in_halves, default=lambda rows: f(rows, *others))


def parts_on_lanes(kernel: Kernel) -> Parts:
    """`parts_of`, for a kernel with lanes."""
    lanes = max(leaf.shape[-1] for leaf in jax.tree.leaves(kernel))
    axes = jax.tree.map(lambda leaf: None if leaf.shape[-1] == 1 else leaf.ndim - 1, kernel)
    kernel = jax.tree.map(lambda leaf: leaf[..., 0] if leaf.shape[-1] == 1 else leaf, kernel)
    return jax.vmap(parts_of, (axes,), -1, axis_size=lanes)(kernel)  # type: ignore[return-value]


def weighted(level: Array, values: Split) -> Split:
    return values.map(lambda part: (level if level.ndim == 2 else level[None]) * part)


class Energies(NamedTuple):
    """A real kinetic energy and a real potential, each as `(lanes, 1, n)`."""

    layout: Layout
    kinetic: Array
    potential: Array

    @classmethod
    def of(cls, terms: Sequence[tuple[Array, Kernel]]) -> "Energies | None":
        """The sum of `(lanes,)` numbers times kernels, if it has this form."""
        if shards.current() or not is_on_grid(terms):
            return None
        if not all(jax.tree.leaves(kernel) for _, kernel in terms):
            return None
        pairs = [(c, parts_on_lanes(kernel)) for c, kernel in terms]
        if not all(parts for _, parts in pairs):
            return None
        waves = [(c, parts.momentum) for c, parts in pairs if parts.momentum]
        bands = [(c, parts.position) for c, parts in pairs if parts.position]
        layouts = {wave.layout for _, wave in waves}
        if len(layouts) != 1 or any(band.offsets != (0,) for _, band in bands):
            return None
        kinetic = total([weighted(c, wave.symbol) for c, wave in waves])
        heights = [weighted(c, band.bands[0]) for c, band in bands]
        potential = total([kinetic.map(jnp.zeros_like), *heights])
        if potential.im is not None:
            return None
        return cls(layouts.pop(), *(jnp.asarray(x.re).T[:, None] for x in (kinetic, potential)))

    def stepped(
        self, earlier: Array, weight: Array, y: Array, factor: Array, latest: Array
    ) -> Array:
        """`earlier` + `weight` `y` - i `factor` H `latest`, in one pass beside each transform."""
        weight, factor = weight[:, None, None], factor[:, None, None]

        def scaled(waves: Array, kinetic: Array) -> Array:
            return lax.complex(kinetic * waves.real, kinetic * waves.imag)

        def summed(earlier: Array, y: Array, latest: Array, moved: Array, heights: Array) -> Array:
            re = earlier.real + weight * y.real + factor * (moved.imag + heights * latest.imag)
            im = earlier.imag + weight * y.imag - factor * (moved.real + heights * latest.real)
            return lax.complex(re, im)

        waves = overwritten(scaled, self.layout.transform(latest), self.kinetic)
        moved = self.layout.transform(waves, inverse=True)
        return overwritten(summed, earlier, y, latest, moved, self.potential)
