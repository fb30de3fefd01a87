"""The standard error of a mean over jump trajectories, where the sample cannot show all of it.

The variance of a sample knows only the events that it holds. If a channel was due m more times
than it fired, each would have moved the mean by Δ/N, so m (Δ/N)² is added. And once jumps have
changed an observable, a few in N trajectories could differ from all that were drawn, as the last
ones to decay do. That sets a floor of about Δ/N.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..operators import structure
from ..operators.driven import TimeOperator
from .ensembles import standard_error

# From this many jumps in a channel, the sample speaks for it.
_ENOUGH_JUMPS = 10
# The floor, in units of Δ/N. Two such errors reach the "rule of three" for an event never seen.
_FLOOR = 1.5


class Channels(NamedTuple):
    """`(times, channels)` numbers of jumps up to each time, in all trajectories together."""

    due: Array  # from the rates, leaving out jumps that would not change the state
    made: Array


def jump_stderr(
    samples: Array, observable: TimeOperator, kicks: list[Array], times: Array, channels: Channels
) -> Array:
    """The standard error of a mean, widened for jumps that were due but not drawn.

    `samples` is `(ntraj, times)`, and `kicks` has the most that a jump changed each term by.
    """
    kick = width = jnp.zeros_like(times)
    for (signal, a), own in zip(observable._terms, kicks, strict=True):
        size = jnp.ones_like(times) if signal is None else jnp.abs(signal(times))
        kick += size * own
        width += size * 2 * structure.centred(a._kernel)[0].bound()

    due, made = channels
    missing = jnp.where(made < _ENOUGH_JUMPS, jnp.maximum(due - made, 0), 0)
    # Δ is the largest change seen. For a channel that never fired it is the observable's range.
    seen = jnp.maximum(kick, jnp.abs(samples - samples.mean(0, keepdims=True)).max(0))
    change = jnp.where(made[-1:] > 0, seen[:, None], width[:, None])
    unseen = jnp.sqrt((missing * change**2).sum(1)) / len(samples)
    floor = jnp.where((made > 0).any(1), _FLOOR * kick / len(samples), 0)
    return jnp.maximum(jnp.hypot(standard_error(samples), unseen), floor)
