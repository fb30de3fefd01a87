"""A stage of a hybrid run on a CPU: the gate kernels on one block of the state."""

import numpy as np

from ..._arrays import Numbers
from ..._precision import complex_dtype, real_dtype
from ..elements import Record, Values
from ..planning import Plan, Stage
from . import calls
from .description import described_part, entries_of, on_bits, packed


class NativeStage:
    """Between stages a block is a real vector with the two parts of each amplitude side by side."""

    def __init__(self, plan: Plan, stage: Stage, values: Values, record: Record | None) -> None:
        self.plan, self.stage = plan, stage
        self.numbers = np.asarray(values.angles, float), entries_of(values)
        self.record = np.asarray(packed(record), float)
        elements = plan.circuit.elements
        # The controls on global wires, as bits of a block's number.
        self.masks, self.values = (
            on_bits(np.asarray(x)[stage.elements], stage.outer)
            for x in (elements.mask, elements.value)
        )
        self.descriptions: dict[bytes, np.ndarray] = {}

    def words(self, block: int) -> np.ndarray:
        """The elements that act on this block. Most blocks share them with others."""
        acts = block & self.masks == self.values
        if (key := acts.tobytes()) not in self.descriptions:
            stage, orders = self.stage, (self.stage.first_order, self.stage.last_order)
            chosen = self.plan.circuit, self.plan.rows, stage.elements[acts]
            self.descriptions[key] = described_part(*chosen, *orders)
        return self.descriptions[key]

    def advance(
        self, block: int, inputs: list[Numbers] | np.ndarray | None, state: np.ndarray
    ) -> None:
        """Write the block's `state`, from its pieces, its part of a given ket, or all zeros."""
        first: np.ndarray | None = state
        if isinstance(inputs, list):
            np.concatenate(inputs, out=state.view(real_dtype()))
        elif inputs is None and block > 0:
            state[:] = 0
            return
        else:
            first = None if inputs is None else np.ascontiguousarray(inputs, complex_dtype())
        calls.evolve(self.words(block), self.numbers, self.record, first, state)

    def weights(self, block: int, state: np.ndarray) -> np.ndarray:
        """The block's share of the probabilities of the measurement that ends the stage."""
        wire, order = self.stage.measured, self.stage.last_order
        assert wire is not None
        if wire in order:
            return calls.marginal(state, [order[::-1].index(wire)])
        return np.eye(2)[block >> self.stage.outer.index(wire) & 1] * calls.marginal(state, [])
