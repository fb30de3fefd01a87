"""A signal's largest value, from samples that its own parameters place."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, is_traced, namespace
from .base import Signal

_MOST_PARAMETERS_TRIED, _EVEN_SAMPLES = 256, 64


def _telling_times(signal: Signal) -> Numbers:
    """Its parameters, which hold its centres and edges, and the times halfway between them."""
    leaves = jax.tree.leaves(signal)
    leaves = [jax.lax.stop_gradient(x) if is_traced(x) else x for x in leaves]
    xp = jnp if is_traced(leaves) else np
    marks = xp.sort(xp.concatenate([np.zeros(1), *(xp.ravel(x).real for x in leaves)]))
    marks = xp.nan_to_num(marks[:: -(-len(marks) // _MOST_PARAMETERS_TRIED)])
    return xp.append(marks, (marks[1:] + marks[:-1]) / 2)


def peak(signal: Signal, during: tuple[Numbers, Numbers] | None = None) -> Array:
    """About its value of the largest magnitude, between two times or at any time."""
    times = _telling_times(signal)
    if during is not None:
        start, end = during
        even = start + (end - start) * (np.arange(_EVEN_SAMPLES) + 0.5) / _EVEN_SAMPLES
        xp = namespace(times, even)
        times = xp.append(xp.clip(times, start, end), even)
    with jax.ensure_compile_time_eval():
        values = jnp.nan_to_num(signal(times))
        return values[jnp.argmax(jnp.abs(values))]


def extremes(signal: Signal) -> Numbers:
    """About the least and the largest value of a real signal. They are on the host if concrete."""
    with jax.ensure_compile_time_eval():
        values: Numbers = jnp.nan_to_num(signal(_telling_times(signal)))
    values = values if is_traced(values) else np.asarray(values, float)
    return namespace(values).stack([values.min(), values.max()])
