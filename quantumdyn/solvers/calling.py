"""How a public solver calls its compiled part."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import fresh, is_traced
from .._precision import complex_dtype, get_precision, real_dtype
from .._programs import bounded_jit

_LARGEST_FOLDED = 4096

_Tree = TypeVar("_Tree")


class Notes(NamedTuple):
    precisions: set[str]
    hamiltonians: dict[int, Any]  # by the `id` of a plain call's result, while that lives


_notes: ContextVar[Notes | None] = ContextVar("notes", default=None)


def compiled(f: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit(f)`, for arguments that are pytrees of arrays made in either precision."""

    @functools.wraps(f)
    def traced(*arguments: Any) -> Any:
        return f(*jax.tree.map(lambda x: _unfolded(_in_working_precision(x)), arguments))

    cached = bounded_jit(traced)

    @functools.wraps(f)
    def call(*arguments: Any) -> Any:
        return cached(*fresh(arguments))

    return call


def fetched(tree: _Tree) -> _Tree:
    """With NumPy's arrays, on which work compiles nothing, unless one is traced."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def run_compiled(f: Callable[..., Any], *arguments: Any) -> Any:
    """`f`'s outcome, which in a plain call raises or warns as its status says."""
    if (notes := _notes.get()) is not None:
        notes.precisions.add(get_precision())
    outcome = f(*arguments)
    return outcome if is_traced(outcome) else outcome.check()


@contextlib.contextmanager
def taking_notes() -> Iterator[Notes]:
    """Of the solves that this thread calls inside."""
    notes = Notes(set(), {})
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def noted(result: Any, H: Any) -> Any:
    if (notes := _notes.get()) is not None and not is_traced(result):
        notes.hamiltonians[id(result)] = H
        weakref.finalize(result, notes.hamiltonians.pop, id(result), None)
    return result


def _unfolded(x: Array) -> Array:
    """Under a caller's `jit`, XLA would take minutes to work on a large constant as it compiles."""
    return lax.optimization_barrier(x) if x.size > _LARGEST_FOLDED else x


def _in_working_precision(x: Array) -> Array:
    """Undo single precision in a leaf that was made before a switch to double."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.asarray(x)
    return jnp.asarray(x, complex_dtype() if jnp.iscomplexobj(x) else real_dtype())
