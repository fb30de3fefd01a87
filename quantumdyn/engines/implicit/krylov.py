"""Shift-invert Krylov steps, for a constant generator.

Arnoldi's process on R = (1 - γA)⁻¹ gives a basis V and a Hessenberg matrix H, and then

    exp(tA) y ≈ |y| V exp(tB) e₁,    B = (1 - H⁻¹) / γ.

R maps every fast decay close to zero, so the dimension that is needed does not depend on ‖A‖. See
van den Eshof and Hochbruck, SIAM J. Sci. Comput. 27, 1438.

R maps a fast oscillation there too, and a space that is too small damps it. At a late time two such
spaces would agree on that wrong answer. So they must agree at all times from zero on, and the step
is the longest *window* in which they do.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...linalg.host.arnoldi import ROUNDING, Arnoldi
from ...linalg.host.doubling import doublings, exponential
from ...linalg.host.shifted import Cost
from .call import BRIGHT
from .motion import SOLVES_OF_A_SHIFT, AnyMotion, time_scale

_DIMENSIONS = (4, 8, 14, 20, 28, 36, 44, 52, 60)
_LONGEST_WINDOW = 256  # in units of γ
# A window is sampled evenly at 2⁶ times, and before the first of those at halved ones.
_EVEN_HALVINGS = 6
# The rounding of the solves acts like this many roundings of each element of A.
_ROUNDINGS = 4
# Errors are relative to the initial norm, until the state has grown this many times.
_MOST_GROWTH = 100
# The relative error of small elements that matter, in the smaller of the two spaces.
_DIM_ERROR = 1e-5


class Demand(NamedTuple):
    allowed: Callable[[np.ndarray], np.ndarray]  # the error, for each length of a window
    smallest: float  # the share of the state down to which elements matter


@dataclasses.dataclass
class Window:
    """y(t) = (exp(tB) `start`) · `basis`, for t up to `length`."""

    basis: np.ndarray
    generator: np.ndarray
    start: np.ndarray
    times: np.ndarray  # of the samples. The last is the end.
    coordinates: np.ndarray  # at those
    error: float

    @property
    def length(self) -> float:
        return float(self.times[-1])

    def coordinates_at(self, t: float) -> np.ndarray:
        return exponential(self.generator, t) @ self.start

    def at(self, t: float) -> np.ndarray:
        return (self.coordinates[-1] if t == self.length else self.coordinates_at(t)) @ self.basis

    def end_before(self, holds: Callable[[np.ndarray], bool]) -> None:
        """Show `holds` each sample in turn, and end before the first for which it does."""
        for i, coordinates in enumerate(self.coordinates):
            if holds(coordinates @ self.basis):
                kept = max(i, 1)
                self.times, self.coordinates = self.times[:kept], self.coordinates[:kept]
                return


def seconds_of_a_window(cost: Cost) -> float:
    return cost.of(SOLVES_OF_A_SHIFT) + 0.01


class ShiftInvert:
    """It keeps the pole γ from one window to the next."""

    def __init__(self) -> None:
        self._pole: float | None = None

    def restart(self) -> None:
        """For a state that is not where the last window ended."""
        self._pole = None

    def step(
        self,
        motion: AnyMotion,
        y: np.ndarray,
        horizon: float,
        demand: Demand,
    ) -> Window | None:
        """The next window. None if it failed."""
        wanted = min(self._pole or 2 * time_scale(motion, 0.0, y), horizon / 4)
        # Powers of four, so that a factorisation serves again.
        pole = 4.0 ** round(math.log(wanted, 4))
        longest = min(_LONGEST_WINDOW * pole, horizon)
        window = _window(motion, y, pole, longest, demand)
        length = 0.0 if window is None else window.length
        # Where the motion has slowed down, the next window can be far longer. Where it goes on
        # oscillating, it is best for a window to span some twenty poles.
        has_slowed = window is not None and (
            length == longest or time_scale(motion, 0.0, window.at(length)) > length / 8
        )
        self._pole = length / 2 if has_slowed else max(length / 16, pole / 64)
        return window


def _window(
    motion: AnyMotion,
    y: np.ndarray,
    pole: float,
    longest: float,
    demand: Demand,
) -> Window | None:
    solve, terms = motion.inverse(0.0, 1 / pole), motion.terms(0.0, y)
    ahead = np.abs(y) + np.abs(solve(y) / pole) if motion.parts > 1 else y
    # In these units each part of the state is of size one.
    sizes = motion.sizes(ahead, ROUNDING * pole * terms)
    if not np.isfinite(sizes).all():
        return None
    space = Arnoldi(lambda x: solve(x * sizes) / (pole * sizes), y / sizes, _DIMENSIONS[-1])
    rounding = _ROUNDINGS * ROUNDING * np.linalg.norm(terms / sizes)
    best, smaller = None, np.zeros((0, 0))
    for dimension in _DIMENSIONS:
        space.grow_to(dimension)
        motion.matrices.meter.seconds += 1e-3 + 3e-8 * dimension * len(y)
        if (generator := _generator(space, pole)) is None:
            return best
        smaller = generator if space.is_invariant else smaller
        if smaller.size:
            start = np.eye(space.size)[0] * space.norm
            pair = np.stack([generator, np.pad(smaller, (0, space.size - len(smaller)))])
            times, (found, other) = _sampled(pair, start, longest)
            growth = np.maximum(np.linalg.norm(found, axis=1) / _MOST_GROWTH, 1)
            errors = np.maximum.accumulate(np.linalg.norm(found - other, axis=1) / growth)
            floor = rounding * times + 8 * ROUNDING * (space.size + times / pole)
            is_good = (errors <= demand.allowed(times) + 4 * floor) & np.isfinite(growth)
            if demand.smallest < BRIGHT:
                is_good[is_good] = _agree(
                    found[is_good], other[is_good], space.basis, demand.smallest
                )
            good = np.flatnonzero(is_good)
            if len(good) and (best is None or times[good[-1]] > best.length):
                last = good[-1]
                samples = times[: last + 1], found[: last + 1], errors[last] + floor[last]
                best = Window(space.basis * sizes, generator, start, *samples)
        if space.is_complete or (best is not None and best.length == longest):
            break
        smaller = generator
    return best


def _agree(found: np.ndarray, other: np.ndarray, basis: np.ndarray, smallest: float) -> np.ndarray:
    """Whether two sequences of coordinates have so far agreed on each element that matters."""
    states, differences = abs(found @ basis), abs((found - other) @ basis)
    floors = smallest * np.linalg.norm(found, axis=1, keepdims=True)
    return np.logical_and.accumulate((differences <= _DIM_ERROR * (states + floors)).all(1))


def _generator(space: Arnoldi, pole: float) -> np.ndarray | None:
    try:
        generator = (np.eye(space.size) - np.linalg.inv(space.hessenberg[:-1])) / pole
    except np.linalg.LinAlgError:
        return None
    return generator if np.isfinite(generator).all() else None


def _sampled(pair: np.ndarray, start: np.ndarray, longest: float) -> tuple[np.ndarray, np.ndarray]:
    """Times from before either generator has acted, and exp(tB) `start` at those for each."""
    count = 1 << _EVEN_HALVINGS
    times, found = [], []
    for tau, propagators in doublings(pair, longest / count):
        times.append(tau)
        found.append(propagators @ start)
    for i in range(2, count + 1):
        times.append(longest * i / count)
        found.append(np.einsum("pij,pj->pi", propagators, found[-1]))
    return np.array(times), np.stack(found, 1)
