"""The time loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import Status
from ..linalg import planes
from ..linalg.tables import with_slots
from ..methods import Exponential, Taylor
from ..methods.base import select
from ..methods.taylor import probe_sizes
from . import gain
from .problem import Problem, Report, Values, replace
from .stepping import Cursor, Mode, enter, new_cursor, plan_step


class Progress(NamedTuple):
    cursor: Cursor
    state: Any
    scratch: Any
    amplified: gain.Amplified | None = None


def for_derivatives(problem: Problem, lanes: int, sizes: Any = None) -> Problem:
    """The same problem for a series method, whose bounds hold for every perturbation too."""
    generator = problem.generator
    if sizes is None:
        sizes = probe_sizes(generator, jnp.broadcast_to(problem.first_time, (lanes,)))
    generator = replace(
        generator,
        steady=tuple(replace(drive, pauli=None) for drive in generator.steady),
        varying=tuple(replace(drive, pauli=None) for drive in generator.varying),
        probe_sizes=sizes,
    )
    method = Taylor() if generator.varying else Exponential()
    return replace(problem, generator=generator, method=method)


def initial_planes(problem: Problem, lanes: int) -> Array:
    return jnp.broadcast_to(problem.initial, (*problem.initial.shape[:-1], lanes))


def take_step(local: Problem, progress: Progress, mode: Mode) -> Progress:
    step = plan_step(local, progress.cursor, mode)
    state, scratch = local.method._advance(step.plan, *progress[1:3], step.accepted)
    amplified = progress.amplified
    if amplified is not None:
        updated = gain.update(state, amplified, step.error, planes.column_norms(local.initial))
        state, amplified = select(step.accepted, updated, (state, amplified))
    return Progress(step.cursor, state, scratch, amplified)


def unfinished(cursor: Cursor) -> Array:
    return ~cursor.done.all()


def evolve(problem: Problem, lanes: int, mode: Mode) -> tuple[Values, Report]:
    method, generator = problem.method, problem.generator
    initial = start = initial_planes(problem, lanes)
    amplified = None
    if not generator.contracting and not mode.derivatives:
        start, amplified = gain.start(initial)

    def read(state: Any) -> Array:
        return method._read(generator, state, initial)[:, :, : generator.columns]

    def cross_segment(index: Array, carry: tuple[Progress, Any]) -> tuple[Progress, Any]:
        progress, saved = carry
        local = problem.at(index)
        progress = lax.while_loop(
            lambda p: unfinished(p.cursor),
            lambda p: take_step(local, p, mode),
            progress._replace(cursor=enter(local, progress.cursor, mode)),
        )
        if not jax.tree.leaves(saved):
            return progress, saved

        def record() -> Any:
            y = read(progress.state)
            return y if problem.save_states else None, problem.measure(y)

        # What an edge writes is overwritten by the save time that the slot belongs to.
        if problem.segment_count == problem.time_count:
            now = record()
        else:
            blank = jax.tree.map(lambda table: jnp.zeros(table.shape[1:], table.dtype), saved)
            now = lax.cond(local.segment.saves.any(), record, lambda: blank)
        slots = local.segment.slot
        return progress, jax.tree.map(lambda table, x: with_slots(table, slots, x), saved, now)

    state = method._start(generator, start)
    progress = Progress(
        new_cursor(problem, lanes), state, method._scratch(generator, state), amplified
    )
    saved = jax.tree.map(jnp.zeros_like, tuple(problem.output_types(lanes)[0][1:]))
    progress, saved = lax.fori_loop(
        np.int32(0), np.int32(problem.segment_count), cross_segment, (progress, saved)
    )

    cursor, final = progress.cursor, read(progress.state)
    error = cursor.error
    if progress.amplified is not None:
        error = gain.total_error(progress.amplified, error)
    status = final_status(cursor, final, error, problem.tol)
    values, error = spoil(status, (Values(final, *saved), error))
    return values, Report(error, status, cursor.steps, cursor.rejected)


def final_status(cursor: Cursor, final: Array, error: Array, tol: Array) -> Array:
    finite = jnp.isfinite(planes.sum_over_state(0 * final))
    status = jnp.where(finite, jnp.where(error <= tol, 0, Status.INACCURATE), Status.NOT_FINITE)
    return jnp.where(cursor.status != 0, cursor.status, status.astype(np.int32))


def spoil(status: Array, tree: Any) -> Any:
    """NaN, in values and in their derivatives, for the lanes that failed."""
    factor = jnp.where(status > np.int32(Status.INACCURATE), np.nan, 1)
    return jax.tree.map(lambda x: planes.scale(factor.astype(x.dtype), x), tree)
