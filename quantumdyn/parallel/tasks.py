"""One chunk of a sweep as a task for another process, and what that process does with it.

Workers get the traced program, so they need none of the user's code, and nothing can go stale.
Programs and constants are named by their digests, and a worker keeps the latest ones.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import export

from .._arrays import Numbers
from .._precision import Precision, precision
from ..devices.resources import total_bytes
from ..engines.choice import engine
from ..engines.native import library
from .chunks import padded
from .local import Compiled
from .program import Program, may_factorise

_PROGRAMS_KEPT, _CONSTANTS_KEPT = 8, 2

_programs: collections.OrderedDict[str, Compiled] = collections.OrderedDict()
_constants: collections.OrderedDict[str, list[jax.Array]] = collections.OrderedDict()
_unpacking = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Kind:
    """What decides a worker's program and the size of its chunks."""

    platform: str
    lacks_the_engine: bool  # a CPU without the native build
    gpu_bytes: float

    @classmethod
    def here(cls) -> "Kind":
        if (platform := export.default_export_platform()) == "cpu":
            return cls(platform, not library.is_built(), 0)
        return cls(platform, False, total_bytes())


@dataclasses.dataclass(frozen=True)
class Reply:
    """The outputs for as many of a task's first points as the worker took, which may be none."""

    worker: str
    kind: Kind
    leaves: list[np.ndarray] | None = None
    seconds: float = 0.0
    compiling: float = 0.0
    lacks_cargo: bool = False


def key_of(cargo: bytes) -> str:
    return hashlib.sha256(cargo).hexdigest()


def packed_constants(program: Program) -> bytes:
    return pickle.dumps(jax.device_get(program.constants))


def packed_program(program: Program, chunk: dict[str, Numbers], kind: Kind) -> bytes:
    ours = [
        export.DisabledSafetyCheck.custom_call(target)
        for target in (library.TARGET, library.DERIVATIVE_TARGET)
    ]
    try:
        with engine("xla") if kind.lacks_the_engine else contextlib.nullcontext():
            exporter = export.export(
                program.flat_and_batched(), platforms=(kind.platform,), disabled_checks=ours
            )
            exported = exporter(jax.device_get(program.constants), chunk)
    except (NotImplementedError, ValueError) as error:
        raise ValueError(f"`fn` cannot be sent to an executor's workers: {error}") from error
    return bytes(exported.serialize())


@dataclasses.dataclass(frozen=True)
class Task:
    """Points for whichever worker gets them. It does one chunk, of the size for its kind."""

    points: dict[str, Numbers]
    programs: dict[Kind, tuple[str, int]]  # the key of each, and its chunk's size
    constants: str
    precision: Precision

    def __call__(
        self, cargo: Mapping[str, bytes], is_recalled: Callable[[], bool] = lambda: False
    ) -> Reply:
        kind = Kind.here()
        reply = functools.partial(Reply, f"{socket.gethostname()}/{os.getpid()}", kind)
        if kind not in self.programs or is_recalled():
            return reply()
        key, size = self.programs[kind]
        count = min(size, len(next(iter(self.points.values()))))
        with precision(self.precision):
            chunk = {name: x[padded(np.arange(count), size)] for name, x in self.points.items()}
            with _unpacking:
                needs = (key, _programs), (self.constants, _constants)
                if any(name not in kept and name not in cargo for name, kept in needs):
                    return reply(lacks_cargo=True)
                if self.constants not in _constants:
                    _constants[self.constants] = jax.device_put(pickle.loads(cargo[self.constants]))
                constants = _constants[self.constants]
                if key not in _programs:
                    _programs[key] = _compiled(cargo[key], constants, chunk, kind)
                compiled = _programs[key]
                _keep_latest(_programs, key, _PROGRAMS_KEPT)
                _keep_latest(_constants, self.constants, _CONSTANTS_KEPT)
            outcome = compiled.timed((constants, chunk), count, is_recalled)
        return reply() if outcome is None else reply(*outcome, compiled.seconds)


def _keep_latest(kept: collections.OrderedDict[str, Any], used: str, count: int) -> None:
    kept.move_to_end(used)
    if len(kept) > count:
        kept.popitem(last=False)


def _compiled(
    program: bytes, constants: list[jax.Array], chunk: dict[str, Numbers], kind: Kind
) -> Compiled:
    start = time.perf_counter()
    if kind.platform == "cpu" and not kind.lacks_the_engine:
        library.register()
    lowered = jax.jit(export.deserialize(bytearray(program)).call).lower(constants, chunk)
    run = lowered.compile()
    # A GPU's chunk is sized for its whole memory, and a Dask worker has a thread for each core.
    runs_alone = kind.platform != "cpu" or may_factorise(lowered)
    return Compiled(lambda arguments: run(*arguments), runs_alone, time.perf_counter() - start)
