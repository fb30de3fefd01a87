"""A Chebyshev step in single precision, refined once by its residual in double.

With A = -ihH and a central energy e, u(s) = exp(ies) exp(sA) y obeys u' = (A + ie)u.

1. A series in single precision gives the Legendre coefficients of u on [0, 1].
2. That polynomial's residual is found in double precision, by one action for each coefficient.
3. A second series in single precision carries the residual to the end of the step. What it
   rounds is a millionth of the state.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from .._precision import get_precision
from ..linalg import planes
from ..linalg.bessel import LARGEST_ARGUMENT, bessel
from ..linalg.elementary import cos_and_sin
from ..linalg.tables import row, with_row
from .base import Assessment, Goal, affordable_states, select
from .chebyshev import Chebyshev, Polynomial
from .generator import Generator, Interval
from .series import Expansion

_SINGLE_ROUNDOFF = 2.0**-24
_TAIL = 2e-8
# The ‖h H‖ of a step. A shorter one would take as many actions in double as `Chebyshev` does.
_SHORTEST, _LONGEST = 20.0, 200.0
# Enough terms and quadrature nodes for the longest.
_ORDERS, _NODES, _BLOCK = 256, 160, 32
# The refined error is about this times ‖h H‖².
_NOISE = 8e-15
_FEWEST_COEFFICIENTS, _MOST_COEFFICIENTS = 32, 48
# The coefficients that u needs beyond one for each two radians of its fastest part.
_MARGIN = 18
# Coefficients that matter to the residual, and those that are surely more than rounding.
_KEPT, _SIGNIFICANT = 3e-7, 1e-5
# A state's energies are taken to lie within this many standard deviations of their mean.
_DEVIATIONS = 7


class Refined(NamedTuple):
    state: Array
    error: Array
    actions: Array  # `(2, lanes)`, in single and in double precision
    significant: Array  # how many coefficients were


def _lowered(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(np.float32), tree)


def _act(expansion: Expansion, y: Array) -> Array:
    return expansion.apply(lambda j: y)


def _largest_norm(y: Array) -> Array:
    return jnp.sqrt(planes.column_products(y, y).max(0))


@functools.cache
def _rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's nodes on [0, 1] and then 1, and each node's weight in each Legendre moment."""
    x, w = legendre.leggauss(_NODES)
    return np.append((x + 1) / 2, 1), legendre.legvander(x, count - 1) * w[:, None] / 2


def _weights(series: Polynomial, centre: Array, count: int) -> tuple[Array, Array, Array]:
    """For each term of the series, the Legendre moments of its weight in u, and its weight at 1.

    The moments come as real and imaginary `(orders, count, lanes)`.
    """
    nodes, to_moments = _rule(count)
    k = np.arange(_ORDERS, dtype=np.int32)[:, None, None]
    weights = bessel(nodes[:, None] * series.size[None])[:_ORDERS] * np.where(k, 2.0, 1.0)
    weights = jnp.where(k < series.terms[None, None], weights, 0)
    re, im = (
        jnp.einsum("kql,qj->kjl", weights[:, :-1] * part[None], to_moments, precision="highest")
        for part in cos_and_sin(nodes[:-1, None] * centre[None])
    )
    return re, im, weights[:, -1:]


