"""Exact exponentials."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import scrambled
from .._precision import roundoff
from ..linalg import planes
from . import algebras
from .base import Assessment, Goal, select
from .generator import Generator, Interval
from .series import Expansion, pull_series
from .taylor import Plan, Scratch, Taylor

_LARGEST_SQUARED = 512
# Above any ‖h H‖ that the series is trusted with.
_LEAST_SQUARED_SIZE = 8.0


def _squaring_threshold(generator: Generator) -> float:
    """The ‖h H‖ above which squaring the matrix is cheaper than acting on the columns."""
    if generator.size > _LARGEST_SQUARED:
        return np.inf
    action = generator.columns * (4 + sum(d.kernel.width for d in generator.steady))
    return max(1.25 * _LEAST_SQUARED_SIZE, 4 * generator.size**2 / action)


def _can_square(state: Array) -> bool:
    return len(state) <= _LARGEST_SQUARED


def _matrix(expansion: Expansion, squared: Array) -> Array:
    size = expansion.steady[0][1].size
    matrix = expansion.apply(lambda j: planes.identity(size, len(squared)))
    return select(squared, matrix, jnp.zeros_like(matrix))


def _scatter(plan: Plan, squared: Array) -> Array:
    """The rounding error of squaring, from doing it twice with different roundings.

    Far from a normal matrix it is many orders above what the norm suggests.
    """
    matrix, norm = _matrix(plan.expansion, squared), jnp.where(squared, plan.size, 0)
    nudge = 1 + 4 * roundoff() * scrambled(matrix[..., 0].size).reshape(*matrix.shape[:-1], 1)
    plain, nudged = jax.vmap(planes.expm, (0, None))(jnp.stack([matrix, matrix * nudge]), norm)
    change, size = (planes.column_norms(x).max(0) for x in (nudged - plain, plain))
    relative = 8 * change / jnp.maximum(size, 1)
    return jnp.where(jnp.isfinite(relative), relative, 0)


class Exponential(Taylor):
    """exp(-iHt) to rounding, for H that is constant or piecewise constant. The default for those.

    Two Hermitian levels use the closed form. Otherwise the exponential acts on the state as a
    series, or, for a long interval on up to 512 levels, is formed by scaling and squaring.
    """

    order = None  # type: ignore[assignment]

    def _check(self, generator: Generator) -> None:
        if generator.varying:
            raise ValueError(
                "`method` Exponential needs a constant or piecewise-constant `H`, got a "
                "smoothly varying signal. Leave `method` out, or use Taylor or Magnus6"
            )

    def _longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        if generator.is_qubit:
            return jnp.full_like(t, np.inf)
        leap = generator.steady_rate(t) * left > _squaring_threshold(generator)
        return jnp.where(leap, np.inf, super()._longest_step(generator, t, left, goal))

    def _tail(self, length: Array, goal: Goal) -> Array:
        if goal.derivatives:
            return super()._tail(length, goal)
        return jnp.full_like(length, roundoff() / 2)

    def _assess(self, generator: Generator, interval: Interval, goal: Goal) -> Assessment:
        _, rounding = generator.rate_and_rounding(interval, [])
        zero = jnp.zeros_like(rounding)
        if generator.is_qubit:
            algebra = algebras.Qubit()
            plan = algebra.exp(algebras.steady_part(algebra, generator, interval.t, interval.h))
            return Assessment(plan, zero, rounding, zero == 0, zero + np.inf)
        series = super()._assess(generator, interval, goal)
        squared = series.plan.size > _LEAST_SQUARED_SIZE
        if not generator.hermitian and not goal.derivatives and generator.size <= _LARGEST_SQUARED:
            rounding += lax.cond(squared.any(), _scatter, lambda *_: zero, series.plan, squared)
        return series._replace(
            plan=series.plan._replace(terms=jnp.where(squared, 0, series.plan.terms)),
            rounding=jnp.where(squared, 2 * rounding, series.rounding),
            trusted=~squared | (generator.size <= _LARGEST_SQUARED),
            limit=zero + np.inf,
        )

    def _working_numbers(self, generator: Generator) -> int:
        matrices = 8 * generator.size**2 if generator.size <= _LARGEST_SQUARED else 0
        return super()._working_numbers(generator) + matrices

    def _start(self, generator: Generator, initial: Array) -> Any:
        return algebras.Qubit().start(generator, initial) if generator.is_qubit else initial

    def _read(self, generator: Generator, state: Any, initial: Array) -> Array:
        return algebras.Qubit().read(state, initial) if generator.is_qubit else state

    def _advance(self, plan: Any, state: Any, scratch: Any, accepted: Array) -> tuple[Any, Any]:
        if not isinstance(plan, Plan):
            return select(accepted, algebras.Qubit().advance(plan, state), state), scratch
        state, scratch = super()._advance(plan, state, scratch, accepted)
        squared = accepted & (plan.size > _LEAST_SQUARED_SIZE)

        def leap(y: Array) -> Array:
            norm = jnp.where(squared, plan.size, 0)
            propagator = planes.expm(_matrix(plan.expansion, squared), norm)
            return select(squared, planes.matmul(propagator, y), y)

        if _can_square(state):
            state = lax.cond(squared.any(), leap, lambda y: y, state)
        return state, scratch

    def _undo(
        self, plan: Plan, y: Array, cotangent: Array, scratch: Scratch, accepted: Array
    ) -> tuple[Array, Array, Expansion, Scratch]:
        both, scratch = self._advance(plan, jnp.concatenate([y, cotangent], 2), scratch, accepted)
        earlier, cotangent = jnp.split(both, 2, axis=2)
        # If S undoes the step, then dy = -S⁻¹ dS y, and S⁻¹ transposes to S.
        _, pulled = self._pull_back(plan, y, -cotangent, scratch, accepted)
        return earlier, cotangent, pulled, scratch

    def _replay(
        self, plan: Plan, before: Array, cotangent: Array, scratch: Scratch, accepted: Array
    ) -> tuple[Array, Expansion, Scratch]:
        _, scratch = super()._advance(plan, before, scratch, accepted)
        return *self._pull_back(plan, before, cotangent, scratch, accepted), scratch

    def _pull_back(
        self, plan: Plan, before: Array, cotangent: Array, scratch: Scratch, accepted: Array
    ) -> tuple[Array, Expansion]:
        """The cotangents of the state `before` a step that left `scratch`, and of its expansion."""
        assert scratch.history is not None
        terms = jnp.where(accepted, plan.terms, 0)
        pulled, by_expansion = pull_series(plan.expansion, terms, scratch.history, cotangent)
        squared = accepted & (plan.size > _LEAST_SQUARED_SIZE)

        def leap(pulled: Array, by_expansion: Expansion) -> tuple[Array, Expansion]:
            matrix, to_expansion = jax.vjp(lambda e: _matrix(e, squared), plan.expansion)
            norm = jnp.where(squared, plan.size, 0)
            # The transpose of the derivative of exp at A is the derivative of exp at A†.
            inverse, by_matrix = jax.jvp(
                lambda a: planes.expm(a, norm),
                (planes.adjoint(matrix),),
                (planes.matmul(cotangent, planes.adjoint(before)),),
            )
            return (
                select(squared, planes.matmul(inverse, cotangent), pulled),
                jax.tree.map(jnp.add, by_expansion, *to_expansion(by_matrix)),
            )

        if _can_square(before):
            pulled, by_expansion = lax.cond(
                squared.any(), leap, lambda *same: same, pulled, by_expansion
            )
        return pulled, by_expansion
