"""Unbiased derivatives of means over jump trajectories.

Jump times move erratically with a parameter, so they are held fixed instead. The mean then changes
through each trajectory's state, and through the probability of its record.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .._arrays import all_true
from ..signals import Signal
from ..solvers.marks import refused
from .counting import Record
from .jump_replay import Inputs, Replayed, replayed

_SINGLE = (
    "of the results of jump trajectories, only `expect` has a derivative: a single one jumps "
    "differently when a parameter changes"
)


def _surrogates(inputs: Inputs, trajectories: Replayed) -> dict[Hashable, Array]:
    """Numbers whose derivatives, at fixed records, are unbiased for those of the means."""
    log_weights, measured = trajectories
    combine = jax.vmap(inputs.observables.combine, (0, None), axis_size=len(log_weights))
    samples = combine(measured, inputs.options.times)

    def surrogate(values: Array) -> Array:
        # The mean of the other trajectories is taken off, which lowers the variance for free.
        others = (values.sum(0, keepdims=True) - values) / max(len(values) - 1, 1)
        return (
            values + lax.stop_gradient(values - others) * log_weights.astype(values.dtype)
        ).mean(0)

    return {name: surrogate(x)[..., 0] for name, x in samples.items()}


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
    changes = jax.tree.leaves(tangents[0])
    moving = {i: changes[i] for i, flag in enumerate(jax.tree.leaves(moves)) if flag}
    inputs = _first_order(inputs)
    trajectories, their_change = replayed(inputs, record, moving)
    _, change = jax.jvp(
        lambda some, own: _surrogates(inputs.with_leaves(some), own),
        (inputs.leaves_like(moving), trajectories),
        (moving, their_change),
    )
    # Jumps at a rate of zero never happen, so no record tells what they would do.
    rates, flags = ([*(r for _, r in x.channels), *x.dark_counts] for x in (inputs[0], moves[0]))
    valid = all_true(rate != 0 for rate, flag in zip(rates, flags, strict=True) if flag is True)
    # A record that was cut short would leave a plausible, wrong derivative.
    valid &= (record.counts <= record.times.shape[1]).all()
    change = {
        name: x * jnp.where(valid & jnp.isfinite(means[name]), 1, np.nan).astype(x.dtype)
        for name, x in change.items()
    }
    zero = jnp.zeros((), record.times.dtype)
    anything = sum((x.real.sum() for x in moving.values()), zero)
    return (means, zero), (change, refused(anything, _SINGLE))
