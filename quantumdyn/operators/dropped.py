"""The record of what a rotating-wave approximation dropped, and how it travels to a solver.

Whether a dropped term matters depends on the times, on the state and on values that may be traced,
so only a solver can tell. See `solvers/envelopes.py`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import lax

from .._arrays import Numbers, is_traced, namespace
from ..linalg.split import Split
from ..signals import Signal
from ..signals.base import Sum
from ..signals.envelopes import Extent, Factor, Remark, extent_by_formula, factorised
from .constant import Operator, identity
from .driven import Term, TimeOperator, simplest
from .fourier import is_on_grid
from .kernel import Entries, scatter
from .resonances import MOST_HOPS, Couplings, Tones, has_a_resonance, may_combine

# A time that stands in for infinity, and whose square single precision still holds.
FOR_EVER = 1e15
# The largest array with which the host tries to rule out a resonance.
_MOST_ON_THE_HOST = 1 << 17


class Tone(NamedTuple):
    """envelope(t) · exp(i · frequency · t), in the frame."""

    envelope: Signal
    frequency: Numbers
    is_kept: Numbers


class Part(NamedTuple):
    """The sum of `tones`, or 1 without any, times `operator`. A mirrored one adds its conjugate."""

    operator: Operator
    tones: list[Tone] | None
    mirrored: bool


class Dropped(Remark):
    """The tones of an operator in a frame, kept or dropped, and a Hamiltonian's couplings."""

    cutoff: Numbers
    factors: tuple[Factor, ...]
    # For each distinct envelope, the numbers of its `factors`.
    envelopes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    # For each tone:
    envelope: Numbers
    scale: Numbers
    frequency: Numbers
    is_dropped: Numbers
    couplings: Couplings | None = None

    def tones(self, extents: Sequence[Extent], ends: Numbers) -> Tones:
        """Between two times, given the extent of each of `factors`."""
        xp = namespace(self, extents, ends)
        one = xp.ones_like(ends[0])
        whole = Extent(one, one, ends[0], ends[1], 0 * one)
        products = [
            functools.reduce(Extent.times, [extents[i] for i in own], whole)
            for own in self.envelopes
        ]
        table = xp.stack([field for extent in products for field in extent]).reshape(-1, len(whole))
        low, high, start, stop, rate = xp.take(table, self.envelope, axis=0, mode="clip").T
        low, high = self.scale * low, self.scale * high
        # Over a short span, any signal that passes through zero seems to vary this fast.
        rate = xp.fmax(rate - 2 / (ends[1] - ends[0]), 0)
        low, high = xp.minimum(low, high), xp.maximum(low, high)
        return Tones(
            self.frequency, self.is_dropped.astype(low.dtype), low, high, start, stop, rate
        )

    def has_a_fast_envelope(self, tones: Tones) -> Numbers:
        return (self.is_dropped & (tones.rate > self.cutoff / 2)).any()


def record_of(parts: list[Part], cutoff: Numbers, *, is_hamiltonian: bool) -> Dropped | None:
    """None if nothing that was dropped can matter, whatever the times and the state."""
    tones, first_tones = list[Tone](), []
    for _, own, mirrored in parts:
        first_tones.append(len(tones))
        tones += own or []
        tones += [tone._replace(frequency=-tone.frequency) for tone in own or []] * mirrored
    flags = [tone.is_kept for tone in tones]
    if not is_traced(flags) and all(flags):
        return None
    record = _record_of_tones(tones, cutoff)
    if is_hamiltonian and (couplings := _couplings(parts, first_tones, len(tones))):
        known = couplings.energies, record.frequency, record.is_dropped
        is_small = couplings.targets.size * len(couplings.hop_tones) <= _MOST_ON_THE_HOST
        if namespace(known) is np and is_small and not couplings.diagonals.size:
            combines = may_combine(couplings, record.frequency, record.is_dropped)
            couplings = dataclasses.replace(couplings, may_combine=combines)
        record = dataclasses.replace(record, couplings=couplings)
    if is_traced(record):
        record = jax.tree.map(lambda x: lax.stop_gradient(x) if is_traced(x) else x, record)
    elif _is_harmless(record):
        return None
    return record if record.factors or record.couplings is not None else None


def _record_of_tones(tones: list[Tone], cutoff: Numbers) -> Dropped:
    """With one more tone at the end, the constant 1."""
    factors: dict[tuple[int, ...], Factor] = {}
    envelopes: dict[tuple[int, ...], int] = {(): 0}
    numbers, scales = [], []
    for tone in tones:
        constant, own = factorised(tone.envelope)
        keys = [(id(signal), *map(id, delays)) for signal, delays in own]
        factors |= dict(zip(keys, own, strict=True))
        numbers.append(envelopes.setdefault(tuple(map(list(factors).index, keys)), len(envelopes)))
        # The sign tells which way a pulse on the diagonal moves the levels.
        scales.append(namespace(constant).copysign(abs(constant), constant.real))
    frequencies, kept = [tone.frequency for tone in tones], [tone.is_kept for tone in tones]
    return Dropped(
        # A solver would take an infinity for a bad parameter.
        cutoff=namespace(cutoff).minimum(cutoff, 1e30),
        factors=tuple(factors.values()),
        envelopes=tuple(envelopes),
        envelope=np.array([*numbers, 0], np.int32),
        scale=namespace(scales).stack([*scales, 1.0]),
        frequency=namespace(frequencies).stack([*frequencies, 0.0]),
        is_dropped=~namespace(kept).stack([*kept, True]),
    )


