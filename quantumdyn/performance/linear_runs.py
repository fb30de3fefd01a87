"""Short runs of SciPy's solvers for a steady state: the LU of a corner, or the start of GMRES."""

import contextlib
import time
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ..linalg.host.arnoldi import ROUNDING
from ..linalg.host.ordering import Square
from ..linalg.host.shifted import ShiftedSystems
from ..stationary.on_host import LinearCall
from .roofline import Work
from .short_runs import Budget, Finding
from .timer import stopwatch

KERNEL = "sparse solves"
_ROUGH = "A steady state's cost is extrapolated from a small part of it, and may be off twofold."
# The rounds of refinement, which a dry run leaves out.
_REFINEMENTS_BY_LU, _REFINEMENTS_BY_GMRES = 2, 1
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 6, 500
# The residual of a full solve, as a share of its right-hand side.
_AIM = 10 * ROUNDING
# Any shift that keeps a corner of the matrix regular.
_SHIFT = 1e-3


class _TimeIsUp(Exception):
    pass


def _lu_seconds(systems: ShiftedSystems, b: np.ndarray) -> tuple[float, float]:
    """Those of a factorisation and of a solve, each in units of what the solver states."""
    stated, inverse = systems.cost_of(b), systems.at(_SHIFT)
    first, again = (stopwatch(inverse.solve, b)[0] for _ in range(2))
    return max(first - again, first / 2) / stated.setup, again / stated.solve


def _by_lu(call: LinearCall, b: np.ndarray, solves: int, budget: Budget) -> float:
    """The solver's own figures, corrected by its time on the equations of the lowest levels."""
    stated, square = call.systems.cost_of(b), call.systems.square
    assert square is not None
    # The work goes as a power of the levels between two and three.
    share = min(budget(stated.of(solves)) / stated.of(solves) / 1.5, 1)
    kept = max(int(square.levels * share**0.4), min(square.levels, 8))
    places = (square.levels * np.arange(kept)[:, None] + np.arange(kept)).ravel()
    corner = ShiftedSystems(
        call.systems.matrix[places][:, places], square._replace(levels=kept), direct=True
    )
    of_setup, of_solve = _lu_seconds(corner, b[places] + np.eye(kept).ravel())
    return of_setup * stated.setup + solves * of_solve * stated.solve


def _by_gmres(
    call: LinearCall, b: np.ndarray, shares: list[float], budget: Budget
) -> tuple[float, float]:
    """The seconds of solves to these residuals, and the iterations of the longest.

    The residual is taken to go on falling as it does in the latest iterations.
    """
    start, marks = time.perf_counter(), list[tuple[float, float]]()

    def extrapolated() -> tuple[float, float]:
        clock, residuals = np.transpose(marks)
        back = max(len(marks) // 4, 1)
        gain = max(np.log(residuals[-1 - back] / residuals[-1]) / back, 1e-9)
        aims = np.maximum(shares, _AIM)
        further = np.maximum(np.log(residuals[-1] / aims), 0) / gain
        counts = np.minimum((residuals > aims[:, None]).sum(1) + further, _MOST_ITERATIONS)
        return clock[0] + counts.sum() * np.median(np.diff(clock)), counts.max()

    def watch(residual: float) -> None:
        marks.append((time.perf_counter() - start, max(residual, ROUNDING)))
        if len(marks) >= _FEWEST_ITERATIONS and marks[-1][0] > budget(extrapolated()[0]):
            raise _TimeIsUp

    call.systems.meter.watch = watch
    with contextlib.suppress(_TimeIsUp):
        call.systems.at(call.shift, call.border).solve(b, transposed=call.transposed)
    if len(marks) < 2:
        return (time.perf_counter() - start) * len(shares), 1
    return extrapolated()


def of_steady_states(
    calls: Sequence[tuple[LinearCall, np.ndarray]], budget: Budget
) -> tuple[Finding, float]:
    """Of the first matrix among these solves, and the number of matrices."""
    start, (call, b) = time.perf_counter(), calls[0]
    systems, count = call.systems, len({id(own.systems) for own, _ in calls})
    solves, budget = round(len(calls) / count), budget._replace(repeats=budget.repeats * count)
    if systems.factorises(b):
        seconds, iterations = _by_lu(call, b, solves + _REFINEMENTS_BY_LU, budget), 0.0
    else:
        shares = [own.share for own, _ in calls[:solves]] + [0.0] * _REFINEMENTS_BY_GMRES
        seconds, iterations = _by_gmres(call, b, shares, budget)
    held, spent = systems.bytes_of(b, iterations), time.perf_counter() - start
    # The solver states its cost in seconds, and no roofline has sparse LU. So where no rate has
    # been measured, it is taken to move all that it holds once for each iteration and solve.
    work = Work(KERNEL, held, held, calls=solves * max(iterations, 100))
    return Finding(KERNEL, seconds, 0, [work], 1, held, 0, held, spent, notes=(_ROUGH,)), count


def rate() -> float:
    """The speed of sparse LU on a square lattice, in units of what the solver states."""
    side = 120
    hops = sparse.diags_array([1.0, -2.0, 0.5], offsets=[-1, 0, 1], shape=(side, side))
    matrix = sparse.csr_array(sparse.kronsum(hops, hops))
    fresh = (ShiftedSystems(matrix, Square(side, False), direct=True) for _ in range(2))
    return 1 / min(_lu_seconds(own, np.ones(side**2))[0] for own in fresh)
