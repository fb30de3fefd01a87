"""Sums over a whole chain. Tensors are `(sites, left bond, level, right bond)`."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

einsum = functools.partial(jnp.einsum, precision="highest")


def dag(x: Array) -> Array:
    return x.conj().swapaxes(-1, -2)


def squared_norm(x: Array, axis: tuple[int, ...] | None = None) -> Array:
    return (x * x.conj()).real.sum(axis)


def chain_end(bra: Array, ket: Array) -> Array:
    """Only the first state of a bond goes beyond either end."""
    return jnp.zeros((bra.shape[-1], ket.shape[-1]), ket.dtype).at[0, 0].set(1)


def rightward(left: Array, bra: Array, ket: Array) -> Array:
    """`left` is `(..., bra's bond, ket's bond)`, as every environment is."""
    return einsum("asc,...asd->...cd", bra.conj(), einsum("...ab,bsd->...asd", left, ket))


def leftward(right: Array, bra: Array, ket: Array) -> Array:
    return einsum("asc,bsc->ab", bra.conj(), einsum("bsd,cd->bsc", ket, right))


def inner(bra: Array, ket: Array) -> Array:
    def step(left: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return rightward(left, *pair), None

    return lax.scan(step, chain_end(bra, ket), (bra, ket))[0][0, 0]


def _environments(bra: Array, ket: Array, *, from_the_right: bool) -> tuple[Array, Array]:
    def step(outer: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        return (leftward if from_the_right else rightward)(outer, *pair), outer

    return lax.scan(step, chain_end(bra, ket), (bra, ket), reverse=from_the_right)


class Surroundings(NamedTuple):
    """For each site, all that lies to its left and to its right."""

    tensors: Array
    lefts: Array
    rights: Array

    @classmethod
    def of(cls, tensors: Array) -> "Surroundings":
        sides = (_environments(tensors, tensors, from_the_right=x)[1] for x in (False, True))
        return cls(tensors, *sides)

    def _open_to_the_right(self) -> Array:
        kets = einsum("nab,nbtd->natd", self.lefts, self.tensors)
        return einsum("nasc,natd->nstcd", self.tensors.conj(), kets)

    def of_sites(self) -> Array:
        """⟨|s⟩⟨t|⟩ on each site."""
        return einsum("nstcd,ncd->nst", self._open_to_the_right(), self.rights)

    def of_bonds(self) -> Array:
        """The same on each pair of neighbours."""
        sites, _, levels, _ = self.tensors.shape
        kets = einsum("nbvd,ncd->nbvc", self.tensors[1:], self.rights[1:])
        second = einsum("nauc,nbvc->nuvab", self.tensors[1:].conj(), kets)
        pairs = einsum("nstab,nuvab->nsutv", self._open_to_the_right()[:-1], second)
        return pairs.reshape(sites - 1, levels**2, levels**2)


def between(bra: Array, matrices: Array, ket: Array) -> tuple[Array, Array]:
    """⟨bra|ket⟩ and ⟨bra|H|ket⟩, where H is the sum of a matrix on each pair of neighbours."""
    lefts = _environments(bra, ket, from_the_right=False)[1]
    rights = overlaps_from_the_right(bra, ket)
    bras, kets = (einsum("nasb,nbtc->nastc", x[:-1], x[1:]) for x in (bra, ket))
    kets = einsum("nab,nbstd,ncd->nastc", lefts[:-1], kets, rights[1:])
    bras, kets = (x.reshape(*x.shape[:2], -1, x.shape[-1]) for x in (bras.conj(), kets))
    return (bras[0] * kets[0]).sum(), (bras * einsum("nxy,nayc->naxc", matrices, kets)).sum()


def overlaps_from_the_right(bra: Array, ket: Array) -> Array:
    """Between the two states' bases to the right of each site."""
    return _environments(bra, ket, from_the_right=True)[1]


def distance(chain: tuple[Array, Array], other: Array) -> Array:
    """Between two canonical states of one norm, of which the first comes with its centres.

    Each site's part outside the other's basis is summed, since 1 − overlap loses half the digits.
    """

    def step(shared: Array, site: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        own, centre, basis = site
        rows, basis = einsum("asb,bc->asc", own, shared), basis.reshape(len(basis), -1)
        rows = rows.reshape(len(rows), -1)
        shared = einsum("ax,bx->ab", rows, basis.conj())
        outside = rows - einsum("ab,bx->ax", shared, basis)
        return shared, squared_norm(einsum("ca,ax->cx", centre, outside))

    def unit(x: Array) -> Array:
        first = x[0, 0] / jnp.sqrt(squared_norm(x[0, 0])).astype(x.dtype)
        return x.at[0].set(0).at[0, 0].set(first)

    tensors, centres = chain
    sites = unit(tensors), centres, unit(other)
    shared, outside = lax.scan(step, chain_end(tensors, other), sites, reverse=True)
    return jnp.hypot(jnp.sqrt(outside.sum()), jnp.angle(shared[0, 0]))
