"""Repeated runs of a circuit. Shots that measure the same on the way share one run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from .._arrays import Numbers, namespace
from .._precision import real_dtype
from .._primitives import varying_alike
from ..linalg.draws import uniform_rows
from ..linalg.tables import row as row_of
from .elements import Record, new_record
from .readout import Readout, draws_for_a_sample, sampler

_STATIC_CHUNK = 1 << 16
_LEAST_CHUNK = 256


class Tally(NamedTuple):
    """Shots are taken a chunk at a time, since every run looks at all those of its chunk."""

    chunk: Any
    waiting: Any
    bits: Array
    means: Any
    first_state: Array | None


class Shots(eqx.Module):
    """`sources` gives each bit's column among the qubits' values and then the records."""

    seed: Numbers
    sources: Any
    count: int = eqx.field(static=True)
    qubits: int = eqx.field(static=True)
    records: int = eqx.field(static=True)

    @property
    def _size(self) -> int:
        return min(
            self.count, max(_LEAST_CHUNK, 2**self.qubits // 4 if self.records else _STATIC_CHUNK)
        )

    @property
    def _chunks(self) -> int:
        return -(-self.count // self._size)

    @property
    def draws_for_each(self) -> int:
        return 1 + self.records + draws_for_a_sample(self.qubits)

    def draws(self, numbers: Numbers) -> tuple[Numbers, Numbers]:
        """Of the shots with these numbers: for the records, and for the final sample."""
        draws = uniform_rows(self.seed, numbers, self.draws_for_each)
        return draws[:, : 1 + self.records], draws[:, 1 + self.records :]

    def bits(self, sample: Numbers, outcomes: Numbers) -> Numbers:
        """Of shots that share the records' `outcomes`, and differ in their `sample`."""
        xp = namespace(sample, outcomes)
        records = xp.broadcast_to(outcomes.astype(np.int8), (len(sample), len(outcomes)))
        return xp.concatenate([sample, records], 1)[:, self.sources]

    def _draws(self, chunk: Array) -> tuple[Array, Array]:
        return self.draws(chunk * self._size + jnp.arange(self._size))

    def _listed(self, bits: Array) -> Array:
        return bits.reshape(self._chunks * self._size, len(self.sources))[: self.count]

    def of_one_state(self, state: Array) -> Array:
        sample = sampler(lax.stop_gradient(state))

        def bits(chunk: Array) -> Array:
            return self.bits(sample(self._draws(chunk)[1]), jnp.zeros(1))

        return self._listed(lax.map(bits, jnp.arange(self._chunks)))

    def _waiting(self, chunk: Array) -> Array:
        return chunk * self._size + jnp.arange(self._size) < self.count

    def begin(self) -> Tally:
        chunk, shape = jnp.int32(0), (self._chunks, self._size, len(self.sources))
        return Tally(chunk, self._waiting(chunk), jnp.zeros(shape, np.int8), None, None)

    def next_record(self, tally: Tally) -> Record:
        return new_record(row_of(self._draws(tally.chunk)[0], jnp.argmax(tally.waiting)))

    def counted(self, tally: Tally, state: Array, record: Record, seen: Any) -> Tally:
        """With all the waiting shots whose draws give the outcomes of this run."""
        of_records, of_sample = self._draws(tally.chunk)
        agrees = ((of_records < record.chances) == (record.draws < record.chances)).all(1)
        done = tally.waiting & agrees
        new = self.bits(sampler(state)(of_sample), record.outcomes)
        bits = tally.bits.at[tally.chunk].set(
            jnp.where(done[:, None], new, tally.bits[tally.chunk])
        )
        means = jax.tree.map(lambda x: x * (done.sum().astype(real_dtype()) / self.count), seen)
        if tally.first_state is not None:
            means = jax.tree.map(jnp.add, tally.means, means)
            state = jnp.where((tally.chunk == 0) & done[0], state, tally.first_state)
        waiting = tally.waiting & ~done
        chunk = tally.chunk + ~waiting.any()
        waiting = jnp.where(waiting.any(), waiting, self._waiting(chunk))
        return Tally(chunk, waiting, bits, means, state)

    def outcome(self, tally: Tally) -> tuple[Any, Any, Array]:
        return tally.first_state, tally.means, self._listed(tally.bits)


Run = Callable[[Record], tuple[Array, Record]]


def in_a_compiled_loop(run: Run, shots: Shots, readout: Readout, mesh: Mesh | None) -> Any:
    """The first shot's state, the readout's mean over the shots, and their bits."""

    def once(tally: Tally) -> Tally:
        state, record = run(shots.next_record(tally))
        return shots.counted(tally, state, record, readout(state, mesh))

    # Traced once, for its shapes and for the loop.
    run, tally = jax.jit(run), shots.begin()
    if shots.count == 1:
        return shots.outcome(once(tally))
    shapes = jax.eval_shape(once, tally)
    means, state = jax.tree.map(jnp.zeros_like, (shapes.means, shapes.first_state))
    leaves, structure = jax.tree.flatten(tally._replace(means=means, first_state=state))
    # Under `shard_map`, a loop must start with values that differ between devices as its seed does.
    tally = jax.tree.unflatten(structure, varying_alike([shots.seed, *leaves])[1:])
    return shots.outcome(lax.while_loop(lambda tally: tally.waiting.any(), once, tally))


@eqx.filter_jit
def _counted(
    shots: Shots, readout: Readout, mesh: Any, tally: Tally, state: Array, record: Any
) -> Tally:
    return shots.counted(tally, state, record, readout(state, mesh))


def in_a_plain_loop(run: Run, shots: Shots, readout: Readout, mesh: Mesh | None) -> Any:
    """The same for a `run` that cannot be traced."""
    tally = jax.device_get(shots.begin())
    while tally.waiting.any():
        tally = _counted(shots, readout, mesh, tally, *run(shots.next_record(tally)))
        tally = tally._replace(chunk=np.asarray(tally.chunk), waiting=np.asarray(tally.waiting))
    return shots.outcome(tally)
