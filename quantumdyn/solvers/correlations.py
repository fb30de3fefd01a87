"""Two-time correlations, by the quantum regression theorem, and emission spectra."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import all_finite, as_numbers, is_traced
from .._precision import complex_dtype, roundoff
from ..errors import Status, has_failed
from ..methods import Method
from ..operators.constant import Operator, as_constant, common_dims
from ..operators.driven import Term, as_time_operator
from ..operators.superoperator import pack_general, unpack
from .arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_like,
    as_options,
    as_times,
    terms_status,
    worst_failed,
)
from .calling import compiled, run_compiled
from .choice import general_method
from .densities import Start, as_start, require_room
from .dissipation import Model, as_jumps
from .lindblad import solve_density
from .marks import marked
from .problem import replace
from .resolvent import AIM, Liouvillian, norm
from .result import Outcome
from .steady import LARGEST_DIRECT, LinearOutcome, Stationary, as_stationary, settle, solve_steady
from .verdicts import spoil

# Lower than for one steady state, since each frequency needs a factorisation of its own.
_LARGEST_DIRECT_SPECTRUM = 20


class Correlation(Outcome):
    """What `correlation` returns.

    Attributes:
        times: The values of t.
        delays: The values of τ.
        values: `(delays,)` complex numbers, or `(times, delays)` if `times` were given.
        error: The error of the state at t plus that of its evolution over τ, as in `mesolve`.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    times: Array
    delays: Array
    values: Array
    error: Array
    status: Array
    tol: Array

    @property
    def _contents(self) -> str:
        return f"values {self.values.shape}"


def correlation(
    H: Any,
    rho0: Any,
    delays: Any,
    jumps: Sequence[Any],
    A: Any,
    B: Any,
    *,
    C: Any = None,
    times: Any = None,
    rates: Any = None,
    tol: Any = None,
    method: Method | None = None,
    max_steps: int = MAX_STEPS,
) -> Correlation:
    """⟨A(t + τ) B(t)⟩, or with `C` ⟨C(t) A(t + τ) B(t)⟩, under the master equation of `mesolve`.

    Args:
        H: An operator, a matrix, or a sum of signal × operator.
        rho0: The state at the first of `times`, or None for the steady state.
        delays: The values of τ, sorted and at least 0.
        jumps: The operators L of `mesolve`, with their `rates`.
        A: The operator at t + τ. Like `B` and `C`, it may depend on time.
        B: The operator at t, on the right.
        C: An operator at t, on the left.
        times: The values of t, sorted. Without them, t is 0.
        tol: The largest error of the state at t plus that of its evolution over τ.

    The other arguments are those of `mesolve`.

    Examples:
        >>> a = qd.destroy(2)
        >>> g1 = qd.correlation(0 * a, qd.basis(2, 1), [0, 2], [a], a.dag(), a)
        >>> print(f"{g1.values[1].real:.4f}")
        0.3679
    """
    H = as_time_operator(H, "H")
    options = as_options([0.0] if times is None else times, tol, method, True, max_steps)
    if np.ndim(delays) == 0:
        raise ValueError(f"`delays` must be a list of times, got {delays!r}")
    delays = as_times(delays, "delays")
    if not is_traced(delays) and not (np.diff(delays, prepend=0) >= 0).all():
        raise ValueError(
            "`delays` must be sorted and at least 0. For an earlier A, conjugate ⟨B†(t + τ) A†(t)⟩"
        )
    operators = [
        x if x is None else as_like(x, name, H) for x, name in zip((A, B, C), "ABC", strict=True)
    ]
    require_room(H, options, matrices=2 * min(len(options.times), 16))
    start: Start | Stationary
    if rho0 is None:
        start = as_stationary(H, jumps, rates, None, options.tol, None, LARGEST_DIRECT, "rho0=None")
        model = start.model
    else:
        start, model = as_start(rho0, H), Model(H, as_jumps(jumps, rates, H))
    options = options.or_method(general_method(model.signals))
    found = run_compiled(_correlate, model, start, operators, delays, options)
    return replace(found, values=found.values[0]) if times is None else found


