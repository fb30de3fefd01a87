"""The state that a measured record implies."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays import Numbers, all_finite, as_numbers, is_traced
from ..engines.status import nan_where_failed, status_of_run
from ..engines.xla.problem import Report, replace
from ..equations.densities import require_room
from ..errors import BadValueError, Status, has_failed, in_sequence, worse
from ..operators.driven import as_time_operator
from ..operators.jumps import as_jumps
from ..solvers.arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_hermitian,
    as_observables,
    as_options,
    worst_failed,
)
from ..solvers.calling import compiled, run_compiled
from ..solvers.choice import general_method
from ..solvers.dispatch import TrajectorySolver, summarised
from ..solvers.foreign import public_solver
from ..solvers.marks import marked
from ..solvers.result import Result, new_result
from ..solvers.truncation import watch_during
from .conditioned import Form, Starts, matrix_start, with_checked_frames
from .homodyne import Detection, Followed
from .native import finish_filter, state_filter


class Filtered(Result):
    """What `filter_record` returns: a `Result` with one more array.

    Attributes:
        log_likelihood: At each time, the log of how much more probable the record so far is in
            this model than as pure noise.
    """

    log_likelihood: Array = eqx.field(kw_only=True)


@public_solver(needs_hermitian=True)
def filter_record(
    H: Any,
    rho0: Any,
    times: Any,
    jumps: Sequence[Any] = (),
    *,
    measured: Sequence[Any],
    record: Any,
    efficiency: Any = 1.0,
    heterodyne: bool = False,
    rates: Any = None,
    observables: Mapping[Any, Any] | None = None,
    tol: Any = None,
    save_states: bool = True,
    max_steps: int = MAX_STEPS,
) -> Filtered:
    """The normalised state at each time, given the measured currents up to then.

    It solves the equation of `smesolve` with the noise that the record implies, which for a
    homodyne current I is dW = (I - √η ⟨L + L†⟩) dt.

    Args:
        H: A Hermitian operator, constant or not.
        rho0: The ket or density matrix at `times[0]`. It is normalised first.
        times: The edges of the record's bins.
        jumps: The channels that nobody measures, with their `rates`.
        measured: The operators L whose output was measured, each with the root of its rate.
        record: `(len(times) - 1, len(measured))` currents, each averaged over its bin and scaled
            as in `smesolve`: pure noise has the variance 1 / (the bin's length).
        efficiency: η, from 0 to 1: one for all, or one for each of `measured`.
        heterodyne: Whether `record` holds the complex currents of heterodyne detection.
        tol: The largest error of the state, for currents that are constant in each bin.
        max_steps: The most steps within any one bin.

    The other arguments are those of `mesolve`.

    Returns:
        A `Filtered`, with `(len(times), n, n)` `states` and a `(len(times),)` `log_likelihood`.

    Examples:
        >>> Z = qd.sigmaz()
        >>> seen = qd.filter_record(0 * Z, [1, 1], [0, 1], measured=[Z], record=[[0.5]])
        >>> print(f"{qd.expect(Z, seen.final):.4f}")  # tanh(2 ∫ I dt), by Bayes' rule
        0.7616
    """
    H = as_hermitian(as_time_operator(H, "H"), "filter_record")
    options = as_options(times, tol, None, save_states, max_steps)
    require_room(H, options)
    unseen, named = as_jumps(jumps, rates, H), as_observables(observables, H)
    detection = Detection(H, unseen, measured, efficiency, heterodyne, Form(is_matrix=True))
    record = as_numbers(record, "record", real=not heterodyne)
    shape = (len(options.times) - 1, len(measured))
    if record.shape != shape and (*record.shape, 1) != shape:
        raise ValueError(
            f"`record` must have shape {shape}, a current for each bin between `times` and each "
            f"of `measured`, got {record.shape}"
        )
    if not is_traced(record) and not all_finite(record):
        raise BadValueError("`record` must be finite, got NaN or infinity", Status.BAD_SIGNAL)
    inputs = detection, matrix_start(rho0, H), named
    arguments = *inputs, detection.as_currents(record.reshape(shape)), options
    followed = _SOLVER.natively(*arguments)
    summary = _summary if followed is None else _native_summary
    return run_compiled(summarised, summary, followed or _on_xla(*arguments), *inputs, options)


@compiled
def _on_xla(
    detection: Detection, starts: Starts, observables: Observables, record: Array, options: Options
) -> Followed:
    times, n = options.times, detection.model.size
    initial, status, watch = detection.begin(starts, observables, options)
    stepping = replace(options, tol=options.tol / max(len(record), 1))
    spread = jnp.eye(n, dtype=initial.dtype).reshape(initial.shape) / math.sqrt(n)

    @jax.checkpoint
    def step(carry: tuple[Array, Array], piece: tuple[Array, Array]) -> tuple[Numbers, Numbers]:
        # A record that the state made unlikely magnifies earlier errors. A positive matrix that
        # lies above them stays above them, so it is filtered along with the state.
        both = jnp.concatenate(carry, axis=2)
        both, gain, report = detection.step(
            both, piece[0], replace(stepping, times=piece[1]), watch
        )
        y, errors = both[:, :, :1], lax.stop_gradient(both[:, :, 1:] + report.error * spread)
        report = report._replace(error=jnp.sqrt(jnp.square(errors).sum()))
        return (y, errors), (detection.observe(y, observables, options), gain, report)

    doubt = (0 if starts.rounding is None else starts.rounding) * spread
    bins = jnp.stack([times[:-1], times[1:]], axis=1)
    (final, _), (seen, gains, reports) = lax.scan(step, (initial, doubt), (record, bins))
    error = reports.error.max(initial=0)
    steps, rejected = (x.sum(dtype=x.dtype) for x in (reports.steps, reports.rejected))
    status = worse(status, worst_failed({Status.BAD_SIGNAL: all_finite(record)}))
    # After a failure every later bin sees a bad state, so the first one tells the cause.
    first = jnp.append(reports.status, 0)[jnp.argmax(jnp.append(has_failed(reports.status), True))]
    status, readings = status_of_run(in_sequence(status, first), error, options.tol), None
    if watch:
        readings = jnp.where(
            watch.adds_up, reports.readings.sum(0), reports.readings.max(0, initial=0)
        )
    values = detection.observed(initial, seen, final, observables, options, status)
    log_likelihood = nan_where_failed(status[None], jnp.cumsum(jnp.pad(gains, (1, 0))))
    return Followed(*values, log_likelihood, error, status, steps, rejected, readings)


_SOLVER = TrajectorySolver(state_filter, finish_filter, _on_xla)


def _summary(
    followed: Followed,
    detection: Detection,
    starts: Starts,
    observables: Observables,
    options: Options,
    native: bool = False,
) -> Filtered:
    states, final, measured, log_likelihood, error, status, steps, rejected, readings = followed
    times, operators = options.times, (detection.hamiltonian, detection.jumps)
    if (watch := watch_during(times, *operators)) and readings is not None:
        status = watch.seen(readings).judged(status)
    status = marked(with_checked_frames(status, operators, times, starts, [final[None]]))
    expect = {name: x[:, 0] for name, x in observables.combine(measured, times).items()}
    report = Report(error, status, steps, rejected, readings)
    method = general_method(detection.model.signals)
    options = replace(options, method=method, initial_rounding=starts.rounding)
    dims, name = detection.model.dims, type(method).__name__ if native else None
    result = new_result(options, states, final, expect, report, dims, None, "density", watch, name)
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return Filtered(**fields, log_likelihood=log_likelihood)


_native_summary = functools.partial(_summary, native=True)
