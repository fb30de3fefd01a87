"""Floquet quasienergies and modes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, as_numbers, is_traced, namespace, without_derivatives
from .._precision import roundoff
from .._staging import is_staging
from ..devices.naming import default_device
from ..engines.status import nan_where_failed
from ..engines.xla.problem import replace
from ..equations.periodic.periods import all_repeat
from ..equations.schrodinger import kets_of
from ..errors import Status, failure, has_failed, worse
from ..linalg.elementary import phase_factor
from ..linalg.spectral import with_fixed_phases
from ..linalg.split import Split
from ..methods import Method
from ..operators.coefficients import as_written
from ..operators.driven import TimeOperator, as_time_operator
from ..operators.explicit import Dense
from ..signals.checks import positive
from ..solvers.arguments import (
    MAX_STEPS,
    Observables,
    Options,
    as_hermitian,
    as_options,
    worst_failed,
)
from ..solvers.calling import compiled, run_compiled
from ..solvers.dispatch import as_arrays
from ..solvers.foreign import public_solver
from ..solvers.marks import covered
from ..solvers.result import Outcome, StepCounts, answering_for_all
from ..solvers.truncation import judged
from .levels import levels_of_cayley
from .splitting_levels import lowest_members

# Two modes mix by the propagator's error over the gap between them. So that is solved to this
# share of `tol`, but to no fewer than so many roundings.
_FOR_SMALL_GAPS, _FEWEST_ROUNDINGS = 1e-5, 1000


class Floquet(Outcome):
    """What `floquet` returns. Its `stats` are those of the propagator over one period.

    Attributes:
        quasienergies: `(n,)` values from -π/period to π/period, lowest first.
        modes: The periodic modes as columns: `(n, n)` at t = 0, or `(times, n, n)`.
        error: That of the propagator's columns. A quasienergy is off by about this over the period.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    quasienergies: Array
    modes: Array
    error: Array
    status: Array
    tol: Array
    _mixing: Array

    def _shortfall(self, missed: np.ndarray) -> str:
        if self._misses_tol(missed):
            return super()._shortfall(missed)
        single = "`qd.set_precision('double')`, " if self.error.dtype == np.float32 else ""
        return (
            "two quasienergies lie so close that their modes may be mixed by "
            f"{np.asarray(self._mixing)[missed].max():.1e}, more than the root of `tol`. The "
            f"quasienergies hold. Use {single}the default `method`, or move away from the crossing."
        )

    @property
    def _contents(self) -> str:
        return f"modes {self.modes.shape}"


@public_solver(needs_hermitian=True, samples_at=None)
def floquet(
    H: Any,
    period: Any,
    *,
    times: Any = None,
    tol: Any = None,
    method: Method | None = None,
    max_steps: int = MAX_STEPS,
) -> Floquet:
    """The solutions exp(-iεt) · mode(t) of a Hermitian `H` whose part from 0 to `period` repeats.

    At t = 0 each mode's largest element is real and positive. Derivatives at a degenerate
    quasienergy are as in `eigenstates`: NaN for the members of a level that the change splits.

    Args:
        H: A Hermitian operator, constant or not.
        period: The length of the part that repeats. A tone that goes on must repeat in it.
        times: When to give the modes, in any order and any period. The default is t = 0 alone.
        tol: The largest error of each column of the propagator over one period.

    The other options are those of `sesolve`.

    Returns:
        A `Floquet`, with `(n,)` `quasienergies` ε, and `modes` as the columns of `(n, n)`, or with
            `times` of `(len(times), n, n)`.

    Examples:
        >>> H = qd.sigmaz() / 2 + qd.signals.Cosine(0.01, 1.0) * qd.sigmax()
        >>> low, high = qd.floquet(H, 2 * np.pi).quasienergies
        >>> print(f"{1 - (high - low):.4f}")
        0.0100
    """
    H = as_hermitian(as_time_operator(H, "H"), "floquet")
    moments = np.zeros(0) if times is None else as_numbers(times, "times", real=True, ndim=1)
    options = as_options([0.0], tol, method, times is not None, max_steps)
    arguments = H, positive(period, "period"), moments, options
    is_plain = not is_traced(arguments) and not is_staging() and default_device().platform == "cpu"
    return run_compiled(_solve if is_plain else _solve_compiled, *arguments)


