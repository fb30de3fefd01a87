"""Jump trajectories on XLA, a chunk of them at a time."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays import Numbers
from .._pytree import Pytree
from ..devices.meshes import map_over, traced_devices
from ..devices.naming import Devices, are_local, as_devices, default_device
from ..devices.resources import usable_cores
from ..errors import worse, worst_of
from ..linalg import planes
from ..methods import Taylor
from ..operators.kernel import with_lane
from ..solvers.arguments import Observables, Options
from ..solvers.calling import compiled
from ..solvers.prepare import prepare
from ..solvers.result import StepCounts
from ..solvers.truncation import watch_during
from .conditioned import Starts
from .counting import Counting, Counts, Jumped
from .ensembles import as_counts, chunked_keys, in_threads, unchunked
from .jump_event import unravel

_NUMBERS_IN_A_CHUNK = {"cpu": 4096}
_NUMBERS_ELSEWHERE = 1 << 22


def _numbers_in_a_chunk(device: jax.Device) -> int:
    return _NUMBERS_IN_A_CHUNK.get(device.platform, _NUMBERS_ELSEWHERE)


class Team(Pytree):
    """The devices that run one program together, or else the device of each thread."""

    together: Devices | None = eqx.field(static=True, default=None)
    threads: Devices = eqx.field(static=True, default=())
    chunk_sizes: tuple[int, ...] = eqx.field(static=True, default=())

    @classmethod
    def of(cls, devices: object, numbers: int, plain: bool) -> "Team":
        """For states of this many real `numbers`."""
        if not plain:
            return cls(traced_devices(devices))
        if not are_local(chosen := as_devices(devices)):
            return cls(chosen)
        # Large states are spread over a CPU's cores by XLA.
        cpus = [d for d in chosen if d.platform == "cpu" and numbers < 2 * _numbers_in_a_chunk(d)]
        threads = chosen + tuple(cpus) * (usable_cores() // max(len(cpus), 1) - 1)
        return cls(None, () if devices is None and len(threads) == 1 else threads)

    @property
    def workers(self) -> Devices:
        return self.threads or self.together or (default_device(),)

    def sized(self, ntraj: int, chunk_size: int | None, numbers: int) -> tuple[int, "Team"]:
        """The checked `ntraj`, and the team with the size of each worker's chunks."""
        gpus, sizes = sum(device.platform != "cpu" for device in self.workers), []
        for device in self.workers:
            room = _numbers_in_a_chunk(device)
            # A CPU's many threads do not cut up the chunks of a GPU beside it.
            rivals = len(self.workers) if device.platform == "cpu" else gpus
            largest = min(max(room // numbers, 1), room // 8)
            ntraj, size = as_counts(ntraj, chunk_size, largest, rivals)
            sizes.append(size)
        return ntraj, Team(self.together, self.threads, tuple(sizes))


def jump_on_xla(
    counting: Counting,
    starts: Starts,
    observables: Observables,
    seed: Numbers,
    counts: Counts,
    options: Options,
    team: Team | None = None,
) -> Jumped:
    team, inputs = team or Team(), (counting, starts, observables, options.or_method(Taylor()))
    chunks = functools.partial(_unravel, *inputs, counts, Team(team.together))
    if team.threads:
        keys = chunked_keys(seed, counts.ntraj, counts.ntraj).ravel()
        outputs = in_threads(chunks, keys, list(zip(team.threads, team.chunk_sizes, strict=True)))
    else:
        outputs = chunks(chunked_keys(seed, counts.ntraj, counts.chunk_size))
    return _gathered(outputs, counting, options.times, counts)


@compiled
def _unravel(
    counting: Counting,
    starts: Starts,
    observables: Observables,
    options: Options,
    counts: Counts,
    team: Team,
    keys: Array,
) -> Numbers:
    counting, starts, observables, options = lax.stop_gradient(
        (counting, starts, observables, options)
    )
    form = counting.form
    equation = counting.equation(worse(starts.status, counting.status(observables)))
    initial = form.as_planes(starts.states[:, :1])
    if watch := watch_during(options.times, counting.hamiltonian, counting.jumps):
        watch = watch.for_states(initial, density=form.is_matrix, conditional=True)
    problem = prepare(equation, initial, form.measured(observables), options, watch)
    problem = with_lane(problem.with_input_error(starts.rounding))

    def chunk(keys: Array) -> Numbers:
        which = starts.drawn(keys)
        y = form.in_lanes(starts.states, which)
        *outputs, (looks, channels, kicks) = unravel(
            problem, counting, keys, y, which, counts.max_jumps
        )
        singles = (*outputs, None if looks is None else (looks.held, looks.pushed), kicks)
        # The last chunk is filled up with copies of its last trajectory.
        numbers = jax.random.key_data(keys)
        is_new = jnp.append(True, (numbers[1:] != numbers[:-1]).any(1))[None, None]
        totals = jax.tree.map(lambda x: jnp.where(is_new, x, 0).sum(-1), channels)
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), singles), totals

    return map_over(functools.partial(lax.map, chunk), keys, team.together)


@compiled
def _gathered(outputs: Numbers, counting: Counting, times: Array, counts: Counts) -> Jumped:
    values, report, record, looks, kicks = unchunked(outputs[0], counts.ntraj)
    form, angles = counting.form, counting.equation(report.status).shift * (times[0] - times)
    states = None if values.states is None else form.as_complex(values.states, angles)
    measured = (planes.to_complex(x) if x.ndim == 4 else x for x in values.expect)
    return Jumped(
        states,
        form.as_complex(values.final, angles[-1]),
        tuple(x[..., 0].T for x in measured),
        report.error.max(),
        worst_of(report.status),
        StepCounts(report.steps.max(), report.rejected.max()),
        record,
        looks,
        jax.tree.map(lambda x: x.sum(0), outputs[1]),
        None if kicks is None else kicks.max(0),
    )
