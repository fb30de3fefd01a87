"""The slopes of a step by its generator, from the pieces of the state y and of its adjoint λ.

The slope by an element of A is ∫ λ_row(t) y_column(t) dt. The pieces of λ run backward from the end
of the step, so the integral is taken over each interval in which both keep their piece.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.ctypeslib import as_array
from numpy.polynomial.legendre import leggauss

from ...linalg.host.doubling import crossing_integral
from .call import POWERS, Call
from .krylov import Window
from .motion import Motion
from .radau import STAGES, Collocation
from .stepper import Piece

# Exact for the product of two polynomials of a step with that of a signal.
_NODES, _WEIGHTS = (x / 2 for x in leggauss(STAGES + POWERS // 2))
# The elements that are gathered at once, which bounds the memory.
_AT_ONCE = 1 << 14
_SLACK = 1e-9  # well above the rounding of the sum of the pieces' lengths


class Elements(NamedTuple):
    """Those of all the matrices M_j, one after the other."""

    starts: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class Slopes:
    """Adds to the `moments` and the `slopes` of a call, for the matrices that it wants."""

    def __init__(self, elements: Elements, motion: Motion, call: Call) -> None:
        count, self._motion = len(elements.starts) - 1, motion
        self._moments = as_array(call.moments, (count, POWERS))
        self._slopes = as_array(call.slopes, elements.values.shape)
        owners = np.repeat(np.arange(count), np.diff(elements.starts))
        self._wanted = np.flatnonzero(as_array(call.is_wanted, (count,))[owners])
        self._owners = owners[self._wanted]
        self.rows, self.columns, self._values = (x[self._wanted] for x in elements[1:])

    def add_constant(self, integrals: np.ndarray) -> None:
        """From those of whole steps, under a constant generator."""
        self._slopes[self._wanted] += self._motion.powers[self._owners, 0] * integrals
        means = self._sums(integrals) / self._motion.duration
        self._moments += means[:, None] / np.arange(1, POWERS + 1)

    def add_nodes(self, times: np.ndarray, weighted_adjoint: np.ndarray, y: np.ndarray) -> None:
        """From what `at_gauss_nodes` gives."""
        products = weighted_adjoint[self.rows] * y[self.columns]
        coefficients = self._motion.coefficients(times)[self._owners]
        self._slopes[self._wanted] += np.einsum("ek,ek->e", coefficients, products)
        h = self._motion.duration
        for t, own in zip(times, products.T, strict=True):
            self._moments += np.outer(self._sums(own) / h, (t / h) ** np.arange(POWERS))

    def _sums(self, by_element: np.ndarray) -> np.ndarray:
        """Σ M_j[row, column] · by_element, for each j."""
        return np.bincount(self._owners, self._values * by_element, len(self._moments))


class _Interval(NamedTuple):
    start: float
    length: float
    state: Piece
    in_state: float  # the time of that piece at the start of the interval
    adjoint: Piece
    in_adjoint: float  # and of that piece at its end


def _intervals(states: Sequence[Piece], adjoints: Sequence[Piece], h: float) -> Iterator[_Interval]:
    """From the two ends to the middle, since the short pieces at either end need their digits."""
    forward, backward = (np.cumsum([0, *(x.length for x in own)]) for own in (states, adjoints))
    for is_late, near, far in ((False, forward, backward), (True, backward, forward)):
        cuts = np.unique(np.concatenate([near, h - far, [h / 2]]).clip(0, h / 2))
        for begin, end in zip(cuts[:-1].tolist(), cuts[1:].tolist(), strict=True):
            middle = (begin + end) / 2
            if middle > near[-1] or h - middle > far[-1] + _SLACK * h:
                continue  # One of the two has decayed to nothing.
            i = min(np.searchsorted(near, middle, "right"), len(near) - 1) - 1
            j = min(np.searchsorted(far, h - middle, "right"), len(far) - 1) - 1
            own, other = begin - near[i], max(h - end - far[j], 0.0)
            if is_late:
                yield _Interval(h - end, end - begin, states[j], other, adjoints[i], own)
            else:
                yield _Interval(begin, end - begin, states[i], own, adjoints[j], other)


def of_windows(
    states: Sequence[Piece],
    adjoints: Sequence[Piece],
    h: float,
    rows: np.ndarray,
    columns: np.ndarray,
) -> np.ndarray:
    """The integral for each of these elements, in closed form."""
    middles: dict[tuple[int, int], tuple[Window, Window, np.ndarray]] = {}
    for _, length, y, in_state, adjoint, in_adjoint in _intervals(states, adjoints, h):
        assert isinstance(y, Window) and isinstance(adjoint, Window)
        outer = np.outer(adjoint.coordinates_at(in_adjoint), y.coordinates_at(in_state))
        middle = crossing_integral(adjoint.generator, outer, y.generator.T, length)
        _, _, earlier = middles.get((id(y), id(adjoint)), (y, adjoint, 0.0))
        middles[id(y), id(adjoint)] = y, adjoint, earlier + middle
    found = np.zeros(len(rows))
    for y, adjoint, middle in middles.values():
        left, right = adjoint.basis.T @ middle, y.basis.T.copy()
        for first in range(0, len(rows), _AT_ONCE):
            own = slice(first, first + _AT_ONCE)
            found[own] += np.einsum("ek,ek->e", left[rows[own]], right[columns[own]])
    return found


def at_gauss_nodes(
    states: Sequence[Piece], adjoints: Sequence[Piece], h: float
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each interval: the times of the nodes, λ times their weights, and y. Nodes come last."""
    for start, length, y, in_state, adjoint, in_adjoint in _intervals(states, adjoints, h):
        assert isinstance(y, Collocation) and isinstance(adjoint, Collocation)
        since, until = length * (0.5 + _NODES), length * (0.5 - _NODES)
        weighted = adjoint.at_times(in_adjoint + until).T * (length * _WEIGHTS)
        yield start + since, np.ascontiguousarray(weighted), y.at_times(in_state + since).T.copy()
