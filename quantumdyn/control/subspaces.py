"""Which levels of a device a smaller gate or state is about."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import as_integer
from ..measures.arguments import state_dims
from ..solvers.result import Result

Dims = tuple[int, ...]
# Each by its index in the whole space, or by a label with a level for each factor.
Levels = Sequence[int] | Sequence[Sequence[int]]


def dims_of(x: Any) -> Dims | None:
    """The sizes of its tensor factors, or None for a bare array."""
    return x._dims if isinstance(x, Result) else state_dims(x)


def as_levels(levels: Any, name: str, size: int, dims: Dims | None) -> np.ndarray:
    """Indices of the whole space, from indices or from labels such as (2, 0)."""

    def index(level: Any) -> int:
        if np.ndim(level) == 0:
            return as_integer(level, name, below=size)
        if dims is None or len(level) != len(dims):
            known = "are not known: pass the result, not its array" if dims is None else dims
            raise ValueError(
                f"a label in `{name}` needs a level for each factor, got {level}, and dims {known}"
            )
        label = [as_integer(k, name, below=n) for k, n in zip(level, dims, strict=True)]
        return int(np.ravel_multi_index(label, dims))

    is_many = isinstance(levels, list | tuple) or np.ndim(levels) > 0
    found = [index(level) for level in (levels if is_many else [levels])]
    if len(set(found)) != len(found):
        raise ValueError(f"`{name}` must not repeat a level, got {levels}")
    return np.array(found, int)


def as_subspace(subspace: Any, device: Any, size: int, target: Any, count: int) -> np.ndarray:
    """Those of the `size` levels of `device` that the `count` levels of `target` stand for."""
    dims = dims_of(device)
    if subspace is None:
        return _lowest_levels(dims, size, dims_of(target), count)
    levels = as_levels(subspace, "subspace", size, dims)
    if len(levels) != count:
        raise ValueError(f"`subspace` must list {count} levels, as `target` has, got {subspace}")
    return levels


def _lowest_levels(dims: Dims | None, size: int, wanted: Dims | None, count: int) -> np.ndarray:
    """The lowest levels of every factor: as many as the target's dims say, or equally many."""
    factors, wanted = (tuple(n for n in own or () if n > 1) for own in (dims, wanted))
    if count == size:
        if len(factors) == len(wanted) and factors != wanted:
            raise ValueError(f"`target` must have the dims {factors}, got {wanted}")
        return np.arange(count)
    if dims is None and (example := _possible_dims(size, count)):
        raise ValueError(
            f"these {size} levels have no dims, so which {count} of them `target` means is not "
            "clear. Pass the result of a solve whose `H` has dims, or give `subspace`: "
            f"{_corner(*example).tolist()} for dims {example[0]}, or range({count}) for the first"
        )
    if len(factors) <= 1:
        return np.arange(count)
    if len(wanted) <= 1:
        wanted = (round(count ** (1 / len(factors))),) * len(factors)
    fits = len(wanted) == len(factors) and all(np.less_equal(wanted, factors))
    if not fits or math.prod(wanted) != count:
        raise ValueError(
            f"which {count} levels of dims {dims} `target` means is not clear. List them as "
            f"`subspace`, by their indices or by labels such as {(0,) * len(dims or ())}"
        )
    return _corner(factors, wanted)


def _corner(dims: Dims, kept: Dims) -> np.ndarray:
    return np.arange(math.prod(dims)).reshape(dims)[tuple(map(slice, kept))].ravel()


def _possible_dims(size: int, count: int) -> tuple[Dims, Dims] | None:
    """Several factors that `size` levels could be, with `count` levels made of their lowest."""

    def splits(rest: int, parts: int, least: int) -> Dims | None:
        """The most even ascending factors, of at least `least` each."""
        if parts == 1:
            return (rest,) if rest >= least else None
        for first in range(int(rest ** (1 / parts) + 1e-9), least - 1, -1):
            if rest % first == 0 and (others := splits(rest // first, parts - 1, first)):
                return first, *others
        return None

    for parts in range(count.bit_length() - 1, 1, -1):
        each = round(count ** (1 / parts))
        if each**parts == count and (dims := splits(size, parts, each)):
            return dims, (each,) * parts
    return None
