"""Emission spectra, from the resolvent of the Lindbladian."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import all_finite, as_numbers
from .._precision import roundoff
from ..engines.status import nan_where_failed
from ..errors import Status, in_sequence, worse
from ..linalg.batches import map_in_batches
from ..linalg.refinement import deepest
from ..linalg.spectral import matmul
from ..operators.constant import Operator, as_constant, common_dims
from ..operators.driven import Term
from ..operators.dropped import FOR_EVER
from ..operators.superoperator import pack_general, unpack
from ..solvers.arguments import terms_status, worst_failed
from ..solvers.calling import compiled, run_compiled
from ..solvers.marks import marked
from .lines import split_off_lines
from .resolvent import AIM, SHALLOWEST, Liouvillian, Resolvent, fullest_level, norm
from .small_values import drowned, relative
from .steady import LinearOutcome, Stationary, as_stationary, settle

# Lower than for one steady state, since each frequency needs a factorisation of its own.
_LARGEST_DIRECT_SPECTRUM = 20
# The width, in roundings of 𝓛, that keeps the equation regular on a sharp line.
_LEAST_WIDTH = 1000


class Spectrum(LinearOutcome):
    """What `spectrum` returns. The `"method"` in `stats` is `"LU"` or `"GMRES"`.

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
        tol: The error, relative to the largest value, above which the result is not `ok`.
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
    steady, tol = settle(problem, liouvillian), lax.stop_gradient(problem.tol)
    trace = (liouvillian.identity * steady.packed).sum()
    rho, matrix = unpack(steady.packed / trace), A.to_dense()
    mean = jnp.trace(A @ rho)
    fluctuation = matrix - mean * jnp.eye(len(matrix), dtype=matrix.dtype)
    reader, source = pack_general(fluctuation).conj(), pack_general(matmul(fluctuation, rho))
    variance = jnp.abs(lax.stop_gradient(reader * source).sum())

    coherent, oscillating, width = (mean * mean.conj()).real, jnp.zeros_like(tol), 0.0
    if problem.parameters is not None:
        lines = split_off_lines(
            problem.model, problem.parameters, liouvillian, rho, reader, source, tol
        )
        reader, source, at_zero, oscillating = lines
        coherent, width = coherent + at_zero, _LEAST_WIDTH * roundoff()

    # Under a weak drive ⟨A†A⟩ and |⟨A⟩|² nearly cancel, and their errors stay.
    sizes = jnp.abs(lax.stop_gradient(fluctuation))
    source_noise = (sizes * matmul(sizes, steady.element_errors() / jnp.abs(trace))).sum()
    # The rounding of the mean enters squared.
    source_noise += jnp.where(source_noise > 0, jnp.square(4 * roundoff() * jnp.abs(mean)), 0)
    largest = jnp.abs(lax.stop_gradient(source)).max()
    unit = jnp.where(largest > 0, largest, 1)
    source /= unit.astype(source.dtype)
    # Emission starts from levels that the steady state may leave empty.
    times, kicked = jnp.array([0, FOR_EVER], tol.dtype), jnp.abs(source)[:, None, None]
    checked = problem.model.with_checked_envelopes(steady.status, times, [kicked])
    depth: Array | float = deepest()
    if not problem.direct:
        share = jnp.nan_to_num(AIM * variance / (sizes.max() * unit)).clip(roundoff(), 1)
        depth = SHALLOWEST * roundoff() * share

    def at(omega: Array) -> tuple[Array, Array]:
        shift = lax.complex(jnp.full_like(omega, width), omega / liouvillian.scale)
        resolvent = Resolvent(liouvillian, shift, bordered=True)
        answer = resolvent.solve(source, depth, pin=fullest_level(steady.packed))
        value = (reader * answer).sum()
        gain = norm(answer) / jnp.maximum(norm(source), 1)
        rounding = roundoff() * (2 + (4 if problem.direct else AIM) * gain)
        noise = gain * source_noise + rounding * jnp.abs(value) * unit
        return value.real * unit, lax.stop_gradient(noise)

    both = map_in_batches(at, omegas, max(2**16 // liouvillian.size**4, 1))
    values, noise = (2 * x / liouvillian.scale for x in both)
    heights = jnp.abs(lax.stop_gradient(values))
    noise += lax.stop_gradient(steady.error) * heights
    error = jnp.maximum(
        relative(noise.max(initial=0), heights.max(initial=0)),
        relative(noise, heights).max(initial=0) ** 2,
    )
    error = lax.stop_gradient(jnp.maximum(steady.error, error) + relative(oscillating, variance))

    unsolved = Status.NOT_FINITE if problem.direct else Status.STEP_LIMIT
    found = worst_failed({Status.INACCURATE: error <= tol, unsolved: all_finite(values)})
    given = worse(
        terms_status([Term(None, A)]), worst_failed({Status.BAD_OPTION: all_finite(omegas)})
    )
    status = in_sequence(worse(checked, given), found)
    results = (nan_where_failed(status[None], values), coherent, oscillating, noise, error)
    return Spectrum(
        omegas, *results, marked(status), problem.tol, _seen=steady.seen, _method=problem.method
    )
