"""The blocks of a hybrid run among the processes of `jax.distributed`, or in just this one."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from .._precision import complex_dtype, real_dtype
from .._programs import bounded_jit
from ..devices.balance import apportioned
from ..devices.meshes import AXIS, PARTS, mesh_of, on_parts
from ..devices.naming import Devices, are_local, as_device
from ..devices.resources import total_bytes

_BYTES_AT_A_TIME = 1 << 24

Pieces = dict[tuple[int, int], Any]


@functools.partial(bounded_jit, static=(0,))
def _dealt(mesh: Mesh, parcels: Array) -> Array:
    return on_parts(lambda x: lax.all_to_all(x, AXIS, 0, 0, tiled=True), mesh, PARTS, PARTS)(
        parcels
    )


class Hosts:
    """`mesh` has one CPU device of each process, or is None if there is only this one."""

    def __init__(self, devices: Devices) -> None:
        self.cpu, self.mesh, self.rank, self.count = as_device("cpu:0"), None, 0, 1
        if are_local(devices):
            return
        self.rank, self.count = jax.process_index(), jax.process_count()
        if (
            len({device.process_index for device in devices}) < self.count
            or self.count.bit_count() > 1
        ):
            raise ValueError(
                "`devices` must be this process's own, or include some of every process, and "
                f"then the number of processes must be a power of two. There are {self.count}"
            )
        self.mesh = mesh_of(tuple(jax.local_devices(p, "cpu")[0] for p in range(self.count)))

    @property
    def global_qubits(self) -> int:
        return self.count.bit_length() - 1

    def gathered(self, x: Any) -> np.ndarray:
        """Every process's, along a new first axis."""
        x = np.asarray(x, real_dtype())
        return x[None] if self.mesh is None else multihost_utils.process_allgather(x)

    def owners(self, speed: float, blocks: int, amplitudes: int) -> np.ndarray:
        """By the processes' speeds, within their memory. One not yet timed has the speed 0."""
        if self.mesh is None:
            return np.zeros(blocks, int)
        # Old and new pieces may be held at once.
        most = total_bytes(self.cpu) / (2 * amplitudes * complex_dtype().itemsize)
        speeds, limits = self.gathered([speed, most]).T
        counts = apportioned(speeds if speeds.all() else np.ones(self.count), blocks, limits)
        return np.repeat(np.arange(self.count), counts)

    def _split(self, own: np.ndarray) -> Array:
        assert self.mesh is not None
        shape, sharding = (self.count * len(own), *own.shape[1:]), NamedSharding(self.mesh, PARTS)
        parts = [jax.device_put(own, self.cpu)]
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    def move(
        self,
        pieces: Pieces,
        moves: list[tuple[Any, int, int]],
        blank: np.ndarray,
        release: Callable[[Any], Any] = lambda piece: piece,
    ) -> None:
        """Every process lists all the `moves`: a piece like `blank`, its owner, and its next."""
        routes = defaultdict(list)
        for key, source, goal in moves:
            if source != goal:
                routes[source, goal].append(key)
        longest = max(map(len, routes.values()), default=0)
        batch = max(1, min(_BYTES_AT_A_TIME // blank.nbytes, 1 << longest.bit_length()))
        for first in range(0, longest, batch):
            parcels = np.zeros((self.count, batch, len(blank)), blank.dtype)
            for other in range(self.count):
                for row, key in enumerate(routes[self.rank, other][first : first + batch]):
                    parcels[other, row] = release(pieces.pop(key))
            arrived = np.asarray(_dealt(self.mesh, self._split(parcels)).addressable_data(0))
            for other in range(self.count):
                keys = routes[other, self.rank][first : first + batch]
                pieces.update(zip(keys, map(np.copy, arrived[other]), strict=False))

    def assembled(self, blocks: Pieces, owners: np.ndarray, room: np.ndarray) -> Array:
        """The state, of which each process has an equal part. Blocks may lie in its `room`."""
        each = len(owners) // self.count
        moves = [((block, 0), owner, block // each) for block, owner in enumerate(owners)]
        own = room.reshape(each, -1)
        self.move(blocks, moves, np.zeros(own.shape[1], own.dtype))
        for row in range(each):
            own[row] = blocks.pop((self.rank * each + row, 0))
        return (
            jax.device_put(own.ravel(), self.cpu) if self.mesh is None else self._split(own.ravel())
        )
