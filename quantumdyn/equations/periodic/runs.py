"""Choose how to run a motion whose drive may be periodic: by steps, by powers, or period by period.

Under tones alone, ordinary steps give the same motion as powers. Powers are then taken only if they
are cheaper, and steps take over if powers miss `tol`. Any other signal is repeated only on request.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..._arrays import Numbers, all_finite, is_traced, numpy_rules, without_derivatives
from ..._precision import is_double, roundoff
from ..._pytree import Pytree
from ..._staging import is_staging
from ...engines.xla.problem import replace
from ...errors import Status, failure, has_failed, in_sequence
from ...operators.fourier import is_on_grid
from ...signals.checks import positive
from ...solvers.arguments import Observables, Options, worst_failed
from ...solvers.calling import compiled, fetched
from ...solvers.marks import covered, marked, tied
from ...solvers.result import Result, answering_for_all
from ...solvers.truncation import Seen, Watch
from . import costs
from .assembly import assembled, nan_if_failed
from .drift import may_drift
from .motions import Motion
from .periods import all_repeat
from .powers import by_powers
from .schedule import MOST_BITS, Schedule
from .stepping import Periods, by_periods
from .tones import common_period, frequencies_of, nearest_period

# Unasked, powers must be this many times cheaper than steps, in a run of at least so many periods.
_MARGIN, _FEWEST_PERIODS = 2, 64
# The least error of a period's map, in roundings.
_ROUNDINGS_OF_A_PERIOD = 8
# The most periods that a plain call steps through one by one, only because powers missed `tol`.
_MOST_RETRIED = 100_000

# A scope in which tones take ordinary steps. It is part of the key of every compiled program.
every_step = jax.make_user_context(False)


def as_period(period: ArrayLike) -> Numbers:
    period = positive(period, "period")
    if not is_traced(period) and not np.isfinite(period):
        raise ValueError(f"`period` must be finite, got {period}")
    return period


def status_of_period(motion: Motion, period: Numbers) -> Numbers:
    """What is wrong with a `period` that a user gave."""
    frozen = without_derivatives(period)
    return worst_failed(
        {
            Status.BAD_OPTION: all_finite(frozen) & (frozen > 0),
            Status.NOT_PERIODIC: fetched(all_repeat(motion.signals, period)),
        }
    )


def evolve(
    motion: Motion, observables: Observables, options: Options, period: ArrayLike | None
) -> Result:
    """The motion's `Result`, with no warning. With a `period`, its signals repeat after that."""
    signals = motion.signals
    if period is None:
        if signals and options.method is None and options.sharding is None and is_double():
            frequencies = frequencies_of(signals)
            if frequencies and not is_traced((frequencies, options.times)):
                return _under_tones(motion, observables, options, frequencies, None)
        return motion.stepped(observables, options)

    period = as_period(period)
    if options.sharding is not None:
        raise ValueError("`period` cannot be combined with `devices`. Leave one of them out")
    if any(signal.is_field for signal in signals):
        raise ValueError(
            "`period` cannot repeat a potential with signals among its `args`. Write it as a sum "
            "of signal × potential"
        )
    status = status_of_period(motion, period)
    is_plain = _is_plain(motion, observables, options, period)
    if is_plain and has_failed(status):
        raise failure(Status(int(status)))
    if (frequencies := frequencies_of(signals)) is None:
        result = _repeated(motion, observables, options, period)
    else:
        result = _under_tones(motion, observables, options, frequencies, period)
    return result if not is_traced(status) and status == 0 else _with_status(result, status)


def _is_plain(*arguments: object) -> bool:
    return not is_traced(arguments) and not is_staging()


def _needed_times(observables: Observables, options: Options) -> Numbers:
    """The times at which anything is kept."""
    is_all = options.save_states or observables.names
    return options.times if is_all else options.times[np.array([0, -1])]


def _count_of_periods(times: Numbers, period: Numbers) -> float | None:
    """Of concrete times that are finite and sorted. The solves report any others."""
    if is_traced((times, period)) or not np.isfinite(times).all() or (np.diff(times) < 0).any():
        return None
    return float((times[-1] - times[0]) / period)


