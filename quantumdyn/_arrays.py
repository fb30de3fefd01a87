"""Users' numbers as arrays.

Concrete values stay on the host in double precision: they can then be inspected inside `jit`,
and they are rounded once, by the solve that uses them.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ._precision import complex_dtype, drawn_dtype, real_dtype

# A NumPy array, a JAX array or a tracer, which share no useful static type.
Numbers: TypeAlias = Any


def is_traced(tree: Any) -> bool:
    return _holds(jax.core.Tracer, tree)


def namespace(*trees: Any) -> Any:
    """NumPy if every leaf is on the host, else `jax.numpy`."""
    return jnp if _holds(jax.Array, trees) else np


def _holds(kind: type, tree: Any) -> bool:
    # Asking whether something is a JAX array is slow, so NumPy's are ruled out first.
    for leaf in jax.tree_util.tree_leaves(tree):
        if type(leaf) is not np.ndarray and isinstance(leaf, kind):
            return True
    return False


@contextlib.contextmanager
def numpy_rules() -> Iterator[None]:
    """For code that runs on NumPy's arrays and on JAX's alike, whatever a user has configured.

    JAX then promotes types and ranks as NumPy does, and multiplies matrices in full precision.
    NumPy passes over a NaN as JAX does, since the status reports it.
    """
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
        np.errstate(all="ignore"),
    ):
        yield


def fresh(tree: Any) -> Any:
    """With a new view of each NumPy array.

    JAX remembers an array's dtype by the array's identity, even across a change of precision.
    """
    return jax.tree.map(lambda x: x.view() if type(x) is np.ndarray else x, tree)


def is_qutip(x: Any) -> bool:
    qutip = sys.modules.get("qutip")
    return qutip is not None and isinstance(x, qutip.Qobj)


def is_scipy_sparse(x: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(x)


def as_numbers(x: Any, name: str, *, real: bool = False, ndim: int | None = None) -> Numbers:
    """`x` as a floating-point array, or a `ValueError` that calls it `name`."""
    if np.ma.isMaskedArray(x) and np.ma.is_masked(x):
        raise ValueError(f"`{name}` has masked entries. Leave them out or fill them first")
    try:
        array = _as_array(x)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        raise ValueError(f"`{name}` must hold numbers, got {type(x).__name__}")
    is_complex = array.dtype.kind == "c"
    if real and is_complex:
        raise ValueError(f"`{name}` must be real, got dtype {array.dtype}")
    if ndim is not None and array.ndim != ndim:
        expected = "a scalar" if ndim == 0 else f"a {ndim}-d array"
        hint = ". To batch, use `jax.vmap` or `qd.sweep`" if array.ndim > ndim else ""
        raise ValueError(f"`{name}` must be {expected}, got shape {array.shape}{hint}")
    if isinstance(array, np.ndarray):
        # A copy, unless nothing can change the original.
        dtype = np.complex128 if is_complex else np.float64
        return array.astype(dtype, copy=not isinstance(x, jax.Array))
    return array.astype(complex_dtype() if is_complex else real_dtype())


def _as_array(x: Any) -> Numbers:
    if isinstance(x, jax.core.Tracer):
        return x
    if isinstance(x, list | tuple) and is_traced(x):
        return jnp.asarray(x)
    return np.asarray(x)


def as_integer(x: Any, name: str, *, least: int = 0, below: int | None = None) -> int:
    """`x` as a concrete integer in a range, or a `ValueError` that calls it `name`."""
    if is_traced(x):
        raise ValueError(f"`{name}` fixes the structure, so it must be a concrete integer")
    whole = np.ndim(x) == 0 and (isinstance(x, int) or np.asarray(x).dtype.kind in "iu")
    if not whole or x < least or (below is not None and x >= below):
        span = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
        raise ValueError(f"`{name}` must be an integer {span}, got {x!r}")
    return int(x)


def as_finite(x: Any, name: str, *, real: bool = False) -> Numbers:
    """`x` as a scalar, which must be finite if it is concrete."""
    value = as_numbers(x, name, real=real, ndim=0)
    if not is_traced(value) and not np.isfinite(value):
        raise ValueError(f"`{name}` must be finite, got {value}")
    return value


def as_flag(x: object, name: str) -> bool:
    """`x` as True or False, or a `ValueError` that calls it `name`."""
    if not isinstance(x, bool | np.bool_):
        raise ValueError(f"`{name}` must be True or False, got {x!r}")
    return bool(x)


def all_true(flags: Iterable[Numbers]) -> Numbers:
    return functools.reduce(operator.and_, flags, np.True_)


def all_finite(tree: Any) -> Numbers:
    return all_true(namespace(leaf).isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def without_derivatives(tree: Any) -> Any:
    """`lax.stop_gradient`, but what is on the host stays there."""
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


def scrambled(size: int) -> jax.Array:
    """Fixed values in [-1, 1) that no physical symmetry is likely to share."""
    return jax.random.uniform(jax.random.key(0), (size,), drawn_dtype(), -1.0, 1.0).astype(
        real_dtype()
    )


def kept_integers(x: Any, name: str) -> np.ndarray:
    """Concrete integers or booleans as they are, since they may index. They must fit JAX's type."""
    array = np.array(x)
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if (narrowed != array).any():
        raise ValueError(
            f"`{name}` holds integers too large for {narrowed.dtype}. Write them as floats"
        )
    return array