def _couplings(parts: list[Part], first_tones: list[int], constant_tone: int) -> Couplings | None:
    """None if nothing couples the levels. On a grid, they are those of the potential."""
    size = parts[0].operator.shape[0]
    energies, diagonals, modulations = np.zeros(size), [], []
    targets, elements, hop_tones = [], [], list[int]()
    for (a, own, mirrored), first in zip(parts, first_tones, strict=True):
        if is_on_grid(a._kernel):
            continue
        entries = a._kernel.entries()
        tones = [constant_tone] if own is None else list(range(first, first + len(own)))
        on_diagonal = entries.rows == entries.columns
        if on_diagonal.any() and entries.values.re is not None:
            rows, _, values = entries.select(on_diagonal)
            diagonal = scatter((size,), rows, Split(values.re)).join()
            if own is None:
                energies = energies + diagonal
            else:
                diagonals += [diagonal] * len(tones)
                modulations += tones
        if on_diagonal.all():
            continue
        rows, columns, values = entries.select(~on_diagonal)
        directions = [(Entries(rows, columns, values), tones)]
        if mirrored:
            mirror_tones = [tone + len(tones) for tone in tones]
            directions.append((Entries(columns, rows, values.conj()), mirror_tones))
        for direction, its_tones in directions:
            target, element = _bands(direction, size)
            targets += [target] * len(its_tones)
            elements += [element] * len(its_tones)
            hop_tones += [tone for tone in its_tones for _ in range(target.shape[1])]
    if not hop_tones:
        return None
    return Couplings(
        energies,
        np.concatenate(targets, 1),
        namespace(elements).concatenate(elements, 1),
        np.array(hop_tones, np.int32),
        namespace(diagonals).stack(diagonals, 1) if diagonals else np.zeros((size, 0)),
        np.array(modulations, np.int32),
    )


def _bands(entries: Entries, size: int) -> tuple[np.ndarray, Numbers]:
    """The rows `(columns, bands)` of a matrix, and its values as `Couplings.elements`."""
    rows, columns, values = entries
    offsets, band = np.unique(rows - columns, return_inverse=True)
    if len(offsets) > max(MOST_HOPS, 2 * np.bincount(columns).max()):
        # The elements are scattered, so take the first of each column, the second, and so on.
        order = np.argsort(columns, kind="stable")
        band[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
    targets = np.tile(np.arange(size, dtype=np.int32)[:, None], (1, band.max() + 1))
    targets[columns, band] = rows
    table = scatter(targets.shape, (columns, band), values)
    parts = [np.zeros(targets.shape) if x is None else x for x in (table.re, table.im)]
    return targets, namespace(parts).stack(parts, -1)


def _is_harmless(record: Dropped) -> bool:
    """Whether the host can tell so at once. A solve then has no check to compile."""
    record = jax.tree.map(np.asarray, record)
    ends, extents = np.array([-FOR_EVER, FOR_EVER]), []
    for signal, delays in record.factors:
        if (extent := extent_by_formula(signal, ends)) is None:
            return False
        extents.append(extent.later_by(sum(delays)))
    with np.errstate(all="ignore"):
        tones, couplings = record.tones(extents, ends), record.couplings
        if record.has_a_fast_envelope(tones):
            return False
        if couplings is None:
            return True
        (levels, modulations), hops = couplings.diagonals.shape, len(couplings.hop_tones)
        processes = hops * (min(hops, MOST_HOPS) + modulations) * (1 + modulations)
        is_small = levels * max(levels, processes) <= _MOST_ON_THE_HOST
        return is_small and not has_a_resonance(couplings, tones, record.cutoff)


class Approximate(Operator):
    """A constant operator with the records of its approximations, which sums and multiples keep."""

    _dropped: tuple[Dropped, ...] = ()

    def __add__(self, other: Any) -> Any:
        others = other._dropped if isinstance(other, Approximate) else ()
        return _approximate(super().__add__(other), (*self._dropped, *others))

    def __mul__(self, other: Any) -> Any:
        return _approximate(super().__mul__(other), self._dropped)

    __radd__ = __add__
    __rmul__ = __mul__


def _approximate(a: Any, records: tuple[Dropped, ...]) -> Any:
    if not isinstance(a, Operator):
        return a
    fields = {field.name: getattr(a, field.name) for field in dataclasses.fields(Operator)}
    return Approximate(**fields, _dropped=records)


def records_in(tree: Any) -> list[Dropped]:
    """Those in the signals, or else those in the operators, which repeat them for `H(t)`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Dropped | Approximate))
    in_signals = [node for node in nodes if isinstance(node, Dropped)]
    in_operators = [r for node in nodes if isinstance(node, Approximate) for r in node._dropped]
    return in_signals if any(r.couplings for r in in_signals) else in_signals + in_operators


def with_records(
    A: TimeOperator, records: list[Dropped], *, was_driven: bool
) -> Operator | TimeOperator:
    """`A`, carrying those of the records that it lacks.

    They ride on a signal, which survives all algebra. But what was constant in the lab and still is
    stays an `Operator`, for the solvers that need one.
    """
    held = list(map(id, records_in(A)))
    if not (records := [record for record in records if id(record) not in held]):
        return simplest(A)
    terms = list(A._terms)
    remarks = Sum(tuple(records))
    if driven := [(i, s, a) for i, (s, a) in enumerate(terms) if s is not None]:
        i, signal, a = driven[0]
        terms[i] = Term(signal + remarks, a)
    elif was_driven:
        terms.append(Term(remarks, 0.0 * identity(A.shape[0], A._dims)))
    terms = [Term(s, _approximate(a, tuple(records)) if s is None else a) for s, a in terms]
    return simplest(TimeOperator(tuple(terms)))
