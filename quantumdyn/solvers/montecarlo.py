"""Jump trajectories."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import as_integer, is_traced
from .._precision import complex_dtype, is_double
from ..devices.meshes import map_over, traced_devices, unfixed
from ..devices.naming import Devices, are_local, as_devices, default_device
from ..devices.resources import require_memory, usable_cores
from ..errors import worst_of
from ..linalg import planes
from ..linalg.elementary import phase_factor
from ..methods import Taylor
from ..operators.driven import as_time_operator
from ..operators.kernel import with_lane
from ..states import require_dims, state_array
from .arguments import MAX_STEPS, as_hermitian, as_observables, as_options
from .calling import compiled, run_compiled
from .dissipation import Model, as_jumps
from .ensembles import (
    Ensemble,
    as_counts,
    as_key,
    chunked_keys,
    in_threads,
    standard_error,
    unchunked,
)
from .initial import initial_rounding, refuse_density_matrix
from .jump_loop import Record, unravel
from .jump_slopes import Inputs, slopes
from .jump_tallies import ensemble_readings
from .marks import marked
from .prepare import prepare
from .problem import Observable, replace
from .rare_jumps import jump_stderr
from .result import SINGLE_START
from .truncation import judged, watch_during

_NUMBERS_IN_A_CHUNK = {"cpu": 4096}
_NUMBERS_ELSEWHERE = 1 << 22


class JumpTrajectories(Ensemble):
    """What `mcsolve` returns. Single trajectories come first, and times second.

    Attributes:
        times: The save times.
        expect: Each observable's mean over the trajectories, by name.
        stderr: The standard errors of those means. They allow for jumps too rare to be drawn.
        samples: Each observable's `(ntraj, times)` values.
        states: The normalised `(ntraj, times, n)` kets, or None without `save_states`.
        final: The `(ntraj, n)` kets at the last time.
        error: The largest error that the steps of any one trajectory add up to.
        status: The worst trajectory's `Status` code.
        tol: The error that was asked for.
    """

    _record: Record
    _initial_rounding: Array | None = None

    @property
    def _cure(self) -> str:
        rounding = self._initial_rounding
        is_cause = rounding is not None and np.any(rounding > self.tol / 2)
        return SINGLE_START if is_cause else super()._cure

    @property
    def jump_counts(self) -> Array:
        """How many jumps each trajectory made."""
        return self._record.counts

    @property
    def jump_times(self) -> Array:
        """`(ntraj, max_jumps)` times of the jumps, and NaN after a trajectory's last."""
        return self._checked(self._record.times)

    @property
    def jump_channels(self) -> Array:
        """Which of `jumps` each was, and -1 after a trajectory's last."""
        return self._checked(self._record.channels)

    def _checked(self, table: Array) -> Array:
        counts = self._record.counts
        if not is_traced(counts) and (most := int(np.max(counts))) > table.shape[-1]:
            message = (
                f"only the first {table.shape[-1]} jumps were recorded, of up to {most}. The "
                "means are right; for whole records, raise `max_jumps`."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return table


class _Sizes(eqx.Module):
    ntraj: int = eqx.field(static=True)
    max_jumps: int = eqx.field(static=True)
    devices: Devices | None = eqx.field(static=True)  # those that run one program together


def mcsolve(
    H: Any,
    psi0: Any,
    times: Any,
    jumps: Sequence[Any],
    *,
    key: Array,
    ntraj: int,
    rates: Any = None,
    observables: Mapping[Any, Any] | None = None,
    tol: Any = None,
    save_states: bool = False,
    max_jumps: int = 256,
    max_steps: int = MAX_STEPS,
    chunk_size: int | None = None,
    devices: Any = None,
) -> JumpTrajectories:
    """Random kets that jump, whose mean follows the master equation of `mesolve`.

    Args:
        H: A Hermitian operator, constant or not.
        psi0: The ket at `times[0]`. It is normalised first.
        times: The times to save at, sorted.
        jumps: The operators L of `mesolve`, with their `rates`.
        key: A JAX random key. Trajectory i depends on it and on i alone.
        ntraj: The number of trajectories.
        tol: The error that a trajectory's steps may add up to, and the relative error in the
            probability of waiting for each jump. The default is 1e-4, or 1e-3 in single precision.
        save_states: Whether to keep every trajectory's ket at every time.
        max_jumps: How many jumps of each trajectory are recorded. More may happen.
        max_steps: The most steps for one trajectory. Each jump takes one.
        chunk_size: Trajectories evolved at once, which changes only time and memory.
        devices: Those that share the trajectories, as for `sweep`.

    Examples:
        >>> import jax
        >>> a, n, key = qd.destroy(2), {"n": qd.number(2)}, jax.random.key(0)
        >>> result = qd.mcsolve(0 * a, [0, 1], [0, 1], [a], key=key, ntraj=500, observables=n)
        >>> print(abs(result.expect["n"][-1] - 0.368) < 4 * result.stderr["n"][-1])
        True
    """
    H = as_hermitian(as_time_operator(H, "H"), "mcsolve")
    n, tol = H.shape[0], (1e-4 if is_double() else 1e-3) if tol is None else tol
    options = as_options(times, tol, Taylor(), save_states, max_steps)
    named, jumps = as_observables(observables, H), as_jumps(jumps, rates, H)
    require_dims(psi0, "psi0", H)
    given, psi0 = psi0, state_array(psi0, "psi0")
    refuse_density_matrix(psi0, "psi0", "mcsolve")
    options = replace(options, initial_rounding=initial_rounding(given, psi0))
    if psi0.shape not in ((n,), (n, 1)):
        raise ValueError(f"`psi0` must be a ket of shape ({n},) to match `H`, got {psi0.shape}")
    plain = not is_traced((H, psi0, named, jumps, options, key, jnp.zeros(())))
    together, threads = _team(devices, n, plain)
    workers = threads or together or [default_device()]
    numbers = min(map(_numbers_in_a_chunk, workers))
    largest = min(max(numbers // (2 * n), 1), numbers // 8)
    ntraj, chunk_size = as_counts(ntraj, chunk_size, largest, len(workers))
    sizes = _Sizes(ntraj, as_integer(max_jumps, "max_jumps"), together)
    per_time = 2 * len(named.terms) * len(options.times)
    require_memory(
        {
            f"{chunk_size} kets of {n} levels at once, with their series": 140 * n * chunk_size,
            "the trajectories' values. Lower `ntraj`": ntraj * (4 * n + per_time),
            "the jump records. Lower `max_jumps` or `ntraj`": 2 * ntraj * sizes.max_jumps,
        }
        | options.saved_numbers(2 * n * ntraj)
    )
    inputs, key = Inputs(Model(H, jumps), psi0, named, options), as_key(key)
    if plain and (threads or together):
        inputs, key = unfixed((inputs, key))
    keys, chunks = chunked_keys(key, ntraj, chunk_size), functools.partial(_unravel, inputs, sizes)
    outputs = in_threads(chunks, keys, threads) if threads else chunks(keys)
    return run_compiled(_summarise, inputs, outputs, sizes)


def _numbers_in_a_chunk(device: Any) -> int:
    return _NUMBERS_IN_A_CHUNK.get(device.platform, _NUMBERS_ELSEWHERE)


def _team(devices: Any, levels: int, plain: bool) -> tuple[Devices | None, Devices]:
    """The devices that run one program together, or else the device of each thread."""
    if not plain:
        return traced_devices(devices), ()
    if not are_local(chosen := as_devices(devices)):
        return chosen, ()
    # Large kets are spread over a CPU's cores by XLA.
    cpus = tuple(d for d in chosen if d.platform == "cpu" and levels < _numbers_in_a_chunk(d))
    threads = chosen + cpus * (usable_cores() // max(len(cpus), 1) - 1)
    return None, () if devices is None and len(threads) == 1 else threads


def _normalised(inputs: Inputs) -> Inputs:
    initial = planes.from_complex(jnp.asarray(inputs[1], complex_dtype()).reshape(-1, 1))
    return Inputs(inputs[0], initial / planes.column_norms(initial[..., None])[0], *inputs[2:])


@compiled
def _unravel(inputs: Inputs, sizes: _Sizes, keys: Array) -> Any:
    model, initial, observables, options = lax.stop_gradient(_normalised(inputs))
    equation = model.between_jumps(model.status(observables.terms))
    measured = [Observable(a._kernel, a.hermitian) for _, a in observables.terms]
    if watch := watch_during(options.times, model.hamiltonian, model.jumps):
        watch = watch.for_states(initial, conditional=True)
    problem = prepare(equation, initial, measured, options, watch)
    problem = with_lane(problem.with_input_error(options.initial_rounding))

    def chunk(keys: Array) -> Any:
        *outputs, (looks, channels, kicks) = unravel(problem, model.jumps, keys, sizes.max_jumps)
        singles = (*outputs, None if looks is None else (looks.held, looks.pushed), kicks)
        # The last chunk is filled up with copies of its last trajectory.
        numbers = jax.random.key_data(keys)
        is_new = jnp.append(True, (numbers[1:] != numbers[:-1]).any(1))[None, None]
        totals = jax.tree.map(lambda x: jnp.where(is_new, x, 0).sum(-1), channels)
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), singles), totals

    return map_over(functools.partial(lax.map, chunk), keys, sizes.devices)


@compiled
def _summarise(inputs: Inputs, outputs: Any, sizes: _Sizes) -> JumpTrajectories:
    inputs = _normalised(inputs)
    model, _, observables, options = lax.stop_gradient(inputs)
    values, report, record, looks, kicks = unchunked(outputs[0], sizes.ntraj)
    equation = model.between_jumps(report.status)
    times = options.times
    phases = phase_factor(equation.shift * (times[0] - times))
    final = phases[-1] * planes.to_complex(values.final)[..., 0]
    states = None
    if values.states is not None:
        states = phases[None, :, None] * planes.to_complex(values.states)[..., 0]
    by_name = jax.vmap(observables.combine, (0, None), axis_size=sizes.ntraj)(values.expect, times)
    samples = {name: x[..., 0] for name, x in by_name.items()}

    means, zero = slopes(inputs, record, {name: x.mean(0) for name, x in samples.items()})
    errors = jax.tree.map(standard_error, samples)
    if kicks is not None:
        channels, largest = jax.tree.map(lambda x: x.sum(0), outputs[1]), iter(kicks.max(0))
        for name, A in zip(observables.names, observables.operators, strict=True):
            own = [next(largest) for _ in A._terms]
            errors[name] = jump_stderr(samples[name], A, own, times, channels)
    singles = (errors, samples, states, final, record.times)
    errors, samples, states, final, moments = jax.tree.map(
        lambda x: x + zero.astype(x.dtype), singles
    )
    watch = watch_during(options.times, model.hamiltonian, model.jumps)
    seen = watch.seen(ensemble_readings(watch, *looks)) if watch else None
    kets = [inputs.initial, values.final, values.states]
    status = model.with_checked_envelopes(judged(worst_of(report.status), seen), times, kets=kets)
    outcome = (report.error.max(), marked(status), options.tol)
    record = record._replace(times=moments)
    return JumpTrajectories(
        times,
        means,
        errors,
        samples,
        states,
        final,
        *outcome,
        record,
        options.initial_rounding,
        _seen=seen,
    )
