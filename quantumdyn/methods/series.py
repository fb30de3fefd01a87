"""The power series of a step whose generator is a polynomial in time, and its transpose.

With s in [0, 1] and y' = -i Σ_d c_d(s) K_d y, where c_d(s) = Σ_j c_dj s^j, the terms of
y(s) = Σ_m y_m s^m obey (m + 1) y_{m+1} = -i Σ_d K_d Σ_j c_dj y_{m-j}. So each term costs one
action of each operator. A *history* holds y_m in row m + degree, below rows of zeros.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import is_double
from ..linalg import planes
from ..linalg.elementary import computed_once
from ..linalg.split import Split, plus, total
from ..linalg.tables import row, with_row
from ..operators.kernel import Kernel


def most_terms() -> int:
    return 48 if is_double() else 26


class Expansion(NamedTuple):
    """h·H over a step: `(lanes,)` numbers and `(degree + 1, lanes)` polynomials, with kernels."""

    steady: tuple[tuple[Array, Kernel], ...]
    varying: tuple[tuple[Array, Kernel], ...] = ()

    @property
    def degree(self) -> int:
        return len(self.varying[0][0]) - 1 if self.varying else 0

    def transposed(self) -> "Expansion":
        """The expansion whose `apply` is the transpose of this one's."""
        return Expansion(*(tuple((-c, kernel.dag()) for c, kernel in terms) for terms in self))

    def apply(self, back: Callable[[int], Array]) -> Array:
        """-i Σ_d K_d Σ_j c_dj back(j)."""
        parts = [Split(c).bilinear(k.act(back(0)), planes.scale) for c, k in self.steady]
        for polynomial, kernel in self.varying:
            mixed = plus(*(planes.scale(c, back(j)) for j, c in enumerate(polynomial)))
            parts.append(kernel.act(computed_once(jnp.asarray(mixed))))
        return planes.collapse_times_minus_i(total(parts))


def new_history(y: Array, degree: int) -> Array:
    return jnp.zeros((degree + most_terms() + 1, *y.shape), y.dtype)


def _record(
    history: Array | None, y: Array, m: Array, degree: int
) -> tuple[Array | None, Callable[[int], Array]]:
    """Put `y` in the history as term `m`, and give a way to read the term j before it."""
    if history is None:
        return None, lambda j: y
    filled = with_row(history, m + degree, y)
    return filled, lambda j: row(filled, m + (degree - j))


def _weight(m: Array, terms: Array, like: Array) -> Array:
    # Lanes stop at their own number of terms, so that none depends on its neighbours.
    return jnp.where(m < terms, 1 / (m + 1).astype(like.dtype), 0)


def sum_series(
    expansion: Expansion, terms: Array, y: Array, history: Array | None, *, complete: bool = False
) -> tuple[Array, Array | None]:
    """y + y_1 + ... + y_terms, and the history, which has the last term only if `complete`."""

    def next_term(m: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        history, term, change = carry
        history, back = _record(history, term, m, expansion.degree)
        term = planes.scale(_weight(m, terms, y), expansion.apply(back))
        return history, term, change + jnp.where(m > 0, back(0), 0)

    start = (history, y, jnp.zeros_like(y))
    # One more turn records the last term. Doing that after the loop would copy the history.
    turns = terms.max() + complete
    history, term, change = lax.fori_loop(np.int32(0), turns, next_term, start)
    return y + (change + jnp.where(turns > 0, term, 0)), history


def pull_series(
    expansion: Expansion, terms: Array, history: Array, cotangent: Array
) -> tuple[Array, Expansion]:
    """The cotangents of `sum_series`' state and steady expansion, from the history that it left.

    `cotangent` may cover only the first columns.
    """
    top, adjoint, columns = terms.max(), expansion.transposed(), cotangent.shape[2]
    levels, kernels = zip(*expansion.steady, strict=True)

    def previous_term(i: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        pulled, products, by_kernels = carry
        m = top - 1 - i
        ahead = planes.scale(_weight(m, terms, pulled), pulled)
        term = row(history, m)[:, :, :columns]

        def through(kernels: Any) -> Array:
            return Expansion(tuple(zip(levels, kernels, strict=True))).apply(lambda j: term)

        # Products are summed over the state once, after the loop: reductions are slow.
        products = [
            so_far - planes.collapse_times_minus_i(kernel.act(ahead)) * term
            for so_far, (_, kernel) in zip(products, adjoint.steady, strict=True)
        ]
        by_kernels = jax.tree.map(jnp.add, by_kernels, *jax.vjp(through, kernels)[1](ahead))
        return cotangent + adjoint.apply(lambda j: ahead), products, by_kernels

    start = (cotangent, *jax.tree.map(jnp.zeros_like, ([cotangent] * len(levels), kernels)))
    pulled, products, by_kernels = lax.fori_loop(np.int32(0), top, previous_term, start)
    by_levels = map(planes.sum_over_state, products)
    return pulled, Expansion(tuple(zip(by_levels, by_kernels, strict=True)))


@functools.cache
def _radii(double: bool) -> np.ndarray:
    return np.array([1.6, 2.2, 3, 4, 5.5, 8, 12, 20, 40, 100, 1000][: None if double else -1])


def terms_needed(sizes: Array, error: Array, tol: Array, derivatives: int) -> Array:
    """How many terms leave at most `error`, for any state, given ‖h H_j‖ <= `sizes[j]`.

    The terms are at most those of exp F(s), with F(s) = Σ_j sizes[j] s^(j+1)/(j+1). Cauchy's
    estimate on a circle of radius r then bounds the tail past M by exp F(r) / (r^M (r - 1)).
    A derivative multiplies that by the F of the perturbation, and may leave `tol` of its size.
    """
    r = _radii(is_double())[:, None]
    j = np.arange(len(sizes))[None]
    powers = r ** (j + 1) / (j + 1)

    def constant(x: np.ndarray) -> np.ndarray:
        return x.astype(sizes.dtype)

    wanted = -jnp.log(error)[None]
    if derivatives:
        # A perturbation that a step resolves turns by at most four radians in it.
        steepest = np.cumprod(np.where(j > 0, 4 / np.maximum(j, 1), 1), axis=1)
        growth = derivatives * np.log((powers * steepest).sum(1, keepdims=True))
        wanted = jnp.maximum(wanted, constant(growth) - jnp.log(tol / 10)[None])
    exponent = planes.small_product(constant(powers), sizes)
    counts = (exponent + wanted - constant(np.log(r - 1))) * constant(1 / np.log(r))
    least = functools.reduce(jnp.minimum, counts)
    return jnp.ceil(jnp.where(least < 1000, least, 1000)).astype(np.int32)
