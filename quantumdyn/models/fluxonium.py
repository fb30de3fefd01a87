"""The fluxonium, H = 4E_C n² + E_L φ²/2 - E_J cos(φ - 2πΦ), on an even grid of phases.

That is the sinc basis of Colbert and Miller, J. Chem. Phys. 96, 1982 (1992), whose error falls
exponentially with its size. A change of the flux Φ in time belongs in the inductor's term, which
becomes E_L (φ + 2π δΦ)²/2.
"""

import functools

import numpy as np
from jax.typing import ArrayLike

from .._arrays import Numbers, as_integer, is_traced, namespace, numpy_rules, without_derivatives
from ..operators.constant import Operator
from ..operators.driven import TimeOperator
from ..signals import Signal
from .circuit import Basis, Circuit, as_operator, as_parameter, at_flux, lowest_levels

# The grid for traced parameters has these points, and four more for each level.
_TRACED_POINTS = 180
# Where the inductor's energy is this many of its quanta above a level, the state is below 1e-8.
_QUANTA_IN_A_TAIL = 20


class Fluxonium(Circuit):
    """What `fluxonium` returns."""

    phi: Operator
    """The phase φ across the inductor, through which it couples to a flux."""
    _parameters: dict[str, Numbers]

    def H_at(self, flux: Signal | ArrayLike) -> Operator | TimeOperator:
        """The Hamiltonian at another flux, or under a flux pulse, up to a multiple of the identity.

        It is written in the idle levels, and checked as that of a `Transmon` is.
        """
        own = self._parameters
        exact = functools.partial(fluxonium, **own, levels=self.H.shape[0])
        return at_flux(self._at, exact, flux)

    def _at(self, flux: Signal | Numbers) -> Operator | TimeOperator:
        own = self._parameters
        return self.H + (flux - own["flux"]) * (2 * np.pi * own["EL"] * self.phi)


@numpy_rules()
def fluxonium(
    EJ: ArrayLike,
    EC: ArrayLike,
    EL: ArrayLike,
    *,
    flux: ArrayLike,
    levels: int,
    basis: int | None = None,
) -> Fluxonium:
    """The lowest levels of H = 4E_C n² + E_L φ²/2 - E_J cos(φ - 2πΦ).

    Args:
        EJ: The Josephson energy.
        EC: The charging energy.
        EL: The inductive energy.
        flux: The idle flux Φ, which is 0.5 at the sweet spot. `H_at` moves it.
        levels: How many to keep.
        basis: The number of grid points. Concrete parameters get as many as they need. Traced ones
            give NaN if these do not suffice, as the default may not for a very small `EL`.

    Returns:
        A `Fluxonium`, with `(levels,)` `energies` from the ground state, and the `(levels, levels)`
            operators `H`, `n` and `phi` in its eigenbasis.

    Examples:
        >>> qubit = qd.models.fluxonium(4.0, 1.0, 1.0, flux=0.5, levels=3)
        >>> print(qubit.energies.round(4))
        [0.     0.5818 3.9704]
    """
    if isinstance(flux, Signal):
        raise ValueError(
            "`flux` is the idle point. For a pulse, write `fluxonium(...).H_at(pulse)`"
        )
    own = {
        "EJ": as_parameter(EJ, "EJ"),
        "EC": as_parameter(EC, "EC", above=0),
        "EL": as_parameter(EL, "EL", above=0),
        "flux": as_parameter(flux, "flux"),
    }
    levels, xp = as_integer(levels, "levels", least=1), namespace(own)
    widest, fastest = _extents(levels, *without_derivatives([own[x] for x in ("EJ", "EC", "EL")]))

    def spacing(size: int) -> Numbers:
        """It leaves the same room to spare in φ, up to size·h/2, as in n, up to π/h."""
        return xp.sqrt(2 * np.pi * widest / (size * fastest))

    def on_a_grid(size: int) -> Basis:
        h, (inverse, signs) = spacing(size), _distances(size)
        phases = h * (np.arange(size) - (size - 1) / 2)
        squared = 2 * signs * inverse**2 + np.pi**2 / 3 * np.eye(size)  # h² n²
        potential = own["EL"] * phases**2 / 2 - own["EJ"] * xp.cos(phases - 2 * np.pi * own["flux"])
        return Basis(4 * own["EC"] / h**2 * squared + xp.diag(potential), phases, _at_the_edges)

    if is_traced((widest, fastest)):
        size = _TRACED_POINTS + 4 * levels
    else:
        # Under a traced flux the grid cannot grow, so it starts with room to spare.
        size = int((1.25 if is_traced(own) else 1) * 2 * widest * fastest / np.pi) + levels
    energies, vectors, (_, phases, _) = lowest_levels(on_a_grid, levels, size, basis)
    inverse, signs = _distances(len(phases))
    n = -1j / spacing(len(phases)) * (vectors.T @ (signs * inverse) @ vectors)  # -i d/dφ
    H, n, phi = map(as_operator, (energies, n, (vectors.T * phases) @ vectors))
    return Fluxonium(H, n, phi, own)


def _extents(levels: int, EJ: Numbers, EC: Numbers, EL: Numbers) -> tuple[Numbers, Numbers]:
    """The φ and the n beyond which the lowest levels have died away.

    Each is a classical turning point at the highest energy that those can have, and a tail.
    """
    quantum, depth = (8 * EC * EL) ** 0.5, 2 * abs(EJ)
    widest = (2 * (quantum * (levels + _QUANTA_IN_A_TAIL) + depth) / EL) ** 0.5
    tail = 3 + 5 * ((abs(EJ) + EL) / (8 * EC)) ** 0.25
    return widest, ((quantum * levels + depth) / (4 * EC)) ** 0.5 + tail


def _distances(size: int) -> tuple[np.ndarray, np.ndarray]:
    """1/(j - k), with zero on the diagonal, and (-1) to the power j - k."""
    steps = np.subtract.outer(np.arange(size), np.arange(size))
    return (steps != 0) / np.where(steps == 0, 1, steps), 1.0 - 2 * (steps % 2)


def _at_the_edges(vectors: Numbers) -> Numbers:
    """At the ends of the grid, and at its highest charges."""
    xp = namespace(vectors)
    waves = abs(xp.fft.rfft(vectors, axis=0)[-2:]) / len(vectors) ** 0.5
    return xp.maximum(abs(vectors[np.array([0, -1])]).max(), waves.max())
