"""Which parts of a pytree are varied, and how they look to an optimiser."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from types import CellType, FunctionType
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


def _is_module(node: object) -> bool:
    return isinstance(node, Module)


class Parameters:
    """A pytree as varied real arrays, fixed arrays and the rest.

    Floating-point arrays are varied, and so are plain numbers outside Equinox modules. A complex
    array gets a last axis for its two parts, so no optimiser needs to know about conjugates.

    Attributes:
        varied: The tree, with None for all that is not varied.
        fixed: A list of its other arrays.
    """

    def __init__(self, tree: Any, name: str) -> None:
        parts, self._structure = jax.tree.flatten(tree, is_leaf=_is_fixed)
        is_plain = [
            not _is_module(node)
            for node in jax.tree.leaves(tree, is_leaf=_is_module)
            for _ in jax.tree.leaves(node, is_leaf=_is_fixed)
        ]

        def is_varied(i: int) -> bool:
            if is_plain[i]:
                return eqx.is_array_like(parts[i]) and not isinstance(parts[i], bool)
            return eqx.is_inexact_array(parts[i])

        self._varied_places = list(filter(is_varied, range(len(parts))))
        if not self._varied_places:
            raise ValueError(f"`{name}` must hold numbers to vary, got {type(tree).__name__}")
        arrays = [as_numbers(parts[i], name) for i in self._varied_places]
        self._is_plain = [is_plain[i] for i in self._varied_places]
        self._is_complex = [x.dtype.kind == "c" for x in arrays]
        self._arrays = [real_parts(x).astype(real_dtype()) for x in arrays]
        varied = _replaced([None] * len(parts), self._varied_places, self._arrays)
        self.varied = jax.tree.unflatten(self._structure, varied)

        others = _replaced(parts, self._varied_places, [None] * len(arrays))
        leaves, self._structure_of_others = jax.tree.flatten(others)
        self._fixed_places = [i for i, x in enumerate(leaves) if eqx.is_array(x)]
        self.fixed = [leaves[i] for i in self._fixed_places]
        self._rest = _replaced(leaves, self._fixed_places, [None] * len(self.fixed))

    @property
    def units(self) -> list[np.ndarray]:
        """For each varied number, the size of its array if that is plain, and else 1."""

        def unit(x: Numbers, is_plain: bool) -> np.ndarray:
            size = float(np.abs(x).max(initial=0)) if is_plain else 1.0
            return np.full(x.shape, size if 0 < size < np.inf else 1.0)

        return list(map(unit, self._arrays, self._is_plain))

    def is_like(self, other: "Parameters") -> bool:
        """Whether they differ in their arrays alone."""
        own, others = ((p._rest, p._structure_of_others, p._is_complex) for p in (self, other))
        return _alike(own, others)

    def build(self, varied: Any, fixed: Sequence[Numbers] | None = None) -> Any:
        """The whole tree, from one like `varied` or a list of its arrays."""

        def whole(x: Numbers, is_complex: bool) -> Numbers:
            return lax.complex(x[..., 0], x[..., 1]) if is_complex else x

        leaves = _replaced(self._rest, self._fixed_places, self.fixed if fixed is None else fixed)
        others = jax.tree.unflatten(self._structure_of_others, leaves)
        arrays = list(map(whole, jax.tree.leaves(varied), self._is_complex))
        return jax.tree.unflatten(self._structure, _replaced(others, self._varied_places, arrays))


def _replaced(
    items: Sequence[object], places: Sequence[int], new: Sequence[object]
) -> list[object]:
    by_place = dict(zip(places, new, strict=True))
    return [by_place.get(i, item) for i, item in enumerate(items)]


class Layout:
    """Lays the real arrays of a pytree out in one vector, in double precision on the host."""

    def __init__(self, like: object) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        self.shapes = tuple(x.shape for x in leaves)
        ends = itertools.accumulate(map(math.prod, self.shapes), initial=0)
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

    def arrays(self, vector: Numbers) -> list[Numbers]:
        """In the working precision, from a vector on the host or a traced one."""
        vector, pieces = vector.astype(real_dtype()), zip(self._spans, self.shapes, strict=True)
        return [vector[start:end].reshape(shape) for (start, end), shape in pieces]

    def tree(self, vector: Numbers) -> Numbers:
        return jax.tree.unflatten(self._structure, self.arrays(vector))


def _alike(a: Any, b: Any) -> bool:
    """Equal, where functions that one piece of code made from equal values are so too."""
    (own, structure), (others, other_structure) = jax.tree.flatten(a), jax.tree.flatten(b)

    def contents(f: Any) -> Any:
        if isinstance(f, functools.partial):
            return f.func, f.args, f.keywords
        cells = [_held(cell, f) for cell in f.__closure__ or ()]
        return f.__code__, f.__defaults__, f.__kwdefaults__, cells

    def same(x: Any, y: Any) -> bool:
        if x is not y and type(x) is type(y) and type(x) in (FunctionType, functools.partial):
            return _alike(contents(x), contents(y))
        return x is y or bool(np.array_equal(x, y) if eqx.is_array(x) else x == y)

    return operator.eq(structure, other_structure) and all(map(same, own, others))


def _held(cell: CellType, owner: FunctionType) -> list[object]:
    """What a function captured: nothing, if that is itself or a variable that is still unset."""
    try:
        return [] if cell.cell_contents is owner else [cell.cell_contents]
    except ValueError:
        return []


def real_parts(x: Numbers) -> Numbers:
    return namespace(x).stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x
