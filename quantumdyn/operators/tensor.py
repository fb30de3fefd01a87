"""Tensor (Kronecker) products of operators and of kets, and operators embedded in larger spaces."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, overload

import jax.numpy as jnp
import numpy as np

from .._arrays import Numbers, as_numbers, is_qutip, is_scipy_sparse, namespace
from .._precision import complex_dtype
from .._staging import LARGEST_CONSTANT, as_jax, is_staging
from ..devices.resources import require_memory
from . import structure
from .constant import Operator, OperatorLike, as_dims, derived, identity, with_aliased
from .driven import TimeOperator, TimeOperatorLike, as_time_operator, bilinear, simplest
from .dropped import with_mapped_records, with_records_of_factors
from .fourier import is_on_grid
from .rounding import as_coarse_as
from .sites import Sites, as_sites, is_a_run, placed, placed_tags
from .tags import Tags


def tensor(*factors: Any) -> Any:
    """The tensor product of operators, time-dependent or not, or of kets.

    The first factor is the most significant. One list of operators may stand for the arguments.

    Returns:
        A ⊗ B ⊗ …, as an operator with the dims of all the factors, or as a flat ket whose length is
            the product of theirs.

    Examples:
        >>> print(qd.tensor(qd.number(2), qd.eye(3)).diagonal().real)
        [0. 0. 0. 1. 1. 1.]
        >>> print(qd.tensor(qd.basis(2, 1), qd.basis(3, 0)).real)
        [0. 0. 0. 1. 0. 0.]
    """
    if len(factors) == 1 and _is_list_of_factors(factors[0]):
        factors = tuple(factors[0])
    if not factors:
        raise ValueError("`tensor` needs at least one factor")
    if all(isinstance(factor, Operator) for factor in factors):
        return _kron(*factors)
    kets = [ket for ket in map(_as_ket, factors) if ket is not None]
    if len(kets) == len(factors):
        size = math.prod(map(len, kets))
        require_memory({f"a ket of {size} levels": 3 * size})
        xp = namespace(kets) if size <= LARGEST_CONSTANT or not is_staging() else jnp
        dtype = complex if xp is np else complex_dtype()
        product = functools.reduce(xp.outer, [xp.asarray(ket, dtype) for ket in kets])
        return as_coarse_as(as_jax(product.ravel()), factors)
    if kets:
        raise ValueError("`tensor` takes operators or kets, got a mixture")
    operators = [as_time_operator(factor, "a factor") for factor in factors]
    if any(isinstance(factor, TimeOperator) for factor in factors):
        return functools.reduce(functools.partial(bilinear, _kron), operators)
    return _kron(*(x._terms[0].operator for x in operators))


def _is_list_of_factors(x: object) -> bool:
    """Whether `x` is a list of operators or arrays, and not a list of one factor's numbers."""
    return isinstance(x, list | tuple) and all(getattr(item, "shape", ()) for item in x)


def _as_ket(x: Any) -> Numbers | None:
    """`x` as an `(n,)` array if it is a vector or a single column, and otherwise None."""
    if isinstance(x, Operator | TimeOperator):
        return None
    if is_qutip(x):
        return x.full().ravel() if x.isket else None
    if is_scipy_sparse(x):
        return x.toarray().ravel() if x.shape[1:] in ((), (1,)) and x.shape[0] > 1 else None
    array = as_numbers(x, "a factor")
    is_column = array.shape[1:] == (1,) and len(array) > 1
    return array.ravel() if array.ndim == 1 or is_column else None


def _kron(*operators: Operator) -> Operator:
    """The tensor product of constant operators, with their tags, aliasing errors and records."""
    kernels = [a._kernel for a in operators]
    kernel = structure.kron(kernels)
    dims = tuple(size for a in operators for size in a.dims)
    tags = Tags()
    before = 1
    for a in operators:
        tags = tags.times(a._tags.after(before))
        before *= a.shape[0]
    product = derived(kernel, dims, all(a.hermitian for a in operators), *operators, tags=tags)
    aliased = [
        structure.kron([*kernels[:i], a._aliased, *kernels[i + 1 :]])
        for i, a in enumerate(operators)
        if a._aliased is not None
    ]
    return with_records_of_factors(with_aliased(product, aliased), operators)


@overload
def embed(A: OperatorLike, site: Sites, dims: Sequence[int]) -> Operator: ...
@overload
def embed(A: TimeOperator, site: Sites, dims: Sequence[int]) -> Operator | TimeOperator: ...
def embed(A: TimeOperatorLike, site: Sites, dims: Sequence[int]) -> Operator | TimeOperator:
    """`A` on some tensor factors of a space with these `dims`, and the identity on the others.

    Args:
        A: An operator, constant or not, or a matrix.
        site: One for each factor of `A`, in the order of those. Or one alone, from which its
            factors follow in a row.
        dims: The sizes of all the factors.

    Returns:
        An operator with these `dims`, such as 1 ⊗ A ⊗ 1.

    Examples:
        >>> A = qd.embed(qd.tensor(qd.number(3), qd.sigmax()), (2, 0), (2, 5, 3))
        >>> print(A[(0, 4, 2), (1, 4, 2)])
        (2+0j)
    """
    dims, local = as_dims(dims), as_time_operator(A, "A")
    sites = as_sites(site, "site", dims)
    if np.ndim(site) == 0:
        sites = tuple(range(sites[0], sites[0] + len(local.dims)))
    own = tuple(dims[i] for i in sites if i < len(dims))
    is_bare = local._dims is None and np.ndim(site) > 0
    if (math.prod(own) != local.shape[0]) if is_bare else (local.dims != own):
        raise ValueError(
            f"`A` must have dims {own} to act at site {site} of dims {dims}, got dims {local.dims}"
        )
    return simplest(local._map(lambda a: _embedded(a, sites, dims)))


def _embedded(a: Operator, sites: tuple[int, ...], dims: tuple[int, ...]) -> Operator:
    if is_a_run(sites):
        outside = dims[: sites[0]], dims[sites[-1] + 1 :]
        before, after = ([identity(math.prod(d), d)] if d else [] for d in outside)
        return _kron(*before, dataclasses.replace(a, _dims=dims[sites[0] : sites[-1] + 1]), *after)
    if a._tags.axes or is_on_grid(a):
        raise ValueError("the factors of an operator on a grid must stay together, and in order")
    place = functools.partial(placed, sites=sites, dims=dims)
    tags = placed_tags(a._tags, sites, dims)
    moved = Operator(place(a._kernel), dims, a.hermitian, a._asserted, _tags=tags)
    return with_mapped_records(moved, a, place)
