"""Commutator-free Magnus methods: products of exponentials of H at mixed times.

A step is Π_j exp(-ih Σ_q w_jq H(t_q)) over Gauss's nodes t_q, with the weights of Alvermann and
Fehske (J. Comput. Phys. 230, 5930). Each exponential is a Chebyshev series.
"""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from .._precision import roundoff
from ..linalg import planes
from ..linalg.bessel import LARGEST_ARGUMENT
from ..linalg.tables import row
from .base import Method
from .composition import Composition, ReversedRun, trial_signal
from .generator import Generator, Interval
from .polynomial import Polynomial
from .reverse import Derivative, ReverseStep
from .series import Expansion
from .step import Goal, added

# Gauss's rule with this many nodes has order 8, above that of either method.
_NODES = 4
# A cautious figure for the relative error of a gradient, in a step of order 6 in which the fastest
# transition and the signals together turn by one radian. It is tried on a qubit at zero drive.
_DERIVATIVE_ERROR = 1e-4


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
    steps_in_a_run = 2

    def check(self, generator: Generator) -> None:
        self._require(generator, kets=True, hermitian=True)
        if any(drive.is_field for drive in generator.varying):
            raise ValueError(
                f"`method` {type(self).__name__} takes no potential with signals among its `args`. "
                "Leave `method` out"
            )

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return self.dt is None

    def for_derivative(self, generator: Generator, derivative: Derivative) -> Method | None:
        if self.dt is not None:
            return self
        return CommutatorFree6() if derivative.is_a_gradient else None

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        return LARGEST_ARGUMENT / 4 / generator.constant_norm(t)

    def allowed_tail(self, interval: Interval, goal: Goal) -> Array:
        """What each exponential of a step may leave."""
        share = 0.02 * goal.per_time * jnp.abs(interval.h) / len(self._moments)
        return jnp.maximum(share if self.dt is None else 0 * share, roundoff())

    def _exponent(
        self, generator: Generator, interval: Interval, count: Array, stage: Array
    ) -> Expansion:
        """That of one stage of a run of `count` steps, with a term for each of the drives."""
        t, dt, h = interval
        h, stages = h / count.astype(h.dtype), len(self._moments)
        nodes, weights = _sampling(self._moments)
        mix = row(jnp.asarray(weights, h.dtype), stage % stages)
        within = Interval(t, dt + h * (stage // stages).astype(h.dtype), h)
        levels = [mix.sum() * drive.level(t) for drive in generator.constant]
        levels += [(mix[:, None] * d.sample(within, nodes)).sum(0) for d in generator.varying]
        pairs = zip(levels, generator.drives, strict=True)
        return Expansion(tuple((h * level, drive.kernel) for level, drive in pairs))

    def _series(
        self, generator: Generator, exponent: Expansion, tail: Array, goal: Goal, is_on: Array
    ) -> tuple[Polynomial, Array]:
        """The exponential where the stage `is_on`, and a factor that is NaN if it is too long."""
        pairs = zip(exponent.constant, generator.drives, strict=True)
        size = sum((jnp.abs(c) * drive.bound for (c, _), drive in pairs), jnp.zeros_like(tail))
        if goal.derivatives:
            series = Polynomial.for_derivatives(tail, goal.tol, exponent, size)
        else:
            series = Polynomial.within(tail, exponent, size, goal.faint)
        fits = size <= LARGEST_ARGUMENT
        # A step too long for the series must not pass for a good one.
        return series.where(fits & is_on), jnp.where(fits | ~is_on, 1, np.nan).astype(tail.dtype)

    def _run(
        self, generator: Generator, interval: Interval, count: Array, goal: Goal, y: Array
    ) -> Array:
        stages = len(self._moments) * count
        tail = self.allowed_tail(interval._replace(h=interval.h / count.astype(y.dtype)), goal)

        def after_stage(i: Array, y: Array) -> Array:
            exponent = self._exponent(generator, interval, count, i)
            series, factor = self._series(generator, exponent, tail, goal, i < stages)
            return planes.scale(factor, series.apply(y))

        return lax.fori_loop(np.int32(0), stages.max(), after_stage, y)

    def _reverse_run(
        self, step: ReverseStep, count: Array, y: Array, cotangent: Array
    ) -> ReversedRun:
        generator, interval = step.now()
        in_a_step, h = len(self._moments), interval.h / count.astype(y.dtype)
        stages, tail = in_a_step * count, self.allowed_tail(interval._replace(h=h), step.goal)
        nodes, weights = (jnp.asarray(x, y.dtype) for x in _sampling(self._moments))
        trial = trial_signal(generator, interval, step.goal)

        def after_stage(i: Array, run: ReversedRun) -> ReversedRun:
            exponent, to_gradient = step.vjp(
                functools.partial(self._exponent, count=count, stage=i)
            )
            series, factor = self._series(generator, exponent, tail, step.goal, i < stages)
            y, cotangent, by_exponent = series.undo(run.y, run.cotangent)
            # The probe is the gradient by each drive's strength, were its signal the trial one.
            passed = (nodes + (i // in_a_step).astype(y.dtype))[:, None]
            values = jax.vmap(trial)(passed / count.astype(y.dtype)[None])
            level = h * (row(weights, i % in_a_step)[:, None] * values).sum(0)
            probe = jnp.stack([level * by_level for by_level, _ in by_exponent.constant])
            gradient = added(run.gradient, to_gradient(by_exponent))
            return ReversedRun(planes.scale(factor, y), cotangent, gradient, run.probe + probe)

        probe = jnp.zeros((len(generator.drives), len(h)), y.dtype)
        start = ReversedRun(y, cotangent, [jnp.zeros_like(x) for x in step.parameters], probe)
        return lax.fori_loop(np.int32(0), stages.max(), after_stage, start)

    def _gradient_error(self, step: ReverseStep, difference: Array, scale: Array) -> Array:
        generator, (t, _, h) = step.now()
        pairs = zip(difference, generator.drives, strict=True)
        errors = [jnp.abs(x) * planes.reciprocal(drive.bound * scale) for x, drive in pairs]
        if step.derivative.by_driven_matrices:
            # A driven matrix may change in any way, and so couple any two energies.
            turn = jnp.abs(h) * (2 * generator.constant_norm(t) + 1 / generator.time_scale(t))
            turn = (turn + step.goal.surveyed_turn) / jnp.asarray(step.goal.steps, h.dtype)
            errors.append(_DERIVATIVE_ERROR * turn**self.order)
        return functools.reduce(jnp.maximum, errors)

    def _overheads(
        self, generator: Generator, interval: Interval, goal: Goal, y: Array, rounding: Array
    ) -> tuple[Array, Array]:
        stages, steps = len(self._moments), jnp.asarray(goal.steps, rounding.dtype)
        tails = stages * steps * self.allowed_tail(interval._replace(h=interval.h / steps), goal)
        return 1.2 * rounding + 8 * stages * steps * roundoff(), 3 * tails


class CommutatorFree4(CommutatorFree):
    """Two Chebyshev exponentials a step, of order 4, for a smoothly driven Hermitian H.

    It holds few states, and its steps follow the drive however large the norm of H.

    A step of length h is Π_j exp(-ih Σ_q w_jq H(t_q)), over Gauss's nodes t_q.

    Args:
        dt: A fixed step, as for `Magnus4`.

    Examples:
        >>> H = qd.signals.Cosine(1.0, 1.0) * qd.sigmax()
        >>> result = qd.sesolve(H, [1, 0], [0, 1], method=qd.methods.CommutatorFree4())
        >>> print(f"{result.final[0].real:.6f}")  # cos(sin t)
        0.666367
    """

    order = 4
    _moments = ((1 / 2, 1 / 3), (1 / 2, -1 / 3))


_OUTER = (0.16, 0.14587456942714338561, 0.11762370828143015682)
_INNER = (0.38752405202531186588, 0.15089113704380764664, -0.12805075909013044594)
_MIDDLE = (1 - 2 * (_OUTER[0] + _INNER[0]), 0.0, -2 * (_OUTER[2] + _INNER[2]))


class CommutatorFree6(CommutatorFree):
    """`CommutatorFree4` at order 6, with five exponentials. The default for huge driven states.

    Examples:
        >>> H = qd.signals.Cosine(1.0, 1.0) * qd.sigmax()
        >>> result = qd.sesolve(H, [1, 0], [0, 1], method=qd.methods.CommutatorFree6())
        >>> print(f"{result.final[0].real:.6f}")  # cos(sin t)
        0.666367
    """

    order = 6
    _moments = (_OUTER, _INNER, _MIDDLE, *((a, -b, c) for a, b, c in (_INNER, _OUTER)))