class _Plan(Pytree):
    """A run by powers."""

    period: Numbers
    schedule: Schedule | None  # None if it depends on traced numbers
    watch: Watch | None
    # Those of tones, whose own period is to be used in place of the one given.
    frequencies: list[Numbers] | None
    from_zero: bool = eqx.field(static=True)
    drifts: bool = eqx.field(static=True)
    may_step: bool = eqx.field(static=True)  # whether ordinary steps take over if it misses `tol`


def _plan(
    motion: Motion,
    times: Numbers,
    period: Numbers,
    frequencies: list[Numbers] | None,
    *,
    of_tones: bool,
    drifts: bool,
) -> _Plan:
    from_zero = not is_traced(times) and bool(times[0] == 0)
    watch, schedule = motion.watch(without_derivatives(times[-1] - times[0])), None
    if frequencies is None and _count_of_periods(times, period) is not None:
        schedule = Schedule.of(
            times, period, from_zero=from_zero, of_tones=of_tones, is_watched=bool(watch)
        )
    return _Plan(period, schedule, watch, frequencies, from_zero, drifts, of_tones)


def _under_tones(
    motion: Motion,
    observables: Observables,
    options: Options,
    frequencies: list[Numbers],
    given: Numbers | None,
) -> Result:
    step = functools.partial(motion.stepped, observables, options)
    if not frequencies or is_on_grid(motion.model) or every_step.value:
        return step()
    times = _needed_times(observables, options)
    if is_traced((frequencies, times)):
        if not costs.maps_fit(motion, len(times)):
            return step()
        drifts = len(frequencies) > 1 and is_traced(frequencies)
        plan = _plan(motion, times, given, frequencies, of_tones=True, drifts=drifts)
        return _traced(motion, observables, options, plan)

    if (period := common_period(frequencies)) is None:
        return step()
    count = _count_of_periods(options.times, np.float64(period))
    if count is None or not (_FEWEST_PERIODS if given is None else 2) <= count < 2**MOST_BITS:
        return step()
    cycles = period * max(abs(float(omega)) for omega in frequencies) / (2 * np.pi)
    steps = costs.cost_of_steps(motion, cycles * count, len(options.times))

    def pays(saves: int) -> bool:
        powers = costs.cost_of_powers(motion, cycles, count, saves, len(times))
        if given is None:
            powers = _MARGIN * (powers + 2 * costs.COST_OF_A_CALL)
        return powers < steps and costs.maps_fit(motion, saves)

    # Each cycle takes a step at the least.
    can_step = is_traced(options.max_steps) or bool(cycles * count < options.max_steps)
    least_error = _ROUNDINGS_OF_A_PERIOD * roundoff() * count
    if not pays(0) or (can_step and not is_traced(options.tol) and least_error > options.tol):
        return step()
    plan = _plan(motion, times, np.float64(period), None, of_tones=True, drifts=False)
    if plan.schedule is None or not pays(len(plan.schedule.saves)):
        return step()
    if not _is_plain(motion, observables, options):
        return _traced(motion, observables, options, replace(plan, may_step=can_step))
    result = _by_powers(*fetched((motion, observables, options, plan)))
    return _better(result, step()) if can_step and _misses_tol(result) else result


def _repeated(
    motion: Motion, observables: Observables, options: Options, period: Numbers
) -> Result:
    """Under signals whose part from 0 to `period` repeats."""
    times, drifts = _needed_times(observables, options), may_drift(motion.signals, period)
    count, is_plain = (
        _count_of_periods(times, period),
        _is_plain(motion, observables, options, period),
    )
    if count is None and not is_traced((times, period)):
        # The ordinary solve names what is wrong with the times.
        return motion.stepped(observables, options)
    has_grid = motion.start is not None and is_on_grid(motion.model)
    can_step = count is not None and motion.start is not None and motion.contracts and not drifts
    if has_grid and not can_step:
        raise ValueError(
            "on a grid, `period` needs a motion with no gain, and concrete `times`, `period`, "
            "frequencies and `Function`s. Otherwise write out the pulses, and leave `period` out"
        )
    plan = _plan(motion, times, period, None, of_tones=False, drifts=drifts)

    def step() -> Result:
        arguments = motion, observables, options, Periods.of(times, period), plan.watch
        return _by_periods(*fetched(arguments)) if is_plain else _traced_periods(*arguments)

    if can_step:
        assert count is not None and plan.schedule is not None
        saves = len(plan.schedule.saves)
        steps = costs.cost_of_steps(motion, count, len(times)) + count * costs.COST_OF_A_CALL
        powers = costs.cost_of_powers(motion, 1, count, saves, len(times))
        if has_grid or steps < powers or not costs.maps_fit(motion, saves):
            return step()
    if not is_plain:
        return _traced(motion, observables, options, plan)
    result = _by_powers(*fetched((motion, observables, options, plan)))
    if can_step and count is not None and count <= _MOST_RETRIED and _misses_tol(result):
        # Steps round as much in each period, but their error lacks the factor ‖y‖₁.
        error, tol = fetched((result.error, result.tol))
        return _better(result, step()) if error < 2 * motion.size**0.5 * tol else result
    return result


