"""Two-time correlations, by the quantum regression theorem."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import is_traced
from .._precision import complex_dtype, roundoff
from ..engines.status import status_of_run
from ..engines.xla.problem import replace
from ..equations.densities import Start, as_start, require_room
from ..equations.dissipation import Model
from ..equations.general import GeneralModel
from ..equations.generators import as_generator, as_model, space_of
from ..equations.lindblad import densities_of
from ..errors import in_sequence, worse, worst_of
from ..linalg.either import norm
from ..linalg.spectral import matmul
from ..methods import Method
from ..operators.driven import TimeOperator
from ..solvers.arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_like,
    as_options,
    as_times,
    terms_status,
)
from ..solvers.calling import compiled, run_compiled
from ..solvers.foreign import public_solver
from ..solvers.marks import marked
from ..solvers.result import Outcome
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
        >>> g1 = qd.correlation(0 * a, qd.basis(2, 1), [0, 2], [a], a.dag(), a)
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
    found = run_compiled(_correlate, model, start, operators, delays, options, tightest)
    return replace(found, values=found.values[0]) if times is None else found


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
        return self.B(t) @ rho if self.C is None else self.B(t) @ rho @ self.C(t)

    def kick_sizes(self, t: Array, sizes: Array) -> Array:
        """The same with the magnitudes of all elements, so that nothing cancels."""
        sizes = matmul(_magnitudes(self.B, t[None]), sizes)
        return sizes if self.C is None else matmul(sizes, _magnitudes(self.C, t[None]))

    def read_sizes(self, times: Array, sizes: Array) -> Array:
        """tr(|A| `sizes`), with A at its largest over these times."""
        return (_magnitudes(self.A, times).T * sizes).sum()


def _magnitudes(operator: TimeOperator, times: Array) -> Array:
    """A bound on the magnitude of each element at these times."""
    parts = [
        jnp.abs(a.to_dense()) * (1 if signal is None else jnp.abs(signal(times)).max())
        for signal, a in lax.stop_gradient(operator)._terms
    ]
    return functools.reduce(jnp.add, parts)


def _means(operator: TimeOperator, times: Array, rho: Array) -> Array:
    """tr(A(t) ρ) at each of the times."""
    means = jnp.zeros(times.shape, complex_dtype())
    for signal, a in operator._terms:
        means += jnp.trace(a @ rho) * (1 if signal is None else signal(times).astype(means.dtype))
    return means


def _largest(x: Array) -> Array:
    """The largest magnitude, or one if that is zero."""
    largest = jnp.abs(lax.stop_gradient(x)).max()
    return jnp.where(largest > 0, largest, 1)


def _tightened(tol: Array, share: Array, tightest: Array) -> Array:
    """The `tol` for a solve whose values are this share of the largest possible."""
    factor = jnp.nan_to_num(lax.stop_gradient(share) / _SMALL, nan=1).clip(tightest, 1)
    return jnp.maximum(tol * factor, jnp.minimum(tol, _FEWEST_ROUNDINGS * roundoff()))


def _earlier(
    model: Model | GeneralModel,
    start: Start | Stationary,
    probes: Probes,
    options: Options,
    tightest: Array,
) -> Earlier:
    times = options.times
    if isinstance(start, Stationary):
        liouvillian = start.liouvillian()
        steady = settle(replace(start, tol=options.tol), liouvillian)
        both = (liouvillian.as_matrix(steady.state), steady.element_errors(liouvillian))
        states, errors = (jnp.broadcast_to(x, (len(times), *x.shape)) for x in both)
        return Earlier(states, errors, steady.error, steady.status, steady.seen)
    sizes = jnp.abs(lax.stop_gradient(start.matrix()))
    if len(times) == 1:
        error = jnp.zeros_like(options.tol) + (0 if start.rounding is None else start.rounding)
        return Earlier(start.matrix()[None], roundoff() * sizes[None], error, jnp.int32(0), None)

    kicked = probes.kick_sizes(times[0], sizes / _largest(sizes))
    operators = [_largest(_magnitudes(x, times)) for x in probes if x is not None]
    share = probes.read_sizes(times, kicked) / functools.reduce(jnp.multiply, operators)
    tol = _tightened(options.tol, share, tightest)
    tighter = replace(options, tol=tol, initial_rounding=start.rounding)
    first = densities_of(model, start, Observables(), tighter)
    assert first.states is not None
    # A level that the motion never reaches has no error either.
    errors = jnp.minimum(first.error * norm(sizes), jnp.abs(lax.stop_gradient(first.states)))
    return Earlier(first.states, errors, first.error, first.status, first._seen)


@compiled
def _correlate(
    model: Model | GeneralModel,
    start: Start | Stationary,
    operators: list[TimeOperator],
    delays: Array,
    options: Options,
    tightest: Array,
) -> Correlation:
    probes, times = Probes(*operators), options.times
    halved = replace(options, tol=options.tol / 2)
    earlier = _earlier(model, start, probes, halved, tightest)
    later = times[:, None] + delays[None]

    kicked = jax.vmap(probes.kick)(times, earlier.states)
    moving, at_rest = kicked, jnp.zeros(later.shape, kicked.dtype)
    if isinstance(start, Stationary):
        # The part along the steady state stays put, so only the rest is evolved and gets an error.
        traces = jnp.trace(kicked, axis1=1, axis2=2)
        moving = kicked - traces[:, None, None] * earlier.states
        at_rest = traces[:, None] * jax.vmap(_means, (None, 0, 0))(probes.A, later, earlier.states)

    # Each matrix is evolved at unit size, where no square underflows.
    units = jax.vmap(_largest)(moving)
    moving /= units.astype(moving.dtype)[:, None, None]
    moving_sizes, kicked_sizes = (jnp.abs(lax.stop_gradient(x)) for x in (moving, kicked))
    kicked_sizes /= units[:, None, None]
    read_sizes = jax.vmap(probes.read_sizes)
    norms, kicked_norms = jax.vmap(norm)(moving_sizes), jax.vmap(norm)(kicked_sizes)
    moving_shares = jnp.where(kicked_norms > 0, norms / kicked_norms, 0)

    expected = jnp.maximum(read_sizes(later, kicked_sizes), jnp.abs(at_rest).max(1) / units)
    share = (expected * units).max() / units.max() / _largest(_magnitudes(probes.A, later.ravel()))
    tol = _tightened(halved.tol / jnp.maximum(moving_shares.max(), 1), share, tightest)
    clock_matters = bool(model.signals) or any(s is not None for s, _ in probes.A._terms)

    def onward(t: Array, matrix: Array) -> Any:
        saves = jnp.pad(delays, (1, 0))
        # Without signals the clock may start again, which lets all t share their steps.
        saves = t + saves if clock_matters else saves
        interval = replace(options, times=saves, tol=tol, save_states=False)
        measured = Observables(("A",), (probes.A,))
        return densities_of(model, Start(matrix, False), measured, interval)

    second = jax.vmap(onward)(times, moving)
    read, final = second.expect["A"][:, 1:], jnp.abs(lax.stop_gradient(second.final))
    is_read = _magnitudes(probes.A, later.ravel()).T != 0
    # A general model evolves each element by itself, and so keeps its zeros with no help.
    is_forbidden = jnp.bool_(False)
    if isinstance(model, Model):
        is_forbidden = never_reaches(model, (moving_sizes != 0).any(0), is_read)
    # A parameter that breaks the rule still has its derivative.
    read -= jnp.where(is_forbidden, lax.stop_gradient(read), 0)
    values = at_rest + units.astype(at_rest.dtype)[:, None] * read

    # The size of the values at each t, with no credit for what cancels in the last trace.
    reached = jnp.maximum(moving_sizes, jnp.where(is_forbidden, 0, final))
    sizes = units * read_sizes(later, jnp.maximum(reached, kicked_sizes))
    sizes = jnp.maximum(sizes, jnp.abs(lax.stop_gradient(values)).max(1))
    # An element's error is at most that of the whole matrix, or else its own size.
    from_motion = jnp.minimum((second.error * norms)[:, None, None], reached)
    from_state = jax.vmap(probes.kick_sizes)(times, earlier.element_errors) / units[:, None, None]
    shares = earlier.error + second.error * moving_shares
    shares += relative(jax.vmap(norm)(from_state), kicked_norms)
    noise = (units * read_sizes(later, from_motion + from_state) + shares * sizes).max()
    error = earlier.error + (second.error * moving_shares).max()
    error, noise = lax.stop_gradient((jnp.maximum(error, relative(noise, sizes.max()) ** 2), noise))

    seen = earlier.seen
    if second._seen is not None:
        # The watch saw shares of the moving part, and what matters is the share of the whole.
        readings = second._seen.readings * jnp.minimum(moving_shares, 1)[:, None]
        later_seen = Seen(readings, second._seen.gauges).peak()
        # A steady state from elsewhere may have had another watch.
        seen = later_seen.merged(seen if seen and seen.gauges == later_seen.gauges else None)
    given = terms_status([term for x in probes[1:] if x is not None for term in x._terms])
    status = in_sequence(worse(given, earlier.status), worst_of(second.status))
    status = judged(judged(status_of_run(status, error, options.tol), seen), earlier.seen)
    fields = times, delays, values, noise, error, marked(status), options.tol
    return Correlation(*fields, _seen=seen, _method=second._method, _engine=second._engine)
