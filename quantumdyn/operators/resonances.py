"""Whether the terms that a rotating-wave approximation dropped can move population.

This is perturbation theory to all orders, among the states of a level and a number of quanta of
each tone (Shirley, Phys. Rev. 138, B979). A *path* of hops and modulations from a level i to a
level k misses resonance by Δ = E_k - E_i + Σν. After n steps its strength is

    M = V₁ V₂ … Vₙ / (Δ₁ Δ₂ … Δₙ₋₁),

summed over the orders of its steps, so that those on independent sites cancel. In a time T it moves
an amplitude of about M min(T, 2/|Δ|). A beam search extends the strongest paths step by step, until
they are resonant or too weak to matter. That finds transitions of any number of photons, exchanges
through any number of couplings and sidebands of any order alike.

The approximation fails if a path with a dropped term is near resonance, and moves a part of the
state that matters. It is allowed to shift levels, as the Bloch-Siegert shift does, and to correct a
kept process by a small share.

The code runs on NumPy's arrays as well as JAX's. There, every look-up is a kernel to compile, so
what is looked up together is packed into one table.
"""

from typing import NamedTuple

import numpy as np
from jax import lax

from .._arrays import Numbers, namespace
from ..linalg.either import while_loop
from .carriers import Tones
from .couplings import Couplings
from .dropped import FOR_EVER
from .lookups import (
    from_each_row,
    gathered,
    largest,
    least_between,
    modulus,
    packed,
    rows,
    unpacked,
)

# The amplitude that matters, a population of 1e-3.
MATTERS = 0.03
# A term is not small against its frequency from this ratio on. Two levels that it couples then
# exchange 20% of their population, and as a modulation it weakens a coupling by 6%.
_NOT_SMALL = 0.25
# The share by which dropped terms may correct a kept process. Counter-rotating terms change a
# dispersive exchange by the ratio of the difference of two frequencies to their sum.
CORRECTION = 0.2
# The bounds on a level's width, over the root sum square of the shifts that its hops cause. The
# lower covers a qubit's Rabi splitting, and the band of a chain. Between them it is their sum.
_WIDTHS = (1.5, 3.0)
# No sideband is stronger than this share of its hop: it is the top of the Bessel function J₁.
_STRONGEST_SIDEBAND = 0.6
# Between save times, the state may have gone this many kept hops further.
UNSEEN_HOPS = 3
# The limits of the beam search, which bound its cost.
_MOST_STARTS = 32  # the most populated levels, from which paths start
_MOST_HOPS = 48  # the strongest hops from each level
_MOST_MODULATIONS = 16  # the deepest modulations
MOST_PATHS = 16  # the width of the beam, unless a level has more steps than that
_MOST_STEPS = 32  # the length of a path
# However long the time, it gives up a path whose admixture to the state is less than this.
_LEAST_ADMIXTURE = 1e-6
# XLA takes this many starts in a pass, so that a state on few levels costs little.
_STARTS_IN_A_PASS = 2
# A floor under denominators, which single precision still holds.
_TINY = 1e-30


class _Quanta(NamedTuple):
    """The quanta that a step or a path takes from the tones, and when all those tones are on."""

    frequency: Numbers  # Σν
    dropped: Numbers  # how many of its tones the approximation dropped
    rate: Numbers  # the width of its envelopes' spectra
    # The part of `rate` from modulations with no carrier, whose spectra can bridge a detuning.
    bridged: Numbers
    label: Numbers  # a sum of random integers, one for each tone, which ignores their order
    start: Numbers
    stop: Numbers

    @staticmethod
    def of(tones: Tones, numbers: Numbers, *, modulates: bool) -> "_Quanta":
        """The quanta of single steps, by the indices of their tones."""
        # Single precision holds the sum of `_MOST_STEPS` labels exactly.
        labels = np.random.default_rng(0).integers(1 << 19, size=len(tones.rate))
        bridged = tones.rate * ((tones.frequency == 0) & modulates)
        own = tones.frequency, tones.dropped, tones.rate, bridged, labels.astype(bridged.dtype)
        return _Quanta(*unpacked(rows(packed([*own, tones.start, tones.stop]), numbers)))

    def then(self, other: "_Quanta") -> "_Quanta":
        """The quanta of this path followed by `other`."""
        xp = namespace(self, other)
        start = xp.maximum(self.start, other.start)
        stop = xp.minimum(self.stop, other.stop)
        return _Quanta(
            self.frequency + other.frequency,
            self.dropped + other.dropped,
            self.rate + other.rate,
            self.bridged + other.bridged,
            self.label + other.label,
            start,
            stop,
        )

    @property
    def duration(self) -> Numbers:
        return namespace(self).maximum(self.stop - self.start, 0)


