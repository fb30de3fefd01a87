"""L-BFGS on the host.

Compiled, its line search would hold a second copy of the loss and its gradient, which takes longer
to compile than most optimisations take to run. Steps are generators, which yield the points that
they want evaluated, so that one batched call serves all starts wherever each one is.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

_PAIRS, _TRIALS = 40, 20
# Wolfe's conditions: the loss falls by a share of what the slope promised, and the slope flattens.
_DECREASE, _FLATTENING = 1e-4, 0.9

Pairs = tuple[tuple[np.ndarray, np.ndarray], ...]


class Sample(NamedTuple):
    """The loss at a point, whose numbers are in one vector."""

    point: np.ndarray
    value: float
    gradient: np.ndarray
    status: int

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.gradient).all())


def lbfgs_step(here: Sample, pairs: Pairs) -> Generator[np.ndarray, Sample, tuple[Sample, Pairs]]:
    """The next point and the pairs of a move and the gradient's change. `here` if none is lower."""
    there = yield from _line_search(here, _direction(here.gradient, pairs))
    if pairs and (there is here or not there.finite):
        pairs = ()
        there = yield from _line_search(here, _direction(here.gradient, pairs))
    if there.finite:
        move, change = there.point - here.point, there.gradient - here.gradient
        if move @ change > 0:
            pairs = (*pairs[1 - _PAIRS :], (move, change))
    return there, pairs


def _direction(gradient: np.ndarray, pairs: Pairs) -> np.ndarray:
    if not pairs:
        return -gradient / max(1.0, float(np.linalg.norm(gradient)))
    direction, shares = -gradient, []
    for move, change in reversed(pairs):
        shares.append(move @ direction / (move @ change))
        direction = direction - shares[-1] * change
    move, change = pairs[-1]
    direction = direction * (move @ change / (change @ change))
    for (move, change), share in zip(pairs, reversed(shares), strict=True):
        direction = direction + (share - change @ direction / (move @ change)) * move
    return direction


class _Trial(NamedTuple):
    length: float
    slope: float
    sample: Sample


def _line_search(here: Sample, direction: np.ndarray) -> Generator[np.ndarray, Sample, Sample]:
    """A point that meets Wolfe's conditions, or else the lowest, or one that is not finite."""
    slope = float(here.gradient @ direction)
    if not slope < 0:
        return here
    low, high, length = _Trial(0.0, slope, here), None, 1.0
    for _ in range(_TRIALS):
        there = yield here.point + length * direction
        trial = _Trial(length, float(there.gradient @ direction) if there.finite else np.nan, there)
        # Where rounding hides the gain in the loss, the slope still shows it.
        level = there.value == low.sample.value and trial.slope < -_FLATTENING * slope
        lower = there.value < min(low.sample.value, here.value + _DECREASE * length * slope)
        if not (there.finite and (lower or level)):
            high = trial
        elif trial.slope >= _FLATTENING * slope:
            return there
        else:
            low = trial
        length = 4 * length if high is None else _between(low, high)
    if low.sample.value < here.value:
        return low.sample
    return high.sample if high and not high.sample.finite else here


def _between(low: _Trial, high: _Trial) -> float:
    """Near the minimum of the parabola that starts as `low` does and passes through `high`."""
    width = high.length - low.length
    excess = high.sample.value - low.sample.value - low.slope * width
    share = -low.slope * width / (2 * excess) if high.sample.finite and excess > 0 else 0.3
    return low.length + width * min(max(share, 0.1), 0.7)
