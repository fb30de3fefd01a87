"""The terms that a rotating-wave approximation dropped, and how they reach a solver.

Whether a dropped term matters depends on the times, on the state and on all that is added to the
Hamiltonian later, so only a solver can tell (see `solvers/cutoff`). Until then a record of the
terms is attached to the constant part of the operator, and is transformed by the same algebra.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
from jax.typing import ArrayLike

from .._arrays import Numbers, as_numbers, without_derivatives
from ..signals import Constant, Signal
from ..signals.envelopes import factorised
from . import structure
from .constant import Operator, as_constant, identity
from .driven import Term, TimeOperator, as_moving
from .jumps import Jump
from .kernel import Kernel

# A time that stands in for infinity, and whose square single precision still holds.
FOR_EVER = 1e15


class DroppedTerm(NamedTuple):
    """envelope(t) · exp(i · frequency · t) · kernel, which turns faster than `cutoff`."""

    envelope: Signal
    frequency: Numbers
    kernel: Kernel
    cutoff: Numbers

    def dag(self) -> "DroppedTerm":
        return DroppedTerm(self.envelope.conj(), -self.frequency, self.kernel.dag(), self.cutoff)


class KeptTerm(NamedTuple):
    """A term signal(t) · kernel of the approximated Hamiltonian. None is the constant 1."""

    signal: Signal | None
    kernel: Kernel


class JumpTerm(NamedTuple):
    """A term of a jump operator. Its rate includes the squared magnitude of its signal."""

    rate: Signal
    kernel: Kernel


class Approximation(eqx.Module):
    """What a solve has to check: dropped terms, and the model that they are missing from."""

    terms: tuple[DroppedTerm, ...]
    kept: tuple[KeptTerm, ...] = ()  # empty if only the envelopes of `terms` have to be checked
    jumps: tuple[JumpTerm, ...] = ()
    dropped_jumps: tuple[JumpTerm, ...] = ()
    # False if no search for a resonance is needed, as when `validity.screened` has ruled one out.
    may_be_resonant: bool = eqx.field(static=True, default=True)


class Dropped(eqx.Module):
    """The record of the terms that one approximation dropped."""

    terms: tuple[DroppedTerm, ...]
    is_hamiltonian: bool = eqx.field(static=True)

    def mapped(self, f: Callable[[Kernel], Kernel]) -> "Dropped":
        """The record of f(A), for a linear map `f` of the operator A."""
        terms = tuple(term._replace(kernel=f(term.kernel)) for term in self.terms)
        return Dropped(terms, self.is_hamiltonian)

    def scaled(self, factor: Numbers) -> "Dropped":
        """The record of `factor` · A."""
        record = self.mapped(lambda kernel: (Operator(kernel) * factor)._kernel)
        if not self.is_hamiltonian or factor.dtype.kind == "c":
            return record
        # A real multiple of a whole Hamiltonian, such as 2πH, is a change of the unit of time.
        terms = (
            term._replace(frequency=factor * term.frequency, cutoff=abs(factor) * term.cutoff)
            for term in record.terms
        )
        return Dropped(tuple(terms), self.is_hamiltonian)

    def under(self, signal: Signal | None) -> "Dropped":
        """The record of `signal`(t) · A."""
        if signal is None:
            return self
        terms = tuple(term._replace(envelope=signal * term.envelope) for term in self.terms)
        return Dropped(terms, self.is_hamiltonian)

    def dag(self) -> "Dropped":
        return Dropped(tuple(term.dag() for term in self.terms), self.is_hamiltonian)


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

    def __mul__(self, other: ArrayLike) -> Operator:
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
    """`product`, which is `left @ right`, with the records of both.

    They are taken to first order in what was dropped: δ(AB) = δA B + A δB.
    """
    if not isinstance(product, Operator):
        return product
    a, b = without_derivatives((left._kernel, as_constant(right, "the other operand")._kernel))
    from_left = [r.mapped(lambda kernel: structure.matmul(kernel, b)) for r in _records_of(left)]
    from_right = [r.mapped(lambda kernel: structure.matmul(a, kernel)) for r in _records_of(right)]
    return _approximate(product, from_left + from_right)


def with_records_of_factors(product: Operator, factors: Sequence[Operator]) -> Operator:
    """A tensor product, with the records of its factors."""
    records = list[Dropped]()
    for i, a in enumerate(factors):
        if not isinstance(a, Approximate):
            continue
        kernels = without_derivatives([factor._kernel for factor in factors])

        def placed(kernel: Kernel, i: int = i, kernels: list[Kernel] = kernels) -> Kernel:
            return structure.kron([*kernels[:i], kernel, *kernels[i + 1 :]])

        records += [record.mapped(placed) for record in a._dropped]
    return _approximate(product, records)


def with_mapped_records(image: Operator, a: Operator, f: Callable[[Kernel], Kernel]) -> Operator:
    """`image`, which is f(a) for a linear map `f`, with the records of `a` mapped alike."""
    return _approximate(image, [record.mapped(f) for record in _records_of(a)])


def held_by(A: TimeOperator) -> list[Dropped]:
    """The records on the terms of `A`, each multiplied by its term's signal."""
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
    """`H`, marked as free of resonances. Any algebra on it voids the mark."""
    # Signals are copied. Otherwise a later term with the same signal would be merged, which would
    # leave the number of terms, and so the mark, unchanged.
    terms = (
        Term(None, _approximate(a, _records_of(a), len(H._terms)))
        if signal is None
        else Term(jax.tree.map(lambda x: x, signal), a)
        for signal, a in H._terms
    )
    return TimeOperator(tuple(terms))


