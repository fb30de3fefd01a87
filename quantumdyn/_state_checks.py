"""Refuse an array that a measure would misread as a state."""

import math
from typing import Any

import numpy as np
from jax import Array

from ._arrays import is_qutip, is_traced
from .devices.resources import require_memory
from .operators.constant import Operator
from .states import ket_or_dm, state_array

# Far more than any solver's error leaves in a norm, or in the symmetry of a density matrix.
_SLACK = 1e-3


def state_dims(state: Any) -> tuple[int, ...] | None:
    """The sizes of its tensor factors, or None for a bare array."""
    if isinstance(state, Operator):
        return state._dims
    return tuple(state.dims[0]) if is_qutip(state) else None


def is_far_from_hermitian(matrix: np.ndarray) -> bool:
    return bool(np.abs(matrix - matrix.conj().T).max() > _SLACK * np.abs(matrix).max())


def as_measured(state: Any, name: str, *, any_matrix: bool = False) -> Array:
    """`state` as a ket or a density matrix, or with `any_matrix` as a ket or any square matrix.

    The kets of `result.states` form a square too, if there are as many times as levels. Concrete
    values give that away.
    """
    if len(shape := getattr(state, "shape", ())) == 2:
        require_memory({f"`{name}`, a matrix of shape {shape}": 4 * math.prod(shape)})
    array = state_array(state, name)
    if not is_traced(array) and array.ndim == 2 and array.shape[0] == array.shape[1] > 1:
        matrix = np.asarray(array)
        bare = not (isinstance(state, Operator) or is_qutip(state))
        if bare and _looks_like_kets(matrix):
            raise ValueError(
                f"`{name}` is not a density matrix: its rows look like kets, as those of "
                "`result.states` do. Take one of them, or map over them with `jax.vmap`"
                + (". If it is meant as a matrix, wrap it in `qd.asoperator`" if any_matrix else "")
            )
        if not any_matrix and is_far_from_hermitian(matrix):
            raise ValueError(
                f"`{name}` must be a ket or a density matrix, but it is not Hermitian. If it holds "
                "several kets, take one of them, or map over them with `jax.vmap`"
            )
    return ket_or_dm(state if isinstance(state, Array) else array, name)


def _looks_like_kets(matrix: np.ndarray) -> bool:
    norms = np.linalg.norm(matrix, axis=1)
    unit = np.abs(norms - 1) < _SLACK
    if unit.all():
        return True
    # Under loss or gain only the initial ket has norm one. In a density matrix, such a row leaves
    # no room for any other.
    has_unit_trace = abs(np.trace(matrix) - 1) < 2 * _SLACK
    is_state = has_unit_trace and not is_far_from_hermitian(matrix)
    return bool(unit[0] and norms.min() > 0 and not is_state)
