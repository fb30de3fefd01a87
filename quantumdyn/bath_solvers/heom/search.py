"""Choose the truncations of a hierarchy, and measure their errors by comparing runs.

The error of the depth comes from the change since a shallower run. That of the baths comes from the
change, at the shallower depth, since a coarser `Level`. With concrete values, `search` raises one
or the other until both fit `tol`. A traced solve has one choice, which `checked` runs three ways.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._arrays import Numbers, namespace, without_derivatives
from ...devices.resources import total_bytes
from ...errors import Status, TooLargeError, has_failed
from .equation import Truncation
from .indices import WEAK, full_size
from .levels import Level, Levels
from .motion import Run

DEEPEST = 200
_COARSEST_AIM, _USUAL_DEPTH = 1e-2, 7
# The share of `tol` for a search, which leaves some for what follows it, and that of it for baths.
_SHARE_OF_TRUNCATIONS, _SHARE_OF_BATHS = 0.87, 0.45
# Without concrete baths, the depth is the largest up to this that gives at most these elements.
_DEFAULT_DEPTH, _DEFAULT_ELEMENTS = 8, 8000
_TINY_STACK = 300  # elements
# Bytes for each element of the stack in an engine's vectors, and for each link between operators.
_BYTES_OF_AN_ELEMENT, _BYTES_OF_A_LINK = 320, 400


class Limits(NamedTuple):
    levels: int  # of the system
    depth: int | None  # the user's
    most: int  # the operators up to which a search may go

    def most_that_fit(self, exponents: int) -> float:
        size = self.levels**2 * _BYTES_OF_AN_ELEMENT + exponents * _BYTES_OF_A_LINK
        return total_bytes() / size


class Choice(NamedTuple):
    level: Level
    depth: int


class Finding(NamedTuple):
    """A run, and what is known of the errors of its truncations."""

    choice: Choice
    truncation: Truncation
    run: Run
    depth_error: Numbers
    bath_error: Numbers


def truncation_of(levels: Levels, choice: Choice, limits: Limits) -> Truncation:
    """It is refused before anything is built, if it cannot fit into memory."""
    exponents = sum(choice.level.counts)
    most = limits.most_that_fit(exponents)
    size = full_size(exponents, choice.depth)
    may_fit = size <= most or choice.level.faintest > 0
    if may_fit and (found := levels.truncation(choice.level, choice.depth, most)):
        return found
    raise TooLargeError(
        f"a hierarchy of {exponents} exponents and depth {choice.depth} has up to {size:.3g} "
        f"auxiliary operators of {limits.levels} levels, and the memory holds {most:.3g}. Lower "
        "`depth` or `exponents`, or use a larger `tol`. For a weak coupling, use `qd.brmesolve`"
    )


def change(run: Run, other: Run) -> Numbers:
    """The largest distance between their states, relative to the first one's norm."""
    a, b = without_derivatives((run.states, other.states))
    xp = namespace(a, b)
    distance, norm = xp.linalg.norm(a - b, axis=(1, 2)).max(), xp.linalg.norm(a[0])
    return xp.where(xp.isfinite(distance), distance / xp.where(norm > 0, norm, 1), np.inf)


