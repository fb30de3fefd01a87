"""Whether the terms that a rotating-wave approximation dropped can move population.

In the frame, H is a diagonal E plus *hops* V f(t) exp(iνt), each of which takes a level i to a
level k, plus *modulations*, which are diagonal. A hop misses resonance by Δ = ν + E_k - E_i.
Perturbation theory gives the strength M of each *process* that is made of them:

    one hop                        V
    two hops                       V₁V₂ (1/Δ₁ - 1/Δ₂) / 2, summed over both orders
    a hop thrice, or to and fro    V₁V₂V₃ / Δ₁Δ₃
    a hop on sideband p            V J_p(β), for a modulation of index β
    and on a second one's first    V J_p(β) J₁(β')

In a time T a process moves an amplitude of about M min(T, 2/|Δ|). The approximation fails if one
with a dropped term is near resonance, and moves a part of the state that matters. It is allowed
to shift levels, as the Bloch-Siegert shift does, and to correct a kept process by a small share.

The code runs on NumPy's arrays as well as JAX's. There, every look-up is a kernel to compile, so
what is looked up together is packed into one table.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import numpy as np

from .._arrays import Numbers, namespace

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
_MOST_MIXED_MODULATIONS = 12
# Between save times, the state may have gone this many kept hops further.
_UNSEEN_HOPS = 3
# Processes that miss resonance by this share of a dropped frequency need no look of their own:
# widths that could make up for it nearly make the dropped hop itself resonant.
_FAR = 0.75
_TINY = 1e-30


class Couplings(eqx.Module):
    """H in the frame, as tables."""

    energies: Numbers  # (levels,)
    targets: Numbers  # (levels, hops), where each hop takes each level
    elements: Numbers  # (levels, hops, 2), real and imaginary parts
    hop_tones: Numbers  # (hops,)
    diagonals: Numbers  # (levels, modulations)
    modulation_tones: Numbers  # (modulations,)
    # False if the frequencies alone rule out a resonance of several terms.
    may_combine: bool = eqx.field(static=True, default=True)


class Tones(NamedTuple):
    """The signals of H in the frame, as arrays. The last five are the envelope's `Extent`."""

    frequency: Numbers
    dropped: Numbers  # 1 or 0
    low: Numbers
    high: Numbers
    start: Numbers
    stop: Numbers
    rate: Numbers

    def at(self, index: Numbers) -> "Tones":
        table = _rows(namespace(self).stack(self, -1), index)
        return Tones(*(table[..., i] for i in range(len(self))))

    @property
    def peak(self) -> Numbers:
        xp = namespace(self)
        return xp.where(self.stop > self.start, xp.maximum(-self.low, self.high), 0)


class _Hops(NamedTuple):
    """Hops from some levels, at the peaks of their envelopes."""

    re: Numbers
    im: Numbers
    size: Numbers
    mixing: Numbers  # V/|Δ|, up to 1
    inverse: Numbers  # 1/Δ, which goes to zero where the hop is resonant
    width_before: Numbers  # that of the level that it starts from
    width_after: Numbers
    dropped: Numbers
    start: Numbers
    stop: Numbers
    rate: Numbers
    detunings: Numbers  # Δ, with a last axis for the moments of `_energies_over_time`

    def packed(self) -> Numbers:
        xp = namespace(self)
        fields = xp.broadcast_arrays(*self[:-1])
        return xp.concatenate([xp.stack(fields, -1), self.detunings], -1)

    @staticmethod
    def unpacked(table: Numbers) -> "_Hops":
        last = len(_Hops._fields) - 1
        return _Hops._make([*(table[..., i] for i in range(last)), table[..., last:]])


