"""Whether the terms that a rotating-wave approximation dropped can move population.

In the frame, H is a diagonal E plus *hops* V f(t) exp(iνt), each of which takes a level i to a
level k, plus *modulations*, which are diagonal. A hop misses resonance by Δ = ν + E_k - E_i.
Perturbation theory gives the strength M of each *process* that is made of them:

    one hop                        V
    two hops                       V₁V₂ (1/Δ₁ - 1/Δ₂) / 2, summed over both orders
    a hop thrice, or to and fro    V₁V₂V₃ / Δ₁Δ₃
    a hop on sideband p            V J_p(β), for a modulation of index β

In a time T a process moves an amplitude of about M min(T, 2/|Δ|). The approximation fails if one
with a dropped term is near resonance, and moves a part of the state that matters. It is allowed
to shift levels, as the Bloch-Siegert shift does, and to correct a kept process by a small share.

The code runs on NumPy's arrays as well as JAX's.
"""

import functools
import operator
from typing import NamedTuple

import equinox as eqx
import numpy as np

from .._arrays import Numbers, namespace
from ..signals.envelopes import Extent

# The amplitude that matters, a population of 1e-3.
_MATTERS = 0.03
# A term is not small against its frequency from this ratio on. Two levels that it couples then
# exchange 20% of their population, and as a modulation it weakens a coupling by 6%.
_NOT_SMALL = 0.25
# The share by which dropped terms may correct a kept process. Counter-rotating terms change a
# dispersive exchange by the ratio of the difference of two frequencies to their sum.
_CORRECTION = 0.2
# A level's width over the root sum square of the shifts that its hops cause. It covers a qubit's
# Rabi splitting, and the band of a chain.
_WIDTH = 1.5
# Processes of several terms are followed from the fullest levels, along the strongest hops.
_MOST_LEVELS, MOST_HOPS = 16, 96
# Between save times, the state may have gone this many kept hops further.
_UNSEEN_HOPS = 3
_TINY = 1e-30


class Couplings(eqx.Module):
    """H in the frame, as tables. A *band* has at most one element in each column."""

    energies: Numbers  # (levels,)
    targets: Numbers  # (bands, levels), the row of each column's element
    elements: Numbers  # (bands, levels)
    hops: Numbers  # (2, hops), the band and the tone of each
    diagonals: Numbers  # (modulations, levels)
    modulations: Numbers  # (modulations,), the tone of each


class Tones(NamedTuple):
    """The signals of H in the frame, as arrays: envelope · exp(i · frequency · t)."""

    frequency: Numbers
    is_dropped: Numbers
    envelope: Extent

    def at(self, index: Numbers) -> "Tones":
        envelope = Extent(*(field[index] for field in self.envelope))
        return Tones(self.frequency[index], self.is_dropped[index], envelope)

    @property
    def peak(self) -> Numbers:
        low, high, start, stop, _ = self.envelope
        xp = namespace(self)
        return xp.where(stop > start, xp.maximum(-low, high), 0)


class _Process(NamedTuple):
    """Arrays that broadcast against each other, with the levels that it starts from first."""

    target: Numbers
    strength: Numbers
    miss: Numbers  # the least |Δ| at any time
    width: Numbers  # how much of that the widths of its levels and envelopes can make up
    duration: Numbers
    is_dropped: Numbers  # whether any of its terms is
    # Whether it is of several terms whose hops are all dropped, as counter-rotating ones are.
    may_correct: Numbers

    @property
    def amplitude(self) -> Numbers:
        """That which it moves. Past 1 it counts radians."""
        xp = namespace(self)
        longest = 2 / xp.maximum(self.miss - self.width, _TINY)
        return self.strength * xp.minimum(self.duration, longest)

    def is_resonant(self, cutoff: Numbers, occupied: Numbers) -> Numbers:
        xp = namespace(self, cutoff)
        near = xp.maximum(cutoff / 2, xp.maximum(self.width, self.strength / _NOT_SMALL))
        matters = occupied * xp.minimum(self.amplitude, 1) > _MATTERS
        return self.is_dropped & (self.miss <= near) & matters


def has_a_resonance(
    couplings: Couplings, tones: Tones, cutoff: Numbers, occupied: Numbers | None = None
) -> Numbers:
    """Whether the approximation fails, for a state with these magnitudes or else for any state."""
    system = _System(couplings, tones)
    xp, levels = system.xp, system.levels
    if occupied is None:
        occupied = xp.ones_like(couplings.energies)
    else:
        occupied = system.spread(occupied / occupied.max())
    # On the host every level is tried, since no state is known yet.
    if xp is not np and len(levels) > _MOST_LEVELS:
        levels = xp.argsort(-occupied, stable=True)[:_MOST_LEVELS]

    direct = system.single_hops
    fails = direct.is_resonant(cutoff, occupied[:, None]).any()
    hops, sources, weights = system.strongest_hops(), levels[:, None, None], occupied[levels]
    processes = [system.pairs(sources, hops), system.triples(sources, hops)]
    if len(couplings.modulations):
        processes.append(system.sidebands(sources, hops))
        shaken = system.is_shaken(sources, hops)
        fails |= (shaken & (weights[:, None] * direct.amplitude[levels][:, hops] > _MATTERS)).any()

    # The strongest and the most effective of the kept processes from each level to each other.
    every = _joined([_Process(*(x[levels] for x in xp.broadcast_arrays(*direct))), *processes])
    sizes = xp.stack([every.strength, every.amplitude], -1)
    places = xp.arange(len(levels), dtype=np.int32)[:, None], every.target
    kept = _largest_at(
        (len(levels), len(occupied), 2), places, xp.where(every.is_dropped[..., None], 0, sizes)
    )
    is_correction = every.may_correct & (sizes <= _CORRECTION * kept[places]).all(-1)
    is_shift = every.target == levels[:, None]
    return fails | (every.is_resonant(cutoff, weights[:, None]) & ~is_correction & ~is_shift).any()


