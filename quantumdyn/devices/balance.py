"""Share blocks of work among workers of unequal speed, as the run goes.

A worker gets more whenever it is free, so shares follow the speeds however those change. Near the
end, measured speeds keep a slow worker from taking what the others would finish sooner.
"""

import collections
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._precision import inherited_scope

# The weight of the latest measurement in a worker's speed.
_LATEST = 0.5


class Backlog:
    """The numbers of the points that are still to do, from which each worker takes its fill."""

    def __init__(self, runs: Iterable[range | np.ndarray]) -> None:
        self._runs = collections.deque(run for run in runs if len(run))
        self._count = sum(map(len, self._runs))

    def __len__(self) -> int:
        return self._count

    def take(self, count: int) -> np.ndarray:
        """The next `count`, or all that are left."""
        parts = [np.zeros(0, int)]
        while count and self._runs:
            run = self._runs.popleft()
            if len(run) > count:
                self._runs.appendleft(run[count:])
                run = run[:count]
            parts.append(np.arange(run.start, run.stop) if isinstance(run, range) else run)
            count, self._count = count - len(run), self._count - len(run)
        return np.concatenate(parts)

    def put_back(self, numbers: np.ndarray) -> None:
        if len(numbers):
            self._runs.appendleft(numbers)
            self._count += len(numbers)


class _Blocks(collections.deque[Any]):
    def take(self, count: int) -> list[Any]:
        return [self.popleft() for _ in range(min(count, len(self)))]


@dataclass(eq=False)
class Worker:
    """`run` takes at most `appetite` blocks. `prepare` comes first, and is not timed."""

    name: str
    run: Callable[[Any], Any]
    appetite: int = 1
    prepare: Callable[[], Any] = lambda: None
    seconds_a_block: float | None = None
    due: float = 0.0  # when its present blocks should be done

    def timed(self, blocks: Sized) -> Any:
        self.prepare()
        start = time.perf_counter()
        outputs = self.run(blocks)
        latest = (time.perf_counter() - start) / len(blocks)
        self.seconds_a_block = _LATEST * latest + (1 - _LATEST) * (self.seconds_a_block or latest)
        return outputs


def apportioned(speeds: Any, count: int, limits: Any = np.inf) -> np.ndarray:
    """How many of `count` blocks each takes for the soonest end, if possible within `limits`."""
    taken = np.zeros(len(speeds), int)
    for _ in range(count):
        taken[np.lexsort([(taken + 1) / speeds, taken + 1 > limits])[0]] += 1
    return taken


def _would_delay(worker: Worker, others: list[Worker], waiting: int, now: float) -> bool:
    """Whether the others would do all that is waiting before this one had done its next share."""
    if worker.seconds_a_block is None:
        return False
    finish = now + worker.seconds_a_block * min(worker.appetite, waiting)
    by_then = (
        (finish - max(other.due, now)) // other.seconds_a_block
        for other in others
        if other.seconds_a_block and other.due < finish
    )
    return sum(by_then) >= waiting


def share_out(
    blocks: Iterable[Any] | Backlog, workers: list[Worker], stop: Callable[[], bool] = lambda: False
) -> Iterator[tuple[Worker, Any, Any]]:
    """Each worker's blocks and outputs, as they finish. After `stop`, no more are begun.

    A worker gets a list of blocks, or from a `Backlog` an array of points.
    """
    waiting = blocks if isinstance(blocks, Backlog) else _Blocks(blocks)
    idle, scope = list(workers), inherited_scope()
    running: dict[Future[Any], tuple[Worker, Sized]] = {}

    def work(worker: Worker, taken: Sized) -> Any:
        with scope():
            return worker.timed(taken)

    def hand_out() -> None:
        now = time.perf_counter()
        for worker in sorted(idle, key=lambda w: w.seconds_a_block or 0):
            busy = [other for other, _ in running.values()]
            if waiting and not stop() and not _would_delay(worker, busy, len(waiting), now):
                taken = waiting.take(worker.appetite)
                worker.due = now + (worker.seconds_a_block or 0) * len(taken)
                running[pool.submit(work, worker, taken)] = worker, taken
                idle.remove(worker)

    with ThreadPoolExecutor(len(workers)) as pool:
        hand_out()
        while running:
            done = wait(running, return_when=FIRST_COMPLETED).done
            finished = [(future, *running.pop(future)) for future in done]
            idle += [worker for _, worker, _ in finished]
            if not any(future.exception() for future in done):
                hand_out()
            for future, worker, taken in sorted(finished, key=lambda x: bool(x[0].exception())):
                yield worker, taken, future.result()
