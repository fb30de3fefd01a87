"""Run a function in single and in double precision, and compare."""

import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._precision import default_tol, double_like_single, get_precision, precision, real_dtype
from .._reports import Table, Verdict, positive_number, require_values
from ..engines.choice import engine
from ..errors import AccuracyWarning, QuantumDynError
from ..solvers.calling import taking_notes
from ..solvers.result import Result
from .casting import Caster
from .differences import differences
from .outputs import (
    gaps,
    joined,
    largest_finite,
    named_outputs,
    observable_scales,
    on_host,
    outcomes,
    ratio,
    vanishing,
    worst_status,
)

_SECONDS_FOR_REPEATS, _MOST_REPEATS = 0.3, 15


@dataclass(frozen=True)
class Difference:
    """How far one quantity in single precision is from double, at each of `times` if it has any.

    Attributes:
        rounding: From the run with the same methods and steps, so from the arithmetic alone.
        total: From the run that double precision would make by itself.
        scale: What it is divided by to count towards `ok`, or None if it does not count.
    """

    times: np.ndarray | None
    rounding: np.ndarray
    total: np.ndarray
    scale: float | None


@dataclass(frozen=True)
class RunTime:
    """Seconds for the first call, with any compiling, and for later ones; and the steps taken."""

    first_seconds: float
    seconds: float
    steps: int | None


@dataclass(frozen=True, repr=False)
class PrecisionStudy(Verdict):
    """What `precision_study` found.

    Attributes:
        ok: Whether single precision ran, nothing leaked, and `difference` is within `tol`.
        tol: The relative difference that is acceptable.
        difference: The largest relative difference of a state or a returned array.
        trusted_until: The last save time up to which every state was within `tol`, or None.
        differences: By name, such as `"state"` or `"expect.z"`, the differences at its `times`: the
            `rounding`, from the matched run, and the `total`, from double precision by itself.
        runs: The `first_seconds`, `seconds` and `steps` of `"single"`, `"matched"` and `"double"`.
        refusal: Why single precision gave no values, or None.
        leaks: What stayed in the wrong precision.
        notes: Remarks on the findings, in words.
        values: What each run returned, on the host.
    """

    ok: bool
    tol: float
    difference: float
    trusted_until: float | None
    differences: dict[str, Difference]
    runs: dict[str, RunTime]
    refusal: str | None
    leaks: list[str]
    notes: list[str]
    values: dict[str, Any] = field(repr=False)

    def _conclusion(self) -> str:
        if self.refusal:
            return f"Single precision cannot run this: {self.refusal}"
        if self.leaks:
            return (
                f"The study cannot be trusted: {', '.join(self.leaks)} stayed in the other "
                "precision. Pass such arrays as arguments, or make them inside the function, and "
                "fix no dtype or precision there."
            )
        found = f"it differs from double by {self.difference:.2e}"
        if self.ok:
            return f"Single precision serves: {found}, within {self.tol:.1e}."
        if not np.isfinite(self.difference):
            return (
                "The precisions cannot be compared: a solve failed, or some values are not finite."
            )
        until = "" if self.trusted_until is None else f" It holds up to t = {self.trusted_until:g}."
        if all(
            np.max(d.rounding) <= 0.1 * self.tol * d.scale
            for d in self.differences.values()
            if d.scale
        ):
            until += " Little of that is rounding, so a smaller `tol` in the solves may cure it."
        return f"Single precision does not serve: {found}, more than {self.tol:.1e}.{until}"

    def _blocks(self) -> list[str | Table]:
        quantities = [
            (
                name,
                float(np.max(d.rounding)),
                float(np.max(d.total)),
                None if d.times is None else float(d.times[np.argmax(d.total)]),
            )
            for name, d in self.differences.items()
        ]
        labels = {"matched": "double, matched to single"}
        double = self.runs["double"].seconds
        runs = [
            (
                labels.get(name, name),
                run.steps,
                run.first_seconds,
                run.seconds,
                double / run.seconds,
            )
            for name, run in self.runs.items()
        ]
        return [
            self._conclusion(),
            Table(("largest difference", "from rounding", "in total", "at time"), quantities),
            Table(("run", "steps", "first call (s)", "repeat (s)", "speed-up"), runs),
            *self.notes,
        ]