def _misses_tol(result: Result) -> bool:
    return not np.asarray(result.error) <= np.asarray(result.tol)


def _better(first: Result, second: Result) -> Result:
    """That with the smaller error. A failure's is NaN, and of two failures the second stands."""
    errors = fetched((first.error, second.error))
    return second if np.isnan(errors[0]) or errors[1] <= errors[0] else first


@numpy_rules()
def _by_powers(motion: Motion, observables: Observables, options: Options, plan: _Plan) -> Result:
    period, schedule, fits = plan.period, plan.schedule, None
    if plan.frequencies is not None:
        period, fits = nearest_period(plan.frequencies, period)
    if schedule is None:
        times, is_watched = _needed_times(observables, options), plan.watch is not None
        schedule = Schedule.of(
            times,
            period,
            from_zero=plan.from_zero,
            of_tones=plan.frequencies is not None,
            is_watched=is_watched,
        )
    run = by_powers(motion, options, schedule, plan.watch, drifts=plan.drifts)
    if fits is not None:
        run = run._replace(error=jnp.where(fits, run.error, np.inf))
    return assembled(motion, observables, options, period, run)


@numpy_rules()
def _by_periods(
    motion: Motion,
    observables: Observables,
    options: Options,
    periods: Periods,
    watch: Watch | None,
) -> Result:
    run = by_periods(motion, options, periods, watch)
    return assembled(motion, observables, options, periods.period, run)


@compiled
def _traced_periods(
    motion: Motion,
    observables: Observables,
    options: Options,
    periods: Periods,
    watch: Watch | None,
) -> Result:
    run = covered(_by_periods)
    return answering_for_all(run(motion, observables, options, periods, watch))


@compiled
def _traced(motion: Motion, observables: Observables, options: Options, plan: _Plan) -> Result:
    return answering_for_all(covered(_by_powers_or_steps)(motion, observables, options, plan))


def _by_powers_or_steps(
    motion: Motion, observables: Observables, options: Options, plan: _Plan
) -> Result:
    result = _by_powers(motion, observables, options, plan)
    if not plan.may_step:
        return result
    # Where powers reach `tol`, the steps get no time to cover. A branch would not spare them
    # under `vmap`, which runs both sides.
    misses = ~(result.error <= options.tol)
    times = jnp.where(misses, options.times, without_derivatives(options.times[0]))
    stepped = motion.stepped(observables, replace(options, times=times))
    takes = misses & (jnp.isnan(result.error) | (stepped.error <= result.error))

    def parts(x: Result) -> tuple[object, ...]:
        counts = {name: x._counts[name] for name in result._counts}
        return x.states, x.final, x.expect, x.error, x.status, counts, x._seen and x._seen.readings

    chosen = jax.tree.map(functools.partial(jnp.where, takes), parts(stepped), parts(result))
    names = "states", "final", "expect", "error", "status", "_counts"
    seen = result._seen and Seen(chosen[-1], result._seen.gauges)
    return replace(result, **dict(zip(names, chosen[:-1], strict=True)), _seen=seen)


@compiled
def _with_status(result: Result, of_period: Numbers) -> Result:
    status = marked(in_sequence(of_period, result.status))
    values = result.states, result.final, result.expect, result.error[None]
    states, final, expect, errors = tied(nan_if_failed(of_period, values), status)
    return replace(
        result, states=states, final=final, expect=expect, error=errors[0], status=status
    )
