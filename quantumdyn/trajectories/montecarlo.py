"""Jump trajectories, of kets and of density matrices."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from .._arrays import Numbers, as_integer, is_traced, namespace, without_derivatives
from .._precision import is_double
from .._staging import is_staging
from ..devices.meshes import traced_devices, unfixed
from ..devices.resources import require_memory
from ..engines.choice import Engine
from ..linalg.draws import as_key, seed_of
from ..methods import Taylor
from ..operators.driven import as_time_operator
from ..operators.jumps import as_jumps
from ..solvers.arguments import MAX_STEPS, as_hermitian, as_observables, as_options
from ..solvers.calling import run_compiled
from ..solvers.choice import general_method
from ..solvers.dispatch import TrajectorySolver, summarised
from ..solvers.foreign import public_solver
from ..solvers.marks import marked
from ..solvers.result import SINGLE_START
from ..solvers.truncation import judged, watch_during
from .conditioned import ket_start, matrix_start, with_checked_frames
from .counting import Counting, Counts, Jumped, Record
from .ensembles import Ensemble, standard_error
from .jump_chunks import Team, jump_on_xla
from .jump_derivatives import slopes
from .jump_replay import Inputs
from .jump_tallies import ensemble_readings
from .native import finish_jumps, state_jumps
from .rare_jumps import Channels, jump_stderr

_SOLVER = TrajectorySolver(state_jumps, finish_jumps, jump_on_xla)


class JumpTrajectories(Ensemble):
    """What `mcsolve` and `jsmesolve` return. Single trajectories come first, and times second.

    `stats` has the most `"steps"` that any one trajectory took, and the most that one `"rejected"`.

    Attributes:
        times: The save times.
        expect: Each observable's mean over the trajectories, by name.
        stderr: The standard errors of those means. They allow for jumps too rare to be drawn.
        samples: Each observable's `(ntraj, times)` values.
        states: The normalised `(ntraj, times, n)` kets or `(ntraj, times, n, n)` density matrices,
            or None without `save_states`.
        final: Each trajectory's state at the last time.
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
        """Which of `jumps`, or of `measured`, each was, and -1 after a trajectory's last."""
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


