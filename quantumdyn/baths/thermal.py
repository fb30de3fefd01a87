"""The named spectral densities, with QuTiP's conventions."""

import numpy as np
from jax.typing import ArrayLike

from .._arrays import Numbers, namespace
from .base import ThermalBath, emission_factor, magnitude, parameter


class DrudeLorentz(ThermalBath):
    """An overdamped bath, J(ω) = 2λγω / (ω² + γ²).

    Args:
        coupling: λ, the reorganisation energy.
        cutoff: γ, the rate at which the bath forgets.
        temperature: T, as an energy.

    Examples:
        >>> bath = qd.baths.DrudeLorentz(0.1, 2.0, 0.5)
        >>> print(f"{bath.spectrum(0.0):.3f}")  # 4λT/γ
        0.100
    """

    coupling: Numbers
    cutoff: Numbers
    temperature: Numbers

    def __init__(self, coupling: ArrayLike, cutoff: ArrayLike, temperature: ArrayLike) -> None:
        self.coupling = parameter(coupling, "coupling", may_be_zero=True)
        self.cutoff = parameter(cutoff, "cutoff")
        self.temperature = parameter(temperature, "temperature", may_be_zero=True)

    def _is_in_range(self) -> Numbers:
        return (self.coupling >= 0) & (self.cutoff > 0) & (self.temperature >= 0)

    def _friction(self, omega: Numbers) -> Numbers:
        return 2 * self.coupling * self.cutoff / (omega**2 + self.cutoff**2)


class Underdamped(ThermalBath):
    """One damped mode, J(ω) = λ²Γω / ((ω₀² − ω²)² + Γ²ω²).

    Args:
        coupling: λ. The reorganisation energy is λ² / 2ω₀².
        width: Γ, the full width of the resonance.
        frequency: ω₀.
        temperature: T, as an energy.

    Examples:
        >>> mode = qd.baths.Underdamped(0.1, 0.2, 1.0, 0.0)
        >>> print(f"{mode.spectrum(1.0):.3f}")  # 2λ² / Γω₀, on resonance at T = 0
        0.100
    """

    coupling: Numbers
    width: Numbers
    frequency: Numbers
    temperature: Numbers

    def __init__(
        self, coupling: ArrayLike, width: ArrayLike, frequency: ArrayLike, temperature: ArrayLike
    ) -> None:
        self.coupling = parameter(coupling, "coupling", may_be_zero=True)
        self.width = parameter(width, "width")
        self.frequency = parameter(frequency, "frequency")
        self.temperature = parameter(temperature, "temperature", may_be_zero=True)

    def _is_in_range(self) -> Numbers:
        is_resonance = (self.width > 0) & (self.frequency > 0)
        return is_resonance & (self.coupling >= 0) & (self.temperature >= 0)

    def _friction(self, omega: Numbers) -> Numbers:
        detuning = (self.frequency - omega) * (self.frequency + omega)
        return self.coupling**2 * self.width / (detuning**2 + (self.width * omega) ** 2)


class Ohmic(ThermalBath):
    """A power law with an exponential cutoff, J(ω) = α ω (ω/ω_c)^(s − 1) exp(−ω/ω_c).

    For s < 1 at T > 0, S(0) is infinite, so that no Markovian equation holds for dephasing.

    Args:
        coupling: α, which has no unit.
        cutoff: ω_c.
        temperature: T, as an energy.
        power: s. The bath is sub-Ohmic below 1, and super-Ohmic above.

    Examples:
        >>> bath = qd.baths.Ohmic(0.1, 2.0, 0.5)
        >>> print(f"{bath.spectrum(0.0):.3f}")  # 2αT
        0.100
        >>> print(f"{bath.spectrum(-1.0) / bath.spectrum(1.0):.4f}")  # detailed balance, exp(−ω/T)
        0.1353
    """

    coupling: Numbers
    cutoff: Numbers
    temperature: Numbers
    power: Numbers

    def __init__(
        self,
        coupling: ArrayLike,
        cutoff: ArrayLike,
        temperature: ArrayLike,
        *,
        power: ArrayLike = 1.0,
    ) -> None:
        self.coupling = parameter(coupling, "coupling", may_be_zero=True)
        self.cutoff = parameter(cutoff, "cutoff")
        self.temperature = parameter(temperature, "temperature", may_be_zero=True)
        self.power = parameter(power, "power")

    def _is_in_range(self) -> Numbers:
        has_shape = (self.cutoff > 0) & (self.power > 0)
        return has_shape & (self.coupling >= 0) & (self.temperature >= 0)

    def _finite_friction(self, omega: Numbers) -> Numbers:
        """J(ω) / ω, but 0 where that is infinite."""
        xp = namespace(omega, self)
        x = magnitude(omega) / self.cutoff
        power = xp.where(x > 0, xp.where(x > 0, x, 1) ** (self.power - 1), 1.0 * (self.power == 1))
        return self.coupling * power * xp.exp(-x)

    def _friction(self, omega: Numbers) -> Numbers:
        diverges = (omega == 0) & (self.power < 1)
        return namespace(omega, self).where(diverges, np.inf, self._finite_friction(omega))

    def _spectrum(self, omega: Numbers) -> Numbers:
        finite = 2 * self._finite_friction(omega) * emission_factor(omega, self.temperature)
        diverges = (omega == 0) & (self.power < 1) & (self.temperature * self.coupling > 0)
        return namespace(omega, self).where(diverges, np.inf, finite)
