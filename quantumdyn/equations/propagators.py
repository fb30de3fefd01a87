"""Propagators of closed and of open systems."""

from collections.abc import Sequence
from typing import Any

from jax.typing import ArrayLike

from ..methods import Method
from ..solvers.arguments import MAX_STEPS, Observables, as_options
from ..solvers.calling import run_compiled
from ..solvers.foreign import public_solver
from ..solvers.result import Result
from .densities import require_room
from .generators import as_generator, as_model, has_superoperators, space_of
from .lindblad import densities_of
from .periodic.motions import Densities
from .periodic.runs import evolve
from .schrodinger import evolve_kets


@public_solver()
def propagator(
    H: Any,
    times: Any,
    jumps: Sequence[Any] = (),
    *,
    rates: Any = None,
    negative_rates: bool = False,
    period: ArrayLike | None = None,
    tol: Any = None,
    method: Method | None = None,
    save_states: bool = True,
    max_steps: int = MAX_STEPS,
) -> Result:
    """The propagators from `times[0]`, in `result.states` and `result.final`.

    Without `jumps` they are `(n, n)` and act on kets. With them, or with a superoperator, they
    are `(n², n²)` and act on the column-stacked density matrix, `rho.T.ravel()`.

    They solve i dU/dt = HU, or dU/dt = 𝓛U for the Liouvillian 𝓛 of `mesolve`, from U = 1.

    Args:
        H: An operator, a matrix, or a sum of signal × operator, or a superoperator.
        times: The times to save at, sorted. Without `jumps` they may fall, for the motion backward.
        jumps: The operators L of `mesolve`, constant or not.
        rates: For each jump a number or a real signal, at least 0. The default is 1.
        negative_rates: Whether rates may be below 0, as in `mesolve`.
        tol: The largest error of each column.

    The other options are those of `sesolve`.

    Returns:
        A `Result`, whose `states` are `(len(times), n, n)` or `(len(times), n², n²)`.

    Examples:
        >>> U = qd.propagator(qd.sigmax() / 2, [0, np.pi]).final  # a π pulse
        >>> print(np.allclose(U, -1j * qd.sigmax().to_dense()))
        True
    """
    generator = as_generator(H, jumps, rates, negative_rates=negative_rates)
    space = space_of(generator)
    options = as_options(times, tol, method, save_states, max_steps)
    if len(jumps) == 0 and not has_superoperators(H, jumps):
        return evolve_kets(space, None, Observables(), options, period)
    require_room(space, options, matrices=space.shape[0] ** 2)
    motion = Densities(densities_of, as_model(generator, negative_rates=negative_rates), None)
    return run_compiled(evolve, motion, Observables(), options, period)
