"""The two runs of one stride, in tensors no larger than the state needs."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import real_dtype, roundoff
from .bonds import stretches
from .contractions import distance
from .layers import Chain, after_gates, resized
from .task import Task

_SAFETY, _SMALLEST_BOND = 1.5, 8
# The most that the logarithm of what is cut off tends to gain in a radian.
_SPREADING = 4.0


class Losses(NamedTuple):
    truncation: Array  # the sum over layers of the norms that they cut off
    discarded: Array  # and of the weights
    early: Array  # the part of `truncation` from the first half of the layers

    @classmethod
    def none(cls, *shape: int) -> "Losses":
        return cls(*[jnp.zeros(shape, real_dtype())] * 3)


def two_runs(gates_of: Any, order: int, chain: Chain, checked: Any = True) -> tuple[Chain, Losses]:
    """After one long step, if `checked`, and after two short ones, along a new first axis."""
    long, short = stretches(order, 1), stretches(order, 2)
    table = jnp.asarray(np.concatenate([long, short]), real_dtype())

    def run(rows: Array) -> tuple[Chain, Losses]:
        def layer(row: Array, carry: tuple[Chain, Losses]) -> tuple[Chain, Losses]:
            first = (row - rows[0]) % 2
            after, cut = after_gates(carry[0], gates_of(table[row], first), first)
            weight = cut.discarded.sum()
            lost = jnp.sqrt(weight)
            gains = Losses(lost, weight, jnp.where(2 * row < rows[0] + rows[1], lost, 0))
            return after, jax.tree.map(jnp.add, carry[1], gains)

        return lax.fori_loop(rows[0], rows[1], layer, (chain, Losses.none()))

    return lax.map(run, jnp.array([[0, checked * len(long)], [len(long), len(table)]], np.int32))


def splitting_error(order: int, apart: Array) -> Array:
    return _SAFETY * apart / (2**order - 1)


def rounding_of_a_stride(order: int, sites: int) -> float:
    return 4 * roundoff() * len(stretches(order, 2)) * math.sqrt(sites)


def bond_stages(task: Task, *, for_derivatives: bool) -> list[int]:
    """A young state is evolved in smaller tensors, as long as next to nothing is cut off."""
    most, least = task.max_bond, max(_SMALLEST_BOND, task.initial.shape[1])
    # Each stage is compiled, which a fourth repays only in large tensors.
    smaller = [most // 4, most // 2] + [3 * most // 4] * (most >= 6 * _SMALLEST_BOND)
    return [n for n in smaller if n >= least and not for_derivatives] + [most]


def _tried(
    task: Task, gates_of: Any, bond: int, chain: Chain, checked: Array
) -> tuple[Chain, Losses, Array]:
    runs, losses = two_runs(
        gates_of, task.order, Chain(*(resized(x, bond) for x in chain)), checked
    )
    apart = distance((runs.tensors[0], runs.centres[0]), runs.tensors[1])
    return Chain(*(resized(x[1], task.max_bond) for x in runs)), losses, apart


def tried_at_a_stage(
    task: Task, gates_of: Any, stages: list[int], bond: Array, chain: Chain, checked: Array
) -> tuple[Chain, Losses, Array]:
    """Loops of one turn or none choose, because under `vmap` a switch runs all its branches."""
    if len(stages) == 1:
        return _tried(task, gates_of, stages[0], chain, checked)

    def once(size: int, carry: Any) -> Any:
        return False, _tried(task, gates_of, size, carry[1][0], checked)

    tried = chain, Losses.none(2), jnp.zeros((), real_dtype())
    for size in stages:
        turn = functools.partial(once, size)
        tried = lax.while_loop(lambda carry: carry[0], turn, (bond == size, tried))[1]
    return tried


def next_truncation(losses: Losses, radians: Array) -> Array:
    """If it goes on rising as it did. Tensors grow beforehand, so that no stride is wasted."""
    whole, early = losses.truncation[1], losses.early[1]
    rise = jnp.square((whole - early) / jnp.where(early > 0, early, whole + roundoff()))
    return whole * jnp.clip(rise, 1, jnp.exp(_SPREADING * radians))
