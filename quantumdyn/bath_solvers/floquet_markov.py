"""The Floquet–Markov equation: Redfield's, under a periodic drive of any speed and strength.

    dρ/dt = -i[H(t), ρ] - Σ (AΛ(t)ρ - Λ(t)ρA + h.c.),   Λ(t) = ∫₀^∞ C(τ) U(t, t-τ) A U(t, t-τ)† dτ

without the Lamb shift. Λ(t) is periodic, and `sidebands.py` finds it from the Floquet modes.
The whole equation is solved in the lab's basis.

The secular one keeps the terms that stand still in the interaction picture, where it is then a
constant Lindblad equation. Those are the rates between modes, and also the terms that join two
transitions of the same frequency up to quanta of the drive. With them, the result does not depend
on the basis within a degenerate level.
"""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from .._arrays import (
    Numbers,
    all_finite,
    as_flag,
    as_integer,
    is_traced,
    namespace,
    numpy_rules,
    without_derivatives,
)
from .._precision import is_double
from .._staging import is_staging
from ..baths.couplings import Coupling, CouplingsLike
from ..engines.xla.problem import Report, replace
from ..equations.densities import Start, as_start, require_room
from ..equations.general import GeneralModel
from ..equations.lindblad import densities_of
from ..equations.periodic.motions import Densities, Kets
from ..equations.periodic.runs import as_period, evolve, status_of_period
from ..equations.schrodinger import kets_of
from ..errors import AccuracyWarning, BadValueError, Status
from ..linalg.either import matmul, norm
from ..methods import Method
from ..operators.constant import OperatorLike
from ..operators.driven import TimeOperator, TimeOperatorLike
from ..operators.liouvillians import Superoperator
from ..signals import Cosine, Signal
from ..solvers.arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_observables,
    as_options,
    terms_status,
    worst_failed,
)
from ..solvers.calling import noted
from ..solvers.foreign import public_solver
from ..solvers.result import Result, new_result
from ..solvers.truncation import watch_for
from ..stationary.periodic import PeriodicSteadyState
from ..stationary.steady import SteadyState, steadystate
from . import dissipators
from .dissipators import Pair, RedfieldModel, as_operator, bound
from .eigenbasis import dagger
from .markov_results import (
    NOT_UNIQUE,
    MarkovResult,
    as_limit,
    as_system,
    concluded,
    first_failure,
    in_the_lab,
    on_host,
    raise_if_failed,
    run_solver,
    with_half_of_tol,
    with_looks,
)
from .sidebands import (
    Modes,
    Sidebands,
    grids,
    largest_rate,
    mixing,
    modes_of,
    padded,
    propagated,
    unresolved,
)

# A plain call doubles the sidebands from the first number, while their samples fit in the last.
_FIRST_SIDEBANDS, _MOST_SIDEBANDS, _MOST_NUMBERS = 16, 2**14, 2**22
_TRACED_SIDEBANDS = 32
# Each harmonic of Λ(t) in the lab is two signals. A traced call keeps one for so many sidebands.
_MOST_HARMONICS, _SIDEBANDS_TO_A_HARMONIC = 128, 4
# For a steady state, the dissipator's relative error aims for this share of `tol`.
_SHARE_AT_REST = 1e-3


class _Problem(NamedTuple):
    H: TimeOperator
    couplings: tuple[Coupling, ...]
    period: Numbers
    start: Start | None
    observables: Observables
    options: Options
    secular: bool


class _Dissipator(NamedTuple):
    """As the two grids give it: secular tensors, or for each coupling the harmonics of Λ(t)."""

    modes: Modes
    fine: Numbers
    coarse: Numbers
    error: Numbers  # as a rate
    unresolved: Numbers  # a share of the couplings, whose rates are not known
    size: Numbers  # a bound on its norm, as a rate
    dropped: tuple[Numbers, Numbers] | None  # the slowest terms that are not secular, and how slow
    sidebands: int
    status: Numbers


