"""How mixed a state is, and how entangled its factors are."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from .._arrays import Numbers, namespace, numpy_rules, without_derivatives
from .._precision import real_dtype, roundoff
from ..linalg.either import safe_sqrt
from ..linalg.spectral import is_resolved
from ..operators.sites import Sites, as_sites
from .arguments import StateLike, as_stack
from .factors import reduced, split_off
from .spectra import singular_values, sum_over_eigenvalues, values_of_roots

# A solver leaves eigenvalues below zero by its error, but not by this share of the largest.
_MOST_NEGATIVE = 0.01
# Y ⊗ Y reverses the four levels of two qubits, with these signs.
_SPIN_FLIP = np.array([-1, 1, 1, -1])


@numpy_rules()
def purity(state: StateLike) -> Array:
    """tr ρ², of a ket or a density matrix, or of each saved state of a result.

    Returns:
        A number for an `(n,)` ket or an `(n, n)` matrix, and `(len(times),)` for a result.

    Examples:
        >>> print(f"{qd.purity(qd.thermal_dm(30, 0.5)):.4f}")  # 1 / (2⟨n⟩ + 1)
        0.5000
    """
    stack = as_stack(state, "state")
    squares = (stack.values * stack.values.conj()).real.reshape(len(stack.values), -1).sum(1)
    return stack.shaped(squares if stack.is_density else squares**2)


def _entropy_terms(values: Numbers) -> Numbers:
    """-p log|p|. It is odd in p, so eigenvalues that are only rounding cancel, and none need go."""
    xp, sizes = namespace(values), abs(values)
    exact = -values * xp.log(xp.where(sizes > 0, sizes, 1))
    # Below one rounding, the slope is held constant so that derivatives stay finite.
    least = without_derivatives(roundoff() * sizes.max(-1, keepdims=True))
    least += np.finfo(real_dtype()).tiny
    smooth = -values * xp.log(xp.where(sizes > least, sizes, least))
    terms = smooth + without_derivatives(exact - smooth)
    return xp.where(values < -_MOST_NEGATIVE * values.max(-1, keepdims=True), np.nan, terms)


def _log_of_base(base: float) -> float:
    if not base > 1:
        raise ValueError(f"`base` must be more than 1, got {base}")
    return math.log(base)


@numpy_rules()
def entropy(state: StateLike, *, base: float = math.e) -> Array:
    """The von Neumann entropy -tr ρ log ρ. It is NaN for a matrix that is far from positive.

    A result stands for each of its saved states. If a change raises the rank, the derivative is
    infinite, and is returned as if the zero eigenvalue were a rounding error.

    Returns:
        A number for an `(n,)` ket or an `(n, n)` matrix, and `(len(times),)` for a result.

    Examples:
        >>> half = qd.ptrace(qd.bell(), 0, (2, 2))
        >>> print(f"{qd.entropy(half):.4f} nats, {qd.entropy(half, base=2):.4f} bits")
        0.6931 nats, 1.0000 bits
    """
    unit, stack = _log_of_base(base), as_stack(state, "state")
    matrices = stack.values if stack.is_density else reduced(stack, (), (stack.levels,))
    return stack.shaped(sum_over_eigenvalues(_entropy_terms, matrices) / unit)


@numpy_rules()
def mutual_information(
    state: StateLike, a: Sites, b: Sites, dims: Sequence[int] | None = None, *, base: float = math.e
) -> Array:
    """S(a) + S(b) - S(a ∪ b), for the entropies S of the factors `a` and `b`, one or several each.

    Other factors are traced out. A result stands for each of its saved states.

    Returns:
        A number for an `(n,)` ket or an `(n, n)` matrix, and `(len(times),)` for a result.

    Examples:
        >>> print(f"{qd.mutual_information(qd.bell(), 0, 1, (2, 2), base=2):.4f}")
        2.0000
    """
    unit, stack = _log_of_base(base), as_stack(state, "state")
    dims = stack.factors(dims)
    first, second = as_sites(a, "a", dims), as_sites(b, "b", dims)
    if set(first) & set(second):
        raise ValueError(f"`a` and `b` must not share a site, got {a} and {b}")

    def entropy_of(sites: tuple[int, ...]) -> Numbers:
        # The two sides of a ket have the same entropy, and the smaller is cheaper.
        if not stack.is_density and math.prod(dims[site] for site in sites) ** 2 > stack.levels:
            sites = tuple(site for site in range(len(dims)) if site not in sites)
        return sum_over_eigenvalues(_entropy_terms, reduced(stack, sites, dims))

    return stack.shaped(
        (entropy_of(first) + entropy_of(second) - entropy_of(first + second)) / unit
    )


@numpy_rules()
def concurrence(state: StateLike) -> Array:
    """Wootters' concurrence of two qubits, max(0, λ₁ - λ₂ - λ₃ - λ₄).

    The λ² are the eigenvalues of ρ (Y ⊗ Y) ρ* (Y ⊗ Y), the largest first. A result stands for each
    of its saved states.

    Returns:
        A number for a `(4,)` ket or a `(4, 4)` matrix, and `(len(times),)` for a result.

    Examples:
        >>> werner = 0.8 * qd.ket2dm(qd.bell()) + 0.2 * np.eye(4) / 4
        >>> print(f"{qd.concurrence(werner):.4f}")
        0.7000
    """
    stack = as_stack(state, "state")
    if stack.levels != 4 or 4 in (stack.dims or ()):
        raise ValueError(
            f"`state` must be that of two qubits, got dims {stack.dims or (stack.levels,)}. Reduce "
            "it with `qd.ptrace`, or use `qd.negativity`"
        )
    x = stack.values
    if not stack.is_density:
        determinants = x[:, 0] * x[:, 3] - x[:, 1] * x[:, 2]
        return stack.shaped(2 * safe_sqrt(determinants.real**2 + determinants.imag**2))
    values = values_of_roots(x, x.conj()[:, ::-1, ::-1] * np.outer(_SPIN_FLIP, _SPIN_FLIP))
    return stack.shaped(namespace(values).maximum(2 * values[:, 0] - values.sum(1), 0))


@numpy_rules()
def negativity(state: StateLike, site: Sites, dims: Sequence[int] | None = None) -> Array:
    """The summed size of the negative eigenvalues of ρ, transposed on one `site` or several.

    The logarithmic negativity is log₂(1 + 2 · this). A result stands for each of its saved states.

    Returns:
        (‖ρᵀ‖₁ - 1)/2, with that partial transpose. It is a number for an `(n,)` ket or an `(n, n)`
            matrix, and `(len(times),)` for a result.

    Examples:
        >>> print(f"{qd.negativity(qd.bell(), 0, (2, 2)):.4f}")
        0.5000
    """
    stack = as_stack(state, "state")
    dims = stack.factors(dims)
    parts = split_off(stack, as_sites(site, "site", dims), dims)
    if not stack.is_density:
        # The negative eigenvalues are the products of each two Schmidt coefficients.
        schmidt = singular_values(parts)
        return stack.shaped((schmidt[:, 1:] * schmidt.cumsum(1)[:, :-1]).sum(1))
    transposed = parts.swapaxes(1, 3).reshape(stack.values.shape)
    return stack.shaped(sum_over_eigenvalues(_negative_parts, transposed))


def _negative_parts(values: Numbers) -> Numbers:
    """max(-λ, 0), with no slope for an eigenvalue that is only rounding."""
    parts = namespace(values).maximum(-values, 0)
    smooth = namespace(values).where((values < 0) & is_resolved(values), -values, 0)
    return smooth + without_derivatives(parts - smooth)
