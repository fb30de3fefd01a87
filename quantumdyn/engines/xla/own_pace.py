"""A walk through the segments in which each lane keeps its own pace.

Where events cut steps short at random, the lanes need very different numbers of steps in a segment.
In `walk.py` all would wait for the slowest at every save time, and here only at the last.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg.tables import with_slots
from ...methods.step import Tree, select
from .loop import Progress, take_step
from .problem import Problem
from .stepping import Mode


def walk_at_own_pace(
    problem: Problem, progress: Progress, to_save: Callable[[Progress], Tree]
) -> tuple[Progress, Tree]:
    """The progress after all segments, and tables of `to_save` with a row for each save time.

    The lanes must share the problem's tables, and start from `Cursor.first`.
    """
    mode, last = Mode(), problem.segment_count - 1

    def goes_on(index: Array, progress: Progress) -> Array:
        return (index <= last) & (progress.cursor.status == 0)

    def turn(carry: tuple[Array, Progress, Tree]) -> tuple[Array, Progress, Tree]:
        index, progress, tables = carry
        is_going, cursor = goes_on(index, progress), progress.cursor
        local = problem.at_each(jnp.minimum(index, last))
        # A lane that is done has crossed the segment before this one, or has yet to set out.
        cursor = select(is_going & cursor.done, cursor.entering(local.segment, mode), cursor)
        progress = take_step(local, progress._replace(cursor=cursor), mode)

        has_crossed = is_going & progress.cursor.done
        slot = jnp.where(has_crossed & local.segment.saves, local.segment.slot, problem.time_count)
        tables = jax.tree.map(lambda t, x: with_slots(t, slot, x), tables, to_save(progress))
        return index + has_crossed.astype(np.int32), progress, tables

    # Every table has a spare last row, for the lanes that have nothing to write.
    blank = jax.tree.map(
        lambda x: jnp.zeros((problem.time_count + 1, *x.shape), x.dtype), to_save(progress)
    )
    start = jnp.zeros_like(progress.cursor.steps), progress, blank
    _, progress, tables = lax.while_loop(lambda carry: goes_on(*carry[:2]).any(), turn, start)
    return progress, jax.tree.map(lambda table: table[:-1], tables)
