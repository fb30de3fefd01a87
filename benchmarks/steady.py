"""Steady states from a cold start: `bistable`, `buffer` and `readout`.

The time runs from building H to a NumPy array. Both processes have imported SciPy's sparse solvers.
"""

import importlib
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, peak_megabytes, verdict
from .workloads.lindblad import lindbladian

ALLOWED_ERROR, MOST_MEGABYTES = 1e-7, 2000


def bistable(a):
    return -4 * a.dag() @ a + 0.05 * a.dag() @ a.dag() @ a @ a + 4.5 * (a + a.dag()), [a]


def buffer(a, b):
    return 2 * (a @ a @ b.dag() + a.dag() @ a.dag() @ b + b + b.dag()), [8**0.5 * b, a]


def readout(b, a):
    H = -2 * b.dag() @ b - 0.11 * b.dag() @ b.dag() @ b @ b - 0.004 * a.dag() @ a
    H += 0.09 * (a.dag() @ b + b.dag() @ a) + 0.004 * (a + a.dag())
    return 2 * np.pi * H, [0.025**0.5 * a, 5e-5**0.5 * b]


# The model, its levels, and the speed-up that it aims for.
MODELS = {
    "bistable": (bistable, [100], 2),
    "buffer": (buffer, [24, 4], 20),
    "readout": (readout, [4, 30], 10),
}


def _model(name, library):
    model, levels, _ = MODELS[name]

    def mode(site):
        return library.tensor(
            *((library.destroy if i == site else identity)(n) for i, n in enumerate(levels))
        )

    identity = library.qeye if library.__name__ == "qutip" else library.eye
    return model(*map(mode, range(len(levels))))


def _contend(name, package, options):
    library = importlib.import_module(package)

    def run():
        steady = library.steadystate(*_model(name, library), **options)
        return steady.full() if package == "qutip" else np.asarray(steady.state)

    baseline = peak_megabytes()
    seconds, state = stopwatch(run)
    return seconds, peak_megabytes() - baseline, state


def _reference(name):
    """SciPy's sparse LU on the plain matrix, with the trace in place of one equation."""
    import qutip

    H, jumps = _model(name, qutip)
    matrix, n = lindbladian(H.full(), [L.full() for L in jumps]), H.shape[0]
    trace = sparse.csr_matrix(np.eye(n).reshape(1, -1))
    bordered = sparse.vstack([trace, matrix[1:]], "csc")
    factors = splu(bordered, "MMD_AT_PLUS_A", 1e-3, options={"SymmetricMode": True})
    x = factors.solve(b := np.eye(1, n * n)[0] + 0j)
    return (x + factors.solve(b - bordered @ x)).reshape(n, n)


def steady_state(name):
    reference, rows = _reference(name), []
    # Short runs are noisy, so each of those is the best of three processes.
    for contender, package, options in (
        ("quantumdyn", "quantumdyn", {}),
        ("QuTiP direct", "qutip", {}),
    ):
        runs = [in_new_process(_contend, name, package, options)]
        while len(runs) < 3 and runs[0][0] < 3:
            runs.append(in_new_process(_contend, name, package, options))
        seconds, megabytes, state = min(runs, key=lambda run: run[0])
        error = float(np.linalg.norm(state - reference))
        rows.append(
            {
                "contender": contender,
                "first call s": seconds,
                "memory MB": megabytes,
                "error": error,
            }
        )
    ours, target = rows[0], MODELS[name][2]
    ours["speed-up"] = rows[1]["first call s"] / ours["first call s"]
    is_sound = ours["error"] <= ALLOWED_ERROR and ours["memory MB"] <= MOST_MEGABYTES
    ours |= verdict(f"{target}×", is_sound and ours["speed-up"] >= target)
    return rows


STEADY_STATES = {name: partial(steady_state, name) for name in MODELS}
