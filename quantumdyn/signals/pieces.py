"""The stretches of time over which a user's function is surveyed, and is then evaluated."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..scalar.bounds import BoundOptions

# The inner point of a step lies at the golden section, where no symmetry puts a special point.
_INNER = 0.381966


class Piece(NamedTuple):
    """Times from `earliest` to `latest`, and the states in which switches are held there.

    Those up to the rank `crossed` are held as they are at the time `after`, and the others as at
    `before`. Without `crossed`, all are held as at `after`.
    """

    earliest: Array
    latest: Array
    before: Array
    after: Array
    crossed: Array | None = None

    @classmethod
    def between(cls, start: Array, end: Array) -> "Piece":
        """One with no switch in it."""
        inner = start + _INNER * (end - start)
        return cls(jnp.minimum(start, end), jnp.maximum(start, end), inner, inner)

    def earlier_by(self, delay: Array) -> "Piece":
        earliest, latest, before, after = (t - lax.stop_gradient(delay) for t in self[:4])
        return Piece(earliest, latest, before, after, self.crossed)

    def past(self, switches: int) -> "Piece":
        """For a signal whose own switches come after so many others."""
        if self.crossed is None:
            return self
        return self._replace(crossed=self.crossed - np.int32(switches))

    def inside(self, t: Array) -> Array:
        """`t`, which rounding may have put just outside, with its derivatives."""
        return t + lax.stop_gradient(jnp.clip(t, self.earliest, self.latest) - t)


class Look(NamedTuple):
    """A step to survey, forward or backward."""

    start: Array
    end: Array
    options: BoundOptions

    @property
    def times(self) -> list[Array]:
        """Its two ends, and a time inside it."""
        return [self.start, self.end, Piece.between(self.start, self.end).after]
