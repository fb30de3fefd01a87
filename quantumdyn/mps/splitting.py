"""The splitting of H into even and odd bonds, and its error by step doubling.

A step is exp(−ihH) ≈ ∏ₖ exp(−iaₖhH_even) exp(−ibₖhH_odd). Order 2 is Strang's splitting, and order
4 is S₆ of Blanes and Moan, J. Comput. Appl. Math. 142, 313 (2002).
"""

import functools
import itertools
import math

import numpy as np
from jax import Array

from .._precision import roundoff

# S₆ is symmetric, and these are the first halves of its aₖ and of its bₖ.
_EVEN = [0.0792036964311957, 0.353172906049774, -0.0420650803577195]
_ODD = [0.209515106613362, -0.143851773179818]
_ODD.append(0.5 - sum(_ODD))
# By order, all the aₖ and all the bₖ.
_FRACTIONS = {
    2: ([0.5, 0.5], [1.0]),
    4: ([*_EVEN, 1 - 2 * sum(_EVEN), *_EVEN[::-1]], [*_ODD, *_ODD[::-1]]),
}
ORDERS = tuple(_FRACTIONS)
# The safety factor on Richardson's estimate of the error.
_SAFETY = 1.5


@functools.cache
def layer_intervals(order: int, steps: int) -> np.ndarray:
    """Return the start and end of each layer, `(layers, 2)`, as shares of a run of `steps` steps.

    Even and odd layers take turns, and the even layers where two steps meet are merged. Each kind
    has a clock of its own, so the order holds under a drive too.
    """
    even, odd = (np.cumsum([0, *fractions]) for fractions in _FRACTIONS[order])
    even_times, odd_times = [0.0], [0.0]
    for step in range(steps):
        even_times += list(step + even[1:-1])
        odd_times += list(step + odd[1:])
    even_times.append(steps)
    intervals = np.empty((len(even_times) + len(odd_times) - 2, 2))
    intervals[0::2] = list(itertools.pairwise(even_times))
    intervals[1::2] = list(itertools.pairwise(odd_times))
    return intervals / steps


def layers_per_double_step(order: int) -> int:
    """Count the layers of the two steps, without those of the long step that checks them."""
    return len(layer_intervals(order, 2))


def splitting_error(order: int, difference: Array) -> Array:
    """Return Richardson's estimate of two steps' error, from their distance to one long step."""
    return _SAFETY * difference / (2**order - 1)


def double_step_rounding(order: int, sites: int) -> float:
    """Estimate the rounding error of a double step. Layers add up, and sites add as squares."""
    return 4 * roundoff() * layers_per_double_step(order) * math.sqrt(sites)
