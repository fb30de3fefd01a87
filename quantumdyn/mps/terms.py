"""An operator on a chain as tables of terms: on one site, on two neighbours, and on more."""

import dataclasses
import functools
import math
import operator

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, namespace
from .._precision import complex_dtype
from ..devices.resources import require_memory
from ..operators.constant import Operator
from ..operators.driven import TimeOperator
from .distant_terms import Hidden
from .expansion import IDENTITY, Expansion, ProductSum, hidden_terms


class TermTable(eqx.Module):
    """The sum Σₖ scales[k] · matrices[k], where each matrix begins at the site `sites[k]`."""

    scales: Numbers  # (terms,)
    matrices: Numbers  # (terms, d, d) or (terms, d², d²); for strings (terms, sites, d, d)
    sites: Numbers  # (terms,); None for strings, which have a factor on every site

    def summed_by_site(self, count: int) -> Array:
        """Return the sum of the terms that begin at each of the first `count` sites."""
        scaled = self.scales[:, None, None] * self.matrices
        return jnp.zeros((count, *scaled.shape[1:]), scaled.dtype).at[self.sites].add(scaled)


class Terms(eqx.Module):
    """An operator, with all sites padded to d levels. A table with no terms is None."""

    singles: TermTable | None
    pairs: TermTable | None  # on two neighbours
    strings: TermTable | None  # products on any other sites
    is_incomplete: Numbers  # whether a traced matrix had terms beyond neighbours, which are missing


def require_dims(
    A: Operator | TimeOperator, dims: tuple[int, ...], name: str, *, local: bool = False
) -> None:
    """Refuse an operator that is not on this chain. `local` leaves out the hint for observables."""
    if A.shape[0] != math.prod(dims) or (len(A.dims) > 1 and A.dims != dims):
        raise ValueError(
            f"`{name}` must have the state's dims, {_described(dims)}, got {_described(A.dims)}"
            + ("" if local else ". For an operator on every site, use `qd.mps.Local`")
        )


def _described(dims: tuple[int, ...]) -> str:
    are_alike = len(dims) > 1 and len(set(dims)) == 1
    return f"{len(dims)} sites of {dims[0]} levels" if are_alike else str(dims)


def as_terms(A: Operator, dims: tuple[int, ...], name: str) -> Terms:
    """Expand an operator with terms of any range."""
    return _tabulate(A, Expansion(dims, name, local=False))


def as_local_terms(A: Operator, dims: tuple[int, ...], name: str) -> tuple[Terms, Hidden]:
    """Expand an operator for TEBD, and tell where its derivative may have distant terms.

    A term beyond neighbours is refused. If only traced numbers could tell, it sets `is_incomplete`.
    """
    expansion = Expansion(dims, name, local=True)
    terms = _tabulate(A, expansion)
    hidden, incomplete = hidden_terms(expansion.blocks)
    is_incomplete = functools.reduce(operator.or_, incomplete, terms.is_incomplete)
    return dataclasses.replace(terms, is_incomplete=is_incomplete), hidden


def local_part(A: Operator, dims: tuple[int, ...]) -> Terms:
    """Expand an operator, and drop its terms beyond neighbours."""
    return _tabulate(A, Expansion(dims, "H", local=True), drops_distant=True)


def _tabulate(A: Operator, expansion: Expansion, drops_distant: bool = False) -> Terms:
    dims, name, levels = expansion.dims, expansion.name, max(expansion.dims)
    singles, pairs, distant = list[ProductSum](), list[ProductSum](), list[ProductSum]()
    for part in expansion.expand(A._kernel):
        is_zero = namespace(part.scale) is np and part.scale == 0
        if part.is_local:
            (pairs if len(part.factors) == 2 else singles).append(part)
        elif not (is_zero or drops_distant):
            distant.append(part)
    if expansion.local and distant:
        widest = max(distant[:64], key=lambda part: len(part.factors))
        raise ValueError(
            f"`{name}` has a term on sites {sorted(widest.factors)}, and TEBD takes only terms on "
            "one site or on two neighbours of an open chain. Join sites into larger ones, or use "
            "`qd.sesolve`"
        )
    is_incomplete = functools.reduce(operator.or_, expansion.incomplete, np.False_)
    strings = _string_table(distant, len(dims), levels, name)
    return Terms(_local_table(singles, levels), _local_table(pairs, levels), strings, is_incomplete)


def _local_table(parts: list[ProductSum], levels: int) -> TermTable | None:
    """Make a row of each part. A multiple of the identity goes on the site 0."""
    if not parts:
        return None
    sites = np.array([min(part.factors, default=0) for part in parts], np.int32)
    matrices = _stacked([_local_matrix(part, levels) for part in parts])
    return TermTable(_stacked([part.scale for part in parts]), matrices, sites)


def _local_matrix(part: ProductSum, levels: int) -> Numbers:
    """Sum products on at most two neighbours as one matrix, without their `scale`."""
    factors = [_padded(x, levels) for _, x in sorted(part.factors.items())]
    if len(factors) == 2:
        a, b = factors
        kronecker = a[:, :, None, :, None] * b[:, None, :, None]
        products = kronecker.reshape(len(a), levels**2, -1)
    else:
        products = factors[0] if factors else np.eye(levels)[None]
    if part.weights is IDENTITY.weights:
        return products[0]
    return (part.weights[:, None, None] * products).sum(0)


def _string_table(parts: list[ProductSum], sites: int, levels: int, name: str) -> TermTable | None:
    """Make a row of each product in each part, with the identity on the sites that it leaves."""
    count = sum(len(part.weights) for part in parts)
    require_memory({f"the {count} products in `{name}`": 4 * count * sites * levels**2})
    if not parts:
        return None
    scales, strings = [], []
    for scale, weights, factors in parts:
        identities = np.broadcast_to(np.eye(levels), (len(weights), levels, levels))
        on_sites = [_padded(factors.get(i, identities), levels) for i in range(sites)]
        scales.append(scale * weights + 0j)
        strings.append(_stacked(on_sites).swapaxes(0, 1))
    all_scales, matrices = (namespace(x).concatenate(x) for x in (scales, strings))
    return TermTable(all_scales, matrices, None)


def _padded(matrices: Numbers, levels: int) -> Numbers:
    widths = [(0, 0)] * (matrices.ndim - 2) + [(0, levels - matrices.shape[-1])] * 2
    return matrices if widths[-1] == (0, 0) else namespace(matrices).pad(matrices, widths)


def _stacked(arrays: list[Numbers]) -> Numbers:
    if namespace(arrays) is np:
        return np.array(arrays, complex)
    return jnp.array(arrays, complex_dtype())
