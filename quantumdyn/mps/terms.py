"""An operator on a chain as terms on one site, on two neighbours, and on more."""

import dataclasses
import functools
import itertools
import math
import operator
from collections import defaultdict
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, namespace
from .._precision import complex_dtype, roundoff
from ..devices.resources import require_memory
from ..operators.composite import Local, Product, Scaled, Sum
from ..operators.constant import Operator
from ..operators.kernel import Kernel
from .reach import Hidden, summands

_NOISE_IN_ROUNDINGS = 32


class Family(NamedTuple):
    """`scale` times a sum of products on the same sites, with `(products, d, d)` on each."""

    scale: Numbers
    weights: Numbers
    factors: dict[int, Numbers]

    def __matmul__(self, other: "Family") -> "Family":
        counts, xp = (len(self.weights), len(other.weights)), namespace(self[1:], other[1:])
        if counts == (1, 1):
            own, others = self.factors, other.factors
        else:
            own = {i: xp.repeat(x, counts[1], 0) for i, x in self.factors.items()}
            others = {i: xp.tile(x, (counts[0], 1, 1)) for i, x in other.factors.items()}
        shared = {i: (own[i][..., None] * others[i][:, None]).sum(2) for i in own.keys() & others}
        weights = namespace(self.weights, other.weights).outer(self.weights, other.weights)
        return Family(self.scale * other.scale, weights.ravel(), own | others | shared)

    @property
    def is_local(self) -> bool:
        return max(self.factors, default=0) - min(self.factors, default=0) <= 1


_ONE = Family(1.0, np.ones(1), {})


class _Expansion:
    """If `local`, a traced matrix loses its terms beyond neighbours, and `strays` gains a flag.

    Its terms are also added to `elements`, and the matrix to `blocks`, with its sites' levels.
    """

    def __init__(self, dims: tuple[int, ...], name: str, local: bool) -> None:
        self.elements = list[tuple[Array, Array]]()
        self.blocks = list[tuple[Kernel, tuple[int, ...]]]()
        self.dims, self.name, self.local, self.strays = dims, name, local, list[Numbers]()
        self.lefts = [1, *itertools.accumulate(dims, operator.mul)]
        self.site_at = {left: site for site, left in enumerate(self.lefts)}
        # One matrix often stands on every site.
        self.known: dict[tuple[int, tuple[int, ...]], list[Family]] = {}

    def of(self, kernel: Kernel, left: int = 1) -> list[Family]:
        """Of a kernel that follows `left` levels' worth of sites."""
        if isinstance(kernel, Sum):
            return [family for term in kernel.terms for family in self.of(term, left)]
        if isinstance(kernel, Scaled):
            scale = _ONE._replace(scale=kernel.factor.join())
            return [scale @ family for family in self.of(kernel.kernel, left)]
        if isinstance(kernel, Local | Product):
            placed = (
                kernel.placed.items()
                if isinstance(kernel, Local)
                else [(1, kernel.left), (1, kernel.right)]
            )
            choices = itertools.product(*(self.of(own, left * i) for i, own in placed))
            return [functools.reduce(operator.matmul, own or [_ONE]) for own in choices]
        first, end = self.site_at.get(left), self.site_at.get(left * kernel.size)
        if first is None or end is None:
            raise ValueError(f"`{self.name}` has a factor that does not match the chain's sites")
        if (key := (id(kernel), self.dims[first:end])) not in self.known:
            self.known[key] = self._explicit(kernel, key[1])
        return [
            family._replace(factors={first + i: x for i, x in family.factors.items()})
            for family in self.known[key]
        ]

    def _explicit(self, kernel: Kernel, dims: tuple[int, ...]) -> list[Family]:
        is_known = namespace(kernel) is np
        if len(dims) > 2 or (len(dims) == 2 and is_known):
            return self._by_support(kernel, dims)
        matrix = kernel.dense().join()
        if len(dims) == 2:
            blocks = matrix.reshape(dims * 2).transpose(0, 2, 1, 3).reshape(-1, dims[1], dims[1])
            units = _units(np.arange(len(blocks)), dims[0])
            return [Family(1.0, np.ones(len(blocks)), {0: units, 1: blocks})]
        if is_known and np.array_equal(matrix, matrix[0, 0] * np.eye(len(matrix))):
            return [_ONE._replace(scale=matrix[0, 0])]
        return [_ONE._replace(factors={0: matrix[None]})]

    def _by_support(self, kernel: Kernel, dims: tuple[int, ...]) -> list[Family]:
        codes, values = _with_identities(kernel, dims)
        xp, supports = namespace(values), (codes > 0) @ (1 << np.arange(len(dims)))
        is_local = np.isin(supports, [0, *(n << i for n in (1, 3) for i in range(len(dims)))])
        sizes = np.abs(values) if xp is np else jnp.abs(lax.stop_gradient(values))
        rounding = 2.0**-53 if xp is np else roundoff()
        noise = _NOISE_IN_ROUNDINGS * 2 ** (len(dims) / 2) * rounding * sizes.max(initial=0)
        kept, families = is_local if xp is jnp else is_local | ~(sizes <= noise), []
        if xp is jnp and self.local:
            self.strays.append((sizes[~is_local] > noise).any())
            if not is_local.all():
                self.elements.append((values[is_local], values[~is_local]))
                self.blocks.append((kernel, dims))
        elif xp is jnp and not is_local.all():
            factors = {i: _units(codes[~is_local, i], d) for i, d in enumerate(dims)}
            for i, units in factors.items():
                units[codes[~is_local, i] == 0] = np.eye(dims[i])
            families.append(Family(1.0, values[~is_local], factors))
        for support in np.unique(supports[kept]):
            own, sites = kept & (supports == support), range(len(dims))
            factors = {i: _units(codes[own, i], dims[i]) for i in sites if support >> i & 1}
            families.append(Family(1.0, values[own], factors))
        return families


