"""The commands that run and inspect a job."""

import argparse
import contextlib
import errno
import json
import re
import sys
import time
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from ._precision import get_precision, set_precision
from .parallel.job import Job
from .parallel.stopping import stopping_on_signals
from .parallel.summary import JobSummary

if TYPE_CHECKING:
    import distributed

_REFUSED, _UNFINISHED = 2, 3
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ADDRESS = re.compile(r"\w+://.*|[^/\\]*:\d+")
_SECONDS_FOR_A_SCHEDULER, _SECONDS_TO_CONNECT = 300, 10


def inspect_store(options: argparse.Namespace) -> int:
    summary = Job.inspect(options.store)
    print(summary.to_json() if options.json else summary)
    return _exit_code(summary)


def _exit_code(summary: JobSummary) -> int:
    return _UNFINISHED if summary.done < summary.points else int(not summary.ok)


def run_file(options: argparse.Namespace) -> int:
    # Not a scope, which would override a `set_precision` in the job's file.
    before = get_precision()
    set_precision(options.precision or before)
    try:
        return _run_file(options)
    finally:
        set_precision(before)


def _run_file(options: argparse.Namespace) -> int:
    _keep_compiled_programs(options.cache)
    if (job := load_job(options.file)) is None:
        return _REFUSED
    if options.precision not in (None, get_precision()):
        raise ValueError(f"{options.file} sets {get_precision()} precision, against --precision")
    devices = options.devices and options.devices.split(",")
    with stopping_on_signals(as_a_command=True) as stop, contextlib.ExitStack() as stack:
        client = None
        if options.scheduler is not None:
            if (client := _connected(options.scheduler, stop)) is None:
                return _UNFINISHED
            stack.enter_context(client)
        try:
            summary = job.run(
                options.out, devices=devices, executor=client, progress=not options.quiet, stop=stop
            )
        except Exception as error:
            return _report(error, options.file)
    print(summary)
    return _exit_code(summary)


def _report(error: Exception, file: Path) -> int:
    """Say why a run broke off, in as few words as will do."""
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        message = f"quantumdyn: {error.strerror}. What was stored is kept: make room, and run again"
        print(message, file=sys.stderr)
        return _UNFINISHED
    frames = traceback.extract_tb(error.__traceback__)
    # Dask raises a plain OSError when it cannot reach its scheduler.
    is_unreachable = (
        isinstance(error, OSError) and "distributed/comm" in Path(frames[-1].filename).as_posix()
    )
    if is_unreachable or type(error).__module__.startswith(("distributed.", "concurrent.")):
        print(
            f"quantumdyn: the cluster failed: {error!r}. What was stored is kept", file=sys.stderr
        )
        return _UNFINISHED
    in_job = any(Path(frame.filename) == file.resolve() for frame in frames)
    if not in_job and isinstance(error, ImportError | OSError | ValueError):
        raise error
    traceback.print_exception(error)
    return _REFUSED


def load_job(file: Path) -> Job | None:
    """The file's job, or None after showing what the file raised."""
    if not file.is_file():
        raise ValueError(f"there is no file {file}")
    sys.path.insert(0, str(file.resolve().parent))
    sys.argv = [str(file)]
    # Not by `runpy`, which unlists the module before the job's function has run.
    module = sys.modules["quantumdyn_job"] = types.ModuleType("quantumdyn_job")
    module.__file__, names = str(file.resolve()), vars(module)
    try:
        exec(compile(file.read_bytes(), file.resolve(), "exec"), names)
    except (Exception, SystemExit):
        traceback.print_exc()
        return None
    jobs = {id(x): x for x in names.values() if isinstance(x, Job)}
    if len(jobs) != 1:
        raise ValueError(
            f"{file} must define one job at its top level, as `job = qd.Job(fn, axes)`, and it "
            f"defines {len(jobs)}"
        )
    return next(iter(jobs.values()))


def _keep_compiled_programs(folder: Path | None) -> None:
    if folder is not None:
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _connected(scheduler: str, stop: Callable[[], bool]) -> "distributed.Client | None":
    """A client of the scheduler at this address or in this file, or None after `stop()`."""
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError("--scheduler needs Dask: install quantumdyn's `dask` extra") from error
    file = Path(scheduler)
    if _ADDRESS.fullmatch(scheduler) and not file.is_file():
        return Client(scheduler)
    if not file.parent.is_dir() or file.is_dir():
        raise ValueError(
            f"--scheduler must be an address like tcp://host:8786, or a file in a folder that "
            f"exists, got {scheduler!r}"
        )
    # A batch script starts the scheduler just before this. Until that has written its file, there
    # may be none, half of one, or that of an earlier scheduler which was killed.
    deadline, told = time.monotonic() + _SECONDS_FOR_A_SCHEDULER, ""
    while not stop():
        try:
            return Client(json.loads(file.read_bytes())["address"], timeout=_SECONDS_TO_CONNECT)
        except FileNotFoundError:
            cause = "there is no such file"
        except (ValueError, LookupError, TypeError):
            cause = "it holds no scheduler's address"
        except OSError as error:
            cause = str(error)
        if time.monotonic() > deadline:
            raise ValueError(
                f"found no scheduler by {file} in {_SECONDS_FOR_A_SCHEDULER} s: {cause}"
            )
        if cause != told:
            print(f"quantumdyn: waiting for {file}: {(told := cause)}", file=sys.stderr)
        time.sleep(0.2)
    return None
