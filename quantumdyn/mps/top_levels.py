"""Watch the top levels of the oscillators in a chain, as `solvers/cuts.py` does in a ket.

A state of two neighbours is an *exit* of one of them if, given more levels, their bond would raise
that site out of those that it has. Under hopping, a full site beside an empty one is no exit.

Here `elements[signal, bond, s', t', s, t]` is the modulus of a bond's matrix element from the
levels s, t of its two sites to s', t'.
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
from .chain import Chain, two_site_states
from .contractions import squared_norm

# A band that raises by more quanta counts if its element is this strong beside the strongest. So
# a†² makes two exits, and the a†⁴ in x⁴ adds none.
_WEAKEST_BAND = 0.25


class ChainWatch(eqx.Module):
    """Reads how much of a state lies at the exits of each watched site."""

    exits: Array  # (2, bonds, d²): weights of the exits of each bond's left and right site
    sites: tuple[int, ...] = eqx.field(static=True)
    dims: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, bonds: Bonds, watched: Sites, duration: Numbers) -> "ChainWatch | None":
        """Find the exits, or return None if no site is watched.

        An exit weighs less than one if its coupling is too weak to matter in the `duration`.
        """
        if not (sites := tuple(sorted(watched.known + watched.possible))):
            return None
        elements, levels = jnp.abs(lax.stop_gradient(bonds.matrices)), max(bonds.dims)
        noise = 64 * roundoff() * elements.max((2, 3), keepdims=True)
        elements = jnp.where(elements > noise, elements, 0)
        elements = elements.reshape(*elements.shape[:2], *[levels] * 4)
        mirrored = elements.transpose(0, 1, 3, 2, 5, 4)
        # How large a signal gets is not known here, so its term counts as acting for ever.
        durations = jnp.stack([duration if s is None else duration + np.inf for s in bonds.signals])
        lefts = _exits(elements, durations, bonds.dims[:-1])
        rights = _exits(mirrored, durations, bonds.dims[1:])
        if watched.possible:
            is_known = np.isin(np.arange(len(bonds.dims)), watched.known)
            lefts *= (is_known[:-1] | _are_ladders(elements, bonds.dims[:-1]))[:, None, None]
            rights *= (is_known[1:] | _are_ladders(mirrored, bonds.dims[1:]))[:, None, None]
        exits = jnp.stack([lefts, rights.swapaxes(1, 2)])
        return cls(exits.reshape(2, len(lefts), -1), sites, bonds.dims)

    def read(self, chain: Chain) -> Array:
        """Return the share of the state at each watched site's exits, on its worse bond."""
        populations = squared_norm(two_site_states(chain), (1, 3))
        lefts, rights = (self.exits * populations[None]).sum(2)
        return jnp.maximum(jnp.pad(lefts, (0, 1)), jnp.pad(rights, (1, 0)))[np.array(self.sites)]

    def seen(self, shares: Array) -> Seen:
        """Turn readings into what gives a result its status and its message."""
        return seen_on_sites(shares, self.sites, self.dims)


def _exits(elements: Array, durations: Array, levels: tuple[int, ...]) -> Array:
    """Return `(bonds, d, d)` weights of the exits of each bond's first site, of these `levels`."""
    # (bonds, d): how far each level lies below the top. It is negative for padding.
    depth = np.array(levels)[:, None] - 1 - np.arange(elements.shape[-1])
    # (signals, bonds, s, t): the largest element from s, t to the first site's top level.
    to_the_top = jnp.where((depth == 0)[None, :, :, None, None, None], elements, 0).max((2, 3))
    bands = jnp.where(((depth > 0) & (depth <= MOST_QUANTA))[None, :, :, None], to_the_top, 0)
    matters = (bands > 0) & (bands >= _WEAKEST_BAND * bands.max(2, keepdims=True))
    amplitudes = jnp.minimum(bands * durations[:, None, None, None], 1)
    amplitudes = jnp.where(matters, amplitudes, 0).max(0)
    # What raises the level k below the top into it would raise the top k levels out.
    leaves = (depth[:, :, None] >= 0) & (depth[:, :, None] < depth[:, None])
    return jnp.where(leaves[..., None], amplitudes[:, None] ** 2, 0).max(2)


def _are_ladders(elements: Array, levels: tuple[int, ...]) -> Array:
    """Tell for each bond whether a band on its first site is proportional to a† or to a†²."""
    found = jnp.zeros(len(levels), bool)
    for quanta in (1, 2):
        j = np.arange(elements.shape[-1] - quanta)
        band = jnp.diagonal(elements, -quanta, 2, 4)  # (signals, bonds, t', t, j)
        of_a_ladder = np.sqrt((j + 1) * (j + 2.0) ** (quanta - 1)).astype(band.dtype)
        ratios = band / of_a_ladder.reshape(1, 1, 1, 1, -1)
        exists = (j + quanta < np.array(levels)[:, None])[None, :, None, None]
        least = jnp.where(exists, ratios, np.inf).min(-1)
        found |= (least > (1 - 1e-4) * ratios.max(-1)).any((0, 2, 3))
    return found
