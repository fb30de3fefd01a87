"""Take one state through the engine's steps, by whichever implicit method suits each.

| Method | For |
| --- | --- |
| `blocks.py` | a constant generator with small blocks, or one on which the next gives up |
| `krylov.py` | any other constant generator |
| `radau.py` | a generator that varies, or a state whose faint elements matter |
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .blocks import Blocks
from .budget import Budget
from .call import BRIGHT, FAINT
from .krylov import Demand, ShiftInvert, Window, seconds_of_a_window
from .motion import AnyMotion
from .radau import FAINTEST, Collocation, Radau, seconds_of_a_step

Piece = Window | Collocation
# Shows a state to the watch, and returns the share of it down to which elements matter. That may
# differ from element to element.
Looker = Callable[[np.ndarray], np.ndarray | float]

# However short, a piece may spend this share of the error that is still allowed.
_LEAST_SHARE = 0.02
# Exact blocks are preferred up to the cost of this many windows.
_WINDOWS_FOR_BLOCKS = 6
# The times of the engine's steps add up to a horizon only to rounding.
_OVERRUN = 1e-12
# A window ends before what matters has faded to this share of what its tolerance was set for. For a
# bright state that is `kFaint` of `native/faint.h`.
_MOST_FADING, _LEAST_BRIGHT = 0.03, 1e-3
_UNDERFLOW = 1e-280


class Span(NamedTuple):
    """One step of the engine. See `native/implicit_call.h`."""

    length: float
    horizon: float
    allowance: float


class Progress(NamedTuple):
    state: np.ndarray
    covered: float  # the share of the step
    error: float
    steps: int


def are_blocks_cheap(blocks: Blocks, motion: AnyMotion, y: np.ndarray, h: float) -> bool:
    window = seconds_of_a_window(motion.cost(y))
    return blocks.seconds(y, h) < min(_WINDOWS_FOR_BLOCKS * window, np.finfo(float).max)


class Stepper:
    """A window may outlast a step of the engine, and then serves the next one too."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._krylov, self._radau = ShiftInvert(), Radau()
        self._motion: AnyMotion | None = None
        self._blocks: Blocks | None = None
        self._takes_blocks: bool | None = None
        self._piece: Piece | None = None
        self._used = 0.0  # of that piece
        self.state = np.zeros(0)  # where the last step ended
        self._peaks: np.ndarray | float = 0.0  # the largest element so far in each of its parts

    def advance(
        self,
        motion: AnyMotion,
        y: np.ndarray,
        span: Span,
        look: Looker,
        pieces: list[Piece] | None = None,
    ) -> Progress:
        """`pieces` collects those of the step, all of which then end within it."""
        self._meet(motion, y, is_continued=pieces is None)
        t, error, steps = 0.0, 0.0, 0

        def allowed(lengths: np.ndarray) -> np.ndarray:
            shares = np.clip(lengths / (span.horizon - t), _LEAST_SHARE, 1)
            return shares * max(span.allowance - error, 0.01 * span.allowance)

        while t < span.length:
            left = span.length - t
            if self._piece is None:
                y = self._without_dregs(y, motion.parts)
                if not y.any() or np.min(smallest := look(y)) < 0:
                    break
                if pieces is None and self._suits_blocks(motion, y, left):
                    assert self._blocks is not None
                    y, own = self._blocks.advance(y, left, look)
                    t, error, steps = span.length, error + own, steps + 1
                    break
                is_faint = bool(np.min(smallest) < FAINT)
                if is_faint and t > 0 and motion.is_constant and not motion.direct:
                    break  # The engine's series go on for a while, and may bridge the faint time.
                by_radau = is_faint or not motion.is_constant
                seconds = (seconds_of_a_step if by_radau else seconds_of_a_window)(motion.cost(y))
                if not self._budget.allows(seconds):
                    if pieces is None and self._falls_back_on_blocks(y, left, span.horizon - t):
                        continue
                    break
                if by_radau:
                    self._piece = self._radau.step(motion, y, t, left, allowed, smallest)
                else:
                    self._piece = self._window(motion, y, span.horizon - t, allowed, look)
                self._budget.settle(0.0 if self._piece is None else self._piece.length, seconds)
                if self._piece is None:
                    continue
                if by_radau:
                    look(self._piece.at(self._piece.length / 2))
                self._used, error, steps = 0.0, error + self._piece.error, steps + 1
                if pieces is not None:
                    pieces.append(self._piece)
            y, t = self._follow(self._piece, t, span.length)
        self.state = y
        return Progress(y, t / span.length if y.any() else 1.0, error, steps)

    def _window(
        self,
        motion: AnyMotion,
        y: np.ndarray,
        horizon: float,
        allowed: Callable[[np.ndarray], np.ndarray],
        look: Looker,
    ) -> Window | None:
        """The next one, with a tolerance for the smallest elements that matter."""
        smallest = float(np.min(look(y)))
        window = self._krylov.step(motion, y, horizon, Demand(allowed, smallest))
        if window is not None:
            least = _MOST_FADING * min(smallest, _LEAST_BRIGHT)
            window.end_before(lambda state: bool(np.min(look(state)) < least))
        return window

    def _without_dregs(self, y: np.ndarray, parts: int) -> np.ndarray:
        """Zero for a part that has decayed to nothing, which would be followed down for ever."""
        rows = y.reshape(parts, -1)
        sizes = np.abs(rows).max(1, keepdims=True)
        self._peaks = np.maximum(self._peaks, sizes)
        return np.where(sizes < np.maximum(FAINTEST * self._peaks, _UNDERFLOW), 0, rows).ravel()

    def _meet(self, motion: AnyMotion, y: np.ndarray, *, is_continued: bool) -> None:
        has_moved = not np.array_equal(y, self.state)
        if has_moved or motion is not self._motion or not is_continued:
            self._piece = None
        if has_moved or motion is not self._motion:
            self._krylov.restart()
        if has_moved:
            self._radau.restart()
        if motion is not self._motion:
            self._motion, self._blocks, self._takes_blocks = motion, None, None
            if motion.is_constant:
                self._radau.forget_factors()

    def _follow(self, piece: Piece, t: float, end: float) -> tuple[np.ndarray, float]:
        """The state at the `end` of the step or at that of the piece, and its time."""
        rest, slack = piece.length - self._used, _OVERRUN * max(piece.length, end)
        if rest > end - t + slack:
            self._used += end - t
            return piece.at(self._used), end
        self._piece = None
        if rest < end - t - slack:
            return piece.at(piece.length), t + rest
        return piece.at(self._used + (end - t)), end

    def _suits_blocks(self, motion: AnyMotion, y: np.ndarray, h: float) -> bool:
        if self._takes_blocks is None and motion.is_constant:
            self._blocks = Blocks(motion.matrix(0.0))
            is_quicker = (
                self._blocks.seconds(y, h) < self._budget.pace * h + self._budget.seconds_left / 8
            )
            self._takes_blocks = is_quicker and are_blocks_cheap(self._blocks, motion, y, h)
        return bool(self._takes_blocks)

    def _falls_back_on_blocks(self, y: np.ndarray, h: float, horizon: float) -> bool:
        """Only after a loss, or a state that is about to slow down would never get its chance."""
        if self._blocks is not None and self._budget.lost > 0:
            seconds = self._blocks.seconds(y, h)
            self._takes_blocks = seconds < min(
                self._budget.pace * horizon / 4, self._budget.last_resort
            )
        return bool(self._takes_blocks)


@dataclasses.dataclass
class Shadow:
    """The stand-in for the error of a motion with gain. `native/gain.h` explains it.

    Fresh noise would set off fast motions at every step. So under one constant generator it goes on
    from where it was, which is the power method for the fastest growth.
    """

    stepper: Stepper
    motion: AnyMotion | None = None

    def advance(self, motion: AnyMotion, given: np.ndarray, span: Span) -> np.ndarray | None:
        """The shadow, grown as much as errors do in this step. None if the methods gave up."""
        goes_on = motion is self.motion and 1e-10 < np.linalg.norm(self.stepper.state) < 1e10
        start, self.motion = self.stepper.state if goes_on else given, motion
        found = self.stepper.advance(motion, start, span._replace(allowance=0.01), lambda _: BRIGHT)
        if found.covered < 1:
            return None
        return found.state * (np.linalg.norm(given) / (np.linalg.norm(start) or 1))
