"""A job's results on disk, as a Zarr group that xarray opens.

A *block* is a box of the grid and one chunk of every variable. Its `status` is written last, after
the rest has reached the disk. Every chunk ends in a CRC-32C checksum, which any reader tests. A
digest of the whole block and its place shows a sound chunk that belongs elsewhere. A block is done
only if all of these agree. Format 1 had no checksums, and is only read.
"""

import hashlib
import itertools
import math
import shutil
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._tracing import digest
from ..errors import Status
from . import records
from .datasets import Dataset
from .disk import flush, flush_folder, rename

NOT_DONE = -1
_LONGEST_FILE_NAME = 255  # bytes


def _zarr() -> Any:
    try:
        import zarr
    except ImportError as error:
        raise ImportError(f"jobs need {error.name}: install quantumdyn's `jobs` extra") from error
    return zarr


def box_within(shape: tuple[int, ...], points: int) -> tuple[int, ...]:
    """The shape of a block of at most this many points, which follow each other in the grid."""
    box = []
    for n in reversed(shape):
        pieces = -(-n // max(min(points, n), 1))
        box.append(-(-n // pieces))
        points = points // n
    return tuple(box[::-1])


def _consolidate(path: Path) -> None:
    with warnings.catch_warnings():
        # It is not in the specification yet, but xarray warns if it is missing.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        _zarr().consolidate_metadata(path)


def _chunks(array: Any, box: tuple[int, ...]) -> tuple[int, ...]:
    return (*box, *(max(n, 1) for n in array.shape[len(box) :]))


def _is_a_folder_name(name: str) -> bool:
    reserved = name.startswith((".", "__")) or name.casefold() == "zarr.json"
    plain = name.isprintable() and not {"/", "\\"} & set(name)
    return (
        plain and not reserved and bool(name.strip()) and len(name.encode()) <= _LONGEST_FILE_NAME
    )


def _require_storable(layout: Dataset, labels: list[str]) -> None:
    """Each name becomes a folder, and the `labels` are listed with spaces between them."""

    def folded(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    names = [*layout.coords, *layout.variables]
    for name in [*layout.dims, *names]:
        if not _is_a_folder_name(name) or (name in labels and name.split() != [name]):
            kind = "a variable" if name in layout.variables else "an axis"
            raise ValueError(
                f"Zarr cannot store {kind} called {name!r}. Rename it, with letters, digits and "
                "underscores"
            )
        if sum(folded(other) == folded(name) for other in names) > 1:
            raise ValueError(
                f"another name differs from {name!r} only in case, and on some file systems the "
                "two would be one. Rename it"
            )


def _read(array: Any, region: Any) -> np.ndarray | None:
    """The values, or None if a chunk fails its checksum or cannot be decompressed."""
    try:
        return array[region]
    except (RuntimeError, ValueError):
        return None


class Stored(NamedTuple):
    """One block as it was found."""

    block: range
    values: dict[str, np.ndarray] | None  # by variable; None if the block is still to do
    is_damaged: bool


class Store:
    """`record` holds the format's version, what identifies the job, and each run's provenance."""

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        zarr, self.path = _zarr(), path
        self.record = records.read(path)
        self._lasting_folders: set[Path] = set()
        self.has_checksums = self.record["format_version"] > 1
        # A chunk of zeros is written too, so that a missing one is known to be lost.
        with records.parsing(path), zarr.config.set({"array.write_empty_chunks": True}):
            self.shape, self.box = tuple(self.record["shape"]), tuple(self.record["block"])
            self.dims = tuple(names[0] for names in self.record["axes"])
            self.names: list[str] = self.record["identity"]["variables"]
            self._group = zarr.open_group(path, mode="r+" if writable else "r")
            self._arrays = dict(self._group.arrays())
        self._variables = [self._variable(name) for name in self.names]
        self.damaged_coordinates = self._checked_coordinates()
        for name, expected in self.record.get("arrays", {}).items():
            # An array is described twice: in its own folder, and in the group's consolidated list.
            with records.parsing(path, name):
                copies = zarr.open_array(path / name, mode="r"), self._arrays[name]
            if any(records.layout_of(array) != expected for array in copies):
                raise records.damaged(path, name)

    def _variable(self, name: str) -> Any:
        array = self._arrays.get(name)
        if array is None or not (self.path / name / "zarr.json").is_file():
            raise ValueError(f"{self.path} is damaged: its variable {name!r} is missing")
        if array.shape[: len(self.shape)] != self.shape or array.chunks != _chunks(array, self.box):
            raise ValueError(
                f"{self.path} was cut or rechunked after its job had written it, or is damaged"
            )
        return array

    def _coordinate(self, name: str) -> np.ndarray | None:
        """Its values, or None if a chunk is damaged or lost."""
        if (array := self._arrays.get(name)) is None:
            raise ValueError(f"{self.path} is damaged: its coordinate {name!r} is missing")
        # Format 1 left out a chunk of zeros.
        is_lost = self.has_checksums and array.nchunks_initialized < array.nchunks
        return None if is_lost else _read(array, ...)

    def _checked_coordinates(self) -> list[str]:
        """The names of those that are damaged. One that holds other values is refused."""
        found = {name: self._coordinate(name) for name in self._arrays if name not in self.names}
        for name, expected in self.record.get("coordinates", {}).items():
            if found.get(name) is not None and digest("", [found[name]]) != expected:
                raise self._not_the_jobs(name)
        return [name for name, values in found.items() if values is None]

    def _not_the_jobs(self, name: str) -> ValueError:
        return ValueError(f"the coordinate {name!r} of {self.path} is not the job's")

    def require_whole_coordinates(self) -> None:
        if self.damaged_coordinates:
            raise ValueError(
                f"{self.path} is damaged: its coordinate {self.damaged_coordinates[0]!r} cannot be "
                "read. Run its job again, which restores it"
            )

    def require_coordinates(self, layout: Dataset) -> None:
        """Those that can be read must be the job's."""
        for name, (_, values) in layout.coords.items():
            stored = self._coordinate(name)
            if stored is not None and not np.array_equal(stored, values, equal_nan=True):
                raise self._not_the_jobs(name)

    def restore_coordinates(self, layout: Dataset) -> None:
        for name in set(self.damaged_coordinates) & set(layout.coords):
            shutil.rmtree(self.path / name / "c", ignore_errors=True)
            self._arrays[name][...] = layout.coords[name][1]
            for file in filter(Path.is_file, (self.path / name / "c").rglob("*")):
                self._flush(file)

    @classmethod
    def create(cls, path: Path, layout: Dataset, box: tuple[int, ...], record: Any) -> None:
        """Under another name first, so that a kill leaves a whole store or none."""
        zarr = _zarr()
        labels = [name for name, (dims, _) in layout.coords.items() if dims != (name,)]
        _require_storable(layout, labels)
        draft, status = path.with_name(f".{path.name}.quantumdyn-draft"), layout.status_name
        shutil.rmtree(draft, ignore_errors=True)
        options = {
            "compressors": [zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()],
            "config": {"write_empty_chunks": True},
        }
        try:
            attributes = {"coordinates": " ".join(labels)} if labels else {}
            group = zarr.create_group(draft, zarr_format=3, attributes=attributes)
            for name, (dims, values) in layout.coords.items():
                group.create_array(name, data=values, dimension_names=dims, **options)
            for name, (dims, values) in layout.variables.items():
                blank = np.nan if values.dtype.kind in "fc" else 0
                group.create_array(
                    name,
                    shape=values.shape,
                    dtype=values.dtype,
                    chunks=_chunks(values, box),
                    fill_value=NOT_DONE if name == status else values.dtype.type(blank),
                    dimension_names=dims,
                    **options,
                )
            contents = {
                "status": status,
                "shape": layout.variables[status][1].shape,
                "block": box,
                "arrays": {name: records.layout_of(array) for name, array in group.arrays()},
                "coordinates": {name: digest("", [x]) for name, (_, x) in layout.coords.items()},
            }
            group.attrs[records.KEY] = records.as_text(contents | record)
            _consolidate(draft)
            for entry in [*draft.rglob("*"), draft]:
                (flush if entry.is_file() else flush_folder)(entry)
            rename(draft, path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _flush(self, file: Path) -> None:
        """With its folder, and those above it that may be new."""
        flush(file)
        for folder in file.parents:
            flush_folder(folder)
            if folder == self.path or folder in self._lasting_folders:
                break
            self._lasting_folders.add(folder)

    def update_record(self, **entries: Any) -> None:
        self.record |= entries
        self._group.attrs[records.KEY] = records.as_text(self.record)
        self._flush(self.path / "zarr.json")

    def begin_run(self, provenance: dict[str, Any]) -> None:
        """Record it, and clear away what a killed run was writing."""
        for leftover in self.path.rglob("*.partial"):
            if leftover.is_file():
                leftover.unlink()
        self.update_record(runs=[*self.record["runs"], provenance])

    def _corners(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, [0] * len(self.shape), self.shape, self.box))

    def _region(self, corner: tuple[int, ...]) -> tuple[slice, ...]:
        ends = np.minimum(np.add(corner, self.box), self.shape)
        return tuple(map(slice, corner, ends.tolist()))

    def _chunk_path(self, array: Any, corner: tuple[int, ...]) -> Path:
        place = (*np.floor_divide(corner, self.box).tolist(), *[0] * (array.ndim - len(corner)))
        return self.path / array.path / array.metadata.encode_chunk_key(place)

    def _block(self, corner: tuple[int, ...]) -> range:
        start = int(np.ravel_multi_index(corner, self.shape))
        return range(start, start + math.prod(s.stop - s.start for s in self._region(corner)))

    def blocks(self) -> Iterator[Stored]:
        """Every block, read in full so that its checksums are tested."""
        for corner in self._corners():
            block = self._block(corner)
            was_written = self._chunk_path(self._variables[0], corner).exists()
            values = self.read(block) if was_written else None
            yield Stored(block, values, was_written and values is None)

    def read(self, block: range) -> dict[str, np.ndarray] | None:
        """The block's variables by name, or None unless all of them are whole."""
        corner, found = self._corner(block), {}
        for name, array in zip(self.names, self._variables, strict=True):
            # Zarr would take a missing chunk for one of fill values.
            is_there = not array.size or self._chunk_path(array, corner).is_file()
            if not is_there or (values := _read(array, self._region(corner))) is None:
                return None
            found[name] = values
        if self.has_checksums:
            file = self._digest_path(block)
            if not file.is_file() or file.read_bytes() != self._digest(block, found):
                return None
        # This finds some of the damage that format 1 has no checksums for.
        status, ok = (found[name] for name in self.names[:2])
        is_sound = (
            np.isin(status, list(Status)).all() and (ok.view(np.uint8) == (status == 0)).all()
        )
        return found if is_sound else None

    def _digest_path(self, block: range) -> Path:
        # Inside an array's folder, where Zarr looks for nothing but that array's chunks.
        return self.path / self.names[0] / "digests" / str(block.start)

    def _digest(self, block: range, values: dict[str, np.ndarray]) -> bytes:
        total = hashlib.sha256(str(block.start).encode())
        for name, array in zip(self.names, self._variables, strict=True):
            total.update(np.asarray(values[name], array.dtype).tobytes())
        return total.hexdigest().encode()

    def withdraw(self, block: range) -> None:
        """Take away its `status` and `ok`, so that no reader takes the block for done."""
        for array in self._variables[1::-1]:
            self._chunk_path(array, self._corner(block)).unlink(missing_ok=True)

    def assembled(self) -> tuple[dict[str, np.ndarray], int]:
        """Every variable, blank where a block is not whole, and how many points are damaged."""
        pairs = zip(self.names, self._variables, strict=True)
        whole = {name: np.full(array.shape, array.fill_value, array.dtype) for name, array in pairs}
        damaged = 0
        for block, values, is_damaged in self.blocks():
            damaged += len(block) * is_damaged
            for name, part in (values or {}).items():
                whole[name][self._region(self._corner(block))] = part
        return whole, damaged

    @property
    def bytes(self) -> int:
        """Of all the variables, uncompressed."""
        return sum(array.nbytes for array in self._variables)

    def shape_of(self, block: range) -> tuple[int, ...]:
        return tuple(s.stop - s.start for s in self._region(self._corner(block)))

    def _corner(self, block: range) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(block.start, self.shape)))

    def write(self, block: range, dataset: Dataset) -> None:
        corner, file = self._corner(block), self._digest_path(block)
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(self._digest(block, {k: x for k, (_, x) in dataset.variables.items()}))
        self._flush(file)
        # In reverse, so that `ok` and `status` follow the values that they vouch for.
        for name in reversed(dataset.variables):
            array = self._arrays[name]
            if array.size:
                # Zarr reads a chunk that it writes only in part, as at the grid's end.
                self._chunk_path(array, corner).unlink(missing_ok=True)
            array[self._region(corner)] = dataset.variables[name][1]
            if array.size:
                self._flush(self._chunk_path(array, corner))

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
