"""Compare traced programs by what they compute.

JAX compares jaxprs by identity, so a function traced afresh would be compiled afresh.
"""

import hashlib
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

_known: weakref.WeakKeyDictionary[Any, "Fingerprint"] = weakref.WeakKeyDictionary()


class Fingerprint:
    """A nested tuple that is hashed only once."""

    def __init__(self, *parts: Hashable) -> None:
        self._parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._parts == other._parts


def fingerprint(jaxpr: core.Jaxpr) -> Fingerprint:
    """Equal for jaxprs that compute the same function of their constants and inputs."""
    if jaxpr not in _known:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        defined = inputs + [var for eqn in jaxpr.eqns for var in eqn.outvars]
        number = {var: i for i, var in enumerate(defined)}

        def name(atom: Any) -> Hashable:
            return value_key(atom.val) if isinstance(atom, core.Literal) else number[atom]

        equations = tuple(
            (eqn.primitive, tuple(map(name, eqn.invars)), value_key(eqn.params))
            for eqn in jaxpr.eqns
        )
        types = tuple(var.aval for var in defined)
        _known[jaxpr] = Fingerprint(types, equations, tuple(map(name, jaxpr.outvars)))
    return _known[jaxpr]


def value_key(value: Any) -> Hashable:
    """A hashable stand-in for a constant, or for a parameter of an equation."""
    if isinstance(value, core.ClosedJaxpr):
        return fingerprint(value.jaxpr), value_key(value.consts)
    if isinstance(value, core.Jaxpr):
        return fingerprint(value)
    if isinstance(value, dict):
        return tuple((key, value_key(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(value_key, value))
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, float | complex) or (
        hasattr(value, "__array__") and not isinstance(value, type)
    ):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    # A custom derivative rule is a new closure at every trace; its place in the source is not.
    if source := getattr(getattr(value, "debug_info", None), "func_src_info", None):
        return source
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def digest(text: str, arrays: Iterable[Any]) -> str:
    """A fingerprint that holds from one process to the next."""
    total = hashlib.sha256(text.encode())
    for x in arrays:
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(x) if is_key else x)
        total.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return total.hexdigest()


def inner_arrays(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """The arrays that are built into it, at any depth."""
    atoms = list(jaxpr.outvars)
    for eqn in jaxpr.eqns:
        atoms += eqn.invars
        for value in eqn.params.values():
            for item in value if isinstance(value, tuple) else (value,):
                yield from item.consts if isinstance(item, core.ClosedJaxpr) else ()
        for inner in core.jaxprs_in_params(eqn.params):
            yield from inner_arrays(inner)
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal) and np.ndim(atom.val))


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation, those of nested programs included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from all_equations(inner)
