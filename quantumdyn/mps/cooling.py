"""One descent in imaginary time, ψ → exp(−τH)ψ, until ‖Hψ − Eψ‖ is small.

It goes in *strides*: two steps of the splitting, checked by one of twice their length.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .bonds import Bonds
from .contractions import distance
from .energies import Energies
from .extrapolation import lowest_in_span
from .gauge import canonical
from .layers import Chain
from .runs import rounding_of_a_stride, splitting_error, two_runs
from .sectors import Sector, projected

_ORDER, _PATIENCE = 4, 10
# The longest double step, as τ‖h‖ for one bond h; and the energy of the excitations that an error
# is assumed to make, in units of ‖h‖.
_MOST_RADIANS, _EXCITATION = 1.5, 4.0
# A state that speeds up so much is being taken over by a level that it had almost no part in.
_TAKEOVER = 10.0
_STEPS_BETWEEN_EXTRAPOLATIONS = 32


class Descent(NamedTuple):
    """Where a descent stands."""

    chain: Chain
    energy: Array  # without the bonds' means
    unit: Array  # of `error`
    error: Array  # the residual ‖Hψ − Eψ‖, on the high side
    truncation: Array  # its share of `error`
    radians: Array  # the next stride's length, times the largest bond's norm
    time: Array  # the imaginary time so far
    speed: Array  # ‖dψ/dτ‖ in the last stride
    least_speed: Array
    least_motion: Array  # the shortest move since the strides' length changed
    idle: Array  # strides since that
    steps: Array

    @classmethod
    def starting_from(cls, tensors: Array) -> "Descent":
        zero, none = jnp.zeros((), tensors.real.dtype), jnp.int32(0)
        unknown = zero + np.inf
        measures = unknown, zero + 1, unknown, zero, zero + _MOST_RADIANS, zero, zero
        return cls(canonical(tensors), *measures, unknown, unknown, none, none)

    @property
    def is_taken_over(self) -> Array:
        return self.speed > _TAKEOVER * self.least_speed


class StoppingRule(NamedTuple):
    """Under a blockade steps are short, and `steps` may be exceeded by the factor `extension`."""

    tol: Array
    steps: Array
    extension: int

    def are_spent(self, now: Descent, energies: Energies) -> Array:
        slowness = energies.largest / now.unit
        # Beyond that, more steps would only delay the report that they do not suffice.
        factor = jnp.where(slowness > 4 * self.extension, 1, jnp.minimum(slowness, self.extension))
        return now.steps >= self.steps * jnp.maximum(factor, 1)


def descended(
    bonds: Bonds,
    energies: Energies,
    first: Descent,
    limits: StoppingRule,
    sector: Sector | None = None,
) -> Descent:
    """Imaginary-time TEBD with step doubling.

    It ends at `tol`, at the limit on steps, or where truncation or rounding stop all progress.
    With a `sector` it also ends once the state `is_taken_over`, as it is when rounding leads it
    out of the sector of some other symmetry.
    """
    rate, rounding = energies.largest, rounding_of_a_stride(_ORDER, len(bonds.dims))

    def stride(now: Descent) -> Descent:
        length = now.radians / rate

        def gates_of(part: Array, first_bond: Array) -> Array:
            return bonds.gates(0 * rate, part * length, first_bond, cooling=True)

        runs, losses = two_runs(gates_of, _ORDER, now.chain)
        runs = lax.map(canonical, runs.tensors)
        chain, lost = jax.tree.map(lambda x: x[1], runs), losses.truncation[1]
        others = [runs.tensors[0], now.chain.tensors]
        kept = chain if sector is None else projected(chain, sector)
        apart, motion, *outside = lax.map(
            lambda x: distance(chain, x), jnp.stack(others + [kept.tensors] * (sector is not None))
        )
        lost += sum(outside)
        energy, unit = energies.seen_by(kept)
        # At the fixed point a double step damps as much error as it adds. So the residual is
        # about (4 + 1/τ‖h‖) · ‖h‖ times the change in one.
        weight = (_EXCITATION + 1 / now.radians) * rate / unit
        sure = splitting_error(_ORDER, jnp.maximum(apart - losses.truncation.sum() - rounding, 0))
        shortens = sure > jnp.maximum(0.3 * limits.tol / weight, motion)
        gains = motion < 0.99 * now.least_motion
        return Descent(
            chain=kept,
            energy=energy,
            unit=unit,
            error=weight * (motion + splitting_error(_ORDER, apart) + lost + rounding),
            truncation=weight * lost,
            radians=jnp.where(shortens, 0.6, 1) * now.radians,
            time=now.time + length,
            speed=motion / length,
            least_speed=jnp.minimum(now.least_speed, (motion + lost + rounding) / length),
            least_motion=jnp.where(shortens, np.inf, jnp.where(gains, motion, now.least_motion)),
            idle=jnp.where(
                shortens | (motion > lost + rounding) | (gains & (motion > 1e-3 * lost)),
                0,
                now.idle + 1,
            ),
            steps=now.steps + 2,
        )

    def goes_on(now: Descent) -> Array:
        unfinished = (now.error > limits.tol) & (now.idle < _PATIENCE)
        unfinished &= ~limits.are_spent(now, energies)
        return unfinished if sector is None else unfinished & ~now.is_taken_over

    def extrapolated_round(earlier: Descent) -> Descent:
        last = earlier.steps + _STEPS_BETWEEN_EXTRAPOLATIONS
        now = lax.while_loop(lambda own: goes_on(own) & (own.steps < last), stride, earlier)
        both = now.chain.tensors, earlier.chain.tensors, jnp.stack([now.energy, earlier.energy])
        chain = lowest_in_span(energies.matrices, *both)
        energy = energies.seen_by(chain)[0]
        is_better = goes_on(now) & (now.idle == 0) & (energy < now.energy)
        ahead = now._replace(chain=chain, energy=energy, least_motion=now.least_motion + np.inf)
        return jax.tree.map(lambda a, b: jnp.where(is_better, a, b), ahead, now)

    # Extrapolation would hasten the escape from a sector too.
    return lax.while_loop(goes_on, extrapolated_round if sector is None else stride, first)
