"""Steps that are each one Chebyshev series, which `polynomial.py` sums."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._precision import roundoff
from ..linalg.bessel import LARGEST_ARGUMENT
from .base import Method, affordable_states
from .generator import Generator, Interval
from .polynomial import Polynomial
from .reverse import Derivative, Reversed, ReverseStep
from .series import constant_expansion
from .step import Attempt, Goal, Plan, Scratch, State

# The save times that one series may serve. Each holds a state, and adds to every term's work.
_MOST_SAVES = 32


class Chebyshev(Method):
    """exp(-iHt) as a Chebyshev series, for a Hermitian H that is constant or piecewise constant.

    It takes little more than one action of H for each radian of half its spectral range, whatever
    the state, and holds three states. The range is a rigorous bound from the structure of H. One
    series serves up to 32 save times.

    For H = c + rX with the spectrum of X in [-1, 1], it is exp(-ict) Σ (2 - δ_k0) (-i)ᵏ J_k(rt)
    T_k(X).

    Examples:
        >>> Jx, up = qd.jmat(5, "x"), qd.basis(11, 0)
        >>> result = qd.sesolve(Jx, up, [0, np.pi], method=qd.methods.Chebyshev())
        >>> print(f"{qd.expect(qd.jmat(5, 'z'), result.final):.4f}")  # half a turn of a spin 5
        -5.0000
    """

    order = None

    def check(self, generator: Generator) -> None:
        self._require(generator, kets=True, constant=True, hermitian=True)

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return True

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        return LARGEST_ARGUMENT / generator.constant_norm(t)

    def attempt(
        self, generator: Generator, interval: Interval, goal: Goal, state: State
    ) -> Attempt:
        rate, rounding = generator.rate_and_rounding(interval, [])
        tail = jnp.maximum(0.5 * goal.per_time * jnp.abs(interval.h), roundoff())
        size, zero = jnp.abs(interval.h) * rate, jnp.zeros_like(rate)
        expansion = constant_expansion(generator, interval)
        if goal.derivatives:
            plan = Polynomial.for_derivatives(tail, goal.tol, expansion, size)
        else:
            plan = Polynomial.within(tail, expansion, size, goal.faint)
        trusted = size <= 1.01 * LARGEST_ARGUMENT
        return Attempt(plan, zero, rounding + 8 * roundoff(), trusted, zero + np.inf, tail)

    def advance(
        self, plan: Plan, state: State, scratch: Scratch, accepted: Array
    ) -> tuple[State, Scratch]:
        return plan.where(accepted).apply(state), scratch

    def for_derivative(self, generator: Generator, derivative: Derivative) -> Method | None:
        return self if derivative.is_a_gradient else None

    def undo(
        self, step: ReverseStep, y: Array, cotangent: Array, scratch: Scratch
    ) -> tuple[Attempt, Callable[[Array], Reversed]]:
        attempt, to_gradient = step.linearised(self.attempt, y)

        def finish(accepted: Array) -> Reversed:
            earlier, its_cotangent, by_inputs = attempt.plan.where(accepted).undo(y, cotangent)
            return Reversed(earlier, its_cotangent, to_gradient(by_inputs), scratch)

        return attempt, finish

    def saves_in_a_step(self, generator: Generator) -> int:
        return min(_MOST_SAVES, affordable_states(generator) // 6)

    def advance_past(
        self, plan: Polynomial, state: Array, scratch: Scratch, accepted: Array, fractions: Array
    ) -> tuple[Array, Scratch]:
        return plan.where(accepted).apply_at(fractions, state), scratch

    def working_numbers(self, generator: Generator) -> int:
        return (8 + 6 * self.saves_in_a_step(generator)) * generator.numbers