@compiled
def _correlate(
    model: Model, start: Start | Stationary, operators: list[Any], delays: Array, options: Options
) -> Correlation:
    (A, B, C), times = operators, options.times
    halved = replace(options, tol=options.tol / 2)
    first: Any
    if isinstance(start, Stationary):
        first = solve_steady(replace(start, tol=halved.tol))
        states = jnp.broadcast_to(first.state, (len(times), *first.state.shape))
    elif len(times) == 1:
        first, states = None, start.matrix()[None]
    else:
        first = solve_density(model, start, Observables(), halved)
        states = first.states
    moving = bool(model.signals) or any(s is not None for s, _ in A._terms)

    def onward(t: Array, rho: Array) -> Any:
        kicked = B(t) @ rho if C is None else B(t) @ rho @ C(t)
        later = jnp.pad(delays, (1, 0))
        # Without signals the clock may start again, which lets all t share their steps.
        stretch = replace(halved, times=t + later if moving else later, save_states=False)
        return solve_density(model, Start(kicked, False), Observables(("A",), (A,)), stretch)

    second = jax.vmap(onward)(times, states)
    error, status = second.error.max(), second.status.max()
    earlier = terms_status([term for x in (B, C) if x is not None for term in x._terms])
    if first is not None:
        error, earlier = error + first.error, jnp.maximum(earlier, first.status)
    # A failure at t shows later only as a bad state.
    status = jnp.where(has_failed(earlier), earlier, jnp.maximum(earlier, status))
    values = second.expect["A"][:, 1:]
    return Correlation(times, delays, values, error, marked(status), options.tol)


class Spectrum(LinearOutcome):
    """What `spectrum` returns.

    Attributes:
        omegas: The angular frequencies.
        values: The incoherent spectrum at `omegas`. It integrates to 2π(⟨A†A⟩ - `coherent`).
        coherent: |⟨A⟩|², which adds a line 2π · `coherent` · δ(ω).
        error: An estimate of the relative error of the linear equations behind `values`.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    omegas: Array
    values: Array
    coherent: Array
    error: Array
    status: Array
    tol: Array

    @property
    def _contents(self) -> str:
        return f"values {self.values.shape}"


def spectrum(
    H: Any,
    omegas: Any,
    jumps: Sequence[Any],
    A: Any,
    *,
    rates: Any = None,
    rho0: Any = None,
    tol: Any = None,
    direct: bool | None = None,
) -> Spectrum:
    """The emission spectrum ∫ exp(-iωτ) ⟨δA†(τ) δA(0)⟩ dτ in the steady state, with δA = A - ⟨A⟩.

    Args:
        H: A constant Hermitian operator.
        omegas: The angular frequencies ω. Each is one linear equation, so they may be any list.
        jumps: Constant operators, with their `rates`.
        A: The constant operator that emits.
        rates: For each jump a number, at least 0. The default is 1.
        rho0: As for `steadystate`, where that is not unique.
        tol: The relative error of the linear equations above which the result is not `ok`.
        direct: As for `steadystate`, but the default only up to 20 levels.

    Examples:
        >>> a = qd.destroy(2)
        >>> line = qd.spectrum(3 * qd.number(2), [3.0], [a, a.dag()], a)
        >>> print(f"{line.values[0]:.4f}")
        1.0000
    """
    problem = as_stationary(
        H, jumps, rates, rho0, tol, direct, _LARGEST_DIRECT_SPECTRUM, "spectrum"
    )
    A = as_constant(A, "A")
    common_dims(problem.model.hamiltonian, A, "`H` and `A`")
    return run_compiled(_emit, problem, A, as_numbers(omegas, "omegas", real=True, ndim=1))


@compiled
def _emit(problem: Stationary, A: Operator, omegas: Array) -> Spectrum:
    liouvillian = Liouvillian(problem.model.superoperator(), problem.direct)
    x, error, status = settle(problem, liouvillian)
    rho = unpack(x)
    rho /= jnp.trace(rho)
    mean = jnp.trace(A @ rho)
    b, matrix = pack_general(A @ rho - mean * rho), A.to_dense()

    def at(omega: Array) -> tuple[Array, Array]:
        shift = 1j * (omega / liouvillian.scale).astype(complex_dtype())
        answer = liouvillian.solver(shift, bordered=True).solve(b)
        gain = lax.stop_gradient(norm(answer) / jnp.maximum(norm(b), jnp.finfo(omega.dtype).tiny))
        return 2 * (matrix.conj() * unpack(answer)).sum().real / liouvillian.scale, gain

    values, gains = lax.map(at, omegas, batch_size=max(2**16 // liouvillian.size**4, 1))
    error += roundoff() * (4 if problem.direct else AIM) * gains.max(initial=0)
    found = {Status.INACCURATE: error <= problem.tol, Status.STEP_LIMIT: all_finite(values)}
    if problem.direct:
        found[Status.NOT_FINITE] = found.pop(Status.STEP_LIMIT)
    given = jnp.maximum(
        terms_status([Term(None, A)]), worst_failed({Status.BAD_OPTION: all_finite(omegas)})
    )
    status = jnp.maximum(status, given)
    status = jnp.where(has_failed(status), status, worst_failed(found))
    values = spoil(status[None], values)
    return Spectrum(omegas, values, (mean * mean.conj()).real, error, marked(status), problem.tol)
