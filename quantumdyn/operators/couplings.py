"""A Hamiltonian in a frame, with what an approximation dropped, as tables for perturbation theory.

H is a diagonal E, plus *hops* V f(t) exp(iνt), each of which takes a level i to a level k, plus
*modulations*, which are diagonal. Each f(t) exp(iνt) is a *tone*.

The code runs on NumPy's arrays as well as JAX's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from .._arrays import Numbers, namespace
from ..linalg.split import plus
from .carriers import Role, Table, Tones
from .fourier import is_on_grid
from .kernel import Entries, Kernel, scatter
from .lookups import gathered, rows
from .pointwise import parts_of

# A matrix with more diagonals than this, most of them nearly empty, is not stored by diagonals.
_MOST_BANDS = 96


class Couplings(NamedTuple):
    """The energies, hops and modulations of a Hamiltonian.

    Elements are complex, and include the constant factors of their tones.
    """

    energies: Numbers  # (levels, moments), for the moments of `_energies_over_time`
    losses: Numbers | None  # (levels,), the rates of decay in a non-Hermitian H
    targets: Numbers  # (levels, hops), where each hop takes each level
    elements: Numbers  # (levels, hops)
    hop_tones: Numbers  # (hops,), indices in the table's tones
    diagonals: Numbers  # (levels, modulations)
    modulation_tones: Numbers  # (modulations,)
    most_hops: int  # the most that start from any one level

    def at_peaks(self, tones: Tones) -> Numbers:
        """The `(levels, hops)` elements of the hops, at the peaks of their envelopes."""
        return self.elements * rows(tones.peak, self.hop_tones)[None]

    def detunings(self, tones: Tones) -> Numbers:
        """Δ = E_k - E_i + ν for each hop from i to k, as `(levels, hops, moments)`."""
        gaps = rows(self.energies, self.targets) - self.energies[:, None]
        return rows(tones.frequency, self.hop_tones)[None, :, None] + gaps


def couplings_of(table: Table) -> Couplings | None:
    """The couplings of a table's Hamiltonian, or None if no term of it couples two levels."""
    size = table.size
    hops, modulations = {}, {}  # targets and elements, by the index of their term
    energies = np.zeros(size)
    losses = None
    for number, (role, kernel) in enumerate(zip(table.roles, table.kernels, strict=True)):
        if role.is_a_jump or (entries := entries_of(kernel)) is None:
            continue
        on_diagonal = entries.rows == entries.columns
        if on_diagonal.any():
            levels, _, values = entries.select(on_diagonal)
            diagonal = scatter((size,), levels, values).join()
            if role is not Role.CONSTANT:
                modulations[number] = np.arange(size)[:, None], diagonal[:, None]
            else:
                energies = energies + diagonal.real
                if values.tidied().im is not None:
                    losses = plus(losses, -2 * diagonal.imag)
        if not on_diagonal.all():
            hops[number] = bands_of(entries.select(~on_diagonal), size)
    if not hops:
        return None
    are_equal = _are_equal(table)
    targets, elements, hop_tones = _columns(table, hops, are_equal)
    _, diagonals, modulation_tones = _columns(table, modulations, are_equal)
    if namespace(elements) is not np:
        # XLA works out large constants very slowly.
        targets = lax.optimization_barrier(targets)
    modulated = table.tones.at(modulation_tones)
    energies = _energies_over_time(energies, diagonals, modulated)
    most = _most_hops(table, hops)
    return Couplings(
        energies, losses, targets, elements, hop_tones, diagonals, modulation_tones, most
    )


def _energies_over_time(constant: Numbers, diagonals: Numbers, modulations: Tones) -> Numbers:
    """The `(levels, moments)` energies: between pulses, and at both extremes of each pulse.

    A pulse is a modulation with no carrier. The others that are on when it starts are taken at
    their peaks.
    """
    xp = namespace(constant, diagonals, modulations)
    low, high = modulations.low, modulations.high
    start, stop = modulations.start, modulations.stop
    if len(low) == 0:
        return constant[:, None]
    low, high = (xp.where((modulations.frequency == 0) & (stop > start), x, 0) for x in (low, high))
    idle = xp.clip(xp.zeros_like(low), low, high)
    peak = xp.where(-low > high, low, high)
    is_on = (start[None] <= start[:, None]) & (start[:, None] < stop[None])
    others = xp.where(is_on, peak[None], idle[None])
    own = np.eye(len(low), dtype=bool)
    moments = xp.concatenate([idle[None], *(xp.where(own, x[None], others) for x in (low, high))])
    # An imaginary element belongs to a complex envelope, whose range is symmetric.
    return constant[:, None] + (diagonals.real + diagonals.imag) @ moments.T


