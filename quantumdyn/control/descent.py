"""The walk of one start: its steps, its way off a saddle, and its reason to stop."""

import dataclasses
import math
from collections.abc import Generator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._precision import default_tol
from .landscape import Landscape, Optax
from .lbfgs import Lbfgs, Memory, Probes, Sample
from .minimizer import Request, Told
from .saddles import way_down

if TYPE_CHECKING:
    from optax import OptState

# A smaller gain, relative to the loss or to all that was gained, is no progress.
_LEAST_GAIN = 1e-9


class Rules(NamedTuple):
    optax: Optax | None  # None for L-BFGS
    max_steps: int
    target: float
    patience: int
    searches_lines: bool


@dataclasses.dataclass
class Walk:
    """One start, which is whole between any two evaluations, so it can be interrupted."""

    here: Sample
    best: Sample
    memory: "Memory | OptState"  # the optimiser's, before it steps from `here`
    units: np.ndarray  # the size of a fair move in each number, at the start
    history: list[float] = dataclasses.field(default_factory=list)
    reason: str = ""

    def begin(self, rules: Rules, resumed: bool) -> None:
        if not resumed or not self.here.finite:
            self.history.append(self.here.value)
        self.reason = self._reason(rules, 0, self.here.value)

    def trials(
        self, landscape: Landscape, start: int, rules: Rules
    ) -> Generator[np.ndarray | Told, Sample | Request, None]:
        """Yields what each `Step` does, until it has a `reason` to stop."""
        stepper: _Stepper
        if rules.optax is None:
            stepper = Lbfgs(self.memory)
        else:
            stepper = _OptaxSteps(rules.optax, start, self.memory, self.units, rules.searches_lines)
        idle, first = 0, self.here.value
        while not self.reason:
            least = _LEAST_GAIN * min(abs(self.best.value), first - self.best.value)
            there = yield from stepper.step(self.here)
            is_last = there is self.here or idle + 1 >= rules.patience
            if isinstance(stepper, Lbfgs) and is_last and self._is_idle(there, least):
                idle = rules.patience
                there = yield from stepper.step_by_parts(there, landscape.layout.parts, least)
            if self._is_idle(there, least):
                # Optax would wait out its patience on a stationary start.
                slope = np.linalg.norm(self.units * self.here.gradient)
                is_flat = len(self.history) <= 1 and slope <= default_tol() * abs(first)
                if is_flat or (idle + 1 >= rules.patience and not _rose(there.value, first)):
                    there = yield from self._off_a_saddle(stepper, there, first)
            gain = self.best.value - there.value if math.isfinite(there.value) else 0.0
            idle = 0 if gain > least else idle + 1
            self.here, self.memory = there, stepper.memory
            self.best = there if gain > 0 else self.best
            self.history.append(there.value)
            self.reason = self._reason(rules, idle, first)

    def _is_idle(self, there: Sample, least_gain: float) -> bool:
        return self.best.value - there.value <= least_gain and there.finite

    def _off_a_saddle(self, stepper: "_Stepper", stalled: Sample, first: float) -> Probes:
        """A lower point, from which `stepper` begins afresh, or `stalled` at a minimum."""
        best = min(self.best, stalled, key=lambda x: x.value)
        units = stepper.memory.units if isinstance(stepper, Lbfgs) else stepper.free_units(best)
        there = yield from way_down(best, units, default_tol() * (first - best.value))
        if there is best:
            return stalled
        if isinstance(stepper, Lbfgs):
            stepper.restart(units * max(1, np.abs((there.point - best.point) / units).max()))
        else:
            stepper.restart(there.point)
        return there

    def _reason(self, rules: Rules, idle: int, first: float) -> str:
        if math.isfinite(self.best.value) and self.best.value <= rules.target:
            return "target"
        if not self.here.finite:
            return "not finite"
        if idle >= rules.patience:
            return "diverged" if _rose(self.here.value, first) else "stalled"
        return "max_steps" if len(self.history) >= rules.max_steps else ""


@dataclasses.dataclass
class _OptaxSteps:
    """The optimiser of one start, like `Lbfgs`."""

    optax: Optax
    start: int
    memory: "OptState"
    units: np.ndarray
    searches_lines: bool

    def step(self, here: Sample) -> Probes:
        point, self.memory = self.optax.updated(self.start, here, self.memory)
        return (yield point)

    def free_units(self, here: Sample) -> np.ndarray:
        """Zero for the numbers that it freezes. A made-up gradient shows which it moves."""
        pushed = here._replace(gradient=1 / self.units)
        moves = self.optax.updated(self.start, pushed, self.memory)[0] != here.point
        return self.units * (moves if moves.any() else self.searches_lines)

    def restart(self, point: np.ndarray) -> None:
        self.memory = self.optax.first_state(point)


_Stepper = Lbfgs | _OptaxSteps


def _rose(value: float, first: float) -> bool:
    return value - first > default_tol() * max(abs(first), 1)
