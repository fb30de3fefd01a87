"""Look-ups and loops that run on NumPy's arrays as well as JAX's."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from jax import lax

from .._arrays import Numbers, namespace

_State = TypeVar("_State")


def rows(table: Numbers, index: Numbers) -> Numbers:
    """`table[index]`, without the code for negative indices."""
    return namespace(table, index).take(table, index, axis=0, mode="clip")


def gathered(by: np.ufunc, table: Numbers, index: Numbers, values: Numbers) -> Numbers:
    """`table`, with `values` joined to the rows `index` by `np.add` or `np.maximum`."""
    xp = namespace(table, index, values)
    if xp is np:
        by.at(table := table.copy(), index, values)
        return table
    place = xp.asarray(table).at[index]
    return (place.add if by is np.add else place.max)(values, mode="promise_in_bounds")


def modulus(re: Numbers, im: Numbers) -> Numbers:
    """Several times quicker than `abs` of a complex number."""
    return namespace(re, im).sqrt(re * re + im * im)


def least_between(low: Numbers, high: Numbers) -> Numbers:
    """The least magnitude of a number that takes all values between these."""
    xp = namespace(low, high)
    return xp.maximum(xp.maximum(low, -high), 0)


def packed(fields: Sequence[Numbers]) -> Numbers:
    """One table, with a last axis for the fields and the type of the first."""
    xp = namespace(fields)
    return xp.stack([x.astype(fields[0].dtype) for x in xp.broadcast_arrays(*fields)], -1)


def unpacked(table: Numbers) -> list[Numbers]:
    return [table[..., i] for i in range(table.shape[-1])]


def largest(values: Numbers, count: int) -> Numbers:
    """The places of the largest along the last axis, in falling order."""
    if namespace(values) is np:
        return np.argsort(-values, -1, kind="stable")[..., :count].astype(np.int32)
    # In single precision, XLA finds them without a whole sort.
    return lax.top_k(values.astype(np.float32), count)[1]


def from_each_row(table: Numbers, places: Numbers) -> Numbers:
    """From each row of a table of shape `(rows, columns, fields)`, these columns."""
    xp = namespace(table, places)
    offsets = table.shape[1] * xp.arange(len(table), dtype=np.int32)[:, None]
    return rows(table.reshape(-1, table.shape[-1]), offsets + places)


def while_loop(
    goes_on: Callable[[_State], Numbers], step: Callable[[_State], _State], state: _State
) -> _State:
    if namespace(state) is not np:
        return lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state