def _stride(levels: Levels, choice: Choice) -> int:
    """Tiers enough to make the hierarchy about twice as large, so that few runs are needed."""
    strong = int((levels.occupations(choice.level) > WEAK).sum())
    return max(choice.depth // max(strong + 1, 3), 1)


def default_choice(levels: Levels, limits: Limits) -> Choice:
    level = levels.first(levels.tol / 10)
    exponents, most = sum(level.counts), _DEFAULT_ELEMENTS / limits.levels**2
    fitting = [d for d in range(_DEFAULT_DEPTH + 1) if d <= 2 or full_size(exponents, d) <= most]
    return Choice(level, limits.depth or fitting[-1])


def bath_error_of(
    levels: Levels,
    level: Level,
    truncation: Callable[[Level], Truncation],
    run: Callable[[Level], Run],
    *,
    twice: bool,
) -> Numbers:
    """From one or two coarser levels, given the truncation and the run of each at one depth."""
    coarser, second = levels.coarser(level), levels.second_coarser(level)
    fine, coarse, own = truncation(level), truncation(coarser), run(level)
    moved = 0.0 if coarse.hierarchy == fine.hierarchy else change(own, run(coarser))
    # What both levels leave out shows in no comparison. Its weight overstates it about tenfold.
    error = levels.error(fine, coarse, moved) + fine.hierarchy.is_pruned * level.faintest / 10
    if not twice or second == coarser:
        return error
    other = levels.second_error(fine, truncation(second), change(own, run(second)))
    return namespace(error, other).maximum(error, other)


def checked(
    levels: Levels,
    choice: Choice,
    limits: Limits,
    solve: Callable[[Truncation, bool], Run],
    *,
    twice: bool = False,
) -> Finding:
    """`solve` is told whether a run is the one that is kept. `twice` is as in `bath_error_of`."""
    shallower = choice.depth - max(choice.depth // 4, 1)

    @functools.cache
    def truncation(level: Level, depth: int) -> Truncation:
        return without_derivatives(truncation_of(levels, Choice(level, depth), limits))

    @functools.cache
    def run(level: Level, depth: int) -> Run:
        return solve(truncation(level, depth), False)

    kept = levels.differentiable(choice.level, truncation_of(levels, choice, limits))
    found, depth = solve(kept, True), max(shallower, 1)
    at_one_depth = (lambda level: truncation(level, depth)), (lambda level: run(level, depth))
    bath_error = bath_error_of(levels, choice.level, *at_one_depth, twice=twice)
    # Twice the change covers an error that falls by only a third from one depth to the other.
    return Finding(choice, kept, found, 2 * change(found, run(choice.level, shallower)), bath_error)


def search(levels: Levels, limits: Limits, solve: Callable[[Truncation], Run]) -> Finding:
    """The first choice that meets `tol`, or the last one that was worth trying."""
    return _Search(levels, limits, solve).finish()


class _Search:
    def __init__(self, levels: Levels, limits: Limits, solve: Callable[[Truncation], Run]) -> None:
        self.levels, self.limits, self.solve, self.tol = levels, limits, solve, levels.tol
        # If the baths that `tol` needs leave no room for depth, they are refined as that grows.
        aim = self.tol
        while aim < _COARSEST_AIM and not self.fits(
            levels.first(aim), limits.depth or _USUAL_DEPTH
        ):
            aim *= 10
        self.level = levels.first(aim)
        self.depths = [2, 4] if self.is_tiny(4) else [1, 2]
        if limits.depth is not None:
            stride = _stride(levels, Choice(self.level, limits.depth))
            self.depths = [limits.depth - stride, limits.depth]
        # The change that each depth made, at the level that it was last run with.
        self.changes: dict[int, float] = {}
        self.truncations: dict[Choice, Truncation] = {}
        self.runs: dict[object, Run] = {}

    def finish(self) -> Finding:
        bath_error, may_refine = math.inf, True
        while True:
            run = self.run(self.level, self.depths[-1])
            if has_failed(run.status) and run.status != Status.NOT_FINITE:
                return self.finding(math.nan, math.nan)
            depth_error = self.depth_error()
            left = max(_SHARE_OF_TRUNCATIONS * self.tol - np.nan_to_num(run.error), self.tol / 2)
            # The baths are measured anew only when they may matter, or decide the end.
            allowed = max(_SHARE_OF_BATHS * left, depth_error / 30)
            deeper = self.deeper(depth_error)
            if bath_error > allowed or depth_error < left or deeper is None:
                bath_error = self.bath_error()
            if depth_error + bath_error <= left:
                return self.finding(depth_error, bath_error)
            if bath_error > allowed and may_refine:
                finer = self.levels.finer(self.level)
                if may_refine := finer is not None and self.fits(finer, self.depths[-1]):
                    self.level = finer or self.level
                    continue
            if deeper is None or depth_error < min(bath_error / 3, bath_error - left):
                return self.finding(depth_error, bath_error)
            self.depths.append(deeper)

    def finding(self, depth_error: float, bath_error: float) -> Finding:
        choice = Choice(self.level, self.depths[-1])
        return Finding(choice, self.truncation(*choice), self.run(*choice), depth_error, bath_error)

    def truncation(self, level: Level, depth: int) -> Truncation:
        if (choice := Choice(level, depth)) not in self.truncations:
            self.truncations[choice] = truncation_of(self.levels, choice, self.limits)
        return self.truncations[choice]

    def run(self, level: Level, depth: int) -> Run:
        truncation = self.truncation(level, depth)
        if (key := (level.counts, truncation.hierarchy)) not in self.runs:
            self.runs[key] = self.solve(truncation)
        return self.runs[key]

    def fits(self, level: Level, depth: int) -> bool:
        exponents = sum(level.counts)
        most = min(self.limits.most + 1, self.limits.most_that_fit(exponents))
        return full_size(exponents, depth) <= most or bool(
            self.levels.truncation(level, depth, most)
        )

    def is_tiny(self, depth: int) -> bool:
        """Whether a run costs little more than to set it up, so that tiers may be skipped."""
        most = min(_TINY_STACK // self.limits.levels**2, self.limits.most)
        return self.levels.truncation(self.level, depth, most) is not None

    def depth_error(self) -> float:
        """What the changes still to come add up to, if they keep falling as the last one did."""
        *_, before, depth = self.depths
        last = self.changes[depth] = float(
            change(self.run(self.level, depth), self.run(self.level, before))
        )
        if before not in self.changes or last < 1e-3 * self.tol or last == math.inf:
            return 2 * last
        ratio = min(last / max(self.changes[before], 1e-300), 0.8)
        return last * max(3 * ratio / (1 - ratio), 0.5)

    def bath_error(self) -> float:
        depth = max(self.depths[-2], 1)
        at_one_depth = (lambda own: self.truncation(own, depth)), (lambda own: self.run(own, depth))
        return float(bath_error_of(self.levels, self.level, *at_one_depth, twice=True))

    def deeper(self, error: float) -> int | None:
        """The next depth. None if it does not fit, or if that which `tol` needs will not."""
        depth = self.depths[-1]
        deeper = depth + _stride(self.levels, Choice(self.level, depth))
        if self.limits.depth is not None or deeper > DEEPEST:
            return None
        if self.is_tiny(leap := min(max(deeper, depth + depth // 2), DEEPEST)):
            return leap
        is_cheap = 100 * len(self.truncation(self.level, depth).hierarchy) < self.limits.most
        if is_cheap or error <= self.tol:
            return deeper if self.fits(self.level, deeper) else None
        # Suppose that the error falls twice as steeply from here on.
        before = self.depths[-2]
        ratio = self.changes[depth] / max(self.changes.get(before, math.inf), 1e-300)
        in_a_tier = min(np.nan_to_num(ratio, nan=1) ** (1 / (depth - before)), 0.6) ** 2
        tiers = math.log(self.tol / min(error, 1.0)) / math.log(max(in_a_tier, 1e-3))
        return deeper if self.fits(self.level, max(deeper, depth + int(tiers))) else None
