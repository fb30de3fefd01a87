"""Complex arithmetic on pairs of real arrays, in which `None` is a zero that costs nothing.

Most operators are purely real or purely imaginary. With the other part `None`, which is known
before tracing, a product (a + ib)(c + id) takes one or two real multiplications and not four.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from .._arrays import Numbers, namespace


def plus(*terms: Numbers | None) -> Numbers | None:
    """The sum of the terms that are not None, or None if all are."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def minus(a: Numbers | None, b: Numbers | None) -> Numbers | None:
    if b is None:
        return a
    return -b if a is None else a - b


def times(a: Numbers | None, b: Numbers | None) -> Numbers | None:
    return None if a is None or b is None else a * b


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split:
    """The complex array `re` + i `im`. A part that is None is zero.

    An operator's values have at least one part. `Split(None)` serves as the start of a sum.
    """

    re: Numbers | None
    im: Numbers | None = None

    def __getattribute__(self, name: str) -> Any:
        # JAX remembers a NumPy array's dtype by its identity, and an operator may outlive a change
        # of precision. So every access gives a new view, as `_arrays.fresh` does.
        value = object.__getattribute__(self, name)
        return value.view() if type(value) is np.ndarray else value

    @classmethod
    def of(cls, array: Numbers) -> Self:
        """Split `array`. A host array loses a part that is zero throughout."""
        if array.dtype.kind != "c":
            return cls(array)
        whole = cls(array.real, array.imag)
        return whole.pruned() if namespace(array) is np else whole

    def pruned(self) -> Self:
        """The same numbers, with None for a part that is zero throughout. For NumPy arrays."""
        if self.re is None or self.im is None:
            return self
        if not np.count_nonzero(self.im):
            return type(self)(self.re)
        return self if np.count_nonzero(self.re) else type(self)(None, self.im)

    def tidied(self) -> Self:
        """`pruned()` if the parts are NumPy arrays, and otherwise unchanged."""
        return self.pruned() if namespace(self) is np else self

    def centred(self) -> tuple["Split", Numbers]:
        """`(self - m, m)` for the midpoint m of the real parts' range. m has no derivative."""
        if self.re is None:
            return self, 0.0
        middle = jax.lax.stop_gradient(self.re.max() / 2 + self.re.min() / 2)
        return Split(self.re - middle, self.im), middle

    @property
    def parts(self) -> list[Numbers]:
        """The parts that are present, the real one first."""
        return [part for part in (self.re, self.im) if part is not None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    def map(self, f: Callable[[Numbers], Numbers]) -> "Split":
        """Apply a real-linear `f` to each part."""
        re, im = self.re, self.im
        return Split(None if re is None else f(re), None if im is None else f(im))

    def join(self) -> Numbers:
        """One array, which is real if there is no imaginary part."""
        return plus(self.re, times(self.im, 1j))

    def conj(self) -> "Split":
        return self if self.im is None else Split(self.re, -self.im)

    def abs(self) -> Numbers:
        xp = namespace(self)
        return xp.hypot(*self.parts) if len(self.parts) == 2 else xp.abs(self.parts[0])

    def __add__(self, other: "Split") -> "Split":
        return Split(plus(self.re, other.re), plus(self.im, other.im))

    def __mul__(self, other: "Split") -> "Split":
        return self.bilinear(other, operator.mul)

    def bilinear(self, other: "Split", f: Callable[[Numbers, Numbers], Numbers]) -> "Split":
        """Extend a real bilinear `f`, such as a matrix product, to complex arguments.

        f(a + ib, c + id) = f(a, c) - f(b, d) + i (f(a, d) + f(b, c)), less the terms that vanish.
        """
        a, b, c, d = self.re, self.im, other.re, other.im
        if b is None and d is None:
            return Split(f(a, c))

        def term(x: Numbers | None, y: Numbers | None) -> Numbers | None:
            return None if x is None or y is None else f(x, y)

        return Split(minus(term(a, c), term(b, d)), plus(term(a, d), term(b, c)))


def total(terms: list[Split]) -> Split:
    """The sum of one or more terms, from left to right."""
    return functools.reduce(operator.add, terms)


def concatenate(pieces: list[Split]) -> Split:
    """Join the pieces along their first axis, with zeros for a part that only some have."""
    xp = namespace(pieces)

    def joined(parts: list[Numbers | None]) -> Numbers | None:
        if all(part is None for part in parts):
            return None
        filled = zip(parts, pieces, strict=True)
        return xp.concatenate([np.zeros(p.shape) if x is None else x for x, p in filled])

    return Split(joined([p.re for p in pieces]), joined([p.im for p in pieces]))
