"""Watch the cuts of the oscillators in a chain, as `solvers/cuts.py` does in a ket.

A state of two neighbours is an *exit* of one of them if, without the cut, their bond would raise
that site out of its levels. Under hopping, a full site beside an empty one is no exit.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers
from .._precision import roundoff
from ..operators.tags import MOST_QUANTA
from ..solvers.truncation import Seen, Sites, seen_on_sites
from .bonds import Bonds
from .contractions import squared_norm
from .layers import Chain, pairs_of

# A band that raises by more quanta counts if its element is this strong beside the strongest. So
# a†² makes two exits, and the a†⁴ in x⁴ adds none.
_WEAKEST_BAND = 0.25


class ChainWatch(eqx.Module):
    """For the left and for the right site of each bond, `(bonds, d²)` weights of its exits."""

    exits: Array
    sites: tuple[int, ...] = eqx.field(static=True)
    dims: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, bonds: Bonds, watched: Sites, duration: Numbers) -> "ChainWatch | None":
        """An exit weighs less than one if its coupling is too weak to matter in the `duration`."""
        if not (sites := tuple(sorted(watched.known + watched.possible))):
            return None
        sizes, levels = jnp.abs(lax.stop_gradient(bonds.matrices)), max(bonds.dims)
        sizes = jnp.where(sizes > 64 * roundoff() * sizes.max((2, 3), keepdims=True), sizes, 0)
        # How large a signal gets is not known here.
        exposures = jnp.stack([duration if s is None else duration + np.inf for s in bonds.signals])
        sizes = sizes.reshape(*sizes.shape[:2], *[levels] * 4)
        mirrored = sizes.transpose(0, 1, 3, 2, 5, 4)
        lefts = _exits(sizes, exposures, bonds.dims[:-1])
        rights = _exits(mirrored, exposures, bonds.dims[1:])
        if watched.possible:
            is_known = np.isin(np.arange(len(bonds.dims)), watched.known)
            lefts *= (is_known[:-1] | _are_ladders(sizes, bonds.dims[:-1]))[:, None, None]
            rights *= (is_known[1:] | _are_ladders(mirrored, bonds.dims[1:]))[:, None, None]
        exits = jnp.stack([lefts, rights.swapaxes(1, 2)])
        return cls(exits.reshape(2, len(lefts), -1), sites, bonds.dims)

    def read(self, chain: Chain) -> Array:
        """The share of the state at the exits of each watched site."""
        lefts, rights = (self.exits * squared_norm(pairs_of(chain), (1, 3))[None]).sum(2)
        return jnp.maximum(jnp.pad(lefts, (0, 1)), jnp.pad(rights, (1, 0)))[np.array(self.sites)]

    def seen(self, shares: Array) -> Seen:
        return seen_on_sites(shares, self.sites, self.dims)


def _exits(sizes: Array, exposures: Array, levels: tuple[int, ...]) -> Array:
    """`(bonds, d, d)` weights for the first site, which has these `levels` on each bond.

    `sizes[term, bond, s', t', s, t]` is that of the element from the levels s, t to s', t'.
    """
    below = np.array(levels)[:, None] - 1 - np.arange(sizes.shape[-1])
    to_the_top = jnp.where((below == 0)[None, :, :, None, None, None], sizes, 0).max((2, 3))
    bands = jnp.where(((below > 0) & (below <= MOST_QUANTA))[None, :, :, None], to_the_top, 0)
    counts = (bands > 0) & (bands >= _WEAKEST_BAND * bands.max(2, keepdims=True))
    moved = jnp.where(counts, jnp.minimum(bands * exposures[:, None, None, None], 1), 0).max(0)
    # What raises the level k below the top into it would raise the top k levels out.
    leaves = (below[:, :, None] >= 0) & (below[:, :, None] < below[:, None])
    return jnp.where(leaves[..., None], moved[:, None] ** 2, 0).max(2)


def _are_ladders(sizes: Array, levels: tuple[int, ...]) -> Array:
    """Whether each bond has a run of the elements of a† or a†² on its first site."""
    found = jnp.zeros(len(levels), bool)
    for quanta in (1, 2):
        j = np.arange(sizes.shape[-1] - quanta)
        # The axes are: the term, the bond, the other site's two levels, and the run.
        runs = jnp.diagonal(sizes, -quanta, 2, 4)
        elements = np.sqrt((j + 1) * (j + 2.0) ** (quanta - 1)).astype(runs.dtype)
        runs /= elements.reshape(1, 1, 1, 1, -1)
        exists = (j + quanta < np.array(levels)[:, None])[None, :, None, None]
        least = jnp.where(exists, runs, np.inf).min(-1)
        found |= (least > (1 - 1e-4) * runs.max(-1)).any((0, 2, 3))
    return found
