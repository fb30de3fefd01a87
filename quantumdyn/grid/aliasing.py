"""The part of a potential that a grid's points miss or misrepresent.

A state on the grid should feel the potential's smooth part. Its samples also hold, as aliases, all
that varies from one point to the next. So the potential is sampled on a finer grid too, and both
sets of samples are smoothed alike. The difference δV shifts a state's energy by ⟨δV⟩, which the
watch integrates over time.

The smoothing is a B-spline of order 8. It leaves no difference for a polynomial of lower degree,
and it is short, so a high wall is felt only a few points away.

A function that holds a table of one value for each point cannot be called on a finer grid. It is
called on shifted copies of its own grid instead. At each point that holds the table's entry fixed,
so the table counts as the model, and only what the function does with the coordinates is checked.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, namespace
from .._precision import real_dtype, roundoff
from .layout import Axis, Grid

ORDER = 8
# Axes are refined by a factor within these bounds, to about this many points in all.
_LEAST_REFINEMENT, _MOST_REFINEMENT, _FINE_POINTS = 2, 32, 1 << 18
# Several are refined together only up to this many points.
_MOST_JOINT_POINTS = 1 << 23
_LARGEST_VALUE = 1e30
# A difference of fewer roundings of the samples than this is noise.
_ROUNDINGS = 32
# What a function raises when it is given points that it was not written for.
_REFUSALS = (ValueError, TypeError, LookupError, AssertionError)

# The `(m, m, *points)` values of a potential, from a grid and coordinates in its points' shape.
Sample = Callable[[Grid, list[Numbers]], Numbers]


def aliased_part(grid: Grid, sample: Sample) -> Numbers | None:
    """δV for each element of a ket. It is None if the function has no values between the points."""
    parts = [_along(grid, axes, factor, sample) for axes, factor in _refinements(grid)]
    if not (known := [part for part in parts if part is not None]):
        return None
    total = functools.reduce(operator.add, known)
    return grid._flat(total if len(total) > 1 else total[0])


def between_points(grid: Grid, sample: Sample) -> Array:
    """The sum of a traced potential over all the places that δV samples."""
    total = jnp.zeros((), real_dtype())
    for axes, factor in _refinements(grid):
        shifts = np.zeros((factor ** len(axes), len(grid._axes)))
        shifts[:, axes] = list(itertools.product(np.arange(factor) / factor, repeat=len(axes)))

        def shifted(shift: Array) -> Array:
            pairs = zip(grid._mesh(jnp, real_dtype()), grid._axes, shift, strict=True)
            return sample(grid, [x + axis.spacing * own for x, axis, own in pairs])

        # Shifted copies of the grid suit a function that holds a table too.
        with contextlib.suppress(*_REFUSALS):
            total += jax.vmap(shifted)(jnp.asarray(shifts, real_dtype())).real.sum()
    return total


def _refinements(grid: Grid) -> list[tuple[tuple[int, ...], int]]:
    """The sets of axes that are refined together, each with its factor.

    δV is a sum over all the sets. Those of several axes see what lies between the lines of points.
    """
    points, count, found = grid._layout.points, len(grid._axes), []
    for size in range(1, count + 1):
        factor = int((_FINE_POINTS / size**2 / points) ** (1 / size) + 1e-9)
        factor = min(max(factor, _LEAST_REFINEMENT), _MOST_REFINEMENT)
        if size == 1 or points * factor**size <= _MOST_JOINT_POINTS:
            found += [(axes, factor) for axes in itertools.combinations(range(count), size)]
    return found


def _along(grid: Grid, axes: tuple[int, ...], factor: int, sample: Sample) -> Numbers | None:
    """The `(m, *points)` δV from these axes, in the first way that the function allows."""
    fine = functools.reduce(lambda fine, i: fine._refined(grid._axes[i], factor), axes, grid)
    try:
        rows = _rows(sample(fine, fine._mesh()))
    except _REFUSALS:
        if len(axes) > 1:
            return None
    else:
        xp = namespace(rows)
        for i in axes:
            difference = _difference(xp.moveaxis(rows, 1 + i, 0), grid._axes[i], factor)
            rows = xp.moveaxis(difference, 0, 1 + i)
        return rows

    (i,) = axes
    axis = grid._axes[i]
    places = axis.coords + axis.spacing * _offsets(factor).reshape(-1, 1)
    if axis.periodic:
        places = axis.lo + (places - axis.lo) % (axis.hi - axis.lo)
    try:
        return _from_shifts(grid, i, factor, sample, places, axis.periodic)
    except LookupError:
        return None  # it looks its values up point by point
    except _REFUSALS:
        pass
    # An interpolant may refuse what lies beyond the first and the last point.
    try:
        return _from_shifts(grid, i, factor, sample, places.clip(*axis.coords[[0, -1]]), False)
    except _REFUSALS:
        return None


def _rows(values: Numbers) -> Numbers:
    """One real number for each surface and point, which tells the size of a matrix's row."""
    values = lax.stop_gradient(values) if is_traced(values) else values
    xp = namespace(values)
    # Uneven weights keep the parts from cancelling.
    rows = functools.reduce(
        operator.add, [values[:, j] / math.sqrt(1 + j) for j in range(len(values))]
    )
    rows = rows.real + 0.618 * rows.imag if rows.dtype.kind == "c" else rows
    return xp.where(xp.isfinite(rows), rows.clip(-_LARGEST_VALUE, _LARGEST_VALUE), 0)


