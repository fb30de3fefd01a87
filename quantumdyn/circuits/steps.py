"""The loop over a table of steps: forward, and backward for the adjoint method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..devices.meshes import AXIS
from ..linalg.elementary import within_a_turn
from ..linalg.spectral import matmul
from ..linalg.tables import row as row_of
from . import kernels
from .elements import Context, Record, Values, added_at, apply_run, undo_run
from .planning import Kind, Rows, Steps


class _Step(NamedTuple):
    kind: Kind
    sources: Array
    returns: Array
    start: Array
    stop: Array


def _walk(
    steps: Steps, first: Any, end: Any, stride: int, take: Callable[[_Step, Any], Any], carry: Any
) -> Any:
    """Each kind of step has a loop of its own. Unlike a branch, a loop works in place."""

    def run_of(code: int, kind: Kind, state: tuple[Array, Any]) -> tuple[Array, Any]:
        def one(state: tuple[Array, Any]) -> tuple[Array, Any]:
            tables = steps.sources, steps.returns, steps.start, steps.stop
            step = _Step(kind, *(row_of(table, state[0]) for table in tables))
            return state[0] + stride, take(step, state[1])

        return lax.while_loop(
            lambda s: (s[0] != end) & (row_of(steps.kind, s[0]) == code), one, state
        )

    def runs(state: tuple[Array, Any]) -> tuple[Array, Any]:
        for code, kind in enumerate(steps.kinds):
            state = run_of(code, kind, state) if kind.name != "skipped" else state
        return state

    state = (jnp.asarray(first, np.int32), carry)
    if len(steps.kinds) <= 1:
        return runs(state)[1]
    return lax.while_loop(lambda state: state[0] != end, runs, state)[1]


def _identity(size: int, like: Array) -> Array:
    return jnp.eye(size, dtype=jnp.result_type(like, np.complex64))


def _product(context: Context, step: _Step, x: Array) -> tuple[Array, Array | None]:
    """The matrix of a step, and the rows that it acts on if not all."""
    row = context.row(step.start)
    if step.kind.name == "wide":
        stored = row_of(context.values.wide[step.kind.sizes[0]], row.matrix)
        matrix = jnp.where(row.inverse, stored.conj().T, stored)
    else:
        identity = _identity(1 << context.program.width, x)
        matrix = apply_run(context, step.start, step.stop, identity)
    if step.kind.name == "fused":
        return matrix, None
    index = lax.iota(row.mask.dtype, len(x) // (2 * len(matrix)))
    shift = len(matrix).bit_length()
    return matrix, (index & row.mask >> shift == row.value >> shift) & context.acts(row)


def _is_direct(context: Context, step: _Step, x: Array) -> bool:
    """Whether the state is a single row, and so less work than a matrix."""
    return step.kind.name == "fused" and len(x) == 2 << context.program.width


def _phase_term(context: Context, number: Array, bits: int, dtype: np.dtype) -> Array:
    """The quadratic form that is 1 where an element's controls, at most two, are met."""
    row = context.row(number)
    one = np.eye(bits + 1, dtype=dtype)[bits]
    singles = np.array([1 << bit for bit in range(bits)] + [-1], row.mask.dtype)

    def literal(bit: Array) -> Array:
        unit = (singles == bit).astype(dtype)
        return jnp.where(row.value & bit != 0, unit, one - unit)

    lowest = row.mask & -row.mask
    return context.acts(row) * jnp.outer(literal(lowest), literal(row.mask ^ lowest))


def _phase_form(context: Context, step: _Step, x: Array) -> Array:
    bits = len(step.sources)

    def add(number: Array, form: Array) -> Array:
        term = _phase_term(context, number, bits, x.dtype)
        return within_a_turn(form + row_of(context.values.angles, number) * term)

    return lax.fori_loop(step.start, step.stop, add, jnp.zeros((bits + 1,) * 2, x.dtype))


def weights(context: Context, row: Rows, x: Array) -> Array:
    """This part's share of the probabilities of a measurement's two outcomes."""
    return kernels.weights_of_bit(x, row.mask, context.place & row.global_mask == row.global_mask)


