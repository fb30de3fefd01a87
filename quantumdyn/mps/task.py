"""What `evolve` was asked for, and what it saves on the way."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from .._precision import real_dtype, roundoff
from ..engines.xla.problem import Segment, at_segment
from ..linalg.tables import with_row
from ..signals.base import Table
from .bonds import Bonds
from .contractions import Surroundings, inner, squared_norm
from .cuts import ChainWatch
from .layers import Chain, resized, with_centres
from .observables import Observable
from .probes import Directions


class Task(eqx.Module):
    bonds: Bonds
    segments: Segment
    initial: Array  # in canonical form
    observables: tuple[Observable, ...]
    tol: Array
    dt: Array | None
    input_status: Array
    watch: ChainWatch | None
    directions: Directions | None  # None if no bond is ever cut
    order: int = eqx.field(static=True)
    max_bond: int = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    time_count: int = eqx.field(static=True)
    save_states: bool = eqx.field(static=True)

    @property
    def span(self) -> Array:
        return lax.stop_gradient(self.segments.end[-1] - self.segments.start[0])

    @property
    def root_of_bonds(self) -> float:
        """Errors on different bonds add as squares."""
        return math.sqrt(len(self.initial) - 1)

    def at(self, index: Array) -> tuple[Bonds, Segment]:
        bonds, segment = at_segment((self.bonds, Table(self.segments)), index)
        return bonds, segment.rows

    def share_of_time(self, length: Array) -> Array:
        return jnp.where(length > 0, length / self.span, 0)

    def stir(self, length: Array) -> Array:
        """How much of a generic term a derivative's stride gets. See `derivatives.py`.

        It must stand clear of rounding, so it does not shrink with `tol`.
        """
        return lax.stop_gradient(roundoff() ** 0.5 * jnp.maximum(self.share_of_time(length), 1e-3))

    def first_chain(self) -> Chain:
        tensors = resized(self.initial, self.max_bond)
        return with_centres(with_weight(tensors, jnp.ones((), real_dtype())))

    def snapshot(self, tensors: Array) -> tuple[Array, list[Array]]:
        """The state with its first norm, and the observables there."""
        tensors = with_weight(tensors, squared_norm(self.initial[0, 0]))
        around = Surroundings.of(tensors)
        measured = [own._measure(around, self.bonds.dims) for own in self.observables]
        return tensors, [x.astype(tensors.dtype) for x in measured]

    def top_shares(self, chain: Chain) -> Array:
        """The watch's reading for each oscillator, of which there may be none."""
        return jnp.zeros(0, real_dtype()) if self.watch is None else self.watch.read(chain)

    def blank_saves(self) -> Any:
        state, values = jax.eval_shape(Task.snapshot, self, resized(self.initial, self.max_bond))
        states = jnp.zeros((self.time_count if self.save_states else 1, *state.shape), state.dtype)
        return states, [jnp.zeros((self.time_count, *x.shape), x.dtype) for x in values]

    def saved(self, saves: Any, slot: Array, wanted: Array, take: Any) -> Any:
        """With the snapshot from `take`, or else with zeros that a later one replaces."""
        blank = jax.tree.map(lambda x: jnp.zeros_like(x[0]), saves)
        taken = lax.cond(wanted, take, lambda: blank)
        return jax.tree.map(lambda table, x: with_row(table, slot, x), saves, taken)


def with_weight(tensors: Array, weight: Array) -> Array:
    return tensors.at[0].multiply(
        jnp.sqrt(weight / inner(tensors, tensors).real).astype(tensors.dtype)
    )
