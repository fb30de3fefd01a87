"""Emission spectra, from the resolvent of the Lindbladian."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import all_finite, as_numbers, namespace, without_derivatives
from .._precision import roundoff
from ..equations.dissipation import Model
from ..errors import Status, in_sequence, worse
from ..linalg.either import matmul
from ..linalg.refinement import deepest
from ..operators.constant import Operator, OperatorLike, as_constant, common_dims
from ..operators.driven import Term
from ..operators.inputs import NumbersLike
from ..operators.jumps import Rates
from ..operators.liouvillians import GeneratorLike, JumpsLike
from ..solvers.arguments import terms_status, worst_failed
from ..solvers.foreign import public_solver
from ..solvers.marks import marked
from .arguments import Stationary, as_constant_model, as_stationary, solver
from .lines import split_off_lines
from .liouvillian import AIM, SHALLOWEST
from .resolvent import fullest_level
from .responses import Probe, responses
from .small_values import drowned, relative
from .steady import LinearOutcome, settle, unless_failed, with_checked_cutoff
from .unique import drifts_by_rounding

# Lower than for one steady state, since each frequency needs a factorisation of its own.
_LARGEST_DIRECT_SPECTRUM = 20
# The width, in roundings of 𝓛, that keeps the equation regular on a sharp line.
_LEAST_WIDTH = 1000


class Spectrum(LinearOutcome):
    """What `spectrum` returns. Its `stats` are like those of a `SteadyState`.

    Attributes:
        omegas: The angular frequencies.
        values: The spectrum at `omegas`, without its sharp lines. It integrates to
            2π(⟨A†A⟩ - `coherent` - `oscillating`).
        coherent: The weight of the line 2π · `coherent` · δ(ω). It is |⟨A⟩|², plus the variance of
            any conserved part of A.
        oscillating: The weight of sharp lines at other frequencies, from whatever oscillates for
            ever. Unless it is zero, the result is not `ok`.
        noise: An estimate, on the high side, of the absolute error of each of `values`.
        error: The error of `values` relative to the largest of them. Also, no value is off by more
            than √`error` of its own size.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    omegas: Array
    values: Array
    coherent: Array
    oscillating: Array
    noise: Array
    error: Array
    status: Array
    tol: Array

    @property
    def _contents(self) -> str:
        return f"values {self.values.shape}"

    def _shortfall(self, missed: np.ndarray) -> str:
        if (weight := np.broadcast_to(self.oscillating, missed.shape)[missed].max()) > 0:
            return (
                f"`values` lack sharp lines of weight {weight:.3g} away from ω = 0: a part of `A` "
                "oscillates for ever, or too long to tell. Give that part a small decay among "
                "`jumps`, or see it in `qd.correlation`."
            )
        if self.values.size == 0:
            return super()._shortfall(missed)
        return (
            f"{self._excess(missed)}. {drowned(self.values, self.noise, missed)}, from a line that "
            f"is very narrow or from terms that nearly cancel. {self._cure}."
        )


@public_solver(needs_hermitian=True, samples_at=None)
def spectrum(
    H: GeneratorLike,
    omegas: NumbersLike,
    jumps: JumpsLike,
    A: OperatorLike,
    *,
    rates: Rates | None = None,
    rho0: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    direct: bool | None = None,
) -> Spectrum:
    """The emission spectrum ∫ exp(-iωτ) ⟨δA†(τ) δA(0)⟩ dτ in the steady state, with δA = A - ⟨A⟩.

    Args:
        H: A constant Hermitian operator, or a constant superoperator.
        omegas: The angular frequencies ω, in any order and with any spacing.
        jumps: Constant operators, with their `rates`.
        A: The constant operator that emits.
        rates: For each jump a number, at least 0. The default is 1.
        rho0: As for `steadystate`, where that is not unique.
        tol: The error, relative to the largest value, above which the result is not `ok`.
        direct: As for `steadystate`.

    Returns:
        A `Spectrum`, with `(len(omegas),)` real `values`, and |⟨A⟩|² as `coherent`.

    Examples:
        >>> a = qd.destroy(2)
        >>> line = qd.spectrum(3 * qd.number(2), [3.0], [a, a.dag()], a)
        >>> print(f"{line.values[0]:.4f}")
        1.0000
    """
    model = as_constant_model(H, jumps, rates, "spectrum")
    problem = as_stationary(model, rho0, tol, direct, _LARGEST_DIRECT_SPECTRUM)
    A = as_constant(A, "A")
    common_dims(model.hamiltonian, A, "`H` and `A`")
    return _emit(problem, A, as_numbers(omegas, "omegas", real=True, ndim=1))


