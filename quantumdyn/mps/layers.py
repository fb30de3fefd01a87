"""Gates on every other bond at once, each cut back to the bond dimension by two QRs.

The cut is that of Unfried, Hauschild and Pollmann, Phys. Rev. B 107, 155133 (2023), in Hastings's
form, which divides by no singular value. Factors are never differentiated: a tangent is projected
on the tangent space of the new state, which no degeneracy disturbs.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..linalg.batches import in_turn_on_a_cpu
from .contractions import chain_end, dag, einsum, squared_norm

# Of random vectors in the last basis, so that no symmetry can hide a new direction from it.
_ADMIXTURE = 0.05
_NOISE_IN_ROUNDINGS, _FLOOR_IN_ROUNDINGS = 8, 16


class Chain(NamedTuple):
    """`tensors` are right isometries, and `centres[i]` weighs the basis to the left of site i."""

    tensors: Array
    centres: Array


class Cut(NamedTuple):
    """A pair of sites is about `left @ centre @ right`, with orthonormal `left` and `right`."""

    left: Array
    centre: Array
    right: Array
    discarded: Array  # as a share of the pair's weight


def product(a: Array, b: Array) -> Array:
    return einsum("nab,nbc->nac", a, b)


qr = in_turn_on_a_cpu(jnp.linalg.qr)
_solved = in_turn_on_a_cpu(functools.partial(lax.linalg.triangular_solve, left_side=True))


def with_centres(tensors: Array) -> Chain:
    def step(centre: Array, tensor: Array) -> tuple[Array, Array]:
        rows = einsum("ab,bsc->asc", centre, tensor).reshape(-1, len(centre))
        basis = qr(lax.stop_gradient(rows))[0]
        return einsum("xa,xb->ab", basis.conj(), rows), centre

    return Chain(tensors, lax.scan(step, chain_end(tensors, tensors), tensors)[1])


def pairs_of(chain: Chain) -> Array:
    """`(bonds, left, d², right)`: the normalised state, in the bases around each two neighbours."""
    lefts = einsum("nab,nbsc->nasc", chain.centres[:-1], chain.tensors[:-1])
    pairs = einsum("nasb,nbtc->nastc", lefts, chain.tensors[1:])
    pairs = pairs.reshape(*pairs.shape[:2], -1, pairs.shape[-1])
    return pairs / jnp.sqrt(squared_norm(pairs, (1, 2, 3))).astype(pairs.dtype)[:, None, None, None]


def resized(x: Array, bond: int) -> Array:
    """Tensors or centres, with their bonds cut short or padded."""
    x = x[:, :bond, ..., :bond]
    extra = (0, bond - x.shape[1])
    return jnp.pad(x, [(0, 0), extra, *[(0, 0)] * (x.ndim - 3), extra])


def cut_by_qr(pairs: Array, guess: Array) -> Cut:
    """One step of subspace iteration, from the rows of `guess`."""
    noise = np.random.default_rng(0).normal(size=guess.shape[1:]) / guess.shape[2] ** 0.5
    guess += (_ADMIXTURE * noise).astype(guess.dtype)[None]
    left = qr(product(pairs, dag(guess)))[0]
    kept = product(dag(left), pairs)
    right, centre = qr(dag(kept))
    lost = squared_norm(pairs - product(left, kept), (1, 2)) / squared_norm(pairs, (1, 2))
    noise_weight = (_NOISE_IN_ROUNDINGS * roundoff()) ** 2 * guess.shape[1] ** 0.5
    return Cut(left, dag(centre), dag(right), jnp.maximum(lost - noise_weight, 0))


def damped_inverse(columns: Array) -> Array:
    """It leaves out directions too weak to be told from rounding."""
    _, rows, bond = columns.shape
    floor = (
        _FLOOR_IN_ROUNDINGS
        * roundoff()
        * jnp.sqrt(squared_norm(columns, (1, 2))).astype(columns.dtype)
    )
    damping = floor[:, None, None] * jnp.eye(bond, dtype=columns.dtype)[None]
    basis, triangle = qr(jnp.concatenate([columns, damping], 1))
    return _solved(triangle, dag(basis[:, :rows]))


def _by_pairs(x: Array, first: Array, count: int) -> tuple[Array, Array]:
    """What belongs to the left and to the right sites of `count` pairs from site `first` on.

    `first` is 0 or 1, and the last site stands in for one beyond the chain. Indexing would do, but
    a GPU runs its transpose, a scatter of complex doubles, as a serial loop.
    """
    x = jnp.concatenate([x, x[-1:]])
    x = jnp.where(first == 1, x[1 : 2 * count + 1], x[: 2 * count])
    pairs = x.reshape(count, 2, *x.shape[1:])
    return pairs[:, 0], pairs[:, 1]


def _with_pairs(x: Array, first: Array, left: Array, right: Array) -> Array:
    """`x` with those of each pair that lies inside the chain."""
    sites, count = len(x), len(left)
    new = jnp.stack([side.reshape(count, *x.shape[1:]) for side in (left, right)], 1)
    new = jnp.concatenate([x[:1], new.reshape(2 * count, *x.shape[1:]), x[:2]])
    new = jnp.where(first == 1, new[:sites], new[1 : sites + 1])
    place = jnp.arange(sites, dtype=np.int32) - first
    is_paired = (place >= 0) & (place < (sites - first) // 2 * 2)
    return jnp.where(is_paired.reshape(-1, *[1] * (x.ndim - 1)), new, x)


def _gated(chain: Chain, gates: Array, first: Array) -> tuple[Array, Array, Array, Array]:
    """Each pair's left site and old right tensor, and the pair without and with its centre."""
    _, bond, levels, _ = chain.tensors.shape
    count, side = len(gates), bond * levels
    lefts = first + 2 * jnp.arange(count, dtype=np.int32)
    left, right = _by_pairs(chain.tensors, first, count)
    centre, right = _by_pairs(chain.centres, first, count)[0], right.reshape(count, bond, side)
    bare = product(left.reshape(count, side, bond), right).reshape(count, bond, -1, bond)
    bare = einsum("nxy,nayb->naxb", gates, bare)
    pairs = product(centre, bare.reshape(count, bond, -1)).reshape(count, side, side)
    return lefts, right, bare, pairs


