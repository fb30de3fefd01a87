"""Reverse mode: the checkpointed adjoint of the recorded layers.

The VJP of a layer needs the state before it, which is computed again from a stack of checkpoints.
They follow the binomial schedule of Griewank, Optim. Methods Softw. 1, 35 (1992).

If bonds are truncated, the random cotangents of `probes.py` go back through the same VJPs.
"""

import functools
import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import real_dtype, roundoff
from ..linalg.tables import row, with_row
from ..methods.step import added
from .chain import Chain
from .layers import apply_layer, pairs_around_truncation
from .probes import SAMPLES, random_cotangents
from .replay import PERTURBATION_EFFECT, Parameters, ParametrisedTask, Recording
from .task import Snapshot
from .truncation import Truncation

_Tree = TypeVar("_Tree")

# The most states on the stack, whatever the number of layers.
CHECKPOINTS = 20
# Element [s, t] is the binomial (s + t choose s), capped to fit an int32: how many layers can be
# reversed with s checkpoints, by running each t more times.
_REVERSIBLE_LAYERS = np.array(
    [[min(math.comb(s + t, s), 2**30) for t in range(16)] for s in range(CHECKPOINTS + 1)], np.int32
)


class _Cotangent(NamedTuple):
    parameters: Parameters  # summed over the layers that have been reversed
    chain: Chain  # of the state before the earliest of those


class _Adjoint(NamedTuple):
    loss: _Cotangent  # from the user's cotangent of the saves
    samples: _Cotangent | None  # from the random ones, along a leading axis of `SAMPLES`


class _Layer(NamedTuple):
    """A layer as it was run forward."""

    before: Chain
    after: Chain
    truncation: Truncation


class _Carry(NamedTuple):
    end: Array  # the layers from this one on have been reversed
    top: Array  # the row of the latest checkpoint
    positions: Array  # (CHECKPOINTS + 1,): the layer that each checkpoint precedes
    checkpoints: Chain  # with a leading axis of CHECKPOINTS + 1
    adjoint: _Adjoint


def pull_back(
    recording: Recording, task_of: ParametrisedTask, saves_cotangent: Snapshot
) -> tuple[Parameters, Parameters | None]:
    """Return the gradient, and if bonds are truncated, those of the `SAMPLES` random cotangents."""
    first, first_vjp = jax.vjp(lambda x: task_of(x).first_chain(), task_of.parameters)
    sweep = _ReverseSweep(recording, task_of, saves_cotangent, first)
    adjoint = lax.while_loop(lambda carry: carry.end > 0, sweep.advance, sweep.start()).adjoint

    def gradient(cotangent: _Cotangent) -> Parameters:
        (through_the_start,) = first_vjp(cotangent.chain)
        return added(cotangent.parameters, through_the_start)

    if adjoint.samples is None:
        return gradient(adjoint.loss), None
    return gradient(adjoint.loss), jax.vmap(gradient)(adjoint.samples)


def _layers_to_next_checkpoint(remaining: Array, free: Array) -> Array:
    """Return how many of the `remaining` layers to run, which is all if no checkpoint is `free`."""
    reversible = jnp.asarray(_REVERSIBLE_LAYERS)
    passes = jnp.minimum((reversible[free + 1] < remaining).sum(), reversible.shape[1] - 1)
    ahead = jnp.maximum(remaining - reversible[free, passes], 1)
    return jnp.where(free == 0, remaining, ahead).astype(np.int32)


def _zeros_like(tree: _Tree) -> _Tree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tree)


def _repeated(tree: _Tree, count: int) -> _Tree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), tree)