class _Run(NamedTuple):
    values: Any
    named: dict[str, Any]
    hamiltonians: dict[str, Any]
    timing: RunTime
    leaks: list[str]
    widened: list[str]


def precision_study(fn: Callable[..., Any], *args: Any, tol: Any = None) -> PrecisionStudy:
    """Call `fn(*args)` in single and in double precision, and compare what it returns.

    Double precision runs twice: matched to single precision's tolerances, methods and steps, which
    isolates the rounding, and as it would by itself. Arrays among `args`, and those that `fn` has
    captured, are cast for each run. Every run is repeated, to time it.

    Args:
        fn: Returns a result, a sweep, arrays, or any pytree of those.
        tol: The relative difference that is acceptable. The default is the `tol` of the results
            in single precision, or else 1e-4.

    Examples:
        >>> def precess(end):
        ...     return qd.sesolve(qd.sigmaz() / 3, [0.6, 0.8], [0, end])
        >>> qd.verify.precision_study(precess, 10.0).ok, qd.verify.precision_study(precess, 1e6).ok
        (True, False)
    """
    if not callable(fn):
        raise ValueError(f"`fn` must be a function, got {type(fn).__name__}")
    require_values((args, jnp.zeros(())), "precision_study")
    tol = None if tol is None else positive_number(tol, "tol")
    double, runs, refusal = _run(fn, args, double_like_single(steps=False)), {}, None
    if not double.named:
        raise ValueError(
            "`fn` must return a result or some numbers, or there is nothing to compare"
        )
    try:
        runs["single"] = _run(fn, args, precision("single"))
        runs["matched"] = _run(fn, args, double_like_single(steps=True))
    except (ValueError, QuantumDynError) as error:
        runs, refusal = {}, str(error)
    runs["double"] = double

    found = {} if refusal else _compared(runs["single"], runs["matched"], double)
    solves = [] if refusal else outcomes(runs["single"].values)
    if tol is None:
        with precision("single"):
            asked = [float(np.min(x.tol)) for x in solves if hasattr(x, "tol")]
            tol = min(asked, default=default_tol())
    judged = [np.max(d.total) / d.scale for d in found.values() if d.scale]
    failed = not worst_status(solves).has_values
    difference = float(np.max(judged)) if judged and not failed else np.nan
    leaks = list(dict.fromkeys(leak for run in runs.values() for leak in run.leaks))
    return PrecisionStudy(
        ok=difference <= tol and not leaks,
        tol=tol,
        difference=difference,
        trusted_until=_trusted_until(found, tol),
        differences=found,
        runs={name: run.timing for name, run in runs.items()},
        refusal=refusal,
        leaks=leaks,
        notes=_notes(runs),
        values={name: run.values for name, run in runs.items()},
    )


def _run(fn: Callable[..., Any], args: Any, scope: AbstractContextManager[Any]) -> _Run:
    # Only the XLA engine computes in single precision, as it would on a GPU.
    with scope, engine("xla"), warnings.catch_warnings(), taking_notes() as notes:
        # The report says what they would.
        warnings.simplefilter("ignore", AccuracyWarning)
        cast = Caster()
        fn, args = cast(fn, "fn"), [cast(x, f"args[{i}]") for i, x in enumerate(args)]

        def timed() -> tuple[float, Any]:
            start, values = time.perf_counter(), jax.block_until_ready(fn(*args))
            return time.perf_counter() - start, values

        (first, values), repeats = timed(), [timed()[0]]
        while sum(repeats) < _SECONDS_FOR_REPEATS and len(repeats) < _MOST_REPEATS:
            repeats.append(timed()[0])
        named = named_outputs(values)
        leaks = [f"`{name}`" for name in cast.stuck]
        leaks += [f"the output `{name}`" for name, x in named.items() if _is_foreign(x)]
        leaks += ["a solve"] * bool(notes.precisions - {get_precision()})
        known = {name: notes.hamiltonians.get(id(x)) for name, x in named.items()}
        values = on_host(values)
    counts = [np.sum(x.stats["steps"]) for x in outcomes(values) if isinstance(x, Result)]
    timing = RunTime(first, statistics.median(repeats), int(sum(counts)) if counts else None)
    return _Run(values, named_outputs(values), known, timing, leaks, cast.widened)


