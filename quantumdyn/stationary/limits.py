"""The limit of a state at long times, where the steady state is not unique, and its error."""

import jax.numpy as jnp
from jax import Array, lax

from .._arrays import scrambled
from .._precision import complex_dtype, roundoff
from ..equations.dissipation import Model
from ..linalg.either import norm
from ..linalg.spectral import matmul
from ..operators.superoperator import unpack
from .implicit_steps import commutators, conserved_part, noise_of_steps, slowest_rate
from .limit_derivatives import Parameters, limit
from .liouvillian import Liouvillian, Plan

# A commutator counts as a decay when it is this many times what rounding explains.
_CLEARLY = 10
# An element within this many roundings of its matrix's largest may stand for zero.
_ROUNDINGS = 4


def judged_limit(
    model: Model, parameters: Parameters, plan: Plan, initial: Array, tol: Array
) -> tuple[Array, Array, Array]:
    """The packed limit from `initial`, its relative error, and the longest lifetime seen."""
    x, changes = limit(plan, model, parameters, initial, tol)
    liouvillian = Liouvillian.of(lax.stop_gradient(model), plan)
    found, initial, changes = lax.stop_gradient((x, initial, changes))
    size = jnp.maximum(norm(found), norm(initial))
    size = jnp.where(size > 0, size, 1)
    rate, changes = slowest_rate(liouvillian, tol), changes / size
    floor = noise_of_steps(liouvillian) / rate

    # What is left if the changes go on shrinking as they last did.
    ratio = jnp.minimum(changes[-1] / changes[-2], 1)
    left = jnp.where(changes[-1] > floor / 4, jnp.minimum(changes[-1] / (1 - ratio), 2), 0)
    # A step shrinks a part by rate × its lifetime. Changes below the floor are only drift.
    lifetime = 1 + jnp.maximum(changes[1] - floor / 4, 0) / rate
    leaks = _leaks(liouvillian, _faint_parts(model, liouvillian), found / size, lifetime, tol)
    return x, jnp.where(leaks, 2, floor + left), lifetime


def _faint_parts(model: Model, liouvillian: Liouvillian) -> Array:
    """The elements of H and of each jump that the steps lose beside the rest, scaled up to one.

    Those that may be the rounding of their own matrix are left out. A matrix that has any was
    worked out numerically, and may hold the sum of many roundings in other elements.
    """
    H = lax.stop_gradient(model).hamiltonian(0.0).to_dense()
    H /= liouvillian.scale.astype(complex_dtype())
    matrices = jnp.concatenate([H[None], liouvillian.jumps()])
    sizes = jnp.abs(matrices)
    rounding = _ROUNDINGS * roundoff() * sizes.max((1, 2), keepdims=True)
    is_noisy = ((sizes > 0) & (sizes < rounding)).any((1, 2), keepdims=True)
    is_meant = sizes > rounding * jnp.where(is_noisy, _CLEARLY * len(H), 1)
    faint = jnp.where(is_meant & (sizes < roundoff() ** 0.7), matrices, 0)
    largest = jnp.abs(faint).max((1, 2), keepdims=True)
    return faint / jnp.where(largest > 0, largest, 1).astype(faint.dtype)


def _leaks(liouvillian: Liouvillian, faint: Array, x: Array, lifetime: Array, tol: Array) -> Array:
    """Whether `x` decays after all, too slowly for the steps to show it.

    A weak H beside strong jumps does that, and so does a weak jump or a climb over a barrier.
    """
    n, rate = liouvillian.size, slowest_rate(liouvillian, tol)
    # A generic observable on the elements that `x` fills. A slow decay elsewhere does no harm.
    weights = 1.5 + scrambled(n**2).reshape(n, n) / 2
    start = x * weights.ravel()
    observable, changes = conserved_part(liouvillian, start, tol, transposed=True)
    lifetime = jnp.maximum(lifetime, changes[1] / rate)
    noise = _CLEARLY * noise_of_steps(liouvillian) * jnp.sqrt(lifetime)

    rho, broken = unpack(x)[None], commutators(liouvillian.jumps(), observable)
    acted = matmul(broken, rho)
    # The decay rate itself shows a leak from a level that is nearly empty, unless it cancels.
    decay = (acted * broken.conj()).real.sum()
    errors = _CLEARLY * noise_of_steps(liouvillian) * lifetime * jnp.abs(rho)
    errors += lifetime * liouvillian.depth(x, tol)
    doubt = (matmul(jnp.abs(broken), errors) * jnp.abs(broken)).sum()
    # A coupling that is lost in rounding ends a conservation law too, unless they commute.
    overlooked = norm(matmul(commutators(faint, observable), rho)) > jnp.sqrt(tol)
    return (norm(acted) > noise) | (decay > doubt + noise**2) | overlooked
