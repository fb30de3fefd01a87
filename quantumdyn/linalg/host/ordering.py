"""The order in which sparse LU eliminates the unknowns, and what it will cost.

The elements X_jk of a matrix lie on a square grid. If the operators are narrow bands, each equation
links only nearby elements, and nested dissection is then both better and quicker to find than
SuperLU's own orders: the grid is halved again and again, and each cut comes after its two halves.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

# The farthest that an equation may reach on the grid, for nested dissection.
_MOST_REACH = 4
# Seconds, roughly. They only choose between methods: for each unknown of a factorisation, for each
# of its operations, and for each element of the factors in a solve.
_PER_UNKNOWN, _PER_OPERATION, PER_ELEMENT = 1e-6, 4e-10, 2e-9


class Square(NamedTuple):
    """The unknowns are the elements of a square matrix X, row by row."""

    levels: int
    # Whether they are those of Re X + Im X, for which the equations of X_jk and X_kj are coupled.
    is_packed: bool

    def places(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        j, k = np.divmod(indices, self.levels)
        return (np.minimum(j, k), np.maximum(j, k)) if self.is_packed else (j, k)


class Ordering(NamedTuple):
    order: np.ndarray | None  # None leaves it to SuperLU's minimum degree
    seconds: float  # of a real factorisation
    elements: float  # in its factors


def ordering_of(matrix: sparse.csr_array, indices: np.ndarray, square: Square | None) -> Ordering:
    """For the part of a matrix that links these `indices` of its unknowns."""
    size, links = len(indices), matrix.tocoo()
    order = None
    if square is not None:
        first, second = square.places(indices)
        reach = max(np.abs(x[links.row] - x[links.col]).max(initial=1) for x in (first, second))
        if reach <= _MOST_REACH:
            keys = _dissection_keys(square.levels, int(reach))
            order = np.argsort(3 * keys[first] + keys[second], kind="stable")
            width = reach * size / square.levels
    if order is None:
        # The band that a breadth-first order leaves is about as wide as the largest cut.
        pattern = abs(matrix) + abs(matrix).T
        places = np.argsort(reverse_cuthill_mckee(sparse.csr_matrix(pattern), symmetric_mode=True))
        width = np.abs(places[links.row] - places[links.col]).max(initial=1)
    width = float(width)
    operations = min(size * width**2, 60 * width**3)
    elements = matrix.nnz + size * min(width, 100 + width / 2)
    return Ordering(order, size * _PER_UNKNOWN + operations * _PER_OPERATION, elements)


def _dissection_keys(levels: int, thickness: int) -> np.ndarray:
    """A number in base 9 for each level, whose digits say where it lies at each halving.

    A digit is 0 before the cut, 1 behind it and 2 on it. Two of these, one times three, interleave
    the halvings of the two axes.
    """
    level = np.arange(levels)
    keys, start, end = np.zeros(levels, np.int64), np.zeros(levels, int), np.full(levels, levels)
    for _ in range(min((levels // thickness).bit_length(), 18)):
        cut = (start + end - thickness) // 2
        before, behind = level < cut, level >= cut + thickness
        keys = 9 * keys + np.where(before, 0, np.where(behind, 1, 2))
        start, end = np.where(behind, cut + thickness, start), np.where(before, cut, end)
    return keys
