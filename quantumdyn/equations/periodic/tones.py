"""The period of signals that are made of tones alone: the least T with every ωT a multiple of 2π.

The motion under such signals does not depend on which period is used, or on whether one is.
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from ..._arrays import Numbers, namespace, without_derivatives
from ..._precision import roundoff
from ...signals.applied import Applied, Stepped
from ...signals.base import Combination, Constant, Mapped, Product, Shifted, Signal, Sum
from ...signals.shapes import Cosine, Phasor

# Frequencies count as harmonics within this many roundings, as 0.1 and 0.3 do. Forming ωt in
# floating point moves a phase as much. Any further apart, they drift, and have no period.
_ROUNDINGS = 4
# The most cycles of the slowest tone in a period.
_MOST_CYCLES = 1000


def frequencies_of(signals: Iterable[Signal]) -> list[Numbers] | None:
    """Those of all their tones, or None if they hold anything else that changes."""
    found = []
    # By exact type, since a user's subclass need not have the formula.
    for signal in signals:
        if type(signal) in (Cosine, Phasor):
            assert isinstance(signal, Cosine | Phasor)
            found.append(signal.omega)
        elif type(signal) in (Sum, Product, Mapped, Shifted, Applied, Stepped):
            assert isinstance(signal, Combination)
            if (inner := frequencies_of(signal.operands)) is None:
                return None
            found += inner
        elif type(signal) is not Constant:
            return None
    return list({id(omega): omega for omega in found}.values())


def common_period(frequencies: Sequence[Numbers]) -> float | None:
    """That of concrete frequencies, or None if they have none or are all zero."""
    speeds = sorted({abs(float(omega)) for omega in frequencies} - {0.0})
    if not speeds or not math.isfinite(sum(speeds) / speeds[0] + 1 / speeds[0]):
        return None
    cycles = 1
    for speed in speeds[1:]:
        exact = Fraction(speed) / Fraction(speeds[0])
        ratio = exact.limit_denominator(_MOST_CYCLES)
        cycles = math.lcm(cycles, ratio.denominator)
        if cycles > _MOST_CYCLES or abs(ratio / exact - 1) > _ROUNDINGS * 2.0**-53:
            return None
    return 2 * math.pi * cycles / speeds[0]


def nearest_period(frequencies: Sequence[Numbers], period: Numbers) -> tuple[Numbers, Numbers]:
    """The fastest tone's own period that is nearest to `period`, and whether all tones have it.

    It moves with that tone's frequency and not with `period`, as the motion does.
    """
    xp = namespace(frequencies, period)
    speeds = xp.abs(xp.stack(frequencies))
    turns = xp.round(without_derivatives(speeds * period) / (2 * np.pi))
    fastest = xp.argmax(speeds)
    has_one = turns[fastest] > 0
    own = 2 * np.pi * turns[fastest] / xp.where(has_one, speeds[fastest], 1)
    period = xp.where(has_one, own, period)
    angles = without_derivatives(speeds * period)
    fits = xp.abs(angles - 2 * np.pi * turns) <= 2 * _ROUNDINGS * roundoff() * angles
    return period, has_one & fits.all()
