"""`heomsolve`: the motion of a system that is coupled to baths, with no Born or Markov approximation."""

import dataclasses
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike

from ..._arrays import Numbers, all_finite, all_true, is_traced, namespace, without_derivatives
from ..._pytree import Pytree
from ...baths.couplings import Coupling, CouplingsLike, as_couplings
from ...baths.expansion import on_host
from ...devices.resources import require_memory
from ...engines.xla.problem import Report, replace
from ...equations.densities import Start, as_start, require_room
from ...equations.native_densities import trace_drift
from ...errors import Status, failure, has_failed, in_sequence, worse
from ...operators.constant import OperatorLike, asoperator
from ...operators.driven import TimeOperator, TimeOperatorLike, as_time_operator
from ...operators.jumps import Jump, Rates, as_jumps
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
from ...solvers.calling import numpy_rules, run_compiled
from ...solvers.dispatch import summarised
from ...solvers.marks import marked, tied
from ...solvers.result import Result, new_result
from ...solvers.truncation import Watch, judged
from . import outcomes
from .equation import System, Truncation
from .levels import Levels
from .motion import Run, evolve
from .outcomes import Auxiliaries, Exponents
from .scales import scales_in
from .search import Choice, Finding, Limits, checked, default_choice, search

# Runs are compared at this many times at least, since they may agree at one by chance.
_FEWEST_LOOKS = 24
# The share of `tol` for the steps. It is small, since the hierarchy may amplify their errors.
_SHARE_OF_STEPS = 0.03
# By default a search stops at a stack of this many elements.
_MOST_ELEMENTS = 4_000_000
# A stand-in for a traced model must meet this share of `tol`, so that the model itself meets it too.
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