def around_the_cut(before: Chain, after: Chain, gates: Array, first: Array) -> Array:
    """The pairs that `gates` made, stacked on what the cut left of them."""
    idle = jnp.broadcast_to(jnp.eye(gates.shape[1], dtype=gates.dtype), gates.shape)
    lefts, *_, whole = _gated(before, gates, first)
    exists = (lefts + 1 < len(before.tensors))[None, :, None, None]
    return jnp.where(exists, jnp.stack([whole, _gated(after, idle, first)[-1]]), 0)


def after_gates(
    chain: Chain, gates: Array, first: Array, *, cut: Cut | None = None, tangents: bool = False
) -> tuple[Chain, Cut]:
    """`gates` act on the pairs from site `first` on. One that ends beyond the chain is dropped.

    Only with `tangents` is the result right to first order. A `cut` is that of an earlier call.
    """
    sites, count = len(chain.tensors), len(gates)
    lefts, right, bare, pairs = _gated(chain, gates, first)
    if cut is None:
        cut = cut_by_qr(*lax.stop_gradient((pairs, right)))
        cut = cut._replace(discarded=jnp.where(lefts + 1 < sites, cut.discarded, 0))
    left, centre, right = product(bare.reshape(pairs.shape), dag(cut.right)), cut.centre, cut.right
    if tangents:
        known = lax.stop_gradient(pairs)
        inside = product(pairs - known, dag(cut.right))
        outside = pairs - known - product(inside, cut.right)
        centre += product(dag(cut.left), inside)
        right += product(damped_inverse(product(known, dag(cut.right))), outside)
    centres = _with_pairs(chain.centres, first, _by_pairs(chain.centres, first, count)[0], centre)
    return Chain(_with_pairs(chain.tensors, first, left, right), centres), cut
