"""What the watch has seen: its readings, the status that they give, and the message."""

import math
from typing import Literal, NamedTuple

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import namespace
from ..errors import Status, worse

# The share of a state that may be at the exits of a ladder. docs/limits.md gives the errors
# that it allows.
TOP_SHARE = 1e-3
# A suggested size aims for this share, if the tail falls as slowly as a thermal state's.
_AIMED_SHARE = 3e-5
_MOST_GROWTH = 4

Name = Literal["top_level", "position_edge", "momentum_edge", "unresolved", "reflected"]

_WRAPS = "where the state wraps around; `edge_limit` is {limit:.1e}"
_MESSAGES: dict[Name, str] = {
    "top_level": (
        "a share of {reading:.1e} reached the top of the {levels} levels of {place}, more than "
        "{limit:.0e}, so the values are those of the cut model. Try {suggested} levels, or mark a "
        "cut that is meant with `qd.exact_cut`."
    ),
    "position_edge": (
        f"a probability of {{reading:.1e}} reached the ends of the grid, {_WRAPS}. Make the grid "
        "longer, add a `qd.grid.absorber`, or list the axis as `periodic` if it is."
    ),
    "momentum_edge": (
        f"a probability of {{reading:.1e}} reached the grid's highest momenta, {_WRAPS}. Use more "
        "points, for a finer spacing."
    ),
    "unresolved": (
        "the grid does not resolve the potential where the state is: what lies between the points "
        "would change the state by about {reading:.1e}, more than {limit:.0e}. Use more points, "
        "for a finer spacing, and round off any step over a few of them."
    ),
    "reflected": (
        "the absorber reflected or let through a probability of about {reading:.1e}, more than "
        "{limit:.0e}. Make its `width` five wavelengths or more, on a longer grid if need be, and "
        "its `strength` two or three times the kinetic energy."
    ),
}


class Gauge(NamedTuple):
    """One thing that is watched."""

    name: Name
    limit: float
    # For a ladder: its size, and where it is in words.
    levels: int = 0
    place: str = ""

    @property
    def adds_up(self) -> bool:
        """Whether it reads a rate, to be integrated over time. Of the others the peak counts."""
        return self.name in ("unresolved", "reflected")

    def message(self, reading: float) -> str:
        suggested = suggested_levels(self.levels, reading) if self.levels else 0
        return _MESSAGES[self.name].format(reading=reading, suggested=suggested, **self._asdict())


def suggested_levels(levels: int, share: float) -> int:
    growth = math.log(_AIMED_SHARE) / math.log(min(share, 0.5))
    return math.ceil(levels * min(growth, _MOST_GROWTH))


class Seen(eqx.Module):
    """The `(..., gauges)` readings of a watch. Leading axes are those of a batch."""

    readings: Array
    gauges: tuple[Gauge, ...] = eqx.field(static=True)

    def judged(self, status: ArrayLike = 0) -> Array:
        """`status`, or if worse `TRUNCATED` for a ladder and `INACCURATE` for a grid."""
        codes = [Status.TRUNCATED if g.levels else Status.INACCURATE for g in self.gauges]
        xp = namespace(self.readings)
        found = xp.where(self._exceeded, self._along_gauges(codes, np.int32), 0)
        return worse(status, found.max(-1))

    def merged(self, other: "Seen | None") -> "Seen":
        """The higher of each reading, from two looks of one watch."""
        if other is None:
            return self
        return Seen(namespace(self, other).maximum(self.readings, other.readings), self.gauges)

    def peak(self) -> "Seen":
        """The highest of each reading over the leading axes."""
        return Seen(self.readings.reshape(-1, len(self.gauges)).max(0), self.gauges)

    @property
    def stats(self) -> dict[str, Array]:
        """The highest reading under each name, for a result's `stats`."""
        names = np.array([gauge.name for gauge in self.gauges])
        return {str(x): self.readings[..., names == x].max(-1) for x in dict.fromkeys(names)}

    def faults(self, members: np.ndarray) -> list[str]:
        """A sentence with the cure, for each limit that the chosen `members` of a batch passed."""
        readings = np.broadcast_to(self.readings, (*members.shape, len(self.gauges)))[members]
        peaks = np.nan_to_num(readings).max(0)
        return [g.message(x) for g, x in zip(self.gauges, peaks, strict=True) if x > g.limit]

    @property
    def _exceeded(self) -> Array:
        limits = [gauge.limit for gauge in self.gauges]
        return self.readings > self._along_gauges(limits, self.readings.dtype)

    def _along_gauges(
        self, values: list[float] | list[Status], dtype: np.dtype | type
    ) -> np.ndarray:
        return np.array(values, dtype).reshape((1,) * (self.readings.ndim - 1) + (-1,))
