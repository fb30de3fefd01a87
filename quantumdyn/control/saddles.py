"""Leave a maximum or a saddle, where the gradient vanishes as it does at a minimum.

Symmetry leads there often: from a pulse that is zero, or whose Q is zero, no gradient ever points
away. Lanczos iteration on differences of gradients looks for a direction of negative curvature,
and a random direction stands in where the loss is flat to second order. The numbers are the same
in every run. Like a step of L-BFGS, this yields the points that it wants evaluated.
"""

from collections.abc import Generator

import numpy as np

from .._precision import default_tol, roundoff
from .lbfgs import Probes, Sample

_MOST_DIRECTIONS = 30
# In units of the parameters. Along the random direction it goes on, as far as a start from zero
# in SI units needs, but only while the loss stays flat or falls.
_LENGTHS, _FAR_LENGTHS = (0.01, 0.1, 0.3, 1.0), tuple(10.0 ** np.arange(1, 13))


def way_down(here: Sample, units: np.ndarray, least_gain: float) -> Probes:
    """Seek a direction of negative curvature by Lanczos' method, and search along it.

    Returns a point below both `here` and its tangent plane, or else `here`, as at a minimum.
    Numbers whose unit is zero stay as they are.
    """
    if not units.any():
        return here
    step = default_tol() ** 0.5
    random = _normalised(np.random.default_rng(0).normal(size=len(units)) * (units > 0))
    nearby = yield here.point + step * units * random
    # A number that the gradient ignores even there, as under `stop_gradient`, is not to be varied.
    matters = (units * nearby.gradient != 0) | (units * here.gradient != 0)
    if matters.any() and not matters[units > 0].all():
        units, random = units * matters, _normalised(random * matters)
        nearby = yield here.point + step * units * random
    curvatures, softest = yield from _curvatures(here, nearby, units, random, step)
    # The solver's error makes the loss rough, in proportion to how much it varies at all.
    roughness = 0.01 * default_tol() * np.abs(curvatures).max()
    least_gain = max(least_gain, roughness, 16 * roundoff() * abs(here.value))
    rays = [(random, _LENGTHS + _FAR_LENGTHS), (-random, _LENGTHS)]
    if curvatures[0] < 10 * step * np.abs(curvatures).max():
        rays = [(softest, _LENGTHS), (-softest, _LENGTHS), *rays]
    for direction, lengths in rays:
        there = yield from _along(here, units * direction, lengths, least_gain)
        if there is not here:
            return there
    return here


def _normalised(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _curvatures(
    here: Sample, nearby: Sample, units: np.ndarray, first: np.ndarray, step: float
) -> Generator[np.ndarray, Sample, tuple[np.ndarray, np.ndarray]]:
    """The Hessian's Ritz values, from the lowest up, and the direction of the lowest."""
    basis, products = first[None], np.empty((0, len(first)))
    curvatures, softest = np.zeros(1), first
    while nearby.finite:
        # Each is the Hessian times a row of the basis.
        products = np.vstack([products, units * (nearby.gradient - here.gradient) / step])
        small = basis @ products.T
        curvatures, vectors = np.linalg.eigh((small + small.T) / 2)
        softest, largest = vectors[:, 0] @ basis, np.abs(curvatures).max()
        new = products[-1]
        for _ in range(2):
            new = new - (basis @ new) @ basis
        is_whole = np.linalg.norm(new) <= 0.01 * step * largest or not new.any()
        has_enough = len(basis) == min(np.count_nonzero(units), _MOST_DIRECTIONS)
        if is_whole or has_enough or curvatures[0] < -0.1 * largest:
            break
        basis = np.vstack([basis, _normalised(new)])
        nearby = yield here.point + step * units * basis[-1]
    return curvatures, softest


def _along(here: Sample, move: np.ndarray, lengths: tuple[float, ...], least_gain: float) -> Probes:
    """The lowest point on a ray before the loss first rises, if that gains more than its slope."""
    best, descent = here, min(float(here.gradient @ move), 0)
    for length in lengths:
        there = yield here.point + length * move
        rise = max(least_gain, default_tol() * abs(best.value))
        if not there.finite or there.value > best.value + rise:
            break
        if there.value < min(best.value, here.value + length * descent - least_gain):
            best = there
        # Far out, the first clear gain has found the scale. The optimiser does the rest.
        if length >= _LENGTHS[-1] and here.value - best.value > rise:
            break
    return best
