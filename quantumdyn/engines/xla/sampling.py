"""Walk through one signal with no state, in steps that its own time scales and switches set."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...signals import Signal
from ...signals.passage import Limits, Passage, reach
from .problem import at_segment
from .segments import cut_time

# Callers take a few samples of each step, which must not miss a feature.
_TIME_SCALES_IN_A_STEP = 2.0

Tally = TypeVar("Tally")


def sampled(
    signal: Signal,
    ends: Array,
    after: Callable[[Tally, Signal, Array, Array], Tally],
    tally: Tally,
    most_steps: int,
) -> Tally:
    """Apply `after(tally, signal, start, length)` for each step, up to about `most_steps`."""
    segments, (restricted,) = cut_time(ends, [signal])
    span = ends[1] - ends[0]
    limits = Limits(span, ends[1], _TIME_SCALES_IN_A_STEP)

    def step(carry: tuple[Array, Array, Array, Tally]) -> tuple[Array, Array, Array, Tally]:
        count, index, t, tally = carry
        local, end = at_segment(restricted, index), segments.end[index]
        far = jnp.minimum(t + _TIME_SCALES_IN_A_STEP * local.time_scale(t, span), end)
        if local.needs_survey:
            far = reach(local, Passage.first(jnp.zeros_like(t)), t, far, limits).passage.after
        later = after(tally, local, t, far - t)
        tally = jax.tree.map(lambda new, old: jnp.where(far > t, new, old), later, tally)
        return count + 1, index + ~(far < end), far, tally

    def goes_on(carry: tuple[Array, Array, Array, Tally]) -> Array:
        return (carry[1] < len(segments.end)) & (carry[0] < most_steps + len(segments.end))

    return lax.while_loop(goes_on, step, (jnp.int32(0), jnp.int32(0), ends[0], tally))[3]
