"""Mixed and single precision beside double, on a chain, a dense matrix and a wave packet."""

from functools import partial

import numpy as np
from scipy.sparse.linalg import expm_multiply

import quantumdyn as qd
from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, verdict
from .workloads.closed import Chain, Packet, henon_heiles, ising

TOL = 1e-10


def _chain():
    chain = Chain()
    exact = expm_multiply(-1j * chain.duration * chain.matrix(), chain.initial)
    return ising(chain.sites), chain.initial, chain.duration, exact


def _dense(levels=4096, duration=100.0):
    rng = np.random.default_rng(0)
    H, ket = rng.normal(size=(levels, levels)), rng.normal(size=levels)
    H, ket = (H + H.T) / np.sqrt(8 * levels), ket / np.linalg.norm(ket)
    energies, vectors = np.linalg.eigh(H)
    duration /= np.abs(H).sum(0).max()
    exact = vectors @ (np.exp(-1j * duration * energies) * (ket @ vectors))
    return qd.asoperator(H), ket, duration, exact


def _packet():
    packet = Packet()
    packet.duration = 0.5
    H = qd.grid.hamiltonian(qd.grid.Grid(x=packet.axis, y=packet.axis), henon_heiles)
    return H, packet.arrays()[2].ravel(), packet.duration, packet.reference()


def _in_precision(name, run):
    with qd.precision(name):
        return stopwatch(run)


@qd.engine("xla")
def _compare(problem):
    H, ket, duration, exact = problem()
    solve = partial(qd.sesolve, H, ket, [0, duration], save_states=False)
    series, mixed = qd.methods.Chebyshev(), qd.methods.MixedPrecision()
    runs = {
        "double": partial(_in_precision, "double", partial(solve, method=series, tol=TOL)),
        "mixed": partial(_in_precision, "double", partial(solve, method=mixed, tol=TOL)),
        "single": partial(_in_precision, "single", partial(solve, method=series, tol=2e-4)),
    }
    results = [run()[1] for run in runs.values()]
    # In turns, since the machine's speed drifts.
    seconds = np.median([[run()[0] for run in runs.values()] for _ in range(5)], axis=0)
    rows = []
    for name, result, repeat in zip(runs, results, seconds, strict=True):
        error = float(np.linalg.norm(np.asarray(result.final) - exact))
        row = {"problem": problem.__name__[1:], "precision": name, "error": error}
        row |= {"repeat s": float(repeat), "speed-up": float(seconds[0] / repeat)}
        row |= {key: int(count) for key, count in result.stats.items() if key.endswith("actions")}
        if name == "mixed":
            row |= verdict(TOL, error <= TOL and result.ok)
        rows.append(row)
    return rows


def mixed_precision():
    return [
        row for problem in (_chain, _dense, _packet) for row in in_new_process(_compare, problem)
    ]
