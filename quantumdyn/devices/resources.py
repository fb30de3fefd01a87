"""Cores and free memory."""

import contextlib
import os
from pathlib import Path
from typing import Any

from .._precision import real_dtype
from ..errors import TooLargeError
from .naming import default_device

_ASSUMED_FREE_BYTES = 2 << 30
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
    """Memory still free on it, or a modest guess where that cannot be read."""
    stats = device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    try:
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return _ASSUMED_FREE_BYTES


def total_bytes(device: Any = None) -> float:
    """All that this process may use of it, or of the default one, or infinity if unknown."""
    stats = (device or default_device()).memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    return host_bytes()


def host_bytes() -> float:
    """All that this process may use of the host's memory, or infinity if unknown."""
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require_memory(needs: dict[str, int], device: Any = None) -> None:
    """Refuse a job that cannot fit. `needs` counts real numbers, by what they are for."""
    needed = sum(needs.values()) * real_dtype().itemsize
    if needed > _ALWAYS_FITS and needed > (available := total_bytes(device)):
        raise TooLargeError(
            f"this needs about {needed / 1e9:.3g} GB of memory, and the device has "
            f"{available / 1e9:.3g} GB. Most of it is for {max(needs, key=needs.__getitem__)}"
        )
