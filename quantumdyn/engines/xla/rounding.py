"""Measure the rounding error of a solve, where its bound alone would raise an alarm.

The bound charges every step with the whole norm of the generator, and lets gain amplify the error
as it would the worst vector. That can be a thousand times too much for a Kerr cavity, whose top
levels are empty, and a billion times for a chain with one-way hopping. Real roundings are relative
to each element. So the solve is repeated with every element nudged by several roundings, and the
scatter of the results stands in for the bound (Monte Carlo arithmetic: Parker, UCLA CSD-970002).
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._precision import is_double, roundoff
from ...errors import Status, has_failed, worse
from ...linalg import planes
from ...methods import Taylor
from ...methods.step import select
from ...operators.structure import identity
from .loop import evolve, initial_planes
from .problem import Observable, Problem, Report, Values, replace
from .stepping import Mode

# The random perturbation of each element, in roundings. Each array also moves by half of that.
_NUDGE = 8
# The largest scatter of two repeats, times this factor, must stay above the true error of the Kerr
# cavities, lopsided chains and random matrices in `test_rounding.py`.
_REPEATS, _SAFETY = 2, 3.0
# A repeat holds a second set of results, for which a larger state may have no room.
_MOST_NUMBERS = 1 << 16
# The random directions along which a state that is not saved is compared.
_PROJECTIONS = 3


class _Runs(NamedTuple):
    """The solve's own results, and the worst error and status of its repeats so far."""

    done: Array  # how many
    values: Values
    report: Report
    error: Array
    status: Array


def _is_measured(problem: Problem) -> bool:
    """Without gain, the bound is far below any usual `tol` in double precision."""
    generator = problem.generator
    matters = not is_double() or not generator.contracting
    is_small = generator.numbers <= _MOST_NUMBERS and problem.sharding is None
    return matters and is_small and isinstance(problem.method, Taylor) and not generator.is_qubit


def _noise(shape: tuple[int, ...], seed: Array) -> Array:
    """Evenly spread from -1 to 1, the same in every lane. A hash compiles sooner than a PRNG."""
    bits = lax.iota(np.uint32, int(np.prod(shape))) + np.uint32(0x9E3779B9) * seed.astype(np.uint32)
    for multiplier in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return ((bits >> 8).astype(float) * 2.0**-23 - 1).reshape(*shape, 1)


def _nudged(problem: Problem, repeat: Array) -> Problem:
    """The problem as it is for repeat 0, and with its numbers nudged for the others."""
    generator, is_repeat = problem.generator, repeat > 0
    given = [drive.kernel for drive in generator.drives], problem.initial
    leaves, structure = jax.tree.flatten(given)
    size = jnp.where(is_repeat, _NUDGE * roundoff(), 0).astype(problem.initial.dtype)
    seeds = (repeat * len(leaves) + i for i in range(len(leaves)))
    # Equal elements were rounded alike, so each array also moves as a whole.
    together = (repeat % 2).astype(size.dtype) - 0.5
    leaves = [
        x + x * (size * (_noise(x.shape[:-1], seed) + together))
        for x, seed in zip(leaves, seeds, strict=True)
    ]
    kernels, initial = jax.tree.unflatten(structure, leaves)
    drives = tuple(replace(d, kernel=k) for d, k in zip(generator.drives, kernels, strict=True))
    count = len(generator.constant)
    generator = replace(
        generator, constant=drives[:count], varying=drives[count:], is_repeat=is_repeat[None]
    )
    measured = jnp.where(is_repeat, _rounding_of_the_duration(problem), 0)
    input_error = jnp.maximum(problem.input_error - measured, 0)
    return replace(problem, generator=generator, initial=initial, input_error=input_error)


def _rounding_of_the_duration(problem: Problem) -> Array | float:
    """The part of `input_error` that scaling the constant terms as a whole measures instead."""
    if is_double():
        return 0.0
    generator = problem.generator
    rate = sum(drive.bound for drive in generator.constant if drive.signal is None)
    return roundoff() * jnp.minimum(generator.span, jnp.abs(generator.last_time)) * rate


