"""Minimise a loss by its gradient."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, as_integer
from .._hints import tracing_users_code
from .._precision import default_tol
from .._progress import progress_bar
from .._pytree import Module
from ..devices.meshes import lending, plain_devices
from ..errors import BadValueError, Status, warn_inaccurate
from ..signals.checks import positive, real_scalar
from .descent import Rules, Walk
from .landscape import Landscape, Optax, first_state
from .lbfgs import Memory, Sample
from .minimizer import Client, Told, serve
from .parameters import Layout, Parameters
from .shortfalls import shortfall

if TYPE_CHECKING:
    from tqdm import tqdm

_TIGHTER = 100.0
# What `max_seconds` must leave time for, in evaluations: the next, and the more accurate last one.
_RESERVED_EVALUATIONS = 3


class _Search(NamedTuple):
    """What an optimisation starts from, with one entry of each list for each start."""

    parameters: Parameters
    optimizer: Any
    layout: Layout
    fixed: list[list[Numbers]]
    points: list[np.ndarray]
    best_points: list[np.ndarray]
    memories: list[Any]
    units: list[np.ndarray]
    histories: np.ndarray
    has_stepped: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Optimized:
    """The outcome of `optimize`. Pass it back as `initial` to go on.

    Attributes:
        params: The best point found, in the form of `initial`.
        loss: The loss there, computed again with every solve 100 times more accurate.
        history: The best start's loss at each step, as the optimiser saw it.
        reason: Why that start stopped: "target", "stalled", "max_steps", "max_seconds",
            "interrupted", "diverged" or "not finite".
        message: What went wrong in any start, or "".
        all_params: The best point of each start.
        losses: `loss` for each start.
        histories: `(starts, steps)` losses, which are NaN once a start has stopped.
        status: The worst `Status` of the solves at `params`. It is `INACCURATE` too if the
            optimiser had profited from their error.
    """

    params: Any
    loss: float
    history: np.ndarray
    reason: str
    message: str
    all_params: list[Any]
    losses: np.ndarray
    histories: np.ndarray
    _search: _Search | None
    _by_optax: bool
    status: Status = Status.OK

    @property
    def ok(self) -> bool:
        """Whether the best start reached the target or a local minimum, with `status` OK."""
        return self.reason in ("target", "stalled") and self.status == Status.OK

    def __getstate__(self) -> dict[str, Any]:
        # An optimiser is made of closures, which do not pickle.
        return self.__dict__ | {"_search": None}

    def __repr__(self) -> str:
        counts = f"{len(self.history)} steps, {len(self.losses)} starts"
        status = f", {self.status.name}" * (self.status != Status.OK)
        return f"Optimized(loss {self.loss:.3e}, {counts}, stopped by {self.reason!r}{status})"


def optimize(
    loss: Callable[[Any], Any],
    initial: Any,
    *,
    optimizer: Any = None,
    max_steps: int = 500,
    target: float | None = None,
    patience: int | None = None,
    max_seconds: float | None = None,
    starts: int | None = None,
    key: Array | None = None,
    progress: bool | None = None,
    devices: Any = None,
) -> Optimized:
    """Minimise `loss(params)`, a real number, over a `Pulse` or any pytree of numbers.

    Args:
        loss: A function that JAX can trace and differentiate.
        initial: The first point, or an earlier outcome to resume. With `starts`, a function from
            a random key to a first point, or a list of that many.
        optimizer: Any Optax optimiser. The default is L-BFGS, or that of the outcome resumed.
        max_steps: The most entries to add to the history, which begins with `initial`.
        target: Stop when any start's loss is this low.
        patience: Stop a start after this many steps with no progress. The default is 10 with a
            line search, and 200 without.
        max_seconds: Return after about this long, compiling included. The loss is compiled and
            evaluated at `initial` even if that takes longer.
        starts: How many first points to optimise side by side.
        key: The random key that the starts' keys come from.
        progress: Whether to show a bar. By default one appears after two seconds.
        devices: Those that share the members of each `mean_over` and `worst_over` in the loss. The
            default is all of this host's.

    Returns:
        An `Optimized`, whose `params` have the form of a first point.

    Examples:
        >>> def loss(rabi):
        ...     result = qd.sesolve(rabi * qd.sigmax() / 2, qd.basis(2, 0), [0, 1])
        ...     return qd.control.state_infidelity(result, qd.basis(2, 1))
        >>> print(f"{qd.control.optimize(loss, 2.5).params:.5f}")
        3.14159
    """
    max_steps = as_integer(max_steps, "max_steps", least=1)
    seconds = np.inf if max_seconds is None else float(positive(max_seconds, "max_seconds"))
    if np.isnan(seconds):
        raise ValueError("`max_seconds` must be positive, got nan")
    deadline = time.perf_counter() + seconds
    if isinstance(initial, Optimized):
        if starts is not None:
            raise ValueError("`starts` must be left out when resuming, since every start goes on")
        search = _resumed(initial, optimizer)
    else:
        search = _new_search(_first_points(initial, starts, key), optimizer)
    searches_lines = _searches_lines(search)
    if patience is None:
        patience = 10 if searches_lines else 200
    patience = as_integer(patience, "patience", least=1)
    target = float(real_scalar(-np.inf if target is None else target, "target"))

    with lending(plain_devices(devices)):
        landscape = _landscape(loss, search)
    optax = None if search.optimizer is None else Optax(search.optimizer, landscape)
    rules = Rules(optax, max_steps, target, patience, searches_lines)
    walks = _walks(search, landscape)
    for walk in walks:
        walk.begin(rules, search.has_stepped)
    reason = _run(walks, landscape, rules, deadline, progress)
    return _conclude(search, walks, landscape, reason)


def _first_points(initial: Any, starts: int | None, key: Array | None) -> list[Parameters]:
    if starts is None:
        if callable(initial) and not isinstance(initial, Module):
            raise ValueError("`initial` is a function of a key, so `starts` must say how many")
        return [Parameters(initial, "initial")]
    count = as_integer(starts, "starts", least=1)
    if callable(initial) and not isinstance(initial, Module):
        initial = [
            initial(k) for k in jax.random.split(jax.random.key(0) if key is None else key, count)
        ]
    if not isinstance(initial, list | tuple) or len(initial) != count:
        raise ValueError(
            f"with `starts`, `initial` must be a function of a key or a list of {count} points"
        )
    return [Parameters(point, "initial") for point in initial]


def _new_search(points: list[Parameters], optimizer: Any) -> _Search:
    if len(points) > 1:
        _require_alike(points)
    layout = Layout(points[0].varied)
    units = [layout.vector(point.units) for point in points]
    if optimizer is None:
        memories = list(map(Memory, units))
    elif hasattr(optimizer, "init") and hasattr(optimizer, "update"):
        memories = [first_state(optimizer, point.varied) for point in points]
    else:
        raise ValueError(f"`optimizer` must be like `optax.adam(0.01)`, got {optimizer!r}")
    vectors = [layout.vector(point.varied) for point in points]
    fixed, histories = [point.fixed for point in points], np.empty((len(points), 0))
    return _Search(
        points[0], optimizer, layout, fixed, vectors, vectors, memories, units, histories
    )


def _require_alike(points: list[Parameters]) -> None:
    try:
        jax.tree.map(lambda *leaves: np.stack(leaves), *((p.varied, p.fixed) for p in points))
        if not all(map(points[0].is_like, points[1:])):
            raise ValueError("a function, a flag or a module's plain number differs")
    except (TypeError, ValueError) as error:
        raise ValueError(f"the starts must differ in their arrays alone: {error}") from None


def _resumed(earlier: Optimized, optimizer: Any) -> _Search:
    """With the optimiser's memory where that still applies, and else from the best points."""
    search = earlier._search
    if search is None and earlier._by_optax and optimizer is None:
        raise ValueError(
            "an Optax optimiser does not pickle, so pass `optimizer` again. To go on with L-BFGS, "
            "start from the outcome's `params`"
        )
    if search is not None and (optimizer is None or optimizer is search.optimizer):
        if not earlier.message:
            return search
        optimizer = search.optimizer
    points = [Parameters(point, "initial") for point in earlier.all_params]
    return _new_search(points, optimizer)._replace(histories=earlier.histories)


