"""From the states of a run that was made of several solves to its `Result`."""

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from ..._arrays import Numbers, all_finite, namespace, without_derivatives
from ...engines.status import nan_where_failed
from ...engines.xla.problem import replace
from ...errors import Status, has_failed, in_sequence, worse
from ...solvers.arguments import Observables, Options, terms_status, worst_failed
from ...solvers.calling import fetched
from ...solvers.dispatch import as_arrays, with_checked_cutoff
from ...solvers.result import Result
from ...solvers.truncation import Seen, Watch, judged
from .motions import Motion

_Tree = TypeVar("_Tree")


class Run(NamedTuple):
    """What a run found."""

    columns: Numbers  # `(times, size, columns)`
    error: Numbers
    status: Numbers  # of its solves, of which only a failure counts
    steps: Numbers
    rejected: Numbers
    seen: Seen | None
    like: Result  # one of its solves, for the engine and the dims
    method: str


def solved(motion: Motion, options: Options, times: Numbers, tol: Numbers) -> Result:
    """One of a run's solves, with its states. Those of a plain call are on the host."""
    tol = namespace(tol).asarray(tol)
    own = replace(options, times=times, tol=tol, save_states=True, initial_rounding=None)
    return fetched(motion.stepped(Observables(), own))


def failure_in(status: Numbers) -> Numbers:
    """The code if it leaves no values, and otherwise zero."""
    return namespace(status).where(has_failed(status), status, np.int32(0))


def shares_at_exits(motion: Motion, watch: Watch, rows: Numbers, scales: Numbers) -> Numbers:
    """`(..., columns, ladders)` readings, from the `(..., levels, columns)` of `level_rows`."""
    populations = (motion.populations(without_derivatives(rows)) * scales).swapaxes(-2, -1)
    # Under gain a share is of the grown state, and under loss of the initial one.
    totals = namespace(populations).maximum(populations.sum(-1, keepdims=True), 1)
    return populations @ watch.exits / totals


def with_ladders(seen: Seen | None, watch: Watch | None, shares: Numbers | None) -> Seen | None:
    """What a solve saw, raised to these `(..., ladders)` shares. Ladders are its first gauges."""
    if watch is None or shares is None:
        return seen
    peaks = shares.reshape(-1, len(watch.gauges)).max(0)
    if seen is None:
        return watch.seen(peaks)
    xp = namespace(seen, peaks)
    padded = xp.pad(peaks, (0, len(seen.gauges) - len(peaks)))
    return Seen(xp.maximum(seen.readings, padded), seen.gauges)


def nan_if_failed(status: Numbers, tree: _Tree) -> _Tree:
    if namespace(status, tree) is not np:
        return nan_where_failed(status[None], tree)
    return jax.tree.map(lambda x: x * np.nan, tree) if has_failed(status) else tree


def assembled(
    motion: Motion, observables: Observables, options: Options, period: Numbers, run: Run
) -> Result:
    """The run's columns are those at all of `options.times`, or at the first and the last."""
    xp, (times, tol) = namespace(run.columns), without_derivatives((options.times, options.tol))
    checks = {
        Status.BAD_TIMES: all_finite(times) & (xp.diff(times) >= 0).all(),
        Status.BAD_OPTION: all_finite(tol) & (tol > 0),
    }
    given = worse(terms_status((), observables.terms), motion.start_status(observables, tol))
    given = xp.asarray(worse(given, worst_failed(checks)))
    error = xp.where(xp.isnan(run.error), np.inf, without_derivatives(run.error))
    found = {Status.NOT_FINITE: all_finite(run.columns), Status.INACCURATE: error <= tol}
    status = in_sequence(in_sequence(given, failure_in(run.status)), worst_failed(found))
    status = judged(status, run.seen)

    values = motion.states(run.columns), motion.expect(observables, run.columns, options.times)
    (states, expect), errors = nan_if_failed(status, (values, error[None]))
    counts = {"steps": run.steps, "rejected": run.rejected, **motion.stats(run.columns)}
    counts |= run.seen.stats if run.seen else {}
    if options.initial_rounding is not None:
        counts["initial_rounding"] = options.initial_rounding
    result = dataclasses.replace(
        run.like,
        times=options.times,
        states=states if options.save_states else None,
        final=states[-1],
        expect=expect,
        error=errors[0],
        status=status,
        tol=options.tol,
        _counts=counts,
        _kind=motion.kind,
        _seen=run.seen,
        _method=run.method,
    )
    # Every pulse lies in the first period, and a dropped tone acts for the whole run.
    window = xp.stack([0 * tol, xp.maximum(times[-1] - times[0], without_derivatives(period))])
    initial = without_derivatives(motion.initial())
    if motion.kind == "density":
        initial = abs(motion.states(initial[None])[0])[..., None]
    return with_checked_cutoff(as_arrays(result), motion.model, window, initial)
