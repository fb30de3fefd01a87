"""The power series of a step whose generator is a polynomial in time, and its transpose.

With s in [0, 1] and y' = -i Σ_d c_d(s) K_d y, where c_d(s) = Σ_j c_dj s^j, the terms of
y(s) = Σ_m y_m s^m obey (m + 1) y_{m+1} = -i Σ_d K_d Σ_j c_dj y_{m-j}. So each term costs one
action of each operator. A *history* holds y_m in row m + degree, below rows of zeros.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers
from .._precision import is_double
from ..linalg import planes, platform
from ..linalg.elementary import computed_once
from ..linalg.split import Split, plus, total
from ..linalg.tables import row, with_row
from ..operators.kernel import Kernel
from .generator import Generator, Interval
from .step import Scratch, Tree, added

# In a state of this many numbers, it pays to skip the rest of a history with few terms.
_LONG_ROW, _FEW_TERMS = 512, 16
# The terms of a history that one turn of a loop adds up.
_BLOCK = 8
# In a driven state this small, asking whether to go on costs as much as a term.
_TINY_STATE, _TERMS_AT_ONCE = 16, 6
# A GPU reports to the host at each turn of a loop whose length is unknown. Below this many numbers
# that takes longer than a term, so it runs a known number of terms between two checks.
_QUICKER_THAN_A_REPORT, _TERMS_BETWEEN_REPORTS = 1 << 18, 8
# Without a smooth drive, so many terms finish most series that end by the state. A GPU runs them
# before its first report.
_TERMS_BEFORE_A_REPORT = 12
# g³ is of this order in a weak drive.
FAINTEST_ORDER = 6


class Expansion(NamedTuple):
    """h·H over a step: `(lanes,)` numbers and `(degree + 1, lanes)` polynomials, with kernels.

    A field has `(degree + 1, n, lanes)` polynomials.
    """

    constant: tuple[tuple[Array, Kernel], ...]
    varying: tuple[tuple[Array, Kernel], ...] = ()

    @property
    def degree(self) -> int:
        return len(self.varying[0][0]) - 1 if self.varying else 0

    def transposed(self) -> "Expansion":
        """The expansion whose `apply` is the transpose of this one's."""
        return Expansion(*(tuple((-c, kernel.dag()) for c, kernel in terms) for terms in self))

    def apply(self, back: Callable[[int], Array]) -> Array:
        """-i Σ_d K_d Σ_j c_dj back(j)."""
        parts = [Split(c).bilinear(k.act(back(0)), planes.scale) for c, k in self.constant]
        for polynomial, kernel in self.varying:
            mixed = plus(*(planes.weighted(c, back(j)) for j, c in enumerate(polynomial)))
            mixed = computed_once(jnp.asarray(mixed))
            # With one reader it would be fused into the kernel's padding, and not be vectorised.
            parts += [kernel.act(mixed), Split(None, 0 * lax.stop_gradient(mixed))]
        return planes.collapse_times_minus_i(total(parts))

    def added_to(self, target: Array, y: Array) -> Array:
        """`target + apply(y)` for a constant expansion, in place where the kernels can."""
        for c, kernel in self.constant:
            target = kernel.added_to(target, y, functools.partial(_finished, c))
        return target


def _finished(factor: Array, acted: Split) -> Array:
    return planes.collapse_times_minus_i(Split(factor).bilinear(acted, planes.scale))


def constant_expansion(generator: Generator, interval: Interval) -> Expansion:
    return Expansion(
        tuple((interval.h * d.level(interval.t), d.kernel) for d in generator.constant)
    )


