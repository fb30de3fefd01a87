"""The Lindblad equation, stated for the native engine."""

import numpy as np

from .._arrays import Numbers, namespace, without_derivatives
from ..engines.action import Action, sandwiched, scaled, whole_matrix
from ..engines.problem import Drive, Measurement, NotNative, Problem, Solution, Space, real_signals
from ..errors import Status, worse
from ..linalg.split import Split
from ..operators import structure
from ..operators.fourier import is_on_grid
from ..solvers.arguments import Observables, Options, worst_failed
from ..solvers.dispatch import (
    SHARE_OF_TOL,
    SHARE_WITH_GAIN,
    Solved,
    Stated,
    action,
    gauges_of,
    solved,
)
from ..solvers.result import Kind
from ..solvers.truncation import watch_during
from ..watch.readings import Watch
from .backward import forward_model
from .densities import Start, joined
from .dissipation import Model, Part


def _superoperator(part: Part, factor: np.complex128, levels: int) -> Action:
    """-i(Hρ - ρH†) + Σ sandwiches, with H times the `factor`."""
    turned = scaled(-1j * factor, action(part.hamiltonian))
    terms = sandwiched(turned, None, levels) + sandwiched(None, turned, levels)
    for weight, left, right in part.sandwiches:
        own = whole_matrix(left)
        terms += scaled(
            Split(weight), sandwiched(own, own if right is None else whole_matrix(right), levels)
        )
    return terms


def drives_of(model: Model) -> list[Drive]:
    steady = [] if model.steady is None else [model.steady]
    return [
        Drive(signal, _superoperator(part, factor, model.size), is_rate)
        for parts, is_rate in (([*steady, *model.driven], False), (model.dissipating, True))
        for part in parts
        for signal, factor in real_signals(part.signal)
    ]


def _stated(
    model: Model,
    initial: Numbers,
    observables: Observables,
    options: Options,
    status: Numbers,
    watch: Watch | None,
    column_weights: Numbers,
    kind: Kind,
) -> Stated:
    """`initial` holds packed matrices, with the columns last. Their traces are measured last."""
    n, contracts = model.size, model.contracts
    measurements = [Measurement(action(a._kernel), a.hermitian) for _, a in observables.terms]
    own_status = model.status(observables.terms, finite=False)
    problem = Problem(
        space=Space(n, initial.shape[-1], is_matrix=True),
        drives=drives_of(model),
        contracts=contracts,
        initial=initial,
        times=options.times,
        tol=options.tol,
        share_of_tol=SHARE_OF_TOL if contracts else SHARE_WITH_GAIN,
        max_steps=options.max_steps,
        initial_error=options.initial_rounding,
        status=worse(status, own_status),
        measurements=[*measurements, Measurement(action(structure.identity(n)), True)],
        gauges=gauges_of(watch, lambda _: column_weights),
        save_states=options.save_states,
    )
    return Stated(problem, watch, "Taylor" if problem.varies else "Exponential", model.dims, kind)


def _watch(model: Model, observables: Observables, options: Options) -> Watch | None:
    if is_on_grid(model.hamiltonian, model.jumps, observables):
        raise NotNative("it lacks grids")
    return watch_during(options.times, model.hamiltonian, model.jumps)


def state_density(model: Model, start: Start, observables: Observables, options: Options) -> Stated:
    model, options = forward_model(model, options)
    watch, columns = _watch(model, observables, options), start.columns()[:, 0]
    weights = np.ones(1)
    if watch and start.array.ndim == 2:
        # Shares are of the trace, or of the norm if that is more. Two columns make one matrix.
        y, xp = without_derivatives(columns), namespace(columns)
        y = y / xp.maximum(xp.abs(y).max(), 1e-30)
        norms, traces = xp.sqrt((y * y).sum(0)), xp.abs(y[:: model.size + 1]).sum(0)
        weights = norms / xp.maximum(xp.maximum(norms, traces).max(), 1e-30)
    status = worst_failed({Status.NOT_HERMITIAN: start.is_as_trusted(observables, options.tol)})
    initial = columns.reshape(model.size, model.size, -1)
    return _stated(model, initial, observables, options, status, watch, weights, "density")


def trace_drift(traces: Numbers) -> dict[str, Numbers]:
    return {"trace_drift": without_derivatives(abs(traces - traces[:1]).max())}


def finish_density(
    solution: Solution, model: Model, start: Start, observables: Observables, options: Options
) -> Solved:
    *measured, traces = solution.measured
    expect = start.joined_values(observables, observables.combine(measured, options.times))
    return solved(solution, joined, expect, trace_drift(joined(traces)))


def state_channel(model: Model, options: Options) -> Stated:
    n, watch = model.size, _watch(model, Observables(), options)
    # Only the columns count that start as |i⟩⟨i|, in the lowest levels.
    counted = [level * (n + 1) for level in watch.low_levels(n)] if watch else []
    weights = np.isin(np.arange(n**2), counted).astype(float)
    initial = np.eye(n**2).reshape(n, n, -1)
    return _stated(model, initial, Observables(), options, np.int32(0), watch, weights, "channel")


def finish_channel(solution: Solution, model: Model, options: Options) -> Solved:
    n = model.size

    def column_stacked(images: Numbers) -> Numbers:
        # With E_kl for the matrix that packs to |k⟩⟨l|, that is ((1 - i) E_kl + (1 + i) E_lk) / 2.
        plain = images.reshape(*images.shape[:-1], n, n).swapaxes(-4, -3)
        channel = (0.5 - 0.5j) * plain.swapaxes(-2, -1) + (0.5 + 0.5j) * plain
        return channel.reshape(*images.shape[:-3], n**2, n**2)

    return solved(solution, column_stacked, {}, trace_drift(solution.measured[0]))
