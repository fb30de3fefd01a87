"""A channel in Choi, process-matrix, Kraus and Pauli-transfer form.

A *channel* Φ is an `(n², n²)` array on the column-stacked `rho.T.ravel()`, as from `qd.propagator`.
A result of that, a `Superoperator` or one of QuTiP's may stand for it.

| Form | Definition |
| --- | --- |
| Choi | J = Σ \\|i⟩⟨j\\| ⊗ Φ(\\|i⟩⟨j\\|), of trace n if Φ keeps the trace |
| process matrix χ | Φ(ρ) = Σ χ_ij P_i ρ P_j, of trace 1 if Φ keeps the trace |
| Kraus | Φ(ρ) = Σ K ρ K† |
| Pauli transfer | R_ij = tr(P_i Φ(P_j)) / n, in the order I, X, Y, Z on each qubit |

The Choi and Kraus forms are QuTiP's. Its `to_superpauli` has -Y in place of Y.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ._arrays import (
    Numbers,
    as_numbers,
    is_qutip,
    is_traced,
    namespace,
    numpy_rules,
    without_derivatives,
)
from ._precision import complex_dtype, real_dtype, roundoff
from ._staging import as_jax
from .linalg.spectral import matmul, with_fixed_phases
from .operators.constant import OperatorLike, as_constant
from .operators.inputs import NumbersLike, QutipObject
from .operators.liouvillians import Superoperator, as_superoperator
from .solvers.arguments import as_tol
from .solvers.result import Result

__all__ = ["from_choi", "from_kraus", "from_pauli", "to_chi", "to_choi", "to_kraus", "to_pauli"]

ChannelLike: TypeAlias = NumbersLike | Result | Superoperator | QutipObject

_PAULIS = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


def to_choi(channel: ChannelLike) -> Array:
    """The Choi matrix J = Σ |i⟩⟨j| ⊗ Φ(|i⟩⟨j|) of a channel Φ. Both are `(..., n², n²)`.

    Examples:
        >>> print(qd.channels.to_choi(qd.spre(qd.eye(2))).real[0])
        [1. 0. 0. 1.]
    """
    return as_jax(_reshuffled(_as_channel(channel)))


def from_choi(choi: NumbersLike | QutipObject) -> Array:
    """The channel of a Choi matrix J, Φ(ρ) = tr₁((ρᵀ ⊗ 1) J). Both are `(..., n², n²)`.

    Examples:
        >>> channel = qd.channels.from_choi(np.eye(4) / 2)  # it forgets its input
        >>> print((qd.assuperoperator(channel) @ qd.basis(2, 0)).real)
        [[0.5 0. ]
         [0.  0.5]]
    """
    given: Numbers = choi
    if isinstance(given, Superoperator) or (is_qutip(given) and given.superrep in ("super", "chi")):
        raise ValueError(
            "`choi` must be a matrix in Choi form, got a superoperator in another. The channel of "
            "that is `qd.assuperoperator(x).to_dense()`"
        )
    return as_jax(_reshuffled(_as_square(given.full() if is_qutip(given) else given, "choi")))


@numpy_rules()
def to_kraus(channel: ChannelLike, *, tol: ArrayLike | None = None) -> Array:
    """`(k, n, n)` orthogonal Kraus operators with Φ(ρ) = Σ K ρ K†, the largest first.

    Each has the phase that makes its largest element positive. A traced channel has k = n², with
    zeros for those that are not needed. Derivatives hold at constant k. Among operators of equal
    weight they follow one smooth choice, which is right for all that depends on Φ alone.

    Args:
        channel: An `(n², n²)` map, which must be completely positive. One that is not is refused,
            or if traced gives NaN.
        tol: The error of its columns, by default that of a solve. Smaller weights are dropped.

    Examples:
        >>> damping = qd.propagator(qd.sigmaz(), [0, 1], [qd.destroy(2)])
        >>> qd.channels.to_kraus(damping).shape
        (2, 2, 2)
    """
    matrix, tol = _as_channel(channel), without_derivatives(as_tol(tol))
    if matrix.ndim != 2:
        raise ValueError(f"`channel` must be one channel, got shape {matrix.shape}. Use `jax.vmap`")
    n, choi = math.isqrt(len(matrix)), _reshuffled(matrix) + 0j
    hermitian, frozen = (choi + choi.conj().T) / 2, without_derivatives(choi)
    xp = namespace(choi, tol)
    if xp is np and not np.isfinite(choi).all():
        raise ValueError("`channel` holds a NaN or an infinity")
    weights, vectors = xp.linalg.eigh(without_derivatives(hermitian))
    # Columns that are off by `tol` move an eigenvalue by up to n times that.
    least = (tol + 4 * n**2 * roundoff()) * xp.abs(frozen).max()
    allowed = n * least
    is_hermitian, is_positive = (
        _is_small(frozen - frozen.conj().T, 2 * allowed),
        weights[0] >= -allowed,
    )
    if xp is jnp:
        columns = _factor(hermitian, least) * jnp.where(is_hermitian & is_positive, 1, np.nan)
    elif is_hermitian and is_positive:
        columns = (vectors * np.sqrt(weights.clip(0)))[:, weights > least]
    else:
        fault = f"has the eigenvalue {weights[0]:.2e}" if is_hermitian else "is not Hermitian"
        raise ValueError(
            "`channel` is not completely positive, so it has no Kraus form: its Choi matrix "
            f"{fault}. If that is the error of a solve, pass its `tol`. A generator needs "
            "`qd.propagator` first. `to_choi` takes any map"
        )
    # The phase of a zero has no derivative.
    is_zero = (columns == 0).all(0, keepdims=True)
    columns = xp.where(is_zero, 0, with_fixed_phases(xp.where(is_zero, 1, columns)))
    return as_jax(columns.T[::-1].reshape(-1, n, n).swapaxes(1, 2))


@numpy_rules()
def from_kraus(operators: Sequence[OperatorLike] | NumbersLike) -> Array:
    """The channel ρ → Σ K ρ K†, from a list of operators or a `(k, n, n)` array.

    Returns:
        The `(n², n²)` matrix Σ K* ⊗ K, which acts on `rho.T.ravel()`.

    Examples:
        >>> damping = qd.channels.from_kraus([np.diag([1, 0.8]), 0.6 * qd.destroy(2)])
        >>> print((qd.assuperoperator(damping) @ qd.basis(2, 1)).diagonal().real.round(2))
        [0.36 0.64]
    """
    if isinstance(operators, list | tuple) and len(operators) > 0:
        matrices = [
            as_constant(K, f"operators[{i}]")._matrix().join() for i, K in enumerate(operators)
        ]
        if len(shapes := {K.shape for K in matrices}) > 1:
            raise ValueError(f"`operators` must have one shape, got {sorted(shapes)}")
        stack = namespace(matrices).stack(matrices)
    elif getattr(operators, "ndim", None) == 3:
        stack = as_numbers(operators, "operators")
    else:
        raise ValueError(
            "`operators` must be a list of at least one operator, or a (k, n, n) array"
        )
    count, n, columns = stack.shape
    if n != columns:
        raise ValueError(f"`operators` must be square, got shape {stack.shape}")
    stacked = stack.swapaxes(1, 2).reshape(count, n**2)
    return as_jax(_reshuffled(_product(stacked.T, stacked.conj())))


@numpy_rules()
def to_pauli(channel: ChannelLike, *, tol: ArrayLike | None = None) -> Array:
    """The real Pauli transfer matrix R_ij = tr(P_i Φ(P_j)) / n of a map on qubits.

    Both are `(..., n², n²)`. The Pauli strings P run through I, X, Y, Z on each qubit, and the
    first qubit is the most significant.

    Args:
        channel: It must keep ρ Hermitian. One that does not is refused, or if traced gives NaN.
            Leading axes are kept.
        tol: The error of its columns, by default that of a solve.

    Examples:
        >>> flip = qd.channels.from_kraus([qd.sigmax()])
        >>> print(qd.channels.to_pauli(flip).diagonal().round(2))  # X reverses Y and Z
        [ 1.  1. -1. -1.]
    """
    matrix = _as_channel(channel)
    basis = _pauli_basis(matrix, "channel")
    transfer = _product(_product(basis.conj().T, matrix), basis)
    frozen = without_derivatives(transfer)
    is_real = _is_small(frozen.imag, len(basis) ** 0.5 * as_tol(tol) * abs(frozen).max((-2, -1)))
    if is_traced(is_real):
        return transfer.real * jnp.where(is_real, 1, np.nan)[..., None, None]
    if not np.all(is_real):
        raise ValueError(
            "`channel` does not keep ρ Hermitian, so it has no real Pauli transfer matrix. If that "
            "is the error of a solve, pass its `tol`. `to_choi` takes any map"
        )
    return jax.device_put(transfer.real.astype(real_dtype()))


@numpy_rules()
def to_chi(channel: ChannelLike) -> Array:
    """The process matrix χ of a map on qubits, with Φ(ρ) = Σ χ_ij P_i ρ P_j.

    Both are `(..., n², n²)`. The Pauli strings P are ordered as in `to_pauli`.

    Examples:
        >>> flip = qd.channels.from_kraus([0.8 * qd.eye(2), 0.6 * qd.sigmax()])
        >>> print(abs(qd.channels.to_chi(flip)).diagonal().round(2))  # how likely I, X, Y and Z are
        [0.64 0.36 0.   0.  ]
    """
    matrix = _as_channel(channel)
    basis = _pauli_basis(matrix, "channel")
    return as_jax(
        _product(_product(basis.conj().T, _reshuffled(matrix)), basis) / len(basis) ** 0.5
    )


def from_pauli(transfer: NumbersLike) -> Array:
    """The channel Φ(ρ) = Σ R_ij P_i tr(P_j ρ) / n of a Pauli transfer matrix R.

    Both are `(..., n², n²)`. The Pauli strings P are ordered as in `to_pauli`.

    Examples:
        >>> dephasing = qd.assuperoperator(qd.channels.from_pauli(np.diag([1, 0.5, 0.5, 1])))
        >>> print((dephasing @ qd.unit([1, 1])).real.round(2))
        [[0.5  0.25]
         [0.25 0.5 ]]
    """
    if is_qutip(transfer) or isinstance(transfer, Superoperator):
        raise ValueError(
            "`transfer` must be an array. The channel of a superoperator is "
            "`qd.assuperoperator(x).to_dense()`"
        )
    matrix = _as_square(transfer, "transfer")
    basis = _pauli_basis(matrix, "transfer")
    return as_jax(_product(_product(basis, matrix), basis.conj().T))


def _as_channel(channel: ChannelLike) -> Numbers:
    if isinstance(channel, Result):
        if channel._kind != "channel":
            raise ValueError(
                "`channel` must be the result of `qd.propagator` with `jumps` or a superoperator. "
                "The channel of a unitary U is `qd.channels.from_kraus([U])`"
            )
        return _as_square(channel.final, "channel")
    if (S := as_superoperator(channel)) is not None:
        return S.to_dense() if is_traced(S) else np.asarray(S)
    return _as_square(channel, "channel")


def _as_square(x: object, name: str) -> Numbers:
    if is_qutip(x):
        raise ValueError(f"`{name}` must be a superoperator. That of U is `from_kraus([U])`")
    matrix = as_numbers(x, name)
    n = math.isqrt(matrix.shape[-1]) if matrix.ndim >= 2 else 0
    if n == 0 or matrix.shape[-2:] != (n**2, n**2):
        raise ValueError(f"`{name}` must have a shape (n², n²), got {matrix.shape}")
    return matrix


def _reshuffled(matrix: Numbers) -> Numbers:
    """From a channel to its Choi matrix, or back."""
    n = math.isqrt(matrix.shape[-1])
    return matrix.reshape(*matrix.shape[:-2], n, n, n, n).swapaxes(-4, -1).reshape(matrix.shape)


def _product(a: Numbers, b: Numbers) -> Numbers:
    if namespace(a, b) is np:
        return a @ b
    return matmul(jnp.asarray(a, complex_dtype()), jnp.asarray(b, complex_dtype()))


def _is_small(matrices: Numbers, allowed: Numbers) -> Numbers:
    """A NaN counts as small, since it spoils the values by itself."""
    return ~(abs(matrices).max((-2, -1)) > allowed)


def _pauli_basis(matrix: Numbers, name: str) -> np.ndarray:
    """The unitary whose columns are the column-stacked Pauli strings, over √n."""
    n = math.isqrt(matrix.shape[-1])
    if n < 2 or n & (n - 1):
        raise ValueError(f"`{name}` must act on qubits, got {n} levels, which is no power of two")
    strings = functools.reduce(np.kron, [_PAULIS] * (n.bit_length() - 1))
    return strings.swapaxes(1, 2).reshape(n**2, n**2).T / n**0.5


@jax.custom_jvp
def _factor(choi: Array, least: Array) -> Array:
    """F with F F† = `choi`: its eigenvectors times the roots of their weights above `least`."""
    weights, vectors = jnp.linalg.eigh(choi)
    return vectors * _roots(weights, least)[None]


def _roots(weights: Array, least: Array) -> Array:
    return jnp.where(weights > least, jnp.sqrt(jnp.where(weights > least, weights, 1)), 0)


@_factor.defjvp
@numpy_rules()
def _factor_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """First-order perturbation theory. Within a level, dF = dJ F / 2λ solves d(F F†) = dJ."""
    (choi, least), (change, _) = primals, tangents
    weights, vectors = jnp.linalg.eigh(choi)
    roots, gaps = _roots(weights, least), weights[None] - weights[:, None]
    divisors = jnp.where(jnp.abs(gaps) > least, gaps, weights[None] + weights[:, None])
    factors = roots[None] / jnp.where(roots[None] > 0, divisors, 1)
    in_basis = matmul(matmul(vectors.conj().T, change), vectors)
    return vectors * roots[None], matmul(vectors, factors * in_basis)
