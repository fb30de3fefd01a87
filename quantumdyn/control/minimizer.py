"""SciPy's L-BFGS-B as a coroutine.

SciPy calls the loss itself, but here one batched call serves all starts, wherever each one is. So
each run of `minimize` waits in a thread of its own, and hands out the points that it asks for.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import LibController, ThreadpoolController

# A run ends only when it finds no lower point. An ill-conditioned gate needs a long memory.
_OPTIONS = {"maxcor": 40, "ftol": 0, "gtol": 0, "maxiter": 2**31 - 1, "maxfun": 2**31 - 1}

# A value and its gradient.
Answer = tuple[float, np.ndarray]

# The number of BLAS threads is the whole process's, so one caller at a time may change it.
_blas_lock = threading.Lock()


class Request(NamedTuple):
    point: np.ndarray | None  # the next to evaluate, or None if the run has ended
    has_stepped: bool  # whether the line search accepted the point that was just answered


class _Stopped(Exception):
    """Unwinds `minimize` when no more steps are wanted."""


class Minimizer:
    """One run from zero, whose first evaluations get the `known` answers. It must be closed."""

    def __init__(self, known: Sequence[Answer]) -> None:
        self._requests: queue.SimpleQueue[Request | Exception] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Answer | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(known,), daemon=True)
        self._thread.start()
        try:
            self.answer(known[0])
        except BaseException:
            self.close()
            raise

    def answer(self, answer: Answer) -> None:
        """Give the loss at the requested point, and wait for the next `request`."""
        with _one_blas_thread():
            self._answers.put(answer)
            request = self._requests.get()
        if isinstance(request, Exception):
            raise request
        self.request = request

    def close(self) -> None:
        self._answers.put(None)
        self._thread.join()

    def _run(self, known: Sequence[Answer]) -> None:
        count, has_stepped = 0, False

        def loss(point: np.ndarray) -> Answer:
            nonlocal count, has_stepped
            if count >= len(known):
                self._requests.put(Request(point.copy(), has_stepped))
            answer = known[count] if 0 < count < len(known) else self._answers.get()
            if answer is None:
                raise _Stopped
            count, has_stepped = count + 1, False
            return answer[0], answer[1].copy()

        def stepped(intermediate_result: object) -> None:
            nonlocal has_stepped
            has_stepped = True

        try:
            zero = np.zeros_like(known[0][1])
            minimize(loss, zero, method="L-BFGS-B", jac=True, callback=stepped, options=_OPTIONS)
            self._requests.put(Request(None, has_stepped))
        except Exception as error:
            self._requests.put(error)


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """OpenBLAS shares out even L-BFGS-B's small triangular solves.

    On a busy machine, waiting for its threads makes a step ten times slower.
    """
    with _blas_lock:
        counts = [(library, library.get_num_threads()) for library in _blas_libraries()]
        try:
            for library, _ in counts:
                library.set_num_threads(1)
            yield
        finally:
            for library, count in counts:
                library.set_num_threads(count)


@functools.cache
def _blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers
