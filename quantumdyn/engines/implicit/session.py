"""One column's implicit steps: read each call of the engine, take the step, and answer."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.ctypeslib import as_array
from scipy import sparse

from ...devices.blas import one_blas_thread
from ...linalg.host.ordering import Square
from ...linalg.host.shifted import LARGEST_ON_ONE_THREAD, Meter
from . import overlaps
from .blocks import Blocks
from .budget import Budget
from .call import BRIGHT, FAINT, POWERS, Call, Operation
from .krylov import Window, seconds_of_a_window
from .motion import Matrices, Motion, TangentMotion, time_scale
from .radau import seconds_of_a_step
from .stepper import Looker, Piece, Progress, Shadow, Span, Stepper, are_blocks_cheap

# A derivative's steps share out their error as they come, so each aims this far below its share.
_SHARE_IN_A_DERIVATIVE = 0.1
# A window covers about this many of the state's time scales, and a Radau step one.
_SCALES_IN_A_WINDOW = 100
_SECONDS_TO_ASSEMBLE = 3e-3  # a new generator, roughly


class Session:
    def __init__(self, call: Call) -> None:
        self._size = size = call.dimension
        # The engine keeps these for as long as the session lasts.
        starts = as_array(call.starts, (call.matrices + 1,))
        rows, columns, values = (
            as_array(x, (starts[-1],)) for x in (call.rows, call.columns, call.values)
        )
        self._elements = overlaps.Elements(starts, rows, columns, values)
        each = [
            sparse.csr_array((values[own], (rows[own], columns[own])), (size, size))
            for own in map(slice, starts[:-1], starts[1:])
        ]
        square = Square(call.levels, is_packed=True) if call.levels else None
        self._matrices = Matrices(each, square, Meter())
        self._budget: Budget | None = None
        self._motion: Motion | None = None
        self._adjoint: tuple[Motion, Motion] | None = None  # a motion, and that of its adjoint
        self._tangent: TangentMotion | None = None

    @functools.cached_property
    def _steppers(self) -> tuple[Stepper, Stepper]:
        """That of the state, and that of its shadow, its tangent or its adjoint."""
        assert self._budget is not None
        return Stepper(self._budget), Stepper(self._budget)

    @functools.cached_property
    def _shadow(self) -> Shadow:
        return Shadow(self._steppers[1])

    def step(self, call: Call) -> None:
        with one_blas_thread(if_so=self._size <= LARGEST_ON_ONE_THREAD):
            self._step(call)

    def _step(self, call: Call) -> None:
        is_derivative = call.operation != Operation.ADVANCE
        budget = self._budget = self._budget or Budget(
            self._matrices.meter, is_derivative=is_derivative
        )
        budget.pace, budget.seconds_left = call.seconds_of_step / call.h, call.seconds_left
        budget.seconds_so_far = call.seconds_so_far
        share = _SHARE_IN_A_DERIVATIVE if is_derivative else 1
        span = Span(call.h, max(call.horizon, call.h), share * call.allowance)
        y = as_array(call.state, (self._size,))
        other = as_array(call.other, (self._size,)) if call.other else None
        if not (np.isfinite(y).all() and (other is None or np.isfinite(other).all())):
            call.covered, call.seconds_lost = 0, np.inf
            return
        match call.operation:
            case Operation.ADVANCE:
                found = self._advance(call, y, other, span)
            case Operation.REPLAY:
                found = self._replay(call, y, span)
            case Operation.TANGENT:
                assert other is not None
                found = self._advance_with_tangent(call, y, other, span)
            case _:
                assert other is not None
                found = self._pull_back(call, y, other, span)
        y[:] = found.state
        call.covered, call.error, call.steps = found.covered, found.error, found.steps
        call.seconds_lost = budget.lost

    def _read_motion(self, call: Call, *, is_faint: bool, of_change: bool = False) -> Motion:
        pointer = call.powers_of_change if of_change else call.powers
        powers = as_array(pointer, (len(self._matrices.each), POWERS)) / call.h
        # GMRES leaves the same error in every element.
        direct = True if is_faint else None
        return Motion(self._matrices, powers, call.h, bool(call.is_constant), direct=direct)

    def _motion_of(self, call: Call, *, is_faint: bool) -> Motion:
        """The one before, with its factors, if the generator is still the same."""
        motion = self._read_motion(call, is_faint=is_faint)
        if self._motion is None or not motion.continues(self._motion):
            self._matrices.meter.seconds += _SECONDS_TO_ASSEMBLE
            self._motion = motion
        return self._motion

    def _look(self, call: Call, state: np.ndarray) -> float:
        """At the state itself, if a tangent follows it."""
        own = np.ascontiguousarray(state[: self._size])
        return call.look(call.context, own.ctypes.data)

    def _judged_by_its_end(
        self, call: Call, take: Callable[[Motion, Looker], Progress]
    ) -> Progress:
        """A step of a derivative, which reads only the state at the end.

        It is taken as if all were bright, and again if it does not end so.
        """
        found = take(self._motion_of(call, is_faint=False), lambda _: BRIGHT)
        if found.covered < 1 or (smallest := self._look(call, found.state)) == BRIGHT:
            return found
        if smallest >= FAINT:
            return take(self._motion_of(call, is_faint=False), lambda _: smallest)
        # All the pieces of a step are of one kind, which here is Radau's.
        motion = self._motion_of(call, is_faint=True)
        return take(motion, lambda state: min(self._look(call, state), FAINT / 2))

    def _advance(
        self, call: Call, y: np.ndarray, shadow: np.ndarray | None, span: Span
    ) -> Progress:
        look = functools.partial(self._look, call)
        is_faint = look(y) < FAINT
        motion, undone = self._motion_of(call, is_faint=is_faint), Progress(y, 0.0, 0.0, 0)
        if self._is_too_early(call, motion, y, is_faint):
            return undone
        found = self._steppers[0].advance(motion, y.copy(), span, look)
        if shadow is not None and found.covered > 0:
            covered = span._replace(length=found.covered * span.length)
            if (grown := self._shadow.advance(motion, shadow.copy(), covered)) is None:
                return undone
            shadow[:] = grown
        return found

    def _is_too_early(self, call: Call, motion: Motion, y: np.ndarray, is_faint: bool) -> bool:
        """Whether to leave the start to series, for as long as one implicit step would take.

        Most states that begin in the vacuum soon have no faint parts, and fast motions soon die.
        """
        by_radau = is_faint or not motion.is_constant
        seconds = (seconds_of_a_step if by_radau else seconds_of_a_window)(motion.cost(y))
        if not call.seconds_so_far < seconds < np.inf or np.array_equal(y, self._steppers[0].state):
            return False
        length = time_scale(motion, 0.0, y) * (1 if by_radau else _SCALES_IN_A_WINDOW)
        # A first step that would cost ten times what it saves is too early as well.
        return is_faint or length * call.seconds_of_step / call.h < seconds / 10

    def _replay(
        self, call: Call, y: np.ndarray, span: Span, pieces: list[Piece] | None = None
    ) -> Progress:
        def take(motion: Motion, look: Looker) -> Progress:
            if pieces is not None:
                pieces.clear()
            return self._steppers[0].advance(motion, y.copy(), span, look, pieces)

        return self._judged_by_its_end(call, take)

    def _advance_with_tangent(
        self, call: Call, y: np.ndarray, tangent: np.ndarray, span: Span
    ) -> Progress:
        change = self._read_motion(call, is_faint=False, of_change=True)

        def take(motion: Motion, look: Looker) -> Progress:
            last = self._tangent
            if last is None or last.motion is not motion or not change.continues(last.change):
                last = self._tangent = TangentMotion(motion, change)
            return self._steppers[1].advance(last, np.concatenate([y, tangent]), span, look)

        found = self._judged_by_its_end(call, take)
        tangent[:] = found.state[len(y) :]
        return found._replace(state=found.state[: len(y)])

    def _pull_back(self, call: Call, y: np.ndarray, adjoint: np.ndarray, span: Span) -> Progress:
        done, undone = Progress(y, 1.0, 0.0, 0), Progress(y, 0.0, 0.0, 0)
        if not adjoint.any():
            return done
        slopes = overlaps.Slopes(self._elements, self._read_motion(call, is_faint=False), call)
        motion = self._motion_of(call, is_faint=False)
        blocks = Blocks(motion.matrix(0.0)) if motion.is_constant else None
        both = np.abs(y) + np.abs(adjoint)
        if blocks is None or not are_blocks_cheap(blocks, motion, both, span.length):
            if self._pull_back_pieces(call, y, adjoint, span, slopes):
                return done
            # An integral over a pair of blocks costs as much as eight of their exponentials.
            assert self._budget is not None
            affordable = min(call.seconds_of_step / 8, self._budget.last_resort)
            if blocks is None or blocks.seconds(both, span.length) > affordable:
                return undone
        slopes.add_constant(blocks.overlaps(adjoint, y, span.length, slopes.rows, slopes.columns))
        adjoint[:] = blocks.pull_back(adjoint, span.length)
        return done

    def _pull_back_pieces(
        self, call: Call, y: np.ndarray, adjoint: np.ndarray, span: Span, slopes: overlaps.Slopes
    ) -> bool:
        """False, with nothing changed, if the methods gave up."""
        states: list[Piece] = []
        found, motion = self._replay(call, y, span, states), self._motion
        assert motion is not None
        if found.covered < 1:
            return False
        if self._adjoint is None or self._adjoint[0] is not motion:
            self._adjoint = motion, motion.adjoint()
        smallest: np.ndarray | float = (of_state := self._look(call, found.state))
        if motion.direct or (of_state < BRIGHT and not motion.is_constant):
            # An element of the adjoint matters in proportion to that of the state which it meets.
            sizes = np.maximum(abs(y), abs(found.state)) / abs(y).max()
            of_state = max(
                min(of_state, FAINT / 2 if motion.direct else BRIGHT), np.finfo(float).tiny
            )
            smallest = of_state / np.maximum(sizes, 2 * of_state)
        elif of_state < FAINT:
            smallest = FAINT  # The pieces of the state are windows, so these must be too.
        adjoints: list[Piece] = []
        stepper = self._steppers[1]
        found = stepper.advance(
            self._adjoint[1], adjoint.copy(), span, lambda _: smallest, adjoints
        )
        if found.covered < 1:
            return False
        adjoint[:] = found.state
        if not (states and adjoints):
            return True
        if isinstance(states[0], Window):
            pieces = states, adjoints, span.length
            slopes.add_constant(overlaps.of_windows(*pieces, slopes.rows, slopes.columns))
        else:
            for nodes in overlaps.at_gauss_nodes(states, adjoints, span.length):
                slopes.add_nodes(*nodes)
        return True
