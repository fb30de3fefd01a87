"""Watch a truncated space: the interface that every solver uses.

    watch = watch_for(H, jumps)                     # None if there is nothing to watch
    seen = watch and watch.look(rho, density=True)  # or a ket, or kets as columns
    status = judged(status, seen)                   # TRUNCATED, or INACCURATE on a grid
    return SomeOutcome(..., marked(status), tol, _seen=seen, _method=name)

`Outcome.check()` then names the factor, the share and a size to try. `seen.merged(other)` joins
two looks, `seen.peak()` those of a `vmap`, and `seen.stats` goes into a result's `stats`. All of
it may be traced, and none of it has a derivative. A `Result` of `evolve_kets` or `solve_density`
has been watched already, and holds `_seen`.

A chain has no ket to look at. It takes `watched_sites(H, dims)`, finds the share of the state that
is about to leave each of those sites, and gets the same `Seen` from `seen_on_sites`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import Numbers, without_derivatives
from ..linalg import shards
from ..operators.constant import Operator
from ..operators.driven import TimeOperator, as_moving
from ..operators.tags import FEWEST_LEVELS, Factor, factors_of
from ..signals import Signal
from ..watch.grid_edges import edges_of
from ..watch.readings import Watch
from ..watch.seen import TOP_SHARE, Gauge, Seen
from .cuts import exit_weights, raising_terms, watched_factors
from .grid_terms import kinetic_part, resolution_of

__all__ = [
    "Seen",
    "Sites",
    "Watch",
    "judged",
    "seen_on_sites",
    "watch_during",
    "watch_for",
    "watched_sites",
]


def watch_for(
    H: Operator | TimeOperator,
    jumps: Sequence[tuple[TimeOperator, Signal | Numbers]] = (),
    *,
    start: Numbers = 0.0,
    duration: Numbers = math.inf,
    grids: bool = True,
) -> Watch | None:
    """The watch for a motion under these operators, or None if their space has no edge to reach.

    Args:
        H: The Hamiltonian, fused or not.
        jumps: Each operator with its rate, as `as_jumps` gives them and `Model.jumps` holds them.
        start: The time at which the motion begins.
        duration: That of the motion, in which a very weak coupling can do no harm.
        grids: Whether to watch grids as well as oscillators.
    """
    H = as_moving(H, "H")
    moving = [H, *(L for L, _ in jumps)]
    grid = edges_of(a._kernel for x in moving for _, a in x._terms) if grids else None
    if grid is None and not any(x._tags.ladders or x._tags.unread for x in moving):
        return None
    H, jumps, start, duration = without_derivatives((H, jumps, start, duration))
    operators = [a for x in (H, *(L for L, _ in jumps)) for _, a in x._terms]
    size, dims = H.shape[0], next((x.dims for x in moving if x._dims), H.dims)
    terms = raising_terms(H, jumps, duration)
    known, possible = watched_factors(operators, terms, dims)
    if not (factors := known + possible) and grid is None:
        return None
    # Beside a density matrix that is split, a ket is small.
    sharding = shards.current()
    with shards.scope(sharding if sharding and sharding.levels == size else None):
        exits = exit_weights(operators, terms, known, possible) if factors else None
        resolution = None if grid is None else resolution_of(H, grid, start, duration)
    gauges = [_gauge(factor, dims) for factor in factors]
    gauges += [gauge for part in (grid, resolution) if part is not None for gauge in part.gauges]
    kinetic = kinetic_part(H) if resolution else None
    climbs = (x.levels / max(term.quanta(x) for term in terms) for x in factors)
    ladders = tuple((factor.stride(size), factor.levels) for factor in factors)
    return Watch(tuple(gauges), exits, grid, resolution, kinetic, min(climbs, default=0.0), ladders)


def watch_during(
    times: Array,
    H: TimeOperator,
    jumps: Sequence[tuple[TimeOperator, Signal | Numbers]] = (),
    *,
    grids: bool = True,
) -> Watch | None:
    """`watch_for` a motion from the first of these times to the last."""
    return watch_for(H, jumps, start=times[0], duration=times[-1] - times[0], grids=grids)


def judged(status: Array, seen: Seen | None) -> Array:
    """`status`, or what the watch makes of it if that is worse."""
    return status if seen is None else seen.judged(status)


class Sites(NamedTuple):
    """Of a chain: the ladders that H raises, and the sites of traced matrices that may be such."""

    known: tuple[int, ...]
    possible: tuple[int, ...]


def watched_sites(H: Operator | TimeOperator, dims: tuple[int, ...]) -> Sites:
    tags = as_moving(H, "H")._tags
    raised = {ladder.factor for ladder in tags.ladders if ladder.most > 0}
    known, possible = [], []
    for site, factor in enumerate(factors_of(dims)):
        if factor.levels < FEWEST_LEVELS or any(exact.holds(factor) for exact in tags.exact):
            continue
        if factor in raised:
            known.append(site)
        elif any(unread.holds(factor) for unread in tags.unread):
            possible.append(site)
    return Sites(tuple(known), tuple(possible))


def seen_on_sites(shares: Array, sites: Sequence[int], dims: tuple[int, ...]) -> Seen:
    """From the `(sites,)` shares of the state at the top of each of `watched_sites`."""
    gauges = tuple(Gauge("top_level", TOP_SHARE, dims[site], f"site {site}") for site in sites)
    return Seen(lax.stop_gradient(jnp.asarray(shares)), gauges)


def _gauge(factor: Factor, dims: tuple[int, ...]) -> Gauge:
    if factor not in factors_of(dims):
        # A bare matrix: name the dims that its elements show.
        sizes = (factor.before, factor.levels, factor.stride(math.prod(dims)))
        dims = tuple(size for size in sizes if size > 1)
    site = factors_of(dims).index(factor)
    place = "the oscillator" if len(dims) == 1 else f"factor {site} of dims {dims}"
    return Gauge("top_level", TOP_SHARE, factor.levels, place)