class _Levels(NamedTuple):
    """What the search needs to know of each level, and of the steps that leave it."""

    energies: Numbers  # (levels, moments)
    widths: Numbers  # (levels,), how far the couplings may shift or split each level
    # (levels, steps, fields): the real and imaginary parts of V at the peak of its envelope, the
    # target, V/|Δ| up to 1, and the `_Quanta`. The hops come first, and then the modulations.
    steps: Numbers
    hop_count: int
    least_dropped: Numbers  # the least that a dropped step changes Δ by


def has_a_resonance(
    couplings: Couplings,
    tones: Tones,
    cutoff: Numbers,
    occupied: Numbers | None,
    *,
    slack: Numbers = 0.0,
    most_starts: int = _MOST_STARTS,
) -> Numbers:
    """Whether a path with a dropped term is near resonance, and moves population that matters.

    `occupied` holds the state's amplitude in each level. With None, any state is allowed for. Terms
    that are not among the `couplings` may shift each level by up to `slack`.
    """
    xp = namespace(couplings, tones)
    targets, energies = couplings.targets, couplings.energies
    quanta = _Quanta.of(tones, couplings.hop_tones[None], modulates=False)
    modulations = tones.at(couplings.modulation_tones)
    detunings = couplings.detunings(tones)
    least_detuning = least_between(detunings.min(-1), detunings.max(-1))
    elements = couplings.at_peaks(tones)
    size = modulus(elements.real, elements.imag)
    # A hop admixes |V/Δ|, at most 1, and shifts its level by |V|²/Δ. The shifts give the widths.
    mixing = size / xp.maximum(xp.maximum(least_detuning, size), _TINY)
    spread = xp.sqrt(xp.square(size * mixing).sum(1))
    shift = abs((size * mixing * xp.sign(detunings[..., 0])).sum(1))
    widths = xp.clip(1.1 * shift, *(factor * spread for factor in _WIDTHS)) + slack

    # Single hops are judged from every level.
    width = widths[:, None] + rows(widths, targets) + quanta.rate
    moved = _amplitude(size, least_detuning - width, quanta.duration)
    if occupied is None:
        occupied = xp.ones_like(widths)
    else:
        occupied = _spread(occupied, xp.where(quanta.dropped > 0, 0, xp.minimum(moved, 1)), targets)
    matters = occupied[:, None] * xp.minimum(moved, 1) > MATTERS
    fails = ((quanta.dropped > 0) & _is_near(least_detuning, width, size, cutoff) & matters).any()

    # Longer paths are searched from the most populated levels, along the strongest steps.
    starts = largest(occupied, min(len(targets), most_starts))
    if xp is np:
        starts = starts[: max((occupied > MATTERS).sum(), 1)]
    chosen = largest(size * mixing, min(couplings.most_hops, _MOST_HOPS))
    hops = unpacked(from_each_row(packed([elements.real, elements.imag, targets, mixing]), chosen))
    steps = packed([*hops, *_Quanta.of(tones, rows(couplings.hop_tones, chosen), modulates=False)])
    least = xp.where((quanta.dropped > 0) & (size > 0), least_detuning, np.inf).min()
    levels = _Levels(energies, widths, steps, steps.shape[1], least)
    if couplings.diagonals.size:
        # A deep modulation changes the strength of a hop, whatever its frequency.
        diagonals = couplings.diagonals * modulations.peak[None]
        depths = abs(rows(diagonals, rows(targets, starts)) - rows(diagonals, starts)[:, None])
        is_deep = (modulations.dropped > 0) & (
            depths.max((0, 1), where=rows(matters, starts)[..., None], initial=0)
            > _NOT_SMALL * abs(modulations.frequency)
        )
        fails |= is_deep.any()
        steps = xp.concatenate([steps, _modulation_steps(couplings, tones)], 1)
        slowest = xp.where(modulations.dropped > 0, abs(modulations.frequency), np.inf).min()
        levels = levels._replace(steps=steps, least_dropped=xp.minimum(least, slowest))
    return _search(levels, starts, rows(occupied, starts), cutoff, fails)


