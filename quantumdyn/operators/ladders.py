"""Recognise an oscillator's ladder in a matrix by its √n elements, with or without dims.

The elements of a†ᵖaᵠ are c_j = ⟨j + p|a†ᵖaᵠ|j + q⟩ = √((j + p)! (j + q)!) / j!. In a tensor
product they run down one band of the matrix at the factor's stride, until the cut ends them. So
the ratios of a run name p and q, and its length gives the number of levels.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import namespace
from ..linalg.split import Split
from .explicit import Banded, Dense
from .kernel import Kernel
from .tags import FEWEST_LEVELS, MOST_QUANTA, Factor, Ladder, Tags, factors_of

# The powers (p, q) with p > q that are searched for.
_POWERS = np.array([(p, q) for p in range(1, MOST_QUANTA + 1) for q in range(p)])
# The relative difference up to which a ratio of elements counts as exactly the expected one.
_EXACT = 1e-4
# For each pair of powers, how far a ratio of squared elements may be from its own. A run of a† may
# deviate, as that of exp(iηx) does. A spin's run ends with a ratio that is half as big.
_SLACK = np.where(_POWERS[:, 0] == 1, 0.1, _EXACT)
# Three elements give the two ratios that are needed to tell p and q.
_SHORTEST_RUN = 3
# (c_1 / c_0)² and (c_2 / c_1)² for each pair of powers, and the least c_1 / c_0 that may fit.
_FIRST_RATIOS = np.array([(j + _POWERS).prod(1) / j**2 for j in (1, 2)])
_LEAST_RISE = math.sqrt((_FIRST_RATIOS[0] * (1 - _SLACK)).min())
# Several terms may share a band, so runs are sought from this many of its first elements.
_STARTS_IN_A_BAND = 16
# An element that is this much smaller than the one before ends a run.
_GAP = 1e-3
# A dense matrix of more levels than this has only a few elements of each band listed.
_LARGEST_LISTED = 64
# An element below this share of the largest in its band may be the rounding of a zero.
_ROUNDING = 1e-5
# The commutator with x is tried around about this many elements.
_PROBES = 256

# Maps arrays of rows and of columns to the elements there.
Lookup = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _Elements(NamedTuple):
    """Some or all of a matrix's nonzero elements off the diagonal, and a way to look up any."""

    rows: np.ndarray
    columns: np.ndarray
    starts: np.ndarray  # the indices of the listed elements that may begin a run
    value: Lookup  # zero outside the matrix
    magnitude: Lookup
    has_diagonal: bool


def read_tags(kernel: Kernel, dims: tuple[int, ...] | None) -> Tags:
    """The tags of an explicit matrix, from its values if they are concrete."""
    size = kernel.size
    wide = [factor for factor in factors_of(dims or (size,)) if factor.levels >= FEWEST_LEVELS]
    if not wide:
        return Tags()
    if namespace(kernel) is not np:
        return Tags(unread=(Factor(1, size),))
    if isinstance(kernel, Banded) and kernel.offsets == (0,):
        return Tags()
    is_large = isinstance(kernel, Dense) and size > _LARGEST_LISTED
    elements = _from_each_band(kernel.dense()) if is_large else _listed(kernel)
    if len(elements.rows) < _SHORTEST_RUN:
        return Tags()
    found = _ladders(size, elements, wide)
    others = [x for x in wide if all(map(x.is_apart_from, found)) and x not in found]
    found += [x for x in others if _is_a_function_of_a_quadrature(size, elements, x)]
    return Tags(tuple(_with_quanta(factor, size, elements) for factor in sorted(found)))


