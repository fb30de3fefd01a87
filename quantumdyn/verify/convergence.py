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
from ..errors import AccuracyWarning, Status
from .distances import Distances
from .outputs import (
    on_host,
    outcomes,
)
from .report import Table, Verdict, positive_number, require_values

_FINER_IF_SMALLER = {"dt", "step", "tol", "spacing", "dx"}
_FINER_IF_LARGER = {"levels", "points"}
# An error that falls more slowly than this power of the setting has stopped falling.
_SLOWEST_ORDER = 0.25
_LARGEST_SETTLED = 0.2
_HIGHEST_FIXED_ORDER, _STEEPEST_ORDER = 14.0, 200.0


@dataclass(frozen=True, repr=False)
class ConvergenceStudy(Verdict):
    """What `convergence_study` found. Errors are relative.

    Attributes:
        ok: Whether the answer settles, and `error` is within `tol` if that was given.
        settings: The values that `name` took, from coarse to fine.
        errors: For each, the distance from the reference, or without one from the next finer run.
        orders: The order that each run shows with the coarser ones, or NaN.
        order: The observed order: the power of the setting in the error, above the floor.
        floor: The level at which the error stopped falling, or None if it did not.
        error: An estimate, on the high side, of the error of the finest run.
        sufficient: The coarsest setting from which on the error is within `tol`, or None.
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
            return f"The answer does not settle in `{self.name}`: it is off by {self.error:.1e}."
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
    fn: Callable[..., Any], axis: Mapping[str, Any], *, reference: Any = None, tol: Any = None
) -> ConvergenceStudy:
    """Call `fn` at ever finer values of one setting, such as a step, `tol`, a grid or a Fock cut.

    Results are compared by their states. Those of a lower Fock cut are padded with zeros, and on
    grids of different sizes the observables are compared instead.

    Args:
        fn: Takes the setting as a keyword, and returns a result, arrays, or any pytree of those.
        axis: The name of the setting and its values from coarse to fine, as `{"dt": [...]}`.
        reference: The exact answer, in the form that `fn` returns. For a result, it may be the
            final state or all the states.
        tol: The relative error that is acceptable.

    Example:
        >>> H = qd.sigmaz() + qd.signals.Cosine(1.0, 2.0) * qd.sigmax()
        >>> def solve(dt):
        ...     return qd.sesolve(H, [1, 0], [0, 4], method=qd.methods.Magnus4(dt=dt))
        >>> round(qd.verify.convergence_study(solve, {"dt": [0.2, 0.1, 0.05]}).order)
        4
    """
    if not callable(fn):
        raise ValueError(f"`fn` must be a function, got {type(fn).__name__}")
    require_values((axis, reference, jnp.zeros(())), "convergence_study")
    name, settings = _as_axis(axis, 3 if reference is None else 2)
    tol = None if tol is None else positive_number(tol, "tol")
    with warnings.catch_warnings():
        # Coarse runs are meant to be inaccurate.
        warnings.simplefilter("ignore", AccuracyWarning)
        values = [on_host(fn(**{name: setting})) for setting in settings.tolist()]

    distance, finer = Distances(), values[1:] if reference is None else [reference] * len(values)
    errors = np.array([distance(*pair) for pair in [*zip(values, finer, strict=False)][::-1]])[::-1]
    spacings = settings if settings[0] > settings[-1] else 1 / settings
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
    bounds = errors if reference is not None else _bounds(errors, spacings, orders[-1], floor)

    status = Status(max((np.max(x.status) for x in outcomes(values[-1])), default=0))
    notes = [f"At the finest setting the solver reports: {status.message}."] if status else []
    notes += [f"`{key}` changed shape, and went uncompared." for key in sorted(distance.skipped)]
    if settles and floor is not None:
        other = "" if name == "tol" else ", or by the solver's `tol` if its steps adapt"
        notes.append(f"The floor is set by rounding{other}.")
    within = np.logical_and.accumulate(bounds[::-1] <= (tol or 0))[::-1]
    padding = [np.nan] * (len(settings) - len(errors))
    return ConvergenceStudy(
        ok=settles and (tol is None or bool(within[-1])) and status <= Status.INACCURATE,
        name=name,
        settings=settings,
        errors=np.append(errors, padding),
        orders=np.append(orders, padding),
        order=float(np.median(falling[-3:])) if settles and len(falling) else None,
        floor=floor if settles else None,
        error=float(bounds[-1]),
        tol=tol,
        sufficient=settings[within].tolist()[0] if settles and tol and within[-1] else None,
        notes=notes,
        values=values,
        _measure="change to the next" if reference is None else "error",
        _settles=settles,
    )


def _highest_floor() -> float:
    return 10 * roundoff() ** 0.5


def _as_axis(axis: Any, fewest: int) -> tuple[str, np.ndarray]:
    if not isinstance(axis, Mapping) or len(axis) != 1 or not isinstance(next(iter(axis)), str):
        raise ValueError(
            f'`axis` must be one name with its values, as `{{"dt": [...]}}`, got {axis!r}'
        )
    ((name, given),) = axis.items()
    values = as_numbers(given, f"axis[{name!r}]", real=True, ndim=1)
    steps = np.sign(np.diff(values))
    if len(values) < fewest or not np.all((values > 0) & (values < np.inf)):
        raise ValueError(
            f"`axis[{name!r}]` must hold at least {fewest} positive values, got {given}"
        )
    direction = -1 if name in _FINER_IF_SMALLER else 1 if name in _FINER_IF_LARGER else steps[0]
    if direction == 0 or np.any(steps != direction):
        raise ValueError(
            f"`axis[{name!r}]` must go from coarse to fine, each value once, got {given}"
        )
    return name, np.asarray(given) if np.asarray(given).dtype.kind in "iu" else values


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
    changes: np.ndarray, spacings: np.ndarray, order: float, floor: float | None
) -> np.ndarray:
    """Each run's error: its distance from the finest run at most, plus the error of that."""
    finest = changes[-1]
    if floor is None:
        # Twice what remains of a geometric series, and never less than the last change.
        finest = 2 * finest / min((spacings[-2] / spacings[-1]) ** order - 1, 2)
    else:
        finest = max(finest, floor)
    return np.append(np.cumsum(changes[::-1])[::-1], 0) + finest
