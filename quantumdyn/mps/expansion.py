"""Expand an operator's kernel as a sum of tensor products of matrices on single sites.

Sums, products and embeddings are multiplied out as they were written. An explicit matrix on several
sites is expanded in the basis {1, |i⟩⟨j| for (i, j) ≠ (0, 0)} of each. That basis holds the
identity, so each product shows which sites it acts on, its *support*. A basis matrix has the *code*
i·levels + j, and the identity has the code 0.
"""

import functools
import itertools
import math
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import Numbers, is_traced, namespace
from .._precision import roundoff
from ..operators.composite import Local, Product, Scaled, Sum
from ..operators.kernel import Kernel
from .distant_terms import Elements, Hidden, summands

# A distant term is noise if it is below this many roundings of the largest term, times √2 for each
# site of the matrix.
_NOISE_IN_ROUNDINGS = 32


class ProductSum(NamedTuple):
    """scale · Σₖ weights[k] · ⊗ᵢ factors[i][k]: a sum of products with the same support."""

    scale: Numbers
    weights: Numbers  # (products,)
    factors: dict[int, Numbers]  # by site, (products, d, d)

    def __matmul__(self, other: "ProductSum") -> "ProductSum":
        """Multiply each of these products by each of the other's."""
        count, other_count = len(self.weights), len(other.weights)
        xp = namespace((self.weights, self.factors), (other.weights, other.factors))
        if count == other_count == 1:
            lefts, rights = self.factors, other.factors
        else:
            lefts = {i: xp.repeat(x, other_count, 0) for i, x in self.factors.items()}
            rights = {i: xp.tile(x, (count, 1, 1)) for i, x in other.factors.items()}
        # The matrix products, on the sites where both act.
        both = {i: (lefts[i][..., None] * rights[i][:, None]).sum(2) for i in lefts.keys() & rights}
        weights = namespace(self.weights, other.weights).outer(self.weights, other.weights)
        return ProductSum(self.scale * other.scale, weights.ravel(), lefts | rights | both)

    @property
    def is_local(self) -> bool:
        """Whether it acts on no more than two neighbours."""
        return max(self.factors, default=0) - min(self.factors, default=0) <= 1


IDENTITY = ProductSum(1.0, np.ones(1), {})


class TracedBlock(NamedTuple):
    """A traced matrix on three or more sites, which have these levels."""

    kernel: Kernel
    dims: tuple[int, ...]


class Expansion:
    """Expands kernels on a chain with these `dims`. Errors call the operator `name`.

    If `local`, a traced matrix loses its terms beyond neighbours, and these attributes record that.

    Attributes:
        incomplete: For each traced matrix, a flag that it lost more than noise.
        blocks: The traced matrices that lost any terms.
        elements: The weights of the terms of those.
    """

    def __init__(self, dims: tuple[int, ...], name: str, local: bool) -> None:
        self.dims, self.name, self.local = dims, name, local
        self.incomplete: list[Numbers] = []
        self.blocks: list[TracedBlock] = []
        self.elements: list[Elements] = []
        # A kernel is placed by the product of the levels of all sites before it.
        sizes_before = [1, *itertools.accumulate(dims, operator.mul)]
        self._site_after = {size: site for site, size in enumerate(sizes_before)}
        # One matrix often stands on every site. The key is its `id` and its sites' levels.
        self._cache: dict[tuple[int, tuple[int, ...]], list[ProductSum]] = {}

    def expand(self, kernel: Kernel, size_before: int = 1) -> list[ProductSum]:
        """Return the summands of a kernel that follows sites of `size_before` levels in all."""
        if isinstance(kernel, Sum):
            return [part for term in kernel.terms for part in self.expand(term, size_before)]
        if isinstance(kernel, Scaled):
            scale = IDENTITY._replace(scale=kernel.factor.join())
            return [scale @ part for part in self.expand(kernel.kernel, size_before)]
        if isinstance(kernel, Local | Product):
            if isinstance(kernel, Local):
                placed = list(kernel.placed.items())
            else:
                placed = [(1, kernel.left), (1, kernel.right)]
            expanded = [self.expand(factor, size_before * size) for size, factor in placed]
            choices = itertools.product(*expanded)
            return [functools.reduce(operator.matmul, choice or [IDENTITY]) for choice in choices]

        first = self._site_after.get(size_before)
        end = self._site_after.get(size_before * kernel.size)
        if first is None or end is None:
            raise ValueError(f"`{self.name}` has a factor that does not match the chain's sites")
        dims = self.dims[first:end]
        if (key := (id(kernel), dims)) not in self._cache:
            self._cache[key] = self._expand_matrix(kernel, dims)
        return [
            part._replace(factors={first + i: x for i, x in part.factors.items()})
            for part in self._cache[key]
        ]

    def _expand_matrix(self, kernel: Kernel, dims: tuple[int, ...]) -> list[ProductSum]:
        """Expand an explicit matrix on sites of these `dims`, which are numbered from 0."""
        is_concrete = namespace(kernel) is np
        if len(dims) > 2 or (len(dims) == 2 and is_concrete):
            return self.expand_by_support(kernel, dims)
        matrix = kernel.dense().join()
        if len(dims) == 2:
            # Σᵢⱼ |i⟩⟨j| ⊗ blocks[i, j].
            blocks = matrix.reshape(dims * 2).transpose(0, 2, 1, 3).reshape(-1, dims[1], dims[1])
            units = _matrix_units(np.arange(len(blocks)), dims[0])
            return [ProductSum(1.0, np.ones(len(blocks)), {0: units, 1: blocks})]
        if is_concrete and np.array_equal(matrix, matrix[0, 0] * np.eye(len(matrix))):
            return [IDENTITY._replace(scale=matrix[0, 0])]
        return [IDENTITY._replace(factors={0: matrix[None]})]

    def expand_by_support(self, kernel: Kernel, dims: tuple[int, ...]) -> list[ProductSum]:
        """Expand a kernel's elements in the basis with the identity, and group them by support."""
        codes, values = _in_basis_with_identity(kernel, dims)
        is_concrete, sites = namespace(values) is np, range(len(dims))
        # A support is a mask with a bit for each site.
        supports = (codes > 0) @ (1 << np.arange(len(dims)))
        is_local = np.isin(supports, [0, *(bits << i for bits in (0b1, 0b11) for i in sites)])
        sizes = np.abs(values) if is_concrete else jnp.abs(lax.stop_gradient(values))
        rounding = 2.0**-53 if is_concrete else roundoff()
        noise = _NOISE_IN_ROUNDINGS * 2 ** (len(dims) / 2) * rounding * sizes.max(initial=0)
        is_grouped = is_local | ~(sizes <= noise) if is_concrete else is_local

        parts = []
        if not is_concrete and self.local:
            self.incomplete.append((sizes[~is_local] > noise).any())
            if not is_local.all():
                self.elements.append(Elements(values[is_local], values[~is_local]))
                self.blocks.append(TracedBlock(kernel, dims))
        elif not is_concrete and not is_local.all():
            # Any of the distant terms may be there, so they make one sum on all the sites.
            factors = {i: _matrix_units(codes[~is_local, i], d) for i, d in enumerate(dims)}
            for i, units in factors.items():
                units[codes[~is_local, i] == 0] = np.eye(dims[i])
            parts.append(ProductSum(1.0, values[~is_local], factors))
        for support in np.unique(supports[is_grouped]):
            rows = is_grouped & (supports == support)
            factors = {i: _matrix_units(codes[rows, i], dims[i]) for i in sites if support >> i & 1}
            parts.append(ProductSum(1.0, values[rows], factors))
        return parts


