"""The derivatives of a Liouvillian's slowest eigenvalues and of their vectors.

For a mode with l · r = 1,

    dλ = l · d𝓛 r,    (λ - 𝓛) dr = (d𝓛 - dλ) r,

and likewise for l. The members of a degenerate level have a derivative only by a change that leaves
the level whole, as energy levels do (`splitting_levels.py`). Forward mode tests the change. Reverse
mode tests each coefficient that was written, unless the loss treats the members alike.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, scrambled
from .._precision import roundoff
from ..equations.dissipation import Model
from ..equations.general import GeneralModel
from ..linalg.linear import linear_map
from ..linalg.spectral import matmul
from ..operators.coefficients import Written, as_written, nan_where_larger
from ..operators.on_host import applied
from .eigenmodes import (
    SPARE,
    Eigenmodes,
    by_callback,
    find_modes,
    solve_for_each_mode,
    types_of_modes,
)
from .limit_derivatives import Parameters, drift_of, matrices_and_rates, traced_matrices
from .liouvillian import Liouvillian


class _OfAModel(NamedTuple):
    parameters: Parameters
    model: Model


AsWritten = _OfAModel | Written


def as_written_in(model: Model | GeneralModel) -> AsWritten | None:
    """The numbers through which a model can change. Call this before it passes a `jit`."""
    if not is_traced(model):
        return None
    if isinstance(model, Model):
        return _OfAModel(Parameters.of(model), model)
    return as_written([model.generator._terms[0].operator._kernel])


def eigenmodes(
    liouvillian: Liouvillian, written: AsWritten | None, near: Numbers | None, k: int
) -> Eigenmodes:
    if liouvillian.on_host:
        return find_modes(liouvillian, near, k=k)
    return _differentiable(k, liouvillian, written, lax.stop_gradient(near))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(
    k: int, liouvillian: Liouvillian, written: AsWritten | None, near: Array | None
) -> Eigenmodes:
    types = types_of_modes(k, liouvillian.kernel.size, liouvillian.scale.dtype)
    return by_callback(find_modes, types, liouvillian, near, k=k)


@_differentiable.defjvp
def _jvp(
    k: int, primals: tuple[Numbers, ...], tangents: tuple[Numbers, ...]
) -> tuple[Eigenmodes, Eigenmodes]:
    found, (liouvillian, written, _) = _differentiable(k, *primals), primals

    def acted(own: Liouvillian) -> tuple[Array, Array]:
        transposed = functools.partial(own, transposed=True)
        return jax.vmap(own)(found.right), jax.vmap(transposed)(found.left[:k])

    _, (on_right, on_left) = jax.jvp(acted, (liouvillian,), tangents[:1])
    elements = matmul(found.left, on_right.T)
    point = lax.stop_gradient(found), written
    slopes = linear_map(_forward, _backward, point, (elements.diagonal(), elements, tangents[1]))

    # What stays within a level is left out, so l · dr = 0.
    within = jnp.where(found.same, elements, 0)
    sources = (
        on_right[:k] - matmul(within.T[:k], found.right),
        on_left - matmul(within[:k], found.left),
    )
    right, left = (
        jnp.pad(_reduced(liouvillian, found, source, transposed), ((0, SPARE), (0, 0)))
        for source, transposed in zip(sources, (False, True), strict=True)
    )
    unmoved = jax.tree.map(
        lambda x: np.zeros(x.shape, jax.dtypes.float0 if x.dtype == bool else x.dtype), found
    )
    return found, unmoved._replace(values=slopes, right=right, left=left)


def _reduced(
    liouvillian: Liouvillian, found: Eigenmodes, sources: Array, transposed: bool
) -> Array:
    """For each mode, the x with (λ - 𝓛 + P) x = source, where P projects on its level."""
    k = len(sources)

    def apply(x: Array) -> Array:
        right, left = (found.left, found.right) if transposed else (found.right, found.left)
        within = matmul(jnp.where(found.same[:k], matmul(x, left.T), 0), right)
        return (
            found.values[:k, None] * x
            - jax.vmap(functools.partial(liouvillian, transposed=transposed))(x)
            + within
        )

    def solve(flipped: bool) -> Callable[[object, Array], Array]:
        types = jax.ShapeDtypeStruct(sources.shape, sources.dtype)
        return lambda _, b: by_callback(
            solve_for_each_mode, types, liouvillian, found, b, transposed=flipped
        )

    return lax.custom_linear_solve(apply, sources, solve(transposed), solve(not transposed))


_Point = tuple[Eigenmodes, AsWritten]


def _slack() -> float:
    """The share of a change that may seem to split a level, only because the modes are inexact."""
    return 100 * roundoff() ** 0.5


def _forward(point: _Point, tangents: tuple[Array, Array, object]) -> Array:
    found, elements = point[0], lax.stop_gradient(tangents[1])
    own = elements.diagonal()
    uneven = jnp.where(
        np.eye(len(own), dtype=bool), 0, jnp.maximum(abs(elements), abs(own[:, None] - own[None]))
    )
    splitting = jnp.where(found.same, jnp.maximum(uneven, uneven.T), 0).max(1)
    splits = (
        splitting > _slack() * abs(elements).max(1) + 16 * roundoff() * abs(elements).max()
    ) | ~found.is_whole
    is_used = found.right.any(1)
    return tangents[0] * jnp.where(splits & is_used, np.nan, 1).astype(own.dtype)


def _backward(point: _Point, cotangent: Array) -> tuple[Array, Array, object]:
    found, written = point
    read = lax.stop_gradient(cotangent)
    differs = abs(read[:, None] - read[None]) > _slack() * (abs(read)[:, None] + abs(read)[None])
    told_apart = found.same & (found.same & differs).any(1)[:, None]
    frozen = lax.stop_gradient(written)
    splitting, allowed = lax.cond(
        told_apart.any(),
        lambda: _splitting(frozen, found, told_apart),
        lambda: jax.tree.map(jnp.zeros_like, (_numbers_of(frozen),) * 2),
    )
    nans: Numbers = nan_where_larger(splitting, allowed, _numbers_of(written))
    if isinstance(written, _OfAModel):
        nans = _OfAModel(nans, jax.tree.map(jnp.zeros_like, written.model))
    cut = jnp.where((read != 0) & ~found.is_whole, np.nan, 1).astype(read.dtype)
    return cotangent * cut, jnp.zeros(found.same.shape, read.dtype), nans


def _numbers_of(written: AsWritten) -> Parameters | Written:
    return written.parameters if isinstance(written, _OfAModel) else written


def _splitting(written: AsWritten, found: Eigenmodes, same: Array) -> tuple[Numbers, Numbers]:
    """How much each number splits these levels, and how much of that may be error.

    The first is the gradient of Σ G_ij l_i · 𝓛 r_j, for a generic G with no trace in any level.
    """
    draws = lax.complex(*scrambled(2 * (same.size + found.left.size)).reshape(2, -1))
    G = jnp.where(same, draws[: same.size].reshape(same.shape), 0)
    means = (same * G.diagonal()[None]).sum(1) / jnp.maximum(same.sum(1), 1).astype(G.dtype)
    kets = matmul(G - jnp.diag(means), found.right)
    generic = (
        _slack()
        * draws[same.size :].reshape(found.left.shape)
        * abs(found.left).max(1, keepdims=True).astype(G.dtype)
    )

    def element(numbers: Numbers, bras: Array) -> Array:
        if not isinstance(written, _OfAModel):
            (part,) = numbers.parts()
            return jnp.zeros(()) if part is None else (bras.T * applied(part, kets.T)).real.sum()
        fixed, _ = matrices_and_rates(written.model)
        moving = traced_matrices(numbers.operators, written.model.size)
        matrices, rates = (
            fixed + (moving - lax.stop_gradient(moving)),
            jnp.asarray(numbers.rates, bras.real.dtype),
        )
        drift = jax.vmap(functools.partial(drift_of, matrices, rates))
        return drift(jnp.vstack([bras.real, -bras.imag]), jnp.vstack([kets.real, kets.imag])).sum()

    both = jax.vmap(jax.grad(element), (None, 0))(
        _numbers_of(written), jnp.stack([found.left, generic])
    )
    return jax.tree.map(lambda x: x[0], both), jax.tree.map(lambda x: x[1], both)
