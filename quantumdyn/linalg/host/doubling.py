"""The exponential of a dense matrix by scaling and squaring, with all the times on the way.

The diagonal is also carried less one. Where it is close to one, that keeps the digits of a slow
motion beside a fast one. Where it has decayed, the plain form keeps those of what is left.
"""

import collections
import math
from collections.abc import Iterator

import numpy as np

# With ‖τA‖ ≤ 1/8, the next term of the series is below rounding.
_SHORTEST, _DEGREE = 0.125, 10
# Products of smaller elements would be subnormal numbers, which are slow.
_NEGLIGIBLE = 1e-150


def halvings_of(size: float) -> int:
    """How often a step with ‖tA‖ = `size` is halved."""
    return max(math.ceil(math.log2(max(size, _SHORTEST) / _SHORTEST)), 0)


def products_in(size: float) -> int:
    return _DEGREE + halvings_of(size)


def doublings(matrix: np.ndarray, t: float, least: int = 0) -> Iterator[tuple[float, np.ndarray]]:
    """Pairs of τ and exp(τA) for τ = ..., t/4, t/2, t, with at `least` this many doublings.

    `matrix` may be a stack, and must be finite.
    """
    count = max(halvings_of(t * np.abs(matrix).sum(-1).max()), least)
    tau = math.ldexp(t, -count)
    scaled = tau * matrix
    whole = scaled / _DEGREE
    for m in range(_DEGREE - 1, 0, -1):
        whole = (scaled + scaled @ whole) / m
    less_one = _diagonal(whole).copy()
    _diagonal(whole)[:] = diagonal = 1 + less_one
    yield tau, whole
    for _ in range(count):
        rest = np.where(abs(whole) < _NEGLIGIBLE, 0, whole)
        _diagonal(rest)[:] = 0
        whole = rest @ rest
        returned = _diagonal(whole).copy()
        whole += rest * (diagonal[..., None] + diagonal[..., None, :])
        less_one, diagonal = less_one * (2 + less_one) + returned, diagonal**2 + returned
        is_near_one = abs(less_one) < 0.5
        diagonal = np.where(is_near_one, 1 + less_one, diagonal)
        less_one = np.where(is_near_one, less_one, diagonal - 1)
        _diagonal(whole)[:] = diagonal
        tau *= 2
        yield tau, whole


def _diagonal(matrix: np.ndarray) -> np.ndarray:
    """A view that can be written to."""
    return np.einsum("...ii->...i", matrix)


def exponential(matrix: np.ndarray, t: float) -> np.ndarray:
    """exp(tA)."""
    return collections.deque(doublings(matrix, t), maxlen=1)[0][1]


def crossing_integral(
    left: np.ndarray, middle: np.ndarray, right: np.ndarray, t: float
) -> np.ndarray:
    """∫₀ᵗ exp((t - s) · left) · middle · exp(s · right) ds.

    It is the corner of the exponential of the block matrix [[left, middle], [0, right]].
    """
    size = np.abs(middle).max() * t * len(right)
    if size == 0:
        return np.zeros_like(middle)
    whole = np.block([[left, middle / size], [np.zeros_like(middle.T), right]])
    return size * exponential(whole, t)[: len(left), len(left) :]
