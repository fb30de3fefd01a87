"""`heomsolve`: the motion of a system with baths, with no Born or Markov approximation."""

import dataclasses
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike

from ..._arrays import (
    Numbers,
    all_finite,
    all_true,
    as_flag,
    is_traced,
    namespace,
    numpy_rules,
    without_derivatives,
)
from ..._pytree import Pytree
from ...baths.couplings import CouplingsLike, as_couplings
from ...baths.expansion import on_host
from ...devices.resources import require_memory
from ...engines.xla.problem import Report, replace
from ...equations.densities import Start, as_start, require_room
from ...equations.native_densities import trace_drift
from ...errors import Status, has_failed, worse
from ...operators.constant import OperatorLike, asoperator
from ...operators.driven import TimeOperator, TimeOperatorLike, as_time_operator
from ...operators.inputs import NumbersLike
from ...operators.jumps import Rates, as_jumps
from ...signals import Signal
from ...signals.signs import is_never_negative
from ...solvers.arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_hermitian,
    as_observables,
    as_options,
    terms_status,
    worst_failed,
)
from ...solvers.calling import run_compiled
from ...solvers.dispatch import summarised
from ...solvers.foreign import public_solver
from ...solvers.marks import marked, tied
from ...solvers.result import Result, new_result
from ...solvers.truncation import Watch
from . import looks, outcomes
from .equation import System, Truncation
from .levels import Levels
from .motion import Run, evolve
from .outcomes import Auxiliaries, Exponents, Model
from .scales import scales_in
from .search import Choice, Finding, Limits, checked, default_choice, search

# The share of `tol` for the steps. It is small, since the hierarchy may amplify their errors.
_SHARE_OF_STEPS = 0.03
_SHARE_OF_INTERPOLATION = 0.1
# By default a search stops at a stack of this many elements.
_MOST_ELEMENTS = 4_000_000
# A stand-in for a traced model aims for this share of `tol`, so that the model meets `tol` too.
_SHARE_OF_A_PILOT = 0.1


class HierarchyResult(Result):
    """What `heomsolve` returns. Its `error` is that of the steps and of both truncations.

    `stats` adds the `"depth"`, the `"exponents"` of each bath, the number of `"auxiliaries"`, and
    the parts `"depth_error"` and `"bath_error"` of the error.

    Attributes:
        auxiliaries: The auxiliary operators, or None without `save_auxiliaries`.
    """

    auxiliaries: Auxiliaries | None = eqx.field(default=None, kw_only=True)
    _was_searched: bool = eqx.field(static=True, default=False, kw_only=True)

    @property
    def _cure(self) -> str:
        return outcomes.cure(self._numbers, self.error, self._was_searched) or super()._cure

    def _failure(self, status: Status, where: str) -> Exception:
        return outcomes.hierarchy_failure(status, where)


@public_solver(needs_hermitian=True)
def heomsolve(
    H: TimeOperatorLike,
    rho0: OperatorLike,
    times: NumbersLike,
    couplings: CouplingsLike,
    *,
    jumps: Sequence[TimeOperatorLike] = (),
    rates: Rates | None = None,
    observables: Mapping[str, TimeOperatorLike] | None = None,
    tol: ArrayLike | None = None,
    depth: int | None = None,
    exponents: Exponents = None,
    save_states: bool = True,
    save_auxiliaries: bool = False,
    max_auxiliaries: int | None = None,
    max_steps: int = MAX_STEPS,
) -> HierarchyResult:
    """Evolve a system under H + Σ A ⊗ B, by the hierarchical equations of motion.

    Each bath starts in equilibrium, uncorrelated with the system. No counter-term is added to H.

    With a bath's C(t) = Σ (a_k + i b_k) exp(−ν_k t), A× = [A, ·] and A° = {A, ·}, ρ is ρ_0 in

        dρ_n/dt = (𝓛 − Σ n_k ν_k) ρ_n − i Σ A× ρ_{n+k} − i Σ n_k (a_k A× + i b_k A°) ρ_{n−k}.

    Here 𝓛 is the Liouvillian of `H` and the `jumps`, and n ± k has one quantum more or less in n_k.

    Args:
        H: A Hermitian operator, or a sum of signal × operator.
        rho0: The state at `times[0]`: a ket, a density matrix, or any other square matrix.
        times: The times to save at, sorted.
        couplings: Pairs `(A, bath)` of a Hermitian operator, constant or not, and its own bath.
        jumps: Lindblad operators that act beside the baths, as in `mesolve`.
        rates: Those of the jumps.
        observables: Operators by name, whose tr(Aρ) go in `result.expect`.
        tol: The largest Frobenius error of ρ over all `times`, relative to its initial norm. The
            default is 1e-4, and 1e-3 in single precision.
        depth: The most quanta in an auxiliary operator. By default it follows from `tol`. Under
            `jit` or `vmap` it follows from what is concrete, and `error` tells whether it sufficed.
        exponents: The number of exponentials for every bath, or a list with one for each. By
            default it follows from `tol` too.
        save_states: Whether to keep ρ at every time.
        save_auxiliaries: Whether to keep the auxiliary operators at every time.
        max_auxiliaries: The number of those at which the search for `depth` gives up. The default
            is 200,000, or as many as have four million elements.
        max_steps: The most steps in one run.

    Returns:
        A `HierarchyResult`, with `(len(times), n, n)` `states` and `(len(times),)` values in
            `expect`.

    Examples:
        >>> bath = qd.baths.DrudeLorentz(0.025, 0.05, 1 / 0.95)
        >>> plus = [2**-0.5, 2**-0.5]
        >>> result = qd.heomsolve(0 * qd.sigmaz(), plus, [0, 5], [(qd.sigmaz(), bath)])
        >>> print(f"{abs(result.final[0, 1]):.3f}", result.ok)
        0.044 True
    """
    H = as_hermitian(as_time_operator(H, "H"), "heomsolve")
    model = Model(H, as_jumps(jumps, rates, H), as_couplings(couplings, H))
    model.require_checkable()
    save_auxiliaries = as_flag(save_auxiliaries, "save_auxiliaries")
    tol, planned_tol = outcomes.as_hierarchy_tol(tol)
    options = as_options(times, tol, None, save_states, max_steps)
    require_room(H, replace(options, save_states=True))
    start, named = as_start(rho0, H), as_observables(observables, H)
    options = replace(options, initial_rounding=start.rounding)
    limits = outcomes.as_limits(H.shape[0], depth, max_auxiliaries, _MOST_ELEMENTS)
    counts = outcomes.as_exponents(exponents, model.couplings)
    settings = planned_tol, counts, limits, save_auxiliaries
    return run_compiled(_solve, model, start, named, options, *settings)