def _modulation_steps(couplings: Couplings, tones: Tones) -> Numbers:
    """The deepest modulations, in the layout of `_Levels.steps`.

    One with no carrier counts as a cosine that swings over its range.
    """
    xp = namespace(couplings, tones)
    own = tones.at(couplings.modulation_tones)
    swing = xp.where(own.frequency == 0, xp.minimum((own.high - own.low) / 4, own.peak), own.peak)
    elements = couplings.diagonals * swing[None]
    quanta = _Quanta.of(tones, couplings.modulation_tones[None], modulates=True)
    targets = xp.arange(len(elements), dtype=np.int32)[:, None]
    steps = packed([elements.real, elements.imag, targets, xp.zeros_like(elements.real), *quanta])
    depths = abs(elements - elements[:1]).max(0)
    return xp.take(steps, largest(depths, min(len(depths), _MOST_MODULATIONS)), 1, mode="clip")


def _spread(occupied: Numbers, shares: Numbers, targets: Numbers) -> Numbers:
    """The amplitudes relative to the largest, raised to what a few kept hops can bring there."""
    xp = namespace(occupied, shares)
    occupied = occupied / occupied.max()
    for _ in range(min(UNSEEN_HOPS, len(targets) - 1)):
        occupied = xp.maximum(occupied, (shares * rows(occupied, targets)).max(1))
    return occupied


def _amplitude(strength: Numbers, least_detuning: Numbers, duration: Numbers) -> Numbers:
    """M min(T, 2/|Δ|), the amplitude that a process moves. Above 1 it is an angle in radians."""
    xp = namespace(strength, least_detuning, duration)
    return strength * xp.minimum(duration, 2 / xp.maximum(least_detuning, _TINY))


def _is_near(
    least_detuning: Numbers, width: Numbers, strength: Numbers, cutoff: Numbers
) -> Numbers:
    """Whether |Δ| is within half the cutoff or the levels' width, or not large beside M."""
    return (
        (least_detuning <= cutoff / 2)
        | (least_detuning <= width)
        | (_NOT_SMALL * least_detuning <= strength)
    )


class _Progress(NamedTuple):
    """The state of `_search` between two passes."""

    passes_done: Numbers
    found: Numbers  # `(starts · levels, 2)`: the processes of the last pass
    fails: Numbers


def _search(
    levels: _Levels, starts: Numbers, occupied: Numbers, cutoff: Numbers, fails: Numbers
) -> Numbers:
    """Whether a path from one of these levels, the fullest first, is a process that was lost.

    Passes come in pairs. The first finds the resonant paths with a dropped term, and the second
    looks for kept processes that those only correct. One loop serves both, to compile one.
    """
    xp = namespace(levels, starts)
    size, moments = levels.energies.shape
    together = len(starts) if xp is np else min(len(starts), _STARTS_IN_A_PASS)
    # Denominators are taken between the pulses, and once more where those move the levels most.
    displaced = abs(levels.energies - levels.energies[:, :1]).sum(0).argmax()
    passes = 2 * min(moments, 2)

    def after_a_pass(state: _Progress) -> _Progress:
        number, lost, fails = state
        chosen = number // passes * together + np.arange(together, dtype=np.int32)
        is_second = number % 2 == 1
        moment = xp.where(number % passes < 2, 0, displaced)
        walk = _Walk(levels, rows(starts, chosen), rows(occupied, chosen), moment, cutoff)
        found = walk.processes(is_second, lost)
        fails = fails | xp.isinf(found).any() | (is_second & _exceeds(lost, found))
        return _Progress(number + 1, found, fails)

    def goes_on(state: _Progress) -> Numbers:
        first = state.passes_done // passes * together
        return ~state.fails & (first < len(starts)) & (rows(occupied, first) > MATTERS)

    nothing = xp.zeros((together * size, 2), levels.steps.dtype)
    return while_loop(
        goes_on, after_a_pass, _Progress(xp.asarray(0, np.int32), nothing, fails)
    ).fails


def _exceeds(lost: Numbers, kept: Numbers) -> Numbers:
    """Whether any lost process is more than a small correction to the kept one beside it."""
    return (lost > CORRECTION * kept).any()


class _Paths(NamedTuple):
    """The paths in the beam, as arrays of shape `(starts, paths)`."""

    re: Numbers  # the two parts of M/Δ, its admixture to the state
    im: Numbers
    level: Numbers
    denominator: Numbers  # |Δ|, or |M| if that is more
    # The strength of the weakest resonant process on its way. It is infinite if there is none.
    bottleneck: Numbers


