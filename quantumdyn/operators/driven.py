"""Operators that depend on time, H(t) = Σ_j f_j(t) A_j, for signals f_j and constant A_j."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, overload

import equinox as eqx
from jax.typing import ArrayLike

from .._arrays import Numbers, as_integer, as_numbers
from .._precision import is_double
from .._pytree import Pytree
from ..linalg.split import Split
from ..signals import Signal
from ..signals.field import missed_by
from . import structure
from .constant import Operator, OperatorLike, as_constant, common_dims, identity, is_number
from .explicit import Banded
from .from_qutip import is_qutip_form, listed_terms
from .offsets import without_offset
from .tags import Tags, factors_of


class Term(NamedTuple):
    """One term f(t) A of a `TimeOperator`."""

    signal: Signal | None  # None is the constant 1
    operator: Operator

    def at(self, t: Numbers) -> Operator:
        """The constant operator f(t) A at one time."""
        signal, a = self
        if signal is None:
            return a
        if not signal.is_field:
            return signal(t) * a
        # A field has a value for each level, so it multiplies A as a diagonal matrix.
        values = Banded.of({0: Split.of(signal(t))})
        kernel = structure.matmul(a._kernel, values)
        aliased = None
        if (missed := missed_by(signal)) is not None:
            # The aliasing error at this time. A's first element is the potential's coefficient.
            diagonal, _ = a._kernel.split_diagonal()
            assert diagonal is not None
            coefficient = sum(part[0] for part in diagonal.parts)
            aliased = Banded.of({0: Split.of(coefficient * missed(t))})
        hermitian = a.hermitian and signal.is_real
        return Operator(kernel, a._dims, hermitian, _tags=a._tags, _aliased=aliased)


class TimeOperator(Pytree):
    """A sum of signal × operator, written as in `H0 + signal * A`.

    It has the algebra of an `Operator`, and `H(t)` is the operator at one time.

    Examples:
        >>> H = qd.sigmaz() + qd.signals.Cosine(0.5, np.pi) * qd.sigmax()
        >>> print(H(1.0).to_dense().real)
        [[ 1.  -0.5]
         [-0.5 -1. ]]
    """

    _terms: tuple[Term, ...]

    __array_ufunc__ = None

    def __eq__(self, other: object) -> bool:
        return eqx.tree_equal(self, other)  # type: ignore[return-value]

    @property
    def _dims(self) -> tuple[int, ...] | None:
        return next((a._dims for _, a in self._terms if a._dims), None)

    @property
    def _tags(self) -> Tags:
        return functools.reduce(Tags.plus, [a._tags for _, a in self._terms])

    @property
    def dims(self) -> tuple[int, ...]:
        """The sizes of the tensor factors, the most significant first."""
        return self._dims or self.shape[:1]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of its matrix."""
        return self._terms[0].operator.shape

    @property
    def hermitian(self) -> bool:
        """Whether it is known to be Hermitian at all times."""
        return all(a.hermitian and (s is None or s.is_real) for s, a in self._terms)

    @property
    def _contracts(self) -> bool:
        """Whether it is known to have no gain."""
        terms = self._terms
        return self.hermitian or all(
            a._contracts if s is None else a.hermitian and s.is_real for s, a in terms
        )

    def __call__(self, t: ArrayLike) -> Operator:
        t = as_numbers(t, "t", real=True, ndim=0)
        return functools.reduce(operator.add, (term.at(t) for term in self._terms))

    def __repr__(self) -> str:
        driven = sum(s is not None for s, _ in self._terms)
        return f"TimeOperator(dims={self.dims}, signals={driven}, hermitian={self.hermitian})"

    def dag(self) -> "TimeOperator":
        """The Hermitian conjugate."""
        return summed([Term(None if s is None else s.conj(), a.dag()) for s, a in self._terms])

    def _map(self, f: Callable[[Operator], Operator]) -> "TimeOperator":
        """Σ_j f_j(t) f(A_j): the same signals, with `f` applied to each operator."""
        return TimeOperator(tuple(Term(s, f(a)) for s, a in self._terms))

    def _without_offset(self) -> tuple["TimeOperator", float]:
        """`(H - E·1, E)` for an energy E that all levels share (see `offsets.py`).

        Only single precision needs this, so in double precision E is zero.
        """
        terms, offset = list(self._terms), 0.0
        for i, (signal, a) in enumerate(terms):
            if signal is None and not is_double():
                kernel, term_offset = without_offset(a._kernel)
                terms[i] = Term(None, dataclasses.replace(a, _kernel=kernel))
                offset = offset + term_offset
        return TimeOperator(tuple(terms)), offset

    def __add__(self, other: Any) -> "TimeOperator":
        if isinstance(other, int) and other == 0:  # where `sum` starts
            return self
        if is_number(other):
            other = other * identity(self.shape[0], self._dims)
        other = as_moving(other, "the other operand")
        common_dims(self, other)
        return summed([*self._terms, *other._terms])

    __radd__ = __add__

    def __neg__(self) -> "TimeOperator":
        return self._map(operator.neg)

    def __sub__(self, other: Any) -> "TimeOperator":
        return self + -(other if is_number(other) else as_moving(other, "the other operand"))

    def __rsub__(self, other: "TimeOperatorLike") -> "TimeOperator":
        return -self + other

    def __mul__(self, other: Signal | ArrayLike) -> "TimeOperator":
        if isinstance(other, Signal):
            return TimeOperator(tuple(Term(signal_product(s, other), a) for s, a in self._terms))
        return self._map(lambda a: a * other)

    __rmul__ = __mul__

    def __truediv__(self, other: ArrayLike) -> "TimeOperator":
        return self._map(lambda a: a / other)

    def __matmul__(self, other: "TimeOperatorLike") -> "TimeOperator":
        if getattr(other, "ndim", None) == 1:
            raise ValueError("a time-dependent operator acts on a state at one time: `H(t) @ psi`")
        left, right = (as_time_operator(x, "an operand of `@`") for x in (self, other))
        return bilinear(operator.matmul, left, right)

    def __rmatmul__(self, other: OperatorLike) -> "TimeOperator":
        return as_time_operator(other, "the other operand") @ self


