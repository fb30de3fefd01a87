"""The Bessel functions that expand exp(-ix cos θ) in Chebyshev polynomials."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .elementary import cos_and_sin

ORDERS = 512
# Up to this argument, the orders beyond `ORDERS` are below any rounding.
LARGEST_ARGUMENT = 400.0
# More orders than a series of an argument below 1 ever takes.
_LOW_ORDERS = 24


def bessel(x: Array) -> Array:
    """J_k(x) for k below `ORDERS`, on a new first axis: the Fourier series of exp(ix sin θ)."""
    sines = np.sin(np.pi * np.arange(2 * ORDERS) / ORDERS).astype(x.dtype)
    cosine, sine = cos_and_sin(x[..., None] * sines.reshape((1,) * x.ndim + (-1,)))
    # The cosine is even in θ and the sine odd, so one real transform holds both.
    series = jnp.fft.rfft(cosine + sine)[..., :ORDERS]
    values = (series.real - series.imag) / (2 * ORDERS)
    # That is right to a rounding of 1, and a faint element needs a tiny J_k to its own size.
    low = jnp.where(
        x[..., None] < 1, _power_series(x[..., None].clip(0, 1)), values[..., :_LOW_ORDERS]
    )
    return jnp.moveaxis(jnp.concatenate([low, values[..., _LOW_ORDERS:]], -1), -1, 0)


def _power_series(x: Array) -> Array:
    """The lowest orders along the last axis, for x below 1."""
    k = np.arange(_LOW_ORDERS, dtype=x.dtype).reshape((1,) * (x.ndim - 1) + (-1,))
    total = jnp.ones_like(x)
    for m in range(9, 0, -1):
        total = 1 - total * x * x / (4 * m * (m + k))
    return total * (x / 2) ** k / np.cumprod(np.maximum(k, 1), -1)


def orders_needed(x: Array, tail: Array) -> Array:
    """For each lane, the least K with 2 Σ_{k>=K} |J_k(x)| <= `tail`, by Kapteyn's inequality."""
    k = np.arange(1, ORDERS - 1, dtype=x.dtype)[:, None]
    z = jnp.minimum(x[None] / k, 1)
    root = jnp.sqrt(1 - z * z)
    fall = z / (1 + root)
    left = 2 * jnp.exp(k * (jnp.log(fall) + root)) / (1 - fall)
    return 1 + (left > tail[None]).sum(0, dtype=np.int32)
