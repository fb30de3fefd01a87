"""How many steps and terms a solve will take, from the sizes and time scales in its equation.

Each formula restates a method's step control as a density of steps in time. Where that control
looks at the state, the initial state stands in for all later ones.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engines.xla.loop import FEWEST_SAVES_PASSED, initial_planes
from ..engines.xla.problem import Problem
from ..linalg import planes
from ..linalg.bessel import LARGEST_ARGUMENT, orders_needed
from ..methods import Chebyshev, Exponential, SplitOrChebyshev, Taylor
from ..methods.commutator_free import CommutatorFree
from ..methods.exponential import squaring_threshold
from ..methods.generator import Generator, Interval, on_lanes
from ..methods.krylov import Krylov
from ..methods.magnus import Magnus
from ..methods.series import terms_needed
from ..methods.splitting import Splitting
from ..methods.step import Goal
from ..methods.taylor import aimed_size, fit_degree, most_terms
from ..operators.fourier import Fourier
from ..operators.kernel import Kernel
from ..signals.passage import surveyed_time_scale

_SLICES = 64
# Step control aims this far below its limits.
_CAUTION = 1.15
# The rest follow from no theory. They were fitted to the counts of 32 small problems.
# Steps for each radian that the state turns, at an error of one a radian.
_MAGNUS, _COMMUTATOR_FREE, _SPLITTING = 0.09, 0.075, 0.19
# How far the energies of later states reach, in spreads of the first one's.
_REACHED = 2.5
_FIT_ERROR, _FEWEST_TERMS = 20.0, 7
# For each step whose length is set by the fit of a drive.
_REJECTED = 0.5


class Effort(NamedTuple):
    """For each lane. `terms` are those of all the steps together."""

    steps: Any
    terms: Any = 0.0
    polynomial_terms: Any = 0.0
    stages: Any = 0.0  # of splitting
    squarings: Any = 0.0  # products of whole matrices
    rejected: Any = 0.0


class Scales(NamedTuple):
    """`(segments, slices, lanes)` values. Sizes are bounds, and spreads the state's own."""

    length: Array
    time_scale: Array
    steady: Array
    driven: Array
    steady_spread: Array
    driven_spread: Array
    signature: Array  # a signed matrix element of H

    @property
    def rate(self) -> Array:
        return self.steady + self.driven

    def steps(self, density: Array) -> Array:
        """Whole steps in each segment."""
        return jnp.ceil((density * self.length).sum(1) * (1 - 1e-6))


def _spread(kernel: Kernel, y: Array, *, real: bool) -> Array:
    """‖Ky‖/‖y‖, for kets without the mean, which only turns their phase."""
    image = planes.collapse_times_minus_i(kernel.act(y))
    weight, square = planes.sum_over_state(y * y), planes.sum_over_state(image * image)
    mean = 0 if real else planes.sum_over_state(image * planes.times_i(y)) / weight
    return jnp.sqrt(jnp.nan_to_num(jnp.maximum(square / weight - mean**2, 0)))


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


