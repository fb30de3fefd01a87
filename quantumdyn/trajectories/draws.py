"""The random numbers of trajectories on XLA. `native/random.h` draws the same ones.

Number n of trajectory i is the Threefry hash of the seed, i and n. So it depends neither on the
engine nor on JAX's settings, and on the precision only by rounding. Number 0 picks the initial
state.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers
from .._precision import real_dtype

_THREEFRY = "threefry2x32"


def keys_of(seed: Array, trajectories: Numbers) -> Array:
    key = jax.random.wrap_key_data(seed, impl=_THREEFRY)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, trajectories)


def uniform(keys: Array, numbers: Array) -> Array:
    """Strictly between 0 and 1, for a vector of keys or for one, and a vector of `numbers`."""
    hashed = jax.vmap(jax.random.fold_in, (0 if keys.ndim else None, 0))(keys, numbers)
    words, dtype = jax.random.key_data(hashed), real_dtype()
    high, low = words[:, 0].astype(dtype), (words[:, 1] >> np.uint32(12)).astype(dtype)
    return jnp.minimum((high + (low + 0.5) * 2.0**-20) * 2.0**-32, 1 - np.finfo(dtype).epsneg)


def normal(key: Array, numbers: Array) -> Array:
    """By Box and Muller's transform, from the uniform numbers 2n + 1 and 2n + 2."""
    radius = jnp.sqrt(-2 * jnp.log(uniform(key, 2 * numbers + 1)))
    return radius * jnp.cos(2 * np.pi * uniform(key, 2 * numbers + 2))