def _from_shifts(
    grid: Grid, i: int, factor: int, sample: Sample, places: np.ndarray, with_ends: bool
) -> Numbers:
    """δV from calls with each row of `places` as the coordinates of axis `i`."""
    axis, mesh = grid._axes[i], grid._mesh()

    def at(line: Numbers) -> Numbers:
        moved = namespace(line).broadcast_to(grid._along(axis, line), grid._layout.shape)
        return _rows(sample(grid, [*mesh[:i], moved, *mesh[i + 1 :]]))

    own, samples = at(axis.coords), None
    xp = namespace(own)
    if xp is not np:
        # One call keeps a traced program short, unless the function needs concrete coordinates.
        with contextlib.suppress(jax.errors.JAXTypeError):
            samples = jax.vmap(at)(places.astype(own.dtype))
    if samples is None:
        samples = xp.stack([at(line) for line in places])
    weights = _weights(factor).astype(own.dtype).reshape(-1, *[1] * own.ndim)
    difference = (weights * (samples - own[None])).sum(0)
    kept = xp.abs(difference) > _ROUNDINGS * roundoff() * xp.abs(samples).max(0)
    if not with_ends:
        kept &= grid._along(axis, _is_inner(axis))[None]
    return xp.where(kept, difference, 0)


def _is_inner(axis: Axis) -> np.ndarray:
    """Whether the smoothing around each point stays on the axis."""
    points = np.arange(axis.points)
    return (points >= ORDER // 2) & (points < axis.points - ORDER // 2)


def _offsets(factor: int) -> np.ndarray:
    """`(taps, factor)`: where the fine samples lie around a point, in spacings."""
    return np.arange(-ORDER // 2, ORDER // 2)[:, None] + np.arange(factor) / factor


def _difference(fine: Numbers, axis: Axis, factor: int) -> Numbers:
    """Along the first axis, the smoothed fine samples less the smoothed samples of the grid."""
    xp, half = namespace(fine), ORDER // 2
    cells = xp.moveaxis(fine.reshape(axis.points, factor, *fine.shape[1:]), 1, -1)
    # One product gives what each cell adds to each of the points around it.
    weights = _weights(factor).astype(fine.dtype).T
    shares = cells @ weights if xp is np else xp.matmul(cells, weights, precision="highest")
    difference = sum(xp.roll(shares[..., half + tap], -tap, 0) for tap in range(-half, half))
    kept = xp.abs(difference) > _ROUNDINGS * roundoff() * xp.abs(cells).max(-1)
    if not axis.periodic:
        kept &= _is_inner(axis).reshape(-1, *[1] * (fine.ndim - 1))
    return xp.where(kept, difference, 0)


@functools.cache
def _weights(factor: int) -> np.ndarray:
    """`(taps, factor)`: those of the fine samples in each of the cells around a point."""
    half = ORDER // 2
    distance = np.abs(_offsets(factor))
    spline = sum(
        (-1) ** k * math.comb(ORDER, k) * np.maximum(half - k - distance, 0) ** (ORDER - 1)
        for k in range(half)
    )
    return spline / math.factorial(ORDER - 1) * (1 / factor - (np.arange(factor) == 0))
