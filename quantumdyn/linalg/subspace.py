"""The lowest levels of a Hermitian operator, from its action on a block of columns.

Each round multiplies the block by a Chebyshev polynomial that is small on the levels above it,
and then diagonalises the operator within the block. A block finds degenerate levels whole.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from .._precision import is_double, roundoff
from .spectral import matmul

# A round lowers what lies above the block by the cosh of this, against the last wanted level.
_GAIN = 7.0
_FIRST_DEGREE, _GROWTH = 16.0, 1.5
_ROUNDINGS_OF_A_RESIDUAL = 32

Action = Callable[[Array], Array]


class Block(NamedTuple):
    values: Array
    vectors: Array
    residuals: Array


class Search(NamedTuple):
    block: Block
    error: Array  # how much of a wanted vector may lie in levels above the block
    actions: Array
    longest: Array  # the highest degree that the next round may have
    stalled: Array


def _norms(columns: Array) -> Array:
    return jnp.linalg.norm(columns, axis=0)


def _diagonalised(act: Action, basis: Array) -> Block:
    acted = act(basis)
    values, turn = jnp.linalg.eigh(matmul(basis.conj().T, acted))
    vectors = matmul(basis, turn)
    misses = matmul(acted, turn) - vectors * values.astype(basis.dtype)[None]
    return Block(values, vectors, _norms(misses))


def _filtered(act: Action, block: Block, edge: Array, degree: Array) -> Array:
    """An orthonormal basis of T(A) `block`, for the polynomial that is small from `edge` to 1."""
    half, dtype = (1 - edge) / 2, block.vectors.dtype
    slope, offset = (-2 / half).astype(dtype), (2 * (1 - half) / half).astype(dtype)

    def steps_to_gain(gain: float, value: Array) -> Array:
        return gain / jnp.arccosh(1 + jnp.maximum(edge - value, 0) / half)

    # The lowest level must not swamp the others, nor a lower one that is not yet seen overflow.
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
    return lax.fori_loop(np.int32(0), -(-degree // piece), orthonormal_piece, start)[1]


def lowest(act: Action, start: Array, wanted: int, tol: Array, most_actions: Array) -> Search:
    """Improve the columns of `start` until the first `wanted` stay put. ‖A‖ must be below 1."""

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
        ours = new.vectors[:, :wanted]
        moved = _norms(ours - matmul(block.vectors, matmul(block.vectors.conj().T, ours)))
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
    first = Search(block, np.inf * one, jnp.int32(0), _FIRST_DEGREE * one, one == 0)
    return lax.while_loop(unfinished, improve, first)
