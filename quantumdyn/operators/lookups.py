"""Indexing and loops with one interface for NumPy's arrays and JAX's.

With these, the check of a rotating-wave approximation runs both on the host and in a compiled
program.
"""

from collections.abc import Sequence

import numpy as np
from jax import lax

from .._arrays import Numbers, namespace


def rows(table: Numbers, index: Numbers) -> Numbers:
    """`table[index]` with the indices clipped, which saves the code for negative ones."""
    return namespace(table, index).take(table, index, axis=0, mode="clip")


def gathered(by: np.ufunc, table: Numbers, index: Numbers, values: Numbers) -> Numbers:
    """A scatter: a copy of `table` with `values` combined into its rows `index`.

    `by` is `np.add` or `np.maximum`. An index may repeat.
    """
    xp = namespace(table, index, values)
    if xp is np:
        result = table.copy()
        by.at(result, index, values)
        return result
    place = xp.asarray(table).at[index]
    return (place.add if by is np.add else place.max)(values, mode="promise_in_bounds")


def modulus(re: Numbers, im: Numbers) -> Numbers:
    """|re + i im|, several times faster than `abs` of a complex array."""
    return namespace(re, im).sqrt(re * re + im * im)


def least_between(low: Numbers, high: Numbers) -> Numbers:
    """The least |x| for x in [low, high]."""
    xp = namespace(low, high)
    return xp.maximum(xp.maximum(low, -high), 0)


def packed(fields: Sequence[Numbers]) -> Numbers:
    """The broadcast fields stacked on a last axis, all in the dtype of the first."""
    xp = namespace(fields)
    return xp.stack([x.astype(fields[0].dtype) for x in xp.broadcast_arrays(*fields)], -1)


def unpacked(table: Numbers) -> list[Numbers]:
    """The fields of a table that `packed` made."""
    return [table[..., i] for i in range(table.shape[-1])]


def largest(values: Numbers, count: int) -> Numbers:
    """The indices of the `count` largest values along the last axis, the largest first."""
    if namespace(values) is np:
        return np.argsort(-values, -1, kind="stable")[..., :count].astype(np.int32)
    # In single precision, XLA finds them without a whole sort.
    _, indices = lax.top_k(values.astype(np.float32), count)
    return indices


def from_each_row(table: Numbers, places: Numbers) -> Numbers:
    """`result[r, i] = table[r, places[r, i]]`, for a `(rows, columns, fields)` table."""
    xp = namespace(table, places)
    offsets = table.shape[1] * xp.arange(len(table), dtype=np.int32)[:, None]
    return rows(table.reshape(-1, table.shape[-1]), offsets + places)