class _Walk:
    """The beam search from some levels."""

    def __init__(
        self, levels: _Levels, starts: Numbers, occupied: Numbers, moment: Numbers, cutoff: Numbers
    ) -> None:
        self.xp = xp = namespace(levels, starts)
        self.steps = levels.steps
        self.starts = starts[:, None, None]
        self.cutoff = cutoff
        self.occupied = occupied[:, None, None]
        size, count, _ = levels.steps.shape
        self.modulates = (np.arange(count) >= levels.hop_count)[None, None]
        # A modulation counts relative to its value at the start, which is only a common phase.
        self.common = rows(levels.steps, starts)[:, None, :, :2] * self.modulates[..., None]
        self.strongest = modulus(levels.steps[..., 0], levels.steps[..., 1]).max()
        # A dropped step changes Δ by so much that before or after it |Δ| is at least `far`.
        self.far = levels.least_dropped / 2
        # A row for each start and level: E_k - E_i at the moment, its range, and the two widths.
        gaps = levels.energies[None] - rows(levels.energies, starts)[:, None]
        widths = levels.widths[None] + rows(levels.widths, starts)[:, None]
        now = xp.take(gaps, moment, -1, mode="clip")
        self.gaps = packed([now, gaps.min(-1), gaps.max(-1), widths]).reshape(-1, 4)
        self.first_rows = size * np.arange(len(starts), dtype=np.int32)[:, None, None]
        self.width = max(min(4 * size, MOST_PATHS), count)

    def processes(self, only_kept: Numbers, lost: Numbers) -> Numbers:
        """For each start and level, the largest strength and amplitude of a process between them.

        With `only_kept` they are the kept ones, as far as needed to outweigh those `lost`.
        Otherwise they are the lost ones, with infinity for one that can be no correction.
        """
        xp = self.xp
        zero = xp.zeros((len(self.starts), self.width), self.steps.dtype)
        # Each beam starts with one path of no steps. The other slots are empty: their M/Δ is zero.
        first = zero + (np.arange(self.width) == 0)[None]
        paths = _Paths(first, zero, zero + self.starts[..., 0], zero, zero + np.inf)
        quanta = _Quanta(zero, zero, zero, zero, zero, zero - FOR_EVER, zero + FOR_EVER)

        def goes_on(state: tuple[Numbers, Numbers, Numbers]) -> Numbers:
            count, beam, found = state
            is_needed = xp.where(only_kept, _exceeds(lost, found), ~xp.isinf(found).any())
            return is_needed & (count < _MOST_STEPS) & (beam[..., :2] != 0).any()

        def step(state: tuple[Numbers, Numbers, Numbers]) -> tuple[Numbers, Numbers, Numbers]:
            count, beam, found = state
            return count + 1, *self._extended(count, beam, found, only_kept)

        start = xp.asarray(0, np.int32), packed([*paths, *quanta]), xp.zeros_like(lost)
        _, _, found = while_loop(goes_on, step, start)
        return found

    def _extended(
        self, count: Numbers, beam: Numbers, found: Numbers, only_kept: Numbers
    ) -> tuple[Numbers, Numbers]:
        """The beam and the processes after one more step. Axes are starts, paths and steps."""
        xp = self.xp
        # The last axis of the beam holds the fields of `_Paths`, and then those of `_Quanta`.
        fields = unpacked(beam[:, :, None])
        path = _Paths(*fields[: len(_Paths._fields)])
        so_far = _Quanta(*fields[len(_Paths._fields) :])
        path_ends = beam[..., _Paths._fields.index("level")].astype(np.int32)
        re, im, target, mixing, *own = unpacked(rows(self.steps, path_ends))
        step = _Quanta(*own)
        quanta = so_far.then(step)
        level = target.astype(np.int32)
        re, im = re - self.common[..., 0], im - self.common[..., 1]
        limit = _STRONGEST_SIDEBAND * path.denominator / xp.maximum(modulus(re, im), _TINY)
        share = xp.where(self.modulates, xp.minimum(limit, 1), 1)

        # A lost process ends at a resonance, since the level there is a start of its own. Only a
        # dropped modulation may follow a kept resonance, to drive between its dressed states.
        is_dressed = xp.isfinite(path.bottleneck) & (so_far.dropped == 0)
        is_allowed = xp.where(
            only_kept, step.dropped == 0, ~is_dressed | self.modulates & (step.dropped > 0)
        )
        share = xp.where(is_allowed & (quanta.duration > 0), share, 0)
        re, im = share * (path.re * re - path.im * im), share * (path.re * im + path.im * re)
        # Kept paths add up in magnitude: a process may be corrected even where they cancel.
        re, im = xp.where(only_kept, modulus(re, im), re), xp.where(only_kept, 0, im)
        re, im, bottleneck = _merged(re, im, path.bottleneck, quanta.label, level)
        M = modulus(re, im)

        # Judge each extended path as a process from its start to its new level.
        place = self.first_rows + level
        gap, low, high, widths = unpacked(rows(self.gaps, place))
        detuning = gap + quanta.frequency
        width = widths + quanta.rate
        least_detuning = least_between(low + quanta.frequency, high + quanta.frequency)
        # Off resonance, independent steps leave Δ times the product of their admixtures.
        independent = xp.where(count > 0, abs(detuning) * modulus(path.re, path.im) * mixing, 0)
        strength = xp.where(only_kept, xp.minimum(M, bottleneck), xp.maximum(M - independent, 0))
        moved = _amplitude(strength, least_detuning - width, quanta.duration)
        is_lost = (quanta.dropped > 0) & _is_near(least_detuning, width, strength, self.cutoff)
        is_lost &= self.occupied * xp.minimum(moved, 1) > MATTERS
        # A correction has dropped terms whose frequencies cancel, so it takes two of them.
        sizes = xp.where(quanta.dropped[..., None] == 1, np.inf, packed([strength, moved]))
        sizes = xp.where(((only_kept | is_lost) & (level != self.starts))[..., None], sizes, 0)
        sizes = xp.where(strength[..., None] > 0, sizes, 0)

        # Divide by the new energy denominator, and prune the paths that can no longer matter.
        inverse_time = 1 / xp.maximum(quanta.duration, _TINY)
        is_resonant = abs(detuning) <= xp.maximum(width, inverse_time)
        is_new = (quanta.dropped == 0) & (level != self.starts)
        is_new &= ~only_kept | (moved > rows(found[:, 1], place))
        denominator = xp.maximum(xp.maximum(abs(detuning) - quanta.bridged, M), inverse_time)
        weight = M / denominator
        reach = self.strongest * quanta.duration
        is_short_of_far = (quanta.dropped == 0) & ~only_kept & (abs(detuning) < self.far)
        reach *= xp.where(is_short_of_far, xp.minimum(self.strongest / self.far, 1), 1)
        is_alive = (self.occupied * weight * reach > MATTERS / 2) & (weight > _LEAST_ADMIXTURE)
        is_alive &= ~is_resonant | is_new & (only_kept | self.modulates.any())
        sign = xp.where((detuning > 0) & ~only_kept & ~is_resonant, -1, 1)
        factor = xp.where(is_alive, sign / denominator, 0)

        # The strongest of the survivors are the next beam.
        bottleneck = xp.where(is_resonant, xp.minimum(M, bottleneck), bottleneck)
        paths = packed([factor * re, factor * im, target, denominator, bottleneck, *quanta])
        best = largest(abs(paths[..., :2]).sum(-1).reshape(len(beam), -1), self.width)
        beam = from_each_row(paths.reshape(len(beam), -1, paths.shape[-1]), best)
        return beam, gathered(np.maximum, found, place.ravel(), sizes.reshape(-1, 2))


