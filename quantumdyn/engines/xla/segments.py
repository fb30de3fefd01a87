"""Cut time into segments, at every signal's edges and at every save time."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...signals import Signal
from .problem import Segment


def cut_time(times: Array, signals: list[Signal]) -> tuple[Segment, list[Signal]]:
    """The segments, of which the first is empty, and the signals restricted to them."""
    edge_sets = [edges.times for signal in signals for edges in signal.edge_sets()]
    if not edge_sets:
        starts = jnp.concatenate([times[:1], times[:-1]])
        slots = jnp.arange(len(times), dtype=np.int32)
        return Segment(starts, times, slots, slots >= 0), signals

    edges = jnp.concatenate(edge_sets)
    edges = jnp.where(edges <= times[0], times[0], jnp.where(edges >= times[-1], times[-1], edges))
    # At a tie edges come first, so that the last segment ends with a save.
    points = jnp.concatenate([edges, times])
    # The barrier keeps XLA from sorting constants as it compiles, which it does very slowly.
    order = jnp.argsort(lax.optimization_barrier(lax.stop_gradient(points)), stable=True)
    ends = points[order]
    # Pieces are counted, not looked up: coincident edges must each get their own derivative.
    owner = np.repeat(np.arange(len(edge_sets) + 1), [*map(len, edge_sets), len(times)])
    owners = jnp.asarray(owner, np.int32)[order]

    def passed(which: int) -> Array:
        hits = (owners == which).astype(np.int32)
        return jnp.cumsum(hits, dtype=np.int32) - hits

    starts = jnp.concatenate([times[:1], ends[:-1]])
    segments = Segment(starts, ends, passed(len(edge_sets)), owners == len(edge_sets))
    pieces = map(passed, range(len(edge_sets)))
    return segments, [signal.restricted(pieces) for signal in signals]
