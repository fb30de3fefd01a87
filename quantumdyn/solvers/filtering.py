"""The state that a measured record implies."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays import all_finite, as_numbers
from ..errors import Status, has_failed
from ..operators.driven import as_time_operator
from .arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_hermitian,
    as_observables,
    as_options,
    worst_failed,
)
from .calling import compiled, run_compiled
from .choice import general_method
from .densities import Start, as_start, require_room
from .dissipation import as_jumps
from .homodyne import Detection, observe, observed
from .marks import marked
from .problem import Report, replace
from .result import Result, new_result
from .verdicts import judged, spoil


class Filtered(Result):
    """What `filter_record` returns: a `Result` with one more array.

    Attributes:
        log_likelihood: At each time, the log of how much more probable the record so far is in
            this model than as pure noise.
    """

    log_likelihood: Array = eqx.field(kw_only=True)


def filter_record(
    H: Any,
    rho0: Any,
    times: Any,
    jumps: Sequence[Any] = (),
    *,
    measured: Sequence[Any],
    record: Any,
    efficiency: Any = 1.0,
    rates: Any = None,
    observables: Mapping[Any, Any] | None = None,
    tol: Any = None,
    save_states: bool = True,
    max_steps: int = MAX_STEPS,
) -> Filtered:
    """The normalised state at each time, given the homodyne currents up to then.

    Args:
        H: A Hermitian operator, constant or not.
        rho0: The ket or density matrix at `times[0]`. It is normalised first.
        times: The edges of the record's bins.
        jumps: The channels that nobody measures, with their `rates`.
        measured: The operators L whose output was measured, each with the root of its rate.
        record: `(len(times) - 1, len(measured))` currents, each averaged over its bin and scaled
            as in `smesolve`: pure noise has the variance 1 / (the bin's length).
        efficiency: η, from 0 to 1: one for all, or one for each of `measured`.
        tol: The largest error of the state, for currents that are constant in each bin.
        max_steps: The most steps within any one bin.

    The other arguments are those of `mesolve`.
    """
    H = as_hermitian(as_time_operator(H, "H"), "filter_record")
    options = as_options(times, tol, None, save_states, max_steps)
    require_room(H, options)
    detection = Detection(H, as_jumps(jumps, rates, H), measured, efficiency)
    record, shape = as_numbers(record, "record", real=True), (len(options.times) - 1, len(measured))
    if record.shape != shape and (*record.shape, 1) != shape:
        raise ValueError(
            f"`record` must have shape {shape}, a current for each bin between `times` and each "
            f"of `measured`, got {record.shape}"
        )
    options = options.or_method(general_method(detection.signals))
    start, named = as_start(rho0, H, hermitian=True), as_observables(observables, H)
    return run_compiled(_solve, detection, start, record.reshape(shape), named, options)


@compiled
def _solve(
    detection: Detection, start: Start, record: Array, observables: Observables, options: Options
) -> Filtered:
    times = options.times
    initial, status = detection.begin(start, observables, options)
    stepping = replace(options, tol=options.tol / max(len(record), 1))

    n, watch = detection.model.size, detection.watch(initial, times)
    spread = jnp.eye(n, dtype=initial.dtype).reshape(initial.shape) / math.sqrt(n)

    @jax.checkpoint
    def step(carry: tuple[Array, Array], piece: tuple[Array, Array]) -> tuple[Any, Any]:
        # A record that the state made unlikely magnifies earlier errors. A positive matrix that
        # lies above them stays above them, so it is filtered along with the state.
        both = jnp.concatenate(carry, axis=2)
        both, gain, report = detection.step(
            both, piece[0], replace(stepping, times=piece[1]), watch
        )
        y, errors = both[:, :, :1], lax.stop_gradient(both[:, :, 1:] + report.error * spread)
        report = report._replace(error=jnp.sqrt(jnp.square(errors).sum()))
        return (y, errors), (observe(y, observables, options), gain, report)

    options = replace(options, initial_rounding=start.rounding)
    doubt = (0 if start.rounding is None else start.rounding) * spread
    bins = jnp.stack([times[:-1], times[1:]], axis=1)
    (final, _), (seen, gains, reports) = lax.scan(step, (initial, doubt), (record, bins))
    error = reports.error.max(initial=0)
    steps, rejected = (x.sum(dtype=x.dtype) for x in (reports.steps, reports.rejected))
    status = jnp.maximum(status, worst_failed({Status.BAD_SIGNAL: all_finite(record)}))
    # After a failure every later bin sees a bad state, so the first one tells the cause.
    first = jnp.append(reports.status, 0)[jnp.argmax(jnp.append(has_failed(reports.status), True))]
    status, readings = judged(jnp.where(status > 0, status, first), error, options.tol), None
    if watch:
        readings = jnp.where(
            watch.adds_up, reports.readings.sum(0), reports.readings.max(0, initial=0)
        )
        status = watch.seen(readings).judged(status)
    status = marked(detection.with_checked_envelopes(status, times, [initial, final]))
    states, final, expect = observed(initial, seen, final, observables, options, status)
    report = Report(error, status, steps, rejected, readings)
    result = new_result(
        options, states, final, expect, report, detection.model.dims, kind="density", watch=watch
    )
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return Filtered(
        **fields, log_likelihood=spoil(status[None], jnp.cumsum(jnp.pad(gains, (1, 0))))
    )
