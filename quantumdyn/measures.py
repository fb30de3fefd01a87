"""Numbers and reduced states from states."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._arrays import as_integer, is_qutip, is_traced
from .linalg.spectral import matmul, noise_level, trace_of_function
from .operators.constant import as_constant, as_dims
from .operators.symmetry import acts_hermitian
from .states import ket2dm, ket_or_dm, require_dims

# A solver leaves eigenvalues below zero by its error, but not by this share of the largest.
_MOST_NEGATIVE = 0.01


def expect(A: Any, state: Any) -> Array:
    """⟨ψ|A|ψ⟩ or tr(Aρ), real if `A` is known to be Hermitian. Nothing is normalised."""
    A = as_constant(A, "A")
    require_dims(state, "state", A)
    state = ket_or_dm(state, "state")
    if len(state) != A.shape[0]:
        raise ValueError(f"`state` must have {A.shape[0]} levels like `A`, got shape {state.shape}")
    if state.ndim == 2 and not is_traced(state) and _looks_like_kets(np.asarray(state)):
        message = (
            "`state` is read as a density matrix, but its rows look like kets. Use `jax.vmap`."
        )
        warnings.warn(message, stacklevel=2)
    product = A @ state
    value = (state.conj() * product).sum() if state.ndim == 1 else jnp.trace(product)
    if A._asserted:
        return jnp.where(acts_hermitian(A._kernel), value.real, np.nan)
    return value.real if A.hermitian else value


def _looks_like_kets(square: np.ndarray) -> bool:
    """As `result.states` does when there are as many times as levels."""
    return len(square) > 1 and np.allclose(np.linalg.norm(square, axis=1), 1, atol=1e-3)


def fidelity(a: Any, b: Any) -> Array:
    """The squared fidelity (tr √(√a b √a))² of kets or density matrices; |⟨a|b⟩|² for kets."""
    a, b = sorted((ket_or_dm(a, "a"), ket_or_dm(b, "b")), key=jnp.ndim)
    if len(a) != len(b):
        raise ValueError(f"`a` and `b` must have the same size, got shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        overlap = (a.conj() * b).sum()
        return overlap.real**2 + overlap.imag**2
    if a.ndim == 1:
        return (a.conj() * matmul(b, a)).sum().real
    return _mixed_fidelity(a, b)


def _above_noise(values: Array) -> Array:
    return values > noise_level(values)


def _root(rho: Array) -> Array:
    """A with AA† = rho. Eigenvalues of rounding size go, since their roots would not be small."""
    values, vectors = jnp.linalg.eigh(rho)
    roots = jnp.sqrt(jnp.where(_above_noise(values), values, 0))
    return vectors * roots.astype(rho.dtype)[None]


@jax.custom_jvp
def _mixed_fidelity(a: Array, b: Array) -> Array:
    return jnp.linalg.svd(matmul(_root(a).conj().T, _root(b)), compute_uv=False).sum() ** 2


@_mixed_fidelity.defjvp
def _mixed_fidelity_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Differentiating the decompositions would give NaN wherever a state is not of full rank.
    root_a, root_b = map(_root, primals)
    left, values, right = jnp.linalg.svd(matmul(root_a.conj().T, root_b))
    kept = _above_noise(values)
    inverse = jnp.where(kept, 1 / jnp.where(kept, values, 1), 0)

    def slope(vectors: Array, change: Array) -> Array:
        return (inverse * (vectors.conj() * matmul(change, vectors)).sum(0).real).sum()

    total = values.sum()
    by_a = slope(matmul(root_b, right.conj().T), tangents[0])
    return total**2, total * (by_a + slope(matmul(root_a, left), tangents[1]))


def purity(state: Any) -> Array:
    """tr ρ², of a ket or a density matrix."""
    state = ket_or_dm(state, "state")
    square = (state * state.conj()).real.sum()
    return square if state.ndim == 2 else square**2


def _entropy_terms(values: Array) -> Array:
    kept = _above_noise(values)
    terms = jnp.where(kept, -values * jnp.log(jnp.where(kept, values, 1)), 0)
    return jnp.where(values < -_MOST_NEGATIVE * values.max(), np.nan, terms)


def entropy(state: Any, *, base: float = math.e) -> Array:
    """The von Neumann entropy -tr ρ log ρ. It is NaN for a matrix that is far from positive.

    Derivatives are those at constant rank. If a change raises the rank, the true one is infinite.
    """
    if not base > 1:
        raise ValueError(f"`base` must be more than 1, got {base}")
    state = ket_or_dm(state, "state")
    rho = state if state.ndim == 2 else (state.conj() * state).sum().reshape(1, 1)
    return trace_of_function(_entropy_terms, rho) / math.log(base)


def _magnitudes(values: Array) -> Array:
    return values * lax.stop_gradient(
        jnp.where(jnp.abs(values) > noise_level(values), jnp.sign(values), 0)
    )


def trace_distance(a: Any, b: Any) -> Array:
    """tr|a - b| / 2, of kets or density matrices."""
    a, b = ket2dm(ket_or_dm(a, "a")), ket2dm(ket_or_dm(b, "b"))
    if a.shape != b.shape:
        raise ValueError(f"`a` and `b` must have the same size, got {len(a)} and {len(b)} levels")
    return trace_of_function(_magnitudes, a - b) / 2


def ptrace(state: Any, keep: int | Sequence[int], dims: Sequence[int] | None = None) -> Array:
    """The density matrix of the factors `keep`, in that order. A QuTiP state brings its `dims`."""
    if dims is None:
        if not is_qutip(state):
            raise ValueError("`dims` must list the sizes of the tensor factors of `state`")
        dims = state.dims[0]
    dims, state = as_dims(dims), ket_or_dm(state, "state")
    if math.prod(dims) != len(state):
        raise ValueError(f"`dims` must multiply to {len(state)}, the size of `state`, got {dims}")
    kept = [as_integer(site, "keep", below=len(dims)) for site in np.atleast_1d(keep)]
    if len(set(kept)) != len(kept):
        raise ValueError(f"`keep` must not repeat a site, got {keep}")
    order = kept + [site for site in range(len(dims)) if site not in kept]
    size = math.prod(dims[site] for site in kept)
    if state.ndim == 1:
        amplitudes = state.reshape(dims).transpose(order).reshape(size, -1)
        return matmul(amplitudes, amplitudes.conj().T)
    both = order + [len(dims) + site for site in order]
    blocks = state.reshape(dims + dims).transpose(both).reshape((size, len(state) // size) * 2)
    return jnp.trace(blocks, axis1=1, axis2=3)
