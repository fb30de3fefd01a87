"""Exact canonical form, and tangents in it."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from .contractions import chain_end, dag, einsum, inner, overlaps_from_the_right, squared_norm
from .layers import Chain, damped_inverse, product, qr, with_centres


def canonical(tensors: Array) -> Chain:
    """Any state, normalised and in exact canonical form. It has no derivative."""

    def step(rest: Array, tensor: Array) -> tuple[Array, Array]:
        rows = einsum("asb,bc->asc", tensor, rest).reshape(len(tensor), -1)
        basis, rest = qr(dag(rows))
        scale = jnp.sqrt(squared_norm(rest)).astype(rest.dtype)
        return dag(rest) / scale, dag(basis).reshape(tensor.shape)

    rest, tensors = lax.scan(step, chain_end(tensors, tensors), tensors, reverse=True)
    sign = rest[0, 0] / jnp.abs(rest[0, 0]).astype(rest.dtype)
    return with_centres(tensors.at[0].multiply(sign))


def cut_to(chain: Chain, bond: int) -> Array:
    """Tensors with the weightiest states of each bond."""
    weights = einsum("nab,nac->nbc", chain.centres.conj(), chain.centres)
    bases = lax.map(lambda x: jnp.linalg.eigh(x)[1], weights)[:, :, ::-1][:, :, :bond]
    end = jnp.eye(bases.shape[1], bond, dtype=bases.dtype)[None]
    lefts, rights = jnp.concatenate([end, bases[1:]]), jnp.concatenate([bases[1:], end])
    return einsum("nab,nbsc,ncd->nasd", dag(lefts), chain.tensors, rights)


def as_a_change_of(fixed: Array, tensors: Array) -> Array:
    """`fixed`, which is the same state in exact canonical form, with the tangent of `tensors`.

    Rounding picks the spare basis states, so two runs share none, and the tangent is projected.
    """
    sites, bond = fixed.shape[:2]

    def step(outer: Array, both: Array) -> tuple[Array, tuple[Array, Array]]:
        opened = einsum("kab,kbsc->kasc", outer, both)
        columns = opened.reshape(2, -1, bond)
        basis = qr(lax.stop_gradient(columns[0]))[0]
        return einsum("xa,kxb->kab", basis.conj(), columns), (outer[0], opened[1])

    ends = jnp.stack([chain_end(fixed, fixed)] * 2)
    centres, opened = lax.scan(step, ends, jnp.stack([fixed, tensors], 1))[1]
    seen = einsum("nasb,ncb->nasc", opened, overlaps_from_the_right(fixed, tensors))
    change, rows = (x.reshape(sites, bond, -1) for x in (seen - lax.stop_gradient(seen), fixed))
    # What lies in a site's own rows is told at the sites before it.
    change -= product(product(change, dag(rows)), rows).at[0].set(0)
    return fixed + product(damped_inverse(lax.stop_gradient(centres)), change).reshape(fixed.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def at_constant_rank(tensors: Array, dims: tuple[int, ...]) -> Array:
    """The tensors, with a NaN for a tangent that the canonical form could not hold.

    That form keeps the states that a bond has to its right, but only those to its left that have
    weight. If there are more, as in |00⟩ + ε|11⟩ at ε = 0, a change may give them some.
    """
    return tensors


@at_constant_rank.defjvp
def _at_constant_rank_jvp(
    dims: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    fixed = lax.stop_gradient(primals[0])

    def ranks(chain: Chain, floor: float) -> Array:
        values = lax.map(jnp.linalg.svdvals, chain.centres)
        return (values > floor * values[:, :1]).sum(1)

    sizes = itertools.accumulate(dims[::-1], lambda a, b: min(a * b, fixed.shape[1]))
    to_the_right = np.array(list(sizes)[::-1], np.int32)
    on_the_left = ranks(with_centres(fixed), roundoff() ** 0.5)
    is_whole = ranks(canonical(fixed), 16 * roundoff()) >= jnp.minimum(on_the_left, to_the_right)
    return primals[0], tangents[0] * jnp.where(is_whole.all(), 1, np.nan).astype(fixed.dtype)


@jax.custom_jvp
def only_once(tree: Any) -> Any:
    return tree


@only_once.defjvp
def _only_once_jvp(*_: Any) -> Any:
    raise ValueError(
        "`qd.mps.evolve` and `qd.mps.entropy` have first derivatives only. Take a finite "
        "difference of the gradient"
    )


@jax.custom_jvp
def regauged(tensors: Array) -> Array:
    """The same state in canonical form, with its norm in the first tensor."""
    norm = jnp.sqrt(inner(tensors, tensors).real).astype(tensors.dtype)
    return canonical(tensors).tensors.at[0].multiply(norm)


@regauged.defjvp
def _regauged_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    tensors = only_once(primals[0])
    fixed = regauged(tensors)
    return fixed, jax.jvp(lambda x: as_a_change_of(fixed, x), (tensors,), tangents)[1]
