"""Solve ρ - Mρ + v tr ρ = v, with v = 1/n, for the channel M of one period.

Either M is formed and the system factorised, or GMRES solves it with one period's motion for each
action. Both estimate the norm of the system's inverse: the first by the power method, and the
second by two steps of inverse iteration.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import gmres

from .._arrays import Numbers, namespace, scrambled, without_derivatives
from .._precision import real_dtype, roundoff
from ..equations.periodic.assembly import failure_in, solved
from ..equations.periodic.motions import Densities
from ..equations.periodic.squares import spectral_norm
from ..errors import Status, in_sequence
from ..operators.superoperator import pack, unpack
from ..solvers.arguments import Options, worst_failed
from .iterative import opaque

# Weak damping spreads M's eigenvalues along the unit circle, and a restart then loses nearly all
# that GMRES has learnt. So it keeps this many vectors, if they hold no more than so many numbers.
_MOST_VECTORS, _MOST_NUMBERS = 600, 1 << 26
_MOST_CYCLES = 4
# A generic vector has a share of about 1/n along any mode. A residual of this part of that share
# shows that no mode is conserved.
_GENERIC_RESIDUAL = 0.003
# The least residual that is aimed for, in roundings, and the most that counts as converged.
_FEWEST_ROUNDINGS, _WORST_RESIDUAL = 20, 1e-4

_Linear = Callable[[Array], Array]


class FixedPoint(NamedTuple):
    state: Numbers
    gain: Numbers  # the norm of the inverse, which is not finite if there is none
    error_of_period: Numbers
    status: Numbers  # a failure, or zero


def by_channel(motion: Densities, options: Options, period: Numbers, aim: Numbers) -> FixedPoint:
    xp, n = namespace(options), motion.model.size
    cycle = solved(motion, options, xp.stack([0 * period, period]), aim)
    eye = np.eye(n).ravel()
    bordered = (np.eye(n**2) + np.outer(eye, eye) / n) - cycle.final
    try:
        inverse = xp.linalg.inv(without_derivatives(bordered))
        gain, rough = spectral_norm(inverse), (inverse * (eye / n)[None]).sum(1)
        # With v in the fullest level alone, the rounding of the trace stays out of the small
        # populations. Refinement then makes each element right relative to its own size.
        pin = (xp.arange(n**2) == (abs(rough) * eye).argmax()).astype(bordered.dtype)
        pinned, stacked = np.eye(n**2) - cycle.final + pin[:, None] * eye[None], 0 * pin
        for _ in range(2):
            # JAX differentiates a solve with its factors, and not through them.
            stacked += xp.linalg.solve(pinned, pin - (pinned * stacked[None]).sum(1))
    except np.linalg.LinAlgError:
        stacked, gain = eye * np.nan + 0j, np.float64(np.inf)
    return FixedPoint(stacked.reshape(n, n).T, gain, cycle.error, failure_in(cycle.status))


def krylov_size(n: int) -> int:
    return max(min(n**2, _MOST_VECTORS, _MOST_NUMBERS // n**2), min(n**2, 30))


def by_gmres(motion: Densities, options: Options, period: Array, aim: Array) -> FixedPoint:
    """It works on packed matrices, which are real."""
    n = motion.model.size
    eye = jnp.eye(n, dtype=real_dtype()).ravel()

    def bordered(x: Array, motion: Densities = motion, period: Array = period) -> Array:
        times = jnp.stack([0 * period, period])
        image = solved(motion.restarted(unpack(x).T), options, times, aim).final
        return x - pack(image) + eye * (eye * x).sum() / n

    frozen = lax.stop_gradient((motion, period))
    times = jnp.stack([0 * frozen[1], frozen[1]])
    trial = solved(frozen[0].restarted(unpack(eye / n)), options, times, aim)
    tol = lax.stop_gradient(options.tol)

    def target(gain: Array) -> Array:
        least = jnp.maximum(_FEWEST_ROUNDINGS * roundoff(), trial.error)
        return jnp.fmax(jnp.minimum(tol / (20 * gain), _WORST_RESIDUAL / 10), least)

    # Two steps of inverse iteration, and then the state, in one loop so that GMRES compiles once.
    def step(carry: tuple[Array, Array], is_last: Array) -> tuple[tuple[Array, Array], Array]:
        probe, gain = carry
        b = jnp.where(is_last, eye / n, probe / jnp.linalg.norm(probe))
        residual = jnp.where(is_last, target(gain), _GENERIC_RESIDUAL / n)
        x, miss = _iterated(lambda y: bordered(y, *frozen), b, residual, n)
        return (x, jnp.where(is_last, gain, jnp.maximum(gain, jnp.linalg.norm(x)))), miss

    first = scrambled(n**2), jnp.ones((), real_dtype())
    (x, gain), misses = lax.scan(step, first, jnp.array([False, False, True]))
    has_converged = misses[2] <= _WORST_RESIDUAL
    # v has no share along a conserved mode, so its solve converges even where the others do not.
    gain = jnp.where(misses[:2].max() <= 10 * _GENERIC_RESIDUAL / n, gain, np.inf)

    def inverse(apply: _Linear, b: Array) -> Array:
        x, miss = _iterated(apply, b, target(gain), n)
        return x * jnp.where(miss <= _WORST_RESIDUAL, 1, np.nan)

    x = lax.custom_root(
        lambda x: bordered(x) - eye / n,
        x,
        lambda _, found: found,
        lambda linear, b: lax.custom_linear_solve(linear, b, inverse, inverse),
    )
    of_solver = worst_failed({Status.STEP_LIMIT: has_converged})
    return FixedPoint(
        unpack(x), gain, trial.error, in_sequence(failure_in(trial.status), of_solver)
    )


def _iterated(apply: _Linear, b: Array, residual: Array, n: int) -> tuple[Array, Array]:
    """The solution by GMRES, and the relative residual that it reached."""
    size = jnp.linalg.norm(b)
    unit = b / jnp.where(size > 0, size, 1)
    x, _ = gmres(
        opaque(apply),
        unit,
        tol=residual,
        restart=krylov_size(n),
        maxiter=_MOST_CYCLES,
        solve_method="incremental",
    )
    return size * x, jnp.linalg.norm(unit - apply(x))
