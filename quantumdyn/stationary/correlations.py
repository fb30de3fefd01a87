"""Two-time correlations, by the quantum regression theorem."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .._arrays import is_traced, namespace, without_derivatives
from .._precision import complex_dtype, is_double, roundoff
from .._staging import as_working, is_staging
from ..engines.choice import may_use_the_host
from ..engines.hosted import in_double
from ..engines.status import status_of_run
from ..engines.xla.problem import replace
from ..equations.densities import Start, as_start, require_room
from ..equations.dissipation import Model
from ..equations.general import GeneralModel
from ..equations.generators import as_generator, as_model, space_of
from ..equations.lindblad import densities_of
from ..errors import in_sequence, worse, worst_of
from ..linalg.either import matmul, norm, vmap
from ..methods import Method
from ..operators.driven import TimeOperator
from ..operators.fourier import is_on_grid
from ..solvers.arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_like,
    as_options,
    as_times,
    terms_status,
)
from ..solvers.calling import compiled, fetched, run_compiled
from ..solvers.dispatch import as_arrays
from ..solvers.foreign import public_solver
from ..solvers.marks import covered
from ..solvers.result import Outcome, Result, answering_for_all
from ..solvers.truncation import Seen, judged
from .arguments import Stationary, as_constant_model, as_stationary
from .selection_rules import never_reaches
from .small_values import drowned, relative
from .steady import LARGEST_DIRECT, settle

# Values below this share of the largest that the operators allow call for a tighter solve. It is
# tightened at most by these factors, and never below so many roundings.
_SMALL = 1e-2
_TIGHTEST, _TIGHTEST_UNDER_SIGNALS = 1e-6, 1e-4
_FEWEST_ROUNDINGS = 100
# NumPy evolves from one t after another. For more of them, a compiled batch pays for itself.
_MOST_TIMES_IN_NUMPY = 32


class Correlation(Outcome):
    """What `correlation` returns. `stats` names the engine and the method of the evolution over τ.

    Attributes:
        times: The values of t.
        delays: The values of τ.
        values: `(delays,)` complex numbers, or `(times, delays)` if `times` were given.
        noise: An estimate, on the high side, of the absolute error of `values`.
        error: The error of the state at t plus that of its evolution over τ, as in `mesolve`. If
            the square of `noise` over the size of the values is more, it is that.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    times: Array
    delays: Array
    values: Array
    noise: Array
    error: Array
    status: Array
    tol: Array

    @property
    def _contents(self) -> str:
        return f"values {self.values.shape}"

    def _shortfall(self, missed: np.ndarray) -> str:
        single = "`qd.set_precision('double')`, " if self.error.dtype == np.float32 else ""
        return (
            f"{self._excess(missed)}. {drowned(self.values, self.noise, missed)}. If they are too "
            f"small for that, use {single}a smaller `tol`, `rho0=None` for a steady state, or a "
            "stronger drive. If that noise will do, use a larger `tol`."
        )


