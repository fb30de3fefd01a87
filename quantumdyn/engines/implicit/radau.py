"""Radau IIA steps of order 13, for a generator that varies.

Over a step the state is the polynomial u of degree 7 that meets u′ = A u at the 7 Radau nodes. With
Z_i = u(c_i h) - y, and the matrix D that differentiates such a polynomial,

    Σ_j D_ij Z_j / h = A(c_i h) (y + Z_i).

Simplified Newton iterations solve that with a frozen A. In the eigenbasis of D they need one real
and three complex shifts of it, whose factorisations serve for many steps. They end by their
residual, since old factors of a stiffer A would make any correction look small.

The error is that of the whole polynomial, not only of its end. It is the defect u′ - Au at the
start, damped by the real shift's resolvent, so a fast motion is resolved until it has died away.

No norm enters the method itself, so it can also keep each faint element right relative to its size.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from ...linalg.host.arnoldi import ROUNDING
from ...linalg.host.shifted import Cost
from .call import BRIGHT
from .motion import AnyMotion, Solve, time_scale

STAGES = 7
_MOST_ITERATIONS, _MOST_WITH_OLD_FACTORS = 24, 9
# Factors serve a step that is up to this many times longer or shorter than theirs.
_LEEWAY = 1.25
# Newton's iterations end this far below the step's tolerance, and their solves gain this much.
_NEWTON_SHARE, _SHARE_OF_A_SOLVE = 0.2, 1e-4
# Seconds, roughly: for an iteration besides its solves, and for each number in it.
_PER_ITERATION, _PER_NUMBER = 9e-4, 3e-8
# No element matters below this share of the state.
FAINTEST = 1e-60
_FAINT_ERROR = 1e-7  # of the small elements that matter, in a step and relative to their size


class _Tableau(NamedTuple):
    nodes: np.ndarray  # 0, and then the Radau nodes up to 1
    weights: np.ndarray  # barycentric
    slopes: np.ndarray  # `(nodes, stages)`: u′ at each node from the Z_j
    shifts: list[complex]  # D's real eigenvalue, and one of each conjugate pair
    to_modes: np.ndarray
    from_modes: np.ndarray


@functools.cache
def _tableau() -> _Tableau:
    roots = legendre.legroots(np.append(np.zeros(STAGES - 1), [-1, 1])).real
    nodes = np.concatenate([[0], (1 + roots[:-1]) / 2, [1]])
    gaps = nodes[:, None] - nodes[None] + np.eye(STAGES + 1)
    weights = 1 / gaps.prod(1)
    slopes = weights[None] / weights[:, None] / gaps * (1 - np.eye(STAGES + 1))
    slopes = (slopes - np.diag(slopes.sum(1)))[:, 1:]
    values, vectors = np.linalg.eig(slopes[1:])
    kept = np.argsort(values.imag)[STAGES // 2 :]
    shifts = [values[kept[0]].real, *values[kept[1:]]]
    counted = np.where(values[kept].imag > 0, 2, 1)
    return _Tableau(
        nodes, weights, slopes, shifts, np.linalg.inv(vectors)[kept], vectors[:, kept] * counted
    )


@dataclasses.dataclass
class Collocation:
    """The polynomial of one step, by its values at the nodes."""

    values: np.ndarray
    length: float
    error: float

    def at_times(self, times: np.ndarray) -> np.ndarray:
        tableau = _tableau()
        gaps = times[:, None, None] / self.length - tableau.nodes
        lagrange = np.where(np.eye(STAGES + 1, dtype=bool), 1, gaps).prod(-1) * tableau.weights
        return lagrange @ self.values

    def at(self, t: float) -> np.ndarray:
        return self.values[-1] if t == self.length else self.at_times(np.array([t]))[0]


def seconds_of_a_step(cost: Cost) -> float:
    """With new factors. A complex shift costs twice what a real one does."""
    return STAGES * cost.of(6) + 0.002


class _Factors(NamedTuple):
    length: float
    solves: list[Solve]


class Radau:
    """It keeps the length of its steps, and their factors, from one to the next."""

    def __init__(self) -> None:
        self._wanted: float | None = None
        self._factors: _Factors | None = None
        self._excess = np.inf  # of the last try, if that was rejected

    def restart(self) -> None:
        """For a state that is not where the last step ended."""
        self._wanted, self._excess = None, np.inf

    def forget_factors(self) -> None:
        self._factors = None

    def step(
        self,
        motion: AnyMotion,
        y: np.ndarray,
        t: float,
        left: float,
        allowed: Callable[[np.ndarray], np.ndarray],
        smallest: np.ndarray | float,
    ) -> Collocation | None:
        """One try at a step from `t` of at most `left`. None if it was rejected.

        `smallest` is the share of the state down to which elements matter.
        """
        wanted = self._wanted = self._wanted or min(0.3 * time_scale(motion, t, y), left)
        h = left / math.ceil(left / wanted / 1.05)
        is_old = self._factors is not None and 1 / _LEEWAY < h / self._factors.length < _LEEWAY
        if self._factors is None or not is_old:
            solves = [motion.inverse(t + h / 2, shift / h) for shift in _tableau().shifts]
            self._factors = _Factors(h, solves)

        judge = _Judge(motion, t, h, float(allowed(np.array(h))), smallest)
        found = _collocated(motion, y, t, h, self._factors.solves, judge)
        if found is None:
            self._factors, self._wanted = None, wanted if is_old else h / 2
            return None
        values, iterations, unsolved = found
        defect = _tableau().slopes[0] @ (values[1:] - y) / h - motion.act(np.array([t]), y[None])[0]
        estimate = self._factors.solves[0](defect, share=_SHARE_OF_A_SOLVE)
        excess, error, floor = judge(values, np.abs(estimate))
        if iterations > _MOST_WITH_OLD_FACTORS:
            self._factors = None

        growth = (
            min(0.85 * max(excess, 1e-30) ** (-1 / (STAGES + 1)), 8) if excess < np.inf else 0.1
        )
        before, self._excess = self._excess, excess if excess > 1 else np.inf
        if not excess <= 1:
            self._wanted = h * min(max(growth, 0.05), 0.7)
            if excess > 0.5 * before:
                # A shorter step did not help, so the state holds a far faster motion.
                self._wanted = min(self._wanted, 2 / motion.terms(t, np.ones_like(y)).max())
            return None
        # A small gain is not worth new factors, and a step that was cut short says little.
        self._wanted = max(h * growth, wanted) if growth > 1.5 else min(wanted, h * max(growth, 1))
        return Collocation(values, h, error + floor + unsolved)


@dataclasses.dataclass
class _Judge:
    motion: AnyMotion
    t: float
    h: float
    allowed: float
    smallest: np.ndarray | float

    def __call__(self, values: np.ndarray, errors: np.ndarray) -> tuple[float, float, float]:
        """How many times these errors exceed what is allowed, their norm, and that of rounding."""
        largest = np.abs(values).max(0)
        terms = self.motion.terms(self.t + self.h / 2, largest)
        noise = 4 * ROUNDING * (self.h * terms + 4 * largest)
        sizes = self.motion.sizes(largest, ROUNDING * self.h * terms)
        error, floor = (float(np.linalg.norm(x / sizes)) for x in (errors, noise))
        excess = error / (self.allowed + 8 * floor)
        if np.min(self.smallest) < BRIGHT:
            # An element that passes through zero is judged by the neighbours that feed it.
            rates = self.motion.terms(self.t + self.h / 2, np.ones_like(largest))
            own = (
                largest + terms / (rates + 1 / self.h) + np.maximum(self.smallest, FAINTEST) * sizes
            )
            excess = max(excess, float((errors / (_FAINT_ERROR * own + 8 * noise)).max()))
        return excess if excess == excess else np.inf, error, floor


def _collocated(
    motion: AnyMotion, y: np.ndarray, t: float, h: float, solves: list[Solve], judge: _Judge
) -> tuple[np.ndarray, int, float] | None:
    """The values at the nodes, the iterations and the error that is left, or None."""
    tableau, changes, before = _tableau(), np.zeros((STAGES, len(y))), np.inf
    times = t + h * tableau.nodes[1:]
    residual = motion.act(times, y + changes)
    for iteration in range(1, _MOST_ITERATIONS + 1):
        real, *others = tableau.to_modes @ residual
        modes = [
            solve(x, share=_SHARE_OF_A_SOLVE)
            for solve, x in zip(solves, [real.real, *others], strict=True)
        ]
        changes += (tableau.from_modes @ np.array(modes)).real
        motion.matrices.meter.seconds += _PER_ITERATION + _PER_NUMBER * changes.size
        values = np.vstack([y, y + changes])
        residual = motion.act(times, values[1:]) - tableau.slopes[1:] @ changes / h
        excess, error, floor = judge(values, h * np.abs(residual).max(0))
        has_stalled = not excess < 0.8 * before and (iteration > 3 or excess == np.inf)
        if excess <= _NEWTON_SHARE or has_stalled:
            # They stall at the level of rounding, or else they diverge.
            return (values, iteration, max(error - floor, 0)) if excess <= 1 else None
        before = excess
    return None
