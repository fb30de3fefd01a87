"""The two ways to reach other processes: a `concurrent.futures` executor, and a Dask client.

The *cargo* of a run is its programs and constants, as bytes by their keys. It may be large, and
every task needs it, so a pool sends it as seldom as it can.
"""

import contextlib
import functools
import pickle
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING, Any

from .tasks import Reply, Task

if TYPE_CHECKING:
    import distributed

# Submitted tasks, which bounds the memory, and the number of workers that can be kept busy.
FEWEST_IN_FLIGHT, _MOST_IN_FLIGHT, _BYTES_IN_FLIGHT = 16, 1024, 256 << 20
_TASKS_FOR_A_THREAD = 3
SECONDS_BETWEEN_LOOKS = 0.5


class Pool:
    """An executor, which tells nothing about its workers and cannot address one.

    So the first tasks carry the cargo, and then one more for each that came back for lack of it.
    """

    def __init__(self, executor: Executor) -> None:
        self.name, self._executor = type(executor).__name__, executor
        self._sent: set[str] = set()
        self._loads_owed = 0  # how many of the next tasks must carry the cargo

    def capacity(self, bytes_a_task: int, cargo_bytes: int) -> int:
        """How many tasks to keep submitted."""
        fitting = _BYTES_IN_FLIGHT // (bytes_a_task + cargo_bytes)
        return min(max(fitting, FEWEST_IN_FLIGHT), _MOST_IN_FLIGHT)

    def submit(self, task: Task, cargo: Mapping[str, bytes]) -> Future[Reply]:
        if not self._sent.issuperset(cargo):
            self._sent.update(cargo)
            self._loads_owed = FEWEST_IN_FLIGHT
        carried = cargo if self._loads_owed else {}
        self._loads_owed -= bool(carried)
        return self._executor.submit(task, carried)

    def send_cargo_again(self) -> None:
        self._loads_owed += 1

    def recall(self, futures: Iterable[Future[Reply]]) -> None:
        """Let the tasks that are under way finish, and keep the others from starting."""
        for future in futures:
            future.cancel()

    def has_workers(self) -> bool:
        return True

    def close(self) -> None:
        """Free what the run has left with the executor."""


class DaskPool(Pool):
    """Each piece of cargo is a task of its own, whose result Dask copies once to each worker.

    Unlike scattered data, it survives the loss of every worker. All that is submitted is bytes and
    the standard library, because the scheduler unpickles it and may not have quantumdyn.
    """

    def __init__(self, client: "distributed.Client") -> None:
        super().__init__(client.get_executor(pure=False))
        self._client = client
        self._cargo: dict[str, distributed.Future] = {}
        self._recalls = [uuid.uuid4().hex]
        self._threads, self._counted = 0, -float("inf")

    def _thread_count(self) -> int:
        if time.monotonic() > self._counted + SECONDS_BETWEEN_LOOKS:
            self._threads, self._counted = sum(self._client.nthreads().values()), time.monotonic()
        return self._threads

    def capacity(self, bytes_a_task: int, cargo_bytes: int) -> int:
        # More than can run, which hides the latency and makes an adaptive cluster grow.
        return max(_TASKS_FOR_A_THREAD * self._thread_count(), FEWEST_IN_FLIGHT)

    def submit(self, task: Task, cargo: Mapping[str, bytes]) -> Future[Reply]:
        # A local function is pickled as its code, and not as a name to import. Its annotations go
        # with it, so the one that names a class of ours is a string.
        def quantumdyn_chunk(call: bytes, *pieces: bytes) -> "Reply":
            return pickle.loads(call)(*pieces)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            for key in cargo.keys() - self._cargo.keys():
                self._cargo[key] = self._client.submit(bytes, cargo[key], pure=False)
            call = pickle.dumps(functools.partial(_on_dask, task, list(cargo), self._recalls[-1]))
            # Dask puts the result of each of these in its place.
            pieces: list[Any] = [self._cargo[key] for key in cargo]
            return self._executor.submit(quantumdyn_chunk, call, *pieces)

    def recall(self, futures: Iterable[Future[Reply]]) -> None:
        # Cancelling would also drop the results of those under way. So each looks at an event as
        # it starts, and comes back undone if that is set.
        _event(self._recalls[-1], self._client).set()
        self._recalls.append(uuid.uuid4().hex)

    def has_workers(self) -> bool:
        return self._thread_count() > 0

    def close(self) -> None:
        self._cargo.clear()
        if self._client.status == "running":
            with contextlib.suppress(OSError):
                for name in self._recalls[:-1]:
                    _event(name, self._client).clear()


def _event(name: str, client: "distributed.Client | None" = None) -> "distributed.Event":
    from distributed import Event

    return Event(name, client)


def _on_dask(task: Task, keys: list[str], recall: str, *pieces: bytes) -> Reply:
    is_recalled: Callable[[], bool] = _event(recall).is_set
    return task(dict(zip(keys, pieces, strict=True)), is_recalled)


def as_pool(executor: Any) -> Pool:
    if hasattr(executor, "get_executor"):
        return DaskPool(executor)
    if not callable(getattr(executor, "submit", None)):
        raise ValueError(
            "`executor` must be a `concurrent.futures` executor or a Dask client, got "
            f"{type(executor).__name__}"
        )
    return Pool(executor)
