"""Decide what a store's blocks are worth to a job, and compute the rest.

Stored blocks are trusted if the digests of the job's program and of what its callbacks return are
those in the store. In two cases the digests cannot tell, and the blocks are computed again and
compared: when the callbacks' values are unknown or have changed, and when another release traced
the program. No sample of blocks would do, since one entry of a table may reach only one of them.
"""

import contextlib
import dataclasses
import itertools
import shutil
from pathlib import Path

import numpy as np

from .._precision import default_tol
from .._reports import versions
from ..errors import has_failed
from .datasets import Dataset
from .disk import rename
from .store import Store
from .summary import JobSummary, summarise
from .unfinished import discard_kept_points
from .writer import Writer

_CURE = "Choose another place, or delete it"
# Two releases agree only as well as the job's own `tol`, which may be loose.
_BETWEEN_RELEASES = 1e-3


def resume(path: Path, writer: Writer) -> JobSummary:
    """Create the store if there is none, check that it is this job's, and compute what it lacks."""
    if not path.exists() and _beside(path, "checked").exists():
        rename(_beside(path, "checked"), path)  # An upgrade was killed between its two renames.
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        writer.create(path, writer.box(path))
    store = Store(path, writable=True)
    if _needs_an_upgrade(store, writer):
        if not _upgraded(store, writer):
            return dataclasses.replace(summarise(_beside(path, "upgrade")), path=str(path))
        store = Store(path, writable=True)
        done, pending = _sorted_out(store)
    else:
        store.restore_coordinates(writer.layout)
        done, pending = _sorted_out(store)
        if not _reads_the_same(store, writer) and (doubtful := _repeat(store, writer, done)):
            return summarise(path, doubtful)
    if pending:
        store.begin_run(writer.provenance())
        with contextlib.closing(writer.computed(store, pending, sum(map(len, done)))) as computed:
            for block, dataset in computed:
                store.write(block, dataset)
    else:
        discard_kept_points(store)  # A kill may have come just after the last block.
    return summarise(path)


def _beside(path: Path, purpose: str) -> Path:
    """A hidden store: "upgrade" while it is filled, and "checked" until it takes `path`."""
    return path.with_name(f".{path.name}.quantumdyn-{purpose}")


def _sorted_out(store: Store) -> tuple[list[range], list[range]]:
    """The blocks that are done, and those to do. The damaged ones stop looking done."""
    done: list[range] = []
    pending: list[range] = []
    for block, values, is_damaged in store.blocks():
        (pending if values is None else done).append(block)
        if is_damaged:
            store.withdraw(block)
    return done, pending


def _needs_an_upgrade(store: Store, writer: Writer) -> bool:
    """Whether another release made it, perhaps for this job. That of another job is refused."""
    stored, then, now = store.record["identity"], store.record["versions"], versions()
    faults = {
        "precision": f"was made in {stored['precision']} precision",
        "grid": "was made for another grid: the names or values of the axes have changed",
        "variables": f"holds other variables: {', '.join(stored['variables'])}",
    }
    if store.has_checksums and all(then[x] == now[x] for x in ("quantumdyn", "jax", "jaxlib")):
        faults["program"] = (
            "was made by another job: the function, or a value that it reads, has changed"
        )
    begun_on = store.record.get("traced_for", writer.traced_for)
    for key, fault in faults.items():
        if stored[key] == writer.identity[key]:
            continue
        if key == "program" and begun_on != writer.traced_for:
            raise ValueError(
                f"{store.path} was begun on {begun_on}, and this run is on {writer.traced_for}. "
                "That can change a job's program: resume it as it was begun"
            )
        raise ValueError(f"{store.path} {fault}. {_CURE}")
    store.require_coordinates(writer.layout)
    return not store.has_checksums or stored["program"] != writer.identity["program"]


def _reads_the_same(store: Store, writer: Writer) -> bool:
    """Whether the job's callbacks are known to return what they did for the stored blocks."""
    return writer.readings is not None and writer.readings == store.record["readings"]


