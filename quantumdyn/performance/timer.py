"""Time any function, with compiling and transfers apart."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._arrays import as_integer, fresh, is_traced
from .._precision import get_precision
from .._reports import Report, Table, positive_number, require_values, versions
from ..devices.naming import as_device, describe
from ..parallel.swept import Swept
from ..solvers.result import Outcome

_MOST_REPEATS = 1000


@dataclasses.dataclass(frozen=True, repr=False)
class Timing(Report):
    """What `timed` measured.

    Attributes:
        seconds: The median of the repeat calls, with their arguments on the device.
        spread: Their mean distance from that, as a share of it.
        repeats: The number of repeat calls.
        first_seconds: The first call.
        compile_seconds: The part of that which went on tracing and compiling.
        transfer_seconds: Moving the arguments to the device, and the outputs back, once.
        recompiles: Whether repeat calls compiled too.
        ok: Whether `check` passed, or the results were `ok`. None if neither was there.
        inputs: The type and shape of each array among the arguments.
        outputs: The type and shape of each array returned.
        precision: The precision in force.
        device: The device, in words.
        versions: Those of this package, JAX, jaxlib, NumPy and Python.
        value: What the first call returned.
    """

    seconds: float
    spread: float
    repeats: int
    first_seconds: float
    compile_seconds: float
    transfer_seconds: float
    recompiles: bool
    ok: bool | None
    inputs: list[str]
    outputs: list[str]
    precision: str
    device: str
    versions: dict[str, str]
    value: Any = dataclasses.field(repr=False)

    def _blocks(self) -> list[str | Table]:
        verdict = {True: "passed", False: "FAILED", None: "was not made"}[self.ok]
        times = [self.first_seconds, self.compile_seconds, self.transfer_seconds, self.seconds]
        return [
            f"{self.seconds:.3g} s ± {self.spread:.0%} over {self.repeats} calls, on {self.device} "
            f"in {self.precision} precision. The accuracy check {verdict}.",
            Table(["first call s", "compiling s", "transfers s", "repeat s"], [times]),
            *["Repeat calls compile too, and that is in their time."] * self.recompiles,
        ]


@contextlib.contextmanager
def _compiling() -> Iterator[list[tuple[float, float, bool]]]:
    """The start and the end of each piece of tracing or compiling, and whether it is XLA's."""
    spans: list[tuple[float, float, bool]] = []

    def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time, "backend_compile" in event))

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield spans
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)


def _covered(spans: list[tuple[float, float, bool]]) -> float:
    """Spans nest, and each moment counts once."""
    total = reached = 0.0
    for start, end, _ in sorted(spans):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total


def stopwatch(f: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """The seconds until the devices have finished, and the value."""
    start = time.perf_counter()
    value = jax.block_until_ready(f(*args))
    return time.perf_counter() - start, value


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array) or (isinstance(x, np.ndarray) and x.dtype.kind in "biufc")


def _types(tree: Any) -> list[str]:
    return [f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(tree) if _is_array(x)]


def _fetched(tree: Any) -> list[np.ndarray]:
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    parts = (s.data for x in arrays if isinstance(x.dtype, np.dtype) for s in x.addressable_shards)
    return list(map(np.asarray, parts))


def _verdict(value: Any, check: Callable[[Any], Any] | None) -> bool | None:
    def is_result(node: Any) -> bool:
        return isinstance(node, Outcome | Swept)

    flags = [node.ok for node in jax.tree.leaves(value, is_leaf=is_result) if is_result(node)]
    if check is not None:
        passed = np.asarray(check(value))
        if passed.dtype != bool:
            raise ValueError(f"`check` must return true or false, got {passed!r:.60}")
        flags.append(passed)
    return all(bool(np.all(flag)) for flag in flags) if flags else None


def timed(
    fn: Callable[..., Any],
    *args: Any,
    check: Callable[[Any], Any] | None = None,
    device: Any = None,
    repeats: int = 3,
    budget: float = 1.0,
) -> Timing:
    """Time `fn(*args)`, waiting for the device. `fn` is called as it is, with no `jit` added.

    Args:
        fn: The function to time.
        *args: Its arguments.
        check: Takes the first call's value, and says whether it is accurate.
        device: The default device during the calls, to which arrays among the `args` go.
        repeats: The fewest calls after the first.
        budget: Seconds to fill with more of them.

    Examples:
        >>> def flip(end):
        ...     return qd.sesolve(qd.sigmax(), [1, 0], [0, end])
        >>> timing = qd.performance.timed(flip, 1.0, budget=0.01)
        >>> print(timing.ok, timing.recompiles)
        True False
    """
    if not callable(fn):
        raise ValueError(f"`fn` must be a function, got {type(fn).__name__}")
    require_values((args, jax.numpy.zeros(())), "timed")
    least = as_integer(repeats, "repeats", least=1)
    budget = 0.0 if not is_traced(budget) and budget == 0 else positive_number(budget, "budget")
    chosen = as_device(device)

    def placed(x: Any) -> Any:
        stays = not _is_array(x) or (device is None and isinstance(x, jax.Array))
        return x if stays else jax.device_put(fresh(x), device and chosen)

    with contextlib.nullcontext() if device is None else jax.default_device(chosen):
        sending, args = stopwatch(jax.tree.map, placed, args)
        with _compiling() as first_spans:
            first, value = stopwatch(fn, *args)
        fetching, seconds = stopwatch(_fetched, value)[0], list[float]()
        with _compiling() as later_spans:
            while len(seconds) < least or (sum(seconds) < budget and len(seconds) < _MOST_REPEATS):
                seconds.append(stopwatch(fn, *args)[0])
    median = statistics.median(seconds)
    return Timing(
        seconds=median,
        spread=statistics.fmean(abs(s - median) for s in seconds) / median,
        repeats=len(seconds),
        first_seconds=first,
        compile_seconds=min(first, _covered(first_spans)),
        transfer_seconds=sending + fetching,
        recompiles=any(by_xla for *_, by_xla in later_spans),
        ok=_verdict(value, check),
        inputs=_types(args),
        outputs=_types(value),
        precision=get_precision(),
        device=describe(chosen),
        versions=versions(),
        value=value,
    )
