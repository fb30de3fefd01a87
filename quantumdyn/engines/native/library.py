"""Load the C++ engine, and call it: directly, or through XLA's foreign function interface."""

import contextlib
import ctypes
import enum
import functools
import importlib.util
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from ..._progress import progress_bar
from ...errors import TooLargeError
from ..implicit.service import serve

TARGET, DERIVATIVE_TARGET = "quantumdyn_native", "quantumdyn_native_derivative"
CIRCUIT_TARGET = "quantumdyn_native_circuit"

_LEVELS = ("baseline", "avx2", "avx512")
_SECONDS_BETWEEN_LOOKS = 0.1
# The progress of a whole column.
_MILLIONTHS = 1_000_000
# XLA takes over an array that is aligned like this, with no copy.
_ALIGNMENT = 64
_TYPES = {"float64": 0, "complex128": 0, "uint32": 0, "float32": 1, "complex64": 1, "int32": 2}


_Entry = Callable[..., int]


class _Outcome(enum.IntEnum):
    SOLVED = 0
    REFUSED = 1
    OUT_OF_MEMORY = 2
    STOPPED = 3


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("members", ctypes.c_int64),
        ("size", ctypes.c_int64),
        ("type", ctypes.c_uint8),
    )


class Monitor(ctypes.Structure):
    """As in `native/problem.h`."""

    _fields_ = (
        *(("stop", ctypes.c_int64), ("progress", ctypes.c_int64)),
        *((name, ctypes.c_double) for name in ("until", "covered", "clock")),
        *(("steps", ctypes.c_int64), ("actions", ctypes.c_int64)),
    )


@functools.cache
def built_levels() -> dict[str, Path]:
    """The libraries that this processor can run, by instruction set, with the widest last."""
    package = importlib.util.find_spec("quantumdyn_native")
    folders = None if package is None else package.submodule_search_locations
    installed = next(iter(folders or ()), None)
    # A developer may name the folder of another build, such as one with a sanitizer.
    folder = os.environ.get("QUANTUMDYN_NATIVE", installed)
    paths = {path.stem[3:]: path for path in Path(folder).glob("lib*.so")} if folder else {}
    if "baseline" not in paths:
        return {}
    widest = ctypes.CDLL(str(paths["baseline"])).quantumdyn_vector_level()
    return {level: paths[level] for level in _LEVELS[: widest + 1] if level in paths}


def is_built() -> bool:
    return bool(built_levels())


@functools.cache
def loaded(level: str | None = None) -> ctypes.CDLL:
    """The library of an instruction set, by default the widest."""
    library = ctypes.CDLL(str(built_levels()[level or list(built_levels())[-1]]))
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    for function in (library.quantumdyn_solve, library.quantumdyn_circuit):
        function.argtypes = (pointer, size, pointer, size, size, pointer, pointer, size)
    library.quantumdyn_set_implicit_service(serve)
    return library


@functools.cache
def register() -> None:
    """Make the targets known to XLA, which must precede compiling a program that calls one."""
    derivative = jax.ffi.pycapsule(loaded().quantumdyn_derivative_handler)
    jax.ffi.register_ffi_target(DERIVATIVE_TARGET, derivative)
    circuit = jax.ffi.pycapsule(loaded().quantumdyn_circuit_handler)
    jax.ffi.register_ffi_target(CIRCUIT_TARGET, circuit)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(loaded().quantumdyn_handler))


def empty(
    shape: tuple[int, ...], dtype: np.dtype, allocate: Callable[..., np.ndarray] = np.empty
) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    try:
        memory = allocate(size + _ALIGNMENT, np.uint8)
    except MemoryError:
        raise TooLargeError(f"a result of {size / 1e9:.3g} GB does not fit into memory") from None
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def call(
    description: np.ndarray,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    columns: int,
) -> None:
    """Solve one member into the `outputs`. A long solve shows its progress, and stops on Ctrl-C."""
    _call_watched(loaded().quantumdyn_solve, description, inputs, outputs, columns)


def call_circuit(
    description: np.ndarray,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    *,
    is_brief: bool,
) -> None:
    """The same for a task of the gate kernels. One that `is_brief` runs in this thread."""
    entry = loaded().quantumdyn_circuit
    if not is_brief:
        return _call_watched(entry, description, inputs, outputs, 1)
    arrays = [x[None] for x in (*inputs, *outputs)]
    _raise_if_failed(*_enter(entry, description, arrays, len(inputs), Monitor()))


def _call_watched(
    entry: _Entry,
    description: np.ndarray,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    columns: int,
) -> None:
    monitor, arrays = Monitor(), [x[None] for x in (*inputs, *outputs)]
    with solving(description, arrays, len(inputs), monitor, entry) as done:
        if not done.wait(_SECONDS_BETWEEN_LOOKS):
            _show_progress(done, monitor, columns)


@contextlib.contextmanager
def solving(
    description: np.ndarray,
    arrays: Sequence[np.ndarray],
    input_count: int,
    monitor: Monitor,
    entry: _Entry | None = None,
) -> Iterator[threading.Event]:
    """A scope in which the engine runs, until the event is set or the scope is left.

    The `arrays` are the inputs and then the outputs, each with a first axis of members.
    """
    chosen, outcomes, finished = entry or loaded().quantumdyn_solve, [], threading.Event()

    def run() -> None:
        try:
            outcomes.append(_enter(chosen, description, arrays, input_count, monitor))
        finally:
            finished.set()

    # Python handles signals only between its own instructions, so the engine gets another thread.
    threading.Thread(target=run, name="quantumdyn solve").start()
    try:
        yield finished
    finally:
        monitor.stop = 1
        finished.wait()
    _raise_if_failed(*outcomes[0])


def _enter(
    entry: _Entry,
    description: np.ndarray,
    arrays: Sequence[np.ndarray],
    input_count: int,
    monitor: Monitor,
) -> tuple[int, str]:
    """The outcome, and the engine's message."""
    buffers = (_Buffer * len(arrays))(*map(_as_buffer, arrays))
    words = description.ctypes.data, description.size
    counts = input_count, len(arrays) - input_count
    message = ctypes.create_string_buffer(256)
    outcome = entry(*words, buffers, *counts, ctypes.byref(monitor), message, len(message))
    return outcome, message.value.decode()


def _raise_if_failed(outcome: int, message: str) -> None:
    if outcome == _Outcome.OUT_OF_MEMORY:
        raise TooLargeError("the states that this solve works with do not fit into the free memory")
    if outcome == _Outcome.REFUSED:
        raise ValueError(f"the native engine refused a problem: {message}")


def _as_buffer(array: np.ndarray) -> _Buffer:
    code = _TYPES[array.dtype.name]
    return _Buffer(array.ctypes.data, len(array), array[:1].nbytes // (4 if code else 8), code)


def _show_progress(finished: threading.Event, monitor: Monitor, columns: int) -> None:
    with progress_bar(100, "%", None) as bar:
        while not finished.wait(_SECONDS_BETWEEN_LOOKS):
            bar.update(100 * monitor.progress // (_MILLIONTHS * columns) - bar.n)
        bar.update(100 - bar.n)
