"""Whether signals repeat after a period."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, all_true, is_traced
from .._precision import is_double, roundoff
from ..signals.base import Combination, Constant, Signal, Sum
from ..signals.shapes import Chirp, Tone
from ..solvers.calling import compiled


def all_repeat(signals: Sequence[Signal], period: Numbers) -> Numbers:
    """False if one holds a tone that outlasts the period, and that does not repeat after it."""
    doubtful = [signal for signal in signals if not _plainly_repeats(signal, period)]
    return _all_repeat(doubtful, period) if doubtful else np.True_


def _plainly_repeats(signal: Signal, period: Numbers) -> bool:
    """Whether it is made of harmonics alone, which spares compiling a look at its values."""
    if isinstance(signal, Combination):
        return all(_plainly_repeats(operand, period) for operand in signal.operands)
    if not isinstance(signal, Tone) or isinstance(signal, Chirp):
        return isinstance(signal, Constant)
    if is_traced((signal.omega, period)):
        return False
    angle = float(signal.omega) * float(period)
    return math.isfinite(angle) and abs(math.remainder(angle, 2 * math.pi)) < 1e-10


@compiled
def _all_repeat(signals: list[Signal], period: Array) -> Array:
    return all_true(_repeats(signal, period) for signal in lax.stop_gradient(signals))


def _repeats(signal: Signal, period: Array) -> Array:
    """Judged by its values, up to a million periods on.

    A kick dies away and a ramp grows, and both are meant to start again. A tone swings as widely
    after a million periods as after ten thousand. One under a long gate swings up and down for a
    while, with a fair part of the signal's size.
    """
    if isinstance(signal, Sum):
        return all_true(_repeats(operand, period) for operand in signal.operands)
    scattered = np.sort(1 + np.arange(1, 33) * (np.sqrt(5) - 1) / 2 % 1)
    periods = np.multiply.outer([2, 16, 256, 1e4, 1e6], scattered)
    periods = np.concatenate([periods, periods[:2] + 1, scattered[None] - 1])
    values = signal(lax.stop_gradient(period) * periods)
    later, following, first = values[:5], values[5:7], values[7]
    swings = jnp.abs(later - later.mean(1, keepdims=True)).max(1)
    mismatches = jnp.abs(following - later[:2]) - 64 * roundoff() * jnp.abs(later[:2]).max()
    allowed = 1e-7 if is_double() else 2e-3

    never_ends = (swings[3] > 0) & (swings[3] < 3 * swings[4]) & (swings[4] < 3 * swings[3])
    is_wrong = never_ends & (mismatches[1].max() > allowed * swings[3])
    oscillates = jnp.abs(jnp.diff(later)).sum(1) > 5 * swings
    lasts = (oscillates & (swings > 0.1 * jnp.abs(first).max())).any()
    # By the median, since the end of a gate may fall among the samples.
    is_wrong |= lasts & (jnp.median(mismatches, 1).min() > 1e-3 * swings[:2].max())
    return ~is_wrong