def _searches_lines(search: _Search) -> bool:
    if search.optimizer is None:
        return True
    import optax

    return optax.tree.get(search.memories[0], "value") is not None


def _landscape(loss: Callable[[Any], Any], search: _Search) -> Landscape:
    starts, leaves = search.fixed, search.fixed[0]

    def is_one_number(i: int) -> bool:
        is_real = isinstance(leaves[i], np.ndarray | np.floating) and leaves[i].dtype.kind == "f"
        return is_real and leaves[i].ndim == 0 and all(own[i] == leaves[i] for own in starts)

    # A number that all starts share, such as a duration, is not traced. What follows from it is
    # then worked out once on the host, and hoisted like any other constant.
    traced = [i for i in range(len(leaves)) if not is_one_number(i)]

    def scalar(varied: Sequence[Array], own: Sequence[Array]) -> Array:
        given = dict(zip(traced, own, strict=True))
        params = search.parameters.build(varied, [given.get(i, x) for i, x in enumerate(leaves)])
        with tracing_users_code("a parameter"):
            value = loss(params)
        if not eqx.is_array_like(value) or jnp.shape(value) != () or jnp.iscomplexobj(value):
            kind = jax.typeof(value) if eqx.is_array_like(value) else type(value).__name__
            raise ValueError(f"`loss` must return one real number, got {kind}")
        return value

    return Landscape(scalar, search.layout, [[own[i] for i in traced] for own in starts])