@public_solver(samples_at=None)
def correlation(
    H: Any,
    rho0: Any,
    delays: Any,
    jumps: Sequence[Any],
    A: Any,
    B: Any,
    *,
    C: Any = None,
    times: Any = None,
    rates: Any = None,
    tol: Any = None,
    method: Method | None = None,
    max_steps: int = MAX_STEPS,
) -> Correlation:
    """⟨A(t + τ) B(t)⟩, or with `C` ⟨C(t) A(t + τ) B(t)⟩, under the master equation of `mesolve`.

    Args:
        H: An operator, a matrix, or a sum of signal × operator, or a superoperator.
        rho0: The state at the first of `times`, or None for the steady state.
        delays: The values of τ, sorted and at least 0.
        jumps: The operators L of `mesolve`, with their `rates`.
        A: The operator at t + τ. Like `B` and `C`, it may depend on time.
        B: The operator at t, on the right.
        C: An operator at t, on the left.
        times: The values of t, sorted. Without them, t is 0.
        tol: The largest error of the state at t plus that of its evolution over τ.

    The other arguments are those of `mesolve`.

    Returns:
        A `Correlation`, whose complex `values` are `(len(delays),)`, or with `times`
            `(len(times), len(delays))`.

    Examples:
        >>> a = qd.destroy(2)
        >>> g1 = qd.correlation(None, qd.basis(2, 1), [0, 2], [a], a.dag(), a)
        >>> print(f"{g1.values[1].real:.4f}")
        0.3679
    """
    generator = as_generator(H, jumps, rates)
    space = space_of(generator)
    options = as_options([0.0] if times is None else times, tol, method, True, max_steps)
    if np.ndim(delays) == 0:
        raise ValueError(f"`delays` must be a list of times, got {delays!r}")
    delays = as_times(delays, "delays")
    if not is_traced(delays) and not (np.diff(delays, prepend=0) >= 0).all():
        raise ValueError(
            "`delays` must be sorted and at least 0. For an earlier A, conjugate ⟨B†(t + τ) A†(t)⟩"
        )
    operators = [
        x if x is None else as_like(x, name, space)
        for x, name in zip((A, B, C), "ABC", strict=True)
    ]
    require_room(space, options, matrices=2 * min(len(options.times), 16))
    start: Start | Stationary
    if rho0 is None:
        model = as_constant_model(H, jumps, rates, "rho0=None")
        start = as_stationary(model, None, options.tol, None, LARGEST_DIRECT)
    else:
        start, model = as_start(rho0, space), as_model(generator)
    tightest = _TIGHTEST_UNDER_SIGNALS if model.signals else _TIGHTEST
    # A method of the user's may be of low order, for which a tighter solve would cost too much.
    tightest = np.float64(tightest if method is None else 1)
    arguments = model, start, operators, delays, options, tightest
    is_plain = not is_traced(arguments) and not is_staging() and may_use_the_host()
    is_native = method is None and not is_on_grid(model, operators)
    suits_numpy = is_native and is_double() and len(options.times) <= _MOST_TIMES_IN_NUMPY
    found = run_compiled(_in_numpy if is_plain and suits_numpy else _as_a_program, *arguments)
    if times is not None:
        return found
    values = found.values if is_traced(found) else fetched(found.values)
    return replace(found, values=as_working(values[0]))


class Earlier(NamedTuple):
    """The states at the times t."""

    states: Array
    element_errors: Array
    error: Array
    status: Array
    seen: Seen | None


class Probes(NamedTuple):
    """The operators of ⟨C(t) A(t + τ) B(t)⟩."""

    A: TimeOperator
    B: TimeOperator
    C: TimeOperator | None

    def kick(self, t: Array, rho: Array) -> Array:
        xp = namespace(rho)
        kicked = xp.asarray(self.B(t) @ rho)
        return kicked if self.C is None else xp.asarray(kicked @ self.C(t))

    def kick_sizes(self, t: Array, sizes: Array) -> Array:
        """The same with the magnitudes of all elements, so that nothing cancels."""
        sizes = matmul(_magnitudes(self.B, t[None]), sizes)
        return sizes if self.C is None else matmul(sizes, _magnitudes(self.C, t[None]))

    def read_sizes(self, times: Array, sizes: Array) -> Array:
        """tr(|A| `sizes`), with A at its largest over these times."""
        return (_magnitudes(self.A, times).T * sizes).sum()


def _magnitudes(operator: TimeOperator, times: Array) -> Array:
    """A bound on the magnitude of each element at these times."""
    xp = namespace(times)
    parts = [
        abs(xp.asarray(a.to_dense()))
        * (1 if signal is None else abs(xp.asarray(signal(times))).max())
        for signal, a in without_derivatives(operator)._terms
    ]
    return functools.reduce(xp.add, parts)


