"""Products of exponentials of H at mixed times, with the weights of Alvermann and Fehske."""

import functools
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from .._precision import roundoff
from ..linalg import planes
from ..linalg.bessel import LARGEST_ARGUMENT
from ..linalg.tables import row
from .base import Goal
from .chebyshev import Polynomial
from .composition import Composition
from .generator import Generator, Interval
from .series import Expansion

_NODES = 4


@functools.cache
def _sampling(moments: tuple[tuple[float, ...], ...]) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's nodes, and the weight of each in each exponential, in the order of time."""
    x, w = legendre.leggauss(_NODES)
    orders = np.arange(len(moments[0]))
    weights = np.array(moments) * (2 * orders + 1) @ legendre.legvander(x, orders[-1]).T * w / 2
    return (x + 1) / 2, weights[::-1]


class CommutatorFree(Composition):
    # For each exponential, the last first, the weights of H's Legendre moments over the step.
    _moments: ClassVar[tuple[tuple[float, ...], ...]]
    _stride = 2

    def _check(self, generator: Generator) -> None:
        self._require(generator, kets=True, hermitian=True)
        if any(drive.is_field for drive in generator.varying):
            raise ValueError(
                f"`method` {type(self).__name__} takes no potential with signals among its `args`. "
                "Leave `method` out"
            )

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return self.dt is None

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        return LARGEST_ARGUMENT / 4 / generator.constant_norm(t)

    def _tail(self, interval: Interval, goal: Goal) -> Array:
        """What each exponential of a step may leave."""
        share = 0.02 * goal.per_time * jnp.abs(interval.h) / len(self._moments)
        return jnp.maximum(share if self.dt is None else 0 * share, roundoff())

    def _run(
        self, generator: Generator, interval: Interval, count: Array, goal: Goal, y: Array
    ) -> Array:
        t, dt, h = interval
        h, stages = h / count.astype(h.dtype), len(self._moments)
        nodes, weights = _sampling(self._moments)
        tail = self._tail(Interval(t, dt, h), goal)

        def stage(i: Array, y: Array) -> Array:
            step, mix = i // stages, row(jnp.asarray(weights, h.dtype), i % stages)
            within = Interval(t, dt + h * step.astype(h.dtype), h)
            levels = [mix.sum() * drive.level(t) for drive in generator.constant]
            levels += [(mix[:, None] * d.sample(within, nodes)).sum(0) for d in generator.varying]
            terms = [(h * c, drive) for c, drive in zip(levels, generator.drives, strict=True)]
            size = sum((jnp.abs(c) * drive.bound for c, drive in terms), jnp.zeros_like(h))
            expansion = Expansion(tuple((c, drive.kernel) for c, drive in terms))
            fits = size <= LARGEST_ARGUMENT
            series = Polynomial.within(tail, expansion, size, goal.faint)
            after = series.where(fits & (step < count)).apply(y)
            # A step too long for the series must not pass for a good one.
            return planes.scale(jnp.where(fits | (step >= count), 1, np.nan).astype(h.dtype), after)

        return lax.fori_loop(np.int32(0), stages * count.max(), stage, y)

    def _overheads(
        self, generator: Generator, interval: Interval, goal: Goal, y: Array, rounding: Array
    ) -> tuple[Array, Array]:
        stages, steps = len(self._moments), jnp.asarray(goal.steps, rounding.dtype)
        tails = stages * steps * self._tail(interval._replace(h=interval.h / steps), goal)
        return 1.2 * rounding + 8 * stages * steps * roundoff(), 3 * tails


class CommutatorFree4(CommutatorFree):
    """Two Chebyshev exponentials a step, of order 4, for a smoothly driven Hermitian H.

    It holds few states, and its steps follow the drive however large the norm of H.

    Args:
        dt: A fixed step, as for `Magnus4`.
    """

    order = 4
    _moments = ((1 / 2, 1 / 3), (1 / 2, -1 / 3))


_OUTER = (0.16, 0.14587456942714338561, 0.11762370828143015682)
_INNER = (0.38752405202531186588, 0.15089113704380764664, -0.12805075909013044594)
_MIDDLE = (1 - 2 * (_OUTER[0] + _INNER[0]), 0.0, -2 * (_OUTER[2] + _INNER[2]))


class CommutatorFree6(CommutatorFree):
    """`CommutatorFree4` at order 6, with five exponentials. The default for huge driven states."""

    order = 6
    _moments = (_OUTER, _INNER, _MIDDLE, *((a, -b, c) for a, b, c in (_INNER, _OUTER)))
