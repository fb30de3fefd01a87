"""Which auxiliary operators a hierarchy holds, and which of them are neighbours.

An auxiliary operator ρ_n has n_k quanta of each exponent k. A hierarchy keeps those with
Σ n_k ≤ depth. Of these it may leave out the ones that are too faint to matter: n_k quanta weigh at
most x_k^n_k / n_k!, for the mean number x_k that the system can put into that exponent.
"""

import functools
import math

import numpy as np

from ..._tracing import Fingerprint, value_key

# An exponent is weak if its x is below this. Only then can a child be eliminated adiabatically.
WEAK = 0.05


class Hierarchy(Fingerprint):
    """The `(operators, exponents)` quanta, with ρ itself first. It compares by value."""

    def __init__(self, quanta: np.ndarray, depth: int, is_weak: np.ndarray) -> None:
        self.quanta, self._is_weak = quanta, is_weak
        self.is_pruned = len(quanta) < full_size(quanta.shape[1], depth)
        self._has_room = quanta.sum(1) < depth
        super().__init__(value_key((quanta, self._has_room, is_weak & self.is_pruned)))

    @property
    def eliminated(self) -> np.ndarray:
        """Where a child of a weak exponent is left out for its faintness, and not for its depth."""
        return (self.children < 0) & self._has_room[:, None] & self._is_weak

    def __len__(self) -> int:
        return len(self.quanta)

    @functools.cached_property
    def children(self) -> np.ndarray:
        """For each operator and exponent, the place of that with one more quantum, or −1."""
        # A row's key is a random linear form of it, modulo 2⁶⁴.
        steps = np.random.default_rng(0).integers(2**64, size=self.quanta.shape[1], dtype=np.uint64)
        keys = self.quanta.astype(np.uint64) @ steps
        order = np.argsort(keys)
        wanted = keys[:, None] + steps
        places = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
        return np.where(keys[places] == wanted, places, -1)


def full_size(exponents: int, depth: int) -> int:
    """The number of operators if none is left out."""
    return math.comb(exponents + depth, depth)


def hierarchy_of(
    occupations: np.ndarray, depth: int, faintest: float, most: float, *, first_tier: bool = False
) -> Hierarchy | None:
    """The hierarchy, or None if it has more than `most` operators.

    Args:
        occupations: The x_k.
        depth: The most quanta in all.
        faintest: The least weight that is kept.
        most: The most operators.
        first_tier: Whether to keep every operator with one quantum, whatever it weighs.
    """
    quanta, tiers, weights = np.zeros((1, 0), np.int16), np.zeros(1, int), np.ones(1)
    counts = np.arange(depth + 1)
    for x in occupations:
        with np.errstate(over="ignore"):
            poisson = np.minimum(np.cumprod(np.r_[1, x / counts[1:]]), 1)
        next_tiers, next_weights = tiers[:, None] + counts, weights[:, None] * poisson
        kept = (next_tiers <= depth) & ((next_weights >= faintest) | (next_tiers <= first_tier))
        if kept.sum() > most:
            return None
        parents, own = kept.nonzero()
        quanta = np.column_stack([quanta[parents], own.astype(np.int16)])
        tiers, weights = next_tiers[kept], next_weights[kept]
    # Tier by tier, neighbours lie at the same distance for long runs, which the engines vectorise.
    quanta = quanta[np.lexsort([*quanta.T[::-1], tiers])]
    return Hierarchy(quanta, depth, occupations < WEAK)
