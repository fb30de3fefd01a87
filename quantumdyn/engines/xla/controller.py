"""The walk through time that dense states and chains share: segments, steps and their lengths."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LEAST_GROWTH = 0.2


class Stepper(NamedTuple):
    """What a kind of state does in a segment. Each function takes the segment first."""

    enter: Callable[[Any, Any], Any]  # the progress, made ready for the segment
    unfinished: Callable[[Any, Any], Array]
    step: Callable[[Any, Any], Any]  # the progress after one try, which may have been rejected

    def cross(self, segment: Any, progress: Any) -> Any:
        return lax.while_loop(
            lambda p: self.unfinished(segment, p),
            lambda p: self.step(segment, p),
            self.enter(segment, progress),
        )

    def walk(
        self,
        count: int,
        segment_at: Callable[[Array], Any],
        save: Callable[[Any, Any, Any], Any],
        progress: Any,
        saved: Any,
    ) -> tuple[Any, Any]:
        """Cross `count` segments. After each, `save(segment, progress, saved)` gives `saved`."""

        def one(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            segment = segment_at(index)
            progress = self.cross(segment, carry[0])
            return progress, save(segment, progress, carry[1])

        return lax.fori_loop(np.int32(0), np.int32(count), one, (progress, saved))


def equal_steps(left: Array, longest: Array, slack: float = 0.0) -> Array:
    """How many cover what is `left`, so that the last is not a sliver."""
    return jnp.ceil(left / longest * (1 - slack) if slack else left / longest)


def limited_growth(growth: Array, most: float) -> Array:
    """The factor on the next step's length. NaN shrinks it."""
    return jnp.where(growth > _LEAST_GROWTH, jnp.minimum(growth, most), _LEAST_GROWTH)
