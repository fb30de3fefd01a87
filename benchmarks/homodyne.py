"""100 homodyne trajectories of `kerr`, with its loss measured, at equal achieved error.

The error is the root mean square of ⟨n⟩'s, over the save times and a few paths of the noise. The
reference follows the same paths in far shorter steps. QuTiP gets the longest step, for each of its
methods, at which it is as accurate as quantumdyn is by default.
"""

import importlib

import jax
import numpy as np

from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, median_seconds, verdict
from .workloads.lindblad import Kerr

TRAJECTORIES, TARGET = 100, 20.0
SUBSTEPS, PATHS = 10, 3
# The reference's steps in one of quantumdyn's, and the numbers that QuTiP may take.
FINEST, LADDER = 24, (1, 2, 3, 4, 6, 8, 12)
# The methods that can follow a given path. The others need further integrals of the noise.
METHODS = ("platen", "pred_corr", "rouchon", "milstein")


def _ours():
    """The row, and for the first paths ⟨n⟩ and the increments of W."""
    qd, kerr = importlib.import_module("quantumdyn"), Kerr()
    H, seen, loss, heating = map(qd.asoperator, (kerr.H, kerr.observable, *kerr.jumps))
    options = {"key": jax.random.key(0), "ntraj": TRAJECTORIES, "substeps": SUBSTEPS}
    options |= {"measured": [loss], "observables": {"n": seen}}

    def run():
        return qd.smesolve(H, kerr.initial, kerr.times, [heating], **options)

    first, result = stopwatch(run)
    edges, increments = np.asarray(result.record_times), []
    for record in np.asarray(result.records)[:PATHS]:
        given = {"measured": [loss], "record": record, "observables": {"mean": loss + loss.dag()}}
        means = qd.filter_record(H, kerr.initial, edges, [heating], **given).expect["mean"]
        increments.append((record[:, 0] - np.real(means)[:-1]) * np.diff(edges))
    row = {"contender": "quantumdyn", "first call s": first, "repeat s": median_seconds(run)}
    return row, np.asarray(result.samples["n"])[:PATHS], np.array(increments)


def _bridged(increments, step):
    """`FINEST` increments for each of these, with their sum: a Brownian bridge."""
    shape = (*increments.shape, FINEST)
    free = np.random.default_rng(0).normal(0, np.sqrt(step / FINEST), shape)
    fine = free - free.mean(-1, keepdims=True) + increments[..., None] / FINEST
    return fine.reshape(len(increments), -1)


def _qutip(ours, increments):
    import qutip

    kerr = Kerr()
    matrices = (kerr.H, kerr.observable, *kerr.jumps)
    H, seen, loss, heating = (qutip.Qobj(m).to("csr") for m in matrices)
    rho, step = qutip.fock_dm(len(kerr.H), 0, dtype="dense"), kerr.times[1] / SUBSTEPS
    paths = _bridged(increments, step)

    def solver(method, parts):
        options = {"method": method, "dt": step / parts, "progress_bar": False}
        return qutip.SMESolver(H, [loss], False, c_ops=[heating], options=options)

    def follow(method, parts):
        times = np.linspace(0, kerr.times[-1], increments.shape[1] * parts + 1)
        for path in paths:
            noise = path.reshape(1, -1, FINEST // parts).sum(-1)
            run = solver(method, parts).run_from_experiment(rho, times, noise, e_ops=[seen])
            yield np.real(run.expect[0])[:: SUBSTEPS * parts]

    reference = np.array(list(follow("platen", FINEST)))

    def error(values):
        with np.errstate(all="ignore"):
            return float(np.sqrt(np.mean(np.square(np.array(list(values)) - reference))))

    def seconds(method, parts, ntraj):
        run = solver(method, parts).run
        return stopwatch(lambda: run(rho, kerr.times, ntraj, e_ops=[seen], seeds=0).expect)[0]

    rows, goal = [], error(ours)
    for method in METHODS:
        for parts in LADDER:
            if (achieved := error(follow(method, parts))) <= goal:
                break
        row = {"contender": f"QuTiP {method}", "step": step / parts, "error": achieved}
        rows.append((row | {"s for each": seconds(method, parts, 2) / 2}, method, parts))
    # One that is less accurate even at its shortest step still counts, at that step.
    best, *setting = min(rows, key=lambda entry: entry[0]["s for each"])
    best["repeat s"] = seconds(*setting, TRAJECTORIES)
    return {"step": step, "error": goal}, best["repeat s"], [row for row, *_ in rows]


def homodyne_trajectories():
    ours, *paths = in_new_process(_ours)
    achieved, seconds, peers = in_new_process(_qutip, *paths)
    ours |= achieved | {"speed-up": seconds / ours["repeat s"]}
    return [ours | verdict(f"{TARGET:g}×", ours["speed-up"] >= TARGET), *peers]
