"""The interface of an operator's numbers, apart from its dims and its symmetry."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, namespace
from .._precision import real_dtype
from .._pytree import Pytree
from ..linalg.split import Split, concatenate, minus, total

# From this many numbers in a state, kernels spare memory rather than passes over it.
LARGE_STATE = 1 << 24


class Entries(NamedTuple):
    """Matrix elements at concrete positions. Repeated positions add."""

    rows: np.ndarray
    columns: np.ndarray
    values: Split

    def select(self, which: np.ndarray) -> "Entries":
        return Entries(self.rows[which], self.columns[which], self.values.map(lambda v: v[which]))

    def dense(self, size: int) -> Split:
        return scatter((size, size), (self.rows, self.columns), self.values)


def joined(pieces: list[Entries]) -> Entries:
    rows, columns, values = zip(*pieces, strict=True)
    return Entries(np.concatenate(rows), np.concatenate(columns), concatenate(list(values)))


def scatter(shape: tuple[int, ...], where: Any, values: Split) -> Split:
    def one(part: Numbers) -> Numbers:
        if namespace(part) is jnp:
            return jnp.zeros(shape, part.dtype).at[where].add(part)
        target = np.zeros(shape)
        np.add.at(target, where, part)
        return target

    return values.map(one)


class Kernel(Pytree):
    """A square matrix in some structure, with real leaves.

    `act` wants every leaf to have a last axis of lanes (see `linalg.planes`), `dag` and `width`
    work either way, and the rest want no lanes.
    """

    size: int = eqx.field(static=True)

    def act(self, y: Array, axis: int = 0) -> Split:
        """The real and the imaginary part of the matrix, each applied to `axis` of planes."""
        raise NotImplementedError

    def act_on_parts(self, y: Split, axis: int = 0) -> Split:
        """`act` on `y.re + i y.im`."""
        parts = [] if y.re is None else [self.act(y.re, axis)]
        if y.im is not None:
            acted = self.act(y.im, axis)
            parts.append(Split(minus(None, acted.im), acted.re))
        return total(parts)

    def added_to(self, target: Array, y: Array, finish: Callable[[Split], Array]) -> Array:
        """`target + finish(act(y))`, for a linear `finish` that treats every level alike."""
        return target + finish(self.act(y))

    def dag(self) -> "Kernel":
        raise NotImplementedError

    def entries(self) -> Entries:
        raise NotImplementedError

    def dense(self) -> Split:
        return self.entries().dense(self.size)

    def bound(self) -> Array:
        """An upper bound on the 2-norm."""
        raise NotImplementedError

    def split_diagonal(self) -> tuple[Split | None, "Kernel | None"]:
        """A diagonal and a kernel that sum to this one, with what is cheap to find in the first."""
        return None, self

    def centred(self) -> tuple["Kernel", Numbers]:
        """Less a real multiple of the identity that lowers `bound`, and that multiple."""
        return self, 0.0

    @property
    def width(self) -> int:
        """About how many products `act` spends on each element."""
        raise NotImplementedError


def with_lane(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[..., None], tree)


def levels_first(act: Callable[[Array], Split], y: Array, axis: int) -> Split:
    """`act`, which wants the levels on the first axis, for a stack of planes."""
    if axis == 0:
        return act(y)
    stack = tuple(range(axis))
    behind = tuple(y.ndim - 1 - axis + i for i in stack)
    moved = jnp.moveaxis(y, stack, behind)
    acted = act(moved.reshape(*moved.shape[:2], -1, y.shape[-1]))
    return acted.map(lambda part: jnp.moveaxis(part.reshape(*moved.shape[:-1], -1), behind, stack))


def bound_from_sums(row_sums: Array, column_sums: Array) -> Array:
    return (jnp.sqrt(row_sums.max()) * jnp.sqrt(column_sums.max())).astype(real_dtype())
