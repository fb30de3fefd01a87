"""The rates of the solvers that are not XLA's, by which a short run is carried to another CPU."""

import contextlib
import functools
import platform
from collections.abc import Callable

import jax
import numpy as np

from .._precision import forced_engine, precision
from ..devices.naming import default_device
from ..devices.resources import usable_cores
from ..engines.native import library
from ..equations.schrodinger import sesolve
from ..operators.library import destroy, number, sigmax, sigmaz
from ..operators.tensor import embed
from ..signals import Gaussian
from . import linear_runs
from .machine import Device
from .native_runs import LARGE, SMALL
from .rehearsal import rehearsed


def model_of(device: jax.Device) -> str:
    """JAX calls every processor `"cpu"`."""
    if device.platform != "cpu":
        return str(device.device_kind)
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as facts:
        return next(line.partition(":")[2].strip() for line in facts if "model name" in line)
    return platform.processor() or platform.machine()


def _oscillators() -> Callable[[], object]:
    a, starts = destroy(8), np.random.default_rng(0).normal(size=(8, 64 * usable_cores()))
    H = number(8) + Gaussian(0.5, 500.0, 300.0) * (a + a.dag())
    return lambda: sesolve(H, starts, [0, 1e3], save_states=False)


def _spins() -> Callable[[], object]:
    x, z = ([embed(A(), i, [2] * 16) for i in range(16)] for A in (sigmax, sigmaz))
    H, start = sum(x[i] + z[i] @ z[i - 1] for i in range(16)), np.eye(1, 2**16)[0]
    return lambda: sesolve(H, start, [0, 20], save_states=False)


@functools.cache
def _rate(kernel: str) -> float:
    """On this machine, in operations a second."""
    if kernel == linear_runs.KERNEL:
        return linear_runs.rate()
    cpu = jax.local_devices(backend="cpu")[0]
    with precision("double"), jax.default_device(cpu), forced_engine("native"):
        found = rehearsed({SMALL: _oscillators, LARGE: _spins}[kernel]()).solves[0].finding
    return float(sum(work.calls * work.elementwise for work in found.works) / found.seconds)


def measured() -> dict[str, float]:
    """For `Device.native` of this machine's CPU."""
    _rate.cache_clear()
    return {
        name: _rate(name) for name in (linear_runs.KERNEL, *(SMALL, LARGE) * library.is_built())
    }


def slowness(kernel: str, device: Device) -> float | None:
    """The device's time for a kernel in units of this machine's, if measurements tell that."""
    here = default_device()
    if device.source != "measured" or device.platform != here.platform:
        return None
    # A file of version 1 does not name its processor.
    is_same = device.model in (model_of(here), here.device_kind)
    if is_same and (device.platform != "cpu" or device.cores == usable_cores()):
        return 1.0
    return _rate(kernel) / device.native[kernel] if kernel in device.native else None
