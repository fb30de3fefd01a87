"""A sweep that every process of a `jax.distributed` run calls alike."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..devices.naming import Devices
from .axes import Axes
from .program import Program


def points_by_process(program: Program, grid: Axes, devices: Devices) -> list[np.ndarray]:
    """Dealt out like cards, one to each device, so that costly regions are shared."""
    owners = np.array([device.process_index for device in devices])
    if set(owners) != set(range(jax.process_count())):
        raise ValueError("`devices` must be this process's own, or include some of every process")
    digest = np.frombuffer(bytes.fromhex(grid.digest() + program.digest()), np.uint8)
    if not (multihost_utils.process_allgather(digest) == digest).all():
        raise ValueError(
            "`axes`, `fn` and all that it reads must be the same in every process. Seed any "
            "random numbers alike"
        )
    owner = np.resize(owners, grid.size)
    return [np.flatnonzero(owner == process) for process in range(jax.process_count())]


def exchanged(own: list[np.ndarray], points: list[np.ndarray]) -> list[Any]:
    """Every process's outputs, in the order of the grid."""
    longest, order = max(map(len, points)), np.argsort(np.concatenate(points))

    def whole(x: np.ndarray) -> np.ndarray:
        rows = np.pad(x, [(0, longest - len(x))] + [(0, 0)] * (x.ndim - 1))
        parts = zip(multihost_utils.process_allgather(rows), points, strict=True)
        return np.concatenate([part[: len(numbers)] for part, numbers in parts])[order]

    return list(map(whole, own))
