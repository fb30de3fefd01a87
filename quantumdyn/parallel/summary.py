"""How far a job has come."""

import collections
import math
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._reports import Table, Verdict
from ..errors import Status
from .advice import cause_and_cure
from .store import Store
from .unfinished import kept_numbers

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
        kept: How many more are computed, and wait on disk for the rest of their blocks.
        counts: How many of the points that are `done` have each `Status`, by its name.
        failures: The first few points that are not ok, each with its `"status"` and its `"point"`.
        damaged: How many points were stored and have been damaged since. They are not `done`.
        has_checksums: Whether all damage can be found, which in a store of format 1 it cannot.
        runs: The provenance of each run: its start, versions, precision and devices.
    """

    ok: bool
    path: str
    axes: dict[str, int]
    points: int
    done: int
    counts: dict[str, int]
    failures: list[dict[str, Any]]
    damaged: int
    has_checksums: bool
    runs: list[dict[str, Any]]
    kept: int = 0

    def _blocks(self) -> list[str | Table]:
        axes = ", ".join(f"{name}: {n}" for name, n in self.axes.items())
        counts = ", ".join(f"{n:,} {name}" for name, n in self.counts.items())
        conclusion = f"{self.path} ({axes}): {self.done:,} of {self.points:,} points are done"
        conclusion += f": {counts}." if counts else "."
        conclusion += f" {self.damaged:,} more were found damaged." * (self.damaged > 0)
        conclusion += f" {self.kept:,} more wait for the rest of their blocks." * (self.kept > 0)
        conclusion += " Run the job again to go on." * (self.done < self.points)
        failures = [
            (x["status"], ", ".join(f"{name}={value}" for name, value in x["point"].items()))
            for x in self.failures
        ]
        integers = any(type(v) is int for x in self.failures for v in x["point"].values())
        remarks = [f"{x}: {cause_and_cure(Status[x], integers)}." for x in self.counts if x != "OK"]
        if not self.has_checksums:
            remarks.append("This store has no checksums. Running its job checks it and adds them.")
        remarks += [f"The earlier store is kept as {x['kept']}." for x in self.runs if "kept" in x]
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
            *remarks,
            Table(("run started", "on", "precision", "devices", "JAX"), runs),
        ]


def summarise(path: Path, doubtful: Container[range] = ()) -> JobSummary:
    """The `doubtful` blocks do not count as done."""
    store, counts, damaged = Store(path), collections.Counter[int](), 0
    store.require_whole_coordinates()
    failures: list[dict[str, Any]] = []
    numbers_kept, kept = kept_numbers(store), 0
    for block, values, is_damaged in store.blocks():
        if values is None:
            kept += int(np.ptp(np.searchsorted(numbers_kept, [block.start, block.stop])))
        damaged += len(block) * is_damaged
        if values is None or block in doubtful:
            continue
        statuses = values[store.names[0]].ravel()
        codes, numbers = np.unique(statuses, return_counts=True)
        counts.update(dict(zip(codes.tolist(), numbers.tolist(), strict=True)))
        for i in np.flatnonzero(statuses)[: _FAILURES_LISTED - len(failures)]:
            failures.append({"status": Status(statuses[i]).name, "point": store.labels(block[i])})
    points = math.prod(store.shape)
    return JobSummary(
        ok=counts[0] == points,
        path=str(path),
        axes=dict(zip(store.dims, store.shape, strict=True)),
        points=points,
        done=counts.total(),
        counts={Status(code).name: counts[code] for code in sorted(counts)},
        failures=failures,
        damaged=damaged,
        has_checksums=store.has_checksums,
        runs=store.record["runs"],
        kept=kept,
    )