def _listed(kernel: Kernel) -> _Elements:
    """All the off-diagonal elements of a kernel, sorted by band and then by row."""
    size = kernel.size

    def key(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return (columns.astype(np.int64) - rows) * 4 * size + rows

    rows, columns, parts = kernel.entries()
    values = _joined(parts)
    kept = np.flatnonzero((values != 0) & np.isfinite(values) & (rows != columns))
    has_diagonal = bool(values[rows == columns].any())
    kept = kept[np.argsort(key(rows[kept], columns[kept]), kind="stable")]
    rows, columns, values = rows[kept], columns[kept], values[kept]
    keys = key(rows, columns)
    bands = columns - rows

    def value(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        wanted = key(rows, columns)
        places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        return np.where(keys[places] == wanted, values[places], 0)

    def magnitude(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.abs(value(rows, columns))

    is_early = np.arange(len(keys)) - np.searchsorted(bands, bands) < _STARTS_IN_A_BAND
    return _Elements(rows, columns, np.flatnonzero(is_early), value, magnitude, has_diagonal)


def _from_each_band(matrix: Split) -> _Elements:
    """The first few elements and the largest of each band of a dense matrix."""
    size = matrix.shape[0]
    magnitudes = matrix.abs()
    magnitudes[~np.isfinite(magnitudes)] = 0
    # Row i of `skewed` runs down the band i above the diagonal, and then the band size - i below.
    doubled = np.concatenate([magnitudes, magnitudes], 1)
    skewed = np.lib.stride_tricks.as_strided(
        doubled, (size, size), (doubled.strides[1], sum(doubled.strides))
    ).copy()[1:]
    is_above = np.arange(size) < np.arange(size - 1, 0, -1)[:, None]
    chosen = np.zeros(skewed.shape, bool)
    for side in (is_above, ~is_above):
        bands = skewed * side
        largest = bands.max(1, keepdims=True)
        chosen[np.arange(size - 1), bands.argmax(1)] |= largest[:, 0] > 0
        for present in (bands > 0, bands > _ROUNDING * largest):
            chosen |= present & (present.cumsum(1, dtype=np.int32) <= _STARTS_IN_A_BAND)
    band, rows = np.divmod(np.flatnonzero(chosen), size)

    def magnitude(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < size)
        return magnitudes[rows * inside, columns * inside] * inside

    def value(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        values = _joined(matrix.map(lambda part: part[rows % size, columns % size]))
        return np.where(magnitude(rows, columns) > 0, values, 0)

    columns = (rows + band + 1) % size
    has_diagonal = bool(magnitudes.diagonal().any())
    return _Elements(rows, columns, np.arange(len(rows)), value, magnitude, has_diagonal)


def _joined(values: Split) -> np.ndarray:
    """As one array, which is real if it can be."""
    return values.join() if values.im is not None else np.asarray(values.re)


def _is_a_function_of_a_quadrature(size: int, elements: _Elements, factor: Factor) -> bool:
    """Whether it is f(x) or f(p) on this factor, such as cos φ, plus any function of n.

    That has no √n elements. But it couples distant levels, and its commutator with some
    quadrature a - exp(iθ)a† does not. The commutator is formed only next to the largest of those
    couplings and to an even sample of the others.
    """
    n, stride = factor.levels, factor.stride(size)
    changes = elements.rows // stride % n - elements.columns // stride % n
    distant = np.flatnonzero(np.abs(changes) > 1)
    if not len(distant):
        return False
    magnitudes = elements.magnitude(elements.rows[distant], elements.columns[distant])
    probes = np.append(distant[:: 1 + len(distant) // _PROBES], distant[magnitudes.argmax()])

    # An element of the matrix enters the four that lie one level away in its row and its column.
    rows, columns = elements.rows[probes, None], elements.columns[probes, None]
    down, right = np.array([[1, -1, 0, 0], [0, 0, 1, -1]])
    i, j = rows // stride % n + down, columns // stride % n + right
    kept = (np.abs(i - j) > 1) & (np.minimum(i, j) >= 0) & (np.maximum(i, j) < n)
    rows, columns = (rows + stride * down)[kept], (columns + stride * right)[kept]
    i, j = i[kept], j[kept]

    def term(down: int, right: int, level: np.ndarray) -> np.ndarray:
        """A neighbouring element, times ⟨level - 1|a|level⟩, which is zero at the cut."""
        return elements.value(rows + stride * down, columns + stride * right) * np.sqrt(level % n)

    with_lowering = term(0, -1, j) - term(1, 0, i + 1)
    with_raising = term(0, 1, j + 1) - term(-1, 0, i)
    phase = np.exp(1j * np.angle(np.vdot(with_raising, with_lowering)))
    return bool(np.abs(with_lowering - phase * with_raising).max() < _EXACT * magnitudes.max())


def _with_quanta(factor: Factor, size: int, elements: _Elements) -> Ladder:
    """The `Ladder` of a factor, with the least and the most quanta that the elements add to it."""
    stride = factor.stride(size)
    rows, columns = elements.rows, elements.columns
    changes = rows // stride % factor.levels - columns // stride % factor.levels
    if elements.has_diagonal:
        changes = np.concatenate([changes, [0]])
    least, most = (
        min(max(int(x), -MOST_QUANTA), MOST_QUANTA) for x in (changes.min(), changes.max())
    )
    return Ladder(factor, least, most)


def _ladders(size: int, elements: _Elements, within: list[Factor]) -> list[Factor]:
    """The factors on which some run of these elements is that of a†ᵖaᵠ or of its adjoint."""
    element = elements.magnitude
    rows, columns = elements.rows[elements.starts], elements.columns[elements.starts]
    strides = np.array([d for d in _divisors(size) if size // d >= FEWEST_LEVELS])

    # Sift every start and stride. The first step of a run rises, by a ratio of at least √2.
    first = element(rows, columns)
    second = element(rows[:, None] + strides, columns[:, None] + strides)
    start, stride = np.nonzero(second > _LEAST_RISE * first[:, None])
    if not len(start):
        return []
    rows, columns, steps = rows[start], columns[start], strides[stride]
    first, second = first[start], second[start, stride]
    # Then sift the pairs of powers by the first two ratios.
    with np.errstate(over="ignore"):
        rise = (second / first) ** 2
        next_rise = (element(rows + 2 * steps, columns + 2 * steps) / second) ** 2
    low, high = _FIRST_RATIOS * (1 - _SLACK), _FIRST_RATIOS * (1 + _SLACK)
    fits = (low[0] <= rise[:, None]) & (rise[:, None] <= high[0])
    fits &= (low[1] <= next_rise[:, None]) & (next_rise[:, None] <= high[1])

    found: dict[int, Factor] = {}
    for i, powers in zip(*np.nonzero(fits), strict=True):
        if (step := int(steps[i])) not in found:
            factor = _whole_run(element, size, rows[i], columns[i], step, powers)
            if factor and any(outer.holds(factor) for outer in within):
                found[step] = factor
    return [x for x in found.values() if not any(_outranks(other, x) for other in found.values())]


def _ratios(p: np.ndarray, q: np.ndarray, length: int) -> np.ndarray:
    """(c_j / c_{j-1})² along a run of this length."""
    j = np.arange(1.0, length)
    return (j + p) * (j + q) / j**2


def _whole_run(
    element: Lookup, size: int, row: int, column: int, stride: int, powers: int
) -> Factor | None:
    """The factor that the run from this element spans, if all of it has the right ratios."""
    p, q = _POWERS[powers]
    steps = stride * np.arange(size // stride + 1)
    run = element(row + steps, column + steps)
    length = 1 + int(np.argmax(run[1:] <= _GAP * run[:-1]))
    levels = length + int(p)
    if length < _SHORTEST_RUN or levels < FEWEST_LEVELS or size % (levels * stride):
        return None
    if {row // stride % levels, column // stride % levels} != {p, q}:
        return None
    misses = np.abs((run[1:length] / run[: length - 1]) ** 2 / _ratios(p, q, length) - 1)
    # A function of the cut x, such as exp(iηx), is furthest off next to the cut.
    fits = misses[:-1].max() <= _SLACK[powers] and misses[-1] <= 3.5 * _SLACK[powers]
    if fits and misses.max() > _EXACT:
        fits = _is_the_leading_band(element, row, column, stride, run[:length])
    return Factor(size // (levels * stride), levels) if fits else None


def _is_the_leading_band(
    element: Lookup, row: int, column: int, stride: int, run: np.ndarray
) -> bool:
    """Whether this run of a† or a outweighs those of its higher powers, as it does in exp(iηx).

    That tells a bent run from the few elements that happen to fit in a large random matrix.
    """
    for extra in range(1, min(len(run), 4)):
        steps = stride * np.arange(len(run) - extra)
        down, right = (extra * stride, 0) if row > column else (0, extra * stride)
        if (element(row + steps + down, column + steps + right) > run[extra:] / 2**extra).any():
            return False
    return True


def _outranks(longer: Factor, other: Factor) -> bool:
    """Whether `longer` is the true ladder and `other` only an overlapping part of it.

    Every second level of a ladder, or its lower half, can pass for a shorter ladder.
    """
    return longer.levels > other.levels and not longer.is_apart_from(other)


def _divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def possible_ladders(within: Factor) -> list[Factor]:
    """Every tensor factor inside `within` that has enough levels to be an oscillator."""
    return [
        Factor(within.before * before, levels)
        for levels in _divisors(within.levels)
        if levels >= FEWEST_LEVELS
        for before in _divisors(within.levels // levels)
    ]


def are_ladders(kernels: Sequence[Kernel], factors: Sequence[Factor]) -> Array:
    """At run time, whether one of these traced matrices has a run of a or a² on each factor.

    Runs are sought where the other factors enter or leave their first level, and tried at five
    of their elements.
    """
    size = kernels[0].size
    # For each candidate run: its five positions, its values in a or a², and its factor's index.
    rows, columns, expected, owners = [], [], [], []
    for i, factor in enumerate(factors):
        stride = factor.stride(size)
        bases = np.flatnonzero(np.arange(size) // stride % factor.levels == 0)
        for quanta in (1, 2):
            last = factor.levels - 1 - quanta
            j = np.array([0, 1, 2, last // 2, last])
            upper = np.append(bases, 0 * bases)[:, None] + stride * (j + quanta)
            lower = np.append(0 * bases, bases)[:, None] + stride * j
            rows += [upper, lower]
            columns += [lower, upper]
            expected += [np.sqrt((j + 1) * (j + 2.0) ** (quanta - 1))] * (4 * len(bases))
            owners += [i] * (4 * len(bases))
    places = (np.concatenate(rows), np.concatenate(columns))
    runs = jnp.stack([jnp.asarray(kernel.dense().abs())[places] for kernel in kernels])
    runs /= np.array(expected, runs.dtype)[None]
    fits = (runs.min(-1) > (1 - _EXACT) * runs.max(-1)).any(0)
    found = (fits[None] & (np.arange(len(factors))[:, None] == np.array(owners))).any(1)
    outranked = np.array([[_outranks(longer, factor) for longer in factors] for factor in factors])
    return found & ~(found[None] & outranked).any(1)