def _hidden_in(blocks: list[tuple[Kernel, tuple[int, ...]]]) -> tuple[Hidden, list[Numbers]]:
    """What a derivative of these traced matrices may hide, from how they were written.

    Also flags for traced terms beyond neighbours, which a coefficient of zero would hide too.
    """
    hidden, strays = Hidden([], []), []
    for block, dims in blocks:
        for coefficients, kernel in summands(block):
            if not coefficients and not is_traced(kernel):
                continue
            own = _Expansion(dims, "H", local=True)
            if not (is_traced(kernel) and _is_evidently_local(own, kernel)):
                # The factors are multiplied out, since their reach may cancel.
                own = _Expansion(dims, "H", local=True)
                if not all(family.is_local for family in own._by_support(kernel, dims)):
                    hidden.coefficients.extend(coefficients)
            hidden.elements.extend(own.elements)
            strays += own.strays if coefficients else []
    return hidden, strays


def _is_evidently_local(expansion: _Expansion, kernel: Kernel) -> bool:
    try:
        return all(family.is_local for family in expansion.of(kernel))
    except ValueError:  # its factors are not the chain's sites
        return False


def _units(codes: np.ndarray, levels: int) -> np.ndarray:
    """|i⟩⟨j| for each code i·levels + j."""
    return (codes[:, None] == np.arange(levels**2)).reshape(-1, levels, levels).astype(float)