def _solve(H: TimeOperator, period: Numbers, times: Numbers, options: Options) -> Floquet:
    """With concrete numbers it is worked out in NumPy, and compiles nothing of its own."""
    xp = namespace(period)
    with np.errstate(invalid="ignore"):  # The solve reports times that are not finite.
        within = times - xp.floor(without_derivatives(times / period)) * period
    within = xp.where(within < 0, 0, xp.where(within > period, period, within))
    order = xp.argsort(within)
    saves = xp.concatenate([xp.zeros(1, period.dtype), within[order], period[None]])
    tol = aim = options.tol
    if options.method is None:
        tight = xp.maximum(_FOR_SMALL_GAPS * tol, _FEWEST_ROUNDINGS * roundoff())
        aim = xp.asarray(xp.minimum(tol, tight), tol.dtype)
    result = kets_of(H, None, Observables(), replace(options, times=saves, tol=aim))
    repeats = all_repeat([signal for signal, _ in H._terms if signal is not None], period)
    of_period = worst_failed({Status.NOT_PERIODIC: xp.asarray(repeats)})
    status = worse(xp.asarray(result.status), of_period)
    if xp is np and has_failed(status):
        raise failure(Status(int(status)))

    with jax.default_matmul_precision("highest"):
        final = xp.asarray(result.final)
        angles, vectors = _eigenpairs(final, without_derivatives(result.error))
        energies, vectors = -angles / period, with_fixed_phases(vectors)
        ranks = xp.argsort(energies)
        energies, modes = energies[ranks], vectors[:, ranks]
        if result.states is not None:
            propagators = xp.asarray(result.states)[1:-1][xp.argsort(order)]
            modes = propagators @ modes * phase_factor(within[:, None] * energies[None])[:, None]
        error = xp.asarray(without_derivatives(result.error))
        mixing = _mixing(without_derivatives(angles), without_derivatives(vectors), error)
    verdict = worst_failed({Status.INACCURATE: (error <= tol) & (mixing**2 <= tol)})
    # The solve aimed below `tol`, so it does not count that it missed its aim.
    status = xp.where(status == Status.INACCURATE, 0, status)
    status = worse(status, xp.asarray(judged(verdict, result._seen)))
    if xp is jnp:
        energies, modes = nan_where_failed(status[None], (energies, modes))
    found = Floquet(
        energies,
        modes,
        result.error,
        status,
        tol,
        mixing,
        _seen=result._seen,
        _step_counts=StepCounts(result.stats["steps"], result.stats["rejected"]),
        _method=result._method,
        _engine=result._engine,
    )
    return as_arrays(found)


@compiled
def _solve_compiled(*arguments: object) -> Floquet:
    """Its status answers for its solve, which aims below `tol`."""
    return answering_for_all(covered(_solve)(*arguments), ("quasienergies", "modes"))


def _mixing(angles: Numbers, vectors: Numbers, error: Numbers) -> Numbers:
    """The most that a mode may hold of another level. Angles that agree within `error` are one."""
    xp = namespace(angles)
    gaps = xp.abs(angles[:, None] - angles[None])
    gaps = xp.minimum(gaps, 2 * np.pi - gaps)
    # About as wide as a level is for `levels_of_cayley`.
    width = 4 * error + 32 * roundoff() * len(angles) ** 0.5
    # Modes on different basis states have not mixed, however close their quasienergies are.
    shared = xp.abs(vectors).T @ xp.abs(vectors)
    return xp.minimum(error / xp.where(gaps > width, gaps, np.inf), shared).max()


def _eigenpairs(unitary: Numbers, error: Numbers) -> tuple[Numbers, Numbers]:
    """The angles of the eigenvalues, and the eigenvectors, of a unitary with this `error`.

    A Cayley transform to a Hermitian matrix makes the vectors orthonormal on any device.
    """
    xp = namespace(unitary)
    frozen, eye = without_derivatives(unitary), xp.eye(len(unitary), dtype=unitary.dtype)
    angles = xp.arccos(xp.linalg.eigvalsh((frozen + frozen.conj().T) / 2).clip(-1, 1))
    # Every eigenvalue has one of these angles, so the transform's pole goes in their widest gap.
    angles = xp.sort(xp.concatenate([angles, -angles]))
    gaps = xp.diff(angles, append=angles[:1] + 2 * np.pi)
    widest = xp.argmax(gaps)
    turned = unitary * phase_factor(-angles[widest] - gaps[widest] / 2)
    cayley = 1j * xp.linalg.solve(eye - turned, eye + turned)
    hermitian = (cayley + cayley.conj().T) / 2

    def angles_of(vectors: Numbers) -> Numbers:
        return xp.angle((vectors.conj() * (frozen @ vectors)).sum(0))

    if xp is np:
        on_host = np.linalg.eigh(hermitian)[1]
        return angles_of(on_host), on_host
    # Derivatives come from the Hermitian matrix, with the care of `eigenstates` where levels split.
    kernel, found = Dense(len(eye), Split.of(hermitian)), levels_of_cayley(hermitian, error)
    values, vectors = lowest_members(len(eye), False, kernel, as_written([kernel]), found)
    moving = 2 * jnp.arctan(values)
    return angles_of(lax.stop_gradient(vectors)) + (moving - lax.stop_gradient(moving)), vectors