@public_solver(needs_hermitian=True)
def fmmesolve(
    H: TimeOperatorLike,
    rho0: ArrayLike | OperatorLike | None,
    times: ArrayLike | Sequence[float],
    couplings: CouplingsLike,
    *,
    period: ArrayLike,
    secular: bool = True,
    observables: Mapping[Hashable, TimeOperatorLike] | None = None,
    tol: ArrayLike | None = None,
    max_negativity: ArrayLike | None = None,
    sidebands: int | None = None,
    method: Method | None = None,
    save_states: bool = True,
    max_steps: int = MAX_STEPS,
) -> MarkovResult:
    """Evolve a periodically driven system in weakly coupled baths, by the Floquet–Markov equation.

    The baths make transitions between Floquet modes, at the frequencies ε_n - ε_m + kΩ. States and
    observables are in the lab's basis.

    With the correlation function C of each bath, and without the Lamb shift,

        dρ/dt = -i[H, ρ] - Σ (AΛρ - ΛρA + h.c.),   Λ(t) = ∫₀^∞ C(τ) U(t, t-τ) A U(t, t-τ)† dτ.

    Args:
        H: A Hermitian operator in the lab's frame, whose part from 0 to `period` repeats.
        rho0: The state at `times[0]`: a ket or a matrix. None gives the periodic steady state.
        times: The times to save at, sorted.
        couplings: Pairs `(A, bath)` of a constant Hermitian operator and an independent bath.
        period: That of the drive, 2π/Ω.
        secular: Whether to drop the terms that oscillate in the interaction picture, which keeps ρ
            positive. The result is not `ok` if one of them is too slow for that.
        max_negativity: How far below zero an eigenvalue of ρ may lie in a result that is `ok`. The
            default is `tol`.
        sidebands: The largest |k|. By default it follows from `tol`, or is 32 under a transform.
            `error` includes what it misses.

    The other options are those of `mesolve`.

    Returns:
        A `MarkovResult`, with `(len(times), n, n)` `states` and `(len(times),)` values in `expect`.

    Examples:
        >>> drive = qd.plus_hc(qd.signals.Phasor(0.2, -1.0) * qd.sigmap())
        >>> cold = [(qd.sigmax(), lambda omega: 0.01 * (omega > 0))]
        >>> steady = qd.fmmesolve(0.65 * qd.sigmaz() + drive, None, [0], cold, period=2 * np.pi)
        >>> print(f"{17 * qd.expect(qd.sigmaz(), steady.final):.4f}", steady.ok)
        -9.0000 True
    """
    H, listed = as_system(H, couplings, "fmmesolve")
    for i, (A, _) in enumerate(listed):
        if any(signal is not None for signal, _ in A._terms):
            raise ValueError(f"`couplings[{i}][0]` must be constant for `fmmesolve`, got a signal")
    if not listed:
        raise ValueError("`couplings` is empty. Without a bath, use `qd.mesolve` with `period`")
    options = as_options(times, tol, method, save_states, max_steps)
    start = None if rho0 is None else on_host(as_start(rho0, H))
    options = replace(options, initial_rounding=start and start.rounding)
    named, secular = as_observables(observables, H), as_flag(secular, "secular")
    problem = _Problem(H, listed, as_period(period), start, named, options, secular)
    limit = None if max_negativity is None else as_limit(max_negativity, "max_negativity")
    sidebands = None if sidebands is None else as_integer(sidebands, "sidebands", least=2)
    require_room(H, replace(options, save_states=True))
    if secular:
        dissipators.require_tensors(H.shape[0], 3)
    at_once = is_traced((H, listed, problem.period))
    return noted(run_solver(_solve, problem, sidebands, limit, as_one_program=at_once), H)


