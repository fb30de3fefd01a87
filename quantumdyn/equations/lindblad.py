"""The Lindblad master equation."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..devices.meshes import unfixed
from ..engines.xla.primitive import solve
from ..engines.xla.problem import Report, Values, replace
from ..errors import Status, worse
from ..linalg import planes, shards
from ..linalg.split import Split
from ..methods import Method
from ..operators.explicit import Sparse
from ..operators.kernel import Entries
from ..operators.superoperator import plane_shape, unpack
from ..solvers.arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_observables,
    as_options,
    worst_failed,
)
from ..solvers.calling import compiled, noted, run_compiled
from ..solvers.choice import general_method
from ..solvers.dispatch import Solver
from ..solvers.foreign import public_solver
from ..solvers.placing import as_sharding
from ..solvers.prepare import prepare
from ..solvers.result import Result, new_result
from ..solvers.truncation import watch_during
from ..watch.readings import Watch
from .backward import forward_model, with_direction
from .densities import Start, Trace, as_start, joined, require_room, traces_of
from .dissipation import Model
from .general import GeneralModel, solve_general
from .generators import as_generator, as_model, space_of
from .native_densities import (
    finish_channel,
    finish_density,
    state_channel,
    state_density,
    trace_drift,
)
from .periodic.motions import Densities
from .periodic.runs import evolve


@public_solver()
def mesolve(
    H: Any,
    rho0: Any,
    times: Any,
    jumps: Sequence[Any] = (),
    *,
    rates: Any = None,
    negative_rates: bool = False,
    period: ArrayLike | None = None,
    observables: Mapping[Any, Any] | None = None,
    tol: Any = None,
    method: Method | None = None,
    save_states: bool = True,
    max_steps: int = MAX_STEPS,
    devices: Any = None,
) -> Result:
    """Evolve dρ/dt = -i(Hρ - ρH†) + Σ rate · (LρL† - L†Lρ/2 - ρL†L/2).

    Args:
        H: An operator, a matrix, or a sum of signal × operator. Or a `Superoperator` S, or one
            of QuTiP's, for dρ/dt = Sρ plus the jumps' terms. With jumps it may be None.
        rho0: The state at `times[0]`: a ket, a density matrix, or any other square matrix.
        times: The times to save at, sorted. Without `jumps` they may fall, for the motion backward.
        jumps: The operators L, constant or not. A superoperator among them is added as it is.
        rates: For each jump a number or a real signal, at least 0. The default is 1.
        negative_rates: Whether rates may be below 0, as in a time-local non-Markovian equation.
            `error` then follows any gain, and ρ need not stay positive.
        observables: Operators by name, whose tr(Aρ) go in `result.expect`.
        tol: The largest Frobenius error of ρ over all `times`, relative to its initial norm.
        devices: Those to split the rows of ρ over. Their number must divide the levels.

    The other options are those of `sesolve`. `result.stats["trace_drift"]` is the largest change
    of the trace.

    Returns:
        A `Result`, with `(len(times), n, n)` `states` and `(len(times),)` values in `expect`.

    Examples:
        >>> a, n, excited = qd.destroy(2), qd.number(2), qd.basis(2, 1)
        >>> result = qd.mesolve(None, excited, [0, 1], [a], rates=[2.0], observables={"n": n})
        >>> print(f"{result.expect['n'][-1]:.4f}", result.ok)
        0.1353 True
    """
    generator = as_generator(H, jumps, rates, negative_rates=negative_rates)
    H = space_of(generator)
    options = as_options(times, tol, method, save_states, max_steps)
    options = replace(options, sharding=as_sharding(devices, H.shape[0], matrix=True))
    named = as_observables(observables, H)
    require_room(H, options)
    model = as_model(generator, negative_rates=negative_rates)
    if options.sharding is not None and isinstance(model, GeneralModel):
        raise ValueError("`devices` can split ρ only under a Lindblad form. Leave `devices` out")
    start = as_start(rho0, H, sharding=options.sharding)
    options = replace(options, initial_rounding=start.rounding)
    if options.sharding is not None:
        model, named, options = unfixed((model, named, options))
    if isinstance(model, Model) and not model.jumps:
        options = with_direction(options, H, period)
    motion = Densities(densities_of, model, start)
    return noted(run_compiled(evolve, motion, named, options, period), H)


def densities_of(
    model: Model | GeneralModel, start: Start | None, observables: Observables, options: Options
) -> Result:
    """`mesolve` on converted arguments, with no warning. Without a `start`, it gives channels."""
    if isinstance(model, GeneralModel):
        return solve_general(model, start, observables, options)
    if start is None:
        return solve_channel(model, options)
    return solve_density(model, start, observables, options)


def _for_xla(model: Model, *others: Any) -> tuple[Any, ...]:
    return model, *others[:-1], others[-1].or_method(general_method(model.signals))


def _evolve(
    model: Model,
    initial: Array,
    observables: Observables,
    options: Options,
    status: Array,
    watch: Watch | None,
) -> tuple[Values, Report, Array]:
    """The values, with states as `(n², k)`, the report, and the columns' traces at each time."""
    n = model.size
    diagonal = Entries(np.arange(n), np.arange(n), Split(jnp.ones(n, initial.dtype)))
    moving, forth = forward_model(model, options)
    equation = moving.master_equation(worse(status, model.status(observables.terms)))
    initial = initial.reshape(*plane_shape(n), -1)
    measured = [*traces_of(observables), Trace(Sparse.of(n, diagonal), True, is_check=True)]
    problem = prepare(equation, initial, measured, forth, watch)
    values, report = solve(problem.with_input_error(options.initial_rounding))
    status = model.with_checked_envelopes(
        report.status, options.rising_times, [initial, *values[:2]]
    )
    report = report._replace(status=status)
    final, states = jax.tree.map(lambda y: y.reshape(*y.shape[:-3], n**2, -1), values[:2])
    return Values(final, states, values.expect[:-1]), report, values.expect[-1]