class _Process(NamedTuple):
    """Arrays that broadcast against each other, with the levels that it starts from first."""

    strength: Numbers
    miss: Numbers  # the least |Δ| at any time
    width: Numbers  # how much of that the widths of its levels and envelopes can make up
    duration: Numbers
    is_dropped: Numbers  # whether any of its terms is
    # Whether it is of several terms whose hops are all dropped, as counter-rotating ones are.
    may_correct: Numbers

    @staticmethod
    def of(strength: Numbers, *path: _Hops) -> "_Process":
        """The one that takes these hops in turn."""
        xp = namespace(path)
        start = functools.reduce(xp.maximum, [hop.start for hop in path])
        stop = functools.reduce(xp.minimum, [hop.stop for hop in path])
        dropped = sum(hop.dropped for hop in path)
        return _Process(
            xp.where(stop > start, strength, 0),
            _least(sum(hop.detunings for hop in path)),
            path[0].width_before + path[-1].width_after + sum(hop.rate for hop in path),
            xp.maximum(stop - start, 0),
            dropped > 0,
            dropped >= max(len(path), 2),
        )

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
    xp, targets, diagonals = namespace(couplings, tones), couplings.targets, couplings.diagonals
    modulations = tones.at(couplings.modulation_tones)
    table = _hops(couplings, tones.at(couplings.hop_tones[None]), modulations).packed()
    hops = _Hops.unpacked(table)
    single = _Process.of(hops.size, hops)
    occupied = (
        xp.ones_like(couplings.energies) if occupied is None else _spread(occupied, single, targets)
    )
    fails = single.is_resonant(cutoff, occupied[:, None]).any()
    if not couplings.may_combine:
        return fails
    if len(targets) == 2 and not diagonals.size:
        # Two hops only shift a qubit's levels, and three cannot correct a kept one by much.
        paths = _Paths(np.arange(2, dtype=np.int32), table, targets)
        return fails | paths.triples()[1].is_resonant(cutoff, occupied[:, None, None]).any()

    if targets.shape[1] > MOST_HOPS:
        strongest = xp.argsort(-(hops.size * hops.mixing).max(0))[:MOST_HOPS]
        table, targets = table[:, strongest], targets[:, strongest]
    levels = np.arange(len(targets), dtype=np.int32)
    # On the host every level is tried, since no state is known yet.
    if xp is not np and len(levels) > _MOST_LEVELS:
        levels = xp.argsort(-occupied, stable=True)[:_MOST_LEVELS].astype(np.int32)
        occupied = _rows(occupied, levels)
    paths, occupied = _Paths(levels, table, targets), occupied[:, None, None]
    processes = [paths.singles(), paths.pairs(), paths.triples()]
    if diagonals.size:
        differences = _rows(diagonals, paths.after_one[..., 0]) - _rows(diagonals, levels)[:, None]
        modulations = Tones(*(x[None, None] for x in modulations))
        processes.append((paths.after_one, _sidebands(paths.first, differences, modulations)))
        if 2 < diagonals.shape[1] <= _MOST_MIXED_MODULATIONS:  # A cosine is two.
            processes.append(
                (paths.after_one, _mixed_sidebands(paths.first, differences, modulations))
            )
        # A deep modulation changes the strength of a hop, whatever its frequency.
        is_deep = abs(differences) * modulations.peak > _NOT_SMALL * abs(modulations.frequency)
        moves = occupied * processes[0][1].amplitude > _MATTERS
        fails |= ((modulations.dropped > 0) & is_deep & moves).any()
    return fails | _is_a_new_process(processes, levels, len(targets), cutoff, occupied)


def may_combine(couplings: Couplings, frequency: np.ndarray, is_dropped: np.ndarray) -> bool:
    """Whether two or three hops come much nearer to resonance than the slowest dropped tone.

    It needs concrete energies and frequencies but no amplitudes, so it spares the search for a
    pulse most of the check.
    """
    targets, energies = couplings.targets, couplings.energies
    levels, hops = np.arange(len(targets))[:, None], np.arange(targets.shape[1])
    near = _FAR * abs(frequency[is_dropped]).min()
    detunings = frequency[couplings.hop_tones] + energies[targets] - energies[levels]
    detunings = np.where(targets == levels, np.nan, detunings)  # There the hop has no element.
    dropped = is_dropped[couplings.hop_tones]
    after_two, of_two = targets[targets], detunings[:, :, None] + detunings[targets]
    of_three, returns = of_two + detunings[after_two, hops[:, None]], after_two == levels[..., None]
    pairs = (abs(of_two) < near) & ~returns
    triples = (abs(of_three) < near) & (returns | (hops[:, None] == hops))
    return bool(((pairs | triples) & (dropped[:, None] | dropped)).any())


def _hops(couplings: Couplings, tones: Tones, modulations: Tones) -> _Hops:
    """All of them, as arrays of shape `(levels, hops)`."""
    xp, targets = namespace(couplings, tones), couplings.targets
    energies = _energies_over_time(couplings.energies, couplings.diagonals, modulations)
    detunings = tones.frequency[..., None] + (_rows(energies, targets) - energies[:, None])
    re, im = (couplings.elements[..., i] * tones.peak for i in range(2))
    size = xp.sqrt(re * re + im * im)
    mixing = size / xp.maximum(xp.maximum(_least(detunings), size), _TINY)
    scale = xp.maximum(xp.maximum(abs(detunings[..., 0]), size), _TINY)
    inverse = detunings[..., 0] / scale / scale
    widths = _WIDTH * xp.sqrt(xp.square(size * mixing).sum(1))
    timing = tones.dropped, tones.start, tones.stop, tones.rate
    return _Hops(
        re, im, size, mixing, inverse, widths[:, None], _rows(widths, targets), *timing, detunings
    )


