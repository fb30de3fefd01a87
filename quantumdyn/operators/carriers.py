"""The terms of an approximated model, with their signals as a table of *tones* f(t) exp(iνt).

The code runs on NumPy's arrays as well as JAX's.
"""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np

from .._arrays import Numbers, namespace
from .._pytree import Pytree
from ..signals import Constant, Signal
from ..signals.base import Mapped, Product, Shifted
from ..signals.envelopes import Extent, Factor, extent_by_formula, factorised
from ..signals.tones import tones
from .dropped import Approximation
from .kernel import Kernel
from .lookups import rows


class Role(enum.Enum):
    """What a term is to the model."""

    DROPPED = enum.auto()
    CONSTANT = enum.auto()
    DRIVEN = enum.auto()
    QUADRATURE = enum.auto()  # driven by the Re f or Im f that `plus_hc` makes
    JUMP = enum.auto()
    DROPPED_JUMP = enum.auto()

    @property
    def is_a_jump(self) -> bool:
        return self in (Role.JUMP, Role.DROPPED_JUMP)

    @property
    def is_dropped(self) -> bool:
        return self in (Role.DROPPED, Role.DROPPED_JUMP)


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


class Table(Pytree):
    """A model with no signals left in it. The tones of a jump are those of its rate."""

    # For each term:
    kernels: tuple[Kernel, ...]
    roles: tuple[Role, ...] = eqx.field(static=True)
    # For each tone:
    tones: Tones
    constants: Numbers  # complex factors
    cutoffs: Numbers  # a kept one has that of the last dropped term
    owners: tuple[int, ...] = eqx.field(static=True)  # the number of its term
    conjugated: tuple[tuple[bool, ...], ...] = eqx.field(static=True)  # each complex factor

    @property
    def size(self) -> int:
        return self.kernels[0].size

    def tones_of(self, term: int) -> np.ndarray:
        return np.flatnonzero(np.array(self.owners) == term).astype(np.int32)

    def with_only(self, kernels: dict[int, Kernel]) -> "Table":
        """The terms of these numbers, each with a new kernel."""
        numbers = {old: new for new, old in enumerate(sorted(kernels))}
        used = np.flatnonzero(np.isin(self.owners, list(numbers))).astype(np.int32)
        return Table(
            tuple(kernels[i] for i in numbers),
            tuple(self.roles[i] for i in numbers),
            self.tones.at(used),
            rows(self.constants, used),
            rows(self.cutoffs, used),
            tuple(numbers[self.owners[i]] for i in used),
            tuple(self.conjugated[i] for i in used),
        )


class _Tone(NamedTuple):
    term: int
    constant: Numbers
    frequency: Numbers
    factors: tuple[int, ...]  # by their numbers in `Terms.factors`
    conjugated: tuple[bool, ...]  # for each complex factor


class Terms:
    """The terms of a record, taken apart into tones.

    Args:
        record: The model.
        is_a_copy: Whether it was built anew from its leaves, so that no signal stands in two
            places. All copies have their `factors` in one order, traced or not.

    Attributes:
        factors: The distinct factors of their envelopes, whose extents the caller finds.
    """

    def __init__(self, record: Approximation, *, is_a_copy: bool = False) -> None:
        self.record, self._tones = record, list[_Tone]()
        terms = [(Role.DROPPED, x.envelope, x.frequency, x.kernel) for x in record.terms]
        for signal, kernel in record.kept:
            # A moving potential on a grid has no tones.
            if not (signal and signal.is_field):
                terms.append((_role_of(signal), signal or Constant(1.0), 0.0, kernel))
        for role, jumps in (Role.JUMP, record.jumps), (Role.DROPPED_JUMP, record.dropped_jumps):
            terms += [(role, rate, 0.0, kernel) for rate, kernel in jumps if not rate.is_field]
        self._roles, signals, frequencies, self._kernels = zip(*terms, strict=True)
        found: dict[tuple[int, ...], tuple[int, Factor]] = {}
        for number, (signal, frequency) in enumerate(zip(signals, frequencies, strict=True)):
            for envelope, carrier in tones(signal):
                own = factorised(envelope)[1]
                keys = [(id(x), *map(id, () if is_a_copy else delays)) for x, delays in own]
                pairs = zip(keys, own, strict=True)
                places = tuple(found.setdefault(key, (len(found), x))[0] for key, x in pairs)
                constant, conjugated = _constant_of(envelope)
                self._tones.append(_Tone(number, constant, frequency + carrier, places, conjugated))
        self.factors = [factor for _, factor in found.values()]

    def extents_by_formula(self, ends: Numbers) -> list[Extent | None]:
        """Those of `factors` between two times, with None for each that has no formula."""
        extents = (extent_by_formula(signal, ends - sum(delays)) for signal, delays in self.factors)
        pairs = zip(extents, self.factors, strict=True)
        return [extent and extent.later_by(sum(factor.delays)) for extent, factor in pairs]

    def table(self, sampled: Sequence[Extent], ends: Numbers) -> Table:
        """Between two times, given the extents of those `factors` that have no formula."""
        given = iter(sampled)
        extents = [extent or next(given) for extent in self.extents_by_formula(ends)]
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
        owners = tuple(tone.term for tone in self._tones)
        constants = _stacked([tone.constant for tone in self._tones]) + 0j
        # With a traced `cutoff` or frequency, a tone is both kept and dropped, once with no weight.
        is_dropped = np.array([self._roles[i] is Role.DROPPED for i in owners]) & (constants != 0)
        frequency, dropped = xp.stack(frequencies).astype(low.dtype), is_dropped.astype(low.dtype)
        cutoffs = _stacked([term.cutoff for term in self.record.terms] or [np.inf])
        return Table(
            self._kernels,
            self._roles,
            Tones(frequency, dropped, low, high, start, stop, rate),
            constants,
            rows(cutoffs, np.array(owners, np.int32)),
            owners,
            tuple(tone.conjugated for tone in self._tones),
        )


def _role_of(signal: Signal | None) -> Role:
    if signal is None:
        return Role.CONSTANT
    return Role.QUADRATURE if isinstance(signal, Mapped) and signal.is_real else Role.DRIVEN


def _stacked(numbers: list[Numbers]) -> Numbers:
    return namespace(numbers).stack(numbers)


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
    return 1.0, () if envelope.is_real else (is_conjugated,)
