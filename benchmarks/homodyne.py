"""100 homodyne trajectories of `kerr`, with its loss measured, at equal achieved error.

The error is the root mean square of ⟨n⟩'s, over the save times and a few paths of the noise. The
reference follows the same paths in far shorter steps. QuTiP gets the fastest method and the longest
step with which it is about as accurate as quantumdyn is by default.
"""

import importlib
from functools import partial

import jax
import numpy as np

from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, median_seconds, verdict
from .workloads.lindblad import Kerr

TRAJECTORIES, TARGET = 100, 20.0
SUBSTEPS, PATHS = 10, 6
# The reference's steps from one save time to the next, and the numbers that QuTiP may take.
FINEST, LADDER = 240, (6, 8, 10, 12, 15, 16, 20, 24, 30, 40, 48, 60)
# QuTiP's error may be this many times ours, so that the gaps in the ladder do not count against it.
LENIENCE = 1.1
# The methods that can follow a given path. The others need further integrals of the noise.
METHODS = ("platen", "pred_corr", "rouchon", "milstein")


def _ours():
    """The row, and for the first paths ⟨n⟩ and the increments of W."""
    qd, kerr = importlib.import_module("quantumdyn"), Kerr()
    H, seen, loss, heating = map(qd.asoperator, (kerr.H, kerr.observable, *kerr.jumps))
    noise = {"key": jax.random.key(0), "substeps": SUBSTEPS}
    options = {"ntraj": TRAJECTORIES, "measured": [loss], "observables": {"n": seen}} | noise

    def run():
        return qd.smesolve(H, kerr.initial, kerr.times, [heating], **options)

    first, result = stopwatch(run)
    row = {"contender": "quantumdyn", "first call s": first, "repeat s": median_seconds(run)}
    # A detector that sees nothing records the same noise alone.
    nothing = np.zeros((2, 2))
    dark = qd.ssesolve(nothing, [1, 0], kerr.times, measured=[nothing], ntraj=PATHS, **noise)
    increments = np.asarray(dark.records)[..., 0] * np.diff(dark.record_times)
    return row, np.asarray(result.samples["n"])[:PATHS], increments


def _bridged(increments, step):
    """The reference's increments, which add up to these: a Brownian bridge."""
    parts = FINEST // SUBSTEPS
    free = np.random.default_rng(0).normal(0, np.sqrt(step / parts), (*increments.shape, parts))
    fine = free - free.mean(-1, keepdims=True) + increments[..., None] / parts
    return fine.reshape(len(increments), -1)


def _qutip(ours, increments):
    import qutip

    kerr = Kerr()
    matrices = (kerr.H, kerr.observable, *kerr.jumps)
    H, seen, loss, heating = (qutip.Qobj(m).to("csr") for m in matrices)
    rho, interval = qutip.fock_dm(len(kerr.H), 0, dtype="dense"), kerr.times[1]
    paths = _bridged(increments, interval / SUBSTEPS)

    def solver(method, steps):
        options = {"method": method, "dt": interval / steps, "progress_bar": False}
        return qutip.SMESolver(H, [loss], False, c_ops=[heating], options=options)

    def follow(method, steps):
        times, values = np.linspace(0, kerr.times[-1], (len(kerr.times) - 1) * steps + 1), []
        for path in paths:
            noise = path.reshape(1, -1, FINEST // steps).sum(-1)
            run = solver(method, steps).run_from_experiment(rho, times, noise, e_ops=[seen])
            values.append(np.real(run.expect[0])[::steps])
        return np.array(values)

    reference = follow("platen", FINEST)

    def error(values):
        with np.errstate(all="ignore"):
            return float(np.sqrt(np.mean(np.square(values - reference))))

    def seconds(method, steps, ntraj):
        run = partial(solver(method, steps).run, rho, kerr.times, ntraj, e_ops=[seen], seeds=0)
        return stopwatch(lambda: run().expect)[0]

    rows, goal, fastest, setting = [], error(ours), np.inf, None
    for method in METHODS:
        for steps in LADDER:
            each, achieved = seconds(method, steps, 1), error(follow(method, steps))
            is_accurate = achieved <= LENIENCE * goal
            # Shorter steps are of no use to a method that is already slower than another.
            if is_accurate or each > fastest:
                break
        # One that is less accurate even at its shortest step still counts, at that step.
        if each < fastest:
            fastest, setting, best = each, (method, steps), len(rows)
        row = {"step": interval / steps, "error": achieved, "s for each": each}
        rows.append({"contender": f"QuTiP {method}"} | row)
    rows[best]["repeat s"] = seconds(*setting, TRAJECTORIES)
    return {"step": interval / SUBSTEPS, "error": goal}, rows[best]["repeat s"], rows


def homodyne_trajectories():
    ours, *paths = in_new_process(_ours)
    achieved, seconds, peers = in_new_process(_qutip, *paths)
    ours |= achieved | {"speed-up": seconds / ours["repeat s"]}
    return [ours | verdict(f"{TARGET:g}×", ours["speed-up"] >= TARGET), *peers]
