"""The lowest eigenstates of a Hermitian operator, by Chebyshev-filtered subspace iteration.

Each round multiplies a block of columns by a Chebyshev polynomial that is small on the levels above
the block, and then diagonalises the operator within it (a Rayleigh-Ritz step). Unlike a single
vector, a block finds all the states of a degenerate level.

See Zhou, Saad, Tiago and Chelikowsky, J. Comput. Phys. 219, 172 (2006).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from .._precision import is_double, roundoff
from .spectral import matmul

# The degree is chosen so that a filter amplifies the last wanted level by cosh(_GAIN), about 550,
# relative to the levels above the block.
_GAIN = 7.0
# The limit on a filter's degree in the first round, and the factor by which it may grow in each.
_FIRST_DEGREE = 16.0
_GROWTH = 1.5
# A residual is put down to rounding up to this many roundings, plus half the last filter's limit.
_ROUNDINGS_OF_A_RESIDUAL = 32

Action = Callable[[Array], Array]


class Block(NamedTuple):
    """Ritz pairs, in ascending order."""

    values: Array  # `(m,)`
    vectors: Array  # `(n, m)`
    residuals: Array  # `(m,)`, ‖Av - λv‖


class Search(NamedTuple):
    """The state of the iteration between two rounds."""

    block: Block
    error: Array  # how much of a wanted vector may lie in levels above the block
    actions: Array  # the sum of the filters' degrees so far
    longest: Array  # the highest degree that the next round may have
    stalled: Array  # whether the residuals are down to rounding and the error has stopped halving


def _norms(columns: Array) -> Array:
    return jnp.linalg.norm(columns, axis=0)


def _diagonalised(act: Action, basis: Array) -> Block:
    """The Rayleigh-Ritz step: the eigenpairs of A within an orthonormal `basis`."""
    acted = act(basis)
    values, rotation = jnp.linalg.eigh(matmul(basis.conj().T, acted))
    vectors = matmul(basis, rotation)
    residual_vectors = matmul(acted, rotation) - vectors * values.astype(basis.dtype)[None]
    return Block(values, vectors, _norms(residual_vectors))


def _filtered(act: Action, block: Block, edge: Array, degree: Array) -> Array:
    """An orthonormal basis of T(A) `block`, for the polynomial that is small from `edge` to 1."""
    dtype = block.vectors.dtype
    half = (1 - edge) / 2
    # slope · A + offset is 2u, where u runs from 1 to -1 as A runs from `edge` to 1.
    slope, offset = (-2 / half).astype(dtype), (2 * (1 - half) / half).astype(dtype)

    def steps_to_gain(gain: float, value: Array) -> Array:
        return gain / jnp.arccosh(1 + jnp.maximum(edge - value, 0) / half)

    # The block is orthonormalised after every `piece` steps of the recurrence. In between, the
    # lowest level must not swamp the others, and a lower one that is not yet seen may not overflow.
    piece = jnp.minimum(
        steps_to_gain(12 if is_double() else 5, block.values[0] - 3 * block.residuals[0]),
        steps_to_gain(200 if is_double() else 30, -jnp.ones_like(edge)),
    )
    piece = jnp.clip(piece, 1, degree.astype(piece.dtype)).astype(np.int32)

    def step(i: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        earlier, latest = pair
        doubled = slope * act(latest) + offset * latest
        return latest, doubled * jnp.where(i > 0, 1, 0.5).astype(dtype) - earlier

    def orthonormal_piece(i: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        earlier, latest = lax.fori_loop(i * piece, jnp.minimum((i + 1) * piece, degree), step, pair)
        # Mixing the columns of both alike leaves the recurrence intact.
        basis, mixing = jnp.linalg.qr(latest)
        return matmul(earlier, solve_triangular(mixing, jnp.eye(len(mixing), dtype=dtype))), basis

    start = (jnp.zeros_like(block.vectors), block.vectors)
    _, filtered = lax.fori_loop(np.int32(0), -(-degree // piece), orthonormal_piece, start)
    return filtered


def lowest(act: Action, start: Array, wanted: int, tol: Array, most_actions: Array) -> Search:
    """Iterate on the `(n, m)` columns of `start` until the first `wanted` converge to `tol`.

    The norm of A = `act` must be below 1. It also stops if it stalls, or after `most_actions`.
    """

    def improve(search: Search) -> Search:
        block = search.block

        def with_degree(block: Block, longest: Array) -> tuple[Block, Array]:
            last = block.values[wanted - 1]
            # A level that fills the block leaves no gap above it, so the degree sets one.
            edge = jnp.maximum(block.values[-1], last + (1 - last) * (_GAIN / 2 / longest) ** 2)
            needed = _GAIN / jnp.arccosh(1 + 2 * (edge - last) / (1 - edge))
            degree = jnp.clip(jnp.nan_to_num(needed), 2, longest).astype(np.int32)
            return _diagonalised(act, _filtered(act, block, edge, degree)), degree

        # A long polynomial leaves roundings in proportion, which a shorter one then removes.
        shorter = jnp.maximum(search.longest / 16, _FIRST_DEGREE)
        new, degrees = lax.scan(with_degree, block, jnp.stack([search.longest, shorter]))
        wanted_vectors = new.vectors[:, :wanted]
        moved = _norms(
            wanted_vectors - matmul(block.vectors, matmul(block.vectors.conj().T, wanted_vectors))
        )
        # Little moves among levels that the polynomial cannot yet tell apart, but a residual stays.
        floor = (_ROUNDINGS_OF_A_RESIDUAL + shorter / 2) * roundoff()
        excess = new.residuals[:wanted] - floor
        gaps = jnp.maximum(new.values[-1] - new.values[:wanted], excess)
        error = jnp.maximum(moved, jnp.where(excess > 0, excess / gaps, 0)).max()
        rounded = (excess <= 0).all()
        longest = _GROWTH * jnp.maximum(degrees[0].astype(error.dtype), _FIRST_DEGREE)
        stalled = rounded & (error > search.error / 2)
        return Search(new, error, search.actions + degrees.sum(dtype=np.int32), longest, stalled)

    def unfinished(search: Search) -> Array:
        return (search.error > tol) & ~search.stalled & (search.actions < most_actions)

    block = _diagonalised(act, jnp.linalg.qr(start)[0])
    one = jnp.ones_like(block.values[0])
    first = Search(
        block,
        error=np.inf * one,
        actions=jnp.int32(0),
        longest=_FIRST_DEGREE * one,
        stalled=one == 0,
    )
    return lax.while_loop(unfinished, improve, first)
