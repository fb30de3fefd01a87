"""Whether a signal is known never to be negative, by interval arithmetic on its formula."""

import functools
import math

from .._arrays import is_traced
from .base import Constant, Product, Shifted, Signal, Sum
from .sampled import Linear, Piecewise
from .shapes import Chirp, Cosine, FlatTop, Gaussian, Sech

_Range = tuple[float, float]
_UNKNOWN = (-math.inf, math.inf)


def is_never_negative(signal: Signal) -> bool:
    """False means that it may or may not be, as with a `Function` or a traced amplitude."""
    return signal.is_real and value_range(signal)[0] >= 0


def value_range(signal: Signal) -> _Range:
    """Bounds on its values at all times."""
    # A user's subclass of a named signal need not have its formula.
    if not signal.is_real or not type(signal).__module__.startswith("quantumdyn."):
        return _UNKNOWN
    match signal:
        case Sum():
            lows, highs = zip(*map(value_range, signal.operands), strict=True)
            return sum(lows), sum(highs)
        case Product():
            return _range_of_product(signal.operands)
        case Shifted():
            return value_range(signal.operands[0])
        case Constant() if not is_traced(signal.value):
            return float(signal.value), float(signal.value)
        case Cosine() | Chirp() if not is_traced(signal.amplitude):
            return -abs(float(signal.amplitude)), abs(float(signal.amplitude))
        case Gaussian() | Sech() | FlatTop() if not is_traced(signal.amplitude):
            return min(float(signal.amplitude), 0), max(float(signal.amplitude), 0)
        case Piecewise() | Linear() if not is_traced(signal.values):
            return float(signal.values.min(initial=0)), float(signal.values.max(initial=0))
    return _UNKNOWN


def _range_of_product(factors: tuple[Signal, ...]) -> _Range:
    def times(a: _Range, b: _Range) -> _Range:
        # An unknown value is still finite, so zero times it is zero.
        corners = [x * y if x and y else 0.0 for x in a for y in b]
        return min(corners), max(corners)

    ranges = []
    for factor in {id(x): x for x in factors}.values():
        count, own = sum(x is factor for x in factors), value_range(factor)
        square = (0.0, times(own, own)[1])
        ranges += [square] * (count // 2) + [own] * (count % 2)
    return functools.reduce(times, ranges)
