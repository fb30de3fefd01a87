"""Diffusive trajectories, of density matrices and of kets."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, as_integer, is_traced, namespace
from .._precision import default_tol
from .._staging import is_staging
from ..devices.meshes import map_over, plain_devices, traced_devices, unfixed
from ..devices.naming import are_local, default_device
from ..devices.resources import require_memory
from ..engines.choice import Engine
from ..engines.status import status_of_run
from ..engines.xla.problem import Report, replace
from ..equations.densities import require_room
from ..errors import BadValueError, Status, worse
from ..linalg import planes
from ..linalg.draws import as_key, seed_of
from ..operators.driven import as_time_operator
from ..operators.jumps import as_jumps
from ..solvers.arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_hermitian,
    as_observables,
    as_options,
)
from ..solvers.calling import compiled, run_compiled
from ..solvers.choice import general_method
from ..solvers.dispatch import TrajectorySolver, summarised
from ..solvers.foreign import public_solver
from ..solvers.marks import marked
from ..solvers.truncation import watch_during
from .conditioned import Form, Starts, ket_start, matrix_start, with_checked_frames
from .draws import normal
from .ensembles import Ensemble, as_counts, chunked_keys, mean_readings, standard_error, unchunked
from .frozen_steps import error_of_frozen_steps, probes_of
from .homodyne import COMPARED, Bins, Detection, Diffused, PastBin
from .native import finish_diffusion, state_diffusion

_DEFAULT_TOL = 0.05
# In the states of one chunk. A GPU needs more to fill it.
_NUMBERS_ON_A_CPU, _NUMBERS_ELSEWHERE = 1 << 18, 1 << 22

# What a trajectory carries from bin to bin on XLA: its planes, and its last bin.
_Walker = tuple[Array, PastBin]


class DiffusiveTrajectories(Ensemble):
    """What `smesolve` and `ssesolve` return. Single trajectories come first, and times second.

    `stats` has the `"steps"` of each trajectory: `substeps` for each interval between save times.

    Attributes:
        records: The `(ntraj, steps, measured)` currents, each averaged over its step. Those of
            heterodyne detection are complex.
        record_times: The `steps + 1` times that bound the steps.
        times: The save times.
        expect: Each observable's mean over the trajectories, by name.
        stderr: The standard errors of those means.
        samples: Each observable's `(ntraj, times)` values.
        states: The `(ntraj, times, n, n)` density matrices or `(ntraj, times, n)` kets, or None
            without `save_states`.
        final: Each trajectory's state at the last time.
        error: The mean Frobenius distance to trajectories with the same noise and steps twice as
            long, at the time where that is largest. The first 32 are compared. If steps are so
            long that both freeze alike, it is an estimate of the motion that they lose.
        status: The worst trajectory's `Status` code.
        tol: The error that was asked for.
    """

    records: Array
    record_times: Array

    @property
    def _numbers(self) -> Mapping[str, Array | int]:
        return {"steps": self.record_times.shape[-1] - 1, **super()._numbers}

    @property
    def _cure(self) -> str:
        return (
            "Raise `substeps`, since the error falls with the step, or use a larger `tol`. A step "
            "must be short beside the time of a measurement and the period of its signal, so take "
            "a carrier out with `qd.RotatingFrame`"
        )

    def _failure(self, status: Status, where: str) -> Exception:
        if status != Status.NOT_FINITE:
            return super()._failure(status, where)
        cure = "A step far longer than the time that a measurement takes does so: raise `substeps`."
        return BadValueError(f"{super()._failure(status, where)} {cure}", status)


@public_solver(needs_hermitian=True)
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
    heterodyne: bool = False,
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

    With the Liouvillian 𝓛 of that equation and an independent dW for each L, in Itô's sense,

        dρ = 𝓛ρ dt + Σ √η (Lρ + ρL† - ⟨L + L†⟩ρ) dW.

    Args:
        H: A Hermitian operator, constant or not.
        rho0: A ket or a density matrix. It is normalised first.
        times: The times to save at, sorted.
        jumps: The channels that nobody measures, with their `rates`.
        measured: The operators L whose output is measured, each with the root of its rate.
        key: A JAX random key. Trajectory i depends on it and on i alone.
        ntraj: The number of trajectories.
        efficiency: η, from 0 to 1: one for all, or one for each of `measured`.
        heterodyne: Whether to measure both quadratures of each L. The currents are then complex:
            J dt = √η ⟨L⟩ dt + dZ, where |dZ|² is dt on average.
        substeps: An even number of equal steps from each save time to the next.
        tol: The `error` above which the result is not `ok`. The default is 0.05.
        save_states: Whether to keep every trajectory's density matrix at every time.
        max_steps: The most steps of the solver within any one of the `substeps`.

    The other arguments are those of `mcsolve`.

    Returns:
        A `DiffusiveTrajectories`, with `(len(times),)` means in `expect`, `(ntraj, n, n)` `final`
            states and `(ntraj, steps, len(measured))` `records`.

    Examples:
        >>> Z, options = qd.sigmaz(), {"key": jax.random.key(0), "ntraj": 100, "efficiency": 0.25}
        >>> result = qd.smesolve(0 * Z, [1, 0], [0, 10], measured=[Z], **options)
        >>> print(result.records.shape, abs(result.records.mean() - 1) < 0.15)  # 2√η ⟨Z⟩
        (100, 10, 1) True
    """
    H = as_hermitian(as_time_operator(H, "H"), "smesolve")
    options = as_options(times, _DEFAULT_TOL if tol is None else tol, None, save_states, max_steps)
    unseen, named = as_jumps(jumps, rates, H), as_observables(observables, H)
    require_room(H, replace(options, save_states=False), matrices=2)
    detection = Detection(H, unseen, measured, efficiency, heterodyne, Form(is_matrix=True))
    sizes = ntraj, substeps, chunk_size, devices
    return _solve(detection, matrix_start(rho0, H), named, key, options, *sizes)


