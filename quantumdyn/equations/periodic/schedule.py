"""Save times as whole periods and what is left over: t = kT + r, with 0 ≤ r ≤ T."""

import equinox as eqx
import numpy as np

from ..._arrays import Numbers, is_traced, namespace, without_derivatives
from ..._pytree import Pytree

# The binary digits of a count of periods that is not known in advance. Rounding spoils any more.
MOST_BITS = 32
# Where the watch looks at each period's states, as shares of the period. They are uneven, so that
# no harmonic is always seen at one phase.
_LOOKS_IN_A_PERIOD = np.sort(np.arange(1, 9) * (np.sqrt(5) - 1) / 2 % 1)


def split_times(times: Numbers, period: Numbers) -> tuple[Numbers, Numbers]:
    """k, as floating-point numbers, and r, which has the derivatives."""
    xp = namespace(times, period)
    with np.errstate(invalid="ignore"):  # The solve reports times that are not finite.
        whole, rest = xp.divmod(*without_derivatives((times, period)))
    if xp is np:
        return whole, rest
    moving = times - whole * period
    return whole, rest + (moving - without_derivatives(moving))


def _alike(rest: np.ndarray, times: np.ndarray, period: Numbers, *, is_smooth: bool) -> np.ndarray:
    """Times a whole number of periods apart differ in r by their rounding. They are to share a map.

    Under tones, the error of the periods covers such a shift. A pulse may be too sharp for that, so
    there only a time within its own rounding of a whole period is taken for that period.
    """
    if is_smooth:
        grain = np.spacing(np.maximum(times[-1] - times[0], period))
        return np.minimum(np.round(rest / grain) * grain, period)
    grain = 2 * np.spacing(abs(times))
    return np.where(rest <= grain, 0, np.where(period - rest <= grain, period, rest))


class Schedule(Pytree):
    """A run as a *head* up to the first whole period, then whole periods, then each time's r."""

    period: Numbers
    # For each time, the whole periods after the head. It is -1 for a time inside the head.
    counts: Numbers
    head: Numbers | None  # its times within the period: one for each save time, and its end
    head_number: Numbers  # the k of the head, or -1 if the run starts at t = 0 with none
    saves: Numbers  # the sorted times from 0 to T at which the map is needed
    places: Numbers  # for each time, its place among `saves`
    looks: Numbers  # those of the watch
    # How many periods' errors add up. A rounded T also moves the start, by its distance from 0.
    periods: Numbers
    bits: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, times: Numbers, period: Numbers, *, from_zero: bool, of_tones: bool, is_watched: bool
    ) -> "Schedule":
        """`from_zero` says that the first time is known to be 0, and `of_tones` that T is 2πm/ω."""
        xp = namespace(times, period)
        whole, rest = split_times(times, period)
        number, head = xp.zeros_like(whole[0]) - 1, None
        if not from_zero:
            number = whole[0]
            end = xp.where(whole[-1] > number, period, rest[-1])
            head = xp.append(xp.where(whole == number, rest, end), end)
        counts = whole - (number + 1)
        if xp is np:
            rest = _alike(rest, times, period, is_smooth=of_tones)
        looks = period * _LOOKS_IN_A_PERIOD[: len(_LOOKS_IN_A_PERIOD) * is_watched]
        wanted = xp.concatenate([xp.zeros_like(period)[None], rest, looks, period[None]])
        if xp is np:
            saves, places = np.unique(wanted, return_inverse=True)
        else:
            order = xp.argsort(wanted, stable=True)
            saves, places = wanted[order], xp.argsort(order)
        periods = counts[-1] + 3 + (2 * abs(number + 1) if of_tones else 0)
        bits = MOST_BITS if is_traced(counts) else max(int(counts[-1]), 1).bit_length()
        at_times, at_looks = places[1 : len(times) + 1], places[len(times) + 1 : -1]
        return cls(period, counts, head, number, saves, at_times, at_looks, periods, bits)
