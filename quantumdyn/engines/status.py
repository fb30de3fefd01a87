"""The status that a run ends with, and what a failure does to its values."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import namespace
from ..errors import Status, has_failed, worse
from ..linalg import planes

Tree = TypeVar("Tree")


def final_status(status: Array, final: Array, error: Array, tol: Array) -> Array:
    """Of each lane, after the time loop. A code that stopped the lane stands, as the cause."""
    finite = jnp.isfinite(planes.sum_over_state(0 * final))
    found = jnp.where(finite, jnp.where(error <= tol, 0, Status.INACCURATE), Status.NOT_FINITE)
    return jnp.where(status != 0, status, found.astype(np.int32))


def status_of_run(status: Array, error: Array, tol: Array) -> Array:
    """Of a run made of several solves, whose merged `status` is given.

    The run's own `error` and watch take the place of theirs, so only a failure or a failed
    rotating-wave approximation carries over.
    """
    xp = namespace(status, error, tol)
    missed = xp.where(error <= tol, 0, Status.INACCURATE).astype(np.int32)
    carries_over = has_failed(status) | (status == Status.FAST_ENVELOPE)
    return worse(xp.where(carries_over, status, 0), missed)


def nan_where_failed(status: Array, tree: Tree) -> Tree:
    """NaN, in values and in their derivatives, for the lanes that failed."""
    factor = jnp.where(has_failed(status), np.nan, 1)
    return jax.tree.map(lambda x: planes.scale(factor.astype(x.dtype), x), tree)
