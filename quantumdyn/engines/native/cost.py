"""What the native engine tells the performance model of a solve, beside the counts of a run."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..._arrays import is_traced
from ..._dry_runs import Call
from ..action import operations_on_an_element
from ..problem import Problem, Solution, Space
from . import library

# As in `native/derivatives/adjoint_loop.h`.
_BYTES_OF_CHECKPOINTS, _FEWEST_CHECKPOINTS, _MOST_CHECKPOINTS = 64 << 20, 8, 512
# As in `native/scheduling.h` and `native/simd.h`.
_LARGEST_ON_ONE_THREAD, _LANES = 1 << 17, 8
# A term of a series reads the two before it and the sum, and writes itself and the sum.
_STATES_MOVED_BY_A_TERM = 5


class DerivativeCost(NamedTuple):
    passes: float  # its time, in that of the solve
    states: int  # the engine's own, without its operands


class Outline(NamedTuple):
    """Of one member."""

    space: Space
    operations: float  # of one term of a series, on one column
    varies: bool  # whether the generator changes with time
    is_smooth: bool  # whether it does so between edges too
    is_unitary: bool
    max_steps: float
    times_buffer: int
    tol_buffer: int

    @classmethod
    def of(cls, problem: Problem, times_buffer: int, tol_buffer: int) -> "Outline":
        # The term is also scaled, added to the sum, and squared for its norm.
        each = 6 + sum(operations_on_an_element(drive.action) for drive in problem.drives)
        varies = any(drive.signal is not None for drive in problem.drives)
        most = math.inf if is_traced(problem.max_steps) else float(np.max(problem.max_steps))
        work = each * problem.space.dimension, varies, problem.varies, problem.is_unitary, most
        return cls(problem.space, *work, times_buffer, tol_buffer)

    @property
    def state_bytes(self) -> int:
        """Those of one column."""
        return 8 * self.space.dimension

    @property
    def traffic(self) -> int:
        """The bytes that one term of a series moves, on one column."""
        return _STATES_MOVED_BY_A_TERM * self.state_bytes

    @property
    def is_small(self) -> bool:
        """Whether columns share vector registers, as `is_small` in `native/scheduling.h` has it."""
        return self.space.dimension <= (256 if self.space.is_matrix else 96)

    def columns_at_once(self, columns: int, threads: int) -> int:
        """Those whose states the engine holds together."""
        if self.space.dimension > _LARGEST_ON_ONE_THREAD:
            return 1
        return min(columns, threads) * (_LANES if self.is_small else 1)

    def cost_of_derivative(self, is_reverse: bool) -> DerivativeCost | None:
        """If it goes by Chebyshev series, as in `native/derivatives/chebyshev_steps.h`.

        Forward mode has a recurrence for the state, one for its tangent, and the action of δA.
        Reverse mode runs that of the state up and down again, beside Clenshaw's, and its
        products with δA add about half a pass.
        """
        if self.is_small or self.is_smooth or not self.is_unitary:
            return None
        return DerivativeCost(3.5, 6) if is_reverse else DerivativeCost(3, 7)

    def checkpoint_bytes(self, steps: float) -> float:
        """Those that reverse mode keeps of one column, on all its levels of replay."""
        if self.is_unitary:
            return 0
        fitting = _BYTES_OF_CHECKPOINTS // self.state_bytes
        on_a_level = min(max(fitting, _FEWEST_CHECKPOINTS), _MOST_CHECKPOINTS)
        kept = 0.0
        while steps > 1:
            # Every second one is dropped whenever they run out.
            spacing = 2 ** max(math.ceil(math.log2(steps / on_a_level)), 0)
            kept, steps = kept + min(steps, on_a_level), spacing
        return kept * self.state_bytes


@dataclasses.dataclass(frozen=True)
class NativeCall(Call):
    """A call of the engine in a dry run. Operands and outputs have a first axis of members."""

    target: str
    description: bytes = dataclasses.field(repr=False)
    outline: Outline
    solution: Solution = dataclasses.field(repr=False)  # the types of one member's
    members: int
    of_derivative: tuple[jax.ShapeDtypeStruct, ...] | None = None

    @property
    def outputs(self) -> Sequence[jax.ShapeDtypeStruct]:
        if self.of_derivative is not None:
            return self.of_derivative
        types = jax.tree.leaves(self.solution)
        return [jax.ShapeDtypeStruct((self.members, *t.shape), t.dtype) for t in types]

    def stand_ins(self) -> list[np.ndarray]:
        """All levels are equally filled, so that a later solve or a derivative has work to do."""
        outputs = [library.empty(t.shape, t.dtype, np.zeros) for t in self.outputs]
        if self.of_derivative is None:
            solution = jax.tree.unflatten(jax.tree.structure(self.solution), outputs)
            levels, columns, is_matrix = self.outline.space
            state = np.eye(levels)[..., None] / levels if is_matrix else np.array(levels**-0.5)
            if columns == levels and not is_matrix:
                state = np.eye(levels)  # A propagator must stay unitary.
            for states in (solution.final, solution.states[:, -1:]):
                states[:] = state
            for values in solution.measured:
                values[:] = 0.5
        return outputs
