"""A notebook cell that is edited again and again: the time from building H to NumPy arrays.

The model is a driven, damped Jaynes–Cummings model. Each cell runs once, at the library's defaults.
"""

import time
from typing import NamedTuple

import numpy as np

from .measure import in_new_process, verdict

DETUNING, COUPLING, DRIVE, DURATION = 0.2, 0.5, 0.1, 25.0
CAVITY_DECAY, ATOM_DECAY, DEPHASING = 0.1, 0.05, 0.02
PROCESSES = 3


class Cell(NamedTuple):
    saves: int = 100
    photons: int = 10
    dephases: bool = False
    name: str = "n"
    is_mixed: bool = False
    width: float | None = None  # that of a pulse, if the drive is not constant


def edits():
    changes = {
        "first run": {},
        "one more save time": {"saves": 101},
        "another Fock cut": {"photons": 30},
        "one more jump": {"dephases": True},
        "a renamed observable": {"name": "photons"},
        "a ρ for the ket": {"is_mixed": True},
        "a Function": {"width": 4.0},
        "a new captured number": {"width": 5.0},
    }
    cell = Cell()
    for edit, change in changes.items():
        cell = cell._replace(**change)
        yield edit, cell


def model(a, lower, cell, product):
    """The constant part of H, the driven operator, and the jumps."""
    H = DETUNING * product(a.dag(), a) + COUPLING * (
        product(a.dag(), lower) + product(a, lower.dag())
    )
    jumps = [np.sqrt(CAVITY_DECAY) * a, np.sqrt(ATOM_DECAY) * lower]
    jumps += [np.sqrt(DEPHASING) * product(lower.dag(), lower)] if cell.dephases else []
    return H, DRIVE * (a + a.dag()), jumps


def ours(cell):
    import jax.numpy as jnp

    import quantumdyn as qd

    began = time.perf_counter()
    a, lower = (
        qd.tensor(qd.destroy(cell.photons), qd.eye(2)),
        qd.tensor(qd.eye(cell.photons), qd.destroy(2)),
    )
    H, driven, jumps = model(a, lower, cell, lambda x, y: x @ y)
    built = time.perf_counter() - began
    if cell.width:
        driven *= qd.signals.Function(lambda t: jnp.exp(-(((t - 10) / cell.width) ** 2)))
    state = qd.tensor(qd.basis(cell.photons, 0), qd.basis(2, 1))
    state = qd.ket2dm(state) if cell.is_mixed else state
    times, seen = np.linspace(0, DURATION, cell.saves), {cell.name: a.dag() @ a}
    result = qd.mesolve(H + driven, state, times, jumps, observables=seen)
    return built, np.asarray(result.expect[cell.name])


def theirs(cell):
    import qutip

    began = time.perf_counter()
    a = qutip.tensor(qutip.destroy(cell.photons), qutip.qeye(2))
    lower = qutip.tensor(qutip.qeye(cell.photons), qutip.destroy(2))
    H, driven, jumps = model(a, lower, cell, lambda x, y: x * y)
    built = time.perf_counter() - began
    H = (
        [H, [driven, lambda t: np.exp(-(((t - 10) / cell.width) ** 2))]]
        if cell.width
        else H + driven
    )
    state = qutip.tensor(qutip.basis(cell.photons, 0), qutip.basis(2, 1))
    state = qutip.ket2dm(state) if cell.is_mixed else state
    times, seen = np.linspace(0, DURATION, cell.saves), {cell.name: a.dag() * a}
    return built, np.asarray(qutip.mesolve(H, state, times, jumps, e_ops=seen).e_data[cell.name])


def _session(run, library):
    __import__(library)
    found = []
    for _, cell in edits():
        began = time.perf_counter()
        built, values = run(cell)
        found.append((time.perf_counter() - began, built, values))
    return found


def _median_session(run, library):
    sessions = [in_new_process(_session, run, library) for _ in range(PROCESSES)]
    seconds = np.median([[cell[:2] for cell in session] for session in sessions], 0)
    return seconds[:, 0], seconds[:, 1], [cell[2] for cell in sessions[0]]


def notebook_cells():
    (own, built, values), (peer, peer_built, answers) = (
        _median_session(*x) for x in ((ours, "quantumdyn"), (theirs, "qutip"))
    )

    def row(what, seconds, peer_seconds, most):
        ratio = seconds / peer_seconds
        figures = {"cell": what, "ours s": seconds, "QuTiP s": peer_seconds, "ratio": ratio}
        return figures | verdict(f"{most:g}×", ratio <= most)

    rows = [
        row(edit, own[i], peer[i], 2) | {"difference": float(np.abs(values[i] - answers[i]).max())}
        for i, (edit, _) in enumerate(edits())
    ]
    return [
        *rows,
        row("all", own.sum(), peer.sum(), 1),
        row("of which building operators", built.sum(), peer_built.sum(), 1),
    ]
