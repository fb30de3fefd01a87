"""`heom`: the spin-bath and FMO models of QuTiP's tutorials, with each contender at its best.

The spin's error is that from the exact motion, so both truncations count. QuTiP gets the cheapest
expansion and depth that meet it, found by trial, and we get the loosest `tol`. For FMO an error of
1e-4 needs a hierarchy that neither solves in minutes. So both solve the tutorial's own hierarchy,
and the error is that of the steps. Our time includes the shallower run behind our `error`.
"""

import importlib
import itertools
import time
import warnings
from typing import NamedTuple

import numpy as np

from .measure import in_new_process, peak_megabytes, restart_the_peak, verdict

ALLOWED_ERROR, SPEED_UP = 1e-4, 5
# One wavenumber, in radians a picosecond.
_CM = 0.06 * np.pi
# The upper triangle of the seven sites' H (Ishizaki and Fleming, PNAS 106, 17255), row by row.
_FMO = [
    *(200, -87.7, 5.5, -5.9, 6.7, -13.7, -9.9),
    *(320, 30.8, 8.2, 0.7, 11.8, 4.3),
    *(0, -53.5, -2.2, -9.6, 6.0),
    *(110, -70.7, -17.0, -63.3),
    *(270, 81.1, -1.3),
    *(420, 39.7),
    230,
]


class Model(NamedTuple):
    name: str
    H: np.ndarray
    operators: list[np.ndarray]
    bath: tuple[float, float, float]  # Drude–Lorentz: coupling, cutoff, temperature
    times: np.ndarray
    depth: int | None = None  # that of a given hierarchy, with no Matsubara term


def _models():
    Z, X = np.diag([1.0, -1.0]), np.array([[0.0, 1.0], [1.0, 0.0]])
    yield Model("spin", Z / 4 + X / 2, [Z], (0.1, 0.5, 0.5), np.linspace(0, 50, 1000))
    H = np.zeros((7, 7))
    H[np.triu_indices(7)] = _FMO
    sites, bath = [np.diag(x) for x in np.eye(7)], (35 * _CM, 1 / 0.166, 300 * 0.6949 * _CM)
    fmo = _CM * (H + np.triu(H, 1).T), sites, bath
    yield Model("FMO", *fmo, np.linspace(0, 1, 1000), 4)
    yield Model("FMO, 11 saves", *fmo, np.linspace(0, 1, 11), 5)


def _ours(model, tol):
    qd = importlib.import_module("quantumdyn")
    coupling, cutoff, temperature = model.bath
    bath = qd.baths.DrudeLorentz(*model.bath)
    if model.depth is not None:
        strength = coupling * cutoff * (1 / np.tan(cutoff / (2 * temperature)) - 1j)
        bath = qd.baths.Exponentials([strength], [cutoff])
    start, couplings = np.eye(len(model.H))[0], [(A, bath) for A in model.operators]
    with warnings.catch_warnings():
        # The given hierarchy is far from converged, and we say so.
        warnings.simplefilter("ignore", qd.AccuracyWarning)
        result = qd.heomsolve(model.H, start, model.times, couplings, tol=tol, depth=model.depth)
    return np.asarray(result.states)


def _qutip(model, terms, depth, method, rtol):
    import qutip
    from qutip.core.environment import system_terminator
    from qutip.solver.heom import HEOMSolver

    coupling, cutoff, temperature = model.bath
    H, *operators = (qutip.Qobj(x).to("csr") for x in (model.H, *model.operators))
    environment = qutip.DrudeLorentzEnvironment(temperature, coupling, cutoff)
    kind = "pade" if terms else "matsubara"
    expansion, rest = environment.approximate(kind, Nk=terms, compute_delta=True)
    if model.depth is None:
        H = qutip.liouvillian(H) + sum(system_terminator(A, rest) for A in operators)
    options = {"method": method, "rtol": rtol, "atol": rtol / 100, "nsteps": 10**6}
    baths = [(expansion, A) for A in operators]
    solver = HEOMSolver(H, baths, depth, options=options | {"progress_bar": ""})
    states = solver.run(qutip.basis(len(model.H), 0).proj(), model.times).states
    return np.array([x.full() for x in states])


def _error(states, exact):
    return float(np.linalg.norm(states - exact, axis=(1, 2)).max())


def _best_settings(model):
    """The reference, and for each contender the quickest settings that meet the error."""

    def first_that_meets(solve, candidates):
        for settings in candidates:
            start, error = time.process_time(), _error(solve(model, *settings), exact)
            if error <= ALLOWED_ERROR:
                return time.process_time() - start, settings
        return np.inf, settings

    if model.depth is None:
        # QuTiP's own convergence to this reference, below, is its independent check.
        exact, shapes = _ours(model, 1e-6), itertools.product(range(1, 5), range(5, 8))
        _, (*shape, _, _) = first_that_meets(_qutip, ((*x, "tsit5", 1e-6) for x in shapes))
    else:
        shape = 0, model.depth
        exact = _qutip(model, *shape, "vern7", 1e-7)
    _, ours = first_that_meets(_ours, ((x,) for x in (0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)))
    tries = (
        first_that_meets(_qutip, ((*shape, method, x) for x in (1e-3, 1e-4, 1e-5, 1e-6)))
        for method in ("tsit5", "vern7", "adams")
    )
    return exact, ours, min(tries)[1]


def _first_call(solve, model, settings):
    importlib.import_module("quantumdyn" if solve is _ours else "qutip.solver.heom")
    restart_the_peak()
    before, wall, processor = peak_megabytes(), time.perf_counter(), time.process_time()
    states = solve(model, *settings)
    seconds = time.perf_counter() - wall, time.process_time() - processor
    row = dict(zip(("first call s", "processor s"), seconds, strict=True))
    return row | {"MB": peak_megabytes() - before}, states


def hierarchies():
    rows = []
    for model in _models():
        exact, *settings = _best_settings(model)
        for name, solve, own in zip(
            ("quantumdyn", "QuTiP"), (_ours, _qutip), settings, strict=True
        ):
            costs, states = in_new_process(_first_call, solve, model, own)
            labels = {"model": model.name, "contender": name, "settings": str(own)}
            rows.append(labels | {"error": _error(states, exact)} | costs)
        ours, peer = rows[-2:]
        ours["speed-up"] = peer["first call s"] / ours["first call s"]
        is_met = ours["speed-up"] >= SPEED_UP and ours["error"] <= ALLOWED_ERROR
        ours |= verdict(f"{SPEED_UP}× in no more memory", is_met and ours["MB"] <= peer["MB"])
    return rows
