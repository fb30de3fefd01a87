"""Unbiased derivatives of means over jump trajectories.

Jump times move erratically with a parameter, so they are held fixed instead. The mean then changes
through each trajectory's state, and through the probability of its record.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .._arrays import all_true
from ..linalg import planes
from ..methods.base import select
from ..operators.kernel import with_lane
from ..signals import Signal
from .arguments import Observables, Options
from .dissipation import Model
from .jump_loop import Record, after_jumps, squared_norm
from .marks import covered, refused
from .prepare import prepare
from .primitive import solve
from .problem import Observable, replace

_SAVE, _NOTHING = -1, -2
_SINGLE = (
    "of the results of `mcsolve`, only `expect` has a derivative: a single trajectory jumps "
    "differently when a parameter changes"
)


class Inputs(NamedTuple):
    model: Model
    initial: Array  # normalised planes without lanes
    observables: Observables
    options: Options


def _replayed(inputs: Inputs, record: Record) -> dict[Any, Array]:
    """Numbers whose derivatives, at fixed records, are unbiased for those of the means."""
    model, initial, observables, options = inputs
    times, (count, most) = options.times, record.times.shape
    happened = record.channels >= 0
    moments = jnp.hstack(
        [jnp.tile(times, (count, 1)), jnp.where(happened, record.times, times[-1])]
    )
    kinds = jnp.where(happened, record.channels, _NOTHING)
    kinds = jnp.hstack([jnp.full((count, len(times)), _SAVE, np.int32), kinds])
    order = jnp.argsort(moments, axis=1, stable=True)
    moments, kinds = (jnp.take_along_axis(x, order, 1) for x in (moments, kinds))
    measured = with_lane([Observable(a._kernel, a.hermitian) for _, a in observables.terms])
    equation = model.between_jumps(jnp.int32(0))

    @covered
    def drift(y: Array, start: Array, end: Array) -> Array:
        stretch = replace(options, times=jnp.stack([start, end]), save_states=False)
        return solve(prepare(equation, y, (), stretch))[0].final

    def happen(y: Array, start: Array, end: Array, kind: Array) -> tuple[Array, Array]:
        y = drifted = jax.vmap(drift, (-1, 0, 0), -1)(y, start, end)
        weight = jnp.ones_like(end)
        for k, (rate, acted) in enumerate(after_jumps(model.jumps, drifted, end)):
            y, weight = select(kind == k, (acted, rate), (y, weight))
        norm = squared_norm(y)
        return planes.scale(lax.rsqrt(norm), y), jnp.log(weight * norm)

    @jax.checkpoint
    def event(carry: tuple[Array, ...], now: tuple[Array, Array]) -> tuple[Any, Any]:
        (y, start, log_weight), (end, kind) = carry, now
        idle = (kind == _NOTHING).all()
        y, gain = lax.cond(idle, lambda y, t, *_: (y, 0 * t), happen, y, start, end, kind)
        log_weight += gain
        return (y, end, log_weight), (log_weight, [o.measure(y) for o in measured])

    y, zero = jnp.broadcast_to(initial[..., None], (*initial.shape, count)), jnp.zeros(count)
    _, seen = lax.scan(event, (y, zero + times[0], zero), (moments.T, kinds.T))
    saves = jnp.argsort(order, axis=1)[:, : len(times)]
    log_weights, by_term = jax.vmap(
        lambda seen, saves: jax.tree.map(lambda x: x[saves], seen), (-1, 0)
    )(seen, saves)
    samples = jax.vmap(observables.combine, (0, None))(by_term, times)

    def surrogate(values: Array) -> Array:
        # The mean of the other trajectories is taken off, which lowers the variance for free.
        others = (values.sum(0, keepdims=True) - values) / max(count - 1, 1)
        return (
            values + lax.stop_gradient(values - others) * log_weights.astype(values.dtype)
        ).mean(0)

    # A record that was cut short would leave a plausible, wrong derivative.
    whole = jnp.where((record.counts <= most).all(), 1, np.nan)
    return {name: surrogate(x[..., 0]) * whole.astype(x.dtype) for name, x in samples.items()}


@jax.custom_jvp
def _first_order(tree: Any) -> Any:
    return tree


@_first_order.defjvp
def _refuse_second_order(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "`mcsolve` has first derivatives only, since higher ones would be biased. Use `mesolve`"
    )


@jax.custom_jvp
def slopes(inputs: Inputs, record: Record, means: dict[Any, Array]) -> tuple[Any, Array]:
    """`means` with their derivatives, and a zero to add to whatever must have none."""
    return means, jnp.zeros((), inputs.initial.dtype)


@functools.partial(slopes.defjvp, symbolic_zeros=True)
def _slopes_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    inputs, record, means = primals
    moves = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents[0])
    jumps = moves.model.jumps
    signals = [s for a, _ in jumps for s, _ in a._terms] + [
        r for _, r in jumps if isinstance(r, Signal)
    ]
    if moves.options.times or any(jax.tree.leaves(signals)):
        raise ValueError(
            "`mcsolve` has no unbiased derivative by `times`, or by a signal in `jumps` or "
            "`rates`. Use `mesolve`"
        )
    (leaves, structure), changes = jax.tree.flatten(inputs), jax.tree.leaves(tangents[0])
    moving = {i: changes[i] for i, flag in enumerate(jax.tree.leaves(moves)) if flag}

    def of_moving(some: dict[int, Array]) -> Any:
        merged = [some.get(i, x) for i, x in enumerate(leaves)]
        return _replayed(jax.tree.unflatten(structure, merged), record)

    leaves = _first_order(leaves)
    _, change = jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))
    # Jumps at a rate of zero never happen, so no record tells what they would do.
    pairs = zip(inputs.model.jumps, jumps, strict=True)
    valid = all_true(rate != 0 for (_, rate), (_, flag) in pairs if flag is True)
    change = {
        name: x * jnp.where(valid & jnp.isfinite(means[name]), 1, np.nan).astype(x.dtype)
        for name, x in change.items()
    }
    zero = jnp.zeros((), inputs.initial.dtype)
    anything = sum((x.real.sum() for x in moving.values()), zero)
    return (means, zero), (change, refused(anything, _SINGLE))
