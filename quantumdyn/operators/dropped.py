"""The terms that a rotating-wave approximation dropped, and how they travel to a solver.

Whether a dropped term matters depends on the times, on the state and on all that is added to the
Hamiltonian later, so only a solver can tell. See `solvers/envelopes.py`. Until then the terms ride
on the constant part of the operator, and follow its algebra.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax

from .._arrays import Numbers, as_numbers, without_derivatives
from ..signals import Signal
from ..signals.envelopes import factorised
from . import structure
from .constant import Operator, as_constant, identity
from .driven import Term, TimeOperator, as_moving
from .kernel import Kernel

# A time that stands in for infinity, and whose square single precision still holds.
FOR_EVER = 1e15
# A Hamiltonian that is embedded in a space of more levels is checked in its own space. The check's
# tables have a row for each level, which a long chain could not hold.
_MOST_LEVELS_EMBEDDED = 4096


class DroppedTerm(NamedTuple):
    """envelope(t) · exp(i · frequency · t) · kernel, which turns faster than `cutoff`."""

    envelope: Signal
    frequency: Numbers
    kernel: Kernel
    cutoff: Numbers

    def dag(self) -> "DroppedTerm":
        return DroppedTerm(self.envelope.conj(), -self.frequency, self.kernel.dag(), self.cutoff)


class KeptTerm(NamedTuple):
    signal: Signal | None
    kernel: Kernel


class Dropped(eqx.Module):
    """The record of an approximation: the terms that it dropped, and those of H that it kept."""

    terms: tuple[DroppedTerm, ...]
    kept: tuple[KeptTerm, ...] | None  # None unless the operator is a Hamiltonian

    @property
    def size(self) -> int:
        return self.terms[0].kernel.size

    def mapped(self, f: Callable[[Kernel], Kernel]) -> "Dropped":
        """After a linear map of the operator."""
        terms = tuple(term._replace(kernel=f(term.kernel)) for term in self.terms)
        kept = self.kept and tuple(KeptTerm(signal, f(kernel)) for signal, kernel in self.kept)
        return Dropped(terms, kept)

    def scaled(self, factor: Numbers) -> "Dropped":
        record = self.mapped(lambda kernel: (Operator(kernel) * factor)._kernel)
        if self.kept is None or factor.dtype.kind == "c":
            return record
        # A real multiple of a whole Hamiltonian, such as 2πH, is a change of the unit of time.
        terms = (
            term._replace(frequency=factor * term.frequency, cutoff=abs(factor) * term.cutoff)
            for term in record.terms
        )
        return Dropped(tuple(terms), record.kept)

    def under(self, signal: Signal | None) -> "Dropped":
        """With a signal that multiplies the operator."""
        if signal is None:
            return self
        terms = tuple(term._replace(envelope=signal * term.envelope) for term in self.terms)
        return Dropped(terms, self.kept)

    def dag(self) -> "Dropped":
        return Dropped(tuple(term.dag() for term in self.terms), self.kept)


class Approximate(Operator):
    """A constant operator with the records of its approximations, which all algebra keeps."""

    _dropped: tuple[Dropped, ...] = ()
    # If the host has ruled out a resonance, the number of terms of the Hamiltonian that it did so
    # for. Algebra voids that, by resetting this number or by changing the number of terms.
    _cleared_terms: int = eqx.field(static=True, default=0)

    def __call__(self, t: object) -> Self:
        """Itself. A driven Hamiltonian may be taken at one time, even if no drive was kept."""
        return self

    def __add__(self, other: object) -> Operator:
        total = super().__add__(other)
        return self if total is self else _approximate(total, [*self._dropped, *_records_of(other)])

    def __mul__(self, other: object) -> Operator:
        if (product := super().__mul__(other)) is NotImplemented:
            return product
        factor = without_derivatives(as_numbers(other, "coefficient"))
        return _approximate(product, [record.scaled(factor) for record in self._dropped])

    __radd__ = __add__
    __rmul__ = __mul__
    __repr__ = Operator.__repr__

    def __matmul__(self, other: object) -> Operator:
        return _product(super().__matmul__(other), self, other)

    def __rmatmul__(self, other: object) -> Operator:
        if isinstance(other, Operator):
            return _product(Operator.__matmul__(other, self), other, self)
        return super().__rmatmul__(other)

    def dag(self) -> Self | Operator:
        adjoint = super().dag()
        return self if adjoint is self else _approximate(adjoint, [r.dag() for r in self._dropped])


def _records_of(a: object) -> tuple[Dropped, ...]:
    return a._dropped if isinstance(a, Approximate) else ()


def _approximate(a: Operator, records: Sequence[Dropped], cleared_terms: int = 0) -> Operator:
    """`a` with these records. Algebra may also give an array or `NotImplemented`, which pass."""
    if not isinstance(a, Operator) or not records:
        return a
    fields = {field.name: getattr(a, field.name) for field in dataclasses.fields(Operator)}
    return Approximate(**fields, _dropped=tuple(records), _cleared_terms=cleared_terms)


def _product(product: Operator, left: Operator, right: object) -> Operator:
    """`left @ right` with the records of both, to first order in what they dropped."""
    if not isinstance(product, Operator):
        return product
    a, b = without_derivatives((left._kernel, as_constant(right, "the other operand")._kernel))

    def mapped(factor: object, f: Callable[[Kernel], Kernel]) -> list[Dropped]:
        return [r.mapped(f) if r.size == a.size else r for r in _records_of(factor)]

    from_left = mapped(left, lambda kernel: structure.matmul(kernel, b))
    from_right = mapped(right, lambda kernel: structure.matmul(a, kernel))
    return _approximate(product, from_left + from_right)


def with_records_of_factors(product: Operator, factors: Sequence[Operator]) -> Operator:
    """A tensor product, with the records of its factors."""
    records = list[Dropped]()
    for i, a in enumerate(factors):
        if not isinstance(a, Approximate):
            continue
        kernels = without_derivatives([factor._kernel for factor in factors])
        if math.prod(kernel.size for kernel in kernels) > _MOST_LEVELS_EMBEDDED:
            records += () if a._cleared_terms else a._dropped
            continue

        def placed(kernel: Kernel, i: int = i, kernels: list[Kernel] = kernels) -> Kernel:
            return structure.kron([*kernels[:i], kernel, *kernels[i + 1 :]])

        records += [record.mapped(placed) for record in a._dropped]
    return _approximate(product, records)


def kept_terms(H: TimeOperator) -> tuple[KeptTerm, ...]:
    return tuple(KeptTerm(signal, a._kernel) for signal, a in H._terms)


def held_by(A: TimeOperator) -> list[Dropped]:
    """The records on its terms, each under its term's signal."""
    return [record.under(signal) for signal, a in A._terms for record in _records_of(a)]


