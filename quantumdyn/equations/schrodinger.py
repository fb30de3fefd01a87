"""The Schrödinger equation, dψ/dt = -iH(t)ψ."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import Numbers, is_traced
from .._precision import complex_dtype, is_double, real_dtype
from ..devices.resources import require_memory
from ..engines.xla.primitive import solve
from ..engines.xla.problem import Amplitude, Observable, replace
from ..linalg import planes, shards
from ..linalg.elementary import phase_factor
from ..methods import Method
from ..operators.constant import Operator
from ..operators.driven import TimeOperator, as_moving
from ..operators.sharded import for_shards
from ..solvers.arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_observables,
    as_options,
    terms_status,
)
from ..solvers.calling import compiled, noted, run_compiled
from ..solvers.choice import method_for_kets
from ..solvers.cutoff.envelopes import with_checked_envelopes
from ..solvers.cutoff.grid_detunings import with_bounding_terms
from ..solvers.dispatch import Solver
from ..solvers.foreign import public_solver
from ..solvers.initial import initial_rounding, refuse_density_matrix
from ..solvers.placing import as_sharding, as_state, split_rows, with_split_diagonals
from ..solvers.prepare import prepare, schrodinger_equation
from ..solvers.result import Result, new_result
from ..solvers.truncation import watch_during
from ..states import require_dims
from .backward import forward, with_direction
from .native_kets import finish_kets, state_kets
from .periodic.motions import Kets
from .periodic.runs import evolve


@public_solver()
def sesolve(
    H: Any,
    psi0: Any,
    times: Any,
    *,
    period: ArrayLike | None = None,
    observables: Mapping[Any, Any] | None = None,
    tol: Any = None,
    method: Method | None = None,
    save_states: bool = True,
    max_steps: int = MAX_STEPS,
    devices: Any = None,
) -> Result:
    """Evolve a ket by i dψ/dt = Hψ, for a Hamiltonian `H` that need not be Hermitian.

    Args:
        H: An operator, a matrix, or a sum of signal × operator.
        psi0: The state at `times[0]`: a ket `(n,)`, or k kets as the columns of `(n, k)`.
        times: The times to save at, sorted. If they fall, the motion runs backward.
        period: With it, `H` from 0 to `period` repeats for ever, as in `floquet`, and a long run
            takes powers of one period's map. The period of a `Cosine` or `Phasor` is found without
            it, unless the frequency is traced.
        observables: Operators by name, constant or not, whose ⟨ψ|A|ψ⟩ go in `result.expect`.
            A `qd.Overlap` among them gives an amplitude instead.
        tol: The largest error of the state over all `times`, relative to its initial norm. The
            default is 1e-8 in double precision and 1e-4 in single.
        method: One of `qd.methods`. The default follows from the structure of `H`.
        save_states: Whether to keep the state at each time, and not only the last.
        max_steps: The most steps to try, beyond one for each save time and edge.
        devices: Those to split the state over, if it is too large for one. Their number must
            divide its length.

    Returns:
        A `Result`, with `(len(times), n)` `states` and `(len(times),)` values in `expect`. For k
            kets, both have a last axis of k.

    Examples:
        >>> H = qd.signals.Gaussian(1.0, 5.0, 1.0) * qd.sigmax() / 2
        >>> result = qd.sesolve(H, qd.basis(2, 0), [0, 10], observables={"z": qd.sigmaz()})
        >>> print(f"{result.expect['z'][-1]:.4f}", result.ok)
        -0.8051 True
    """
    H = as_moving(H, "H")
    require_dims(psi0, "psi0", H)
    sharding = as_sharding(devices, H.shape[0])
    given, psi0 = psi0, as_state(psi0, "psi0", sharding)
    refuse_density_matrix(psi0, "psi0", "sesolve")
    if len(psi0) != H.shape[0]:
        n = H.shape[0]
        raise ValueError(
            f"`psi0` must have shape ({n},) or ({n}, k) to match `H`, got {psi0.shape}"
        )
    named = as_observables(observables, H, kets=True)
    options = as_options(times, tol, method, save_states, max_steps)
    options = replace(options, sharding=sharding, initial_rounding=initial_rounding(given, psi0))
    return evolve_kets(H, psi0, named, options, period)


def evolve_kets(
    H: TimeOperator,
    psi0: Numbers | None,
    observables: Observables,
    options: Options,
    period: ArrayLike | None = None,
) -> Result:
    """`sesolve` on converted arguments. Without `psi0`, it evolves the identity."""
    options = with_direction(options, H, period)
    return noted(run_compiled(evolve, Kets(kets_of, H, psi0), observables, options, period), H)


def kets_of(
    H: TimeOperator, psi0: Numbers | None, observables: Observables, options: Options
) -> Result:
    """The same, without raising or warning of its status."""
    n = H.shape[0]
    numbers = options.on_each_device(2 * (n * n if psi0 is None else psi0.size))
    require_memory({f"states of {n} levels": 4 * numbers} | options.saved_numbers(numbers))
    return _KETS(H, None, psi0, observables, options)


def _for_xla(
    H: TimeOperator, _: None, psi0: Numbers | None, observables: Observables, options: Options
) -> tuple[TimeOperator, "CommonPhase | None", Numbers | None, Observables, Options]:
    n, sharding = H.shape[0], options.sharding
    columns = n if psi0 is None else psi0.size // n
    centred, offset = H._without_offset()
    centred, common = centred._map(Operator._fused), _common_phase(offset, options.times)
    fused = tuple(observable._map(Operator._fused) for observable in observables.operators)
    options = options.or_method(method_for_kets(centred, columns, split=sharding is not None))
    observables = replace(observables, operators=fused)
    if sharding is not None:
        centred, observables, options = with_split_diagonals(
            (centred, observables, options), sharding
        )
        psi0 = split_rows(psi0, sharding)
    return centred, common, psi0, observables, options


class CommonPhase(NamedTuple):
    """An energy taken out of H, as a part left to the device and the phase factors of the rest."""

    energy: Numbers
    factors: Numbers
    rounding: Numbers  # that of the factors


def _common_phase(offset: float, times: Numbers) -> CommonPhase | None:
    if is_double():
        return None
    if is_traced(times) or not np.isfinite(times).all():
        return CommonPhase(np.float64(offset), np.ones(len(times), complex), np.float64(0))
    angles = offset * (times[0] - times)
    return CommonPhase(np.float64(0), np.exp(1j * angles), 2.0**-51 * np.abs(angles).max())


@compiled
def _solve(*arguments: Any) -> Result:
    with shards.scope(arguments[-1].sharding):
        return _evolved(*arguments)


_KETS = Solver(state_kets, finish_kets, _for_xla, _solve)


def _evolved(
    H: TimeOperator,
    common: CommonPhase | None,
    psi0: Array | None,
    observables: Observables,
    options: Options,
) -> Result:
    given, saved_at, (H, forth) = H, options.times, forward(H, options)
    n, times = H.shape[0], forth.times
    # The columns of a propagator fill a grid to its edges from the start.
    watch = watch_during(times, H, grids=psi0 is not None)
    if psi0 is None:
        psi0 = jnp.eye(n, dtype=real_dtype())
    initial = planes.from_complex(jnp.asarray(psi0, complex_dtype()).reshape(len(psi0), -1))
    if watch:
        # So they do a ladder. Of a whole basis, only the columns of the lowest levels count.
        is_basis = psi0.shape == (n, n) and watch.grid is None
        watch = watch.for_states(initial, columns=watch.low_levels(n) if is_basis else None)
    status = terms_status(H._terms, observables.terms)
    equation = schrodinger_equation(H, status, centred=options.method.centres_energies)
    if common is not None:
        energy = common.energy if options.direction is None else options.direction * common.energy
        equation = equation._replace(shift=equation.shift + energy)
    measured = [
        (Amplitude if name in observables.overlaps else Observable)(
            for_shards(a._kernel), a.hermitian
        )
        for name, observable in zip(observables.names, observables.operators, strict=True)
        for _, a in observable._terms
    ]
    problem = prepare(equation, initial, measured, forth, watch)
    if common is not None:
        problem = problem.with_input_error(common.rounding)
    values, report = solve(problem.with_input_error(options.initial_rounding))
    kets = (initial, values.final, values.states)
    status = with_checked_envelopes(
        report.status, with_bounding_terms(given), options.rising_times, kets=kets
    )
    report = report._replace(status=status)

    phases = phase_factor(equation.shift * (times[0] - times))
    if common is not None:
        phases *= common.factors
    final = (phases[-1] * planes.to_complex(values.final)).reshape(psi0.shape)
    states = None
    if values.states is not None:
        states = (phases[:, None, None] * planes.to_complex(values.states)).reshape(-1, *psi0.shape)
        states = shards.split(states, 1)
    expect = observables.combine(values.expect, saved_at)
    expect |= {name: phases[:, None] * expect[name] for name in observables.overlaps}
    expect = {name: x.reshape(-1, *psi0.shape[1:]) for name, x in expect.items()}
    return new_result(options, states, shards.split(final), expect, report, H._dims, watch=watch)
