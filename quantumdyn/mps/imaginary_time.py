"""One descent by TEBD in imaginary time, ψ → exp(−τH)ψ, until the residual ‖Hψ − Eψ‖ is small.

The residual is the speed ‖dψ/dτ‖, so it is estimated from how far a double step moves the state,
plus that step's errors. The steps are shortened whenever their splitting error dominates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .bonds import Bonds
from .chain import Chain, distance
from .double_step import COARSE, FINE, run_both
from .energies import Energies
from .extrapolation import lowest_in_span
from .gauge import canonical
from .sectors import Sector, projected
from .splitting import double_step_rounding, splitting_error

# The order of the splitting.
_ORDER = 4
# A descent ends after so many double steps in a row without progress.
_PATIENCE = 10
# The first and longest double step, as τ‖h‖ for the largest bond h.
_MOST_RADIANS = 1.5
# The energy of the excitations that an error is assumed to make, in units of ‖h‖.
_EXCITATION = 4.0
# A state that speeds up so many times is being taken over by a level that it had almost no part in.
_TAKEOVER = 10.0
# The two states of an extrapolation lie so many steps apart.
_STEPS_BETWEEN_EXTRAPOLATIONS = 32


class Descent(NamedTuple):
    """Where a descent stands. All but `chain` are scalars."""

    chain: Chain
    energy: Array  # without the bonds' means
    unit: Array  # the energy in which `error` is measured
    error: Array  # the residual ‖Hψ − Eψ‖, on the high side
    truncation: Array  # the part of `error` that is due to truncation
    radians: Array  # the next double step's length, times the largest bond's norm
    time: Array  # the imaginary time so far
    speed: Array  # ‖dψ/dτ‖ in the last double step
    least_speed: Array
    least_motion: Array  # the shortest move since the steps' length changed
    stalled: Array  # the number of double steps since the last progress
    steps: Array

    @classmethod
    def starting_from(cls, tensors: Array) -> "Descent":
        zero, int_zero = jnp.zeros((), tensors.real.dtype), jnp.int32(0)
        unknown = zero + np.inf
        return cls(
            chain=canonical(tensors),
            energy=unknown,
            unit=zero + 1,
            error=unknown,
            truncation=zero,
            radians=zero + _MOST_RADIANS,
            time=zero,
            speed=zero,
            least_speed=unknown,
            least_motion=unknown,
            stalled=int_zero,
            steps=int_zero,
        )

    @property
    def is_taken_over(self) -> Array:
        return self.speed > _TAKEOVER * self.least_speed


class StoppingRule(NamedTuple):
    """The residual to reach, and the most steps to spend on it."""

    tol: Array
    steps: Array
    extension: int  # under a blockade steps are short, and `steps` may be exceeded by this factor

    def is_out_of_steps(self, now: Descent, energies: Energies) -> Array:
        slowness = energies.largest / now.unit
        # Beyond that, more steps would only delay the report that they do not suffice.
        is_hopeless = slowness > 4 * self.extension
        factor = jnp.where(is_hopeless, 1, jnp.minimum(slowness, self.extension))
        return now.steps >= self.steps * jnp.maximum(factor, 1)


def descend(
    bonds: Bonds,
    energies: Energies,
    start: Descent,
    rule: StoppingRule,
    sector: Sector | None = None,
) -> Descent:
    """Descend to `tol`, to the limit on steps, or until truncation or rounding stop all progress.

    With a `sector` it also ends once the state `is_taken_over`, as it is when rounding leads it
    out of the sector of some other symmetry.
    """

    def goes_on(now: Descent) -> Array:
        unfinished = (now.error > rule.tol) & (now.stalled < _PATIENCE)
        unfinished &= ~rule.is_out_of_steps(now, energies)
        return unfinished if sector is None else unfinished & ~now.is_taken_over

    def double_step(now: Descent) -> Descent:
        return _double_step(bonds, energies, now, rule.tol, sector)

    def steps_and_extrapolation(earlier: Descent) -> Descent:
        last = earlier.steps + _STEPS_BETWEEN_EXTRAPOLATIONS
        now = lax.while_loop(lambda x: goes_on(x) & (x.steps < last), double_step, earlier)
        both_energies = jnp.stack([now.energy, earlier.energy])
        chain = lowest_in_span(
            energies.matrices, now.chain.tensors, earlier.chain.tensors, both_energies
        )
        energy, _ = energies.energy_and_unit(chain)
        is_better = goes_on(now) & (now.stalled == 0) & (energy < now.energy)
        ahead = now._replace(chain=chain, energy=energy, least_motion=now.least_motion + np.inf)
        return jax.tree.map(lambda a, b: jnp.where(is_better, a, b), ahead, now)

    # Extrapolation would hasten the escape from a sector too.
    return lax.while_loop(
        goes_on, steps_and_extrapolation if sector is None else double_step, start
    )


def _double_step(
    bonds: Bonds, energies: Energies, now: Descent, tol: Array, sector: Sector | None
) -> Descent:
    """Take a double step, which is never rejected, and estimate the residual from it."""
    bond_norm, rounding = energies.largest, double_step_rounding(_ORDER, len(bonds.dims))
    length = now.radians / bond_norm

    def gates_of(interval: Array, first: Array) -> Array:
        return bonds.gates(0 * bond_norm, interval * length, first, imaginary_time=True)

    runs, losses = run_both(gates_of, _ORDER, now.chain)
    # These gates are not unitary, so they spoil the canonical form.
    runs = lax.map(canonical, runs.tensors)
    fine = Chain(runs.tensors[FINE], runs.centres[FINE])
    kept = fine if sector is None else projected(fine, sector)
    others = [runs.tensors[COARSE], now.chain.tensors]
    if sector is not None:
        others.append(kept.tensors)
    difference, motion, *projected_out = lax.map(lambda x: distance(fine, x), jnp.stack(others))
    lost = losses.truncation[FINE] + sum(projected_out)

    energy, unit = energies.energy_and_unit(kept)
    # At the fixed point a double step damps as much error as it adds. So the residual is about
    # (4 + 1/τ‖h‖) · ‖h‖ times the change in one.
    to_residual = (_EXCITATION + 1 / now.radians) * bond_norm / unit
    beyond_noise = jnp.maximum(difference - losses.truncation.sum() - rounding, 0)
    shortens = splitting_error(_ORDER, beyond_noise) > jnp.maximum(0.3 * tol / to_residual, motion)
    slows = motion < 0.99 * now.least_motion
    progresses = shortens | (motion > lost + rounding) | (slows & (motion > 1e-3 * lost))
    return Descent(
        chain=kept,
        energy=energy,
        unit=unit,
        error=to_residual * (motion + splitting_error(_ORDER, difference) + lost + rounding),
        truncation=to_residual * lost,
        radians=jnp.where(shortens, 0.6, 1) * now.radians,
        time=now.time + length,
        speed=motion / length,
        least_speed=jnp.minimum(now.least_speed, (motion + lost + rounding) / length),
        least_motion=jnp.where(shortens, np.inf, jnp.where(slows, motion, now.least_motion)),
        stalled=jnp.where(progresses, 0, now.stalled + 1),
        steps=now.steps + 2,
    )
