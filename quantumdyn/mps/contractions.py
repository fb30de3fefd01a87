"""Contractions along a whole chain, by transfer matrices.

A state is an array of tensors `(sites, left bond, level, right bond)`. An *environment* is the
contraction of a bra with a ket over all sites on one side of a bond, `(bra's bond, ket's bond)`.
It grows by one site as L' = Σₛ Aˢ† L Bˢ. See Schollwöck, Ann. Phys. 326, 96 (2011), section 4.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..linalg.batches import in_turn_on_a_cpu

einsum = functools.partial(jnp.einsum, precision="highest")
qr = in_turn_on_a_cpu(jnp.linalg.qr)


def dag(x: Array) -> Array:
    return x.conj().swapaxes(-1, -2)


def batch_matmul(a: Array, b: Array) -> Array:
    return einsum("nab,nbc->nac", a, b)


def squared_norm(x: Array, axis: tuple[int, ...] | None = None) -> Array:
    return (x * x.conj()).real.sum(axis)


def boundary(bra: Array, ket: Array) -> Array:
    """Return the environment beyond either end of the chain, where a bond has only its index 0."""
    return jnp.zeros((bra.shape[-1], ket.shape[-1]), ket.dtype).at[0, 0].set(1)


def extend_left_environment(left: Array, bra: Array, ket: Array) -> Array:
    """Absorb one site's tensors into a left environment, which may have leading axes."""
    return einsum("asc,...asd->...cd", bra.conj(), einsum("...ab,bsd->...asd", left, ket))


def _extend_right_environment(right: Array, bra: Array, ket: Array) -> Array:
    return einsum("asc,bsc->ab", bra.conj(), einsum("bsd,cd->bsc", ket, right))


def inner(bra: Array, ket: Array) -> Array:
    """Return ⟨bra|ket⟩. The two may differ in bond dimension."""

    def absorb(left: Array, site: tuple[Array, Array]) -> tuple[Array, None]:
        return extend_left_environment(left, *site), None

    whole, _ = lax.scan(absorb, boundary(bra, ket), (bra, ket))
    return whole[0, 0]


def left_environments(bra: Array, ket: Array) -> Array:
    """Return the environment to the left of each site, `(sites, bond, bond)`."""

    def absorb(left: Array, site: tuple[Array, Array]) -> tuple[Array, Array]:
        return extend_left_environment(left, *site), left

    return lax.scan(absorb, boundary(bra, ket), (bra, ket))[1]


def right_environments(bra: Array, ket: Array) -> Array:
    """Return the environment to the right of each site, `(sites, bond, bond)`."""

    def absorb(right: Array, site: tuple[Array, Array]) -> tuple[Array, Array]:
        return _extend_right_environment(right, *site), right

    return lax.scan(absorb, boundary(bra, ket), (bra, ket), reverse=True)[1]


class Environments(NamedTuple):
    """A state with the environments of each of its sites, from which local values follow."""

    tensors: Array  # (sites, bond, d, bond)
    lefts: Array  # (sites, bond, bond)
    rights: Array  # (sites, bond, bond)

    @classmethod
    def of(cls, tensors: Array) -> "Environments":
        lefts, rights = left_environments(tensors, tensors), right_environments(tensors, tensors)
        return cls(tensors, lefts, rights)

    def _open_to_the_right(self) -> Array:
        """Absorb each site into its left environment with open levels: `(sites, d, d, ...)`."""
        kets = einsum("nab,nbtd->natd", self.lefts, self.tensors)
        return einsum("nasc,natd->nstcd", self.tensors.conj(), kets)

    def site_elements(self) -> Array:
        """Return ⟨|s⟩⟨t|⟩ on each site, `(sites, d, d)`: its transposed density matrix."""
        return einsum("nstcd,ncd->nst", self._open_to_the_right(), self.rights)

    def pair_elements(self) -> Array:
        """Return ⟨|su⟩⟨tv|⟩ on each pair of neighbours, `(bonds, d², d²)`."""
        sites, _, levels, _ = self.tensors.shape
        kets = einsum("nbvd,ncd->nbvc", self.tensors[1:], self.rights[1:])
        second = einsum("nauc,nbvc->nuvab", self.tensors[1:].conj(), kets)
        pairs = einsum("nstab,nuvab->nsutv", self._open_to_the_right()[:-1], second)
        return pairs.reshape(sites - 1, levels**2, levels**2)


def overlap_and_element(bra: Array, matrices: Array, ket: Array) -> tuple[Array, Array]:
    """Return ⟨bra|ket⟩ and ⟨bra|H|ket⟩, where H is the sum of `(bonds, d², d²)` `matrices`."""
    lefts, rights = left_environments(bra, ket), right_environments(bra, ket)
    bras, kets = (einsum("nasb,nbtc->nastc", x[:-1], x[1:]) for x in (bra, ket))
    kets = einsum("nab,nbstd,ncd->nastc", lefts[:-1], kets, rights[1:])
    bras, kets = (x.reshape(*x.shape[:2], -1, x.shape[-1]) for x in (bras.conj(), kets))
    overlap = (bras[0] * kets[0]).sum()
    element = (bras * einsum("nxy,nayc->naxc", matrices, kets)).sum()
    return overlap, element
