"""Read and write the rows of an array at indices known only at run time."""

import jax.numpy as jnp
from jax import Array, lax


def row(table: Array, index: Array) -> Array:
    """`table[index]`, for a scalar index that is not negative."""
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def with_row(table: Array, index: Array, value: Array) -> Array:
    """`table` with `value` as its row `index`."""
    return lax.dynamic_update_index_in_dim(table, value, index, 0, allow_negative_indices=False)


def _elements(table: Array, slots: Array) -> tuple[Array, ...]:
    """An index that takes row `slots[lane]` in each lane, with no transposing of the table."""
    return (jnp.broadcast_to(slots, table.shape[1:]), *jnp.indices(table.shape[1:], slots.dtype))


def at_slots(table: Array, slots: Array) -> Array:
    """Row `slots[lane]` in each lane of a `(rows, ..., lanes)` table. One slot serves all lanes."""
    return row(table, slots[0]) if len(slots) == 1 else table[_elements(table, slots)]


def with_slots(table: Array, slots: Array, value: Array) -> Array:
    """`table` with `value` written where `at_slots` reads."""
    if len(slots) == 1:
        return with_row(table, slots[0], value)
    return table.at[_elements(table, slots)].set(value, unique_indices=True)
