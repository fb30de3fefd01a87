"""Map a function in batches that run strictly one after another."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import lax

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")


def map_in_batches(f: Callable[[Inputs], Outputs], xs: Inputs, largest: int) -> Outputs:
    """`lax.map` over equal batches, the last of which is filled up with copies.

    `lax.map` would compile a remainder apart, and run it beside the loop. Two batched LAPACK calls
    that run side by side on a CPU can wait for each other's threads for ever.
    """
    count = len(jax.tree.leaves(xs)[0])
    if count == 0:
        return lax.map(f, xs)
    batches = -(-count // largest)
    size = -(-count // batches)
    places = np.minimum(np.arange(batches * size), count - 1)
    outputs = lax.map(f, jax.tree.map(lambda x: x[places], xs), batch_size=size)
    return jax.tree.map(lambda x: x[:count], outputs)
