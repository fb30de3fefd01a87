"""Signals given by a table of values."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, as_numbers, namespace, without_derivatives
from ..linalg.elementary import horner
from .base import Edges, Signal, Table
from .checks import sorted_times

# Samples that hold their end values do so for this many times their own span.
_HELD_FOR_SPANS = 1e9


def _rows(values: Array, piece: Array, outside: float = 0.0) -> Array:
    """Each piece's entry of `values`, which has none for the two pieces outside the edges."""
    return jnp.pad(values, 1, constant_values=outside)[piece]


class Piecewise(Signal):
    """`values[i]` on `[edges[i], edges[i + 1])`, and zero outside.

    Both are vectors, and `edges` is longer by one.

    Examples:
        >>> steps = qd.signals.Piecewise([0, 1, 3], [5.0, 7.0])
        >>> print(steps([0.0, 1.0, 3.0]))
        [5. 7. 0.]
    """

    edges: Numbers
    values: Numbers

    def __init__(self, edges: Any, values: Any) -> None:
        self.edges = sorted_times(edges, "edges")
        self.values = as_numbers(values, "values", ndim=1)
        if len(self.edges) != len(self.values) + 1:
            raise ValueError(
                "`edges` must have one more entry than `values`, "
                f"got {len(self.edges)} edges and {len(self.values)} values"
            )

    @property
    def is_piecewise_constant(self) -> bool:
        return True

    def is_valid(self) -> Numbers:
        edges = without_derivatives(self.edges)
        return (edges[1:] >= edges[:-1]).all()

    def edge_sets(self) -> list[Edges]:
        return [Edges(self.edges)]

    def restricted(self, pieces: Iterator[Array]) -> Signal:
        return _Levels(Table(_rows(self.values, next(pieces))))


class BandLimited(Piecewise):
    """Sampled noise that lacks a part of its spectrum above a `bandwidth` which no user chose."""

    bandwidth: Numbers

    def __init__(self, edges: Numbers, values: Numbers, bandwidth: Numbers) -> None:
        super().__init__(edges, values)
        self.bandwidth = bandwidth


class _Levels(Signal):
    table: Table

    def value_at(self, t: Array, dt: Array) -> Array:
        return self.table.rows

    @property
    def is_piecewise_constant(self) -> bool:
        return True


class Samples(Signal):
    """A polynomial between each two samples, and zero outside them."""

    times: Numbers
    values: Numbers

    def __init__(self, times: Any, values: Any) -> None:
        self.times = sorted_times(times, "times", strict=True)
        self.values = as_numbers(values, "values", ndim=1)
        if len(self.times) != len(self.values) or len(self.times) < 2:
            raise ValueError(
                "`times` and `values` must have the same length, at least 2, "
                f"got {len(self.times)} and {len(self.values)}"
            )

    def _coefficients(self) -> list[Array]:
        """Of each piece's polynomial, in a variable that runs from 0 to 1 over the piece."""
        raise NotImplementedError

    def is_valid(self) -> Numbers:
        times = without_derivatives(self.times)
        return (times[1:] > times[:-1]).all()

    def edge_sets(self) -> list[Edges]:
        return [Edges(self.times, closed=True)]

    def restricted(self, pieces: Iterator[Array]) -> Signal:
        piece = next(pieces)
        origin, inverse_width = (
            _rows(self.times[:-1], piece),
            _rows(1 / jnp.diff(self.times), piece),
        )
        coefficients = [_rows(c, piece) for c in self._coefficients()]
        return _Polynomials(Table((origin, inverse_width, coefficients)))


class _Polynomials(Signal):
    table: Table

    def value_at(self, t: Array, dt: Array) -> Array:
        origin, inverse_width, coefficients = self.table.rows
        x = ((t - origin) + dt) * inverse_width
        return horner(coefficients, x.astype(coefficients[0].dtype))

    def time_scale(self, t: Array, span: Array) -> Numbers:
        _, inverse_width, coefficients = self.table.rows
        return 1 / ((len(coefficients) - 1) * inverse_width)


