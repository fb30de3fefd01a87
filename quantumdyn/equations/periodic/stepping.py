"""A run under a repeated drive, one period after another: y((k + 1)T) = U(T, 0) y(kT).

It serves where the state is too large for the period's map, or the run too short to pay for it.
The errors of the periods add, so the motion must have no gain.
"""

import jax
import numpy as np
from jax import lax

from ..._arrays import Numbers, namespace, without_derivatives
from ..._precision import complex_dtype
from ..._pytree import Pytree
from ...engines.xla.problem import replace
from ...errors import has_failed
from ...solvers.arguments import Options
from ...solvers.truncation import Seen, Watch
from .assembly import Run, shares_at_exits, solved, with_ladders
from .motions import Motion
from .schedule import split_times

# The share of `tol` that the periods aim to spend. A mixed state's norm may grow as it purifies.
_SHARE_OF_TOL = 0.5


class Periods(Pytree):
    """Concrete save times, sorted into their periods."""

    period: Numbers
    # For each period, the times within it: its start, its saves, and its end to fill the row.
    times: Numbers
    rows: Numbers  # for each save time, where it is in that table
    places: Numbers

    @classmethod
    def of(cls, times: np.ndarray, period: np.ndarray) -> "Periods":
        whole, rest = split_times(times, period)
        rows = (whole - whole[0]).astype(int)
        places = 1 + np.arange(len(rows)) - np.searchsorted(rows, rows)
        table = np.full((rows[-1] + 1, places.max() + 2), period)
        table[-1] = rest[-1]
        table[:, 0] = 0
        table[0, 0] = rest[0]
        table[rows, places] = rest
        return cls(period, table, rows, places)


def by_periods(motion: Motion, options: Options, periods: Periods, watch: Watch | None) -> Run:
    initial = motion.initial()
    xp = namespace(options)
    frozen = without_derivatives(initial)
    norms, scales = xp.linalg.norm(frozen, axis=0), motion.population_scales(frozen)
    aim = without_derivatives(_SHARE_OF_TOL * options.tol / len(periods.times))

    def one(y: Numbers, times: Numbers) -> tuple[Numbers, tuple[Numbers, Numbers]]:
        own = motion.restarted(y)
        result = solved(own, options, times, aim)
        columns, y = own.columns(result.states), without_derivatives(y)
        # Its error and its readings are relative to its own start.
        ratio = (xp.linalg.norm(y, axis=0) / xp.where(norms > 0, norms, 1)).max()
        seen, shares = result._seen, None
        if seen is not None:
            left = xp.minimum(scales / motion.population_scales(y), 1).max()
            seen = Seen(without_derivatives(seen.readings) * left, seen.gauges)
        if watch is not None:
            # A coupling too weak to matter in one period may do so in the whole run.
            watched = motion.watched(watch)
            rows = columns[:, motion.level_rows][..., watched]
            shares = shares_at_exits(motion, watch, rows, scales[watched]).max((0, 1))
        result = replace(result, states=columns, final=None, error=result.error * ratio, _seen=seen)
        return columns[-1], (result, shares)

    if xp is np:
        y, saved, reports = initial, [], []
        for row, times in enumerate(periods.times):
            y, (result, shares) = one(y, times)
            saved.append(result.states[periods.places[periods.rows == row]])
            reports.append((replace(result, states=None), shares))
            if has_failed(result.status):
                saved.append(np.full(((periods.rows > row).sum(), *y.shape), np.nan))
                break
        columns = np.concatenate(saved)
        results, shares = jax.tree.map(lambda *parts: np.stack(parts), *reports)
    else:
        _, (results, shares) = lax.scan(one, initial.astype(complex_dtype()), periods.times)
        columns = results.states[periods.rows, periods.places]

    seen = results._seen
    if seen is not None:
        adds_up = np.array([gauge.adds_up for gauge in seen.gauges])
        seen = Seen(xp.where(adds_up, seen.readings.sum(0), seen.readings.max(0)), seen.gauges)
    error = results.error.sum() + (
        0 if options.initial_rounding is None else options.initial_rounding
    )
    # The first failure is the cause of those that follow.
    status = results.status[xp.argmax(has_failed(results.status))]
    steps, rejected = (results._counts[name].sum(dtype=np.int32) for name in ("steps", "rejected"))
    seen = with_ladders(seen, watch, shares)
    return Run(columns, error, status, steps, rejected, seen, results, results._method)
