"""L-BFGS on the host.

Compiled, its line search would hold a second copy of the loss and its gradient, which takes longer
to compile than most optimisations take to run. Steps are generators, which yield the points that
they want evaluated, so that one batched call serves all starts wherever each one is.
"""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

_PAIRS, _TRIALS = 40, 20
# Wolfe's conditions: the loss falls by a share of what the slope promised, and the slope flattens.
_DECREASE, _FLATTENING = 1e-4, 0.9


class Memory(NamedTuple):
    """The size of a fair move in each number, and pairs of a move and the gradient's change."""

    units: np.ndarray
    pairs: tuple[tuple[np.ndarray, np.ndarray], ...] = ()


class Sample(NamedTuple):
    """The loss at a point, whose numbers are in one vector."""

    point: np.ndarray
    value: float
    gradient: np.ndarray
    status: int

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.gradient).all())


Step = Generator[np.ndarray, Sample, tuple[Sample, Memory]]


def lbfgs_step(here: Sample, memory: Memory) -> Step:
    """The next point, which is `here` if none is lower."""
    there = yield from _line_search(here, _direction(here.gradient, memory))
    if memory.pairs and (there is here or not there.finite):
        memory = Memory(memory.units)
        there = yield from _line_search(here, _direction(here.gradient, memory))
    if there.finite:
        move, change = there.point - here.point, there.gradient - here.gradient
        if move @ change > 0:
            memory = memory._replace(pairs=(*memory.pairs[1 - _PAIRS :], (move, change)))
    return there, memory


def step_by_parts(here: Sample, memory: Memory, parts: Sequence[slice], least_gain: float) -> Step:
    """A search along each part's own gradient, which frees one whose unit was far off."""
    units, start = memory.units.copy(), here
    for part in parts:
        gradient = np.zeros_like(units)
        gradient[part] = here.gradient[part]
        there = yield from _line_search(here, _direction(gradient, Memory(units)))
        if there.finite and here.value - there.value > least_gain:
            units[part] = np.abs([here.point[part], there.point[part]]).max()
            here = there
    return here, memory if here is start else Memory(units)


def _direction(gradient: np.ndarray, memory: Memory) -> np.ndarray:
    units, pairs = memory
    if not pairs:
        return -units * (units * gradient) / max(1.0, float(np.linalg.norm(units * gradient)))
    direction, shares = -gradient, []
    for move, change in reversed(pairs):
        shares.append(move @ direction / (move @ change))
        direction = direction - shares[-1] * change
    move, change = pairs[-1]
    direction = units**2 * direction * (move @ change / (change @ (units**2 * change)))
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
    for tried in range(_TRIALS):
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
        # Ever faster until there is a bracket, since the first length may be far off.
        if high is None:
            length *= min(4 * 2**tried, 100)
        elif np.array_equal(high.sample.point, low.sample.point):
            break
        else:
            length = min(_between(low, high), np.inf if low.length else length / 2**tried)
    if low.sample.value < here.value:
        return low.sample
    return high.sample if high and not high.sample.finite else here


def _between(low: _Trial, high: _Trial) -> float:
    """Near the minimum of the parabola that starts as `low` does and passes through `high`."""
    width = high.length - low.length
    excess = high.sample.value - low.sample.value - low.slope * width
    share = -low.slope * width / (2 * excess) if high.sample.finite and excess > 0 else 0.3
    return low.length + width * min(max(share, 0.1), 0.7)
