"""A function of a driven Hamiltonian, as a sum of signal × constant, which both engines can take.

For H(t) = H₀ + Σ_j s_j(t) H_j, scale each signal to a variable x_j in [-1, 1], and expand

    F(H(t)) ≈ Σ_k T_k₁(x₁(t)) ⋯ T_kd(x_d(t)) F_k

in Chebyshev polynomials, from values on a grid of their zeros. The signals themselves stay exact,
with their edges and their derivatives, and the cost does not grow with the duration. If F is
analytic, as Λ is for a thermal bath, the F_k fall exponentially. Those that are dropped give the
error.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jax import Array

from .._arrays import Numbers, is_traced, namespace, without_derivatives
from .._precision import roundoff
from ..devices.resources import require_memory
from ..engines.xla.problem import replace
from ..equations.schrodinger import kets_of
from ..operators.constant import identity
from ..operators.driven import Term, TimeOperator
from ..signals.base import Combination, Signal
from ..solvers.arguments import Observables, Options
from ..solvers.calling import fetched
from .dissipators import matrix_of
from .signal_ranges import Disc, signal_range

# The total degree for one, two and more signals, where it cannot follow from `tol`.
_TRACED_DEGREES = (16, 7, 4, 3, 2)
# A plain call doubles the grid from about this many points, up to these limits.
_FIRST_POINTS, _MOST_POINTS, _MOST_ON_AN_AXIS, _MOST_NUMBERS = 48, 2**17, 400, 2**24
_MOST_TERMS, _MOST_SIGNALS = 400, 6
# The grid shows a third of all that is dropped if the F_k fall as slowly as after a kink, as 1/k².
_SAFETY = 3


class _OfValues(Combination):
    """A function of real signals, each scaled to x = (value - centre) / radius."""

    centres: tuple[Numbers, ...]
    radii: tuple[Numbers, ...]

    def of_values(self, values: Sequence[Numbers], number: Callable[..., Numbers]) -> Numbers:
        """It uses only arithmetic and `abs`, and passes each parameter through `number`.

        So the native engine can write it out for itself.
        """
        scaled = zip(values, self.centres, self.radii, strict=True)
        return self._of_scaled([(x - number(centre)) / number(r) for x, centre, r in scaled])

    def _of_scaled(self, xs: Sequence[Numbers]) -> Numbers:
        raise NotImplementedError

    def value_at(self, t: Array, dt: Array) -> Array:
        values = [signal.value_at(t, dt) for signal in self.operands]
        return self.of_values(values, lambda x: x)

    @property
    def is_opaque(self) -> bool:
        return True


class Chebyshev(_OfValues):
    """The product of T_k(x) over the signals. An x outside [-1, 1] counts as the nearer end."""

    degrees: tuple[int, ...] = eqx.field(static=True)

    def _of_scaled(self, xs: Sequence[Numbers]) -> Numbers:
        clipped = [(abs(x + 1) - abs(x - 1)) * 0.5 for x in xs]
        return functools.reduce(operator.mul, map(_chebyshev, self.degrees, clipped))


def _chebyshev(degree: int, x: Numbers) -> Numbers:
    """By T_2k = 2T_k² - 1 and T_2k+1 = 2T_k T_k+1 - x, for each binary digit after the first."""
    low, high = x, 2 * x * x - 1
    for digit in bin(degree)[3:]:
        odd = 2 * low * high - x
        low, high = (odd, 2 * high * high - 1) if digit == "1" else (2 * low * low - 1, odd)
    return low


class Outside(_OfValues):
    """Zero while every x lies in [-1, 1], and nearly one for each that is well outside."""

    def _of_scaled(self, xs: Sequence[Numbers]) -> Numbers:
        excesses = [(abs(x) - 1) + abs(abs(x) - 1) for x in xs]
        return functools.reduce(operator.add, [excess / (excess + 1) for excess in excesses])


class Expansion(NamedTuple):
    terms: list[tuple[Signal | None, Numbers]]  # None is the constant 1
    error: Numbers  # of ∫ F dt, by the norm that was given


def interpolated(
    F: Callable[[Numbers], Numbers],
    norm: Callable[[Numbers], Numbers],
    H: TimeOperator,
    options: Options,
    degree: int | None,
    *,
    numbers: int,
    is_plain: bool,
) -> Expansion:
    """Expand `F` over the span of `options.times`, aiming for an error of `options.tol`.

    Args:
        F: From a stack of Hamiltonians to a stack of arrays, each of so many `numbers`.
        norm: From a stack of such arrays to the size of each.
        degree: The total degree to keep, or None to choose.
        is_plain: Whether nothing is traced, so that the choice can follow from the error.
    """
    times = without_derivatives(options.times)
    duration = times[-1] - times[0]
    fixed = sum((matrix_of(a) for s, a in H._terms if s is None), np.zeros(H.shape))
    signals, matrices = _drives(H)
    ranges = [_range(s, a, fixed, times) for s, a in zip(signals, matrices, strict=True)]
    count = len(signals)

    def coefficients_on(points: int) -> tuple[np.ndarray, Numbers, Numbers]:
        """The degrees of each F_k, the F_k, and what dropping each may cost."""
        what = f"interpolating in the {count} signals of `H`. Use fewer, or a lower `degree`"
        require_memory({what: 12 * points**count * numbers})
        degrees = np.indices((points,) * count).reshape(count, -1).T
        angles = np.pi * (np.arange(points) + 0.5) / points
        stack = fixed
        for x, (centre, radius, _), matrix in zip(
            np.cos(angles)[degrees.T], ranges, matrices, strict=True
        ):
            stack = stack + (centre + radius * x)[:, None, None] * matrix
        found = _cosine_transform(F(stack), angles, count)
        return degrees, found, _SAFETY * duration * norm(without_derivatives(found))

    if degree is None and is_plain and not is_traced([own[:2] for own in ranges]):
        points = max(4, round(_FIRST_POINTS ** (1 / count**0.6)))
        while True:
            degrees, found, costs = coefficients_on(points)
            # The highest third of the degrees only shows the error.
            is_trusted = degrees.max(1) < 2 * points // 3
            size = (finer := 2 * points if count == 1 else 3 * points // 2) ** count
            fits = finer <= _MOST_ON_AN_AXIS and size <= min(_MOST_POINTS, _MOST_NUMBERS / numbers)
            if not fits or not costs[~is_trusted].sum() > _aim(costs, options.tol) / 2:
                break
            points = finer
        is_kept = _largest(costs, is_trusted, _aim(costs, options.tol))
    else:
        degree = _TRACED_DEGREES[min(count, 5) - 1] if degree is None else degree
        degrees, found, costs = coefficients_on(degree + 2 + max(degree // 2, count < 4))
        is_kept = degrees.sum(1) <= degree

    error = costs[np.flatnonzero(~is_kept)].sum()
    if sampled := [i for i, own in enumerate(ranges) if own.is_sampled]:
        outside = _time_outside(Outside(*_scaled(signals, ranges, sampled)), options)
        error = error + outside * norm(without_derivatives(found)).sum()

    def signal_of(own: np.ndarray) -> Signal | None:
        used = np.flatnonzero(own).tolist()
        return (
            Chebyshev(*_scaled(signals, ranges, used), tuple(own[used].tolist())) if used else None
        )

    return Expansion([(signal_of(degrees[k]), found[k]) for k in np.flatnonzero(is_kept)], error)


def _drives(H: TimeOperator) -> tuple[list[Signal], list[Numbers]]:
    """The signals and their matrices. Signals of one concrete matrix are summed, and count once."""
    signals: dict[bytes | int, Signal] = {}
    matrices: dict[bytes | int, Numbers] = {}
    for i, (signal, a) in enumerate(H._terms):
        if signal is not None:
            matrix = matrix_of(a)
            key = i if is_traced(matrix) else (matrix + 0j).tobytes()
            signals[key], matrices[key] = (
                signals[key] + signal if key in signals else signal,
                matrix,
            )
    if len(signals) > _MOST_SIGNALS:
        raise ValueError(
            f"`H` has {len(signals)} signals on different operators, and the dissipator can follow "
            f"at most {_MOST_SIGNALS}. If the drives are weak, add the dissipator of the undriven "
            "H₀ to `qd.mesolve`: `qd.redfield(H0, couplings) + qd.liouvillian(drives)`"
        )
    return list(signals.values()), list(matrices.values())


def _range(signal: Signal, matrix: Numbers, fixed: Numbers, times: Numbers) -> Disc:
    """It is never so narrow that rounding hides the slope, which a pulse of zero height needs."""
    found, xp = signal_range(signal, times[0], times[-1]), namespace(matrix, fixed, times)
    duration = times[-1] - times[0]
    size, energy = (abs(without_derivatives(x)).max() for x in (matrix, fixed))
    energy = energy + 1 / xp.where(duration > 0, duration, np.inf)
    least = roundoff() ** 0.3 * (xp.where(size * energy > 0, energy / size, 1) + abs(found.centre))
    # The margin keeps a signal's extremes off the corners of the clipping.
    return found._replace(radius=found.radius * (1 + roundoff() ** 0.5) + least)


def _scaled(
    signals: Sequence[Signal], ranges: Sequence[Disc], chosen: Sequence[int]
) -> tuple[tuple[Signal, ...], tuple[Numbers, ...], tuple[Numbers, ...]]:
    """The fields of `_OfValues` for the chosen signals."""
    centres, radii = (
        tuple(namespace(ranges[i][field]).asarray(ranges[i][field]) for i in chosen)
        for field in (0, 1)
    )
    return tuple(signals[i] for i in chosen), centres, radii


def _cosine_transform(values: Numbers, angles: np.ndarray, axes: int) -> Numbers:
    """From a stack of values at the grid's points to that of the Chebyshev coefficients."""
    points, xp = len(angles), namespace(values)
    matrix = np.cos(np.arange(points)[:, None] * angles) * 2 / points
    matrix[0] /= 2
    shape = values.shape
    for axis in range(axes):
        values = xp.einsum(
            "kp,apb->akb", matrix, values.reshape(points**axis, points, -1), optimize=True
        )
    return values.reshape(shape)


