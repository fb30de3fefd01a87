"""Whether the usual states of an oscillator fit into its lowest levels."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import Numbers, is_traced, namespace
from .._precision import roundoff
from ..errors import warn_inaccurate
from .tags import FEWEST_LEVELS

# The probability that a cut may take from a state, and what a suggested size leaves out.
_MOST_LOST, _AIMED_LOSS = 1e-3, 1e-6
# No larger size is searched for.
_MOST_LEVELS = 1 << 16

# The probability above the lowest n levels, given n and the size of the state's parameter.
Tail = Callable[[int, Numbers], Numbers]


def log_factorials(n: int) -> np.ndarray:
    """log k! for k below `n`."""
    return np.fromiter(map(math.lgamma, range(1, n + 1)), float, n)


def coherent_tail(n: int, amplitude: Numbers) -> Numbers:
    """That of Poisson's distribution with the mean `amplitude`²."""
    xp = namespace(amplitude)
    logs = 2 * xp.log(amplitude) * np.arange(1.0, n) - log_factorials(n)[1:] - amplitude**2
    return 1 - xp.exp(-(amplitude**2)) - xp.exp(logs).sum()


def thermal_tail(n: int, mean: Numbers) -> Numbers:
    return (mean / (1 + mean)) ** n


def squeezed_tail(n: int, r: Numbers) -> Numbers:
    """The number of pairs in a squeezed vacuum follows a negative binomial distribution."""
    xp, j = namespace(r), np.arange(1.0, (n + 1) // 2)
    weights = np.cumprod(1 - 0.5 / j)
    return 1 - (1 + (weights * xp.tanh(r) ** (2 * j)).sum()) / xp.cosh(r)


def if_it_fits(array: Numbers, n: int, tail: Tail, parameter: Numbers, what: str) -> Numbers:
    """`array`. If `n` levels are too few, with a warning where that is known now, and else NaN."""
    if n < FEWEST_LEVELS:
        return array
    if is_traced(parameter):
        lost = tail(n, jnp.abs(lax.stop_gradient(parameter)))
        # The logarithms in a long tail round by about n log n.
        noise = roundoff() * n * math.log(n)
        return array * jnp.where(lost > _MOST_LOST + noise, np.nan, 1).astype(array.dtype)
    size = np.abs(parameter)
    with np.errstate(all="ignore"):
        lost = tail(n, size)
        enough = _enough_levels(n, tail, size) if lost > _MOST_LOST else None
    if enough:
        warn_inaccurate(
            f"{what} does not fit into {n} levels: a probability of {lost:.1e} lies above them. "
            f"Use {enough} levels, or pass `exact_cut=True` if the cut is "
            "meant."
        )
    return array


def _enough_levels(n: int, tail: Tail, size: Numbers) -> str:
    """By doubling, and then by bisection."""
    low, high = n, 2 * n
    while tail(high, size) > _AIMED_LOSS:
        if high > _MOST_LEVELS:
            return f"more than {high}"
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if tail(middle, size) <= _AIMED_LOSS else (middle, high)
    return str(high)
