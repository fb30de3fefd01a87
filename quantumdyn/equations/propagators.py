"""Propagators of closed and of open systems."""

from collections.abc import Sequence
from typing import Any

from ..methods import Method
from ..operators.driven import as_time_operator
from ..solvers.arguments import MAX_STEPS, Observables, as_options
from ..solvers.calling import run_compiled
from ..solvers.result import Result
from .densities import require_room
from .dissipation import Model, as_jumps
from .lindblad import solve_channel
from .schrodinger import evolve_kets


def propagator(
    H: Any,
    times: Any,
    jumps: Sequence[Any] = (),
    *,
    rates: Any = None,
    tol: Any = None,
    method: Method | None = None,
    save_states: bool = True,
    max_steps: int = MAX_STEPS,
) -> Result:
    """The propagators from `times[0]`, in `result.states` and `result.final`.

    Without `jumps` they are `(n, n)` and act on kets. With them they are `(n², n²)` and act on
    the column-stacked density matrix, `rho.T.ravel()`.

    Args:
        H: An operator, a matrix, or a sum of signal × operator.
        times: The times to save at, sorted.
        jumps: The operators L of `mesolve`, constant or not.
        rates: For each jump a number or a real signal, at least 0. The default is 1.
        tol: The largest error of each column.

    The other options are those of `sesolve`.
    """
    H = as_time_operator(H, "H")
    options = as_options(times, tol, method, save_states, max_steps)
    if not (jumps := as_jumps(jumps, rates, H)):
        return evolve_kets(H, None, Observables(), options)
    require_room(H, options, matrices=H.shape[0] ** 2)
    return run_compiled(solve_channel, Model(H, jumps), options)
