"""A long run by powers of one period's map M = U(T, 0):

    y(kT + r) = U(r, 0) Mᵏ y(0).

One solve of the identity gives M and every U(r, 0). If each of their columns is off by δ, a period
adds at most δ‖y‖₁ to the error of y, so after k periods that is

    δ Σ_j ‖M^(k-1-j)‖ ‖y(jT)‖₁.

Without gain the powers' norms count as one, as those of the steps do in the engines. With gain they
are measured on the squares, and the sum is k times its largest term among a sample of periods j.
"""

from typing import NamedTuple

import numpy as np
from jax import lax

from ..._arrays import Numbers, fresh, namespace, without_derivatives
from ...devices.blas import one_blas_thread
from ...devices.resources import require_memory
from ...engines.xla.problem import replace
from ...errors import Status, in_sequence
from ...solvers.arguments import Options, worst_failed
from ...solvers.result import Result
from ...solvers.truncation import Seen, Watch
from .assembly import Run, failure_in, shares_at_exits, solved, with_ladders
from .drift import drift_between, one_period_later
from .motions import Motion
from .schedule import Schedule
from .squares import powered, spectral_norm

# The share of `tol` that the period's error aims to spend. The rest is for rounding.
_SHARE_OF_TOL = 0.5
# The factor on the measured growth under gain, which is sampled and interpolated.
_SAFETY = 3.0
# The periods that are looked at: some in geometric progression, which begins with consecutive ones,
# and some strewn evenly by the golden ratio, which no beat keeps in step with.
_EARLY, _STREWN = np.arange(96), np.arange(1, 49) * (np.sqrt(5) - 1) / 2 % 1
LOOKS = len(_EARLY) + len(_STREWN) + 1
# The solve that is only there to be watched needs no more.
_TOL_OF_A_LOOK = 1e-5
# Of maps, about how many elements are gathered at once in a traced run.
_GATHERED = 1 << 20
# Up to this size, a product on the host takes less time than BLAS may wait for a second thread.
_LARGEST_ON_ONE_THREAD = 300


class _Stage(NamedTuple):
    """A solve, its `(times, size, columns)` states, and their drift from one period to the next."""

    result: Result
    columns: Numbers
    drift: Numbers | None


def by_powers(
    motion: Motion, options: Options, schedule: Schedule, watch: Watch | None, *, drifts: bool
) -> Run:
    """With `drifts`, derivatives may take a signal out of step with the period."""
    what = f"a period's maps, of {motion.size}² elements each. Use fewer `times`, or no `period`"
    require_memory({what: 6 * (len(schedule.saves) + 4) * motion.size**2})
    aim = without_derivatives(_SHARE_OF_TOL * options.tol / (schedule.periods * motion.size**0.5))

    def stage(own: Motion, times: Numbers) -> _Stage:
        result = solved(own, options, times, aim)
        y = own.columns(result.states)
        if not drifts:
            return _Stage(result, y.astype(complex, copy=False) if namespace(y) is np else y, None)
        later = replace(own, model=one_period_later(own.model, schedule.period))
        next_y = own.columns(solved(later, options, times, aim).states)
        return _Stage(result, y, drift_between(y, next_y))

    cycle = stage(motion.of_identity(), schedule.saves)
    head = None if schedule.head is None else stage(motion, schedule.head)
    is_small = namespace(cycle.columns) is np and motion.size <= _LARGEST_ON_ONE_THREAD
    with one_blas_thread(if_so=is_small):
        return _from_stages(motion, options, schedule, watch, cycle, head)


