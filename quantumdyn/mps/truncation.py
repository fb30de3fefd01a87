"""Truncate two-site tensors Θ to the bond dimension by two QRs in place of an SVD.

With a guess G of the right basis, one step of subspace iteration gives L = qr(ΘG†), and then
L†Θ = CR, so that Θ ≈ LCR. See Unfried, Hauschild and Pollmann, Phys. Rev. B 107, 155133 (2023).
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..linalg.batches import in_turn_on_a_cpu
from .contractions import batch_matmul, dag, qr, squared_norm

# The norm of the random vector that is added to each row of the guess, so that no symmetry can hide
# a new direction from it.
_ADMIXTURE = 0.05
# A discarded norm of about this many roundings is noise, and is not counted.
_NOISE_IN_ROUNDINGS = 8
# The damping of `damped_inverse`, in roundings of the matrix's norm.
_DAMPING_IN_ROUNDINGS = 16

_solve_triangular = in_turn_on_a_cpu(functools.partial(lax.linalg.triangular_solve, left_side=True))


class Truncation(NamedTuple):
    """Each two-site tensor is about `left @ centre @ right`."""

    left: Array  # (pairs, bond·d, bond), with orthonormal columns
    centre: Array  # (pairs, bond, bond)
    right: Array  # (pairs, bond, d·bond), with orthonormal rows
    discarded: Array  # (pairs,): the discarded weight, as a share of the pair's


def truncate_by_qr(pairs: Array, guess: Array) -> Truncation:
    """Factorise `(pairs, bond·d, d·bond)` matrices, from a `guess` of `Truncation.right`."""
    noise = np.random.default_rng(0).normal(size=guess.shape[1:]) / guess.shape[2] ** 0.5
    guess += (_ADMIXTURE * noise).astype(guess.dtype)[None]
    left = qr(batch_matmul(pairs, dag(guess)))[0]
    kept = batch_matmul(dag(left), pairs)
    right, centre = qr(dag(kept))
    lost = squared_norm(pairs - batch_matmul(left, kept), (1, 2)) / squared_norm(pairs, (1, 2))
    noise_weight = (_NOISE_IN_ROUNDINGS * roundoff()) ** 2 * guess.shape[1] ** 0.5
    return Truncation(left, dag(centre), dag(right), jnp.maximum(lost - noise_weight, 0))


def damped_inverse(matrices: Array) -> Array:
    """Return Tikhonov's pseudo-inverse (A†A + λ²)⁻¹A† of each `(rows, bond)` matrix A.

    The damping λ leaves out the directions that are too weak to be told from rounding.
    """
    _, rows, bond = matrices.shape
    norms = jnp.sqrt(squared_norm(matrices, (1, 2))).astype(matrices.dtype)
    floor = _DAMPING_IN_ROUNDINGS * roundoff() * norms
    damping = floor[:, None, None] * jnp.eye(bond, dtype=matrices.dtype)[None]
    basis, triangle = qr(jnp.concatenate([matrices, damping], 1))
    return _solve_triangular(triangle, dag(basis[:, :rows]))
