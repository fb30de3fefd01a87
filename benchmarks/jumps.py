"""200 jump trajectories of `kerr`. Each contender must agree with the master equation."""

import importlib
from functools import partial

import jax
import numpy as np
from scipy.sparse.linalg import expm_multiply

from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, median_seconds, peak_megabytes, verdict
from .workloads.base import dynamiqs_method
from .workloads.lindblad import Kerr, lindbladian

TRAJECTORIES = 200
# The speed-ups to reach: of a repeat at each `tol`, and of the first call.
TARGETS, FIRST_TARGET = {1e-4: 60.0, 1e-5: 50.0}, 20.0
# The largest of some 20 independent normal deviations stays below this 999 times in 1000.
MOST_STANDARD_ERRORS = 4.1


def _ours(tol, kerr):
    import quantumdyn as qd

    H, seen, *jumps = map(qd.asoperator, (kerr.H, kerr.observable, *kerr.jumps))
    options = {"key": jax.random.key(0), "ntraj": TRAJECTORIES, "observables": {"n": seen}}
    return lambda: qd.mcsolve(H, kerr.initial, kerr.times, jumps, tol=tol, **options).samples["n"]


def _qutip(kerr):
    import qutip

    H, seen, *jumps = (qutip.Qobj(m).to("csr") for m in (kerr.H, kerr.observable, *kerr.jumps))
    options = {"method": "vern7", "rtol": 1e-4, "atol": 1e-6, "progress_bar": False}
    settings = {"e_ops": [seen], "ntraj": TRAJECTORIES, "seeds": 0}
    settings["options"] = options | {"keep_runs_results": True}

    def run():
        result = qutip.mcsolve(H, qutip.Qobj(kerr.initial), kerr.times, jumps, **settings)
        return np.array(result.runs_expect[0])

    return run


def _dynamiqs(kerr):
    import dynamiqs as dq

    matrices = (kerr.H, kerr.observable, *kerr.jumps)
    H, seen, *jumps = (dq.asqarray(m + 0j, layout=dq.dia) for m in matrices)
    keys = jax.random.split(jax.random.key(0), TRAJECTORIES)
    method = dq.method.Event(dtmax=0.01, noclick_method=dynamiqs_method("Tsit5", 1e-4))
    options = {"exp_ops": [seen], "method": method, "save_states": False}
    arguments = (H, jumps, dq.basis(len(kerr.H), 0), kerr.times, keys)
    return lambda: dq.jssesolve(*arguments, **options).expects[:, 0].real


def _contend(name, build, exact):
    importlib.import_module(name.split()[0].lower())
    baseline, run = peak_megabytes(), build(Kerr())
    first, samples = stopwatch(run)
    # Before the first jumps there is no spread to compare with.
    samples, exact = np.asarray(samples)[:, 5:], exact[5:]
    deviations = (samples.mean(0) - exact) / (samples.std(0, ddof=1) / np.sqrt(len(samples)))
    return {
        "contender": name,
        "first call s": first,
        "memory MB": peak_megabytes() - baseline,
        "standard errors off": float(np.abs(deviations).max()),
        "repeat s": median_seconds(run),
    }


def jump_trajectories(alone=False):
    kerr = Kerr()
    rho, span = np.outer(kerr.initial, kerr.initial).ravel(), (0, kerr.times[-1], len(kerr.times))
    states = expm_multiply(lindbladian(kerr.H, kerr.jumps), rho + 0j, *span)
    exact = (states @ kerr.observable.ravel()).real

    def is_right(row):
        return row["standard errors off"] <= MOST_STANDARD_ERRORS

    ours = [
        in_new_process(_contend, f"quantumdyn tol={tol:g}", partial(_ours, tol), exact)
        for tol in TARGETS
    ]
    if alone:
        return [x | verdict(f"{MOST_STANDARD_ERRORS} standard errors", is_right(x)) for x in ours]
    contenders = {"QuTiP vern7": _qutip, "dynamiqs Event": _dynamiqs}
    peers = [in_new_process(_contend, *item, exact) for item in contenders.items()]
    for row, target in zip(ours, TARGETS.values(), strict=True):
        for name, column in (("speed-up", "repeat s"), ("first speed-up", "first call s")):
            row[name] = min(peer[column] for peer in filter(is_right, peers)) / row[column]
        is_met = row["speed-up"] >= target and row["first speed-up"] >= FIRST_TARGET
        row |= verdict(f"{target:g}×, first {FIRST_TARGET:g}×", is_met and is_right(row))
    return [*ours, *peers]
