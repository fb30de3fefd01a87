"""One check of a device: what it measured, what was allowed, and whose fault a failure is."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from .._precision import roundoff

Value = TypeVar("Value")

# No arithmetic that devices use for floats is coarser than this, which is a few of bfloat16's.
_COARSEST_ARITHMETIC = 2.0**-5


class Fault(enum.StrEnum):
    """Why a check failed."""

    PORTING_ERROR = "porting error"
    DIFFERENT_ARITHMETIC = "different arithmetic"
    UNSTABLE_METHOD = "unstable method"
    TOO_LITTLE_PRECISION = "too little precision"


class Diagnosis(NamedTuple):
    fault: Fault
    evidence: str


@dataclass(frozen=True)
class Check:
    """A `measured` deviation, its `threshold`, and for a failure the `fault` and its `evidence`."""

    stage: str
    name: str
    measured: float
    threshold: float
    fault: Fault | None = None
    evidence: str | None = None


def judged(
    stage: str, name: str, measured: Any, threshold: float, diagnose: Callable[[], Diagnosis]
) -> Check:
    fault = () if measured <= threshold else diagnose()
    return Check(stage, name, float(measured), float(threshold), *fault)


def by_size(error: float) -> Fault:
    """The fault behind an error, where nothing else tells."""
    return Fault.DIFFERENT_ARITHMETIC if error <= _COARSEST_ARITHMETIC else Fault.PORTING_ERROR


class Setting(NamedTuple):
    """What the checks are asked. They run on the default device, in the precision in force."""

    device: Any
    tol: float
    periods: float

    def on_cpu(self, run: Callable[[], Value]) -> Value | None:
        """The same run on the CPU, or None if that is the device."""
        if self.device == (cpu := jax.local_devices(backend="cpu")[0]):
            return None
        with jax.default_device(cpu):
            return run()


def kernel_threshold() -> float:
    """The relative deviation that one kernel may show."""
    return 128 * roundoff()


def deviation(found: Any, answer: Any) -> float:
    """The largest, relative to the largest element of the answer."""
    return float(np.abs(np.asarray(found) - answer).max() / np.abs(answer).max())
