"""The least and the greatest value of a real signal over a span of time.

The span is cut into bins, and in each the signal is enclosed in a disc of the complex plane. Discs
add and multiply (circular interval arithmetic), so the named signals get true bounds from their
parameters alone. Any other signal is sampled, which could miss a narrow pulse.
"""

import functools
from typing import NamedTuple

import numpy as np

from .._arrays import Numbers, is_traced, namespace, without_derivatives
from ..signals import base, sampled, shapes
from ..signals.base import Signal

_BINS, _SAMPLES = 256, 4096
# The share by which the range of samples is widened, for a peak that lies between two of them.
_MARGIN = 0.03


class Disc(NamedTuple):
    centre: Numbers
    radius: Numbers
    is_sampled: bool = False

    def plus(self, other: "Disc") -> "Disc":
        is_sampled = self.is_sampled or other.is_sampled
        return Disc(self.centre + other.centre, self.radius + other.radius, is_sampled)

    def times(self, other: "Disc") -> "Disc":
        radius = abs(self.centre) * other.radius + self.radius * (abs(other.centre) + other.radius)
        return Disc(self.centre * other.centre, radius, self.is_sampled or other.is_sampled)


def signal_range(signal: Signal, start: Numbers, end: Numbers) -> Disc:
    """The middle of the range and half its length, with no derivatives."""
    signal, start, end = without_derivatives((signal, start, end))
    shares = np.linspace(0, 1, _BINS + 1)
    centre, radius, is_sampled = _discs(signal, start * (1 - shares) + end * shares)
    xp = namespace(centre, radius)
    low, high = xp.min(xp.real(centre) - radius), xp.max(xp.real(centre) + radius)
    return Disc((high + low) / 2, (high - low) / 2, is_sampled)


def _discs(signal: Signal, times: Numbers) -> Disc:
    """One for each bin between these times, or one for all."""
    xp = namespace(signal, times)
    match signal:
        case _ if not type(signal).__module__.startswith("quantumdyn."):
            pass  # A user's subclass of a named signal need not have its formula.
        case base.Constant():
            return Disc(signal.value, 0.0)
        case base.Sum() | base.Product():
            combine = Disc.plus if isinstance(signal, base.Sum) else Disc.times
            return functools.reduce(combine, (_discs(own, times) for own in signal.operands))
        case base.Shifted():
            return _discs(signal.operands[0], times - signal.delay)
        case base.Mapped():
            inner = _discs(signal.operands[0], times)
            part = getattr(xp, signal.part.__name__)
            return inner._replace(centre=part(inner.centre))
        case shapes.Tone():
            return Disc(0.0, abs(signal.amplitude))
        case shapes.Sweep():
            return Disc(0.0, 1.0)
        case shapes.Gaussian():
            near, far = _distances((times - signal.center) / signal.sigma)
            disc = _between(xp.exp(-(far**2) / 2), xp.exp(-(near**2) / 2), signal.amplitude)
            if not isinstance(signal, shapes.DRAG):
                return disc
            # x exp(-x²/2) < 0.86 exp(-x²/4)
            slope = 0.86 * abs(signal.amplitude * signal.beta / signal.sigma)
            return disc.plus(Disc(0.0, slope * xp.exp(-(near**2) / 4)))
        case shapes.Sech():
            near, far = (xp.exp(-x) for x in _distances((times - signal.center) / signal.width))
            return _between(2 * far / (1 + far**2), 2 * near / (1 + near**2), signal.amplitude)
        case shapes.FlatTop():
            is_on = (times[1:] > signal.start) & (times[:-1] < signal.stop)
            is_flat = _is_within(times, signal.start + signal.ramp, signal.stop - signal.ramp)
            return _between(1.0 * is_flat, 1.0 * is_on, signal.amplitude)
        case sampled.Piecewise():
            return _of_table(signal.values, signal.edges, times)
        case sampled.Linear():
            return _of_table(signal.values, signal.times, times)
        case sampled.Cubic():
            # A cubic lies within the hull of its Bézier points.
            c0, c1, c2, _ = signal._coefficients()
            points = xp.concatenate([signal.values, c0 + c1 / 3, c0 + (2 * c1 + c2) / 3])
            return _of_table(points, signal.times, times)
    return _of_samples(signal, times[0], times[-1])


def _distances(x: Numbers) -> tuple[Numbers, Numbers]:
    """The least and the greatest |x| in each bin."""
    xp = namespace(x)
    return xp.maximum(xp.maximum(x[:-1], -x[1:]), 0), xp.maximum(-x[:-1], x[1:])


def _between(low: Numbers, high: Numbers, amplitude: Numbers) -> Disc:
    return Disc(amplitude * (high + low) / 2, abs(amplitude) * (high - low) / 2)


def _is_within(times: Numbers, start: Numbers, end: Numbers) -> Numbers:
    return (times[:-1] >= start) & (times[1:] <= end)


def _around(values: Numbers) -> Disc:
    real, imag = values.real, values.imag
    centre = (real.max() + real.min() + 1j * (imag.max() + imag.min())) / 2
    return Disc(centre, abs(values - centre).max())


def _of_table(values: Numbers, edges: Numbers, times: Numbers) -> Disc:
    """A table's signal is zero outside its edges."""
    xp, is_inside = namespace(values, edges, times), _is_within(times, edges[0], edges[-1])
    inside, anywhere = _around(values), _around(xp.append(values, 0))
    return Disc(*(xp.where(is_inside, a, b) for a, b in zip(inside[:2], anywhere[:2], strict=True)))


def _of_samples(signal: Signal, start: Numbers, end: Numbers) -> Disc:
    """At even times, and between and beside the signal's edges."""
    # The golden ratio keeps the samples out of step with a carrier.
    shares = np.append(np.arange(_SAMPLES) * (np.sqrt(5) - 1) / 2 % 1, 1)
    times = [start * (1 - shares) + end * shares]
    for edges, *_ in signal.edge_sets():
        times += [edges[:-1] * (1 - x) + edges[1:] * x for x in np.linspace(0.001, 0.999, 17)]
    xp = namespace(times)
    values: Numbers = signal(xp.clip(xp.concatenate(times), start, end))
    values = values if is_traced(values) else np.asarray(values).astype(complex)
    # The solve reports a signal that is not finite.
    centre, radius, _ = _around(namespace(values).nan_to_num(values, posinf=0, neginf=0))
    return Disc(centre, (1 + _MARGIN) * radius, True)