def records_in(model: object) -> list[Approximation]:
    """What a solve has to check, given a pytree whose first operator is the Hamiltonian.

    All that was dropped from the Hamiltonian and the jumps comes as one record, together with their
    present terms.
    """
    kinds = (Approximation, Jump, Operator, TimeOperator)
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, kinds))
    records = [node for node in nodes if isinstance(node, Approximation)]
    H = next((as_moving(x, "H") for x in nodes if isinstance(x, Operator | TimeOperator)), None)
    if H is None:
        return records
    jumps = [node for node in nodes if isinstance(node, Jump)]
    dropped_from_jumps = [(rate, term) for L, rate in jumps for r in held_by(L) for term in r.terms]
    if shaped := tuple(term for _, term in dropped_from_jumps if _varies(term.envelope)):
        records.append(Approximation(shaped))
    terms = tuple(term for record in held_by(H) for term in record.terms)
    may_be_resonant = bool(terms) and not _is_cleared(H)
    if may_be_resonant or (terms and jumps) or dropped_from_jumps:
        kept = tuple(KeptTerm(signal, a._kernel) for signal, a in H._terms)
        acting = tuple(_jump_term(rate, s, a._kernel) for L, rate in jumps for s, a in L._terms)
        lost = tuple(
            _jump_term(rate, term.envelope, term.kernel) for rate, term in dropped_from_jumps
        )
        records.append(Approximation(terms, kept, acting, lost, may_be_resonant))
    return records


def _varies(envelope: Signal) -> bool:
    """Whether an envelope has any factor that is not a constant."""
    _, factors = factorised(envelope)
    return bool(factors)


def _jump_term(rate: Numbers | Signal, signal: Signal | None, kernel: Kernel) -> JumpTerm:
    """The term f(t) · kernel of a jump operator, with |f|² moved into its rate."""
    rate = rate if isinstance(rate, Signal) else Constant(rate)
    return JumpTerm(rate if signal is None else rate * signal * signal.conj(), kernel)


def _is_cleared(H: TimeOperator) -> bool:
    """Whether `H` has the mark of `cleared`, and no term has been added since."""
    constants = (a for signal, a in H._terms if signal is None and isinstance(a, Approximate))
    return any(a._cleared_terms == len(H._terms) for a in constants)
