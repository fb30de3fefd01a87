"""Signals given by a formula."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, as_numbers, is_traced, namespace, without_derivatives
from .._precision import is_double, roundoff
from ..linalg.elementary import cos_and_sin, decay, phase_factor, within_a_turn
from .base import Edges, Signal, Table, product
from .checks import positive, real_scalar, require_resolved


def _amplitude(x: Any) -> Numbers:
    return as_numbers(x, "amplitude", ndim=0)


def _pulse_scale(distance: Array, scale: Numbers, reach: Numbers) -> Array:
    """`scale` within `reach` of a pulse's centre; further out, a stride that stops there."""
    return jnp.maximum(scale, (jnp.abs(distance) - reach) / 4)


class Gaussian(Signal):
    """amplitude · exp(-(t - center)² / 2 sigma²).

    Its area is √(2π) · amplitude · sigma.

    Examples:
        >>> pulse = qd.signals.Gaussian((np.pi / 2) ** 0.5, center=8.0, sigma=1.0)  # of area π
        >>> print(f"{abs(qd.sesolve(pulse * qd.sigmax() / 2, [1, 0], [0, 16]).final[1]):.6f}")
        1.000000
    """

    amplitude: Numbers
    center: Numbers
    sigma: Numbers

    def __init__(self, amplitude: Any, center: Any, sigma: Any) -> None:
        self.amplitude = _amplitude(amplitude)
        self.center = real_scalar(center, "center")
        self.sigma = positive(sigma, "sigma")

    def _sigmas(self, t: Array, dt: Array) -> Array:
        return ((t - self.center) + dt) * (1 / self.sigma)

    def value_at(self, t: Array, dt: Array) -> Array:
        x = self._sigmas(t, dt)
        return product(self.amplitude, decay(0.5 * x * x))

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return _pulse_scale(t - self.center, 0.45 * self.sigma, 8 * self.sigma)

    def is_valid(self) -> Numbers:
        return without_derivatives(self.sigma) > 0


class DRAG(Gaussian):
    """g(t) + i · beta · dg/dt, where g is `Gaussian(amplitude, center, sigma)`.

    It is complex, so drive with `qd.plus_hc(pulse * a.dag() / 2)`. For an anharmonicity α, to first
    order, beta = -1/α cancels the leakage and beta = -1/(2α) the phase error.

    Examples:
        >>> pulse = qd.signals.DRAG(1.0, center=0.0, sigma=1.0, beta=0.5)
        >>> print(f"{pulse(1.0):.4f}")  # one sigma after the peak, dg/dt = -g
        0.6065-0.3033j
    """

    beta: Numbers

    def __init__(self, amplitude: Any, center: Any, sigma: Any, beta: Any) -> None:
        super().__init__(amplitude, center, sigma)
        self.beta = real_scalar(beta, "beta")

    def value_at(self, t: Array, dt: Array) -> Array:
        slope = -self._sigmas(t, dt) * (self.beta / self.sigma)
        return product(super().value_at(t, dt), lax.complex(jnp.ones_like(slope), slope))

    @property
    def is_real(self) -> bool:
        return False


class Sech(Signal):
    """amplitude / cosh((t - center) / width).

    Its area is π · amplitude · width.

    Examples:
        >>> H = (0.5 * qd.sigmaz() + qd.signals.Sech(2.0, 0.0, 1.0) * qd.sigmax()) / 2
        >>> final = qd.sesolve(H, [1, 0], [-20, 20]).final
        >>> print(f"{abs(final[0]):.6f}")  # with an area of 2π it returns at any detuning
        1.000000
    """

    amplitude: Numbers
    center: Numbers
    width: Numbers

    def __init__(self, amplitude: Any, center: Any, width: Any) -> None:
        self.amplitude = _amplitude(amplitude)
        self.center = real_scalar(center, "center")
        self.width = positive(width, "width")

    def value_at(self, t: Array, dt: Array) -> Array:
        x = ((t - self.center) + dt) * (1 / self.width)
        tail = decay(jnp.where(x < 0, -x, x))
        return product(self.amplitude, 2 * tail / (1 + tail * tail))

    def time_scale(self, t: Array, span: Array) -> Numbers:
        distance = t - self.center
        # The nearest pole sets the scale, until the tail is a plain exponential.
        widths = jnp.clip(jnp.abs(distance) / (7 * self.width), 0.3, 1.0)
        return _pulse_scale(distance, widths * self.width, 36 * self.width)

    def is_valid(self) -> Numbers:
        return without_derivatives(self.width) > 0


class Tone(Signal):
    """A signal of one frequency."""

    amplitude: Numbers
    omega: Numbers
    phase: Numbers = 0.0

    def __init__(self, amplitude: Any, omega: Any, phase: Any = 0.0) -> None:
        self.amplitude = _amplitude(amplitude)
        self.omega = real_scalar(omega, "omega")
        self.phase = real_scalar(phase, "phase")

    def _angle(self, t: Array, dt: Array) -> Array:
        if is_double():
            return self.omega * (t + dt) + self.phase
        # Added to a large angle, `dt` would round, and no polynomial fits that noise.
        return within_a_turn(self.omega * t + self.phase) + self.omega * dt

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return 1 / jnp.abs(self.omega)

    def clock_offset(self, span: Array) -> Numbers:
        return jnp.abs(self.phase) * jnp.minimum(1 / jnp.abs(self.omega), span)

    @property
    def rounds_time(self) -> bool:
        return True


