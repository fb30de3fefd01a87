"""Diffusive trajectories."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import as_integer, is_traced
from .._precision import default_tol, drawn_dtype
from ..devices.meshes import map_over, plain_devices, traced_devices, unfixed
from ..devices.naming import Devices, are_local
from ..devices.resources import require_memory
from ..operators.driven import as_time_operator
from .arguments import MAX_STEPS, Observables, Options, as_hermitian, as_observables, as_options
from .calling import compiled, run_compiled
from .choice import general_method
from .densities import Start, as_start, require_room
from .dissipation import as_jumps
from .ensembles import (
    Ensemble,
    as_counts,
    as_key,
    chunked_keys,
    mean_readings,
    standard_error,
    unchunked,
)
from .homodyne import Detection, observe, observed
from .marks import marked
from .problem import Report, replace
from .verdicts import judged

_DEFAULT_TOL = 0.05
_NUMBERS_IN_A_CHUNK = 1 << 18


class DiffusiveTrajectories(Ensemble):
    """What `smesolve` returns. Single trajectories come first, and times second.

    Attributes:
        records: The `(ntraj, steps, measured)` currents, each averaged over its step.
        record_times: The `steps + 1` times that bound the steps.
        times: The save times.
        expect: Each observable's mean over the trajectories, by name.
        stderr: The standard errors of those means.
        samples: Each observable's `(ntraj, times)` values.
        states: The `(ntraj, times, n, n)` density matrices, or None without `save_states`.
        final: The `(ntraj, n, n)` density matrices at the last time.
        error: The mean Frobenius distance to trajectories with the same noise and steps twice as
            long, at the time where that is largest.
        status: The worst trajectory's `Status` code.
        tol: The error that was asked for.
    """

    records: Array
    record_times: Array

    @property
    def _cure(self) -> str:
        return "Raise `substeps`, since the error falls with the step, or use a larger `tol`"


class _Sizes(eqx.Module):
    ntraj: int = eqx.field(static=True)
    chunk_size: int = eqx.field(static=True)
    substeps: int = eqx.field(static=True)
    devices: Devices | None = eqx.field(static=True)


def smesolve(
    H: Any,
    rho0: Any,
    times: Any,
    jumps: Sequence[Any] = (),
    *,
    measured: Sequence[Any],
    key: Array,
    ntraj: int,
    efficiency: Any = 1.0,
    rates: Any = None,
    observables: Mapping[Any, Any] | None = None,
    substeps: int = 10,
    tol: Any = None,
    save_states: bool = False,
    max_steps: int = MAX_STEPS,
    chunk_size: int | None = None,
    devices: Any = None,
) -> DiffusiveTrajectories:
    """Random states conditioned on homodyne currents I dt = √η ⟨L + L†⟩ dt + dW.

    Their mean follows `mesolve` with both `jumps` and `measured` as its jumps.

    Args:
        H: A Hermitian operator, constant or not.
        rho0: A ket or a density matrix. It is normalised first.
        times: The times to save at, sorted.
        jumps: The channels that nobody measures, with their `rates`.
        measured: The operators L whose output is measured, each with the root of its rate.
        key: A JAX random key. Trajectory i depends on it and on i alone.
        ntraj: The number of trajectories.
        efficiency: η, from 0 to 1: one for all, or one for each of `measured`.
        substeps: An even number of equal steps from each save time to the next.
        tol: The `error` above which the result is not `ok`. The default is 0.05.
        save_states: Whether to keep every trajectory's density matrix at every time.
        max_steps: The most steps of the solver within any one of the `substeps`.

    The other arguments are those of `mcsolve`.
    """
    H = as_hermitian(as_time_operator(H, "H"), "smesolve")
    options = as_options(times, _DEFAULT_TOL if tol is None else tol, None, save_states, max_steps)
    if (substeps := as_integer(substeps, "substeps", least=2)) % 2:
        raise ValueError(f"`substeps` must be even, to compare with double steps, got {substeps}")
    numbers, named = H.shape[0] ** 2, as_observables(observables, H)
    detection = Detection(H, as_jumps(jumps, rates, H), measured, efficiency)
    start = as_start(rho0, H, hermitian=True)
    options = options.or_method(general_method(detection.signals))
    inputs = (detection, start, named, options, as_key(key))
    plain = not is_traced((inputs, jnp.zeros(())))
    chosen = plain_devices(devices) if plain else traced_devices(devices)
    largest = max(_NUMBERS_IN_A_CHUNK // numbers, 1)
    sizes = _Sizes(*as_counts(ntraj, chunk_size, largest, len(chosen or [None])), substeps, chosen)
    require_room(H, replace(options, save_states=False), matrices=2 * sizes.chunk_size)
    each = 3 * numbers + 2 * substeps * len(options.times) * len(detection.kicks)
    needs = {"the trajectories' final states and records. Lower `ntraj`": ntraj * each}
    require_memory(needs | options.saved_numbers(2 * numbers * ntraj))
    if not (plain and chosen):
        return run_compiled(_solve, *inputs, sizes)
    outcome = run_compiled(_solve, *unfixed(inputs), sizes)
    return unfixed(outcome) if are_local(chosen) else outcome


@compiled
def _solve(
    detection: Detection,
    start: Start,
    observables: Observables,
    options: Options,
    key: Array,
    sizes: _Sizes,
) -> DiffusiveTrajectories:
    times, count = options.times, sizes.substeps
    initial, status = detection.begin(start, observables, options)
    fractions = (np.arange(count) / count).astype(times.dtype)
    starts = times[:-1, None] + jnp.diff(times)[:, None] * fractions[None]
    edges = jnp.append(starts, times[-1])
    stepping = replace(options, tol=jnp.asarray(default_tol(), times.dtype))
    watch = detection.watch(initial, times)

    def advance(y: Array, begin: Array, end: Array, noise: Array) -> tuple[Array, Array, Report]:
        """`noise` is the increment of W, over the root of the step."""
        root = jnp.sqrt(jnp.where(end > begin, end - begin, 1))
        currents = detection.mean_currents(y, begin) + noise / root
        substep = replace(stepping, times=jnp.stack([begin, end]))
        y, _, report = detection.step(y, currents, substep, watch)
        return y, currents, report

    def step(both: Array, plan: tuple[Array, ...]) -> tuple[Array, Any]:
        both, currents, reports = jax.vmap(advance)(both, *plan)
        readings = None if reports.readings is None else reports.readings[0]
        return both, ((currents[0], readings), reports.status.max())

    @jax.checkpoint
    def interval(both: Array, piece: tuple[Array, ...]) -> tuple[Array, Any]:
        begins, ends, key = piece
        noise = jax.random.normal(key, (count, len(detection.kicks)), drawn_dtype()).astype(
            times.dtype
        )
        # The second state takes a double step, and then an empty one.
        coarse = (begins[::2], ends[1::2]), (ends[1::2],) * 2
        coarse_times = (jnp.stack(pair, 1).ravel() for pair in zip(*coarse, strict=True))
        coarse_noise = jnp.repeat((noise[::2] + noise[1::2]) * 0.5**0.5, 2, axis=0)
        pairs = zip((begins, ends, noise), (*coarse_times, coarse_noise), strict=True)
        both, (noted, statuses) = lax.scan(step, both, tuple(jnp.stack(p, 1) for p in pairs))
        distance = jnp.linalg.norm(lax.stop_gradient(both[0] - both[1]).ravel())
        return both, (observe(both[0], observables, options), noted, statuses.max(), distance)

    def trajectory(key: Array) -> Any:
        pieces = (starts, edges[1:].reshape(starts.shape), jax.random.split(key, len(starts)))
        both, (saved, (currents, readings), statuses, distances) = lax.scan(
            interval, jnp.stack([initial] * 2), pieces
        )
        worst = jnp.maximum(status, statuses.max(initial=0))
        values = observed(initial, saved, both[0], observables, options, worst)
        return *values, currents.reshape(-1, len(detection.kicks)), worst, distances, readings

    keys = chunked_keys(key, sizes.ntraj, sizes.chunk_size)
    outputs = map_over(functools.partial(lax.map, jax.vmap(trajectory)), keys, sizes.devices)
    states, final, samples, records, statuses, distances, readings = unchunked(outputs, sizes.ntraj)
    means = jax.tree.map(lambda x: x.mean(0), samples)
    errors, error = jax.tree.map(standard_error, samples), distances.mean(0).max(initial=0)
    status, seen = judged(statuses.max(), error, options.tol), None
    if watch and len(starts):
        readings = readings.reshape(sizes.ntraj, -1, len(watch.gauges))
        seen = watch.seen(
            jnp.where(watch.adds_up, readings.sum(1).mean(0), mean_readings(readings))
        )
        status = seen.judged(status)
    visited = [initial, *(x[..., None] for x in (final, states) if x is not None)]
    outcome = (error, marked(detection.with_checked_envelopes(status, times, visited)), options.tol)
    return DiffusiveTrajectories(
        times, means, errors, samples, states, final, *outcome, records, edges, _seen=seen
    )
