"""Forward mode: push a tangent through the recorded layers, and measure what truncation discards.

A layer discards ‖dΘ − dΘ'‖, where Θ and Θ' are its two-site tensors before and after truncation.
The sum of those is compared with the largest ‖dΘ‖.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import real_dtype, roundoff
from .chain import Chain
from .contractions import squared_norm
from .layers import apply_layer, pairs_around_truncation
from .replay import PERTURBATION_EFFECT, Parameters, ParametrisedTask, Recording
from .task import Snapshot, with_snapshot


class _State(NamedTuple):
    chain: Chain
    saves: Snapshot


class _Carry(NamedTuple):
    state: _State
    tangent: _State
    lost: Array  # the norm that truncation has taken from the tangent
    largest: Array  # the largest norm that the tangent has had


def push_forward(
    recording: Recording, task_of: ParametrisedTask, tangents: Parameters, *, is_probe: bool
) -> tuple[Snapshot, Array]:
    """Return the tangent of the saves, and a factor: NaN if too much of it was truncated, else 1.

    A probe, which reverse mode runs, needs only the factor, and takes no snapshots.
    """

    def start(parameters: Parameters) -> _State:
        task = task_of(parameters)
        return _State(task.first_chain(), task.blank_saves())

    def layer(
        number: Array, parameters: Parameters, state: _State
    ) -> tuple[_State, tuple[Array, Array]]:
        """Return the next state, and the pairs and the gates whose tangents measure the loss."""
        task, saves = task_of(parameters), state.saves
        gates, first = recording.gates(task, number)
        chain, _ = apply_layer(state.chain, gates, first, tangents=True)
        if not is_probe:
            slot, is_due = recording.save_after(task, number)
            take = functools.partial(recording.snapshot, task, slot, chain.tensors)
            saves = with_snapshot(saves, slot, is_due, take)
        pairs = pairs_around_truncation(state.chain, chain, gates, first)
        return _State(chain, saves), (pairs, gates)

    def advance(number: Array, carry: _Carry) -> _Carry:
        state, tangent, lost, largest = carry
        (state, _), (tangent, (d_pairs, d_gates)) = jax.jvp(
            functools.partial(layer, number), (task_of.parameters, state), (tangents, tangent)
        )
        d_whole, d_kept = d_pairs
        if task_of.task.directions is not None:
            lost += jnp.sqrt(squared_norm(d_whole - d_kept))
            if is_probe:
                lost -= PERTURBATION_EFFECT * jnp.sqrt(roundoff() * squared_norm(d_gates))
            largest = jnp.maximum(largest, jnp.sqrt(squared_norm(d_whole)))
        return _Carry(state, tangent, lost, largest)

    zero = jnp.zeros((), real_dtype())
    state, tangent = jax.jvp(start, (task_of.parameters,), (tangents,))
    first = _Carry(state, tangent, zero, zero)
    last = lax.fori_loop(np.int32(0), recording.layer_count, advance, first)
    loses_too_much = last.lost > recording.allowed_loss * last.largest
    return last.tangent.saves, jnp.where(loses_too_much, np.nan, 1)
