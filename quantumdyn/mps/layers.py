"""One layer of TEBD: gates on every other bond at once, each followed by a truncation.

A gate U on sites i and i + 1 gives Φ = U·BᵢBᵢ₊₁, and Θ = CᵢΦ is truncated to LCR. Then Bᵢ₊₁ = R,
Cᵢ₊₁ = C and Bᵢ = ΦR†, which divides by no singular value: Hastings, J. Math. Phys. 50, 095207
(2009).

The factorisation is never differentiated. A tangent dΘ is projected on the tangent space of the new
state, which no degeneracy disturbs: dC = L† dΘ R† and dR = (ΘR†)⁺ dΘ (1 − R†R).

`first` is the first site of a layer's first pair: 0 for the even bonds, and 1 for the odd ones.
Both kinds of layer have sites // 2 gates, so the last may end beyond the chain, and is dropped.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .chain import Chain
from .contractions import batch_matmul, dag, einsum
from .truncation import Truncation, damped_inverse, truncate_by_qr


def _split_pairs(x: Array, first: Array, count: int) -> tuple[Array, Array]:
    """Return the rows of `x` for the left sites and for the right sites of `count` pairs.

    The last site stands in for one beyond the chain. Indexing is faster on a CPU, but a GPU runs
    its transpose, a scatter of complex doubles, as a serial loop.
    """

    def by_indexing(x: Array, first: Array) -> tuple[Array, Array]:
        left_sites = first + 2 * jnp.arange(count, dtype=np.int32)
        return x[left_sites], jnp.take(x, left_sites + 1, 0, mode="clip")

    def by_slicing(x: Array, first: Array) -> tuple[Array, Array]:
        x = jnp.concatenate([x, x[-1:]])
        x = jnp.where(first == 1, x[1 : 2 * count + 1], x[: 2 * count])
        pairs = x.reshape(count, 2, *x.shape[1:])
        return pairs[:, 0], pairs[:, 1]

    return lax.platform_dependent(x, first, cpu=by_indexing, default=by_slicing)


def _with_pairs(x: Array, first: Array, left: Array, right: Array) -> Array:
    """Undo `_split_pairs`: write `left` and `right` into `x`, for each pair inside the chain."""
    sites, count = len(x), len(left)

    def by_indexing(x: Array, first: Array, left: Array, right: Array) -> Array:
        left_sites = first + 2 * jnp.arange(count, dtype=np.int32)
        places = jnp.where(left_sites + 1 < sites, left_sites, sites)
        return x.at[places].set(left, mode="drop").at[places + 1].set(right, mode="drop")

    def by_slicing(x: Array, first: Array, left: Array, right: Array) -> Array:
        new = jnp.stack([left, right], 1).reshape(2 * count, *x.shape[1:])
        new = jnp.concatenate([x[:1], new, x[:2]])
        new = jnp.where(first == 1, new[:sites], new[1 : sites + 1])
        place = jnp.arange(sites, dtype=np.int32) - first
        is_paired = (place >= 0) & (place < (sites - first) // 2 * 2)
        return jnp.where(is_paired.reshape(-1, *[1] * (x.ndim - 1)), new, x)

    sides = (side.reshape(count, *x.shape[1:]) for side in (left, right))
    return lax.platform_dependent(x, first, *sides, cpu=by_indexing, default=by_slicing)


class _GatedPairs(NamedTuple):
    left_sites: Array  # (pairs,): the index i of each
    old_right: Array  # (pairs, bond, d·bond): Bᵢ₊₁ before the gate
    phi: Array  # (pairs, bond, d², bond)
    theta: Array  # (pairs, bond·d, d·bond)


def _gated_pairs(chain: Chain, gates: Array, first: Array) -> _GatedPairs:
    _, bond, levels, _ = chain.tensors.shape
    count, side = len(gates), bond * levels
    left_sites = first + 2 * jnp.arange(count, dtype=np.int32)
    left, right = _split_pairs(chain.tensors, first, count)
    centre, _ = _split_pairs(chain.centres, first, count)
    right = right.reshape(count, bond, side)
    joined = batch_matmul(left.reshape(count, side, bond), right).reshape(count, bond, -1, bond)
    phi = einsum("nxy,nayb->naxb", gates, joined)
    theta = batch_matmul(centre, phi.reshape(count, bond, -1)).reshape(count, side, side)
    return _GatedPairs(left_sites, right, phi, theta)


def pairs_around_truncation(before: Chain, after: Chain, gates: Array, first: Array) -> Array:
    """Return a layer's Θ before and after its truncation, `(2, pairs, bond·d, d·bond)`."""
    identities = jnp.broadcast_to(jnp.eye(gates.shape[1], dtype=gates.dtype), gates.shape)
    whole = _gated_pairs(before, gates, first)
    is_inside = (whole.left_sites + 1 < len(before.tensors))[None, :, None, None]
    kept = _gated_pairs(after, identities, first)
    return jnp.where(is_inside, jnp.stack([whole.theta, kept.theta]), 0)


def apply_layer(
    chain: Chain,
    gates: Array,
    first: Array,
    *,
    truncation: Truncation | None = None,
    tangents: bool = False,
) -> tuple[Chain, Truncation]:
    """Apply `(pairs, d², d²)` gates, and return the new state and how it was truncated.

    The `truncation` of an earlier call with the same arguments saves factorising again. Only with
    `tangents` does the result have the right first derivative.
    """
    sites, count = len(chain.tensors), len(gates)
    left_sites, old_right, phi, theta = _gated_pairs(chain, gates, first)
    if truncation is None:
        truncation = truncate_by_qr(*lax.stop_gradient((theta, old_right)))
        discarded = jnp.where(left_sites + 1 < sites, truncation.discarded, 0)
        truncation = truncation._replace(discarded=discarded)
    centre, right = truncation.centre, truncation.right
    left = batch_matmul(phi.reshape(theta.shape), dag(right))
    if tangents:
        centre, right = _with_projected_tangent(truncation, theta)
    outer_centre, _ = _split_pairs(chain.centres, first, count)
    centres = _with_pairs(chain.centres, first, outer_centre, centre)
    return Chain(_with_pairs(chain.tensors, first, left, right), centres), truncation


def _with_projected_tangent(truncation: Truncation, theta: Array) -> tuple[Array, Array]:
    """Return C and R, plus zeros that carry the tangents dC and dR."""
    left, centre, right, _ = truncation
    value = lax.stop_gradient(theta)
    inside = batch_matmul(theta - value, dag(right))
    outside = theta - value - batch_matmul(inside, right)
    d_centre = batch_matmul(dag(left), inside)
    d_right = batch_matmul(damped_inverse(batch_matmul(value, dag(right))), outside)
    return centre + d_centre, right + d_right
