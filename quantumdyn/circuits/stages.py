"""A program on a state in blocks, in stages during which no block needs another.

Between stages a block lies in *pieces*, one for each block of the next stage that it is part of.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, fresh
from .._precision import real_dtype
from .._programs import bounded_jit
from ..engines.choice import may_be_native
from . import steps
from .elements import Context, Record, Values
from .evolution import first_reals, last_state
from .hosts import Pieces
from .hybrid import Team, has_own_memory, moved_to
from .native.blocks import NativeStage
from .native.calls import new_state
from .planning import Kind, Plan, Program

_BETWEEN_STAGES = ("weigh", "exchange")

_first, _finished = bounded_jit(first_reals), bounded_jit(last_state)
_joined, _cut = bounded_jit(jnp.concatenate), bounded_jit(jnp.split, static=(1,))


@functools.partial(bounded_jit, donated=(1,))
def _advanced(context: Context, x: Array, first: Array, end: Array) -> Array:
    return steps.advance(context, context.program.segments[0], x, first, end)[0]


@bounded_jit
def _weights(context: Context, x: Array, step: Array) -> Array:
    return steps.weights(context, context.row(context.program.segments[0].start[step]), x)


@bounded_jit
def _decided(context: Context, step: Array, weights: Array) -> Record:
    return steps.decided(context, context.row(context.program.segments[0].start[step]), weights)


@dataclasses.dataclass
class _Stage:
    """The steps from `first` to `end`, and what is `then` to come."""

    team: Team
    placed: dict[Any, tuple[Program, Values]]
    psi0: np.ndarray | None
    record: Record | None
    before: "_Stage | None"
    first: int
    end: int
    then: Kind
    owners: np.ndarray
    native: NativeStage | None  # for the CPUs
    room: np.ndarray | None  # for the blocks that they write, by number
    pieces: Pieces = dataclasses.field(default_factory=dict)
    weights: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def cuts(self) -> int:
        return 2 ** len(self.then.sizes)

    def blank_piece(self) -> np.ndarray:
        return np.zeros(2 ** (self.team.local_qubits + 1) // self.cuts, real_dtype())

    def pieces_of(self, block: int) -> list[tuple[int, int]]:
        """Those of this stage that make up a block of the next."""
        slots = list(enumerate(self.then.sizes))
        rest = block & ~sum(1 << slot for _, slot in slots)
        piece = sum((block >> slot & 1) << i for i, slot in slots)
        tops = range(self.cuts)
        return [(rest | sum((top >> i & 1) << slot for i, slot in slots), piece) for top in tops]

    def inputs(self, block: int) -> Any:
        if (before := self.before) is not None:
            return [self.team.release(before.pieces.pop(key)) for key in before.pieces_of(block)]
        return None if self.psi0 is None else self.psi0.reshape(self.team.blocks, -1)[block]

    def outputs(self, block: int, device: Any, inputs: Any, end: int) -> tuple[Any, Any]:
        """Its pieces, and its weights for a measurement."""
        if self.native is not None and not has_own_memory(device):
            return self.native_outputs(self.native, block, inputs)
        context = Context(*self.placed[device], np.int32(block), self.record)
        inputs = moved_to(device, inputs)
        x = _first(context, inputs) if self.before is None else _joined(inputs)
        x = _advanced(context, x, np.int32(self.first), np.int32(end))
        if self.then.name == "finish":
            return [_finished(context.program, x)], None
        if self.then.name == "weigh":
            return [x], _weights(context, x, np.int32(end))
        return _cut(x, self.cuts), None

    def native_outputs(
        self, native: NativeStage, block: int, inputs: list[Numbers] | np.ndarray | None
    ) -> tuple[list[np.ndarray], np.ndarray | None]:
        state = new_state(self.team.local_qubits) if self.room is None else self.room[block]
        native.advance(block, inputs, state)
        weights = native.weights(block, state) if self.then.name == "weigh" else None
        if self.then.name == "finish":
            return [state], None
        return list(state.view(real_dtype()).reshape(self.cuts, -1)), weights

    def prepare(self, device: Any) -> None:
        """Take no steps on a spare block, so that compiling is not taken for slowness."""
        if self.native is not None and not has_own_memory(device):
            return
        before = self.before
        shapes = (device, before and before.cuts, self.then.name, self.cuts)
        with self.team.compiling[device]:
            if shapes not in self.team.prepared:
                self.team.prepared.add(shapes)
                inputs = self.inputs(0) if before is None else [before.blank_piece()] * before.cuts
                jax.block_until_ready(self.outputs(0, device, inputs, self.first))

    def process(self, block: int, device: Any) -> None:
        outputs = self.outputs(block, device, self.inputs(block), self.end)
        pieces, weights = jax.block_until_ready(outputs)
        if weights is not None:
            self.weights[block] = np.asarray(weights)
        is_last = self.then.name == "finish"
        kept = jax.device_get(pieces) if is_last else self.team.keep(pieces, device)
        self.pieces.update({(block, number): piece for number, piece in enumerate(kept)})

    def run(self) -> None:
        team, before = self.team, self.before
        if before is not None and team.hosts.mesh is not None:
            moves = [
                (key, before.owners[key[0]], owner)
                for block, owner in enumerate(self.owners)
                for key in before.pieces_of(block)
            ]
            team.hosts.move(before.pieces, moves, before.blank_piece(), team.release)
        own = np.flatnonzero(self.owners == team.hosts.rank).tolist()
        team.work_through(own, self.process, self.prepare)
        self.before = None


def run_in_stages(
    team: Team, plan: Plan, values: Values, psi0: np.ndarray | None, record: Record | None
) -> tuple[Array, Any]:
    """The final state, in the hosts' memory, and the record."""
    program, parts = plan.program, iter(plan.stages)
    (table,), record = program.segments, jax.device_get(record)
    kinds = [table.kinds[code] for code in table.kind[: table.count]] + [Kind("finish")]
    within = tuple(Kind("skipped") if k.name in _BETWEEN_STAGES else k for k in table.kinds)
    program = dataclasses.replace(program, segments=(dataclasses.replace(table, kinds=within),))
    placed = {device: jax.device_put(fresh((program, values)), device) for device in team.room}
    # On one host the CPUs write their blocks into two states in turn, and the last is the result.
    # Only the pages that they touch take memory.
    rooms: list[np.ndarray | None] = [None, None]
    if may_be_native() and team.hosts.mesh is None and not all(map(has_own_memory, team.room)):
        rooms = [new_state(len(plan.circuit.wires)).reshape(team.blocks, -1) for _ in range(2)]
    stage, first = None, 0
    for end, then in enumerate(kinds):
        if then.name in (*_BETWEEN_STAGES, "finish"):
            native = NativeStage(plan, next(parts), values, record) if may_be_native() else None
            course = psi0, record, stage, first, end, then
            stage = _Stage(team, placed, *course, team.owners(), native, rooms[0])
            rooms.reverse()
            stage.run()
            first = end + 1
        if stage is not None and then.name == "weigh":
            # In the order of the blocks, so that the sum does not depend on who finished first.
            own = sum((stage.weights[block] for block in sorted(stage.weights)), np.zeros(2))
            context = fresh(Context(program, values, 0, record))
            record = jax.device_get(_decided(context, end, team.hosts.gathered(own).sum(0)))
    assert stage is not None
    del rooms
    room = stage.room
    if room is None:
        room = new_state(len(plan.circuit.wires) - team.hosts.global_qubits)
    return team.hosts.assembled(stage.pieces, stage.owners, room), record