def _energies_over_time(constant: Numbers, diagonals: Numbers, modulations: Tones) -> Numbers:
    """`(levels, moments)`: between pulses, and then at each end of the range of each pulse.

    A pulse is a modulation with no carrier. Those that are on when it starts are at their peaks.
    """
    xp = namespace(constant, modulations)
    _, _, low, high, start, stop, _ = modulations
    if len(low) == 0:
        return constant[:, None]
    low, high = (xp.where((modulations.frequency == 0) & (stop > start), x, 0) for x in (low, high))
    idle, peak = xp.clip(xp.zeros_like(low), low, high), xp.where(-low > high, low, high)
    is_on = (start[None] <= start[:, None]) & (start[:, None] < stop[None])
    others, own = xp.where(is_on, peak[None], idle[None]), np.eye(len(low), dtype=bool)
    moments = xp.concatenate([idle[None], *(xp.where(own, x[None], others) for x in (low, high))])
    return constant[:, None] + diagonals @ moments.T


def _spread(occupied: Numbers, hops: _Process, targets: Numbers) -> Numbers:
    """Relative to the largest, and with the magnitudes that kept hops can bring to each level."""
    xp = namespace(occupied, hops)
    shares = xp.where(hops.is_dropped, 0, xp.minimum(hops.amplitude, 1))
    occupied = occupied / occupied.max()
    for _ in range(min(_UNSEEN_HOPS, len(targets) - 1)):
        occupied = xp.maximum(occupied, (shares * _rows(occupied, targets)).max(1))
    return occupied


class _Paths:
    """From some levels, a hop a and then a hop b, as arrays of shape `(levels, a, b)`.

    Each method gives the levels that a kind of process ends in, and the process.
    """

    def __init__(self, levels: Numbers, table: Numbers, targets: Numbers) -> None:
        self.levels, self.table, self.targets = levels[:, None, None], table, targets
        if isinstance(levels, np.ndarray):  # then they are all
            first, middle = table, targets
        else:
            first, middle = _rows(table, levels), _rows(targets, levels)
        self.first, self.after_one = _Hops.unpacked(first[:, :, None]), middle[:, :, None]
        self.second, self.after_two = _Hops.unpacked(_rows(table, middle)), _rows(targets, middle)
        self.is_one_hop = np.eye(targets.shape[1], dtype=bool)[None]

    def singles(self) -> tuple[Numbers, _Process]:
        return self.after_one, _Process.of(self.first.size, self.first)

    def pairs(self) -> tuple[Numbers, _Process]:
        """To second order in a Schrieffer-Wolff transformation."""
        xp, a, b = namespace(self.table), self.first, self.second
        weight = (a.inverse - b.inverse) / 2
        parts = weight * (a.re * b.re - a.im * b.im), weight * (a.re * b.im + a.im * b.re)
        # The two orders cancel if the hops commute, as they do on different sites.
        has_a_twin = (self.after_two == self.after_two.mT) & ~self.is_one_hop
        re, im = (x + xp.where(has_a_twin, x.mT, 0) for x in parts)
        strength = xp.where(
            a.dropped + b.dropped > 0, xp.sqrt(re * re + im * im), a.mixing * b.size
        )
        return self.after_two, _Process.of(strength, a, b)

    def triples(self) -> tuple[Numbers, _Process]:
        """Hops a, b and a: up a ladder by one hop, or across one transition, back and across."""
        xp, a, b, count = namespace(self.table), self.first, self.second, self.targets.shape[1]
        place = self.after_two * count + np.arange(count, dtype=np.int32)[None, :, None]
        c = _Hops.unpacked(_rows(self.table.reshape(-1, self.table.shape[-1]), place))
        counts = self.is_one_hop | (self.after_two == self.levels)
        strength = xp.where(counts, a.mixing * b.size * c.mixing, 0)
        return _rows(self.targets.ravel(), place), _Process.of(strength, a, b, c)