def _means(operator: TimeOperator, times: Array, rho: Array) -> Array:
    """tr(A(t) ρ) at each of the times."""
    xp = namespace(rho)
    means = xp.zeros(times.shape, complex_dtype())
    for signal, a in operator._terms:
        values = 1 if signal is None else xp.asarray(signal(times)).astype(means.dtype)
        means += xp.trace(xp.asarray(a @ rho)) * values
    return means


def _largest(x: Array) -> Array:
    """The largest magnitude, or one if that is zero."""
    largest = abs(without_derivatives(x)).max()
    return namespace(x).where(largest > 0, largest, 1)


def _tightened(tol: Array, share: Array, tightest: Array) -> Array:
    """The `tol` for a solve whose values are this share of the largest possible."""
    xp = namespace(tol, share)
    factor = xp.nan_to_num(without_derivatives(share) / _SMALL, nan=1).clip(tightest, 1)
    return xp.maximum(tol * factor, xp.minimum(tol, _FEWEST_ROUNDINGS * roundoff()))


def _evolved(
    model: Model | GeneralModel, start: Start, observables: Observables, options: Options
) -> Result:
    result = densities_of(model, start, observables, options)
    return fetched(result) if namespace(options.times) is np else result


def _earlier(
    model: Model | GeneralModel,
    start: Start | Stationary,
    probes: Probes,
    options: Options,
    tightest: Array,
) -> Earlier:
    times, xp = options.times, namespace(options.times)
    if isinstance(start, Stationary):
        liouvillian = start.liouvillian()
        steady = settle(replace(start, tol=options.tol), liouvillian)
        both = (liouvillian.as_matrix(steady.state), steady.element_errors(liouvillian))
        states, errors = (xp.broadcast_to(x, (len(times), *x.shape)) for x in both)
        return Earlier(states, errors, steady.error, steady.status, steady.seen)
    sizes = abs(without_derivatives(start.matrix()))
    if len(times) == 1:
        error = xp.zeros_like(options.tol) + (0 if start.rounding is None else start.rounding)
        return Earlier(start.matrix()[None], roundoff() * sizes[None], error, xp.int32(0), None)

    kicked = probes.kick_sizes(times[0], sizes / _largest(sizes))
    operators = [_largest(_magnitudes(x, times)) for x in probes if x is not None]
    share = probes.read_sizes(times, kicked) / functools.reduce(xp.multiply, operators)
    tol = _tightened(options.tol, share, tightest)
    tighter = replace(options, tol=tol, initial_rounding=start.rounding)
    first = _evolved(model, start, Observables(), tighter)
    assert first.states is not None
    # A level that the motion never reaches has no error either.
    errors = xp.minimum(first.error * norm(sizes), abs(without_derivatives(first.states)))
    return Earlier(first.states, errors, first.error, first.status, first._seen)


