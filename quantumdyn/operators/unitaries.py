"""Displacement and squeezing operators, as exponentials of their truncated generators."""

import dataclasses

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._arrays import Numbers, as_integer, as_numbers, is_traced
from ..devices.resources import require_memory
from ..linalg.spectral import matmul
from .constant import Operator, asoperator
from .library import create, destroy
from .tags import ladder_tags
from .tails import coherent_tail, if_it_fits, squeezed_tail

# The fixed length of the loop of squarings. A generator with a 1-norm above 2¹⁶ gives NaN.
_MOST_SQUARINGS = 16


def displace(n: int, alpha: ArrayLike, *, exact_cut: bool = False) -> Operator:
    """exp(αa† − α*a) on `n` levels. It is unitary, and right for states well inside the cut.

    If even the displaced vacuum does not fit, that is treated as in `coherent`.
    """
    n = _levels(n)
    amplitude = _finite(alpha, "alpha")
    if not exact_cut:
        amplitude = if_it_fits(amplitude, n, coherent_tail, amplitude, "the displaced vacuum")
    return _exponential(amplitude * create(n))


def squeeze(n: int, z: ArrayLike, *, exact_cut: bool = False) -> Operator:
    """exp((z*a² − za†²)/2) on `n` levels. A real z > 0 narrows `position` by exp(−z).

    If even the squeezed vacuum does not fit, that is treated as in `coherent`.
    """
    n = _levels(n)
    squeezing = _finite(z, "z")
    if not exact_cut:
        squeezing = if_it_fits(squeezing, n, squeezed_tail, squeezing, "the squeezed vacuum")
    return _exponential(squeezing.conj() / 2 * destroy(n) ** 2)


def _levels(n: int) -> int:
    n = as_integer(n, "n", least=1)
    require_memory({f"the exponential of a matrix of {n} levels": 16 * n**2})
    return n


def _finite(value: ArrayLike, name: str) -> Numbers:
    x = as_numbers(value, name, ndim=0)
    if not is_traced(x) and not np.isfinite(x):
        raise ValueError(f"`{name}` must be finite, got {x}")
    return x


def _exponential(half: Operator) -> Operator:
    """exp(half − half†)."""
    generator = half - half.dag()
    if is_traced(generator):
        matrix = _by_squaring(generator.to_dense())
    else:
        from scipy.linalg import expm

        matrix = expm(np.asarray(generator))
    tags = ladder_tags(half.shape[0], -2, 2)
    return dataclasses.replace(asoperator(matrix), _dims=half.dims, _tags=tags)


def _by_squaring(generator: Array) -> Array:
    """exp(generator) by scaling to a 1-norm of at most one, and squaring.

    JAX's own `expm` squares too seldom, and loses five digits at some norms.
    """
    norm = jnp.abs(lax.stop_gradient(generator)).sum(0).max()
    count = jnp.ceil(jnp.log2(jnp.maximum(norm, 1)))
    scale = jnp.where(count <= _MOST_SQUARINGS, 0.5**count, np.nan).astype(generator.dtype)

    def squared(i: Array, matrix: Array) -> Array:
        return lax.cond(i < count, lambda: matmul(matrix, matrix), lambda: matrix)

    root = jax.scipy.linalg.expm(scale * generator, max_squarings=0)
    return lax.fori_loop(0, _MOST_SQUARINGS, squared, root)