class Linear(Samples):
    """Straight lines through the samples `(times, values)`, and zero outside them.

    Both are vectors of one length.

    Examples:
        >>> ramp = qd.signals.Linear([0, 2], [1, 3])
        >>> print(ramp([1.0, 2.5]).round(3))  # the last value is not held
        [2. 0.]
    """

    def _coefficients(self) -> list[Array]:
        return [self.values[:-1], namespace(self.values).diff(self.values)]


class Cubic(Samples):
    """The not-a-knot cubic spline through the samples `(times, values)`, and zero outside them.

    Both are vectors of one length.

    Examples:
        >>> cube = qd.signals.Cubic([0, 1, 2, 3], [0, 1, 8, 27])  # a cubic is met exactly
        >>> print(cube([1.5, 4.0]).round(3))
        [3.375 0.   ]
    """

    def _coefficients(self) -> list[Array]:
        xp = namespace(self)
        widths, rises = xp.diff(self.times), xp.diff(self.values)
        widths = (widths / widths.mean()).astype(rises.dtype)
        slopes = _spline_slopes(widths, rises / widths)
        left, right = slopes[:-1] * widths, slopes[1:] * widths
        return [self.values[:-1], left, 3 * rises - 2 * left - right, left + right - 2 * rises]


class _Given(Samples):
    """Polynomials whose coefficients are the rows of `values`."""

    def __init__(self, times: np.ndarray, values: np.ndarray) -> None:
        self.times, self.values = times, values

    def _coefficients(self) -> list[Array]:
        return list(self.values)


def held_polynomials(knots: np.ndarray, polynomials: np.ndarray) -> Signal:
    """Σ_k `polynomials[k, i]` (t - `knots[i]`)ᵏ after each knot, held constant beyond the ends."""
    if polynomials.shape[1] < len(knots):
        # SciPy's splines have none for the last knot, which gets the value that they end with.
        end = np.polynomial.polynomial.polyval(knots[-1] - knots[-2], polynomials[:, -1])
        polynomials = np.column_stack([polynomials, np.full(len(polynomials), end)])
    far = _HELD_FOR_SPANS * (knots[-1] - knots[0] or 1.0)
    times = np.concatenate([[knots[0] - far], knots, [knots[-1] + far]])
    if len(polynomials) == 1:
        return Piecewise(times, np.append(polynomials[0, 0], polynomials[0]))
    scaled = polynomials[:, :-1] * np.diff(knots) ** np.arange(len(polynomials))[:, None]
    coefficients = np.pad(scaled, ((0, 0), (1, 1)))
    coefficients[0, [0, -1]] = polynomials[0, [0, -1]]
    return _Given(times, coefficients)


def _spline_slopes(widths: Array, chords: Array) -> Array:
    """Slopes at the knots, from the widths of the pieces and the slopes of their chords."""
    xp = namespace(widths, chords)
    if len(widths) == 1:
        return xp.concatenate([chords, chords])
    if len(widths) == 2:
        bend = (chords[1] - chords[0]) / widths.sum()
        return chords[0] + bend * xp.stack([-widths[0], widths[0], widths[0] + 2 * widths[1]])

    def end_condition(outer: int, inner: int) -> tuple[Array, Array, Array]:
        # The third derivative is continuous at the knot between these two pieces.
        a, b = widths[outer], widths[inner]
        return b, a + b, ((3 * a + 2 * b) * b * chords[outer] + a * a * chords[inner]) / (a + b)

    first, last = end_condition(0, 1), end_condition(-1, -2)
    before, after = widths[:-1], widths[1:]
    zero = np.zeros((), widths.dtype)
    lower = xp.hstack([zero, after, last[1]])
    diagonal = xp.hstack([first[0], 2 * (before + after), last[0]])
    upper = xp.hstack([first[1], before, zero])
    target = xp.hstack([first[2], 3 * (after * chords[:-1] + before * chords[1:]), last[2]])
    if xp is np:
        from scipy.linalg import solve_banded  # It takes a while to import.

        bands = np.stack([np.roll(upper, 1), diagonal, np.roll(lower, -1)])
        return solve_banded((1, 1), np.nan_to_num(bands), target, check_finite=False)
    return lax.linalg.tridiagonal_solve(lower, diagonal, upper, target[:, None])[:, 0]