def _from_stages(
    motion: Motion,
    options: Options,
    schedule: Schedule,
    watch: Watch | None,
    cycle: _Stage,
    head: _Stage | None,
) -> Run:
    """`cycle` is the identity's period, and `head` the start's way to the first whole period."""
    xp, maps, size, columns = (
        namespace(cycle.columns),
        cycle.columns,
        motion.size,
        motion.column_count,
    )
    initial = first = xp.asarray(motion.initial(), maps.dtype)
    if head is not None:
        in_head = head.columns
        if head.drift is not None:
            in_head = in_head + schedule.head_number * head.drift
        first = in_head[-1]
    if cycle.drift is not None:
        maps = maps + (schedule.head_number + 1) * cycle.drift

    counts = xp.maximum(schedule.counts, 0)
    looks = _looked_at(counts[-1])
    watched = np.arange(1) if watch is None else motion.watched(watch)
    sampled = without_derivatives(first[:, watched])
    y, norms = powered(
        maps[-1],
        None if cycle.drift is None else cycle.drift[-1],
        xp.concatenate([xp.tile(first, len(counts)), xp.tile(sampled, LOOKS)], 1),
        xp.concatenate([xp.repeat(counts, columns), xp.repeat(looks, len(watched))]),
        schedule.bits,
        norms=not motion.contracts,
    )
    at_periods = y[:, : len(counts) * columns].reshape(size, -1, columns).swapaxes(0, 1)
    at_looks = without_derivatives(y[:, len(counts) * columns :])
    y = _onward(maps, schedule.places, at_periods)
    if cycle.drift is not None:
        y += counts[:, None, None] * _onward(cycle.drift, schedule.places, at_periods)
    if head is not None:
        y = xp.where((schedule.counts < 0)[:, None, None], in_head[:-1], y)

    solves = [own.result for own in (cycle, head) if own is not None]
    frozen = without_derivatives(_Found(initial, maps, y, looks, at_looks, norms))
    start_error = (0 if head is None else head.result.error) + (
        0 if options.initial_rounding is None else options.initial_rounding
    )
    error = _error(motion, schedule, frozen, cycle.result.error, start_error)
    seen = None
    if watch is not None:
        seen = _seen(motion, options, without_derivatives(schedule), watch, frozen)
        if head is not None and head.result._seen is not None:
            seen = with_ladders(seen, watch, head.result._seen.readings)
    status = worst_failed({Status.STEP_LIMIT: ~(counts[-1] >= 2.0**schedule.bits)})
    for result in solves[::-1]:
        status = in_sequence(failure_in(result.status), status)
    steps, rejected = (sum(x._counts[name] for x in solves) for name in ("steps", "rejected"))
    return Run(y, error, status, steps, rejected, seen, cycle.result, "Powers")


class _Found(NamedTuple):
    """What the error and the watch are read from, with no derivatives."""

    initial: Numbers
    maps: Numbers
    y: Numbers  # at the save times
    looks: Numbers  # counts of periods
    at_looks: Numbers  # `(size, looks × watched columns)`
    norms: Numbers  # of the squares


def _looked_at(count: Numbers) -> Numbers:
    xp = namespace(count)
    early = xp.maximum(xp.floor(xp.maximum(count, 1) ** (_EARLY / _EARLY[-1])), _EARLY + 1.0)
    looks = xp.concatenate([xp.zeros(1), early, xp.floor(count * fresh(_STREWN))])
    return xp.minimum(looks, count).astype(count.dtype)