def heomsolve(
    H: TimeOperatorLike,
    rho0: OperatorLike,
    times: ArrayLike | Sequence[float],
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

    Args:
        H: A Hermitian operator, or a sum of signal × operator.
        rho0: The state at `times[0]`: a ket, a density matrix, or any other square matrix.
        times: The times to save at, sorted.
        couplings: Pairs `(A, bath)` of a Hermitian operator, constant or not, and a bath of its own.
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

    Examples:
        >>> bath = qd.baths.DrudeLorentz(0.025, 0.05, 1 / 0.95)
        >>> plus = np.ones(2) / np.sqrt(2)
        >>> result = qd.heomsolve(0 * qd.sigmaz(), plus, [0, 5], [(qd.sigmaz(), bath)])
        >>> print(f"{abs(result.final[0, 1]):.3f}", result.ok)
        0.044 True
    """
    H = as_hermitian(as_time_operator(H, "H"), "heomsolve")
    coupled, lindblad = as_couplings(couplings, H), as_jumps(jumps, rates, H)
    outcomes.require_checkable(H, lindblad, coupled)
    outcomes.require_flags(save_auxiliaries=save_auxiliaries)
    tol, planned_tol = outcomes.as_hierarchy_tol(tol)
    options = as_options(times, tol, None, save_states, max_steps)
    require_room(H, options)
    start, named = as_start(rho0, H), as_observables(observables, H)
    options = replace(options, initial_rounding=start.rounding)
    limits = outcomes.as_limits(H.shape[0], depth, max_auxiliaries, _MOST_ELEMENTS)
    counts = outcomes.as_exponents(exponents, coupled)
    model = _Model(H, lindblad, coupled, start)
    settings = planned_tol, counts, limits, bool(save_auxiliaries)
    return run_compiled(_solve, model, named, options, *settings)


class _Model(Pytree):
    H: TimeOperator
    jumps: tuple[Jump, ...]
    couplings: tuple[Coupling, ...]
    start: Start


@numpy_rules()
def _solve(
    model: _Model,
    observables: Observables,
    options: Options,
    tol: float,
    exponents: list[int | None],
    limits: Limits,
    save_auxiliaries: bool,
) -> HierarchyResult:
    looks = _with_more_looks(options)
    status = _status(model, observables, looks)
    if not is_traced(status) and has_failed(status):
        raise outcomes.hierarchy_failure(Status(int(status)), "")
    duration = options.times[-1] - options.times[0]
    duration = namespace(duration).where(duration > 0, duration, 1.0)
    scales = scales_in(model.H, model.jumps, model.couplings, duration)
    levels = Levels(scales, tol, exponents, first_tier=save_auxiliaries)
    system, rho0 = System.of(model.H, model.jumps, model.couplings), model.start.matrix()

    def solve(truncation: Truncation, is_kept: bool) -> Run:
        if not is_kept:
            fixed_system, fixed_start, fixed_looks = on_host((system, rho0, looks))
            return evolve(fixed_system, truncation, fixed_start, fixed_looks)
        if save_auxiliaries:
            numbers = 6 * len(looks.times) * len(truncation.hierarchy) * rho0.size
            require_memory({"the auxiliary operators at all `times`. Save at fewer": numbers})
        return evolve(system, truncation, rho0, replace(looks, save_states=save_auxiliaries))

    is_concrete = not is_traced(on_host((model, looks)))
    if is_concrete:
        with jax.ensure_compile_time_eval():
            finding = search(levels, limits, lambda truncation: solve(truncation, False))
        if is_traced((model, looks)) or save_auxiliaries:
            kept = levels.differentiable(finding.choice.level, finding.truncation)
            finding = finding._replace(truncation=kept, run=solve(kept, True))
    else:
        choice = _from_a_pilot(model, looks, levels, limits) or default_choice(levels, limits)
        finding = checked(levels, choice, limits, solve)

    watch = outcomes.watch_of(model.H, model.jumps, model.couplings, duration)
    was_searched = is_concrete and limits.depth is None and all(x is None for x in exponents)
    labels = _Labels(model.H._dims, was_searched)
    found = finding.run, finding.truncation, outcomes.stats_of(finding)
    if is_traced((found, status)):
        found = jax.tree.map(jax.numpy.asarray, found)
    result = summarised(_summary, found, model.start, observables, options, watch, status, labels)
    return tied(result, result.status) if is_traced(result) else result


def _with_more_looks(options: Options) -> Options:
    """The options of each run, in which every interval is divided evenly."""
    times, xp = options.times, namespace(options.times)
    parts = _parts_of_an_interval(len(times))
    inner = times[:-1, None] + xp.diff(times)[:, None] * (np.arange(parts) / parts)
    looks = xp.concatenate([inner.ravel(), times[-1:]])
    tol = namespace(options.tol).asarray(options.tol * _SHARE_OF_STEPS)
    return replace(options, times=looks, tol=tol, save_states=False)


def _parts_of_an_interval(times: int) -> int:
    return -(-_FEWEST_LOOKS // max(times - 1, 1))


def _status(model: _Model, observables: Observables, options: Options) -> Numbers:
    """What is wrong with the inputs. A rate that is a signal is seen only at the times."""
    model, observables, options = on_host((model, observables, options))
    times = options.times
    doubtful = [r for _, r in model.jumps if isinstance(r, Signal) and not is_never_negative(r)]
    checks = {
        Status.BAD_TIMES: all_finite(times) & (times[1:] >= times[:-1]).all(),
        Status.BAD_STATE: all_finite(model.start.array),
        Status.BAD_RATE: all_true((rate(times) >= 0).all() for rate in doubtful),
        Status.NOT_HERMITIAN: model.start.is_as_trusted(observables, options.tol),
    }
    of_model = outcomes.status_of_model(model.H, model.jumps, model.couplings)
    return worse(worse(of_model, terms_status((), observables.terms)), worst_failed(checks))


def _from_a_pilot(model: _Model, looks: Options, levels: Levels, limits: Limits) -> Choice | None:
    """What a search finds for a stand-in of a traced model, if the couplings are concrete.

    The stand-in has the concrete terms. A hopping between neighbouring levels replaces the others.
    """
    model, looks = on_host((model, replace(looks, tol=np.asarray(levels.tol * _SHARE_OF_STEPS))))
    if is_traced((model.couplings, looks)) or not levels.are_concrete:
        return None
    n, frequency = model.H.shape[0], levels.scales.window.frequency
    hopping = np.diag(np.full(n - 1, np.exp(1j) * frequency / 8), 1)
    H = as_time_operator(asoperator(hopping + hopping.conj().T), "H") * is_traced(model.H)
    for term in model.H._terms:
        H = H if is_traced(term) else H + TimeOperator((term,))
    jumps = [jump for jump in model.jumps if not is_traced(jump)]
    ket = np.exp(1j * np.arange(n)) * (np.arange(n) < 2) / 2**0.5
    rho0 = (Start(ket, True) if is_traced(model.start) else model.start).matrix()
    with jax.ensure_compile_time_eval():
        system, tighter = System.of(H, jumps, model.couplings), levels.aiming(_SHARE_OF_A_PILOT)
        return search(tighter, limits, lambda own: evolve(system, own, rho0, looks)).choice


class _Labels(Pytree):
    dims: tuple[int, ...] | None = eqx.field(static=True)
    was_searched: bool = eqx.field(static=True)


@numpy_rules()
def _summary(
    found: tuple[Run, Truncation, dict[str, Numbers]],
    start: Start,
    observables: Observables,
    options: Options,
    watch: Watch | None,
    status: Numbers,
    labels: _Labels,
) -> HierarchyResult:
    (run, truncation, stats), xp = found, namespace(found)
    error = without_derivatives(run.error + stats["depth_error"] + stats["bath_error"])
    status = in_sequence(status, outcomes.status_of_fits(truncation))
    status = in_sequence(status, xp.where(has_failed(run.status), run.status, 0))
    status = worse(status, worst_failed({Status.INACCURATE: error <= options.tol}))
    seen = outcomes.seen_in(watch, run.states)
    status = judged(status, seen)
    mask = xp.where(has_failed(status), np.nan, 1.0)

    saved = slice(None, None, _parts_of_an_interval(len(options.times)))
    states = run.states[saved] * mask
    if start.hermitian:
        states = (states + states.swapaxes(1, 2).conj()) / 2
    flat = states.reshape(len(states), -1)
    traces = [flat @ a._kernel.dense().join().T.ravel() for _, a in observables.terms]
    expect = _combined(observables, traces, start, options.times)

    drift = trace_drift(without_derivatives(xp.trace(states, axis1=1, axis2=2))[:, None])
    counts = run.counts["steps"], run.counts["rejected"], seen and seen.readings
    report = Report(error * mask, marked(status), *counts)
    kept = states if options.save_states else None
    names = labels.dims, stats | drift, "density", watch, run.method
    result = new_result(options, kept, states[-1], expect, report, *names)
    fields = {own.name: getattr(result, own.name) for own in dataclasses.fields(result)}
    auxiliaries = None
    if run.stack is not None:
        quanta = truncation.hierarchy.quanta.astype(np.int32)
        auxiliaries = Auxiliaries(run.stack[saved] * mask, quanta, truncation.expansions)
    extras = {"auxiliaries": auxiliaries, "_was_searched": labels.was_searched}
    return HierarchyResult(**fields | {"_engine": run.engine} | extras)


def _combined(
    observables: Observables, traces: list[Numbers], start: Start, times: Numbers
) -> dict[str, Numbers]:
    """Each observable's values, from the traces with each of its terms."""
    each, expect = iter(traces), {}
    for name, A in zip(observables.names, observables.operators, strict=True):
        values = sum(next(each) * (1 if s is None else s(times)) for s, _ in A._terms)
        expect[name] = values.real if start.gives_real(A) else values
    return expect