@public_solver(needs_hermitian=True)
def ssesolve(
    H: Any,
    psi0: Any,
    times: Any,
    *,
    measured: Sequence[Any],
    key: Array,
    ntraj: int,
    heterodyne: bool = False,
    observables: Mapping[Any, Any] | None = None,
    substeps: int = 10,
    tol: Any = None,
    save_states: bool = False,
    max_steps: int = MAX_STEPS,
    chunk_size: int | None = None,
    devices: Any = None,
) -> DiffusiveTrajectories:
    """Random kets conditioned on currents, where every channel is measured and nothing is missed.

    They are the pure states that `smesolve` gives with the same arguments, for the cost of kets.

    For homodyne currents, with x = ⟨L + L†⟩/2 and in Itô's sense,

        dψ = -iHψ dt - Σ (L†L - 2xL + x²)ψ dt/2 + Σ (L - x)ψ dW.

    Returns:
        A `DiffusiveTrajectories` as from `smesolve`, with `(ntraj, n)` `final` kets.

    Examples:
        >>> Z, options = qd.sigmaz(), {"key": jax.random.key(0), "ntraj": 4, "substeps": 400}
        >>> options["observables"] = {"z": Z}
        >>> result = qd.ssesolve(0 * Z, [1, 1], [0, 8], measured=[Z], **options)
        >>> print(abs(result.samples["z"][:, -1]).round(3))
        [1. 1. 1. 1.]
    """
    H = as_hermitian(as_time_operator(H, "H"), "ssesolve")
    options = as_options(times, _DEFAULT_TOL if tol is None else tol, None, save_states, max_steps)
    detection = Detection(H, (), measured, 1.0, heterodyne, Form(is_matrix=False))
    sizes = ntraj, substeps, chunk_size, devices
    return _solve(
        detection, ket_start(psi0, H), as_observables(observables, H), key, options, *sizes
    )


