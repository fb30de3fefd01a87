"""Run the points of a sweep on the workers of an executor, a chunk for each task.

Workers may be CPUs and GPUs, and it is not known which will get a task. So a task holds enough
points for the largest chunk, and those that its worker leaves go back to the backlog. Each reply
names the worker's kind, for which a program is then exported.
"""

from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait

import jax
import numpy as np

from .._precision import get_precision
from ..devices.balance import Backlog
from .axes import Axes
from .chunks import CPU_CHUNK_BYTES, SHARE_OF_FREE_MEMORY, Finished, Pace, Sizing
from .pools import FEWEST_IN_FLIGHT, SECONDS_BETWEEN_LOOKS, Pool
from .program import Program
from .tasks import Kind, Reply, Task, key_of, packed_constants, packed_program


class _Dispatcher:
    """The tasks of one run that are `submitted`, and what has been learnt of the workers."""

    def __init__(
        self, program: Program, grid: Axes, backlog: Backlog, sizing: Sizing, pool: Pool
    ) -> None:
        self._program, self._grid, self._backlog = program, grid, backlog
        self._sizing, self._pool = sizing, pool
        self.submitted: dict[Future[Reply], np.ndarray] = {}
        self._paces: dict[Kind, Pace] = {}
        self._workers: set[tuple[str, Kind]] = set()
        self._cargo: dict[str, bytes] = {}
        self._programs: dict[tuple[Kind, int], str] = {}
        self._constants = self._stowed(packed_constants(program))

    def _stowed(self, cargo: bytes) -> str:
        self._cargo[key := key_of(cargo)] = cargo
        return key

    def _key_of_program(self, kind: Kind, size: int) -> str:
        if (kind, size) not in self._programs:
            example = jax.device_get(self._grid.points(np.zeros(size, int)))
            self._programs[kind, size] = self._stowed(packed_program(self._program, example, kind))
        return self._programs[kind, size]

    def _points_a_worker(self) -> int:
        left = len(self._backlog) + sum(map(len, self.submitted.values()))
        return left // len(self._workers)

    def fill_up(self) -> None:
        """Submit tasks until the pool has as many as it should hold."""
        sizes = {kind: pace.size for kind, pace in self._paces.items()}
        programs = {kind: (self._key_of_program(kind, n), n) for kind, n in sizes.items()}
        size, cargo, capacity = 0, {}, FEWEST_IN_FLIGHT  # The first tasks only ask for the kinds.
        if programs:
            # A CPU that took a GPU's task with all the points would keep the others waiting.
            size = min(max(sizes.values()), max(min(sizes.values()), self._points_a_worker()))
            keys = [self._constants, *(key for key, _ in programs.values())]
            cargo = {key: self._cargo[key] for key in keys}
            cargo_bytes = sum(map(len, cargo.values()))
            capacity = self._pool.capacity(size * self._program.output_bytes, cargo_bytes)
        while self._backlog and len(self.submitted) < capacity:
            numbers = self._backlog.take(size)
            points = jax.device_get(self._grid.points(numbers))
            task = Task(points, programs, self._constants, get_precision())
            self.submitted[self._pool.submit(task, cargo)] = numbers

    def received(self, future: Future[Reply]) -> Finished | None:
        """The points that a task finished, if any. Its other points go back to the backlog."""
        numbers, reply = self.submitted.pop(future), future.result()
        count = 0 if reply.leaves is None else len(reply.leaves[0])
        self._backlog.put_back(numbers[count:])
        self._workers.add((reply.worker, reply.kind))
        if reply.kind not in self._paces:
            self._paces[reply.kind] = self._first_pace(reply.kind)
        if reply.lacks_cargo:
            self._pool.send_cargo_again()
        if reply.leaves is None:
            return None
        if count == (pace := self._paces[reply.kind]).size:
            pace.record(reply.seconds, reply.compiling, self._points_a_worker())
            if pace.size != count:
                self.recall()
        return Finished(reply.worker, numbers[:count], reply.leaves, reply.seconds)

    def _first_pace(self, kind: Kind) -> Pace:
        room = CPU_CHUNK_BYTES if kind.platform == "cpu" else SHARE_OF_FREE_MEMORY * kind.gpu_bytes
        fitting = min(max(room / self._program.bytes_per_point, 1), self._grid.size)
        return self._sizing.pace(kind.platform, int(fitting))

    def recall(self) -> None:
        """Take back the tasks that have not started, for a stop or for a new size of chunk."""
        waiting = [future for future in self.submitted if not future.done()]
        self._pool.recall(waiting)
        for future in reversed(waiting):
            if future.cancelled():
                self._backlog.put_back(self.submitted.pop(future))

    @property
    def holds_points(self) -> bool:
        return any(map(len, self.submitted.values()))


def run_remotely(
    program: Program,
    grid: Axes,
    backlog: Backlog,
    sizing: Sizing,
    pool: Pool,
    stop: Callable[[], bool] = lambda: False,
) -> Generator[Finished, None, None]:
    """The chunks as they finish. After `stop()`, only those under way are still to come."""
    dispatcher, is_stopping = _Dispatcher(program, grid, backlog, sizing, pool), False
    try:
        while dispatcher.holds_points or (backlog and not is_stopping):
            if not is_stopping and (is_stopping := stop()):
                dispatcher.recall()
                continue
            if not is_stopping:
                dispatcher.fill_up()
            done = wait(dispatcher.submitted, SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done
            # Results come before errors, so that they are stored.
            for future in sorted(done, key=lambda f: f.cancelled() or bool(f.exception())):
                if future in dispatcher.submitted and (chunk := dispatcher.received(future)):
                    yield chunk
            # The signal may have ended the workers too.
            if is_stopping and not done and not pool.has_workers():
                break
    finally:
        for future in dispatcher.submitted:
            future.cancel()
        pool.close()
