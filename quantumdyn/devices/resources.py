"""Cores and free memory."""

import functools
import os
from typing import Any

from .._precision import real_dtype
from ..errors import TooLargeError
from .naming import default_device

_ALWAYS_FITS = 1 << 26


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def even_chunk(points: int, largest: int, workers: int) -> int:
    """The size that gives every worker the same number of chunks, with least padding."""
    rounds = -(-points // (largest * workers))
    return -(-points // (rounds * workers))


def free_bytes(device: Any) -> int:
    """The memory that this process can still take on it."""
    stats = device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    import proclimits
    import psutil

    # Both count the cache of files as free, since the system gives it up on demand.
    machine = psutil.virtual_memory()
    budget = proclimits.get_memory_budget() if host_bytes() < machine.total else None
    return machine.available if budget is None else min(machine.available, budget.available)


def total_bytes(device: Any = None) -> float:
    """All that this process may use of it, or of the default one."""
    stats = (device or default_device()).memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    return host_bytes()


@functools.cache
def host_bytes() -> float:
    """All that this process may use of the host's memory.

    Slurm, containers and systemd set their limits on a cgroup, often several levels above the
    process's own.
    """
    import proclimits
    import psutil

    budget = proclimits.get_memory_budget()
    return psutil.virtual_memory().total if budget is None else budget.limit


def require_memory(needs: dict[str, int], device: Any = None) -> None:
    """Refuse a job that cannot fit. `needs` counts real numbers, by what they are for."""
    needed = sum(needs.values()) * real_dtype().itemsize
    if needed > _ALWAYS_FITS and needed > (available := total_bytes(device)):
        raise TooLargeError(
            f"this needs about {needed / 1e9:.3g} GB of memory, and the device has "
            f"{available / 1e9:.3g} GB. Most of it is for {max(needs, key=needs.__getitem__)}"
        )
