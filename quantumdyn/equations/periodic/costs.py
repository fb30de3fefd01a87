"""Whether powers of the period's map are cheaper than steps, from sizes alone.

Costs are in multiplications of a sparse action, which take about a nanosecond each. A large H needs
more terms than are counted here, which only favours powers further.
"""

import math

from .motions import Motion
from .powers import LOOKS

# The terms of the series in a cycle of the drive, and those of a step that a save time cuts short.
_TERMS_IN_A_CYCLE, _TERMS_FOR_A_SAVE = 300, 12
# What a term costs beside its action.
_COST_OF_A_TERM = 30
# A dense complex product, for each of its multiplications.
_COST_OF_DENSE = 0.5
# The period is solved to a much smaller error than the run, which takes this much longer.
_FOR_TIGHTNESS = 2
# A call of a solver from Python.
COST_OF_A_CALL = 1e6
# The elements of all the maps that are kept: 512 MiB, of which a few copies exist for a moment.
_MOST_ELEMENTS = 1 << 25


def maps_fit(motion: Motion, saves: int) -> bool:
    # A propagator's own states are as large.
    return motion.start is None or (saves + 4) * motion.size**2 <= _MOST_ELEMENTS


def _of_a_column(motion: Motion, cycles: float, saves: int) -> float:
    term = motion.size * min(motion.width, motion.size) + _COST_OF_A_TERM
    return term * (_TERMS_IN_A_CYCLE * cycles + _TERMS_FOR_A_SAVE * saves)


def cost_of_steps(motion: Motion, cycles: float, times: int) -> float:
    """For a run of so many cycles of the drive."""
    return motion.column_count * _of_a_column(motion, cycles, times)


def cost_of_powers(motion: Motion, cycles: float, periods: float, saves: int, times: int) -> float:
    """For `periods` of so many `cycles` each, with the map needed at `saves` times in one."""
    size = motion.size
    solve = size * _of_a_column(motion, _FOR_TIGHTNESS * cycles, saves)
    columns = size + (times * motion.column_count + LOOKS) / 2
    return solve + _COST_OF_DENSE * math.log2(periods + 2) * size**2 * columns
