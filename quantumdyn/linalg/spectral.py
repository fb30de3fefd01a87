"""Functions of a Hermitian matrix, with derivatives that stay finite at a degeneracy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import namespace, scrambled
from .._precision import roundoff
from .elementary import phase_factor

matmul = functools.partial(jnp.matmul, precision="highest")


def noise_level(values: Array) -> Array:
    """How far rounding may have moved these eigenvalues."""
    return 4 * math.sqrt(len(values)) * roundoff() * jnp.abs(values).max()


def is_resolved(values: Array) -> Array:
    """Which eigenvalues are more than rounding.

    Rounding has either sign and leaves the trace alone. So many small eigenvalues that add up to
    more than the noise are real, as those of a little white noise on a pure state are.
    """
    noise = noise_level(values)
    large = jnp.abs(values) > noise
    return large | (jnp.abs(jnp.where(large, 0, values).sum()) > noise)


def with_fixed_phases(vectors: Array) -> Array:
    """Complex columns, each turned so that its largest element is real and positive."""
    largest = vectors[abs(vectors).argmax(0), np.arange(vectors.shape[1])]
    return vectors * phase_factor(-namespace(largest).angle(largest))[None]


def tilted(vectors: Array, same: Array) -> Array:
    """The basis of each degenerate level, turned within it by a tiny, generic angle.

    `same` marks the pairs of columns that share a level. An eigensolver favours symmetric bases,
    where a loss that depends on the basis is often stationary. Its cotangent is then that of a loss
    that does not, and reverse mode could not tell that it jumps as the level splits. Just beside
    that point it can.
    """
    sizes, phases = scrambled(2 * same.size).reshape(2, *same.shape)
    turn = (1 + sizes / 2).astype(vectors.dtype)
    if jnp.iscomplexobj(vectors):
        turn *= phase_factor(np.pi * phases)
    turn = jnp.triu(jnp.where(same, turn, 0), 1)
    return vectors + roundoff() ** 0.5 / 2 * matmul(vectors, turn - turn.conj().T)


def _in_basis(vectors: Array, matrix: Array) -> Array:
    return matmul(vectors.conj().T, matmul(matrix, vectors))


def eigh(matrix: Array, close: float | None = None) -> tuple[Array, Array]:
    """Eigenvalues and vectors. Within a degenerate level, the vectors do not turn.

    Levels are degenerate if they are this `close`, in roundings of the largest.
    """
    return _eigh(64 * math.sqrt(len(matrix)) if close is None else close, matrix)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _eigh(close: float, matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


@_eigh.defjvp
def _eigh_jvp(close: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    values, vectors = _eigh(close, *primals)
    change, gaps = _in_basis(vectors, *tangents), values[None] - values[:, None]
    apart = jnp.abs(gaps) > close * roundoff() * jnp.abs(values).max()
    inverse = jnp.where(apart, 1 / jnp.where(apart, gaps, 1), 0).astype(change.dtype)
    return (values, vectors), (change.diagonal().real, matmul(vectors, inverse * change))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _function(f: Callable[[Array], Array], matrix: Array) -> Array:
    values, vectors = eigh(matrix)
    return matmul(vectors * f(values).astype(vectors.dtype)[None], vectors.conj().T)


@_function.defjvp
def _function_jvp(
    f: Callable[[Array], Array], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    values, vectors = eigh(*primals)
    heights, slopes = jax.jvp(f, (values,), (jnp.ones_like(values),))
    gaps = values[None] - values[:, None]
    apart = jnp.abs(gaps) > roundoff() ** (1 / 3) * jnp.abs(values)[None] + noise_level(values)
    divided = (heights[None] - heights[:, None]) / jnp.where(apart, gaps, 1)
    divided = jnp.where(apart, divided, (slopes[None] + slopes[:, None]) / 2)
    change = divided.astype(vectors.dtype) * _in_basis(vectors, *tangents)
    return _function(f, *primals), _in_basis(vectors.conj().T, change)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def trace_of_function(f: Callable[[Array], Array], matrix: Array) -> Array:
    """Σ f over the eigenvalues. `f` takes them all, and acts on each by itself."""
    return f(jnp.linalg.eigvalsh(matrix)).sum()


@trace_of_function.defjvp
def _trace_of_function_jvp(
    f: Callable[[Array], Array], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    slope = _function(jax.grad(lambda values: f(values).sum()), *primals)
    return trace_of_function(f, *primals), (slope.conj() * tangents[0]).sum().real
