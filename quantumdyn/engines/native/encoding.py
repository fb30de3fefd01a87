"""A `Problem` as the engine reads it: a description in integers, and buffers of numbers.

`Reader` in `native/problem.cpp` reads the description in the order in which it is written here.
"""

import array
import math
from typing import NamedTuple

import jax
import numpy as np

from ..._arrays import Numbers
from ..._precision import complex_dtype, dry_run, is_double, real_dtype
from ...errors import Status
from ...linalg.split import Split
from ...signals import Signal
from ..action import Action
from ..problem import (
    COMMON_LOOKS,
    Channel,
    CurrentNotes,
    Events,
    JumpNotes,
    NotNative,
    Problem,
    Solution,
    Trajectories,
)
from .arrays import Arrays
from .cost import Outline
from .expressions import Node, Operation, Writer
from .signals import SignalWriter, Written, largest, least

# It changes with the layout of a description, so that a stale build is refused.
_FORMAT = 2
_NO_VIEW = -1


class Encoded(NamedTuple):
    description: bytes  # 32-bit integers
    buffers: list[Numbers]
    tol_buffer: int  # the one that holds `tol` alone, for an optimiser to tighten
    types: Solution  # the shape and dtype of each output
    is_differentiable: bool  # whether the engine can take its first derivatives
    is_unitary: bool
    outline: Outline | None = None  # in a dry run


def encode(problem: Problem) -> Encoded:
    _require_suitable(problem)
    arrays, space, gauges = Arrays(), problem.space, problem.gauges
    writer = Writer(arrays)
    signals, one = SignalWriter(writer), writer.literal(1.0)
    written = [signals.write(d.signal) if d.signal else Written(Split(one)) for d in problem.drives]
    nodes = [own.value.re or writer.literal(0.0) for own in written]
    for i, drive in enumerate(problem.drives):
        if drive.current is not None:
            nodes[i] *= writer.node(Operation.CURRENT, then=(drive.current,))
    trajectories = problem.trajectories
    channels = trajectories.channels if trajectories else []
    channel_nodes = [_nodes_of(channel, writer, signals) for channel in channels]
    time_scale = least([own.time_scale for own in written]) or writer.literal(math.inf)
    clock_offset = largest([own.clock_offset for own in written]) or writer.literal(0.0)

    def view(numbers: Numbers | None, status: Status = Status.OK) -> int:
        return _NO_VIEW if numbers is None else arrays.add_real(numbers, status)

    body = array.array(
        "i", [trajectories.events, problem.initial.shape[-1]] if trajectories else [Events.NONE]
    )
    body.extend(_complex(arrays.add(problem.initial, Status.BAD_STATE)))
    tol, tol_buffer = arrays.add_apart(problem.tol, Status.BAD_OPTION)
    outline = None
    if dry_run.value:
        # A short run changes the times, and must leave edges alone that are the same array.
        times, times_buffer = arrays.add_apart(problem.times, Status.BAD_TIMES)
        outline = Outline.of(problem, times_buffer, tol_buffer)
    else:
        times = view(problem.times, Status.BAD_TIMES)
    body.extend([times, tol])
    numbers = problem.share_of_tol, problem.max_steps, problem.initial_error, problem.status
    watch = (gauges.limit, gauges.weights, gauges.column_weights) if gauges else (None,) * 3
    body.extend(map(view, (*numbers, *watch)))
    body.extend([len(writer.edge_sets), *writer.edge_sets, *writer.words])
    body.extend([time_scale.index, clock_offset.index, len(signals.surveyed)])
    body.extend([*(node.index for node in signals.surveyed), len(problem.drives)])
    for drive, node in zip(problem.drives, nodes, strict=True):
        body.extend([node.index, drive.is_rate])
        _write_action(body, arrays, drive.action)
    body.append(len(problem.measurements))
    for measurement in problem.measurements:
        body.extend([measurement.is_amplitude, measurement.is_real])
        _write_action(body, arrays, measurement.action)
    if trajectories:
        _write_trajectories(body, arrays, trajectories, channel_nodes)

    # Concrete numbers stay in double precision, but tracing may have rounded a `Function`'s.
    has_single_timing = not is_double() and signals.has_traced_timing
    has_single_inputs = has_single_timing or (not is_double() and arrays.has_traced_motion)
    gauge_count = gauges.weights.shape[1] if gauges else 0
    head = array.array("i", [_FORMAT, space.is_matrix, space.levels, space.columns, gauge_count])
    head.extend([problem.contracts, signals.rounds_time, signals.rounds_edges])
    head.extend([has_single_inputs, has_single_timing, len(arrays.views)])
    head.extend(word for own in arrays.views for word in own)
    description = head.tobytes() + body.tobytes()
    return Encoded(
        description=description,
        buffers=arrays.buffers,
        tol_buffer=tol_buffer,
        types=_output_types(problem, gauge_count),
        is_differentiable=signals.is_differentiable and trajectories is None,
        is_unitary=problem.is_unitary,
        outline=outline,
    )


def _complex(views: Split, is_conjugated: bool = False) -> list[int]:
    return [*(_NO_VIEW if x is None else x for x in (views.re, views.im)), is_conjugated]


