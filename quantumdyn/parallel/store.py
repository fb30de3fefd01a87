"""A job's results on disk, as a Zarr group that xarray opens.

A *block* is a box of the grid and one chunk of every variable. Its `status` is written last, after
the rest has reached the disk. A block is done only if all its chunks are there.
"""

import contextlib
import itertools
import json
import math
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .datasets import Dataset

FORMAT_VERSION = 1
NOT_DONE = -1
_KEY = "quantumdyn"


def _zarr() -> Any:
    try:
        import zarr
    except ImportError as error:
        raise ImportError("jobs need Zarr: install quantumdyn's `jobs` extra") from error
    return zarr


def box_within(shape: tuple[int, ...], points: int) -> tuple[int, ...]:
    """The shape of a block of at most this many points, which follow each other in the grid."""
    box = []
    for n in reversed(shape):
        pieces = -(-n // max(min(points, n), 1))
        box.append(-(-n // pieces))
        points = points // n
    return tuple(box[::-1])


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """The system frees the lock when its holder ends, however that happens."""
    _zarr()
    import filelock

    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")
    lock = filelock.FileLock(f"{path}.lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {path}. Wait for it, or stop it") from None
    try:
        yield
    finally:
        lock.release()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _consolidate(path: Path) -> None:
    with warnings.catch_warnings():
        # It is not in the specification yet, but xarray warns if it is missing.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        _zarr().consolidate_metadata(path)


def _chunks(array: Any, box: tuple[int, ...]) -> tuple[int, ...]:
    return (*box, *(max(n, 1) for n in array.shape[len(box) :]))


def _require_storable(names: list[str], labels: list[str]) -> None:
    """Each name becomes a folder, and the `labels` are listed with spaces between them."""
    folded = [name.casefold() for name in names]
    for name in names:
        odd = "/" in name or "\\" in name or name.startswith((".", "__")) or name == "zarr.json"
        if odd or (name in labels and len(name.split()) > 1):
            raise ValueError(f"Zarr cannot store a variable called {name!r}. Rename it")
        if folded.count(name.casefold()) > 1:
            raise ValueError(
                f"another name differs from {name!r} only in case, and on some file systems the "
                "two would be one. Rename it"
            )


class Store:
    """`record` holds the format's version, what identifies the job, and each run's provenance."""

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        self.path = path
        if not path.exists():
            raise ValueError(f"there is no {path}")
        try:
            self._group = _zarr().open_group(path, mode="r+" if writable else "r")
            self.record = json.loads(self._group.attrs[_KEY])
            version = self.record["format_version"]
        except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError):
            raise ValueError(f"{path} exists, and does not hold the results of a job") from None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this quantumdyn reads "
                f"{FORMAT_VERSION}. Upgrade it"
            )
        self.shape, self.box = tuple(self.record["shape"]), tuple(self.record["block"])
        self.dims = tuple(names[0] for names in self.record["axes"])
        # A chunk of zeros is written too, so that a missing one is known to be lost.
        with _zarr().config.set({"array.write_empty_chunks": True}):
            self._arrays = dict(self._group.arrays())
        self._variables = [self._variable(name) for name in self.record["identity"]["variables"]]
        self._status = self._arrays[self.record["status"]]

    def _variable(self, name: str) -> Any:
        array = self._arrays.get(name)
        if array is None or not (self.path / name / "zarr.json").is_file():
            raise ValueError(f"{self.path} is damaged: its variable {name!r} is missing")
        if array.shape[: len(self.shape)] != self.shape or array.chunks != _chunks(array, self.box):
            raise ValueError(f"{self.path} was cut or rechunked after its job had written it")
        return array

    def require_coordinates(self, layout: Dataset) -> None:
        for name, (_, values) in layout.coords.items():
            stored = self._arrays.get(name)
            if stored is None or not np.array_equal(stored[...], values, equal_nan=True):
                raise ValueError(f"the coordinate {name!r} of {self.path} is not the job's")

    @classmethod
    def create(cls, path: Path, layout: Dataset, box: tuple[int, ...], record: Any) -> None:
        """Under another name first, so that a kill leaves a whole store or none."""
        labels = [name for name, (dims, _) in layout.coords.items() if dims != (name,)]
        _require_storable([*layout.coords, *layout.variables], labels)
        draft, status = path.with_name(f".{path.name}.quantumdyn-draft"), layout.status_name
        shutil.rmtree(draft, ignore_errors=True)
        geometry = {"status": status, "shape": layout.variables[status][1].shape, "block": box}
        # As text, since netCDF takes no nested attributes.
        attributes = {_KEY: json.dumps({"format_version": FORMAT_VERSION, **geometry, **record})}
        attributes |= {"coordinates": " ".join(labels)} if labels else {}
        try:
            group = _zarr().create_group(draft, zarr_format=3, attributes=attributes)
            for name, (dims, values) in layout.coords.items():
                group.create_array(name, data=values, dimension_names=dims)
            for name, (dims, values) in layout.variables.items():
                blank = np.nan if values.dtype.kind in "fc" else 0
                group.create_array(
                    name,
                    shape=values.shape,
                    dtype=values.dtype,
                    chunks=_chunks(values, box),
                    fill_value=NOT_DONE if name == status else values.dtype.type(blank),
                    dimension_names=dims,
                )
            _consolidate(draft)
            for file in draft.rglob("*"):
                if file.is_file():
                    _flush(file)
            draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def begin_run(self, provenance: dict[str, Any]) -> None:
        """Record it, and clear away what a killed run was writing."""
        for leftover in self.path.rglob("*.partial"):
            if leftover.is_file():
                leftover.unlink()
        self.record["runs"] = [*self.record["runs"], provenance]
        self._group.attrs[_KEY] = json.dumps(self.record)
        _flush(self.path / "zarr.json")

    def _corners(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, [0] * len(self.shape), self.shape, self.box))

    def _region(self, corner: tuple[int, ...]) -> tuple[slice, ...]:
        ends = np.minimum(np.add(corner, self.box), self.shape)
        return tuple(map(slice, corner, ends.tolist()))

    def _chunk_path(self, array: Any, corner: tuple[int, ...]) -> Path:
        place = (*np.floor_divide(corner, self.box).tolist(), *[0] * (array.ndim - len(corner)))
        return self.path / array.path / array.metadata.encode_chunk_key(place)

    def _files(self, corner: tuple[int, ...]) -> Iterator[Path]:
        return (self._chunk_path(array, corner) for array in self._variables if array.size)

    def _block(self, corner: tuple[int, ...]) -> range:
        start = int(np.ravel_multi_index(corner, self.shape))
        return range(start, start + math.prod(s.stop - s.start for s in self._region(corner)))

    def statuses(self) -> Iterator[tuple[range, np.ndarray]]:
        """Each block with its points' statuses. One that is not whole is still to do."""
        for corner in self._corners():
            block, status = self._block(corner), None
            if all(file.is_file() and file.stat().st_size for file in self._files(corner)):
                with contextlib.suppress(RuntimeError, ValueError):
                    status = self._status[self._region(corner)].ravel()
            yield block, np.full(len(block), NOT_DONE) if status is None else status

    def shape_of(self, block: range) -> tuple[int, ...]:
        return tuple(s.stop - s.start for s in self._region(self._corner(block)))

    def _corner(self, block: range) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(block.start, self.shape)))

    def write(self, block: range, dataset: Dataset) -> None:
        corner = self._corner(block)
        # In reverse, so that `ok` and `status` follow the values that they vouch for.
        for name in reversed(dataset.variables):
            array = self._arrays[name]
            array[self._region(corner)] = dataset.variables[name][1]
            if array.size:
                _flush(self._chunk_path(array, corner))

    def read(self, block: range, name: str) -> np.ndarray:
        return self._arrays[name][self._region(self._corner(block))]

    def labels(self, number: int) -> dict[str, Any]:
        """The values of a point, or along an axis whose entries are arrays, its place."""
        labels = {}
        for dim, i in zip(self.dims, np.unravel_index(number, self.shape), strict=True):
            names = self.record["axes"][self.dims.index(dim)]
            for name in names:
                column = self._arrays.get(name)
                plain = column is not None and column.metadata.dimension_names == (dim,)
                labels[name] = column[int(i)].item() if column is not None and plain else f"#{i}"
        return labels
