"""The Bessel functions J_k, the coefficients of the Chebyshev series of a propagator.

By the Jacobi-Anger expansion,

    exp(-ix cos θ) = J₀(x) + 2 Σ_{k≥1} (-i)ᵏ J_k(x) cos kθ.

See Tal-Ezer and Kosloff, J. Chem. Phys. 81, 3967 (1984).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .elementary import cos_and_sin

# How many orders are computed, which limits the length of a series.
ORDERS = 512
# Up to this argument, the orders beyond `ORDERS` are below any rounding.
LARGEST_ARGUMENT = 400.0
# For x < 1, this many orders come from the power series. No series of such an x takes more.
_LOW_ORDERS = 24


def bessel(x: Array) -> Array:
    """J_k(x) for k below `ORDERS`, as `(ORDERS, *x.shape)`, by an FFT of exp(ix sin θ)."""
    sines = np.sin(np.pi * np.arange(2 * ORDERS) / ORDERS).astype(x.dtype)
    cosine, sine = cos_and_sin(x[..., None] * sines.reshape((1,) * x.ndim + (-1,)))
    # The cosine is even in θ and the sine odd, so one real transform holds both.
    series = jnp.fft.rfft(cosine + sine)[..., :ORDERS]
    values = (series.real - series.imag) / (2 * ORDERS)
    # The FFT has an absolute error of one rounding. The small elements of a state need a tiny J_k
    # with a small relative error, which the power series gives.
    low = jnp.where(
        x[..., None] < 1, _power_series(x[..., None].clip(0, 1)), values[..., :_LOW_ORDERS]
    )
    return jnp.moveaxis(jnp.concatenate([low, values[..., _LOW_ORDERS:]], -1), -1, 0)


def _power_series(x: Array) -> Array:
    """J_k(x) = (x/2)ᵏ Σ_m (-x²/4)ᵐ / (m! (m + k)!) for x < 1, with k along the last axis."""
    k = np.arange(_LOW_ORDERS, dtype=x.dtype).reshape((1,) * (x.ndim - 1) + (-1,))
    total = jnp.ones_like(x)
    for m in range(9, 0, -1):
        total = 1 - total * x * x / (4 * m * (m + k))
    return total * (x / 2) ** k / np.cumprod(np.maximum(k, 1), -1)


def orders_needed(x: Array, tail: Array) -> Array:
    """For each lane, a number of orders K with 2 Σ_{k≥K} |J_k(x)| ≤ `tail`.

    It is the least that Kapteyn's inequality allows: with z = x/k ≤ 1,

        |J_k(x)| ≤ (z exp√(1 - z²) / (1 + √(1 - z²)))ᵏ.

    The tail is summed as a geometric series.
    """
    k = np.arange(1, ORDERS - 1, dtype=x.dtype)[:, None]
    z = jnp.minimum(x[None] / k, 1)
    root = jnp.sqrt(1 - z * z)
    ratio = z / (1 + root)
    tail_bound = 2 * jnp.exp(k * (jnp.log(ratio) + root)) / (1 - ratio)
    return 1 + (tail_bound > tail[None]).sum(0, dtype=np.int32)
