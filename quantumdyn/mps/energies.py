"""The energy scales of a constant chain, against which a ground state is judged."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from .bonds import Bonds, existing_pairs
from .contractions import einsum, squared_norm
from .layers import Chain, pairs_of

# A term dwarfs those that move the state once it is this many times larger.
_DWARFS = 30.0


class Energies(NamedTuple):
    """`largest` bounds the norm of any bond, and `floor` the energy from below.

    For each bond, `gaps` has the first gap in its spectrum and `couplings` the size of its
    off-diagonal part. They are NaN where it has none.
    """

    matrices: Array
    largest: Array
    floor: Array
    gaps: Array
    couplings: Array

    @classmethod
    def of(cls, bonds: Bonds, largest: Array) -> "Energies":
        matrices, padding = bonds.matrices[0], ~existing_pairs(bonds.dims)
        unit = np.eye(matrices.shape[-1])
        # Padded levels go to the top of the spectrum.
        lifts = (largest * jnp.asarray(padding[:, None] * unit, largest.dtype)).astype(
            matrices.dtype
        )
        levels = lax.map(jnp.linalg.eigvalsh, matrices + lifts)
        # Anything smaller may be the rounding of an exact degeneracy or zero.
        least = max(100 * roundoff(), 1e-9) * largest
        above = levels - levels[:, :1]
        gaps = jnp.nanmin(jnp.where(above > least, above, np.nan), 1)
        couplings = jnp.where(unit[None] == 0, jnp.abs(matrices), 0).sum(2).max(1)
        couplings = jnp.where(couplings > least, couplings, np.nan)
        return cls(matrices, largest, levels[:, 0].sum(), gaps, couplings)

    def seen_by(self, chain: Chain) -> tuple[Array, Array]:
        """The state's energy, without the bonds' means, and the unit for its residual.

        The unit is `largest`, unless that is a term such as a blockade, which only forbids some
        states. Then the rest move on a far smaller scale, and a residual must be small beside that.
        A bond's scale is the spread of its energy in this state, but no less than its first gap and
        no more than its couplings. The median ignores an odd bond, such as a pinned end.
        """
        pairs = pairs_of(chain)
        acted = einsum("nxy,nayb->naxb", self.matrices / self.largest.astype(pairs.dtype), pairs)
        means = (pairs.conj() * acted).sum((1, 2, 3))
        spreads = jnp.sqrt(squared_norm(acted - means[:, None, None, None] * pairs, (1, 2, 3)))
        scales = jnp.fmin(jnp.maximum(self.largest * spreads, self.gaps), self.couplings)
        unit = jnp.fmin(self.largest, _DWARFS * jnp.nanmedian(scales))
        return self.largest * means.real.sum(), unit
