"""The standard gates, each as a few controlled rotations, phases and fixed one-qubit matrices.

A diagonal gate is a phase under controls, with no target. So gates commute on the qubits that are
controls of both, and only targets have to be at hand when the state is split.
"""

from typing import NamedTuple

import numpy as np

# A kind that turns is cos·1 + sin·matrix. A phase is a matrix of one entry.
KINDS = {
    "x": [[0, 1], [1, 0]],
    "y": [[0, -1j], [1j, 0]],
    "h": np.array([[1, 1], [1, -1]]) * 0.5**0.5,
    "sx": np.array([[1 + 1j, 1 - 1j], [1 - 1j, 1 + 1j]]) / 2,
    "rx": [[0, -1j], [-1j, 0]],
    "ry": [[0, -1], [1, 0]],
    "phase": [[1j]],
    "one": [[1]],
    "minus": [[-1]],
    "i": [[1j]],
    "t": [[(1 + 1j) * 0.5**0.5]],
}
FIXED_PHASES = {"one": 0.0, "minus": np.pi, "i": np.pi / 2, "t": np.pi / 4}
EXACT_KINDS = {"x", "y", "sx", "one", "minus", "i"}


class Part(NamedTuple):
    """Its qubits and its angle are counted among those of its gate."""

    kind: str
    target: int | None = None
    ones: tuple[int, ...] = ()
    zeros: tuple[int, ...] = ()
    angle: int | None = None
    scale: float = 1.0
    inverse: bool = False


class Gate(NamedTuple):
    qubits: int
    angles: int
    parts: tuple[Part, ...]


def _gate(qubits: int, angles: int, *parts: Part) -> Gate:
    return Gate(qubits, angles, parts)


def _phase(angle: int, scale: float, *ones: int, zeros: tuple[int, ...] = ()) -> Part:
    return Part("phase", None, ones, zeros, angle, scale)


def _turn(
    kind: str, target: int, *ones: int, zeros: tuple[int, ...] = (), sign: float = 1.0
) -> Part:
    return Part(kind, target, ones, zeros, 0, sign / 2)


def _cx(control: int, target: int) -> Part:
    return Part("x", target, (control,))


def _controlled(count: int, gate: Gate) -> Gate:
    def shifted(part: Part) -> Part:
        return part._replace(
            target=None if part.target is None else part.target + count,
            ones=(*range(count), *(q + count for q in part.ones)),
            zeros=tuple(q + count for q in part.zeros),
        )

    return _gate(gate.qubits + count, gate.angles, *map(shifted, gate.parts))


def _in_a_pair(*, unlike: bool, sign: float) -> Gate:
    """A rotation between 01 and 10, or between 00 and 11, about an axis in the xy plane."""
    turn = _turn("rx", 0, 1) if unlike else _turn("rx", 0, zeros=(1,))
    return _gate(2, 2, _phase(1, sign, 0), _cx(0, 1), turn, _cx(0, 1), _phase(1, -sign, 0))


_SWAP = (_cx(0, 1), _cx(1, 0), _cx(0, 1))
_U = (_phase(2, 1, 0), _turn("ry", 0), _phase(1, 1, 0))
_RXX = (_cx(0, 1), _turn("rx", 0), _cx(0, 1))
_S_ON_BOTH = (Part("i", ones=(0,)), Part("i", ones=(1,)))
_SDG_ON_BOTH = tuple(part._replace(inverse=True) for part in _S_ON_BOTH)

GATES = {
    "gphase": _gate(0, 1, _phase(0, 1)),
    "id": _gate(1, 0),
    **{kind: _gate(1, 0, Part(kind, 0)) for kind in ("x", "y", "h", "sx")},
    "sxdg": _gate(1, 0, Part("sx", 0, inverse=True)),
    "z": _gate(1, 0, Part("minus", ones=(0,))),
    "s": _gate(1, 0, Part("i", ones=(0,))),
    "sdg": _gate(1, 0, Part("i", ones=(0,), inverse=True)),
    "t": _gate(1, 0, Part("t", ones=(0,))),
    "tdg": _gate(1, 0, Part("t", ones=(0,), inverse=True)),
    "p": _gate(1, 1, _phase(0, 1, 0)),
    "rx": _gate(1, 1, _turn("rx", 0)),
    "ry": _gate(1, 1, _turn("ry", 0)),
    "rz": _gate(1, 1, _phase(0, -0.5, zeros=(0,)), _phase(0, 0.5, 0)),
    "r": _gate(1, 2, _phase(1, -1, 0), _turn("rx", 0), _phase(1, 1, 0)),
    "u": _gate(1, 3, *_U),
    "u2": _gate(1, 2, _phase(1, 1, 0), Part("minus", ones=(0,)), Part("h", 0), _phase(0, 1, 0)),
    "cu": _controlled(1, _gate(1, 4, *_U, _phase(3, 1))),
    "swap": _gate(2, 0, *_SWAP),
    "iswap": _gate(2, 0, *_S_ON_BOTH, Part("minus", ones=(0, 1)), *_SWAP),
    "dcx": _gate(2, 0, *_SWAP[:2]),
    "ecr": _gate(
        2, 0, Part("t", inverse=True), _S_ON_BOTH[0], Part("sx", 1), _cx(0, 1), Part("x", 0)
    ),
    "rxx": _gate(2, 1, *_RXX),
    "ryy": _gate(2, 1, *_SDG_ON_BOTH, *_RXX, *_S_ON_BOTH),
    "rzz": _gate(2, 1, _phase(0, -0.5), _phase(0, 1, 0, zeros=(1,)), _phase(0, 1, 1, zeros=(0,))),
    "rzx": _gate(2, 1, _turn("rx", 1, zeros=(0,)), _turn("rx", 1, 0, sign=-1)),
    "xx_plus_yy": _in_a_pair(unlike=True, sign=1),
    "xx_minus_yy": _in_a_pair(unlike=False, sign=-1),
    "rccx": _gate(3, 0, Part("y", 2, (0, 1)), Part("minus", None, (0, 2), (1,))),
    "rc3x": _gate(
        4, 0, Part("i", ones=(0, 1)), Part("minus", None, (0, 1, 3), (2,)), Part("y", 3, (0, 1, 2))
    ),
}
GATES |= {
    f"c{name}": _controlled(1, GATES[name])
    for name in ("x", "y", "z", "h", "s", "sdg", "sx", "p", "rx", "ry", "rz", "swap")
}
GATES |= {
    "cu3": _controlled(1, GATES["u"]),
    "ccx": _controlled(2, GATES["x"]),
    "ccz": _controlled(2, GATES["z"]),
    "c3x": _controlled(3, GATES["x"]),
    "c4x": _controlled(4, GATES["x"]),
    "c3sqrtx": _controlled(3, GATES["sx"]),
}
