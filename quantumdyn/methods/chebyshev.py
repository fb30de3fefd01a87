"""The exponential of a Hermitian operator, by Chebyshev polynomials.

With ‖H‖ <= x and φ_k = (-i)ᵏ T_k(H/x) y, exp(-isH) y = J₀(sx) φ₀ + 2 Σ J_k(sx) φ_k. Both the
recurrence φ_{k+1} = φ_{k-1} - 2i (H/x) φ_k and the weights are real on planes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..linalg import planes
from ..linalg.bessel import LARGEST_ARGUMENT, ORDERS, bessel, orders_needed
from ..linalg.tables import row, with_row
from ..operators.kernel import LARGE_STATE
from .base import Attempt, Goal, Method, affordable_states
from .generator import Generator, Interval
from .rows import Energies, to_planes, to_rows
from .series import FAINTEST_ORDER, Expansion, constant_expansion

_MOST_SAVES = 32


class Polynomial(NamedTuple):
    """exp(-iH) for a constant `expansion` with ‖H‖ <= `size`."""

    expansion: Expansion
    size: Array
    terms: Array

    @classmethod
    def within(
        cls, tail: Array, expansion: Expansion, size: Array, faint: Array | None = None
    ) -> "Polynomial":
        """In the `faint` lanes it goes on for the elements that a weak drive feeds."""
        if faint is None:
            return cls(expansion, size, orders_needed(size, tail))
        # They are derivatives of the polynomial, which converge slowly at the spectrum's ends.
        terms = orders_needed(size, jnp.where(faint, roundoff(), tail))
        return cls(expansion, size, jnp.where(faint, terms + FAINTEST_ORDER, terms))

    def where(self, accepted: Array) -> "Polynomial":
        """The identity in the other lanes."""
        size, terms = jnp.where(accepted, self.size, 0), jnp.where(accepted, self.terms, 1)
        return Polynomial(self.expansion, size, terms)

    def weights(self, fractions: Array) -> Array:
        """`(orders, fractions, lanes)`."""
        k = np.arange(ORDERS, dtype=np.int32)[:, None, None]
        weights = bessel(fractions * self.size[None]) * np.where(k, 2, 1).astype(fractions.dtype)
        return jnp.where(k < self.terms[None, None], weights, 0)

    @property
    def inverse(self) -> Array:
        return jnp.where(self.size > 0, 1 / self.size, 0)

    def recurrence(self) -> Callable[[Array, Array, Any], Array]:
        """`earlier` - i `factor` (H/x) `latest`."""
        inverse = self.inverse

        def after(earlier: Array, latest: Array, factor: Any) -> Array:
            constant = tuple(
                (factor * inverse * c, kernel) for c, kernel in self.expansion.constant
            )
            return Expansion(constant).added_to(earlier, latest)

        return after

    def apply(self, y: Array) -> Array:
        """By Clenshaw's recurrence, which holds `y` and two states that are updated in place."""
        weights = self.weights(jnp.ones_like(self.size)[None]).reshape(-1, 2, len(self.size))
        after, pairs, inverse = self.recurrence(), (self.terms.max() + 1) // 2, self.inverse
        if energies := Energies.of(self.expansion.constant):
            y = to_rows(y)

        def lower(earlier: Array, weight: Array, factor: Any, latest: Array) -> Array:
            if energies:
                return energies.stepped(earlier, weight, y, factor * inverse, latest)
            return after(earlier + planes.scale(weight, y), latest, factor)

        def lower_pair(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            even, odd = (x.reshape(y.shape) for x in carry)
            first, second = row(weights, pairs - 1 - i)
            odd = lower(odd, second, 2, even)
            even = lower(even, first, jnp.where(i < pairs - 1, 2, 1).astype(first.dtype), odd)
            return even.reshape(zero.shape), odd.reshape(zero.shape)

        # XLA may reorder the axes of length one, and then copy a state for each of its uses.
        zero = jnp.zeros(y.shape if y.size < LARGE_STATE else y.size, y.dtype)
        final = lax.fori_loop(np.int32(0), pairs, lower_pair, (zero, zero))[0].reshape(y.shape)
        return to_planes(final) if energies else final

    def apply_at(self, fractions: Array, y: Array) -> Array:
        """exp(-isH) y for `(count, lanes)` values of s. They share every action of H."""
        return self.mixed(self.weights(fractions), y, 1 << len(fractions).bit_length())

    def mixed(self, weights: Array, y: Array, block: int) -> Array:
        """Σ_k `weights[k, b]` φ_k for each b. One matrix product mixes a `block` of terms."""
        after, pairs, count = self.recurrence(), (self.terms.max() + 1) // 2, weights.shape[1]
        weights = weights.reshape(-1, block, *weights.shape[1:])

        def next_pair(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            even, odd, terms = carry
            odd = after(odd, even, jnp.where(j > 0, 2, 1).astype(y.dtype))
            terms = with_row(with_row(terms, 2 * j % block, even), 2 * j % block + 1, odd)
            return after(even, odd, 2), odd, terms

        def add_block(i: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
            end = jnp.minimum((i + 1) * (block // 2), pairs)
            # Rows left over from the block before have no weight.
            running = lax.fori_loop(i * (block // 2), end, next_pair, carry[0])
            return running, carry[1] + planes.mixtures(row(weights, i), running[2])

        def zeros(rows: int) -> Array:
            return jnp.zeros((rows, *y.shape), y.dtype)

        start = ((y, jnp.zeros_like(y), zeros(block)), zeros(count))
        return lax.fori_loop(np.int32(0), -(-2 * pairs // block), add_block, start)[1]


class Chebyshev(Method):
    """exp(-iHt) as a Chebyshev series, for a Hermitian H that is constant or piecewise constant.

    It takes little more than one action of H for each radian of half its spectral range, whatever
    the state, and holds three states. The range is a rigorous bound from the structure of H. One
    series serves up to 32 save times.
    """

    order = None

    def _check(self, generator: Generator) -> None:
        self._require(generator, kets=True, constant=True, hermitian=True)

    def resolves_faint_parts(self, generator: Generator) -> bool:
        return True

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        return LARGEST_ARGUMENT / generator.constant_norm(t)

    def _assess(self, generator: Generator, interval: Interval, goal: Goal) -> Attempt:
        rate, rounding = generator.rate_and_rounding(interval, [])
        tail = jnp.maximum(0.5 * goal.per_time * jnp.abs(interval.h), roundoff())
        size, zero = jnp.abs(interval.h) * rate, jnp.zeros_like(rate)
        plan = Polynomial.within(tail, constant_expansion(generator, interval), size, goal.faint)
        trusted = size <= 1.01 * LARGEST_ARGUMENT
        return Attempt(plan, zero, rounding + 8 * roundoff(), trusted, zero + np.inf, tail)

    def advance(self, plan: Any, state: Any, scratch: Any, accepted: Array) -> tuple[Any, Any]:
        return plan.where(accepted).apply(state), scratch

    def saves_in_a_step(self, generator: Generator) -> int:
        return min(_MOST_SAVES, affordable_states(generator) // 6)

    def advance_past(
        self, plan: Any, state: Array, scratch: Any, accepted: Array, fractions: Array
    ) -> tuple[Array, Any]:
        return plan.where(accepted).apply_at(fractions, state), scratch

    def working_numbers(self, generator: Generator) -> int:
        return (8 + 6 * self.saves_in_a_step(generator)) * generator.numbers
