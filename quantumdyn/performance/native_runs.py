"""Short runs on the native engine.

A solve is started as it is, and stopped once its time is up. The engine's monitor tells how far it
got, and with how many steps and terms. A derivative cannot be stopped, and runs in windows of time.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..devices.resources import usable_cores
from ..engines.native import library
from ..engines.native.cost import NativeCall
from ..errors import Status, has_failed
from .roofline import Work
from .short_runs import Budget, Finding, Memory, clipped
from .timer import stopwatch

SMALL, LARGE = "small systems", "large system"
TOO_MANY_STEPS = "A solve seems to need more than its `max_steps`, and would stop there."
_STUCK = "A solve takes steps too long to wait for, as a stiff one may. Its time is a LOWER BOUND."

# From this many finished columns on, they are a fair sample of the whole span of time.
_FAIR_SAMPLE = 16
# The pace is taken from after this share of what a run has covered.
_SETTLING = 0.45
# For sizing its windows: about how many solves a derivative takes as long as.
_USUAL_PASSES = 5
# The first terms of a large state also map its memory, and are left out of the pace.
_FEWEST_MARKS = 5
_MOST_STRETCHES, _READINGS = 12, 12
# A solve that has not moved by then is given up.
_LONGEST_WAIT = 120.0
# Nor is a step waited for that takes this much longer than all before it, as an implicit one may.
_LONGEST_STEP = 3.0
# The states that XLA's series hold on an accelerator, without and with a drive or a derivative.
_XLA_STATES, _MOST_XLA_STATES = 12, 60


class Look(NamedTuple):
    """How far a short run got, summed over its columns, which are its initial states.

    `covered` counts whole spans of time, so it ends at the number of columns.
    """

    seconds: float
    covered: float
    pace: float  # the seconds that one more span takes, or 0 if it was stuck in one long step
    steps: float
    actions: float
    status: np.ndarray | None  # if it has ended

    def whole(self, columns: int) -> float:
        """The seconds of the whole solve, if the rest goes at this pace."""
        ended = self.status is not None
        return self.seconds + (0 if ended else self.pace * max(columns - self.covered, 0))


def look(
    call: NativeCall,
    inputs: Sequence[np.ndarray],
    allowed: Callable[[Look], float],
    until: float = math.inf,
    memory: Memory | None = None,
) -> Look:
    """Run for the seconds that are `allowed`, or `until` that share of the span."""
    types, structure = jax.tree.flatten(call.solution)
    outputs = [library.empty((call.members, *t.shape), t.dtype) for t in types]
    arrays = [*map(np.ascontiguousarray, inputs), *outputs]
    monitor, marks = library.Monitor(until=until), list[tuple[float, float]]()

    def so_far() -> Look:
        seconds, clock, covered = time.perf_counter() - start, monitor.clock, monitor.covered
        if covered > (marks[-1][1] if marks else 0):
            marks.append((clock, covered))
        # The first part holds the set-up, and the cautious steps of the start.
        start_of_rest = max(sum(own < _SETTLING * covered for _, own in marks) - 1, 0)
        (early, before), (late, now) = (marks[start_of_rest], marks[-1]) if marks else [(0, 0)] * 2
        pace = (late - early) / (now - before) if late > early else seconds / max(covered, 1e-300)
        return Look(seconds, covered, pace, monitor.steps, monitor.actions, None)

    description, start = np.frombuffer(call.description, np.int32), time.perf_counter()
    with library.solving(description, arrays, len(inputs), monitor) as done:
        pause, last_moved = 0.0005, 0.0
        while not done.wait(pause):
            count, found = len(marks), so_far()
            last_moved = found.seconds if len(marks) > count else last_moved
            if memory:
                memory.read()
            if len(marks) >= _FEWEST_MARKS and found.seconds >= allowed(found):
                return found
            if marks and found.seconds > 2 * last_moved + _LONGEST_STEP:
                return found._replace(pace=0.0)
            if not marks and found.seconds > _LONGEST_WAIT:
                raise ValueError(f"a solve took no step in {_LONGEST_WAIT:.0f} s. Use `Sizes`")
            pause = min(max(found.seconds / _READINGS, 0.001), 0.02)
        found = so_far()
        is_whole = not monitor.stop
    return found._replace(
        status=jax.tree.unflatten(structure, outputs).status if is_whole else None
    )


def _ends(call: NativeCall, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    times = inputs[call.outline.times_buffer]
    return times[:, :1], times[:, -1:]


def _forward(
    call: NativeCall, inputs: Sequence[np.ndarray], budget: Budget, memory: Memory
) -> tuple[float, list[Look]]:
    """The seconds of a whole solve, and the looks behind them. The first is from the start."""
    columns = call.members * call.outline.space.columns

    def is_uneven(own: Look) -> bool:
        return call.outline.varies and own.covered < min(_FAIR_SAMPLE, columns)

    def allowed(own: Look) -> float:
        seconds = budget(own.whole(columns))
        return seconds / 5 if is_uneven(own) and own.whole(columns) > seconds else seconds

    first = look(call, inputs, allowed, memory=memory)
    seconds = first.whole(columns)
    if first.status is not None and 2 * seconds < budget(seconds):
        # A repeat finds the caches warm.
        again = look(call, inputs, lambda _: math.inf)
        return again.seconds, [first, again]
    if first.status is not None or not first.pace or not is_uneven(first):
        return seconds, [first]

    # A pulse may lie anywhere, so the solve is also started at later times.
    setup = max(first.seconds - first.pace * first.covered, 0)
    room = budget(seconds) - first.seconds
    count = int(min(room / (3 * setup + 0.003), _MOST_STRETCHES))
    if count < 2:
        return seconds, [first]
    (begin, end), place, later = _ends(call, inputs), call.outline.times_buffer, list[Look]()
    for number in range(count):
        moved = list(inputs)
        moved[place] = inputs[place] + (number + 0.5) / count * (end - begin)
        left = (room - sum(own.seconds for own in later)) / (count - number)
        later.append(look(call, moved, lambda _, left=left: left, 0.5 / count, memory))  # type: ignore[misc]
    return setup + columns * float(np.mean([own.pace for own in later])), [first, *later]


def of_a_solve(call: NativeCall, inputs: Sequence[np.ndarray], budget: Budget) -> Finding:
    outline, memory = call.outline, Memory()
    columns = call.members * outline.space.columns
    seconds, looks = _forward(call, inputs, budget, memory)
    first, fair = looks[0], [own for own in looks[1:] or looks if own.covered > 0]
    status = np.zeros(1, int) if first.status is None else first.status
    if (has_failed(status) & (status != Status.STEP_LIMIT)).all():
        raise ValueError(f"a solve fails as {Status(int(status.max())).name}, so it has no cost")
    steps, actions = np.mean(
        [(own.steps / own.covered, own.actions / own.covered) for own in fair] or [(0, 0)], 0
    )
    # Squaring and implicit steps count no terms. Each of their steps stands for one.
    size, kernel = outline.state_bytes, SMALL if outline.is_small else LARGE
    traffic, operations = columns * outline.traffic, columns * outline.operations
    term = Work(kernel, traffic, traffic, 0, operations, 4, max(actions, steps))

    # The pages of the outputs count once they are written: the run has seen some of them.
    outputs = sum(math.prod(t.shape) * t.dtype.itemsize for t in call.outputs)
    saved = call.solution.states
    seen = outputs * first.covered / columns
    if columns == 1 and first.status is None:
        saves = 1 + math.floor(first.covered * (saved.shape[0] - 1))
        seen = saves * math.prod(saved.shape[1:]) * saved.dtype.itemsize * (saved.shape[0] > 0)
    stops = (status == Status.STEP_LIMIT).any() or steps > outline.max_steps
    states = _MOST_XLA_STATES if outline.varies else _XLA_STATES
    return Finding(
        kernel=kernel,
        seconds=seconds,
        steps=float(steps),
        works=[term],
        width=columns,
        working_bytes=max(memory.peak - seen, 0),
        batch_bytes=outputs,
        xla_bytes=outputs + states * columns * size,
        spent=sum(own.seconds for own in looks),
        notes=(TOO_MANY_STEPS,) * bool(stops)
        + (_STUCK,) * (first.status is None and not first.pace),
    )


def _passes_in_windows(
    call: NativeCall, operands: Sequence[np.ndarray], budget: Budget, forward: Finding
) -> tuple[float, float, float]:
    """A derivative's time in that of its solve, its peak bytes, and the seconds spent.

    Both are run over the same windows, so that the cautious first steps of each cancel.
    """
    library.register()
    outline, arguments = call.outline, [np.frombuffer(call.description, np.int32), *operands]
    program = jax.jit(jax.ffi.ffi_call(call.target, call.outputs)).lower(*arguments).compile()
    inputs, placed = operands[1 : 1 + operands[0][2]], jax.device_put(arguments)
    times, tol = inputs[outline.times_buffer], inputs[outline.tol_buffer]

    def both(start: float, width: float) -> np.ndarray:
        of_solve, of_derivative = list(inputs), list(placed)
        changes = {
            outline.times_buffer: clipped(times, _ends(call, inputs), (start, width)),
            outline.tol_buffer: tol * tol.dtype.type(max(width, 1e-3)),
        }
        for place, changed in changes.items():
            of_solve[place] = of_derivative[2 + place] = changed
        seconds = stopwatch(program, *of_derivative)[0]
        return np.array([seconds, look(call, of_solve, lambda _: math.inf).seconds])

    start, memory = time.perf_counter(), Memory()
    with memory.watching():
        empty = np.minimum(both(0, 0), both(0, 0))
        usual = (1 + _USUAL_PASSES) * forward.seconds
        room = budget(usual) - (time.perf_counter() - start)
        # Each window should have a few steps.
        count = int(np.clip(min(room / usual * forward.steps / 3, room / empty.sum() / 3), 1, 4))
        width = min(max((room / count - empty.sum()) / usual, 1 / max(forward.steps, 1)), 1 / count)
        starts = (np.arange(count) + 0.5) / count - width / 2
        stepping = np.mean([both(own, width) for own in starts], 0) - empty
    derivative, solve = empty + np.maximum(stepping, 0) / width
    return float(derivative / solve), memory.peak, time.perf_counter() - start


def of_a_derivative(
    call: NativeCall, operands: Sequence[np.ndarray], budget: Budget, forward: Finding
) -> Finding:
    """Its operands are a request, the solve's inputs, and what the derivative is applied to."""
    outline, is_reverse = call.outline, bool(operands[0][0])
    at_once = outline.columns_at_once(forward.width, usable_cores())
    if (stated := outline.cost_of_derivative(is_reverse)) is not None:
        # Its few steps are so long that no window is like them.
        ratio, spent = stated.passes, 0.0
        held = float(at_once * stated.states * outline.state_bytes)
    else:
        ratio, peak, spent = _passes_in_windows(call, operands, budget, forward)
        held = peak + is_reverse * at_once * outline.checkpoint_bytes(forward.steps)
    return forward._replace(
        seconds=ratio * forward.seconds,
        works=[work.times(ratio) for work in forward.works],
        working_bytes=held,
        batch_bytes=sum(math.prod(t.shape) * t.dtype.itemsize for t in call.outputs),
        xla_bytes=2 * _MOST_XLA_STATES * forward.width * outline.state_bytes,
        spent=spent,
    )
