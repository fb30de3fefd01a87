"""Minimise a loss by its gradient."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import as_integer, fresh
from .._precision import default_tol, real_dtype
from ..devices.meshes import lending, plain_devices, unfixed
from ..errors import BadValueError, Status, warn_inaccurate
from ..parallel.program import Program
from ..parallel.progress import progress_bar
from ..signals.checks import positive, real_scalar
from .descent import BLOCK, Stop, Walk, descend, evaluate, line_search_memory
from .parameters import Parameters

_TIGHTER = 100.0
_SECONDS_IN_A_BLOCK = 0.5
_REASONS = {Stop.TARGET: "target", Stop.STALLED: "stalled", Stop.NOT_FINITE: "not finite"}


class _Search(NamedTuple):
    parameters: Parameters
    optimizer: Any
    walks: Walk
    histories: np.ndarray


@dataclasses.dataclass(frozen=True, repr=False)
class Optimized:
    """The outcome of `optimize`. Pass it back as `initial` to go on.

    Attributes:
        params: The best point found, in the form of `initial`.
        loss: The loss there, computed again with every solve 100 times more accurate.
        history: The best start's loss at each step, as the optimiser saw it.
        reason: Why that start stopped: "target", "stalled", "steps", "seconds", "interrupted" or
            "not finite".
        message: What went wrong in any start, or "".
        all_params: The best point of each start.
        losses: `loss` for each start.
        histories: `(starts, steps)` losses, which are NaN once a start has stopped.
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

    def __getstate__(self) -> dict[str, Any]:
        # An optimiser is made of closures, which do not pickle.
        return self.__dict__ | {"_search": None}

    def __repr__(self) -> str:
        counts = f"{len(self.history)} steps, {len(self.losses)} starts"
        return f"Optimized(loss {self.loss:.3e}, {counts}, stopped by {self.reason!r})"


def optimize(
    loss: Callable[[Any], Any],
    initial: Any,
    *,
    optimizer: Any = None,
    steps: int = 500,
    target: float | None = None,
    patience: int | None = None,
    seconds: float | None = None,
    starts: int | None = None,
    key: Array | None = None,
    progress: bool | None = None,
    devices: Any = None,
) -> Optimized:
    """Minimise `loss(params)`, a real number, over a `Pulse` or any pytree of numbers.

    Args:
        initial: The first point, or an earlier outcome to resume. With `starts`, a function from
            a random key to a first point, or a list of that many.
        optimizer: Any Optax optimiser. The default is L-BFGS, or that of the outcome resumed.
        steps: The most steps to take.
        target: Stop when any start's loss is this low.
        patience: Stop a start after this many steps with no progress. The default is 10 with a
            line search, and 200 without.
        seconds: Stop after about this long, not counting compilation.
        starts: How many first points to optimise side by side.
        key: The random key that the starts' keys come from.
        progress: Whether to show a bar. By default one appears after two seconds.
        devices: Those that share the members of each `mean_over` and `worst_over` in the loss. The
            default is all of this host's.

    Examples:
        >>> def loss(rabi):
        ...     result = qd.sesolve(rabi * qd.sigmax() / 2, qd.basis(2, 0), [0, 1])
        ...     return qd.control.state_infidelity(result, qd.basis(2, 1))
        >>> print(f"{qd.control.optimize(loss, 2.5).params:.5f}")
        3.14159
    """
    steps = as_integer(steps, "steps", least=1)
    if isinstance(initial, Optimized):
        if starts is not None:
            raise ValueError("`starts` must be left out when resuming, since every start goes on")
        search = _resumed(initial, optimizer)
    else:
        search = _new_search(_first_points(initial, starts, key), optimizer)
    with lending(plain_devices(devices)):
        program = _traced(loss, search)
    if program.places_itself:
        # An array that is fixed on one device could not join a program on several.
        program.constants, search = unfixed(program.constants), _unfixed(search)
    search = _refreshed(search, program)
    if patience is None:
        patience = 10 if line_search_memory(search.walks.state) else 200
    rules = (
        real_scalar(-np.inf if target is None else target, "target"),
        np.int32(as_integer(patience, "patience", least=1)),
    )
    limit = np.inf if seconds is None else float(positive(seconds, "seconds"))
    search, reason = _run(search, program, steps, rules, limit, progress)
    return _conclude(search, program, reason)


@functools.cache
def _default_optimizer() -> Any:
    import optax

    return optax.lbfgs(memory_size=40)


