"""Steps of L-BFGS, by SciPy, in a problem's own units and around points that are not finite.

A step is a generator. It yields the points which it wants evaluated, and what SciPy is to be told.
"""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple, cast

import numpy as np

from .._precision import roundoff
from .minimizer import Answer, Request, Told

# SciPy cannot save its state, so a resumed run is first told all that it was told before. Past
# either limit that would take too long or too much memory, and it begins afresh.
_MOST_ANSWERS, _MOST_NUMBERS = 1000, 2**23
# How many powers of ten a unit may be off by.
_MOST_DECADES = 40


class Sample(NamedTuple):
    """The loss at a point, whose numbers are in one vector."""

    point: np.ndarray
    value: float
    gradient: np.ndarray
    status: int

    @property
    def finite(self) -> bool:
        return math.isfinite(self.value) and _all_finite(self.gradient)


# Yields the points that it wants evaluated, and returns the sample that it chose.
Probes = Generator[np.ndarray, Sample, Sample]
# The same, but it may also yield what SciPy is told, and is then sent SciPy's request.
Step = Generator[np.ndarray | Told, Sample | Request, Sample]


class Memory(NamedTuple):
    """What it takes to resume: a run began at `origin`, and these `answers` led it to `end`."""

    units: np.ndarray  # the size of a fair move in each number
    origin: Sample | None = None
    answers: tuple[Answer, ...] = ()
    end: Sample | None = None


class Lbfgs:
    """The optimiser of one start."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._request: Request | None = None  # the last of the run, if one is under way
        self._slope = 1.0  # at the origin of that run

    def restart(self, units: np.ndarray) -> None:
        """Forget the curvature that was learnt."""
        self.memory, self._request = Memory(units), None

    def step(self, here: Sample) -> Step:
        """The next point. It is `here` if none is lower, and not finite if none nearby is."""
        if self._request is None and not (self.memory.answers and _same(here, self.memory.end)):
            self.memory = Memory(self.memory.units, here, (), here)
        units, origin, answers, _ = self.memory
        assert origin is not None
        if self._request is None:
            # SciPy sees moves from `origin` in `units`, and a loss whose slope is 1 there. Its
            # limits on the length of a step then suit a problem in any units.
            self._slope = float(np.linalg.norm(units * origin.gradient))
            if not 0 < self._slope < np.inf:
                return here
            answers = answers or (self._scaled(here.value, here.gradient),)
            self._request = cast(Request, (yield Told(answers, begins_a_run=True)))
        lowest, last, told, has_stepped, is_finite = here, here, [], False, True
        while not has_stepped and (move := self._request.point) is not None:
            point = origin.point + units * move
            if not _all_finite(point):
                break
            last = cast(Sample, (yield point))
            is_finite = last.finite
            if not np.count_nonzero(last.point != here.point):
                break
            if is_finite:
                lowest = last if last.value < lowest.value else lowest
                told.append(self._scaled(last.value, last.gradient))
            else:
                # SciPy cannot back away from NaN. It gets a parabola with its minimum a quarter
                # of the way there.
                rise = abs(here.gradient @ (point - here.point))
                told.append(self._scaled(here.value + rise, -3 * here.gradient))
            self._request = cast(Request, (yield Told(told[-1:])))
            has_stepped = self._request.has_stepped

        if has_stepped and is_finite and last.value <= here.value:
            count = len(answers) + len(told)
            is_kept = answers and count <= min(_MOST_ANSWERS, _MOST_NUMBERS / len(units))
            self.memory = Memory(units, origin, (*answers, *told) if is_kept else (), last)
            return last
        self.restart(units)
        if lowest is here and origin is not here and not told:
            # SciPy gave up with no search. Steepest descent may still gain.
            return (yield from self.step(here))
        return last if lowest is here and not is_finite else lowest

    def _scaled(self, value: float, gradient: np.ndarray) -> Answer:
        return value / self._slope, gradient * (self.memory.units / self._slope)

    def step_by_parts(self, here: Sample, parts: Sequence[slice], least_gain: float) -> Probes:
        """A search along each part's own gradient, which frees one whose unit was far off."""
        units, start = self.memory.units.copy(), here
        for part in parts:
            move = np.zeros_like(units)
            move[part] = -units[part] * here.gradient[part]
            if not 0 < (size := np.linalg.norm(move)) < np.inf:
                continue
            there = yield from _by_decades(here, units * move / size, least_gain)
            if here.value - there.value > least_gain:
                units[part] = np.abs([here.point[part], there.point[part]]).max()
                here = there
        if here is not start:
            self.restart(units)
        return here


def _by_decades(here: Sample, move: np.ndarray, least_gain: float) -> Probes:
    """The lowest point found by lengthening or shortening a downhill move tenfold at a time.

    A line search cannot find a length that is far off, or whose gain is hidden by rounding.
    """
    lowest, length, slope = here, 1.0, float(here.gradient @ move)
    rounding = 4 * roundoff() * abs(here.value)
    for _ in range(_MOST_DECADES):
        there = yield here.point + length * move
        is_no_higher = there.finite and there.value <= lowest.value + rounding
        lowest = there if is_no_higher and there.value < lowest.value else lowest
        has_gained = here.value - lowest.value > least_gain
        if length >= 1 and is_no_higher and there.gradient @ move < 0.9 * slope:
            length *= 10
        elif length <= 1 and not has_gained and -slope * length / 10 > max(least_gain, rounding):
            length /= 10
        else:
            break
    return lowest


def _all_finite(vector: np.ndarray) -> bool:
    # On short vectors, counting takes a third of the time of `all`.
    return np.count_nonzero(np.isfinite(vector)) == len(vector)


def _same(a: Sample, b: Sample | None) -> bool:
    """Whether the point and the loss there are unchanged."""
    return (
        b is not None
        and a.value == b.value
        and np.array_equal([a.point, a.gradient], [b.point, b.gradient])
    )