def _walks(search: _Search, landscape: Landscape) -> list[Walk]:
    """No value is trusted from before, since the loss may have changed."""

    def lower(a: Sample, b: Sample) -> Sample:
        return min(a, b, key=lambda x: x.value if np.isfinite(x.value) else np.inf)

    current = landscape.samples(search.points)
    is_at_its_best = search.points is search.best_points or all(
        map(np.array_equal, search.points, search.best_points)
    )
    best = current if is_at_its_best else landscape.samples(search.best_points)
    return list(map(Walk, current, map(lower, current, best), search.memories, search.units))


def _run(
    walks: list[Walk], landscape: Landscape, rules: Rules, deadline: float, progress: bool | None
) -> str:
    """Moves the walks on, and returns the reason to stop of those that have none of their own."""
    if any(walk.reason == "target" for walk in walks):
        return "target"
    if time.perf_counter() > deadline:
        return "max_seconds"
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        bar = None
        if progress is not False:
            bar = stack.enter_context(progress_bar(rules.max_steps, "step", progress))
        return serve(_rounds(walks, landscape, rules, deadline, bar), len(walks))
    return "interrupted"


def _rounds(
    walks: list[Walk], landscape: Landscape, rules: Rules, deadline: float, bar: "tqdm | None"
) -> Client:
    """In each round every walk goes on until it wants a point, and one call evaluates them all."""
    going = {i: walk.trials(landscape, i, rules) for i, walk in enumerate(walks)}
    answers: list[Any] = [None] * len(walks)
    evaluation_seconds = 0.0
    while True:
        points = [walk.best.point for walk in walks]
        for i, trials in list(going.items()):
            try:
                wanted = trials.send(answers[i])
                while isinstance(wanted, Told):
                    wanted = trials.send((yield i, wanted))
                points[i] = wanted
            except StopIteration:
                del going[i]
        if bar is not None and not bar.disable:
            lowest = np.fmin.reduce([walk.best.value for walk in walks])
            bar.set_postfix_str(f"loss {lowest:.3e}", refresh=False)
            bar.update(max(len(walk.history) for walk in walks) - bar.n)
        if not going or any(walk.reason == "target" for walk in walks):
            return "target"
        now = time.perf_counter()
        if now + _RESERVED_EVALUATIONS * evaluation_seconds > deadline:
            return "max_seconds"
        answers = landscape.samples(points)
        evaluation_seconds = time.perf_counter() - now


