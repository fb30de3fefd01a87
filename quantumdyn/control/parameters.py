"""Which parts of a pytree are varied, and how they look to an optimiser."""

import functools
import operator
from types import FunctionType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import as_numbers
from .._pytree import Module


class Fixed(eqx.Module):
    """Numbers that are leaves, so that they batch and never recompile, but are not varied."""

    value: Any


def _is_fixed(node: Any) -> bool:
    return isinstance(node, Fixed)


class Parameters:
    """A pytree as varied real arrays, fixed arrays and the rest.

    Floating-point arrays are varied, and so are plain numbers outside Equinox modules. A complex
    array gets a last axis for its two parts, so no optimiser needs to know about conjugates.
    """

    def __init__(self, tree: Any, name: str) -> None:
        def as_array(node: Any) -> Any:
            plain = eqx.is_array_like(node) and not isinstance(node, bool)
            return as_numbers(node, name) if plain else node

        tree = jax.tree.map(as_array, tree, is_leaf=lambda node: isinstance(node, Module))
        varied, others = eqx.partition(tree, eqx.is_inexact_array, is_leaf=_is_fixed)
        if not jax.tree.leaves(varied):
            raise ValueError(f"`{name}` must hold numbers to vary, got {type(tree).__name__}")
        self.fixed, self._rest = eqx.partition(others, eqx.is_array)
        in_module = jax.tree.map(
            lambda node: jax.tree.map(lambda _: isinstance(node, Module), node),
            varied,
            is_leaf=lambda node: isinstance(node, Module),
        )
        self._is_plain = jax.tree.map(operator.not_, in_module)
        self._is_complex = jax.tree.map(jnp.iscomplexobj, varied)
        self.varied = jax.tree.map(lambda x: real_parts(jnp.asarray(as_numbers(x, name))), varied)

    @property
    def units(self) -> Any:
        """For each varied number, the size of its array if that is plain, and else 1."""

        def unit(x: Any, is_plain: bool) -> np.ndarray:
            size = float(np.abs(x).max(initial=0))
            return np.full(x.shape, size if is_plain and 0 < size < np.inf else 1.0)

        return jax.tree.map(unit, self.varied, self._is_plain)

    def is_like(self, other: "Parameters") -> bool:
        """Whether they differ in their arrays alone."""
        return _alike((self._rest, self._is_complex), (other._rest, other._is_complex))

    def build(self, varied: Any, fixed: Any = None) -> Any:
        def whole(x: Any, is_complex: bool) -> Any:
            return lax.complex(x[..., 0], x[..., 1]) if is_complex else x

        varied = jax.tree.map(whole, varied, self._is_complex)
        others = eqx.combine(self.fixed if fixed is None else fixed, self._rest)
        return eqx.combine(varied, others, is_leaf=_is_fixed)


def _alike(a: Any, b: Any) -> bool:
    """Equal, where functions that one piece of code made from equal values are so too."""
    (own, structure), (others, other_structure) = jax.tree.flatten(a), jax.tree.flatten(b)

    def contents(f: Any) -> Any:
        if isinstance(f, functools.partial):
            return f.func, f.args, f.keywords
        cells = [c.cell_contents for c in f.__closure__ or () if c.cell_contents is not f]
        return f.__code__, f.__defaults__, f.__kwdefaults__, cells

    def same(x: Any, y: Any) -> bool:
        if x is not y and type(x) is type(y) and type(x) in (FunctionType, functools.partial):
            return _alike(contents(x), contents(y))
        return x is y or bool(np.array_equal(x, y) if eqx.is_array(x) else x == y)

    return operator.eq(structure, other_structure) and all(map(same, own, others))


def real_parts(x: Any) -> Any:
    return jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x
