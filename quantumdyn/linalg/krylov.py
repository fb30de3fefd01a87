"""Orthonormal bases of Krylov spaces, one for each column and lane of planes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import planes
from .split import Split
from .tables import row, with_row


class Space(NamedTuple):
    """Vectors v_j with A v_j = Σ_i `matrix[j, i]` v_i, but for what leads out of the last."""

    vectors: Array  # `(dimension, *planes)`, of norm one, and zero past each lane's `length`
    matrix: Split  # `(dimension, dimension, k, lanes)`; real if A is Hermitian
    norms: Array  # those of the columns that it began with
    length: Array
    # The logarithm of a bound on the relative error of exp(-iA) in it, if A has no gain.
    log_error: Array

    def combine(self, weights: Array) -> Array:
        """Σ_j weights[b, j, k, lane] v_j for each b, scaled like the first columns."""

        def summed(part: Array) -> Array:
            scaled = part * self.norms[None, None]
            return jnp.einsum("bjkl,jnpkl->bnpkl", scaled, self.vectors, precision="highest")

        return planes.collapse(Split.of(weights).map(summed))


def _by_column(factors: Array, y: Array) -> Array:
    return factors[None, None] * y


def krylov_space(
    act: Callable[[Array], Array], y: Array, dimension: int, error: Array, *, hermitian: bool
) -> Space:
    """Grow the space of A = `act` on `y` until exp(-iA)y is within `error`, or it is full.

    The bound is β₁⋯βₘ/m!, of Jawecki, Auzinger and Koch. It needs no orthogonality, so for a
    Hermitian A each vector is compared with the last two only.
    """
    first_vector, norms = planes.unit_columns(y)
    wanted, blank = jnp.log(error), jnp.zeros((dimension, *norms.shape), y.dtype)

    def grow(carry: tuple[Array, Array, Array, Space]) -> tuple[Array, Array, Array, Space]:
        j, v, growing, (vectors, matrix, _, count, log_error) = carry
        vectors = with_row(vectors, j, v)

        def remove(i: Array, state: tuple[Array, Split]) -> tuple[Array, Split]:
            (w, overlaps), u = state, row(vectors, i)
            re = planes.column_products(u, w)
            w, im = w - _by_column(re, u), None
            if overlaps.im is not None:
                turned = planes.times_i(u)
                im = planes.column_products(turned, w)
                w, im = w - _by_column(im, turned), with_row(overlaps.im, i, im)
            return w, Split(with_row(jnp.asarray(overlaps.re), i, re), im)

        first = jnp.maximum(j - 1, 0) if hermitian else 0 * j
        start = (act(v), Split(blank, None if hermitian else blank))
        w, overlaps = lax.fori_loop(first, j + 1, remove, start)
        size = jnp.sqrt(planes.column_products(w, w))
        grown = log_error + jnp.log(size / (j + 1).astype(y.dtype))
        log_error = jnp.where(growing[None], grown, log_error)
        count += growing.astype(np.int32)
        growing &= (log_error.max(0) > wanted) & (j + 1 < dimension)
        size = jnp.where(growing[None], size, 0)
        below = (jnp.arange(dimension, dtype=j.dtype) == j + 1)[:, None, None]
        overlaps += Split(jnp.where(below, size[None], 0))
        matrix = jax.tree.map(lambda table, part: with_row(table, j, part), matrix, overlaps)
        space = Space(vectors, matrix, norms, count, log_error)
        return j + 1, _by_column(planes.reciprocal(size), w), growing, space

    square = jnp.zeros((dimension, *blank.shape), y.dtype)
    empty = Space(
        jnp.zeros((dimension, *y.shape), y.dtype),
        Split(square, None if hermitian else square),
        norms,
        jnp.zeros(error.shape, np.int32),
        jnp.zeros_like(norms),
    )
    start = (jnp.int32(0), first_vector, jnp.ones(error.shape, bool), empty)
    return lax.while_loop(lambda carry: carry[2].any(), grow, start)[3]
