"""The performance model against measured runs, and the planner against trying everything."""

import multiprocessing
import os
import socket
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import numpy as np

import quantumdyn as qd
from quantumdyn.circuits import simulate
from quantumdyn.performance import calibrate, plan, predict, timed
from quantumdyn.performance.timer import stopwatch

from . import predicted_cases as cases
from .circuit_scaling import SLOWED, slowing
from .measure import in_new_process, peak_megabytes, restart_the_peak, verdict
from .predicted_functions import MAKERS

CIRCUITS, DYNAMICS, MEMORY, CHOICE = 0.94, 0.85, 0.15, 1.1
ROUNDS = 3
# Below this, the process's own pages hide a run's.
LEAST_MEGABYTES = 100


def _peak(run):
    run()
    restart_the_peak()
    before = peak_megabytes()
    run()
    return peak_megabytes() - before


def _rows(names, measure, predictions, calls):
    """`measure` calibrates, `predictions` takes a machine, and `calls` takes the predictions.

    Each trial is one calibration, and one prediction and one timing of every run.
    """
    found, measured = [], []
    for _ in range(ROUNDS):
        found.append(predictions(measure()))
        runs = calls(found[0])
        measured.append([timed(run, repeats=2, budget=budget()).seconds for run in runs])
    predicted = np.array([[p.seconds for p in own] for own in found])
    rows = []
    for name, guesses, times, run, first in zip(
        names, predicted.T, np.transpose(measured), runs, found[0], strict=True
    ):
        guess, time, peak = float(np.median(guesses)), float(np.median(times)), _peak(run)
        row = {"run": name, "predicted s": guess, "measured s": time, "error": guess / time - 1}
        row |= {f"trial {i}": float(x) for i, x in enumerate(guesses / times - 1)}
        # How far a trial lies from the others.
        row["spread"] = statistics.fmean(
            abs(x / np.delete(times, i).mean() - 1) for i, x in enumerate(times)
        )
        if peak > LEAST_MEGABYTES:
            row |= {"MB": peak, "memory error": first.peak_bytes / 1e6 / peak - 1}
        rows.append(row)
    return rows


def budget():
    # Processes must make the same number of calls.
    return 0.5 if jax.process_count() == 1 else 0


def _finished(f, *arguments, **options):
    jax.block_until_ready(f(*arguments, **options))


def _circuit_rows(measure, runs, where, **options):
    circuits = [run.circuit() for run in runs]

    def predictions(machine):
        pairs = zip(circuits, runs, strict=True)
        return [predict(c, machine, precision=run.precision, **options) for c, run in pairs]

    def calls(found):
        pairs = zip(circuits, found, strict=True)
        return [partial(_finished, simulate, c, plan=p, tol=1.0) for c, p in pairs]

    return _rows([f"{run}, {where}" for run in runs], measure, predictions, calls)


def _on_one_device(runs=cases.ON_ONE_DEVICE):
    return _circuit_rows(calibrate, runs, "one device")


def _unequal():
    return calibrate().with_load({"cpu:0": 0, "cpu:1": 1 - 1 / SLOWED})


def _on_unequal_devices(runs=cases.ON_UNEQUAL_DEVICES):
    with slowing(jax.devices()[1]):
        return _circuit_rows(_unequal, runs, "unequal devices", devices="cpu", hybrid=True)


