"""The states, gates and levels that objectives compare, converted and checked."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import as_integer, is_traced
from .._precision import complex_dtype
from ..operators.constant import Operator
from ..solvers.result import Result
from ..states import state_array


def as_array(x: Any, name: str) -> Array:
    return jnp.asarray(state_array(x.final if isinstance(x, Result) else x, name), complex_dtype())


def as_target(x: Any) -> Array:
    array = state_array(x.final if isinstance(x, Result) else x, "target")
    concrete = x if isinstance(x, Operator) else array
    if not is_traced(concrete):
        norms = np.linalg.norm(np.asarray(concrete).reshape(len(array), -1), axis=0)
        if not np.allclose(norms, 1, rtol=0, atol=1e-4):
            raise ValueError(f"`target` must be normalised, column by column, got norms {norms}")
    return jnp.asarray(array, complex_dtype())


def as_levels(levels: Any, name: str, size: int, *, count: int | None = None) -> np.ndarray:
    found = [as_integer(level, name, below=size) for level in np.atleast_1d(levels)]
    if len(set(found)) != len(found):
        raise ValueError(f"`{name}` must not repeat a level, got {levels}")
    if count is not None and len(found) != count:
        raise ValueError(f"`{name}` must list {count} levels, as `target` has, got {levels}")
    return np.array(found, int)


def require_qubits(levels: int) -> None:
    if levels & (levels - 1) or levels < 2:
        raise ValueError(f"`local_z` needs a gate on qubits, got {levels} levels")
