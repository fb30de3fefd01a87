"""Run the blocks of a sweep on this host's devices."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..devices.balance import Worker, share_out
from ..devices.naming import Devices, name_of
from ..devices.resources import even_chunk, free_bytes, usable_cores
from .axes import Axes
from .program import Program

# A CPU gains nothing from larger chunks, and smaller ones keep its cores and the bar moving.
CPU_CHUNK_BYTES = 16 << 20
_SHARE_OF_FREE_MEMORY = 0.25
# Enough chunks that the last ones hardly matter, but none so small that a device idles within it.
_CHUNKS_FOR_BALANCE = 16
_LEAST_BYTES = {"cpu": 1 << 18}
_LEAST_BYTES_ELSEWHERE = 64 << 20

_factorising = threading.Lock()

# Who did a block of the flattened grid, and the leaves of its values and its status.
Finished = tuple[str, range, list[np.ndarray]]


class Share(NamedTuple):
    device: Any
    threads: int
    chunk_size: int


def shares_of(
    program: Program, points: int, devices: Devices, chunk_size: int | None
) -> list[Share]:
    """How each device works on up to this many points, within its memory."""
    # Programs that span devices would wait for each other's exchanges.
    cores = 1 if program.places_itself else usable_cores()
    # The native engine spreads a chunk over the cores itself, and more evenly than threads here do.
    if program.solves_natively and points * program.bytes_per_point <= CPU_CHUNK_BYTES:
        cores = 1
    free = [(device, free_bytes(device)) for device in devices]
    return sized_shares(program.bytes_per_point, points, free, cores, chunk_size)


def sized_shares(
    needed: int, points: int, free: list[tuple[Any, Any]], cores: int, chunk_size: int | None
) -> list[Share]:
    """`shares_of`, for points of `needed` bytes, and anything with a `platform` as a device."""
    cpus, limits = sum(device.platform == "cpu" for device, _ in free), []
    for device, room in free:
        memory, threads = int(_SHARE_OF_FREE_MEMORY * room), 1
        if device.platform == "cpu":
            memory //= cpus
            threads = max(1, min(cores // cpus, memory // needed))
            memory = min(memory // threads, CPU_CHUNK_BYTES)
        limits.append(Share(device, threads, memory // needed))
    if chunk_size is not None:
        return [share._replace(chunk_size=min(chunk_size, points)) for share in limits]
    # Even if not one point seems to fit anywhere, the estimate may be wrong.
    limits = [s for s in limits if s.chunk_size or s.device.platform == "cpu"] or limits[:1]
    workers = sum(share.threads for share in limits)

    def sized(share: Share) -> Share:
        largest = share.chunk_size
        if len(limits) > 1:
            least = _LEAST_BYTES.get(share.device.platform, _LEAST_BYTES_ELSEWHERE) // needed
            largest = min(largest, max(least, points // (_CHUNKS_FOR_BALANCE * workers)))
        return share._replace(chunk_size=even_chunk(points, max(largest, 1), workers))

    return list(map(sized, limits))


def blocks_of(points: int, size: int) -> list[range]:
    return [range(start, min(start + size, points)) for start in range(0, points, size)]


def padded(numbers: np.ndarray, size: int) -> np.ndarray:
    """With the last point repeated, so that every chunk has the compiled shape."""
    return np.pad(numbers, (0, size - len(numbers)), mode="edge")


def in_turn(factorises: bool) -> contextlib.AbstractContextManager[Any]:
    """A batch of factorisations holds one of XLA's threads and waits for the others."""
    return _factorising if factorises else contextlib.nullcontext()


class _Executable:
    """A program on one device, compiled by the first of its threads to need it."""

    def __init__(self, program: Program, grid: Axes, share: Share) -> None:
        self._program, self._grid, self._share = program, grid, share
        self._lock = threading.Lock()
        self._compiled: tuple[Callable[..., Any], bool] | None = None

    def _chunk(self, numbers: np.ndarray) -> Any:
        points = self._grid.points(padded(numbers, self._share.chunk_size))
        return self._program.placed(points, self._share.device)

    def prepare(self) -> tuple[Callable[..., Any], bool]:
        with self._lock:
            if self._compiled is None:
                example = self._chunk(np.zeros(1, int))
                self._compiled = self._program.compiled(example, self._share.device)
        return self._compiled

    def __call__(self, blocks: list[range]) -> list[np.ndarray]:
        (compiled, factorises), size = self.prepare(), self._share.chunk_size
        numbers, parts = np.concatenate([np.arange(b.start, b.stop) for b in blocks]), []
        for start in range(0, len(numbers), size):
            own = numbers[start : start + size]
            with in_turn(factorises):
                outputs = jax.tree.leaves(compiled(self._chunk(own)))
                parts.append([np.asarray(x)[: len(own)] for x in outputs])
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))


def run_locally(
    program: Program,
    grid: Axes,
    blocks: Iterable[range],
    shares: list[Share],
    stop: Callable[[], bool] = lambda: False,
) -> Generator[Finished, None, None]:
    blocks, workers = list(blocks), []
    longest = max(map(len, blocks), default=1)
    for share in shares:
        run, appetite = _Executable(program, grid, share), max(share.chunk_size // longest, 1)
        name = name_of(share.device)
        workers += [Worker(name, run, appetite, run.prepare) for _ in range(share.threads)]
    if len(shares) == 1:
        # Now, so that compiling does not count as a run long enough for a progress bar.
        workers[0].prepare()
    if len(workers) == len(blocks) == 1:
        # Starting a thread would take as long as a small sweep.
        return _by_block((w, blocks, w.run(blocks)) for w in workers if not stop())
    return _by_block(share_out(blocks, workers, stop))


def _by_block(shared: Iterable[tuple[Worker, list[range], Any]]) -> Generator[Finished, None, None]:
    for worker, taken, outputs in shared:
        start = 0
        for block in taken:
            yield worker.name, block, [x[start : start + len(block)] for x in outputs]
            start += len(block)
