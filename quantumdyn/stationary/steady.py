"""Steady states."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, overload

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import Numbers, all_finite, namespace, without_derivatives
from .._dry_runs import Call, recorded
from .._precision import dry_run, roundoff
from .._staging import is_staging
from ..equations.dissipation import Model
from ..errors import BadValueError, Status, StepLimitError, has_failed, in_sequence, worse
from ..linalg.either import norm
from ..measures.arguments import Held
from ..operators.dropped import FOR_EVER, records_in
from ..operators.inputs import NumbersLike
from ..operators.jumps import Rates
from ..operators.liouvillians import GeneratorLike, JumpsLike
from ..solvers.arguments import worst_failed
from ..solvers.cutoff.envelopes import checked_on_host, with_checked_envelopes
from ..solvers.foreign import public_solver
from ..solvers.marks import marked
from ..solvers.result import Outcome
from ..solvers.truncation import Seen, Watch, judged
from .arguments import Stationary, as_constant_model, as_stationary, solver
from .faint_light import is_too_dim
from .limits import judged_limit
from .liouvillian import Liouvillian
from .periodic import PeriodicSteadyState, periodic_steady_state
from .unique import unique_state

LARGEST_DIRECT = 40
_ROUNDINGS_OF_AN_ELEMENT = 4


@dataclasses.dataclass(frozen=True)
class SteadyStateMark(Call):
    """It tells the performance model that a traced function finds a steady state."""


class LinearOutcome(Outcome):
    """The outcome of linear equations in a Lindbladian."""

    def _failure(self, status: Status, where: str) -> Exception:
        if status == Status.NOT_UNIQUE:
            single = "`qd.set_precision('double')`, " if self.error.dtype == np.float32 else ""
            return BadValueError(
                f"{where}the steady state is not unique, or its slowest decay is lost in the "
                "rounding of the largest frequency. If something is conserved, pass `rho0` to get "
                f"the limit from there. If not, use {single}a rotating frame or `direct=True`. "
                "If you passed a superoperator, try `H` and `jumps`, which can prove a state "
                "unique. One that does not keep the trace may have no steady state at all: "
                "`qd.decay_modes` gives its slowest mode.",
                status,
            )
        if status != Status.STEP_LIMIT:
            return super()._failure(status, where)
        cure = "Pass `direct=True` if the memory allows, or evolve with `qd.mesolve`"
        return StepLimitError(f"{where}the iterative solver did not converge. {cure}.", status)

    @property
    def _cure(self) -> str:
        single = "`qd.set_precision('double')`, " if self.error.dtype == np.float32 else ""
        return (
            "Rounding at the largest frequency competes with the slowest decay: use "
            f"{single}a larger `tol`, or a rotating frame if `H` is not in one. A `rho0` costs "
            "digits too. For the state before a very slow decay acts, leave out its term or evolve "
            "with `qd.mesolve`"
        )


class SteadyState(LinearOutcome):
    """What `steadystate` returns.

    The `"method"` in `stats` is `"LU"` or `"GMRES"`, or `"Automatic"` if a callback chooses.

    Attributes:
        state: The `(n, n)` density matrix.
        residual: The Frobenius norm of dρ/dt there.
        error: An estimate of the state's Frobenius error.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    state: Array
    residual: Array
    error: Array
    status: Array
    tol: Array
    _is_too_dim: Array

    def _held(self, name: str) -> Held:
        return Held(self.state, self.status.ndim, True, self._dims)

    def _shortfall(self, missed: np.ndarray) -> str:
        if not np.asarray(self._is_too_dim)[missed].any():
            return super()._shortfall(missed)
        single = "`qd.set_precision('double')`, or " if self.error.dtype == np.float32 else ""
        return (
            "a jump fires so rarely that the populations behind its rate or its g² are too small "
            f"to resolve. Use {single}a stronger drive or pump, or none at all."
        )

    @property
    def _contents(self) -> str:
        return f"state {self.state.shape}"


@overload
def steadystate(
    H: GeneratorLike,
    jumps: JumpsLike = (),
    *,
    rates: Rates | None = None,
    rho0: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    direct: bool | None = None,
) -> SteadyState: ...
@overload
def steadystate(
    H: GeneratorLike,
    jumps: JumpsLike = (),
    *,
    rates: Rates | None = None,
    tol: ArrayLike | None = None,
    direct: bool | None = None,
    period: ArrayLike,
    times: NumbersLike | None = None,
) -> PeriodicSteadyState: ...
@public_solver(needs_hermitian=True, samples_at=None)
def steadystate(
    H: GeneratorLike,
    jumps: JumpsLike = (),
    *,
    rates: Rates | None = None,
    rho0: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    direct: bool | None = None,
    period: ArrayLike | None = None,
    times: NumbersLike | None = None,
) -> SteadyState | PeriodicSteadyState:
    """The state in which the master equation of `mesolve` comes to rest: 𝓛ρ = 0 with tr ρ = 1.

    Small elements are refined until they are right relative to their own size, as g² under a weak
    drive needs.

    Args:
        H: A Hermitian operator, or a superoperator. It is constant, unless there is a `period`.
        jumps: The operators L of `mesolve`, with their `rates`.
        rates: For each jump a number, at least 0. The default is 1.
        rho0: Where the steady state is not unique, the state to take the limit from. What
            oscillates for ever is averaged out. A change that breaks a conservation law makes the
            limit jump, and the derivative by it is NaN.
        tol: The Frobenius error above which the result is not `ok`.
        direct: Whether to factorise the `(n², n²)` Liouvillian, or to use GMRES. The default is the
            quicker, and falls back on the factorisation if GMRES fails.
        period: That of a periodic drive. The result is then a `PeriodicSteadyState`.
        times: With a `period`, those at which to give the state.

    Returns:
        A `SteadyState` or a `PeriodicSteadyState`, whose `state` is `(n, n)`.

    Examples:
        >>> steady = qd.steadystate(qd.sigmax() / 2, [qd.destroy(2)])
        >>> print(f"{qd.expect(qd.number(2), steady.state):.4f}", steady.ok)
        0.3333 True
    """
    if period is not None:
        if rho0 is not None:
            raise ValueError("`rho0` is for a constant model. With a `period`, use `qd.mesolve`")
        return periodic_steady_state(
            H, jumps, rates=rates, period=period, times=times, tol=tol, direct=direct
        )
    if times is not None:
        raise ValueError("`times` needs a `period`, since a constant model's steady state has none")
    model = as_constant_model(H, jumps, rates, "steadystate")
    problem = as_stationary(model, rho0, tol, direct, LARGEST_DIRECT)
    if dry_run.value and rho0 is None and is_staging() and problem.is_quick_in_a_dry_run:
        recorded(SteadyStateMark(), [])
    return _solve(problem)


