"""The Sylvester equation aX + Xb = -Q, by the squared Smith iteration.

A Cayley transform with the pole p turns it into X = X₀ + C X D, where C = (p + a)(p - a)⁻¹, D = (p
+ b)(p - b)⁻¹ and X₀ = 2p (p - a)⁻¹ Q (p - b)⁻¹. So X = Σ_k Cᵏ X₀ Dᵏ, and each step

    X → X + C X D,    C → C²,    D → D²

doubles the number of terms. See Smith, SIAM J. Appl. Math. 16, 198 (1968).
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .spectral import matmul


def sylvester_solver(a: Array, b: Array, size: Array, margin: Array) -> Callable[[Array], Array]:
    """A function from Q to the X with aX + Xb = -Q, good to about three digits.

    The norms of `a` and `b` are at most `size`, and their Hermitian parts below -`margin`.
    """
    pole = (size / 2).astype(a.dtype)
    eye = jnp.eye(len(a), dtype=a.dtype)
    left, right = (jnp.linalg.inv(eye - m / pole) for m in (a, b))
    doublings = jnp.ceil(jnp.log2(5 * size / margin)).clip(1, 40).astype(np.int32)

    def double(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, c, d = carry
        return x + matmul(c, matmul(x, d)), matmul(c, c), matmul(d, d)

    def solve(q: Array) -> Array:
        first = matmul(left, matmul(q, right)) * (2 / pole)
        start = (first, 2 * left - eye, 2 * right - eye)
        x, _, _ = lax.fori_loop(np.int32(0), doublings, double, start)
        return x

    return solve
