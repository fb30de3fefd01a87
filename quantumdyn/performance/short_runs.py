"""What the short runs of all engines share: their budget, their findings, and windows of time."""

import contextlib
import ctypes
import gc
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import psutil

from .roofline import Work

# Short runs may take this share of the predicted time, but at least and at most so many seconds.
_SHARE_OF_THE_TIME, _LEAST_SECONDS, _MOST_SECONDS = 1 / 20, 0.1, 3.0
# A run ends a little after it is told to.
_CAUTION = 0.85
_SECONDS_BETWEEN_READINGS = 0.005


class Budget(NamedTuple):
    """Called with a solve's predicted seconds, it gives those that its short runs may take.

    A solve that stands for many `repeats`, as one chunk does for a sweep, earns more time.
    """

    share: float  # this solve's part of the whole function's budget
    repeats: float

    def __call__(self, predicted: float) -> float:
        earned = _SHARE_OF_THE_TIME * self.repeats * predicted
        return _CAUTION * min(max(earned, self.share * _LEAST_SECONDS), self.share * _MOST_SECONDS)


class Finding(NamedTuple):
    """Of a whole call of an engine, as its short runs show it.

    Attributes:
        kernel: The kind of work, and the name of its rate in `Device.native` if it has one.
        seconds: Its time on this machine, with all cores at work.
        steps: Those of one state.
        works: What it consists of, with all its states side by side.
        width: How many states that is.
        working_bytes: What it holds on this machine, however many states there are.
        batch_bytes: What it holds beside that, in proportion to their number.
        xla_bytes: What it would hold on an accelerator.
        spent: The seconds of the short runs.
    """

    kernel: str
    seconds: float
    steps: float
    works: list[Work]
    width: int
    working_bytes: float
    batch_bytes: float
    xla_bytes: float
    spent: float
    compile_seconds: float = 0.0
    notes: tuple[str, ...] = ()


class Memory:
    """The bytes that the process has gained since this was made."""

    def __init__(self) -> None:
        # Freed pages that the allocator keeps would serve the next run unseen. Only glibc has this.
        gc.collect(1)
        with contextlib.suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)
        self._process = psutil.Process()
        self._before, self.peak = self._process.memory_info().rss, 0

    def read(self) -> int:
        gained = max(self._process.memory_info().rss - self._before, 0)
        self.peak = max(self.peak, gained)
        return gained

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_SECONDS_BETWEEN_READINGS):
                self.read()

        thread = threading.Thread(target=watch, name="quantumdyn memory")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def clipped(
    times: np.ndarray, ends: tuple[np.ndarray, np.ndarray], window: tuple[float, float]
) -> np.ndarray:
    """The times, moved into a window of the span between these ends."""
    (first, last), (start, width) = ends, window
    low = first + start * (last - first)
    return np.clip(times, low, low + width * (last - first)).astype(times.dtype)
