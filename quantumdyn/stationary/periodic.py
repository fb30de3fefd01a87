"""The steady state under a periodic drive: the fixed point of one period's channel M.

With v = 1/n, the fixed point of trace one solves the bordered system

    B ρ = ρ - Mρ + v tr ρ = v,

which is regular if that point is unique. A state whose image misses it by r is within ‖B⁻¹‖ r of
the fixed point, and ‖B⁻¹‖ is about the slowest decay time, in periods. Derivatives are those of the
linear system, by the implicit function theorem.

The mean over a period is μ(T) of one more solve, in which dμ/dt = ρ/T runs beside dρ/dt = Sρ.
"""

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import (
    Numbers,
    all_finite,
    as_numbers,
    is_traced,
    namespace,
    numpy_rules,
    without_derivatives,
)
from .._precision import roundoff
from .._pytree import Pytree
from .._staging import is_staging
from ..devices.resources import require_memory
from ..engines.xla.problem import replace
from ..equations.generators import as_generator, as_model
from ..equations.lindblad import densities_of
from ..equations.periodic.assembly import (
    failure_in,
    nan_if_failed,
    shares_at_exits,
    solved,
    with_ladders,
)
from ..equations.periodic.motions import Densities, Kets
from ..equations.periodic.runs import as_period, status_of_period
from ..equations.periodic.schedule import split_times
from ..equations.periodic.tones import frequencies_of, nearest_period
from ..equations.schrodinger import kets_of
from ..errors import BadValueError, Status, StepLimitError, failure, has_failed, in_sequence
from ..measures.arguments import Held
from ..operators import structure
from ..operators.composite import Sum, terms_of
from ..operators.constant import Operator
from ..operators.driven import TimeOperator
from ..operators.inputs import NumbersLike
from ..operators.jumps import Rates
from ..operators.liouvillians import GeneratorLike, JumpsLike, Superoperator
from ..solvers.arguments import MAX_STEPS, Options, as_hermitian, as_options, worst_failed
from ..solvers.calling import compiled, fetched, run_compiled
from ..solvers.dispatch import as_arrays, with_checked_cutoff
from ..solvers.marks import covered
from ..solvers.result import Outcome, answering_for_all
from ..solvers.truncation import Watch, judged
from .arguments import as_direct
from .fixed_points import FixedPoint, by_channel, by_gmres, krylov_size

# Up to this many levels the channel is formed, which takes n² solves side by side.
LARGEST_DIRECT = 24
# The slowest decay amplifies the period's error, so that is made this small, or this share of `tol`
# if that is less. A series needs only a few more terms for it.
_LOOSEST_PERIOD, _SHARE_OF_TOL = 1e-12, 1e-6
# Where the period's error alone could move the state by this much, it is as good as not unique.
_SINGULAR = 0.02
_BARELY_EXCITED = 1e-3
_DEFAULT_TIMES = 33


