"""The exponential of a constant Hermitian operator as a Chebyshev series, and its reverse.

With ‖H‖ <= x and φ_k = (-i)ᵏ T_k(H/x) y, exp(-isH) y = J₀(sx) φ₀ + 2 Σ J_k(sx) φ_k (Tal-Ezer and
Kosloff, J. Chem. Phys. 81, 3967). Both the recurrence φ_{k+1} = φ_{k-1} - 2i (H/x) φ_k and the
weights are real on planes. Terms are taken in pairs, so that two states take turns with no copy.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import roundoff
from ..linalg import planes
from ..linalg.bessel import ORDERS, bessel, orders_needed
from ..linalg.tables import row, with_row
from ..operators.kernel import LARGE_STATE
from .rows import Energies, to_planes, to_rows
from .series import FAINTEST_ORDER, Expansion
from .step import added

# The latest terms of even and of odd order, and a block of stored ones.
_Terms = tuple[Array, Array, Array]


class Polynomial(NamedTuple):
    """exp(-iH) for a constant `expansion` with ‖H‖ <= `size`."""

    expansion: Expansion
    size: Array
    terms: Array

    @classmethod
    def within(
        cls, tail: Array, expansion: Expansion, size: Array, faint: Array | None = None
    ) -> "Polynomial":
        """The shortest series whose error is below `tail`.

        In the `faint` lanes it goes on for the elements that a weak drive feeds.
        """
        if faint is None:
            return cls(expansion, size, orders_needed(size, tail))
        # They are derivatives of the polynomial, which converge slowly at the spectrum's ends.
        terms = orders_needed(size, jnp.where(faint, roundoff(), tail))
        return cls(expansion, size, jnp.where(faint, terms + FAINTEST_ORDER, terms))

    @classmethod
    def for_derivatives(
        cls, tail: Array, tol: Array, expansion: Expansion, size: Array
    ) -> "Polynomial":
        """One whose first derivative by H is right too, to a tenth of `tol`."""
        # A Hamiltonian of zero has a change that is not, so the polynomial must have some width.
        size = jnp.maximum(lax.stop_gradient(size), 1)
        # A change of H changes φ_k by up to k²/x times as much, and k is below x + 40.
        tail = jnp.minimum(tail, 0.1 * tol * size / (size + 40) ** 2)
        tail = jnp.maximum(lax.stop_gradient(tail), roundoff())
        return cls(expansion, size, orders_needed(size, tail))

    @property
    def inputs(self) -> Expansion:
        """What reverse mode finds the cotangent of."""
        return self.expansion

    def where(self, accepted: Array) -> "Polynomial":
        """The identity in the other lanes."""
        size, terms = jnp.where(accepted, self.size, 0), jnp.where(accepted, self.terms, 1)
        return Polynomial(self.expansion, size, terms)

    def weights(self, fractions: Array) -> Array:
        """Those of the φ_k at these fractions s of the step: `(orders, fractions, lanes)`."""
        k = np.arange(ORDERS, dtype=np.int32)[:, None, None]
        weights = bessel(fractions * self.size[None]) * np.where(k, 2, 1).astype(fractions.dtype)
        return jnp.where(k < self.terms[None, None], weights, 0)

    @property
    def inverse(self) -> Array:
        return jnp.where(self.size > 0, 1 / self.size, 0)

    def recurrence(self) -> Callable[[Array, Array, Array | int], Array]:
        """The function of (`earlier`, `latest`, f) that gives `earlier` - i f (H/x) `latest`."""
        inverse = self.inverse

        def after(earlier: Array, latest: Array, factor: Array | int) -> Array:
            constant = tuple(
                (factor * inverse * c, kernel) for c, kernel in self.expansion.constant
            )
            return Expansion(constant).added_to(earlier, latest)

        return after

    def apply(self, y: Array) -> Array:
        """exp(-iH) y by Clenshaw's recurrence, which updates two states in place."""
        weights = self.weights(jnp.ones_like(self.size)[None]).reshape(-1, 2, len(self.size))
        after, pairs, inverse = self.recurrence(), (self.terms.max() + 1) // 2, self.inverse
        if energies := Energies.of(self.expansion.constant):
            y = to_rows(y)

        def lower(earlier: Array, weight: Array, factor: Array | int, latest: Array) -> Array:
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

        def next_pair(j: Array, carry: _Terms) -> _Terms:
            even, odd, terms = carry
            odd = after(odd, even, jnp.where(j > 0, 2, 1).astype(y.dtype))
            terms = with_row(with_row(terms, 2 * j % block, even), 2 * j % block + 1, odd)
            return after(even, odd, 2), odd, terms

        def add_block(i: Array, carry: tuple[_Terms, Array]) -> tuple[_Terms, Array]:
            end = jnp.minimum((i + 1) * (block // 2), pairs)
            # Rows left over from the block before have no weight.
            running = lax.fori_loop(i * (block // 2), end, next_pair, carry[0])
            return running, carry[1] + planes.mixtures(row(weights, i), running[2])

        def zeros(rows: int) -> Array:
            return jnp.zeros((rows, *y.shape), y.dtype)

        start = ((y, jnp.zeros_like(y), zeros(block)), zeros(count))
        return lax.fori_loop(np.int32(0), -(-2 * pairs // block), add_block, start)[1]

    def undo(self, y: Array, cotangent: Array) -> tuple[Array, Array, Expansion]:
        """For a step backward in time: the earlier state and cotangent, and that of `inputs`."""
        earlier = self.apply(y)
        return earlier, *_transposed(self, earlier, cotangent)


class _Descent(NamedTuple):
    """The two recurrences, each with its latest term of even order and of odd order."""

    even: Array
    odd: Array
    b_even: Array
    b_odd: Array
    gradient: Expansion


def _transposed(backward: Polynomial, y: Array, cotangent: Array) -> tuple[Array, Expansion]:
    """The cotangents of `y` and of the expansion, through the step that `backward` undoes.

    With X = -iH/x, the step is Σ a_k φ_k, where φ_{k+1} = φ_{k-1} + 2Xφ_k. Its transpose is
    Clenshaw's recurrence b_k = a_k λ - 2X b_{k+1} + b_{k+2}, since X† = -X, and a change of X
    changes the loss by Σ 2⟨b_k|δX φ_{k-1}⟩. In each of these the factor 2 is 1 at k = 1. The φ_k
    are needed from the last down, so the recurrence is run up once, and then backward from its last
    two terms. No term is stored.
    """
    weights = backward.weights(jnp.ones_like(backward.size)[None]).reshape(-1, 2, y.shape[-1])
    # This adds `factor` times -X, since `backward` has the other sign.
    after, pairs = backward.recurrence(), (backward.terms.max() + 1) // 2

    def factor_of_pair(j: Array) -> Array:
        return jnp.where(j > 0, 2, 1).astype(y.dtype)

    def raise_pair(j: Array, latest: tuple[Array, Array]) -> tuple[Array, Array]:
        even, odd = latest
        odd = after(odd, even, -factor_of_pair(j))
        return after(even, odd, -2), odd

    def with_overlap(gradient: Expansion, b: Array, phi: Array, factor: Array) -> Expansion:
        vjp = jax.vjp(lambda expansion: expansion.apply(lambda j: phi), backward.expansion)[1]
        return added(gradient, *vjp(planes.scale(-factor * backward.inverse, b)))

    def lower_pair(i: Array, latest: _Descent) -> _Descent:
        even, odd, b_even, b_odd, gradient = latest
        j = pairs - 1 - i
        (a_even, a_odd), factor = row(weights, j), factor_of_pair(j)
        even = after(even, odd, 2)
        b_odd = after(b_odd + planes.scale(a_odd, cotangent), b_even, 2)
        gradient = with_overlap(gradient, b_odd, even, factor)
        odd = after(odd, even, factor)
        b_even = after(b_even + planes.scale(a_even, cotangent), b_odd, factor)
        # There is no term before φ_0.
        gradient = with_overlap(gradient, b_even, odd, jnp.where(j > 0, factor, 0))
        return _Descent(even, odd, b_even, b_odd, gradient)

    zero = jnp.zeros_like(y)
    even, odd = lax.fori_loop(np.int32(0), pairs, raise_pair, (y, zero))
    start = _Descent(even, odd, zero, zero, jax.tree.map(jnp.zeros_like, backward.expansion))
    end = lax.fori_loop(np.int32(0), pairs, lower_pair, start)
    return end.b_even, end.gradient