def _first_points(initial: Any, starts: int | None, key: Array | None) -> list[Parameters]:
    if starts is None:
        if callable(initial) and not isinstance(initial, eqx.Module):
            raise ValueError("`initial` is a function of a key, so `starts` must say how many")
        return [Parameters(initial, "initial")]
    count = as_integer(starts, "starts", least=1)
    if callable(initial) and not isinstance(initial, eqx.Module):
        initial = [
            initial(k) for k in jax.random.split(jax.random.key(0) if key is None else key, count)
        ]
    if not isinstance(initial, list | tuple) or len(initial) != count:
        raise ValueError(
            f"with `starts`, `initial` must be a function of a key or a list of {count} points"
        )
    return [Parameters(point, "initial") for point in initial]


def _new_search(points: list[Parameters], optimizer: Any) -> _Search:
    try:
        pairs = ((point.varied, point.fixed) for point in points)
        varied, fixed = jax.tree.map(lambda *leaves: np.stack(leaves), *pairs)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the starts must differ in their numbers alone: {error}") from None
    # What all starts share stays unbatched, which above all keeps their edges in step.
    if all((x == x[0]).all() for x in jax.tree.leaves(fixed)):
        fixed = None
    varied = jax.tree.map(jnp.asarray, varied)
    if optimizer is None:
        # A user's optimiser has a learning rate in the user's units; this one has no such number.
        optimizer, varied = _default_optimizer(), points[0].rescale(varied)
    zero = jnp.zeros(len(points), np.int32)
    walks = Walk(varied, fixed, _new_state(optimizer, varied), varied, zero, zero, zero)
    return _Search(points[0], optimizer, walks, np.empty((len(points), 0)))


def _new_state(optimizer: Any, points: Any) -> Any:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"`optimizer` must be like `optax.adam(0.01)`, got {optimizer!r}")
    return jax.jit(jax.vmap(optimizer.init))(points)


def _resumed(earlier: Optimized, optimizer: Any) -> _Search:
    """With the optimiser's memory where that still applies, and else from the best points."""
    search = earlier._search
    if search is not None:
        same = optimizer is None or optimizer is search.optimizer
        if same and not (np.asarray(search.walks.stop) == Stop.NOT_FINITE).any():
            return search
        if same and search.optimizer is not _default_optimizer():
            optimizer = search.optimizer
    points = [Parameters(point, "initial") for point in earlier.all_params]
    return _new_search(points, optimizer)._replace(histories=earlier.histories)


def _traced(loss: Callable[[Any], Any], search: _Search) -> Program:
    def scalar(varied: Any, fixed: Any) -> Array:
        value = loss(search.parameters.build(varied, fixed))
        if not eqx.is_array_like(value) or jnp.shape(value) != () or jnp.iscomplexobj(value):
            kind = jax.typeof(value) if eqx.is_array_like(value) else type(value).__name__
            raise ValueError(f"`loss` must return one real number, got {kind}")
        return jnp.asarray(value, real_dtype())

    first = jax.tree.map(lambda x: x[0], jax.device_get(search.walks.point))
    point = {"varied": first, "fixed": fresh(search.parameters.fixed)}
    return Program(scalar, point)


def _unfixed(search: _Search) -> _Search:
    return search._replace(walks=unfixed(search.walks))


def _constants(program: Program, search: _Search) -> Any:
    """What the loss captured, and the fixed numbers, for when all starts share them."""
    return program.constants, fresh(search.parameters.fixed)


def _evaluate(program: Program, points: Any, search: _Search, tighter: float = 1.0) -> Any:
    constants, fixed = _constants(program, search), search.walks.fixed
    outputs = evaluate(program.computation, constants, points, fixed, np.array(tighter))
    return unfixed(outputs) if program.places_itself else outputs


def _refreshed(search: _Search, program: Program) -> _Search:
    """Ready to step. Nothing is trusted from before, since the loss may have changed."""
    import optax

    walks, zero = search.walks, jnp.zeros(search.walks.stop.shape, np.int32)
    best = np.full(zero.shape, np.inf, real_dtype())
    if search.histories.size:
        (value, _), _ = _evaluate(program, walks.best_point, search)
        best = np.where(np.isfinite(value), value, best)
    if line_search_memory(walks.state):
        (value, _), gradient = _evaluate(program, walks.point, search)
        walks = walks._replace(state=optax.tree.set(walks.state, value=value, grad=gradient))
    # Weak types would make the second block compile again.
    walks = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), walks)
    return search._replace(walks=walks._replace(best=jnp.asarray(best), idle=zero, stop=zero))


