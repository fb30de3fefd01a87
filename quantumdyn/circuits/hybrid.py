"""Unequal devices as a team: the size of the state's blocks, who takes them, who holds them."""

import dataclasses
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import make_single_device_sharding

from .._arrays import Numbers, as_integer, as_numbers
from .._precision import complex_dtype
from ..devices.balance import Worker, apportioned, share_out
from ..devices.naming import Devices, are_local, as_devices, name_of
from ..devices.resources import free_bytes, host_bytes
from ..errors import TooLargeError
from .hosts import Hosts

# A block is cut into at most 2^this pieces at once.
MOST_SWAPS = 4
_BLOCKS_A_DEVICE = 16
# Smaller blocks spend their time on being handed out, unless memory asks for them.
_LEAST_BLOCK_QUBITS = 10
# Its pieces, itself, the work space and the result.
BLOCKS_IN_USE = 5
_MOST_GLOBAL_QUBITS = 16
# An accelerator has this many blocks in hand, so that one travels while another is worked on.
BLOCKS_IN_FLIGHT = 2
# A GPU reads and writes page-locked memory directly, beside its work. XLA's pool of that holds
# 64 GB by default, and more would starve the host, so what is beyond this goes to ordinary memory.
_PINNED, _MOST_PINNED_BYTES = "pinned_host", 32e9


@dataclasses.dataclass(frozen=True)
class Hybrid:
    """As `devices` of `simulate`: share the state's blocks by each device's measured speed.

    What a GPU cannot keep goes to pinned memory, up to 32 GB or a quarter of the host's. With
    `"all"`, every process of `jax.distributed` must call `simulate` alike.

    Args:
        devices: By default all of JAX's on this host, and its CPU.
        memory: For each device, the bytes that it may use, or None for what is free.
        shares: For each device, a fixed share of the blocks in place of the measured one.
        block_qubits: The size of a block. By default there are about 16 for each device.

    Examples:
        >>> g = qd.circuits.gates
        >>> ghz = qd.circuits.Circuit(4, [g.h(0), g.cx([0, 1, 2], [1, 2, 3])])
        >>> blocks = qd.circuits.Hybrid(["cpu:0"], block_qubits=3)
        >>> print(f"{qd.fidelity(qd.circuits.simulate(ghz, devices=blocks).state, qd.ghz(4)):.4f}")
        1.0000
    """

    devices: Any = None
    _: dataclasses.KW_ONLY
    memory: Sequence[float | None] | None = None
    shares: Sequence[float] | None = None
    block_qubits: int | None = None


def has_own_memory(device: jax.Device) -> bool:
    return device.platform != "cpu"


def _in_flight(device: jax.Device) -> int:
    return BLOCKS_IN_FLIGHT if has_own_memory(device) else 1


def _is_pinned(piece: Numbers) -> bool:
    return isinstance(piece, Array) and piece.sharding.memory_kind == _PINNED


def moved_to(device: jax.Device, pieces: Numbers) -> Numbers:
    """A tree of pieces in the device's own memory. Those pinned for another go by NumPy."""
    pieces = jax.tree.map(
        lambda x: np.asarray(x) if _is_pinned(x) and x.device != device else x, pieces
    )
    own = make_single_device_sharding(device, memory_kind=device.default_memory().kind)
    return jax.device_put(pieces, own)


def _for_each(given: Any, name: str, devices: Devices) -> list[Any]:
    if np.ndim(given) != 1 or len(given) != len(devices):
        raise ValueError(
            f"`{name}` must list one for each of {len(devices)} devices, got {given!r}"
        )
    numbers = as_numbers([1 if x is None else x for x in given], name, real=True)
    if not ((numbers > 0) & np.isfinite(numbers)).all() or (name == "shares" and None in given):
        raise ValueError(f"`{name}` must be positive and finite, got {given!r}")
    return list(given)


def block_qubits(given: Any, qubits: int, allowed: range, devices: int, room: float) -> int:
    """`room` is the bytes of the device that has least."""
    least, most = max(allowed.start, qubits - _MOST_GLOBAL_QUBITS), allowed.stop - 1
    if least > most:
        raise ValueError(f"{qubits} qubits are too few to share among these processes")
    fitting = math.log2(room / (BLOCKS_IN_USE * complex_dtype().itemsize))
    if given is None:
        spread = qubits - (_BLOCKS_A_DEVICE * devices - 1).bit_length()
        given = max(least, int(min(max(spread, _LEAST_BLOCK_QUBITS), most, fitting)))
    if as_integer(given, "block_qubits", least=least, below=most + 1) > fitting:
        raise TooLargeError(
            f"a device has {room:.3g} bytes of `memory`, and working on a block of {given} "
            f"qubits takes {BLOCKS_IN_USE * complex_dtype().itemsize * 2**given:.3g}"
        )
    return int(given)


