"""Jumps and currents, stated for the native engine."""

import itertools

import numpy as np

from .._arrays import Numbers, namespace
from ..engines.action import Action, Term, sandwiched, scaled, whole_matrix
from ..engines.problem import (
    Channel,
    CurrentNotes,
    Drive,
    Events,
    JumpNotes,
    Measurement,
    NotNative,
    Problem,
    Solution,
    Space,
    Trajectories,
    real_signals,
)
from ..equations.native_densities import drives_of
from ..errors import has_failed, worse
from ..linalg.split import Split
from ..operators.driven import TimeOperator, signal_product
from ..operators.fourier import is_on_grid
from ..solvers.arguments import Observables, Options
from ..solvers.dispatch import SHARE_OF_TOL, SHARE_WITH_GAIN, action, gauges_of
from ..solvers.result import StepCounts
from ..solvers.truncation import watch_during
from .conditioned import Starts
from .counting import Counting, Counts, Jumped, Record
from .homodyne import COMPARED, Bins, Detection, Diffused, Followed, is_continuous
from .rare_jumps import Channels

# The error that the steps within one bin of drawn currents may make.
_TOL_IN_A_BIN = 1e-8
# The share of `tol` that those of all the double bins may make, which serve only the estimate.
_SHARE_OF_THE_TWIN = 0.01
# A series spends a fifth of a step's allowance, and the fits of signals most of the rest. With
# nothing to fit, an allowance this many times larger keeps the same bound on the error.
_ROOM_WITHOUT_FITS = 4


def _parts(operator: TimeOperator, factor: complex = 1) -> list[Drive]:
    """`factor` times the operator, with real signals."""
    return [
        Drive(part, own if factor * turn == 1 else scaled(factor * turn, own))
        for signal, a in operator._terms
        for own in [action(a._kernel)]
        for part, turn in real_signals(signal)
    ]


def _drives(motion: Counting | Detection) -> list[Drive]:
    model = motion.model
    if motion.form.is_matrix:
        return drives_of(model)
    steady = [] if model.steady is None else [model.steady]
    drives = [
        Drive(signal, scaled(-1j * factor, action(part.hamiltonian)), is_rate)
        for parts, is_rate in (([*steady, *model.driven], False), (model.dissipating, True))
        for part in parts
        for signal, factor in real_signals(part.signal)
    ]
    if model.offset != 0:
        drives.append(Drive(None, scaled(-1j * model.offset, [Term((), ())])))
    return drives


def _problem(
    motion: Counting | Detection,
    starts: Starts,
    observables: Observables,
    ntraj: int,
    options: Options,
    trajectories: Trajectories,
) -> Problem:
    space = Space(motion.model.size, ntraj, motion.form.is_matrix)
    watch = watch_during(options.times, motion.hamiltonian, motion.jumps)
    status = motion.status(observables, finite=False)
    return Problem(
        space=space,
        drives=_drives(motion),
        contracts=True,
        initial=starts.states,
        times=options.times,
        tol=options.tol,
        share_of_tol=SHARE_OF_TOL,
        max_steps=options.max_steps,
        initial_error=starts.rounding,
        status=worse(status, starts.status),
        measurements=[Measurement(action(a._kernel), a.hermitian) for _, a in observables.terms],
        gauges=gauges_of(watch, lambda _: np.ones(ntraj)),
        save_states=options.save_states,
        trajectories=trajectories._replace(start_shares=starts.shares),
    )


def _require_no_grid(motion: Counting | Detection, observables: Observables) -> None:
    if is_on_grid(motion.hamiltonian, motion.jumps, observables):
        raise NotNative("it lacks grids")


def _states(solution: Solution) -> tuple[Numbers | None, Numbers]:
    """Those that were saved and the final ones, with the trajectories first."""
    xp = namespace(solution)
    states = xp.moveaxis(solution.states, -1, 0) if len(solution.states) else None
    return states, xp.moveaxis(solution.final, -1, 0)


def _click(L: TimeOperator, efficiency: Numbers, dark_counts: Numbers) -> Channel:
    """ρ → η LρL† + θρ."""
    sides = [(signal, whole_matrix(a._kernel)) for signal, a in L._terms]
    parts = [Drive(None, scaled(Split(dark_counts), [Term((), ())]))]
    for (s, left), (r, right) in itertools.product(sides, repeat=2):
        both = scaled(Split(efficiency), sandwiched(left, right, L.shape[0]))
        signals = real_signals(signal_product(s, r and r.conj()))
        parts += [Drive(signal, scaled(factor, both)) for signal, factor in signals]
    return Channel(parts)


