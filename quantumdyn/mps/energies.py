"""The energy scales of a constant chain, against which a ground state is judged."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from .bonds import Bonds, existing_pairs
from .chain import Chain, two_site_states
from .contractions import einsum, squared_norm

# The unit of a residual is at most this multiple of the scale on which the state moves.
_MOST_UNIT_RATIO = 30.0


class Energies(NamedTuple):
    """The bonds of a constant H, without their means, and their scales."""

    matrices: Array  # (bonds, d², d²)
    largest: Array  # bounds the norm of any bond
    floor: Array  # the sum of the bonds' lowest levels, which bounds the energy from below
    gaps: Array  # (bonds,): the first gap in each one's spectrum, or NaN if it has none
    couplings: Array  # (bonds,): the norm of each one's off-diagonal part, or NaN if it has none

    @classmethod
    def of(cls, bonds: Bonds, largest: Array) -> "Energies":
        matrices, is_padding = bonds.matrices[0], ~existing_pairs(bonds.dims)
        identity = np.eye(matrices.shape[-1])
        # Padded levels go to the top of the spectrum.
        lifts = largest * jnp.asarray(is_padding[:, None] * identity, largest.dtype)
        levels = lax.map(jnp.linalg.eigvalsh, matrices + lifts.astype(matrices.dtype))
        # Anything smaller may be the rounding of an exact degeneracy or zero.
        least = max(100 * roundoff(), 1e-9) * largest
        above = levels - levels[:, :1]
        gaps = jnp.nanmin(jnp.where(above > least, above, np.nan), 1)
        couplings = jnp.where(identity[None] == 0, jnp.abs(matrices), 0).sum(2).max(1)
        couplings = jnp.where(couplings > least, couplings, np.nan)
        return cls(matrices, largest, levels[:, 0].sum(), gaps, couplings)

    def energy_and_unit(self, chain: Chain) -> tuple[Array, Array]:
        """Return the state's energy, without the bonds' means, and the unit for its residual.

        The unit is `largest`, unless that is a term such as a blockade, which only forbids some
        states. Then the rest move on a far smaller scale, and a residual must be small beside that.
        A bond's scale is the spread of its energy in this state, but no less than its first gap and
        no more than its couplings. The median ignores an odd bond, such as a pinned end.
        """
        pairs = two_site_states(chain)
        acted = einsum("nxy,nayb->naxb", self.matrices / self.largest.astype(pairs.dtype), pairs)
        means = (pairs.conj() * acted).sum((1, 2, 3))
        spreads = jnp.sqrt(squared_norm(acted - means[:, None, None, None] * pairs, (1, 2, 3)))
        scales = jnp.fmin(jnp.maximum(self.largest * spreads, self.gaps), self.couplings)
        unit = jnp.fmin(self.largest, _MOST_UNIT_RATIO * jnp.nanmedian(scales))
        return self.largest * means.real.sum(), unit