@numpy_rules()
def _solve(
    problem: _Problem, sidebands: int | None, max_negativity: Numbers | None
) -> MarkovResult:
    H, couplings, period, start, observables, options, secular = problem
    times = without_derivatives(options.times)
    status = first_failure(
        [
            terms_status(dissipators.as_watched(H, couplings)._terms, observables.terms),
            status_of_period(Kets(kets_of, H, None), period),
            worst_failed({Status.BAD_TIMES: all_finite(times) & (times[1:] >= times[:-1]).all()}),
        ]
    )
    raise_if_failed(status)
    found = _converged(problem, sidebands)
    raise_if_failed(status := first_failure([status, found.status]))
    result, stats = (_secular if secular else _whole)(problem, found)
    stats["expansion_error"] = stats["expansion_error"] + found.unresolved
    stats["sidebands"] = np.int32(found.sidebands)
    return concluded(result, status, start, options, max_negativity, stats)


def _aim(problem: _Problem, size: Numbers) -> Numbers:
    """The error that the dissipator may have, as a rate."""
    times, tol = without_derivatives((problem.options.times, problem.options.tol))
    return (
        _SHARE_AT_REST * tol * size if problem.start is None else tol / 4 / (times[-1] - times[0])
    )


def _converged(problem: _Problem, sidebands: int | None) -> _Dissipator:
    given = problem.H, problem.couplings, problem.period, problem.options
    if sidebands is not None or is_traced(given) or is_staging():
        return _dissipator(problem, sidebands or _TRACED_SIDEBANDS)
    found, most = _dissipator(problem, _FIRST_SIDEBANDS), _MOST_NUMBERS / problem.H.shape[0] ** 2
    while found.status == 0 and 2 * found.sidebands <= min(_MOST_SIDEBANDS, most / 4):
        # No more sidebands can cure the propagator's own error, or that of too many harmonics.
        aim = max(_aim(problem, found.size), 4 * found.modes.error * found.size)
        is_full = not problem.secular and len(found.fine) > 2 * _MOST_HARMONICS
        if (is_full or not found.error > aim) and not found.unresolved > problem.options.tol / 8:
            break
        found = _dissipator(problem, 2 * found.sidebands)
    return found


def _dissipator(problem: _Problem, sidebands: int) -> _Dissipator:
    (dense, sparse), n = grids(sidebands), problem.H.shape[0]
    shares = np.concatenate([dense, sparse, [1.0]])
    order = np.argsort(shares)
    run = propagated(problem.H, problem.period * shares[order], problem.options)
    raise_if_failed(run.status)
    assert run.states is not None
    U = run.states[np.argsort(order)]
    modes = modes_of(U[-1], problem.period, run.error)
    fine = Sidebands.of(modes, dense, U[: len(dense)], problem.couplings)
    coarse = Sidebands.of(modes, sparse, U[len(dense) : -1], problem.couplings)
    size, dropped = without_derivatives(largest_rate(fine)), None
    if problem.secular:
        (tensor, speeds), (rough, _) = fine.slowest_terms(modes), coarse.slowest_terms(modes)
        is_kept = speeds <= _width(modes)
        dropped = without_derivatives(abs(tensor) * ~is_kept), speeds
        both = [(x * is_kept).reshape(n**2, n**2) for x in (tensor, rough)]
        error = bound(both[0] - both[1])
    else:
        both, error = _harmonics(problem, fine, coarse, size)
    of_baths = worst_failed({Status.BAD_RATE: all_finite(without_derivatives(fine.Lambdas))})
    status, share = first_failure([run.status, of_baths]), unresolved(fine, coarse)
    return _Dissipator(
        modes, both[0], both[1], error + share * size, share, size, dropped, sidebands, status
    )


def _width(modes: Modes) -> Numbers:
    """Within which two frequencies count as equal: well above the noise of four quasienergies."""
    least = (1e-8 if is_double() else 1e-4) * without_derivatives(modes.omega)
    return least + 4 * modes.basis.noise[0, 0]


