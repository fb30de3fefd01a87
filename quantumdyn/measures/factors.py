"""Trace out tensor factors of a state, or put them in another order."""

import math
from collections.abc import Sequence
from typing import overload

import numpy as np
from jax import Array

from .._arrays import Numbers, numpy_rules
from ..devices.resources import require_memory
from ..operators.constant import Operator, asoperator
from ..operators.driven import TimeOperator
from ..operators.inputs import NumbersLike
from ..operators.sites import Sites, as_sites
from ..operators.tensor import embed
from .arguments import Dims, HoldsStates, Stack, StateLike, as_stack


def split_off(stack: Stack, sites: Sequence[int], dims: Dims) -> Numbers:
    """With these `sites` as one first factor and all others as a second.

    Kets become `(m, first, second)`, and matrices `(m, first, second, first, second)`.
    """
    order = [*sites, *(site for site in range(len(dims)) if site not in sites)]
    first, sides = math.prod(dims[site] for site in sites), 1 + stack.is_density
    axes = [1 + side * len(dims) + site for side in range(sides) for site in order]
    moved = stack.values.reshape(len(stack.values), *dims * sides).transpose(0, *axes)
    return moved.reshape(len(moved), *(first, stack.levels // first) * sides)


def reduced(stack: Stack, keep: Sequence[int], dims: Dims) -> Numbers:
    """The density matrices of the factors `keep`."""
    size = math.prod(dims[site] for site in keep)
    what = f"the density matrix of the {size} levels in `keep`. Keep fewer factors"
    require_memory({what: 2 * len(stack.values) * size**2 + 4 * stack.values.size})
    parts = split_off(stack, keep, dims)
    return (
        parts.trace(axis1=2, axis2=4) if stack.is_density else parts @ parts.conj().swapaxes(1, 2)
    )


@numpy_rules()
def ptrace(state: StateLike, keep: Sites, dims: Sequence[int] | None = None) -> Array:
    """The density matrix of the factors `keep`, in that order.

    A result stands for each of its saved states. It brings its `dims`, as a QuTiP state does.

    Returns:
        `(m, m)` for the m levels that are kept, of an `(n,)` ket or an `(n, n)` matrix. For a
            result it is `(len(times), m, m)`.

    Examples:
        >>> print(qd.ptrace(qd.bell(), 0, (2, 2)).real)
        [[0.5 0. ]
         [0.  0.5]]
    """
    stack = as_stack(state, "state", any_matrix=True)
    dims = stack.factors(dims)
    return stack.shaped(reduced(stack, as_sites(keep, "keep", dims, least=0), dims))


@overload
def permute(x: Operator, order: Sequence[int], dims: Sequence[int] | None = None) -> Operator: ...
@overload
def permute(
    x: TimeOperator, order: Sequence[int], dims: Sequence[int] | None = None
) -> Operator | TimeOperator: ...
@overload
def permute(
    x: NumbersLike | HoldsStates, order: Sequence[int], dims: Sequence[int] | None = None
) -> Array: ...
def permute(
    x: StateLike | TimeOperator, order: Sequence[int], dims: Sequence[int] | None = None
) -> Array | Operator | TimeOperator:
    """An operator or a state with its tensor factors reordered: new factor i is the old `order[i]`.

    A bare array needs its `dims`. A result stands for each of its saved states.

    Returns:
        The same kind of thing, in the same shape. For a result it is an array, with time first.

    Examples:
        >>> qd.permute(qd.tensor(qd.destroy(5), qd.sigmax()), (1, 0)).dims
        (2, 5)
    """
    if isinstance(x, Operator | TimeOperator):
        if dims is not None:
            x = (
                x._map(lambda a: asoperator(a, dims=dims))
                if isinstance(x, TimeOperator)
                else asoperator(x, dims=dims)
            )
        sites = as_sites(order, "order", x.dims, least=len(x.dims))
        return embed(x, np.argsort(sites).tolist(), [x.dims[site] for site in sites])
    stack = as_stack(x, "x", any_matrix=True)
    dims = stack.factors(dims)
    sites = as_sites(order, "order", dims, least=len(dims))
    return stack.shaped(split_off(stack, sites, dims).reshape(stack.values.shape))