class Team:
    """A `Hybrid` for a state of so many qubits. It lasts for one call of `simulate`."""

    def __init__(self, hybrid: Hybrid, qubits: int, widest: int) -> None:
        devices = as_devices(hybrid.devices)
        if hybrid.devices is None and devices[0].platform != "cpu":
            devices += as_devices("cpu:0")
        memory = [None] * len(devices) if hybrid.memory is None else hybrid.memory
        limits = dict(zip(devices, _for_each(memory, "memory", devices), strict=True))
        self.shares = None
        if hybrid.shares is not None:
            self.shares = dict(
                zip(devices, _for_each(hybrid.shares, "shares", devices), strict=True)
            )
        self.hosts = Hosts(devices)
        self.room = {d: limit or _free(d) for d, limit in limits.items() if are_local((d,))}
        self.local_qubits = block_qubits(
            hybrid.block_qubits,
            qubits,
            range(widest, 1 + qubits - self.hosts.global_qubits),
            len(devices),
            self.hosts.gathered(min(room / _in_flight(d) for d, room in self.room.items())).min(),
        )
        self.blocks = 2 ** (qubits - self.local_qubits)
        self.held, self.most_held, self.done = (Counter[Any]() for _ in range(3))
        self.workers = {
            Worker(name_of(device), lambda _: None): device
            for device in self.room
            for _ in range(_in_flight(device))
        }
        self.pinned, self.most_pinned = 0, min(_MOST_PINNED_BYTES, host_bytes() / 4)
        self.holders: dict[int, jax.Device] = {}  # by the `id` of a piece that is held
        self.lock = threading.Lock()
        self.compiling = {device: threading.Lock() for device in self.room}
        self.prepared: set[Any] = set()

    def stats(self) -> dict[str, Any]:
        total = self.done.total()
        return {
            "shares": tuple((name_of(d), self.done[d] / total) for d in self.room),
            "held": tuple((name_of(d), self.most_held[d]) for d in self.room),
        }

    def keep(self, pieces: list[Numbers], device: Any) -> list[Any]:
        """On the device while it has room, and otherwise in the host's memory."""
        size = sum(piece.nbytes for piece in pieces)
        with self.lock:
            in_use = _in_flight(device) * BLOCKS_IN_USE
            fits = self.held[device] + (1 + in_use) * size <= self.room[device]
            self.held[device] += fits * size
            self.most_held[device] = max(self.most_held[device], self.held[device])
            pins = not fits and has_own_memory(device) and self.pinned + size <= self.most_pinned
            self.pinned += pins * size
        if pins:
            pinned = jax.device_put(
                pieces, make_single_device_sharding(device, memory_kind=_PINNED)
            )
            return jax.block_until_ready(pinned)
        if not fits:
            return jax.device_get(pieces)
        self.holders.update({id(piece): device for piece in pieces})
        return pieces

    def release(self, piece: Numbers) -> Numbers:
        with self.lock:
            if id(piece) in self.holders:
                self.held[self.holders.pop(id(piece))] -= piece.nbytes
            elif _is_pinned(piece):
                self.pinned -= piece.nbytes
        return piece

    def owners(self) -> np.ndarray:
        """The process of each block in the next stage."""
        if self.shares is None:
            times = [w.seconds_a_block for w in self.workers if w.seconds_a_block]
            speed = sum(1 / seconds for seconds in times)
        else:
            speed = sum(self.shares[device] for device in self.room)
        return self.hosts.owners(speed, self.blocks, 2**self.local_qubits)

    def work_through(
        self, blocks: list[int], process: Callable[[int, Any], None], prepare: Callable[[Any], None]
    ) -> None:
        """`process` each block on some device, which is first `prepare`d."""

        def run(device: Any, taken: list[int]) -> None:
            for block in taken:
                process(block, device)
            with self.lock:
                self.done[device] += len(taken)

        def run_own(device: Any, own: np.ndarray, _: Any) -> None:
            run(device, own.tolist())

        if self.shares is None:
            for worker, device in self.workers.items():
                worker.run, worker.prepare = partial(run, device), partial(prepare, device)
            workers = list(self.workers)
        else:
            counts = apportioned([self.shares[device] for device in self.room], len(blocks))
            parts = zip(self.room, np.split(np.array(blocks, int), np.cumsum(counts)), strict=False)
            # Each has one turn, in which it does all its own.
            workers = [
                Worker(name_of(d), partial(run_own, d, some))
                for d, own in parts
                for some in np.array_split(own, _in_flight(d))
            ]
            blocks = list(range(len(workers)))
        for _ in share_out(blocks, workers):
            pass


def _free(device: Any) -> float:
    return math.inf if device.platform == "cpu" else 0.9 * free_bytes(device)