def _is_foreign(x: Any) -> bool:
    """Whether JAX computed it in another precision than that in force."""
    x = x.final if isinstance(x, Result) else x
    if not isinstance(x, jax.Array | np.ndarray) or not jnp.issubdtype(x.dtype, jnp.inexact):
        return False
    bits, wanted = jnp.finfo(x.dtype).bits, np.finfo(real_dtype()).bits
    return bits < wanted or (bits > wanted and isinstance(x, jax.Array))


def _shapes(run: _Run) -> dict[str, Any]:
    def shape(x: Any) -> Any:
        return (x.times.shape, x.final.shape, *x.expect) if isinstance(x, Result) else np.shape(x)

    return {name: shape(x) for name, x in run.named.items()}


def _compared(single: _Run, matched: _Run, double: _Run) -> dict[str, Difference]:
    if not _shapes(single) == _shapes(matched) == _shapes(double):
        raise ValueError(
            f"`fn` must return the same shapes in both precisions, got {_shapes(single)} in single "
            f"and {_shapes(double)} in double. Return only what has a fixed shape"
        )
    found = {}
    for name, x in single.named.items():
        others = [run.named[name] for run in (matched, double)]
        if isinstance(x, Result):
            rounding, total = (differences(x, y, double.hamiltonians[name]) for y in others)
            scales = {"state": 1.0}
            if x.states is None:
                # A damped state forgets the errors that it had on the way.
                scales |= {f"expect.{k}": size for k, size in observable_scales(others[1]).items()}
            for key in [key for key in total if key in rounding]:
                times, values = total[key]
                found[joined(name, key)] = Difference(
                    times, rounding[key][1], values, scales.get(key)
                )
        else:
            near, far = (ratio(gaps(x, y).max(initial=0), largest_finite(y)) for y in others)
            found[name] = Difference(None, near, far, 1.0)
    return found


def _trusted_until(found: dict[str, Difference], tol: float) -> float | None:
    ends = []
    for d in found.values():
        if d.times is not None and d.scale:
            within = d.times[np.logical_and.accumulate(d.total <= tol * d.scale)]
            ends.append(float(within[-1]) if within.size else -np.inf)
    return min(ends) if ends and min(ends) > -np.inf else None


def _notes(runs: dict[str, _Run]) -> list[str]:
    notes = []
    for name in [name for name in ("single", "double") if name in runs]:
        solves = outcomes(runs[name].values)
        if worst := worst_status(solves):
            errors = [largest_finite(x.error) for x in solves if hasattr(x, "error")]
            estimate = f" The estimate is {max(errors):.1e}." if errors and worst == 1 else ""
            notes.append(f"In {name} precision the solver reports: {worst.message}.{estimate}")
    for prefix, x in runs["double"].named.items():
        if isinstance(x, Result) and x.states is None:
            notes += [f"`{key}` vanishes, and was not judged." for key in vanishing(x, prefix)]
    if widened := list(dict.fromkeys(runs["double"].widened)):
        notes.append(
            f"{', '.join(f'`{name}`' for name in widened)} came in single precision, so the effect "
            "of that rounding is not seen. Use NumPy arrays, or make them inside the function."
        )
    return notes
