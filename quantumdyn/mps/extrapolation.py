"""Skip ahead in a slow descent, by the Rayleigh–Ritz method.

Imaginary time separates two levels only at the rate of their gap, which for two ordered phases in a
weak field is tiny. But once all else has died away, any two states of the descent span just those
two levels, and the lowest state in their span is where the descent would end.
"""

import jax.numpy as jnp
from jax import Array

from .chain import Chain
from .contractions import overlap_and_element
from .gauge import canonical, truncated_to


def lowest_in_span(matrices: Array, now: Array, earlier: Array, energies: Array) -> Chain:
    """Return the lowest state in the span of two normalised ones, from a 2 × 2 eigenproblem.

    `energies` has their two energies under the sum of the `(bonds, d², d²)` `matrices`. The result
    is truncated to their bond dimension, so its energy must be checked.
    """
    overlap, element = overlap_and_element(now, matrices, earlier)
    energy, rise = energies[0].astype(now.dtype), energies[1] - energies[0]
    # In the basis of `now` and the part of `earlier` orthogonal to it, which has this norm,
    # H − energy = [[0, coupling / norm], [coupling* / norm, diagonal]].
    norm = jnp.sqrt(1 - jnp.abs(overlap) ** 2)
    coupling = element - energy * overlap
    diagonal = (rise - 2 * (overlap.conj() * coupling).real) / norm**2
    angle = jnp.arctan2(2 * jnp.abs(coupling) / norm, diagonal) / 2
    of_earlier = -jnp.sign(coupling).conj() * (jnp.sin(angle) / norm).astype(now.dtype)
    of_now = jnp.cos(angle).astype(now.dtype) - overlap * of_earlier
    whole = _sum(now.at[0].multiply(of_now), earlier.at[0].multiply(of_earlier))
    return canonical(truncated_to(canonical(whole), now.shape[1]))


def _sum(a: Array, b: Array) -> Array:
    """Add two states, as block-diagonal tensors of twice their bond dimension."""
    bond, zeros = a.shape[1], jnp.zeros_like(a)
    both = jnp.concatenate([jnp.concatenate([a, zeros], 3), jnp.concatenate([zeros, b], 3)], 1)
    # Both ends take the bond's first index.
    return both.at[0, 0].add(both[0, bond]).at[-1, :, :, 0].add(both[-1, :, :, bond])
