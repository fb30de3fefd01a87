"""Take a double step in tensors no larger than the state needs.

Shapes are fixed in a compiled program. So the double step is compiled for a few bond dimensions,
the *stages*, and a young state stays in a small one as long as next to nothing is truncated.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._precision import real_dtype, roundoff
from .chain import Chain, distance, resized
from .double_step import COARSE, FINE, LayerGates, Losses, run_both
from .task import Task

# No stage below `max_bond` has a smaller bond dimension.
_SMALLEST_STAGE = 8
# The most that the logarithm of the truncated norm tends to gain while a bond turns by a radian.
_GROWTH_PER_RADIAN = 4.0


class Attempt(NamedTuple):
    """A double step that has yet to be accepted."""

    chain: Chain  # after the fine run, padded to `max_bond`
    losses: Losses  # of both runs, each field `(2,)`
    difference: Array  # the distance between the two runs


class _Pending(NamedTuple):
    is_due: Array | bool
    attempt: Attempt


def bond_stages(task: Task, *, for_derivatives: bool) -> list[int]:
    """Return the stages in rising order. A run for derivatives has only `max_bond`."""
    largest, smallest = task.max_bond, max(_SMALLEST_STAGE, task.initial.shape[1])
    if for_derivatives:
        return [largest]
    smaller = [largest // 4, largest // 2]
    # Each stage is compiled, which a fourth repays only in large tensors.
    if largest >= 6 * _SMALLEST_STAGE:
        smaller.append(3 * largest // 4)
    return [bond for bond in smaller if bond >= smallest] + [largest]


def _attempt(task: Task, gates_of: LayerGates, bond: int, chain: Chain, checked: Array) -> Attempt:
    small = Chain(*(resized(x, bond) for x in chain))
    runs, losses = run_both(gates_of, task.order, small, checked)
    difference = distance(Chain(runs.tensors[COARSE], runs.centres[COARSE]), runs.tensors[FINE])
    return Attempt(Chain(*(resized(x[FINE], task.max_bond) for x in runs)), losses, difference)


def attempt_at_stage(
    task: Task, gates_of: LayerGates, stages: list[int], bond: Array, chain: Chain, checked: Array
) -> Attempt:
    """Attempt a double step at the traced dimension `bond`, which is one of the `stages`.

    Each stage is a loop of one turn or none, because under `vmap` a switch runs all its branches.
    """
    if len(stages) == 1:
        return _attempt(task, gates_of, stages[0], chain, checked)

    def run_once(stage: int, carry: _Pending) -> _Pending:
        return _Pending(False, _attempt(task, gates_of, stage, carry.attempt.chain, checked))

    attempt = Attempt(chain, Losses.zeros(2), jnp.zeros((), real_dtype()))
    for stage in stages:
        body = functools.partial(run_once, stage)
        attempt = lax.while_loop(lambda x: x.is_due, body, _Pending(bond == stage, attempt)).attempt
    return attempt


def predicted_truncation(losses: Losses, radians: Array) -> Array:
    """Extrapolate the truncated norm to the next double step, from its rise within this one.

    The tensors can then grow beforehand, so that no double step is wasted. `radians` is this
    one's length times the norm of a bond.
    """
    whole, first_half = losses.truncation[FINE], losses.first_half[FINE]
    ratio = (whole - first_half) / jnp.where(first_half > 0, first_half, whole + roundoff())
    return whole * jnp.clip(jnp.square(ratio), 1, jnp.exp(_GROWTH_PER_RADIAN * radians))
