"""Extrapolate the cost of a solve on XLA from short runs.

A compiled program cannot be stopped part of the way. So it is run whole, but with its times moved
into a *window*: a short interval of the span from the first time to the last. Its seconds and
steps are taken to be a fixed part, plus a part that is proportional to the window's width.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .short_runs import Budget

# A window of this share of the span takes one step, and tells what starting costs.
_TINY = 2.0**-21
# The width that any budget allows, and the factor by which narrower windows grow.
_NARROW, _GROWTH = 2.0**-5, 256
_MOST_WINDOWS = 8
# After so many steps, those of a chain have their lasting length.
_SETTLED_STEPS = 12


class Window(NamedTuple):
    seconds: float
    steps: float


class Runs:
    """`run(start, width)` solves over only that part of the span, which goes from 0 to 1."""

    def __init__(self, run: Callable[[float, float], Window]) -> None:
        self._run, self.spent = run, 0.0

    def __call__(self, start: float, width: float) -> Window:
        window = self._run(start, width)
        self.spent += window.seconds
        return window


def _extended(near: Window, far: Window, widths: tuple[float, float]) -> Window:
    """Along the line through two windows, to the whole span."""
    factor = (1 - widths[1]) / (widths[1] - widths[0])
    return Window(*(b + factor * max(b - a, 0) for a, b in zip(near, far, strict=True)))


def by_growing_windows(run: Runs, budget: Budget, *, varies: bool) -> Window:
    """The whole solve's seconds and steps, from windows that widen until they fill the budget.

    If H `varies` in time, they lie in the middle of the span, and the last ones are spread over it.
    """
    # An empty window has all the set-up and the saves. A program's first steps are slow.
    starting, empty, width = run(0, _TINY), run(0, 0), _NARROW / _GROWTH
    while True:
        window = run((1 - width) / 2 * varies, width)
        if width == 1:
            return window
        starting = min(starting, window)
        found = _extended(starting, window, (0, width))
        room, pace = budget(found.seconds) - run.spent, max(found.seconds - starting.seconds, 1e-9)
        step = starting.seconds - empty.seconds
        # A window that takes hardly longer than one step shows only that the solve is no longer.
        is_blind = window.seconds - empty.seconds < 3 * step
        if width < _NARROW and (is_blind or room > 4 * _GROWTH * width * pace):
            width = min(_GROWTH * width, _NARROW)
        elif is_blind and room > 3 * window.seconds:
            width = min(3 * width, 1)
        elif found.seconds < room:
            width = 1
        else:
            break
    if is_blind:
        # The solve has at least one step, and at most as many as such windows.
        return max(found, Window(empty.seconds + step / width**0.5, width**-0.5))

    count = int(np.clip(room / (5 * starting.seconds), 1, _MOST_WINDOWS if varies else 1))
    last = min((room / count - starting.seconds) / pace, 1 / count)
    if last * count < 1.5 * width:
        return found
    if varies:
        starts = (np.arange(count) + 0.5) / count - last / 2
        mean = Window(*np.mean([run(start, last) for start in starts], 0))
        return _extended(starting, mean, (0, last))
    # Steps lengthen as the controller learns, so the later stretch is the better guide.
    near = (window, width) if last > 2.5 * width else (starting, 0)
    return _extended(near[0], run(0, last), (near[1], last))


def by_double_steps(run: Runs, budget: Budget, *, expected: float) -> Window:
    """The same for `mps.evolve`, which takes few and long steps, two at a time.

    Unless the budget lets the step size settle, the `expected` number of double steps is used.
    """

    def whole(window: Window, factor: float) -> Window:
        stepping = max(window.seconds - empty.seconds, 0)
        return Window(empty.seconds + factor * stepping, factor * window.steps)

    first, empty = run(0, 1 / expected / 4), run(0, 0)
    found = whole(first, 2 * expected / max(first.steps, 2))
    width = min((budget(found.seconds) - run.spent) / found.seconds, 1)
    if width * expected < 1:
        return found
    later = run(0, width)
    is_settled = width == 1 or later.steps >= _SETTLED_STEPS
    return whole(later, 1 / width if is_settled else 2 * expected / max(later.steps, 2))
