"""Give each eigenstate of a coupled system the label of one bare product state.

The largest overlap alone could give two states one label, so labels are an optimal assignment. With
many photons a dressed state has little in common with its bare one. So along the largest oscillator
each *branch* is followed upward, and the state with one more photon is sought as the one most like
a† times the state below (Shillito et al., Phys. Rev. Applied 18, 034031 (2022)).

This runs on NumPy's arrays and on JAX's, and has no derivative.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from .._arrays import Numbers, namespace, numpy_rules
from .._precision import roundoff
from ..linalg import either

# A label is ambiguous unless its state matches this many times better than any other.
_CLEAR_LEAD = 2


class Labelled(NamedTuple):
    """Eigenpairs in the order of their bare states."""

    values: Numbers
    vectors: Numbers
    is_ambiguous: Numbers


def degenerate_within(values: Numbers) -> Numbers:
    """The gap up to which rounding cannot tell these eigenvalues apart, in their own precision.

    Double precision can afford a wide margin. In single precision that would hide real couplings.
    """
    share = max(32 * math.sqrt(len(values)) * np.finfo(float).eps, 2 * np.finfo(values.dtype).eps)
    return float(share) * abs(values).max()


@dataclasses.dataclass(frozen=True)
class Labelling:
    """For a space with these `dims`, whose branches run along the factor `oscillator`, if any."""

    dims: tuple[int, ...]
    oscillator: int | None

    @property
    def layers(self) -> np.ndarray:
        """`(photons, branches)`: the numbers of the bare states."""
        numbers = np.arange(math.prod(self.dims)).reshape(self.dims)
        if self.oscillator is None:
            return numbers.reshape(1, -1)
        return np.moveaxis(numbers, self.oscillator, 0).reshape(self.dims[self.oscillator], -1)

    def raised(self, kets: Numbers) -> Numbers:
        """a† on columns."""
        assert self.oscillator is not None
        levels = self.dims[self.oscillator]
        split = kets.reshape(math.prod(self.dims[: self.oscillator]), levels, -1)
        shifted = namespace(kets).roll(split, 1, 1) * np.sqrt(np.arange(levels))[:, None]
        return shifted.reshape(kets.shape)

    @numpy_rules()
    def __call__(self, matrix: Numbers) -> Labelled:
        xp, layers = namespace(matrix), self.layers
        # LAPACK would raise on a NaN. The caller reports it.
        values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0))
        vectors = _as_bare_as_possible(values, vectors)
        numbers = np.arange(len(values))

        def chosen(weights: Numbers, is_taken: Numbers) -> tuple[Numbers, Numbers, Numbers]:
            """From `(branches, states)` weights: each branch's state, all taken, and doubts."""
            picks = _assignment(xp.where(is_taken, -len(weights), weights))
            own = picks[:, None] == numbers
            lead = xp.where(own, weights, 0).max(1), xp.where(own, 0, weights).max(1)
            return picks, is_taken | own.any(0), lead[0] <= _CLEAR_LEAD * lead[1]

        def next_layer(
            below: tuple[Numbers, ...], _: Numbers
        ) -> tuple[tuple[Numbers, ...], tuple[Numbers, ...]]:
            picks, is_taken, doubts = below
            amplitudes = self.raised(vectors[:, picks]).conj().T @ vectors
            weights = amplitudes.real**2 + amplitudes.imag**2
            weights /= xp.maximum(weights.sum(1, keepdims=True), roundoff())
            picks, is_taken, new_doubts = chosen(weights, is_taken)
            return (picks, is_taken, doubts | new_doubts), (picks, doubts | new_doubts)

        first = chosen(abs(vectors[layers[0]]) ** 2, np.zeros(len(values), bool))
        picks, doubts = first[0], first[2]
        if len(layers) > 1:
            higher = either.scan(next_layer, first, np.arange(len(layers) - 1))[1]
            picks, doubts = xp.append(picks, higher[0]), xp.append(doubts, higher[1])
        in_order = np.argsort(layers.ravel())
        return Labelled(values[picks[in_order]], vectors[:, picks[in_order]], doubts[in_order])


def _as_bare_as_possible(values: Numbers, vectors: Numbers) -> Numbers:
    """Undo the arbitrary mixing in each degenerate level, by diagonalising the bare number."""
    xp, n = namespace(vectors), len(values)
    starts_a_level = xp.diff(values, prepend=values[:1]) > degenerate_within(values)
    if xp is np and starts_a_level[1:].all():
        return vectors
    level = xp.cumsum(starts_a_level)
    numbers = (vectors.conj().T * np.linspace(0, 1, n)) @ vectors
    # The levels are set further apart than those numbers reach, and so keep their order.
    blocks = xp.where(level[:, None] == level, numbers, 0) + xp.diag(2.0 * level)
    return vectors @ xp.linalg.eigh(blocks)[1]


def _assignment(weights: Numbers) -> Numbers:
    """A different column for each row, with the largest total weight."""
    if namespace(weights) is np:
        if len(set(best := weights.argmax(1))) == len(best):
            return best
        from scipy.optimize import linear_sum_assignment

        return linear_sum_assignment(weights, maximize=True)[1]
    from optax.assignment import hungarian_algorithm

    rows, columns = hungarian_algorithm(-weights)
    return columns[rows.argsort()]
