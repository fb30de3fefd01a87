"""Step doubling: a *double step* is two steps of the splitting, checked by one twice as long."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import real_dtype
from .chain import Chain
from .layers import apply_layer
from .splitting import layer_intervals

# The two runs, along the first axis of what `run_both` returns: the long step, and the two steps.
COARSE, FINE = 0, 1

# Gives a layer's gates, from its `(2,)` interval as shares of the double step and its first site.
LayerGates = Callable[[Array, Array], Array]


class Losses(NamedTuple):
    """What the truncations of a run discarded, summed over its layers."""

    truncation: Array  # the norms
    discarded: Array  # the weights, which are the squares of those
    first_half: Array  # the part of `truncation` from the first half of the layers

    @classmethod
    def zeros(cls, *shape: int) -> "Losses":
        zero = jnp.zeros(shape, real_dtype())
        return cls(zero, zero, zero)


def run_both(
    gates_of: LayerGates, order: int, chain: Chain, checked: Array | bool = True
) -> tuple[Chain, Losses]:
    """Return the states and the losses of the `COARSE` and the `FINE` run, along a new first axis.

    Unless `checked`, the coarse run has no layers, and leaves `chain` as it is.
    """
    coarse, fine = layer_intervals(order, 1), layer_intervals(order, 2)
    intervals = jnp.asarray(np.concatenate([coarse, fine]), real_dtype())

    def run(rows: Array) -> tuple[Chain, Losses]:
        """Apply the layers from `intervals[rows[0]]` up to `intervals[rows[1]]`."""

        def layer(row: Array, carry: tuple[Chain, Losses]) -> tuple[Chain, Losses]:
            before, losses = carry
            first = (row - rows[0]) % 2
            after, truncation = apply_layer(before, gates_of(intervals[row], first), first)
            weight = truncation.discarded.sum()
            norm = jnp.sqrt(weight)
            is_in_first_half = 2 * row < rows[0] + rows[1]
            lost = Losses(norm, weight, jnp.where(is_in_first_half, norm, 0))
            return after, jax.tree.map(jnp.add, losses, lost)

        return lax.fori_loop(rows[0], rows[1], layer, (chain, Losses.zeros()))

    rows = [[0, checked * len(coarse)], [len(coarse), len(intervals)]]
    return lax.map(run, jnp.array(rows, np.int32))
