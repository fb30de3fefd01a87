"""The exponential of a generator that is constant over the step.

A short step is a Taylor series on the state. For a long one the matrix is exponentiated by scaling
and squaring (Moler and Van Loan, SIAM Review 45, 3), whose cost grows only as log ‖hH‖.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import scrambled
from .._precision import roundoff
from ..linalg import planes, shards
from . import algebras
from .generator import Generator, Interval
from .reverse import Reversed, ReverseStep, exponential_vjp
from .series import Expansion, series_vjp, sum_then_branch
from .step import Attempt, Goal, Plan, Scratch, State, added, select
from .taylor import LARGEST_SQUARED, LEAST_SQUARED_SIZE, SeriesPlan, Taylor


def squaring_threshold(generator: Generator) -> float:
    """The ‖h H‖ above which squaring the matrix is cheaper than acting on the columns."""
    if not can_square(generator.shape):
        return np.inf
    action = generator.columns * (4 + sum(d.kernel.width for d in generator.constant))
    return max(1.25 * LEAST_SQUARED_SIZE, 4 * generator.size**2 / action)


def can_square(shape: tuple[int, ...]) -> bool:
    """Whether states of this shape are small enough for a matrix to be formed."""
    return shape[0] * shape[1] <= 2 * LARGEST_SQUARED and not shards.current()


def exponent_matrix(expansion: Expansion, squared: Array, shape: tuple[int, ...]) -> Array:
    """-ihH as a matrix in the `squared` lanes, and zero in the others."""
    size = expansion.constant[0][1].size
    identity = planes.identity(size, shape[0] * shape[1] // size, lanes=len(squared))
    matrix = expansion.apply(lambda j: identity)
    return select(squared, matrix, jnp.zeros_like(matrix))


def _scatter(plan: SeriesPlan, squared: Array, shape: tuple[int, ...]) -> Array:
    """The rounding error of squaring, from doing it twice with different roundings.

    Far from a normal matrix it is many orders above what the norm suggests.
    """
    matrix = exponent_matrix(plan.series.expansion, squared, shape)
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

    Examples:
        >>> steps = qd.signals.Piecewise([0, 1, 2], [40.0, 60.0])
        >>> H, method = steps * qd.sigmax(), qd.methods.Exponential()
        >>> print(f"{qd.sesolve(H, [1, 0], [0, 2], method=method).final[0].real:.6f}")  # cos 100
        0.862319
    """

    order = None  # type: ignore[assignment]

    def check(self, generator: Generator) -> None:
        self._require(generator, constant=True)

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return not generator.is_qubit

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        if generator.is_qubit:
            return jnp.full_like(t, np.inf)
        is_long = generator.constant_norm(t) * left > squaring_threshold(generator)
        return jnp.where(is_long, np.inf, super().longest_step(generator, t, left, goal))

    def allowed_tail(self, generator: Generator, length: Array, goal: Goal) -> Array:
        if goal.derivatives or self.ends_by_the_state(generator):
            return super().allowed_tail(generator, length, goal)
        return jnp.full_like(length, roundoff() / 2)

    def attempt(
        self, generator: Generator, interval: Interval, goal: Goal, state: State
    ) -> Attempt:
        _, rounding = generator.rate_and_rounding(interval, [])
        zero = jnp.zeros_like(rounding)
        if generator.is_qubit:
            algebra = algebras.Qubit()
            plan = algebra.exp(algebras.constant_part(algebra, generator, interval.t, interval.h))
            return Attempt(plan, zero, rounding, zero == 0, zero + np.inf)
        series = super().attempt(generator, interval, goal, state)
        squared = series.plan.size > LEAST_SQUARED_SIZE
        if not generator.contracting and not goal.derivatives and can_square(generator.shape):
            rounding += lax.cond(
                squared.any(), lambda: _scatter(series.plan, squared, generator.shape), lambda: zero
            )
        return series._replace(
            plan=series.plan._replace(series=series.plan.series.where(~squared)),
            rounding=jnp.where(squared, 2 * rounding, series.rounding),
            trusted=~squared | (can_square(generator.shape)),
            limit=zero + np.inf,
        )

    def working_numbers(self, generator: Generator) -> int:
        matrices = 8 * generator.size**2 if can_square(generator.shape) else 0
        return super().working_numbers(generator) + matrices

    def own_state(self, generator: Generator, initial: Array) -> State:
        return algebras.Qubit().start(generator, initial) if generator.is_qubit else initial

    def as_planes(self, generator: Generator, state: State, initial: Array) -> Array:
        return algebras.Qubit().read(state, initial) if generator.is_qubit else state

    def advance(
        self, plan: Plan, state: State, scratch: Scratch, accepted: Array
    ) -> tuple[State, Scratch]:
        if not isinstance(plan, SeriesPlan):
            return select(accepted, algebras.Qubit().advance(plan, state), state), scratch
        if not can_square(state.shape):
            return super().advance(plan, state, scratch, accepted)
        squared = accepted & (plan.size > LEAST_SQUARED_SIZE)

        def square(y: Array) -> Array:
            norm = jnp.where(squared, plan.size, 0)
            propagator = planes.expm(exponent_matrix(plan.series.expansion, squared, y.shape), norm)
            return select(squared, planes.matmul(propagator, y), y)

        series = plan.series.where(accepted)
        return sum_then_branch(series, state, scratch, squared.any(), square, lambda y: y)

    def undo(
        self, step: ReverseStep, y: Array, cotangent: Array, scratch: Scratch
    ) -> tuple[Attempt, Callable[[Array], Reversed]]:
        attempt, to_gradient = step.linearised(self.attempt, y)

        def finish(accepted: Array) -> Reversed:
            both = jnp.concatenate([y, cotangent], axis=2)
            both, history = self.advance(attempt.plan, both, scratch, accepted)
            earlier, its_cotangent = jnp.split(both, 2, axis=2)
            _, by_inputs = _transposed(attempt.plan, y, -its_cotangent, history, accepted)
            return Reversed(earlier, its_cotangent, to_gradient(by_inputs), history)

        return attempt, finish

    def pull_back(
        self,
        step: ReverseStep,
        ends: tuple[Array, Array],
        cotangent: Array,
        scratches: tuple[Scratch, Scratch],
        accepted: Array,
    ) -> Reversed:
        before = ends[0]
        attempt, to_gradient = step.linearised(self.attempt, before)
        _, history = super().advance(attempt.plan, before, scratches[0], accepted)
        cotangent, by_inputs = _transposed(attempt.plan, before, cotangent, history, accepted)
        return Reversed(before, cotangent, to_gradient(by_inputs), (history, scratches[1]))


def _transposed(
    plan: SeriesPlan, before: Array, cotangent: Array, history: Array, accepted: Array
) -> tuple[Array, Expansion]:
    """The cotangents of the state `before` a step that left this `history`, and of its inputs."""
    expansion, terms = plan.series.expansion, plan.series.where(accepted).terms
    by_series = series_vjp(expansion, terms, history, cotangent)
    squared = accepted & (plan.size > LEAST_SQUARED_SIZE)

    def with_squared_lanes(by_state: Array, by_inputs: Expansion) -> tuple[Array, Expansion]:
        matrix, vjp = jax.vjp(lambda x: exponent_matrix(x, squared, before.shape), expansion)
        norm = jnp.where(squared, plan.size, 0)
        earlier, by_matrix = exponential_vjp(matrix, norm, before, cotangent)
        return select(squared, earlier, by_state), added(by_inputs, *vjp(by_matrix))

    if not can_square(before.shape):
        return by_series
    return lax.cond(squared.any(), with_squared_lanes, lambda *same: same, *by_series)
