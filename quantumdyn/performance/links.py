"""Measure the links to a device and between devices."""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from ..circuits.kernels import exchanged
from ..devices.meshes import AXIS, PARTS, mesh_of, on_parts
from ..devices.naming import Devices, are_local
from .machine import Link
from .timer import stopwatch

_SMALL, _LARGE, _SWAPS = 1 << 10, 1 << 25, 8


def _median(f: Callable[..., Any], *arguments: Any) -> float:
    return statistics.median([stopwatch(f, *arguments)[0] for _ in range(4)][1:])


def _fitted(small: float, large: float) -> Link:
    return Link(float(small), (_LARGE - _SMALL) / max(float(large - small), 1e-9))


def transfer(device: Any) -> Link:
    def seconds(size: int) -> float:
        # Out of line, so that even a CPU must copy it.
        return _median(jax.device_put, np.ones(size // 4 + 1, np.float32)[1:], device)

    return _fitted(seconds(_SMALL), seconds(_LARGE))


def between(devices: Devices) -> Link:
    """From swapping half of each device's part of a state, as a circuit does."""
    mesh = mesh_of(devices[: len(devices) // 2 * 2])

    def swaps(x: Array, count: Array) -> Array:
        return lax.fori_loop(0, count, lambda _, x: exchanged(x, 0, lax.axis_index(AXIS), AXIS), x)

    run = jax.jit(on_parts(swaps, mesh, (PARTS, jax.P()), PARTS))

    def seconds(size: int) -> float:
        if not any(are_local((device,)) for device in mesh.devices):
            return 0.0
        make = jax.jit(
            lambda: jnp.ones(mesh.size * size // 2, np.float32),
            out_shardings=NamedSharding(mesh, PARTS),
        )
        one, more = (_median(run, make(), count) for count in (1, 1 + _SWAPS))
        return max(more - one, more / (2 * _SWAPS)) / _SWAPS

    times = np.array([seconds(_SMALL), seconds(_LARGE)], np.float32)
    return _fitted(*(times if are_local(devices) else multihost_utils.process_allgather(times)[0]))
