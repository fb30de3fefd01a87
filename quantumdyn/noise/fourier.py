"""Fourier sums over unevenly spaced points, by Gaussian gridding and the FFT.

For a Gaussian g with the Fourier transform ĝ, Poisson's summation formula gives

    exp(iθx) ≈ Σ_n g(n − x) exp(iθn) / ĝ(θ),  for |θ| ≤ π/4 and any real x.

So a point between the integers can be replaced by its neighbours among them, where an FFT applies.
These are the nonuniform FFTs of types 1 and 3, after Dutt and Rokhlin.
The points come in the panels of a quadrature, and those of one panel share their neighbours.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import Numbers, namespace, without_derivatives

# With this variance of g, its aliases at θ = π/4 and its tails beyond ±7 are both below 1e-8.
_VARIANCE, _REACH = 1.3, 7
_PANEL = 4  # the most steps of the grid that a panel covers
ACCURACY = 3e-8  # of each sum, relative to Σ |values|


def at_integers(thetas: Numbers, cosines: Numbers, sines: Numbers, count: int) -> Numbers:
    """Σ (cosines · cos θn + sines · sin θn), for `count` consecutive integers n around zero.

    The arrays are `(panels, nodes)`. The angles rise along a panel, by at most 2π / `count`.
    """
    size, n = _PANEL * count, np.arange(count) - count // 2
    xp = namespace(thetas, cosines, sines)
    grid = _spread(thetas * (size / (2 * np.pi)), xp.stack([cosines, sines], axis=-1), size)
    sums = xp.fft.ifft(grid[:, 0] - 1j * grid[:, 1], norm="forward")
    return sums.real[n] / _transform(2 * np.pi * n / size)


def at_angles(x: Numbers, values: Numbers, thetas: Numbers, extent: int) -> Numbers:
    """Σ values · exp(iθx), with a row for each θ in [−π, π] and a column for each of `values`.

    `x` is `(panels, nodes)` within ±`extent` / 2, and rises along a panel by at most 1. `values` is
    real, and `(panels, nodes, columns)`.
    """
    from scipy.fft import next_fast_len  # It takes a while to import.

    # On a grid four times as fine, the angles are within π/4.
    last = _PANEL * extent // 2 + _PANEL + _REACH + 1
    size = next_fast_len(8 * last)
    n = np.fft.fftfreq(size, 1 / size).clip(-last, last)
    grid = _spread(_PANEL * x, values, size) / _transform(2 * np.pi * n / size)[:, None]
    xp = namespace(grid, thetas)
    sums = xp.fft.ifft(grid, axis=0, norm="forward")
    # The same formula, with the roles of angle and position exchanged, interpolates the FFT.
    angles = thetas / _PANEL
    places, weights = _neighbours(angles[:, None] * (size / (2 * np.pi)), 2 * _REACH)
    return (weights * sums[places % size]).sum(1) / _transform(angles)[:, None]


def _transform(theta: Numbers) -> Numbers:
    """ĝ(θ)."""
    return math.sqrt(2 * np.pi * _VARIANCE) * namespace(theta).exp(-_VARIANCE / 2 * theta**2)


def _neighbours(x: Numbers, count: int) -> tuple[Numbers, Numbers]:
    """The `(panels, count)` integers n near each panel, and g(n − x) with a last axis of nodes."""
    xp = namespace(x)
    below = xp.floor(without_derivatives(x[:, :1]))
    steps = np.arange(count, dtype=np.int32) - (_REACH - 1)
    distances = (below - x)[:, None, :] + steps[:, None]
    return below.astype(np.int32) + steps, xp.exp(distances**2 / (-2 * _VARIANCE))


def _spread(x: Numbers, values: Numbers, size: int) -> Numbers:
    """Σ g(n − x) · values at each point n of a periodic grid, column by column."""
    count, columns = 2 * _REACH + _PANEL, values.shape[-1]
    places, weights = _neighbours(x, count)
    shares = weights @ values
    if namespace(shares) is np:
        grid = np.zeros((size, columns))
        np.add.at(grid, places % size, shares)
        return grid
    # Whole windows are added several times faster than their elements. They run past the end of the
    # grid, which is then wrapped around.
    turns = 1 + math.ceil(count / size)
    windows = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    unwrapped = jnp.zeros((turns * size, columns), shares.dtype)
    unwrapped = lax.scatter_add(unwrapped, places[:, :1] % size, shares, windows)
    return unwrapped.reshape(turns, size, columns).sum(0)
