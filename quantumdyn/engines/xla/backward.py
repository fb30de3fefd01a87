"""Ways to carry a cotangent back across a segment.

Unitary motion is undone step by step, so nothing is stored. Other motion is not safe to undo,
and is replayed from checkpoints.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...errors import Status
from ...linalg import planes, su2
from ...linalg.tables import row, with_row
from ...methods import Magnus6, Taylor
from ...methods.base import select
from ...methods.chebyshev_adjoint import ChebyshevAdjoint
from ...methods.generator import Drive
from .checkpoints import Checkpoints
from .loop import Progress, evolve, initial_planes, take_step, unfinished
from .problem import Problem, replace
from .stepping import Cursor, Mode, Step, Taken, enter, new_cursor, plan_step

# The bits in a digit of the checkpoints, by the most numbers in a state: 187 or 71 are kept, for
# fewer passes than with 31.
_DIGIT_BITS = {1 << 12: 5, 1 << 16: 3}


class Retreat(NamedTuple):
    y: Array
    cotangent: Array
    gradient: list[Array]  # by the wanted leaves of the current segment
    scratch: Any
    place: Any  # a cursor, or a `_Place`


class Stretch(NamedTuple):
    """One segment's problem as a function of the wanted leaves."""

    leaves: list[Array]
    rebuild: Callable[[list[Array]], Problem]

    def pull_step(
        self, cursor: Cursor, mode: Mode, y: Array, taken: Taken | None = None
    ) -> tuple[Step, Taylor | ChebyshevAdjoint, Callable[[Any, list[Array]], list[Array]]]:
        """The next step, and a way to add a cotangent of its expansion to a gradient."""

        def expansion(leaves: list[Array]) -> tuple[Any, Step]:
            step = plan_step(self.rebuild(leaves), cursor, mode, taken, y)
            return step.plan.pulled, step

        _, pull, step = jax.vjp(expansion, self.leaves, has_aux=True)
        method = self.rebuild(self.leaves).method
        assert isinstance(method, Taylor | ChebyshevAdjoint)
        return step, method, lambda cotangent, gradient: added(gradient, *pull(cotangent))