@numpy_rules()
def _solve(
    model: Model,
    start: Start,
    observables: Observables,
    options: Options,
    tol: float,
    exponents: list[int | None],
    limits: Limits,
    save_auxiliaries: bool,
) -> HierarchyResult:
    of_steps = namespace(options.tol).asarray(options.tol * _SHARE_OF_STEPS)
    each_run = replace(
        options, times=looks.more_looks(options.times), tol=of_steps, save_states=False
    )
    status = outcomes.unless_refused(_status(model, start, observables, each_run))
    duration = options.times[-1] - options.times[0]
    duration = namespace(duration).where(duration > 0, duration, 1.0)
    scales = scales_in(model.H, model.jumps, model.couplings, duration)
    levels = Levels(scales, tol, exponents, first_tier=save_auxiliaries)
    system = System.of(model.H, model.jumps, model.couplings)
    motion = _Motion(system, start.matrix(), each_run, save_auxiliaries)

    is_concrete = not is_traced(on_host((model, start, each_run)))
    if is_concrete:
        may_interpolate = model.is_constant and not (save_auxiliaries or is_traced(each_run))
        finding = _searched(motion, levels, limits, may_interpolate)
    else:
        choice = _from_a_pilot(model, start, each_run, levels, limits)
        finding = checked(levels, choice or default_choice(levels, limits), limits, motion.run)

    was_searched = is_concrete and limits.depth is None and all(x is None for x in exponents)
    labels, watch = outcomes.Labels(model.dims, was_searched), model.watch(duration)
    found = outcomes.found_in(finding)
    result = summarised(_summary, found, start, observables, options, watch, status, labels)
    return tied(result, result.status) if is_traced(result) else result


class _Motion(Pytree):
    """What all the runs of one solve share."""

    system: System
    rho0: Numbers
    options: Options
    save_auxiliaries: bool = eqx.field(static=True)

    def run(self, truncation: Truncation, is_kept: bool = False) -> Run:
        """Only the run that is kept has derivatives, and auxiliary operators if they are wanted."""
        own, saves = (self if is_kept else on_host(self)), is_kept and self.save_auxiliaries
        if saves:
            numbers = 6 * len(own.options.times) * len(truncation.hierarchy) * own.rho0.size
            require_memory({"the auxiliary operators at all `times`. Save at fewer": numbers})
        return evolve(own.system, truncation, own.rho0, replace(own.options, save_states=saves))


def _searched(motion: _Motion, levels: Levels, limits: Limits, may_interpolate: bool) -> Finding:
    """The search runs at once, on concrete values. Its choice is run again if more is wanted."""
    options, frequency = on_host(motion.options), levels.scales.window.frequency
    degrees = looks.degrees_to_try(options.times, frequency) if may_interpolate else []
    tries = [replace(motion, options=looks.at_chebyshev_points(options, own)) for own in degrees]
    first = tries[0] if tries else replace(motion, options=looks.fewer_looks(options))
    with jax.ensure_compile_time_eval():
        finding = search(levels, limits, first.run)
    if has_failed(finding.run.status):
        states = np.full((len(options.times), *motion.rho0.shape), np.nan + 0j)
        return finding._replace(run=replace(finding.run, states=states))
    kept = levels.differentiable(finding.choice.level, finding.truncation)
    is_repeated = is_traced((motion, kept)) or motion.save_auxiliaries

    for own in tries:
        with jax.ensure_compile_time_eval():
            run = finding.run if own is first else own.run(finding.truncation)
        if (error := looks.interpolation_error(run)) <= _SHARE_OF_INTERPOLATION * levels.tol:
            run = own.run(kept, True) if is_repeated else run
            return finding._replace(
                truncation=kept, run=looks.interpolated(run, options.times, error)
            )
    if is_repeated or len(first.options.times) < len(options.times):
        return finding._replace(truncation=kept, run=motion.run(kept, True))
    return finding


