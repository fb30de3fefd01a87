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
from ..engines.xla.primitive import solve
from ..engines.xla.problem import replace
from ..methods import Taylor
from ..methods.step import select
from ..operators.kernel import with_lane
from ..signals import Signal
from ..solvers.arguments import Observables, Options
from ..solvers.marks import covered, refused
from ..solvers.prepare import prepare
from .conditioned import Starts
from .counting import Counting, Record

_SAVE, _NOTHING = -1, -2
_SINGLE = (
    "of the results of jump trajectories, only `expect` has a derivative: a single one jumps "
    "differently when a parameter changes"
)


class Inputs(NamedTuple):
    counting: Counting
    starts: Starts
    observables: Observables
    options: Options


def _replayed(inputs: Inputs, record: Record) -> dict[Any, Array]:
    """Numbers whose derivatives, at fixed records, are unbiased for those of the means."""
    counting, starts, observables, options = inputs
    form, times, (count, most) = counting.form, options.times, record.times.shape
    happened = record.channels >= 0
    moments = jnp.hstack(
        [jnp.tile(times, (count, 1)), jnp.where(happened, record.times, times[-1])]
    )
    kinds = jnp.where(happened, record.channels, _NOTHING)
    kinds = jnp.hstack([jnp.full((count, len(times)), _SAVE, np.int32), kinds])
    order = jnp.argsort(moments, axis=1, stable=True)
    moments, kinds = (jnp.take_along_axis(x, order, 1) for x in (moments, kinds))
    measured = with_lane(form.measured(observables))
    equation = counting.equation(jnp.int32(0))

    @covered
    def drift(y: Array, start: Array, end: Array) -> Array:
        stretch = replace(
            options, times=jnp.stack([start, end]), save_states=False, method=Taylor()
        )
        return solve(prepare(equation, y, (), stretch))[0].final

    def happen(y: Array, start: Array, end: Array, kind: Array) -> tuple[Array, Array]:
        y = drifted = jax.vmap(drift, (-1, 0, 0), -1)(y, start, end)
        weight = jnp.ones_like(end)
        for k, (rate, acted) in enumerate(counting.after_jumps(drifted, end)):
            y, weight = select(kind == k, (acted, rate), (y, weight))
        left = form.weight(y)
        return form.normalised(y, left), jnp.log(weight * left)

    @jax.checkpoint
    def event(carry: tuple[Array, ...], now: tuple[Array, Array]) -> tuple[Any, Any]:
        (y, start, log_weight), (end, kind) = carry, now
        idle = (kind == _NOTHING).all()
        y, gain = lax.cond(idle, lambda y, t, *_: (y, 0 * t), happen, y, start, end, kind)
        log_weight += gain
        return (y, end, log_weight), (log_weight, [o.measure(y) for o in measured])

    y, zero = form.in_lanes(starts.states, record.starts), jnp.zeros(count)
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
        "jump trajectories have first derivatives only, since higher ones would be biased. "
        "Use `mesolve`"
    )


@jax.custom_jvp
def slopes(inputs: Inputs, record: Record, means: dict[Any, Array]) -> tuple[Any, Array]:
    """`means` with their derivatives, and a zero to add to whatever must have none."""
    return means, jnp.zeros((), record.times.dtype)


@functools.partial(slopes.defjvp, symbolic_zeros=True)
def _slopes_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    inputs, record, means = primals
    moves = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents[0])
    jumps = moves.counting.channels
    signals = [s for a, _ in jumps for s, _ in a._terms] + [
        r for _, r in jumps if isinstance(r, Signal)
    ]
    if moves.options.times or any(jax.tree.leaves(signals)):
        raise ValueError(
            "jump trajectories have no unbiased derivative by `times`, or by a signal in a jump "
            "that is counted or in its rate. Use `mesolve`"
        )
    if inputs.starts.shares is not None and moves.starts.states:
        raise ValueError(
            "`mcsolve` has no derivative by a density matrix that it starts from. Use `mesolve` or "
            "`jsmesolve`"
        )
    (leaves, structure), changes = jax.tree.flatten(inputs), jax.tree.leaves(tangents[0])
    moving = {i: changes[i] for i, flag in enumerate(jax.tree.leaves(moves)) if flag}

    def of_moving(some: dict[int, Array]) -> Any:
        merged = [some.get(i, x) for i, x in enumerate(leaves)]
        return _replayed(jax.tree.unflatten(structure, merged), record)

    leaves = _first_order(leaves)
    _, change = jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))
    # Jumps at a rate of zero never happen, so no record tells what they would do.
    rates, flags = ([*(r for _, r in x.channels), *x.dark_counts] for x in (inputs[0], moves[0]))
    valid = all_true(rate != 0 for rate, flag in zip(rates, flags, strict=True) if flag is True)
    change = {
        name: x * jnp.where(valid & jnp.isfinite(means[name]), 1, np.nan).astype(x.dtype)
        for name, x in change.items()
    }
    zero = jnp.zeros((), record.times.dtype)
    anything = sum((x.real.sum() for x in moving.values()), zero)
    return (means, zero), (change, refused(anything, _SINGLE))
