"""Steady states."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, all_finite, scrambled
from .._precision import roundoff
from ..devices.resources import require_memory
from ..errors import Status, StepLimitError
from ..operators.driven import as_time_operator
from ..operators.superoperator import unpack
from .arguments import as_hermitian, as_tol, worst_failed
from .calling import compiled, run_compiled
from .densities import Start, as_start
from .dissipation import Model, as_jumps
from .marks import marked
from .resolvent import AIM, Liouvillian, norm, restart_length
from .result import Outcome
from .verdicts import spoil

LARGEST_DIRECT = 40
# Where rounding alone could move the state by this much, it is as good as not unique.
_SINGULAR = 0.02
_IMPLICIT_STEPS = 12


class LinearOutcome(Outcome):
    """The outcome of linear equations in a Lindbladian."""

    def _failure(self, status: Status, where: str) -> Exception:
        if status != Status.STEP_LIMIT:
            return super()._failure(status, where)
        cure = "Pass `direct=True` if the memory allows, or evolve with `qd.mesolve`"
        return StepLimitError(f"{where}the iterative solver did not converge. {cure}.", status)

    @property
    def _cure(self) -> str:
        single = "`qd.set_precision('double')`, " if self.error.dtype == np.float32 else ""
        return (
            "Rounding at the largest frequency competes with the slowest decay: use "
            f"{single}a rotating frame or a larger `tol`, and leave out `rho0` unless it is needed"
        )


class SteadyState(LinearOutcome):
    """What `steadystate` returns.

    Attributes:
        state: The `(n, n)` density matrix.
        residual: The Frobenius norm of dρ/dt there.
        error: An estimate of the state's Frobenius error.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    state: Array
    residual: Array
    error: Array
    status: Array
    tol: Array

    @property
    def _contents(self) -> str:
        return f"state {self.state.shape}"


class Stationary(eqx.Module):
    """A constant master equation, and how to find where it ends."""

    model: Model
    start: Start | None
    tol: Numbers
    direct: bool = eqx.field(static=True)


def as_stationary(
    H: Any, jumps: Any, rates: Any, rho0: Any, tol: Any, direct: Any, largest: int, solver: str
) -> Stationary:
    H = as_hermitian(as_time_operator(H, "H"), solver)
    n, jumps = H.shape[0], as_jumps(jumps, rates, H)
    if direct is not None and not isinstance(direct, bool | np.bool_):
        raise ValueError(f"`direct` must be True, False or None, got {direct!r}")
    if direct := n <= largest if direct is None else bool(direct):
        require_memory({f"the Lindbladian of {n} levels. Pass `direct=False`": 6 * n**4})
    else:
        require_memory({f"density matrices of {n} levels": (restart_length(n) + 30) * n**2})
    model = Model(H, jumps)
    if model.signals:
        raise ValueError(
            f"`H`, `jumps` and `rates` must be constant for `{solver}`, got a signal. Remove a "
            "carrier with `qd.RotatingFrame` and take `H(0)`, or evolve from a given `rho0` with "
            "`qd.mesolve` or `qd.correlation`"
        )
    start = None if rho0 is None else as_start(rho0, H, hermitian=True)
    return Stationary(model, start, as_tol(tol), bool(direct))


def steadystate(
    H: Any,
    jumps: Sequence[Any],
    *,
    rates: Any = None,
    rho0: Any = None,
    tol: Any = None,
    direct: bool | None = None,
) -> SteadyState:
    """The state in which the master equation of `mesolve` comes to rest.

    Args:
        H: A constant Hermitian operator.
        jumps: Constant operators, with their `rates`.
        rates: For each jump a number, at least 0. The default is 1.
        rho0: Where the steady state is not unique, the state to take the limit from. What
            oscillates for ever is averaged out.
        tol: The Frobenius error above which the result is not `ok`.
        direct: Whether to factorise the `(n², n²)` Lindbladian, or only to act with it. By default
            it is factorised up to 40 levels.

    Examples:
        >>> steady = qd.steadystate(qd.sigmax() / 2, [qd.destroy(2)])
        >>> print(f"{qd.expect(qd.number(2), steady.state):.4f}", steady.ok)
        0.3333 True
    """
    problem = as_stationary(H, jumps, rates, rho0, tol, direct, LARGEST_DIRECT, "steadystate")
    return run_compiled(solve_steady, problem)


