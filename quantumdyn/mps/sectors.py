"""Keep a chain in the sector of its number of excitations, or of that number's parity.

The *charge* of a basis state is the sum of its sites' level indices: the number of bosons, or of
flipped spins. Truncation mixes charges a little, and imaginary time would amplify that until the
state had left for a lower sector. So the state is projected back after every double step.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from .bonds import Bonds
from .chain import Chain, with_centres
from .contractions import Environments, boundary, einsum, inner, squared_norm


class Sector(NamedTuple):
    """The states whose charge is `charge` modulo `modulus`. A modulus of 1 admits every state."""

    charge: Array
    modulus: Array


def sector_of(bonds: Bonds, tensors: Array, tol: Array) -> Sector:
    """Return the U(1) or else Z₂ sector that H conserves and the state lies in, or all states."""
    sites, _, levels, _ = tensors.shape
    pair_charges = np.add.outer(np.arange(levels), np.arange(levels)).ravel()
    # For each element of a bond's matrix: the charge that it adds, and whether any bond has it.
    changes = np.subtract.outer(pair_charges, pair_charges)
    sizes = jnp.abs(bonds.matrices).max((0, 1))
    couples = sizes > 64 * roundoff() * sizes.max()

    def mean_phase(angle: float) -> Array:
        """⟨exp(i·angle·charge)⟩, whose modulus is 1 only if all the phases agree."""
        phases = np.exp(1j * angle * np.arange(levels)).astype(tensors.dtype)
        return inner(tensors, tensors * phases[None, None, :, None])

    threshold = 1 - jnp.maximum(tol**2, 16 * sites * roundoff())
    parity = mean_phase(np.pi).real
    has_parity = ~(couples & (changes % 2 == 1)).any() & (jnp.abs(parity) > threshold)
    has_number = ~(couples & (changes != 0)).any() & (jnp.abs(mean_phase(1.0)) > threshold)
    populations = einsum("nss->s", Environments.of(tensors).site_elements()).real
    number = jnp.round((populations * jnp.arange(levels, dtype=populations.dtype)).sum())
    charge = jnp.where(has_number, number, has_parity & (parity < 0))
    # No charge is as large as sites · levels, so that modulus fixes the number itself.
    modulus = jnp.where(has_number, sites * levels, jnp.where(has_parity, 2, 1))
    return Sector(charge.astype(np.int32), modulus.astype(np.int32))


def projected(chain: Chain, sector: Sector) -> Chain:
    """Return the state's part in the sector, normalised.

    A sweep from the right gives each state of each bond a definite charge, that of the sites to
    its right.
    """
    sites, bond, levels, _ = chain.tensors.shape

    def rebase(
        right: tuple[Array, Array], site: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        (overlaps, right_charges), (tensor, centre, is_first) = right, site
        rows = einsum("asb,bc->asc", tensor, overlaps).reshape(bond, -1)
        charges = jnp.arange(levels, dtype=np.int32)[:, None] + right_charges[None]
        charges = charges.ravel() % sector.modulus
        # At the first site these are the charges of the whole chain.
        rows = jnp.where((~is_first | (charges == sector.charge))[None], rows, 0)
        basis, charges = _basis_by_charge(einsum("ab,bx->ax", centre, rows), charges)
        overlaps = einsum("ax,bx->ab", rows, basis.conj())
        return (overlaps, charges), basis.reshape(tensor.shape)

    end = boundary(chain.tensors, chain.tensors), jnp.zeros(bond, np.int32)
    (overlaps, _), tensors = lax.scan(rebase, end, (*chain, jnp.arange(sites) == 0), reverse=True)
    phase = overlaps[0, 0] / jnp.abs(overlaps[0, 0]).astype(overlaps.dtype)
    return with_centres(tensors.at[0].multiply(phase))


def _basis_by_charge(rows: Array, charges: Array) -> tuple[Array, Array]:
    """Return a basis of the shape of `rows`, each row on columns of one charge, and the charges.

    This is Gram–Schmidt with complete pivoting, so the weightiest directions come first. Once only
    rounding is left, the remaining rows are zero.
    """
    floor = 4 * roundoff() * jnp.sqrt(squared_norm(rows))

    def orthogonalised(vectors: Array, basis: Array) -> Array:
        return vectors - einsum("ab,bx->ax", einsum("ax,bx->ab", vectors, basis.conj()), basis)

    def pivot(carry: tuple[Array, Array], slot: Array) -> tuple[tuple[Array, Array], Array]:
        rest, basis = carry
        row, column = jnp.divmod(jnp.argmax((rest * rest.conj()).real), rest.shape[1])
        vector = orthogonalised(jnp.where(charges == charges[column], rest[row], 0)[None], basis)
        norm = jnp.sqrt(squared_norm(vector))
        vector = jnp.where(norm > floor, vector / norm.astype(vector.dtype), 0)
        return (orthogonalised(rest, vector), basis.at[slot].set(vector[0])), charges[column]

    (_, basis), chosen = lax.scan(pivot, (rows, jnp.zeros_like(rows)), jnp.arange(len(rows)))
    return basis, chosen
