"""Whether dissipation moves population through a term that an approximation dropped.

A hop V that misses resonance by Δ admixes S = V/Δ of another level. To first order, the
Schrieffer-Wolff transformation that removes it turns a jump operator L into L + [S, L]. So the
hop *lends* a transition from i to f the rate κ |⟨f|[S, L]|i⟩|², about κ (V/Δ)². That is Purcell
decay if L is the loss of a resonator, and incoherent exchange if it is dephasing. A jump on another
site commutes with S, and lends nothing.

Counter-rotating terms always lend a little, so a lent transition counts only if it changes where
the population ends up. The kept transitions that are much faster form a directed graph: those of
the jumps, and those that kept hops lend by the same formula. The lent one is a small correction if
that graph empties i for good, or leads from i and from f to the same closed class of levels.

The code runs on NumPy's arrays as well as JAX's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._arrays import Numbers, namespace
from ..linalg.either import while_loop
from .carriers import Role, Table
from .couplings import Couplings, bands_of, entries_of
from .lookups import gathered, largest, rows
from .resonances import CORRECTION, MATTERS, UNSEEN_HOPS

# Of a dense jump operator, only this many of the strongest diagonals lend rates.
_MOST_BANDS = 32
# If less than this share of SL is left in SL - LS, it is taken for the rounding of the detunings.
_CANCELLED = 1e-4
# A floor under denominators, which single precision still holds.
_TINY = 1e-30


class _Channel(NamedTuple):
    """A term of a jump operator, times the root of its mean rate from `start` to `stop`."""

    targets: Numbers  # (levels, bands)
    elements: Numbers  # (levels, bands)
    start: Numbers
    stop: Numbers
    is_dropped: bool


class _Edges(NamedTuple):
    """Transitions between levels. The level after the last takes what a non-Hermitian H loses."""

    source: Numbers
    target: Numbers
    rate: Numbers
    start: Numbers
    stop: Numbers
    is_lent: Numbers  # whether it exists only through a dropped term
    share: Numbers  # the amplitude that it can bring to its target, over that of its source
    is_coherent: Numbers  # whether it is a hop of the Hamiltonian, and not a decay

    def flat(self) -> "_Edges":
        """The broadcast fields as 1-d arrays. Idle edges are removed on the host, else zeroed."""
        xp = namespace(self)
        fields = _Edges(*xp.broadcast_arrays(*map(xp.asarray, self)))
        acts = (fields.source != fields.target) & (fields.stop > fields.start)
        if xp is np:
            acts &= (fields.rate > 0) | (fields.share > 0)
            return _Edges(*(x[acts] for x in fields))
        edges = _Edges(*(x.ravel() for x in fields))
        rate, share = (xp.where(acts.ravel(), x, 0) for x in (edges.rate, edges.share))
        return edges._replace(rate=rate, share=share)


def lends_a_decay(table: Table, couplings: Couplings | None, occupied: Numbers | None) -> Numbers:
    """Whether a dropped term lends a transition that changes where the population ends up.

    `occupied` holds the state's amplitude in each level. With None, any state is allowed for.
    """
    channels = list(_channels(table))
    has_losses = couplings is not None and couplings.losses is not None
    if not (has_losses or any(couplings or channel.is_dropped for channel in channels)):
        return np.False_
    xp = namespace(table, occupied)
    size = table.size
    parts = (edges.flat() for edges in _transitions(table, couplings, channels))
    edges = _Edges(*map(xp.concatenate, zip(*parts, strict=True)))
    if not len(edges.rate):
        return np.False_
    reached = xp.ones(size + 1, edges.share.dtype)
    if occupied is not None:
        reached = xp.pad(occupied / occupied.max(), (0, 1)).astype(reached.dtype)
        for _ in range(UNSEEN_HOPS):
            brought = edges.share * rows(reached, edges.source)
            reached = gathered(np.maximum, reached, edges.target, brought)
    events = xp.minimum(edges.rate * (edges.stop - edges.start), 1)
    matters = edges.is_lent & (rows(reached, edges.source) ** 2 * events > MATTERS**2)

    def after_the_fastest(state: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        """Judge the fastest of the lent transitions that are still undecided."""
        undecided, _ = state
        number = xp.where(undecided, edges.rate, -1).argmax()
        lent = _Edges(*(rows(x, number) for x in edges))
        # What outweighs the fastest also outweighs the others that act at the same time.
        is_small = _are_corrections(edges, lent, size + 1)
        is_small &= (edges.start == lent.start) & (edges.stop == lent.stop)
        return undecided & ~is_small, ~rows(is_small, number)

    def goes_on(state: tuple[Numbers, Numbers]) -> Numbers:
        undecided, fails = state
        return undecided.any() & ~fails

    _, fails = while_loop(goes_on, after_the_fastest, (matters, xp.asarray(False)))
    return fails


def _channels(table: Table) -> Iterator[_Channel]:
    """A channel for each term of a jump operator, kept or dropped."""
    xp = namespace(table)
    for number, (role, kernel) in enumerate(zip(table.roles, table.kernels, strict=True)):
        if not role.is_a_jump or (entries := entries_of(kernel)) is None or not len(entries.rows):
            continue
        own = table.tones_of(number)
        tones = table.tones.at(own)
        durations = xp.maximum(tones.stop - tones.start, 0)
        # A tone of a rate adds nothing to its mean if it goes through whole periods.
        lasting = xp.where(abs(tones.frequency) * durations < 2 * np.pi, durations, 0)
        events = (abs(rows(table.constants, own)) * tones.peak * lasting).sum()
        start, stop = tones.start.min(), tones.stop.max()
        targets, elements = bands_of(entries, table.size)
        elements = elements * xp.sqrt(events / xp.maximum(stop - start, _TINY))
        yield _Channel(targets, elements, start, stop, role is Role.DROPPED_JUMP)


def _transitions(
    table: Table, couplings: Couplings | None, channels: list[_Channel]
) -> Iterator[_Edges]:
    """All the edges of the graph: jumps, coherent hops, losses, and the rates that hops lend."""
    xp = namespace(table)
    size = table.size
    levels = xp.arange(size, dtype=np.int32)[:, None]
    sink = np.int32(size)
    first, last = table.tones.start.min(), table.tones.stop.max()
    kept = [channel for channel in channels if not channel.is_dropped]
    losses = None if couplings is None else couplings.losses
    # For each level, the rate at which it is left, and each channel's diagonal element.
    decay = xp.zeros(size, first.dtype) if losses is None else losses
    diagonals = []
    for channel in kept:
        stays = channel.targets == levels
        decay = decay + xp.where(stays, 0, abs(channel.elements) ** 2).sum(1)
        diagonals.append(xp.where(stays, channel.elements, 0).sum(1))

    for targets, elements, start, stop, is_dropped in channels:
        rate = abs(elements) ** 2
        filled = xp.minimum(rate / (1 / (stop - start) + abs(rows(decay, targets))), 1)
        share = xp.sqrt(filled) * (not is_dropped)
        yield _Edges(levels, targets, rate, start, stop, is_dropped, share, is_coherent=False)
    if couplings is None:
        return

    targets = couplings.targets
    V = couplings.at_peaks(table.tones)
    hops = table.tones.at(couplings.hop_tones[None])
    detunings = couplings.detunings(table.tones)
    detuning = xp.clip(0, detunings.min(-1), detunings.max(-1))
    is_lent = hops.dropped > 0
    strength = abs(V)
    when = (hops.start, hops.stop)
    damping = xp.maximum(abs(rows(decay, targets)) / 2, 1 / (hops.stop - hops.start))
    share = xp.where(is_lent, 0, xp.minimum(strength / xp.maximum(abs(detuning) / 2, damping), 1))
    yield _Edges(
        levels,
        targets,
        0 * strength,
        hops.start,
        hops.stop,
        is_lent=False,
        share=share,
        is_coherent=True,
    )

    # Near resonance the rate saturates, or the decay of the hop's coherence limits it. Differences
    # of rates leave out the decay of other sites, which must still commute with S.
    width = abs(rows(decay, targets) - decay[:, None]) / 2
    for diagonal in diagonals:
        width = width + abs(rows(diagonal, targets) - diagonal[:, None]) ** 2 / 2
    S = V / (detuning + 1j * xp.maximum(xp.hypot(np.sqrt(2) * strength, width), 1e-15))
    if losses is not None:
        yield _decays(levels, sink, abs(losses)[:, None], (first, last), is_lent=False)
        rate = abs(S) ** 2 * abs(rows(losses, targets) - losses[:, None])
        yield _decays(levels, sink, rate, when, is_lent)
    for channel in kept:
        start, stop = xp.maximum(hops.start, channel.start), xp.minimum(hops.stop, channel.stop)
        for ends, sizes in _commutator(targets, S, channel):
            window = start[..., None], stop[..., None]
            yield _decays(levels[..., None], ends, sizes**2, window, is_lent[..., None])


def _decays(
    source: Numbers, target: Numbers, rate: Numbers, when: tuple[Numbers, Numbers], is_lent: Numbers
) -> _Edges:
    """Incoherent edges that are not counted as filling their targets."""
    start, stop = when
    return _Edges(source, target, rate, start, stop, is_lent, share=0.0, is_coherent=False)


def _commutator(
    targets: Numbers, S: Numbers, channel: _Channel
) -> Iterator[tuple[Numbers, Numbers]]:
    """The targets and magnitudes of [S, L], as `(levels, hops, bands)`, some bands at a time."""
    xp = namespace(S, channel)
    count = channel.elements.shape[1]
    strongest = largest(abs(channel.elements).max(0), min(count, _MOST_BANDS))
    # The host takes one band at a time to save memory, and XLA all at once to compile less.
    for bands in strongest[:, None] if xp is np else [strongest]:
        landings, L = (
            xp.take(x, bands, 1, mode="clip") for x in (channel.targets, channel.elements)
        )
        hop_first = S[..., None] * rows(L, targets)
        jump_first = L[:, None] * rows(S, landings).swapaxes(1, 2)
        one, other = rows(landings, targets), rows(targets, landings).swapaxes(1, 2)
        larger = xp.maximum(abs(hop_first), abs(jump_first))
        sizes = xp.where(one == other, abs(hop_first - jump_first), larger)
        ends = xp.where(abs(hop_first) == larger, one, other)
        yield ends, xp.where(sizes > _CANCELLED * larger, sizes, 0)


def _are_corrections(edges: _Edges, lent: _Edges, size: int) -> Numbers:
    """For each edge, whether the transitions that outweigh `lent` make it a small correction."""
    xp = namespace(edges)
    overlap = xp.minimum(edges.stop, lent.stop) - xp.maximum(edges.start, lent.start)
    mean_rate = edges.rate * (overlap / (lent.stop - lent.start))
    is_fast = ~edges.is_lent & (CORRECTION**2 * mean_rate > lent.rate)
    source, target = edges.source, edges.target
    lowest, roots = _closed_classes(source, target, is_fast, size)
    highest = _largest_reached(roots, source, target, is_fast)
    merges = (rows(lowest, source) == rows(lowest, target)) | (
        rows(highest, source) == rows(highest, target)
    )
    # A kept drive erases nothing by itself, but it fills a level again that decay empties.
    is_open = is_fast | edges.is_coherent & (edges.share > MATTERS) & (overlap > 0)
    _, roots = _closed_classes(source, target, is_open, size)
    stays_filled = _largest_reached(roots, target, source, is_open) >= 0
    return merges | ~rows(stays_filled, source)


def _closed_classes(
    source: Numbers, target: Numbers, is_open: Numbers, size: int
) -> tuple[Numbers, Numbers]:
    """A closed class is a set of levels that reach just each other. Its last level is its root.

    Returns the lowest root that each level reaches, and each level's number if it is a root, or -1.
    """
    xp = namespace(source, is_open)
    numbers = xp.arange(size, dtype=np.int32)
    last = _largest_reached(numbers, source, target, is_open)
    lowest = -_largest_reached(-last, source, target, is_open)
    return lowest, xp.where((lowest == numbers) & (last == numbers), numbers, -1)


def _largest_reached(
    values: Numbers, source: Numbers, target: Numbers, is_open: Numbers
) -> Numbers:
    """For each level, the largest value among the levels that open edges lead to from there."""
    xp = namespace(values, source, is_open)
    target = xp.where(is_open, target, source)

    def step(state: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        old, _ = state
        new = gathered(np.maximum, old, source, rows(old, target))
        return new, (new != old).any()

    def goes_on(state: tuple[Numbers, Numbers]) -> Numbers:
        _, changed = state
        return changed

    reached, _ = while_loop(goes_on, step, (values, xp.asarray(True)))
    return reached
