"""What `evolve` was asked for, and what it saves on the way."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from .._precision import real_dtype, roundoff
from ..engines.xla.problem import Segment, at_segment
from ..linalg.tables import with_row
from ..signals.base import Table
from .bonds import Bonds
from .chain import Chain, resized, with_centres, with_squared_norm
from .contractions import Environments, squared_norm
from .observables import Observable
from .probes import Directions
from .top_levels import ChainWatch


class Snapshot(NamedTuple):
    """What is saved at one time. In a table of saves, each array has a leading axis of times."""

    tensors: Array  # (sites, bond, d, bond). Without `save_states` a table has only one row of them
    values: list[Array]  # complex, one for each observable


class Task(eqx.Module):
    """All the inputs of an evolution as one pytree, by which it is differentiated."""

    bonds: Bonds
    segments: Segment  # a table of them
    initial: Array  # (sites, bond, d, bond), right-canonical, with the norm in the first tensor
    observables: tuple[Observable, ...]
    tol: Array
    dt: Array | None
    input_status: Array
    watch: ChainWatch | None  # None if no site is an oscillator
    directions: Directions | None  # None if `max_bond` holds any state, so that none is truncated
    order: int = eqx.field(static=True)
    max_bond: int = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    time_count: int = eqx.field(static=True)
    save_states: bool = eqx.field(static=True)

    @property
    def span(self) -> Array:
        """The whole duration, with no derivative."""
        return lax.stop_gradient(self.segments.end[-1] - self.segments.start[0])

    @property
    def sqrt_bonds(self) -> float:
        """The factor from one bond's error to the chain's, since bonds add as squares."""
        return math.sqrt(len(self.initial) - 1)

    def at(self, index: Array) -> tuple[Bonds, Segment]:
        """Return H with its signals restricted to the segment `index`, and that segment."""
        bonds, segment = at_segment((self.bonds, Table(self.segments)), index)
        return bonds, segment.rows

    def share_of_time(self, length: Array) -> Array:
        return jnp.where(length > 0, length / self.span, 0)

    def perturbation(self, length: Array) -> Array:
        """Return the angle of the generic term in a double step of a run for derivatives.

        It must stand clear of rounding, so it does not shrink with `tol`. See `derivatives.py`.
        """
        return lax.stop_gradient(roundoff() ** 0.5 * jnp.maximum(self.share_of_time(length), 1e-3))

    def first_chain(self) -> Chain:
        """Return the initial state, normalised, at the bond dimension `max_bond`."""
        tensors = resized(self.initial, self.max_bond)
        return with_centres(with_squared_norm(tensors, jnp.ones((), real_dtype())))

    def snapshot(self, tensors: Array) -> Snapshot:
        """Give the state the norm of the initial one, and measure the observables in it."""
        tensors = with_squared_norm(tensors, squared_norm(self.initial[0, 0]))
        environments = Environments.of(tensors)
        measured = [x._measure(environments, self.bonds.dims) for x in self.observables]
        return Snapshot(tensors, [x.astype(tensors.dtype) for x in measured])

    def top_shares(self, chain: Chain) -> Array:
        """Return the watch's reading for each oscillator, of which there may be none."""
        return jnp.zeros(0, real_dtype()) if self.watch is None else self.watch.read(chain)

    def blank_saves(self) -> Snapshot:
        """Return a table of saves that is filled with zeros."""
        state, values = jax.eval_shape(Task.snapshot, self, resized(self.initial, self.max_bond))
        state_count = self.time_count if self.save_states else 1
        return Snapshot(
            jnp.zeros((state_count, *state.shape), state.dtype),
            [jnp.zeros((self.time_count, *x.shape), x.dtype) for x in values],
        )


def with_snapshot(
    saves: Snapshot, slot: Array, is_due: Array, take: Callable[[], Snapshot]
) -> Snapshot:
    """Write `take()` into the row `slot` if it `is_due`, or else zeros that a later one replaces.

    A slot beyond a table's end is its last row, so a table of one state keeps the latest.
    """
    blank = jax.tree.map(lambda x: jnp.zeros_like(x[0]), saves)
    snapshot = lax.cond(is_due, take, lambda: blank)
    return jax.tree.map(lambda table, x: with_row(table, slot, x), saves, snapshot)
