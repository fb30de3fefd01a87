"""Numbers and reduced states from states."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._arrays import as_integer, is_traced
from ._precision import roundoff
from ._state_checks import as_measured, is_far_from_hermitian, state_dims
from .devices.resources import require_memory
from .linalg.spectral import is_resolved, matmul, noise_level, trace_of_function
from .operators.constant import as_constant, as_dims
from .operators.symmetry import acts_hermitian
from .states import ket2dm, require_dims

# A solver leaves eigenvalues below zero by its error, but not by this share of the largest.
_MOST_NEGATIVE = 0.01
# The real numbers held for each element of a complex matrix while it is diagonalised.
_TO_DIAGONALISE = 8


def expect(A: Any, state: Any) -> Array:
    """⟨ψ|A|ψ⟩ or tr(Aρ). Nothing is normalised.

    It is real if `A` is known to be Hermitian, unless `state` is a concrete matrix that is not.
    """
    A = as_constant(A, "A")
    require_dims(state, "state", A)
    state = as_measured(state, "state", any_matrix=True)
    if len(state) != A.shape[0]:
        raise ValueError(f"`state` must have {A.shape[0]} levels like `A`, got shape {state.shape}")
    product = A @ state
    value = (state.conj() * product).sum() if state.ndim == 1 else jnp.trace(product)
    general = state.ndim == 2 and not is_traced(state) and is_far_from_hermitian(np.asarray(state))
    if A.hermitian and not general:
        value = value.real
    return jnp.where(acts_hermitian(A._kernel), value, np.nan) if A._asserted else value


def _as_pair(a: Any, b: Any) -> list[Array]:
    """Two states of one space, a ket before a density matrix."""
    factors = [dims for dims in map(state_dims, (a, b)) if dims and len(dims) > 1]
    if len(set(factors)) > 1:
        raise ValueError(f"`a` and `b` must have the same dims, got {factors[0]} and {factors[1]}")
    a, b = as_measured(a, "a"), as_measured(b, "b")
    if len(a) != len(b):
        raise ValueError(f"`a` and `b` must have the same size, got shapes {a.shape} and {b.shape}")
    return sorted((a, b), key=jnp.ndim)


def _require_room_to_diagonalise(levels: int, matrices: int = 1) -> None:
    what = f"diagonalising a matrix of {levels} levels. Reduce the state with `qd.ptrace` first"
    require_memory({what: matrices * _TO_DIAGONALISE * levels**2})


def fidelity(a: Any, b: Any) -> Array:
    """The squared fidelity (tr √(√a b √a))² of kets or density matrices; |⟨a|b⟩|² for kets."""
    a, b = _as_pair(a, b)
    if b.ndim == 1:
        overlap = (a.conj() * b).sum()
        return overlap.real**2 + overlap.imag**2
    if a.ndim == 1:
        return (a.conj() * matmul(b, a)).sum().real
    _require_room_to_diagonalise(len(a), matrices=2)
    return _mixed_fidelity(a, b)


def _root(rho: Array) -> Array:
    """A with AA† = rho. Eigenvalues of rounding size go, since their roots would not be small."""
    values, vectors = jnp.linalg.eigh(rho)
    roots = jnp.sqrt(jnp.where(is_resolved(values) & (values > 0), values, 0))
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
    rank = jnp.minimum(*((root != 0).any(0).sum() for root in (root_a, root_b)))
    within_rank = (jnp.arange(len(values), dtype=rank.dtype) < rank) & (values > 0)
    kept = (values > noise_level(values)) | (within_rank & is_resolved(values))
    inverse = jnp.where(kept, 1 / jnp.where(kept, values, 1), 0)

    def slope(vectors: Array, change: Array) -> Array:
        return (inverse * (vectors.conj() * matmul(change, vectors)).sum(0).real).sum()

    total = values.sum()
    by_a = slope(matmul(root_b, right.conj().T), tangents[0])
    return total**2, total * (by_a + slope(matmul(root_a, left), tangents[1]))


def purity(state: Any) -> Array:
    """tr ρ², of a ket or a density matrix."""
    state = as_measured(state, "state")
    square = (state * state.conj()).real.sum()
    return square if state.ndim == 2 else square**2


def _entropy_terms(values: Array) -> Array:
    """-p log|p|. It is odd in p, so eigenvalues that are only rounding cancel, and none need go."""
    sizes = jnp.abs(values)
    exact = -values * jnp.log(jnp.where(sizes > 0, sizes, 1))
    # Below one rounding, the slope is held constant so that derivatives stay finite.
    least = lax.stop_gradient(roundoff() * sizes.max()) + jnp.finfo(sizes.dtype).tiny
    smooth = -values * jnp.log(jnp.where(sizes > least, sizes, least))
    terms = smooth + lax.stop_gradient(exact - smooth)
    return jnp.where(values < -_MOST_NEGATIVE * values.max(), np.nan, terms)


def entropy(state: Any, *, base: float = math.e) -> Array:
    """The von Neumann entropy -tr ρ log ρ. It is NaN for a matrix that is far from positive.

    If a change raises the rank, the derivative is infinite, and comes back as that at an eigenvalue
    of one rounding.
    """
    if not base > 1:
        raise ValueError(f"`base` must be more than 1, got {base}")
    state = as_measured(state, "state")
    rho = state if state.ndim == 2 else (state.conj() * state).sum().reshape(1, 1)
    _require_room_to_diagonalise(len(rho))
    return trace_of_function(_entropy_terms, rho) / math.log(base)


def _magnitudes(values: Array) -> Array:
    """|values|, with no slope for those that are only rounding."""
    signs = lax.stop_gradient(jnp.where(is_resolved(values), jnp.sign(values), 0))
    return signs * values + lax.stop_gradient(jnp.abs(values) - signs * values)


def trace_distance(a: Any, b: Any) -> Array:
    """tr|a - b| / 2, of kets or density matrices."""
    a, b = _as_pair(a, b)
    if b.ndim == 1:
        return _distance_of_kets(a, b)
    _require_room_to_diagonalise(len(b))
    return trace_of_function(_magnitudes, ket2dm(a) - b) / 2


def _distance_of_kets(a: Array, b: Array) -> Array:
    """In closed form, from the part of `b` across `a`, which keeps its digits for close kets."""

    def squared_norm(ket: Array) -> Array:
        return (ket.conj() * ket).real.sum()

    first, step = squared_norm(a), b - a
    along = (a.conj() * step).sum() / jnp.where(first > 0, first, 1).astype(a.dtype)
    growth = (step.conj() * (a + b)).real.sum()
    square = growth**2 / 4 + first * squared_norm(step - along * a)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def ptrace(state: Any, keep: int | Sequence[int], dims: Sequence[int] | None = None) -> Array:
    """The density matrix of the factors `keep`, in that order. A QuTiP state brings its `dims`."""
    if dims is None and not (dims := state_dims(state)):
        raise ValueError("`dims` must list the sizes of the tensor factors of `state`")
    dims, state = as_dims(dims), as_measured(state, "state", any_matrix=True)
    if math.prod(dims) != len(state):
        raise ValueError(f"`dims` must multiply to {len(state)}, the size of `state`, got {dims}")
    kept = [as_integer(site, "keep", below=len(dims)) for site in np.atleast_1d(keep)]
    if len(set(kept)) != len(kept):
        raise ValueError(f"`keep` must not repeat a site, got {keep}")
    order = kept + [site for site in range(len(dims)) if site not in kept]
    size = math.prod(dims[site] for site in kept)
    what = f"the density matrix of the {size} levels in `keep`. Keep fewer factors"
    require_memory({what: 2 * size**2 + 4 * state.size})
    if state.ndim == 1:
        amplitudes = state.reshape(dims).transpose(order).reshape(size, -1)
        return matmul(amplitudes, amplitudes.conj().T)
    both = order + [len(dims) + site for site in order]
    blocks = state.reshape(dims + dims).transpose(both).reshape((size, len(state) // size) * 2)
    return jnp.trace(blocks, axis1=1, axis2=3)