@compiled
def _density_on_xla(
    model: Model, start: Start, observables: Observables, options: Options
) -> Result:
    with shards.scope(options.sharding):
        return _evolved_density(shards.whole(model), start, observables, options)


def _evolved_density(
    model: Model, start: Start, observables: Observables, options: Options
) -> Result:
    initial, growth = start.columns(), start.growth()
    status = worst_failed({Status.NOT_HERMITIAN: start.is_as_trusted(observables, options.tol)})
    tighter = replace(options, tol=options.tol / growth)
    if watch := watch_during(options.rising_times, model.hamiltonian, model.jumps):
        watch = watch.for_states(initial.reshape(*plane_shape(model.size), -1), density=True)
    values, report, traces = _evolve(model, initial, observables, tighter, status, watch)

    def matrices(packed: Array) -> Array:
        return shards.split(unpack(joined(packed)), packed.ndim - 2)

    expect = start.joined_values(observables, observables.combine(values.expect, options.times))
    states = None if values.states is None else matrices(values.states)
    report = report._replace(error=report.error * growth)
    final, drift = matrices(values.final), trace_drift(joined(traces))
    return new_result(options, states, final, expect, report, model.dims, drift, "density", watch)


@compiled
def _channel_on_xla(model: Model, options: Options) -> Result:
    n = model.size
    identity = planes.identity(n**2, 1)[..., 0]
    if watch := watch_during(options.times, model.hamiltonian, model.jumps, grids=False):
        # Only the columns count that start as |i⟩⟨i|, in the lowest levels.
        columns = tuple(level * (n + 1) for level in watch.low_levels(n))
        watch = watch.for_states(identity, density=True, columns=columns)
    values, report, traces = _evolve(model, identity, Observables(), options, jnp.int32(0), watch)

    def column_stacked(packed: Array) -> Array:
        plain = packed.reshape(*packed.shape[:-2], n, n, n, n)
        after, before = plain.swapaxes(-4, -3), plain.swapaxes(-2, -1)
        channel = lax.complex(plain + after.swapaxes(-2, -1), after - before) / 2
        return channel.reshape(*packed.shape[:-2], n**2, n**2)

    states = None if values.states is None else column_stacked(values.states)
    final = column_stacked(values.final)
    stats = trace_drift(traces)
    return new_result(options, states, final, {}, report, model.dims, stats, "channel", watch)


solve_density = Solver(state_density, finish_density, _for_xla, _density_on_xla)
solve_channel = Solver(state_channel, finish_channel, _for_xla, _channel_on_xla)
