"""Power spectra of a real, stationary noise δ(t) with zero mean.

    ⟨δ(t)δ(0)⟩ = ∫ S(ω) exp(−iωt) dω / 2π,  over all ω.

So S is two-sided and even, ω is an angular frequency, and the variance is ∫₀^∞ S dω / π. A bad
parameter is refused if it is concrete, and makes S NaN if it is traced.
"""

from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import Numbers, all_finite, as_numbers, fresh, is_traced, namespace, numpy_rules
from .._precision import real_dtype
from .._reprs import brief, call, public_fields
from ..operators.inputs import NumbersLike
from ..solvers.calling import fetched


class NoiseSpectrum(eqx.Module):
    """The base of the spectra S(ω), with ⟨δ(t)δ(0)⟩ = ∫ S(ω) exp(−iωt) dω / 2π over all ω.

    A spectrum is a pytree of its parameters. `S(omega)` gives its values, `S1 + S2` is the spectrum
    of the sum of two independent noises, and `c * S` has c times the power.
    """

    __array_ufunc__ = None

    def __call__(self, omega: NumbersLike) -> Array:
        with numpy_rules():
            return as_real(density(self, abs(as_numbers(omega, "omega", real=True))))

    def __add__(self, other: "NoiseSpectrum") -> "NoiseSpectrum":
        if isinstance(other, int) and other == 0:  # where `sum` starts
            return self
        return _Sum((self, other)) if isinstance(other, NoiseSpectrum) else NotImplemented

    __radd__ = __add__

    def __mul__(self, factor: ArrayLike) -> "NoiseSpectrum":
        return _Scaled(_parameter(factor, "factor", may_be_zero=True), self)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return call(type(self).__name__, **public_fields(self))

    def _density(self, omega: Numbers) -> Numbers:
        """S at frequencies that are not negative. It is NumPy's array if nothing is traced."""
        raise NotImplementedError

    def _edges(self) -> list[Numbers]:
        """Vectors of the frequencies at which S is known to have a jump or a kink."""
        return []

    @property
    def _is_opaque(self) -> bool:
        """Whether it may have sharp features that `_edges` does not list."""
        return False


SpectrumLike: TypeAlias = NoiseSpectrum | Callable[[Array], ArrayLike]


def as_spectrum(S: SpectrumLike, name: str) -> NoiseSpectrum:
    """`S` with its concrete parameters on the host, or a `ValueError` that calls it `name`."""
    if isinstance(S, NoiseSpectrum):
        return fresh(jax.tree.map(fetched, S))
    if isinstance(S, eqx.Module | type) or not callable(S):
        raise ValueError(
            f"`{name}` must be a spectrum such as `qd.noise.White(1e-3)`, or a function of the "
            f"frequency, got {type(S).__name__}"
        )
    return Spectrum(S)


def density(S: NoiseSpectrum, omega: Numbers) -> Numbers:
    """S(ω) for ω ≥ 0."""
    return as_spectrum(S, "S")._density(omega)


def edges_of(S: NoiseSpectrum) -> list[Numbers]:
    """Vectors of the frequencies at which a quadrature of S must break its panels."""
    return S._edges()


def is_opaque(S: NoiseSpectrum) -> bool:
    """Whether a quadrature of S must search for its sharp features."""
    return S._is_opaque


def as_real(x: Numbers) -> Array:
    """As a JAX array in the working precision, with no compiling."""
    x = x.astype(real_dtype())
    return x if isinstance(x, Array) else jax.device_put(x)


def _parameter(x: ArrayLike, name: str, *, may_be_zero: bool = False) -> Numbers:
    x = as_numbers(x, name, real=True, ndim=0)
    if not is_traced(x) and not (np.isfinite(x) and (x >= 0 if may_be_zero else x > 0)):
        allowed = "at least 0" if may_be_zero else "positive"
        raise ValueError(f"`{name}` must be finite and {allowed}, got {x}")
    return x


def _nan_unless(valid: Numbers, values: Numbers) -> Numbers:
    # A product, unlike a selection, makes the derivatives NaN too.
    return values * namespace(valid).where(valid, 1.0, np.nan)


class White(NoiseSpectrum):
    """S(ω) = `level`, so that ⟨δ(t)δ(0)⟩ is `level` times Dirac's delta.

    Under H = δ(t)Z/2 a coherence decays at the rate `level` / 2.

    Examples:
        >>> S = qd.noise.White(0.2) + 3 * qd.noise.White(0.1)  # independent noises add their powers
        >>> print(S([0.0, 50.0]).round(3))
        [0.5 0.5]
    """

    level: Numbers

    def __init__(self, level: ArrayLike) -> None:
        self.level = _parameter(level, "level", may_be_zero=True)

    def _density(self, omega: Numbers) -> Numbers:
        return _nan_unless(self.level >= 0, self.level * np.ones(omega.shape))