def _residuals(
    expansion: Expansion, centre: Array, coefficients: Array, used: Array, y: Array
) -> tuple[Array, Array, Array]:
    """The coefficients of (A + ie)u - u' in their place, and the values u(0) and u(1)."""

    def lower(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The sums of the higher coefficients of the other parity, and of the same.
        table, other, same = carry
        j = used.max() - 1 - i
        c = select(j < used, row(table, j).astype(y.dtype), jnp.zeros_like(y))
        slope = (4 * j + 2).astype(y.dtype) * other
        residual = _act(expansion, c) + planes.scale(centre, planes.times_i(c)) - slope
        return with_row(table, j, residual.astype(table.dtype)), same + c, other

    zero = jnp.zeros_like(y)
    table, even, odd = lax.fori_loop(np.int32(0), used.max(), lower, (coefficients, zero, zero))
    return table, even - odd, even + odd


def _carried(series: Polynomial, weights: Array, sources: Array) -> tuple[Array, Array]:
    """Σ_k (-i)ᵏ T_k Σ_j `weights[k, j]` `sources[j]`, and the summed norms of its partial sums."""
    after, pairs = series.recurrence(), (series.terms.max() + 1) // 2
    blocks = -(-2 * pairs // _BLOCK)
    weights = weights.reshape(-1, _BLOCK, *weights.shape[1:]).swapaxes(1, 2)

    def lower_block(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        block = blocks - 1 - i
        terms = planes.mixtures(row(weights, block), sources)
        count = jnp.minimum(pairs - block * (_BLOCK // 2), _BLOCK // 2)

        def lower_pair(n: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (even, odd, sizes), k = carry, 2 * (count - 1 - n)
            odd = after(odd + row(terms, k + 1), even, 2)
            factor = jnp.where(block + k > 0, 2, 1).astype(even.dtype)
            even = after(even + row(terms, k), odd, factor)
            return even, odd, sizes + 2 * _largest_norm(even)

        return lax.fori_loop(np.int32(0), count, lower_pair, carry)

    zero = jnp.zeros_like(sources[0])
    return lax.fori_loop(np.int32(0), blocks, lower_block, (zero, zero, 0 * series.size))[::2]


def _refined(series: Polynomial, centre: Array, blur: Array, count: int, y: Array) -> Refined:
    """The step from `y`, whose columns have norm one. `blur` is a single action's error."""
    coarse = Polynomial(_lowered(series.expansion), _lowered(series.size), series.terms)
    re, im, at_end = _weights(series, centre, count)
    j = np.arange(count, dtype=np.int32)[:, None]

    both = _lowered(jnp.concatenate([re * (2 * j + 1)[None], im * (2 * j + 1)[None]], 1))
    parts = coarse.mixed(both, _lowered(y), _BLOCK)
    coefficients = parts[:count] + planes.times_i(parts[count:])
    sizes = lax.map(_largest_norm, coefficients)
    used, significant = (jnp.where(sizes > x, j + 1, 0).max(0) for x in (_KEPT, _SIGNIFICANT))
    residuals, start, end = _residuals(series.expansion, centre, coefficients, used, y)

    # What arises at s is carried for 1 - s, which mirrors the Legendre polynomials.
    cosine, sine = cos_and_sin(centre)
    mirror = jnp.where(j < used[None], 1 - 2 * (j % 2), 0)[None]
    turned = (mirror * (cosine * re + sine * im), mirror * (cosine * im - sine * re), at_end)
    weights, missed = jnp.concatenate(turned, 1), _lowered(y - start)[None]
    sources = jnp.concatenate([residuals, planes.times_i(residuals), missed])
    correction, partial_sums = _carried(coarse, _lowered(weights), sources)

    sizes = lax.map(_largest_norm, residuals)
    sizes = jnp.concatenate([sizes, sizes, _largest_norm(missed[0])[None]])
    mixing = jnp.sqrt(jnp.square(weights * sizes[None]).sum(1)).sum(0)
    error = blur * partial_sums + 3 * _SINGLE_ROUNDOFF * mixing
    after = planes.scale(cosine, end) - planes.scale(sine, planes.times_i(end)) + correction
    return Refined(after, error, jnp.stack([2 * series.terms, used]), significant)


def _survey(series: Polynomial, y: Array) -> tuple[Array, Array, Array]:
    """The middle and the half width of the energies in `y`, and a single action's error."""
    moved, size = _act(series.expansion, y), series.size
    energy = planes.column_products(y, planes.times_i(moved))
    rest = moved + energy[None, None] * planes.times_i(y)
    reach = _DEVIATIONS * planes.column_norms(rest)
    lowest = jnp.maximum((energy - reach).min(0), -size)
    highest = jnp.minimum((energy + reach).max(0), size)
    # Measured, since the operator may not fit single precision, or the device round more.
    off = _largest_norm(_act(*_lowered((series.expansion, y))) - moved)
    blur = jnp.maximum(3 * _SINGLE_ROUNDOFF, jnp.where(size > 0, 2 * off / size, 0))
    return (highest + lowest) / 2, (highest - lowest) / 2, blur


class MixedPrecision(Chebyshev):
    """`Chebyshev` to a `tol` of double precision, with most actions of H in single precision.

    Each step is taken in single precision, its residual is found in double, and the correction is
    found in single again. A step that would miss `tol` that way is taken in double. It pays only
    where single precision is several times faster. `result.stats` counts the `"single_actions"`
    and the `"double_actions"` of the accepted steps. It holds about 150 states.
    """

    _counted = ("single_actions", "double_actions")

    def _check(self, generator: Generator) -> None:
        super()._check(generator)
        if get_precision() != "double":
            raise ValueError(
                "`method` MixedPrecision keeps the state and its residuals in double precision. "
                "Use `qd.set_precision('double')`"
            )

    def _coefficients(self, generator: Generator) -> int:
        affordable = affordable_states(generator) // 4
        return min(max(affordable, _FEWEST_COEFFICIENTS), _MOST_COEFFICIENTS)

    def _longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        rate = generator.steady_rate(t)
        size = goal.per_time / (_NOISE * rate)
        return jnp.where(size > _SHORTEST, jnp.minimum(size, _LONGEST), LARGEST_ARGUMENT) / rate

    def _attempt(
        self, generator: Generator, interval: Interval, goal: Goal, state: Any
    ) -> Assessment:
        exact, count = self._assess(generator, interval, goal), self._coefficients(generator)
        size, length = exact.plan.size, jnp.abs(interval.h)
        allowed = goal.per_time * length - exact.rounding
        y, norms = planes.unit_columns(state)
        series = Polynomial.within(_TAIL + 0 * size, exact.plan.expansion, size)
        centre, width, blur = _survey(series, y)

        noise = _NOISE * _SHORTEST * size * jnp.square(blur / (3 * _SINGLE_ROUNDOFF))
        hopeful = (noise < allowed) & (size > 0) & (size <= 1.01 * _LONGEST)
        widest = 2 * (count - _MARGIN)
        tried, idle = hopeful & (width <= 1.05 * widest), jnp.zeros(size.shape, np.int32)
        refined = lax.cond(
            tried.any(),
            lambda: _refined(series.where(tried), centre, blur, count, y),
            lambda: Refined(y, 0 * size, jnp.stack([idle, idle]), idle),
        )
        passed = tried & (refined.error <= allowed)
        fallen = ~passed & (~hopeful | (size <= 1.05 * _SHORTEST))
        in_double = exact.plan.where(fallen)
        after = lax.cond(fallen.any(), in_double.apply, lambda same: same, state)
        after = select(passed, refined.state * norms[None, None], after)
        actions = jnp.where(tried[None], refined.actions, 0) + (size > 0)[None]
        actions += jnp.stack([idle, jnp.where(fallen & (size > 0), in_double.terms, 0)])

        room = (count - _MARGIN + 4) / jnp.maximum(refined.significant - _MARGIN + 8, 1)
        growth = jnp.minimum(jnp.clip(0.8 * allowed / refined.error, 0.8, 4), room)
        stretch = jnp.minimum(jnp.where(tried, jnp.where(passed, growth, 0.6), 1), widest / width)
        limit = jnp.where(hopeful, length * jnp.maximum(stretch, _SHORTEST / size), np.inf)
        return exact._replace(
            plan=(after, actions),
            trusted=exact.trusted & (passed | fallen),
            limit=limit,
            residual=jnp.where(passed, refined.error, exact.residual),
        )

    def _advance(self, plan: Any, state: Any, scratch: Any, accepted: Array) -> tuple[Any, Any]:
        after, actions = plan
        return select(accepted, (after, scratch + actions), (state, scratch))

    def _saves_in_a_step(self, generator: Generator) -> int:
        return 0

    def _scratch(self, generator: Generator, state: Any, *, taped: bool = False) -> Any:
        return jnp.zeros((len(self._counted), state.shape[-1]), np.int32)

    def _working_numbers(self, generator: Generator) -> int:
        return (20 + 3 * self._coefficients(generator)) * generator.numbers + 4096 * _NODES
