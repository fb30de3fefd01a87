"""Whether signals repeat after a period."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from ..._arrays import Numbers, all_true, is_traced, namespace, without_derivatives
from ..._precision import is_double, roundoff
from ..._staging import is_staging
from ...engines.choice import may_use_the_host
from ...signals.applied import OfValues
from ...signals.base import Combination, Constant, Product, Shifted, Signal, Sum
from ...signals.sampled import Piecewise, Samples
from ...signals.shapes import Chirp, FlatTop, Gaussian, Sech, Tone
from ...solvers.calling import compiled, fetched
from .tones import frequencies_of


def all_repeat(signals: Sequence[Signal], period: Numbers) -> Numbers:
    """False if one holds a tone that outlasts the period, and that does not repeat after it."""
    doubtful = [signal for signal in signals if not _plainly_repeats(signal, period)]
    if not doubtful:
        return np.True_
    if is_traced((doubtful, period)) or is_staging() or not (may_use_the_host() and is_double()):
        return _all_repeat(doubtful, period)
    with np.errstate(all="ignore"):  # A ramp may overflow after a million periods.
        return all_true(_repeats(signal, fetched(period)) for signal in fetched(doubtful))


def _plainly_repeats(signal: Signal, period: Numbers) -> bool:
    """Whether it is made of harmonics and pulses, which spares compiling a look at its values."""
    # The look begins after two periods.
    if not is_traced(period) and _has_ended(signal, 2 * float(period)):
        return True
    if isinstance(signal, Combination) and not isinstance(signal, Shifted):
        return all(_plainly_repeats(operand, period) for operand in signal.operands)
    return _is_harmonic(signal, period)


def _has_ended(signal: Signal, t: float) -> bool:
    """Whether its concrete parameters show that it is below rounding from `t` on."""
    if not type(signal).__module__.startswith("quantumdyn."):
        return False
    match signal:
        case Product():
            return any(_has_ended(operand, t) for operand in signal.operands)
        case Shifted():
            return not is_traced(signal.delay) and _has_ended(signal.operands[0], t - signal.delay)
        case OfValues():
            return False  # f(0) need not be zero.
        case Combination():
            return all(_has_ended(operand, t) for operand in signal.operands)
        case Gaussian() if not is_traced((signal.center, signal.sigma)):
            return bool(signal.center + 9 * signal.sigma <= t)
        case Sech() if not is_traced((signal.center, signal.width)):
            return bool(signal.center + 40 * signal.width <= t)
        case FlatTop() if not is_traced(signal.stop):
            return bool(signal.stop <= t)
        case Piecewise() | Samples():
            edges = signal.edge_sets()[0].times
            return not is_traced(edges) and bool(edges[-1] <= t)
    return False


def _is_harmonic(signal: Signal, period: Numbers) -> bool:
    if isinstance(signal, Combination):
        return all(_is_harmonic(operand, period) for operand in signal.operands)
    if not isinstance(signal, Tone) or isinstance(signal, Chirp):
        return isinstance(signal, Constant)
    if is_traced((signal.omega, period)):
        return False
    angle = float(signal.omega) * float(period)
    allowed = 1e-10 * min(abs(angle), 1)
    return math.isfinite(angle) and abs(math.remainder(angle, 2 * math.pi)) <= allowed


@compiled
def _all_repeat(signals: list[Signal], period: Array) -> Array:
    return all_true(_repeats(signal, period) for signal in without_derivatives(signals))


def _repeats(signal: Signal, period: Array) -> Array:
    """Judged by its values, up to a million periods on.

    A kick dies away and a ramp grows, and both are meant to start again. A tone swings as widely
    after a million periods as after ten thousand. One under a long gate swings up and down for a
    while, with a fair part of the signal's size.
    """
    if isinstance(signal, Sum):
        return all_true(_repeats(operand, period) for operand in signal.operands)
    xp = namespace(period)
    scattered = np.sort(1 + np.arange(1, 33) * (np.sqrt(5) - 1) / 2 % 1)
    periods = np.multiply.outer([2, 16, 256, 1e4, 1e6], scattered)
    periods = np.concatenate([periods, periods[:2] + 1, scattered[None] - 1])
    values = xp.asarray(signal(without_derivatives(period) * periods))
    later, following, first = values[:5], values[5:7], values[7]
    swings = xp.abs(later - later.mean(1, keepdims=True)).max(1)
    mismatches = xp.abs(following - later[:2]) - 64 * roundoff() * xp.abs(later[:2]).max()
    allowed = 1e-7 if is_double() else 2e-3

    never_ends = (swings[3] > 0) & (swings[3] < 3 * swings[4]) & (swings[4] < 3 * swings[3])
    is_wrong = never_ends & (mismatches[1].max() > allowed * swings[3])
    oscillates = xp.abs(xp.diff(later)).sum(1) > 5 * swings
    lasts = (oscillates & (swings > 0.1 * xp.abs(first).max())).any()
    # By the median, since the end of a gate may fall among the samples.
    is_wrong |= lasts & (xp.median(mismatches, 1).min() > 1e-3 * swings[:2].max())
    if frequencies := frequencies_of([signal]):
        # A very slow tone would pass for a ramp. It shows after as many periods as make a radian.
        turns = xp.abs(xp.stack(frequencies)) * period
        later = without_derivatives(period * xp.ceil(1 / xp.where(turns > 0, turns, 1).min()))
        now, then = xp.asarray(signal(later * np.stack([scattered, scattered + 1])))
        is_wrong |= xp.abs(then - now).max() > 0.01 * xp.abs(now).max()
    return ~is_wrong
