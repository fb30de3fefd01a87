"""A sweep whose results go to disk as they finish, and that can be resumed."""

import contextlib
import datetime
import functools
import math
import os
import platform
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import as_integer, is_traced
from .._precision import default_tol, get_precision
from .._reports import versions
from ..devices.naming import are_local, describe
from ..devices.resources import even_chunk
from ..solvers.result import Result
from .axes import Axes
from .datasets import Dataset, named_nodes
from .local import CPU_CHUNK_BYTES, run_locally, shares_of
from .program import Program, swept_program
from .progress import progress_bar
from .remote import as_executor, run_remotely
from .store import NOT_DONE, Store, box_within, sole_writer
from .summary import JobSummary, summarise
from .sweep import workplace

# So many that a kill loses little, and so few that storing them costs little.
_BLOCKS = 128
_LARGEST_BLOCK_BYTES = 16 << 20


class Job:
    """A sweep to be stored in Zarr. `quantumdyn run` runs the one that a Python file defines.

    Args:
        fn: Takes one keyword argument for each name, as for `sweep`.
        axes: Values for each name, as for `sweep`.
        block_size: The most points that are stored together, and that a kill can lose for each
            worker. The default is 1/128 of them, or 16 MB of values if that is fewer.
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

        A store of another job, or one that is being written, is refused with a `ValueError`.

        Args:
            out: The path of the Zarr store.
            chunk_size: The most points to compute at once. A block is never exceeded.
            devices: As for `sweep`.
            executor: As for `sweep`.
            progress: As for `sweep`.
            stop: Once `stop()` is true, the run ends early.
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
            executor = None if executor is None else as_executor(executor)
            writer = _Writer(program, grid)
            store = writer.opened(path, self._block_size)
            start = functools.partial(_started, program, grid, store, chosen, executor, chunk_size)
            pending = {block: (status == NOT_DONE).any() for block, status in store.statuses()}
            blocks, done = ([b for b in pending if pending[b] == flag] for flag in (True, False))
            if program.calls_back and done:
                writer.require_repeated(store, start({done[0], done[-1]}, lambda: False))
            if blocks:
                names = [type(executor).__name__] if executor else list(map(describe, chosen))
                store.begin_run(_provenance(names))
                bar = progress_bar(grid.size, "point", progress, sum(map(len, done)))
                with bar, contextlib.closing(start(blocks, stop)) as finished:
                    for _, block, leaves in finished:
                        store.write(block, writer.dataset(leaves, store.shape_of(block)))
                        bar.update(len(block))
            return summarise(path)

    @staticmethod
    def inspect(out: str | os.PathLike[str]) -> JobSummary:
        """What is done and what failed in a store, even while it is being written."""
        return summarise(Path(out).resolve())


def _started(
    program: Program,
    grid: Axes,
    store: Store,
    devices: Any,
    executor: Any,
    chunk_size: int | None,
    blocks: Iterable[range],
    stop: Any,
) -> Any:
    # Not by the blocks that are left, so that a resumed run compiles the same program.
    longest = math.prod(store.box)
    if executor is not None:
        size = even_chunk(
            longest, chunk_size or max(CPU_CHUNK_BYTES // program.bytes_per_point, 1), 1
        )
        return run_remotely(program, grid, blocks, size, executor, stop)
    shares = shares_of(program, grid.size, devices, chunk_size)
    shares = [s._replace(chunk_size=even_chunk(longest, s.chunk_size, 1)) for s in shares]
    return run_locally(program, grid, blocks, shares, stop)


def _provenance(devices: list[str]) -> dict[str, Any]:
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "host": platform.node(),
        "precision": get_precision(),
        "devices": devices,
        "versions": versions("zarr"),
    }


class _Writer:
    """Turns a program's outputs into the variables of its store."""

    def __init__(self, program: Program, grid: Axes) -> None:
        self._program, self._grid = program, grid
        self._times: dict[str, np.ndarray | None] = {}

    def dataset(self, leaves: list[np.ndarray], shape: tuple[int, ...]) -> Dataset:
        shaped = [x.reshape(shape + x.shape[1:]) for x in leaves]
        return self._dataset(shaped)

    def _dataset(self, leaves: list[np.ndarray]) -> Dataset:
        values, status = self._program.unflattened(leaves)
        return Dataset(self._grid.groups, self._grid.coords, values, status, self._shared_times)

    def _shared_times(self, prefix: str, result: Result) -> np.ndarray | None:
        """They are shared if no axis reaches them, which `vmap` can tell."""

        def times(point: Any) -> Any:
            return dict(named_nodes(self._program.traced(point)[0]))[prefix].times

        if prefix not in self._times:
            self._times[prefix] = None
            if result.status.ndim == len(self._grid.shape):
                with contextlib.suppress(ValueError):
                    shared = jax.jit(jax.vmap(times, out_axes=None))
                    self._times[prefix] = np.asarray(shared(self._grid.points(np.zeros(1, int))))
        return self._times[prefix]

    def opened(self, path: Path, block_size: int | None) -> Store:
        program, grid = self._program, self._grid
        blanks = [
            np.broadcast_to(np.zeros((), t.dtype), grid.shape + t.shape) for t in program.leaf_types
        ]
        layout = self._dataset(blanks)
        identity = {
            "precision": get_precision(),
            "grid": grid.digest(),
            "variables": list(layout.variables),
            "program": program.digest(),
        }
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            points = min(-(-grid.size // _BLOCKS), _LARGEST_BLOCK_BYTES // program.output_bytes)
            record = {
                "axes": grid.groups,
                "identity": identity,
                "versions": versions("zarr"),
                "runs": [],
            }
            Store.create(path, layout, box_within(grid.shape, block_size or points), record)
        store = Store(path, writable=True)
        _require_same(store, identity)
        store.require_coordinates(layout)
        return store

    def require_repeated(self, store: Store, finished: Any) -> None:
        """Compare blocks that were computed again with those in the store."""
        for _, block, leaves in list(finished):
            for name, (_, values) in self.dataset(leaves, store.shape_of(block)).variables.items():
                found, stored = values + 0j, store.read(block, name) + 0j
                slack = default_tol() * np.abs(stored[np.isfinite(stored)]).max(initial=0)
                if not np.allclose(found, stored, rtol=0, atol=slack, equal_nan=True):
                    raise ValueError(
                        f"{store.path} was made by another job: a callback now gives other values "
                        f"of {name!r}. Choose another place, or delete it"
                    )


def _require_same(store: Store, identity: dict[str, Any]) -> None:
    stored, then, now = store.record["identity"], store.record["versions"], versions("zarr")
    upgraded = [f"{x} {then[x]}" for x in ("quantumdyn", "jax") if then[x] != now[x]]
    faults = {
        "precision": f"was made in {stored['precision']} precision",
        "grid": "was made for another grid: the names or values of the axes have changed",
        "variables": f"holds other variables: {', '.join(stored['variables'])}",
        "program": "was made by another job: the function, or a value that it reads, has changed",
    }
    if upgraded:
        faults["program"] += f", or else it needs {' and '.join(upgraded)} to go on"
    for key, fault in faults.items():
        if stored[key] != identity[key]:
            raise ValueError(f"{store.path} {fault}. Choose another place, or delete it")
