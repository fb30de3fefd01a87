"""Kernels made of other kernels: A ⊗ B, c·A, A + B and A B. They act without forming a matrix."""

import functools
import math
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from equinox import field
from jax import Array

from .._arrays import Numbers
from .._precision import real_dtype
from ..linalg import planes
from ..linalg.split import Split, total
from .explicit import Dense, matrix_product
from .kernel import LARGE_STATE, Entries, Kernel, joined


def _product(factors: list[Split]) -> Split:
    return functools.reduce(operator.mul, factors)


def _product_of_bounds(factors: tuple[Kernel, ...]) -> Array:
    return math.prod((factor.bound() for factor in factors), start=jnp.ones((), real_dtype()))


class Local(Kernel):
    """A Kronecker product 1 ⊗ A ⊗ 1 ⊗ B ⊗ …, with the identities left out.

    `factors[i]` acts on the middle axis of a state shaped `(lefts[i], factors[i].size, -1)`. So
    `lefts[i]` is the dimension of everything to the left of that factor. With no factors, it is the
    identity.
    """

    lefts: tuple[int, ...] = field(static=True)
    factors: tuple[Kernel, ...]

    @classmethod
    def of(cls, size: int, placed: dict[int, Kernel]) -> "Local":
        lefts = tuple(sorted(placed))
        return cls(size, lefts, tuple(placed[left] for left in lefts))

    @property
    def placed(self) -> dict[int, Kernel]:
        """The factors, keyed by the dimension to their left."""
        return dict(zip(self.lefts, self.factors, strict=True))

    def _axes(self, left: int) -> tuple[int, int, int]:
        """The dimensions to the left of a factor, of the factor itself, and to its right."""
        middle = self.placed[left].size
        return left, middle, self.size // (left * middle)

    def act(self, y: Array, axis: int = 0) -> Split:
        before, after = y.shape[:axis], y.shape[axis + 1 : -1]
        result = Split(y)
        for left, factor in self.placed.items():
            shape = (*before, *self._axes(left), *after, -1)
            acted = factor.act_on_parts(
                result.map(operator.methodcaller("reshape", shape)), axis + 1
            )
            result = acted.map(lambda part: part.reshape(*y.shape[:-1], -1))
        return result

    def dag(self) -> "Local":
        return Local(self.size, self.lefts, tuple(factor.dag() for factor in self.factors))

    def entries(self) -> Entries:
        def identity(size: int) -> Entries:
            return Entries(np.arange(size), np.arange(size), Split(np.ones(size)))

        def kron(a: Entries, b: Entries, b_size: int) -> Entries:
            rows = np.add.outer(a.rows * b_size, b.rows).ravel()
            columns = np.add.outer(a.columns * b_size, b.columns).ravel()
            values = a.values.bilinear(b.values, lambda p, q: (p[:, None] * q[None]).ravel())
            return Entries(rows, columns, values)

        result = identity(1)
        covered = 1  # the dimension of the factors that `result` holds so far
        for left, factor in self.placed.items():
            result = kron(result, identity(left // covered), left // covered)
            result = kron(result, factor.entries(), factor.size)
            covered = left * factor.size
        return kron(result, identity(self.size // covered), self.size // covered)

    def bound(self) -> Array:
        return _product_of_bounds(self.factors)

    def split_diagonal(self) -> tuple[Split | None, Kernel | None]:
        def spread(left: int, diagonal: Split) -> Split:
            axes = self._axes(left)
            return diagonal.map(lambda part: jnp.broadcast_to(part[:, None], axes).ravel())

        diagonals = [Split(jnp.ones(self.size, real_dtype()))]
        for left, factor in self.placed.items():
            diagonal, rest = factor.split_diagonal()
            if diagonal is None or rest is not None:
                return None, self
            diagonals.append(spread(left, diagonal))
        return _product(diagonals), None

    def centred(self) -> tuple[Kernel, Numbers]:
        if len(self.factors) != 1:
            return self, 0.0
        factor, shift = self.factors[0].centred()
        return Local(self.size, self.lefts, (factor,)), shift

    @property
    def width(self) -> int:
        return 1 + sum(factor.width for factor in self.factors)


class Scaled(Kernel):
    """`factor` · `kernel`. The scalar is kept apart, so that a batch of them shares one matrix."""

    factor: Split
    kernel: Kernel

    def act(self, y: Array, axis: int = 0) -> Split:
        return self.factor.bilinear(self.kernel.act(y, axis), planes.scale)

    def dag(self) -> "Scaled":
        return Scaled(self.size, self.factor.conj(), self.kernel.dag())

    def entries(self) -> Entries:
        rows, columns, values = self.kernel.entries()
        return Entries(rows, columns, self.factor * values)

    def dense(self) -> Split:
        return self.factor * self.kernel.dense()

    def bound(self) -> Array:
        return self.factor.abs() * self.kernel.bound()

    def split_diagonal(self) -> tuple[Split | None, Kernel | None]:
        diagonal, rest = self.kernel.split_diagonal()
        return (
            None if diagonal is None else self.factor * diagonal,
            None if rest is None else Scaled(self.size, self.factor, rest),
        )

    @property
    def width(self) -> int:
        return self.kernel.width


class Sum(Kernel):
    """A sum of kernels, each of which keeps its own format."""

    terms: tuple[Kernel, ...]

    def act(self, y: Array, axis: int = 0) -> Split:
        return total([term.act(y, axis) for term in self.terms])

    def added_to(self, target: Array, y: Array, finish: Callable[[Split], Array]) -> Array:
        if y.size < LARGE_STATE:
            return super().added_to(target, y, finish)
        for term in self.terms:
            target = term.added_to(target, y, finish)
        return target

    def dag(self) -> "Sum":
        return type(self)(self.size, tuple(term.dag() for term in self.terms))

    def centred(self) -> tuple[Kernel, Numbers]:
        terms, shifts = zip(*(term.centred() for term in self.terms), strict=True)
        return type(self)(self.size, terms), sum(shifts)

    def entries(self) -> Entries:
        return joined([term.entries() for term in self.terms])

    def dense(self) -> Split:
        return total([term.dense() for term in self.terms])

    def bound(self) -> Array:
        return jnp.asarray(sum(term.bound() for term in self.terms))

    def split_diagonal(self) -> tuple[Split | None, Kernel | None]:
        pairs = [term.split_diagonal() for term in self.terms]
        diagonals = [diagonal for diagonal, _ in pairs if diagonal is not None]
        rests = tuple(rest for _, rest in pairs if rest is not None)
        return total(diagonals) if diagonals else None, Sum(self.size, rests) if rests else None

    @property
    def width(self) -> int:
        return sum(term.width for term in self.terms)


def terms_of(kernel: Kernel) -> list[Kernel]:
    """The terms of a kernel, with nested sums flattened. Anything but a sum is its own term."""
    if isinstance(kernel, Sum):
        return [inner for term in kernel.terms for inner in terms_of(term)]
    return [kernel]


class Product(Kernel):
    """The matrix product `left` · `right`, which acts by applying one after the other."""

    left: Kernel
    right: Kernel

    def act(self, y: Array, axis: int = 0) -> Split:
        return self.left.act_on_parts(self.right.act(y, axis), axis)

    def dag(self) -> "Product":
        return Product(self.size, self.right.dag(), self.left.dag())

    def entries(self) -> Entries:
        # A sparse product lists about size · width · width pairs, and a dense one size² elements.
        if self.left.width * self.right.width > 4 * self.size:
            return Dense(self.size, matrix_product(self.left.dense(), self.right.dense())).entries()
        a, b = self.left.entries(), self.right.entries()
        # Pair each element of `a` with the run of elements of `b` in the matching row.
        b = b.select(np.argsort(b.rows, kind="stable"))
        first, end = (np.searchsorted(b.rows, a.columns, side) for side in ("left", "right"))
        counts = end - first
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        b = b.select(np.repeat(first, counts) + within)
        a = a.select(np.repeat(np.arange(len(counts)), counts))
        return Entries(a.rows, b.columns, a.values * b.values)

    def bound(self) -> Array:
        return _product_of_bounds((self.left, self.right))

    def split_diagonal(self) -> tuple[Split | None, Kernel | None]:
        a, a_rest = self.left.split_diagonal()
        b, b_rest = self.right.split_diagonal()
        if a is None or b is None or a_rest is not None or b_rest is not None:
            return None, self
        return a * b, None

    @property
    def width(self) -> int:
        return self.left.width + self.right.width
