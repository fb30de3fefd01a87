"""Which parts of a pytree are varied, and how they look to an optimiser."""

import functools
import itertools
import math
import operator
from types import FunctionType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import Numbers, as_numbers, namespace
from .._precision import real_dtype
from .._pytree import Module

# An array of so few numbers may well hold different kinds of them.
_MOST_IN_A_MIXED_ARRAY = 8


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
        self.varied = jax.tree.map(
            lambda x: real_parts(as_numbers(x, name)).astype(real_dtype()), varied
        )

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


class Layout:
    """Lays the real arrays of a pytree out in one vector, in double precision on the host."""

    def __init__(self, like: object) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        self._shapes = [x.shape for x in leaves]
        ends = itertools.accumulate(map(math.prod, self._shapes), initial=0)
        self._spans = list(itertools.pairwise(ends))
        self.size = self._spans[-1][1]

    @property
    def parts(self) -> list[slice]:
        """Runs of numbers that are likely to share a unit."""
        parts = []
        for start, end in self._spans:
            run = end - start if end - start > _MOST_IN_A_MIXED_ARRAY else 1
            parts += [slice(i, i + run) for i in range(start, end, run)]
        return parts

    def vector(self, tree: object) -> np.ndarray:
        return np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(tree)])

    def tree(self, vector: Numbers) -> Numbers:
        """In the working precision, from a vector on the host or a traced one."""
        vector, pieces = vector.astype(real_dtype()), zip(self._spans, self._shapes, strict=True)
        leaves = [vector[start:end].reshape(shape) for (start, end), shape in pieces]
        return jax.tree.unflatten(self._structure, leaves)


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


def real_parts(x: Numbers) -> Numbers:
    return namespace(x).stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x
