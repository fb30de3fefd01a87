"""How circuits scale: the start with depth, memory with qubits, and time on unequal devices."""

import contextlib
import itertools
import time
from functools import partial
from unittest import mock

import jax

from quantumdyn.circuits import Hybrid, from_qasm, simulate, stages, to_qasm
from quantumdyn.performance.timer import stopwatch

from .circuits import as_circuit, brick_gates, fourier_gates
from .measure import in_new_process, median_seconds, peak_megabytes, verdict

MOST_STATES, OVER_EQUAL, SLOWED = 1.2, 1.5, 3


def _start(count):
    compiling = []

    def listen(event, seconds, **_):
        compiling.append(seconds * event.endswith(("compile_duration", "mlir_module_duration")))

    jax.monitoring.register_event_duration_secs_listener(listen)
    building, circuit = stopwatch(
        partial(as_circuit, 12, itertools.islice(brick_gates(12, count), count))
    )
    first, _ = stopwatch(partial(simulate, circuit))
    row = {"gates": count, "building s": building, "first s": first, "compiling s": sum(compiling)}
    row["repeat s"], text = median_seconds(partial(simulate, circuit), 1.0), to_qasm(circuit)
    return row | {"reading OpenQASM s": stopwatch(partial(from_qasm, text))[0]}


def circuit_depth():
    return [in_new_process(_start, count) for count in (100, 10_000, 100_000)]


def _memory(qubits):
    circuit = as_circuit(qubits, [*brick_gates(qubits, 4), *fourier_gates(qubits)])
    read = {"observables": {"a": "X0 Z9"}, "marginals": {"b": [0, 9]}, "shots": 1000}
    baseline = peak_megabytes()
    seconds, result = stopwatch(partial(simulate, circuit, key=jax.random.key(0), **read))
    states = (peak_megabytes() - baseline) * 1e6 / result.state.nbytes
    row = {"qubits": qubits, "seconds": seconds, "states": states}
    row["norm error"] = abs(float(result.marginals["b"].sum()) - 1)
    return row | verdict(MOST_STATES, states <= MOST_STATES)


def circuit_memory():
    return [in_new_process(_memory, 28)]


@contextlib.contextmanager
def slowing(device):
    """After each block of a hybrid run, it waits for twice the time that the block took."""
    process = stages._Stage.process

    def slowed(stage, block, own):
        seconds = stopwatch(process, stage, block, own)[0]
        time.sleep((SLOWED - 1) * seconds * (own == device))

    with mock.patch.object(stages._Stage, "process", slowed):
        yield


def _balance():
    devices = jax.devices()
    circuit, rows = as_circuit(24, brick_gates(24, 10)), []
    for name, shares in (("equal", [1, 1]), ("by speed", None)):
        run = partial(simulate, circuit, devices=Hybrid(devices, shares=shares))
        row = {"shares": name, "unslowed s": median_seconds(run)}
        with slowing(devices[1]):
            row |= {"seconds": median_seconds(run), "slow share": run().stats["shares"]["cpu:1"]}
        rows.append(row)
    gain = rows[0]["seconds"] / rows[1]["seconds"]
    rows[1] |= {"speed-up": gain} | verdict(OVER_EQUAL, gain >= OVER_EQUAL)
    return rows


def circuit_balance():
    """24 qubits on two CPU devices, of which one waits for twice the time of each block."""
    return in_new_process(_balance, cpu_devices=2)