@compiled
def solve_steady(problem: Stationary) -> SteadyState:
    liouvillian = Liouvillian(problem.model.superoperator(), problem.direct)
    x, error, status = settle(problem, liouvillian)
    residual = lax.stop_gradient(liouvillian.scale * norm(liouvillian(x)))
    return SteadyState(unpack(x), residual, error, marked(status), problem.tol)


def settle(problem: Stationary, liouvillian: Liouvillian) -> tuple[Array, Array, Array]:
    """The packed steady state, its error and its status."""
    start, tol = problem.start, lax.stop_gradient(problem.tol)
    checks = {Status.BAD_OPTION: (tol > 0) & all_finite(tol)}
    if start is None:
        x, error, unique = _unique(liouvillian)
    else:
        x, error = _limit(liouvillian, start.columns()[:, 0, 0], tol)
        checks[Status.BAD_STATE], unique = all_finite(start.array), jnp.bool_(True)
        checks[Status.NOT_HERMITIAN] = start.is_hermitian(tol)
    found = {
        Status.INACCURATE: error <= tol,
        Status.STEP_LIMIT: all_finite(x),
        Status.NOT_UNIQUE: unique,
    }
    status = jnp.maximum(problem.model.status(), worst_failed(checks))
    status = jnp.where(status > 0, status, worst_failed(found))
    x, error = spoil(status[None], (x, error[None]))
    return x, error[0], status


def _unique(liouvillian: Liouvillian) -> tuple[Array, Array, Array]:
    """The steady state of trace one, its error, and whether there is no other."""
    eye, zero = liouvillian.identity, jnp.zeros_like(liouvillian.scale)
    solver = liouvillian.solver(zero, bordered=True)
    b = eye * liouvillian.typical_rate() / liouvillian.size
    x = solver.solve(b)

    # Inverse iteration finds how much a residual can be amplified.
    frozen = lax.stop_gradient(liouvillian).solver(zero, bordered=True)

    def amplify(probe: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        answer = frozen.attempt(probe)
        return answer / norm(answer), (norm(answer), norm(probe - frozen.apply(answer)))

    probe = scrambled(len(eye))
    _, (gains, misses) = lax.scan(amplify, probe / norm(probe), length=2)
    found = lax.stop_gradient(x)
    residual = norm(b - frozen.apply(found)) + 2 * roundoff() * norm(found)
    unique = (gains.max() * roundoff() * len(eye) ** 0.25 < _SINGULAR) & (
        misses[0] < 0.03 / liouvillian.size
    )
    if liouvillian.matrix is None:
        # If even the state was not found, the solver is to blame.
        unique |= ~all_finite(found)
    return x, lax.stop_gradient(2 * gains.max() * residual), unique


def _limit(liouvillian: Liouvillian, initial: Array, tol: Array) -> tuple[Array, Array]:
    """The limit from `initial`, and its error relative to that state's trace norm or so.

    Implicit Euler steps keep whatever is conserved and damp the rest. They are as long as
    rounding allows, since it too acts for their length.
    """
    noise = roundoff() * (_IMPLICIT_STEPS if liouvillian.matrix is not None else 5 * AIM)
    rate = (4 * noise / tol).clip(noise**0.75, 1e-3)
    solver = liouvillian.solver(rate, bordered=False, near=True)

    def step(x: Array, _: None) -> tuple[Array, Array]:
        after = solver.solve(rate * x)
        return after, norm(lax.stop_gradient(after - x))

    x, changes = lax.scan(step, initial, length=_IMPLICIT_STEPS)
    size = lax.stop_gradient(jnp.maximum(norm(x), norm(initial)))
    floor = noise / rate * size
    # What is left if the changes go on shrinking as they last did.
    ratio = jnp.minimum(changes[-1] / changes[-2], 1)
    left = jnp.where(changes[-1] > floor / 4, jnp.minimum(changes[-1] / (1 - ratio), 2 * size), 0)
    # A jump that is too weak to act within these steps would pass for a conservation law.
    for sandwich in lax.stop_gradient(liouvillian.kernel.sandwiches):
        strength = sandwich.weight * sandwich.left.bound() ** 2 / liouvillian.scale
        left = jnp.where((strength > 0) & (strength < rate), 2 * size, left)
    return x, jnp.where(size > 0, (floor + left) / size, 0)
