"""A banded matrix as a block-tridiagonal one, solved by block elimination.

With the blocks L_i, D_i and U_i of a row, the Schur complements are S_i = D_i - L_i S_{i-1}⁻¹
U_{i-1}. There is no pivoting between blocks, so the result is meant as a preconditioner.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .spectral import matmul


def block_places(rows: np.ndarray, columns: np.ndarray, width: int) -> tuple[np.ndarray, ...]:
    """Where elements go in a `(block rows, 3, width, width)` array. None may lie outside it."""
    return rows // width, columns // width - rows // width + 1, rows % width, columns % width


def block_solver(blocks: Array) -> Callable[[Array], Array]:
    """From such an array to the map b → A⁻¹b. A shorter b is padded with zeros."""
    count, _, width, _ = blocks.shape

    def eliminate(earlier: Array, row: Array) -> tuple[Array, Array]:
        inverse = jnp.linalg.inv(row[1] - matmul(row[0], earlier))
        passed_on = matmul(inverse, row[2])
        return passed_on, jnp.stack([row[0], inverse, passed_on])

    _, factors = lax.scan(eliminate, jnp.zeros_like(blocks[0, 0]), blocks)
    lower, inverses, passed_on = factors.swapaxes(0, 1)

    def down(earlier: Array, row: Sequence[Array]) -> tuple[Array, Array]:
        own = matmul(row[0], row[2] - matmul(row[1], earlier))
        return own, own

    def up(later: Array, row: Sequence[Array]) -> tuple[Array, Array]:
        own = row[1] - matmul(row[0], later)
        return own, own

    def solve(b: Array) -> Array:
        rows = jnp.pad(b, (0, count * width - len(b))).reshape(count, width)
        _, rows = lax.scan(down, jnp.zeros_like(rows[0]), [inverses, lower, rows])
        _, rows = lax.scan(up, jnp.zeros_like(rows[0]), [passed_on, rows], reverse=True)
        return rows.ravel()[: len(b)]

    return solve