@public_solver(needs_hermitian=True)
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

    A ket moves under H - i Σ rate · L†L/2 and is kept normalised. It jumps to Lψ/‖Lψ‖ with the
    probability rate · ‖Lψ‖² dt.

    Args:
        H: A Hermitian operator, constant or not.
        psi0: The ket at `times[0]`, or a density matrix from which each trajectory draws its ket.
            It is normalised first.
        times: The times to save at, sorted.
        jumps: The operators L of `mesolve`, with their `rates`.
        key: A JAX random key. Trajectory i depends on it and on i alone.
        ntraj: The number of trajectories.
        tol: The error that a trajectory's steps may add up to, and the relative error in the
            probability of waiting for each jump. The default is 1e-4, or 1e-3 in single precision.
        save_states: Whether to keep every trajectory's ket at every time.
        max_jumps: How many jumps of each trajectory are recorded. More may happen.
        max_steps: The most steps for one trajectory. Each jump takes one.
        chunk_size: Trajectories that XLA evolves at once, which changes only time and memory.
        devices: Those that share the trajectories, as for `sweep`.

    Returns:
        A `JumpTrajectories`, with `(len(times),)` means in `expect` and their `stderr`, and
            `(ntraj, n)` `final` kets.

    Examples:
        >>> options = {"key": jax.random.key(0), "ntraj": 500, "observables": {"n": qd.number(2)}}
        >>> result = qd.mcsolve(None, qd.basis(2, 1), [0, 1], [qd.destroy(2)], **options)
        >>> print(abs(result.expect["n"][-1] - 0.368) < 4 * result.stderr["n"][-1])
        True
    """
    H = as_hermitian(as_time_operator(H, "H"), "mcsolve")
    options = as_options(
        times, _default_tol() if tol is None else tol, None, save_states, max_steps
    )
    named, counting = as_observables(observables, H), Counting.of_kets(H, as_jumps(jumps, rates, H))
    inputs = Inputs(counting, ket_start(psi0, H, mixed=True), named, options)
    return _solve(inputs, key, ntraj, max_jumps, chunk_size, devices)


@public_solver(needs_hermitian=True)
def jsmesolve(
    H: Any,
    rho0: Any,
    times: Any,
    jumps: Sequence[Any] = (),
    *,
    measured: Sequence[Any],
    key: Array,
    ntraj: int,
    efficiency: Any = 1.0,
    dark_counts: Any = 0.0,
    rates: Any = None,
    observables: Mapping[Any, Any] | None = None,
    tol: Any = None,
    save_states: bool = False,
    max_jumps: int = 256,
    max_steps: int = MAX_STEPS,
    chunk_size: int | None = None,
    devices: Any = None,
) -> JumpTrajectories:
    """Random density matrices conditioned on the clicks of imperfect detectors.

    The detector of L clicks at the rate η⟨L†L⟩ + θ, and ρ then becomes η LρL† + θρ, normalised. The
    mean follows `mesolve` with both `jumps` and `measured` as its jumps.

    Args:
        H: A Hermitian operator, constant or not.
        rho0: A ket or a density matrix. It is normalised first.
        times: The times to save at, sorted.
        jumps: The channels that nobody measures, with their `rates`.
        measured: The operators L whose jumps are counted, each with the root of its rate.
        efficiency: η, from 0 to 1: one for all, or one for each of `measured`.
        dark_counts: θ, the rate of false clicks: one for all, or one for each of `measured`.

    The other arguments are those of `mcsolve`.

    Returns:
        A `JumpTrajectories`, with `(len(times),)` means in `expect` and `(ntraj, n, n)` `final`
            states.

    Examples:
        >>> a, options = qd.destroy(2), {"key": jax.random.key(0), "ntraj": 500, "efficiency": 0.3}
        >>> result = qd.jsmesolve(0 * a, [0, 1], [0, 20], measured=[a], **options)
        >>> print(abs(result.jump_counts.mean() - 0.3) < 0.08, result.final.shape)
        True (500, 2, 2)
    """
    H = as_hermitian(as_time_operator(H, "H"), "jsmesolve")
    options = as_options(
        times, _default_tol() if tol is None else tol, None, save_states, max_steps
    )
    counting = Counting.of_detectors(
        H, as_jumps(jumps, rates, H), measured, efficiency, dark_counts
    )
    inputs = Inputs(counting, matrix_start(rho0, H), as_observables(observables, H), options)
    return _solve(inputs, key, ntraj, max_jumps, chunk_size, devices)


def _default_tol() -> float:
    return 1e-4 if is_double() else 1e-3


def _solve(
    inputs: Inputs, key: Array, ntraj: int, max_jumps: int, chunk_size: int | None, devices: object
) -> JumpTrajectories:
    # Trajectories are drawn without derivatives, which `slopes` then finds from their records.
    counting, starts, observables, options = without_derivatives(inputs)
    n, seed = counting.model.size, seed_of(as_key(key))
    plain = not is_traced((inputs, seed)) and not is_staging()
    numbers, final = (n**2, 2 * n**2) if counting.form.is_matrix else (2 * n, 2 * n)
    ntraj, team = Team.of(devices, numbers, plain).sized(ntraj, chunk_size, numbers)
    chunk_size = max(team.chunk_sizes)
    counts = Counts(ntraj, as_integer(max_jumps, "max_jumps"), chunk_size)
    per_time = 2 * len(observables.terms) * len(options.times)
    require_memory(
        {
            f"{chunk_size} states of {n} levels at once, with their series": 70
            * numbers
            * chunk_size,
            "the trajectories' values. Lower `ntraj`": ntraj * (2 * final + per_time),
            "the jump records. Lower `max_jumps` or `ntraj`": 2 * ntraj * counts.max_jumps,
        }
        | options.saved_numbers(final * ntraj)
    )
    arguments = counting, starts, observables, seed, counts, options
    jumped = _SOLVER.natively(*arguments, shared=traced_devices(devices) is not None)
    summary = _summary if jumped is None else _native_summary
    if jumped is None:
        if plain and (team.threads or team.together):
            arguments, inputs = unfixed((arguments, inputs))
        jumped = jump_on_xla(*arguments, team)
    return run_compiled(summarised, summary, jumped, inputs)


def _standard_errors(
    jumped: Jumped, samples: dict[object, Numbers], inputs: Inputs
) -> dict[object, Numbers]:
    _, starts, observables, options = inputs
    xp, channels, kicks = namespace(jumped), jumped.channels, jumped.kicks
    if channels is None or kicks is None:
        if starts.shares is None:
            return {name: standard_error(x) for name, x in samples.items()}
        none = xp.zeros((len(options.times), 0), jumped.error.dtype)
        channels, kicks = Channels(none, none), xp.zeros(len(jumped.measured), none.dtype)
    if starts.shares is not None:
        channels = channels.with_starts(jumped.record.starts, starts.shares)
    largest = iter(kicks)
    return {
        name: jump_stderr(
            samples[name], A, [next(largest) for _ in A._terms], options.times, channels
        )
        for name, A in zip(observables.names, observables.operators, strict=True)
    }


def _summary(jumped: Jumped, inputs: Inputs, engine: Engine = "xla") -> JumpTrajectories:
    counting, starts, observables, options = fixed = without_derivatives(inputs)
    times, record = options.times, jumped.record
    samples = {name: x.T for name, x in observables.combine(jumped.measured, times).items()}
    means = {name: x.mean(0) for name, x in samples.items()}
    errors = _standard_errors(jumped, samples, fixed)
    singles = (errors, samples, jumped.states, jumped.final, record.times)
    if is_traced(inputs):
        means, zero = slopes(inputs, record, means)
        singles = jax.tree.map(lambda x: x + zero.astype(x.dtype), singles)

    operators = counting.hamiltonian, counting.jumps
    watch = watch_during(times, *operators)
    seen = watch.seen(ensemble_readings(watch, *jumped.looks)) if watch and jumped.looks else None
    visited = [jumped.final, jumped.states]
    status = with_checked_frames(judged(jumped.status, seen), operators, times, starts, visited)
    outcome = jumped.error, marked(status), options.tol, record._replace(times=singles[-1])
    method = general_method(counting.model.signals) if engine == "native" else Taylor()
    fields = times, means, *singles[:-1], *outcome, starts.rounding
    return JumpTrajectories(
        *fields,
        _seen=seen,
        _step_counts=jumped.step_counts,
        _method=type(method).__name__,
        _engine=engine,
        _dims=counting.model.dims,
    )


_native_summary = functools.partial(_summary, engine="native")
