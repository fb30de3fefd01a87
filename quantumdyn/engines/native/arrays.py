"""The numbers of a problem, gathered into the few buffers that the engine is handed."""

import array
from typing import NamedTuple

import jax
import numpy as np

from ..._arrays import Numbers
from ..._precision import complex_dtype, real_dtype
from ...errors import Status
from ...linalg.split import Split

# A larger concrete array is a buffer of its own, which spares a copy.
_LARGEST_POOLED = 4096
# The kinds of number whose rounding the motion magnifies.
_OF_THE_MOTION = (Status.BAD_SIGNAL, Status.BAD_OPERATOR, Status.BAD_TIMES, Status.BAD_RATE)


class View(NamedTuple):
    """Real numbers in a buffer, and the status of a solve in which one is not finite."""

    buffer: int
    start: int
    length: int
    stride: int
    status: int


class Arrays:
    """Numbers the views that a description refers to.

    Concrete numbers stay in double precision. Their buffers are typed as pairs of 32-bit words,
    which JAX leaves alone in single precision too. Small ones share the first buffer, the pool.
    """

    def __init__(self) -> None:
        self.views: list[View] = []
        self.has_traced_motion = False
        self._pool = array.array("d")
        self._buffers: list[Numbers] = []
        # By `id`, with the object itself, so that no other can take its `id`.
        self._known: dict[int, tuple[object, Split]] = {}

    @property
    def buffers(self) -> list[Numbers]:
        return [np.frombuffer(self._pool, np.uint32).copy(), *self._buffers]

    def add(self, numbers: Numbers | Split, status: Status = Status.OK) -> Split:
        """The views of the real and the imaginary part, in row-major order."""
        if id(numbers) not in self._known:
            if isinstance(numbers, Split):
                views = numbers.map(lambda part: self._add(part, status).re)
            else:
                views = self._add(numbers, status)
            self._known[id(numbers)] = numbers, views
        return self._known[id(numbers)][1]

    def add_real(self, numbers: Numbers, status: Status = Status.OK) -> int:
        return self.add(numbers, status).parts[0]

    def add_apart(self, numbers: Numbers, status: Status) -> tuple[int, int]:
        """The view of real numbers that have a buffer to themselves, and the number of that."""
        self._buffers.append(numbers)
        self.views.append(View(len(self._buffers), 0, np.size(numbers), 1, status))
        return len(self.views) - 1, len(self._buffers)

    def read(self, view: int) -> np.ndarray:
        """The concrete numbers of a view. Those of the pool are copied, since it may yet grow."""
        buffer, start, length, stride, _ = self.views[view]
        span = slice(start, start + length * stride, stride)
        return self._buffers[buffer - 1].view(float)[span] if buffer else np.array(self._pool[span])

    def _add(self, numbers: Numbers, status: Status) -> Split:
        if isinstance(numbers, jax.core.Tracer):
            self.has_traced_motion |= status in _OF_THE_MOTION
            is_complex = numbers.dtype.kind == "c"
            dtype = complex_dtype() if is_complex else real_dtype()
            typed = numbers if numbers.dtype == dtype else numbers.astype(dtype)
            self._buffers.append(typed)
            return self._views(len(self._buffers), 0, numbers.size, is_complex, status)
        is_complex = np.iscomplexobj(numbers)
        flat = np.ascontiguousarray(numbers, complex if is_complex else float).reshape(-1)
        if flat.size > _LARGEST_POOLED:
            self._buffers.append(flat.view(np.uint32))
            return self._views(len(self._buffers), 0, flat.size, is_complex, status)
        start = len(self._pool)
        self._pool.frombytes(flat.tobytes())
        return self._views(0, start, flat.size, is_complex, status)

    def _views(self, buffer: int, start: int, length: int, is_complex: bool, status: int) -> Split:
        first, parts = len(self.views), 2 if is_complex else 1
        self.views += [View(buffer, start + i, length, parts, status) for i in range(parts)]
        return Split(first, first + 1 if is_complex else None)