def _with_identities(kernel: Kernel, dims: tuple[int, ...]) -> tuple[np.ndarray, Numbers]:
    """Products of `_units` and their weights, where the code 0 stands for the identity."""
    rows, columns, parts = kernel.entries()
    values, squares = parts.join(), [d * d for d in dims]
    digits = zip(np.unravel_index(rows, dims), np.unravel_index(columns, dims), dims, strict=True)
    keys = np.ravel_multi_index(tuple(row * d + column for row, column, d in digits), squares)
    for site, levels in enumerate(dims):
        # |0⟩⟨0| is the identity less the other levels' projectors.
        stride = math.prod(squares[site + 1 :])
        lowest = np.flatnonzero(keys // stride % levels**2 == 0)
        others = [keys[lowest] + stride * k * (levels + 1) for k in range(1, levels)]
        sources = np.concatenate([np.arange(len(keys)), *[lowest] * (levels - 1)])
        signed = values[sources] * np.where(np.arange(len(sources)) < len(keys), 1, -1)
        keys, slots = np.unique(np.concatenate([keys, *others]), return_inverse=True)
        if namespace(values) is jnp:
            values = jnp.zeros(len(keys), signed.dtype).at[slots].add(signed)
            continue
        values = np.zeros(len(keys), signed.dtype)
        np.add.at(values, slots, signed)
        keys, values = keys[values != 0], values[values != 0]
    return np.stack(np.unravel_index(keys, squares), 1), values


class Placed(eqx.Module):
    """Scaled matrices, each with the site where it begins, or with none if it lists all sites."""

    scales: Numbers
    matrices: Numbers
    sites: Numbers

    def in_order(self, count: int) -> Array:
        """Their sum at each of `count` sites."""
        scaled = self.scales[:, None, None] * self.matrices
        return jnp.zeros((count, *scaled.shape[1:]), scaled.dtype).at[self.sites].add(scaled)


class Terms(eqx.Module):
    """Sites are padded to the same number of levels. `strays` tells that some terms are missing."""

    singles: Placed | None
    pairs: Placed | None
    strings: Placed | None
    strays: Numbers


def padded_to(levels: int, matrices: Numbers) -> Numbers:
    widths = [(0, 0)] * (matrices.ndim - 2) + [(0, levels - matrices.shape[-1])] * 2
    return matrices if widths[-1] == (0, 0) else namespace(matrices).pad(matrices, widths)


def _stacked(arrays: list[Numbers]) -> Numbers:
    return (
        np.array(arrays, complex) if namespace(arrays) is np else jnp.array(arrays, complex_dtype())
    )


def _summed(family: Family, levels: int) -> Numbers:
    factors = [padded_to(levels, x) for _, x in sorted(family.factors.items())] or [
        np.eye(levels)[None]
    ]
    if len(factors) == 2:
        a, b = factors
        factors = [(a[:, :, None, :, None] * b[:, None, :, None]).reshape(len(a), levels**2, -1)]
    if len(family.weights) == 1 and family.weights is _ONE.weights:
        return factors[0][0]
    return (family.weights[:, None, None] * factors[0]).sum(0)


def _strings(families: list[Family], sites: int, levels: int, name: str) -> Placed | None:
    count = sum(len(family.weights) for family in families)
    require_memory({f"the {count} products in `{name}`": 4 * count * sites * levels**2})
    scales, strings = [], []
    for scale, weights, factors in families:
        unit = np.broadcast_to(np.eye(levels), (len(weights), levels, levels))
        own = [padded_to(levels, factors.get(i, unit)) for i in range(sites)]
        scales.append(scale * weights + 0j)
        strings.append(_stacked(own).swapaxes(0, 1))
    if not families:
        return None
    weights, matrices = (namespace(x).concatenate(x) for x in (scales, strings))
    return Placed(weights, matrices, None)


def require_dims(A: Any, dims: tuple[int, ...], name: str, *, local: bool = False) -> None:
    if A.shape[0] != math.prod(dims) or (len(A.dims) > 1 and A.dims != dims):
        raise ValueError(
            f"`{name}` must have the state's dims, {_short(dims)}, got {_short(A.dims)}"
            + ("" if local else ". For an operator on every site, use `qd.mps.Local`")
        )


def as_terms(A: Operator, dims: tuple[int, ...], name: str) -> Terms:
    """With terms of any range."""
    return _terms(A, _Expansion(dims, name, local=False))


def as_local_terms(A: Operator, dims: tuple[int, ...], name: str) -> tuple[Terms, Hidden]:
    """A term beyond neighbours is refused, unless only traced numbers could tell."""
    terms = _terms(A, expansion := _Expansion(dims, name, local=True))
    hidden, strays = _hidden_in(expansion.blocks)
    strayed = functools.reduce(operator.or_, strays, terms.strays)
    return dataclasses.replace(terms, strays=strayed), hidden


def local_part(A: Operator, dims: tuple[int, ...]) -> Terms:
    """Without the terms beyond neighbours."""
    return _terms(A, _Expansion(dims, "H", local=True), drops_distant=True)


def _terms(A: Operator, expansion: _Expansion, drops_distant: bool = False) -> Terms:
    dims, name, levels = expansion.dims, expansion.name, max(expansion.dims)
    by_size, distant = defaultdict[int, list[Family]](list), list[Family]()
    for family in expansion.of(A._kernel):
        is_zero = namespace(family.scale) is np and family.scale == 0
        if family.is_local:
            by_size[max(len(family.factors), 1)].append(family)
        elif not (is_zero or drops_distant):
            distant.append(family)
    if expansion.local and distant:
        sites = sorted(max(distant[:64], key=lambda family: len(family.factors)).factors)
        raise ValueError(
            f"`{name}` has a term on sites {sites}, and TEBD takes only terms on one site or on "
            "two neighbours of an open chain. Join sites into larger ones, or use `qd.sesolve`"
        )

    def placed(families: list[Family]) -> Placed | None:
        if not families:
            return None
        sites = np.array([min(family.factors, default=0) for family in families], np.int32)
        matrices = _stacked([_summed(family, levels) for family in families])
        return Placed(_stacked([family.scale for family in families]), matrices, sites)

    strays = functools.reduce(operator.or_, expansion.strays, np.False_)
    strings = _strings(distant, len(dims), levels, name)
    return Terms(placed(by_size[1]), placed(by_size[2]), strings, strays)


def _short(dims: tuple[int, ...]) -> str:
    return (
        f"{len(dims)} sites of {dims[0]} levels" if len(set(dims)) == 1 < len(dims) else str(dims)
    )
