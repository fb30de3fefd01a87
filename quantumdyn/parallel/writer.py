"""Compute a job's blocks, as the variables of its store."""

import contextlib
import dataclasses
import datetime
import functools
import math
import platform
import shutil
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._precision import get_precision
from .._progress import progress_bar
from .._reports import versions
from ..devices.naming import Devices, describe
from ..devices.resources import even_chunk
from ..errors import TooLargeError
from ..solvers.result import Result
from .axes import Axes
from .callbacks import calls_back, digest_of_readings
from .datasets import Dataset, named_nodes
from .local import CPU_CHUNK_BYTES, Finished, run_locally, shares_of
from .program import Program
from .remote import run_remotely
from .store import Store, box_within

# The number of blocks to aim for. A kill then loses under 1% of the work.
_BLOCKS = 128
_LARGEST_BLOCK_BYTES = 16 << 20
# Each is a file for every variable, and a file system has room for only so many.
_MOST_BLOCKS = 10**7


@dataclasses.dataclass
class Writer:
    """A job's program, with where and how one run computes it."""

    program: Program
    grid: Axes
    devices: Devices
    executor: Executor | None
    chunk_size: int | None
    progress: bool | None
    stop: Callable[[], bool]
    _times: dict[str, np.ndarray | None] = dataclasses.field(default_factory=dict)

    def _dataset(self, leaves: list[np.ndarray]) -> Dataset:
        values, status = self.program.unflattened(leaves)
        return Dataset(self.grid.groups, self.grid.coords, values, status, self._shared_times)

    def _shared_times(self, prefix: str, result: Result) -> np.ndarray | None:
        """They are shared if no axis reaches them, which `vmap` can tell."""

        def times(point: dict[str, jax.Array]) -> jax.Array:
            return dict(named_nodes(self.program.traced(point)[0]))[prefix].times

        if prefix not in self._times:
            self._times[prefix] = None
            if result.status.ndim == len(self.grid.shape):
                with contextlib.suppress(ValueError):
                    shared = jax.jit(jax.vmap(times, out_axes=None))
                    self._times[prefix] = np.asarray(shared(self.grid.points(np.zeros(1, int))))
        return self._times[prefix]

    @functools.cached_property
    def layout(self) -> Dataset:
        """The whole dataset, with blanks that take no memory."""
        types, shape = self.program.leaf_types, self.grid.shape
        return self._dataset(
            [np.broadcast_to(np.zeros((), t.dtype), shape + t.shape) for t in types]
        )

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        return {
            "precision": get_precision(),
            "grid": self.grid.digest(),
            "variables": list(self.layout.variables),
            "program": self.program.digest(),
        }

    @functools.cached_property
    def readings(self) -> str | None:
        """A digest of what the job reads through callbacks, or None if that is not known."""
        if not calls_back(self.program):
            return ""
        return digest_of_readings(self.program, self.grid, self.stop)

    def box(self, path: Path, block_size: int | None) -> tuple[int, ...]:
        """The shape of a block in a new store, which must have a chance of fitting its disk."""
        points, each = self.grid.size, self.program.output_bytes
        if points * each > (disk := shutil.disk_usage(path.parent).total) > 0:
            raise TooLargeError(
                f"the values of this job's {points:,} points need {points * each / 1e9:.3g} GB, "
                f"and the disk of {path.parent} holds {disk / 1e9:.3g} GB. Use fewer points, or "
                "return less from each"
            )
        usual = min(-(-points // _BLOCKS), _LARGEST_BLOCK_BYTES // each)
        box = box_within(self.grid.shape, block_size or usual)
        if (blocks := points // math.prod(box)) > _MOST_BLOCKS:
            raise TooLargeError(
                f"this job has {blocks:,} blocks, each with files of its own. Use fewer points, "
                "or a larger `block_size`"
            )
        return box

    def create(self, path: Path, box: tuple[int, ...], runs: Sequence[Any] = ()) -> None:
        record = {
            "axes": self.grid.groups,
            "identity": self.identity,
            "readings": self.readings,
            "versions": versions("zarr"),
            "runs": runs,
        }
        Store.create(path, self.layout, box, record)

    def provenance(self) -> dict[str, Any]:
        executor = self.executor
        return {
            "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "host": platform.node(),
            "precision": get_precision(),
            "devices": [type(executor).__name__] if executor else list(map(describe, self.devices)),
            "versions": versions("zarr"),
        }

    def computed(
        self, store: Store, blocks: list[range], done: int
    ) -> Generator[tuple[range, Dataset], None, None]:
        """These blocks as they finish, until `stop()`. The bar starts at `done` points."""
        bar = progress_bar(self.grid.size, "point", self.progress, done)
        with bar, contextlib.closing(self._started(store, blocks)) as finished:
            for _, block, leaves in finished:
                shape = store.shape_of(block)
                yield block, self._dataset([x.reshape(shape + x.shape[1:]) for x in leaves])
                bar.update(len(block))

    def _started(self, store: Store, blocks: list[range]) -> Generator[Finished, None, None]:
        # Not by the blocks that are left, so that a resumed run compiles the same program.
        program, grid, longest = self.program, self.grid, math.prod(store.box)
        if self.executor is not None:
            largest = self.chunk_size or max(CPU_CHUNK_BYTES // program.bytes_per_point, 1)
            size = even_chunk(longest, largest, 1)
            return run_remotely(program, grid, blocks, size, self.executor, self.stop)
        shares = shares_of(program, grid.size, self.devices, self.chunk_size)
        shares = [s._replace(chunk_size=even_chunk(longest, s.chunk_size, 1)) for s in shares]
        return run_locally(program, grid, blocks, shares, self.stop)
