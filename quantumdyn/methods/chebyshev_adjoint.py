"""The reverse of a Chebyshev step, which stores none of its terms.

With X = -iH/x, the step is Σ a_k φ_k, where φ_{k+1} = φ_{k-1} + 2Xφ_k. Its transpose is Clenshaw's
recurrence b_k = a_k λ - 2X b_{k+1} + b_{k+2}, since X† = -X, and a change of X changes the loss by
Σ 2⟨b_k|δX φ_{k-1}⟩. In each of these the factor 2 is 1 at k = 1. The φ_k are needed from the last
down, so the recurrence is run up once, and then backward from its last two terms.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..linalg import planes
from ..linalg.bessel import orders_needed
from ..linalg.tables import row
from .base import Attempt, Goal
from .chebyshev import Chebyshev, Polynomial
from .generator import Generator, Interval
from .series import Expansion


class Plan(NamedTuple):
    polynomial: Polynomial

    @property
    def pulled(self) -> Expansion:
        """What reverse mode finds the cotangent of."""
        return self.polynomial.expansion


class _Descent(NamedTuple):
    """The two recurrences, each with its latest term of even order and of odd order."""

    even: Array
    odd: Array
    b_even: Array
    b_odd: Array
    slopes: Expansion


class ChebyshevAdjoint(Chebyshev):
    """`Chebyshev` for a gradient: its series are right for a first derivative too."""

    def _assess(self, generator: Generator, interval: Interval, goal: Goal) -> Attempt:
        assessment = super()._assess(generator, interval, goal)
        # A Hamiltonian of zero has a change that is not, so the polynomial must have some width.
        size = jnp.maximum(lax.stop_gradient(assessment.plan.size), 1)
        # A change of H changes φ_k by up to k²/x times as much, and k is below x + 40.
        tail = jnp.minimum(assessment.residual, 0.1 * goal.tol * size / (size + 40) ** 2)
        terms = orders_needed(size, jnp.maximum(lax.stop_gradient(tail), roundoff()))
        return assessment._replace(plan=Plan(assessment.plan._replace(size=size, terms=terms)))

    def advance(
        self, plan: Plan, state: Array, scratch: None, accepted: Array
    ) -> tuple[Array, None]:
        return super().advance(plan.polynomial, state, scratch, accepted)

    def _undo(
        self, plan: Plan, y: Array, cotangent: Array, scratch: None, accepted: Array
    ) -> tuple[Array, Array, Expansion, None]:
        """A step back in time: the earlier state, its cotangent, and that of `plan.pulled`."""
        backward = plan.polynomial.where(accepted)
        earlier = backward.apply(y)
        return earlier, *_pulled_back(backward, earlier, cotangent), scratch


def _pulled_back(backward: Polynomial, y: Array, cotangent: Array) -> tuple[Array, Expansion]:
    """The cotangents of `y` and of the expansion, through the step that `backward` undoes."""
    weights = backward.weights(jnp.ones_like(backward.size)[None]).reshape(-1, 2, y.shape[-1])
    # This adds `factor` times -X, since `backward` has the other sign.
    after, pairs = backward.recurrence(), (backward.terms.max() + 1) // 2

    def factor_of_pair(j: Array) -> Array:
        return jnp.where(j > 0, 2, 1).astype(y.dtype)

    def raise_pair(j: Array, latest: tuple[Array, Array]) -> tuple[Array, Array]:
        even, odd = latest
        odd = after(odd, even, -factor_of_pair(j))
        return after(even, odd, -2), odd

    def with_slope(slopes: Expansion, b: Array, phi: Array, factor: Array) -> Expansion:
        pull = jax.vjp(lambda expansion: expansion.apply(lambda j: phi), backward.expansion)[1]
        return jax.tree.map(jnp.add, slopes, *pull(planes.scale(-factor * backward.inverse, b)))

    def lower_pair(i: Array, latest: _Descent) -> _Descent:
        even, odd, b_even, b_odd, slopes = latest
        j = pairs - 1 - i
        (a_even, a_odd), factor = row(weights, j), factor_of_pair(j)
        even = after(even, odd, 2)
        b_odd = after(b_odd + planes.scale(a_odd, cotangent), b_even, 2)
        slopes = with_slope(slopes, b_odd, even, factor)
        odd = after(odd, even, factor)
        b_even = after(b_even + planes.scale(a_even, cotangent), b_odd, factor)
        # There is no term before φ_0.
        slopes = with_slope(slopes, b_even, odd, jnp.where(j > 0, factor, 0))
        return _Descent(even, odd, b_even, b_odd, slopes)

    zero = jnp.zeros_like(y)
    even, odd = lax.fori_loop(np.int32(0), pairs, raise_pair, (y, zero))
    start = _Descent(even, odd, zero, zero, jax.tree.map(jnp.zeros_like, backward.expansion))
    end = lax.fori_loop(np.int32(0), pairs, lower_pair, start)
    return end.b_even, end.slopes
