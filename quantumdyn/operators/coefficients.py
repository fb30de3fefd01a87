"""Traced operators as polynomials in the coefficients that a user wrote.

Some derivatives exist only if the change dH meets a linear condition, such as leaving a degenerate
level whole. Reverse mode never sees dH. But it can test the condition on ∂H/∂c for each traced
coefficient c, and a change that is made of harmless ones is harmless. That takes the terms as they
were before the algebra merged them, which `origins.py` remembers.

Coefficients are the same only if they are the same object. The elements of a traced matrix count as
coefficients of their own. Both err on the safe side: a derivative may be NaN although it exists.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, is_traced
from .._precision import real_dtype
from ..linalg.split import Split
from . import structure
from .composite import Local, Product, Scaled, Sum
from .kernel import Kernel
from .origins import Origin, factors_of, origin_of

# A product is expanded into at most this many terms. Beyond that it counts as one traced matrix.
_MOST_TERMS = 64

# A product of coefficients, as their sorted indices.
Monomial = tuple[int, ...]
_Tree = TypeVar("_Tree")
_Value = TypeVar("_Value", Split, Kernel)


class Written(eqx.Module):
    """The traced parts of some operators, each as Σ monomial × kernel."""

    coefficients: Numbers  # real, `(count,)`
    kernels: tuple[tuple[Kernel, ...], ...]
    monomials: tuple[tuple[Monomial, ...], ...] = eqx.field(static=True)

    def parts(self) -> list[Kernel | None]:
        """For each operator, the sum of its traced terms, if it has any."""

        def term(monomial: Monomial, kernel: Kernel) -> Kernel:
            if not monomial:
                return kernel
            factor = functools.reduce(operator.mul, [self.coefficients[i] for i in monomial])
            return Scaled(kernel.size, Split(factor), kernel)

        return [
            Sum(kernels[0].size, tuple(map(term, monomials, kernels))) if kernels else None
            for monomials, kernels in zip(self.monomials, self.kernels, strict=True)
        ]


def as_written(
    kernels: Sequence[Kernel], finish: Callable[[Kernel], Kernel] = lambda kernel: kernel
) -> Written:
    """Expand the kernels as polynomials in their traced coefficients.

    Call this before they pass a `jit`, which loses their origins. `finish` is applied to the kernel
    of each term.
    """
    expansion = _Expansion()
    polynomials = [
        {m: finish(k) for m, k in expansion.of_kernel(kernel).items() if m or is_traced(k)}
        for kernel in kernels
    ]
    found = expansion.coefficients
    return Written(
        jnp.stack(found).astype(real_dtype()) if found else np.zeros(0),
        tuple(tuple(terms.values()) for terms in polynomials),
        tuple(tuple(terms) for terms in polynomials),
    )


def nan_where_larger(found: _Tree, allowed: _Tree, numbers: _Tree) -> _Tree:
    """A cotangent for `numbers`: NaN where `found` exceeds `allowed` in size, and else zero.

    The elements of a matrix share the largest of their allowances. The NaN is a multiple of the
    number itself, so that it stays in higher derivatives.
    """

    def one(found: Array, allowed: Array, numbers: Array) -> Array:
        return jnp.where(jnp.abs(found) > allowed, np.nan, 0).astype(numbers.dtype) * numbers

    def node(found: _Tree, allowed: _Tree, numbers: _Tree) -> _Tree:
        is_matrix = isinstance(allowed, Kernel)
        allowed = jax.tree.map(lambda x: abs(x).max(initial=0) if is_matrix else abs(x), allowed)
        return jax.tree.map(one, found, allowed, numbers)

    return jax.tree.map(node, found, allowed, numbers, is_leaf=lambda x: isinstance(x, Kernel))


def _collected(
    terms: Iterable[tuple[Monomial, _Value]], add: Callable[[_Value, _Value], _Value]
) -> dict[Monomial, _Value]:
    """Collect like terms: the sum of the values for each monomial."""
    sums: dict[Monomial, _Value] = {}
    for unsorted, value in terms:
        monomial = tuple(sorted(unsorted))
        sums[monomial] = add(sums[monomial], value) if monomial in sums else value
    return sums


class _Expansion:
    """Multiplies out factors and kernels, and lists the distinct coefficients that it meets."""

    def __init__(self) -> None:
        self.coefficients: list[Array] = []
        self._indices: dict[int, int] = {}

    def _index(self, coefficient: Array) -> int:
        """The index of a coefficient in `coefficients`, where a new one is appended."""
        if id(coefficient) not in self._indices:
            self._indices[id(coefficient)] = len(self.coefficients)
            self.coefficients.append(coefficient)
        return self._indices[id(coefficient)]

    def of_factor(self, factor: Split) -> dict[Monomial, Split]:
        """A scalar as a polynomial in the traced coefficients, with concrete values."""
        if not is_traced(factor):
            return {(): factor}
        terms: list[tuple[Monomial, Split]] = []
        if factors := factors_of(factor):
            for choice in itertools.product(*(self.of_factor(f).items() for f in factors)):
                monomials, values = zip(*choice, strict=True)
                terms.append((sum(monomials, ()), functools.reduce(operator.mul, values)))
        else:
            one = np.ones(())
            units = ((factor.re, Split(one)), (factor.im, Split(None, one)))
            terms = [((self._index(part),), unit) for part, unit in units if part is not None]
        return _collected(terms, operator.add)

    def of_kernel(self, written: Origin | Kernel) -> dict[Monomial, Kernel]:
        """A kernel as a polynomial in the traced coefficients, with kernels as its values."""
        if isinstance(written, Kernel) and not is_traced(written):
            return {(): written}
        match origin_of(written) if isinstance(written, Kernel) else written:
            case Origin("sum", operands, factor):
                return self._sum(operands, factor)
            case Sum(terms=terms):
                return self._sum(terms, None)
            case Scaled(factor=factor, kernel=kernel):
                return self._sum([kernel], factor)
            case Origin("adjoint", (operand,)):
                return {m: kernel.dag() for m, kernel in self.of_kernel(operand).items()}
            case Origin("product", (left, right)) | Product(left=left, right=right):
                return self._product(written, [left, right], structure.matmul)
            case Local(size=size, lefts=lefts, factors=factors):
                return self._product(written, factors, lambda *own: Local(size, lefts, own))
        assert isinstance(written, Kernel)
        return {(): written}

    def _sum(
        self, operands: Iterable[Origin | Kernel], factor: Split | None
    ) -> dict[Monomial, Kernel]:
        terms = [term for operand in operands for term in self.of_kernel(operand).items()]
        if factor is not None:
            pairs = itertools.product(self.of_factor(factor).items(), terms)
            terms = [(m + own, structure.scale(value, k)) for (m, value), (own, k) in pairs]
        return _collected(terms, structure.add)

    def _product(
        self,
        whole: Origin | Kernel,
        factors: Sequence[Origin | Kernel],
        multiply: Callable[..., Kernel],
    ) -> dict[Monomial, Kernel]:
        expanded = [self.of_kernel(factor) for factor in factors]
        if math.prod(map(len, expanded)) > _MOST_TERMS:
            merged = whole if isinstance(whole, Kernel) else multiply(*map(self._merged, expanded))
            return {(): merged}
        terms = []
        for choice in itertools.product(*(factor.items() for factor in expanded)):
            monomials, kernels = zip(*choice, strict=True)
            terms.append((sum(monomials, ()), multiply(*kernels)))
        return _collected(terms, structure.add)

    def _merged(self, terms: dict[Monomial, Kernel]) -> Kernel:
        """Evaluate a polynomial, which gives one kernel again."""

        def term(monomial: Monomial, kernel: Kernel) -> Kernel:
            for index in monomial:
                kernel = structure.scale(Split(self.coefficients[index]), kernel)
            return kernel

        return functools.reduce(structure.add, itertools.starmap(term, terms.items()))
