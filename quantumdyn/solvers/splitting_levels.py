"""Derivatives of the members of a degenerate level.

A change dH that is not a multiple of the identity within the level splits it. Each member's energy
then has a kink and its state a jump. Forward mode knows dH, and gives NaN for those members.

Reverse mode does not know how the user's parameters enter. It gives each member the derivative of
the level's mean energy, which is the member's own unless the level splits, and NaN by a term that
is switched off and would split it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import scrambled
from .._precision import roundoff
from ..linalg.linear import linear_map
from ..linalg.ritz import same_level
from ..linalg.spectral import matmul
from ..operators.kernel import Kernel
from .levels import Eigenpairs, act


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def lowest_members(count: int, kernel: Kernel, found: Eigenpairs) -> tuple[Array, Array]:
    """The first `count` values and vectors, with these derivatives."""
    return found.values[:count], found.vectors[:, :count]


@lowest_members.defjvp
def _lowest_members_jvp(
    count: int, primals: tuple[Kernel, Eigenpairs], tangents: tuple[Kernel, Eigenpairs]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    change, moved = tangents
    # One array, as `linear_map` wants: the energies go above the states.
    stacked = linear_map(
        functools.partial(_forward, count),
        functools.partial(_backward, count),
        lax.stop_gradient(primals),
        (moved.values, moved.vectors[:, :count], change),
    )
    return lowest_members(count, *primals), (stacked[0].real, stacked[1:])


def _slack(found: Eigenpairs) -> Array:
    """The share of a change that may seem to split a level, only because the states are inexact."""
    return roundoff() ** 0.5 + 10 * found.error


def _forward(
    count: int, point: tuple[Kernel, Eigenpairs], tangents: tuple[Array, Array, Kernel]
) -> Array:
    (kernel, found), change = lax.stop_gradient((point, tangents[2]))
    states, same = found.vectors[:, :count], same_level(found.values, found.widths)[:, :count]
    changed = jax.jvp(lambda kernel: act(kernel, states), (kernel,), (change,))[1]
    elements = jnp.where(same, matmul(found.vectors.conj().T, changed), 0)
    # A member is left alone if dH couples it to no other, and moves it as it does the others.
    slopes, own = lax.stop_gradient(tangents[0]), np.eye(len(same), count) > 0
    uneven = jnp.where(same, jnp.abs(slopes[:, None] - slopes[None, :count]), 0)
    splitting = jnp.maximum(jnp.where(own, 0, jnp.abs(elements)), uneven).max(0)
    splits = splitting > _slack(found) * jnp.linalg.norm(changed, axis=0).max()
    stacked = jnp.vstack([tangents[0][None, :count].astype(states.dtype), tangents[1]])
    return stacked * jnp.where(splits, np.nan, 1).astype(states.dtype)[None]


def _backward(
    count: int, point: tuple[Kernel, Eigenpairs], cotangent: Array
) -> tuple[Array, Array, Kernel]:
    kernel, found = lax.stop_gradient(point)
    vectors, same = found.vectors, same_level(found.values, found.widths)
    by_energies = jnp.pad(cotangent[0].real, (0, len(same) - count))
    averaging = same.astype(by_energies.dtype) / same.sum(0, dtype=by_energies.dtype)[None]
    averaged = matmul(averaging, by_energies)

    # The levels whose members the loss tells apart, by their energies or by turning among them.
    weights, slack = lax.stop_gradient(cotangent), _slack(found)
    turning = jnp.pad(matmul(vectors.T, weights[1:]), ((0, 0), (0, len(same) - count)))
    turning = jnp.where(same & ~np.eye(len(same), dtype=bool), turning - turning.conj().T, 0)
    told_apart = jnp.abs(turning).max(0) > slack * jnp.linalg.norm(weights[1:])
    told_apart |= jnp.abs(by_energies - averaged) > slack * jnp.abs(weights[0]).max()
    told_apart = (same & told_apart[None]).any(1)

    # A generic matrix within those levels that has no trace in any of them.
    probe = jnp.where(same & told_apart[None], scrambled(same.size).reshape(same.shape), 0)
    probe = (probe - jnp.diag(matmul(averaging, probe.diagonal()))).astype(vectors.dtype)
    pull_back = jax.vjp(lambda kernel: act(kernel, vectors), kernel)[1]
    (splitting,) = pull_back(matmul(vectors, probe).conj())
    generic = scrambled(vectors.size).reshape(vectors.shape) * told_apart[None]
    (typical,) = pull_back(generic.astype(vectors.dtype))

    def spoiled(numbers: Array, splitting: Array, typical: Array) -> Array:
        splits = jnp.abs(splitting) > slack * jnp.abs(typical).max(initial=0)
        return jnp.where(splits & (numbers == 0).all(), np.nan, 0).astype(numbers.dtype)

    return averaged, cotangent[1:], jax.tree.map(spoiled, kernel, splitting, typical)
