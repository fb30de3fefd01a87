"""Magnus expansions of order 4 and 6."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..linalg import chebyshev, shards
from ..linalg.elementary import computed_once, rough_power
from ..linalg.planes import small_product
from ..linalg.su2 import Components
from .algebras import Algebra, Matrices, Qubit, algebra_of, combine, constant_part
from .base import Attempt, FixedStepOption, Goal, select
from .faint import faint_strain
from .generator import Drive, Generator, Interval

_LARGEST = 1024
# The expansion diverges at ‖h H‖ = π, and comparing with two half steps misleads before that.
_REACH = 2.0
# A square-root cusp, placed worst, leaves 17 times the error that its roughness suggests.
_CUSP = 20.0
# The relative error of a derivative, or of what a weak drive excites, for a step that turns by one
# radian. It grows as turn⁸.
_SLOPE_ERROR = 3e-8


def _is_exact(generator: Generator) -> bool:
    """Whether a step of any length is right to rounding."""
    return generator.hermitian and not generator.varying


def _left_by_extrapolation(generator: Generator, interval: Interval, rate: Array) -> Array:
    """The error after extrapolating, as a multiple of that before, and on the high side.

    Extrapolation gains two orders in the angle that the state or a signal turns in a step.
    """
    turn = jnp.square(interval.h * rate) + jnp.square(interval.h / generator.time_scale(interval.t))
    opaque = any(drive.signal.is_opaque for drive in generator.varying if drive.signal)
    return jnp.clip(turn, 4.0 if opaque else 0.25, 8.0)


def _by_place(moments: Array, count: int, goal: Goal) -> dict[Any, Array]:
    """Each row of `moments`, by (moment, whole step or half)."""
    rows = list(jnp.unstack(moments))
    if goal.pulled:
        # Their cotangents are stacked, and XLA does not vectorise what it fuses with that.
        rows = [computed_once(x) for x in rows]
    return dict(zip(np.ndindex(count, 3), rows, strict=True))


class Magnus(FixedStepOption):
    """A step is compared with two half steps. Adaptive steps then extrapolate from both."""

    order: ClassVar[int]
    # Lobatto nodes, which unlike Gauss's include the ends, so that no jump can hide.
    _nodes: ClassVar[tuple[float, ...]]
    _weights: ClassVar[tuple[float, ...]]

    def _exponent(self, algebra: Algebra, moments: list[Components]) -> Components:
        """Ω from h·A, h²·A' and h³·A''/2 at the middle of the step, where A = -iH."""
        raise NotImplementedError

    def _check(self, generator: Generator) -> None:
        if shards.current():
            raise ValueError(
                f"`method` {type(self).__name__} forms dense matrices, so its state cannot be "
                "split over `devices`. Leave `method` out"
            )
        if generator.size > _LARGEST:
            raise ValueError(
                f"`method` {type(self).__name__} forms dense matrices, so it takes at most "
                f"{_LARGEST} levels, got {generator.size}. Leave `method` out"
            )

    @property
    def _all_nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct nodes, and which of them the whole step and each half use."""
        x = np.array(self._nodes)
        nodes, which = np.unique(np.concatenate([x, x / 2, (x + 1) / 2]), return_inverse=True)
        return nodes, which.reshape(3, -1)

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return self.dt is None and bool(generator.varying)

    def time_scales_in_a_step(self, generator: Generator, goal: Goal) -> float:
        return 0.5 / float(np.diff(self._all_nodes[0]).max())

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        if _is_exact(generator):
            return jnp.full_like(t, np.inf)
        return 0.95 * _REACH / generator.constant_norm(t)

    def _to_moments(self) -> np.ndarray:
        """The map from samples to moments: `(moment, whole step or half, node)`."""
        x, w = np.array(self._nodes) - 0.5, np.array(self._weights)
        if self.order == 4:
            weights = np.stack([w, 12 * w * x])
        else:
            weights = np.stack([w * (9 / 4 - 15 * x**2), 12 * w * x, w * (180 * x**2 - 15)])
        nodes, used = self._all_nodes
        return np.einsum("mi,pin->mpn", weights, np.eye(len(nodes))[used])

    def attempt(self, generator: Generator, interval: Interval, goal: Goal, state: Any) -> Attempt:
        t, _, h = interval
        algebra, to_moments = algebra_of(generator), self._to_moments()
        count, nodes = len(to_moments), self._all_nodes[0]
        sample = Drive.sample_for_pulling if goal.pulled else Drive.sample
        samples = [sample(drive, interval, nodes) for drive in generator.varying]
        flat = to_moments.reshape(3 * count, -1)
        moments = [_by_place(small_product(flat, values), count, goal) for values in samples]
        outlines = [
            ((m[0, 1] + m[0, 2]) / 2, jnp.abs(m[1, 1]) / 2 + jnp.abs(m[1, 2]) / 2) for m in moments
        ]
        rate, rounding = generator.rate_and_rounding(interval, outlines)
        bounded = self.dt is None and not _is_exact(generator)

        def propagator(part: int, fraction: float) -> Components:
            step = h * fraction
            constant = constant_part(algebra, generator, t, step)
            drives = list(zip(moments, map(algebra.element, generator.varying), strict=True))
            elements = [
                combine(
                    (1, (None,) * len(constant) if i else constant),
                    *((step * m[i, part], a) for m, a in drives),
                )
                for i in range(count)
            ]
            return algebra.exp(
                self._exponent(algebra, elements), 1.15 * fraction * _REACH if bounded else None
            )

        whole, first, second = (propagator(part, 0.5 if part else 1.0) for part in range(3))
        halves = algebra.compose(second, first)
        difference = combine((1, halves), (-1, whole))
        gain = 1 / (2**self.order - 1)
        if self.dt is None:
            plan = combine((1, halves), (gain, difference))
            factor = gain * _left_by_extrapolation(generator, interval, rate)
        else:
            plan, factor = whole, 2.0
        limit = jnp.full_like(rate, np.inf) if _is_exact(generator) else _REACH / rate
        error = factor * algebra.length(lax.stop_gradient(difference))
        turn, strain = rough_power(goal.tol / _SLOPE_ERROR, 1 / 8), jnp.zeros_like(t)
        if goal.derivatives:
            # The difference shows nothing of how well a drive of zero amplitude is integrated.
            limit = jnp.minimum(limit, turn / (rate + 1 / generator.time_scale(t)))
        elif goal.faint is not None:
            missed, size = algebra.faint_error(lax.stop_gradient(difference), halves, state)
            strain = faint_strain(generator, interval, goal, factor * missed, size, turn)
        for drive, values, (_, swing) in zip(generator.varying, samples, outlines, strict=True):
            # At a kink the halves are hardly better than the whole, and may agree with it by luck.
            if drive.signal and drive.signal.is_opaque:
                roughness = chebyshev.roughness(values, nodes)
                error += _CUSP * drive.bound * generator.beyond_noise(interval, roughness, swing)
        return Attempt(plan, error, rounding, jnp.abs(h) <= limit, 0.9 * limit, strain=strain)

    def working_numbers(self, generator: Generator) -> int:
        return (
            64
            if generator.is_qubit
            else 2 * generator.size * (24 * generator.size + generator.columns)
        )

    def _start(self, generator: Generator, initial: Array) -> Any:
        return algebra_of(generator).start(generator, initial)

    def _read(self, generator: Generator, state: Any, initial: Array) -> Array:
        return algebra_of(generator).read(state, initial)

    def advance(self, plan: Any, state: Any, scratch: Any, accepted: Array) -> tuple[Any, Any]:
        algebra = Qubit() if isinstance(state, tuple) else Matrices(plan[0].shape[1])
        return select(accepted, algebra.advance(plan, state), state), scratch


class Magnus4(Magnus):
    """The Magnus expansion of order 4, on dense matrices of up to 1024 levels.

    Args:
        dt: A fixed step, shortened to divide each interval between edges and `times` evenly.
            `error` is still estimated. Without it, steps adapt to `tol`.
    """

    order = 4
    _nodes = (0.0, 0.5, 1.0)
    _weights = (1 / 6, 4 / 6, 1 / 6)

    def _exponent(self, algebra: Algebra, moments: list[Components]) -> Components:
        value, slope = moments
        return combine((1, value), (-1 / 12, algebra.commutator(value, slope)))


class Magnus6(Magnus):
    """The Magnus expansion of order 6, and the default for a smoothly driven Hermitian qubit.

    There its commutators are cross products. Otherwise it is like `Magnus4`, `dt` included.
    The form with three commutators is that of Blanes, Casas and Ros.
    """

    order = 6
    _nodes = (0.0, 0.5 - math.sqrt(0.05), 0.5 + math.sqrt(0.05), 1.0)
    _weights = (1 / 12, 5 / 12, 5 / 12, 1 / 12)

    def _exponent(self, algebra: Algebra, moments: list[Components]) -> Components:
        value, slope, bend = moments
        first = algebra.commutator(value, slope)
        second = algebra.commutator(value, combine((2, bend), (1, first)))
        third = algebra.commutator(
            combine((-20, value), (-1, bend), (1, first)), combine((1, slope), (-1 / 60, second))
        )
        return combine((1, value), (1 / 12, bend), (1 / 240, third))