# What a user may pass for an operator that may depend on time.
TimeOperatorLike: TypeAlias = TimeOperator | OperatorLike


def signal_product(a: Signal | None, b: Signal | None) -> Signal | None:
    """The product of two signals, where None is the constant 1."""
    if a is None or b is None:
        return b if a is None else a
    return a * b


def summed(terms: list[Term]) -> TimeOperator:
    """The sum of the terms. Those whose signal is the same object are merged into one."""
    merged: dict[int, Term] = {}
    for signal, a in terms:
        earlier = merged.get(id(signal))
        merged[id(signal)] = Term(signal, a if earlier is None else earlier.operator + a)
    return TimeOperator(tuple(merged.values()))


def bilinear(
    f: Callable[[Operator, Operator], Operator], left: TimeOperator, right: TimeOperator
) -> TimeOperator:
    """Extend a product `f` of constant operators, such as `@` or ⊗, term by term."""
    return summed(
        [Term(signal_product(s, r), f(a, b)) for s, a in left._terms for r, b in right._terms]
    )


def as_moving(x: object, name: str) -> TimeOperator:
    """`x` as a `TimeOperator`. Unlike `as_time_operator`, it accepts moving potentials."""
    if isinstance(x, TimeOperator):
        return x
    if is_qutip_form(x):
        terms = [
            as_moving(a, name) * s if s else as_moving(a, name) for s, a in listed_terms(x, name)
        ]
        return functools.reduce(operator.add, terms)
    return TimeOperator((Term(None, as_constant(x, name)),))


def as_time_operator(x: object, name: str) -> TimeOperator:
    """`x` as a `TimeOperator` with scalar signals, or a `ValueError` that calls it `name`."""
    x = as_moving(x, name)
    if any(signal is not None and signal.is_field for signal, _ in x._terms):
        raise ValueError(
            f"`{name}` holds a potential with signals among its `args`, which can only be added, "
            "scaled and passed as the `H` of `sesolve`. Take it at one time, as `V(t)`, or write "
            "it as a sum of signal × potential"
        )
    return x


def simplest(x: TimeOperator) -> Operator | TimeOperator:
    """`x` as a constant `Operator` if it has no signal, and otherwise `x` itself."""
    (signal, a), *others = x._terms
    return a if signal is None and not others else x


@overload
def plus_hc(A: OperatorLike) -> Operator: ...
@overload
def plus_hc(A: TimeOperator) -> Operator | TimeOperator: ...
def plus_hc(A: TimeOperatorLike) -> Operator | TimeOperator:
    """`A + A.dag()`, known to be Hermitian even where coefficients are complex or traced.

    Returns:
        An operator with the shape and dims of `A`.

    Examples:
        >>> a = qd.destroy(3)
        >>> qd.plus_hc(qd.signals.DRAG(0.1, 10.0, 3.0, 0.5) * a.dag() / 2).hermitian
        True
    """

    def plus_adjoint(a: Operator) -> Operator:
        both = a + a.dag()
        return dataclasses.replace(both, hermitian=True, _asserted=False, _absorbs=False)

    # f A + h.c. = Re f · (A + A†) + Im f · (iA + (iA)†), with real signals and Hermitian operators.
    terms = []
    for signal, a in as_time_operator(A, "A")._terms:
        terms.append(Term(None if signal is None else signal.real, plus_adjoint(a)))
        if signal is not None and not signal.is_real:
            terms.append(Term(signal.imag, plus_adjoint(1j * a)))
    return simplest(summed(terms))


@overload
def exact_cut(A: OperatorLike, sites: int | Sequence[int] | None = None) -> Operator: ...
@overload
def exact_cut(
    A: TimeOperator, sites: int | Sequence[int] | None = None
) -> Operator | TimeOperator: ...
def exact_cut(
    A: TimeOperatorLike, sites: int | Sequence[int] | None = None
) -> Operator | TimeOperator:
    """`A`, with the note that its levels are all that the model has, as for a few-level transmon.

    Solvers flag a state that reaches the top of an oscillator with five or more levels. They do
    not on a factor that one of their operators marks in this way. The mark survives all algebra.

    Args:
        A: An operator, constant or not, or a matrix.
        sites: The tensor factors of `A` to mark. The default is all.

    Returns:
        An operator with the same matrix and dims.

    Examples:
        >>> a = qd.exact_cut(qd.destroy(5))
        >>> print(qd.sesolve(a + a.dag(), qd.basis(5, 0), [0, 4]).ok)
        True
    """
    moving = as_moving(A, "A")
    factors = factors_of(moving.dims)
    if sites is not None:
        listed = sites if isinstance(sites, Sequence) else [sites]
        factors = [factors[as_integer(site, "sites", below=len(factors))] for site in listed]
    mark = Tags(exact=tuple(factors))
    return simplest(moving._map(lambda a: dataclasses.replace(a, _tags=a._tags.times(mark))))
