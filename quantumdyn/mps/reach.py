"""Terms beyond neighbours that are zero now, but whose derivative is not.

A traced matrix on three or more sites is split into terms on neighbours, and the rest must vanish.
That is checked on its values. But the rest may still change with a parameter, as J·Z₀Z₂ does at
J = 0, and TEBD would leave that change out of a derivative. So such a derivative is refused.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .._arrays import Numbers, is_traced
from .._precision import roundoff
from ..linalg.linear import linear_map
from ..operators.composite import Local, Product, Scaled, Sum
from ..operators.kernel import Kernel
from ..operators.origins import Origin, origin_of

_Tree = TypeVar("_Tree")

_DISTANT_TERM = (
    "`qd.mps.evolve` has no derivative by the coefficient of a term beyond two neighbouring sites, "
    "even where that is zero. Join sites into larger ones, or use `qd.sesolve`"
)
_UNKNOWN_TERMS = (
    "`H` holds a traced matrix on three or more sites, so its derivative may have terms beyond "
    "neighbours, which reverse mode cannot check. In the function that is differentiated, and not "
    "behind a `jit` of its own, write `H` as a sum of coefficient × operator, or with `qd.embed` "
    "of matrices on one or two sites. Or use `jax.jacfwd`, or `qd.sesolve`"
)


class Summand(NamedTuple):
    """A product of traced `coefficients` and a kernel in which no terms were merged."""

    coefficients: tuple[Array, ...]
    kernel: Kernel


def summands(kernel: Kernel) -> list[Summand]:
    """The terms of a kernel as it was written, up to concrete factors."""
    return _summands(kernel, kernel.size)


def _summands(written: Origin | Kernel, size: int) -> list[Summand]:
    def of_each(kernels: Iterable[Origin | Kernel]) -> list[Summand]:
        return [term for kernel in kernels for term in _summands(kernel, size)]

    def times(factor: object, terms: list[Summand]) -> list[Summand]:
        traced = tuple(filter(is_traced, jax.tree.leaves(factor)))
        return [Summand(traced + own, kernel) for own, kernel in terms]

    if isinstance(written, Kernel):
        if not is_traced(written):
            return [Summand((), written)]
        written = origin_of(written)
    match written:
        case Origin("sum", operands, factor):
            return times(factor, of_each(operands))
        case Origin("adjoint", operands):
            return [Summand(own, kernel.dag()) for own, kernel in of_each(operands)]
        case Origin("product", (left, right)) | Product(left=left, right=right):
            pairs = itertools.product(of_each([left]), of_each([right]))
            return [Summand(p + q, Product(size, a, b)) for (p, a), (q, b) in pairs]
        case Sum():
            return of_each(written.terms)
        case Scaled():
            return times(written.factor, of_each([written.kernel]))
        case Local():
            return [
                Summand(
                    tuple(x for term in choice for x in term.coefficients),
                    Local(size, written.lefts, tuple(term.kernel for term in choice)),
                )
                for choice in itertools.product(*map(summands, written.factors))
            ]
    assert isinstance(written, Kernel)
    return [Summand((), written)]


class Hidden(NamedTuple):
    """Where a derivative of H may have terms beyond neighbours that H has not.

    `coefficients` multiply such terms. Each of `elements` is a traced matrix's terms on neighbours
    and beyond, as a pair of arrays.
    """

    coefficients: list[Array]
    elements: list[tuple[Array, Array]]

    @property
    def is_empty(self) -> bool:
        return not self.coefficients and not self.elements


def guarded(tree: _Tree, hidden: Hidden) -> _Tree:
    """`tree`, with no derivative where the hidden terms have one."""
    return tree if hidden.is_empty else _guarded(tree, hidden)


@jax.custom_jvp
def _guarded(tree: _Tree, hidden: Hidden) -> _Tree:
    return tree


@functools.partial(_guarded.defjvp, symbolic_zeros=True)
def _guarded_jvp(primals: tuple[_Tree, Hidden], tangents: tuple[_Tree, Hidden]) -> tuple:
    changes, hidden = tangents
    if not all(isinstance(x, SymbolicZero) for x in hidden.coefficients):
        raise ValueError(_DISTANT_TERM)
    if moving := [pair for pair in hidden.elements if not isinstance(pair[1], SymbolicZero)]:
        alarm = linear_map(_nan_if_distant, _no_reverse_mode, (), moving)
        changes = jax.tree.map(
            lambda x: x if isinstance(x, SymbolicZero) else x + alarm.astype(x.dtype), changes
        )
    return primals[0], changes


def _nan_if_distant(_: tuple, changes: list[tuple[Array, Array]]) -> Array:
    """Forward mode has the change itself, and can look at it."""
    found = jnp.stack([has_distant_terms(*pair) for pair in changes]).any()
    return jnp.where(found, np.nan, 0).astype(changes[0][0].real.dtype)


def _no_reverse_mode(_: tuple, cotangent: Array) -> list[Array]:
    raise ValueError(_UNKNOWN_TERMS)


def has_distant_terms(near: Numbers, distant: Numbers) -> Array:
    """Whether the `distant` terms are more than the rounding of the `near` ones."""
    noise = 32 * (len(near) + len(distant)) ** 0.5 * roundoff() * jnp.abs(near).max(initial=0)
    return jnp.abs(distant).max() > noise
