"""Fractional powers of a gate, which are taken of its matrix."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..circuit import Operation
from .synthesis import Plain, of_standard

MOST_QUBITS_IN_A_POWER = 6
# An eigenvalue this near to −1 is taken for it, lest rounding choose between the two roots.
_BRANCH_CUT = 1e-12

_X, _Y = np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]])
_FIXED = {"x": _X, "cx": _X, "ccx": _X, "s": np.diag([1, 1j]), "sdg": np.diag([1, -1j])}
_FIXED["h"] = np.array([[1, 1], [1, -1]]) / np.sqrt(2)


def _apply(
    total: np.ndarray, matrix: np.ndarray, targets: Sequence[int], controls: dict[int, int]
) -> None:
    """In place, on a matrix that has an axis for each qubit of its rows."""
    where = [
        slice(controls[q], controls[q] + 1) if q in controls else slice(None)
        for q in range(total.ndim)
    ]
    part = np.moveaxis(total[tuple(where)], targets, range(len(targets)))
    part[...] = (matrix @ part.reshape(len(matrix), -1)).reshape(part.shape)


def _apply_plain(total: np.ndarray, gate: Plain) -> None:
    if gate.name == "phase":
        _apply(total, np.exp([[1j * gate.angles[0]]]), (), dict.fromkeys(gate.qubits, 1))
        return
    if gate.name in _FIXED:
        matrix = _FIXED[gate.name]
    else:
        half, pauli = gate.angles[0] / 2, _X if gate.name == "rx" else _Y
        matrix = np.cos(half) * np.eye(2) - 1j * np.sin(half) * pauli
    _apply(total, matrix, gate.qubits[-1:], dict.fromkeys(gate.qubits[:-1], 1))


def matrix_of(
    operations: list[Operation], angles: list[float], matrices: list[np.ndarray], qubits: int
) -> np.ndarray:
    """The product of gates on a few qubits."""
    total = np.eye(2**qubits, dtype=complex).reshape([2] * qubits + [-1])
    next_angles, next_matrices = iter(angles), iter(matrices)
    for operation in operations:
        if operation.name == "unitary":
            matrix = next(next_matrices)
            matrix = matrix.conj().T if operation.inverse else matrix
            _apply(total, matrix, operation.qubits, dict(operation.controls))
        else:
            own = list(itertools.islice(next_angles, operation.angle_count))
            for gate in of_standard(operation, own):
                _apply_plain(total, gate)
    return total.reshape(2**qubits, -1)


def principal_power(matrix: np.ndarray, exponents: Sequence[float]) -> np.ndarray:
    """Raised to each exponent in turn, with its eigenphases taken in (−π, π] each time."""
    from scipy.linalg import schur

    # A unitary's Schur form is diagonal, and its basis is orthonormal even where it is degenerate.
    diagonal, basis = schur(matrix, output="complex")
    phases = np.angle(np.diag(diagonal))
    for exponent in exponents:
        top = np.pi + _BRANCH_CUT
        phases = (phases - 2 * np.pi * np.ceil((phases - top) / (2 * np.pi))) * exponent
    return basis * np.exp(1j * phases) @ basis.conj().T
