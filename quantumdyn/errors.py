"""Status codes, and the exceptions and warnings that they become in a plain call."""

import functools
import inspect
import operator
import warnings
from enum import IntEnum
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_LIBRARIES = ("quantumdyn", "jax", "equinox", "contextlib")


class Status(IntEnum):
    """How a solve ended. Unless the code `has_values`, they are NaN."""

    OK = 0
    INACCURATE = 1
    STEP_LIMIT = 2
    NOT_FINITE = 3
    NOT_HERMITIAN = 4
    BAD_SIGNAL = 5
    BAD_OPERATOR = 6
    BAD_STATE = 7
    BAD_TIMES = 8
    BAD_OPTION = 9
    BAD_RATE = 10
    NOT_UNIQUE = 11
    BOND_LIMIT = 12
    NOT_LOCAL = 13
    TRUNCATED = 14
    FAST_ENVELOPE = 15
    NOT_PERIODIC = 16
    AMBIGUOUS = 17

    @property
    def has_values(self) -> bool:
        """Whether the values are kept, accurate or not."""
        return self in _WITH_VALUES

    @property
    def message(self) -> str:
        """The cause and the cure, in words."""
        return _MESSAGES[self]


# From the best to the worst. Every other code is a failure, and worse than these.
_WITH_VALUES = (
    Status.OK,
    Status.INACCURATE,
    Status.BOND_LIMIT,
    Status.TRUNCATED,
    Status.FAST_ENVELOPE,
    Status.AMBIGUOUS,
)
_FAILURES_FROM = np.int32(64)

NEGATIVE_RATES = "Only `mesolve` and `propagator` take negative rates, with `negative_rates=True`"

_MESSAGES = {
    Status.OK: "the estimated error is within `tol`",
    Status.INACCURATE: (
        "the estimated error exceeds `tol`, a grid does not hold or resolve the motion, or a "
        "spectrum lacks its sharp lines"
    ),
    Status.STEP_LIMIT: (
        "the solve needs more than `max_steps` steps. Check the units of `H` and `times`, "
        "remove fast phases with `qd.RotatingFrame`, lower a rate that is far above the rest, or "
        "raise `max_steps`"
    ),
    Status.NOT_FINITE: (
        "a NaN or an infinity arose on the way. Check that every signal in `H` is finite "
        "over all of `times`, and that gain does not overflow the state"
    ),
    Status.NOT_HERMITIAN: (
        "an operator built with `hermitian=True` is not Hermitian. Correct it, or drop the "
        "assertion. A traced `rho0` must be Hermitian too if an observable is, since the "
        "expectation is then real"
    ),
    Status.BAD_SIGNAL: (
        "a signal has a bad parameter. Every parameter must be finite (no NaN), widths "
        "positive, and edges and sample times sorted. Or `qd.noise.sample` drives a transition "
        "above its default bandwidth: give it a `bandwidth` above that frequency"
    ),
    Status.BAD_OPERATOR: (
        "`H`, a jump or an observable holds a NaN or an infinity. Check its coefficients, and that "
        "they are finite in the current precision. A traced `displace` or `squeeze` is NaN if it "
        "does not fit its levels: use more, or pass `exact_cut=True`. So is a traced circuit of "
        "`qd.models` that needs more `levels` for its flux, or a larger `basis`"
    ),
    Status.BAD_STATE: (
        "the initial state, `psi0` or `rho0`, holds a NaN or an infinity, as a traced packet does "
        "if it does not fit its grid. So does a traced `coherent` or `thermal_dm` that does not "
        "fit its levels: use more, or pass `exact_cut=True`"
    ),
    Status.BAD_TIMES: (
        "`times` must be finite (no NaN) and sorted in increasing order. Only `sesolve`, and "
        "`mesolve` and `propagator` with no jumps, take decreasing ones, if there is no absorber "
        "or `period`"
    ),
    Status.BAD_OPTION: (
        "a `period`, `tol` and a method's `dt` must be positive and finite, and `omegas` finite"
    ),
    Status.BAD_RATE: (
        "a rate is negative or not finite. Every entry of `rates` must be at least 0 at all "
        f"times. {NEGATIVE_RATES}"
    ),
    Status.NOT_UNIQUE: (
        "the steady state is not unique, or too slowly reached to tell. Pass `rho0` to get the "
        "limit from there"
    ),
    Status.BOND_LIMIT: "the estimated error exceeds `tol`, mostly from the cut at `max_bond`",
    Status.NOT_LOCAL: (
        "a matrix with traced values has a term beyond two neighbouring sites. Call it with plain "
        "numbers to learn which"
    ),
    Status.TRUNCATED: (
        "the state reached the top level of an oscillator, so the values are those of the cut "
        "model. Use more levels"
    ),
    Status.FAST_ENVELOPE: (
        "a term that a `RotatingFrame` dropped may be resonant: a detuning or another term makes "
        "up for its frequency, it is not small against that frequency, or its envelope changes "
        "nearly as fast as the `cutoff`. Or dissipation moves population through it, as in Purcell "
        "decay. Leave `cutoff` out, or raise it above the frequency of that term. If an envelope "
        "holds a carrier, write that as a factor `Cosine` or `Phasor`"
    ),
    Status.NOT_PERIODIC: (
        "a tone in `H` does not repeat after `period`, which must be a multiple of 2π/omega. To "
        "cut the tone off there on purpose, multiply it by `qd.signals.Piecewise([0, period], [1])`"
    ),
    Status.AMBIGUOUS: (
        "a dressed state's label is ambiguous, since bare levels are mixed about equally, as at an "
        "avoided crossing. Pass only the `labels` that you use to `qd.dressed`, or move off "
        "resonance"
    ),
}


