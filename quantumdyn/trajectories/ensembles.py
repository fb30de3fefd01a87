"""What the solvers of random trajectories share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from .._arrays import as_integer, is_traced, namespace
from .._programs import bounded_jit
from ..devices.balance import Backlog, Worker, share_out
from ..devices.naming import name_of
from ..devices.resources import even_chunk
from ..linalg.either import safe_sqrt
from ..measures.arguments import Held
from ..solvers.by_name import ByName
from ..solvers.result import Outcome, saved
from .draws import keys_of


class Ensemble(Outcome):
    """Random trajectories and their means."""

    times: Array
    expect: dict[Any, Array] = eqx.field(converter=ByName)
    stderr: dict[Any, Array] = eqx.field(converter=ByName)
    samples: dict[Any, Array] = eqx.field(converter=ByName)
    states: Array | None
    final: Array
    error: Array
    status: Array
    tol: Array

    def _held(self, name: str) -> Held:
        states, leading = saved(self.states, name), self.times.ndim + 1
        times = self.times if is_traced(self.times) else np.asarray(self.times)
        return Held(states, leading, states.ndim == leading + 2, self._dims, times[..., None, :])

    @property
    def _contents(self) -> str:
        states = "no states" if self.states is None else f"states {self.states.shape}"
        return f"final {self.final.shape}, {states}, expect {list(self.expect)}"


def as_counts(ntraj: Any, chunk_size: Any, default: int, workers: int = 1) -> tuple[int, int]:
    """The number of trajectories, and how many of them to evolve at once."""
    ntraj = as_integer(ntraj, "ntraj", least=1)
    if chunk_size is None:
        return ntraj, even_chunk(ntraj, default, workers)
    return ntraj, min(as_integer(chunk_size, "chunk_size", least=1), ntraj)


@functools.partial(bounded_jit, static=(1, 2))
def chunked_keys(seed: Array, count: int, chunk_size: int) -> Array:
    """`(chunks, chunk_size)` keys. A trajectory's follows from its number alone."""
    numbers = np.arange(-(-count // chunk_size) * chunk_size, dtype=np.uint32)
    keys = keys_of(seed, np.minimum(numbers, count - 1))
    return keys.reshape(-1, chunk_size)


def unchunked(outputs: Any, count: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:])[:count], outputs)


def in_threads(
    f: Callable[[Array], tuple[Any, Any]], keys: Array, workers: Sequence[tuple[jax.Device, int]]
) -> tuple[Any, Any]:
    """`f` of chunks of the `keys`, on `workers` that are each a device and the size of its chunks.

    `f` maps `(chunks, size)` keys to each trajectory's outputs and each chunk's totals. Here the
    former come back as one chunk.
    """

    def run(device: jax.Device, size: int, numbers: np.ndarray) -> Any:
        with jax.default_device(device):
            filled = np.pad(numbers, (0, size - len(numbers)), mode="edge")
            singles, totals = jax.device_get(f(keys[filled[None]]))
        return jax.tree.map(lambda x: x[0, : len(numbers)], singles), totals

    threads = [Worker(name_of(d), functools.partial(run, d, size), size) for d, size in workers]
    finished = share_out(Backlog([range(len(keys))]), threads)
    parts = [outputs for _, _, outputs in sorted(finished, key=lambda x: x[1][0])]
    singles, totals = jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
    return jax.tree.map(lambda x: x[None], singles), totals


def mean_readings(readings: Array) -> Array:
    """The highest mean that the watch's `(ntraj, looks, gauges)` readings show beyond doubt.

    One trajectory in a hundred at the top of a ladder may be chance. So the mean at each look is
    lowered by two standard errors, and the mean over all looks counts as it is.
    """
    mean = readings.mean(0)
    assured = mean - 2 * readings.std(0) / len(readings) ** 0.5
    return namespace(readings).maximum(assured.max(0), mean.mean(0))


def standard_error(samples: Array) -> Array:
    """Of the mean over the first axis; for complex values, of its modulus. NaN for one sample."""
    deviations = samples - samples.mean(0, keepdims=True)
    variance = (deviations * deviations.conj()).real.sum(0) / (len(samples) - 1) / len(samples)
    return safe_sqrt(variance)  # which is zero where all trajectories agree
