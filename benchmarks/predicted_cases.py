"""The runs on which the performance model is judged. Calibration makes none of them."""

from functools import partial
from typing import NamedTuple

import numpy as np

import quantumdyn as qd

from .circuits import as_circuit, brick_gates, fourier_gates
from .workloads.closed import henon_heiles, ising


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


def kerr(levels, drive, duration):
    a, n = qd.destroy(levels), qd.number(levels)
    H = 0.1 * n + 0.025 * (n @ n - n) + drive * (a + a.dag())
    times, options = np.linspace(0, duration, 21), {"observables": {"n": n}, "save_states": False}
    return partial(qd.mesolve, H, qd.basis(levels, 0), times, [a], **options), None


def decaying_spins(sites, duration):
    jumps = [qd.embed(qd.sigmam(), i, [2] * sites) for i in range(sites)]
    start, options = qd.basis(2**sites, 0), {"rates": [0.1] * sites, "save_states": False}
    return partial(qd.mesolve, ising(sites), start, [0, duration], jumps, **options), None


def quench(sites, duration, saves=2):
    start, times = qd.basis(2**sites, 0), np.linspace(0, duration, saves)
    seen = {"z": qd.embed(qd.sigmaz(), 0, [2] * sites)}
    return partial(
        qd.sesolve, ising(sites), start, times, observables=seen, save_states=False
    ), None


def packet(side, duration, half_width=10.0):
    axis = (-half_width, half_width, side)
    x = np.linspace(*axis, endpoint=False)
    psi = np.exp(-((x[:, None] - 2) ** 2 + x**2) / 2).ravel()
    H = qd.grid.hamiltonian(qd.grid.Grid(x=axis, y=axis), henon_heiles)
    start, times = psi / np.linalg.norm(psi), [0, duration]
    return partial(qd.sesolve, H, start, times, save_states=False), None


# Each gives a function, and the axes of its sweep or None.
DYNAMICS = {
    "sweep: qubit, 200²": partial(swept, 2, 200),
    "sweep: 4 levels, 64²": partial(swept, 4, 64),
    "sweep: 12 levels, 32²": partial(swept, 12, 32),
    "sweep: damped qubit, 128²": partial(swept, 2, 128, 0.1),
    "Lindblad: Kerr, 50 levels": partial(kerr, 50, 2.0, 40),
    "Lindblad: Kerr, 120 levels": partial(kerr, 120, 4.0, 4),
    "Lindblad: 7 spins": partial(decaying_spins, 7, 20),
    "Lindblad: 9 spins": partial(decaying_spins, 9, 2),
    "chain: 14 spins": partial(quench, 14, 100),
    "chain: 17 spins, 21 saves": partial(quench, 17, 5, 21),
    "chain: 19 spins": partial(quench, 19, 3),
    "chain: 21 spins": partial(quench, 21, 0.5),
    "grid: 96²": partial(packet, 96, 10),
    "grid: 128²": partial(packet, 128, 4),
    "grid: 256²": partial(packet, 256, 1),
    "grid: 512²": partial(packet, 512, 0.3, 14.0),
}