def _as_one_of_two(address, rank, runs):
    """Each process has half of the cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank::2])
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, rank, **options)
    rows = _circuit_rows(partial(calibrate, "all"), runs, "two processes", hosts=2)
    jax.distributed.shutdown()
    return rows


def _on_two_processes(runs=cases.ON_TWO_PROCESSES):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        return next(iter(list(pool.map(_as_one_of_two, [address] * 2, range(2), [runs] * 2))))


def _memory_rows(errors):
    lowest, highest = min(errors, default=0), max(errors, default=0)
    return [
        {"run": "lowest", "memory error": lowest} | verdict(0, lowest >= 0),
        {"run": "highest", "memory error": highest} | verdict(MEMORY, highest <= MEMORY),
    ]


def _with_summary(rows, target):
    def mean(column):
        return statistics.fmean(abs(row[column]) for row in rows)

    accuracies = [1 - mean(f"trial {i}") for i in range(ROUNDS)]
    accuracy = statistics.median(accuracies)
    overall = {"run": f"median of {np.round(accuracies, 2).tolist()}", "accuracy": accuracy}
    overall |= {"spread": mean("spread")} | verdict(target, accuracy >= target)
    memory_errors = [row["memory error"] for row in rows if "memory error" in row]
    return [*rows, overall, *_memory_rows(memory_errors)]


def circuit_accuracy():
    rows = in_new_process(_on_one_device) + in_new_process(_on_unequal_devices, cpu_devices=2)
    return _with_summary(rows + _on_two_processes(), CIRCUITS)


def _measured(run):
    """The seconds and the peak megabytes of one call."""
    restart_the_peak()
    before = peak_megabytes()
    return stopwatch(run)[0], peak_megabytes() - before


def _dynamics_trial(made, runs):
    """One calibration, and then for each function one prediction and one timed call."""
    calibrating, machine = stopwatch(calibrate)
    found = []
    for (fn, axes), run in zip(made, runs, strict=True):
        predicting, guess = stopwatch(partial(predict, fn, machine, axes=axes))
        costs = guess.short_run_seconds, predicting, calibrating
        found.append([guess.seconds, guess.peak_bytes / 1e6, *_measured(run), *costs])
    return found


def _dynamics_rows(makers=MAKERS):
    warnings.simplefilter("ignore", qd.AccuracyWarning)
    made = [make() for make in makers.values()]
    runs = [partial(_finished, *((qd.sweep, fn, axes) if axes else (fn,))) for fn, axes in made]
    for run in runs:
        run()
    trials = np.array([_dynamics_trial(made, runs) for _ in range(ROUNDS)])
    errors = trials[..., 0] / trials[..., 2] - 1
    rows, memory_errors = [], []
    for name, own, error in zip(makers, np.median(trials, 0).tolist(), errors.T, strict=True):
        guess, guessed_peak, seconds, peak, short, predicting, _ = own
        row = {"run": name, "predicted s": guess, "measured s": seconds}
        row |= {"error": float(np.median(error)), "short runs s": short, "predicting s": predicting}
        row["short enough"] = short <= max(0.1, guess / 20)
        if peak > LEAST_MEGABYTES:
            memory_errors.append(guessed_peak / peak - 1)
            row |= {"MB": peak, "memory error": memory_errors[-1]}
        rows.append(row)
    accuracies = 1 - abs(errors).mean(1)
    accuracy, times = float(np.median(accuracies)), trials[..., 2]
    overall = {"run": f"median of {np.round(accuracies, 2).tolist()}", "accuracy": accuracy}
    overall |= {"spread": float(abs(times / np.median(times, 0) - 1).mean())}
    overall |= {"calibrating s": float(trials[..., -1].max())}
    return [*rows, overall | verdict(DYNAMICS, accuracy >= DYNAMICS), *_memory_rows(memory_errors)]


def dynamics_accuracy():
    return in_new_process(_dynamics_rows)


def _choice(name, machine, work, run, **options):
    first, again = (stopwatch(partial(plan, work, machine, **options)) for _ in range(2))
    ranked = first[1].ranked
    calls = [partial(_finished, run, plan=way) for way in ranked]
    rounds = [[timed(call, repeats=1, budget=0.3).seconds for call in calls] for _ in range(ROUNDS)]
    seconds = np.median(rounds, 0)
    row = {"work": name, "ways": len(ranked), "planning s": first[0], "again s": again[0]}
    row |= {
        "chosen": str(ranked[0].configuration),
        "best": str(ranked[seconds.argmin()].configuration),
    }
    ratio = float(seconds[0] / seconds.min())
    return row | {"chosen / best": ratio} | verdict(CHOICE, ratio <= CHOICE)


def _choices():
    machine, rows = _unequal(), []
    with slowing(jax.devices()[1]):
        for run in cases.TO_PLAN:
            circuit, tol = run.circuit(), 1e-3 if run.precision == "single" else 1e-8
            rows.append(
                _choice(str(run), machine, circuit, partial(simulate, circuit, tol=tol), tol=tol)
            )
    machine = machine.with_load({"cpu:1": 0})
    for name, make in cases.SWEEPS_TO_PLAN.items():
        fn, axes = make()
        rows.append(
            _choice(name, machine, fn, partial(qd.sweep, fn, axes), axes=axes, precision="double")
        )
    return rows


def planner_choice():
    """Among two CPU devices, of which one is slowed threefold in a hybrid run."""
    return in_new_process(_choices, cpu_devices=2)
