"""A run of elements applied to a small complex array: a fused gate's matrix, or a small state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers
from ..linalg.tables import row as row_of
from .planning import Program, Rows


class Values(NamedTuple):
    """All that a program's result can be differentiated by, apart from the initial state."""

    angles: Any  # of each row
    table: Any  # `(matrices, 4, 4)`, with the smaller ones in a corner
    wide: dict[int, Any]  # stacks, by their number of qubits


class Record(NamedTuple):
    """The course of a circuit's measurements. An outcome is 1 if its draw is below its chance."""

    draws: Numbers
    chances: Numbers
    outcomes: Numbers
    factors: Numbers  # 1, and the last measurement's projection for 0 and for 1


def new_record(draws: Array) -> Record:
    return Record(
        draws, jnp.zeros_like(draws), jnp.zeros(len(draws), np.int32), jnp.ones(3, draws.dtype)
    )


def taken(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def added_at(table: Array, index: Any, value: Array) -> Array:
    total = row_of(table, index) + value
    return lax.dynamic_update_index_in_dim(table, total, index, 0, allow_negative_indices=False)


class Context(NamedTuple):
    """What an element's action depends on. `place` is the number of the device or block."""

    program: Program
    values: Values
    place: Any
    record: Record | None

    def row(self, number: Any) -> Rows:
        return Rows(*row_of(self.program.rows, number))

    def holds(self, row: Rows) -> Array:
        """Whether its classical condition is met."""
        records, values, answers = jnp.moveaxis(
            row_of(self.program.conditions, row.condition), 2, 0
        )
        outcomes = 0 if self.record is None else self.record.outcomes[records]
        return ((outcomes == values).all(1) == answers[:, 0]).all()

    def acts(self, row: Rows) -> Array:
        return (self.place & row.global_mask == row.global_value) & self.holds(row)

    def matrix(self, row: Rows, angle: Array, stored: Array) -> Array:
        size = 4 if self.program.pairs else 2
        stored = stored[:size, :size]
        turned = jnp.cos(angle) * np.eye(size, dtype=angle.dtype) + jnp.sin(angle) * stored
        matrix = jnp.where(row.turns, turned, jnp.where(row.inverse, stored.conj().T, stored))
        return matrix if self.record is None else matrix * row_of(self.record.factors, row.factor)

    def coefficients(self, row: Rows, matrix: Array, size: int) -> list[Array]:
        """For each way to flip the targets, the weight of that partner of every index."""
        index = lax.iota(row.mask.dtype, size)
        acts = self.acts(row) & ((index ^ row.value) & row.mask & (size - 1) == 0)

        def entries(flip: int, first: int = 0) -> Array:
            pair = [matrix[level, level ^ flip] for level in (first, first + 1)]
            return jnp.where(index & row.low != 0, pair[1], pair[0])

        def of_flip(flip: int) -> Array:
            if len(matrix) == 2:
                return entries(flip)
            return jnp.where(index & row.high != 0, entries(flip, 2), entries(flip))

        return [jnp.where(acts, of_flip(flip), int(flip == 0)) for flip in range(len(matrix))]


def _partners(row: Rows, x: Array, count: int) -> list[Array]:
    index = lax.iota(row.low.dtype, len(x))
    flips = (row.low, row.high, row.low | row.high)
    return [x, *(taken(x, index ^ flip) for flip in flips[: count - 1])]


def _applied(context: Context, row: Rows, matrix: Array, x: Array) -> Array:
    weights = context.coefficients(row, matrix, len(x))
    terms = [w[:, None] * y for w, y in zip(weights, _partners(row, x, len(matrix)), strict=True)]
    return sum(terms[1:], terms[0])


def apply_run(context: Context, start: Array, stop: Array, x: Array) -> Array:
    """The elements from `start` to `stop` on the columns of `x`."""
    angles, table, _ = context.values

    def apply(number: Array, x: Array) -> Array:
        row = context.row(number)
        matrix = context.matrix(row, row_of(angles, number), row_of(table, row.matrix))
        return _applied(context, row, matrix, x)

    return lax.fori_loop(start, stop, apply, x)


def undo_run(
    context: Context, start: Array, stop: Array, x: Array, cotangent: Array, slopes: Values
) -> tuple[Array, Array, Values]:
    """From the result of `apply_run` and its conjugated cotangent, the same before the run."""
    angles, table, _ = context.values
    columns = x.shape[1]

    def undo(back: Array, carry: tuple[Array, Values]) -> tuple[Array, Values]:
        (both, slopes), number = carry, stop - 1 - back
        row = context.row(number)
        stored = row_of(table, row.matrix)
        matrix, of_matrix = jax.vjp(
            lambda *numbers: context.matrix(row, *numbers), row_of(angles, number), stored
        )
        before = _applied(context, row, matrix.conj().T, both)
        partners = _partners(row, before[:, :columns], len(matrix))
        weights = [(both[:, columns:].conj() * partner).sum(1) for partner in partners]
        of_weights = jax.vjp(lambda m: context.coefficients(row, m, len(x)), matrix)[1]
        angle, entries = of_matrix(*of_weights(weights))
        slopes = slopes._replace(angles=added_at(slopes.angles, number, angle))
        if slopes.table is not None:
            slopes = slopes._replace(table=added_at(slopes.table, row.matrix, entries))
        return before, slopes

    both = jnp.concatenate([x, cotangent], 1)
    both, slopes = lax.fori_loop(np.int32(0), stop - start, undo, (both, slopes))
    return both[:, :columns], both[:, columns:], slopes
