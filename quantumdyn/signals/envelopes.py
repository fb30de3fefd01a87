"""How high, how long and how fast an envelope is, to check a rotating-wave approximation."""

import functools
from typing import NamedTuple

from .._arrays import Numbers, namespace
from .base import Constant, Mapped, Product, Shifted, Signal
from .shapes import DRAG, FlatTop, Gaussian, Sech, Sweep


class Factor(NamedTuple):
    """A signal that is no product, and the delays that it has been shifted by."""

    signal: Signal
    delays: tuple[Numbers, ...] = ()


def factorised(envelope: Signal) -> tuple[Numbers, list[Factor]]:
    """A constant and the factors of an envelope from `tones`. A conjugate counts as itself."""
    match envelope:
        case Constant():
            return envelope.value, []
        case Product():
            constants, factors = zip(*map(factorised, envelope.operands), strict=True)
            xp = namespace(constants)
            constant = xp.prod(xp.stack([xp.asarray(c, complex) for c in constants]))
            return constant, [factor for own in factors for factor in own]
        case Mapped():
            return factorised(envelope.operands[0])
        case Shifted():
            constant, inner = factorised(envelope.operands[0])
            return constant, [Factor(s, (*delays, envelope.delay)) for s, delays in inner]
    return 1.0, [Factor(envelope)]


class Extent(NamedTuple):
    """An envelope lies between `low` and `high`, and is negligible outside `start` to `stop`.

    A complex one has `high = -low`, its largest magnitude. `rate` is how fast it varies relative
    to its size: 1.27 times its frequency for a cosine, and 0.56 / sigma for a Gaussian.
    """

    low: Numbers
    high: Numbers
    start: Numbers
    stop: Numbers
    rate: Numbers

    def later_by(self, delay: Numbers) -> "Extent":
        return self._replace(start=self.start + delay, stop=self.stop + delay)

    def times(self, other: "Extent") -> "Extent":
        """That of the product of two envelopes."""
        xp = namespace(self, other)
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return Extent(
            functools.reduce(xp.minimum, corners),
            functools.reduce(xp.maximum, corners),
            xp.maximum(self.start, other.start),
            xp.minimum(self.stop, other.stop),
            self.rate + other.rate,
        )


def extent_by_formula(signal: Signal, ends: Numbers) -> Extent | None:
    """Between two times, if it is one of the shapes that have a formula."""
    xp = namespace(signal, ends)
    match signal:
        case Gaussian():
            reach, rate = 3 * signal.sigma, 0.56 / signal.sigma
            start, stop = signal.center - reach, signal.center + reach
        case Sech():
            reach, rate = 6 * signal.width, 0.5 / signal.width
            start, stop = signal.center - reach, signal.center + reach
        case FlatTop():
            start, stop = signal.start, signal.stop
            rate = 1 / xp.maximum(stop - start - signal.ramp, 1e-30)
        case Sweep():
            return Extent(-1.0, 1.0, ends[0], ends[1], xp.abs(signal.rate * ends).max())
        case _:
            return None
    if signal.is_real:
        low, high = xp.minimum(signal.amplitude, 0), xp.maximum(signal.amplitude, 0)
        return Extent(low, high, start, stop, rate)
    peak = xp.abs(signal.amplitude)
    if isinstance(signal, DRAG):
        peak = peak * xp.maximum(1, xp.abs(signal.beta) / signal.sigma)
    return Extent(-peak, peak, start, stop, rate)
