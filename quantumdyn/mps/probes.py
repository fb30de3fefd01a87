"""A generic change of all that is differentiated, on which reverse mode tests the cuts.

H changes only by the coefficients that were written. A change of every element would entangle
sites that the derivative leaves alone.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, scrambled
from ..operators.coefficients import as_written
from ..operators.constant import Operator
from ..operators.driven import TimeOperator
from .task import Task
from .terms import Terms, local_part


def _generic_like(x: Array) -> Array:
    """Numbers from 1/2 to 3/2."""
    draws = scrambled(x.size)
    return (1 + jnp.tanh(draws) / 2).reshape(x.shape).astype(x.dtype)


def traced_terms(H: TimeOperator, dims: tuple[int, ...]) -> tuple[Terms, ...]:
    """For each signal of H, the terms that hold traced numbers, with generic ones in their place.

    Call this before H passes a `jit`.
    """

    def replaced(x: Numbers) -> Numbers:
        # It stays traced, so that it is expanded as the terms of H are.
        is_number = is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact)
        return 0 * x + _generic_like(jnp.asarray(x)) if is_number else x

    written = jax.tree.map(replaced, as_written([A._kernel for _, A in H._terms]))
    nothing = Terms(None, None, None, np.False_)
    return tuple(
        nothing if part is None else local_part(Operator(part), dims) for part in written.parts()
    )


def generic_change(task: Task) -> Task:
    """Each array changes by about its own size, so that units do not matter."""
    task = lax.stop_gradient(task)
    assert task.probe is not None
    span = jnp.where(task.span > 0, task.span, 1)

    def relative(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        size = jnp.abs(x).max(initial=0)
        return _generic_like(x) * jnp.where(size > 0, size, 1).astype(x.dtype)

    present, probed = (
        jnp.abs(x).max((1, 2, 3), keepdims=True) for x in (task.bonds.matrices, task.probe)
    )
    weights = jnp.maximum(present, 1 / span) / jnp.where(probed > 0, probed, 1)
    change = jax.tree.map(relative, task)
    change = eqx.tree_at(
        lambda own: own.bonds.matrices, change, weights.astype(task.probe.dtype) * task.probe
    )
    exists = np.arange(max(task.bonds.dims)) < np.array(task.bonds.dims)[:, None]
    return dataclasses.replace(
        change, initial=jnp.where(exists[:, None, :, None], change.initial, 0)
    )
