"""The exponential in the Krylov space of the state.

With an orthonormal basis V of y, Hy, H²y, ... and the small matrix T = V†hHV, exp(-ishH) y is about
‖y‖ V exp(-isT) e₁ for every s up to 1 (Park and Light, J. Chem. Phys. 85, 5870).
"""

import functools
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
from .exponential import can_square
from .generator import Generator, Interval
from .reverse import Derivative, Parameters, Reversed, ReverseStep
from .series import Expansion, constant_expansion
from .step import Attempt, Goal, Plan, Scratch, State, added, select

# The save times that one space may serve.
_MOST_SAVES = 16
# The bound on ‖h H‖ in a gradient's step by `Arnoldi`. A state at rest would allow any step, but
# its cotangent crosses that in many parts, which `max_steps` does not count.
_LONGEST_REVERSED = 1024.0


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
    generator, norm = -1j * matrix, jnp.linalg.norm(matrix)
    return jax.vmap(lambda s: _expm(s.astype(generator.dtype) * generator, s * norm)[:, 0])(
        fractions
    )


def _expm(matrix: Array, norm: Array) -> Array:
    """The exponential of a small complex matrix, given a bound on its norm."""
    return planes.to_complex(
        planes.expm(planes.from_complex(matrix)[..., None], norm[None])[..., 0]
    )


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

    A step is ‖ψ‖ V exp(-itV†HV) e₁, for an orthonormal basis V of ψ, Hψ, H²ψ, ….

    Examples:
        >>> a, vacuum = qd.destroy(100), qd.basis(100, 0)
        >>> result = qd.sesolve(a + a.dag(), vacuum, [0, 2], method=qd.methods.Lanczos())
        >>> print(f"{qd.expect(qd.number(100), result.final):.4f}")  # displaced by -it
        4.0000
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
    """`Lanczos` for an H that need not be Hermitian, with 24 states that are kept orthogonal.

    Examples:
        >>> H, method = qd.sigmax() - 0.5j, qd.methods.Arnoldi()
        >>> final = qd.sesolve(H, [1, 0], [0, 1], method=method).final
        >>> print(f"{np.linalg.norm(final) ** 2:.4f}")  # the probability decays as exp(-t)
        0.3679
    """

    _hermitian = False
    _most_vectors = 24

    def for_derivative(self, generator: Generator, derivative: Derivative) -> Method | None:
        # Squaring is cheaper for a small matrix, and a unitary motion needs no checkpoints.
        suits = not generator.hermitian and not can_square(generator.shape)
        return self if suits and derivative.is_a_gradient else None

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        if not goal.derivatives:
            return super().longest_step(generator, t, left, goal)
        return _LONGEST_REVERSED / generator.constant_norm(t)

    def pull_back(
        self,
        step: ReverseStep,
        ends: tuple[Array, Array],
        cotangent: Array,
        scratches: tuple[Scratch, Scratch],
        accepted: Array,
    ) -> Reversed:
        """With A = -ihH, the step adds ∫⟨λ(s)|δA|y(s)⟩ds to the loss, where λ' = -A†λ.

        The state's Krylov space gives y(s) over the whole step. Its length says nothing of the
        cotangent, which goes back in *parts*, each as long as a space of its own allows.
        """
        (generator, interval), before = step.now(), ends[0]
        attempt, most = (
            self.attempt(generator, interval, step.goal, before),
            self._dimension(generator),
        )
        of_state, adjoint = attempt.plan.space, constant_expansion(generator, interval).transposed()

        def undo_part(carry: tuple[Array, Array, Parameters]) -> tuple[Array, Array, Parameters]:
            left, cotangent, gradient = carry
            is_active = left > 0
            # Each part may leave its share of the error that the state's space was allowed.
            allowed = jnp.where(is_active, attempt.truncation * left, 1)
            of_cotangent = krylov_space(
                lambda v: planes.times_i(planes.scale(left, adjoint.apply(lambda j: v))),
                cotangent,
                most,
                allowed,
                hermitian=False,
            )
            # A shorter part has the same basis, and a bound that falls as its length to the `most`.
            excess = of_cotangent.log_error.max(0) - jnp.log(allowed)
            share = jnp.where(jnp.isfinite(excess) & (excess > 0), jnp.exp(-excess / (most - 1)), 1)
            # The part is rounded so that it ends exactly where the next begins.
            start = left - share * left
            share = jnp.where(is_active, (left - start) / left, 0)

            S, T = (_matrices(space, is_active) for space in (of_cotangent, of_state))
            by_lane = jax.vmap(jax.vmap(_over_a_part, (2, 2, None, None, None), -1), -1, -1)
            weights, products = by_lane(S, T, share, start, left - start)
            bras = of_cotangent.norms[None, None, None] * of_cotangent.vectors
            bras, kets = (_side_by_side(x, is_active) for x in (bras, of_state.combine(products)))
            to_gradient = step.vjp(functools.partial(_acted, y=kets))[1]
            earlier = select(is_active, of_cotangent.combine(weights[None])[0], cotangent)
            # A part that is lost in rounding would repeat for ever.
            is_stuck = is_active & (start == left)
            earlier = select(is_stuck, earlier * np.nan, earlier)
            return jnp.where(is_stuck, 0, start), earlier, added(gradient, to_gradient(bras))

        zeros = [jnp.zeros_like(x) for x in step.parameters]
        start = accepted.astype(before.dtype), cotangent, zeros
        _, cotangent, gradient = lax.while_loop(lambda own: (own[0] > 0).any(), undo_part, start)
        return Reversed(before, cotangent, gradient, scratches)


def _acted(generator: Generator, interval: Interval, y: Array) -> Array:
    """-ihH y."""
    return constant_expansion(generator, interval).apply(lambda j: y)


def _matrices(space: Space, lanes: Array) -> Array:
    """The complex `(dimension, dimension, k, lanes)` matrices T, and zeros in the other lanes."""
    parts = (select(lanes, part, jnp.zeros_like(part)) for part in space.matrix.parts)
    return jnp.swapaxes(lax.complex(*parts), 0, 1)


def _side_by_side(states: Array, lanes: Array) -> Array:
    """A stack of states as the columns of one, so that one matrix product serves them all."""
    columns = jnp.moveaxis(states, 0, 2).reshape(*states.shape[1:3], -1, states.shape[-1])
    return select(lanes, columns, jnp.zeros_like(columns))


def _over_a_part(
    of_cotangent: Array, of_state: Array, share: Array, start: Array, length: Array
) -> tuple[Array, Array]:
    """u(0) and M[a, b] = ∫ u_a(x)* v_b(x) ds, where s = `start` + x·`length` for x from 0 to 1.

    Here u = exp(-i(1 - x)·`share`·S) e₁ and v = exp(-isT) e₁, for the cotangent's matrix S and the
    state's T. Such an integral is a corner of one exponential of twice the size (Van Loan, IEEE
    Trans. Automat. Control 23, 395).
    """
    size, (share, span) = len(of_state), (x.astype(of_state.dtype) for x in (share, length))
    first = _by_squaring(of_state, start[None])[0]
    corner = jnp.zeros_like(of_state).at[0].set(first)
    left, right = (-1j * share * of_cotangent).conj(), (-1j * span * of_state).T
    both = jnp.block([[left, corner], [jnp.zeros_like(corner), right]])
    exponential = _expm(both, jnp.linalg.norm(both))
    return exponential[:size, 0].conj(), span * exponential[:size, size:]