class OrnsteinUhlenbeck(NoiseSpectrum):
    """S(ω) = 2σ²τ / (1 + ω²τ²), so that ⟨δ(t)δ(0)⟩ = σ² exp(−|t|/τ).

    Args:
        sigma: The standard deviation σ of the noise.
        correlation_time: τ. One far beyond the duration gives quasi-static noise.

    Examples:
        >>> S = qd.noise.OrnsteinUhlenbeck(sigma=2.0, correlation_time=0.5)
        >>> print(S([0.0, 2.0]).round(3))  # it has halved at ω = 1/τ
        [4. 2.]
    """

    sigma: Numbers
    correlation_time: Numbers

    def __init__(self, sigma: ArrayLike, correlation_time: ArrayLike) -> None:
        self.sigma = _parameter(sigma, "sigma", may_be_zero=True)
        self.correlation_time = _parameter(correlation_time, "correlation_time")

    def _density(self, omega: Numbers) -> Numbers:
        sigma, tau = self.sigma, self.correlation_time
        # (ωτ)² may overflow in single precision.
        amplitude = sigma / namespace(self, omega).hypot(1.0, omega * tau)
        return _nan_unless((sigma >= 0) & (tau > 0), 2 * tau * amplitude**2)


class OneOverF(NoiseSpectrum):
    """S(ω) = `strength` / |ω|^`exponent` for `low` ≤ |ω| ≤ `high`, and zero elsewhere.

    With the exponent 1 the variance is `strength` · ln(`high` / `low`) / π.

    Examples:
        >>> S = qd.noise.OneOverF(1.0, low=0.1, high=10.0)
        >>> print(S([-2.0, 0.0, 2.0, 20.0]).round(3))
        [0.5 0.  0.5 0. ]
    """

    strength: Numbers
    low: Numbers
    high: Numbers
    exponent: Numbers

    def __init__(
        self, strength: ArrayLike, low: ArrayLike, high: ArrayLike, *, exponent: ArrayLike = 1.0
    ) -> None:
        self.strength = _parameter(strength, "strength", may_be_zero=True)
        self.low, self.high = _parameter(low, "low"), _parameter(high, "high")
        self.exponent = _parameter(exponent, "exponent", may_be_zero=True)
        if not is_traced((self.low, self.high)) and self.low >= self.high:
            raise ValueError(f"`low` must be below `high`, got {self.low} and {self.high}")

    def _density(self, omega: Numbers) -> Numbers:
        xp = namespace(self, omega)
        inside = (omega >= self.low) & (omega <= self.high)
        power = xp.exp(-self.exponent * xp.log(xp.where(inside, omega, self.high)))
        valid = (self.strength >= 0) & (self.low > 0) & (self.high > self.low)
        return _nan_unless(valid & all_finite(self), xp.where(inside, self.strength * power, 0.0))

    def _edges(self) -> list[Numbers]:
        return [self.low[None], self.high[None]]


class Table(NoiseSpectrum):
    """A measured spectrum: `values` of S at the rising frequencies `omegas`, and zero outside them.

    Args:
        omegas: Angular frequencies, none negative.
        values: The two-sided S at each. That is half of a one-sided density per hertz.
        log: Whether to join the points by power laws, which are straight on a log–log plot. That
            needs positive entries. Otherwise they are joined by straight lines.

    Examples:
        >>> S = qd.noise.Table([1.0, 100.0], [1.0, 0.01])  # 1/ω in between
        >>> print(S([10.0, 200.0]).round(3))
        [0.1 0. ]
    """

    omegas: Numbers
    values: Numbers
    log: bool = eqx.field(static=True)

    def __init__(self, omegas: NumbersLike, values: NumbersLike, *, log: bool = True) -> None:
        self.omegas = as_numbers(omegas, "omegas", real=True, ndim=1)
        self.values = as_numbers(values, "values", real=True, ndim=1)
        self.log = bool(log)
        if len(self.omegas) != len(self.values) or len(self.omegas) < 2:
            raise ValueError(
                "`omegas` and `values` must have the same length, at least 2, "
                f"got {len(self.omegas)} and {len(self.values)}"
            )
        for name, entries in (("omegas", self.omegas), ("values", self.values)):
            if not is_traced(entries) and not self._are_allowed(entries):
                allowed = "positive, or with `log=False` at least 0" if log else "at least 0"
                raise ValueError(f"`{name}` must be finite and {allowed}")
        if not is_traced(self.omegas) and (np.diff(self.omegas) <= 0).any():
            raise ValueError("`omegas` must be strictly increasing")

    def _are_allowed(self, entries: Numbers) -> Numbers:
        return all_finite(entries) & (entries > 0 if self.log else entries >= 0).all()

    def _density(self, omega: Numbers) -> Numbers:
        xp, omegas, values = namespace(self, omega), self.omegas, self.values
        inside = (omega >= omegas[0]) & (omega <= omegas[-1])
        omega = xp.where(inside, omega, omegas[-1])
        if self.log:
            joined = xp.exp(xp.interp(xp.log(omega), xp.log(omegas), xp.log(values)))
        else:
            joined = xp.interp(omega, omegas, values)
        valid = self._are_allowed(omegas) & self._are_allowed(values)
        return _nan_unless(valid & (omegas[1:] > omegas[:-1]).all(), xp.where(inside, joined, 0.0))

    def _edges(self) -> list[Numbers]:
        return [self.omegas]


