"""Check a device from single kernels up to long runs, and name the cause of a failure."""

import time
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from .. import _precision
from .._reports import Table, Verdict, positive_number, require_values
from ..devices.naming import as_device, describe
from ..engines.choice import engine
from ..errors import AccuracyWarning
from . import kernels, trajectories
from .arithmetic import USES, arithmetic_report
from .checks import Check, Fault, Setting

# Each stage rests on those before it, which is what lets a failure be diagnosed.
_STAGES = {
    "actions": kernels.check_actions,
    "fused kernels": kernels.check_fusion,
    "short runs": trajectories.check_short,
    "shuffled batches": trajectories.check_batches,
    "long and large runs": trajectories.check_long,
    "convergence": trajectories.check_convergence,
    "engines": trajectories.check_engines,
}
_TOLERANCES = {"single": 1e-3, "double": 1e-8}
_CURES = {
    Fault.PORTING_ERROR: "Do not use this device with these versions of JAX and quantumdyn.",
    Fault.DIFFERENT_ARITHMETIC: (
        "The device rounds more than this precision should. Look for a setting that allows TF32, "
        "bfloat16 or fast math, or use double precision."
    ),
    Fault.UNSTABLE_METHOD: "A step amplifies errors here, so long runs cannot be trusted.",
    Fault.TOO_LITTLE_PRECISION: "Use double precision, a larger `tol` or shorter runs.",
}


@dataclass(frozen=True, repr=False)
class DeviceCheck(Verdict):
    """What `device_check` found.

    Attributes:
        ok: Whether every check passed.
        fault: The `Fault` behind the first failure, or None.
        device: The device that was checked.
        precision: The precision it was checked in.
        jax_version: The version of JAX.
        tol: The error of the state that every run had to meet.
        periods: The length of the longest runs.
        bits: The device's arithmetic, as in `arithmetic_report`.
        checks: Each check that ran, with its `stage`, `name`, `measured` value and `threshold`, and
            for a failure its `fault` and `evidence`.
        skipped: The stages after the one that failed.
        seconds: How long it all took.
    """

    ok: bool
    fault: Fault | None
    device: str
    precision: str
    jax_version: str
    tol: float
    periods: float
    bits: dict[str, int]
    checks: list[Check]
    skipped: list[str]
    seconds: float

    def _blocks(self) -> list[str | Table]:
        subject = f"{self.device}, in {self.precision} precision,"
        conclusion = f"{subject} passes all {len(self.checks)} checks."
        if self.fault is not None:
            first = next(check for check in self.checks if check.fault)
            conclusion = (
                f"{subject} FAILS: {self.fault}. In {first.stage} ({first.name}), "
                f"{first.evidence}. {_CURES[self.fault]}"
            )
        rows = [(c.stage, c.name, c.measured, c.threshold, c.fault or "ok") for c in self.checks]
        kept = ", ".join(f"{self.bits[use]} to {use}" for use in USES)
        skipped = f" Not run: {', '.join(self.skipped)}." if self.skipped else ""
        return [
            conclusion,
            Table(("stage", "check", "measured", "threshold", ""), rows),
            f"Bits kept: {kept}. JAX {self.jax_version}, {self.seconds:.0f} s.{skipped}",
        ]


def device_check(
    device: Any = None,
    *,
    precision: _precision.Precision | None = None,
    tol: Any = None,
    periods: Any = 100,
) -> DeviceCheck:
    """Verify that a device gives right answers, as `quantumdyn verify` does.

    It stops after the first stage in which a check fails.

    Args:
        device: A JAX device or its name, such as `"gpu"` or `"gpu:1"`. The default is JAX's.
        precision: `"single"` or `"double"`. The default is that in force.
        tol: The error of the state that every run must meet. The default is 1e-8 in double
            precision and 1e-3 in single.
        periods: The length of the longest runs, in periods of a precession.

    Examples:
        >>> check = qd.verify.device_check("cpu")  # about a minute
        >>> print(check.ok, check.fault)
        True None
    """
    require_values(jnp.zeros(()), "device_check")
    chosen, name = as_device(device), precision or _precision.get_precision()
    checks: list[Check] = []
    waiting, start = list(_STAGES), time.perf_counter()
    with _precision.precision(name), jax.default_device(chosen), warnings.catch_warnings():
        warnings.simplefilter("ignore", AccuracyWarning)
        tol = _TOLERANCES[name] if tol is None else positive_number(tol, "tol")
        setting = Setting(chosen, tol, positive_number(periods, "periods"))
        while waiting and not any(check.fault for check in checks):
            stage = waiting.pop(0)
            with engine("xla"):
                checks += _STAGES[stage](stage, setting)
        bits = arithmetic_report().bits
    fault = next((check.fault for check in checks if check.fault), None)
    facts = (describe(chosen), name, jax.__version__, tol, setting.periods, bits)
    return DeviceCheck(fault is None, fault, *facts, checks, waiting, time.perf_counter() - start)
