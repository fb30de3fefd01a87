"""A Hamiltonian in a frame, with what an approximation dropped, as tables for perturbation theory.

H is a diagonal E, plus *hops* V f(t) exp(iνt), each of which takes a level i to a level k, plus
*modulations*, which are diagonal. Each f(t) exp(iνt) is a *tone*.

The code runs on NumPy's arrays as well as JAX's.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from .._arrays import Numbers, namespace
from ..signals import Constant, Signal
from ..signals.base import Mapped, Product, Shifted
from ..signals.envelopes import Extent, Factor, extent_by_formula, factorised
from ..signals.tones import tones
from .dropped import Dropped
from .fourier import is_on_grid
from .kernel import Entries, Kernel, scatter
from .pointwise import parts_of

# A matrix with more diagonals than this, most of them nearly empty, is not stored by diagonals.
_MOST_BANDS = 96


class Tones(NamedTuple):
    """An array for each property of the tones. The last five are the envelope's `Extent`."""

    frequency: Numbers
    dropped: Numbers  # 1 or 0
    low: Numbers
    high: Numbers
    start: Numbers
    stop: Numbers
    rate: Numbers

    def at(self, index: Numbers) -> "Tones":
        return Tones(*(rows(x, index) for x in self))

    @property
    def peak(self) -> Numbers:
        xp = namespace(self)
        return xp.where(self.stop > self.start, xp.maximum(-self.low, self.high), 0)


class Couplings(NamedTuple):
    """Elements are complex, and include the constant factors of their tones."""

    energies: Numbers  # (levels,)
    targets: Numbers  # (levels, hops), where each hop takes each level
    elements: Numbers  # (levels, hops)
    hop_tones: Numbers  # (hops,)
    diagonals: Numbers  # (levels, modulations)
    modulation_tones: Numbers  # (modulations,)
    most_hops: int  # from any one level


class _Tone(NamedTuple):
    term: int  # the number of its term in the record, the dropped ones first
    constant: Numbers
    frequency: Numbers
    factors: tuple[int, ...]  # by their numbers in `Terms.factors`
    conjugated: tuple[bool, ...]  # for each complex factor


