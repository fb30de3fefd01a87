"""Steady states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, all_finite, scrambled
from .._precision import roundoff
from ..devices.resources import require_memory
from ..engines.status import nan_where_failed
from ..equations.densities import Start, as_start
from ..equations.dissipation import Model, as_jumps
from ..errors import BadValueError, Status, StepLimitError, in_sequence, worse
from ..operators.driven import as_time_operator
from ..operators.dropped import FOR_EVER
from ..operators.superoperator import unpack
from ..operators.validity import screened
from ..solvers.arguments import as_hermitian, as_tol, worst_failed
from ..solvers.calling import compiled, run_compiled
from ..solvers.marks import marked
from ..solvers.result import Outcome
from ..solvers.truncation import Seen, judged, watch_for
from .faint_light import is_too_dim
from .limit_derivatives import Parameters
from .limits import judged_limit
from .resolvent import Liouvillian, Resolvent, fullest_level, norm, restart_length

LARGEST_DIRECT = 40
# Where rounding alone could move the state by this much, it is as good as not unique.
_SINGULAR = 0.02
_ROUNDINGS_OF_AN_ELEMENT = 4
# A vector of inverse iteration, and which elements of the state are not zero.
_Probe = tuple[Array, Array]


class LinearOutcome(Outcome):
    """The outcome of linear equations in a Lindbladian."""

    def _failure(self, status: Status, where: str) -> Exception:
        if status == Status.NOT_UNIQUE:
            single = "`qd.set_precision('double')`, " if self.error.dtype == np.float32 else ""
            return BadValueError(
                f"{where}the steady state is not unique, or its slowest decay is lost in the "
                "rounding of the largest frequency. If something is conserved, pass `rho0` to get "
                f"the limit from there. If not, use {single}a rotating frame or `direct=True`.",
                status,
            )
        if status != Status.STEP_LIMIT:
            return super()._failure(status, where)
        cure = "Pass `direct=True` if the memory allows, or evolve with `qd.mesolve`"
        return StepLimitError(f"{where}the iterative solver did not converge. {cure}.", status)

    @property
    def _cure(self) -> str:
        single = "`qd.set_precision('double')`, " if self.error.dtype == np.float32 else ""
        return (
            "Rounding at the largest frequency competes with the slowest decay: use "
            f"{single}a larger `tol`, or a rotating frame if `H` is not in one. A `rho0` costs "
            "digits too. For the state before a very slow decay acts, leave out its term or evolve "
            "with `qd.mesolve`"
        )


class SteadyState(LinearOutcome):
    """What `steadystate` returns. The `"method"` in `stats` is `"LU"` or `"GMRES"`.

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
    _is_too_dim: Array

    def _shortfall(self, missed: np.ndarray) -> str:
        if not np.asarray(self._is_too_dim)[missed].any():
            return super()._shortfall(missed)
        single = "`qd.set_precision('double')`, or " if self.error.dtype == np.float32 else ""
        return (
            "a jump fires so rarely that the populations behind its rate or its g² are too small "
            f"to resolve. Use {single}a stronger drive or pump, or none at all."
        )

    @property
    def _contents(self) -> str:
        return f"state {self.state.shape}"


class Stationary(eqx.Module):
    """A constant master equation, and how to find where it ends."""

    model: Model
    start: Start | None
    parameters: Parameters | None  # with a start
    tol: Numbers
    direct: bool = eqx.field(static=True)

    @property
    def method(self) -> str:
        return "LU" if self.direct else "GMRES"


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
    model = Model(screened(H), jumps)
    if model.signals:
        raise ValueError(
            f"`H`, `jumps` and `rates` must be constant for `{solver}`, got a signal. Remove a "
            "carrier with `qd.RotatingFrame` and take `H(0)`, or evolve from a given `rho0` with "
            "`qd.mesolve` or `qd.correlation`"
        )
    start = None if rho0 is None else as_start(rho0, H, hermitian=True)
    parameters = None if start is None else Parameters.of(model)
    return Stationary(model, start, parameters, as_tol(tol), bool(direct))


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

    Small elements are refined until they are right relative to their own size, as g² under a weak
    drive needs.

    Args:
        H: A constant Hermitian operator.
        jumps: Constant operators, with their `rates`.
        rates: For each jump a number, at least 0. The default is 1.
        rho0: Where the steady state is not unique, the state to take the limit from. What
            oscillates for ever is averaged out. A change that breaks a conservation law makes the
            limit jump, and the derivative by it is NaN.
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
    x, error, _, status, seen, is_dim = settle(problem, liouvillian)
    residual = lax.stop_gradient(liouvillian.scale * norm(liouvillian(x)))
    status = worse(status, worst_failed({Status.INACCURATE: ~is_dim}))
    values = unpack(x), residual, error, marked(status), problem.tol, is_dim
    return SteadyState(*values, _seen=seen, _method=problem.method)


