"""A problem as an engine sees it: dy/dt = Σ c_j(t) A_j y on a space, with times and a `tol`."""

import math
from typing import NamedTuple

import numpy as np

from .._arrays import Numbers
from ..signals import Signal
from .action import Action


class NotNative(Exception):
    """The native engine lacks something that a solve needs, which the message names."""


class Space(NamedTuple):
    """`columns` states that evolve apart: complex vectors, or else Hermitian matrices.

    A matrix y is given packed, as the real matrix Re y + Im y. An action on it has the row index as
    its first tensor factor, and must keep it Hermitian.
    """

    levels: int
    columns: int
    is_matrix: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one column."""
        return (self.levels,) * (2 if self.is_matrix else 1)

    @property
    def dimension(self) -> int:
        """The real numbers in one column."""
        return math.prod(self.shape) * (1 if self.is_matrix else 2)


class Drive(NamedTuple):
    """One c_j(t) A_j. The signal is real, and None is the constant 1."""

    signal: Signal | None
    action: Action
    is_rate: bool = False  # whether the signal must not be negative


class Measurement(NamedTuple):
    """⟨y|A|y⟩ of a vector or tr(Ay) of a matrix; or as an amplitude, the sum of Ay."""

    action: Action
    is_real: bool
    is_amplitude: bool = False


class Gauges(NamedTuple):
    """Weighted sums of the populations. A peak above `limit` makes the status `TRUNCATED`."""

    weights: Numbers  # `(levels, gauges)`
    column_weights: Numbers  # what each column's shares are multiplied by
    limit: float


class Problem(NamedTuple):
    """Its numbers may be concrete or traced."""

    space: Space
    drives: list[Drive]
    contracts: bool  # whether the motion is known to have no gain
    initial: Numbers  # `(*space.shape, columns)`
    times: Numbers
    tol: Numbers
    share_of_tol: float  # what the steps aim to spend
    max_steps: Numbers
    initial_error: Numbers | None
    status: Numbers  # what is wrong with the inputs, apart from numbers that are not finite
    measurements: list[Measurement]
    gauges: Gauges | None
    save_states: bool
    is_unitary: bool = False  # whether it is known to be, so that reverse mode can undo it

    @property
    def varies(self) -> bool:
        """Whether a signal changes between its edges."""
        return any(d.signal is not None and not d.signal._is_steady for d in self.drives)


class Solution(NamedTuple):
    """States are complex, with the columns last. The report is that of the worst column."""

    final: Numbers
    states: Numbers  # with time first, and no times if they are not saved
    error: Numbers
    status: Numbers
    steps: Numbers
    rejected: Numbers
    readings: Numbers  # the peak of each gauge
    measured: tuple[Numbers, ...]  # `(times, columns)` each


def real_signals(signal: Signal | None) -> list[tuple[Signal | None, np.complex128]]:
    """Real signals with factors, whose sum is `signal`."""
    if signal is None or signal._is_real:
        return [(signal, np.complex128(1))]
    return [(signal.real, np.complex128(1)), (signal.imag, np.complex128(1j))]
