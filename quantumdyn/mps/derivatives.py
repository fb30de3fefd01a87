"""The derivative rule of an evolution, along the double steps that it took.

The tangent of the saves is a linear map of the tangents of the task. `forward_mode.py` applies it,
and `reverse_mode.py` its transpose.

A state of low rank gives its spare basis states no direction, and a derivative may need them: at
zero coupling, all entanglement is in the derivative. So a run that is differentiated is *perturbed*
by a generic term, the square root of a rounding in all, which points them where any weak term
would send the state.

Truncation discards a part of the derivative too, which can be large where that of the state is not.
It is measured, and a derivative that loses too much is NaN. Reverse mode does not know the tangent,
so it looks for the one that loses most: see `probes.py`.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .._precision import real_dtype
from ..engines.status import nan_where_failed
from ..linalg.linear import linear_map
from .forward_mode import push_forward
from .gauge import first_order_only, regauged
from .probes import initial_tangent, probe_weights
from .replay import Parameters, ParametrisedTask, Recording
from .reverse_mode import pull_back
from .splitting import layers_per_double_step
from .task import Snapshot, Task
from .time_loop import Report, run_time_loop


@jax.custom_jvp
def run_differentiably(task: Task) -> tuple[Snapshot, Report]:
    """Evolve, and return the table of saves, which has a first derivative, and the report."""
    saves, report, _ = run_time_loop(task)
    return saves, report


def _run_jvp(
    primals: tuple[Task], tangents: tuple[Task]
) -> tuple[tuple[Snapshot, Report], tuple[Snapshot, Report]]:
    task, leaf_tangents = first_order_only(primals[0]), jax.tree.leaves(tangents)
    is_parameter = [not isinstance(x, SymbolicZero) for x in leaf_tangents]
    saves, report, recording = _record(task)
    # The two maps below may outlive this trace, so they hold no arrays of it.
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), saves)

    def jvp(known: tuple[Recording, Task], tangents: Parameters) -> Array:
        recording, task = known
        task_of = ParametrisedTask(task, is_parameter)
        saves_tangent, factor = push_forward(recording, task_of, tangents, is_probe=False)
        flat = _flatten(saves_tangent)
        return factor.astype(flat.dtype) * flat

    def vjp(known: tuple[Recording, Task], cotangent: Array) -> Parameters:
        recording, task = known
        task_of = ParametrisedTask(task, is_parameter)
        gradient, samples = pull_back(recording, task_of, _unflatten(cotangent, shapes))
        if samples is None:
            return gradient
        _, factor = push_forward(recording, task_of, _probe(task_of, samples), is_probe=True)
        return [factor.astype(x.dtype) * x for x in gradient]

    # A failed run has no layers to pull back through, and its gradient would be zero.
    as_one_lane = [x[None] for x in leaf_tangents if not isinstance(x, SymbolicZero)]
    masked = [x[0] for x in nan_where_failed(report.status[None], as_one_lane)]
    saves_tangent = _unflatten(linear_map(jvp, vjp, (recording, task), masked), shapes)
    return (saves, report), (saves_tangent, zero_from_primal(report, symbolic_zeros=True))


run_differentiably.defjvp(_run_jvp, symbolic_zeros=True)


def _record(task: Task) -> tuple[Snapshot, Report, Recording]:
    """Make the perturbed run, and keep what is needed to replay it."""
    saves, report, history = run_time_loop(task, for_derivatives=True)
    saves = saves._replace(tensors=lax.map(regauged, saves.tensors))
    layers = report.steps // 2 * layers_per_double_step(task.order)
    layer_count = jnp.where(report.status == 0, layers, 0)
    # What is truncated rises steeply with a parameter, so a derivative always loses more than the
    # state does. A state that misses `tol` has a status that says so.
    allowed_loss = jnp.where(report.error <= task.tol, jnp.sqrt(task.tol), np.inf)
    return saves, report, Recording(history, layer_count, saves.tensors, allowed_loss)


def _probe(task_of: ParametrisedTask, samples: Parameters) -> Parameters:
    """Return the tangent that leans toward the worst loss, from the gradients of the samples."""
    task = task_of.task
    directions, dims = task.directions, task.bonds.dims
    assert directions is not None

    def tangent(term_weights: Array, site_weights: Array, others: Parameters) -> Parameters:
        """Map weights of the directions linearly to a tangent of the parameters."""
        # Each number of a signal, and each end of a segment, is a direction of its own.
        d_task = task_of(others)
        matrices, means = directions.bonds_tangent(term_weights, dims)
        bonds = dataclasses.replace(d_task.bonds, matrices=matrices, means=means)
        initial = initial_tangent(task.initial, site_weights, dims)
        return task_of.parameters_of(dataclasses.replace(d_task, bonds=bonds, initial=initial))

    zeros = [jnp.zeros(n, real_dtype()) for n in (directions.count, len(dims))]
    _, transposed = jax.vjp(tangent, *zeros, task_of.parameters)
    components = jax.vmap(transposed)(samples)
    return tangent(*jax.tree.map(probe_weights, components))


def _flatten(saves: Snapshot) -> Array:
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(saves)])


def _unflatten(flat: Array, like: Snapshot) -> Snapshot:
    leaves, structure = jax.tree.flatten(like)
    shapes = [x.shape for x in leaves]
    parts = jnp.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return jax.tree.unflatten(structure, map(jnp.reshape, parts, shapes))
