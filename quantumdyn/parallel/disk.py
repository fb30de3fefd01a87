"""What a store needs of its file system: a lock, and writes that outlast a crash of the host."""

import contextlib
import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Lustre mounted without `flock` gives the first, and NFS without its lock daemon the second.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def _require_flock(folder: Path) -> None:
    """Without it, filelock would lock by a marker file, which a killed run leaves for ever."""
    if sys.platform == "win32":
        return
    import fcntl

    with tempfile.NamedTemporaryFile(dir=folder, prefix=".quantumdyn-") as trial:
        try:
            fcntl.flock(trial, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise ValueError(
                f"the file system of {folder} has no `flock`, so two runs could write to one "
                "store. Put the store on another, or have this one mounted with locks"
            ) from error


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """The system frees the lock when its holder ends, however that happens."""
    try:
        import filelock
    except ImportError as error:
        raise ImportError("jobs need filelock: install quantumdyn's `jobs` extra") from error

    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")
    _require_flock(path.parent)
    lock = filelock.FileLock(f"{path}.lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {path}. Wait for it, or stop it") from None
    try:
        yield
    finally:
        lock.release()


def flush(path: Path, flags: int = os.O_RDWR) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_folder(folder: Path) -> None:
    """A file's name is part of its folder, so flushing the file alone may not keep it."""
    try:
        flush(folder, os.O_RDONLY)
    except OSError as error:
        # Windows cannot open a folder, and some network file systems cannot flush one.
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.EOPNOTSUPP):
            raise


def rename(source: Path, target: Path) -> None:
    source.rename(target)
    flush_folder(target.parent)
