"""A sweep whose results go to disk as they finish, and that can be resumed."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from .._arrays import as_integer, is_traced
from ..devices.naming import are_local
from ..devices.resources import host_bytes
from ..errors import TooLargeError, warn_inaccurate
from .axes import Axes
from .disk import sole_writer
from .pools import as_pool
from .program import swept_program
from .resuming import resume
from .stopping import stopping_on_signals
from .store import Store
from .summary import JobSummary, summarise
from .sweep import workplace
from .writer import Writer

if TYPE_CHECKING:
    import xarray


class Job:
    """A sweep to be stored in Zarr. `quantumdyn run` runs the one that a Python file defines.

    Each variable of a block is one Zarr chunk, which ends in a CRC-32C checksum. `status/digests`
    holds a digest of each block's values and place, and a block's `status` is written last. Until
    then its finished points wait in `status/unfinished`, which readers ignore.

    The store's attribute `quantumdyn` is JSON text, with these keys:

    - `format_version`: 2.
    - `status`, `axes`: the name of the status variable, and the names along each axis.
    - `shape`, `block`: the shapes of the grid and of a block.
    - `identity`: the precision, the variables, and digests of the grid and the program.
    - `readings`: a digest of what callbacks returned; empty if there are none, null if unknown.
    - `arrays`, `coordinates`, `checksum`: checksums of the arrays' metadata, of the coordinates,
        and of this record.
    - `versions`, `traced_for`: the releases, the kind of device and the engine that made it.
    - `runs`: each run's start, host, precision, devices and versions.

    Args:
        fn: Takes one keyword argument for each name, as for `sweep`.
        axes: Values for each name, as for `sweep`.
        block_size: The most points that are stored together, and that a worker computes at once.
            By default a block has 1/128 of them, or 16 MB of values if that is fewer.

    Examples:
        >>> job = qd.Job(lambda detuning: 1 / (1 + detuning**2), {"detuning": [-1.0, 0.0, 1.0]})
        >>> job.run("contrast.zarr").done  # a second run would do only what is missing
        3
        >>> print(qd.Job.load("contrast.zarr")["value"].values)
        [0.5 1.  0.5]
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        axes: Mapping[str | tuple[str, ...], Any],
        *,
        block_size: int | None = None,
    ) -> None:
        self._fn, self._axes, self._grid = fn, axes, Axes(axes)
        self._block_size = None
        if block_size is not None:
            self._block_size = as_integer(block_size, "block_size", least=1)

    def __repr__(self) -> str:
        sizes = zip(self._grid.groups, self._grid.shape, strict=True)
        axes = ", ".join(f"{group[0]}: {size}" for group, size in sizes)
        return f"Job({getattr(self._fn, '__name__', type(self._fn).__name__)}; {axes})"

    def run(
        self,
        out: str | os.PathLike[str],
        *,
        chunk_size: int | None = None,
        devices: Any = None,
        executor: Any = None,
        progress: bool | None = None,
        stop: Callable[[], bool] = lambda: False,
    ) -> JobSummary:
        """Compute the points that the store `out` still lacks, creating it if need be.

        Damaged blocks are computed again. A store of another job, or one that is being written, is
        refused with a `ValueError`. Ctrl-C, SIGTERM and SIGUSR1 take effect once the chunks under
        way have finished, and every finished point is on disk. A signal with a handler of your own
        goes to that handler instead.

        Args:
            out: The path of the Zarr store.
            chunk_size: The most points to compute at once. By default, as many as fit the memory
                and take up to ten seconds.
            devices: As for `sweep`.
            executor: As for `sweep`.
            progress: As for `sweep`.
            stop: Once `stop()` is true, the run ends after the chunks under way.
        """
        path, grid = Path(out).resolve(), self._grid
        if is_traced((grid.coords, jnp.zeros(()))):
            raise ValueError("a job runs outside `jit`, `vmap` and `grad`")
        chunk_size = None if chunk_size is None else as_integer(chunk_size, "chunk_size", least=1)
        with sole_writer(path):
            program = swept_program(self._fn, grid)
            chosen = workplace(program, devices, executor)
            if not are_local(chosen):
                raise ValueError("a job has one writer, so it reaches other hosts by `executor`")
            pool = None if executor is None else as_pool(executor)
            with stopping_on_signals(as_a_command=False) as is_signalled:
                sizes = self._block_size, chunk_size
                writer = Writer(
                    program, grid, chosen, pool, *sizes, progress, lambda: is_signalled() or stop()
                )
                return resume(path, writer)

    @staticmethod
    def inspect(out: str | os.PathLike[str]) -> JobSummary:
        """What is done, what failed and what is damaged in a store, even while it is written."""
        return summarise(Path(out).resolve())

    @staticmethod
    def load(out: str | os.PathLike[str]) -> "xarray.Dataset":
        """A store's dataset, in memory, with every checksum tested.

        The points of a damaged block are returned as not done: `status` is −1 and `ok` is false.
        """
        store = Store(Path(out).resolve())
        try:
            import xarray
        except ImportError as error:
            raise ImportError("`load` needs xarray: install quantumdyn's `jobs` extra") from error
        store.require_whole_coordinates()
        if store.bytes > host_bytes():
            raise TooLargeError(
                f"{store.path} holds {store.bytes / 1e9:.3g} GB, more than the memory. Check it "
                "with `qd.Job.inspect`, and read parts of it with `xarray.open_zarr`"
            )
        variables, damaged = store.assembled()
        if damaged:
            warn_inaccurate(
                f"{damaged:,} points of {store.path} are damaged, and are returned as not done. "
                "Run its job again to restore them."
            )
        lazy = xarray.open_zarr(store.path, chunks=None)
        return lazy.assign({name: (lazy[name].dims, x) for name, x in variables.items()}).load()
