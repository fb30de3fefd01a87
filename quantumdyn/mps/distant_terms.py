"""Terms beyond neighbours that are zero now, but whose derivative is not.

A traced matrix on three or more sites is split into terms on neighbours, and the rest must vanish.
That is checked on its values. But the rest may still change with a parameter, as J·Z₀Z₂ does at
J = 0, and TEBD would leave that change out of a derivative. So such a derivative is refused.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple, NoReturn, TypeVar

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
    """Return the terms of a kernel as it was written, up to concrete factors."""
    return _summands(kernel, kernel.size)


def _summands(written: Origin | Kernel, size: int) -> list[Summand]:
    """Multiply out sums and products, following each traced kernel back to its origin."""

    def of_each(kernels: Iterable[Origin | Kernel]) -> list[Summand]:
        return [term for kernel in kernels for term in _summands(kernel, size)]

    def times(factor: object, terms: list[Summand]) -> list[Summand]:
        traced = tuple(filter(is_traced, jax.tree.leaves(factor)))
        return [Summand(traced + term.coefficients, term.kernel) for term in terms]

    if isinstance(written, Kernel):
        if not is_traced(written):
            return [Summand((), written)]
        written = origin_of(written)
    match written:
        case Origin("sum", operands, factor):
            return times(factor, of_each(operands))
        case Origin("adjoint", operands):
            return [Summand(term.coefficients, term.kernel.dag()) for term in of_each(operands)]
        case Origin("product", (left, right)) | Product(left=left, right=right):
            pairs = itertools.product(of_each([left]), of_each([right]))
            return [
                Summand(a.coefficients + b.coefficients, Product(size, a.kernel, b.kernel))
                for a, b in pairs
            ]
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


class Elements(NamedTuple):
    """The weights of a traced matrix's terms, as two vectors."""

    near: Array  # on one site or on two neighbours
    distant: Array


class Hidden(NamedTuple):
    """Where a derivative of H may have terms beyond neighbours that H has not."""

    coefficients: list[Array]  # the traced numbers that multiply such terms
    elements: list[Elements]  # of the traced matrices that may hold some

    @property
    def is_empty(self) -> bool:
        return not self.coefficients and not self.elements


def guarded(tree: _Tree, hidden: Hidden) -> _Tree:
    """Return `tree`, whose derivative is refused or NaN if the `hidden` terms have one."""
    return tree if hidden.is_empty else _guarded(tree, hidden)


@jax.custom_jvp
def _guarded(tree: _Tree, hidden: Hidden) -> _Tree:
    return tree


@functools.partial(_guarded.defjvp, symbolic_zeros=True)
def _guarded_jvp(
    primals: tuple[_Tree, Hidden], tangents: tuple[_Tree, Hidden]
) -> tuple[_Tree, _Tree]:
    d_tree, d_hidden = tangents
    if not all(isinstance(x, SymbolicZero) for x in d_hidden.coefficients):
        raise ValueError(_DISTANT_TERM)
    if d_elements := [x for x in d_hidden.elements if not isinstance(x.distant, SymbolicZero)]:
        zero_or_nan = linear_map(_nan_if_distant, _no_reverse_mode, (), d_elements)
        d_tree = jax.tree.map(
            lambda x: x if isinstance(x, SymbolicZero) else x + zero_or_nan.astype(x.dtype), d_tree
        )
    return primals[0], d_tree


def _nan_if_distant(_: tuple[()], tangents: list[Elements]) -> Array:
    """Return NaN if a tangent has distant terms, or else zero. Only forward mode can tell."""
    found = jnp.stack([has_distant_terms(x.near, x.distant) for x in tangents]).any()
    return jnp.where(found, np.nan, 0).astype(tangents[0].near.real.dtype)


def _no_reverse_mode(_: tuple[()], cotangent: Array) -> NoReturn:
    raise ValueError(_UNKNOWN_TERMS)


def has_distant_terms(near: Numbers, distant: Numbers) -> Array:
    """Whether the `distant` terms are more than the rounding of the `near` ones."""
    noise = 32 * (len(near) + len(distant)) ** 0.5 * roundoff() * jnp.abs(near).max(initial=0)
    return jnp.abs(distant).max() > noise
