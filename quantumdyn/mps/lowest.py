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
from .chain import resized
from .energies import Energies
from .gauge import truncated_to
from .imaginary_time import Descent, StoppingRule, descend
from .state import full_bond

# The largest bond dimension that the random state fills.
_RANDOM_BOND = 8
# The least bond dimension in which two ordered phases can compete.
_LEAST_BOND = 4
# Energies that differ by less than this share of the residual allowed count as equal.
_TIE = 0.1


class Search(NamedTuple):
    """The outcome of a search for the lowest level."""

    best: Descent
    steps: Array  # of all descents together
    in_doubt: Array  # whether a lower level may have been missed


def search_lowest(bonds: Bonds, energies: Energies, start: Array, rule: StoppingRule) -> Search:
    """Descend from `start` and from a random state, and keep the lower. `start` wins a tie."""
    bond, sites, tol = start.shape[1], len(start), rule.tol
    least_bond = min(_LEAST_BOND, full_bond(bonds.dims))
    random, steps = _random_state(bonds.dims, max(bond, least_bond)), jnp.int32(0)
    if bond < least_bond:
        # The phases compete in larger tensors first, and the rival starts from the winner.
        wide = descend(bonds, energies, Descent.starting_from(random), rule)
        random, steps = truncated_to(wide.chain, bond), wide.steps

    def tie_margin(unit: Array) -> Array:
        return _TIE * tol * unit + 4 * roundoff() * sites * energies.largest

    def descend_unless_settled(is_settled: Array, tensors: Array) -> tuple[Array, Descent]:
        first = Descent.starting_from(tensors)
        found = descend(bonds, energies, first, rule._replace(steps=rule.steps * ~is_settled))
        # Nothing lies below a state that has the lowest energy on every bond.
        return found.energy <= energies.floor + tie_margin(found.unit), found

    # A loop, so that the descent is compiled once.
    _, both = lax.scan(descend_unless_settled, jnp.zeros((), bool), jnp.stack([start, random]))
    given, rival = jax.tree.map(lambda x: x[0], both), jax.tree.map(lambda x: x[1], both)
    gain, margin = given.energy - rival.energy, tie_margin(given.unit)
    only_rival_converged = (rival.error <= tol) & (given.error > tol)
    rival_wins = gain > jnp.where(only_rival_converged, -margin, margin)

    # The energy falls at the rate 2‖dψ/dτ‖². Would as long again have brought the rival well below?
    possible_gain = gain + 2 * rival.speed * (rival.speed * rival.time)
    was_stopped = rule.is_out_of_steps(rival, energies) & (rival.error > tol)
    in_doubt = ~rival_wins & was_stopped & (possible_gain > jnp.sqrt(tol) * given.unit)
    best = jax.tree.map(lambda a, b: jnp.where(rival_wins, a, b), rival, given)
    return Search(best, steps + given.steps + rival.steps, in_doubt)


def _random_state(dims: tuple[int, ...], bond: int) -> Array:
    """Return a fixed state with a random unitary matrix for each level of each site.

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