class _System:
    """The processes of H. Arrays of single hops have the shape `(levels, hops)`."""

    def __init__(self, couplings: Couplings, tones: Tones) -> None:
        self.xp = xp = namespace(couplings, tones)
        band, tone = couplings.hops
        self.levels = xp.arange(len(couplings.energies), dtype=np.int32)
        self.tones, self.modulations = tones.at(tone), tones.at(couplings.modulations)
        self.diagonals = couplings.diagonals.T
        self.energies = _energies_over_time(couplings.energies, self.diagonals, self.modulations)

        self.targets, elements = couplings.targets[band].T, couplings.elements[band].T
        self.elements = elements * self.tones.peak[None].astype(elements.dtype)
        self.sizes = xp.abs(self.elements)
        sources, frequency = self.levels[:, None], self.tones.frequency[None]
        self.detunings, self.misses = self._detuning(sources, self.targets, frequency)
        # The tangent of the angle by which a hop mixes its levels, up to 1.
        self.mixings = self.sizes / xp.maximum(xp.maximum(self.misses, self.sizes), _TINY)
        self.widths = _WIDTH * xp.sqrt(xp.square(self.sizes * self.mixings).sum(1))
        self.single_hops = self._process(
            sources, self.targets, self.sizes, frequency, [self.tones.at(None)]
        )

    def _detuning(
        self, source: Numbers, target: Numbers, frequency: Numbers
    ) -> tuple[Numbers, Numbers]:
        """Δ between pulses, and the least |Δ| at any time."""
        detunings = frequency[..., None] + (self.energies[target] - self.energies[source])
        least = self.xp.maximum(detunings.min(-1), -detunings.max(-1))
        return detunings[..., 0], self.xp.maximum(least, 0)

    def _process(
        self,
        source: Numbers,
        target: Numbers,
        strength: Numbers,
        frequency: Numbers,
        tones: list[Tones],
    ) -> _Process:
        """The one in which all these tones act together."""
        xp, envelopes = self.xp, [tone.envelope for tone in tones]
        start = functools.reduce(xp.maximum, [envelope.start for envelope in envelopes])
        stop = functools.reduce(xp.minimum, [envelope.stop for envelope in envelopes])
        return _Process(
            target,
            xp.where(stop > start, strength, 0),
            self._detuning(source, target, frequency)[1],
            self.widths[source] + self.widths[target] + sum(e.rate for e in envelopes),
            xp.maximum(stop - start, 0),
            functools.reduce(operator.or_, [tone.is_dropped for tone in tones]),
            tones[0].is_dropped & tones[-1].is_dropped & (len(tones) > 1),
        )

    def spread(self, occupied: Numbers) -> Numbers:
        """With the magnitudes that kept hops can bring to each level."""
        hops = self.single_hops
        shares = self.xp.where(hops.is_dropped, 0, self.xp.minimum(hops.amplitude, 1))
        for _ in range(_UNSEEN_HOPS):
            occupied = self.xp.maximum(occupied, (shares * occupied[self.targets]).max(1))
        return occupied

    def strongest_hops(self) -> Numbers:
        if self.sizes.shape[1] <= MOST_HOPS:
            return np.arange(self.sizes.shape[1], dtype=np.int32)
        return self.xp.argsort(-(self.sizes * self.mixings).max(0))[:MOST_HOPS]

    def pairs(self, source: Numbers, hops: Numbers) -> _Process:
        """One hop and then another, to second order in a Schrieffer-Wolff transformation."""
        xp, a, b = self.xp, hops[None, :, None], hops[None, None, :]
        middle = self.targets[source, a]
        target = self.targets[middle, b]
        # 1/Δ, which goes to zero where a hop is resonant by itself.
        scale = xp.maximum(xp.maximum(xp.abs(self.detunings), self.sizes), _TINY)
        inverses = self.detunings / scale / scale
        weight = (inverses[source, a] - inverses[middle, b]) / 2
        path = self.elements[source, a] * self.elements[middle, b]
        path = path * weight.astype(path.dtype)
        # The two orders cancel if the hops commute, as they do on different sites.
        both = path + xp.where((target == target.mT) & (a != b), path.mT, 0)
        first, second = self.tones.at(a), self.tones.at(b)
        kept = self.mixings[source, a] * self.sizes[middle, b]
        strength = xp.where(first.is_dropped | second.is_dropped, xp.abs(both), kept)
        frequency = first.frequency + second.frequency
        return self._process(source, target, strength, frequency, [first, second])

    def triples(self, source: Numbers, hops: Numbers) -> _Process:
        """Three photons: up a ladder by one hop, or across one transition, back and across."""
        xp, a, b = self.xp, hops[None, :, None], hops[None, None, :]
        after_one = self.targets[source, a]
        after_two = self.targets[after_one, b]
        strength = self.mixings[source, a] * self.sizes[after_one, b] * self.mixings[after_two, a]
        strength = xp.where((a == b) | (after_two == source), strength, 0)
        outer, inner = self.tones.at(a), self.tones.at(b)
        frequency = 2 * outer.frequency + inner.frequency
        return self._process(
            source, self.targets[after_two, a], strength, frequency, [outer, inner]
        )

    def _differences(self, source: Numbers, hop: Numbers) -> Numbers:
        """How much each modulation's operator differs between the two levels of a hop."""
        return (self.diagonals[self.targets[source, hop]] - self.diagonals[source])[:, :, 0]

    def sidebands(self, source: Numbers, hops: Numbers) -> _Process:
        """A hop, with as many quanta of one modulation as bring it nearest to resonance."""
        xp, a = self.xp, hops[None, :, None]
        hop, modulation = self.tones.at(a), self.modulations.at((None, None))
        target, detuning = self.targets[source, a], self.detunings[source, a]
        low, high, _, _, rate = modulation.envelope
        # A modulation with no carrier swings about the middle of its range, at up to its rate.
        has_carrier = modulation.frequency != 0
        difference = self._differences(source, a)
        depth = xp.abs(difference) * xp.where(has_carrier, modulation.peak, (high - low) / 4)
        shift = difference * (low + high) / 2
        gap = xp.maximum(xp.abs(detuning), xp.where(has_carrier, 0, xp.abs(detuning + shift)))
        quantum = xp.maximum(xp.where(has_carrier, xp.abs(modulation.frequency), rate), _TINY)
        order = xp.clip(
            xp.where(has_carrier, xp.rint(gap / quantum), xp.ceil(gap / quantum)), 1, 1e4
        )
        quantum = xp.maximum(xp.where(has_carrier, quantum, gap / order), _TINY)
        # J_p(β) ≤ (β/2)^p / p! by Stirling's formula, with β/2 = depth / quantum. Its top is 0.6.
        exponent = order * xp.log(xp.maximum(np.e * depth / (quantum * order), _TINY))
        bessel = xp.exp(xp.minimum(exponent - xp.log(2 * np.pi * order) / 2, -0.5))
        frequency = hop.frequency - xp.sign(detuning) * order * xp.abs(modulation.frequency)
        strength = self.sizes[source, a] * bessel
        process = self._process(source, target, strength, frequency, [hop, modulation])
        width = process.width + (order - 1) * rate
        return process._replace(width=width, may_correct=hop.is_dropped)

    def is_shaken(self, source: Numbers, hops: Numbers) -> Numbers:
        """For each level and hop, whether a dropped modulation of its levels is not small."""
        modulation = self.modulations.at((None, None))
        depth = abs(self._differences(source, hops[None, :, None])) * modulation.peak
        is_large = depth > _NOT_SMALL * self.xp.abs(modulation.frequency)
        return (modulation.is_dropped & is_large).any(-1)