def decided(context: Context, row: Rows, weights: Array) -> Record:
    """The record after a measurement whose outcomes have these weights."""
    assert context.record is not None
    draws, chances, outcomes, _ = context.record
    holds, total = context.holds(row), weights.sum()
    chance = jnp.where(holds, weights[1] / total, 0)
    outcome = (draws[row.low] < chance).astype(np.int32)
    factors = jnp.where(np.arange(2) == outcome, jnp.sqrt(total / weights[outcome]), 0)
    return Record(
        draws,
        chances.at[row.low].set(chance),
        outcomes.at[row.low].set(jnp.where(holds, outcome, outcomes[row.high])),
        jnp.ones(3, draws.dtype).at[1:].set(factors),
    )


def advance(
    context: Context, steps: Steps, x: Array, first: Any, end: Any, *, split: bool = False
) -> tuple[Array, Record | None]:
    """Take the steps from `first` to `end`. A `split` state is one device's part of a mesh's."""
    width = context.program.width

    def take(step: _Step, carry: tuple[Array, Record | None]) -> tuple[Array, Record | None]:
        x, record = carry
        now, name = context._replace(record=record), step.kind.name
        if name == "weigh":
            own = weights(now, row := now.row(step.start), x)
            return x, decided(now, row, lax.psum(own, AXIS) if split else own)
        if name == "exchange":
            return kernels.exchanged(x, step.kind.sizes[0], now.place, AXIS), record
        if name == "phases":
            return kernels.phased(x, _phase_form(now, step, x), width), record
        x = kernels.rearranged(x, step.sources)
        if name == "arrange":
            return x, record
        if _is_direct(now, step, x):
            psi = apply_run(now, step.start, step.stop, kernels.to_complex(x, width)[:, None])
            return kernels.to_reals(psi, width), record
        matrix, chosen = _product(now, step, x)
        return kernels.multiplied(x, kernels.real_form(matrix), chosen), record

    return _walk(steps, first, end, 1, take, (x, context.record))


Backward = tuple[Array, Array, Values]


def _undo_phases(context: Context, step: _Step, carry: Backward) -> Backward:
    x, cotangent, slopes = carry
    width = context.program.width
    by_form = kernels.phase_slopes(x, cotangent, width)

    def add(number: Array, angles: Array) -> Array:
        term = _phase_term(context, number, len(step.sources), x.dtype)
        return added_at(angles, number, (term * by_form).sum())

    slopes = slopes._replace(angles=lax.fori_loop(step.start, step.stop, add, slopes.angles))
    form = -_phase_form(context, step, x)
    return kernels.phased(x, form, width), kernels.phased(cotangent, form, width), slopes


def _undo_product(context: Context, step: _Step, carry: Backward) -> Backward:
    x, cotangent, slopes = carry
    width = context.program.width
    if _is_direct(context, step, x):
        psi, of_psi = (kernels.to_complex(y, width)[:, None] for y in (x, cotangent))
        psi, of_psi, slopes = undo_run(context, step.start, step.stop, psi, of_psi, slopes)
        return kernels.to_reals(psi, width), kernels.to_reals(of_psi, width), slopes
    matrix, chosen = _product(context, step, x)
    # The conjugated cotangent of the matrix.
    of_matrix = matmul(kernels.overlaps(cotangent, x, len(matrix), chosen), matrix)
    if step.kind.name == "wide":
        row, size = context.row(step.start), step.kind.sizes[0]
        entries = jnp.where(row.inverse, of_matrix.T, of_matrix.conj())
        stack = added_at(slopes.wide[size], row.matrix, entries)
        slopes = slopes._replace(wide=slopes.wide | {size: stack})
    else:
        slopes = undo_run(context, step.start, step.stop, matrix, of_matrix, slopes)[2]
    form = kernels.real_form(matrix.conj().T)
    return kernels.multiplied(x, form, chosen), kernels.multiplied(cotangent, form, chosen), slopes


def retreat(context: Context, steps: Steps, carry: Backward) -> Backward:
    """Undo every step on the state and its cotangent, and add up the derivatives on the way."""

    def take(step: _Step, carry: Backward) -> Backward:
        if step.kind.name == "phases":
            return _undo_phases(context, step, carry)
        if step.kind.name == "exchange":
            bit = step.kind.sizes[0]
            x, cotangent = (kernels.exchanged(y, bit, context.place, AXIS) for y in carry[:2])
            return x, cotangent, carry[2]
        if step.kind.name != "arrange":
            carry = _undo_product(context, step, carry)
        x, cotangent = (kernels.rearranged(y, step.returns) for y in carry[:2])
        return x, cotangent, carry[2]

    return _walk(steps, steps.count - 1, -1, -1, take, carry)
