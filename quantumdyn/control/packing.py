"""Many small arrays as one vector for each dtype.

A loss captures dozens of them. Handing one to a compiled program takes far longer than copying it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from .._arrays import Numbers

# The elements up to which an array is packed.
_LARGEST = 1024


class Packing(NamedTuple):
    """For each packed vector, the places and shapes of its arrays. The other arrays follow."""

    vectors: tuple[tuple[tuple[int, tuple[int, ...]], ...], ...]
    others: tuple[int, ...]

    def unpacked(self, given: Sequence[Array]) -> list[Array]:
        count = len(self.vectors)
        arrays = dict(zip(self.others, given[count:], strict=True))
        for contents, vector in zip(self.vectors, given[:count], strict=True):
            pieces = lax.split(vector, [math.prod(shape) for _, shape in contents])
            for (place, shape), piece in zip(contents, pieces, strict=True):
                arrays[place] = piece.reshape(shape)
        return [arrays[place] for place in range(len(arrays))]


def packed(arrays: Sequence[Numbers]) -> tuple[Packing, list[Numbers]]:
    """The vectors, which are on the host, and then the arrays that are not packed."""
    groups: dict[np.dtype, list[int]] = {}
    others: list[int] = []
    for place, x in enumerate(arrays):
        (groups.setdefault(x.dtype, []) if _is_packed(x) else others).append(place)
    contents = tuple(tuple((i, arrays[i].shape) for i in group) for group in groups.values())
    vectors = [np.concatenate([arrays[i] for i in group], axis=None) for group in groups.values()]
    return Packing(contents, tuple(others)), vectors + [arrays[i] for i in others]


def _is_packed(x: Numbers) -> bool:
    if x.size > _LARGEST or not isinstance(x.dtype, np.dtype) or x.dtype.kind not in "biufc":
        return False
    # An array that was put on certain devices stays there.
    return isinstance(x, np.ndarray) or not (isinstance(x, jax.core.Tracer) or x.committed)