@solver
def _emit(problem: Stationary, A: Operator, omegas: Array) -> Spectrum:
    liouvillian, tol = problem.liouvillian(), without_derivatives(problem.tol)
    xp, steady = namespace(liouvillian.scale), settle(problem, liouvillian)
    rho = liouvillian.as_matrix(steady.state)
    trace = xp.trace(rho)
    rho, matrix = rho / trace, np.asarray(A) if liouvillian.on_host else A.to_dense()
    mean = (matrix.T * rho).sum()
    fluctuation = matrix - mean * xp.eye(len(matrix), dtype=matrix.dtype)
    source = liouvillian.as_vector(matmul(fluctuation, rho))
    # ⟨A†⟩ is not the conjugate of ⟨A⟩ if the state is not Hermitian.
    of_adjoint = mean.conj() if liouvillian.is_lindblad else (matrix.conj() * rho).sum()
    reader = liouvillian.as_vector(
        matrix - of_adjoint.conj() * xp.eye(len(matrix), dtype=matrix.dtype)
    ).conj()
    variance = abs(without_derivatives(reader * source).sum())

    coherent, oscillating = (mean * of_adjoint).real, xp.zeros_like(tol)
    if problem.parameters is not None:
        assert isinstance(problem.model, Model)
        lines = split_off_lines(
            problem.model, problem.parameters, liouvillian, rho, reader, source, tol
        )
        reader, source, at_zero, oscillating = lines
        coherent += at_zero

    # Under a weak drive ⟨A†A⟩ and |⟨A⟩|² nearly cancel, and their errors stay.
    sizes = abs(without_derivatives(fluctuation))
    errors = steady.element_errors(liouvillian) / abs(without_derivatives(trace))
    source_noise = (sizes * matmul(sizes, errors)).sum()
    # The rounding of the mean enters squared.
    source_noise += xp.where(source_noise > 0, xp.square(4 * roundoff() * abs(mean)), 0)
    largest = abs(without_derivatives(source)).max()
    unit = xp.where(largest > 0, largest, 1)
    source /= unit.astype(source.dtype)
    # Emission starts from levels that the steady state may leave empty.
    checked = with_checked_cutoff(problem, steady.status, abs(source))
    share = xp.clip(xp.nan_to_num(AIM * variance / (sizes.max() * unit)), roundoff(), 1)
    depth = xp.maximum(SHALLOWEST * roundoff() * share, deepest())

    has_poles = problem.parameters is not None or not liouvillian.is_lindblad
    shifts = (
        1j * (omegas / liouvillian.scale).astype(source.dtype)
        + has_poles * _LEAST_WIDTH * roundoff()
    )
    # A narrow line may be far brighter in the state's error than in the state.
    is_unique = problem.parameters is None
    drifts = drifts_by_rounding(liouvillian, steady.state) if is_unique else 0 * rho[None]
    source_errors = liouvillian.as_vector(matmul(fluctuation[None], drifts))
    source_errors = without_derivatives(source_errors) / unit.astype(source.dtype)
    pin = fullest_level(steady.state)
    probe = Probe(source, source_errors, reader, without_derivatives(depth), pin, tol)
    found, gains, misses, inherited = responses(liouvillian, probe, shifts)
    values = 2 * found.real * unit / liouvillian.scale
    # The first two both estimate what the rounding of the state does.
    noise = xp.maximum(gains * source_noise, inherited * unit) + misses * unit
    noise = without_derivatives(2 * noise / liouvillian.scale)

    heights = abs(without_derivatives(values))
    noise += steady.error * heights
    error = xp.maximum(
        relative(noise.max(initial=0), heights.max(initial=0)),
        relative(noise, heights).max(initial=0) ** 2,
    )
    error = without_derivatives(xp.maximum(steady.error, error) + relative(oscillating, variance))

    unsolved = Status.NOT_FINITE if liouvillian.factorises else Status.STEP_LIMIT
    of_values = worst_failed({Status.INACCURATE: error <= tol, unsolved: all_finite(values)})
    given = worse(
        terms_status([Term(None, A)]), worst_failed({Status.BAD_OPTION: all_finite(omegas)})
    )
    status = in_sequence(worse(checked, given), of_values)
    (values,) = unless_failed(status, [values])
    engine, method = problem.labels(liouvillian)
    results = omegas, values, coherent, oscillating, noise, error, marked(status), problem.tol
    return Spectrum(*results, _seen=steady.seen, _method=method, _engine=engine)
