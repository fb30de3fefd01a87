"""Map over a batch in sequence, where running its members side by side could deadlock."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import Array, lax

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")


def map_in_batches(f: Callable[[Inputs], Outputs], xs: Inputs, largest: int) -> Outputs:
    """`lax.map` in equal batches of at most `largest`. The last is padded with copies.

    `lax.map` alone would compile the remainder separately, and run it beside the loop. Two batched
    LAPACK calls that run side by side on a CPU can wait for each other's threads for ever.
    """
    count = len(jax.tree.leaves(xs)[0])
    if count == 0:
        return lax.map(f, xs)
    batches = -(-count // largest)
    size = -(-count // batches)
    places = np.minimum(np.arange(batches * size), count - 1)
    outputs = lax.map(f, jax.tree.map(lambda x: x[places], xs), batch_size=size)
    return jax.tree.map(lambda x: x[:count], outputs)


def in_turn_on_a_cpu(f: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Wrap a matrix factorisation `f` so that a CPU's LAPACK gets one matrix at a time.

    That holds for leading axes and under `vmap`. Other devices get the whole batch.
    """

    def call(*matrices: Array) -> Outputs:
        one_by_one = jax.custom_batching.sequential_vmap(lambda *own: f(*own))
        for _ in matrices[0].shape[:-2]:
            one_by_one = jax.vmap(one_by_one)
        return lax.platform_dependent(*matrices, cpu=one_by_one, default=f)

    return call