def _merged(
    re: Numbers, im: Numbers, bottleneck: Numbers, label: Numbers, level: Numbers
) -> list[Numbers]:
    """Sum the paths that differ only in the order of their steps, into the first of them.

    Those are the paths of one start with equal labels and levels. They are found by sorting.
    """
    xp = namespace(re, level)
    shape = re.shape
    # Knuth's multiplicative hash, in integers that wrap around.
    keys = label.astype(np.uint32) * np.uint32(2654435761) + level.astype(np.uint32)
    keys = keys.reshape(len(re), -1)
    numbers = np.arange(re.size, dtype=np.int32).reshape(keys.shape)
    order = (xp.argsort(keys, 1).astype(np.int32) + numbers[:, :1]).ravel()
    keys = rows(keys.ravel(), order).reshape(keys.shape)
    heads = xp.where(keys != xp.roll(keys, 1, 1), numbers, numbers[:, :1])
    first = rows(order, (np.maximum.accumulate if xp is np else lax.cummax)(heads, 1).ravel())
    # The bottleneck of the sum is the harmonic mean of theirs, weighted by their strengths.
    size = abs(re) + abs(im)
    table = packed([re, im, size, size / xp.maximum(bottleneck, _TINY)]).reshape(-1, 4)
    sums = gathered(np.add, xp.zeros_like(table), first, rows(table, order))
    re, im, size, weighted = unpacked(sums.reshape(*shape, 4))
    return [re, im, xp.where(weighted > 0, size / xp.maximum(weighted, _TINY), np.inf)]
