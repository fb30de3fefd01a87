"""What the solvers of random trajectories share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import as_integer
from .result import Outcome


class Ensemble(Outcome):
    """Random trajectories and their means."""

    times: Array
    expect: dict[Any, Array]
    stderr: dict[Any, Array]
    samples: dict[Any, Array]
    states: Array | None
    final: Array
    error: Array
    status: Array
    tol: Array

    @property
    def _contents(self) -> str:
        saved = "no states" if self.states is None else f"states {self.states.shape}"
        return f"final {self.final.shape}, {saved}, expect {list(self.expect)}"


def as_key(key: Any) -> Array:
    if getattr(key, "shape", None) == (2,) and key.dtype == np.uint32:
        key = jax.random.wrap_key_data(key)
    is_key = hasattr(key, "dtype") and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_key or key.shape:
        raise ValueError(f"`key` must be one random key, like `jax.random.key(0)`, got {key!r}")
    return key


def as_counts(ntraj: Any, chunk_size: Any, default: int) -> tuple[int, int]:
    """The number of trajectories, and how many of them to evolve at once."""
    ntraj = as_integer(ntraj, "ntraj", least=1)
    if chunk_size is None:
        return ntraj, -(-ntraj // -(-ntraj // default))
    return ntraj, min(as_integer(chunk_size, "chunk_size", least=1), ntraj)


def map_chunks(f: Callable[[Array], Any], key: Array, count: int, chunk_size: int) -> Any:
    """`f(keys)`, whose outputs have trajectories first, chunk by chunk.

    A trajectory's key follows from its number alone.
    """
    numbers = np.arange(-(-count // chunk_size) * chunk_size, dtype=np.uint32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.minimum(numbers, count - 1))
    outputs = lax.map(f, keys.reshape(-1, chunk_size))
    return jax.tree.map(lambda x: x.reshape(len(numbers), *x.shape[2:])[:count], outputs)


def standard_error(samples: Array) -> Array:
    """Of the mean over the first axis; for complex values, of its modulus. NaN for one sample."""
    deviations = samples - samples.mean(0, keepdims=True)
    variance = (deviations * deviations.conj()).real.sum(0) / (len(samples) - 1) / len(samples)
    # The square root has no derivative at zero, where all trajectories agree.
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
