"""The terms of an approximated model, with their signals as a table of *tones* f(t) exp(iνt).

A tone is an envelope f on a carrier of frequency ν. The table keeps only what perturbation theory
needs of f: its range, when it is on, and how fast it varies.

The code runs on NumPy's arrays as well as JAX's.
"""

import enum
import functools
import operator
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
    """The part that a term plays in the model."""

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
    """A `(tones,)` array for each property. The last five are the envelope's `Extent`."""

    frequency: Numbers
    dropped: Numbers  # 1 if the approximation dropped the tone, and 0 if it kept it
    low: Numbers
    high: Numbers
    start: Numbers
    stop: Numbers
    rate: Numbers

    def at(self, index: Numbers) -> "Tones":
        """The tones with these indices."""
        return Tones(*(rows(x, index) for x in self))

    @property
    def peak(self) -> Numbers:
        """The largest magnitude of each envelope, or zero if it is never on."""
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
    cutoffs: Numbers  # a kept tone takes the cutoff of the last dropped term
    owners: tuple[int, ...] = eqx.field(static=True)  # the index of its term
    # For each complex factor of its envelope, whether that is conjugated.
    conjugated: tuple[tuple[bool, ...], ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        return self.kernels[0].size

    def tones_of(self, term: int) -> np.ndarray:
        """The indices of the tones of one term."""
        return np.flatnonzero(np.array(self.owners) == term).astype(np.int32)

    def with_only(self, kernels: dict[int, Kernel]) -> "Table":
        """The table of only the terms with these indices, each with a new kernel."""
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
    factors: tuple[int, ...]  # by their indices in `Terms.factors`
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
        self.record = record
        self._tones: list[_Tone] = []
        terms = [(Role.DROPPED, x.envelope, x.frequency, x.kernel) for x in record.terms]
        for signal, kernel in record.kept:
            # A moving potential on a grid has no tones.
            if not (signal and signal.is_field):
                terms.append((_role_of(signal), signal or Constant(1.0), 0.0, kernel))
        for role, jumps in (Role.JUMP, record.jumps), (Role.DROPPED_JUMP, record.dropped_jumps):
            terms += [(role, rate, 0.0, kernel) for rate, kernel in jumps if not rate.is_field]
        self._roles, signals, frequencies, self._kernels = zip(*terms, strict=True)
        self.factors: list[Factor] = []
        # By the identities of a factor's signal and delays, its index in `factors`.
        indices: dict[tuple[int, ...], int] = {}

        def index_of(factor: Factor) -> int:
            delays = () if is_a_copy else factor.delays
            key = (id(factor.signal), *map(id, delays))
            if key not in indices:
                indices[key] = len(self.factors)
                self.factors.append(factor)
            return indices[key]

        for number, (signal, frequency) in enumerate(zip(signals, frequencies, strict=True)):
            for envelope, carrier in tones(signal):
                _, factors = factorised(envelope)
                places = tuple(map(index_of, factors))
                constant, conjugated = _constant_of(envelope)
                self._tones.append(_Tone(number, constant, frequency + carrier, places, conjugated))

    def extents_by_formula(self, ends: Numbers) -> list[Extent | None]:
        """The extents of `factors` between two times, with None where there is no formula."""
        extents = (extent_by_formula(signal, ends - sum(delays)) for signal, delays in self.factors)
        pairs = zip(extents, self.factors, strict=True)
        return [extent and extent.later_by(sum(factor.delays)) for extent, factor in pairs]

    def table(self, sampled: Sequence[Extent], ends: Numbers) -> Table:
        """The table between two times, given the extents of the `factors` with no formula."""
        given = iter(sampled)
        extents = [extent or next(given) for extent in self.extents_by_formula(ends)]
        frequencies = [tone.frequency for tone in self._tones]
        xp = namespace(frequencies, extents, ends)
        one = xp.ones_like(ends[0])
        whole = Extent(one, one, ends[0], ends[1], 0 * one)
        table = xp.stack([x for extent in (*extents, whole) for x in extent])
        table = table.reshape(-1, len(Extent._fields))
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
        frequency = xp.stack(frequencies).astype(low.dtype)
        dropped = is_dropped.astype(low.dtype)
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
    """An envelope's constant factor, and whether each other complex factor is conjugated."""
    match envelope:
        case Constant():
            return envelope.value.conj() if is_conjugated else envelope.value, ()
        case Product():
            parts = [_constant_of(operand, is_conjugated) for operand in envelope.operands]
            constants, flags = zip(*parts, strict=True)
            return functools.reduce(operator.mul, constants), sum(flags, ())
        case Mapped() | Shifted():
            return _constant_of(envelope.operands[0], is_conjugated != isinstance(envelope, Mapped))
    return 1.0, () if envelope.is_real else (is_conjugated,)