class Spectrum(NoiseSpectrum):
    """S(ω) = `f(|ω|, *args)`, for a function that acts element by element on an array.

    Jumps and narrow lines are searched for, but a line with no tails can be missed if it is far
    narrower than 1 / duration. Put `edges` around such a line.

    Args:
        f: The function, which JAX must be able to trace if anything is traced.
        *args: Its parameters, which can be swept and differentiated.
        edges: Frequencies at which the quadratures break. A jump must be listed here for a
            derivative to move it.

    Examples:
        >>> S = qd.noise.Spectrum(lambda omega, cutoff: jnp.exp(-omega / cutoff), 2.0)
        >>> print(S([-2.0, 2.0]).round(4))  # classical noise is even in ω
        [0.3679 0.3679]
    """

    f: Callable[..., ArrayLike] = eqx.field(static=True)
    args: tuple[Numbers, ...]
    edges: Numbers

    def __init__(
        self, f: Callable[..., ArrayLike], *args: NumbersLike, edges: NumbersLike = ()
    ) -> None:
        if not callable(f):
            raise ValueError(f"`f` must be a function of the frequency, got {type(f).__name__}")
        self.f, self.args = f, tuple(as_numbers(arg, "args") for arg in args)
        self.edges = as_numbers(edges, "edges", real=True, ndim=1)
        if not is_traced(self.edges) and not (self.edges >= 0).all():
            raise ValueError(f"`edges` must be frequencies of at least 0, got {self.edges}")

    def _density(self, omega: Numbers) -> Numbers:
        # A function of concrete numbers stays concrete inside `jit`, even if it calls `jax.numpy`.
        with jax.ensure_compile_time_eval():
            values = self.f(omega.ravel(), *self.args)
        values = as_numbers(values, "f(omega)", real=True)
        if values.shape not in ((), (omega.size,)):
            raise ValueError(
                f"`f` must give one value for each of {omega.size} frequencies, "
                f"got shape {values.shape}"
            )
        values = (values * np.ones(omega.size)).reshape(omega.shape)
        return _nan_unless(values >= 0, values)

    def _edges(self) -> list[Numbers]:
        return [self.edges]

    @property
    def _is_opaque(self) -> bool:
        return True


class _Sum(NoiseSpectrum):
    parts: tuple[NoiseSpectrum, NoiseSpectrum]

    def __repr__(self) -> str:
        return f"({self.parts[0]} + {self.parts[1]})"

    def _density(self, omega: Numbers) -> Numbers:
        return self.parts[0]._density(omega) + self.parts[1]._density(omega)

    def _edges(self) -> list[Numbers]:
        return self.parts[0]._edges() + self.parts[1]._edges()

    @property
    def _is_opaque(self) -> bool:
        return any(part._is_opaque for part in self.parts)


class _Scaled(NoiseSpectrum):
    factor: Numbers
    spectrum: NoiseSpectrum

    def __repr__(self) -> str:
        return f"{brief(self.factor)} * {self.spectrum}"

    def _density(self, omega: Numbers) -> Numbers:
        return _nan_unless(self.factor >= 0, self.factor * self.spectrum._density(omega))

    def _edges(self) -> list[Numbers]:
        return self.spectrum._edges()

    @property
    def _is_opaque(self) -> bool:
        return self.spectrum._is_opaque
