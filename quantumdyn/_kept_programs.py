"""Keep what XLA compiles between processes, unless the user has a cache of their own.

JAX runs what it finds in its cache, so the folder must be one that only its owner can write. JAX's
own bound on the size is a global setting, which would also empty a cache that the user sets later.
So the folder is trimmed here instead.
"""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

MOST_BYTES = 1 << 30
# JAX records this event just before it writes a program.
_WRITING = "/jax/compilation_cache/cache_misses"
# A file that is still empty after this long was left by a process that was killed as it wrote.
_SECONDS_TO_WRITE = 60


def default_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (home if home.is_absolute() else Path.home() / ".cache") / "quantumdyn" / "programs"


def keep_programs() -> None:
    """Does nothing where the folder cannot be made, or where others could change it."""
    is_chosen = jax.config.values["jax_compilation_cache_dir"] is not None
    if is_chosen or not jax.config.values["jax_enable_compilation_cache"]:
        return
    # `Path.home` raises RuntimeError for a user with no home, as in some containers.
    with contextlib.suppress(OSError, RuntimeError):
        folder = default_folder().resolve()
        for own in (folder.parent.parent, folder.parent, folder):
            own.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.monitoring.register_event_listener(
                lambda event, **_: trim(folder) if event == _WRITING else None
            )


@contextlib.contextmanager
def compiling_afresh() -> Iterator[None]:
    """A scope in which no program is read from disk, so that compiling can be timed."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    # JAX otherwise remembers whether the cache was on at its first use.
    reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        reset_cache()


def _is_private(folder: Path) -> bool:
    """Whether no other user can write in it, or swap it or a folder above it for another."""
    if os.name != "posix":
        return True
    own, *above = (path.stat() for path in (folder, *folder.parents))
    shared = stat.S_IWGRP | stat.S_IWOTH
    is_own = own.st_uid == os.getuid() and not own.st_mode & shared
    return (
        is_own
        and os.access(folder, os.W_OK)
        and all(
            x.st_uid in (0, os.getuid()) and (not x.st_mode & shared or x.st_mode & stat.S_ISVTX)
            for x in above
        )
    )


def trim(folder: Path, most_bytes: int = MOST_BYTES) -> None:
    """Delete the programs that were used longest ago, until the rest fit."""
    # Another process may be doing the same, and the next write tries again.
    with contextlib.suppress(OSError):
        files = [(path, path.stat()) for path in folder.glob("*-cache")]
        files.sort(key=lambda file: max(file[1].st_atime, file[1].st_mtime), reverse=True)
        total = 0
        for path, facts in files:
            total += facts.st_size
            is_abandoned = facts.st_size == 0 and facts.st_mtime < time.time() - _SECONDS_TO_WRITE
            if total > most_bytes or is_abandoned:
                path.unlink(missing_ok=True)
