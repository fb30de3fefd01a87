"""The runs on which the performance model is judged. Calibration makes none of them."""

from functools import partial
from typing import NamedTuple

import numpy as np

import quantumdyn as qd

from .circuits import as_circuit, brick_gates, fourier_gates


def scattered_gates(qubits, layers):
    """Rotations, and cx between random pairs."""
    rng = np.random.default_rng(qubits + layers)
    for _ in range(layers):
        yield from (("ry", (rng.uniform(0, 6),), (q,)) for q in range(qubits))
        pairs = rng.permutation(qubits)[: qubits // 2 * 2].reshape(-1, 2).tolist()
        yield from (("cx", (), tuple(pair)) for pair in pairs)


def qaoa_gates(qubits, layers):
    """On a ring with chords."""
    yield from (("h", (), (q,)) for q in range(qubits))
    for _ in range(layers):
        for q in range(qubits):
            yield from (("rzz", (0.3,), (q, (q + reach) % qubits)) for reach in (1, 7))
        yield from (("rx", (0.7,), (q,)) for q in range(qubits))


FAMILIES = {
    "brick": brick_gates,
    "scattered": scattered_gates,
    "qaoa": qaoa_gates,
    "qft": lambda qubits, _: fourier_gates(qubits),
}


class Run(NamedTuple):
    family: str
    qubits: int
    depth: int
    precision: str

    def __str__(self):
        return f"{self.family} {self.qubits}×{self.depth}, {self.precision}"

    def circuit(self):
        return as_circuit(self.qubits, FAMILIES[self.family](self.qubits, self.depth))


def _runs(text):
    fields = map(str.split, text.split(","))
    names = {"s": "single", "d": "double"}
    return [Run(family, int(n), int(depth), names[p]) for family, n, depth, p in fields]


ON_ONE_DEVICE = _runs(
    "brick 18 200 d, scattered 18 60 s, qaoa 19 20 d, brick 19 120 s, scattered 20 20 d, "
    "qaoa 20 12 s, brick 20 60 d, brick 21 40 s, qft 21 1 d, scattered 21 10 d, qaoa 22 5 d, "
    "scattered 22 12 s, brick 22 16 d, qft 23 1 s, brick 23 20 s, scattered 23 5 d, qaoa 24 3 s, "
    "qft 24 1 d, brick 24 8 d, scattered 25 3 s, qaoa 25 1 d, qft 26 1 s, brick 26 4 d, "
    "brick 27 4 s, brick 27 2 d"
)
ON_UNEQUAL_DEVICES = _runs("brick 22 20 d, scattered 23 6 s, qft 24 1 d, qaoa 24 3 s")
ON_TWO_PROCESSES = _runs("brick 21 30 d, scattered 22 8 s, qft 23 1 d, qaoa 24 3 s")
TO_PLAN = _runs("brick 20 20 d, scattered 21 6 s, qaoa 22 2 d")


def pulsed(levels, damping, detuning, amplitude):
    a, n = qd.destroy(levels), qd.number(levels)
    drive = qd.signals.Gaussian(amplitude, 5.0, 1.5) * (a + a.dag()) / 2
    H, start = detuning * n - 0.15 * (n @ n - n) + drive, qd.basis(levels, 0)
    if damping:
        return qd.mesolve(H, start, [0, 10], [a], rates=[damping], save_states=False).final
    return qd.sesolve(H, start, [0, 10], save_states=False).final


def swept(levels, side, damping=0.0):
    axes = {"detuning": np.linspace(-3, 3, side), "amplitude": np.linspace(0, 4, side)}
    return partial(pulsed, levels, damping), axes


SWEEPS_TO_PLAN = {
    "sweep: qubit, 200²": partial(swept, 2, 200),
    "sweep: 4 levels, 64²": partial(swept, 4, 64),
}