def state_jumps(
    counting: Counting,
    starts: Starts,
    observables: Observables,
    seed: Numbers,
    counts: Counts,
    options: Options,
) -> Problem:
    _require_no_grid(counting, observables)
    if counting.form.is_matrix:
        pairs = zip(counting.channels, counting.dark_counts, strict=True)
        channels = [_click(L, efficiency, dark) for (L, efficiency), dark in pairs]
    else:
        channels = [Channel(_parts(L), rate) for L, rate in counting.channels]
    trajectories = Trajectories(Events.JUMPS, channels, seed, max_jumps=counts.max_jumps)
    return _problem(counting, starts, observables, counts.ntraj, options, trajectories)


def finish_jumps(solution: Solution, counting: Counting, *_: object) -> Jumped:
    notes = solution.notes
    assert isinstance(notes, JumpNotes)
    looks = (notes.looks[:, :-1], notes.looks[:, -1]) if notes.looks.size else None
    channels = kicks = None
    if counting.channels and solution.measured:
        channels, kicks = Channels(notes.tallies[..., 0], notes.tallies[..., 1]), notes.kicks.max(0)
    counts = StepCounts(solution.steps, solution.rejected)
    report = solution.error, solution.status, counts, Record(*notes[:4])
    return Jumped(*_states(solution), solution.measured, *report, looks, channels, kicks)


def _with_currents(problem: Problem, detection: Detection) -> Problem:
    """A unit of a current adds √η Lψ to dψ/dt, or √η (Lρ + ρL†) to dρ/dt."""

    def on_the_state(own: Action) -> Action:
        if not problem.space.is_matrix:
            return own
        n = problem.space.levels
        return sandwiched(own, None, n) + sandwiched(None, own, n)

    kicks = [
        Drive(part.signal, on_the_state(part.action), current=k)
        for k, quadrature in enumerate(detection.quadratures.operators)
        for part in _parts(quadrature, 0.5)
    ]
    return problem._replace(drives=problem.drives + kicks)


def state_diffusion(
    detection: Detection,
    starts: Starts,
    observables: Observables,
    seed: Numbers,
    bins: Bins,
    options: Options,
) -> Problem:
    _require_no_grid(detection, observables)
    channels = [
        Channel(_parts(x), is_continuous=is_continuous(x)) for x in detection.quadratures.operators
    ]
    trajectories = Trajectories(
        Events.DRAWN_CURRENTS, channels, seed, bins_in_interval=bins.substeps, twins=COMPARED
    )
    problem = _problem(detection, starts, observables, bins.ntraj, options, trajectories)
    problem = _with_currents(problem, detection)
    room = 1 if problem.varies else _ROOM_WITHOUT_FITS
    share = _SHARE_OF_THE_TWIN / max(bins.substeps // 2 * (len(options.times) - 1), 1)
    of_twin = room * namespace(options.tol).maximum(share * options.tol, _TOL_IN_A_BIN)
    trajectories = trajectories._replace(start_shares=starts.shares, tol_of_twin=of_twin)
    return problem._replace(tol=np.array(room * _TOL_IN_A_BIN), trajectories=trajectories)


def finish_diffusion(solution: Solution, *_: object) -> Diffused:
    notes = solution.notes
    assert isinstance(notes, CurrentNotes)
    # Accuracy is judged for the whole run, by the distances.
    status = solution.status * has_failed(solution.status).astype(np.int32)
    readings = notes.readings if notes.readings.size else None
    noted = notes.currents, notes.at_saves[:COMPARED, 1:], readings
    return Diffused(*_states(solution), solution.measured, status, *noted)


def state_filter(
    detection: Detection,
    starts: Starts,
    observables: Observables,
    record: Numbers,
    options: Options,
) -> Problem:
    _require_no_grid(detection, observables)
    channels = [Channel([]) for _ in detection.quadratures.operators]
    trajectories = Trajectories(Events.GIVEN_CURRENTS, channels, given_currents=record)
    problem = _problem(detection, starts, observables, 1, options, trajectories)
    return _with_currents(
        problem._replace(contracts=False, share_of_tol=SHARE_WITH_GAIN), detection
    )


def finish_filter(solution: Solution, *_: object) -> Followed:
    notes = solution.notes
    assert isinstance(notes, CurrentNotes)
    states, final = _states(solution)
    readings = notes.readings[0].max(0, initial=0) if notes.readings.shape[-1] else None
    report = solution.error, solution.status, solution.steps, solution.rejected, readings
    saved = None if states is None else states[0]
    return Followed(saved, final[0], solution.measured, notes.at_saves[0], *report)