def scales_of(problem: Problem, lanes: int) -> Scales:
    whole, y = problem.generator, initial_planes(problem, lanes)
    slices = max(_SLICES // problem.segment_count, 1) if whole.varying else 1
    spreads = [
        d.bound if d.is_field else _spread(d.kernel, y, real=whole.real) for d in whole.drives
    ]

    elements = [_element(d.kernel, y, real=whole.real) for d in whole.drives]

    def of_a_slice(index: Array, number: Array) -> Scales:
        local = problem.at(index)
        start, end = (jnp.broadcast_to(t, (lanes,)) for t in local.segment[:2])
        length, generator, zero = (end - start) / slices, local.generator, 0 * start
        interval, nodes = Interval(start + number * length, zero, length), np.arange(1, 8, 2) / 8
        values = [d.level(start)[None] for d in generator.constant]
        values += [d.sample(interval, nodes).reshape(-1, lanes) for d in generator.varying]

        def summed(sizes: list[Array]) -> tuple[Array, Array]:
            terms = [jnp.abs(x).max(0) * size for x, size in zip(values, sizes, strict=True)]
            return sum(terms[: len(whole.constant)], zero), sum(terms[len(whole.constant) :], zero)

        signed = sum((x[len(x) // 3] * own for x, own in zip(values, elements, strict=True)), zero)
        scale = generator.time_scale(interval.t + length / 2)
        if generator.surveyed:
            short = interval.t + length / 2, length / 64
            scale = jnp.minimum(scale, on_lanes(surveyed_time_scale, generator.surveyed, *short))
        bounds = summed([d.bound for d in generator.drives])
        return Scales(length, scale, *bounds, *summed(spreads), signed)

    indices = jnp.arange(problem.segment_count, dtype=np.int32)
    over_slices = jax.vmap(of_a_slice, (None, 0))
    return jax.vmap(over_slices, (0, None))(indices, jnp.arange(slices, dtype=problem.tol.dtype))


def _frequency_on_a_grid(problem: Problem, scales: Scales, lanes: int) -> Array:
    """Splitting errs by the potential's curvature, which a packet's kinetic energy shows."""
    spread, y = scales.steady_spread + scales.driven_spread, initial_planes(problem, lanes)
    nodes = jax.tree.leaves(problem.generator.constant, is_leaf=lambda x: isinstance(x, Fourier))
    waves = [x for x in nodes if isinstance(x, Fourier) and x.size == len(y)]
    kinetic = _spread(waves[0], y, real=False) if waves else spread
    return 8**0.5 * kinetic**0.8 * spread**0.2


def _flat(f: Any, *arrays: Array) -> Array:
    """`f`, which takes lanes, on arrays of any one shape."""
    arrays = tuple(jnp.broadcast_arrays(*arrays))
    return f(*(x.ravel() for x in arrays)).reshape(arrays[0].shape)


def _by_polynomials(problem: Problem, scales: Scales, goal: Goal, method: Any) -> Effort:
    sizes, lengths = (scales.steady * scales.length).sum(1), scales.length.sum(1)
    shared = min(method.saves_in_a_step(problem.generator), problem.time_count)
    stretches = problem.segment_count
    if shared >= FEWEST_SAVES_PASSED and problem.segment_count == problem.time_count:
        stretches = -(-problem.time_count // shared)
        sizes, lengths = (jnp.stack([x.sum(0) / stretches] * stretches) for x in (sizes, lengths))
    steps = jnp.ceil(sizes / LARGEST_ARGUMENT)
    each = 1 / jnp.maximum(steps, 1)
    terms = _flat(orders_needed, sizes * each, 0.5 * goal.per_time * lengths * each)
    return Effort(steps.sum(0), polynomial_terms=(steps * terms).sum(0))


def _resolving(generator: Generator, scales: Scales, goal: Goal, method: Any) -> Array:
    return 1 / (scales.time_scale * method.time_scales_in_a_step(generator, goal))


def _by_series(problem: Problem, scales: Scales, goal: Goal, method: Taylor) -> Effort:
    generator, rate, lengths = problem.generator, scales.rate, scales.length.sum(1)
    density, rejected = rate / aimed_size(rate, goal), 0 * rate
    if generator.varying:
        power = fit_degree(generator) + 1
        fit_error = _FIT_ERROR * scales.driven / goal.per_time / math.factorial(power)
        fitting = fit_error ** (1 / power) / (4 * scales.time_scale)
        rejected = _REJECTED * jnp.where(_CAUTION * fitting > density, fitting, 0) * scales.length
        density = jnp.maximum(density, _CAUTION * fitting)
        density = jnp.maximum(density, _resolving(generator, scales, goal, method))
    steps, sizes = scales.steps(density), rate.mean(1) * lengths
    squarings = 0 * steps
    if isinstance(method, Exponential):
        leaps = sizes > squaring_threshold(generator)
        squarings = jnp.where(leaps, 18 + jnp.log2(jnp.maximum(sizes, 1)), 0)
        steps = jnp.where(leaps, 1, steps)
    h = lengths / jnp.maximum(steps, 1)
    watches, driven = method.ends_by_the_state(generator), scales.driven
    if watches:
        driven = jnp.minimum(driven, _REACHED * scales.driven_spread)
        rate = jnp.minimum(scales.steady, _REACHED * scales.steady_spread) + driven
    # The drives' Taylor coefficients over a step.
    turn = h[:, None] / scales.time_scale / 1.6
    higher = range(1, fit_degree(generator) + 1) if generator.varying else ()
    coefficients = [rate, *(driven * turn**j / math.factorial(j) for j in higher)]

    def needed(tail: Array, *sizes: Array) -> Array:
        return terms_needed(jnp.stack(sizes), tail, tail, 0)

    terms = _flat(
        needed, method.allowed_tail(generator, h, goal), *(h * c.mean(1) for c in coefficients)
    )
    terms = jnp.clip(terms - 2 * watches, _FEWEST_TERMS, most_terms(generator)) * (squarings == 0)
    counts = {"squarings": squarings.sum(0), "rejected": rejected.sum((0, 1))}
    return Effort(steps.sum(0), (steps * terms).sum(0), **counts)


def _adaptive(
    problem: Problem,
    scales: Scales,
    goal: Goal,
    frequency: Array,
    weight: Array,
    constant: float,
    least: Any = 0,
) -> Array:
    """Steps for an error of `weight`·(`constant`·`frequency`·h)^order in unit time."""
    method = problem.method
    if method.fixed_step is not None:
        return scales.steps(1 / method.fixed_step)
    assert method.order is not None
    density = constant * frequency * (weight / goal.per_time) ** (1 / method.order)
    least = jnp.maximum(least, _resolving(problem.generator, scales, goal, method))
    return scales.steps(jnp.maximum(density, least))


def effort_of(problem: Problem, scales: Scales) -> Effort:
    method, generator, lanes = problem.method, problem.generator, scales.length.shape[-1]
    per_time = jnp.broadcast_to(0.9 * problem.tol / generator.span, (lanes,))
    goal, turning = Goal(per_time, problem.tol, 0), 1 / scales.time_scale
    if isinstance(method, Magnus | Exponential) and generator.is_qubit and not generator.varying:
        return Effort((scales.length.sum(1) > 0).sum(0))
    if isinstance(method, Magnus):
        frequency = scales.steady + (scales.driven + turning) / 2
        steps = _adaptive(
            problem, scales, goal, frequency, scales.driven, _MAGNUS, scales.rate / 1.8
        )
        return Effort(steps.sum(0))
    if isinstance(method, Taylor):
        return _by_series(problem, scales, goal, method)
    if isinstance(method, Chebyshev):
        return _by_polynomials(problem, scales, goal, method)
    if isinstance(method, Krylov):
        felt = scales._replace(
            steady=jnp.minimum(scales.steady, 1.7 * jnp.sqrt(scales.steady * scales.steady_spread))
        )
        terms = 1.5 * _by_polynomials(problem, felt, goal, method).polynomial_terms
        return Effort(terms / method._most_vectors, polynomial_terms=terms)
    if isinstance(method, CommutatorFree):
        frequency = scales.steady_spread + scales.driven + turning
        steps = _adaptive(problem, scales, goal, frequency, scales.driven, _COMMUTATOR_FREE)
        factors, h = len(method._moments), scales.length.sum(1) / jnp.maximum(steps, 1)
        terms = _flat(orders_needed, h * scales.rate.mean(1) / factors, 0.004 * per_time * h)
        return Effort(steps.sum(0), polynomial_terms=(1.6 * factors * steps * terms).sum(0))
    if not isinstance(method, Splitting):
        raise ValueError(f"the model does not know the method {type(method).__name__}")
    frequency = _frequency_on_a_grid(problem, scales, lanes) + turning
    steps = _adaptive(problem, scales, goal, frequency, frequency, _SPLITTING).sum(0)
    # Each run of steps is checked by a coarser one, and the first is too long.
    stages = (steps + 2) * method._nystrom.stages * (1.15 + 1 / method.coarsening)
    if not isinstance(method, SplitOrChebyshev):
        return Effort(steps, stages=stages)
    terms = _by_polynomials(problem, scales, goal, Chebyshev()).polynomial_terms
    splits = stages < terms
    return Effort(steps, polynomial_terms=jnp.where(splits, 0, terms), stages=splits * stages)
