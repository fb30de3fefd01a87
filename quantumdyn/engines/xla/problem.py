"""What the time loop is given, and what it returns."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ..._arrays import Numbers
from ..._pytree import Module
from ...linalg import planes
from ...linalg.shards import Sharding
from ...linalg.tables import row
from ...methods import Method
from ...methods.generator import Generator
from ...methods.step import Tree
from ...operators.kernel import Kernel
from ...signals.base import Table
from ...watch.readings import Watch

Replaced = TypeVar("Replaced", bound=Module)


class Segment(NamedTuple):
    """The time between two neighbours among the signals' edges and the save times."""

    start: Array
    end: Array
    slot: Array  # which save time comes next, at or after `end`
    saves: Array  # whether `end` is that time


class Observable(eqx.Module):
    """⟨y|A|y⟩ for the matrix A of a kernel."""

    kernel: Kernel
    real: bool = eqx.field(static=True)

    def measure(self, y: Array) -> Array:
        """`(k, lanes)` values if they are `real`, else `(2, k, lanes)`."""
        return planes.inner(y, planes.collapse(self.kernel.act(y)), real=self.real)

    def largest_read(self, y: Array) -> Array | None:
        """For each lane, the largest element that it is summed from, if that is cheap to find."""
        return None


class Amplitude(Observable):
    """The sum over levels of the kernel's action: ⟨ket|y⟩, if its diagonal is the bra."""

    def measure(self, y: Array) -> Array:
        return planes.collapse(self.kernel.act(y)).sum(0)


class Values(NamedTuple):
    """The differentiable outputs, with time first and lanes last."""

    final: Array
    states: Array | None
    expect: tuple[Array, ...]


class Report(NamedTuple):
    """The outputs that have no derivative, with lanes last."""

    error: Array
    status: Array
    steps: Array
    rejected: Array
    readings: Array | None = None  # those of the watch
    counted: Array | None = None  # what the method counts


class Problem(eqx.Module):
    """Inside the loop, every leaf has a last axis of lanes, of length one if it is shared."""

    generator: Generator
    method: Method
    segments: Table
    first_time: Array
    initial: Array
    observables: tuple[Observable, ...]
    tol: Array
    max_steps: Array
    input_status: Array
    input_error: Array  # from rounding the times and the edges
    time_count: int = eqx.field(static=True)
    segment_count: int = eqx.field(static=True)
    save_states: bool = eqx.field(static=True)
    watch: Watch | None = None
    sharding: Sharding | None = eqx.field(static=True, default=None)

    @property
    def segment(self) -> Segment:
        """The current segment, of a problem that `at` returned."""
        return self.segments.rows

    def with_input_error(self, more: Array | None) -> "Problem":
        return self if more is None else replace(self, input_error=self.input_error + more)

    def at(self, index: Array) -> "Problem":
        """With every table cut down to one segment's row."""
        return at_segment(self, index)

    def at_each(self, indices: Array) -> "Problem":
        """`at`, with a segment for each lane, for tables that the lanes share."""
        return _picked(self, lambda table: jnp.moveaxis(table[indices][..., 0], 0, -1))

    def joined_from(self, index: Array, most: int) -> tuple["Problem", Array, Array]:
        """`at`, for up to `most` segments that only save times divide.

        It also gives their `(most, lanes)` ends, padded with the last, and their number.
        """
        rows, final = self.segments.rows, self.segment_count - 1
        numbers = index + np.arange(most, dtype=np.int32)
        goes_on = rows.saves[jnp.minimum(numbers, final)].all(1) & (numbers < final)
        count = 1 + jnp.cumprod(goes_on[:-1].astype(np.int32)).sum(dtype=np.int32)
        ends, local = rows.end[jnp.minimum(numbers, index + count - 1)], self.at(index)
        whole = Table(local.segment._replace(end=ends[-1]))
        return replace(local, segments=whole), ends, count

    def tabulated(self) -> list[bool]:
        """For each leaf, whether it has a row for each segment."""
        nodes = jax.tree.leaves(self, is_leaf=_is_table)
        return [_is_table(node) for node in nodes for _ in jax.tree.leaves(node)]

    def flagged(self, numbers: Collection[int]) -> "Problem":
        """With each leaf replaced by whether its number is among these."""
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, [i in numbers for i in range(len(leaves))])

    def measure(self, y: Array) -> tuple[Array, ...]:
        return tuple(observable.measure(y) for observable in self.observables)

    def output_types(self, lanes: int) -> tuple[Values, Report]:
        """The shapes and dtypes of what the loop returns."""

        def array(*shape: int, dtype: DTypeLike = self.initial.dtype) -> Numbers:
            return jax.ShapeDtypeStruct((*shape, lanes), dtype)

        state, count = self.initial.shape[:-1], array(dtype=np.int32)
        values = Values(
            array(*state),
            array(self.time_count, *state) if self.save_states else None,
            tuple(
                array(self.time_count, *(() if o.real else (2,)), state[2])
                for o in self.observables
            ),
        )
        names = self.method.counters
        counted = array(len(names), dtype=np.int32) if names else None
        readings = array(len(self.watch.gauges)) if self.watch else None
        return values, Report(array(), count, count, count, readings, counted)


def _is_table(node: object) -> bool:
    return isinstance(node, Table)


def _picked(tree: Tree, pick: Callable[[Array], Array]) -> Tree:
    return jax.tree.map(
        lambda node: jax.tree.map(pick, node) if _is_table(node) else node, tree, is_leaf=_is_table
    )


def at_segment(tree: Tree, index: Array) -> Tree:
    return _picked(tree, lambda table: row(table, index))


def replace(module: Replaced, **changes: object) -> Replaced:
    return dataclasses.replace(module, **changes)  # type: ignore[type-var]
