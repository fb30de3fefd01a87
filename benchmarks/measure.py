"""Time and memory of a call, in a process of its own."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import platform
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata

import jax

from quantumdyn.performance import timed


def in_new_process(f, *args, cpu_devices=1):
    """So that no one profits from another's compilations or pays for another's memory."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_in_double_precision, cpu_devices, f, *args).result()


def _in_double_precision(cpu_devices, f, *args):
    jax.config.update("jax_num_cpu_devices", cpu_devices)
    jax.config.update("jax_enable_x64", True)
    jax.block_until_ready(jax.numpy.zeros(()) + 1)
    return f(*args)


def verdict(target, met):
    return {"target": f"{target} {'met' if met else 'MISSED'}"}


def median_seconds(run, budget=3.0):
    """The median of at least three calls, and of as many more as fit the budget."""
    return timed(run, budget=budget).seconds


def peak_megabytes():
    # Linux hands a parent's `ru_maxrss` down to its children, but not its own high-water mark.
    if os.path.exists("/proc/self/status"):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024 / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def restart_the_peak():
    """Give freed memory back, so that the next peak is a call's own. For Linux with glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/clear_refs", "w") as marks:
        marks.write("5")


def _processor():
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as facts:
        return next(line.split(":")[1].strip() for line in facts if "model name" in line)
    return platform.machine()


def machine():
    versions = {}
    for package in (
        "quantumdyn",
        "jax",
        "dynamiqs",
        "qutip",
        "qutip-qtrl",
        "scipy",
        "quspin",
        "wavepacket",
        "qiskit-aer",
        "qulacs",
        "qsimcirq",
        "pennylane-lightning",
        "physics-tenpy",
        "quimb",
    ):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    device = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    return {"device": device, "cpu": _processor(), "cores": os.cpu_count(), **versions}
