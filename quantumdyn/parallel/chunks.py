"""How many points a device computes at once.

Memory bounds a chunk from above. From below it is bounded by what fills the device: fewer points
would take just as long. Between the two, a job goes by the clock, since a chunk cannot be
interrupted and a queue gives only minutes' notice.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..devices.resources import even_chunk

# A CPU gains nothing from larger chunks, and smaller ones keep its cores and the bar moving.
CPU_CHUNK_BYTES = 16 << 20
SHARE_OF_FREE_MEMORY = 0.25
# With less to work on, a device spends its time starting calls and kernels.
_FILLS_A_CPU, _FILLS_A_GPU = 1 << 18, 64 << 20
# The small systems that one core evolves side by side, in its vector registers.
_POINTS_IN_VECTORS = 16
# A job's chunks are sized to take up to the first, and are cut once they take the second.
_SECONDS_AIMED_AT, _SECONDS_TOO_LONG = 10.0, 30.0
# Each size is compiled, so they are few and far apart.
_RATIO_OF_SIZES = 4
# The first points of a grid may be the cheapest by far.
_MOST_GROWTH = 64


class Finished(NamedTuple):
    """A chunk, and who computed it in what time."""

    worker: str
    numbers: np.ndarray  # its places in the flattened grid
    leaves: list[np.ndarray]  # of its values, and last its status
    seconds: float


def points_that_fill(platform: str, bytes_per_point: int) -> int:
    """The fewest points that keep a device busy."""
    return max((_FILLS_A_CPU if platform == "cpu" else _FILLS_A_GPU) // bytes_per_point, 1)


def padded(numbers: np.ndarray, size: int) -> np.ndarray:
    """With the last point repeated, so that every chunk has the compiled shape."""
    return np.pad(numbers, (0, size - len(numbers)), mode="edge")


@dataclasses.dataclass
class Pace:
    """The `size` of a worker's next chunk. It starts at `least`, and follows the times taken."""

    least: int
    most: int

    def __post_init__(self) -> None:
        self.size = self.least

    def record(self, seconds: float, compiling: float, points_left: int) -> None:
        """Choose the next size, now that a chunk of `size` has taken `seconds`.

        The sizes are `least` times a power of four, and `most`. Each new one is compiled, which
        last took `compiling` seconds, so the size stays as it is if little work is left.
        """
        each = max(seconds, 1e-9) / self.size
        wanted = min(_SECONDS_AIMED_AT / each, _MOST_GROWTH * self.size, points_left)
        size = self.least
        while size * _RATIO_OF_SIZES <= wanted:
            size *= _RATIO_OF_SIZES
        size = self.most if wanted >= self.most else size
        pays_for_compiling = points_left * each > 2 * compiling
        if pays_for_compiling and (size > self.size or seconds > _SECONDS_TOO_LONG):
            self.size = size


@dataclasses.dataclass(frozen=True)
class Sizing:
    """What one run asks of its chunks, on whichever device."""

    bytes_per_point: int
    portion: int  # the points in a job's block, or the like for a sweep
    chunk_size: int | None  # the user's
    by_the_clock: bool  # whether sizes follow the measured times, as in a job
    # Whether a GPU may take several portions at once. Not if the user has limited a kill's loss.
    may_join: bool = True

    def pace(self, platform: str, fitting: int) -> Pace:
        """For a device that should take no more than `fitting` points."""
        filling, most = points_that_fill(platform, self.bytes_per_point), self.chunk_size or fitting
        if platform == "cpu" or not self.may_join:
            most = even_chunk(self.portion, most, 1)
        elif self.chunk_size is None:
            most = min(most, max(self.portion, filling))
        least = min(filling, _POINTS_IN_VECTORS) if platform == "cpu" else filling
        is_fixed = self.chunk_size is not None or not self.by_the_clock
        return Pace(most if is_fixed or 2 * least > most else least, most)
