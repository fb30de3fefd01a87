"""Operators that are diagonal in a grid's momenta, applied by FFT: f(p) ψ = F⁻¹ f(k) F ψ.

This is the Fourier method of Kosloff and Kosloff, J. Comput. Phys. 52, 35 (1983). The values f(k)
are the operator's *symbol*.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from equinox import field
from jax import Array, lax

from .._arrays import Numbers, namespace
from ..devices.resources import require_memory
from ..linalg import shards
from ..linalg.split import Split, minus, total
from .explicit import Dense
from .kernel import Entries, Kernel, levels_first


class Layout(NamedTuple):
    """What a solver must know of a grid."""

    shape: tuple[int, ...]  # the number of points along each axis
    periodic: tuple[bool, ...]  # for each axis, whether its ends are meant to be joined
    edge_limit: float  # the probability that may reach the grid's edges

    @property
    def points(self) -> int:
        return math.prod(self.shape)

    def transform(self, x: Numbers, *, inverse: bool = False) -> Numbers:
        """The discrete Fourier transform of complex values, with whole grids on the last axis."""
        if shards.current() and namespace(x) is jnp:
            z = self.on_shards(jnp.moveaxis(x, -1, 0), x.shape[-1] // self.points, inverse=inverse)
            return jnp.moveaxis(z, 0, -1)
        fft = namespace(x).fft
        axes = range(-len(self.shape), 0)
        unfolded = x.reshape(*x.shape[:-1], -1, *self.shape)
        return (fft.ifftn if inverse else fft.fftn)(unfolded, axes=tuple(axes)).reshape(x.shape)

    def on_shards(self, z: Array, left: int, *, inverse: bool = False) -> Array:
        """`transform` on the first axis of a split state, after the dimension `left`."""
        for points in self.shape:
            z = shards.transform(z, left, points, inverse=inverse)
            left *= points
        return z


class Fourier(Kernel):
    """Multiplies each plane wave, on one or more copies of a grid, by its entry of `symbol`."""

    layout: Layout = field(static=True)
    symbol: Split  # `(size,)`, in the order of the FFT
    # Whether f(-k) = f(k), so that a real symbol gives a real matrix.
    even: bool = field(static=True)
    degree: float = field(static=True)  # as a polynomial in the momenta

    def with_symbol(self, symbol: Split) -> "Fourier":
        return Fourier(symbol.shape[0], self.layout, symbol, self.even, self.degree)

    def plus(self, other: "Fourier") -> "Fourier":
        even = self.even and other.even
        degree = max(self.degree, other.degree)
        return Fourier(self.size, self.layout, self.symbol + other.symbol, even, degree)

    def times(self, other: "Fourier") -> "Fourier":
        even = self.even and other.even
        degree = self.degree + other.degree
        return Fourier(self.size, self.layout, self.symbol * other.symbol, even, degree)

    def on_shards(self, y: Array, left: int, symbol: Split) -> Split:
        """`act` as a tensor factor, given the symbol at each level of the whole ket."""
        left *= self.size // self.layout.points
        waves = self.layout.on_shards(lax.complex(y[:, 0], y[:, 1]), left)
        factor = jnp.asarray(symbol.join(), waves.dtype)[:, None]
        back = self.layout.on_shards(factor * waves, left, inverse=True)
        # The whole product is returned as the part `re`, which `planes.collapse` leaves as it is.
        return Split(jnp.stack([back.real, back.imag], 1))

    def act(self, y: Array, axis: int = 0) -> Split:
        if shards.current():
            return levels_first(lambda y: self.on_shards(y, 1, self.symbol), y, axis)
        # A real matrix acts on two real arrays at once, as on the parts of a complex one.
        paired = self.even and y.shape[-3] == 2 and axis != y.ndim - 3
        rows = jnp.moveaxis(y, axis, -1)
        pair = y.ndim - 4
        rows = lax.complex(*jnp.unstack(rows, axis=pair)) if paired else lax.complex(rows, 0 * rows)
        waves = self.layout.transform(rows)

        def apply_real_symbol(part: Array) -> Split:
            factor = lax.expand_dims(part.T, range(waves.ndim - 2))
            scaled = lax.complex(factor * waves.real, factor * waves.imag)
            back = self.layout.transform(scaled, inverse=True)
            if paired:
                parts = Split(jnp.stack([back.real, back.imag], pair))
            else:
                parts = Split(back.real, None if self.even else back.imag)
            return parts.map(lambda x: jnp.moveaxis(x, -1, axis))

        acted = [] if self.symbol.re is None else [apply_real_symbol(self.symbol.re)]
        if self.symbol.im is not None:
            imaginary = apply_real_symbol(self.symbol.im)
            acted.append(Split(minus(None, imaginary.im), imaginary.re))
        return total(acted)

    def dag(self) -> "Fourier":
        return self.with_symbol(self.symbol.conj())

    def dense(self) -> Split:
        require_memory({f"the matrix of a grid of {self.size} points": 8 * self.size**2})
        waves = self.layout.transform(np.eye(self.size, dtype=complex))

        def matrix(part: Numbers) -> Split:
            xp = namespace(part)
            scaled = xp.asarray(waves) * (part + 0j)[None]
            back = self.layout.transform(scaled, inverse=True).T
            return Split(back.real, None if self.even else back.imag)

        units = (Split(np.ones(())), Split(None, np.ones(())))
        parts = zip(units, (self.symbol.re, self.symbol.im), strict=True)
        return total([unit * matrix(part) for unit, part in parts if part is not None])

    def entries(self) -> Entries:
        return Dense(self.size, self.dense()).entries()

    def bound(self) -> Array:
        return jnp.max(self.symbol.abs())

    def centred(self) -> tuple[Kernel, Numbers]:
        symbol, shift = self.symbol.centred()
        return self.with_symbol(symbol), shift

    @property
    def width(self) -> int:
        # Two FFTs, whose cost for each element grows as log₂ of the points.
        return 4 * self.layout.points.bit_length()


def is_on_grid(*trees: object) -> bool:
    """Whether a Fourier transform is involved, so that no matrix should be formed."""
    nodes = jax.tree.leaves(trees, is_leaf=lambda node: isinstance(node, Fourier))
    return any(isinstance(node, Fourier) for node in nodes)
