"""Project on what a master equation conserves, by implicit Euler steps.

A step x → rate · (rate - 𝓛)⁻¹x keeps whatever is conserved, and damps whatever decays or
oscillates faster than `rate`. Steps are as long as rounding allows, since it too acts for their
length.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._precision import roundoff
from ..linalg.either import norm
from ..linalg.spectral import matmul
from ..operators.superoperator import unpack
from .liouvillian import AIM, Liouvillian
from .resolvent import Resolvent

_STEPS = 12


def noise_of_steps(liouvillian: Liouvillian) -> float:
    """What all the steps together leave in 𝓛x, for an x of norm one."""
    return roundoff() * (_STEPS if liouvillian.factorises else 5 * AIM)


def slowest_rate(liouvillian: Liouvillian, tol: Array) -> Array:
    """The inverse length of a step, in the units of 𝓛."""
    noise = noise_of_steps(liouvillian)
    return (4 * noise / tol).clip(noise**0.75, 1e-3)


def step_resolvent(liouvillian: Liouvillian, tol: Array) -> Resolvent:
    return Resolvent(liouvillian, slowest_rate(liouvillian, tol), bordered=False)


def _step(resolvent: Resolvent, x: Array, tol: Array, transposed: bool) -> Array:
    liouvillian, rate = resolvent.liouvillian, resolvent.shift
    # GMRES is spared a solve once the state is at rest. A factorisation rounds less from zero.
    guess = None if liouvillian.factorises else (lambda b: b / rate)
    return resolvent.solve(rate * x, liouvillian.depth(x, tol), guess=guess, transposed=transposed)


def conserved_part(
    liouvillian: Liouvillian, initial: Array, tol: Array, *, transposed: bool = False
) -> tuple[Array, Array]:
    """Project a real packed state on the kernel of 𝓛, or if `transposed` an observable.

    Also returns the size of each step's change.
    """
    resolvent = step_resolvent(liouvillian, tol)

    def step(x: Array, _: None) -> tuple[Array, Array]:
        after = _step(resolvent, x, tol, transposed)
        return after, norm(lax.stop_gradient(after - x))

    return lax.scan(step, initial, length=_STEPS)


def conserved_and_decaying(
    resolvent: Resolvent, initial: Array, tol: Array, *, transposed: bool = False
) -> tuple[Array, Array]:
    """The projection of `conserved_part`, and the time integral of the rest, -𝓛⁻¹(1 - P)x."""

    def step(x: Array, _: None) -> tuple[Array, Array]:
        after = _step(resolvent, x, tol, transposed)
        return after, after

    last, path = lax.scan(step, initial, length=_STEPS)
    return last, (path - last[None]).sum(0) / resolvent.shift


def commutators(jumps: Array, observable: Array) -> Array:
    """[L, J] for each of the `(jumps, n, n)` matrices L and a packed J.

    If J is conserved, they all vanish on every steady state. If J decays at a rate Γ, they are of
    size √Γ there, since Σ tr([L, J] ρ [L, J]†) = 2Γ tr(ρJ²). So they show a decay that is itself
    far below rounding.
    """
    J = unpack(observable)[None].astype(jnp.result_type(jumps))
    return matmul(jumps, J) - matmul(J, jumps)
