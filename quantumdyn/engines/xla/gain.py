"""How much a generator that is not Hermitian amplifies the errors already made.

Bounds by norms would grow exponentially even where the motion is bounded. So one more column, a
stand-in for the error itself, is evolved with the state and its growth is measured.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._arrays import scrambled
from ...linalg import planes

# The factor on the measured growth, since the stand-in is only one of the possible errors.
_SAFETY = 3.0


class Amplified(NamedTuple):
    """Sizes relative to each column's initial norm."""

    errors: Array
    norms: Array
    worst: Array  # over time, relative to the state's norm where that has grown


def _unit(y: Array) -> Array:
    return y / jnp.maximum(planes.column_norms(y), jnp.finfo(y.dtype).tiny)[None, None]


def _fresh_error(y: Array) -> Array:
    return _unit(scrambled(y.shape[0] * y.shape[1]).reshape(*y.shape[:2], 1, 1))


def start(initial: Array) -> tuple[Array, Amplified]:
    """The planes with the extra column, and nothing amplified yet."""
    shadow = jnp.broadcast_to(_fresh_error(initial), initial[:, :, :1].shape)
    zero = jnp.zeros_like(initial[0, 0])
    return jnp.concatenate([initial, shadow], axis=2), Amplified(zero, zero + 1, zero[0])


def update(
    y: Array, so_far: Amplified, error: Array, initial_norms: Array
) -> tuple[Array, Amplified]:
    """Account for a step that added the relative `error`."""
    norms = planes.column_norms(y)
    growth, norms = norms[-1:], jnp.where(initial_norms > 0, norms[:-1] / initial_norms, 0)
    carried = so_far.errors * growth
    added = error[None] * jnp.maximum(norms, so_far.norms * jnp.maximum(growth, 1))
    # What underflows is lost, and later gain must show that.
    errors = jnp.maximum(carried + added, jnp.finfo(y.dtype).tiny)
    worst = jnp.maximum(so_far.worst, (errors / jnp.maximum(norms, 1)).max(0))
    fresh = jnp.where(added > 0, added / errors, 0).max(0)
    shadow = planes.scale(1 - fresh, _unit(y[:, :, -1:])) + planes.scale(fresh, _fresh_error(y))
    return y.at[:, :, -1:].set(_unit(shadow)), Amplified(errors, norms, worst)


def total_error(so_far: Amplified, unamplified: Array) -> Array:
    error = unamplified + _SAFETY * jnp.maximum(so_far.worst - unamplified, 0)
    return jnp.where(jnp.isnan(error), jnp.inf, error)
