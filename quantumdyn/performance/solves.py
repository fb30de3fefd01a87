"""The work and the memory of one solve."""

import math
from typing import Any, NamedTuple

import jax

from ..engines.xla.problem import Problem
from ..engines.xla.stepping import Cursor, Mode, judge, propose
from ..engines.xla.tiles import tile_width
from ..methods import Chebyshev, Effort, MixedPrecision, Taylor
from ..methods.magnus import Magnus
from ..methods.splitting import Splitting
from ..methods.step import FEWEST_SAVES_PASSED
from ..methods.taylor import fit_degree
from ..operators.pointwise import layouts
from . import passes
from .actions import Action, split_work
from .counting import counted
from .roofline import Work

_STEP_LAUNCHES = 200
# Of a derivative's pass, in those of a solve.
_DERIVATIVE_TIME, _DERIVATIVE_MEMORY = 3.0, 6.0


def problem_of(eqn: Any) -> Problem:
    """That of a solve's equation, with shapes and types for leaves."""
    types = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
    return jax.tree.unflatten(eqn.params["structure"], types).problem


def with_lanes(tree: Any, lanes: int) -> Any:
    def resized(x: Any) -> Any:
        return x if x.shape[-1] == 1 else jax.ShapeDtypeStruct((*x.shape[:-1], lanes), x.dtype)

    return jax.tree.map(resized, tree)


def step_work(problem: Problem, lanes: int) -> Work:
    """Of choosing and judging a step in a tile of lanes. On a qubit that is all of the step."""
    footprint = 64 * lanes * problem.initial.dtype.itemsize
    needs_no_state = isinstance(problem.method, Taylor | Magnus | Chebyshev)
    if not needs_no_state or isinstance(problem.method, MixedPrecision):
        return Work("step control", footprint, footprint, launches=_STEP_LAUNCHES)

    def step(problem: Problem) -> Any:
        local = problem.at(jax.numpy.int32(0))
        proposal = propose(local, Cursor.first(problem, lanes), Mode())
        attempt = local.method.attempt(*proposal.step_of(local), proposal.goal, None)
        return attempt.plan, judge(local, proposal, attempt)

    count = counted(jax.make_jaxpr(step)(with_lanes(problem, lanes)).jaxpr)
    return Work("step control", count.bytes, footprint, *count[:2], 1 + count.launches)


def _widened(work: Work, factor: float) -> Work:
    numbers = ("bytes", "footprint", "flops", "elementwise")
    return work._replace(**{name: factor * getattr(work, name) for name in numbers})


class Solve(NamedTuple):
    """`works` are those of a tile of `width` lanes, and `lanes` belong to one point of a sweep."""

    problem: Problem
    lanes: int
    width: int
    works: list[Work]
    states: float  # held by each lane of a tile
    slowest: float = 1.0  # the effort of the slowest lane, in that of the usual one
    scale: float = 1.0

    def for_a_derivative(self) -> "Solve":
        works = [work.times(_DERIVATIVE_TIME) for work in self.works]
        return self._replace(works=works, states=_DERIVATIVE_MEMORY * self.states)

    def for_a_chunk(self, points: int, every: int, *, tiled: bool) -> tuple[list[Work], float]:
        """Its work and its bytes, for so many `points` of `every`."""
        problem, lanes = self.problem, points * self.lanes
        width = tile_width(problem, lanes, True) if tiled else lanes
        # A tile waits for its slowest lane. A CPU's hold lanes of like effort.
        waiting = 1 + (self.slowest - 1) * (min(1, width / (every * self.lanes)) if tiled else 1)
        tiles, size = math.ceil(lanes / width), problem.generator.numbers
        saved = 1.5 * problem.save_states * problem.time_count * lanes * size
        leaves = jax.tree.leaves(with_lanes(problem.generator, lanes))
        numbers = self.states * width * size + saved + sum(leaf.size for leaf in leaves)
        control, *rest = (_widened(work, width / self.width) for work in self.works)
        works = [control, *(_widened(work, self.scale) for work in rest)]
        held = self.scale * numbers * problem.initial.dtype.itemsize
        return [work.times(tiles * waiting) for work in works], held


def _terms(problem: Problem, y: Any, effort: Effort) -> list[Work]:
    method, generator, width = (
        problem.method,
        with_lanes(problem.generator, y.shape[-1]),
        y.shape[-1],
    )
    works, steady = [], [drive.kernel for drive in generator.constant]
    if effort.actions:
        kernels = [drive.kernel for drive in generator.drives]
        works.append(Action("polynomial").work(y, kernels, []).times(effort.actions))
    if effort.terms:
        degree = fit_degree(generator) if generator.varying else 0
        varying = [
            (
                jax.ShapeDtypeStruct((degree + 1, *[generator.size] * d.is_field, width), y.dtype),
                d.kernel,
            )
            for d in generator.varying
        ]
        ends_early = isinstance(method, Taylor) and method.ends_by_the_state(generator)
        form = "watched series" if ends_early else "series"
        works.append(Action(form, degree, 48).work(y, steady, varying).times(effort.terms))
    return works


def described(problem: Problem, lanes: int, effort: Effort, points: int) -> Solve:
    """`effort` is that of the usual lane, and `problem` shows which leaves the lanes share."""
    method, generator, real = problem.method, problem.generator, problem.initial.dtype.itemsize
    width = tile_width(problem, lanes * points, True)
    y = jax.ShapeDtypeStruct((*generator.shape, width), problem.initial.dtype)
    size = y.size * real
    # While one lane of a tile tries a step again, the others work.
    tries = 1 + effort.rejected / max(effort.steps, 1)
    works = [step_work(problem, width).times(effort.steps * tries)]
    works += [work.times(tries if width > 1 else 1) for work in _terms(problem, y, effort)]
    if effort.stages:
        shape = next(found for d in generator.drives for _, found in layouts(d.kernel)).shape
        works.append(split_work(size, real, shape).times(effort.stages))
    if effort.squarings:
        matrix = generator.parts * generator.size**2 * width * real
        flops = 2 * generator.parts**2 * generator.size**3 * width
        works.append(Work("squaring", 6 * matrix, 3 * matrix, flops, 0, 4, effort.squarings))
    shared = min(method.saves_in_a_step(generator), problem.time_count)
    shared *= shared >= FEWEST_SAVES_PASSED
    if shared:
        mixing = Work("product 4", 4 * size, 2 * shared * size, 2 * shared * y.size)
        works.append(mixing.times(effort.terms + effort.actions))
    saving = problem.time_count * (problem.save_states + 3 * len(problem.observables))
    works.append(passes.copy(size).times(saving + 4 * effort.steps * (not generator.is_qubit)))
    return Solve(problem, lanes, width, works, _states(problem, shared))


def _states(problem: Problem, shared: int) -> float:
    """As XLA lays them out. The methods' own figures are bounds, and so do for the rest."""
    method, generator = problem.method, problem.generator
    if isinstance(method, Chebyshev):
        return 8.5 + 4.8 * shared
    if isinstance(method, Splitting):
        return 15.5
    return method.working_numbers(generator) / generator.numbers