class Terms:
    """The terms of a record, taken apart into tones.

    Attributes:
        factors: The distinct factors of their envelopes, whose extents the caller finds.
    """

    def __init__(self, record: Dropped) -> None:
        self._record, self._tones = record, list[_Tone]()
        # A moving potential on a grid has no tones.
        self._kept = [x for x in record.kept or () if not (x.signal and x.signal._is_field)]
        signals = [(term.envelope, term.frequency) for term in record.terms]
        signals += [(signal or Constant(1.0), 0.0) for signal, _ in self._kept]
        found: dict[tuple[int, ...], Factor] = {}
        for number, (signal, frequency) in enumerate(signals):
            for envelope, carrier in tones(signal):
                own = factorised(envelope)[1]
                keys = [(id(factor), *map(id, delays)) for factor, delays in own]
                found |= dict(zip(keys, own, strict=True))
                constant, conjugated = _constant_of(envelope)
                places = tuple(map(list(found).index, keys))
                self._tones.append(_Tone(number, constant, frequency + carrier, places, conjugated))
        self.factors = list(found.values())
        self._is_dropped = np.array([tone.term < len(record.terms) for tone in self._tones])

    def extents_by_formula(self, ends: Numbers) -> list[Extent] | None:
        """Those of `factors` between two times, if each has a formula."""
        extents = []
        for signal, delays in self.factors:
            if (extent := extent_by_formula(signal, ends - sum(delays))) is None:
                return None
            extents.append(extent.later_by(sum(delays)))
        return extents

    def tones(self, extents: Sequence[Extent], ends: Numbers) -> Tones:
        """Between two times, given the extent of each of `factors`."""
        frequencies = [tone.frequency for tone in self._tones]
        xp = namespace(frequencies, extents, ends)
        one = xp.ones_like(ends[0])
        whole = Extent(one, one, ends[0], ends[1], 0 * one)
        table = xp.stack([x for extent in (*extents, whole) for x in extent]).reshape(-1, 5)
        # Each tone gets as many factors as any has, with the constant 1 for those that it lacks.
        most = max(len(tone.factors) for tone in self._tones) + 1
        places = [(*tone.factors, *[len(extents)] * most)[:most] for tone in self._tones]
        factors = (Extent(*rows(table, own).T) for own in np.array(places, np.int32).T)
        low, high, start, stop, rate = functools.reduce(Extent.times, factors)
        # Over a short span, any signal that passes through zero seems to vary this fast.
        rate = xp.fmax(rate - 2 / (ends[1] - ends[0]), 0)
        # With a traced `cutoff` or frequency, a tone is both kept and dropped, once with no weight.
        dropped = (self._is_dropped & (self._constants != 0)).astype(low.dtype)
        return Tones(xp.stack(frequencies).astype(low.dtype), dropped, low, high, start, stop, rate)

    @functools.cached_property
    def _constants(self) -> Numbers:
        constants = [tone.constant for tone in self._tones]
        return namespace(constants).stack(constants) + 0j

    @property
    def cutoffs(self) -> Numbers:
        """For each tone. A kept one gets that of the last dropped term."""
        cutoffs = [term.cutoff for term in self._record.terms]
        places = np.array([tone.term for tone in self._tones], np.int32)
        return rows(namespace(cutoffs).stack(cutoffs), places)

    def couplings(self, tones: Tones) -> Couplings | None:
        """None if the record is no Hamiltonian's, or if nothing couples the levels."""
        if self._record.kept is None:
            return None
        size, count = self._record.size, len(self._record.terms)
        energies, hops, modulations = np.zeros(size), {}, {}
        kernels = [x.kernel for x in self._record.terms] + [x.kernel for x in self._kept]
        for number, kernel in enumerate(kernels):
            if (entries := _entries(kernel)) is None:
                continue
            on_diagonal = entries.rows == entries.columns
            if on_diagonal.any():
                levels, _, values = entries.select(on_diagonal)
                diagonal = scatter((size,), levels, values).join()
                if number >= count and self._kept[number - count].signal is None:
                    energies = energies + diagonal.real
                else:
                    modulations[number] = np.arange(size)[:, None], diagonal[:, None]
            if not on_diagonal.all():
                hops[number] = _bands(entries.select(~on_diagonal), size)
        if not hops:
            return None
        are_equal = self._are_equal(tones)
        targets, elements, hop_tones = self._columns(hops, are_equal)
        _, diagonals, modulation_tones = self._columns(modulations, are_equal)
        most = self._most_hops(hops)
        if namespace(elements) is not np:
            # XLA works out large constants very slowly.
            targets = lax.optimization_barrier(targets)
        return Couplings(energies, targets, elements, hop_tones, diagonals, modulation_tones, most)

    def _most_hops(self, bands: dict[int, tuple[np.ndarray, Numbers]]) -> int:
        """From any one level, not counting those that `_columns` merges away."""
        levels, count = np.arange(self._record.size)[:, None], len(self._record.terms)
        signals = [None] * count + [signal for signal, _ in self._kept]
        every = distinct = 0 * levels[:, 0]
        for number, (targets, _) in bands.items():
            own = (targets != levels).sum(1) * sum(tone.term == number for tone in self._tones)
            # Of the hops of Re f and Im f that `plus_hc` makes, one in four is left.
            is_a_part = isinstance(signal := signals[number], Mapped) and signal._is_real
            every, distinct = every + own, distinct + own / (4 if is_a_part else 1)
        return int(min(every.max(), np.ceil(distinct.max()) + 2))

    def _are_equal(self, tones: Tones) -> Numbers:
        """For each pair of tones. Under `jit`, only their numbers tell that two are one signal."""
        table = namespace(tones).stack(tones, -1)
        kinds = _numbered([tone.conjugated for tone in self._tones])
        return (table[:, None] == table[None]).all(-1) & (kinds[:, None] == kinds[None])

    def _columns(
        self, bands: dict[int, tuple[np.ndarray, Numbers]], are_equal: Numbers
    ) -> tuple[np.ndarray, Numbers, Numbers]:
        """Targets, elements and tones, with a column for each band of each term under each tone.

        Equal tones on equal bands are summed in the first. `plus_hc` writes f·A + h.c. as Re f and
        Im f times two operators, and half of the tones of those cancel.
        """
        size = self._record.size
        used = np.array([i for i, tone in enumerate(self._tones) if tone.term in bands], np.int32)
        if not len(used):
            return np.zeros((size, 0), np.int32), np.zeros((size, 0), complex), used
        targets, values = zip(*(bands[self._tones[i].term] for i in used), strict=True)
        xp, widths = namespace(values, are_equal, self._constants), [x.shape[1] for x in targets]
        patterns = _numbered([x.tobytes() for x in targets])
        first = (are_equal[used][:, used] & (patterns[:, None] == patterns[None])).argmax(1)
        starts = (np.cumsum(widths) - widths).astype(np.int32)
        owners = np.repeat(np.arange(len(used), dtype=np.int32), widths)
        places = (rows(starts, first) - starts)[owners] + np.arange(len(owners), dtype=np.int32)
        elements = xp.concatenate(values, 1) * self._constants[used[owners]][None]
        elements = gathered(np.add, xp.zeros_like(elements.T), places, elements.T).T
        targets = np.concatenate(targets, 1).astype(np.int32)
        return targets, elements, are_equal.argmax(1)[used[owners]]


