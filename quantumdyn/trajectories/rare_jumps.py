"""The standard error of a mean over jump trajectories, where the sample cannot show all of it.

The variance of a sample knows only the events that it holds. If a channel was due m more times
than it fired, each would have moved the mean by Δ/N, so m (Δ/N)² is added. And once jumps have
changed an observable, a few in N trajectories could differ from all that were drawn, as the last
ones to decay do. That sets a floor of about Δ/N.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from .._arrays import Numbers, namespace
from ..operators import structure
from ..operators.driven import TimeOperator
from ..operators.kernel import Kernel
from .ensembles import standard_error

# From this many jumps in a channel, the sample speaks for it.
_ENOUGH_JUMPS = 10
# The floor, in units of Δ/N. Two such errors reach the "rule of three" for an event never seen.
_FLOOR = 1.5


class Channels(NamedTuple):
    """`(times, channels)` numbers of jumps up to each time, in all trajectories together."""

    due: Array  # from the rates, leaving out jumps that would not change the state
    made: Array

    def with_starts(self, starts: Array, shares: Array) -> "Channels":
        """With one more, for the trajectories that start from any but the likeliest state."""
        xp = namespace(self, starts, shares)
        chances = xp.diff(shares, prepend=xp.zeros_like(shares[:1]))
        counts = len(starts) * (1 - chances.max()), (starts != chances.argmax()).sum()
        columns = (xp.full((len(self.due), 1), count, self.due.dtype) for count in counts)
        return Channels(*(xp.concatenate(pair, 1) for pair in zip(self, columns, strict=True)))


def jump_stderr(
    samples: Array, observable: TimeOperator, kicks: list[Array], times: Array, channels: Channels
) -> Array:
    """The standard error of a mean, widened for jumps that were due but not drawn.

    `samples` is `(ntraj, times)`, and `kicks` has the most that a jump changed each term by.
    """
    xp, (due, made) = namespace(samples, channels), channels
    missing = xp.where(made < _ENOUGH_JUMPS, xp.maximum(due - made, 0), 0)
    # On the host, the range of a large observable is worked out only if it is used.
    needs_range = xp is not np or (missing[:, made[-1] == 0] > 0).any()
    kick = width = xp.zeros_like(times)
    for (signal, a), own in zip(observable._terms, kicks, strict=True):
        size = xp.ones_like(times) if signal is None else xp.abs(signal(times))
        kick = kick + size * own
        width = width + size * (_range_of(a._kernel) if needs_range else 0)

    # Δ is the largest change seen. For a channel that never fired it is the observable's range.
    seen = xp.maximum(kick, xp.abs(samples - samples.mean(0, keepdims=True)).max(0))
    change = xp.where(made[-1:] > 0, seen[:, None], width[:, None])
    unseen = xp.sqrt((missing * change**2).sum(1)) / len(samples)
    floor = xp.where((made > 0).any(1), _FLOOR * kick / len(samples), 0)
    return xp.maximum(xp.hypot(standard_error(samples), unseen), floor)


def _range_of(kernel: Kernel) -> Numbers:
    """A bound on how far two expectation values can lie apart."""
    if namespace(kernel) is not np:
        return 2 * structure.centred(kernel)[0].bound()
    rows, columns, values = kernel.entries()
    off, size = rows != columns, kernel.size
    diagonal = [np.bincount(rows[~off], part[~off], size) for part in values.parts]
    # ‖A‖² is at most the largest sum of magnitudes in a row times the largest in a column.
    sums = [np.bincount(x[off], values.abs()[off], size).max() for x in (rows, columns)]
    return np.linalg.norm([np.ptp(part) for part in diagonal]) + 2 * np.sqrt(sums[0] * sums[1])