class Series(NamedTuple):
    expansion: Expansion
    terms: Array  # enough for any state
    # With these, the sum ends once the state at hand needs no more. The motion must have no gain.
    sizes: Array | None = None  # bounds on ‖h H_j‖
    tail: Array | None = None  # the relative error that may be left

    def where(self, accepted: Array) -> "Series":
        """With no terms, and so no motion, in the other lanes."""
        return self._replace(terms=jnp.where(accepted, self.terms, 0))

    def for_every_element(self, lanes: Array) -> "Series":
        """In these lanes, with enough terms for the elements that a weak drive feeds.

        One that takes d actions of the drive starts at term d, and from there converges like the
        series of any state. The higher powers of a signal's polynomial come in later still.
        """
        more = FAINTEST_ORDER + 2 * self.expansion.degree
        tail = None if self.tail is None else jnp.where(lanes, 0, self.tail)
        return self._replace(terms=jnp.where(lanes, self.terms + more, self.terms), tail=tail)


# A sum in progress: the order m, each lane's number of terms, the norms of the products that are
# left in the equation at each later order, the history, the term y_m, and the sum without y_0.
_Partial = tuple[Numbers, Array, Numbers, Array | None, Array, Array]
# A transposed sum in progress: the cotangent of a term, and those of the levels and the kernels.
_Descent = tuple[Array, list[Array], tuple[Kernel, ...]]


class Summed(NamedTuple):
    state: Array
    history: Scratch
    terms: Array  # how many each lane took


class _Begun(NamedTuple):
    """A sum that may need more terms."""

    finish: Callable[[], Summed]
    so_far: Summed | None = None  # if any terms have been taken
    goes_on: Array | bool = True


def new_history(y: Array, degree: int, terms: int) -> Array:
    """Room for this many terms. With none, it is a ring of those that the next one needs."""
    # The terms past the last one, which are zero, all go in a spare row.
    spare = terms > 0 and platform.is_accelerator()
    return jnp.zeros((degree + 1 + terms + spare, *y.shape), y.dtype)


def _record(
    history: Array | None, y: Array, m: Array, degree: int
) -> tuple[Array | None, Callable[[int], Array]]:
    """Put `y` in the history as term `m`, and give a way to read the term j before it."""
    if history is None:
        return None, lambda j: y
    if (rows := len(history)) == degree + 1:
        ring = with_row(history, m % rows, y)
        return ring, lambda j: jnp.where(m >= j, row(ring, (m + rows - j) % rows), 0)
    filled = with_row(history, m + degree, y)
    return filled, lambda j: row(filled, m + (degree - j))


def _weight(m: Array, terms: Array, like: Array) -> Array:
    # Lanes stop at their own number of terms, so that none depends on its neighbours.
    return jnp.where(m < terms, 1 / (m + 1).astype(like.dtype), 0)


def sum_series(
    series: Series, y: Array, history: Array | None, *, complete: bool = False
) -> Summed:
    """y + y_1 + y_2 + ... The history has the last term only if `complete`."""
    return _begun(series, y, history, complete).finish()


def sum_then_branch(
    series: Series,
    y: Array,
    history: Array | None,
    is_rare: Array,
    rare: Callable[[Array], Tree],
    usual: Callable[[Array], Tree],
) -> tuple[Tree, Scratch]:
    """`lax.cond` on the sum, and the history. On a GPU one report usually serves for both."""
    begun = _begun(series, y, history, complete=False)

    def in_full() -> tuple[Tree, Scratch]:
        summed = begun.finish()
        return lax.cond(is_rare, rare, usual, summed.state), summed.history

    if (so_far := begun.so_far) is None:
        return in_full()
    return lax.cond(is_rare | begun.goes_on, in_full, lambda: (usual(so_far.state), so_far.history))