def _status(model: Model, start: Start, observables: Observables, options: Options) -> Numbers:
    """What is wrong with the inputs. A rate that is a signal is seen only at the times."""
    model, start, observables, options = on_host((model, start, observables, options))
    times = options.times
    doubtful = [r for _, r in model.jumps if isinstance(r, Signal) and not is_never_negative(r)]
    checks = {
        Status.BAD_TIMES: all_finite(times) & (times[1:] >= times[:-1]).all(),
        Status.BAD_STATE: all_finite(start.array),
        Status.BAD_RATE: all_true((rate(times) >= 0).all() for rate in doubtful),
        Status.NOT_HERMITIAN: start.is_as_trusted(observables, options.tol),
    }
    of_model = model.status(options.tol)
    return worse(worse(of_model, terms_status((), observables.terms)), worst_failed(checks))


def _from_a_pilot(
    model: Model, start: Start, options: Options, levels: Levels, limits: Limits
) -> Choice | None:
    """What a search finds for a stand-in of a traced model, if the couplings are concrete.

    The stand-in has the concrete terms. A hopping between neighbouring levels replaces the others.
    """
    model, start, options = on_host(
        (model, start, replace(options, tol=np.asarray(levels.tol * _SHARE_OF_STEPS)))
    )
    if is_traced((model.couplings, options)) or not levels.are_concrete:
        return None
    n, frequency = model.H.shape[0], levels.scales.window.frequency
    hopping = np.diag(np.full(n - 1, np.exp(1j) * frequency / 8), 1)
    H = as_time_operator(asoperator(hopping + hopping.conj().T), "H") * is_traced(model.H)
    for term in model.H._terms:
        H = H if is_traced(term) else H + TimeOperator((term,))
    jumps = [jump for jump in model.jumps if not is_traced(jump)]
    ket = np.exp(1j * np.arange(n)) * (np.arange(n) < 2) / 2**0.5
    rho0 = (Start(ket, True) if is_traced(start) else start).matrix()
    few = looks.fewer_looks(options)
    with jax.ensure_compile_time_eval():
        system, tighter = System.of(H, jumps, model.couplings), levels.aiming(_SHARE_OF_A_PILOT)
        return search(tighter, limits, lambda own: evolve(system, own, rho0, few)).choice


@numpy_rules()
def _summary(
    found: outcomes.Found,
    start: Start,
    observables: Observables,
    options: Options,
    watch: Watch | None,
    status: Numbers,
    labels: outcomes.Labels,
) -> HierarchyResult:
    (run, truncation, stats), xp = found, namespace(found)
    error, status, seen, mask = outcomes.judged_run(found, options.tol, watch, status)
    saved = slice(None, None, looks.parts_of_an_interval(len(options.times)))
    states = run.states[saved] * mask
    if start.hermitian:
        states = (states + states.swapaxes(1, 2).conj()) / 2
    flat = states.reshape(len(states), -1)
    traces = [flat @ a._kernel.dense().join().T.ravel() for _, a in observables.terms]
    expect = _combined(observables, traces, start, options.times)

    drift = trace_drift(without_derivatives(xp.trace(states, axis1=1, axis2=2))[:, None])
    readings = None if seen is None else seen.readings
    report = Report(error, marked(status), run.counts["steps"], run.counts["rejected"], readings)
    values = states if options.save_states else None, states[-1], expect
    result = new_result(
        options, *values, report, labels.dims, stats | drift, "density", watch, run.method
    )
    fields = {own.name: getattr(result, own.name) for own in dataclasses.fields(result)}
    fields |= {"_engine": run.engine, "_was_searched": labels.was_searched}
    if run.stack is not None:
        fields["auxiliaries"] = outcomes.auxiliaries(run.stack[saved] * mask, truncation)
    return HierarchyResult(**fields)


def _combined(
    observables: Observables, traces: list[Numbers], start: Start, times: Numbers
) -> dict[str, Numbers]:
    """Each observable's values, from the traces with each of its terms."""
    each, expect = iter(traces), {}
    for name, A in zip(observables.names, observables.operators, strict=True):
        values = sum(next(each) * (1 if s is None else s(times)) for s, _ in A._terms)
        expect[name] = values.real if start.gives_real(A) else values
    return expect