class _ReverseSweep:
    """The loop of `pull_back`, over a run that began with the state `first`."""

    def __init__(
        self,
        recording: Recording,
        task_of: ParametrisedTask,
        saves_cotangent: Snapshot,
        first: Chain,
    ) -> None:
        self.recording, self.task_of, self.task = recording, task_of, task_of.task
        self.saves_cotangent, self.first = saves_cotangent, first
        any_layer = self.task, recording.layer_count
        _, self.truncation_shapes = jax.eval_shape(recording.apply_layer, *any_layer, first)
        self.has_samples = self.task.directions is not None
        if self.has_samples:
            gates, site = jax.eval_shape(recording.gates, *any_layer)
            pairs = jax.eval_shape(pairs_around_truncation, first, first, gates, site)
            self.random_on_pairs = random_cotangents(pairs.shape[1:])
            self.random_on_gates = random_cotangents(gates.shape)

    def start(self) -> _Carry:
        zero = _zeros_like(_Cotangent(self.task_of.parameters, self.first))
        return _Carry(
            end=self.recording.layer_count,
            top=jnp.int32(0),
            positions=jnp.zeros(CHECKPOINTS + 1, np.int32),
            checkpoints=_repeated(self.first, CHECKPOINTS + 1),
            adjoint=_Adjoint(zero, _repeated(zero, SAMPLES) if self.has_samples else None),
        )

    def advance(self, carry: _Carry) -> _Carry:
        """Run on from the latest checkpoint. Then push another, or at `end` reverse one layer."""
        end, top, positions, checkpoints, adjoint = carry
        start, chain = jax.tree.map(lambda table: row(table, top), (positions, checkpoints))
        stop = start + _layers_to_next_checkpoint(end - start, CHECKPOINTS - 1 - top)
        layer = self._run_forward(chain, start, stop)
        is_at_end = stop == end
        adjoint = lax.cond(
            is_at_end, lambda: self._reverse_layer(end - 1, layer, adjoint), lambda: adjoint
        )
        # The row above the top is always written, and counts only if the top then rises.
        positions, checkpoints = jax.tree.map(
            lambda table, x: with_row(table, top + 1, x),
            (positions, checkpoints),
            (stop, layer.after),
        )
        is_used_up = end - 1 == start
        top += jnp.where(is_at_end, -is_used_up.astype(np.int32), 1)
        return _Carry(end - is_at_end, top, positions, checkpoints, adjoint)

    def _run_forward(self, chain: Chain, start: Array, stop: Array) -> _Layer:
        """Run the layers from `start` up to `stop`, and return the last.

        Every layer is run by this one loop, so that its truncation comes out the same each time.
        """

        def run(number: Array, previous: _Layer) -> _Layer:
            after, truncation = self.recording.apply_layer(self.task, number, previous.after)
            return _Layer(previous.after, after, truncation)

        blank = _Layer(chain, chain, _zeros_like(self.truncation_shapes))
        return lax.fori_loop(start, stop, run, blank)

    def _reverse_layer(self, number: Array, layer: _Layer, adjoint: _Adjoint) -> _Adjoint:
        """Take the adjoint state back through a layer, and through any save that follows it."""
        loss, samples = adjoint
        slot, is_saved = self.recording.save_after(self.task, number)
        loss = lax.cond(
            is_saved, lambda: added(loss, self._save_vjp(slot, layer.after)), lambda: loss
        )

        def apply(parameters: Parameters, chain: Chain) -> tuple[Chain, Array]:
            gates, first = self.recording.gates(self.task_of(parameters), number)
            after, _ = apply_layer(chain, gates, first, truncation=layer.truncation, tangents=True)
            return after, gates

        (_, gates), vjp = jax.vjp(apply, self.task_of.parameters, layer.before)
        of_parameters, of_chain = vjp((loss.chain, jnp.zeros_like(gates)))
        loss = _Cotangent(added(loss.parameters, of_parameters), of_chain)
        if samples is None:
            return _Adjoint(loss, None)

        of_before, of_after, of_gates = self._sample_sources(number, layer, gates)
        of_parameters, of_chain = jax.vmap(vjp)((added(samples.chain, of_after), of_gates))
        samples = _Cotangent(added(samples.parameters, of_parameters), added(of_chain, of_before))
        return _Adjoint(loss, samples)

    def _save_vjp(self, slot: Array, chain: Chain) -> _Cotangent:
        """Pull the cotangent of the save in `slot` back to the parameters and the state."""
        of_tensors, of_values = jax.tree.map(lambda table: row(table, slot), self.saves_cotangent)
        is_state_kept = self.task.save_states | (slot == self.task.time_count - 1)

        def snapshot(parameters: Parameters, chain: Chain) -> Snapshot:
            return self.recording.snapshot(self.task_of(parameters), slot, chain.tensors)

        _, vjp = jax.vjp(snapshot, self.task_of.parameters, chain)
        return _Cotangent(*vjp(Snapshot(jnp.where(is_state_kept, of_tensors, 0), of_values)))

    def _sample_sources(
        self, number: Array, layer: _Layer, gates: Array
    ) -> tuple[Chain, Chain, Array]:
        """Return a layer's random cotangents of the states before and after it, and of its gates.

        Sample 0 acts on what the truncation discards, Θ − Θ', and the others on all of Θ.
        """
        recording = self.recording
        pairs = functools.partial(
            pairs_around_truncation, first=recording.first_site(self.task, number)
        )
        _, vjp = jax.vjp(pairs, layer.before, layer.after, gates)
        measures_loss = np.arange(SAMPLES).reshape(-1, 1, 1, 1) == 0
        on_whole, on_gates = self.random_on_pairs(number), self.random_on_gates(number)
        on_kept = jnp.where(measures_loss, -on_whole, 0)
        of_before, of_after, of_gates = jax.vmap(vjp)(jnp.stack([on_whole, on_kept], 1))
        # No effect counts as smaller than one whose allowed loss the perturbation would explain.
        layers = recording.layer_count.astype(real_dtype())
        floor = PERTURBATION_EFFECT * roundoff() ** 0.5 * layers / recording.allowed_loss
        of_gates += jnp.where(measures_loss, 0, floor.astype(gates.dtype) * on_gates)
        return of_before, of_after, of_gates