def _sidebands(hop: _Hops, differences: Numbers, modulation: Tones) -> _Process:
    """A hop, with as many quanta of one modulation as bring it nearest to resonance.

    `differences` are those of the modulation's operator, between the two levels of the hop.
    """
    xp, detuning = namespace(hop), hop.detunings[..., 0]
    frequency, dropped, low, high, start, stop, rate = modulation
    # A modulation with no carrier swings about the middle of its range, at up to its rate.
    has_carrier = frequency != 0
    depth = abs(differences) * xp.where(has_carrier, modulation.peak, (high - low) / 4)
    shift = xp.where(has_carrier, 0, differences * (low + high) / 2)
    gap = xp.maximum(abs(detuning), abs(detuning + shift))
    quanta = gap / xp.maximum(xp.where(has_carrier, abs(frequency), rate), _TINY)
    order = xp.clip(xp.where(has_carrier, xp.rint(quanta), xp.ceil(quanta)), 1, 1e4)
    # J_p(β) ≤ (β/2)^p / p! by Stirling's formula, with β/2 = depth / quantum. Its top is 0.6.
    bridged = xp.maximum(xp.where(has_carrier, order * abs(frequency), gap), _TINY)
    exponent = order * xp.log(xp.maximum(np.e * depth / bridged, _TINY))
    bessel = xp.exp(xp.minimum(exponent - xp.log(2 * np.pi * order) / 2, -0.5))
    absorbed = -xp.sign(detuning) * order * abs(frequency)
    step = hop._replace(
        dropped=dropped, start=start, stop=stop, rate=order * rate, detunings=absorbed[..., None]
    )
    return _Process.of(hop.size * bessel, hop, step)._replace(may_correct=hop.dropped > 0)


def _mixed_sidebands(hop: _Hops, differences: Numbers, modulation: Tones) -> _Process:
    """As `_sidebands`, after one quantum of a modulation at another frequency."""
    xp = namespace(hop)
    other, modulation = (
        Tones(*(x[..., None] for x in modulation)),
        Tones(*(x[:, :, None] for x in modulation)),
    )
    hop, quantum = _Hops(*(x[:, :, None] for x in hop)), abs(other.frequency)
    bessel = xp.minimum(abs(differences)[..., None] * other.peak / xp.maximum(quantum, _TINY), 0.6)
    is_another = (quantum > 0) & (quantum != abs(modulation.frequency))
    dressed = hop._replace(
        size=xp.where(is_another, hop.size * bessel, 0),
        dropped=xp.maximum(hop.dropped, other.dropped),
        start=xp.maximum(hop.start, other.start),
        stop=xp.minimum(hop.stop, other.stop),
        rate=hop.rate + other.rate,
        detunings=hop.detunings + other.frequency[..., None],
    )
    process = _sidebands(dressed, differences[:, :, None], modulation)
    fields = xp.broadcast_arrays(*process._replace(may_correct=hop.dropped > 0))
    return _Process(*(x.reshape(*x.shape[:2], -1) for x in fields))


def _is_a_new_process(
    processes: list[tuple[Numbers, _Process]],
    levels: Numbers,
    size: int,
    cutoff: Numbers,
    occupied: Numbers,
) -> Numbers:
    """Whether one is resonant, and neither a shift of a level nor a correction to a kept one."""
    xp, tables, places = namespace(processes), [], []
    rows = np.arange(len(levels), dtype=np.int32)[:, None, None]
    for target, process in processes:
        counts = process.is_resonant(cutoff, occupied) & (target != levels[:, None, None])
        sizes = process.strength, process.amplitude
        kept = [xp.where(process.is_dropped, 0, x) for x in sizes]
        lost = [xp.where(counts, xp.where(process.may_correct, x, np.inf), 0) for x in sizes]
        table = xp.stack([*kept, *lost], -1)
        tables.append(table.reshape(-1, 4))
        places.append(xp.broadcast_to(rows * size + target, table.shape[:-1]).ravel())
    # From each level to each other, the largest strength and amplitude, kept and lost.
    table, place = xp.concatenate(tables), xp.concatenate(places)
    largest = xp.zeros((len(levels) * size, 4), table.dtype)
    if xp is np:
        np.maximum.at(largest, place, table)
    else:
        largest = largest.at[place].max(table)
    return (largest[:, 2:] > _CORRECTION * largest[:, :2]).any()


def _least(detunings: Numbers) -> Numbers:
    """The least magnitude, of a number that takes all values between those on the last axis."""
    xp = namespace(detunings)
    return xp.maximum(xp.maximum(detunings.min(-1), -detunings.max(-1)), 0)


def _rows(table: Numbers, index: Numbers) -> Numbers:
    """`table[index]`, without the code for negative indices."""
    return namespace(table, index).take(table, index, axis=0, mode="clip")