def _run(
    search: _Search, program: Program, steps: int, rules: Any, seconds: float, progress: bool | None
) -> tuple[_Search, str]:
    def block(walks: Walk, count: int) -> Any:
        arguments = (_constants(program, search), walks, np.int32(count), *rules)
        outputs = jax.block_until_ready(descend(program.computation, search.optimizer, *arguments))
        return unfixed(outputs) if program.places_itself else outputs

    block(search.walks, 0)
    taken, count, reason, start = 0, 1, "steps", time.perf_counter()
    try:
        with progress_bar(steps, "step", progress) as bar:
            while taken < steps:
                walks, done, losses = block(search.walks, min(count, steps - taken))
                histories = np.hstack([search.histories, np.asarray(losses)[: int(done)].T])
                search, taken = search._replace(walks=walks, histories=histories), taken + int(done)
                bar.set_postfix_str(f"loss {np.min(walks.best):.3e}", refresh=False)
                bar.update(int(done))
                stops, elapsed = np.asarray(walks.stop), time.perf_counter() - start
                if (stops == Stop.TARGET).any() or stops.all():
                    return search, "target"
                if elapsed > seconds:
                    return search, "seconds"
                count = int(np.clip(_SECONDS_IN_A_BLOCK * taken / elapsed, 1, BLOCK))
    except KeyboardInterrupt:
        reason = "interrupted"
    return search, reason


def _conclude(search: _Search, program: Program, reason: str) -> Optimized:
    walks = search.walks
    stops, seen = np.asarray(walks.stop), np.asarray(walks.best)
    try:
        losses = np.asarray(_evaluate(program, walks.best_point, search, _TIGHTER)[0][0])
        statuses = np.asarray(_evaluate(program, walks.best_point, search)[0][1])
        message = _failure(search, program)
    except KeyboardInterrupt:
        losses, statuses, message = np.full_like(seen, np.nan), 0 * stops, ""
    # If a tighter solve fails where the loose one did not, the loose value must do, with a warning.
    checked = np.isfinite(losses)
    losses = np.where(checked, losses, seen)
    winner = int(np.argmin(losses))

    if not np.isfinite(losses[winner]):
        raise BadValueError(message or "the loss is not finite at `initial`")
    if message:
        warnings.warn(f"{message} The best point so far is kept.", RuntimeWarning, stacklevel=3)
    if program.hides_a_solve or not checked[winner]:
        warn_inaccurate(
            "the loss could not be checked at a tighter `tol`: a solve is inside a loop, a branch "
            "or a custom derivative, or the check failed or was interrupted."
        )
    elif abs(losses[winner] - seen[winner]) > max(0.1 * abs(losses[winner]), 10 * default_tol()):
        warn_inaccurate(
            f"the optimiser saw a loss of {seen[winner]:.3e}, but with more accurate solves it is "
            f"{losses[winner]:.3e}. Resume with a smaller `tol` or `dt`."
        )
    elif statuses[winner] == Status.BOND_LIMIT:
        warn_inaccurate(f"in the loss, {Status.BOND_LIMIT.message}.")
    elif statuses[winner] == Status.INACCURATE:
        warn_inaccurate(
            "a solve in the loss does not reach its `tol`. Use double precision, a shorter `dt` "
            "or a larger `tol`."
        )

    def member(i: int) -> Any:
        return search.parameters.build(
            *jax.tree.map(lambda x: x[i], (walks.best_point, walks.fixed))
        )

    points = [member(i) for i in range(len(losses))]
    history = search.histories[winner]
    return Optimized(
        params=points[winner],
        loss=float(losses[winner]),
        history=history[~np.isnan(history)],
        reason=_REASONS.get(stops[winner], reason),
        message=message,
        all_params=points,
        losses=losses,
        histories=search.histories,
        _search=search,
    )


def _failure(search: _Search, program: Program) -> str:
    failed = np.flatnonzero(np.asarray(search.walks.stop) == Stop.NOT_FINITE)
    if not failed.size:
        return ""
    (values, statuses), _ = _evaluate(program, search.walks.point, search)
    first = failed[0]
    status = Status(int(statuses[first]))
    if np.isfinite(values[first]):
        cause = "the gradient is not finite, as that of `sqrt` or `angle` is not at zero"
    elif status == Status.NOT_FINITE:
        cause = (
            f"the loss is {values[first]}, from its own arithmetic or a signal that is not finite"
        )
    else:
        cause = f"the loss is {values[first]}, because {status.message}"
    which = f"{failed.size} of {len(values)} starts stopped" if len(values) > 1 else "it stopped"
    return f"in the optimisation, {which}: {cause}."