class Settled(NamedTuple):
    """A steady state, with what is known of its error."""

    packed: Array
    error: Array
    floor: Array  # the absolute error that refinement left in the elements
    status: Array
    seen: Seen | None
    is_too_dim: Array

    def element_errors(self) -> Array:
        """Those that differ from element to element, and so stay where terms cancel.

        The rest of `error` lies along slow modes, and changes a result in proportion.
        """
        sizes = jnp.abs(unpack(lax.stop_gradient(self.packed)))
        is_exact = (sizes == 0) & ~self.is_too_dim
        return jnp.where(is_exact, 0, _ROUNDINGS_OF_AN_ELEMENT * roundoff() * sizes + self.floor)


def settle(problem: Stationary, liouvillian: Liouvillian) -> Settled:
    model, start, tol = problem.model, problem.start, lax.stop_gradient(problem.tol)
    checks = {Status.BAD_OPTION: (tol > 0) & all_finite(tol)}
    if start is None:
        x, error, gain, unique = _unique(liouvillian, tol)
    else:
        assert problem.parameters is not None
        initial = start.columns()[:, 0, 0]
        x, error, gain = judged_limit(model, problem.parameters, problem.direct, initial, tol)
        error += 0 if start.rounding is None else start.rounding
        checks[Status.BAD_STATE], unique = all_finite(start.array), jnp.bool_(True)
        checks[Status.NOT_HERMITIAN] = start.is_hermitian(tol)

    # What refinement leaves in an empty level would pass for a very dim light, so it goes.
    floor = gain * liouvillian.depth(x, tol) * jnp.abs(lax.stop_gradient(x)).max()
    cutoff = jnp.where(floor < roundoff() ** 2, floor, 0)
    is_dim = is_too_dim(*lax.stop_gradient((liouvillian, x, cutoff)), tol, start is not None)
    x -= lax.stop_gradient(jnp.where(jnp.abs(x) < cutoff, x, 0))

    found = {
        Status.INACCURATE: error <= tol,
        Status.STEP_LIMIT: all_finite(x),
        Status.NOT_UNIQUE: unique,
    }
    status = worse(model.status(), worst_failed(checks))
    status = in_sequence(status, worst_failed(found))
    watch = watch_for(model.hamiltonian, model.jumps)
    seen = None if watch is None else watch.look(unpack(x), density=True)
    x, error = nan_where_failed(status[None], (x, error[None]))
    status = model.with_checked_envelopes(
        judged(status, seen), jnp.array([0, FOR_EVER], tol.dtype), [x[:, None, None]]
    )
    return Settled(x, error[0], floor, status, seen, is_dim)


def _unique(liouvillian: Liouvillian, tol: Array) -> tuple[Array, Array, Array, Array]:
    """The steady state of trace one, its error, the condition number, and whether it is unique."""
    eye, frozen = liouvillian.identity, lax.stop_gradient(liouvillian)
    resolvent = Resolvent(liouvillian, jnp.zeros_like(liouvillian.scale), bordered=True)
    border, rows = resolvent.border, resolvent.row_sizes

    # The first solve gives the state's large elements. Then two steps of inverse iteration find
    # how much an error in the equations, each relative to its own size, can be amplified.
    # A factorisation keeps the zeros that a symmetry gives, so two more steps leave those out.
    generic = scrambled(len(eye))

    def solve(carry: _Probe, step: Array) -> tuple[_Probe, tuple[Array, Array, Array]]:
        probe, filled = carry
        probe = jnp.where(step == 1, generic, jnp.where(step == 3, generic * filled, probe))
        b = jnp.where(step == 0, border * eye / liouvillian.size, rows * probe / norm(probe))
        answer, converged = resolvent.attempt(b)
        miss = norm((b - resolvent.apply(answer)) / rows)
        return (answer, jnp.where(step == 0, answer != 0, filled)), (answer, miss, converged)

    steps = jnp.arange(3 if frozen.matrix is None else 5)
    (_, filled), (answers, misses, converged) = lax.scan(solve, (generic, generic != 0), steps)
    rough, gain = answers[0], jnp.maximum(norm(answers[1]), norm(answers[2]))

    pin = fullest_level(rough)
    x = resolvent.solve(
        border * pin,
        frozen.depth(rough, tol),
        pin=pin,
        guess=lambda b: jnp.where(converged[0], rough * ((eye * b).sum() / border), np.nan),
    )
    x /= (eye * x).sum()

    found = lax.stop_gradient(x)
    noise = found if frozen.matrix is None else frozen.terms()(found) / rows
    left, felt = frozen(found) / rows, gain
    if frozen.matrix is not None:
        # If the filled elements form a closed block of the equations, and no error arises outside
        # it, a slow mode elsewhere amplifies nothing. The tunnelling of a cat state is one.
        is_closed = (filled | (jnp.vstack([answers[3:], left[None], noise[None]]) == 0)).all()
        within = jnp.maximum(norm(answers[3]), norm(answers[4]))
        felt = jnp.where(is_closed & ~filled.all(), within, gain)
    error = 2 * felt * (norm(left) + 2 * roundoff() * norm(noise)) + 4 * roundoff() * norm(found)
    unique = (gain * roundoff() * len(eye) ** 0.25 < _SINGULAR) & (
        misses[1] < 0.03 / liouvillian.size
    )
    if frozen.matrix is None:
        # If even the state was not found, the solver is to blame.
        unique |= ~all_finite(found)
    return x, error, gain, unique
