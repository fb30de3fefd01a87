"""Short runs of what XLA solves: the real program, with its segments cut down to windows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import jax
import numpy as np
from jax import Array, lax

from .._programs import kept
from ..engines.xla.loop import initial_planes
from ..engines.xla.primitive import XlaCall, lane_count, solve_p
from ..engines.xla.problem import Problem, Segment, replace
from ..errors import Status
from ..linalg import planes
from ..mps.cost import ChainCall, double_step_cost
from ..mps.task import Task
from ..mps.time_loop import Report, run_time_loop
from ..signals.base import Table
from .counting import counted
from .native_runs import TOO_MANY_STEPS
from .roofline import Work
from .short_runs import Budget, Finding, Memory, clipped
from .timer import stopwatch
from .windows import Runs, Window, by_double_steps, by_growing_windows

_OF_CHAINS = "A chain is counted at `max_bond` throughout. It is faster until it needs that."
# The kernels that a layer of gates on a chain starts.
_LAUNCHES_OF_A_LAYER = 150
_TIMED_ACTIONS = 4

_Outputs = TypeVar("_Outputs")


def _within(segments: Segment, start: float, width: float) -> Segment:
    ends = np.asarray(segments.start)[:1], np.asarray(segments.end)[-1:]
    first, last = (
        jax.device_put(clipped(np.asarray(x), ends, (start, width))) for x in segments[:2]
    )
    return segments._replace(start=first, end=last)


def _in_windows(
    program: Callable[..., _Outputs],
    inputs: Callable[[float, float], object],
    steps_of: Callable[[_Outputs], float],
    extrapolate: Callable[[Runs, Budget], Window],
    budget: Budget,
    threads: int,
) -> Finding:
    """So many `threads` of a sweep would each run such a program at once."""
    compiling, compiled = stopwatch(
        lambda: cast(jax.stages.Wrapped, program).lower(inputs(0, 0)).compile()
    )
    memory, layout = Memory(), compiled.memory_analysis()

    @Runs
    def run(start: float, width: float) -> Window:
        own = jax.device_put(inputs(start, width))
        runs = [pool.submit(stopwatch, compiled, own) for _ in range(threads)]
        seconds, outputs = max((run.result() for run in runs), key=lambda pair: pair[0])
        return Window(seconds, steps_of(outputs))

    with ThreadPoolExecutor(threads) as pool, memory.watching():
        found = extrapolate(run, budget._replace(repeats=budget.repeats / threads))
    held = layout.temp_size_in_bytes + layout.output_size_in_bytes
    memories = 0, max(held, memory.peak / threads), held + layout.argument_size_in_bytes
    return Finding("", found.seconds / threads, found.steps, [], 1, *memories, run.spent, compiling)


def _action(problem: Problem, y: Array) -> Array:
    drives = problem.at(jax.numpy.int32(0)).generator.drives
    return sum((planes.collapse_times_minus_i(d.kernel.act(y)) for d in drives), y) / 2


@functools.partial(jax.jit, static_argnums=1)
def _actions(problem: Problem, lanes: int) -> Array:
    y = initial_planes(problem, lanes)
    return lax.fori_loop(0, _TIMED_ACTIONS, lambda _, y: _action(problem, y), y)


def _as_actions(problem: Problem, lanes: int, seconds: float) -> Work:
    """As many actions of H as take these seconds here. So a method need not count its own."""
    y = jax.eval_shape(lambda: initial_planes(problem, lanes))
    count, size = counted(jax.make_jaxpr(_action)(problem, y).jaxpr), y.size * y.dtype.itemsize
    each = min(stopwatch(_actions, problem, lanes)[0] for _ in range(2)) / _TIMED_ACTIONS
    traffic = count.bytes + 4 * size
    return Work("XLA solve", traffic, 4 * size, *count[:2], count.launches + 2, seconds / each)


def of_a_solve(
    call: XlaCall, leaves: Sequence[np.ndarray], budget: Budget, threads: int
) -> Finding:
    operands, lanes = jax.tree.unflatten(call.structure, jax.device_put(leaves)), lane_count(leaves)
    problem, statuses = operands.problem, set[int]()
    is_plain = call.wanted is None and not operands.directions

    def inputs(start: float, width: float) -> list[Array]:
        segments = Table(_within(problem.segments.rows, start, width))
        return jax.tree.leaves(operands._replace(problem=replace(problem, segments=segments)))

    def steps_of(outputs: list[Array]) -> float:
        if not is_plain:
            return 0.0
        report = jax.tree.unflatten(jax.tree.structure(problem.output_types(1)), outputs)[1]
        statuses.update(np.asarray(report.status).tolist())
        return float(np.mean(np.asarray(report.steps)))

    fixed = {"structure": call.structure, "wanted": call.wanted}
    key = call, tuple((x.shape, x.dtype) for x in leaves)
    program = kept(key, lambda: jax.jit(lambda own: solve_p.bind(*own, **fixed)))
    varies = any(drive.signal is not None for drive in problem.generator.drives)
    extrapolate = functools.partial(by_growing_windows, varies=varies)
    found = _in_windows(program, inputs, steps_of, extrapolate, budget, threads)
    stops = (
        Status.STEP_LIMIT in statuses
        or found.steps > np.max(problem.max_steps) + problem.segment_count
    )
    work = _as_actions(problem, lanes, found.seconds * threads)
    return found._replace(
        kernel=work.kernel, works=[work], width=lanes, notes=(TOO_MANY_STEPS,) * bool(stops)
    )


def of_a_chain(
    call: ChainCall, leaves: Sequence[np.ndarray], budget: Budget, threads: int
) -> Finding:
    task, expected = jax.tree.unflatten(call.structure, jax.device_put(leaves))

    def inputs(start: float, width: float) -> Task:
        # The steps share `tol` by their lengths.
        tol = np.asarray(task.tol) * task.tol.dtype.type(max(width, 1e-9))
        return dataclasses.replace(task, segments=_within(task.segments, start, width), tol=tol)

    def steps_of(outputs: tuple[object, Report]) -> float:
        return float(outputs[1].steps)

    key = call, tuple((x.shape, x.dtype) for x in leaves)
    program = kept(key, lambda: jax.jit(lambda own: run_time_loop(own)[:2]))
    extrapolate = functools.partial(by_double_steps, expected=max(float(expected), 1))
    found = _in_windows(program, inputs, steps_of, extrapolate, budget, threads)
    cost = double_step_cost(task)
    pair = cost.bonds * cost.pair_numbers * task.initial.dtype.itemsize
    products, factorisations = cost.bonds * cost.products, cost.bonds * cost.factorisations
    layer = Work("chain", 32 * pair, pair, products, factorisations, _LAUNCHES_OF_A_LAYER)
    works = [layer.times(cost.layers * found.steps / 2)]
    return found._replace(kernel="chain", works=works, notes=(_OF_CHAINS,))
