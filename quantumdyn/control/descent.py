"""The steps of an optimisation: one compiled gradient for all starts, and a walk for each."""

import dataclasses
import functools
import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .._arrays import fresh
from .._precision import default_tol, real_dtype
from .._programs import bounded_jit
from ..devices.meshes import unfixed
from ..parallel.program import Computation, Program
from .lbfgs import Memory, Sample, Step, lbfgs_step, step_by_parts
from .saddles import way_down

# A smaller gain, relative to the loss or to all that was gained, is no progress.
_LEAST_GAIN = 1e-9
# An array of so few numbers may well hold different kinds of them.
_MOST_IN_A_MIXED_ARRAY = 8


class Layout:
    """Lays the real arrays of a pytree out in one vector, in double precision on the host."""

    def __init__(self, like: Any) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        self._shapes = [x.shape for x in leaves]
        self._cuts = np.cumsum([x.size for x in leaves])[:-1]

    @property
    def parts(self) -> list[slice]:
        """Runs of numbers that are likely to share a unit."""
        parts, start = [], 0
        for size in map(math.prod, self._shapes):
            run = size if size > _MOST_IN_A_MIXED_ARRAY else 1
            parts += [slice(i, i + run) for i in range(start, start + size, run)]
            start += size
        return parts

    def vector(self, tree: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        leaves = [np.asarray(x, float) for x in jax.tree.leaves(tree)]
        return np.concatenate(
            [x.reshape(*batch, x.size // np.prod(batch, dtype=int)) for x in leaves], -1
        )

    def tree(self, vector: np.ndarray) -> Any:
        pieces = zip(
            np.split(vector.astype(real_dtype()), self._cuts, -1), self._shapes, strict=True
        )
        return jax.tree.unflatten(self._structure, [x.reshape(x.shape[:-1] + s) for x, s in pieces])


@functools.partial(bounded_jit, static=(0, 1))
def _evaluate(
    computation: Computation, shared: bool, constants: Any, points: Any, fixed: Any, tighter: Array
) -> Any:
    @functools.partial(jax.value_and_grad, has_aux=True)
    def loss(point: Any, fixed: Any) -> Any:
        return computation(constants, {"fixed": fixed, "varied": point}, tighter)

    if len(jax.tree.leaves(points)[0]) > 1:
        return jax.vmap(loss, (0, None if shared else 0))(points, fixed)
    # Even a batch of one would run both sides of every branch.
    return jax.tree.map(lambda x: x[None], loss(jax.tree.map(lambda x: x[0], points), fixed))


@functools.partial(bounded_jit, static=(0, 1))
def _update(
    computation: Computation, optimizer: Any, constants: Any, fixed: Any, here: Any, state: Any
) -> Any:
    import optax

    def loss(point: Any) -> Array:
        return computation(constants, {"fixed": fixed, "varied": point}, None)[0]

    point, value, gradient = here
    updates, state = optax.with_extra_args_support(optimizer).update(
        gradient, state, point, value=value, grad=gradient, value_fn=loss
    )
    return optax.apply_updates(point, updates), state


class Landscape:
    """The loss, for each start with the numbers of its own that are not varied."""

    def __init__(self, program: Program, layout: Layout, fixed: Sequence[Any]) -> None:
        self.program, self.layout, self._own = program, layout, fresh(jax.device_get(list(fixed)))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *self._own)
        # What all starts share stays unbatched, which above all keeps their edges in step.
        self._shared = len(fixed) == 1 or all((x == x[0]).all() for x in jax.tree.leaves(stacked))
        self._fixed = self._own[0] if self._shared else stacked

    def samples(self, points: Sequence[np.ndarray], tighter: float = 1.0) -> list[Sample]:
        """One for each start, with solves `tighter` times more accurate."""
        rounded = np.array(points, real_dtype()).astype(float)
        arguments = (self.program.constants, self.layout.tree(rounded), self._fixed)
        outputs = _evaluate(self.program.computation, self._shared, *arguments, np.array(tighter))
        (values, statuses), gradients = jax.device_get(outputs)
        gradients = self.layout.vector(gradients, values.shape)
        return list(map(Sample, rounded, values.tolist(), gradients, statuses.tolist()))

    def updated(self, optimizer: Any, start: int, here: Sample, state: Any) -> Any:
        """The point and the state after one update of an Optax optimiser."""
        tree, program = self.layout.tree, self.program
        seen = (tree(here.point), np.array(here.value, real_dtype()), tree(here.gradient))
        point, state = _update(
            program.computation, optimizer, program.constants, self._own[start], seen, state
        )
        return self.layout.vector(point), unfixed(state) if program.places_itself else state


class Rules(NamedTuple):
    optimizer: Any  # of Optax, or None for L-BFGS
    max_steps: int
    target: float
    patience: int
    searches_lines: bool


@dataclasses.dataclass
class Walk:
    """One start, which is whole between any two evaluations, so it can be interrupted."""

    here: Sample
    best: Sample
    memory: Any  # the optimiser's, before it steps from `here`
    units: np.ndarray  # the size of a fair move in each number, at the start
    history: list[float] = dataclasses.field(default_factory=list)
    reason: str = ""

    def trials(
        self, landscape: Landscape, start: int, rules: Rules, resumed: bool
    ) -> Generator[np.ndarray, Sample, None]:
        """Yields each point to be evaluated, until it has a `reason` to stop."""
        idle, first = 0, self.here.value
        if not resumed or not self.here.finite:
            self.history.append(first)
        while not (reason := self._reason(rules, idle, first)):
            least = _LEAST_GAIN * min(abs(self.best.value), first - self.best.value)
            if rules.optimizer is None:
                there, memory = yield from lbfgs_step(self.here, self.memory)
                is_last = there is self.here or idle + 1 >= rules.patience
                if is_last and there.finite and self.best.value - there.value <= least:
                    idle, parts = rules.patience, landscape.layout.parts
                    there, memory = yield from step_by_parts(there, memory, parts, least)
            else:
                point, memory = landscape.updated(rules.optimizer, start, self.here, self.memory)
                there = yield point
            if there.finite and self.best.value - there.value <= least:
                # Optax would wait out its patience on a stationary start.
                slope = np.linalg.norm(self.units * self.here.gradient)
                is_flat = len(self.history) <= 1 and slope <= default_tol() * abs(first)
                if is_flat or (idle + 1 >= rules.patience and not _rose(there.value, first)):
                    stalled = there, memory
                    there, memory = yield from self._off_a_saddle(
                        landscape, start, rules, stalled, first
                    )
            gain = self.best.value - there.value if np.isfinite(there.value) else 0.0
            idle = 0 if gain > least else idle + 1
            self.here, self.memory, self.best = there, memory, there if gain > 0 else self.best
            self.history.append(there.value)
        self.reason = reason

    def _off_a_saddle(
        self,
        landscape: Landscape,
        start: int,
        rules: Rules,
        stalled: tuple[Sample, Any],
        first: float,
    ) -> Step:
        """A lower point and a fresh memory, or `stalled` if the best point is a minimum."""
        best, memory = min(self.best, stalled[0], key=lambda x: x.value), stalled[1]
        if rules.optimizer is None:
            units = memory.units
        else:
            # An optimiser may freeze some numbers. A made-up gradient shows which it moves.
            pushed = best._replace(gradient=1 / self.units)
            moves = landscape.updated(rules.optimizer, start, pushed, memory)[0] != best.point
            units = self.units * (moves if moves.any() else rules.searches_lines)
        there = yield from way_down(best, units, default_tol() * (first - best.value))
        if there is best:
            return stalled
        if rules.optimizer is None:
            return there, Memory(units * max(1, np.abs((there.point - best.point) / units).max()))
        return there, jax.device_get(rules.optimizer.init(landscape.layout.tree(there.point)))

    def _reason(self, rules: Rules, idle: int, first: float) -> str:
        if np.isfinite(self.best.value) and self.best.value <= rules.target:
            return "target"
        if not self.here.finite:
            return "not finite"
        if idle >= rules.patience:
            return "diverged" if _rose(self.here.value, first) else "stalled"
        return "max_steps" if len(self.history) >= rules.max_steps else ""


def _rose(value: float, first: float) -> bool:
    return value - first > default_tol() * max(abs(first), 1)