def _solve(
    detection: Detection,
    starts: Starts,
    observables: Observables,
    key: Array,
    options: Options,
    ntraj: int,
    substeps: int,
    chunk_size: int | None,
    devices: object,
) -> DiffusiveTrajectories:
    if (substeps := as_integer(substeps, "substeps", least=2)) % 2:
        raise ValueError(f"`substeps` must be even, to compare with double steps, got {substeps}")
    n, inputs = detection.model.size, (detection, starts, observables, seed_of(as_key(key)))
    numbers = n**2 if detection.form.is_matrix else 2 * n
    plain = not is_traced((inputs, options)) and not is_staging()
    chosen = plain_devices(devices) if plain else traced_devices(devices)
    is_a_cpu = (chosen[0] if chosen else default_device()).platform == "cpu"
    largest = max((_NUMBERS_ON_A_CPU if is_a_cpu else _NUMBERS_ELSEWHERE) // numbers, 1)
    bins = Bins(*as_counts(ntraj, chunk_size, largest, len(chosen or [None])), substeps, chosen)
    each = 3 * numbers + 2 * substeps * len(options.times) * detection.current_count
    require_memory(
        {
            f"{bins.chunk_size} pairs of states of {n} levels at once": 24
            * numbers
            * bins.chunk_size,
            "the trajectories' final states and records. Lower `ntraj`": bins.ntraj * each,
        }
        | options.saved_numbers(2 * numbers * bins.ntraj)
    )
    diffused = _SOLVER.natively(*inputs, bins, options, shared=traced_devices(devices) is not None)
    is_shared_out = diffused is None and plain and chosen
    if is_shared_out:
        inputs, options = unfixed((inputs, options))
    summary = _summary if diffused is None else _native_summary
    diffused = diffused or _on_xla(*inputs, bins, options)
    outcome = run_compiled(summarised, summary, diffused, *inputs[:3], bins, options)
    return unfixed(outcome) if is_shared_out and chosen and are_local(chosen) else outcome


def _edges(times: Numbers, substeps: int) -> Numbers:
    xp, fractions = namespace(times), (np.arange(substeps) / substeps).astype(times.dtype)
    return xp.append(times[:-1, None] + xp.diff(times)[:, None] * fractions[None], times[-1])


def _distance(form: Form, a: Array, b: Array) -> Array:
    """In the Frobenius norm. For kets it is that of their projectors, which know no phase."""
    if form.is_matrix:
        return jnp.linalg.norm((a - b).ravel())
    a, b = planes.to_complex(a), planes.to_complex(b)
    return 2**0.5 * jnp.linalg.norm((b - (a.conj() * b).sum() * a).ravel())


@compiled
def _on_xla(
    detection: Detection,
    starts: Starts,
    observables: Observables,
    seed: Array,
    bins: Bins,
    options: Options,
) -> Diffused:
    times, count, currents = options.times, bins.substeps, detection.current_count
    initial, status, watch = detection.begin(starts, observables, options)
    edges = _edges(times, count)
    stepping = replace(options, tol=jnp.asarray(default_tol(), times.dtype))

    def advance(
        walker: _Walker, begin: Array, end: Array, noise: Array
    ) -> tuple[_Walker, Array, Report]:
        """`noise` is the increment of W, over the root of the step."""
        y, last = walker
        length = jnp.where(end > begin, end - begin, 1)
        means, present = detection.means_in_bin(y, begin, length, last)
        drawn = jnp.where(end > begin, means + noise / jnp.sqrt(length), 0)
        substep = replace(stepping, times=jnp.stack([begin, end]))
        y, _, report = detection.step(y, drawn, substep, watch)
        last = jax.tree.map(functools.partial(jnp.where, end > begin), present, last)
        return (y, last), drawn, report

    # `both` are the trajectory and its twin, which has the same noise and steps twice as long.
    def step(both: _Walker, plan: tuple[Array, ...]) -> tuple[_Walker, Numbers]:
        both, drawn, reports = jax.vmap(advance)(both, *plan)
        readings = None if reports.readings is None else reports.readings[0]
        # A step reports only failures, and among those the largest code is the worst.
        return both, ((drawn[0], readings), reports.status.max())

    @jax.checkpoint
    def interval(key: Array, both: _Walker, piece: tuple[Array, ...]) -> tuple[_Walker, Numbers]:
        begins, ends, number = piece
        numbers = number * (count * currents) + np.arange(count * currents, dtype=np.int32)
        noise = normal(key, numbers).reshape(count, currents)
        # The twin takes a double step, and then an empty one.
        coarse = (begins[::2], ends[1::2]), (ends[1::2],) * 2
        coarse_times = (jnp.stack(pair, 1).ravel() for pair in zip(*coarse, strict=True))
        coarse_noise = jnp.repeat((noise[::2] + noise[1::2]) * 0.5**0.5, 2, axis=0)
        pairs = zip((begins, ends, noise), (*coarse_times, coarse_noise), strict=True)
        both, (noted, statuses) = lax.scan(step, both, tuple(jnp.stack(p, 1) for p in pairs))
        states, _ = both
        distance = _distance(detection.form, *lax.stop_gradient(states))
        saved = detection.observe(states[0], observables, options)
        return both, (saved, noted, statuses.max(), distance)

    def trajectory(key: Array) -> Numbers:
        numbers = np.arange(len(times) - 1, dtype=np.int32)
        pieces = (edges[:-1].reshape(-1, count), edges[1:].reshape(-1, count), numbers)
        no_bins = PastBin(jnp.zeros(2, times.dtype), jnp.zeros((2, currents), times.dtype))
        (finals, _), (saved, (drawn, readings), statuses, distances) = lax.scan(
            functools.partial(interval, key), (jnp.stack([initial] * 2), no_bins), pieces
        )
        worst = worse(status, statuses.max(initial=0))
        values = detection.observed(initial, saved, finals[0], observables, options, worst)
        readings = readings.reshape(len(edges) - 1, -1) if watch and len(numbers) else None
        return Diffused(*values, worst, drawn.reshape(-1, currents), distances, readings)

    keys = chunked_keys(seed, bins.ntraj, bins.chunk_size)
    outputs = map_over(functools.partial(lax.map, jax.vmap(trajectory)), keys, bins.devices)
    singles = unchunked(outputs, bins.ntraj)
    measured = tuple(x[..., 0].T for x in singles.measured)
    status, distances = singles.status.max(), singles.distances[:COMPARED]
    return singles._replace(measured=measured, status=status, distances=distances)


_SOLVER = TrajectorySolver(state_diffusion, finish_diffusion, _on_xla)


def _summary(
    diffused: Diffused,
    detection: Detection,
    starts: Starts,
    observables: Observables,
    bins: Bins,
    options: Options,
    engine: Engine = "xla",
) -> DiffusiveTrajectories:
    states, final, measured, status, currents, distances, readings = diffused
    times, operators = options.times, (detection.hamiltonian, detection.jumps)
    samples = {name: x.T for name, x in observables.combine(measured, times).items()}
    means = {name: x.mean(0) for name, x in samples.items()}
    errors = {name: standard_error(x) for name, x in samples.items()}
    xp = namespace(final)
    detected = [jump.operator for jump in detection.jumps[-detection.detector_count :]]
    lengths = xp.diff(times).max(initial=0) / bins.substeps, times[-1] - times[0]
    frozen = error_of_frozen_steps(
        detection.hamiltonian, detected, probes_of(starts.states, final), *lengths
    )
    error = distances.mean(0).max(initial=0)
    error = xp.maximum(error, frozen.astype(error.dtype))
    status, seen = status_of_run(status, error, options.tol), None
    if readings is not None and (watch := watch_during(times, *operators)):
        summed = readings.sum(1).mean(0)
        seen = watch.seen(namespace(summed).where(watch.adds_up, summed, mean_readings(readings)))
        status = seen.judged(status)
    status = marked(with_checked_frames(status, operators, times, starts, [final, states]))
    values = times, means, errors, samples, states, final, error, status, options.tol
    records = detection.as_records(currents), _edges(times, bins.substeps)
    method = type(general_method(detection.model.signals)).__name__
    return DiffusiveTrajectories(
        *values, *records, _seen=seen, _method=method, _engine=engine, _dims=detection.model.dims
    )


_native_summary = functools.partial(_summary, engine="native")