def _write_action(words: "array.array[int]", arrays: Arrays, action: Action) -> None:
    words.append(len(action))
    for coefficients, factors in action:
        words.append(len(coefficients))
        for coefficient in coefficients:
            words.extend(_complex(arrays.add(coefficient, Status.BAD_OPERATOR)))
        words.append(len(factors))
        for before, levels, (rows, columns, values), is_conjugated in factors:
            words.extend([before, levels, len(rows)])
            words.frombytes(rows.astype(np.int32).tobytes() + columns.astype(np.int32).tobytes())
            words.extend(_complex(arrays.add(values, Status.BAD_OPERATOR), is_conjugated))


def _nodes_of(channel: Channel, writer: Writer, signals: SignalWriter) -> list[Node]:
    """That of its rate, and then those of its parts."""

    def node(value: Signal | Numbers | None) -> Node:
        if value is None:
            return writer.literal(1.0)
        parts = signals.write(value).value if isinstance(value, Signal) else writer.parameter(value)
        return parts.re or writer.literal(0.0)

    return [node(channel.rate), *(node(part.signal) for part in channel.parts)]


def _write_trajectories(
    words: "array.array[int]", arrays: Arrays, own: Trajectories, nodes: list[list[Node]]
) -> None:
    def view(numbers: Numbers | None, status: Status = Status.OK) -> int:
        return _NO_VIEW if numbers is None or not numbers.size else arrays.add_real(numbers, status)

    words.append(len(own.channels))
    for channel, (rate, *others) in zip(own.channels, nodes, strict=True):
        words.extend([rate.index, channel.is_continuous, len(others)])
        for part, node in zip(channel.parts, others, strict=True):
            words.append(node.index)
            _write_action(words, arrays, part.action)
    # In halves of words, which single precision holds exactly.
    seed = None if own.seed is None else own.seed[:, None] >> np.array([[16, 0]], np.uint32)
    words.append(view(None if seed is None else seed & np.uint32(0xFFFF)))
    words.extend([view(own.start_shares, Status.BAD_STATE), own.max_jumps, own.bins_in_interval])
    words.extend([own.twins, view(own.given_currents, Status.BAD_SIGNAL), view(own.tol_of_twin)])


def _types_of_notes(problem: Problem, gauges: int) -> JumpNotes | CurrentNotes | None:
    if (own := problem.trajectories) is None:
        return None

    def of(dtype: np.dtype | type, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((problem.space.columns, *shape), dtype)

    real, times, channels = real_dtype(), len(problem.times), len(own.channels)
    if own.events == Events.JUMPS:
        record = of(real, own.max_jumps), of(np.int32, own.max_jumps), of(np.int32), of(np.int32)
        looks, kicks = of(real, COMMON_LOOKS + 1, gauges), of(real, len(problem.measurements))
        return JumpNotes(*record, looks, kicks, jax.ShapeDtypeStruct((times, channels, 2), real))
    bins = (times - 1) * own.bins_in_interval
    drawn = bins if own.events == Events.DRAWN_CURRENTS else 0
    return CurrentNotes(of(real, drawn, channels), of(real, bins, gauges), of(real, times))


def _output_types(problem: Problem, gauges: int) -> Solution:
    def of(dtype: np.dtype | type, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    real, whole, count = real_dtype(), complex_dtype(), of(np.int32)
    state, times = (*problem.space.shape, problem.space.columns), len(problem.times)
    measured = tuple(
        of(real if m.is_real else whole, times, state[-1]) for m in problem.measurements
    )
    states = of(whole, times * problem.save_states, *state)
    report = of(real), count, count, count, of(real, gauges)
    return Solution(of(whole, *state), states, *report, measured, _types_of_notes(problem, gauges))


# Beyond these, XLA's kernels are quicker or need less memory.
_WIDEST_ROW = 48
_MOST_DENSE_COLUMNS, _LARGEST_DENSE_MATRIX = 8, 64
_LARGEST_DENSE_TRAJECTORY = 256
_WIDEST_PRODUCT = 64
_MOST_DRIVEN_NUMBERS = 1 << 23
_MOST_SINGLE_NUMBERS = 1 << 21
_MOST_NUMBERS = 2**31 - 1


def _require_suitable(problem: Problem) -> None:
    space = problem.space
    channels = problem.trajectories.channels if problem.trajectories else []
    drives = [*problem.drives, *(part for channel in channels for part in channel.parts)]
    terms = [term for drive in drives for term in drive.action]
    is_dense = any(factor.width > _WIDEST_ROW for term in terms for factor in term.factors)
    has_many_columns = space.columns > _MOST_DENSE_COLUMNS
    if problem.trajectories:
        # Their number must not pick the engine, or each would depend on it.
        has_many_columns = space.levels > _LARGEST_DENSE_TRAJECTORY
    if is_dense and (space.levels > _LARGEST_DENSE_MATRIX if space.is_matrix else has_many_columns):
        raise NotNative("XLA's matrix products are quicker for a large dense operator on a matrix")
    measured = [term for measurement in problem.measurements for term in measurement.action]
    products = (t for t in [*measured, *([] if space.is_matrix else terms)] if len(t.factors) > 1)
    if any(t.width > _WIDEST_PRODUCT * max(x.width for x in t.factors) for t in products):
        raise NotNative("XLA is quicker for a product of many wide factors")
    if problem.varies and space.dimension > _MOST_DRIVEN_NUMBERS:
        raise NotNative("XLA needs less memory for so large a state under a smooth drive")
    if not is_double() and space.dimension > _MOST_SINGLE_NUMBERS:
        raise NotNative("XLA needs less memory for so large a state in single precision")
    if space.dimension * space.columns > _MOST_NUMBERS:
        raise NotNative("its states have at most 2³¹ numbers")
