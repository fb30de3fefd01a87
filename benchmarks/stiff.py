"""`cat`: a stiff master equation, to t = 100 beside QuTiP, and then to t = 1e6."""

import importlib
import itertools

import numpy as np
from scipy.linalg import expm

from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, median_seconds, verdict
from .workloads.base import lowering, qutip_options
from .workloads.lindblad import lindbladian

LEVELS, SAVES, DURATION, LONG_DURATION = 64, 11, 100.0, 1e6
# QuTiP would take minutes, at a steady pace. It runs for this long, and its time is scaled.
PEER_DURATION = 2.0
ALLOWED_ERROR, LONG_TOL = 1e-7, 1e-4
SPEED_UP, MOST_GROWTH = 50, 3
# Beyond these levels the state has less than 1e-11, so a dense exponential of them is a reference.
_FILLED = 40
_PEERS = [(name, form) for name in ("adams", "bdf", "tsit5", "vern7") for form in (False, True)]


def _model(levels):
    a = lowering(levels)
    return 0.1 * (a + a.T), [a @ a - 4 * np.eye(levels), 0.1 * a]


def _ours(duration, tol):
    qd = importlib.import_module("quantumdyn")
    H, jumps = _model(LEVELS)

    def run():
        times = np.linspace(0, duration, SAVES)
        return np.asarray(qd.mesolve(H, np.eye(LEVELS)[0], times, jumps, tol=tol).final)

    first, state = stopwatch(run)
    return {"first call s": first, "repeat s": median_seconds(run)}, state


def _qutip(duration, name, matrix_form, tol):
    import qutip

    H, jumps = _model(LEVELS)
    H, *jumps = (qutip.Qobj(x).to("csr") for x in (H, *jumps))
    options = qutip_options(name, tol) | {"matrix_form": matrix_form}
    times = np.linspace(0, duration, SAVES)
    seconds, result = stopwatch(
        lambda: qutip.mesolve(
            H, qutip.basis(LEVELS, 0), times, jumps, options=options
        ).final_state.full()
    )
    return {"first call s": seconds, "repeat s": seconds}, result


def _fastest_peer():
    """Stability sets the steps of all of them, so a short run tells which is the fastest."""
    return min(_PEERS, key=lambda peer: _qutip(PEER_DURATION / 8, *peer, 1e-8)[0]["repeat s"])


def _exact_states():
    """By a dense exponential, on the real matrix Re ρ + Im ρ."""
    generator = lindbladian(*_model(_FILLED)).toarray()
    transposed = np.arange(_FILLED**2).reshape(_FILLED, -1).T.ravel()
    propagator = expm(PEER_DURATION * (generator.real + generator.imag[:, transposed]))
    for before, t in itertools.pairwise([PEER_DURATION, PEER_DURATION, DURATION, LONG_DURATION]):
        propagator = np.linalg.matrix_power(propagator, round(t / before))
        x = np.pad(propagator[:, 0].reshape(_FILLED, -1), (0, LEVELS - _FILLED))
        yield t, (0.5 + 0.5j) * x + (0.5 - 0.5j) * x.T


def stiff_cat():
    exact = dict(_exact_states())

    def row(contender, f, duration, *settings):
        times, state = in_new_process(f, duration, *settings)
        error = float(np.linalg.norm(state - exact[duration]))
        return {"contender": contender, "t": duration, "tol": settings[-1], "error": error} | times

    short = row("quantumdyn", _ours, DURATION, ALLOWED_ERROR)
    long = row("quantumdyn", _ours, LONG_DURATION, LONG_TOL)
    name, matrix_form = in_new_process(_fastest_peer)
    for tol in (1e-8, 1e-9, 1e-10):
        contender = f"QuTiP {name}{' matrix_form' * matrix_form}"
        peer = row(contender, _qutip, PEER_DURATION, name, matrix_form, tol)
        if peer["error"] <= ALLOWED_ERROR:
            break
    short["speed-up"] = peer["repeat s"] * DURATION / PEER_DURATION / short["repeat s"]
    long["growth"] = long["repeat s"] / short["repeat s"]
    short |= verdict(
        f"{SPEED_UP}×", short["speed-up"] >= SPEED_UP and short["error"] <= ALLOWED_ERROR
    )
    long |= verdict(
        f"{MOST_GROWTH} times the time", long["growth"] <= MOST_GROWTH and long["error"] <= LONG_TOL
    )
    return [short, long, peer]
