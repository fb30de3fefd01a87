"""Compute a job's blocks, as the variables of its store."""

import contextlib
import dataclasses
import datetime
import functools
import math
import platform
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._precision import get_precision
from .._progress import progress_bar
from .._reports import versions
from ..devices.balance import Backlog
from ..devices.naming import Devices, default_device, describe
from ..engines.choice import may_be_native
from ..errors import TooLargeError
from ..solvers.result import Result
from .axes import Axes
from .callbacks import calls_back, digest_of_readings
from .chunks import Finished, Sizing
from .datasets import Dataset, named_nodes
from .local import run_locally, shares_of
from .pools import Pool
from .program import Program
from .remote import run_remotely
from .store import Store, box_within
from .unfinished import Assembly

# The number of blocks to aim for.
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
    pool: Pool | None
    block_size: int | None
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

    @property
    def traced_for(self) -> str:
        """What decides the program besides the job itself and the versions."""
        engine = "with" if may_be_native() else "without"
        return f"a {default_device().platform.upper()} {engine} the native engine"

    def box(self, path: Path) -> tuple[int, ...]:
        """The shape of a block in a new store, which must have a chance of fitting its disk."""
        points, each = self.grid.size, self.program.output_bytes
        if points * each > (disk := shutil.disk_usage(path.parent).total) > 0:
            raise TooLargeError(
                f"the values of this job's {points:,} points need {points * each / 1e9:.3g} GB, "
                f"and the disk of {path.parent} holds {disk / 1e9:.3g} GB. Use fewer points, or "
                "return less from each"
            )
        usual = min(-(-points // _BLOCKS), _LARGEST_BLOCK_BYTES // each)
        box = box_within(self.grid.shape, self.block_size or usual)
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
            "traced_for": self.traced_for,
            "versions": versions("zarr"),
            "runs": runs,
        }
        Store.create(path, self.layout, box, record)

    def provenance(self) -> dict[str, Any]:
        return {
            "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "host": platform.node(),
            "precision": get_precision(),
            "devices": [self.pool.name] if self.pool else list(map(describe, self.devices)),
            "versions": versions("zarr"),
        }

    def computed(
        self, store: Store, blocks: list[range], done: int, *, resumable: bool = True
    ) -> Generator[tuple[range, Dataset], None, None]:
        """These blocks as they finish, until `stop()`. The bar starts at `done` points.

        If it is `resumable`, the points of blocks that are not whole are kept for the next run.
        """
        assembly = Assembly(store, blocks, keeps=resumable)
        backlog = Backlog(assembly.missing())

        def whole_blocks() -> Iterator[tuple[range, Dataset]]:
            for block, leaves in assembly.whole_blocks():
                shape = store.shape_of(block)
                yield block, self._dataset([x.reshape(shape + x.shape[1:]) for x in leaves])

        yield from whole_blocks()
        done += sum(map(len, blocks)) - len(backlog)
        bar = progress_bar(self.grid.size, "point", self.progress, done)
        with bar, contextlib.closing(self._started(store, backlog)) as finished:
            try:
                for chunk in finished:
                    assembly.add(chunk)
                    yield from whole_blocks()
                    bar.update(len(chunk.numbers))
            except (Exception, KeyboardInterrupt):
                # Such as the loss of a cluster. The error matters more than a failure here.
                with contextlib.suppress(OSError):
                    assembly.keep()
                raise
        assembly.keep()

    def _started(self, store: Store, backlog: Backlog) -> Generator[Finished, None, None]:
        # Not by the points that are left, so that a resumed run compiles the same programs.
        program, grid = self.program, self.grid
        sizing = Sizing(
            program.bytes_per_point,
            math.prod(store.box),
            self.chunk_size and min(self.chunk_size, grid.size),
            by_the_clock=True,
            may_join=self.block_size is None,
        )
        if self.pool is not None:
            return run_remotely(program, grid, backlog, sizing, self.pool, self.stop)
        shares = shares_of(program, grid.size, self.devices, self.chunk_size, whole=False)
        return run_locally(program, grid, backlog, shares, sizing, self.stop)