class _Projection(Observable):
    """The state along a generic direction, which shows a change of it when it is not saved."""

    seed: int = eqx.field(static=True)

    def measure(self, y: Array) -> Array:
        direction = np.random.default_rng(self.seed).normal(size=(*y.shape[:2], 1, 1))
        return planes.column_products(y, jnp.broadcast_to(direction.astype(y.dtype), y.shape))


def _distance(first: Values, other: Values, initial_norms: Array) -> Array:
    """The largest over times and columns, relative to the initial norm or to one that has grown."""

    def relative(a: Array, b: Array) -> Array:
        norms = jnp.maximum(planes.column_norms(a), initial_norms)
        return (planes.column_norms(a - b) * planes.reciprocal(norms)).max(0)

    if first.states is not None and other.states is not None:
        return jax.vmap(relative)(first.states, other.states).max(0)
    projections = [jnp.stack(x.expect[-_PROJECTIONS:], 1)[:, :, None] for x in (first, other)]
    # The mean square of such a projection is the squared norm.
    on_the_way = jax.vmap(relative)(*(x * _PROJECTIONS**-0.5 for x in projections)).max(0)
    return jnp.maximum(relative(first.final, other.final), on_the_way)


def evolve_and_judge(problem: Problem, lanes: int) -> tuple[Values, Report]:
    """`evolve`, with a measured error for the lanes whose bound exceeds `tol`."""
    if not _is_measured(problem):
        return evolve(problem, lanes, Mode())
    asked = len(problem.observables)
    if not problem.save_states:
        projections = tuple(_Projection(identity(1), True, i) for i in range(_PROJECTIONS))
        problem = replace(problem, observables=problem.observables + projections)
    initial_norms = planes.column_norms(initial_planes(problem, lanes))

    def is_doubted(first: Report) -> Array:
        return ~has_failed(first.status) & (first.error > problem.tol)

    # One loop serves the solve and its repeats, so that it is compiled once.
    def once(runs: _Runs) -> _Runs:
        is_first = runs.done == 0
        # A lane with no need of a repeat is given a failure, and so takes no step.
        skipped = jnp.where(is_first | is_doubted(runs.report), 0, Status.STEP_LIMIT)
        input_status = jnp.maximum(problem.input_status, skipped.astype(np.int32))
        own = _nudged(replace(problem, input_status=input_status), runs.done)
        found, told = evolve(own, lanes, Mode())
        values, report = select(is_first, (found, told), (runs.values, runs.report))
        scatter = _SAFETY * _distance(values, found, initial_norms)
        error = jnp.where(is_first, 0, jnp.maximum(runs.error, told.error + scatter))
        status = jnp.where(is_first, 0, worse(runs.status, told.status))
        return _Runs(runs.done + 1, values, report, error, status)

    def goes_on(runs: _Runs) -> Array:
        return (runs.done == 0) | ((runs.done <= _REPEATS) & is_doubted(runs.report).any())

    values, report = jax.tree.map(
        lambda t: jnp.zeros(t.shape, t.dtype), problem.output_types(lanes)
    )
    start = _Runs(jnp.int32(0), values, report, report.error, report.status)
    _, values, report, error, status = lax.while_loop(goes_on, once, start)

    # The mean energy was rounded with the levels, and its phase is not part of the loop.
    phase = jnp.abs(problem.generator.shift) * problem.generator.span
    error += roundoff() * (3 * phase + 2 * jnp.sqrt(report.steps.astype(error.dtype)) + 4)
    # A state that was rounded to nothing is the same in every repeat.
    is_lost = ((planes.column_norms(values.final) == 0) & (initial_norms > 0)).any(0)
    is_better = is_doubted(report) & ~has_failed(status) & (error < report.error) & ~is_lost
    status = worse(status, jnp.where(error <= problem.tol, 0, Status.INACCURATE).astype(np.int32))
    report = report._replace(
        error=jnp.where(is_better, error, report.error),
        status=jnp.where(is_better, status, report.status),
    )
    return values._replace(expect=values.expect[:asked]), report
