"""Chebyshev interpolation of a function on [0, 1], with an error estimate.

The function is sampled at Chebyshev points of the second kind, two more than the degree needs. The
two highest Chebyshev coefficients are dropped, and their size estimates the error. See Trefethen,
Approximation Theory and Approximation Practice (SIAM, 2013).
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev

from .elementary import chebyshev_monomials
from .planes import small_product

# How many coefficients beyond the degree estimate the error. One would not do, since a function
# that is even or odd about the middle lacks every other coefficient.
_SPARE = 2


@functools.cache
def nodes(degree: int) -> np.ndarray:
    """Where `fit` needs samples. Both ends are among them, so no jump can hide."""
    return (1 + chebyshev.chebpts2(degree + 1 + _SPARE)) / 2


@functools.cache
def _to_chebyshev(degree: int) -> np.ndarray:
    """The matrix from the samples at `nodes` to the Chebyshev coefficients."""
    return np.linalg.inv(chebyshev.chebvander(2 * nodes(degree) - 1, degree + _SPARE))


@functools.cache
def _to_monomials(degree: int) -> np.ndarray:
    """The matrix from the Chebyshev coefficients to those of powers, less the spare ones."""
    return np.pad(chebyshev_monomials(degree + 1, 0.0, 1.0), ((0, 0), (0, _SPARE)))


class Fit(NamedTuple):
    """A polynomial that approximates a function on [0, 1]."""

    monomials: Array  # `(degree + 1, lanes)` coefficients, lowest power first
    fit_error: Array  # `(lanes,)`, an estimate of how far off the polynomial is
    mean: Array  # the Chebyshev coefficient of degree zero
    swing: Array  # about how far the function strays from `mean`

    def largest(self) -> "Fit":
        """The largest magnitude of each field over the levels, if it has an axis of levels."""
        return self if self.mean.ndim == 1 else Fit(*(jnp.abs(x).max(-2) for x in self))


def fit(samples: Array) -> Fit:
    """The polynomial through `(nodes, lanes)` samples, less its two highest Chebyshev terms."""
    if samples.ndim > 2:
        flat = fit(samples.reshape(len(samples), -1))
        return Fit(*(x.reshape(*x.shape[:-1], *samples.shape[1:]) for x in flat))
    degree = len(samples) - 1 - _SPARE
    middle = samples[len(samples) // 2][None]
    # Two products, since one combined matrix would have entries of 1e7, and lose as many digits.
    series = small_product(_to_chebyshev(degree), samples - middle)
    monomials = small_product(_to_monomials(degree), series)
    monomials += middle * (np.arange(degree + 1) == 0).astype(samples.dtype)[:, None]
    fit_error = jnp.abs(series[-1]) + jnp.abs(series[-2])
    mean = middle[0] + series[0]
    swing = jnp.abs(series[1]) + jnp.abs(series[2])
    return Fit(monomials, fit_error, mean, swing)


def roughness(samples: Array, at: np.ndarray) -> Array:
    """The size of the two highest Chebyshev terms through `(nodes, lanes)` samples at any nodes."""
    highest = np.linalg.inv(chebyshev.chebvander(2 * at - 1, len(at) - 1))[-_SPARE:]
    return sum(jnp.abs(small_product(highest, samples - samples[:1])), jnp.zeros_like(samples[0]))