class QuantumDynError(Exception):
    """The base of this package's own exceptions."""

    status: Status | None = None
    """The code of a solve that gave no values, or None for another fault."""


class _FailedSolve(QuantumDynError):
    def __init__(self, message: str, status: Status = Status.NOT_FINITE) -> None:
        super().__init__(message)
        self.status = status


class BadValueError(_FailedSolve, ValueError):
    """An input of the right shape holds values that cannot be solved for.

    It is a `QuantumDynError` with a `status`, and a `ValueError`.
    """


class StepLimitError(_FailedSolve, RuntimeError):
    """A solve needs more steps than it was allowed.

    It is a `QuantumDynError` with a `status`, and a `RuntimeError`.
    """


class TooLargeError(QuantumDynError, MemoryError, ValueError):
    """A problem needs more memory than the device has."""


class AccuracyWarning(UserWarning):
    """Values were returned, but their error is not known to be within `tol`."""


def has_failed(status: Any) -> Any:
    """For each code, traced or not, whether it leaves no values."""
    return functools.reduce(operator.and_, (status != code.value for code in _WITH_VALUES))


def worse(first: ArrayLike, second: ArrayLike) -> jax.Array:
    """Element by element, the worse of two arrays of codes. This is the rule for merging statuses.

    A failure is worse than any code with values. Between two of one kind, the larger is worse.
    NumPy's numbers stay on the host.
    """
    xp = _namespace(first, second)
    ranks = (_rank(xp.asarray(x, np.int32)) for x in (first, second))
    return xp.maximum(*ranks) % _FAILURES_FROM


def in_sequence(earlier: ArrayLike, later: ArrayLike) -> jax.Array:
    """`worse` for two stages of one solve, except that a failure of the earlier one stands.

    Its NaNs make the later stage fail too, with a code that would hide the cause.
    """
    return _namespace(earlier, later).where(has_failed(earlier), earlier, worse(earlier, later))


def worst_of(*statuses: ArrayLike) -> jax.Array:
    """The worst code in all these arrays. NumPy's arrays stay on the host."""
    xp = _namespace(*statuses)
    codes = xp.concatenate([np.zeros(1, np.int32), *(xp.ravel(x) for x in statuses)])
    return _rank(codes).max() % _FAILURES_FROM


def _namespace(*statuses: ArrayLike) -> ModuleType:
    return jnp if any(isinstance(x, jax.Array) for x in statuses) else np


def _rank(status: Any) -> Any:
    """The code, raised above all those with values if it is a failure."""
    return status + _FAILURES_FROM * has_failed(status).astype(np.int32)


# Every code, in the order of `worse`.
BEST_TO_WORST = tuple(sorted(Status, key=lambda code: _rank(np.int32(code))))


def failure(status: Status, where: str = "") -> QuantumDynError:
    """The exception for a status that leaves no values."""
    kind = StepLimitError if status == Status.STEP_LIMIT else BadValueError
    return kind(f"{where}{status.message}.", status)


def warn_inaccurate(message: str) -> None:
    """Issue an `AccuracyWarning` that points at the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, AccuracyWarning, stacklevel=level)
