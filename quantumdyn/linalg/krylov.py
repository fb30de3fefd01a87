"""The Lanczos and Arnoldi iterations, with one Krylov space for each column and lane of planes.

For the orthonormal basis V of span(y, Ay, …, Aᵐ⁻¹y) and the projection T = V†AV,

    exp(-iA) y ≈ ‖y‖ V exp(-iT) e₁.

See Saad, SIAM J. Numer. Anal. 29, 209 (1992). The error bound is that of Jawecki, Auzinger and
Koch, BIT Numer. Math. 60, 157 (2020).
"""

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
    """A Krylov basis v_j, with A v_j = Σ_i `matrix[j, i]` v_i for all but the last vector."""

    vectors: Array  # `(dimension, *planes)`, of norm one, and zero past each lane's `length`
    matrix: Split  # `(dimension, dimension, k, lanes)`; real if A is Hermitian
    norms: Array  # `(k, lanes)`, of the starting columns
    length: Array  # `(lanes,)`, the number of vectors in use
    # The logarithm of a bound on the relative error of exp(-iA) in it, if A has no gain.
    log_error: Array

    def combine(self, weights: Array) -> Array:
        """Σ_j weights[b, j, k, lane] v_j for each b, times the norms of the starting columns."""

        def summed(part: Array) -> Array:
            scaled = part * self.norms[None, None]
            return jnp.einsum("bjkl,jnpkl->bnpkl", scaled, self.vectors, precision="highest")

        return planes.collapse(Split.of(weights).map(summed))


class _Iteration(NamedTuple):
    j: Array  # the index of the vector that is added next
    vector: Array
    growing: Array  # `(lanes,)`, whether the lane needs more vectors
    space: Space


def _by_column(factors: Array, y: Array) -> Array:
    return factors[None, None] * y


def krylov_space(
    act: Callable[[Array], Array], y: Array, dimension: int, error: Array, *, hermitian: bool
) -> Space:
    """Grow the space of A = `act` on `y` until exp(-iA)y is within `error`, or it is full.

    The bound is β₁⋯βₘ/m!, where β_j is the norm of a new vector before it is normalised. It needs
    no orthogonality, so for a Hermitian A each vector is orthogonalised against the last two only.
    """
    first_vector, norms = planes.unit_columns(y)
    log_tolerance = jnp.log(error)
    blank = jnp.zeros((dimension, *norms.shape), y.dtype)

    def grow(iteration: _Iteration) -> _Iteration:
        j, v, growing, (vectors, matrix, _, count, log_error) = iteration
        vectors = with_row(vectors, j, v)

        def orthogonalise(i: Array, state: tuple[Array, Split]) -> tuple[Array, Split]:
            """One step of modified Gram-Schmidt: take v_i out of w, and record ⟨v_i|w⟩."""
            w, overlaps = state
            u = row(vectors, i)
            re = planes.column_products(u, w)
            w = w - _by_column(re, u)
            imaginary_parts = None
            if overlaps.im is not None:
                iu = planes.times_i(u)
                im = planes.column_products(iu, w)
                w = w - _by_column(im, iu)
                imaginary_parts = with_row(overlaps.im, i, im)
            return w, Split(with_row(jnp.asarray(overlaps.re), i, re), imaginary_parts)

        first = jnp.maximum(j - 1, 0) if hermitian else 0 * j
        start = (act(v), Split(blank, None if hermitian else blank))
        w, overlaps = lax.fori_loop(first, j + 1, orthogonalise, start)
        beta = jnp.sqrt(planes.column_products(w, w))
        grown = log_error + jnp.log(beta / (j + 1).astype(y.dtype))
        log_error = jnp.where(growing[None], grown, log_error)
        count += growing.astype(np.int32)
        growing &= (log_error.max(0) > log_tolerance) & (j + 1 < dimension)
        beta = jnp.where(growing[None], beta, 0)
        below = (jnp.arange(dimension, dtype=j.dtype) == j + 1)[:, None, None]
        overlaps += Split(jnp.where(below, beta[None], 0))
        matrix = jax.tree.map(lambda table, part: with_row(table, j, part), matrix, overlaps)
        space = Space(vectors, matrix, norms, count, log_error)
        return _Iteration(j + 1, _by_column(planes.reciprocal(beta), w), growing, space)

    square = jnp.zeros((dimension, *blank.shape), y.dtype)
    empty = Space(
        jnp.zeros((dimension, *y.shape), y.dtype),
        Split(square, None if hermitian else square),
        norms,
        jnp.zeros(error.shape, np.int32),
        jnp.zeros_like(norms),
    )
    start = _Iteration(jnp.int32(0), first_vector, jnp.ones(error.shape, bool), empty)
    return lax.while_loop(lambda iteration: iteration.growing.any(), grow, start).space
