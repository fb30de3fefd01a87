"""Find a chain's lowest level, whatever the start.

Imaginary time never leaves an eigenstate or a symmetry sector, and leaves a metastable state only
after a time that is exponential in the length. No residual can tell any of these from the ground
state. So a second descent, the *rival*, starts from a random state that has a fair part in every
level, and by the variational principle the lower energy is the better one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import complex_dtype, roundoff
from .bonds import Bonds
from .cooling import Descent, StoppingRule, descended
from .energies import Energies
from .gauge import cut_to
from .layers import resized
from .state import full_bond

# The random state's largest bond dimension, and the least in which two phases can compete.
_RANDOM_BOND, _LEAST_BOND = 8, 4
# Energies that differ by less than this share of the residual allowed count as equal.
_TIE = 0.1


class Search(NamedTuple):
    """The better descent, the steps of all, and whether a lower level may have been missed."""

    best: Descent
    steps: Array
    in_doubt: Array


def lowest(bonds: Bonds, energies: Energies, start: Array, limits: StoppingRule) -> Search:
    """Descend from `start` and from a random state, and keep the lower. `start` wins a tie."""
    bond, sites, tol = start.shape[1], len(start), limits.tol
    room = min(_LEAST_BOND, full_bond(bonds.dims))
    random, steps = _random_state(bonds.dims, max(bond, room)), jnp.int32(0)
    if bond < room:
        scout = descended(bonds, energies, Descent.starting_from(random), limits)
        random, steps = cut_to(scout.chain, bond), scout.steps

    def tie(unit: Array) -> Array:
        return _TIE * tol * unit + 4 * roundoff() * sites * energies.largest

    def descend(is_settled: Array, tensors: Array) -> tuple[Array, Descent]:
        first = Descent.starting_from(tensors)
        found = descended(bonds, energies, first, limits._replace(steps=limits.steps * ~is_settled))
        # Nothing lies below a state that has the lowest energy on every bond.
        return found.energy <= energies.floor + tie(found.unit), found

    # A loop, so that the descent is compiled once.
    both = lax.scan(descend, jnp.zeros((), bool), jnp.stack([start, random]))[1]
    own, rival = (jax.tree.map(lambda x, i=i: x[i], both) for i in range(2))
    gain, margin = own.energy - rival.energy, tie(own.unit)
    wins = gain > jnp.where((rival.error <= tol) & (own.error > tol), -margin, margin)
    # The energy falls at the rate 2‖dψ/dτ‖². Would as long again have brought the rival well below?
    reach = gain + 2 * rival.speed * (rival.speed * rival.time)
    is_cut_short = limits.are_spent(rival, energies) & (rival.error > tol)
    in_doubt = ~wins & is_cut_short & (reach > jnp.sqrt(tol) * own.unit)
    best = jax.tree.map(lambda a, b: jnp.where(wins, a, b), rival, own)
    return Search(best, steps + own.steps + rival.steps, in_doubt)


def _random_state(dims: tuple[int, ...], bond: int) -> Array:
    """A fixed state with a random unitary matrix for each level of each site.

    In a random product state, the weights of two ordered phases differ by a factor that is
    exponential in √sites. Products of unitary matrices keep far closer to one size. Half of the
    bond is left empty, for the order to grow into.
    """
    size, levels = min(max(bond // 2, 1), _RANDOM_BOND), max(dims)
    parts = np.random.default_rng(0).normal(size=(len(dims), levels, size, size, 2))
    basis, triangle = np.linalg.qr(parts @ np.array([1, 1j]))
    unitaries = basis * np.sign(np.diagonal(triangle, axis1=2, axis2=3))[:, :, None]
    exists = np.arange(levels) < np.array(dims)[:, None]
    tensors = (unitaries * exists[:, :, None, None]).swapaxes(1, 2)
    return resized(jnp.asarray(tensors, complex_dtype()), bond)
