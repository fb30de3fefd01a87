"""The ways to truncate the baths of one model, from coarse to fine.

A `Level` fixes the number of exponents of each bath, and the weight below which an auxiliary
operator is left out. From one level to the next, each bath's misfit falls at least threefold, and
that weight tenfold. These estimates only order the levels. The error is then measured, as the
difference between two of them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._arrays import Numbers, is_traced, namespace, without_derivatives
from ...baths.base import ThermalBath
from ...baths.expansion import MOST_EXPONENTS, Expansion
from ...baths.rates import poles_of_density
from .equation import Truncation
from .indices import WEAK, hierarchy_of
from .scales import Scales

_FALL_OF_MISFIT, _FALL_OF_WEIGHT = 3, 10
# A comparison tells something about a misfit only if that has fallen to this share.
_LEAST_FALL = 0.6
# An error may have fallen this many times less than the misfit. Random models set it, with closed
# forms and much finer runs as their references.
MARGIN = 4
# A misfit is usually at least this many times the error that it causes.
_OVERSTATEMENT = 3
# A bath whose misfit cannot add more than this share of `tol` is not refined, nor compared.
_NEGLIGIBLE = 0.03
# What a misfit is multiplied by, where a drive or a traced value hides the sizes that it rests on.
_MARGIN_OF_A_GUESS = 300
# A derivative by a weak coupling is as large as that by a moderate one, which has this effect on ρ.
_EFFECT_IN_A_DERIVATIVE = 0.3
# The exponents of a traced bath: with rates in closed form, and with fitted ones.
_DEFAULT_PADE, _DEFAULT_FITTED = 4, 8


class Level(NamedTuple):
    counts: tuple[int, ...]
    faintest: float  # about the most that an operator which is left out would change ρ by


class Levels:
    """The levels of one model.

    Args:
        scales: Those of the model.
        tol: The error to aim for.
        exponents: For each bath the user's number, or None.
        first_tier: Whether to keep every operator with one quantum.
        margin: That of the errors which are found by comparing levels.
    """

    def __init__(
        self,
        scales: Scales,
        tol: float,
        exponents: Sequence[int | None],
        first_tier: bool,
        margin: float = MARGIN,
    ) -> None:
        self.scales, self.tol, self._margin = scales, tol, margin
        self._fixed, self._first_tier = exponents, first_tier or any(scales.are_differentiated)
        self._baths = range(len(exponents))
        self.are_concrete = all(own.is_concrete for own in scales.expanders)
        self._prunes = self.are_concrete and all(size.is_known for size in scales.sizes)

    def aiming(self, share: float) -> "Levels":
        """The same levels, for this share of `tol`."""
        return Levels(self.scales, share * self.tol, self._fixed, self._first_tier, self._margin)

    def first(self, aim: float) -> Level:
        """A guess of the level that has this error, if ρ forgets its errors as it relaxes."""

        def count(i: int) -> int:
            expander, fixed = self.scales.expanders[i], self._fixed[i]
            if expander.is_exact:
                return expander.exact_count
            if fixed is not None:
                return fixed
            if not expander.is_concrete:
                return _DEFAULT_PADE if poles_of_density(expander.bath) else _DEFAULT_FITTED
            strength = self._strength(i)
            return expander.count_for(
                _OVERSTATEMENT * aim * (1 + strength * expander.effect) / strength
            )

        return Level(tuple(map(count, self._baths)), aim if self._prunes else 0.0)

    def finer(self, level: Level) -> Level | None:
        """None if no bath can be fitted better, though one needs to be."""

        def count(i: int) -> int:
            expander, own = self.scales.expanders[i], level.counts[i]
            if self._fixed[i] is not None or self._is_negligible(i, own):
                return own
            goal = expander.concrete(own).error / _FALL_OF_MISFIT
            better = range(own + 1, min(own + 6, MOST_EXPONENTS) + 1)
            return next((k for k in better if expander.concrete(k).error <= goal), own)

        counts = tuple(map(count, self._baths))
        if counts == level.counts and level.faintest < 1e-3 * self.tol:
            return None
        return Level(counts, level.faintest / _FALL_OF_WEIGHT)

    def coarser(self, level: Level) -> Level:
        """The one to compare with."""

        def count(i: int) -> int:
            expander, own = self.scales.expanders[i], level.counts[i]
            if expander.is_exact or (expander.is_concrete and self._is_negligible(i, own)):
                return own
            if not expander.is_concrete:
                return max(own - (1 if poles_of_density(expander.bath) else 2), 0)
            goal = expander.concrete(own).error * _FALL_OF_MISFIT
            return next((k for k in range(own)[::-1] if expander.concrete(k).error >= goal), own)

        return Level(tuple(map(count, self._baths)), level.faintest * _FALL_OF_WEIGHT)

    def error(self, fine: Truncation, coarse: Truncation, change: Numbers) -> Numbers:
        """That of a level, from the change in ρ between it and its `coarser` one.

        If the error falls by a ratio q, what remains is change · q / (1 − q). The misfits give q,
        to within a margin. Where a misfit has not fallen, its own estimate is added.
        """
        xp, ratio, unmeasured = namespace(fine, coarse), 1 / _FALL_OF_WEIGHT, 0.0
        for i in self._baths:
            own, other = fine.expansions[i].error, coarse.expansions[i].error
            has_fallen = own < _LEAST_FALL * other
            ratio = xp.maximum(ratio, xp.where(has_fallen, own / xp.where(other > 0, other, 1), 0))
            unmeasured += xp.where(has_fallen, 0, own * self._cautious_strength(i))
        return without_derivatives(change * self._margin * ratio / (1 - ratio) + unmeasured)

    def second_coarser(self, level: Level) -> Level:
        """Another to compare with, which has fewer exponents still."""
        coarser = self.coarser(level)
        return Level(self.coarser(coarser).counts, coarser.faintest)

    def second_error(self, fine: Truncation, coarse: Truncation, change: Numbers) -> Numbers:
        """From the change since the `second_coarser` level.

        A misfit oscillates in ω, and a system may see only one frequency. There the `coarser` level
        may be as good as this one by chance, but hardly both.
        """
        xp, ratio = namespace(fine, coarse), 0.0
        for mine, theirs in zip(fine.expansions, coarse.expansions, strict=True):
            has_fallen = mine.error < _LEAST_FALL * theirs.error
            own = mine.error / xp.where(has_fallen, theirs.error, 1)
            ratio = xp.maximum(ratio, xp.where(has_fallen, own, 0))
        # A run that was unstable tells nothing.
        return without_derivatives(xp.where(change < 2, self._margin * ratio * change, 0))

    def truncation(self, level: Level, depth: int, most: float) -> Truncation | None:
        """None if it has more than `most` operators. It has no derivative if all is concrete."""
        expanders, window = self.scales.expanders, self.scales.window
        expansions = tuple(
            own.concrete(count) if own.is_concrete else own.traced(count)
            for own, count in zip(expanders, level.counts, strict=True)
        )
        occupations, faintest = self.occupations(level), 0.0
        if self._prunes and len(occupations):
            # An operator's weight is its share of the state. It acts on ρ for as long as the system
            # keeps changing, by itself or under the strong exponents.
            rates = abs(np.concatenate([own.rates for own in expansions]))
            couplings = occupations * self._lifetimes(expansions) ** -2
            pace = window.frequency + 2 * math.sqrt(couplings[occupations > WEAK].sum())
            pace = pace if self.scales.is_known else max(pace, rates.max())
            faintest = level.faintest / (1 + pace * window.duration)
        hierarchy = hierarchy_of(occupations, depth, faintest, most, first_tier=self._first_tier)
        if hierarchy is None:
            return None
        return Truncation(expansions, hierarchy, namespace(window).asarray(window.frequency))

    def differentiable(self, level: Level, truncation: Truncation) -> Truncation:
        """The same one, with the derivatives by the baths' parameters."""
        if not is_traced([own.bath for own in self.scales.expanders]):
            return truncation
        pairs = zip(self.scales.expanders, level.counts, strict=True)
        expansions = tuple(own.traced(count) for own, count in pairs)
        return Truncation(expansions, truncation.hierarchy, truncation.frequency)

    def occupations(self, level: Level) -> np.ndarray:
        """For each exponent at most its mean quanta, (coupling × lifetime)². Unknown ones are ∞."""
        if not self._prunes:
            return np.full(sum(level.counts), np.inf)
        pairs = zip(self.scales.expanders, level.counts, strict=True)
        expansions = [own.concrete(count) for own, count in pairs]

        def of_bath(i: int) -> np.ndarray:
            own, size = expansions[i], self.scales.sizes[i]
            coupling = abs(own.real) + abs(own.imag) * 2 * size.norm / (size.span or 1)
            lifetimes = self._lifetimes([own])
            quanta = coupling * self._strength(i) * lifetimes**2
            bath = self.scales.expanders[i].bath
            if isinstance(bath, ThermalBath) or not is_traced(bath):
                return quanta
            # A parameter of a user's own bath may be the strength of this exponent alone.
            least = _EFFECT_IN_A_DERIVATIVE * lifetimes / self.scales.window.duration
            return np.maximum(quanta, least)

        return np.concatenate([np.zeros(0), *map(of_bath, self._baths)])

    def _lifetimes(self, expansions: Sequence[Expansion]) -> np.ndarray:
        rates = np.concatenate([np.zeros(0), *(own.rates.real for own in expansions)])
        return 1 / (rates + 1 / self.scales.window.duration)

    def _strength(self, i: int) -> float:
        """The square of the span of a coupling operator, which multiplies a bath's effect."""
        size, expander = self.scales.sizes[i], self.scales.expanders[i]
        strength = size.span**2 if size.span > 0 else 1e-30 if size.is_known else 4.0
        if self.scales.are_differentiated[i] and expander.is_concrete and expander.effect > 0:
            return max(strength, _EFFECT_IN_A_DERIVATIVE / expander.effect)
        return strength

    def _cautious_strength(self, i: int) -> float:
        is_known = self.scales.is_known and self.scales.sizes[i].is_known
        return self._strength(i) * (1 if is_known else _MARGIN_OF_A_GUESS)

    def _is_negligible(self, i: int, count: int) -> bool:
        misfit = self.scales.expanders[i].concrete(count).error
        return bool(
            misfit * self._cautious_strength(i) <= _NEGLIGIBLE * self.tol / len(self._baths)
        )
