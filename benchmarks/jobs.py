"""Jobs: their memory, what storing costs, and sharing work with a slow device."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np

import quantumdyn as qd
from quantumdyn.parallel import local, resuming
from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, peak_megabytes, verdict

MOST_FOR_STORING, MOST_OVER_IDEAL, SLOWED = 0.1, 1.15, 3.0
STORING = [
    (resuming.Writer, "create"),
    (resuming.Writer, "_dataset"),
    (resuming.Store, "write"),
    (resuming, "_sorted_out"),
    (resuming, "summarise"),
]


def excitation(detuning, amplitude):
    H = detuning * qd.sigmaz() / 2 + qd.signals.Gaussian(amplitude, 5.0, 1.5) * qd.sigmax() / 2
    return abs(qd.sesolve(H, qd.basis(2, 0), [0, 10], tol=1e-9).final[1]) ** 2


def axes(rows, columns=2500):
    return {"detuning": np.linspace(-3, 3, rows), "amplitude": np.linspace(0, 4, columns)}


def _job(rows):
    import zarr  # noqa: F401  (part of the baseline)

    baseline, storing = peak_megabytes(), []

    def clocked(f):
        def call(*arguments):
            seconds, value = stopwatch(partial(f, *arguments))
            storing.append(seconds)
            return value

        return call

    for owner, name in STORING:
        setattr(owner, name, clocked(getattr(owner, name)))
    with tempfile.TemporaryDirectory() as folder:
        run = partial(qd.Job(excitation, axes(rows)).run, Path(folder) / "out.zarr", progress=False)
        seconds, summary = stopwatch(run)
    assert summary.ok
    row = {"points": summary.points, "memory MB": peak_megabytes() - baseline, "job s": seconds}
    return row | {"storing s": sum(storing), "share": sum(storing) / seconds}


def _sweep(rows):
    return stopwatch(partial(qd.sweep, excitation, axes(rows), progress=False))[0]


def job_scaling():
    """Storing is all the time spent on the store, though computing goes on meanwhile."""
    rows = [
        in_new_process(_job, n) | {"sweep s": in_new_process(_sweep, n)} for n in (400, 4000, 8000)
    ]
    rows[-1] |= verdict(MOST_FOR_STORING, rows[-1]["share"] < MOST_FOR_STORING)
    return rows


def _balance():
    fast, slow = jax.devices()
    call, busy = local._Thread.run, {fast: 0.0, slow: 0.0}

    def slowed(self, numbers):
        seconds, outputs = stopwatch(partial(call, self, numbers))
        device = slow if self.worker.name == "cpu:1" else fast
        factor = SLOWED if device == slow else 1
        time.sleep((factor - 1) * seconds)
        busy[device] += factor * seconds
        return outputs

    local._Thread.run = slowed
    shared = partial(qd.sweep, excitation, axes(1000), progress=False)
    halves = [
        partial(qd.sweep, excitation, axes(1000, 1250), progress=False, devices=d) for d in busy
    ]

    def equally():
        with ThreadPoolExecutor(2) as pool:
            return [future.result() for future in [pool.submit(half) for half in halves]]

    # One thread for each device, in both ways.
    local.usable_cores = lambda: 1
    shared()
    busy.update({fast: 0.0, slow: 0.0})
    seconds, swept = stopwatch(shared)
    points = sum(swept.shares.values())
    ideal = points / sum(swept.shares[f"cpu:{device.id}"] / busy[device] for device in busy)
    equally()
    equal, share = stopwatch(equally)[0], swept.shares["cpu:1"] / points
    return [
        {
            "split": "by speed",
            "seconds": seconds,
            "over ideal": seconds / ideal,
            "slow share": share,
        }
        | verdict(MOST_OVER_IDEAL, seconds <= MOST_OVER_IDEAL * ideal),
        {"split": "equal", "seconds": equal, "over ideal": equal / ideal, "slow share": 0.5},
    ]


def balance():
    """The ideal time is that at the sum of the two devices' speeds in the same run."""
    return in_new_process(_balance, cpu_devices=2)