class Cosine(Tone):
    """amplitude · cos(omega · t + phase).

    Examples:
        >>> tone = qd.signals.Cosine(2.0, omega=2 * np.pi)  # `omega` is angular, so the period is 1
        >>> print(tone([0.0, 0.5, 1.0]).round(3))
        [ 2. -2.  2.]
    """

    def value_at(self, t: Array, dt: Array) -> Array:
        return product(self.amplitude, cos_and_sin(self._angle(t, dt))[0])


class Phasor(Tone):
    """amplitude · exp(i(omega · t + phase)).

    Examples:
        >>> print(f"{qd.signals.Phasor(1.0, omega=2.0)(0.5):.4f}")  # exp(+i)
        0.5403+0.8415j
    """

    def value_at(self, t: Array, dt: Array) -> Array:
        return product(self.amplitude, phase_factor(self._angle(t, dt)))

    @property
    def is_real(self) -> bool:
        return False


class Chirp(Tone):
    """amplitude · cos(omega · t + rate · t²/2 + phase), of frequency omega + rate · t.

    Examples:
        >>> chirp = qd.signals.Chirp(1.0, omega=0.0, rate=2 * np.pi)  # cos πt²
        >>> print(chirp(np.sqrt([0, 1, 2, 3])).round(3))
        [ 1. -1.  1. -1.]
    """

    rate: Numbers = 0.0

    def __init__(self, amplitude: Any, omega: Any, rate: Any, phase: Any = 0.0) -> None:
        super().__init__(amplitude, omega, phase)
        self.rate = real_scalar(rate, "rate")

    def value_at(self, t: Array, dt: Array) -> Array:
        angle = self._angle(t, dt) + _swept_angle(self.rate, t, dt)
        return product(self.amplitude, cos_and_sin(angle)[0])

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return 1 / (jnp.abs(self.omega + self.rate * t) + 2.5 * jnp.sqrt(jnp.abs(self.rate)))


class Sweep(Signal):
    """exp(i · rate · t²/2), the envelope of a `Chirp` on the carrier of its first frequency."""

    rate: Numbers

    def value_at(self, t: Array, dt: Array) -> Array:
        return phase_factor(_swept_angle(self.rate, t, dt))

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return 1 / (jnp.abs(self.rate * t) + 2.5 * jnp.sqrt(jnp.abs(self.rate)))

    @property
    def is_real(self) -> bool:
        return False

    @property
    def rounds_time(self) -> bool:
        return True


def _swept_angle(rate: Numbers, t: Array, dt: Array) -> Array:
    return within_a_turn(0.5 * (rate * t) * t) + (rate * dt) * (t + 0.5 * dt)


class FlatTop(Signal):
    """`amplitude` from `start` to `stop`, with a sin² ramp of length `ramp` inside each end.

    It is zero outside, and its area is amplitude · (stop - start - ramp).

    Examples:
        >>> pulse = qd.signals.FlatTop(2.0, start=0.0, stop=10.0, ramp=2.0)
        >>> print(pulse([1.0, 5.0, 11.0]).round(3))
        [1. 2. 0.]
    """

    amplitude: Numbers
    start: Numbers
    stop: Numbers
    ramp: Numbers

    def __init__(self, amplitude: Any, start: Any, stop: Any, ramp: Any) -> None:
        self.amplitude = _amplitude(amplitude)
        self.start = real_scalar(start, "start")
        self.stop = real_scalar(stop, "stop")
        self.ramp = real_scalar(ramp, "ramp")
        if not is_traced((self.start, self.stop, self.ramp)):
            if not self.is_valid():
                raise ValueError(
                    "`ramp` must be from 0 to half of `stop - start`, "
                    f"got ramp={ramp}, start={start} and stop={stop}"
                )
            require_resolved(np.array([self.start, self.stop]), "start` and `stop")

    def is_valid(self) -> Numbers:
        start, stop, ramp = without_derivatives((self.start, self.stop, self.ramp))
        slack = 4 * roundoff() * (abs(start) + abs(stop))
        return (ramp >= 0) & (2 * ramp <= stop - start + slack)

    def edge_sets(self) -> list[Edges]:
        times = [self.start, self.start + self.ramp, self.stop - self.ramp, self.stop]
        return [Edges(namespace(times).stack(times))]

    def restricted(self, pieces: Iterator[Array]) -> Signal:
        piece = next(pieces)
        sharp = self.ramp == 0
        frequency = jnp.where(sharp, 0, np.pi / jnp.where(sharp, 1, self.ramp))
        ramping = piece % 2 == 1
        height = jnp.where(ramping, 0.5, (piece == 2).astype(frequency.dtype))
        foot = jnp.where(piece < 2, self.start, self.stop)
        return _Ramps(self.amplitude, Table((height, foot, jnp.where(ramping, frequency, 0))))


class _Ramps(Signal):
    amplitude: Numbers
    table: Table

    def value_at(self, t: Array, dt: Array) -> Array:
        height, foot, frequency = self.table.rows
        cosine = cos_and_sin(frequency * ((t - foot) + dt))[0]
        return product(self.amplitude, jnp.where(frequency > 0, height * (1 - cosine), height))

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return 1 / self.table.rows[2]
