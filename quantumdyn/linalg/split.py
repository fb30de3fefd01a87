"""Arithmetic in which `None` is a zero known before tracing, and costs nothing."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from .._arrays import Numbers, namespace


def plus(*terms: Numbers | None) -> Numbers | None:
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
    """A complex array as two real ones, of which at least one is present."""

    re: Numbers | None
    im: Numbers | None = None

    def __getattribute__(self, name: str) -> Any:
        # Operators outlive a precision; see `fresh`.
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
        """Without a part that is zero throughout. For host arrays."""
        if self.re is None or self.im is None:
            return self
        if not np.count_nonzero(self.im):
            return type(self)(self.re)
        return self if np.count_nonzero(self.re) else type(self)(None, self.im)

    def tidied(self) -> Self:
        """`pruned`, if it is on the host."""
        return self.pruned() if namespace(self) is np else self

    def centred(self) -> tuple["Split", Numbers]:
        """Less the middle of its real range, and that middle, which carries no derivative."""
        if self.re is None:
            return self, 0.0
        middle = jax.lax.stop_gradient(self.re.max() / 2 + self.re.min() / 2)
        return Split(self.re - middle, self.im), middle

    @property
    def parts(self) -> list[Numbers]:
        return [part for part in (self.re, self.im) if part is not None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    def map(self, f: Callable[[Numbers], Numbers]) -> "Split":
        """Apply a real-linear `f` to each part."""
        re, im = self.re, self.im
        return Split(None if re is None else f(re), None if im is None else f(im))

    def join(self) -> Numbers:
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
        """The complex extension of a real product `f`."""
        a, b, c, d = self.re, self.im, other.re, other.im
        if b is None and d is None:
            return Split(f(a, c))

        def term(x: Numbers | None, y: Numbers | None) -> Numbers | None:
            return None if x is None or y is None else f(x, y)

        return Split(minus(term(a, c), term(b, d)), plus(term(a, d), term(b, c)))


def total(terms: list[Split]) -> Split:
    return functools.reduce(operator.add, terms)


def concatenate(pieces: list[Split]) -> Split:
    xp = namespace(pieces)

    def joined(parts: list[Numbers | None]) -> Numbers | None:
        if all(part is None for part in parts):
            return None
        filled = zip(parts, pieces, strict=True)
        return xp.concatenate([np.zeros(p.shape) if x is None else x for x, p in filled])

    return Split(joined([p.re for p in pieces]), joined([p.im for p in pieces]))
