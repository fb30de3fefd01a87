"""The exponential in the Krylov space of the state.

With an orthonormal basis V of y, Hy, H²y, ... and the small matrix T = V†hHV, exp(-ishH) y is about
‖y‖ V exp(-isT) e₁ for every s up to 1 (Park and Light, J. Chem. Phys. 85, 5870).
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..linalg import planes
from ..linalg.elementary import phase_factor
from ..linalg.krylov import Space, krylov_space
from ..linalg.spectral import matmul
from ..linalg.tables import row
from .base import Method, affordable_states
from .generator import Generator, Interval
from .reverse import Derivative, Reversed, ReverseStep
from .series import Expansion, constant_expansion
from .step import Attempt, Goal, Plan, Scratch, State, added, select

# The save times that one space may serve.
_MOST_SAVES = 16


class KrylovPlan(NamedTuple):
    space: Space
    faint: Array  # as in `Goal`


def _ritz_pairs(matrix: Array) -> tuple[Array, Array]:
    """θ and W in exp(-isT) e₁ = Σ_ν exp(-isθ_ν) W[ν], for a symmetric, tridiagonal T."""
    below = jnp.diag(jnp.diagonal(matrix, -1), -1)
    values, vectors = jnp.linalg.eigh(jnp.diag(jnp.diagonal(matrix)) + below + below.T)
    return values, (vectors * vectors[:1]).T


def _by_diagonalising(matrix: Array, fractions: Array) -> Array:
    """The first column of exp(-is `matrix`) for each s, if it is symmetric and tridiagonal."""
    values, mixing = _ritz_pairs(matrix)
    phases = phase_factor(-fractions[:, None] * values[None])
    return matmul(phases, mixing.astype(phases.dtype))


def _mean_products(of_cotangent: Array, of_state: Array) -> Array:
    """M[a, b] = ∫₀¹ u_a(s)* v_b(s) ds, where u and v are exp(-isT) e₁ for these two matrices."""
    (left, left_mixing), (right, right_mixing) = _ritz_pairs(of_cotangent), _ritz_pairs(of_state)
    half_gaps = (left[:, None] - right[None]) / 2
    means = phase_factor(half_gaps)
    means *= jnp.sinc(half_gaps / np.pi).astype(means.dtype)
    return matmul(
        matmul(left_mixing.T.astype(means.dtype), means), right_mixing.astype(means.dtype)
    )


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

    def check(self, generator: Generator) -> None:
        self._require(generator, kets=True, constant=True, hermitian=self._hermitian)

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return True

    def attempt(
        self, generator: Generator, interval: Interval, goal: Goal, state: State
    ) -> Attempt:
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
        growth = jnp.where(count < most, most / count, 0.98 * jnp.exp(-excess / (most - 1)))
        growth = jnp.where(jnp.isnan(excess), 0.01, growth)
        rounding = 2 * rounding + 2 * count * roundoff()
        limit = jnp.where(length > 0, length * growth, np.inf)
        return Attempt(KrylovPlan(space, faint), 0 * length, rounding, excess <= 0, limit, tail)

    def advance(
        self, plan: Plan, state: State, scratch: Scratch, accepted: Array
    ) -> tuple[State, Scratch]:
        whole = jnp.ones((1, len(accepted)), state.dtype)
        return self.advance_past(plan, state, scratch, accepted, whole)[0][0], scratch

    def saves_in_a_step(self, generator: Generator) -> int:
        return min(_MOST_SAVES, affordable_states(generator) // 8)

    def advance_past(
        self, plan: KrylovPlan, state: Array, scratch: Scratch, accepted: Array, fractions: Array
    ) -> tuple[Array, Scratch]:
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

    def for_derivative(self, generator: Generator, derivative: Derivative) -> Method | None:
        return self if derivative.is_a_gradient else None

    def undo(
        self, step: ReverseStep, y: Array, cotangent: Array, scratch: Scratch
    ) -> tuple[Attempt, Callable[[Array], Reversed]]:
        # The state and its cotangent get a Krylov space each, and so both meet the error bound.
        both = jnp.concatenate([y, cotangent], axis=2)
        attempt = self.attempt(*step.now(), step.goal, both)

        def finish(accepted: Array) -> Reversed:
            moved, _ = self.advance(attempt.plan, both, scratch, accepted)
            earlier, its_cotangent = jnp.split(moved, 2, axis=2)
            expansion, to_gradient = step.vjp(constant_expansion)
            by_expansion = _integral_over_the_step(attempt.plan.space, expansion, accepted)
            return Reversed(earlier, its_cotangent, to_gradient(by_expansion), scratch)

        return attempt, finish


def _integral_over_the_step(space: Space, expansion: Expansion, accepted: Array) -> Expansion:
    """The cotangent of hH in a step backward, which changes the loss by -∫⟨λ(s)|-iδ(hH)|y(s)⟩ds.

    The state's spaces are the first half of the columns, and the cotangent's the second. In those
    bases the integral over s has a closed form, which leaves one action for each basis vector.
    """
    matrices = jnp.swapaxes(jnp.asarray(space.matrix.re), 0, 1)
    matrices = select(accepted, matrices, jnp.zeros_like(matrices))
    of_state, of_cotangent = jnp.split(matrices, 2, axis=2)
    means = jax.vmap(jax.vmap(_mean_products, 2, 2), 3, 3)(of_cotangent, of_state)
    columns = of_state.shape[2]
    own = space._replace(vectors=space.vectors[..., :columns, :], norms=space.norms[:columns])

    def with_vector(a: Array, total: Expansion) -> Expansion:
        mixed = own.combine(row(means, a)[None])[0]
        bra = -space.norms[None, None, columns:] * row(space.vectors, a)[:, :, columns:]
        mixed, bra = (jnp.where(accepted[None, None, None], x, 0) for x in (mixed, bra))
        vjp = jax.vjp(lambda x: x.apply(lambda j: mixed), expansion)[1]
        return added(total, *vjp(bra))

    zero = jax.tree.map(jnp.zeros_like, expansion)
    return lax.fori_loop(np.int32(0), space.length.max(), with_vector, zero)


class Arnoldi(Krylov):
    """`Lanczos` for an H that need not be Hermitian, with 24 states that are kept orthogonal."""

    _hermitian = False
    _most_vectors = 24
