"""Keep the host's BLAS to one thread while it works on small matrices."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator

from threadpoolctl import LibController, ThreadpoolController

# The number of BLAS threads is the whole process's. The first limit lowers it, and the last one to
# be lifted puts it back.
_lock = threading.Lock()
_limits: set["BlasLimit"] = set()
_earlier_counts: list[tuple[LibController, int]] = []


class BlasLimit:
    """One BLAS thread, from `impose` until `lift`, which must follow.

    OpenBLAS shares out even small products, and L-BFGS-B's small triangular solves. On a busy
    machine, waiting for its threads makes those ten times slower.
    """

    def impose(self) -> None:
        # SciPy brings a BLAS of its own.
        libraries = _blas_libraries("scipy.linalg" in sys.modules)
        with _lock:
            _limits.add(self)
            for library in libraries:
                if (count := library.get_num_threads()) != 1:
                    _earlier_counts.append((library, count))
                    library.set_num_threads(1)

    def lift(self) -> None:
        with _lock:
            _limits.discard(self)
            while _earlier_counts and not _limits:
                library, count = _earlier_counts.pop()
                library.set_num_threads(count)


@functools.cache
def _blas_libraries(with_scipy: bool) -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextlib.contextmanager
def one_blas_thread(*, if_so: bool = True) -> Iterator[None]:
    limit = BlasLimit()
    try:
        if if_so:
            limit.impose()
        yield
    finally:
        limit.lift()
