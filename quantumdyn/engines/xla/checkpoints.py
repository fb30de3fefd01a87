"""Visit the states of a loop in reverse, from a fixed number of stored ones.

This is dynamic checkpointing (Wang, Moin and Iaccarino, SIAM J. Sci. Comput. 31, 2549), which need
not know the number of iterations beforehand. Each checkpoint has a *level*, and is *dispensable*
once a later one has a higher level. A new one takes a free slot, or else that of the latest
dispensable one, at level 0. If there is neither, it replaces the latest of all, one level higher.
With s slots, r passes in all reverse about (s + r - 1 choose r) iterations.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg.tables import row, with_row
from ...methods.step import Scratch

# No loop has this many iterations, and no checkpoint but the first has this level.
_NEVER = np.int32(1 << 30)

State = TypeVar("State")


class Store(NamedTuple, Generic[State]):
    """The checkpoints, along a first axis of slots. Those later than the present are free."""

    states: State
    iterations: Array  # each state is that before this one
    levels: Array


class Checkpoints(Generic[State]):
    def __init__(
        self, iterate: Callable[[State, Scratch], tuple[State, Scratch]], slots: int
    ) -> None:
        """`iterate(state, scratch)` is one iteration. More slots trade memory for passes."""
        self._iterate, self._slots = iterate, slots

    def new_store(self, first: State) -> Store[State]:
        states = jax.tree.map(lambda x: jnp.broadcast_to(x, (self._slots, *x.shape)), first)
        is_first = np.arange(self._slots, dtype=np.int32) == 0
        return Store(states, jnp.asarray(_NEVER * ~is_first), jnp.asarray(_NEVER * is_first))

    def advance(
        self, i: Array, state: State, store: Store[State], scratch: Scratch
    ) -> tuple[State, Store[State], Scratch]:
        """From the state before iteration `i` to the next, which is stored."""
        state, scratch = self._iterate(state, scratch)
        _, iterations, levels = store
        is_outranked = (iterations[None] > iterations[:, None]) & (levels[None] > levels[:, None])
        is_free, is_dispensable = iterations > i, is_outranked.any(1)
        preference = jnp.where(
            is_free, np.iinfo(np.int32).max, iterations + _NEVER * is_dispensable
        )
        slot = lax.argmax(preference, 0, np.int32)
        level = row(jnp.where(is_free | is_dispensable, 0, levels + 1), slot)
        entry = Store(state, i + 1, level)
        return state, jax.tree.map(lambda table, x: with_row(table, slot, x), store, entry), scratch

    def rewind(
        self, i: Array, store: Store[State], scratch: Scratch
    ) -> tuple[State, Store[State], Scratch]:
        """The state before iteration `i`, given that `i + 1` was the last one visited."""
        slot = lax.argmax(jnp.where(store.iterations <= i, store.iterations, -1), 0, np.int32)
        state, restart, _ = jax.tree.map(lambda table: row(table, slot), store)
        start = state, store, scratch
        return lax.fori_loop(restart, i, lambda j, carry: self.advance(j, *carry), start)
