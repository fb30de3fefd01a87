"""Send a solve to the native engine if that can serve it, and else to the XLA engine."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import Numbers, is_traced, namespace
from .._precision import complex_dtype, real_dtype
from .._staging import is_staging
from ..engines.action import Action, UnexpandedProduct, action_of
from ..engines.choice import refuse_if_forced, require_native_device
from ..engines.native.encoding import encode
from ..engines.primitive import solve_plainly, solve_traced
from ..engines.problem import Gauges, NotNative, Problem, Solution
from ..engines.xla.problem import Report
from ..linalg import planes
from ..operators.dropped import records_in
from ..operators.kernel import Kernel
from ..operators.superoperator import pack_general
from ..watch.readings import Watch
from ..watch.seen import TOP_SHARE
from .arguments import Options
from .calling import compiled
from .cutoff.envelopes import checked_on_host, with_checked_envelopes
from .result import Kind, Outcome, Result, new_result

# The share of `tol` that steps aim to spend. Gain may amplify what they leave.
SHARE_OF_TOL, SHARE_WITH_GAIN = 0.9, 0.01
# For sizing a sweep's chunks, which may go to a GPU: the states that the XLA engine holds.
_WORKING_STATES = 60

_Outcome = TypeVar("_Outcome", bound=Outcome)
_Drawn = TypeVar("_Drawn")


class Solved(NamedTuple):
    """The numbers of a `Result`, from either engine."""

    states: Numbers | None
    final: Numbers
    expect: dict[object, Numbers]
    error: Numbers
    status: Numbers
    steps: Numbers
    rejected: Numbers
    readings: Numbers | None
    stats: dict[str, Numbers]


class Stated(NamedTuple):
    """A problem for the native engine, and what its `Result` is to say of it."""

    problem: Problem
    watch: Watch | None
    method: str
    dims: tuple[int, ...] | None
    kind: Kind


@dataclasses.dataclass(frozen=True)
class Solver:
    """One equation on both engines. Its arguments begin with the model and end with the `Options`.

    Attributes:
        state: From the arguments to a `Stated`. It may raise `NotNative`.
        finish: From the native engine's solution and the arguments to a `Solved`.
        for_xla: The arguments, rewritten for `on_xla`. `finish` takes them in either form.
        on_xla: From those to the `Result`.
    """

    state: Callable[..., Stated]
    finish: Callable[..., Solved]
    for_xla: Callable[..., tuple[Numbers, ...]]
    on_xla: Callable[..., Result]

    def __call__(self, *arguments: Numbers) -> Result:
        try:
            require_native_device()
            _require_native_options(arguments[-1])
            arguments = _on_host(arguments)
            stated = self.state(*arguments)
            encoded = encode(stated.problem)
        except NotNative as reason:
            refuse_if_forced(reason)
            return self.on_xla(*self.for_xla(*arguments))

        options, space = arguments[-1], stated.problem.space
        is_plain = not is_traced(arguments) and not is_staging()
        if is_plain:
            found = self.finish(solve_plainly(encoded), *arguments)
        else:
            working = _WORKING_STATES * space.dimension * space.columns
            both = self.finish, _outputs_of(self.on_xla), self.for_xla(*arguments)
            found = solve_traced(encoded, *both, options.tol, working)
        if is_plain and records_in(arguments[0]):
            seen = (
                arguments[0],
                options.rising_times,
                (stated.problem.initial, found.final, found.states),
            )
            found = found._replace(status=checked_on_host(stated.kind, found.status, *seen))
        elif records_in(arguments[0]):
            check = _CHECKS_OF_ENVELOPES[stated.kind]
            found = found._replace(
                status=check(found, arguments[0], options.rising_times, stated.problem.initial)
            )
        states, final, expect, error, status, steps, rejected, readings, stats = found
        report = Report(error, status, steps, rejected, readings)
        labels = stated.dims, stats, stated.kind, stated.watch, stated.method
        return as_arrays(new_result(options, states, final, expect, report, *labels))


@dataclasses.dataclass(frozen=True)
class TrajectorySolver(Generic[_Drawn]):
    """Trajectories on both engines. Its arguments end with the `Options`.

    Attributes:
        state: From the arguments to a `Problem`. It may raise `NotNative`.
        finish: From the native engine's solution and the arguments to arrays with a `status`.
        on_xla: From the arguments to the same arrays.
    """

    state: Callable[..., Problem]
    finish: Callable[..., _Drawn]
    on_xla: Callable[..., _Drawn]

    def natively(self, *arguments: Numbers, shared: bool = False) -> _Drawn | None:
        """NumPy's arrays in a plain call. None if XLA must serve, as when devices are `shared`."""
        try:
            require_native_device()
            if shared:
                raise NotNative("it does not share trajectories among `devices`")
            arguments = _on_host(arguments)
            problem = self.state(*arguments)
            encoded = encode(problem)
        except NotNative as reason:
            refuse_if_forced(reason)
            return None
        if not is_traced(arguments) and not is_staging():
            return self.finish(solve_plainly(encoded), *arguments)
        working = _WORKING_STATES * problem.space.dimension * problem.space.columns
        return solve_traced(encoded, self.finish, self.on_xla, arguments, problem.tol, working)


