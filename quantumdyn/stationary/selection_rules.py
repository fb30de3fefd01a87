"""Prove from the zeros in a master equation that it never reaches some elements of a matrix.

The native engine evolves the two Hermitian parts of a matrix apart. An element that a selection
rule keeps at zero is then the difference of two numbers, and holds their noise.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from ..equations.dissipation import Model
from ..linalg.spectral import matmul
from ..operators.kernel import Kernel


def never_reaches(model: Model, occupied: Array, targets: Array) -> Array:
    """Whether no path leads from the `occupied` elements to the `targets`, which are both masks.

    It is a breadth-first search, which for most correlations ends before its first round.
    """

    def links(kernel: Kernel) -> Array:
        return (jnp.asarray(kernel.dense().abs()) != 0).astype(jnp.float32)

    parts = lax.stop_gradient(model.parts)
    coupled = functools.reduce(jnp.add, (links(part.hamiltonian) for part in parts))
    jumps = [
        ((weight != 0) * links(left), links(right or left).T)
        for part in parts
        for weight, left, right in part.sandwiches
    ]

    def spread(search: tuple[Array, Array]) -> tuple[Array, Array]:
        reached = search[0]
        before = reached.astype(jnp.float32)
        paths = before + matmul(coupled, before) + matmul(before, coupled.T)
        for left, right in jumps:
            paths += matmul(matmul(left, before), right)
        return paths > 0, ((paths > 0) != reached).any()

    def goes_on(search: tuple[Array, Array]) -> Array:
        reached, has_grown = search
        return has_grown & ~(reached & targets).any()

    reached, _ = lax.while_loop(goes_on, spread, (occupied, occupied.any()))
    return ~(reached & targets).any()
