"""Exact exponentials."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import scrambled
from .._precision import roundoff
from ..linalg import planes, shards
from . import algebras
from .base import Attempt, Goal, select
from .generator import Generator, Interval
from .series import Expansion, pull_series
from .taylor import LARGEST_SQUARED, LEAST_SQUARED_SIZE, Plan, Taylor


def squaring_threshold(generator: Generator) -> float:
    """The ‖h H‖ above which squaring the matrix is cheaper than acting on the columns."""
    if not _can_square(generator.shape):
        return np.inf
    action = generator.columns * (4 + sum(d.kernel.width for d in generator.constant))
    return max(1.25 * LEAST_SQUARED_SIZE, 4 * generator.size**2 / action)


def _can_square(shape: tuple[int, ...]) -> bool:
    return shape[0] * shape[1] <= 2 * LARGEST_SQUARED and not shards.current()


def _matrix(expansion: Expansion, squared: Array, shape: tuple[int, ...]) -> Array:
    size = expansion.constant[0][1].size
    identity = planes.identity(size, shape[0] * shape[1] // size, lanes=len(squared))
    matrix = expansion.apply(lambda j: identity)
    return select(squared, matrix, jnp.zeros_like(matrix))


def _scatter(plan: Plan, squared: Array, shape: tuple[int, ...]) -> Array:
    """The rounding error of squaring, from doing it twice with different roundings.

    Far from a normal matrix it is many orders above what the norm suggests.
    """
    matrix = _matrix(plan.series.expansion, squared, shape)
    norm = jnp.where(squared, plan.size, 0)
    nudge = 1 + 4 * roundoff() * scrambled(matrix[..., 0].size).reshape(*matrix.shape[:-1], 1)
    plain, nudged = jax.vmap(planes.expm, (0, None))(jnp.stack([matrix, matrix * nudge]), norm)
    change, size = (planes.column_norms(x).max(0) for x in (nudged - plain, plain))
    relative = 8 * change / jnp.maximum(size, 1)
    return jnp.where(jnp.isfinite(relative), relative, 0)


class Exponential(Taylor):
    """exp(-iHt) to rounding, for H that is constant or piecewise constant. The default for those.

    Two Hermitian levels use the closed form. Otherwise the exponential acts on the state as a
    series, or, for a long interval on up to 512 levels, is formed by scaling and squaring. In a
    master equation the series ends at `tol`, and squaring takes up to 32 levels.
    """

    order = None  # type: ignore[assignment]

    def _check(self, generator: Generator) -> None:
        self._require(generator, constant=True)

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return not generator.is_qubit

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        if generator.is_qubit:
            return jnp.full_like(t, np.inf)
        leap = generator.constant_norm(t) * left > squaring_threshold(generator)
        return jnp.where(leap, np.inf, super().longest_step(generator, t, left, goal))

    def _tail(self, generator: Generator, length: Array, goal: Goal) -> Array:
        if goal.derivatives or self._watches_state(generator):
            return super()._tail(generator, length, goal)
        return jnp.full_like(length, roundoff() / 2)

    def _assess(self, generator: Generator, interval: Interval, goal: Goal) -> Attempt:
        _, rounding = generator.rate_and_rounding(interval, [])
        zero = jnp.zeros_like(rounding)
        if generator.is_qubit:
            algebra = algebras.Qubit()
            plan = algebra.exp(algebras.constant_part(algebra, generator, interval.t, interval.h))
            return Attempt(plan, zero, rounding, zero == 0, zero + np.inf)
        series = super()._assess(generator, interval, goal)
        squared = series.plan.size > LEAST_SQUARED_SIZE
        if not generator.contracting and not goal.derivatives and _can_square(generator.shape):
            rounding += lax.cond(
                squared.any(), lambda: _scatter(series.plan, squared, generator.shape), lambda: zero
            )
        return series._replace(
            plan=series.plan._replace(series=series.plan.series.where(~squared)),
            rounding=jnp.where(squared, 2 * rounding, series.rounding),
            trusted=~squared | (_can_square(generator.shape)),
            limit=zero + np.inf,
        )

    def working_numbers(self, generator: Generator) -> int:
        matrices = 8 * generator.size**2 if _can_square(generator.shape) else 0
        return super().working_numbers(generator) + matrices

    def _start(self, generator: Generator, initial: Array) -> Any:
        return algebras.Qubit().start(generator, initial) if generator.is_qubit else initial

    def _read(self, generator: Generator, state: Any, initial: Array) -> Array:
        return algebras.Qubit().read(state, initial) if generator.is_qubit else state

    def advance(self, plan: Any, state: Any, scratch: Any, accepted: Array) -> tuple[Any, Any]:
        if not isinstance(plan, Plan):
            return select(accepted, algebras.Qubit().advance(plan, state), state), scratch
        state, scratch = super().advance(plan, state, scratch, accepted)
        squared = accepted & (plan.size > LEAST_SQUARED_SIZE)

        def leap(y: Array) -> Array:
            norm = jnp.where(squared, plan.size, 0)
            propagator = planes.expm(_matrix(plan.series.expansion, squared, y.shape), norm)
            return select(squared, planes.matmul(propagator, y), y)

        if _can_square(state.shape):
            state = lax.cond(squared.any(), leap, lambda y: y, state)
        return state, scratch

    def _undo(
        self, plan: Plan, y: Array, cotangent: Array, scratch: Array, accepted: Array
    ) -> tuple[Array, Array, Expansion, Array]:
        both, scratch = self.advance(plan, jnp.concatenate([y, cotangent], 2), scratch, accepted)
        earlier, cotangent = jnp.split(both, 2, axis=2)
        # If S undoes the step, then dy = -S⁻¹ dS y, and S⁻¹ transposes to S.
        _, pulled = self._pull_back(plan, y, -cotangent, scratch, accepted)
        return earlier, cotangent, pulled, scratch

    def _replay(
        self, plan: Plan, before: Array, cotangent: Array, histories: Any, accepted: Array
    ) -> tuple[Array, Expansion, Any]:
        _, history = super().advance(plan, before, histories[0], accepted)
        return *self._pull_back(plan, before, cotangent, history, accepted), (history, histories[1])

    def _pull_back(
        self, plan: Plan, before: Array, cotangent: Array, scratch: Array, accepted: Array
    ) -> tuple[Array, Expansion]:
        """The cotangents of the state `before` a step that left `scratch`, and of its expansion."""
        terms = plan.series.where(accepted).terms
        pulled, by_expansion = pull_series(plan.series.expansion, terms, scratch, cotangent)
        squared = accepted & (plan.size > LEAST_SQUARED_SIZE)

        def leap(pulled: Array, by_expansion: Expansion) -> tuple[Array, Expansion]:
            matrix, to_expansion = jax.vjp(
                lambda e: _matrix(e, squared, before.shape), plan.series.expansion
            )
            norm = jnp.where(squared, plan.size, 0)
            after, start = (x.reshape(*matrix.shape[:2], *x.shape[2:]) for x in (cotangent, before))
            # The transpose of the derivative of exp at A is the derivative of exp at A†.
            inverse, by_matrix = jax.jvp(
                lambda a: planes.expm(a, norm),
                (planes.adjoint(matrix),),
                (planes.matmul(after, planes.adjoint(start)),),
            )
            return (
                select(squared, planes.matmul(inverse, cotangent), pulled),
                jax.tree.map(jnp.add, by_expansion, *to_expansion(by_matrix)),
            )

        if _can_square(before.shape):
            pulled, by_expansion = lax.cond(
                squared.any(), leap, lambda *same: same, pulled, by_expansion
            )
        return pulled, by_expansion
