"""What a chain's evolution tells the performance model."""

import dataclasses
from typing import NamedTuple

import jax
from jax import lax

from .._dry_runs import Call, recorded
from .chain import resized
from .splitting import layer_intervals
from .step_control import expected_double_steps
from .task import Snapshot, Task
from .time_loop import Report, run_time_loop


@dataclasses.dataclass(frozen=True)
class ChainCall(Call):
    """An evolution in a dry run. Its operands are a `Task` and the double steps that it expects."""

    structure: jax.tree_util.PyTreeDef
    types: tuple[jax.ShapeDtypeStruct, ...]


def recorded_run(task: Task) -> tuple[Snapshot, Report]:
    """In place of the time loop. No short run sees the bonds grow, so they start at `max_bond`."""
    task = dataclasses.replace(task, initial=resized(task.initial, task.max_bond))
    operands, structure = jax.tree.flatten((task, expected_double_steps(lax.stop_gradient(task))))
    types, of_outputs = jax.tree.flatten(jax.eval_shape(lambda x: run_time_loop(x)[:2], task))
    shapes = tuple(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types)
    saves, report = jax.tree.unflatten(of_outputs, recorded(ChainCall(structure, shapes), operands))
    # The initial state stands in for the later ones.
    return saves._replace(tensors=saves.tensors + task.initial[None]), report


class DoubleStepCost(NamedTuple):
    layers: int
    bonds: int  # in a layer
    pair_numbers: int  # the complex numbers in the tensor of a bond's two sites
    products: float  # the operations of one bond's matrix products
    factorisations: float  # and of its two QR factorisations


def double_step_cost(task: Task) -> DoubleStepCost:
    sites, bond, levels, _ = task.initial.shape
    side = levels * bond
    products = 8 * side**2 * (6 * bond + levels**2) + 112 * levels**6
    reflections = 32 * bond**2 * (side - bond / 3)
    # Two steps, and the long one that checks them.
    layers = sum(len(layer_intervals(task.order, steps)) for steps in (1, 2))
    return DoubleStepCost(layers, sites // 2, side**2, products, reflections)
