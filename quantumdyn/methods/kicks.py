"""The two stages of a split step, and their reverses.

A *kick* is exp(-ihV) with V diagonal in position, and a *drift* is exp(-ihT) with T diagonal in
momentum. States are complex rows `(lanes, columns, levels)`.

A stage exp(-iK) with a diagonal K leaves z = Σ λ* y over the columns as it is, and a change of K
changes the loss by Σ (Re δK Im z + Im δK Re z) over the levels. So its gradient costs one product.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..linalg import planes
from ..linalg.elementary import computed_once, cos_and_sin
from ..linalg.split import Split, total
from ..operators.explicit import Banded
from ..operators.fourier import Layout
from .generator import Generator
from .reverse import exponential_vjp
from .rows import overwritten, parts_on_lanes, to_planes, to_rows, weighted
from .series import Expansion, Series, sum_series, terms_needed

# The ‖h V‖ of each piece of a kick that couples surfaces, and the most pieces.
_PIECE_SIZE, _MOST_PIECES = 2.0, 1000

# The `(levels, lanes)` diagonals of a potential, by their offsets. Any but 0 couples surfaces.
Bands: TypeAlias = dict[int, Split]
# The rows of a state and of its cotangent. Two transforms are quicker than one of both.
Pair: TypeAlias = tuple[Array, Array]


def phase_factors(energies: Split, h: Array) -> Array:
    """exp(-ih energies), as `(lanes, 1, n)`."""
    angles = energies.map(lambda part: (h[None] * part).T[:, None])
    cosine, sine = cos_and_sin(jnp.zeros(angles.shape, h.dtype) if angles.re is None else angles.re)
    size = 1 if angles.im is None else jnp.exp(angles.im)
    # Apart from the complex numbers, which XLA does not vectorise.
    return lax.complex(computed_once(size * cosine), computed_once(-size * sine))


def turned(phases: Array, rows: Array) -> Array:
    """The rows times the phase factors."""
    return overwritten(jnp.multiply, rows, phases)


class Motion:
    """A generator's kinetic energy and potential over a step."""

    def __init__(self, generator: Generator, t: Array) -> None:
        self.t = t
        constant = [(drive.level(t), parts_on_lanes(drive.kernel)) for drive in generator.constant]
        waves = [(level, part.momentum) for level, part in constant if part.momentum]
        self.layout, self.degree = waves[0][1].layout, max(wave.degree for _, wave in waves)
        self.kinetic = total([weighted(level, wave.symbol) for level, wave in waves])
        self.constant = [(level, part.position) for level, part in constant if part.position]
        self.varying = [
            (drive, parts_on_lanes(drive.kernel).position) for drive in generator.varying
        ]
        kernels = [kernel for _, kernel in (*self.constant, *self.varying) if kernel]
        self.coupled = any(kernel.offsets != (0,) for kernel in kernels)
        self._fixed = self._summed(self.constant, {0: Split(0 * self.kinetic.parts[0])})

    @staticmethod
    def _summed(terms: list[tuple[Array, Banded]], bands: Bands) -> Bands:
        bands = dict(bands)
        for level, kernel in terms:
            for offset, band in kernel.bands.items():
                band = weighted(level, band)
                bands[offset] = bands[offset] + band if offset in bands else band
        return bands

    def potential(self, dt: Array) -> Bands:
        """V at the time `dt` after the start of the step."""
        terms = [(drive.at(self.t, dt), kernel) for drive, kernel in self.varying if kernel]
        return self._summed(terms, self._fixed)

    def exponent(self, dt: Array, h: Array) -> Bands:
        """h V. The gradient by a signal is then one product of its kernel with the cotangent."""
        terms = [
            (planes.scale(h, d.at(self.t, dt)), kernel) for d, kernel in self.varying if kernel
        ]
        return self._summed(terms, {i: weighted(h, band) for i, band in self._fixed.items()})

    def kick(self, dt: Array, h: Array) -> Callable[[Array], Array]:
        """The action of exp(-ihV) on rows, with V at the time `dt`."""
        bands = self.potential(dt)
        if self.coupled:
            return functools.partial(_coupled_kick, Banded.of(bands), h)
        return functools.partial(turned, phase_factors(bands[0], h))

    def drift(self, h: Array) -> Callable[[Array], Array]:
        """The action of exp(-ihT) on rows."""
        phases, transform = phase_factors(self.kinetic, h), self.layout.transform
        return lambda rows: transform(turned(phases, transform(rows)), inverse=True)


