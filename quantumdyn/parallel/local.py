"""Run the points of a sweep on this host's devices."""

import contextlib
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import numpy as np

from ..devices.balance import Backlog, Worker, share_out
from ..devices.naming import Devices, name_of
from ..devices.resources import even_chunk, free_bytes, usable_cores
from .axes import Axes
from .chunks import (
    CPU_CHUNK_BYTES,
    SHARE_OF_FREE_MEMORY,
    Finished,
    Pace,
    Sizing,
    padded,
    points_that_fill,
)
from .program import Program

# Enough chunks that the last ones hardly matter, but none so small that a device idles within it.
_CHUNKS_FOR_BALANCE = 16

_one_at_a_time = threading.Lock()


class Share(NamedTuple):
    """A device, the threads that give it chunks, and the most points in one of those."""

    device: Any
    threads: int
    chunk_size: int


def shares_of(
    program: Program, points: int, devices: Devices, chunk_size: int | None, *, whole: bool = True
) -> list[Share]:
    """How each device works on up to this many points, within its memory.

    `whole` says that one chunk may hold them all, which in a job it may not.
    """
    # Programs that span devices would wait for each other's exchanges.
    cores = 1 if program.places_itself else usable_cores()
    # The native engine spreads a chunk over the cores itself, and more evenly than threads here do.
    if whole and program.solves_natively and points * program.bytes_per_point <= CPU_CHUNK_BYTES:
        cores = 1
    free = [(device, free_bytes(device)) for device in devices]
    return sized_shares(program.bytes_per_point, points, free, cores, chunk_size)


def sized_shares(
    needed: int, points: int, free: list[tuple[Any, Any]], cores: int, chunk_size: int | None
) -> list[Share]:
    """`shares_of`, for points of `needed` bytes, and anything with a `platform` as a device."""
    cpus, limits = sum(device.platform == "cpu" for device, _ in free), []
    for device, room in free:
        memory, threads = int(SHARE_OF_FREE_MEMORY * room), 1
        if device.platform == "cpu":
            memory //= cpus
            threads = max(1, min(cores // cpus, memory // needed))
            memory = min(memory // threads, CPU_CHUNK_BYTES)
        limits.append(Share(device, threads, memory // needed))
    if chunk_size is not None:
        return [share._replace(chunk_size=min(chunk_size, points)) for share in limits]
    # Even if not one point seems to fit anywhere, the estimate may be wrong.
    limits = [s for s in limits if s.chunk_size or s.device.platform == "cpu"] or limits[:1]
    gpus = sum(share.device.platform != "cpu" for share in limits)

    def sized(share: Share) -> Share:
        largest, platform = share.chunk_size, share.device.platform
        # A CPU's many threads do not cut up the chunks of a GPU beside it.
        workers = sum(share.threads for share in limits) if platform == "cpu" else gpus
        if len(limits) > 1:
            balanced = points // (_CHUNKS_FOR_BALANCE * workers)
            largest = min(largest, max(points_that_fill(platform, needed), balanced))
        return share._replace(chunk_size=even_chunk(points, max(largest, 1), workers))

    return list(map(sized, limits))


def in_turn(needs_the_device: bool) -> contextlib.AbstractContextManager[Any]:
    """For chunks that cannot run side by side in one process.

    A batch of factorisations holds one of XLA's threads and waits for the others.
    """
    return _one_at_a_time if needs_the_device else contextlib.nullcontext()


class Compiled(NamedTuple):
    run: Callable[..., Any]
    runs_alone: bool
    seconds: float  # that compiling took

    def timed(
        self, chunk: Any, count: int, is_unwanted: Callable[[], bool]
    ) -> tuple[list[np.ndarray], float] | None:
        """The outputs of the first `count` points, and the time. None if stopped while waiting."""
        with in_turn(self.runs_alone):
            if self.runs_alone and is_unwanted():
                return None
            start = time.perf_counter()
            leaves = [np.asarray(x)[:count] for x in jax.tree.leaves(self.run(chunk))]
            return leaves, time.perf_counter() - start


class _Executable:
    """A program on one device, compiled for each size by the first of its threads to need it."""

    def __init__(self, program: Program, grid: Axes, device: jax.Device) -> None:
        self._program, self._grid, self._device = program, grid, device
        self._lock = threading.Lock()
        self._compiled: dict[int, Compiled] = {}

    def chunk(self, numbers: np.ndarray, size: int) -> Any:
        return self._program.placed(self._grid.points(padded(numbers, size)), self._device)

    def compiled(self, size: int) -> Compiled:
        with contextlib.nullcontext() if size in self._compiled else self._lock:
            if size not in self._compiled:
                start, example = time.perf_counter(), self.chunk(np.zeros(1, int), size)
                run, factorises = self._program.compiled(example, self._device)
                self._compiled[size] = Compiled(run, factorises, time.perf_counter() - start)
        return self._compiled[size]


class _Thread:
    """A `worker` that computes one chunk at a time, at its own pace."""

    def __init__(
        self,
        name: str,
        executable: _Executable,
        pace: Pace,
        points_left: Callable[[], int],
        stop: Callable[[], bool],
    ) -> None:
        self._executable, self._pace = executable, pace
        self._points_left, self._stop = points_left, stop
        self.worker = Worker(name, self.run, pace.size, lambda: executable.compiled(pace.size))

    def run(self, numbers: np.ndarray) -> Finished | None:
        pace = self._pace
        compiled = self._executable.compiled(pace.size)
        chunk = self._executable.chunk(numbers, pace.size)
        if (outcome := compiled.timed(chunk, len(numbers), self._stop)) is None:
            return None
        leaves, seconds = outcome
        pace.record(seconds, compiled.seconds, self._points_left())
        self.worker.appetite = pace.size
        return Finished(self.worker.name, numbers, leaves, seconds)


def run_locally(
    program: Program,
    grid: Axes,
    backlog: Backlog,
    shares: list[Share],
    sizing: Sizing | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> Generator[Finished, None, None]:
    """The chunks as they finish. After `stop()`, only those under way are still to come."""
    count, workers = sum(share.threads for share in shares), []

    def points_left() -> int:
        return len(backlog) // count

    for device, threads, size in shares:
        executable = _Executable(program, grid, device)
        left = points_left if device.platform == "cpu" else backlog.__len__
        for _ in range(threads):
            pace = sizing.pace(device.platform, size) if sizing else Pace(size, size)
            workers.append(_Thread(name_of(device), executable, pace, left, stop).worker)
    if len(shares) == 1:
        # Now, so that compiling does not count as a run long enough for a progress bar.
        workers[0].prepare()
    if sizing is None and len(workers) == 1 and len(backlog) <= workers[0].appetite:
        # Starting a thread would take as long as a small sweep.
        return (worker.run(backlog.take(worker.appetite)) for worker in workers)
    return (chunk for _, _, chunk in share_out(backlog, workers, stop) if chunk is not None)
