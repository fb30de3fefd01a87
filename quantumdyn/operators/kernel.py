"""Kernels: the storage formats of an operator's matrix, and the interface that they share.

An `Operator` is a kernel together with its dims and what is known of its symmetry. The kernels of
`explicit.py` store matrix elements, and those of `composite.py` combine other kernels. Complex
numbers are held as a `Split` of two real arrays.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, namespace
from .._precision import real_dtype
from .._pytree import Pytree
from ..linalg.split import Split, concatenate, minus, total

# From this many real numbers in a state (128 MiB in double precision), a sum adds its terms to the
# result one by one. That takes more passes over the state, but fewer temporary copies of it.
LARGE_STATE = 1 << 24

_Tree = TypeVar("_Tree")


class Entries(NamedTuple):
    """A matrix in coordinate (COO) format. Values at a repeated position add.

    All three fields have the shape `(elements,)`. The positions are concrete, and the values may be
    traced.
    """

    rows: np.ndarray
    columns: np.ndarray
    values: Split

    def select(self, which: np.ndarray) -> "Entries":
        """The elements that a boolean mask or an array of indices picks."""
        return Entries(self.rows[which], self.columns[which], self.values.map(lambda v: v[which]))

    def dense(self, size: int) -> Split:
        """The `(size, size)` matrix."""
        return scatter((size, size), (self.rows, self.columns), self.values)


def joined(pieces: list[Entries]) -> Entries:
    """The elements of all the pieces in one list, which is the sum of their matrices."""
    rows, columns, values = zip(*pieces, strict=True)
    return Entries(np.concatenate(rows), np.concatenate(columns), concatenate(list(values)))


def scatter(
    shape: tuple[int, ...], where: np.ndarray | tuple[np.ndarray, ...], values: Split
) -> Split:
    """Zeros of this shape, with `values` added at the index `where`. NumPy arrays stay NumPy."""

    def scatter_part(part: Numbers) -> Numbers:
        if namespace(part) is jnp:
            return jnp.zeros(shape, part.dtype).at[where].add(part)
        target = np.zeros(shape)
        np.add.at(target, where, part)
        return target

    return values.map(scatter_part)


class Kernel(Pytree):
    """A square matrix A of `size` rows in some storage format, as a pytree of real arrays.

    The methods differ in whether the leaves carry a last axis of lanes, the members of a batch (see
    `linalg.planes`). `act` needs that axis, which `with_lane` adds. `dag` and `width` work with or
    without it, and the other methods need leaves without it.
    """

    size: int = eqx.field(static=True)

    def act(self, y: Array, axis: int = 0) -> Split:
        """`Split((Re A) y, (Im A) y)`, where A acts along `axis` of the real array `y`.

        For planes `y` of shape `(n, 2, k, lanes)`, `planes.collapse` turns the result into A y.
        """
        raise NotImplementedError

    def act_on_parts(self, y: Split, axis: int = 0) -> Split:
        """A (`y.re` + i `y.im`), with the real and imaginary parts apart as in `act`."""
        parts = [] if y.re is None else [self.act(y.re, axis)]
        if y.im is not None:
            acted = self.act(y.im, axis)
            parts.append(Split(minus(None, acted.im), acted.re))
        return total(parts)

    def added_to(self, target: Array, y: Array, finish: Callable[[Split], Array]) -> Array:
        """`target + finish(act(y))`, which subclasses may accumulate piece by piece.

        So `finish` must be linear, and must treat every level alike.
        """
        return target + finish(self.act(y))

    def dag(self) -> "Kernel":
        """The Hermitian conjugate A†."""
        raise NotImplementedError

    def entries(self) -> Entries:
        """The matrix elements in coordinate format."""
        raise NotImplementedError

    def dense(self) -> Split:
        """The `(size, size)` matrix."""
        return self.entries().dense(self.size)

    def bound(self) -> Array:
        """An upper bound on the 2-norm."""
        raise NotImplementedError

    def split_diagonal(self) -> tuple[Split | None, "Kernel | None"]:
        """`(d, R)` with A = diag(d) + R, where None stands for zero.

        `d` has the shape `(size,)`. It holds only what is cheap to extract, so R may still have
        diagonal elements.
        """
        return None, self

    def centred(self) -> tuple["Kernel", Numbers]:
        """`(A - s·1, s)` for a real shift s that lowers `bound`. By default s is zero."""
        return self, 0.0

    @property
    def width(self) -> int:
        """The cost of `act`: about how many multiplications it spends on each element of y."""
        raise NotImplementedError


def with_lane(tree: _Tree) -> _Tree:
    """`tree` with a last axis of length one on every leaf, as `Kernel.act` needs."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[..., None], tree)


def levels_first(act: Callable[[Array], Split], y: Array, axis: int) -> Split:
    """Apply `act`, which needs the levels on the first axis, to `(*stack, n, 2, k, lanes)`.

    The `axis` leading axes of the stack are folded into the k columns, and unfolded afterwards.
    """
    if axis == 0:
        return act(y)
    stack = tuple(range(axis))
    behind = tuple(y.ndim - 1 - axis + i for i in stack)
    moved = jnp.moveaxis(y, stack, behind)
    acted = act(moved.reshape(*moved.shape[:2], -1, y.shape[-1]))
    return acted.map(lambda part: jnp.moveaxis(part.reshape(*moved.shape[:-1], -1), behind, stack))


def bound_from_sums(row_sums: Array, column_sums: Array) -> Array:
    """Schur's bound ‖A‖₂ ≤ √(‖A‖∞ ‖A‖₁), from the sums of |A| along each row and column."""
    return (jnp.sqrt(row_sums.max()) * jnp.sqrt(column_sums.max())).astype(real_dtype())
