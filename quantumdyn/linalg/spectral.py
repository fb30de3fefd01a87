"""Functions of a Hermitian matrix, with derivatives that stay finite at a degeneracy.

For A = V diag(λ) V†, the derivative of f(A) is given by the Daleckii-Krein formula

    df(A) = V (F ∘ V† dA V) V†,    F_jk = (f(λ_j) - f(λ_k)) / (λ_j - λ_k),

where F_jk is f′ for equal eigenvalues. See Higham, Functions of Matrices (SIAM, 2008).
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import namespace, scrambled
from .._precision import roundoff
from .elementary import phase_factor

# By default an accelerator may multiply matrices in reduced precision.
matmul = functools.partial(jnp.matmul, precision="highest")


def noise_level(values: Array) -> Array:
    """How far rounding may have moved the eigenvalues along the last axis."""
    return 4 * math.sqrt(values.shape[-1]) * roundoff() * abs(values).max(-1, keepdims=True)


def is_resolved(values: Array) -> Array:
    """Which eigenvalues along the last axis are more than rounding.

    Rounding has either sign and leaves the trace alone. So many small eigenvalues that add up to
    more than the noise are real, as those of a little white noise on a pure state are.
    """
    noise = noise_level(values)
    large = abs(values) > noise
    return large | (abs(namespace(values).where(large, 0, values).sum(-1, keepdims=True)) > noise)


def with_fixed_phases(vectors: Array) -> Array:
    """The columns, each with the phase that makes its largest element real and positive."""
    largest = vectors[abs(vectors).argmax(0), np.arange(vectors.shape[1])]
    return vectors * phase_factor(-namespace(largest).angle(largest))[None]


def tilted(vectors: Array, same: Array) -> Array:
    """Eigenvectors with each degenerate level's basis rotated by a tiny, generic angle.

    `same` marks the pairs of columns that share a level. A loss that depends on the basis within a
    level jumps as the level splits, and reverse mode has to detect that. But an eigensolver favours
    symmetric bases, where such a loss is often stationary, so that its cotangent looks like that of
    an invariant loss. In the rotated basis it does not.
    """
    sizes, phases = scrambled(2 * same.size).reshape(2, *same.shape)
    generator = (1 + sizes / 2).astype(vectors.dtype)
    if jnp.iscomplexobj(vectors):
        generator *= phase_factor(np.pi * phases)
    generator = jnp.triu(jnp.where(same, generator, 0), 1)
    return vectors + roundoff() ** 0.5 / 2 * matmul(vectors, generator - generator.conj().T)


def _in_basis(vectors: Array, matrix: Array) -> Array:
    return matmul(vectors.conj().T, matmul(matrix, vectors))


def eigh(matrix: Array, close: float | None = None) -> tuple[Array, Array]:
    """`jnp.linalg.eigh`, whose derivative does not mix the vectors within a degenerate level.

    Eigenvalues count as degenerate if they differ by at most `close` roundings of the largest.
    """
    return _eigh(64 * math.sqrt(len(matrix)) if close is None else close, matrix)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _eigh(close: float, matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


@_eigh.defjvp
def _eigh_jvp(
    close: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    values, vectors = _eigh(close, *primals)
    # First-order perturbation theory, without the pairs of degenerate states.
    change = _in_basis(vectors, *tangents)
    gaps = values[None] - values[:, None]
    apart = jnp.abs(gaps) > close * roundoff() * jnp.abs(values).max()
    inverse = jnp.where(apart, 1 / jnp.where(apart, gaps, 1), 0).astype(change.dtype)
    return (values, vectors), (change.diagonal().real, matmul(vectors, inverse * change))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def function(f: Callable[..., Array], matrix: Array, *parameters: Array) -> Array:
    """The matrix function f(A), where `f(values, *parameters)` maps each eigenvalue by itself."""
    values, vectors = eigh(matrix)
    return _with_eigenvalues(vectors, f(values, *parameters))


def _with_eigenvalues(vectors: Array, values: Array) -> Array:
    dtype = np.result_type(vectors.dtype, values.dtype)
    return matmul(
        vectors.astype(dtype) * values.astype(dtype)[None], vectors.astype(dtype).conj().T
    )


@function.defjvp
def _function_jvp(
    f: Callable[..., Array], primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    (matrix, *parameters), (moved, *moved_parameters) = primals, tangents
    values, vectors = eigh(matrix)
    result = function(f, *primals)

    def with_slopes(values: Array, own: list[Array] = parameters) -> tuple[Array, Array]:
        return jax.jvp(lambda x: f(x, *own), (values,), (jnp.ones_like(values),))

    (mapped, slopes), (_, curvatures) = jax.jvp(with_slopes, (values,), (jnp.ones_like(values),))
    gaps = values[None] - values[:, None]
    apart = (
        jnp.abs(gaps) > roundoff() ** (1 / 3) * jnp.abs(values)[None] + noise_level(values)[None]
    )
    inverse = (1 / jnp.where(apart, gaps, 1)).astype(mapped.dtype)
    divided = (mapped[None] - mapped[:, None]) * inverse
    divided = jnp.where(apart, divided, (slopes[None] + slopes[:, None]) / 2)
    change = _in_basis(vectors, moved).astype(result.dtype)

    # `eigh` does not follow how a change mixes a degenerate level. That is left in the elements of
    # V†AV within the level, which are zero but have a derivative. With the slopes of F_jk by λ_j
    # they make the second derivative right too.
    within = jnp.where(apart | np.eye(len(gaps), dtype=bool), 0, _in_basis(vectors, matrix))
    within = (within - jax.lax.stop_gradient(within)).astype(result.dtype)
    bends = jnp.where(apart, (divided - slopes[:, None]) * inverse, curvatures[:, None] / 2)
    bends = jax.lax.stop_gradient(jnp.where(jnp.isfinite(bends), bends, 0)).astype(result.dtype)
    mixed = bends * matmul(within, change) + bends.T * matmul(change, within)
    change = divided.astype(result.dtype) * change + mixed
    if parameters:
        of_parameters = functools.partial(with_slopes, values)
        by_parameters, of_slopes = jax.jvp(of_parameters, (parameters,), (moved_parameters,))[1]
        change += jnp.diag(by_parameters).astype(result.dtype)
        change += of_slopes.astype(result.dtype)[None] * within
    return result, _in_basis(vectors.conj().T.astype(result.dtype), change)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def trace_of_function(f: Callable[[Array], Array], matrix: Array) -> Array:
    """Tr f(A), whose gradient is f′(A). `f` maps the array of eigenvalues elementwise."""
    return f(jnp.linalg.eigvalsh(matrix)).sum()


@trace_of_function.defjvp
def _trace_of_function_jvp(
    f: Callable[[Array], Array], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    gradient = function(jax.grad(lambda values: f(values).sum()), *primals)
    return trace_of_function(f, *primals), (gradient.conj() * tangents[0]).sum().real
