"""Run the blocks of a sweep through a `concurrent.futures` executor.

Workers get the traced program, so they need none of the user's code, and nothing can go stale.
"""

import collections
import contextlib
import hashlib
import os
import socket
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import export

from .._precision import Precision, get_precision, precision
from ..engines.choice import engine
from ..engines.native import library
from .axes import Axes
from .local import Finished, in_turn, padded
from .program import Program, may_factorise

# Submitted blocks, which bounds the memory, and the number of workers that can be kept busy.
_FEWEST_IN_FLIGHT, _MOST_IN_FLIGHT, _BYTES_IN_FLIGHT = 16, 1024, 256 << 20
_PROGRAMS_KEPT = 4
_SECONDS_BETWEEN_LOOKS = 0.5
_WITHOUT_NATIVE = "a CPU without the native engine"

_compiled: collections.OrderedDict[str, tuple[Any, bool]] = collections.OrderedDict()
_compiling = threading.Lock()


class Parcel(NamedTuple):
    """All that a worker needs, but for the points."""

    key: str
    program: bytes
    platforms: tuple[str, ...]
    precision: Precision
    is_native: bool  # whether it calls the native engine
    constants: list[Any]


def as_executor(executor: Any) -> Any:
    if hasattr(executor, "get_executor"):  # a Dask client
        return executor.get_executor(pure=False)
    if not callable(getattr(executor, "submit", None)):
        raise ValueError(
            "`executor` must be a `concurrent.futures` executor or a Dask client, got "
            f"{type(executor).__name__}"
        )
    return executor


def _packed(program: Program, chunk: Any, platforms: tuple[str, ...]) -> Parcel:
    constants = jax.device_get(program.constants)
    ours = [export.DisabledSafetyCheck.custom_call(library.TARGET)]
    try:
        exporter = export.export(
            program.flat_and_batched(), platforms=platforms, disabled_checks=ours
        )
        exported = exporter(constants, chunk)
    except (NotImplementedError, ValueError) as error:
        raise ValueError(f"`fn` cannot be sent to an executor's workers: {error}") from error
    data, is_native = bytes(exported.serialize()), f"@{library.TARGET}" in exported.mlir_module()
    key = hashlib.sha256(data).hexdigest()
    return Parcel(key, data, platforms, get_precision(), is_native, constants)


def _compile(parcel: Parcel, chunk: Any) -> tuple[Any, bool]:
    with _compiling:
        if parcel.key not in _compiled:
            call = jax.jit(export.deserialize(bytearray(parcel.program)).call)
            lowered = call.lower(parcel.constants, chunk)
            _compiled[parcel.key] = lowered.compile(), may_factorise(lowered)
            if len(_compiled) > _PROGRAMS_KEPT:
                _compiled.popitem(last=False)
        return _compiled[parcel.key]


def run_block(parcel: Parcel, chunks: list[Any], count: int) -> tuple[str, list[np.ndarray] | None]:
    """On a worker: its name and the outputs, or else its platform if it cannot run the program."""
    if (platform := export.default_export_platform()) not in parcel.platforms:
        return platform, None
    if parcel.is_native and platform == "cpu":
        if not library.is_built():
            return _WITHOUT_NATIVE, None
        library.register()
    with precision(parcel.precision):
        (compiled, factorises), parts = _compile(parcel, chunks[0]), []
        for chunk in chunks:
            with in_turn(factorises):
                parts.append(jax.device_get(compiled(parcel.constants, chunk)))
    outputs = [np.concatenate(pieces)[:count] for pieces in zip(*parts, strict=True)]
    return f"{socket.gethostname()}/{os.getpid()}", outputs


def run_remotely(
    program: Program,
    grid: Axes,
    blocks: Iterable[range],
    chunk_size: int,
    executor: Any,
    stop: Callable[[], bool] = lambda: False,
) -> Generator[Finished, None, None]:
    def chunks(block: range) -> list[Any]:
        pieces = (np.arange(i, min(i + chunk_size, block.stop)) for i in block[::chunk_size])
        return [jax.device_get(grid.points(padded(piece, chunk_size))) for piece in pieces]

    if not (waiting := collections.deque(blocks)):
        return
    example = chunks(waiting[0])
    parcel = _packed(program, example[0], (export.default_export_platform(),))
    sent = len(parcel.program) + sum(x.nbytes for x in jax.tree.leaves((parcel.constants, example)))
    each = sent + len(waiting[0]) * program.output_bytes
    most = np.clip(_BYTES_IN_FLIGHT // each, _FEWEST_IN_FLIGHT, _MOST_IN_FLIGHT)
    running: dict[Future[Any], range] = {}
    try:
        while (waiting or running) and not stop():
            while waiting and len(running) < most:
                block = waiting.popleft()
                running[executor.submit(run_block, parcel, chunks(block), len(block))] = block
            for future in wait(running, _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done:
                block, (name, outputs) = running.pop(future), future.result()
                if outputs is not None:
                    yield name, block, outputs
                    continue
                waiting.appendleft(block)
                is_native = parcel.is_native and name != _WITHOUT_NATIVE
                platforms = tuple(
                    dict.fromkeys([*parcel.platforms, "cpu" if name == _WITHOUT_NATIVE else name])
                )
                if (platforms, is_native) != (parcel.platforms, parcel.is_native):
                    with contextlib.nullcontext() if is_native else engine("xla"):
                        parcel = _packed(program, example[0], platforms)
    finally:
        for future in running:
            future.cancel()
