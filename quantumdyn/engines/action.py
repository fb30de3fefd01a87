"""An operator as a sum of Kronecker products of small sparse matrices, which is never formed."""

import math
from typing import NamedTuple

import numpy as np

from .._arrays import Numbers
from ..linalg.split import Split
from ..operators.composite import Local, Product, Scaled
from ..operators.explicit import Banded
from ..operators.fusion import expanded
from ..operators.kernel import Entries, Kernel
from ..operators.structure import nonzero


class Factor(NamedTuple):
    """A sparse matrix on the middle axis of a vector that is shaped `(before, levels, -1)`."""

    before: int
    levels: int
    entries: Entries
    is_conjugated: bool = False

    @property
    def width(self) -> float:
        """The mean number of elements in a row."""
        return len(self.entries.rows) / self.levels


class Term(NamedTuple):
    """Some numbers times a Kronecker product, with the identity on the axes that have no factor."""

    coefficients: tuple[Split, ...]
    factors: tuple[Factor, ...]

    @property
    def width(self) -> float:
        return math.prod(factor.width for factor in self.factors)


Action = list[Term]


class UnexpandedProduct(Exception):
    """A large product of sums, which has too many terms to multiply out."""


def operations_on_an_element(action: Action) -> float:
    """The real multiplications and additions for each real number of the result.

    The factors of a term are multiplied out, and an element that is real or imaginary takes half.
    """

    def parts(term: Term) -> int:
        numbers = [*term.coefficients, *(factor.entries.values for factor in term.factors)]
        return max((len(x.parts) for x in numbers), default=1)

    return sum(2 * parts(term) * term.width for term in action)


def action_of(kernel: Kernel) -> Action:
    """With no arithmetic on traced numbers where that can be helped, since XLA would compile it."""
    # The sites of a chain share their few matrices.
    known: dict[int, Entries] = {}

    def factor(before: int, matrix: Kernel) -> Factor:
        if id(matrix) not in known:
            known[id(matrix)] = nonzero(matrix.entries())
        return Factor(before, matrix.size, known[id(matrix)])

    terms, parts = [], expanded(kernel)
    for part in parts:
        coefficients: tuple[Split, ...] = ()
        while isinstance(part, Scaled):
            coefficients, part = (*coefficients, part.factor), part.kernel
        if isinstance(part, Product):
            raise UnexpandedProduct
        if isinstance(part, Local):
            terms.append(Term(coefficients, tuple(map(factor, part.lefts, part.factors))))
        elif isinstance(part, Banded):
            terms += [Term(coefficients, (_band(*band),)) for band in part.bands.items()]
        else:
            terms.append(Term(coefficients, (factor(1, part),)))
    return [term for term in terms if term.width > 0]


def _is_concrete(values: Split) -> bool:
    return all(isinstance(part, np.ndarray) for part in values.parts)


def _band(offset: int, diagonal: Split) -> Factor:
    """A traced diagonal is taken whole. It is zero where it runs out of the matrix."""
    size, parts = diagonal.shape[0], diagonal.parts
    if _is_concrete(diagonal):
        (rows,) = (parts[0] if len(parts) == 1 else diagonal.abs()).nonzero()
        diagonal = diagonal if len(rows) == size else diagonal.map(lambda part: part[rows])
    else:
        rows = np.arange(size)
    columns = np.minimum(np.maximum(rows + offset, 0), size - 1) if offset else rows
    return Factor(1, size, Entries(rows, columns, diagonal))


def scaled(coefficient: Numbers, action: Action) -> Action:
    factor = coefficient if isinstance(coefficient, Split) else Split.of(np.asarray(coefficient))
    return [Term((factor, *term.coefficients), term.factors) for term in action]


def sandwiched(left: Action | None, right: Action | None, levels: int) -> Action:
    """y → left · y · right†, on a matrix of these levels. None is the identity."""
    identity = [Term((), ())]
    mirrored = [
        Term(
            tuple(coefficient.conj() for coefficient in term.coefficients),
            tuple(x._replace(before=levels * x.before, is_conjugated=True) for x in term.factors),
        )
        for term in (identity if right is None else right)
    ]
    return [
        Term(a.coefficients + b.coefficients, a.factors + b.factors)
        for a in (identity if left is None else left)
        for b in mirrored
    ]


def whole_matrix(kernel: Kernel) -> Action:
    """As one term, which suits a side of a sandwich: the terms of the two sides multiply."""
    entries = nonzero(kernel.entries())
    return [Term((), (Factor(1, kernel.size, entries),))] if len(entries.rows) else []
