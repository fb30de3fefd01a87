"""Random numbers from a JAX key, the same in NumPy, which compiles nothing, and in JAX.

Number n is made from the Threefry-2x32 hash of the key and n (Salmon et al., SC 2011), and a
normal one by Box and Muller's transform. It depends on the precision only by rounding.
"""

import math

import jax
import numpy as np
from jax import Array

from .._arrays import Numbers, is_traced, namespace
from .._precision import drawn_dtype, real_dtype

# The cipher's constants: the rotations in two groups of four rounds, and the parity of its key.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
# `jax.random.split` and `fold_in` hash counters whose first word is 0, which this one avoids.
_STREAM = np.uint32(1)


def as_key(key: Numbers) -> Array:
    if getattr(key, "shape", None) == (2,) and key.dtype == np.uint32:
        key = jax.random.wrap_key_data(key)
    is_key = hasattr(key, "dtype") and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_key or key.shape:
        raise ValueError(f"`key` must be one random key, like `jax.random.key(0)`, got {key!r}")
    return key


def seed_of(key: Array) -> Numbers:
    """Two 32-bit words, on the host unless the key is traced."""
    with jax.ensure_compile_time_eval():
        words = jax.random.key_data(key)
        if words.shape != (2,):
            words = jax.random.bits(key, (2,), np.uint32)
    return words if is_traced(words) else np.asarray(words)


def _threefry(
    seed: Numbers, counters: Numbers, streams: Numbers = _STREAM
) -> tuple[Numbers, Numbers]:
    """The two words of each counter's hash. Unsigned sums wrap around, as the cipher means."""
    keys = seed[:1], seed[1:], seed[:1] ^ seed[1:] ^ _PARITY
    x, y = streams + keys[0], counters + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = x ^ ((y << np.uint32(bits)) | (y >> np.uint32(32 - bits)))
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + np.uint32(group))
    return x, y


def normal_pairs(key: Array, shape: tuple[int, ...]) -> tuple[Numbers, Numbers]:
    """Two arrays of independent standard normal numbers, on the host unless the key is traced."""
    seed = seed_of(as_key(key))
    xp, dtype = namespace(seed), real_dtype() if is_traced(seed) else float
    words = _threefry(seed, xp.arange(math.prod(shape), dtype=np.uint32))
    size, turn = (((word.astype(dtype) + 0.5) * 2.0**-32).reshape(shape) for word in words)
    radius = xp.sqrt(-2 * xp.log(size))
    return radius * xp.cos(2 * np.pi * turn), radius * xp.sin(2 * np.pi * turn)


def uniform_rows(seed: Numbers, rows: Numbers, columns: int) -> Numbers:
    """These `rows` of an endless table of numbers in [0, 1), in the working precision."""
    streams = _STREAM + np.arange(1, 1 + columns, dtype=np.uint32)
    first, second = _threefry(seed, rows.astype(np.uint32)[:, None], streams)
    # The 24 digits of single precision, and then the 29 that double precision has more.
    draws = (first >> np.uint32(8)).astype(real_dtype()) * 2.0**-24
    if drawn_dtype() == np.float32:
        return draws
    return draws + (second >> np.uint32(3)).astype(real_dtype()) * 2.0**-53
