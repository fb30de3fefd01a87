"""The adjoint of unitary motion, which is solved backward beside the cotangent.

Undoing a unitary step amplifies no error, so nothing is stored. The backward pass chooses steps of
its own, with the step control of a solve, and so resolves the cotangent as well as the state.
"""

import jax.numpy as jnp
from jax import Array, lax

from ...methods.reverse import Reversed
from ...methods.step import Scratch
from .adjoint_state import AdjointState, ParametrisedSegment
from .loop import by_the_cheaper_method, evolve
from .problem import Problem, replace
from .stepping import Cursor, Mode, judge, propose

# The cotangent may need shorter steps than the state did, and so gets this many times `max_steps`.
_STEP_FACTOR = 8
# Steps are counted in 32 bits.
_MOST_STEPS = 1 << 30


class Reversible:
    """An `Adjoint` whose place is a cursor."""

    def __init__(self, problem: Problem, lanes: int, mode: Mode) -> None:
        self.problem, self.lanes, self.mode = problem, lanes, mode._replace(backward=True)

    def start(self, final: Array | None) -> tuple[Array, Scratch, Cursor]:
        problem = self.problem
        if final is None:
            bare = replace(problem, observables=(), save_states=False)
            final = evolve(bare, self.lanes, self.mode._replace(backward=False))[0].final
        both = jnp.concatenate([final, final], axis=2)
        scratch = problem.method.new_scratch(problem.generator, both, taped=True)
        return final, scratch, Cursor.first(problem, self.lanes)

    def cross(
        self, index: Array, segment: ParametrisedSegment, state: AdjointState[Cursor]
    ) -> AdjointState[Cursor]:
        def step_back(state: AdjointState[Cursor]) -> AdjointState[Cursor]:
            def undo(local: Problem, cursor: Cursor) -> tuple[Cursor, Reversed]:
                proposal = propose(local, cursor, self.mode, state.y)
                step = segment.step(proposal)
                attempt, finish = local.method.undo(step, state.y, state.cotangent, state.scratch)
                most = jnp.minimum(local.max_steps, _MOST_STEPS // _STEP_FACTOR) * _STEP_FACTOR
                verdict = judge(replace(local, max_steps=most), proposal, attempt)
                return verdict.cursor, finish(verdict.accepted)

            cursor, undone = by_the_cheaper_method(segment.problem, state.place, undo)
            return state.after(undone, cursor)

        state = state._replace(place=state.place.entering(segment.problem.segment, self.mode))
        return lax.while_loop(lambda own: own.place.is_unfinished, step_back, state)

    def status(self, place: Cursor) -> Array:
        return place.status
