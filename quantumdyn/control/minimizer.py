"""SciPy's L-BFGS-B as a coroutine.

SciPy calls the loss itself, but here a generator does the searching, so that one batched call can
serve all starts. The generator yields what SciPy is `Told`, and is sent SciPy's next `Request`.

With one start, `minimize` runs in the calling thread, and its loss resumes the generator. With
several, each run of `minimize` waits in a thread of its own.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from ..devices.blas import BlasLimit

# A run ends only when it finds no lower point. An ill-conditioned gate needs a long memory.
_OPTIONS = {"maxcor": 40, "ftol": 0, "gtol": 0, "maxiter": 2**31 - 1, "maxfun": 2**31 - 1}

# A value and its gradient.
Answer = tuple[float, np.ndarray]


class Told(NamedTuple):
    """The answer to a request, or the answers to the first evaluations of a new run from zero."""

    answers: Sequence[Answer]
    begins_a_run: bool = False


class Request(NamedTuple):
    point: np.ndarray | None  # the next to evaluate, or None if the run has ended
    has_stepped: bool  # whether the line search accepted the point that was just answered


# Yields the number of a start with what its run is told, and returns why it stopped.
Client = Generator[tuple[int, Told], Request, str]


class _Stopped(Exception):
    """Unwinds `minimize` when no more of its steps are wanted."""


def serve(search: Client, starts: int) -> str:
    """Answer `search` until it returns."""
    limit = BlasLimit()
    try:
        return (_serve_one if starts == 1 else _serve_several)(search, limit)
    except StopIteration as end:
        return end.value
    finally:
        limit.lift()


def _serve_one(search: Client, limit: BlasLimit) -> str:
    _, told = next(search)
    reason = None

    def ask(request: Request) -> Answer:
        nonlocal told, reason
        limit.lift()
        try:
            _, told = search.send(request)
        except StopIteration as end:  # which SciPy might take for a signal to itself
            reason = end.value
        if reason is not None or told.begins_a_run:
            raise _Stopped
        limit.impose()
        return told.answers[0]

    while reason is None:
        limit.impose()
        _minimize(told.answers, ask)
    return reason


def _serve_several(search: Client, limit: BlasLimit) -> str:
    runs: dict[int, _ThreadedRun] = {}
    try:
        start, told = next(search)
        while True:
            limit.impose()
            if told.begins_a_run:
                if start in runs:
                    runs[start].close()
                runs[start] = _ThreadedRun(told.answers)
            else:
                runs[start].answers.put(told.answers[0])
            request = runs[start].requests.get()
            limit.lift()
            if isinstance(request, Exception):
                raise request
            start, told = search.send(request)
    finally:
        for run in runs.values():
            run.close()


def _minimize(known: Sequence[Answer], ask: Callable[[Request], Answer]) -> None:
    """One run from zero. Its first evaluations get the `known` answers, and the others `ask`."""
    replayed, answer, has_stepped = iter(known), known[0], False

    def value(point: np.ndarray) -> float:
        nonlocal answer, has_stepped
        answer = next(replayed, None) or ask(Request(point.copy(), has_stepped))
        has_stepped = False
        return answer[0]

    def gradient(point: np.ndarray) -> np.ndarray:
        # L-BFGS-B wants both at each point, the value first.
        return answer[1].copy()

    def stepped(intermediate_result: object) -> None:
        nonlocal has_stepped
        has_stepped = True

    with contextlib.suppress(_Stopped):
        zero = np.zeros_like(answer[1])
        minimize(value, zero, method="L-BFGS-B", jac=gradient, callback=stepped, options=_OPTIONS)
        ask(Request(None, has_stepped))


class _ThreadedRun:
    """`_minimize` in a thread of its own. It must be closed."""

    def __init__(self, known: Sequence[Answer]) -> None:
        self.requests: queue.SimpleQueue[Request | Exception] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[Answer | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(known,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.answers.put(None)
        self._thread.join()

    def _run(self, known: Sequence[Answer]) -> None:
        try:
            _minimize(known, self._ask)
        except Exception as error:
            self.requests.put(error)

    def _ask(self, request: Request) -> Answer:
        self.requests.put(request)
        if (answer := self.answers.get()) is None:
            raise _Stopped
        return answer
