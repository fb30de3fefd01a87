"""The channels of dissipation, and a user's `jumps` and `rates` converted to them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import Numbers, as_numbers, is_traced
from ..errors import NEGATIVE_RATES, BadValueError, Status
from ..signals import Signal
from .constant import common_dims, is_number
from .driven import TimeOperator, as_time_operator

# What a user may pass for `rates`.
Rates: TypeAlias = Sequence[ArrayLike | Signal] | np.ndarray | Array


class Jump(NamedTuple):
    """A jump operator L and its rate γ, for the dissipator γ (LρL† - ½{L†L, ρ})."""

    operator: TimeOperator
    rate: Numbers | Signal  # real


def as_listed(jumps: object, name: str) -> list[object]:
    """The items of a list of operators, or of a stack of matrices."""
    is_stack = getattr(jumps, "ndim", None) == 3
    if not is_stack and not isinstance(jumps, list | tuple):
        raise ValueError(f"`{name}` must be a list of operators, got {type(jumps).__name__}")
    return list(cast(Sequence[object], jumps))


def as_jumps(
    jumps: object,
    rates: Rates | None,
    H: TimeOperator,
    name: str = "jumps",
    *,
    may_be_negative: bool = False,
) -> tuple[Jump, ...]:
    operators = []
    for i, jump in enumerate(as_listed(jumps, name)):
        operators.append(as_time_operator(jump, f"{name}[{i}]"))
        common_dims(H, operators[-1], f"`H` and `{name}[{i}]`")
    if len({a.dims for a in operators if a._dims}) > 1:
        raise ValueError(f"`{name}` must have the same dims, got {[a.dims for a in operators]}")
    for first, second in itertools.combinations([a._tags for a in operators if a._tags.axes], 2):
        first.require_same_grid(second, f"`{name}`")
    if rates is None:
        rates = [1.0] * len(operators)
    listed = isinstance(rates, list | tuple) or getattr(rates, "ndim", 0) > 0
    if not listed or len(rates) != len(operators):
        got = f"{len(rates)}" if listed else f"a single {type(rates).__name__}"
        raise ValueError(
            f"`rates` must list one rate for each of the {len(operators)} `{name}`, got {got}"
        )
    converted = tuple(Jump(a, _as_rate(rates[i], f"rates[{i}]")) for i, a in enumerate(operators))
    if not may_be_negative:
        for i, (_, rate) in enumerate(converted):
            require_not_negative(rate, f"`rates[{i}]`")
    return converted


def _as_rate(rate: object, name: str) -> Numbers | Signal:
    if isinstance(rate, Signal):
        if not rate.is_real:
            raise ValueError(f"`{name}` must be real, got a complex signal")
        return rate
    if callable(rate) and not is_number(rate):
        raise ValueError(f"`{name}` must be a number or a signal. Use `qd.signals.Function`")
    return as_numbers(rate, name, real=True, ndim=0)


def require_not_negative(rate: Numbers | Signal, what: str) -> None:
    """A signal or a traced rate is left to the status of the solve."""
    if not isinstance(rate, Signal) and not is_traced(rate) and rate < 0:
        message = f"{what} must not be negative, got {rate}. {NEGATIVE_RATES}"
        raise BadValueError(message, Status.BAD_RATE)
