"""The probability that coherent, thermal and squeezed states lose to a truncated Fock space."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import Numbers, is_traced, namespace
from .._precision import roundoff
from ..errors import warn_inaccurate
from .tags import FEWEST_LEVELS

# A state does not fit if more probability than this lies above the levels.
_MOST_LOST = 1e-3
# The number of levels that the warning suggests loses no more than this.
_AIMED_LOSS = 1e-6
# The search for that number gives up beyond this many levels.
_MOST_LEVELS = 1 << 16

# The probability above the lowest n levels, given n and the size of the state's parameter.
Tail = Callable[[int, Numbers], Numbers]


def log_factorials(n: int) -> np.ndarray:
    """log k! for k below `n`."""
    return np.fromiter(map(math.lgamma, range(1, n + 1)), float, n)


def coherent_tail(n: int, amplitude: Numbers) -> Numbers:
    """P(N ≥ n) in a coherent state, where N is Poisson with the mean `amplitude`²."""
    xp = namespace(amplitude)
    logs = 2 * xp.log(amplitude) * np.arange(1.0, n) - log_factorials(n)[1:] - amplitude**2
    return 1 - xp.exp(-(amplitude**2)) - xp.exp(logs).sum()


def thermal_tail(n: int, mean: Numbers) -> Numbers:
    """P(N ≥ n) in a thermal state with this mean number, where N is geometric."""
    return (mean / (1 + mean)) ** n


def squeezed_tail(n: int, r: Numbers) -> Numbers:
    """P(N ≥ n) in a squeezed vacuum, where P(2j) = (2j)! / (2ʲ j!)² · tanh²ʲ r / cosh r."""
    xp = namespace(r)
    j = np.arange(1.0, (n + 1) // 2)
    weights = np.cumprod(1 - 0.5 / j)
    return 1 - (1 + (weights * xp.tanh(r) ** (2 * j)).sum()) / xp.cosh(r)


def if_it_fits(array: Numbers, n: int, tail: Tail, parameter: Numbers, what: str) -> Numbers:
    """Return `array`, after checking that the state called `what` fits into `n` levels.

    If it does not, a concrete `parameter` gives a warning, and a traced one makes the result NaN.
    """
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
    """How many levels lose at most `_AIMED_LOSS`, as text. Found by doubling and bisection."""
    low, high = n, 2 * n
    while tail(high, size) > _AIMED_LOSS:
        if high > _MOST_LEVELS:
            return f"more than {high}"
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        if tail(middle, size) <= _AIMED_LOSS:
            high = middle
        else:
            low = middle
    return str(high)