def _coupled_kick(potential: Banded, h: Array, rows: Array) -> Array:
    """exp(-ihV) for a V that couples surfaces: a Taylor series, in pieces short enough for it."""
    size = jnp.abs(h) * sum(band.abs().max(0) for band in potential.diagonals)
    pieces = jnp.clip(jnp.ceil(jnp.nan_to_num(size) / _PIECE_SIZE), 1, _MOST_PIECES)
    tail = jnp.full_like(h, roundoff())
    terms = terms_needed(jnp.minimum(size / pieces, _PIECE_SIZE)[None], tail, tail, 0)
    series = Series(Expansion(((h / pieces, potential),)), terms)

    def piece(i: Array, y: Array) -> Array:
        return sum_series(series.where(i < pieces.astype(np.int32)), y, None).state

    y = lax.fori_loop(np.int32(0), pieces.max().astype(np.int32), piece, to_planes(rows))
    return to_rows(
        planes.scale(jnp.where(size > _PIECE_SIZE * pieces, np.nan, 1).astype(h.dtype), y)
    )


def undo_kick(exponent: Bands, layout: Layout, both: Pair) -> tuple[Pair, Bands]:
    """Both after a kick exp(-iK) backward in time, and the cotangent of K."""
    if set(exponent) != {0}:
        return _undo_coupled_kick(exponent, layout.points, both)
    both, by_diagonal = _undo_diagonal(exponent[0], both)
    return both, {0: by_diagonal}


def undo_drift(exponent: Split, layout: Layout, both: Pair) -> tuple[Pair, Split]:
    """`undo_kick`, for a K that is diagonal in momentum."""
    waves, by_diagonal = _undo_diagonal(exponent, jax.tree.map(layout.transform, both))
    both = jax.tree.map(functools.partial(layout.transform, inverse=True), waves)
    # The forward transform is not normalised.
    return both, by_diagonal.map(lambda x: x / layout.points)


def _undo_diagonal(exponent: Split, both: Pair) -> tuple[Pair, Split]:
    y, cotangent = both
    z = (cotangent.conj() * y).sum(1).T
    # The stage runs against time, which gives the gradient the other sign.
    by_exponent = Split(
        None if exponent.re is None else -z.imag, None if exponent.im is None else -z.real
    )
    one = jnp.ones(len(y), z.real.dtype)
    phases = phase_factors(exponent, one)
    # Under loss the state grows on the way back, and the cotangent decays.
    its_phases = phases if exponent.im is None else phase_factors(exponent.conj(), one)
    return (phases * y, its_phases * cotangent), by_exponent


def _undo_coupled_kick(exponent: Bands, points: int, both: Pair) -> tuple[Pair, Bands]:
    """By the exponential of a small matrix among the surfaces. Each point of the grid is a lane."""
    lanes, surfaces = len(both[0]), both[0].shape[-1] // points

    def by_point(x: Array) -> Array:
        x = jnp.moveaxis(x.reshape(surfaces, points, *x.shape[1:]), 1, 3)
        return x.reshape(*x.shape[:3], points * lanes)

    def by_level(x: Array) -> Array:
        x = jnp.moveaxis(x.reshape(*x.shape[:3], points, lanes), 3, 1)
        return x.reshape(surfaces * points, *x.shape[2:])

    def forward_matrix(exponent: Bands) -> Array:
        """+iK, whose exponential is the kick that is being undone."""
        basis = jnp.repeat(planes.identity(surfaces, lanes=lanes), points, axis=0)
        return -by_point(planes.collapse_times_minus_i(Banded.of(exponent).act(basis)))

    matrix, vjp = jax.vjp(forward_matrix, exponent)
    norm = jnp.abs(matrix).sum((0, 1, 2))
    y, cotangent = (by_point(to_planes(x)) for x in both)
    y = planes.matmul(planes.expm(-matrix, norm), y)
    cotangent, by_matrix = exponential_vjp(matrix, norm, y, cotangent)
    return (to_rows(by_level(y)), to_rows(by_level(cotangent))), vjp(by_matrix)[0]
