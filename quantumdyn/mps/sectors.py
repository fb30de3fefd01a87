"""Keep a chain in the sector of its number of excitations, or of that number's parity.

The *charge* of a basis state is the sum of its sites' level indices: the number of bosons, or of
flipped spins. Cutting a bond mixes charges a little, and imaginary time would amplify that until
the state had left for a lower sector. So the state is projected back after every stride.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from .bonds import Bonds
from .contractions import Surroundings, chain_end, einsum, inner, squared_norm
from .layers import Chain, with_centres


class Sector(NamedTuple):
    """The states whose charge is `charge` modulo `modulus`. A modulus of 1 admits every state."""

    charge: Array
    modulus: Array


def sector_of(bonds: Bonds, tensors: Array, tol: Array) -> Sector:
    """The U(1) or else Z₂ sector that H conserves and the state lies in, or the whole space."""
    sites, _, levels, _ = tensors.shape
    of_a_pair = np.add.outer(np.arange(levels), np.arange(levels)).ravel()
    changes, sizes = np.subtract.outer(of_a_pair, of_a_pair), jnp.abs(bonds.matrices).max((0, 1))
    couples = sizes > 64 * roundoff() * sizes.max()

    def mean_phase(angle: float) -> Array:
        """⟨exp(i·angle·charge)⟩, whose modulus is 1 only if all the phases agree."""
        phases = np.exp(1j * angle * np.arange(levels)).astype(tensors.dtype)
        return inner(tensors, tensors * phases[None, None, :, None])

    sharp = 1 - jnp.maximum(tol**2, 16 * sites * roundoff())
    parity = mean_phase(np.pi).real
    has_parity = ~(couples & (changes % 2 == 1)).any() & (jnp.abs(parity) > sharp)
    has_number = ~(couples & (changes != 0)).any() & (jnp.abs(mean_phase(1.0)) > sharp)
    populations = einsum("nss->s", Surroundings.of(tensors).of_sites()).real
    number = jnp.round((populations * jnp.arange(levels, dtype=populations.dtype)).sum())
    return Sector(
        jnp.where(has_number, number, has_parity & (parity < 0)).astype(np.int32),
        jnp.where(has_number, sites * levels, jnp.where(has_parity, 2, 1)).astype(np.int32),
    )


def projected(chain: Chain, sector: Sector) -> Chain:
    """The state's part in the sector, normalised, with a definite charge for each bond state."""
    sites, bond, levels, _ = chain.tensors.shape

    def step(
        right: tuple[Array, Array], site: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        (overlaps, right_charges), (tensor, centre, is_first) = right, site
        rows = einsum("asb,bc->asc", tensor, overlaps).reshape(bond, -1)
        charges = jnp.arange(levels, dtype=np.int32)[:, None] + right_charges[None]
        charges = charges.ravel() % sector.modulus
        rows = jnp.where((~is_first | (charges == sector.charge))[None], rows, 0)
        basis, charges = _basis_by_charge(einsum("ab,bx->ax", centre, rows), charges)
        overlaps = einsum("ax,bx->ab", rows, basis.conj())
        return (overlaps, charges), basis.reshape(tensor.shape)

    end = chain_end(chain.tensors, chain.tensors), jnp.zeros(bond, np.int32)
    (overlaps, _), tensors = lax.scan(step, end, (*chain, jnp.arange(sites) == 0), reverse=True)
    phase = overlaps[0, 0] / jnp.abs(overlaps[0, 0]).astype(overlaps.dtype)
    return with_centres(tensors.at[0].multiply(phase))


def _basis_by_charge(rows: Array, charges: Array) -> tuple[Array, Array]:
    """As many orthonormal rows as `rows` has, each on columns of one charge; and those charges.

    This is Gram–Schmidt with complete pivoting, so the weightiest directions come first. Once only
    rounding is left, the remaining rows are zero.
    """
    floor = 4 * roundoff() * jnp.sqrt(squared_norm(rows))

    def without(vectors: Array, basis: Array) -> Array:
        return vectors - einsum("ab,bx->ax", einsum("ax,bx->ab", vectors, basis.conj()), basis)

    def pivot(carry: tuple[Array, Array], slot: Array) -> tuple[tuple[Array, Array], Array]:
        rest, basis = carry
        row, column = jnp.divmod(jnp.argmax((rest * rest.conj()).real), rest.shape[1])
        vector = without(jnp.where(charges == charges[column], rest[row], 0)[None], basis)
        norm = jnp.sqrt(squared_norm(vector))
        vector = jnp.where(norm > floor, vector / norm.astype(vector.dtype), 0)
        return (without(rest, vector), basis.at[slot].set(vector[0])), charges[column]

    (_, basis), chosen = lax.scan(pivot, (rows, jnp.zeros_like(rows)), jnp.arange(len(rows)))
    return basis, chosen
