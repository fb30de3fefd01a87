"""Eigenvalues and singular values of stacks of density matrices.

JAX's own derivatives of a decomposition are NaN wherever a state is not of full rank, so traced
stacks have rules of their own.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, namespace
from ..devices.resources import require_memory
from ..linalg import either
from ..linalg.spectral import is_resolved, matmul, noise_level, trace_of_function

# The real numbers held for each element of a complex matrix while it is diagonalised.
_TO_DIAGONALISE = 8


def _require_room(matrices: Numbers, count: int = 1) -> None:
    what = f"diagonalising a matrix of {matrices.shape[-1]} levels"
    cure = "Reduce the state with `qd.ptrace` first"
    require_memory({f"{what}. {cure}": count * _TO_DIAGONALISE * matrices.size})


def _on_host(f: Callable[..., np.ndarray], *stacks: np.ndarray) -> np.ndarray:
    """The `(m, n)` values of `f`. LAPACK would raise on the NaNs of a failed solve."""
    is_finite = np.all([np.isfinite(stack).all((1, 2)) for stack in stacks], 0)[:, None]
    return np.where(is_finite, f(*(np.where(is_finite[..., None], x, 0) for x in stacks)), np.nan)


def sum_over_eigenvalues(f: Callable[[Numbers], Numbers], matrices: Numbers) -> Numbers:
    """Tr f(A) of each Hermitian matrix, for an `f` of the eigenvalues along a last axis."""
    _require_room(matrices)
    if namespace(matrices) is np:
        return f(_on_host(np.linalg.eigvalsh, matrices)).sum(-1)
    return jax.vmap(functools.partial(trace_of_function, f))(matrices)


def singular_values(matrices: Numbers) -> Numbers:
    values = functools.partial(namespace(matrices).linalg.svd, compute_uv=False)
    return _on_host(values, matrices) if namespace(matrices) is np else values(matrices)


def values_of_roots(a: Numbers, b: Numbers) -> Numbers:
    """The `(m, n)` singular values of √a √b, the largest first, for stacks of density matrices."""
    _require_room(a, 2)
    if namespace(a, b) is np:
        return _on_host(_of_roots, a, b)
    return jax.vmap(_traced_of_roots)(a, b)


def _root(rho: Numbers) -> Numbers:
    """A with AA† = rho. Eigenvalues of rounding size go, since their roots would not be small."""
    xp = namespace(rho)
    values, vectors = xp.linalg.eigh(rho)
    roots = xp.sqrt(xp.where(is_resolved(values) & (values > 0), values, 0))
    return vectors * roots.astype(rho.dtype)[..., None, :]


def _of_roots(a: Numbers, b: Numbers) -> Numbers:
    product = either.matmul(_root(a).conj().swapaxes(-2, -1), _root(b))
    return namespace(product).linalg.svd(product, compute_uv=False)


_traced_of_roots = jax.custom_jvp(_of_roots)


@_traced_of_roots.defjvp
def _of_roots_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """σ² is an eigenvalue of A†bA and of B†aB, for the roots A and B. Each gives a part of dσ."""
    root_a, root_b = map(_root, primals)
    left, values, right = jnp.linalg.svd(matmul(root_a.conj().T, root_b))
    rank = jnp.minimum(*((root != 0).any(0).sum() for root in (root_a, root_b)))
    within_rank = (jnp.arange(len(values), dtype=rank.dtype) < rank) & (values > 0)
    kept = (values > noise_level(values)) | (within_rank & is_resolved(values))

    def slopes(vectors: Array, change: Array) -> Array:
        return (vectors.conj() * matmul(change, vectors)).sum(0).real

    of_squares = slopes(matmul(root_b, right.conj().T), tangents[0])
    of_squares += slopes(matmul(root_a, left), tangents[1])
    return values, jnp.where(kept, 0.5 / jnp.where(kept, values, 1), 0) * of_squares