def _repeat(store: Store, writer: Writer, done: list[range]) -> set[range]:
    """Compute these blocks again, for what callbacks return now. Returns those left at a stop."""
    doubtful = set(done)
    if done:
        with contextlib.closing(writer.computed(store, done, 0, resumable=False)) as computed:
            for block, dataset in computed:
                stored = store.read(block) or {}
                if name := _first_difference(stored, dataset, default_tol(), 0.0):
                    raise ValueError(
                        f"{store.path} was made by another job: a callback now gives other values "
                        f"of {name!r}. {_CURE}"
                    )
                pairs = ((stored.get(name), x) for name, (_, x) in dataset.variables.items())
                if any(old is None or old.tobytes() != new.tobytes() for old, new in pairs):
                    if store.record["readings"] is not None:
                        store.update_record(readings=None)  # It no longer holds for every block.
                    store.withdraw(block)
                    store.write(block, dataset)
                doubtful.remove(block)
    if not doubtful and writer.readings != store.record["readings"]:
        store.update_record(readings=writer.readings)
    return doubtful


def _upgraded(old: Store, writer: Writer) -> bool:
    """Compute its blocks again into a new store, which then takes its place. False at a stop.

    The old store is never changed. The new one is resumed like any other until it has caught up.
    """
    draft = _beside(old.path, "upgrade")
    begun = _begun_for_this_job(draft, old, writer)
    if begun and writer.readings is None and writer.stop():
        return False  # The stop may have cut the callbacks' digest short, which is no change.
    if not begun or not _reads_the_same(begun, writer):
        shutil.rmtree(draft, ignore_errors=True)
        writer.create(draft, old.box, old.record["runs"])
    new = Store(draft, writable=True)
    stored = [block for block, values, _ in old.blocks() if values is not None]
    left, differences = set(stored) - set(_sorted_out(new)[0]), 0
    if blocks := [block for block in stored if block in left]:
        ahead = sum(map(len, stored)) - sum(map(len, blocks))
        with contextlib.closing(writer.computed(new, blocks, ahead)) as computed:
            for block, dataset in computed:
                slack = _BETWEEN_RELEASES, 10 * default_tol()
                name = _first_difference(old.read(block) or {}, dataset, *slack)
                differences += name is not None
                # One odd block among others is taken for damage, which format 1 cannot show.
                if differences > min(1, len(stored) - 1):
                    shutil.rmtree(draft)
                    raise ValueError(
                        f"{old.path} was made by another job, or by a release that gave other "
                        f"values: {name!r} now comes out differently. {_CURE}"
                    )
                new.write(block, dataset)
                left.remove(block)
    if left:
        return False
    names = (f"{old.path.name}.old{i or ''}" for i in itertools.count())
    kept = next(path for path in map(old.path.with_name, names) if not path.exists())
    new.begin_run(writer.provenance() | {"kept": kept.name})
    checked = _beside(old.path, "checked")
    shutil.rmtree(checked, ignore_errors=True)
    rename(draft, checked)
    rename(old.path, kept)
    rename(checked, old.path)
    return True


def _begun_for_this_job(draft: Path, old: Store, writer: Writer) -> Store | None:
    """The new store of an upgrade that was stopped, unless it is damaged or another job's."""
    try:
        store = Store(draft)
    except ValueError:
        return None
    is_alike = store.record["identity"] == writer.identity and store.box == old.box
    return store if is_alike and not store.damaged_coordinates else None


def _first_difference(
    stored: dict[str, np.ndarray], dataset: Dataset, relative: float, absolute: float
) -> str | None:
    """The name of a variable that has changed at a point that was stored as ok."""
    if not stored:
        return None
    status, _, *names = dataset.variables
    was_ok = stored[status] == 0
    if has_failed(dataset.variables[status][1][was_ok]).any():
        return status
    # An estimate of the error follows the steps that were taken.
    for name in (name for name in names if name not in dataset.estimates):
        old, new = stored[name], dataset.variables[name][1]
        if old.shape != new.shape:
            return name
        old, new = old[was_ok] + 0j, new[was_ok] + 0j
        slack = relative * np.abs(old[np.isfinite(old)]).max(initial=0) + absolute
        if not np.allclose(new, old, rtol=0, atol=slack, equal_nan=True):
            return name
    return None
