"""Refine one setting of a calculation, and watch its answer settle."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq

from .._arrays import as_numbers
from .._precision import roundoff
from .._reports import Table, Verdict, positive_number, require_values
from ..errors import AccuracyWarning
from ..solvers.result import Result
from .distances import Distances
from .outputs import named_outputs, on_host, outcomes, worst_status
from .truncation import truncation_check

_FINER_IF_SMALLER = {"dt", "step", "tol", "spacing", "dx"}
_FINER_IF_LARGER = {"levels", "points"}
# An error that falls more slowly than this power of the setting has stopped falling.
_SLOWEST_ORDER = 0.25
_LARGEST_SETTLED = 0.2
# A change this many times the one before is too sudden to trust by itself.
_CLIFF = 1e-5
_HIGHEST_FIXED_ORDER, _STEEPEST_ORDER = 14.0, 200.0


@dataclass(frozen=True, repr=False)
class ConvergenceStudy(Verdict):
    """What `convergence_study` found. Errors are relative.

    Attributes:
        ok: Whether the answer settles, and `error` is within `tol` if that was given.
        name: The name of the setting.
        settings: The values that `name` took, from coarse to fine.
        errors: For each, the distance from the reference, or without one from the next finer run.
        orders: The order that each run shows with the coarser ones, or NaN.
        order: The observed order: the power of the setting in the error, above the floor.
        floor: The level at which the error stopped falling, or None if it did not.
        error: An estimate, on the high side, of the error of the finest run.
        tol: The error that was asked for, or None.
        sufficient: The coarsest setting from which on the error is within `tol`, or None.
        notes: Remarks on the findings, in words.
        values: What each run returned, on the host.
    """

    ok: bool
    name: str
    settings: np.ndarray
    errors: np.ndarray
    orders: np.ndarray
    order: float | None
    floor: float | None
    error: float
    tol: float | None
    sufficient: float | None
    notes: list[str]
    values: list[Any] = field(repr=False)
    _measure: str = field(repr=False)
    _settles: bool = field(repr=False)

    def _conclusion(self) -> str:
        if not self._settles:
            return (
                f"The answer does not settle in `{self.name}`, and may be off by {self.error:.1e}."
            )
        text = f"The answer converges in `{self.name}`"
        if np.any(self.orders > _HIGHEST_FIXED_ORDER):
            text += " faster than a fixed order would"
        elif self.order is not None:
            text += f" with order {self.order:.3g}"
        text += "" if self.floor is None else f", down to a floor of {self.floor:.1e}"
        text += f". The finest run is within about {self.error:.1e}"
        if self.tol is None:
            return f"{text}."
        if self.sufficient is None:
            return f"{text}, which misses {self.tol:.1e}."
        return f"{text}, and {self.name} = {self.sufficient:g} meets {self.tol:.1e}."

    def _blocks(self) -> list[str | Table]:
        columns = [[None if np.isnan(x) else x for x in c] for c in (self.errors, self.orders)]
        rows = list(zip(self.settings.tolist(), *columns, strict=True))
        return [self._conclusion(), Table((self.name, self._measure, "order"), rows), *self.notes]


def convergence_study(
    fn: Callable[..., Any], settings: Mapping[str, Any], *, reference: Any = None, tol: Any = None
) -> ConvergenceStudy:
    """Call `fn` at ever finer values of one setting, such as a step, `tol`, a grid or a Fock cut.

    Results are compared by their states. Those of a lower Fock cut are padded with zeros, and on
    grids of different sizes the observables are compared instead.

    Args:
        fn: Takes the setting as a keyword, and returns a result, arrays, or any pytree of those.
        settings: The name of the setting and its values from coarse to fine, as `{"dt": [...]}`.
        reference: The exact answer, in the form that `fn` returns. For a result, it may be the
            final state or all the states.
        tol: The relative error that is acceptable.

    Examples:
        >>> H = qd.sigmaz() + qd.signals.Cosine(1.0, 2.0) * qd.sigmax()
        >>> def solve(dt):
        ...     return qd.sesolve(H, [1, 0], [0, 4], method=qd.methods.Magnus4(dt=dt))
        >>> round(qd.verify.convergence_study(solve, {"dt": [0.2, 0.1, 0.05]}).order)
        4
    """
    if not callable(fn):
        raise ValueError(f"`fn` must be a function, got {type(fn).__name__}")
    require_values((settings, reference, jnp.zeros(())), "convergence_study")
    name, ladder = _as_ladder(settings, 3 if reference is None else 2)
    tol = None if tol is None else positive_number(tol, "tol")
    with warnings.catch_warnings():
        # Coarse runs are meant to be inaccurate.
        warnings.simplefilter("ignore", AccuracyWarning)
        values = [on_host(fn(**{name: setting})) for setting in ladder.tolist()]

    distance, finer = Distances(), values[1:] if reference is None else [reference] * len(values)
    errors = np.array([distance(*pair) for pair in [*zip(values, finer, strict=False)][::-1]])[::-1]
    spacings = ladder if ladder[0] > ladder[-1] else 1 / ladder
    orders = _orders(np.maximum(errors, roundoff()), spacings, reference is None)
    last = _last_falling(errors, orders)
    floor = None if last == len(errors) - 1 else float(np.median(errors[last + 1 :]))
    if floor is None:
        # Wild answers can draw closer by chance.
        settles = bool(errors[-1] < _LARGEST_SETTLED * max(1, errors[0]))
    else:
        settles = bool(errors[-1] <= _highest_floor())
    falling = orders[: last + 1][orders[: last + 1] >= _SLOWEST_ORDER]
    # The last fall before a floor is cut short by it.
    falling = falling[:-1] if floor is not None and len(falling) > 1 else falling
    bounds, doubts = errors, list[str]()
    if reference is None:
        least, doubts = _hidden_error(values, errors, name)
        bounds = _bounds(errors, spacings, orders[-1], floor, least)
        settles &= least < _LARGEST_SETTLED and not (doubts and tol is None)

    status = worst_status(outcomes(values[-1]))
    notes = [f"At the finest setting the solver reports: {status.message}."] if status else []
    notes += [
        f"`{key}` went uncompared: it changes shape, or vanishes."
        for key in sorted(distance.skipped)
    ]
    notes += doubts
    if settles and floor is not None and not doubts:
        other = "" if name == "tol" else ", or by the solver's `tol` if its steps adapt"
        notes.append(f"The floor is set by rounding{other}.")
    within = np.logical_and.accumulate(bounds[::-1] <= (tol or 0))[::-1]
    padding = [np.nan] * (len(ladder) - len(errors))
    return ConvergenceStudy(
        ok=settles and (tol is None or bool(within[-1])) and status.has_values,
        name=name,
        settings=ladder,
        errors=np.append(errors, padding),
        orders=np.append(orders, padding),
        order=float(np.median(falling[-3:])) if settles and len(falling) else None,
        floor=floor if settles and not doubts else None,
        error=float(bounds[-1]),
        tol=tol,
        sufficient=ladder[within].tolist()[0] if settles and tol and within[-1] else None,
        notes=notes,
        values=values,
        _measure="change to the next" if reference is None else "error",
        _settles=settles,
    )


def _highest_floor() -> float:
    return 10 * roundoff() ** 0.5


def _as_ladder(settings: Any, fewest: int) -> tuple[str, np.ndarray]:
    if (
        not isinstance(settings, Mapping)
        or len(settings) != 1
        or not isinstance(next(iter(settings)), str)
    ):
        raise ValueError(
            f'`settings` must be one name with its values, as `{{"dt": [...]}}`, got {settings!r}'
        )
    ((name, given),) = settings.items()
    values = as_numbers(given, f"settings[{name!r}]", real=True, ndim=1)
    steps = np.sign(np.diff(values))
    if len(values) < fewest or not np.all((values > 0) & (values < np.inf)):
        raise ValueError(
            f"`settings[{name!r}]` must hold at least {fewest} positive values, got {given}"
        )
    direction = -1 if name in _FINER_IF_SMALLER else 1 if name in _FINER_IF_LARGER else steps[0]
    if direction == 0 or np.any(steps != direction):
        raise ValueError(
            f"`settings[{name!r}]` must go from coarse to fine, each value once, got {given}"
        )
    return name, np.asarray(given) if np.asarray(given).dtype.kind in "iu" else values


def _hidden_error(values: list[Any], changes: np.ndarray, name: str) -> tuple[float, list[str]]:
    """An error that the finest run may have though the last change is small, and why.

    Two settings can make the same run: save times cap a step, and a parity leaves a level empty.
    """
    before, finest = (named_outputs(x) for x in values[-2:])
    pairs = [(before[key], x) for key, x in finest.items() if isinstance(x, Result)]
    tops = [top for a, b in pairs if (top := _top_amplitude(a, b)) is not None]
    if tops:
        top = max(tops)
        doubt = f"The top levels of the finest run still hold an amplitude of {top:.1e}."
        return top, [doubt] if top > max(10 * changes[-1], _highest_floor()) else []
    confirmed = np.any((changes[:-1] > 0) & (changes[:-1] <= _highest_floor()))
    if confirmed or changes[-1] > min(_CLIFF * changes[-2], _highest_floor()):
        return 0.0, []
    if pairs and all(a.final.shape == b.final.shape for a, b in pairs):
        error = max(float(np.max(b.error)) for _, b in pairs)
        doubt = "The last two runs hardly differ, so the solver's own estimate stands."
        return error, [doubt] * (not all(np.all(b.ok) for _, b in pairs))
    doubt = (
        f"The last two runs hardly differ, unlike any before, so `{name}` may have had no effect. "
        "Add a finer setting."
    )
    return float(next((x for x in changes[-2::-1] if x > 0), np.inf)), [doubt]


def _top_amplitude(coarser: Result, finest: Result) -> float | None:
    """In the modes whose cut has changed, if any."""
    if "momentum_edge" in finest.stats or finest._kind == "channel":
        return None
    sizes = zip(coarser._dims or (), finest._dims or (), strict=False)
    modes = [i for i, (a, b) in enumerate(sizes) if a != b]
    return truncation_check(finest, modes=modes).population ** 0.5 if modes else None


def _orders(errors: np.ndarray, spacings: np.ndarray, are_changes: bool) -> np.ndarray:
    """For each error but the first, the p for which C·spacingᵖ explains it and the one before."""
    falls, steps = np.log(errors[:-1] / errors[1:]), np.log(spacings[:-1] / spacings[1:])
    if not are_changes:
        return np.append(np.nan, falls / steps)

    def solved(fall: float, before: float, after: float) -> float:
        def excess(p: float) -> float:
            return p * before + np.log(np.expm1(-p * before) / np.expm1(-p * after)) - fall

        if not excess(1e-6) < 0:
            return 0.0 if np.isfinite(fall) else np.nan
        return (
            brentq(excess, 1e-6, _STEEPEST_ORDER)
            if excess(_STEEPEST_ORDER) > 0
            else _STEEPEST_ORDER
        )

    return np.array([np.nan, *map(solved, falls, steps[:-1], steps[1:])])


def _last_falling(errors: np.ndarray, orders: np.ndarray) -> int:
    """The place of the last error before a plateau, in which errors may scatter."""
    lowest = np.fmin.accumulate(np.where(np.isfinite(errors), errors, np.inf))
    for i in range(len(errors) - 1, 0, -1):
        scatters = errors[i] <= _highest_floor() and errors[i] > 0.7 * lowest[i - 1]
        if orders[i] >= _SLOWEST_ORDER and not scatters:
            return i
    return 0


def _bounds(
    changes: np.ndarray, spacings: np.ndarray, order: float, floor: float | None, least: float
) -> np.ndarray:
    """Each run's error: its distance from the finest run at most, plus the error of that."""
    finest = changes[-1]
    if floor is None:
        # Twice what remains of a geometric series, and never less than the last change.
        finest = 2 * finest / min((spacings[-2] / spacings[-1]) ** order - 1, 2)
    else:
        finest = max(finest, floor)
    return np.append(np.cumsum(changes[::-1])[::-1], 0) + max(finest, least)
