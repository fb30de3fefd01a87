"""Judge a step by the faint part of a state, relative to that part's own size.

The error that a weak drive leaves is as weak as the drive, so it passes any absolute test, however
poorly the step resolves the drive.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._precision import roundoff
from ..linalg import planes
from .generator import Generator, Interval
from .step import Goal

# The relative error that a step may add to a faint part, in units of `tol`. The estimates run a
# hundred times too high for a smooth drive.
_ALLOWED = 100.0


def faint_norms(change: Array, before: Array, after: Array) -> tuple[Array, Array]:
    """The norms of a `change` and of the state around a step, outside each column's full level."""
    squares = jnp.square(before).sum(1, keepdims=True)
    is_faint = squares < 0.5 * planes.column_products(before, before)[None, None]
    missed, *sizes = (
        planes.column_norms(jnp.where(is_faint, x, 0)) for x in (change, before, after)
    )
    return missed.max(0), (sizes[0] + sizes[1]).max(0)


def faint_ratio(
    generator: Generator, interval: Interval, goal: Goal, error: Array, size: Array, turn: Array
) -> Array:
    """A step's `error` in a faint part of this `size`, over what is allowed. Zero in other lanes.

    A step that turns the state and the drives by less than `turn` will do in any case. Where a
    drive sets in as a power of t, or is lost in its own rounding, no shorter one would do better.
    """
    assert goal.faint is not None
    rate = generator.constant_norm(interval.t) + 1 / generator.time_scale(interval.t)
    excess = (jnp.abs(interval.h) * rate + goal.surveyed_turn) / turn
    allowed = (_ALLOWED * goal.tol + 64 * roundoff()) * size + roundoff() ** 1.5
    return lax.stop_gradient(jnp.where(goal.faint, jnp.minimum(error / allowed, excess**8), 0))
