"""Run a workload's contenders, each at the loosest tolerance that reaches the same error."""

import importlib

import jax
import numpy as np

from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, median_seconds, peak_megabytes, verdict
from .workloads import WORKLOADS

TOLERANCES = [float(f"{digit}e-{power}") for power in range(3, 14) for digit in (5, 2, 1)]


def _prepared(name, contender):
    """The contender as a function of its tolerance, once its library is imported."""
    importlib.import_module(contender.split()[0].lower())
    jax.config.update("jax_enable_x64", True)
    return WORKLOADS[name].contenders()[contender]


def _loosest_tolerance(name, contender, reference):
    workload, at, tol = WORKLOADS[name], _prepared(name, contender), TOLERANCES[0]
    while True:
        error = workload.error(np.asarray(at(tol)()), reference[:: workload.share(contender)])
        if error <= workload.allowed_error or tol == TOLERANCES[-1]:
            return tol
        # Skip tolerances that could not do, even if the error fell much faster than they.
        tighter = [
            t for t in TOLERANCES if t < tol * min(1, 2 * (workload.allowed_error / error) ** 0.7)
        ]
        tol = tighter[0] if tighter else TOLERANCES[-1]


def _timed(name, contender, reference, tol):
    workload, at = WORKLOADS[name], _prepared(name, contender)
    baseline, sample = peak_megabytes(), reference[:: workload.share(contender)]
    run, scale = at(tol), len(reference) / len(sample)
    seconds, values = stopwatch(run)
    return {
        "contender": contender,
        "first call s": seconds * scale,
        "memory MB": peak_megabytes() - baseline,
        "tol": tol,
        "error": workload.error(np.asarray(values), sample),
        "repeat s": median_seconds(run) * scale,
    }


def _contend(name, contender, reference):
    """The search has its own process, so that the first call too is at the tolerance it finds."""
    tol = in_new_process(_loosest_tolerance, name, contender, reference)
    return in_new_process(_timed, name, contender, reference, tol)


def compare(name, alone=False):
    """Rows of a table, with ratios to the fastest peer that reached the error."""
    workload = WORKLOADS[name]
    reference = workload.reference()
    contenders = list(workload.contenders())[: 1 if alone else None]
    rows = [_contend(name, contender, reference) for contender in contenders]
    if alone:
        return [
            rows[0]
            | verdict(
                f"error {workload.allowed_error:g}", rows[0]["error"] <= workload.allowed_error
            )
        ]
    ours = [row for row in rows if row["contender"].startswith("quantumdyn")]
    peers = [row for row in rows if row not in ours and row["error"] <= workload.allowed_error]
    fastest = min(peers, key=lambda row: row["repeat s"])
    compiled = min(
        (row for row in peers if row["contender"].startswith("dynamiqs")),
        key=lambda row: row["repeat s"],
        default=None,
    )
    for row in ours:
        row["speed-up"] = fastest["repeat s"] / row["repeat s"]
        if compiled:
            row["first call / dynamiqs'"] = row["first call s"] / compiled["first call s"]
        met = row["speed-up"] >= workload.target and row["error"] <= workload.allowed_error
        row |= verdict(f"{workload.target:g}×", met)
    return rows
