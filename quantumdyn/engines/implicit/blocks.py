"""The exact exponential of a constant generator that splits into small blocks.

A symmetry such as the conservation of a photon number's difference gives those. Unlike the other
implicit methods, this one also crosses fast oscillations that never die away.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.linalg import norm

from ...linalg.host.arnoldi import ROUNDING
from ...linalg.host.doubling import crossing_integral, doublings, exponential, products_in
from ...linalg.host.shifted import ShiftedSystems

# Seconds, roughly: for each cubed row of a product of matrices, and for each product.
_PER_CUBE, _PER_PRODUCT = 1e-10, 5e-6
_MOST_ELEMENTS = 1 << 25
# The propagator over one time serves another with ‖ΔtA‖ below this, by a series of second order.
_NEARLY_EQUAL = 1e-6
# The watch sees a step at 2⁴ even times, and before the first of those at halved ones.
_EVEN_HALVINGS, _HALVINGS = 4, 24


@dataclasses.dataclass
class _Propagator:
    length: float
    blocks: dict[int, np.ndarray]  # exp(tA) for the blocks that have been met


class Blocks:
    def __init__(self, matrix: sparse.csr_array) -> None:
        self._systems = ShiftedSystems(matrix, None)
        self._matrix, labels = matrix, self._systems.labels
        self._sizes, self._members = np.bincount(labels), self._systems.members
        order = np.concatenate(self._members)
        self._sorted, self._starts = matrix[order][:, order], np.cumsum(self._sizes) - self._sizes
        self._places = np.argsort(order) - self._starts[labels]  # of each unknown in its block
        self._magnitudes = abs(matrix)
        self._norm = float(self._magnitudes.sum(1).max())
        self._last = _Propagator(np.inf, {})

    def seconds(self, y: np.ndarray, h: float) -> float:
        """Those of a step from this state with a new propagator."""
        sizes = self._sizes[self._systems.blocks_of(y)].astype(float)
        if np.square(sizes).sum() > _MOST_ELEMENTS:
            return np.inf
        each = products_in(h * self._norm) * (_PER_CUBE * sizes**3 + _PER_PRODUCT)
        return float((each + 20 * _PER_PRODUCT).sum())

    def _dense(self, block: int) -> np.ndarray:
        own = slice(self._starts[block], self._starts[block] + self._sizes[block])
        return self._sorted[own, own].toarray()

    def advance(
        self, y: np.ndarray, h: float, look: Callable[[np.ndarray], object]
    ) -> tuple[np.ndarray, float]:
        """The state and its error. If the propagator is new, `look` sees states on the way."""
        if not abs(h - self._last.length) * self._norm < _NEARLY_EQUAL:
            self._last = _Propagator(h, {})
        length, propagators = self._last.length, self._last.blocks
        blocks, largest = self._systems.blocks_of(y).tolist(), np.abs(y)
        if any(block not in propagators for block in blocks):
            earlier = np.zeros((_HALVINGS + 2**_EVEN_HALVINGS, len(y)))
            for block in blocks:
                own = self._members[block]
                propagators[block], earlier[:, own] = _with_states(
                    self._dense(block), length, y[own]
                )
            for state in earlier:
                look(state)
            largest = np.abs(earlier).max(0)
        found = np.zeros_like(y)
        for block in blocks:
            found[self._members[block]] = propagators[block] @ y[self._members[block]]
        moved = (h - length) * (self._matrix @ found)
        found += moved + (h - length) / 2 * (self._matrix @ moved)
        terms = self._magnitudes @ np.maximum(largest, np.abs(found))
        return found, ROUNDING * float(32 + 8 * h * norm(terms, check_finite=False) / norm(y))

    def pull_back(self, adjoint: np.ndarray, h: float) -> np.ndarray:
        """exp(hAᵀ) `adjoint`."""
        found = adjoint.copy()
        for block in self._systems.blocks_of(adjoint):
            own = self._members[block]
            found[own] = adjoint[own] @ exponential(self._dense(block), h)
        return found

    def overlaps(
        self, adjoint: np.ndarray, y: np.ndarray, h: float, rows: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """∫ λ_row(t) y_column(t) dt, from the `adjoint` at the end and `y` at the start."""
        labels, found = self._systems.labels, np.zeros(len(rows))
        has_adjoint, has_state = (np.isin(labels, self._systems.blocks_of(x)) for x in (adjoint, y))
        wanted = np.flatnonzero(has_adjoint[rows] & has_state[columns])
        pairs = labels[rows[wanted]].astype(np.int64) * len(labels) + labels[columns[wanted]]
        for pair in np.unique(pairs):
            first, second = divmod(int(pair), len(labels))
            middle = np.outer(adjoint[self._members[first]], y[self._members[second]])
            integral = crossing_integral(self._dense(first).T, middle, self._dense(second).T, h)
            own = wanted[pairs == pair]
            found[own] = integral[self._places[rows[own]], self._places[columns[own]]]
        return found


def _with_states(matrix: np.ndarray, h: float, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """exp(hA), and the states that the watch is to see."""
    states = np.tile(y, (_HALVINGS + 2**_EVEN_HALVINGS, 1))
    for tau, propagator in doublings(matrix, h, _EVEN_HALVINGS):
        halvings = round(np.log2(h / tau)) - _EVEN_HALVINGS
        if 0 <= halvings <= _HALVINGS:
            states[_HALVINGS - halvings] = propagator @ y
        if halvings == 0:
            for i in range(_HALVINGS + 1, len(states)):
                states[i] = propagator @ states[i - 1]
    return propagator, states
