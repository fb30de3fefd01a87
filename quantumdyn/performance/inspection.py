"""Whether single precision would do for a function, from its solves' inputs at some points."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from .._arrays import fresh
from .._dry_runs import recorded_p
from .._precision import Precision, dry_run, precision
from .._tracing import all_equations
from ..engines.choice import engine
from ..engines.xla.loop import initial_planes
from ..engines.xla.primitive import lane_count, solve_p
from ..engines.xla.problem import Problem
from ..equations.periodic.runs import every_step
from ..linalg import planes
from ..methods.generator import Interval
from ..operators.kernel import Kernel
from ..parallel.axes import Axes
from ..parallel.program import Computation, Program
from ..parallel.statuses import replay

_RANDOM_POINTS, _MOST_CORNERS, _SLICES = 32, 16, 64
# For each term of a series, on the high side.
_SINGLE_ROUNDING = 10 * 2.0**-24
# The terms of exp(x) are small from about the e·x-th on, and no series has much fewer than ten.
_TERMS_OF_A_RADIAN, _FEWEST_TERMS = math.e, 10


class _Inputs(NamedTuple):
    """Of one solve, with the points first."""

    terms: Array
    signature: Array  # of H over time, in radians, such that any change of H is likely to show
    tol: Array


def _element(kernel: Kernel, like: Array, *, real: bool) -> Array:
    """Between fixed random states, which are the same in both precisions. It ignores a shift."""
    draws = jax.random.normal(jax.random.key(0), (2, *like.shape[:-1], 1), np.float32)
    left, right = jnp.broadcast_to(draws.astype(like.dtype), (2, *like.shape))
    weight = planes.sum_over_state(right * right)
    if not real:
        turned = planes.times_i(right)
        left -= planes.scale(planes.sum_over_state(left * turned) / weight, turned)
    image = planes.collapse_times_minus_i(kernel.act(right))
    return planes.sum_over_state(left * image) / jnp.sqrt(weight)


def _inputs_of(problem: Problem, lanes: int) -> _Inputs:
    whole, y = problem.generator, initial_planes(problem, lanes)
    slices = max(_SLICES // problem.segment_count, 1) if whole.varying else 1
    elements = [_element(d.kernel, y, real=whole.real) for d in whole.drives]

    def of_a_slice(index: Array, number: Array) -> tuple[Array, Array]:
        local = problem.at(index)
        start, end = (jnp.broadcast_to(t, (lanes,)) for t in local.segment[:2])
        length, generator, zero = (end - start) / slices, local.generator, 0 * start
        interval, nodes = Interval(start + number * length, zero, length), np.arange(1, 8, 2) / 8
        values = [d.level(start)[None] for d in generator.constant]
        values += [d.sample(interval, nodes).reshape(-1, lanes) for d in generator.varying]
        pairs = zip(values, generator.drives, strict=True)
        rate = sum((jnp.abs(x).max(0) * d.bound for x, d in pairs), abs(whole.shift) + zero)
        # A signal needs a series for each radian that its shape changes by.
        turns = 1 / generator.time_scale(interval.t + length / 2)
        signed = sum((x[len(x) // 3] * own for x, own in zip(values, elements, strict=True)), zero)
        return length * (_TERMS_OF_A_RADIAN * rate + _FEWEST_TERMS * turns), length * signed

    indices = jnp.arange(problem.segment_count, dtype=np.int32)
    numbers = jnp.arange(slices, dtype=problem.tol.dtype)
    terms, signature = jax.vmap(jax.vmap(of_a_slice, (None, 0)), (0, None))(indices, numbers)
    return _Inputs(terms.sum((0, 1)) + _FEWEST_TERMS * len(indices), signature, problem.tol)


@functools.lru_cache(maxsize=16)
def _inspector(computation: Computation) -> Callable[..., tuple[list[_Inputs], list[Array]]]:
    """It gives the solves' inputs, and the function's outputs if each solve gave ones."""

    def inspect(constants: list[Any], point: Any) -> tuple[list[_Inputs], list[Array]]:
        found = []

        def instead(eqn: Any, leaves: list[Array]) -> list[Array]:
            problem = jax.tree.unflatten(eqn.params["structure"], leaves).problem
            found.append(_inputs_of(problem, lane_count(leaves)))
            return [jnp.ones(v.aval.shape, v.aval.dtype) for v in eqn.outvars]

        leaves = jax.tree.leaves(point)
        return found, replay(computation.jaxpr, constants, leaves, instead=instead)[0]

    quickly = {"xla_backend_optimization_level": 0}
    return jax.jit(jax.vmap(inspect, (None, 0)), compiler_options=quickly)


def _is_inspectable(program: Program) -> bool:
    """Whether all that it solves are plain equations of motion, outside loops and branches."""
    equations = list(all_equations(program.computation.jaxpr))
    names = {eqn.primitive.name for eqn in equations}
    outer = (eqn for eqn in equations if eqn.primitive.name != "jit")
    inner = (own for eqn in outer for own in core.jaxprs_in_params(eqn.params))
    is_hidden = any(eqn.primitive is solve_p for own in inner for eqn in all_equations(own))
    return solve_p.name in names and not is_hidden and not names & {"while", recorded_p.name}


def rounding_in_single(trace: Callable[[], tuple[Program, Axes]], asked: Precision) -> float:
    """In units of the `tol` of the precision that is asked for. Infinite if it cannot be told."""

    def inspected(name: Precision) -> tuple[list[_Inputs], list[Array]] | None:
        with precision(name), engine("xla"), every_step(True), dry_run(True):
            program, grid = trace()
            if not _is_inspectable(program):
                return None
            return jax.device_get(
                _inspector(program.computation)(program.constants, _sample_of(grid))
            )

    if (wanted := inspected(asked)) is None:
        return math.inf
    rounding = max(float(_SINGLE_ROUNDING * own.terms.max() / own.tol.min()) for own in wanted[0])
    if not rounding <= 1:
        return rounding
    try:
        single = inspected("single")
    except ValueError:  # Its axes or its numbers do not fit single precision.
        single = None
    if single is None:
        return math.inf
    # What single precision does to the inputs, the caller's own arithmetic included.
    before = max(
        float(4 * np.abs(own.signature - other.signature).sum((1, 2)).max() / own.tol.min())
        for own, other in zip(wanted[0], single[0], strict=True)
    )
    tol = min(float(own.tol.min()) for own in wanted[0])
    return rounding + before + _change_in_outputs(wanted[1], single[1]) / tol


def _sample_of(grid: Axes) -> dict[str, Any]:
    if grid.size <= _RANDOM_POINTS:
        return fresh(grid.points(np.arange(grid.size)))
    corners = itertools.islice(itertools.product(*((n - 1, 0) for n in grid.shape)), _MOST_CORNERS)
    numbers = [*np.random.default_rng(0).choice(grid.size, _RANDOM_POINTS, replace=False)]
    numbers += [np.ravel_multi_index(corner, grid.shape) for corner in corners]
    return fresh(grid.points(np.array(numbers)))


def _change_in_outputs(asked: list[Any], single: list[Any]) -> float:
    """What single precision does to the caller's arithmetic, relative to each output's size."""
    changes = [0.0]
    for x, y in zip(asked, single, strict=True):
        if x.dtype.kind in "iufc" and (finite := np.isfinite(x)).any():
            change = np.nan_to_num(abs(x[finite] - y[finite]), nan=np.inf).max()
            changes.append(change and change / max(abs(x[finite]).max(), change))
    return max(changes)
