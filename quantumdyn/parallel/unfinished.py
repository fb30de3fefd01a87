"""Put chunks together into a store's blocks, and keep the points of blocks that are not yet whole.

A block may take hours, so those points go to files in `status/unfinished`, where Zarr does not
look. Each file is named by its SHA-256, and is deleted once its blocks are stored. One that is
damaged, or was made with other values from callbacks, is ignored, and its points are done again.
"""

import hashlib
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .chunks import Finished
from .disk import flush, flush_folder
from .store import Store

# The computing time that may be held in memory alone, and so be lost in a kill.
_SECONDS_AT_RISK = 10.0


def _folder(store: Store) -> Path:
    return store.path / store.names[0] / "unfinished"


def _signature(store: Store) -> str | None:
    """What the kept points depend on, or None if that is not known."""
    readings = store.record.get("readings")
    return None if readings is None else store.record["identity"]["program"] + readings


def _kept_files(store: Store) -> Iterator[tuple[Path, list[np.ndarray] | None]]:
    """Each file, with its points' numbers and their leaves, or with None if it is of no use."""
    for file in sorted(_folder(store).glob("*.npz")):
        try:
            data = file.read_bytes()
        except FileNotFoundError:  # A run has just stored its blocks.
            continue
        arrays = None
        if hashlib.sha256(data).hexdigest() == file.stem:
            signature, *rest = np.load(io.BytesIO(data)).values()
            arrays = rest if signature.item() == _signature(store) else None
        yield file, arrays


def kept_numbers(store: Store) -> np.ndarray:
    found = [arrays[0] for _, arrays in _kept_files(store) if arrays]
    return np.unique(np.concatenate([np.zeros(0, int), *found]))


def discard_kept_points(store: Store) -> None:
    for file in _folder(store).glob("*.npz"):
        file.unlink()


class _OpenBlock:
    def __init__(self, size: int, like: list[np.ndarray]) -> None:
        self.leaves = [np.empty((size, *x.shape[1:]), x.dtype) for x in like]
        self.is_done, self.is_on_disk = np.zeros(size, bool), np.zeros(size, bool)


class Assembly:
    """The `blocks` that are to be computed, in the order of the grid, with the points so far.

    Unless it `keeps` points, it neither reads nor writes any file.
    """

    def __init__(self, store: Store, blocks: list[range], keeps: bool) -> None:
        self._store, self._blocks = store, blocks
        self._keeps = keeps and _signature(store) is not None
        self._starts = np.array([block.start for block in blocks], int)
        self._stops = np.array([block.stop for block in blocks], int)
        self._open: dict[int, _OpenBlock] = {}  # by their places in `blocks`
        self._files: dict[Path, set[int]] = {}  # and the open blocks that each has points of
        self._seconds_at_risk = 0.0
        for file, arrays in _kept_files(store) if self._keeps else ():
            self._files[file] = self._enter(arrays[0], arrays[1:]) if arrays else set()
        for block in self._open.values():
            block.is_on_disk[:] = block.is_done

    def _enter(self, numbers: np.ndarray, leaves: list[np.ndarray]) -> set[int]:
        """Put points in their blocks, and return the places of those."""
        places = np.searchsorted(self._starts, numbers, side="right") - 1
        places[numbers >= self._stops[places]] = -1  # A file's other blocks may be stored by now.
        touched = set(np.unique(places).tolist()) - {-1}
        for place in touched:
            if place not in self._open:
                self._open[place] = _OpenBlock(len(self._blocks[place]), leaves)
            own, block = places == place, self._open[place]
            rows = numbers[own] - self._starts[place]
            block.is_done[rows] = True
            for whole, part in zip(block.leaves, leaves, strict=True):
                whole[rows] = part[own]
        return touched

    def missing(self) -> Iterator[range | np.ndarray]:
        """The numbers of the points that are still to do, block by block."""
        for place, block in enumerate(self._blocks):
            begun = self._open.get(place)
            yield block if begun is None else block.start + np.flatnonzero(~begun.is_done)

    def add(self, chunk: Finished) -> None:
        self._enter(chunk.numbers, chunk.leaves)
        self._seconds_at_risk += chunk.seconds

    def whole_blocks(self) -> Iterator[tuple[range, list[np.ndarray]]]:
        """Those that are ready, each to be stored before the next is asked for."""
        for place in sorted(p for p, block in self._open.items() if block.is_done.all()):
            yield self._blocks[place], self._open.pop(place).leaves
        for file in [file for file, places in self._files.items() if places.isdisjoint(self._open)]:
            file.unlink(missing_ok=True)
            del self._files[file]
        if not self._open:
            self._seconds_at_risk = 0.0
        elif self._seconds_at_risk > _SECONDS_AT_RISK:
            self.keep()

    def keep(self) -> None:
        """Write the points that are only in memory to a file."""
        new = {place: np.flatnonzero(b.is_done & ~b.is_on_disk) for place, b in self._open.items()}
        if not self._keeps or not (new := {p: rows for p, rows in new.items() if len(rows)}):
            return
        parts = [
            [self._starts[place] + rows, *(x[rows] for x in self._open[place].leaves)]
            for place, rows in new.items()
        ]
        data = io.BytesIO()
        np.savez(data, str(_signature(self._store)), *map(np.concatenate, zip(*parts, strict=True)))
        file = _folder(self._store) / f"{hashlib.sha256(data.getbuffer()).hexdigest()}.npz"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(data.getbuffer())
        flush(file)
        for folder in file.parents[:2]:
            flush_folder(folder)
        self._files[file], self._seconds_at_risk = set(new), 0.0
        for place, rows in new.items():
            self._open[place].is_on_disk[rows] = True