def _begun(series: Series, y: Array, history: Array | None, complete: bool) -> _Begun:
    """The sum, after the terms that are taken with no check.

    Ending at y_M leaves in the equation the products of earlier terms with h H_j that would have
    gone into later ones. Without gain, their integral over the step bounds the error.
    """
    expansion, terms, sizes, tail = series
    norm = planes.relative_norm(lax.stop_gradient(y))

    tiny = expansion.degree > 0 and y[..., 0].size <= _TINY_STATE
    group = _TERMS_AT_ONCE if tiny and not complete and not platform.is_accelerator() else 1

    def without_first(rows: Array, count: int) -> Array:
        return jnp.pad(rows[count:], ((0, min(count, len(rows))), (0, 0)))

    def after(
        m: Array, terms: Array, history: Array | None, latest: Array
    ) -> tuple[Array | None, Array]:
        history, back = _record(history, latest, m, expansion.degree)
        term = expansion.apply(lambda j: back(j) if j else latest)
        return history, computed_once(planes.scale(_weight(m, terms, y), term))

    ahead = [] if sizes is None else [without_first(sizes, i) for i in reversed(range(group))]

    def next_term(carry: _Partial) -> _Partial:
        m, terms, leftover, history, term, change = carry
        if sizes is None:
            history, back = _record(history, term, m, expansion.degree)
            change += jnp.where(m > 0, back(0), 0)
            term = planes.scale(_weight(m, terms, y), expansion.apply(back))
            return m + 1, terms, leftover, history, term, change
        leftover = without_first(leftover, group)
        for i in range(group):
            history, term = after(m + i, terms, history, term)
            leftover, change = leftover + norm(term)[None] * ahead[i], change + term
        m += group
        done = sum(leftover) <= (m + 1).astype(y.dtype) * tail
        return m, jnp.where(done, jnp.minimum(terms, m), terms), leftover, history, term, change

    def several_terms(carry: _Partial, count: int = _TERMS_BETWEEN_REPORTS) -> _Partial:
        return lax.fori_loop(0, count, lambda _, own: next_term(own), carry)

    def goes_on(carry: _Partial) -> Array:
        # One more turn records the last term. Doing that after the loop would copy the history.
        return carry[0] < carry[1].max() + int(complete)

    def summed(carry: _Partial) -> Summed:
        turns, terms, _, history, term, change = carry
        if sizes is None:
            change += jnp.where(turns > 0, term, 0)
        return Summed(y + change, history, terms)

    start: _Partial = (np.int32(0), terms, sizes, history, y, jnp.zeros_like(y))
    reports_seldom = platform.is_accelerator() and y.size < _QUICKER_THAN_A_REPORT

    def finish(carry: _Partial) -> Summed:
        turn = several_terms if reports_seldom else next_term
        return summed(lax.while_loop(goes_on, turn, carry))

    if not reports_seldom or sizes is None or complete or expansion.varying:
        return _Begun(functools.partial(finish, start))
    start = several_terms(start, _TERMS_BEFORE_A_REPORT)
    return _Begun(functools.partial(finish, start), summed(start), goes_on(start))


def evaluate(summed: Summed, degree: int, points: np.ndarray) -> Array:
    """The sums of a complete history at these fractions of the step."""
    history, last = summed.history, summed.terms.max()

    def changes(first: int, end: int) -> Array:
        m = np.arange(first, end, dtype=np.int32) - degree
        powers = (points[:, None] ** m.clip(0) * (m > 0)).astype(history.dtype)
        # Later rows hold an earlier step's terms.
        powers = jnp.where((m <= last)[None], powers, 0)
        return jnp.tensordot(powers, history[first:end], 1, precision="highest")

    whole = functools.partial(changes, 0, len(history))
    if history[0, ..., 0].size < _LONG_ROW:
        return history[degree][None] + whole()
    few = functools.partial(changes, degree + 1, degree + 1 + _FEW_TERMS)
    return history[degree][None] + lax.cond(last <= _FEW_TERMS, few, whole)


