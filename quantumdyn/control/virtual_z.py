"""The Z rotations that bring a gate closest to its target."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_STARTS, _SWEEPS, _NEWTON_STEPS = 8, 6, 10


@jax.jit
def best_phases(terms: Array) -> Array:
    """Phases, with one angle for each bit of the index, that make |Σ phases · terms| largest.

    At a maximum the sum does not change with the angles, so they need no derivative.
    """
    terms = lax.stop_gradient(terms)
    count, real = len(terms).bit_length() - 1, terms.real.dtype
    bits = jnp.asarray((np.arange(len(terms)) >> np.arange(count)[:, None]) & 1, real)

    def phases(angles: Array) -> Array:
        total = (angles[:, None] * bits).sum(0)
        return lax.complex(jnp.cos(total), jnp.sin(total))

    def score(angles: Array) -> Array:
        total = (phases(angles) * terms).sum()
        return total.real**2 + total.imag**2

    def turn_one(i: Array, angles: Array) -> Array:
        turned = phases(angles) * terms
        moving = jnp.where(bits[i % count] > 0, turned, 0).sum()
        return angles.at[i % count].add(jnp.angle((turned.sum() - moving) * moving.conj()))

    # One angle at a time crawls where a rotation before the gate nearly equals one after it.
    def newton(_: Array, angles: Array) -> Array:
        curvatures, axes = jnp.linalg.eigh(jax.hessian(score)(angles))
        slopes = (axes * jax.grad(score)(angles)[:, None]).sum(0)
        floor = jnp.finfo(real).eps * len(terms)
        moves = jnp.clip(slopes / (jnp.abs(curvatures) + floor), -1, 1)
        trial = angles + (axes * moves[None]).sum(1)
        return jnp.where(score(trial) > score(angles), trial, angles)

    def search(angles: Array) -> Array:
        angles = lax.fori_loop(0, _SWEEPS * count, turn_one, angles)
        return lax.fori_loop(0, _NEWTON_STEPS, newton, angles)

    starts = np.random.default_rng(0).uniform(0, 2 * np.pi, (_STARTS, count)).astype(real)
    starts[0] = 0
    found = jax.vmap(search)(jnp.asarray(starts))
    return phases(found[jnp.argmax(jax.vmap(score)(found))])
