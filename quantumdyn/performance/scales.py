"""The sizes and time scales in a solve's equation, from which its method tells its effort."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engines.xla.controller import BUDGET
from ..engines.xla.loop import initial_planes
from ..engines.xla.problem import Problem
from ..linalg import planes
from ..methods.effort import Effort, Scales, spread
from ..methods.generator import Interval, on_lanes
from ..methods.step import Goal
from ..operators.kernel import Kernel
from ..signals.passage import surveyed_time_scale

_SLICES = 64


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


def scales_of(problem: Problem, lanes: int) -> tuple[Scales, Array]:
    """The scales, and on the same slices a signed matrix element of H, which shows any change."""
    whole, y = problem.generator, initial_planes(problem, lanes)
    slices = max(_SLICES // problem.segment_count, 1) if whole.varying else 1
    spreads = [
        d.bound if d.is_field else spread(d.kernel, y, real=whole.real) for d in whole.drives
    ]
    elements = [_element(d.kernel, y, real=whole.real) for d in whole.drives]

    def of_a_slice(index: Array, number: Array) -> tuple[Array, ...]:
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
        return signed, length, scale, *bounds, *summed(spreads)

    indices = jnp.arange(problem.segment_count, dtype=np.int32)
    over_slices = jax.vmap(of_a_slice, (None, 0))
    numbers = jnp.arange(slices, dtype=problem.tol.dtype)
    signature, *sizes = jax.vmap(over_slices, (0, None))(indices, numbers)
    return Scales._make([*sizes, y, problem.time_count]), signature


def effort_of(problem: Problem, scales: Scales) -> Effort:
    generator, lanes = problem.generator, scales.length.shape[-1]
    per_time = jnp.broadcast_to(BUDGET * problem.tol / generator.span, (lanes,))
    effort = problem.method.effort(generator, scales, Goal(per_time, problem.tol, 0))
    if shapes := [jnp.shape(count) for count in effort if jnp.ndim(count) > 1]:
        raise ValueError(
            f"the `effort` of {type(problem.method).__name__} must give one count for each lane, "
            f"got shape {shapes[0]}. Sum `scales.steps(...)` over its segments, with `.sum(0)`"
        )
    return effort
