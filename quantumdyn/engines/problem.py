"""A problem as an engine sees it: dy/dt = Σ c_j(t) A_j y on a space, with times and a `tol`."""

import enum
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
    current: int | None = None  # the one of a trajectory's currents that multiplies it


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


class Channel(NamedTuple):
    """A way to jump, y → Σ c_j(t) A_j y. Or a current, whose mean is Σ c_j(t) Re⟨A_j⟩."""

    parts: list[Drive]
    rate: Signal | Numbers | None = None  # what multiplies the chance of a jump
    is_continuous: bool = False  # whether the mean of a current is known not to jump


class Events(enum.IntEnum):
    """As `Trajectories::Kind` in `native/problem.h`."""

    NONE = 0
    JUMPS = 1
    DRAWN_CURRENTS = 2
    GIVEN_CURRENTS = 3


# The times, spread evenly over the span, at which jump trajectories note their gauges.
COMMON_LOOKS = 32


class Trajectories(NamedTuple):
    """What makes each column a trajectory, whose norm or trace starts at one and is kept there.

    Each draws one of the columns of `Problem.initial`. `native/jumps.h` and `native/currents.h`
    explain the events.
    """

    events: Events
    channels: list[Channel]
    seed: Numbers | None = None  # two 32-bit words
    start_shares: Numbers | None = None  # the chance of each initial state, or of an earlier one
    max_jumps: int = 0
    bins_in_interval: int = 1  # from one save time to the next
    given_currents: Numbers | None = None  # `(bins, channels)`
    twins: int = 0  # how many of the first columns have one
    tol_of_twin: Numbers | None = None


class JumpNotes(NamedTuple):
    """What jump trajectories add to a `Solution`, with the columns first."""

    times: Numbers  # NaN past the last jump
    channels: Numbers  # -1 past the last jump
    counts: Numbers
    starts: Numbers  # which initial state
    looks: Numbers  # each gauge at the common looks, and last its peak apart from jumps
    kicks: Numbers  # the most that one jump changed each measurement by
    tallies: Numbers  # `(times, channels, 2)` jumps that were due and made, in all columns


class CurrentNotes(NamedTuple):
    """What trajectories with currents add to a `Solution`, with the columns first."""

    currents: Numbers  # `(columns, bins, channels)`, with no bins if they were given
    readings: Numbers  # the peak of each gauge in each bin
    at_saves: Numbers  # the distance to the twin, or for given currents the log of the trace gained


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
    trajectories: Trajectories | None = None
    is_unitary: bool = False  # whether it is known to be, so that reverse mode can undo it

    @property
    def varies(self) -> bool:
        """Whether a signal changes between its edges."""
        return any(d.signal is not None and not d.signal.is_piecewise_constant for d in self.drives)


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
    notes: JumpNotes | CurrentNotes | None = None


def real_signals(signal: Signal | None) -> list[tuple[Signal | None, np.complex128]]:
    """Real signals with factors, whose sum is `signal`."""
    if signal is None or signal.is_real:
        return [(signal, np.complex128(1))]
    return [(signal.real, np.complex128(1)), (signal.imag, np.complex128(1j))]