def summarised(summary: Callable[..., _Outcome], drawn: object, *arguments: Numbers) -> _Outcome:
    """`summary(drawn, *arguments)`: with NumPy if the native engine drew in a plain call."""
    if namespace(drawn) is not np or is_traced(arguments):
        return _compiled_once(summary)(drawn, *arguments)
    # A failed trajectory is NaN, and one trajectory alone has no variance.
    with np.errstate(all="ignore"):
        return as_arrays(summary(drawn, *_on_host(arguments)))


_compiled_once = functools.cache(compiled)


def _require_native_options(options: Options) -> None:
    if options.method is not None:
        raise NotNative("a `method` is one of the XLA engine's")
    if options.sharding is not None:
        raise NotNative("it does not split a state over `devices`")


def _on_host(tree: Numbers) -> Numbers:
    """An operator that has passed through `jit` holds JAX arrays, on which every step compiles."""

    def is_fetched(x: object) -> bool:
        return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)

    if not any(map(is_fetched, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: np.asarray(x) if is_fetched(x) else x, tree)


def as_arrays(result: _Outcome) -> _Outcome:
    """With JAX arrays of the working precision in place of NumPy's, whose memory they take over."""
    leaves, structure = jax.tree.flatten(result)
    places = [i for i, x in enumerate(leaves) if not isinstance(x, jax.Array)]
    dtypes = {"f": real_dtype(), "c": complex_dtype(), "i": np.dtype(np.int32), "b": np.dtype(bool)}
    typed = [np.asarray(leaves[i], dtypes[leaves[i].dtype.kind]).view() for i in places]
    for i, array in zip(places, jax.device_put(typed, may_alias=True), strict=True):
        leaves[i] = array
    return jax.tree.unflatten(structure, leaves)


@functools.cache
def _outputs_of(on_xla: Callable[..., Result]) -> Callable[..., Solved]:
    def outputs(*arguments: Numbers) -> Solved:
        result = on_xla(*arguments)
        counts, readings = result._counts, result._seen and result._seen.readings
        stats = {name: counts[name] for name in ("trace_drift",) if name in counts}
        report = result.error, result.status, counts["steps"], counts["rejected"], readings
        return Solved(result.states, result.final, dict(result.expect), *report, stats)

    return outputs


def solved(
    solution: Solution,
    shaped: Callable[[Numbers], Numbers],
    expect: dict[object, Numbers],
    stats: dict[str, Numbers],
) -> Solved:
    """`shaped` turns states, with or without an axis of times, into those that a user gets."""
    states = shaped(solution.states) if len(solution.states) else None
    readings = solution.readings if len(solution.readings) else None
    report = solution.error, solution.status, solution.steps, solution.rejected, readings
    return Solved(states, shaped(solution.final), expect, *report, stats)


def action(kernel: Kernel) -> Action:
    try:
        return action_of(kernel)
    except UnexpandedProduct:
        raise NotNative("it lacks large products of sums") from None


def gauges_of(watch: Watch | None, column_weights: Callable[[Watch], Numbers]) -> Gauges | None:
    if watch is not None and watch.grid is not None:
        raise NotNative("it lacks grids")
    return None if watch is None else Gauges(watch.exits, column_weights(watch), TOP_SHARE)


def with_checked_cutoff(result: Result, model: object, times: Numbers, initial: Numbers) -> Result:
    """With `FAST_ENVELOPE` if an approximation behind the `model` fails in a run of several solves.

    `initial` is as the native engine takes it, though of a matrix only magnitudes count.
    """
    if not records_in(model):
        return result
    if is_traced(result):
        status = _CHECKS_OF_ENVELOPES[result._kind](result, model, times, initial)
    else:
        states = initial, result.final, result.states
        status = checked_on_host(result._kind, result.status, model, times, states)
    return as_arrays(dataclasses.replace(result, status=status))


@compiled
def _check_kets(solved: Solved, model: object, times: Numbers, initial: Numbers) -> Numbers:
    states = [
        x.reshape(-1, len(initial), initial.size // len(initial))
        for x in (initial, solved.states, solved.final)
        if x is not None
    ]
    kets = [jax.vmap(planes.from_complex)(x.astype(complex_dtype())) for x in states]
    return with_checked_envelopes(solved.status, model, times, kets=kets)


@compiled
def _check_density(solved: Solved, model: object, times: Numbers, initial: Numbers) -> Numbers:
    packed = [pack_general(x) for x in (solved.states, solved.final) if x is not None]
    parts = [jnp.stack([x.real, x.imag], -1)[..., None, :] for x in packed]
    return with_checked_envelopes(solved.status, model, times, densities=[initial, *parts])


@compiled
def _check_channel(solved: Solved, model: object, times: Numbers, initial: Numbers) -> Numbers:
    return with_checked_envelopes(solved.status, model, times)


_CHECKS_OF_ENVELOPES = {"kets": _check_kets, "density": _check_density, "channel": _check_channel}