@solver
def _solve(problem: Stationary) -> SteadyState:
    liouvillian = problem.liouvillian()
    x, error, _, status, seen, is_dim = settle(problem, liouvillian)
    residual = without_derivatives(liouvillian.scale * norm(liouvillian(x)))
    status = worse(status, worst_failed({Status.INACCURATE: ~is_dim}))
    values = liouvillian.as_matrix(x), residual, error, marked(status), problem.tol, is_dim
    engine, method = problem.labels(liouvillian)
    return SteadyState(
        *values, _seen=seen, _method=method, _engine=engine, _dims=problem.model.dims
    )


class Settled(NamedTuple):
    """A steady state, with what is known of its error."""

    state: Array  # as a vector of the `Liouvillian`
    error: Array
    floor: Array  # the absolute error that refinement left in the elements
    status: Array
    seen: Seen | None
    is_too_dim: Array

    def element_errors(self, liouvillian: Liouvillian) -> Array:
        """Those that differ from element to element, and so stay where terms cancel.

        The rest of `error` lies along slow modes, and changes a result in proportion.
        """
        sizes = abs(liouvillian.as_matrix(without_derivatives(self.state)))
        is_exact = (sizes == 0) & ~self.is_too_dim
        errors = _ROUNDINGS_OF_AN_ELEMENT * roundoff() * sizes + self.floor
        return namespace(sizes).where(is_exact, 0, errors)


def settle(problem: Stationary, liouvillian: Liouvillian) -> Settled:
    model, start, tol = problem.model, problem.start, without_derivatives(problem.tol)
    xp, checks = namespace(liouvillian.scale), {Status.BAD_OPTION: (tol > 0) & all_finite(tol)}
    if start is None:
        x, error, gain, depth, unique = unique_state(liouvillian, tol)
    else:
        assert problem.parameters is not None and isinstance(model, Model)
        initial = start.columns()[:, 0, 0]
        x, error, gain = judged_limit(model, problem.parameters, problem.plan, initial, tol)
        error += 0 if start.rounding is None else start.rounding
        checks[Status.BAD_STATE], unique = all_finite(start.array), np.True_
        checks[Status.NOT_HERMITIAN] = start.is_hermitian(tol)
        depth = liouvillian.depth(x, tol)

    # What refinement leaves in an empty level would pass for a very dim light, so it goes.
    floor = without_derivatives(gain * depth * abs(x).max())
    cutoff = xp.where(floor < roundoff() ** 2, floor, 0)
    is_dim = is_too_dim(
        without_derivatives(liouvillian), without_derivatives(x), cutoff, tol, start is not None
    )
    x = x - without_derivatives(xp.where(abs(x) < cutoff, x, 0))

    found = {
        Status.INACCURATE: error <= tol,
        Status.STEP_LIMIT: all_finite(x),
        Status.NOT_UNIQUE: unique,
    }
    status = in_sequence(worse(problem.status(), worst_failed(checks)), worst_failed(found))
    watch = problem.watch()
    seen = None if watch is None else look(watch, liouvillian.as_matrix(x))
    x, error = unless_failed(status, (x, error))
    status = with_checked_cutoff(problem, judged(status, seen), x)
    return Settled(x, without_derivatives(error), floor, status, seen, is_dim)


def unless_failed(status: Numbers, values: Sequence[Numbers]) -> list[Numbers]:
    """NaN after a failure, in the values and in their derivatives."""
    factor = namespace(status).where(has_failed(status), np.nan, 1)
    return [x * factor.astype(x.dtype) for x in values]


def look(watch: Watch, rho: Numbers) -> Seen:
    """What the watch sees in a matrix. One on ladders alone needs only the populations."""
    if watch.grid is not None or watch.exits is None:
        return watch.look(rho, density=True)
    rho = without_derivatives(rho)
    populations = abs(rho.diagonal())
    whole = namespace(rho).maximum(populations.sum(), norm(rho))
    return watch.seen((populations[:, None] * watch.exits).sum(0) / whole)


def with_checked_cutoff(problem: Stationary, status: Numbers, x: Numbers) -> Numbers:
    """With `FAST_ENVELOPE` if an approximation fails, in the levels that the packed `x` fills."""
    model = problem.model
    times: Numbers = np.array([0, FOR_EVER])
    operators = model.hamiltonian, model.jumps
    if not records_in(operators):
        return status
    if namespace(x) is np:
        return checked_on_host("density", status, operators, times, [x.reshape(model.size, -1, 1)])
    real = x if x.dtype.kind == "f" else abs(x)
    return with_checked_envelopes(
        status, operators, times.astype(real.dtype), densities=[real[:, None, None]]
    )
