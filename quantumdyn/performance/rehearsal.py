"""Learn what a function costs on this machine, from a dry run and from short runs of its solves."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from .._dry_runs import Call, listening, recorded_p
from .._precision import dry_run
from .._tracing import all_equations
from ..engines.native.cost import NativeCall
from ..engines.primitive import either_p
from ..engines.xla.primitive import XlaCall, solve_p
from ..mps.cost import ChainCall
from ..parallel.program import Program
from ..stationary.on_host import LinearCall
from ..stationary.steady import SteadyStateMark
from . import linear_runs, native_runs, xla_runs
from .short_runs import Budget, Finding, Memory
from .timer import stopwatch

# Of solves that are alike, as those of a loop are, at most so many are run.
_MOST_ALIKE = 4
# A dry run that is shorter than this is repeated, since its time is then uncertain.
_SHORT_DRY_RUN = 0.02


class _Record(NamedTuple):
    call: Call
    operands: Sequence[np.ndarray]
    held: int  # the bytes that the function had gained by then


class Solve(NamedTuple):
    finding: Finding
    times: float  # how many solves it stands for
    held: int  # the bytes that the function holds around it


class Rehearsal(NamedTuple):
    """A function's solves, and the time and memory of the code around them."""

    solves: list[Solve]
    seconds: float  # with all threads at work
    compile_seconds: float
    peak_bytes: int


def check_solves(program: Program) -> bool:
    """Refuse a program that no dry run can get through, and tell whether it has steady states."""
    equations = list(all_equations(program.computation.jaxpr))
    is_steady = any(isinstance(eqn.params.get("call"), SteadyStateMark) for eqn in equations)
    solves = any(eqn.primitive in (either_p, solve_p, recorded_p) for eqn in equations)
    loops = [eqn for eqn in equations if eqn.primitive.name == "while"]
    if is_steady:
        # Their own loops end soon. One around a solve might not end at all, given stand-ins.
        bodies = (own for loop in loops for own in all_equations(loop.params["body_jaxpr"].jaxpr))
        loops = [eqn for eqn in bodies if eqn.primitive in (either_p, solve_p, recorded_p)]
    if loops or not solves or program.places_itself:
        raise ValueError(
            "the model takes a `Circuit`, or a function that calls `sesolve`, `mesolve`, "
            "`propagator`, a trajectory solver, `steadystate` or `mps.evolve`, with no `devices` "
            "and no loop of unknown length. A repeated pulse has one, and so have trajectories "
            "and large steady states on XLA. For anything else, measure with `qd.performance.timed`"
        )
    return is_steady


def _dry_run(f: Callable[[], object]) -> tuple[float, int, list[_Record]]:
    """Its seconds without those of recording, its peak bytes, and its solves."""
    records, memory, recording = list[_Record](), Memory(), list[float]()

    copied = list[int]()

    def listener(call: Call, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        start = time.perf_counter()
        # A callback's operands are copies, which a real run does not hold.
        copied.append(
            sum(x.nbytes for x in operands if x.flags.owndata and not isinstance(call, LinearCall))
        )
        records.append(_Record(call, operands, max(memory.read() - sum(copied), 0)))
        outputs = call.stand_ins()
        recording.append(time.perf_counter() - start)
        return outputs

    # What a function says of stand-ins is of no interest.
    with listening(listener), dry_run(True), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with memory.watching():
            seconds, _ = stopwatch(f)
            memory.read()
    solves = [own for own in records if not isinstance(own.call, SteadyStateMark)]
    return max(seconds - sum(recording), 0), max(memory.peak - sum(copied), 0), solves


def _in_threads(f: Callable[[], object], threads: int) -> Callable[[], object]:
    def run() -> object:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda _: stopwatch(f), range(threads)))

    return run


def _kind(record: _Record) -> Hashable:
    """Solves of one kind differ only in their numbers, so a few can stand for all."""
    call = record.call
    if isinstance(call, LinearCall):
        return LinearCall
    return (call.target, call.description, call.members) if isinstance(call, NativeCall) else call


def _short_run(
    record: _Record, budget: Budget, threads: int, known: dict[bytes, Finding]
) -> Finding:
    """`known` keeps the latest native solve of each description, for its derivatives."""
    call, operands, _ = record
    if isinstance(call, NativeCall) and call.of_derivative is None:
        known[call.description] = native_runs.of_a_solve(call, operands, budget)
        return known[call.description]
    if isinstance(call, NativeCall):
        forward = known.get(call.description)
        if forward is None or forward.width != call.members * call.outline.space.columns:
            inputs = operands[1 : 1 + operands[0][2]]
            forward = native_runs.of_a_solve(call, inputs, budget._replace(share=budget.share / 4))
        return native_runs.of_a_derivative(call, operands, budget, forward)
    if isinstance(call, XlaCall):
        return xla_runs.of_a_solve(call, operands, budget, threads)
    assert isinstance(call, ChainCall)
    return xla_runs.of_a_chain(call, operands, budget, threads)


def rehearsed(f: Callable[[], object], repeats: float = 1.0, threads: int = 1) -> Rehearsal:
    """Time `f` in dry runs, and then each kind of its solves in short runs.

    For a sweep, `f` is one chunk. The sweep is `repeats` such calls, shared among `threads`.
    """
    first = _dry_run(f)[0]
    seconds, peak, records = _dry_run(f)
    if seconds < _SHORT_DRY_RUN:
        seconds = min(seconds, *(_dry_run(f)[0] for _ in range(2)))
    if threads > 1:
        # Python's share of the work, as in SciPy's solvers, gains nothing from threads.
        seconds = min(_dry_run(_in_threads(f, threads))[0] for _ in range(2)) / threads
    alike = defaultdict(list)
    for record in records:
        alike[_kind(record)].append(record)

    solves, known, share = [], dict[bytes, Finding](), 1 / max(len(alike), 1)
    if linear := alike.pop(LinearCall, None):
        calls = [(own.call, own.operands[0]) for own in linear if isinstance(own.call, LinearCall)]
        finding, count = linear_runs.of_steady_states(calls, Budget(share, repeats))
        solves.append(Solve(finding, count, linear[0].held))
    for group in alike.values():
        parts = np.array_split(np.arange(len(group)), min(len(group), _MOST_ALIKE))
        for part in parts:
            record, budget = (
                group[part[len(part) // 2]],
                Budget(share / len(parts), repeats * len(part)),
            )
            solves.append(Solve(_short_run(record, budget, threads, known), len(part), record.held))
    compiling = max(first - seconds, 0) + sum(own.finding.compile_seconds for own in solves)
    return Rehearsal(solves, seconds, compiling, peak)
