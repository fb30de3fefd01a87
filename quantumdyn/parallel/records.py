"""The record in a store's metadata: its format, its job, and checksums of the metadata itself."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import zarr

FORMAT_VERSION = 2
KEY = "quantumdyn"


def _checksum(entries: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:16]


def as_text(record: dict[str, Any]) -> str:
    """With its version and its checksum. It is text, since netCDF takes no nested attributes."""
    entries = {"format_version": FORMAT_VERSION, **record}
    entries.pop("checksum", None)
    return json.dumps(entries | {"checksum": _checksum(entries)})


def layout_of(array: "zarr.Array") -> str:
    """A checksum of all that decides how a Zarr array's chunks are read."""
    described = array.metadata
    assert described.zarr_format == 3
    facts = {
        "shape": array.shape,
        "chunks": array.chunks,
        "first": described.encode_chunk_key((0,) * array.ndim),
        "dtype": array.dtype.str,
        "fill": str(array.fill_value),
        "dims": described.dimension_names,
        "codecs": [codec.to_dict()["name"] for codec in described.codecs],
        "endian": described.codecs[0].to_dict().get("configuration")
        if array.dtype.itemsize > 1
        else None,
    }
    return _checksum(facts)


def damaged(path: Path, array: str = "") -> ValueError:
    where = f"{array}/zarr.json or in zarr.json" if array else "zarr.json"
    return ValueError(
        f"{path} is damaged: the metadata in {where} is not what its job wrote. Restore it from a "
        "copy, or run the job into another place"
    )


@contextlib.contextmanager
def parsing(path: Path, array: str = "") -> Iterator[None]:
    """Turn whatever a parser makes of damaged metadata into one message."""
    try:
        yield
    except (
        AssertionError,
        AttributeError,
        FileNotFoundError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise damaged(path, array) from error


def read(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise ValueError(f"there is no {path}")
    root = path / "zarr.json"
    looks_like_a_job = all((path / name / "zarr.json").is_file() for name in ("status", "ok"))
    with parsing(path):
        text = (
            json.loads(root.read_bytes()).get("attributes", {}).get(KEY) if root.is_file() else None
        )
    if text is None and not looks_like_a_job:
        raise ValueError(f"{path} exists, and does not hold the results of a job")
    if text is None:
        raise damaged(path)
    with parsing(path):
        record = json.loads(text)
        version, checksum = record["format_version"], record.pop("checksum", None)
    if version not in (1, FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this quantumdyn reads 1 to "
            f"{FORMAT_VERSION}. Upgrade quantumdyn; if that does not help, the store is damaged"
        )
    if checksum != (None if version == 1 else _checksum(record)):
        raise damaged(path)
    return record
