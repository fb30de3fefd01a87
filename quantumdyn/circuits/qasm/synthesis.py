"""Any gate as controlled phases and a few one-qubit gates, which both versions can write."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..circuit import Operation
from ..library import FIXED_PHASES, GATES

Controls = tuple[tuple[int, int], ...]


class Plain(NamedTuple):
    """A standard gate, or with the name `phase` exp(i·angle) where all the qubits are 1."""

    name: str
    qubits: tuple[int, ...]
    angles: tuple[float, ...] = ()


def _phase(angle: float, controls: Controls) -> list[Plain]:
    if angle == 0:
        return []
    flips = [Plain("x", (qubit,)) for qubit, value in controls if not value]
    return [*flips, Plain("phase", tuple(qubit for qubit, _ in controls), (angle,)), *flips]


def _on_target(kind: str, angle: float, target: int, controls: Controls) -> list[Plain]:
    """In the basis where it is diagonal. `angle` is a rotation's, or the sign of a root."""
    on = (target,)
    if kind == "x" and len(controls) <= 2 and all(value for _, value in controls):
        return [Plain("c" * len(controls) + "x", (*(qubit for qubit, _ in controls), target))]
    if kind in ("rx", "ry"):
        if not controls:
            return [Plain(kind, on, (angle,))]
        diagonal = _phase(-angle / 2, controls) + _phase(angle, (*controls, (target, 1)))
    else:
        diagonal = _phase(angle * np.pi / 2 if kind == "sx" else np.pi, (*controls, (target, 1)))
    if kind == "h":
        return [Plain("ry", on, (-np.pi / 4,)), *diagonal, Plain("ry", on, (np.pi / 4,))]
    about_x = [Plain("h", on), *diagonal, Plain("h", on)]
    return [Plain("sdg", on), *about_x, Plain("s", on)] if kind in ("y", "ry") else about_x


def of_standard(operation: Operation, angles: list[float]) -> Iterator[Plain]:
    qubits = operation.qubits
    for part in GATES[operation.name].parts[:: -1 if operation.inverse else 1]:
        sign = -1 if part.inverse != operation.inverse else 1
        own = (*((qubits[q], 1) for q in part.ones), *((qubits[q], 0) for q in part.zeros))
        angle = FIXED_PHASES.get(part.kind, 1) if part.angle is None else angles[part.angle]
        if part.target is None:
            yield from _phase(sign * part.scale * angle, operation.controls + own)
        else:
            full = sign * angle * (1 if part.angle is None else 2 * part.scale)
            yield from _on_target(part.kind, full, qubits[part.target], operation.controls + own)


def of_unitary(operation: Operation, matrix: np.ndarray) -> list[Plain]:
    """By Givens rotations in Gray's order, where neighbouring levels differ in one qubit."""
    qubits, size = operation.qubits[::-1], len(matrix)
    levels = [i ^ i >> 1 for i in range(size)]
    rest = (matrix.conj().T if operation.inverse else matrix)[np.ix_(levels, levels)]

    def at(row: int, without: int = -1) -> Controls:
        own = ((q, levels[row] >> bit & 1) for bit, q in enumerate(qubits) if bit != without)
        return (*operation.controls, *own)

    undone = []
    for column in range(size - 1):
        for row in range(size - 1, column, -1):
            upper, lower = rest[row - 1, column], rest[row, column]
            if lower == 0:
                continue
            phase, angle = np.angle(lower) - np.angle(upper), np.arctan2(abs(lower), abs(upper))
            turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            rest[row - 1 : row + 1] = turn * [1, np.exp(-1j * phase)] @ rest[row - 1 : row + 1]
            bit = (levels[row] ^ levels[row - 1]).bit_length() - 1
            signed = 2 * angle if levels[row] >> bit & 1 else -2 * angle
            undone.append(
                _on_target("ry", signed, qubits[bit], at(row, bit)) + _phase(phase, at(row))
            )
    phases = [_phase(np.angle(rest[row, row]), at(row)) for row in range(size)]
    return [plain for group in phases + undone[::-1] for plain in group]
