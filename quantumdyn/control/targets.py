"""The states and gates that objectives compare, converted and checked."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import is_traced
from .._precision import complex_dtype
from ..operators.constant import Operator
from ..solvers.result import Result
from ..states import state_array

# For values from a solve, which may be in single precision.
_CLOSE = 1e-4


def as_array(x: Any, name: str) -> Array:
    return jnp.asarray(state_array(x.final if isinstance(x, Result) else x, name), complex_dtype())


def as_target(x: Any) -> Array:
    array = state_array(x.final if isinstance(x, Result) else x, "target")
    concrete = x if isinstance(x, Operator) else array
    if not is_traced(concrete):
        norms = np.linalg.norm(np.asarray(concrete).reshape(len(array), -1), axis=0)
        if not _close(norms, 1):
            raise ValueError(f"`target` must be normalised, column by column, got norms {norms}")
    return jnp.asarray(array, complex_dtype())


def _values(x: Any) -> np.ndarray | None:
    """Those of a concrete square matrix that is not a result, which would know what it holds."""
    if isinstance(x, Result) or is_traced(x):
        return None
    array = np.asarray(x if isinstance(x, Operator) else state_array(x, "an argument"))
    return array if array.ndim == 2 and len(array) == array.shape[1] > 1 else None


def _close(a: ArrayLike, b: ArrayLike) -> bool:
    return np.allclose(a, b, rtol=0, atol=_CLOSE)


def is_a_density_matrix(x: Any) -> bool:
    """Whether a bare array is evidently one: Hermitian, of unit trace, and no purer than a ket."""
    if (rho := _values(x)) is None:
        return False
    is_bounded = np.linalg.norm(rho) < 1 + _CLOSE
    return _close(rho, rho.conj().T) and _close(np.trace(rho), 1) and bool(is_bounded)


def keeps_states_hermitian(x: Any) -> bool | None:
    """Whether a bare `(n², n²)` array does so, as every channel does. None if it cannot be told."""
    if (matrix := _values(x)) is None or (n := math.isqrt(len(matrix))) ** 2 != len(matrix):
        return None
    elements = matrix.reshape(n, n, n, n)
    return _close(elements, elements.transpose(1, 0, 3, 2).conj()) or not np.isfinite(matrix).all()


def is_a_channel(x: Any, gate_levels: int | None) -> bool:
    """Whether a bare array is evidently the propagator of a master equation.

    That of a unitary, such as SWAP, is a gate too. It counts only as that of a gate on at least
    `gate_levels`, where the two readings would differ.
    """
    if (matrix := _values(x)) is None or not keeps_states_hermitian(matrix):
        return False
    n, identity = math.isqrt(len(matrix)), np.eye(len(matrix))
    if not _close(np.eye(n).ravel() @ matrix, np.eye(n).ravel()) or _close(matrix, identity):
        return False
    is_unitary = _close(matrix.conj().T @ matrix, identity)
    return not is_unitary or (gate_levels is not None and gate_levels <= n)


def require_qubits(levels: int) -> None:
    if levels & (levels - 1) or levels < 2:
        raise ValueError(f"`local_z` needs a gate on qubits, got {levels} levels")
