"""What the short runs of all engines share: their budget, their findings, and windows of time."""

import contextlib
import ctypes
import gc
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import psutil

from .roofline import Work

# Short runs may take this share of the predicted time, but at least and at most so many seconds.
_SHARE_OF_THE_TIME, _LEAST_SECONDS, _MOST_SECONDS = 1 / 20, 0.1, 3.0
# A run ends a little after it is told to.
_CAUTION = 0.85
_SECONDS_BETWEEN_READINGS = 0.005
# A window of this share of the span takes one step, and tells what starting costs.
TINY = 2.0**-24
# Later windows begin here, and grow by this factor, up to the width that any budget allows.
_FIRST_WIDTH, _GROWTH, _WIDEST_BLIND = 2.0**-15, 32, 2.0**-5
_MOST_WINDOWS = 8


class Budget(NamedTuple):
    """The seconds for the short runs of a solve that stands for so many `repeats` of itself."""

    share: float  # of the whole function's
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


class Window(NamedTuple):
    seconds: float
    steps: float = 0.0


Run = Callable[[float, float], Window]


def by_windows(run: Run, budget: Callable[[float], float], *, varies: bool) -> Window:
    """The whole of a solve that cannot be stopped.

    `run(start, width)` solves over only that part of the span, which goes from 0 to 1. Windows grow
    until they fill the budget. If the equation `varies`, the last ones are spread over the span.
    """
    # An empty window has all the set-up and the saves. A program's first steps are slow.
    warming, empty = run(0, TINY), run(0, 0)
    width, starting = TINY, warming
    window, spent = warming, warming.seconds + empty.seconds

    def whole(window: Window, width: float) -> Window:
        # In a window the steps begin cautiously, and the last is cut short.
        parts = zip(window, starting, empty, strict=True)
        extended = (b + max(a - b, (a - c) / 2, 0) / width for a, b, c in parts)
        return window if width >= 1 else Window(*extended)

    while True:
        found = whole(window, width)
        room, pace = budget(found.seconds) - spent, max(found.seconds - starting.seconds, 1e-9)
        affordable = (room - starting.seconds) / pace
        # A window that took hardly more than one step shows only that the solve is no longer.
        is_blind = window.seconds - empty.seconds < 2 * (starting.seconds - empty.seconds)
        if width < _WIDEST_BLIND and (is_blind or affordable > 6 * _GROWTH * width):
            width = min(_GROWTH * width, _WIDEST_BLIND) if width > TINY else _FIRST_WIDTH
        elif width < 1 and (found.seconds < room or (is_blind and room > 8 * window.seconds)):
            width = 1 if found.seconds < room else min(4 * width, 1)
        else:
            break
        window = run(0, width)
        spent, starting = spent + window.seconds, min(starting, window)

    count = int(np.clip(room / (4 * starting.seconds), 1, _MOST_WINDOWS if varies else 1))
    last = min((room / count - starting.seconds) / pace, 1 / count)
    if last * count < 1.5 * width:
        return found
    starts = (np.arange(count) + 0.5) / count - last / 2 if varies else [0.0]
    return whole(Window(*np.mean([run(start, last) for start in starts], 0)), last)


class Stopwatch:
    """A `Run` that adds up its seconds."""

    def __init__(self, run: Run) -> None:
        self._run, self.spent = run, 0.0

    def __call__(self, start: float, width: float) -> Window:
        window = self._run(start, width)
        self.spent += window.seconds
        return window


def clipped(times: np.ndarray, ends: tuple[np.ndarray, np.ndarray], window: tuple[float, float]) -> np.ndarray:
    """The times, moved into a window of the span between these ends."""
    (first, last), (start, width) = ends, window
    low = first + start * (last - first)
    return np.clip(times, low, low + width * (last - first)).astype(times.dtype)