def _aim(costs: np.ndarray, tol: Numbers) -> float:
    """`tol`, or else what rounding leaves in the coefficients, which no finer grid would cure."""
    return max(float(tol), 2.0**-53 * 8 * len(costs) * costs.max())


def _largest(costs: np.ndarray, is_trusted: np.ndarray, aim: float) -> np.ndarray:
    """Which terms to keep: as few as leave an error within the `aim`, and the constant one."""
    order = np.argsort(np.where(is_trusted, costs, -1))
    is_kept = np.zeros(len(costs), bool)
    # If the aim is out of reach, terms far below the error that remains would only take time.
    is_needed = costs[order].cumsum() > max(aim, 1.5 * costs[~is_trusted].sum())
    is_kept[order[is_needed][-_MOST_TERMS:]] = True
    is_kept[0] = True
    return is_kept & is_trusted


def _time_outside(outside: Outside, options: Options) -> Numbers:
    """∫ outside dt, as the phase of a one-level solve, which misses no pulse as samples can."""
    outside, times = without_derivatives((outside, options.times[np.array([0, -1])]))
    duration = times[1] - times[0]
    scale = len(outside.operands) * namespace(times).where(duration > 0, duration, 1)
    H = TimeOperator((Term(outside, identity(1, None) / scale),))
    own = replace(options, times=times, tol=without_derivatives(options.tol), save_states=False)
    final = fetched(kets_of(H, np.ones(1, complex), Observables(), own).final)
    found = abs(final[0].imag) * scale
    return found if is_traced(found) else np.float64(found)