def hidden_terms(blocks: list[TracedBlock]) -> tuple[Hidden, list[Numbers]]:
    """Find what a derivative of these traced matrices may hide, from how they were written.

    Also flag the traced terms beyond neighbours, which a coefficient of zero would hide too.
    """
    hidden, incomplete = Hidden([], []), []
    for block, dims in blocks:
        for coefficients, kernel in summands(block):
            if not coefficients and not is_traced(kernel):
                continue
            expansion = Expansion(dims, "H", local=True)
            if not (is_traced(kernel) and _is_local_as_written(expansion, kernel)):
                # The factors are multiplied out, since their distant terms may cancel.
                expansion = Expansion(dims, "H", local=True)
                if not all(part.is_local for part in expansion.expand_by_support(kernel, dims)):
                    hidden.coefficients.extend(coefficients)
            hidden.elements.extend(expansion.elements)
            if coefficients:
                incomplete += expansion.incomplete
    return hidden, incomplete


def _is_local_as_written(expansion: Expansion, kernel: Kernel) -> bool:
    try:
        return all(part.is_local for part in expansion.expand(kernel))
    except ValueError:  # its factors are not the chain's sites
        return False


def _matrix_units(codes: np.ndarray, levels: int) -> np.ndarray:
    """Return |i⟩⟨j| for each code i·levels + j, as `(codes, levels, levels)`."""
    return (codes[:, None] == np.arange(levels**2)).reshape(-1, levels, levels).astype(float)


def _in_basis_with_identity(kernel: Kernel, dims: tuple[int, ...]) -> tuple[np.ndarray, Numbers]:
    """Return the `(products, sites)` codes of a kernel's products, and their weights."""
    rows, columns, parts = kernel.entries()
    values, squares = parts.join(), [d * d for d in dims]
    digits = zip(np.unravel_index(rows, dims), np.unravel_index(columns, dims), dims, strict=True)
    # A key is one integer for the codes of all sites.
    keys = np.ravel_multi_index(tuple(row * d + column for row, column, d in digits), squares)
    for site, levels in enumerate(dims):
        # Substitute |0⟩⟨0| = 1 − Σₖ |k⟩⟨k| on this site, and add up the products that are equal.
        place_value = math.prod(squares[site + 1 :])
        lowest = np.flatnonzero(keys // place_value % levels**2 == 0)
        projectors = [keys[lowest] + place_value * k * (levels + 1) for k in range(1, levels)]
        sources = np.concatenate([np.arange(len(keys)), *[lowest] * (levels - 1)])
        signed = values[sources] * np.where(np.arange(len(sources)) < len(keys), 1, -1)
        keys, slots = np.unique(np.concatenate([keys, *projectors]), return_inverse=True)
        if namespace(values) is jnp:
            values = jnp.zeros(len(keys), signed.dtype).at[slots].add(signed)
        else:
            values = np.zeros(len(keys), signed.dtype)
            np.add.at(values, slots, signed)
            keys, values = keys[values != 0], values[values != 0]
    return np.stack(np.unravel_index(keys, squares), 1), values