def value_and_slope(summed: Summed, degree: int, s: Array) -> tuple[Array, Array]:
    """The sum of a complete history and its derivative, at each lane's own fraction of the step."""
    history, last = summed.history, summed.terms.max()

    def add_block(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        value, slope, powers = carry
        m = i * _BLOCK + np.arange(1, _BLOCK + 1, dtype=np.int32)
        weights = jnp.where((m <= last)[:, None], powers, 0)
        for_value, for_slope = weights * s[None], weights * m[:, None].astype(s.dtype)
        for_value, for_slope = computed_once(for_value), computed_once(for_slope)
        for j in range(_BLOCK):
            term = row(history, i * _BLOCK + (degree + 1 + j))
            value += planes.scale(for_value[j], term)
            slope += planes.scale(for_slope[j], term)
        return value, slope, powers * (s**_BLOCK)[None]

    powers = jnp.stack([s**j for j in range(_BLOCK)])
    start = (history[degree], jnp.zeros_like(history[0]), powers)
    return lax.fori_loop(np.int32(0), -(-last // _BLOCK), add_block, start)[:2]


def series_vjp(
    expansion: Expansion, terms: Array, history: Array, cotangent: Array
) -> tuple[Array, Expansion]:
    """The cotangents of `sum_series`' state and constant expansion, from the history that it left.

    `cotangent` may cover only the first columns.
    """
    top, adjoint, columns = terms.max(), expansion.transposed(), cotangent.shape[2]
    levels, kernels = zip(*expansion.constant, strict=True)

    def previous_term(i: Array, carry: _Descent) -> _Descent:
        by_term, products, by_kernels = carry
        m = top - 1 - i
        ahead = planes.scale(_weight(m, terms, by_term), by_term)
        term = row(history, m)[:, :, :columns]

        def through(kernels: tuple[Kernel, ...]) -> Array:
            return Expansion(tuple(zip(levels, kernels, strict=True))).apply(lambda j: term)

        # Products are summed over the state once, after the loop: reductions are slow.
        products = [
            so_far - planes.collapse_times_minus_i(kernel.act(ahead)) * term
            for so_far, (_, kernel) in zip(products, adjoint.constant, strict=True)
        ]
        by_kernels = added(by_kernels, *jax.vjp(through, kernels)[1](ahead))
        return cotangent + adjoint.apply(lambda j: ahead), products, by_kernels

    start = (cotangent, *jax.tree.map(jnp.zeros_like, ([cotangent] * len(levels), kernels)))
    by_term, products, by_kernels = lax.fori_loop(np.int32(0), top, previous_term, start)
    by_levels = map(planes.sum_over_state, products)
    return by_term, Expansion(tuple(zip(by_levels, by_kernels, strict=True)))


@functools.cache
def _radii(double: bool) -> np.ndarray:
    return np.array([1.6, 2.2, 3, 4, 5.5, 8, 12, 20, 40, 100, 1000][: None if double else -1])


def terms_needed(sizes: Array, error: Array, tol: Array, derivatives: int) -> Array:
    """How many terms leave at most `error`, for any state, given ‖h H_j‖ <= `sizes[j]`.

    The terms are at most those of exp F(s), with F(s) = Σ_j sizes[j] s^(j+1)/(j+1). Cauchy's
    estimate on a circle of radius r then bounds the tail past M by exp F(r) / (r^M (r - 1)).
    A derivative multiplies that by the F of the perturbation, and may leave `tol` of its size.
    """
    r = _radii(is_double())[:, None]
    j = np.arange(len(sizes))[None]
    powers = r ** (j + 1) / (j + 1)

    def constant(x: np.ndarray) -> np.ndarray:
        return x.astype(sizes.dtype)

    wanted = -jnp.log(error)[None]
    if derivatives:
        # A perturbation that a step resolves turns by at most four radians in it.
        steepest = np.cumprod(np.where(j > 0, 4 / np.maximum(j, 1), 1), axis=1)
        growth = derivatives * np.log((powers * steepest).sum(1, keepdims=True))
        wanted = jnp.maximum(wanted, constant(growth) - jnp.log(tol / 10)[None])
    exponent = planes.small_product(constant(powers), sizes)
    counts = (exponent + wanted - constant(np.log(r - 1))) * constant(1 / np.log(r))
    least = functools.reduce(jnp.minimum, counts)
    return jnp.ceil(jnp.where(least < 1000, least, 1000)).astype(np.int32)