def with_records(A: TimeOperator, records: Sequence[Dropped]) -> TimeOperator:
    """`A`, which holds none yet, with these records on its constant part."""
    if not records:
        return A
    constant = next((a for signal, a in A._terms if signal is None), None)
    if constant is None:
        constant = 0.0 * identity(A.shape[0], A._dims)
        A = TimeOperator((*A._terms, Term(None, constant)))
    carrier = Term(None, _approximate(constant, without_derivatives(records)))
    return TimeOperator(tuple(carrier if term.signal is None else term for term in A._terms))


def cleared(H: TimeOperator) -> TimeOperator:
    """`H`, with the mark that its records need no check as long as it stays as it is."""
    # Signals are copied, so that a later term with one of them is not merged and goes uncounted.
    terms = (
        Term(None, _approximate(a, _records_of(a), len(H._terms)))
        if signal is None
        else Term(jax.tree.map(lambda x: x, signal), a)
        for signal, a in H._terms
    )
    return TimeOperator(tuple(terms))


def records_in(model: object) -> list[Dropped]:
    """What a solve has to check, of a pytree whose first operator is the Hamiltonian.

    All that was dropped from the Hamiltonian comes as one record, with its terms as they are now.
    """
    kinds = (Dropped, Operator, TimeOperator)
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, kinds))
    records = [node for node in nodes if isinstance(node, Dropped)]
    operators = [as_moving(x, "H") for x in nodes if isinstance(x, Operator | TimeOperator)]
    for A in operators[1:]:
        # In a jump operator, only a fast envelope can make a dropped term matter.
        terms = [term for record in held_by(A) for term in record.terms]
        if shaped := tuple(term for term in terms if factorised(term.envelope)[1]):
            records.append(Dropped(shaped, None))
    if operators and not _is_cleared(H := operators[0]) and (held := held_by(H)):
        records += [record for record in held if record.size != H.shape[0]]
        if terms := [term for r in held if r.size == H.shape[0] for term in r.terms]:
            records.append(Dropped(tuple(terms), kept_terms(H)))
    return records


def _is_cleared(H: TimeOperator) -> bool:
    constants = (a for signal, a in H._terms if signal is None and isinstance(a, Approximate))
    return any(a._cleared_terms == len(H._terms) for a in constants)
