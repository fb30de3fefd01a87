"""The right-canonical form in which a state is evolved: ψ = B₀B₁B₂⋯ with Σₛ BˢBˢ† = 1.

Beside each tensor Bᵢ lies the centre matrix Cᵢ of the bond to its left, so that CᵢBᵢBᵢ₊₁⋯ is the
state in an orthonormal basis of the sites before i. The singular values of Cᵢ are that bond's
Schmidt values, but Cᵢ need not be diagonal. All sites are padded to d levels, and all bonds to one
dimension.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .contractions import boundary, einsum, inner, qr, squared_norm


class Chain(NamedTuple):
    """A state in right-canonical form, with the centre matrix to the left of each site."""

    tensors: Array  # (sites, bond, d, bond)
    centres: Array  # (sites, bond, bond)


def with_centres(tensors: Array) -> Chain:
    """Find the centre matrices by a sweep of QRs from the left, whose bases have no tangent."""

    def absorb(centre: Array, tensor: Array) -> tuple[Array, Array]:
        rows = einsum("ab,bsc->asc", centre, tensor).reshape(-1, len(centre))
        basis = qr(lax.stop_gradient(rows))[0]
        return einsum("xa,xb->ab", basis.conj(), rows), centre

    _, centres = lax.scan(absorb, boundary(tensors, tensors), tensors)
    return Chain(tensors, centres)


def with_squared_norm(tensors: Array, target: Array) -> Array:
    """Rescale the first tensor so that ⟨ψ|ψ⟩ is `target`."""
    scale = jnp.sqrt(target / inner(tensors, tensors).real)
    return tensors.at[0].multiply(scale.astype(tensors.dtype))


def two_site_states(chain: Chain) -> Array:
    """Return the normalised CᵢBᵢBᵢ₊₁ for each pair of neighbours, `(bonds, bond, d², bond)`."""
    lefts = einsum("nab,nbsc->nasc", chain.centres[:-1], chain.tensors[:-1])
    pairs = einsum("nasb,nbtc->nastc", lefts, chain.tensors[1:])
    pairs = pairs.reshape(*pairs.shape[:2], -1, pairs.shape[-1])
    norms = jnp.sqrt(squared_norm(pairs, (1, 2, 3))).astype(pairs.dtype)
    return pairs / norms[:, None, None, None]


def resized(x: Array, bond: int) -> Array:
    """Slice or pad both bond axes of tensors, or of centres, to the dimension `bond`."""
    x = x[:, :bond, ..., :bond]
    padding, level_axes = (0, bond - x.shape[1]), [(0, 0)] * (x.ndim - 3)
    return jnp.pad(x, [(0, 0), padding, *level_axes, padding])


def distance(chain: Chain, other: Array) -> Array:
    """Return ‖ψ − φ‖ for two nearby right-canonical states, each taken as normalised.

    1 − overlap would lose half the digits. So a sweep from the right sums the weight of each site's
    part outside the basis of `other`, and the overlap only gives the relative phase.
    """

    def project(overlaps: Array, site: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        tensor, centre, basis = site
        rows, basis = einsum("asb,bc->asc", tensor, overlaps), basis.reshape(len(basis), -1)
        rows = rows.reshape(len(rows), -1)
        overlaps = einsum("ax,bx->ab", rows, basis.conj())
        outside = rows - einsum("ab,bx->ax", overlaps, basis)
        return overlaps, squared_norm(einsum("ca,ax->cx", centre, outside))

    def normalised(x: Array) -> Array:
        first = x[0, 0] / jnp.sqrt(squared_norm(x[0, 0])).astype(x.dtype)
        return x.at[0].set(0).at[0, 0].set(first)

    sites = normalised(chain.tensors), chain.centres, normalised(other)
    overlaps, outside = lax.scan(project, boundary(chain.tensors, other), sites, reverse=True)
    return jnp.hypot(jnp.sqrt(outside.sum()), jnp.angle(overlaps[0, 0]))