def _onward(maps: Numbers, places: Numbers, y: Numbers) -> Numbers:
    """`maps[places] @ y`, without a copy of a map for each time."""
    if namespace(maps, y) is not np:
        batch = max(min(_GATHERED // maps[0].size, len(y)), 1)
        return lax.map(lambda pair: maps[pair[0]] @ pair[1], (places, y), batch_size=batch)
    moved, order = np.empty_like(y), np.argsort(places, kind="stable")
    for sharing in np.split(order, np.flatnonzero(np.diff(places[order])) + 1):
        moved[sharing] = maps[places[sharing[0]]] @ y[sharing]
    return moved


def _error(
    motion: Motion, schedule: Schedule, found: _Found, of_period: Numbers, of_start: Numbers
) -> Numbers:
    """The largest over times and columns, relative to the initial norm or to a grown one."""
    xp, root = namespace(found.y), motion.size**0.5
    initial_norms = xp.linalg.norm(found.initial, axis=0)
    scales = 1 / xp.where(initial_norms > 0, initial_norms, 1)
    # A product rounds each column about this much. The first squares' roundings add up like δ.
    rounding = xp.finfo(found.norms.dtype).eps * root
    # With several columns, the looks do not follow them all, and ‖y‖₁ is at most √size ‖y‖₂.
    sums = xp.abs(found.at_looks).sum(0) * scales if motion.column_count == 1 else None
    if motion.contracts:
        largest = root if sums is None else sums.max()
        return without_derivatives(schedule.periods * (of_period + rounding) * largest + of_start)

    # Bounds on the norm of any power up to 1, 2, 4, ... periods.
    norms = xp.concatenate([spectral_norm(found.maps[-1])[None], found.norms])
    logs = xp.log(xp.maximum(xp.append(1, norms), 1))
    logs = np.maximum.accumulate(logs) if xp is np else lax.cummax(logs)
    strides = np.append(0, 2.0 ** np.arange(len(norms)))

    def growth(periods: Numbers) -> Numbers:
        return xp.exp(xp.interp(periods, strides, logs))

    # Far from a normal matrix, a square is much smaller than the terms that round in it.
    rounding *= xp.exp((2 * logs[1:-1] - logs[2:] - np.log(strides[1:-1])).max(initial=0))
    within = xp.maximum(spectral_norm(found.maps).max(), 1)
    sums = root * growth(found.looks) if sums is None else sums
    counts = xp.maximum(without_derivatives(schedule.counts), 0)
    left = counts[:, None] - found.looks[None]
    terms = xp.where(left >= 0, growth(left) * sums[None], 0).max(1)
    errors = schedule.periods * (within * of_period + rounding) * terms
    errors += within * of_start * growth(counts)
    grown = xp.maximum(xp.linalg.norm(found.y, axis=1) * scales[None], 1).min(1)
    return without_derivatives(_SAFETY * within * (errors / grown).max())


def _seen(
    motion: Motion, options: Options, schedule: Schedule, watch: Watch, found: _Found
) -> Seen | None:
    """The watch reads the saved states, and a few phases of each period that is looked at.

    The period that comes nearest to an exit is then solved once more, and watched at every step.
    """
    xp, watched, rows = namespace(found.y), motion.watched(watch), motion.level_rows
    scales = motion.population_scales(found.initial[:, watched])
    saved = shares_at_exits(motion, watch, found.y[:, rows][..., watched], scales)
    phases = xp.append(0, schedule.looks)
    each = xp.tile(scales, LOOKS)
    shares = shares_at_exits(motion, watch, found.maps[:, rows][phases] @ found.at_looks, each)
    # The run ends within its last period, so that one is seen only at the save times.
    is_whole = xp.repeat(found.looks < schedule.counts[-1], len(watched))
    shares = xp.where(is_whole[:, None], shares.max(0), 0)
    worst = xp.argmax(xp.where(is_whole, shares.max(1), -1))

    start = found.at_looks[:, worst][:, None]
    times = xp.stack([0 * schedule.period, xp.where(is_whole[worst], schedule.period, 0)])
    tol = without_derivatives(xp.maximum(options.tol, _TOL_OF_A_LOOK))
    again = solved(without_derivatives(motion).restarted(start), options, times, tol)._seen
    parts = [saved.max((0, 1)), shares.max(0)]
    if again is not None:
        # Its shares are of its own start, which may have decayed.
        left = xp.minimum(each[worst] / motion.population_scales(start)[0], 1)
        parts.append(xp.where(is_whole[worst], again.readings[: len(watch.gauges)] * left, 0))
    return with_ladders(None, watch, xp.stack(parts))
