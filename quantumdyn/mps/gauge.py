"""Exact canonical form, and tangents in it.

A sweep of QRs from the right makes any tensors right-canonical. It is not differentiated. Instead
the tangent is projected on the tangent space of the result, in the gauge Σₛ dBˢBˢ† = 0 on every
site but the first. See Haegeman, Lubich, Oseledets, Vandereycken and Verstraete, Phys. Rev. B 94,
165116 (2016).
"""

import functools
import itertools
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from .chain import Chain, with_centres
from .contractions import (
    batch_matmul,
    boundary,
    dag,
    einsum,
    inner,
    qr,
    right_environments,
    squared_norm,
)
from .truncation import damped_inverse

_Tree = TypeVar("_Tree")


def canonical(tensors: Array) -> Chain:
    """Return any state normalised and in exact canonical form. This has no derivative."""

    def orthogonalise(remainder: Array, tensor: Array) -> tuple[Array, Array]:
        rows = einsum("asb,bc->asc", tensor, remainder).reshape(len(tensor), -1)
        basis, triangle = qr(dag(rows))
        norm = jnp.sqrt(squared_norm(triangle)).astype(triangle.dtype)
        return dag(triangle) / norm, dag(basis).reshape(tensor.shape)

    remainder, tensors = lax.scan(orthogonalise, boundary(tensors, tensors), tensors, reverse=True)
    phase = remainder[0, 0] / jnp.abs(remainder[0, 0]).astype(remainder.dtype)
    return with_centres(tensors.at[0].multiply(phase))


def truncated_to(chain: Chain, bond: int) -> Array:
    """Return tensors that keep the `bond` Schmidt states of largest weight on every bond."""
    densities = einsum("nab,nac->nbc", chain.centres.conj(), chain.centres)
    rising = lax.map(lambda x: jnp.linalg.eigh(x)[1], densities)
    bases = rising[:, :, ::-1][:, :, :bond]
    end = jnp.eye(bases.shape[1], bond, dtype=bases.dtype)[None]
    lefts, rights = jnp.concatenate([end, bases[1:]]), jnp.concatenate([bases[1:], end])
    return einsum("nab,nbsc,ncd->nasd", dag(lefts), chain.tensors, rights)


def in_schmidt_bases(tensors: Array) -> Array:
    """Return a state that is in canonical form with each bond's basis sorted by falling weight."""
    centres = with_centres(lax.stop_gradient(tensors)).centres
    return truncated_to(Chain(tensors, centres), tensors.shape[1])


def with_tangent_of(fixed: Array, tensors: Array) -> Array:
    """Return `fixed` with the tangent of `tensors`, which is the same state in another gauge.

    `fixed` is in exact canonical form. Rounding picks the spare basis states, so two runs share
    none, and the tangent has to be projected.
    """
    sites, bond = fixed.shape[:2]

    def absorb(lefts: Array, both: Array) -> tuple[Array, tuple[Array, Array]]:
        """Carry both states, along the axis k, into the orthonormal left basis of `fixed`."""
        absorbed = einsum("kab,kbsc->kasc", lefts, both)
        columns = absorbed.reshape(2, -1, bond)
        basis = qr(lax.stop_gradient(columns[0]))[0]
        return einsum("xa,kxb->kab", basis.conj(), columns), (lefts[0], absorbed[1])

    ends = jnp.stack([boundary(fixed, fixed)] * 2)
    centres, absorbed = lax.scan(absorb, ends, jnp.stack([fixed, tensors], 1))[1]
    # The state of `tensors`, in the bases of `fixed` on both sides of each site.
    projected = einsum("nasb,ncb->nasc", absorbed, right_environments(fixed, tensors))
    tangent = (projected - lax.stop_gradient(projected)).reshape(sites, bond, -1)
    rows = fixed.reshape(sites, bond, -1)
    # What lies in the span of a site's own rows is counted at the sites before it.
    tangent -= batch_matmul(batch_matmul(tangent, dag(rows)), rows).at[0].set(0)
    inverses = damped_inverse(lax.stop_gradient(centres))
    return fixed + batch_matmul(inverses, tangent).reshape(fixed.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def at_constant_rank(tensors: Array, dims: tuple[int, ...]) -> Array:
    """Return the tensors, with a tangent of NaN if the canonical form might not hold it.

    That form keeps the states that a bond has to its right, but only those to its left that have
    weight. If there are more, as in |00⟩ + ε|11⟩ at ε = 0, a tangent may give them some.
    """
    return tensors


@at_constant_rank.defjvp
def _at_constant_rank_jvp(
    dims: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    tensors = lax.stop_gradient(primals[0])

    def ranks(chain: Chain, floor: float) -> Array:
        values = lax.map(jnp.linalg.svdvals, chain.centres)
        return (values > floor * values[:, :1]).sum(1)

    sizes = itertools.accumulate(dims[::-1], lambda a, b: min(a * b, tensors.shape[1]))
    room_on_the_right = np.array(list(sizes)[::-1], np.int32)
    left_ranks = ranks(with_centres(tensors), roundoff() ** 0.5)
    schmidt_ranks = ranks(canonical(tensors), 16 * roundoff())
    keeps_all = (schmidt_ranks >= jnp.minimum(left_ranks, room_on_the_right)).all()
    return primals[0], tangents[0] * jnp.where(keeps_all, 1, np.nan).astype(tensors.dtype)


@jax.custom_jvp
def first_order_only(tree: _Tree) -> _Tree:
    """Return `tree`, but refuse its derivative. In a JVP rule, that refuses a second one."""
    return tree


@first_order_only.defjvp
def _first_order_only_jvp(*_: object) -> NoReturn:
    raise ValueError(
        "`qd.mps.evolve` and `qd.mps.entropy` have first derivatives only. Take a finite "
        "difference of the gradient"
    )


@jax.custom_jvp
def regauged(tensors: Array) -> Array:
    """Return the same state in canonical form, with its norm in the first tensor."""
    norm = jnp.sqrt(inner(tensors, tensors).real).astype(tensors.dtype)
    return canonical(tensors).tensors.at[0].multiply(norm)


@regauged.defjvp
def _regauged_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    tensors = first_order_only(primals[0])
    fixed = regauged(tensors)
    _, tangent = jax.jvp(lambda x: with_tangent_of(fixed, x), (tensors,), tangents)
    return fixed, tangent
