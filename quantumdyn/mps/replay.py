"""A finished evolution as a fixed sequence of layers, which both modes of derivative run again."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._precision import real_dtype
from ..linalg.tables import row
from .chain import Chain
from .gauge import with_tangent_of
from .layers import apply_layer
from .splitting import layer_intervals, layers_per_double_step
from .step_control import DoubleStep, layer_gates
from .task import Snapshot, Task
from .truncation import Truncation

# The generic perturbation gives any change of the gates an effect of about this share of itself, in
# square roots of a rounding. Truncation may take all of that from a parameter that has no effect of
# its own, so a probe does not count it as lost.
PERTURBATION_EFFECT = 3.0

# The leaves of a task that have a tangent; or their tangents, or their cotangents.
Parameters = list[Array]


class ParametrisedTask:
    """A task as a function of its `parameters`, the leaves that are marked in `is_parameter`."""

    def __init__(self, task: Task, is_parameter: Sequence[bool]) -> None:
        self.task, self._is_parameter = task, is_parameter
        self.parameters = self.parameters_of(task)

    def parameters_of(self, task: Task) -> Parameters:
        """Pick the parameters from a task of the same structure."""
        leaves = zip(jax.tree.leaves(task), self._is_parameter, strict=True)
        return [leaf for leaf, is_parameter in leaves if is_parameter]

    def __call__(self, parameters: Parameters) -> Task:
        leaves, structure = jax.tree.flatten(self.task)
        replacements = iter(parameters)
        marked = zip(leaves, self._is_parameter, strict=True)
        leaves = [next(replacements) if is_parameter else leaf for leaf, is_parameter in marked]
        return jax.tree.unflatten(structure, leaves)


class Recording(NamedTuple):
    """What a run for derivatives leaves behind. Its layers are numbered from 0 throughout."""

    history: DoubleStep  # the table of accepted double steps
    layer_count: Array  # zero if the run failed
    states: Array  # (saved states, sites, bond, d, bond), in exact canonical form
    allowed_loss: Array  # the share of a derivative that truncation may discard

    def gates(self, task: Task, number: Array) -> tuple[Array, Array]:
        """Return the gates of a layer, and its first site."""
        intervals = jnp.asarray(layer_intervals(task.order, 2), real_dtype())
        step_number, within = jnp.divmod(number, len(intervals))
        step = jax.tree.map(lambda table: row(table, step_number), self.history)
        gates = layer_gates(task, step, row(intervals, within), within % 2, for_derivatives=True)
        return gates, within % 2

    def first_site(self, task: Task, number: Array) -> Array:
        return number % layers_per_double_step(task.order) % 2

    def apply_layer(self, task: Task, number: Array, chain: Chain) -> tuple[Chain, Truncation]:
        return apply_layer(chain, *self.gates(task, number))

    def save_after(self, task: Task, number: Array) -> tuple[Array, Array]:
        """Return the slot of the next save time, and whether this layer ends at that time."""
        next_step, within = jnp.divmod(number + 1, layers_per_double_step(task.order))
        ends_a_step = within == 0
        step_number = next_step - ends_a_step
        _, segment = task.at(row(self.history.segment, step_number))
        end_share = row(self.history.shares, step_number)[1]
        return segment.slot, segment.saves & ends_a_step & (end_share == 1)

    def snapshot(self, task: Task, slot: Array, tensors: Array) -> Snapshot:
        """Take a snapshot whose tangent is in the gauge of the state that the run returned."""
        tensors, values = task.snapshot(tensors)
        return Snapshot(with_tangent_of(row(self.states, slot), tensors), values)