def _correlate(
    model: Model | GeneralModel,
    start: Start | Stationary,
    operators: list[TimeOperator],
    delays: Array,
    options: Options,
    tightest: Array,
) -> Correlation:
    """On NumPy's arrays, with which it compiles nothing, or on traced ones."""
    probes, times, xp = Probes(*operators), options.times, namespace(delays)
    halved = replace(options, tol=options.tol / 2)
    earlier = _earlier(model, start, probes, halved, tightest)
    later = times[:, None] + delays[None]

    kicked = vmap(probes.kick)(times, earlier.states)
    moving, at_rest = kicked, xp.zeros(later.shape, kicked.dtype)
    if isinstance(start, Stationary):
        # The part along the steady state stays put, so only the rest is evolved and gets an error.
        traces = xp.trace(kicked, axis1=1, axis2=2)
        moving = kicked - traces[:, None, None] * earlier.states
        at_rest = traces[:, None] * vmap(functools.partial(_means, probes.A))(later, earlier.states)

    # Each matrix is evolved at unit size, where no square underflows.
    units = vmap(_largest)(moving)
    moving = moving / units.astype(moving.dtype)[:, None, None]
    moving_sizes, kicked_sizes = (abs(without_derivatives(x)) for x in (moving, kicked))
    kicked_sizes /= units[:, None, None]
    read_sizes = vmap(probes.read_sizes)
    norms, kicked_norms = vmap(norm)(moving_sizes), vmap(norm)(kicked_sizes)
    moving_shares = xp.where(kicked_norms > 0, norms / kicked_norms, 0)

    expected = xp.maximum(read_sizes(later, kicked_sizes), abs(at_rest).max(1) / units)
    share = (expected * units).max() / units.max() / _largest(_magnitudes(probes.A, later.ravel()))
    tol = _tightened(halved.tol / xp.maximum(moving_shares.max(), 1), share, tightest)
    clock_matters = bool(model.signals) or any(s is not None for s, _ in probes.A._terms)

    def onward(t: Array, matrix: Array) -> Any:
        saves = xp.pad(delays, (1, 0))
        # Without signals the clock may start again, which lets all t share their steps.
        saves = t + saves if clock_matters else saves
        interval = replace(options, times=saves, tol=tol, save_states=False)
        measured = Observables(("A",), (probes.A,))
        return _evolved(model, Start(matrix, False), measured, interval)

    second = vmap(onward)(times, moving)
    read, final = second.expect["A"][:, 1:], abs(without_derivatives(second.final))
    is_read = _magnitudes(probes.A, later.ravel()).T != 0
    # A general model evolves each element by itself, and so keeps its zeros with no help.
    is_forbidden = xp.asarray(False)
    if isinstance(model, Model):
        is_forbidden = never_reaches(model, (moving_sizes != 0).any(0), is_read)
    # A parameter that breaks the rule still has its derivative.
    read = read - xp.where(is_forbidden, without_derivatives(read), 0)
    values = at_rest + units.astype(at_rest.dtype)[:, None] * read

    # The size of the values at each t, with no credit for what cancels in the last trace.
    reached = xp.maximum(moving_sizes, xp.where(is_forbidden, 0, final))
    sizes = units * read_sizes(later, xp.maximum(reached, kicked_sizes))
    sizes = xp.maximum(sizes, abs(without_derivatives(values)).max(1))
    # An element's error is at most that of the whole matrix, or else its own size.
    from_motion = xp.minimum((second.error * norms)[:, None, None], reached)
    from_state = vmap(probes.kick_sizes)(times, earlier.element_errors) / units[:, None, None]
    shares = earlier.error + second.error * moving_shares
    shares += relative(vmap(norm)(from_state), kicked_norms)
    noise = (units * read_sizes(later, from_motion + from_state) + shares * sizes).max()
    error = earlier.error + (second.error * moving_shares).max()
    error, noise = without_derivatives(
        (xp.maximum(error, relative(noise, sizes.max()) ** 2), noise)
    )

    seen = earlier.seen
    if second._seen is not None:
        # The watch saw shares of the moving part, and what matters is the share of the whole.
        readings = second._seen.readings * xp.minimum(moving_shares, 1)[:, None]
        later_seen = Seen(readings, second._seen.gauges).peak()
        # A steady state from elsewhere may have had another watch.
        seen = later_seen.merged(seen if seen and seen.gauges == later_seen.gauges else None)
    given = terms_status([term for x in probes[1:] if x is not None for term in x._terms])
    status = in_sequence(worse(given, earlier.status), worst_of(second.status))
    status = judged(judged(status_of_run(status, error, options.tol), seen), earlier.seen)
    fields = times, delays, values, noise, error, status, options.tol
    return Correlation(*fields, _seen=seen, _method=second._method, _engine=second._engine)


@compiled
def _as_a_program(*arguments: object) -> Correlation:
    """Its status answers for all its solves, which may aim far below `tol`."""
    return answering_for_all(covered(_correlate)(*arguments), ("values",))


def _in_numpy(*arguments: object) -> Correlation:
    with np.errstate(all="ignore"):  # The status reports what is not finite.
        return as_arrays(_correlate(*jax.tree.map(in_double, arguments)))
