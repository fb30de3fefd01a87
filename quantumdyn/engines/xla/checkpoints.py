"""Visit the states of a loop in reverse, from a fixed number of stored ones.

The state before iteration i is kept in the slot numbered by the digit sum of i. Going down from
i + 1 to i then restarts from a stored state and overwrites only slots that are no longer needed.
Each digit of the number of iterations costs at most one more pass over the loop.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg.tables import row, with_row
from ...methods.step import Scratch

# No loop has more than 2³⁰ iterations.
_COUNTER_BITS = 30


State = TypeVar("State")


class Checkpoints(Generic[State]):
    """A *store* is a state whose every leaf has a first axis of slots."""

    def __init__(
        self, iterate: Callable[[State, Scratch], tuple[State, Scratch]], digit_bits: int
    ) -> None:
        """`iterate(state, scratch)` is one iteration. More bits trade memory for passes."""
        self._iterate = iterate
        self._shifts = np.arange(0, _COUNTER_BITS, digit_bits, dtype=np.int32)
        self._largest_digit = 2**digit_bits - 1

    def _slot(self, i: Array) -> Array:
        return ((i >> self._shifts) & self._largest_digit).sum(dtype=np.int32)

    def new_store(self, first: State) -> State:
        slots = self._largest_digit * len(self._shifts) + 1
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (slots, *x.shape)), first)

    def load(self, store: State, i: Array) -> State:
        return jax.tree.map(lambda table: row(table, self._slot(i)), store)

    def advance(
        self, i: Array, state: State, store: State, scratch: Scratch
    ) -> tuple[State, State, Scratch]:
        """From the state before iteration `i` to the next, which is stored."""
        state, scratch = self._iterate(state, scratch)
        slot = self._slot(i + 1)
        return state, jax.tree.map(lambda t, x: with_row(t, slot, x), store, state), scratch

    def rewind(self, i: Array, store: State, scratch: Scratch) -> tuple[State, State, Scratch]:
        """The state before iteration `i`, given that `i + 1` was the last one visited."""
        units = np.int32(1) << self._shifts
        restart = i + 1 - jnp.where((i + 1) % units == 0, units, 1).max()
        start = (self.load(store, restart), store, scratch)
        return lax.fori_loop(restart, i, lambda j, carry: self.advance(j, *carry), start)
