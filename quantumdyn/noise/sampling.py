"""Signals drawn from a spectrum, as sums of modes with Gaussian amplitudes.

    δ(t) = Σ_k √v_k (a_k cos ω_k t + b_k sin ω_k t),  with standard normal a_k and b_k.

Its correlation is Σ_k v_k cos ω_k t, which is the quadrature of ∫₀^∞ S(ω) cos ωt dω / π in
`modes.py`. The frequencies are no harmonics of the duration, so the signal is not periodic, and
those far below 1 / duration carry the quasi-static noise.

The signal is held constant on slices of width h. Holding multiplies a mode by sinc(ωh/2), so each
is first divided by that. The held signal then has the spectrum S up to the bandwidth π/h.
"""

import math

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import Numbers, as_integer, is_traced, namespace, numpy_rules, without_derivatives
from ..bath_solvers.roots import nan_slope_if_lifted, root_of
from ..devices.resources import require_memory
from ..linalg.draws import normal_pairs
from ..signals import Piecewise
from ..signals.checks import positive
from ..signals.sampled import BandLimited
from .fourier import at_integers
from .modes import Modes, modes_above_band, modes_in_band
from .spectra import SpectrumLike, as_spectrum, density

_DEFAULT_SLICES = 1024
_NO_LIMIT = 1e30  # A solver would take an infinity for a bad parameter.
_LARGEST_UNCERTAINTY = 1e-4  # of the variance, which takes 1e8 samples to notice


def sample(
    S: SpectrumLike,
    key: Array,
    duration: ArrayLike,
    *,
    bandwidth: float | None = None,
    slices: int | None = None,
) -> Piecewise:
    """A Gaussian signal δ(t) with ⟨δ(t)δ(0)⟩ = ∫ S(ω) exp(−iωt) dω / 2π, for one random key.

    It is constant on equal slices of [0, `duration`), and zero outside. Its spectrum is S from zero
    frequency up to the bandwidth π · `slices` / `duration`. That must exceed the frequencies of
    the transitions which the noise drives.

    Args:
        S: The spectrum, or a function of the frequency.
        key: A JAX random key. Independent noises need different keys.
        duration: How long the signal lasts.
        bandwidth: The angular frequency up to which S is kept. It needs a concrete `duration`.
        slices: Their number, in place of `bandwidth`. The default is 1024.

    Returns:
        A real `Piecewise` signal, with `(slices,)` `values`.

    Examples:
        >>> delta = qd.noise.sample(qd.noise.OrnsteinUhlenbeck(1.0, 1.0), jax.random.key(0), 2.0)
        >>> print(qd.sesolve(delta * qd.sigmaz() / 2, qd.basis(2, 0), [0, 2]).ok)
        True
    """
    S, duration = as_spectrum(S, "S"), positive(duration, "duration")
    if not is_traced(duration) and not np.isfinite(duration):
        raise ValueError(f"`duration` must be finite, got {duration}")
    count = _slice_count(duration, bandwidth, slices)
    require_memory({f"{count} slices of noise. Lower the bandwidth": 250 * count})
    with numpy_rules():
        modes = modes_in_band(S, duration, count, "S")
        valid = _is_resolved(modes) & (duration > 0)
        beyond = None
        if bandwidth is None and slices is None:
            _, beyond = modes_above_band(
                without_derivatives(S), without_derivatives(duration), count, "S"
            ).extremes
            valid &= _falls_beyond_band(beyond, duration, count, modes)

        variances, angles = modes.variances, modes.omegas * (duration / count)
        amplitudes = root_of(variances)
        if is_traced(variances):
            absent = (modes.densities == 0) & (modes.weights > 0)
            amplitudes += nan_slope_if_lifted(lambda w: density(S, w), modes.omegas, absent)
        amplitudes = amplitudes / namespace(angles).sinc(angles / (2 * np.pi))
        normals = _normal(key, 2 * angles.size).reshape(*angles.shape, 2)
        values = at_integers(
            angles, amplitudes * normals[..., 0], amplitudes * normals[..., 1], count
        )
        values = values * namespace(valid).where(valid, 1.0, np.nan)
        edges = duration * (np.arange(count + 1) / count)
        if beyond is None:
            return Piecewise(edges, values)
        # A spectrum that ends within the band lacks nothing, at any frequency.
        band = np.pi * count / without_derivatives(duration)
        return BandLimited(
            edges, values, namespace(beyond, band).where(beyond > 0, band, _NO_LIMIT)
        )


def _normal(key: Array, count: int) -> Numbers:
    """An even number of standard normal numbers, on the host unless the key is traced."""
    pairs = normal_pairs(key, (count // 2,))
    return namespace(pairs).stack(pairs, 1).ravel()


def _slice_count(duration: Numbers, bandwidth: float | None, slices: int | None) -> int:
    if bandwidth is None:
        return _DEFAULT_SLICES if slices is None else as_integer(slices, "slices", least=1)
    if slices is not None:
        raise ValueError("give `bandwidth` or `slices`, not both")
    if is_traced((duration, bandwidth)):
        raise ValueError(
            "`bandwidth` fixes the number of slices, so it and `duration` must be concrete. Give "
            "`slices` instead: the bandwidth is π · slices / duration"
        )
    if not np.isfinite(bandwidth := positive(bandwidth, "bandwidth")):
        raise ValueError(f"`bandwidth` must be finite, got {bandwidth}")
    return math.ceil(bandwidth * duration / np.pi)


def _is_resolved(modes: Modes) -> Numbers:
    """Whether the modes add up to the variance in the band. If concrete, they must."""
    resolved = modes.uncertainties.sum() <= _LARGEST_UNCERTAINTY * modes.variances.sum()
    if not is_traced(resolved) and not resolved:
        raise ValueError(
            f"`S` cannot be integrated near the frequency "
            f"{modes.omegas[modes.uncertainties.argmax()].mean():.3g}. If it diverges at zero, cut "
            "it off above 1e-15 / duration. If it has many jumps or narrow lines, list them in the "
            "`edges` of a `qd.noise.Spectrum`"
        )
    return resolved


def _falls_beyond_band(beyond: Numbers, duration: Numbers, slices: int, modes: Modes) -> Numbers:
    """Whether the default band leaves out only a tail, and no peak. If concrete, it must.

    `beyond` is the largest density above the band.
    """
    duration, modes = without_derivatives((duration, modes))
    bandwidth = np.pi * slices / duration
    within = namespace(modes).where(modes.omegas > bandwidth / 2, modes.densities, 0.0)
    falls = beyond <= 2 * (within * (modes.weights > 0)).max()
    if not is_traced(falls) and not falls:
        raise ValueError(
            f"`S` rises beyond the default bandwidth, {bandwidth:.3g} for this duration. Give a "
            "`bandwidth` above the frequencies to which the system responds"
        )
    return falls
