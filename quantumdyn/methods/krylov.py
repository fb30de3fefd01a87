"""The exponential in the Krylov space of the state."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..linalg import planes
from ..linalg.elementary import phase_factor
from ..linalg.krylov import Space, krylov_space
from ..linalg.spectral import matmul
from .base import Attempt, Goal, Method, affordable_states, select
from .generator import Generator, Interval
from .series import constant_expansion

_MOST_SAVES = 16


class Plan(NamedTuple):
    space: Space
    faint: Array  # as in `Goal`


def _by_diagonalising(matrix: Array, fractions: Array) -> Array:
    """The first column of exp(-is `matrix`) for each s, if it is symmetric and tridiagonal."""
    below = jnp.diag(jnp.diagonal(matrix, -1), -1)
    values, vectors = jnp.linalg.eigh(jnp.diag(jnp.diagonal(matrix)) + below + below.T)
    phases = phase_factor(-fractions[:, None] * values[None])
    mixing = (vectors * vectors[:1]).T.astype(phases.dtype)
    return matmul(phases, mixing)


def _by_squaring(matrix: Array, fractions: Array) -> Array:
    """The same for any matrix. It is slower, but rounds small elements by their own size."""
    generator, norm = planes.from_complex(-1j * matrix)[..., None], jnp.linalg.norm(matrix)

    def column(s: Array) -> Array:
        return planes.to_complex(planes.expm(s * generator, (s * norm)[None])[..., 0])[:, 0]

    return jax.vmap(column)(fractions)


class Krylov(Method):
    order = None
    _hermitian: ClassVar[bool]
    _most_vectors: ClassVar[int]

    def _dimension(self, generator: Generator) -> int:
        return min(self._most_vectors, max(affordable_states(generator), 12))

    def _check(self, generator: Generator) -> None:
        self._require(generator, kets=True, constant=True, hermitian=self._hermitian)

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return True

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        return jnp.full_like(t, np.inf)

    def attempt(self, generator: Generator, interval: Interval, goal: Goal, state: Any) -> Attempt:
        _, rounding = generator.rate_and_rounding(interval, [])
        length, most = jnp.abs(interval.h), self._dimension(generator)
        tail = jnp.maximum(0.5 * goal.per_time * length, roundoff())
        # Each action of a weak drive lowers the bound by the drive's strength, so the space would
        # end before it held the levels that g² is read from.
        faint = jnp.zeros(tail.shape, bool) if goal.faint is None else goal.faint
        tail = jnp.where(faint, roundoff() ** 2 * tail, tail)
        expansion = constant_expansion(generator, interval)
        space = krylov_space(
            lambda v: planes.times_i(expansion.apply(lambda j: v)),
            state,
            most,
            tail,
            hermitian=self._hermitian,
        )
        excess, count = space.log_error.max(0) - jnp.log(tail), space.length.astype(length.dtype)
        # The bound grows as the step to the power `count`, and the error allowed as the step.
        stretch = jnp.where(count < most, most / count, 0.98 * jnp.exp(-excess / (most - 1)))
        stretch = jnp.where(jnp.isnan(excess), 0.01, stretch)
        rounding = 2 * rounding + 2 * count * roundoff()
        limit = jnp.where(length > 0, length * stretch, np.inf)
        return Attempt(Plan(space, faint), 0 * length, rounding, excess <= 0, limit, tail)

    def advance(self, plan: Any, state: Any, scratch: Any, accepted: Array) -> tuple[Any, Any]:
        whole = jnp.ones((1, len(accepted)), state.dtype)
        return self.advance_past(plan, state, scratch, accepted, whole)[0][0], scratch

    def saves_in_a_step(self, generator: Generator) -> int:
        return min(_MOST_SAVES, affordable_states(generator) // 8)

    def advance_past(
        self, plan: Plan, state: Array, scratch: Any, accepted: Array, fractions: Array
    ) -> tuple[Array, Any]:
        matrix = plan.space.matrix.map(lambda part: select(accepted, part, jnp.zeros_like(part)))
        joined = matrix.re if matrix.im is None else lax.complex(*matrix.parts)

        def weights_by(way: Callable[[Array, Array], Array]) -> Array:
            by_lane = jax.vmap(jax.vmap(way, (2, None), 2), (3, 1), 3)
            return by_lane(jnp.swapaxes(jnp.asarray(joined), 0, 1), fractions)

        weights = weights_by(_by_diagonalising if self._hermitian else _by_squaring)
        if self._hermitian:
            faint = plan.faint & accepted
            weights = lax.cond(
                faint.any(),
                lambda x: select(faint, weights_by(_by_squaring), x),
                lambda x: x,
                weights,
            )
        inside = plan.space.combine(weights)
        return select(accepted, inside, jnp.broadcast_to(state, inside.shape)), scratch

    def working_numbers(self, generator: Generator) -> int:
        states = 8 + self._dimension(generator) + 4 * self.saves_in_a_step(generator)
        return states * generator.numbers


class Lanczos(Krylov):
    """exp(-iHt) in a Krylov space, for a Hermitian H that is constant or piecewise constant.

    Its cost follows the energies that the state has, not all those of H, so it suits large Fock
    spaces, and dense matrices, whose norm is hard to bound. It holds up to 40 states.
    """

    _hermitian = True
    _most_vectors = 40


class Arnoldi(Krylov):
    """`Lanczos` for an H that need not be Hermitian, with 24 states that are kept orthogonal."""

    _hermitian = False
    _most_vectors = 24
