"""How far a job has come."""

import collections
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._reports import Table, Verdict
from ..errors import Status
from .advice import cause_and_cure
from .store import NOT_DONE, Store

_FAILURES_LISTED = 10


@dataclass(frozen=True, repr=False)
class JobSummary(Verdict):
    """The state of a job's store.

    Attributes:
        ok: Whether every point is done, and none failed or is inaccurate.
        path: The store's path.
        axes: The length of each axis, by name.
        points: How many points the job has.
        done: How many of them are stored.
        counts: How many of the points that are `done` have each `Status`, by its name.
        failures: The first few points that are not ok, each with its `"status"` and its `"point"`.
        runs: The provenance of each run: its start, versions, precision and devices.
    """

    ok: bool
    path: str
    axes: dict[str, int]
    points: int
    done: int
    counts: dict[str, int]
    failures: list[dict[str, Any]]
    runs: list[dict[str, Any]]

    def _blocks(self) -> list[str | Table]:
        axes = ", ".join(f"{name}: {n}" for name, n in self.axes.items())
        counts = ", ".join(f"{n:,} {name}" for name, n in self.counts.items())
        conclusion = f"{self.path} ({axes}): {self.done:,} of {self.points:,} points are done"
        conclusion += f": {counts}." if counts else "."
        conclusion += " Run the job again to go on." * (self.done < self.points)
        failures = [
            (x["status"], ", ".join(f"{name}={value}" for name, value in x["point"].items()))
            for x in self.failures
        ]
        causes = [f"{x}: {cause_and_cure(Status[x])}." for x in self.counts if x != "OK"]
        runs = [
            (
                run["started"],
                run["host"],
                run["precision"],
                ", ".join(run["devices"]),
                run["versions"]["jax"],
            )
            for run in self.runs
        ]
        return [
            conclusion,
            Table(("first failures", "at"), failures),
            *causes,
            Table(("run started", "on", "precision", "devices", "JAX"), runs),
        ]


def summarise(path: Path) -> JobSummary:
    store, counts = Store(path), collections.Counter[int]()
    failures: list[dict[str, Any]] = []
    for block, statuses in store.statuses():
        counts.update(
            dict(zip(*(x.tolist() for x in np.unique(statuses, return_counts=True)), strict=True))
        )
        for i in np.flatnonzero(statuses > 0)[: _FAILURES_LISTED - len(failures)]:
            failures.append({"status": Status(statuses[i]).name, "point": store.labels(block[i])})
    points, missing = counts.total(), counts.pop(NOT_DONE, 0)
    named = {Status(code).name: counts[code] for code in sorted(counts)}
    axes = dict(zip(store.dims, store.shape, strict=True))
    progress = (points, points - missing, named, failures, store.record["runs"])
    return JobSummary(counts[0] == points, str(path), axes, *progress)