class PeriodicSteadyState(Outcome):
    """What `steadystate` returns with a `period`. Its `"method"` is `"LU"` or `"GMRES"`.

    Attributes:
        state: The `(n, n)` density matrix at whole periods.
        times: Those that were asked for, or else 33 from 0 to the period.
        states: The density matrix at each of them.
        mean: Its average over a period.
        error: An estimate of the Frobenius error of all these, which grows with the slowest decay.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    state: Array
    times: Array
    states: Array
    mean: Array
    error: Array
    status: Array
    tol: Array

    def _held(self, name: str) -> Held:
        return Held(self.states, self.times.ndim, True, self._dims, self.times)

    def _failure(self, status: Status, where: str) -> Exception:
        if status == Status.NOT_UNIQUE:
            return BadValueError(
                f"{where}the periodic steady state is not unique, or too slowly reached to tell. "
                "If something is conserved, evolve a given state with `qd.mesolve` and `period`. "
                "If not, use double precision and `direct=True`.",
                status,
            )
        if status == Status.STEP_LIMIT:
            return StepLimitError(
                f"{where}one period needs too many steps, or the iterative solver did not "
                "converge. Check the units of `period`, or pass `direct=True` if memory allows.",
                status,
            )
        return super()._failure(status, where)

    @property
    def _cure(self) -> str:
        single = "`qd.set_precision('double')` or " if self.error.dtype == np.float32 else ""
        return (
            f"The rounding of one period competes with the slowest decay: use {single}a larger "
            "`tol`. Very dim light needs `direct=True`, and so few levels. A superoperator must "
            "also keep the trace and Hermiticity to have such a state"
        )

    @property
    def _contents(self) -> str:
        return f"states {self.states.shape}"


class _Problem(Pytree):
    motion: Densities
    doubled: TimeOperator  # for the mean
    period: Numbers
    frequencies: list[Numbers] | None  # if the signals are tones alone
    times: Numbers | None
    options: Options
    watch: Watch | None
    status_of_period: Numbers
    direct: bool = eqx.field(static=True)


def periodic_steady_state(
    H: GeneratorLike,
    jumps: JumpsLike = (),
    *,
    rates: Rates | None = None,
    period: ArrayLike,
    times: NumbersLike | None = None,
    tol: ArrayLike | None = None,
    direct: bool | None = None,
) -> PeriodicSteadyState:
    """`steadystate` for a master equation whose part from 0 to `period` repeats.

    `times` may be in any order and any period. `direct` says whether to form the period's channel.
    """
    generator = as_generator(H, jumps, rates)
    if not isinstance(whole := generator, Superoperator):
        hamiltonian, listed = generator = as_hermitian(whole[0], "steadystate"), whole[1]
        whole = Superoperator(hamiltonian.shape[0], None, hamiltonian, listed)
    n, period = whole._levels, as_period(period)
    direct = n <= LARGEST_DIRECT if direct is None else as_direct(direct)
    if direct:
        require_memory({f"the channel of {n} levels. Pass `direct=False`": 20 * n**4})
    else:
        require_memory({f"density matrices of {n} levels": (2 * krylov_size(n) + 60) * n**2})
    motion = Densities(densities_of, as_model(generator), None)
    moments = None if times is None else as_numbers(times, "times", real=True, ndim=1)
    options = as_options([0.0], tol, None, True, MAX_STEPS)

    status, doubled = status_of_period(motion, period), _beside_its_integral(whole)
    given = period, frequencies_of(motion.signals), moments, options
    problem = _Problem(motion, doubled, *given, motion.watch(), status, bool(direct))
    is_plain = not is_traced(problem) and not is_staging()
    if is_plain and has_failed(status):
        raise failure(Status(int(status)))
    if is_plain and direct:
        return run_compiled(_solve, fetched(problem))
    return run_compiled(_traced, problem)


def _beside_its_integral(S: Superoperator) -> TimeOperator:
    """i·S on the first half of a ket of 2n² levels."""
    upper = structure.from_matrix(np.diag([1.0, 0]))

    def placed(a: Operator) -> Operator:
        terms = tuple(structure.kron([upper, term]) for term in terms_of(a._kernel))
        return Operator(Sum(2 * a.shape[0], terms))

    return (1j * S._on_vectors())._map(placed)


def _mean(
    doubled: TimeOperator, state: Numbers, period: Numbers, options: Options
) -> tuple[Numbers, Numbers, Numbers]:
    """The mean over a period from this state, its error, and the status of its solve."""
    xp, n = namespace(state), len(state)
    lower = structure.from_matrix(np.array([[0, 0], [1j, 0]]))
    feeding = Operator(structure.kron([lower, structure.identity(n**2)])) / period
    motion = Kets(kets_of, doubled + feeding, xp.append(state.ravel(), 0 * state.ravel()))
    result = solved(motion, options, xp.stack([0 * period, period]), options.tol / 100)
    mean = result.final[n**2 :].reshape(n, n)
    # Its error is relative to a norm of at most √2.
    return (mean + mean.conj().T) / 2, 2**0.5 * result.error, result.status


def _of_faint_light(state: Numbers, floor: Numbers) -> Numbers:
    """The squared relative error of g², if a state that is barely excited is known to a `floor`."""
    xp = namespace(state)
    sizes = xp.where(abs(state) > floor, abs(state), 0)
    is_other = xp.arange(len(state)) != sizes.diagonal().argmax()
    # A population that is lost still shows in its coherences.
    excited = xp.where(is_other, xp.maximum(sizes.diagonal(), sizes.max(1) ** 2), 0).sum()
    is_faint = (excited > 0) & (excited < _BARELY_EXCITED)
    return xp.where(is_faint, xp.minimum(floor / xp.maximum(excited**2, floor), 1) ** 2, 0)


@numpy_rules()
def _solve(problem: _Problem) -> PeriodicSteadyState:
    """With NumPy's arrays it works on the host, and compiles nothing of its own."""
    motion, period, options, watch = problem.motion, problem.period, problem.options, problem.watch
    xp, tol, direct = namespace(options), without_derivatives(options.tol), problem.direct
    if problem.frequencies:
        # A product of tones may repeat after a period that its factors do not have.
        own, fits = nearest_period(problem.frequencies, period)
        period = xp.where(fits, own, period)
    times = period * np.linspace(0, 1, _DEFAULT_TIMES) if problem.times is None else problem.times
    aim = xp.minimum(_SHARE_OF_TOL * tol, _LOOSEST_PERIOD)
    found: FixedPoint = (by_channel if direct else by_gmres)(motion, options, period, aim)
    state = (found.state + found.state.conj().T) / 2

    _, within = split_times(times, period)
    order = xp.argsort(within)
    saves = xp.concatenate([0 * period[None], within[order], period[None]])
    onward = motion.restarted(state.T)
    orbit = solved(onward, options, saves, aim)
    assert orbit.states is not None
    mean, of_mean, mean_status = _mean(problem.doubled, state, period, options)

    # The residual is that of an independent solve, from the state that is returned.
    frozen, final, gain = without_derivatives((state, orbit.final, found.gain))
    of_orbit = orbit.error * xp.linalg.norm(frozen) + 4 * roundoff()
    error = 2 * gain * (xp.linalg.norm(final - frozen) + of_orbit) + of_orbit + of_mean
    error = xp.maximum(error, _of_faint_light(frozen, roundoff() ** 1.75 if direct else error))
    is_unique = gain * (found.error_of_period + roundoff()) * len(state) < _SINGULAR
    shares = None
    if watch is not None:
        rows = onward.columns(orbit.states)[:, motion.level_rows]
        shares = shares_at_exits(motion, watch, rows, 1.0)
    seen = with_ladders(without_derivatives(orbit._seen), watch, shares)

    checks = {Status.BAD_TIMES: all_finite(times), Status.BAD_OPTION: all_finite(tol) & (tol > 0)}
    status = in_sequence(problem.status_of_period, worst_failed(checks))
    for later in (
        found.status,
        worst_failed({Status.NOT_UNIQUE: is_unique}),
        failure_in(orbit.status),
        failure_in(mean_status),
        worst_failed({Status.INACCURATE: error <= tol}),
    ):
        status = in_sequence(status, later)
    # A dropped term acts for as long as the state remembers.
    memory = without_derivatives(period) * xp.stack(
        [xp.zeros_like(gain), xp.nan_to_num(gain).clip(1, 1e15)]
    )
    judging = replace(orbit, status=judged(status, seen))
    status = with_checked_cutoff(judging, motion.model, memory, abs(frozen)[..., None]).status
    values = state, orbit.states[1:-1][xp.argsort(order)], mean, without_derivatives(error)[None]
    state, states, mean, errors = nan_if_failed(xp.asarray(status), values)
    fields = state, times, states, mean, errors[0], status, options.tol
    method = "LU" if direct else "GMRES"
    return as_arrays(
        PeriodicSteadyState(
            *fields, _seen=seen, _method=method, _engine=orbit._engine, _dims=orbit._dims
        )
    )


@compiled
def _traced(problem: _Problem) -> PeriodicSteadyState:
    """Its status answers for all its solves, which aim far below `tol`."""
    return answering_for_all(covered(_solve)(problem), ("state", "states", "mean"))
