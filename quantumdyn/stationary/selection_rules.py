"""Prove from the zeros in a master equation that it never reaches some elements of a matrix.

The native engine evolves the two Hermitian parts of a matrix apart. An element that a selection
rule keeps at zero is then the difference of two numbers, and holds their noise.
"""

import functools

import numpy as np
from jax import Array

from .._arrays import namespace, without_derivatives
from ..equations.dissipation import Model
from ..linalg.either import matmul, while_loop
from ..operators.kernel import Kernel


def never_reaches(model: Model, occupied: Array, targets: Array) -> Array:
    """Whether no path leads from the `occupied` elements to the `targets`, which are both masks.

    It is a breadth-first search, which for most correlations ends before its first round.
    """
    xp = namespace(occupied, targets)

    def links(kernel: Kernel) -> Array:
        return (xp.asarray(kernel.dense().abs()) != 0).astype(np.float32)

    parts = without_derivatives(model.parts)
    coupled = functools.reduce(xp.add, (links(part.hamiltonian) for part in parts))
    jumps = [
        ((weight != 0) * links(left), links(right or left).T)
        for part in parts
        for weight, left, right in part.sandwiches
    ]

    def spread(search: tuple[Array, Array]) -> tuple[Array, Array]:
        reached = search[0]
        before = reached.astype(np.float32)
        paths = before + matmul(coupled, before) + matmul(before, coupled.T)
        for left, right in jumps:
            paths += matmul(matmul(left, before), right)
        return paths > 0, ((paths > 0) != reached).any()

    def goes_on(search: tuple[Array, Array]) -> Array:
        reached, has_grown = search
        return has_grown & ~(reached & targets).any()

    reached, _ = while_loop(goes_on, spread, (occupied, occupied.any()))
    return ~(reached & targets).any()
