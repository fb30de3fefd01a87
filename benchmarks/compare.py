"""Run a workload's contenders, each at the loosest tolerance that reaches the same error."""

import importlib

import jax
import numpy as np

from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, median_seconds, peak_megabytes, verdict
from .workloads import WORKLOADS

TOLERANCES = [float(f"{digit}e-{power}") for power in range(3, 14) for digit in (5, 2, 1)]


def _contend(name, contender, reference):
    workload = WORKLOADS[name]
    importlib.import_module(contender.split()[0].lower())
    jax.config.update("jax_enable_x64", True)
    baseline, stride = peak_megabytes(), workload.share(contender)
    row, tol = {"contender": contender}, TOLERANCES[0]
    while True:
        run = workload.contenders()[contender](tol)
        seconds, values = stopwatch(run)
        row.setdefault("first call s", seconds * stride)
        row.setdefault("memory MB", peak_megabytes() - baseline)
        error = workload.error(np.asarray(values), reference[::stride])
        # Skip tolerances that could not do, even if the error fell much faster than they.
        tighter = [
            t for t in TOLERANCES if t < tol * min(1, 2 * (workload.allowed_error / error) ** 0.7)
        ]
        if error <= workload.allowed_error or tol == TOLERANCES[-1]:
            break
        tol = tighter[0] if tighter else TOLERANCES[-1]
    scale = len(reference) / len(reference[::stride])
    return row | {"tol": tol, "error": error, "repeat s": median_seconds(run) * scale}


def compare(name, alone=False):
    """Rows of a table, with ratios to the fastest peer that reached the error."""
    workload = WORKLOADS[name]
    reference = workload.reference()
    contenders = list(workload.contenders())[: 1 if alone else None]
    rows = [in_new_process(_contend, name, c, reference) for c in contenders]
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
