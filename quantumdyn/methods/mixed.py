"""A Chebyshev step in single precision, refined once by its residual in double.

With A = -ihH and a central energy e, u(s) = exp(ies) exp(sA) y obeys u' = (A + ie)u.

1. A series in single precision gives the Legendre coefficients of u on [0, 1].
2. That polynomial's residual is found in double precision, by one action for each coefficient.
3. A second series in single precision carries the residual to the end of the step. What it
   rounds is a millionth of the state.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from .._precision import get_precision
from ..devices.resources import require_memory
from ..linalg import planes, shards
from ..linalg.bessel import LARGEST_ARGUMENT, bessel
from ..linalg.elementary import computed_once, cos_and_sin
from ..linalg.split import Split
from ..linalg.tables import row, with_row
from .base import Method
from .chebyshev import Chebyshev
from .faint import faint_norms
from .generator import Generator, Interval
from .polynomial import Polynomial
from .reverse import Derivative
from .series import Expansion
from .step import Attempt, Goal, Plan, Scratch, State, Tree, select

_SINGLE_ROUNDOFF = 2.0**-24
# The error at which a series in single precision ends, a little below its rounding.
_TAIL = 2e-8
# The ‖h H‖ of a step. A shorter one would take as many actions in double as `Chebyshev` does.
_SHORTEST, _LONGEST = 40.0, 200.0
# Enough terms and quadrature nodes for the longest.
_ORDERS, _NODES, _BLOCK = 256, 160, 32
# The refined error is about this times ‖h H‖².
_NOISE = 8e-15
# u has this many coefficients. It needs one for each two radians of its fastest part, and a margin.
_COEFFICIENTS, _MARGIN = 48, 18
_STATES_HELD = 160
# Coefficients that matter to the residual, and those that are surely more than rounding.
_KEPT, _SIGNIFICANT = 3e-7, 1e-5
# A state's energies are taken to lie within this many standard deviations of their mean.
_DEVIATIONS = 7
# A state that strays no further from one level takes its step in double precision.
_FAINT = 0.03


class Refined(NamedTuple):
    state: Array
    error: Array
    actions: Array  # `(2, lanes)`, in single and in double precision
    significant: Array  # how many coefficients were


def _lowered(tree: Tree) -> Tree:
    """In single precision."""
    return jax.tree.map(lambda x: x.astype(np.float32), tree)


def _act(expansion: Expansion, y: Array) -> Array:
    return expansion.apply(lambda j: y)


def _largest_norm(y: Array) -> Array:
    return jnp.sqrt(planes.column_products(y, y).max(0))


@functools.cache
def _rule() -> tuple[np.ndarray, np.ndarray]:
    """Gauss's nodes on [0, 1] and then 1, and each node's weight in each Legendre moment."""
    x, w = legendre.leggauss(_NODES)
    return np.append((x + 1) / 2, 1), legendre.legvander(x, _COEFFICIENTS - 1) * w[:, None] / 2


def _weights(series: Polynomial, centre: Array) -> tuple[Split, Array]:
    """For each term, the Legendre moments of its weight in u; and that in y(1)."""
    nodes, to_moments = _rule()
    k = np.arange(_ORDERS, dtype=np.int32)[:, None, None]
    weights = bessel(nodes[:, None] * series.size[None])[:_ORDERS] * np.where(k, 2.0, 1.0)
    weights = jnp.where(k < series.terms[None, None], weights, 0)
    re, im = (
        jnp.einsum("kql,qj->kjl", weights[:, :-1] * part[None], to_moments, precision="highest")
        for part in cos_and_sin(nodes[:-1, None] * centre[None])
    )
    return Split(re, im), weights[:, -1:]


def _joined(parts: Array, j: Array) -> Array:
    """Row j of a mixture whose weights' real parts came first, and their imaginary parts second."""
    return computed_once(row(parts, j) + planes.times_i(row(parts, j + len(parts) // 2)))


def _residuals(
    expansion: Expansion, centre: Array, coefficients: Array, used: Array, y: Array
) -> tuple[Array, Array]:
    """The coefficients of (A + ie)u - u' followed by y - u(0), in single precision; and u(1)."""

    def lower(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The sums of the higher coefficients of the other parity, and of the same.
        table, other, same = carry
        j = used.max() - 1 - i
        c = computed_once(planes.scale((j < used).astype(y.dtype), _joined(coefficients, j)))
        slope = (4 * j + 2).astype(y.dtype) * other
        residual = _act(expansion, c) + planes.scale(centre, planes.times_i(c)) - slope
        return with_row(table, j, _lowered(residual)), same + c, other

    zero = jnp.zeros_like(y)
    start = (jnp.zeros((_COEFFICIENTS + 1, *y.shape), np.float32), zero, zero)
    table, even, odd = lax.fori_loop(np.int32(0), used.max(), lower, start)
    return table.at[-1].set(_lowered(y - (even - odd))), even + odd


def _carried(series: Polynomial, weights: Split, sources: Array) -> tuple[Array, Array]:
    """Σ_k (-i)ᵏ T_k Σ_j `weights[k, j]` `sources[j]`, and the summed norms of its partial sums."""
    after, pairs = series.recurrence(), (series.terms.max() + 1) // 2
    blocks = -(-2 * pairs // _BLOCK)
    by_block = [part.reshape(-1, _BLOCK, *part.shape[1:]) for part in weights.parts]
    both = jnp.concatenate(by_block, 1).swapaxes(1, 2)

    def lower_block(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        block = blocks - 1 - i
        terms = planes.mixtures(row(both, block), sources)
        count = jnp.minimum(pairs - block * (_BLOCK // 2), _BLOCK // 2)

        def lower_pair(n: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (even, odd, sizes), k = carry, 2 * (count - 1 - n)
            odd = after(odd + _joined(terms, k + 1), even, 2)
            factor = jnp.where(block + k > 0, 2, 1).astype(even.dtype)
            even = after(even + _joined(terms, k), odd, factor)
            return even, odd, sizes + 2 * _largest_norm(even)

        return lax.fori_loop(np.int32(0), count, lower_pair, carry)

    zero = jnp.zeros_like(sources[0])
    return lax.fori_loop(np.int32(0), blocks, lower_block, (zero, zero, 0 * series.size))[::2]


def _refined(series: Polynomial, centre: Array, blur: Array, y: Array) -> Refined:
    """The step from `y`, whose columns have norm one. `blur` is a single action's error."""
    coarse = Polynomial(_lowered(series.expansion), _lowered(series.size), series.terms)
    moments, at_end = _weights(series, centre)
    j = np.arange(_COEFFICIENTS, dtype=np.int32)[:, None]

    projections = jnp.concatenate([part * (2 * j + 1)[None] for part in moments.parts], 1)
    coefficients = coarse.mixed(_lowered(projections), _lowered(y), _BLOCK)
    sizes = lax.map(lambda i: _largest_norm(_joined(coefficients, i)), j[:, 0])
    used, significant = (jnp.where(sizes > x, j + 1, 0).max(0) for x in (_KEPT, _SIGNIFICANT))
    sources, end = _residuals(series.expansion, centre, coefficients, used, y)

    # What arises at s is carried for 1 - s, which mirrors the Legendre polynomials.
    back = Split(*cos_and_sin(-centre))
    carried = back.bilinear(moments, planes.scale).map(lambda part: part * (1 - 2 * (j % 2))[None])
    weights = Split(
        *(
            jnp.concatenate(pair, 1)
            for pair in zip(carried.parts, (at_end, 0 * at_end), strict=True)
        )
    )
    correction, partial_sums = _carried(coarse, _lowered(weights), sources)

    mixing = jnp.linalg.norm(weights.abs() * lax.map(_largest_norm, sources)[None], axis=1).sum(0)
    error = blur * partial_sums + 3 * _SINGLE_ROUNDOFF * mixing
    after = planes.collapse(back.map(lambda part: planes.scale(part, end))) + correction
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
    and the `"double_actions"` of the accepted steps. It holds about 160 states.

    Examples:
        >>> method = qd.methods.MixedPrecision()
        >>> result = qd.sesolve(qd.sigmax(), [1, 0], [0, 1], method=method, tol=1e-10)
        >>> print(f"{result.final[0].real:.9f}")  # cos 1, to more digits than single precision has
        0.540302306
    """

    counters = ("single_actions", "double_actions")

    def check(self, generator: Generator) -> None:
        super().check(generator)
        if get_precision() != "double":
            raise ValueError(
                "`method` MixedPrecision keeps the state and its residuals in double precision. "
                "Use `qd.set_precision('double')`"
            )
        what = f"the {_STATES_HELD} states that MixedPrecision holds. Leave `method` out"
        sharers = shards.device_count() if shards.current() else 1
        require_memory({what: self.working_numbers(generator) // sharers})

    def longest_step(self, generator: Generator, t: Array, left: Array, goal: Goal) -> Array:
        rate = generator.constant_norm(t)
        size = goal.per_time / (_NOISE * rate)
        return jnp.where(size > _SHORTEST, jnp.minimum(size, _LONGEST), LARGEST_ARGUMENT) / rate

    def attempt(
        self, generator: Generator, interval: Interval, goal: Goal, state: State
    ) -> Attempt:
        exact = super().attempt(generator, interval, goal, state)
        size, length = exact.plan.size, jnp.abs(interval.h)
        allowed = goal.per_time * length - exact.rounding
        y, norms = planes.unit_columns(state)
        series = Polynomial.within(_TAIL + 0 * size, exact.plan.expansion, size)
        centre, width, blur = _survey(series, y)

        noise = _NOISE * _SHORTEST * size * jnp.square(blur / (3 * _SINGLE_ROUNDOFF))
        hopeful = (noise < allowed) & (size > 0) & (size <= 1.01 * _LONGEST)
        widest = 2 * (_COEFFICIENTS - _MARGIN)
        tried, idle = hopeful & (width <= 1.05 * widest), jnp.zeros(size.shape, np.int32)
        refined = lax.cond(
            tried.any(),
            lambda: _refined(series.where(tried), centre, blur, y),
            lambda: Refined(y, 0 * size, jnp.stack([idle, idle]), idle),
        )
        passed = tried & (refined.error <= allowed)
        if goal.faint is not None:
            # A correction is right relative to the norm, which is too little for a faint part.
            stays_faint = goal.faint & passed & (faint_norms(y, y, refined.state)[1] < _FAINT)
            passed, hopeful = passed & ~stays_faint, hopeful & ~stays_faint
        fallen = ~passed & (~hopeful | (size <= 1.05 * _SHORTEST))
        in_double = exact.plan.where(fallen)
        after = lax.cond(fallen.any(), in_double.apply, lambda same: same, state)
        after = select(passed, refined.state * norms[None, None], after)
        actions = jnp.where(tried[None], refined.actions, 0) + (size > 0)[None]
        actions += jnp.stack([idle, jnp.where(fallen & (size > 0), in_double.terms, 0)])

        room = (_COEFFICIENTS - _MARGIN + 4) / jnp.maximum(refined.significant - _MARGIN + 8, 1)
        growth = jnp.minimum(jnp.clip(0.8 * allowed / refined.error, 0.8, 4), room)
        stretch = jnp.minimum(jnp.where(tried, jnp.where(passed, growth, 0.6), 1), widest / width)
        limit = jnp.where(hopeful, length * jnp.maximum(stretch, _SHORTEST / size), np.inf)
        return exact._replace(
            plan=(after, actions),
            trusted=exact.trusted & (passed | fallen),
            limit=limit,
            truncation=jnp.where(passed, refined.error, exact.truncation),
        )

    def advance(
        self, plan: Plan, state: State, scratch: Scratch, accepted: Array
    ) -> tuple[State, Scratch]:
        after, actions = plan
        return select(accepted, (after, scratch + actions), (state, scratch))

    def for_derivative(self, generator: Generator, derivative: Derivative) -> Method | None:
        return Chebyshev().for_derivative(generator, derivative)

    def saves_in_a_step(self, generator: Generator) -> int:
        return 0

    def new_scratch(self, generator: Generator, state: State, *, taped: bool = False) -> Scratch:
        return jnp.zeros((len(self.counters), state.shape[-1]), np.int32)

    def working_numbers(self, generator: Generator) -> int:
        return _STATES_HELD * generator.numbers + 4096 * _NODES