def _energies_over_time(constant: Numbers, diagonals: Numbers, modulations: Tones) -> Numbers:
    """`(levels, moments)`: between pulses, and then at each end of the range of each pulse.

    A pulse is a modulation with no carrier. Those that are on when it starts are at their peaks.
    """
    xp = namespace(constant, modulations)
    low, high, start, stop, _ = modulations.envelope
    low, high = (xp.where((modulations.frequency == 0) & (stop > start), x, 0) for x in (low, high))
    idle, peak = xp.clip(xp.zeros_like(low), low, high), xp.where(-low > high, low, high)
    is_on = (start[None] <= start[:, None]) & (start[:, None] < stop[None])
    others, own = xp.where(is_on, peak[None], idle[None]), np.eye(len(low), dtype=bool)
    moments = xp.concatenate([idle[None], *(xp.where(own, x[None], others) for x in (low, high))])
    return constant[:, None] + diagonals @ moments.T


def _joined(processes: list[_Process]) -> _Process:
    """As one, of shape `(levels, processes)`."""
    xp = namespace(processes)
    whole = [[x.reshape(len(x), -1) for x in xp.broadcast_arrays(*own)] for own in processes]
    return _Process(*(xp.concatenate(field, 1) for field in zip(*whole, strict=True)))


def _largest_at(shape: tuple[int, ...], places: tuple[Numbers, ...], values: Numbers) -> Numbers:
    xp = namespace(values)
    table = xp.zeros(shape, values.dtype)
    if xp is not np:
        return table.at[places].max(values)
    np.maximum.at(table, places, values)
    return table