def _constant_of(envelope: Signal, is_conjugated: bool = False) -> tuple[Numbers, tuple[bool, ...]]:
    """Its constant factor, and for each other complex factor whether that is conjugated."""
    match envelope:
        case Constant():
            return envelope.value.conj() if is_conjugated else envelope.value, ()
        case Product():
            parts = [_constant_of(operand, is_conjugated) for operand in envelope.operands]
            return functools.reduce(lambda a, b: (a[0] * b[0], a[1] + b[1]), parts)
        case Mapped() | Shifted():
            return _constant_of(envelope.operands[0], is_conjugated != isinstance(envelope, Mapped))
    return 1.0, () if envelope._is_real else (is_conjugated,)


def _numbered(items: Sequence[object]) -> np.ndarray:
    """A number for each, which equal ones share."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items])


def _entries(kernel: Kernel) -> Entries | None:
    """On a grid, those of the potential."""
    if not is_on_grid(kernel):
        return kernel.entries()
    parts = parts_of(kernel)
    return parts.position.entries() if parts and parts.position else None


def _bands(entries: Entries, size: int) -> tuple[np.ndarray, Numbers]:
    """The rows and the values of a matrix's elements, as arrays of shape `(columns, bands)`."""
    places, columns, values = entries
    offsets, band = np.unique(places - columns, return_inverse=True)
    if len(offsets) > max(_MOST_BANDS, 2 * np.bincount(columns).max()):
        # The elements are scattered, so take the first of each column, the second, and so on.
        order = np.argsort(columns, kind="stable")
        band[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
    targets = np.tile(np.arange(size, dtype=np.int32)[:, None], (1, band.max() + 1))
    targets[columns, band] = places
    return targets, scatter(targets.shape, (columns, band), values).join()


def rows(table: Numbers, index: Numbers) -> Numbers:
    """`table[index]`, without the code for negative indices."""
    return namespace(table, index).take(table, index, axis=0, mode="clip")


def gathered(by: np.ufunc, table: Numbers, index: Numbers, values: Numbers) -> Numbers:
    """`table`, with `values` joined to the rows `index` by `np.add` or `np.maximum`."""
    xp = namespace(table, index, values)
    if xp is np:
        by.at(table := table.copy(), index, values)
        return table
    place = xp.asarray(table).at[index]
    return (place.add if by is np.add else place.max)(values, mode="promise_in_bounds")
