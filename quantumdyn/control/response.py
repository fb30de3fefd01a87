"""What the line between a waveform generator and the device does to a pulse."""

import warnings
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import as_integer, as_numbers
from .._reprs import call
from .parameters import Fixed


class Response(eqx.Module):
    """A measured frequency response G(ω), which turns each control's exp(iωt) into G(ω) exp(iωt).

    Args:
        omegas: Angular frequencies, from zero or more upward.
        gains: The complex gain at each. A delay τ is exp(-iωτ), as network analysers have it.
            Magnitude and phase are interpolated, the phase is continued down to zero frequency,
            and the last gain holds past the last one.
        settle: Slices to add after the pulse, for the response to die away in.

    Examples:
        >>> omegas = np.linspace(0, 4, 9)
        >>> cable = qd.control.Response(omegas, 0.5 * np.exp(-1j * omegas), settle=1)  # τ = 1
        >>> pulse = qd.control.Pulse(qd.control.Slices([1.0, 2.0]), 2.0, response=cable)
        >>> print(abs(pulse.values[:, 0]).round(3))
        [0.  0.5 1. ]
    """

    _curve: Fixed
    settle: int = eqx.field(static=True)

    def __init__(self, omegas: Any, gains: Any, *, settle: int = 0) -> None:
        omegas, gains = as_numbers(omegas, "omegas", real=True, ndim=1), as_numbers(gains, "gains")
        if gains.shape != omegas.shape or len(omegas) < 2 or not np.isfinite(gains).all():
            raise ValueError(
                "`gains` must hold a finite value for each of two or more `omegas`, "
                f"got shapes {gains.shape} and {omegas.shape}"
            )
        if not (omegas[0] >= 0 and (np.diff(omegas) > 0).all()):
            raise ValueError("`omegas` must be strictly increasing, from zero or more")
        sizes, phases = np.abs(gains), np.unwrap(np.angle(gains))
        if omegas[0] > 0:
            # A real filter's phase at zero frequency is a multiple of π.
            at_zero = phases[0] - omegas[0] * (phases[1] - phases[0]) / (omegas[1] - omegas[0])
            omegas, sizes = np.append(0, omegas), np.append(sizes[0], sizes)
            phases = np.append(np.pi * np.round(at_zero / np.pi), phases)
        self._curve = Fixed((omegas, sizes, phases))
        self.settle = as_integer(settle, "settle")

    def __repr__(self) -> str:
        return call("Response", omegas=self._curve.value[0], settle=self.settle)

    def _warn_if_cut_off(self, width: float) -> None:
        omegas, sizes, phases = map(np.asarray, self._curve.value)
        weights = sizes[1:] * sizes[:-1]
        delay = -(weights * np.diff(phases)).sum() / max((weights * np.diff(omegas)).sum(), 1e-300)
        if delay > (self.settle + 1) * width:
            warnings.warn(
                f"the response delays the pulse by about {delay:.3g}, so its end is cut off. "
                f"Give it a `settle` of {int(delay / width) + 1} slices or more.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __call__(self, values: Array, width: Array) -> Array:
        """The output for `(slices, controls)` values on slices of this `width`."""
        length = len(values) + self.settle
        padded = 4 * length  # so that the tail does not wrap around into the start
        omegas, *curves = self._curve.value
        at = 2 * np.pi * np.fft.rfftfreq(padded) / (width * omegas[-1])
        size, phase = (jnp.interp(at, omegas / omegas[-1], curve) for curve in curves)
        spectrum = jnp.fft.rfft(values, padded, axis=0) * (size * jnp.exp(1j * phase))[:, None]
        return jnp.fft.irfft(spectrum, padded, axis=0)[:length]