def _most_hops(table: Table, bands: dict[int, tuple[np.ndarray, Numbers]]) -> int:
    """The most hops from any one level, not counting those that `_columns` merges away."""
    levels = np.arange(table.size)[:, None]
    every = distinct = 0 * levels[:, 0]
    for number, (targets, _) in bands.items():
        own = (targets != levels).sum(1) * table.owners.count(number)
        # Of the hops of Re f and Im f that `plus_hc` makes, one in four is left.
        left = 0.25 if table.roles[number] is Role.QUADRATURE else 1
        every = every + own
        distinct = distinct + left * own
    return int(min(every.max(), np.ceil(distinct.max()) + 2))


def _are_equal(table: Table) -> Numbers:
    """Which pairs of tones are the same. Under `jit`, only their values can tell that."""
    numbers = namespace(table.tones).stack(table.tones, -1)
    kinds = _numbered(table.conjugated)
    return (numbers[:, None] == numbers[None]).all(-1) & (kinds[:, None] == kinds[None])


def _columns(
    table: Table, bands: dict[int, tuple[np.ndarray, Numbers]], are_equal: Numbers
) -> tuple[np.ndarray, Numbers, Numbers]:
    """Targets, elements and tones, with a column for each band of each term under each tone.

    Equal tones on equal bands are summed in the first. `plus_hc` writes f·A + h.c. as Re f and
    Im f times two operators, and half of the tones of those cancel.
    """
    size = table.size
    used = np.array([i for i, term in enumerate(table.owners) if term in bands], np.int32)
    if not len(used):
        return np.zeros((size, 0), np.int32), np.zeros((size, 0), complex), used
    targets, values = zip(*(bands[table.owners[i]] for i in used), strict=True)
    xp = namespace(values, are_equal, table.constants)
    widths = [x.shape[1] for x in targets]
    patterns = _numbered([x.tobytes() for x in targets])
    first = (are_equal[used][:, used] & (patterns[:, None] == patterns[None])).argmax(1)
    starts = (np.cumsum(widths) - widths).astype(np.int32)
    owners = np.repeat(np.arange(len(used), dtype=np.int32), widths)
    places = (rows(starts, first) - starts)[owners] + np.arange(len(owners), dtype=np.int32)
    elements = xp.concatenate(values, 1) * table.constants[used[owners]][None]
    elements = gathered(np.add, xp.zeros_like(elements.T), places, elements.T).T
    targets = np.concatenate(targets, 1).astype(np.int32)
    return targets, elements, are_equal.argmax(1)[used[owners]]


def _numbered(items: Sequence[object]) -> np.ndarray:
    """An integer label for each item, which equal items share."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items])


def entries_of(kernel: Kernel) -> Entries | None:
    """The elements of a kernel. On a grid they are those of its potential, or None."""
    if not is_on_grid(kernel):
        return kernel.entries()
    parts = parts_of(kernel)
    return parts.position.entries() if parts and parts.position else None


def bands_of(entries: Entries, size: int) -> tuple[np.ndarray, Numbers]:
    """For each column of a matrix, the rows and the values of its elements.

    Both have the shape `(columns, bands)`. A slot with no element holds a zero on the diagonal.
    """
    places, columns, values = entries
    offsets, band = np.unique(places - columns, return_inverse=True)
    if len(offsets) > max(_MOST_BANDS, 2 * np.bincount(columns).max()):
        # The elements are scattered, so take the first of each column, the second, and so on.
        order = np.argsort(columns, kind="stable")
        band[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
    targets = np.tile(np.arange(size, dtype=np.int32)[:, None], (1, band.max() + 1))
    targets[columns, band] = places
    return targets, scatter(targets.shape, (columns, band), values).join()