def added(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


class Undo:
    """Steps of its own, backward, on the state and the cotangent side by side."""

    def __init__(self, problem: Problem, lanes: int, mode: Mode) -> None:
        self.problem, self.lanes, self.mode = problem, lanes, mode._replace(backward=True)

    def start(self, final: Array | None) -> tuple[Array, Any, Any]:
        problem = self.problem
        if final is None:
            bare = replace(problem, observables=(), save_states=False)
            final = evolve(bare, self.lanes, self.mode._replace(backward=False))[0].final
        both = jnp.concatenate([final, final], axis=2)
        scratch = problem.method._scratch(problem.generator, both, taped=True)
        return final, scratch, new_cursor(problem, self.lanes)

    def cross(self, index: Array, segment: Stretch, retreat: Retreat) -> Retreat:
        def back(retreat: Retreat) -> Retreat:
            y, cotangent, gradient, scratch, cursor = retreat
            step, method, collect = segment.pull_step(cursor, self.mode, y)
            y, cotangent, pulled, scratch = method._undo(
                step.plan, y, cotangent, scratch, step.accepted
            )
            return Retreat(y, cotangent, collect(pulled, gradient), scratch, step.cursor)

        cursor = enter(segment.rebuild(segment.leaves), retreat.place, self.mode)
        return lax.while_loop(lambda r: unfinished(r.place), back, retreat._replace(place=cursor))

    def status(self, place: Any) -> Array:
        return place.status


class Unturn(Undo):
    """`Undo` for a qubit, by Magnus steps on one rotation, which JAX differentiates."""

    def start(self, final: Array | None) -> tuple[Array, Any, Any]:
        assert final is not None
        return final, None, new_cursor(self.problem, self.lanes)

    def cross(self, index: Array, segment: Stretch, retreat: Retreat) -> Retreat:
        y, cotangent, gradient, _, cursor = retreat
        still = su2.identity(y[0, 0, 0], with_phase=True)
        # As for `Exponential._undo`, the loss changes by -⟨Rλ, dR y⟩ = ⟨R torque, dR⟩.
        (torque,) = jax.vjp(lambda rotation: su2.apply(rotation, y), still)[1](-cotangent)

        # Each lane has a gradient of its own, so that the loop needs no sum over lanes.
        leaves = [jnp.broadcast_to(x, (*x.shape[:-1], self.lanes)) for x in segment.leaves]

        def back(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            rotation, gradient, cursor = carry

            def turned(leaves: list[Array]) -> tuple[Any, Any]:
                local = segment.rebuild(leaves)
                step = plan_step(local, cursor, self.mode)
                after, _ = local.method.advance(step.plan, rotation, None, step.accepted)
                return after, (step.cursor, step.accepted)

            rotation, pull, (cursor, accepted) = jax.vjp(turned, leaves, has_aux=True)
            (change,) = pull((*su2.compose(rotation, torque)[:4], torque[4]))
            # A step that was far too long may have overflowed.
            return rotation, select(accepted, added(gradient, change), gradient), cursor

        cursor = enter(segment.rebuild(segment.leaves), cursor, self.mode)
        start = (still, [jnp.zeros_like(x) for x in leaves], cursor)
        rotation, by_lane, cursor = lax.while_loop(lambda c: unfinished(c[2]), back, start)
        gradient = [
            g + (x if g.shape == x.shape else x.sum(-1, keepdims=True))
            for g, x in zip(gradient, by_lane, strict=True)
        ]
        return Retreat(
            su2.apply(rotation, y), su2.apply(rotation, cotangent), gradient, None, cursor
        )


def can_unturn(problem: Problem, final: Array | None) -> bool:
    """Whether `Unturn` applies. Its steps cannot vouch for the slopes of a user's function."""
    generator = problem.generator
    plain = not any(drive.signal.is_opaque for drive in generator.varying if drive.signal)
    return generator.is_qubit and bool(generator.varying) and plain and final is not None


def with_live_pauli(problem: Problem) -> Problem:
    """For `Magnus6`, with Pauli components that pass derivatives on to the kernels."""

    def live(drive: Drive) -> Drive:
        matrix = planes.collapse(drive.kernel.act(planes.identity(2)))
        up, down = matrix[0, 0, 0], matrix[1, 0, 1]
        x, y = (matrix[1, 0, 0] + matrix[0, 0, 1]) / 2, (matrix[1, 1, 0] - matrix[0, 1, 1]) / 2
        assert drive.pauli is not None
        # The mean energy is zero once shifted, but its derivative is not.
        present = (*drive.pauli[:3], drive.pauli[2])
        parts = zip(present, (x, y, (up - down) / 2, (up + down) / 2), strict=True)
        return replace(drive, pauli=tuple(None if old is None else new for old, new in parts))

    generator = problem.generator
    steady, varying = (
        tuple(map(live, drives)) for drives in (generator.constant, generator.varying)
    )
    return replace(
        problem, generator=replace(generator, constant=steady, varying=varying), method=Magnus6()
    )


class _Place(NamedTuple):
    """The iteration that was pulled back last, and where it began."""

    iteration: Any
    segment: Array
    cursor: Cursor
    store: Any
    astray: Array  # whether a lane's replayed steps failed to meet


class Replay:
    """The forward steps again, from the last to the first."""

    def __init__(self, problem: Problem, lanes: int, mode: Mode) -> None:
        self.problem, self.lanes, self.mode = problem, lanes, mode
        numbers = problem.generator.numbers * lanes
        bits = next((bits for most, bits in _DIGIT_BITS.items() if numbers <= most), 1)
        self.checkpoints = Checkpoints(self._iterate, bits)

    def _skip_finished(self, index: Array, cursor: Cursor) -> tuple[Array, Cursor]:
        last = self.problem.segment_count - 1

        def following(place: tuple[Array, Cursor]) -> tuple[Array, Cursor]:
            index = place[0] + 1
            return index, enter(self.problem.at(index), place[1], self.mode)

        return lax.while_loop(
            lambda p: ~unfinished(p[1]) & (p[0] < last), following, (index, cursor)
        )

    def _iterate(self, state: tuple[Array, Cursor, Array], scratch: Any) -> tuple[Any, Any]:
        index, cursor, y = state
        progress = take_step(self.problem.at(index), Progress(cursor, y, scratch), self.mode)
        return (*self._skip_finished(index, progress.cursor), progress.state), progress.scratch

    def start(self, final: Array | None) -> tuple[Array, Any, Any]:
        problem, y = self.problem, initial_planes(self.problem, self.lanes)
        first = (*self._skip_finished(jnp.int32(-1), new_cursor(problem, self.lanes)), y)
        scratch = problem.method._scratch(problem.generator, y, taped=True)

        def forward(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            i, counts, state, *rest = carry
            counts = with_row(counts, state[0], row(counts, state[0]) + 1)
            return i + 1, counts, *self.checkpoints.advance(i, state, *rest)

        counts = jnp.zeros(problem.segment_count, np.int32)
        start = (np.int32(0), counts, first, self.checkpoints.new_store(first), scratch)
        i, self.counts, (index, cursor, y), store, scratch = lax.while_loop(
            lambda carry: unfinished(carry[2][1]), forward, start
        )
        self.final_status = cursor.status
        spare = jnp.zeros_like(scratch) if problem.generator.varying else None
        return y, (scratch, spare), _Place(i, index, cursor, store, jnp.zeros_like(cursor.done))

    def cross(self, index: Array, segment: Stretch, retreat: Retreat) -> Retreat:
        def back(_: Array, retreat: Retreat) -> Retreat:
            _, cotangent, gradient, (scratch, spare), (i, later, after, store, astray) = retreat
            (found, cursor, y), store, scratch = self.checkpoints.rewind(i - 1, store, scratch)
            # The step is read off its two ends. Choosing it again could round to another choice.
            ended = (later != index) | after.done
            moved = after.offset != cursor.offset
            if cursor.passage is not None and after.passage is not None:
                moved |= after.passage.differs_from(cursor.passage)
            accepted = ~cursor.done & (ended | moved)
            astray |= (found != index) | (after.steps - cursor.steps != accepted.astype(np.int32))
            taken = Taken(accepted, accepted & ended, after.offset, after.passage)
            step, method, collect = segment.pull_step(cursor, self.mode, y, taken)
            assert isinstance(method, Taylor)
            cotangent, pulled, scratch = method._replay(
                step.plan, y, cotangent, (scratch, spare), accepted
            )
            place = _Place(i - 1, found, cursor, store, astray)
            return Retreat(y, cotangent, collect(pulled, gradient), scratch, place)

        return lax.fori_loop(np.int32(0), row(self.counts, index), back, retreat)

    def status(self, place: Any) -> Array:
        return jnp.where(place.astray, np.int32(Status.NOT_FINITE), self.final_status)
