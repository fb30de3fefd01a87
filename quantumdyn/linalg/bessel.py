"""The Bessel functions that expand exp(-ix cos θ) in Chebyshev polynomials."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .elementary import cos_and_sin

ORDERS = 512
# Up to this argument, the orders beyond `ORDERS` are below any rounding.
LARGEST_ARGUMENT = 400.0


def bessel(x: Array) -> Array:
    """J_k(x) for k below `ORDERS`, on a new first axis: the Fourier series of exp(ix sin θ)."""
    sines = np.sin(np.pi * np.arange(2 * ORDERS) / ORDERS).astype(x.dtype)
    cosine, sine = cos_and_sin(x[..., None] * sines.reshape((1,) * x.ndim + (-1,)))
    # The cosine is even in θ and the sine odd, so one real transform holds both.
    series = jnp.fft.rfft(cosine + sine)[..., :ORDERS]
    return jnp.moveaxis(series.real - series.imag, -1, 0) / (2 * ORDERS)


def orders_needed(x: Array, tail: Array) -> Array:
    """For each lane, the least K with 2 Σ_{k>=K} |J_k(x)| <= `tail`, by Kapteyn's inequality."""
    k = np.arange(1, ORDERS - 1, dtype=x.dtype)[:, None]
    z = jnp.minimum(x[None] / k, 1)
    root = jnp.sqrt(1 - z * z)
    fall = z / (1 + root)
    left = 2 * jnp.exp(k * (jnp.log(fall) + root)) / (1 - fall)
    return 1 + (left > tail[None]).sum(0, dtype=np.int32)
