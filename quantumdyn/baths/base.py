"""A bath of oscillators, as a system sees it through the coupling A ⊗ B.

Such a bath is Gaussian, so it acts through its correlation function C(t) = ⟨B(t) B(0)⟩ alone. Its
spectrum is S(ω) = ∫ C(t) exp(iωt) dt. At a temperature T that is 2 J(ω) (n(ω) + 1), for the
spectral density J and the Bose function n. A frequency ω > 0 is emission into the bath, and
ħ = k_B = 1.
"""

import abc
from typing import Self

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike

from .._arrays import Numbers, all_finite, as_numbers, is_traced, namespace, without_derivatives
from .._reprs import call, public_fields

# Below this ω/T, the series of x / (1 − exp(−x)) through x⁸ is exact in double precision.
_SERIES_BELOW = 0.15
# Beyond this ω/T, exp(−ω/T) is zero in either precision.
_FROZEN_BEYOND = 800.0


class Bath(eqx.Module):
    """The base of all baths. A bath is a pytree, so its parameters can be swept and fitted.

    It acts on the system through an operator B with C(t) = ⟨B(t) B(0)⟩. Its `spectrum` is S(ω) = ∫
    C(t) exp(iωt) dt, where ω > 0 is emission. A thermal bath of the spectral density J has S(ω) =
    2J(ω)(n(ω) + 1), with n(ω) = 1 / (exp(ω/T) − 1).
    """

    def spectrum(self, omega: ArrayLike) -> Numbers:
        """S(ω), element by element. It is a NumPy array unless something is traced.

        A transition that lowers the system's energy by ω has the rate |⟨f|A|i⟩|² S(ω).
        """
        omega = as_numbers(omega, "omega", real=True)
        return self._fetched()._spectrum(omega)

    def is_valid(self) -> Numbers:
        """Whether the parameters are finite and in range. Concrete ones were checked at once."""
        bath = without_derivatives(self._fetched())
        return all_finite(bath) & bath._is_in_range()

    @abc.abstractmethod
    def _spectrum(self, omega: Numbers) -> Numbers:
        """S(ω) for an array of real numbers."""

    def _is_in_range(self) -> Numbers:
        return np.True_

    def _corners(self) -> np.ndarray:
        """The frequencies at which a concrete spectrum is known not to be smooth."""
        return np.zeros(0)

    def _fetched(self) -> Self:
        """With NumPy's arrays where it can. A bath that has passed through `jit` holds JAX's."""
        return jax.tree.map(lambda x: x if is_traced(x) else as_numbers(x, "a parameter"), self)

    def __repr__(self) -> str:
        return call(type(self).__name__, **public_fields(self))


class ThermalBath(Bath):
    """A bath in equilibrium, which a spectral density and a temperature define."""

    temperature: eqx.AbstractVar[Numbers]

    def spectral_density(self, omega: ArrayLike) -> Numbers:
        """J(ω), element by element, continued to negative ω as an odd function."""
        omega = as_numbers(omega, "omega", real=True)
        xp, bath = namespace(omega, self._fetched()), self._fetched()
        friction = bath._friction(omega)
        return omega * xp.where(xp.isinf(friction), 0, friction)

    @abc.abstractmethod
    def _friction(self, omega: Numbers) -> Numbers:
        """J(ω) / ω, which is even, and has no 0/0 at ω = 0."""

    def _spectrum(self, omega: Numbers) -> Numbers:
        return 2 * self._friction(omega) * emission_factor(omega, self.temperature)


def emission_factor(omega: Numbers, temperature: Numbers) -> Numbers:
    """ω (n(ω) + 1) = ω / (1 − exp(−ω/T)), with finite derivatives at ω = 0 and at T = 0."""
    xp = namespace(omega, temperature)
    size = magnitude(omega)
    is_frozen = size >= _FROZEN_BEYOND * temperature
    # Each branch gets arguments that are safe for it, or its NaN would reach the derivatives.
    x = xp.where(is_frozen, 1, size) / xp.where(is_frozen, 1, temperature)
    # At ω = 0 it is T, which has its slope at T = 0 too.
    is_small = (x < _SERIES_BELOW) | (size == 0)
    ratio = xp.where(is_small & ~is_frozen, omega, 0) / xp.where(is_frozen, 1, temperature)
    square = ratio**2
    series = 1 + square * (1 / 12 - square * (1 / 720 - square * (1 / 30240 - square / 1209600)))
    large = xp.where(is_small, 1, x)
    stimulated = xp.where(is_frozen, 0, size * xp.exp(-large) / -xp.expm1(-large))
    near_zero = omega / 2 + temperature * series
    return xp.where(is_small, near_zero, (omega + size) / 2 + stimulated)


def magnitude(omega: Numbers) -> Numbers:
    """|ω|, whose slope at 0 is the mean of those on either side."""
    return omega * namespace(omega).sign(omega)


def parameter(x: ArrayLike, name: str, *, may_be_zero: bool = False) -> Numbers:
    """A real scalar, which is checked now if it is concrete."""
    value = as_numbers(x, name, real=True, ndim=0)
    if not is_traced(value) and not (0 <= value < np.inf and (may_be_zero or value > 0)):
        least = "at least 0" if may_be_zero else "positive"
        raise ValueError(f"`{name}` must be finite and {least}, got {value}")
    return value
