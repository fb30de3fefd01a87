"""Recognise an oscillator's ladder in a matrix by its √n elements, with or without dims.

The elements of a†ᵖaᵠ are c_j = ⟨j + p|a†ᵖaᵠ|j + q⟩ = √((j + p)! (j + q)!) / j!. In a tensor
product they run down one band of the matrix at the factor's stride, until the cut ends them. So
the ratios of a run name p and q, and its length gives the number of levels.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import namespace
from .explicit import Dense
from .kernel import Kernel
from .tags import FEWEST_LEVELS, MOST_QUANTA, Factor, Ladder, Tags, factors_of

# The powers (p, q), and how far the ratio of two squared elements may be from theirs. A run of
# a† itself may bend, as that of exp(iηx) does. A spin's run ends with a ratio that is half as big.
_POWERS = np.array([(p, q) for p in range(1, MOST_QUANTA + 1) for q in range(p)])
_EXACT = 1e-4
_SLACK = np.where(_POWERS[:, 0] == 1, 0.1, _EXACT)
_SHORTEST_RUN = 3
# Several terms may share a band, so runs are sought from this many of its first elements.
_STARTS_IN_A_BAND = 16
# An element that is this much smaller than the one before ends a run.
_GAP = 1e-3
# A larger matrix with no zeros to speak of is not searched.
_LARGEST_FULL = 256
# Nor is a larger one tried for a function of x.
_LARGEST_COMMUTED = 256

Lookup = Callable[[np.ndarray, np.ndarray], np.ndarray]


def read_tags(kernel: Kernel, dims: tuple[int, ...] | None) -> Tags:
    """The tags of an explicit matrix, from its values if they are concrete."""
    size = kernel.size
    wide = [factor for factor in factors_of(dims or (size,)) if factor.levels >= FEWEST_LEVELS]
    if not wide:
        return Tags()
    if namespace(kernel) is not np:
        return Tags(unread=(Factor(1, size),))
    if isinstance(kernel, Dense) and size > _LARGEST_FULL and kernel.matrix.abs().all():
        return Tags()
    rows, columns, values = kernel.entries()
    sizes = values.abs()
    moving = (sizes > 0) & np.isfinite(sizes) & (rows != columns)
    if moving.sum() < _SHORTEST_RUN:
        return Tags()
    found = _ladders(size, rows[moving], columns[moving], sizes[moving], wide)
    if size <= _LARGEST_COMMUTED:
        others = [x for x in wide if all(map(x.is_apart_from, found)) and x not in found]
        found += [x for x in others if _is_a_function_of_a_quadrature(kernel, x)]
    rows, columns = rows[sizes > 0], columns[sizes > 0]
    return Tags(tuple(_with_quanta(factor, size, rows, columns) for factor in sorted(found)))


def _is_a_function_of_a_quadrature(kernel: Kernel, factor: Factor) -> bool:
    """Whether it is f(x) or f(p) on this factor, such as cos φ, plus any function of n.

    That has no √n elements. But it couples distant levels, and its commutator with x does not.
    """
    n = factor.levels
    shape = (factor.before, n, factor.stride(kernel.size))
    blocks = np.moveaxis(np.asarray(kernel.dense().join()).reshape(shape * 2), (1, 4), (-2, -1))
    is_distant = np.abs(np.subtract.outer(np.arange(n), np.arange(n))) > 1
    if not (coupling := np.abs(blocks[..., is_distant]).max()) > 0:
        return False
    lower = np.diag(np.sqrt(np.arange(1.0, n)), 1)
    return any(
        np.abs((blocks @ x - x @ blocks)[..., is_distant]).max() < _EXACT * coupling
        for x in (lower + lower.T, lower - lower.T)
    )


def _with_quanta(factor: Factor, size: int, rows: np.ndarray, columns: np.ndarray) -> Ladder:
    stride = factor.stride(size)
    changes = rows // stride % factor.levels - columns // stride % factor.levels
    least, most = (
        min(max(int(x), -MOST_QUANTA), MOST_QUANTA) for x in (changes.min(), changes.max())
    )
    return Ladder(factor, least, most)


def _ladders(
    size: int, rows: np.ndarray, columns: np.ndarray, sizes: np.ndarray, within: list[Factor]
) -> list[Factor]:
    """The factors on which some run of these elements is that of a†ᵖaᵠ or of its adjoint."""

    def key(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Orders the elements band by band."""
        return (columns.astype(np.int64) - rows) * 4 * size + rows

    order = np.argsort(key(rows, columns), kind="stable")
    rows, columns, sizes = rows[order], columns[order], sizes[order]
    keys, bands = key(rows, columns), columns - rows

    def element(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        wanted = key(rows, columns)
        places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        return np.where(keys[places] == wanted, sizes[places], 0)

    starts = np.flatnonzero(
        np.arange(len(keys)) - np.searchsorted(bands, bands) < _STARTS_IN_A_BAND
    )
    strides = np.array([d for d in _divisors(size) if size // d >= FEWEST_LEVELS])

    # Sift every start, stride and pair of powers by the first two ratios.
    steps = np.multiply.outer(strides, np.arange(_SHORTEST_RUN))
    first = element(rows[starts, None, None] + steps, columns[starts, None, None] + steps)
    start, stride = np.nonzero(first.all(-1))
    squares = (first[start, stride, 1:] / first[start, stride, :-1]) ** 2
    misses = np.abs(
        squares[:, None] / _ratios(_POWERS[:, :1], _POWERS[:, 1:], _SHORTEST_RUN) - 1
    ).max(-1)

    found: dict[int, Factor] = {}
    for i, powers in np.argwhere(misses <= _SLACK):
        step, at = int(strides[stride[i]]), starts[start[i]]
        if step not in found:
            factor = _whole_run(element, size, rows[at], columns[at], step, powers)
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
    """Every second level of a ladder, or its lower half, can pass for a shorter ladder."""
    return longer.levels > other.levels and not longer.is_apart_from(other)


def _divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def possible_ladders(within: Factor) -> list[Factor]:
    """Every factor of this one that is long enough to be watched."""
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
    size, rows, columns, expected, owners = kernels[0].size, [], [], [], []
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
    fits = (runs.min(-1) > (1 - 1e-4) * runs.max(-1)).any(0)
    found = (fits[None] & (np.arange(len(factors))[:, None] == np.array(owners))).any(1)
    outranked = np.array([[_outranks(longer, factor) for longer in factors] for factor in factors])
    return found & ~(found[None] & outranked).any(1)
