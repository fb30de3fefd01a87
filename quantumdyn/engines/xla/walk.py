"""The walk through time that dense states and matrix product states share.

Time is cut into *segments* at every save time and at every edge of a signal. The outer loop counts
the segments, and the inner one takes steps until every lane has crossed the current one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from jax import Array, lax

Local = TypeVar("Local")  # the problem within one segment
Progress = TypeVar("Progress")  # all that changes from step to step
Saved = TypeVar("Saved")  # what changes only at the end of a segment


@dataclass(frozen=True)
class Stepper(Generic[Local, Progress]):
    """What a kind of state does in a segment."""

    enter: Callable[[Local, Progress], Progress]  # the progress, made ready for the segment
    unfinished: Callable[[Local, Progress], Array]
    step: Callable[[Local, Progress], Progress]  # after one attempt, which may have been rejected

    def cross(self, local: Local, progress: Progress) -> Progress:
        """The progress at the end of one segment."""
        return lax.while_loop(
            lambda own: self.unfinished(local, own),
            lambda own: self.step(local, own),
            self.enter(local, progress),
        )

    def walk(
        self,
        count: int,
        segment_at: Callable[[Array], Local],
        save: Callable[[Local, Progress, Saved], Saved],
        progress: Progress,
        saved: Saved,
    ) -> tuple[Progress, Saved]:
        """Cross `count` segments, and `save` after each."""

        def one(index: Array, carry: tuple[Progress, Saved]) -> tuple[Progress, Saved]:
            local = segment_at(index)
            progress = self.cross(local, carry[0])
            return progress, save(local, progress, carry[1])

        return lax.fori_loop(np.int32(0), np.int32(count), one, (progress, saved))