def _harmonics(
    problem: _Problem, fine: Sidebands, coarse: Sidebands, size: Numbers
) -> tuple[list[Numbers], Numbers]:
    """`(harmonics, couplings, n, n)` series of Λ(t) from each grid, and the error of the first."""
    xp, count = namespace(fine), len(fine.samples)
    series, rough = (padded(xp.stack(own.in_the_lab(), 1), count) for own in (fine, coarse))
    weights = xp.stack([4 * bound(A) for A in dissipators.partners(problem.couplings)])
    costs, middle = (bound(series) * weights).sum(1), count // 2
    # What it costs to drop all harmonics above each.
    tails = xp.append((costs + costs[::-1])[:middle].cumsum()[::-1], 0)
    kept = -(-middle // _SIDEBANDS_TO_A_HARMONIC)
    if not is_traced((tails, aim := _aim(problem, size))):
        enough = max(aim / 2, 2 * tails[2 * middle // 3])
        kept = min(int((tails > enough).sum()), _MOST_HARMONICS)
    own = slice(middle - kept, middle + kept + 1)
    error = tails[kept] + (bound(series - rough) * weights)[own].sum()
    # With two harmonics more, a steady state shows what dropping them does.
    wider = slice(max(middle - kept - 2, 0), middle + kept + 3)
    return [series[own], rough[wider]], error


def _secular(problem: _Problem, found: _Dissipator) -> tuple[Result, dict[str, Numbers]]:
    """Solve in the interaction picture, and turn to the lab's basis."""
    H, couplings, period, start, observables, options, _ = problem
    modes, n = found.modes, H.shape[0]
    watch = watch_for(dissipators.as_watched(H, couplings))
    times, stride = with_looks(options.times, watch)
    periods = namespace(times, period).floor(without_derivatives(times / period))
    within = times - periods * period
    within = within - without_derivatives(within * (within < 0))
    run = propagated(H, within, options)

    # The picture turns at the quasienergies as they are, in units of Ω. A derivative's change of
    # them stays in the equation, so that the secular terms stand still even as a level splits.
    turning = without_derivatives(modes.basis.energies * period) / period
    xp = namespace(turning, times)
    frames = modes.at(within, run.states) * xp.exp(-1j * times[:, None, None] * turning)
    left_over = as_operator(modes.basis.hamiltonian - turning * np.eye(n))

    def generator(tensor: Numbers) -> Superoperator:
        return dissipators.superoperator(n, as_operator(tensor)._terms, left_over)

    duration = without_derivatives(times[-1] - times[0])
    if start is None:
        result, error = _at_rest(problem, found, generator, None)
        inside, elapsed, duration = result.final[None], 0.0, np.inf
    else:
        turned = dagger(frames[0])
        array = matmul(turned, start.array)
        array = array if array.ndim == 1 else matmul(array, frames[0])
        own = replace(with_half_of_tol(options), times=times, save_states=True)
        model = GeneralModel.of(generator(found.fine))
        result = on_host(densities_of(model, replace(start, array=array), Observables(), own))
        inside, elapsed = result.states, without_derivatives(periods - periods[0])
        error = duration * found.error

    xp, sizes = namespace(inside, frames), abs(without_derivatives(inside))
    scale = norm(sizes[0])
    sizes = sizes / xp.where(scale > 0, scale, 1)
    # An error in the quasienergies turns the coherences a little more in every period.
    coherences = xp.sqrt(((sizes * (1 - np.eye(n))) ** 2).sum((1, 2)))
    rounding = 4 * (modes.error + run.error) + 2 * modes.error * (elapsed * coherences).max()
    rounding += mixing(modes, xp.diagonal(sizes.max(0)), _width(modes))

    states = matmul(frames, matmul(inside, dagger(frames)))
    given = start or Start(np.eye(n), True)
    result = in_the_lab(result, states, stride, H, given, observables, options, watch)
    trusted = worst_failed({Status.NOT_HERMITIAN: given.is_as_trusted(observables, options.tol)})
    status = first_failure([run.status, result.status, trusted])
    result = replace(result, error=result.error + rounding, status=status)
    stats = {"expansion_error": error, "secular_error": _secular_error(found, sizes, duration)}
    return result, stats


def _secular_error(found: _Dissipator, sizes: Numbers, duration: Numbers) -> Numbers:
    """To first order. A dropped term acts until it has turned half a cycle, or has decayed."""
    assert found.dropped is not None
    (rates, speeds), n = found.dropped, sizes.shape[-1]
    decays = abs(without_derivatives(found.fine).diagonal()).reshape(n, n, 1, 1)
    slowness = speeds / 2 + decays + 1 / duration
    changes = rates / namespace(slowness).where(slowness > 0, slowness, 1)
    return norm((changes * sizes.max(0)).sum((2, 3)))


def _whole(problem: _Problem, found: _Dissipator) -> tuple[Result, dict[str, Numbers]]:
    """Solve the equation with all its terms, in the lab's basis."""
    H, couplings, period, start, observables, options, _ = problem
    operators = dissipators.partners(couplings)

    def pairs_of(series: Numbers) -> list[Pair]:
        middle = len(series) // 2
        terms: list[tuple[Signal | None, Numbers]] = [(None, series[middle])]
        for q in range(1, middle + 1):
            up, down, omega = series[middle + q], series[middle - q], q * found.modes.omega
            terms += [
                (Cosine(1.0, omega), up + down),
                (Cosine(1.0, omega, np.pi / 2), 1j * (up - down)),
            ]
        return [Pair(s, X[i], A) for s, X in terms for i, A in enumerate(operators)]

    def generator(series: Numbers) -> Superoperator:
        terms = dissipators.products_of(pairs_of(series))
        return dissipators.superoperator(H.shape[0], terms, H, (), couplings)

    if start is None:
        result, error = _at_rest(problem, found, generator, options.times)
        given = Start(np.eye(H.shape[0]), True)
        lab = in_the_lab(result, result.states, 1, H, given, observables, options, None)
        counts = {**lab._counts, **(result._seen.stats if result._seen else {})}
        return replace(lab, _seen=result._seen, _counts=counts), {"expansion_error": error}
    motion = Densities(densities_of, RedfieldModel(H, (), couplings, pairs_of(found.fine)), start)
    own = replace(with_half_of_tol(options), save_states=True)
    duration = without_derivatives(options.times[-1] - options.times[0])
    return evolve(motion, observables, own, period), {"expansion_error": duration * found.error}


def _at_rest(
    problem: _Problem,
    found: _Dissipator,
    generator: Callable[[Numbers], Superoperator],
    times: Numbers | None,
) -> tuple[Result, Numbers]:
    """The steady state, and how far the coarse grid's lies from it. With `times` it is periodic."""
    tol = problem.options.tol / 2

    def solved(dissipator: Numbers) -> tuple[SteadyState | PeriodicSteadyState, Numbers]:
        if times is None:
            steady = on_host(steadystate(generator(dissipator), tol=tol))
            return steady, steady.state[None]
        steady = on_host(
            steadystate(generator(dissipator), tol=tol, period=problem.period, times=times)
        )
        return steady, steady.states

    # The caller judges the whole, and says so once.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AccuracyWarning)
        try:
            (steady, states), (_, rough) = (
                solved(found.fine),
                solved(without_derivatives(found.coarse)),
            )
        except BadValueError as error:
            if error.status != Status.NOT_UNIQUE:
                raise
            raise BadValueError(NOT_UNIQUE, Status.NOT_UNIQUE) from None
    xp = namespace(states, rough, found.size)
    apart = xp.sqrt((abs(without_derivatives(states - rough)) ** 2).sum((1, 2))).max()
    apart = apart + found.error / xp.where(found.size > 0, found.size, 1)
    no_steps: Numbers = np.int32(0)
    report = Report(steady.error, steady.status, no_steps, no_steps, None)
    options = replace(problem.options, method=None)
    result = new_result(
        options, states, states[-1], {}, report, None, None, "density", None, steady._method
    )
    return replace(result, _seen=steady._seen, _engine=steady._engine), apart
