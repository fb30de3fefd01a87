"""The square root of a spectrum, whose derivative needs care where the spectrum is zero.

Where S stays zero as a parameter moves, as beyond a cut-off, √S has the derivative zero. Where the
parameter lifts S from zero, as a strength of zero does, the chain rule through √S loses the
derivative. That must be NaN, for this parameter and no other.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from .._arrays import Numbers, is_traced, namespace
from .._precision import real_dtype


def root_of(S: Numbers) -> Numbers:
    """√S, which is zero, with the derivative zero, where S ≤ 0."""
    xp = namespace(S)
    return xp.where(S <= 0, 0, xp.sqrt(xp.where(S <= 0, 1, S)))


def nan_slope_if_lifted(S: Callable[[Numbers], Numbers], omega: Numbers, zeros: Numbers) -> Numbers:
    """Zero, whose derivative is NaN by each traced parameter of `S` that lifts one of its `zeros`.

    `zeros` marks entries of `omega`. The parameters are whatever `S` closes over.
    """

    def total(zeros: Array, *traced: Array) -> Array:
        # Concrete frequencies stay so, since a user's function may apply NumPy to them.
        return jnp.where(zeros, S(traced[0] if traced else omega), 0.0).sum()

    if not is_traced(zeros) and not zeros.any():
        return np.zeros(())
    given = (zeros, lax.stop_gradient(omega)) if is_traced(omega) else (zeros,)
    closed = jax.make_jaxpr(total)(*given)
    if not is_traced(closed.consts):
        return np.zeros(())
    return _lost(closed.jaxpr, list(closed.consts), given)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _lost(total: core.Jaxpr, parameters: list[Array], given: tuple[Array, ...]) -> Array:
    return jnp.zeros((), real_dtype())


@functools.partial(_lost.defjvp, symbolic_zeros=True)
def _lost_jvp(
    total: core.Jaxpr,
    primals: tuple[list[Array], tuple[Array, ...]],
    tangents: tuple[list[Array | SymbolicZero], object],
) -> tuple[Array, Array]:
    parameters, given = lax.stop_gradient(primals)

    def total_with(i: int, x: Array) -> Array:
        moved = [*parameters[:i], x, *parameters[i + 1 :]]
        return core.jaxpr_as_fun(core.ClosedJaxpr(total, moved))(*given)[0]

    zero = _lost(total, *primals)
    change = jnp.zeros_like(zero)
    for i, (x, tangent) in enumerate(zip(parameters, tangents[0], strict=True)):
        if isinstance(tangent, SymbolicZero) or not jnp.issubdtype(x.dtype, jnp.inexact):
            continue
        # The slope is taken just beside x, where that of a square such as σ² shows too. One near
        # the least float belongs to a tail of S that has underflowed.
        eps, tiny = float(jnp.finfo(x.dtype).eps), float(jnp.finfo(x.dtype).tiny)
        slope = jax.grad(total_with, 1)(i, x * (1 + 2 * eps) + tiny**0.25)
        lost = jnp.where(abs(slope) > tiny**0.75, np.nan, 0.0)
        change += (lost * tangent).sum().real.astype(zero.dtype)
    return zero, change
