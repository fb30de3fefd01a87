"""The part of a potential that a grid's points miss or misrepresent.

A state on the grid should feel the potential's smooth part. Its samples also hold, as aliases, all
that varies from one point to the next. So the potential is sampled on a finer grid too, and both
sets of samples are smoothed alike. The difference δV shifts a state's energy by ⟨δV⟩, which the
watch integrates over time.

The smoothing is a B-spline of order 8. It leaves no difference for a polynomial of lower degree,
and it is short, so a high wall is felt only a few points away.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from jax import lax

from .._arrays import Numbers, is_traced, namespace
from .._precision import roundoff
from .layout import Axis, Grid

_ORDER = 8
# Each axis in turn is refined by a factor within these bounds, to about this many points in all.
_LEAST_REFINEMENT, _MOST_REFINEMENT, _FINE_POINTS = 2, 32, 1 << 18
_LARGEST_VALUE = 1e30


def aliased_part(grid: Grid, sample: Callable[[Grid], Numbers]) -> Numbers | None:
    """δV for each element of a ket, given the `(m, m, *points)` values on any grid.

    It is None if the function works only on its own grid, as one that holds a table may.
    """
    factor = min(max(_FINE_POINTS // grid._layout.points, _LEAST_REFINEMENT), _MOST_REFINEMENT)
    total: Numbers = 0
    for i, axis in enumerate(grid._axes):
        try:
            fine = sample(grid._refined(axis, factor))
        except (ValueError, TypeError, IndexError):
            return None
        fine = lax.stop_gradient(fine) if is_traced(fine) else fine
        xp = namespace(fine)
        # One real number for each surface and point tells the size. Uneven weights keep the parts
        # from cancelling.
        rows = xp.stack([fine[:, j] / math.sqrt(1 + j) for j in range(len(fine))]).sum(0)
        rows = xp.nan_to_num(rows.real + 0.618 * rows.imag, posinf=0, neginf=0)
        rows = xp.clip(rows, -_LARGEST_VALUE, _LARGEST_VALUE)
        along = _difference(xp.moveaxis(rows, 1 + i, 0), axis, factor)
        total = total + xp.moveaxis(along, 0, 1 + i)
    return grid._flat(total if len(fine) > 1 else total[0])


def _difference(fine: Numbers, axis: Axis, factor: int) -> Numbers:
    """Along the first axis, the smoothed fine samples less the smoothed samples of the grid."""
    xp, half = namespace(fine), _ORDER // 2
    cells = xp.moveaxis(fine.reshape(axis.points, factor, *fine.shape[1:]), 1, -1)
    weights = _weights(factor).astype(fine.dtype).reshape(_ORDER, *[1] * fine.ndim, factor)
    taps = zip(range(-half, half), weights, strict=True)
    difference = sum(xp.roll((cells * weight).sum(-1), -tap, 0) for tap, weight in taps)
    # Less than this is the rounding of the samples.
    kept = xp.abs(difference) > 32 * roundoff() * xp.abs(cells).max(-1)
    if not axis.periodic:
        inner = (half <= np.arange(axis.points)) & (np.arange(axis.points) < axis.points - half)
        kept &= inner.reshape(-1, *[1] * (fine.ndim - 1))
    return xp.where(kept, difference, 0)


@functools.cache
def _weights(factor: int) -> np.ndarray:
    """`(taps, factor)`: those of the fine samples in each of the cells around a point."""
    half = _ORDER // 2
    distance = np.abs(np.arange(-half, half)[:, None] + np.arange(factor) / factor)
    spline = sum(
        (-1) ** k * math.comb(_ORDER, k) * np.maximum(half - k - distance, 0) ** (_ORDER - 1)
        for k in range(half)
    )
    return spline / math.factorial(_ORDER - 1) * (1 / factor - (np.arange(factor) == 0))
