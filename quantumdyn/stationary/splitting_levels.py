"""Derivatives of the members of a degenerate level.

A change dH that is not a multiple of the identity within the level splits it. Each member's energy
then has a kink and its state a jump. Forward mode knows dH, and gives NaN for those members.

Reverse mode knows the loss instead. One that treats the members alike has a derivative, which is
that of the level's mean energy and of its subspace. One that tells them apart has the same unless
the level splits, so it gets NaN by each coefficient of H whose term would split it.

A loss shows its kind only through its cotangent. That is enough because the basis of the level is
`tilted` away from any point at which a loss is stationary by symmetry.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import scrambled
from .._precision import complex_dtype, roundoff
from ..linalg.linear import linear_map
from ..linalg.ritz import same_level
from ..linalg.spectral import matmul
from ..operators.coefficients import Written, nan_where_larger
from ..operators.kernel import Kernel
from .levels import Eigenpairs, act

_Point = tuple[Kernel, Written, Eigenpairs]
# A term's action on a state is off by up to this many roundings of its action on a generic one.
_ROUNDINGS = 64


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def lowest_members(
    count: int, picks_one: bool, kernel: Kernel, written: Written, found: Eigenpairs
) -> tuple[Array, Array]:
    """The first `count` values and vectors, with these derivatives.

    `picks_one` says that the caller makes one state of a level's members, which then jumps as the
    level splits, although it does not depend on the basis.
    """
    return found.values[:count], found.vectors[:, :count]


@lowest_members.defjvp
def _lowest_members_jvp(
    count: int, picks_one: bool, primals: _Point, tangents: _Point
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (kernel, written, found), (change, rewritten, moved) = primals, tangents
    # One array, as `linear_map` wants: the energies go above the states.
    stacked = linear_map(
        functools.partial(_forward, count),
        functools.partial(_backward, count, picks_one),
        (lax.stop_gradient(kernel), written, lax.stop_gradient(found)),
        (moved.values, moved.vectors[:, :count], change, rewritten),
    )
    return lowest_members(count, picks_one, *primals), (stacked[0].real, stacked[1:])


def _slack(found: Eigenpairs) -> Array:
    """The share of a change that may seem to split a level, only because the states are inexact."""
    return roundoff() ** 0.5 + 10 * found.error


def _forward(count: int, point: _Point, tangents: tuple[Array, Array, Kernel, Written]) -> Array:
    (kernel, _, found), change = lax.stop_gradient((point, tangents[2]))
    states, same = found.vectors[:, :count], same_level(found.values, found.widths)[:, :count]
    changed = jax.jvp(lambda kernel: act(kernel, states), (kernel,), (change,))[1]
    elements = jnp.where(same, matmul(found.vectors.conj().T, changed), 0)
    # A member is left alone if dH couples it to no other, and moves it as it does the others.
    slopes, own = lax.stop_gradient(tangents[0]), np.eye(len(same), count) > 0
    uneven = jnp.where(same, jnp.abs(slopes[:, None] - slopes[None, :count]), 0)
    splitting = jnp.maximum(jnp.where(own, 0, jnp.abs(elements)), uneven).max(0)
    splits = splitting > _slack(found) * jnp.linalg.norm(changed, axis=0).max()
    stacked = jnp.vstack([tangents[0][None, :count].astype(states.dtype), tangents[1]])
    return stacked * jnp.where(splits, np.nan, 1).astype(states.dtype)[None]


def _backward(
    count: int, picks_one: bool, point: _Point, cotangent: Array
) -> tuple[Array, Array, Kernel, Written]:
    kernel, written, found = point
    same = same_level(found.values, found.widths)
    frozen = lax.stop_gradient(written)
    cotangent = _to_first_order(frozen, lax.stop_gradient(found), cotangent)
    by_energies = jnp.pad(cotangent[0].real, (0, len(same) - count))
    averaged = _level_means(same, by_energies)

    cotangents = lax.stop_gradient((by_energies, cotangent[1:]))
    told_apart = _told_apart(found, same, *cotangents, picks_one)
    splitting, allowed = lax.cond(
        told_apart.any(),
        lambda: _splitting(frozen, found, same & told_apart[None]),
        lambda: jax.tree.map(jnp.zeros_like, (frozen, frozen)),
    )
    nothing = jax.tree.map(jnp.zeros_like, kernel)
    return averaged, cotangent[1:], nothing, nan_where_larger(splitting, allowed, written)


@jax.custom_jvp
def _to_first_order(written: Written, found: Eigenpairs, cotangent: Array) -> Array:
    """The cotangent, with a reverse-mode derivative of NaN at the members of a level that splits.

    The level's mean stands for its members only to first order. The second derivative of ΣE², for
    one, holds the squares of their own slopes.
    """
    return cotangent


@_to_first_order.defjvp
def _to_first_order_jvp(
    primals: tuple[Written, Eigenpairs, Array], tangents: tuple[Written, Eigenpairs, Array]
) -> tuple[Array, Array]:
    def backward(point: tuple[Written, Eigenpairs, Array], pulled: Array) -> Array:
        written, found, cotangent = point
        same, count = same_level(found.values, found.widths), cotangent.shape[1]
        is_member = (same.sum(0) > 1) & same[:count].any(0)
        splitting, allowed = _splitting(written, found, same & is_member[None])
        marks = jax.tree.leaves(nan_where_larger(splitting, allowed, written))
        splits = jnp.stack([jnp.isnan(x).any() for x in marks]).any()
        # An energy may be read at an extremum of the loss. The tilt rules that out for a state.
        is_read = (cotangent[1:] != 0).any(0)[None] | (np.arange(len(cotangent)) == 0)[:, None]
        return jnp.where(splits & is_member[None, :count] & is_read, np.nan, pulled)

    moved = linear_map(lambda _, x: x, backward, lax.stop_gradient(primals), tangents[2])
    return _to_first_order(*primals), moved


def _level_means(same: Array, values: Array) -> Array:
    """For each state, the mean of real `values` over its level."""
    counts = jnp.maximum(same.sum(0, dtype=values.dtype), 1)
    return matmul(same.astype(values.dtype), values / counts)


def _told_apart(
    found: Eigenpairs, same: Array, by_energies: Array, by_states: Array, picks_one: bool
) -> Array:
    """Which states lie in a level whose members a loss with these cotangents tells apart."""
    slack, rest = _slack(found), (0, len(same) - by_states.shape[1])
    others = same & ~np.eye(len(same), dtype=bool)
    # It weights their energies differently.
    uneven = jnp.abs(by_energies[:, None] - by_energies[None])
    differ = uneven > slack * jnp.maximum(abs(by_energies)[:, None], abs(by_energies)[None])
    # Or it changes as one state turns into another. If it does not, that holds to rounding however
    # inexact the states are. If it does, it shows at least at the order of the basis's tilt.
    sizes = jnp.pad(jnp.linalg.norm(by_states, axis=0), rest)
    turning = jnp.pad(matmul(found.vectors.T, by_states), ((0, 0), rest))
    differ |= jnp.abs(turning - turning.conj().T) > roundoff() ** 0.75 * (
        sizes[:, None] + sizes[None]
    )
    # Or it reads one state and not another.
    differ |= (sizes[:, None] > 0) & ((sizes[None] == 0) | picks_one)
    return (same & (others & differ).any(1)[None]).any(1)


def _splitting(written: Written, found: Eigenpairs, same: Array) -> tuple[Written, Written]:
    """How much each number in H splits these levels, and how much of that may be error.

    The first is the gradient of tr(G H), for a generic Hermitian G within the levels that has no
    trace in any of them.
    """
    vectors, members = found.vectors.astype(complex_dtype()), same.diagonal()[None]
    draws = scrambled(2 * same.size + 4 * vectors.size)
    draws = lax.complex(*draws.reshape(2, -1))
    G = jnp.where(same, draws[: same.size].reshape(same.shape), 0)
    G += G.conj().T
    G -= jnp.diag(_level_means(same, G.diagonal().real)).astype(G.dtype)
    bras, kets = jnp.where(members[None], draws[same.size :].reshape(2, *vectors.shape), 0)

    def gradient(bras: Array, kets: Array) -> Written:
        def element(written: Written) -> Array:
            (part,) = written.parts()
            return jnp.zeros(()) if part is None else (bras.conj() * act(part, kets)).real.sum()

        return jax.grad(element)(written)

    # The error is a share of ‖dH ψ‖, which a generic bra measures, and the rounding of dH ψ.
    noisy = _slack(found).astype(G.dtype) * vectors
    noisy += _ROUNDINGS * roundoff() / len(vectors) ** 0.5 * kets
    both = jax.vmap(gradient)(jnp.stack([matmul(vectors, G), bras]), jnp.stack([vectors, noisy]))
    return jax.tree.map(lambda x: x[0], both), jax.tree.map(lambda x: x[1], both)