def _conclude(search: _Search, walks: list[Walk], landscape: Landscape, reason: str) -> Optimized:
    best_points = [walk.best.point for walk in walks]
    seen = np.array([walk.best.value for walk in walks])
    try:
        losses = np.array([sample.value for sample in landscape.samples(best_points, _TIGHTER)])
    except KeyboardInterrupt:
        losses = np.full_like(seen, np.nan)
    # If a tighter solve fails where the loose one did not, the loose value must do, with a warning.
    checked = np.isfinite(losses)
    losses = np.where(checked, losses, np.where(np.isfinite(seen), seen, np.inf))
    winner, message = int(np.argmin(losses)), _failure(walks)

    if not np.isfinite(losses[winner]):
        raise BadValueError(message or "the loss is not finite at `initial`")
    if message:
        warnings.warn(f"{message} The best point so far is kept.", RuntimeWarning, stacklevel=3)
    status = _judged(walks[winner].best, losses[winner] if checked[winner] else None, landscape)

    points = [
        search.parameters.build(jax.device_put(landscape.layout.arrays(point)), fixed)
        for point, fixed in zip(best_points, search.fixed, strict=True)
    ]
    histories = np.full((len(walks), max(len(walk.history) for walk in walks)), np.nan)
    for row, walk in zip(histories, walks, strict=True):
        row[: len(walk.history)] = walk.history
    histories = np.hstack([search.histories, histories])
    return Optimized(
        params=points[winner],
        loss=float(losses[winner]),
        history=histories[winner][~np.isnan(histories[winner])],
        reason=walks[winner].reason or reason,
        message=message,
        all_params=points,
        losses=losses,
        histories=histories,
        status=status,
        _by_optax=search.optimizer is not None,
        _search=search._replace(
            points=[walk.here.point for walk in walks],
            best_points=best_points,
            memories=[walk.memory for walk in walks],
            histories=histories,
            has_stepped=True,
        ),
    )


def _judged(seen: Sample, loss: float | None, landscape: Landscape) -> Status:
    """The status at the best point, with its warnings. `loss` is from more accurate solves."""
    status = Status(seen.status)
    if status != Status.OK and status.has_values:
        warn_inaccurate(f"in the loss at the best point, {shortfall(status, landscape.program)}.")
    if loss is None or landscape.program.hides_a_solve:
        warn_inaccurate(
            "the loss could not be checked at a tighter `tol`: a solve is inside an operation "
            "that cannot be followed, or the check failed or was interrupted."
        )
    elif abs(loss - seen.value) > max(0.1 * abs(loss), 10 * default_tol()):
        warn_inaccurate(
            f"the optimiser saw a loss of {seen.value:.3e}, but with more accurate solves it is "
            f"{loss:.3e}. Resume with a smaller `tol` or `dt`."
        )
        return status or Status.INACCURATE
    return status


def _failure(walks: list[Walk]) -> str:
    failed = [walk.here for walk in walks if walk.reason == "diverged" or not walk.here.finite]
    if not failed:
        return ""
    value, status = failed[0].value, Status(failed[0].status)
    if failed[0].finite:
        cause = f"the loss rose to {value:.3e}, as it does when a learning rate is too large"
    elif np.isfinite(value):
        cause = "the gradient is not finite, as that of `sqrt` or `angle` is not at zero"
    elif status == Status.NOT_FINITE:
        cause = f"the loss is {value}, from its own arithmetic or a signal that is not finite"
    else:
        cause = f"the loss is {value}, because {status.message}"
    which = f"{len(failed)} of {len(walks)} starts stopped" if len(walks) > 1 else "it stopped"
    return f"in the optimisation, {which}: {cause}."
