"""The slowest modes of a master equation: 𝓛 r = λ r, for the λ with the largest real parts."""

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import Numbers, all_finite, as_integer, as_numbers, namespace, without_derivatives
from .._precision import is_double
from ..errors import Status, StepLimitError, in_sequence, worse
from ..operators.jumps import Rates
from ..operators.liouvillians import GeneratorLike, JumpsLike
from ..solvers.arguments import as_tol, worst_failed
from ..solvers.foreign import public_solver
from ..solvers.marks import marked
from ..solvers.result import Outcome
from ..solvers.truncation import Seen, Watch, judged
from .arguments import Stationary, as_constant_model, solver
from .eigenmodes import Eigenmodes
from .liouvillian import Liouvillian, Plan
from .mode_derivatives import AsWritten, as_written_in, eigenmodes
from .small_values import relative
from .steady import look, unless_failed, with_checked_cutoff


class DecayModes(Outcome):
    """What `decay_modes` returns.

    A state evolves as Σ_j tr(`left_modes[j]` ρ) exp(λ_j t) `modes[j]`.

    Attributes:
        eigenvalues: The `(k,)` complex λ, the slowest first. Equal rates are in the order of |Im
            λ|.
        modes: `(k, n, n)` matrices r with 𝓛r = λr. A steady state has the trace one, and any other
            the Frobenius norm one. If 𝓛 keeps ρ Hermitian, so is the mode of a real λ.
        left_modes: The observables l that decay as exp(λt), with tr(l_i r_j) = δ_ij.
        noise: An estimate, on the high side, of the absolute error of each eigenvalue.
        error: The largest error of a rate, relative to that rate.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    eigenvalues: Array
    modes: Array
    left_modes: Array
    noise: Array
    error: Array
    status: Array
    tol: Array
    _is_complete: Array

    @property
    def rates(self) -> Array:
        """The decay rates, -Re λ."""
        return 0 - self.eigenvalues.real

    @property
    def _contents(self) -> str:
        return f"modes {self.modes.shape}"

    def _failure(self, status: Status, where: str) -> Exception:
        if status != Status.STEP_LIMIT:
            return super()._failure(status, where)
        return StepLimitError(
            f"{where}the search for the modes did not converge. Use fewer levels.", status
        )

    def _faults(self, members: np.ndarray) -> list[str]:
        meaning = "The share may be that of a small rate, which nearly empty levels can dominate."
        return [f"{fault} {meaning}" for fault in super()._faults(members)]

    def _shortfall(self, missed: np.ndarray) -> str:
        if not np.asarray(self._is_complete)[missed].all():
            return (
                "a slower mode that oscillates quickly could not be ruled out, since the damping "
                "is weak and the model large. Pass `near=0`, or another frequency, for the modes "
                "that are nearest to it."
            )
        rates, noise = (np.asarray(x)[missed].ravel() for x in (self.rates, self.noise))
        worst = np.argmax(noise / np.maximum(np.abs(rates), np.finfo(rates.dtype).tiny))
        single = "`qd.set_precision('double')`, " if self.error.dtype == np.float32 else ""
        return (
            f"{self._excess(missed)}: a rate of {rates[worst]:.1e} has a noise of "
            f"{noise[worst]:.1e}. It belongs to something conserved, or is lost in the rounding of "
            "the fast terms. "
            f"Use {single}a larger `tol`, or a rotating frame if `H` is not in one."
        )


@public_solver(needs_hermitian=True, samples_at=None)
def decay_modes(
    H: GeneratorLike,
    jumps: JumpsLike = (),
    k: int = 2,
    *,
    rates: Rates | None = None,
    near: ArrayLike | None = None,
    tol: ArrayLike | None = None,
) -> DecayModes:
    """The `k` eigenvalues of the Liouvillian that decay most slowly, from 0, and their modes.

    Args:
        H: A constant Hermitian operator, or a constant superoperator.
        jumps: Constant operators, with their `rates`.
        k: How many modes, the steady state included.
        rates: For each jump a number, at least 0. The default is 1.
        near: An angular frequency ω, for the `k` eigenvalues nearest to iω instead. That is
            quicker, since it need not search all frequencies.
        tol: The relative error of a rate above which the result is not `ok`. The default is 1e-4,
            or 1e-2 in single precision.

    Returns:
        A `DecayModes`, with `(k,)` `eigenvalues` λ and `(k, n, n)` `modes` r such that 𝓛r = λr. Its
            `rates` are -Re λ.

    Examples:
        >>> a = qd.destroy(40)
        >>> cat = qd.decay_modes(None, [a @ a - 4, 0.1 * a], 3)
        >>> print(f"{cat.rates[1]:.2e} {cat.rates[2]:.4f}", cat.ok)
        4.93e-08 0.0799 True
    """
    model = as_constant_model(H, jumps, rates, "decay_modes")
    count = _Count(as_integer(k, "k", least=1, below=model.size**2 + 1))
    near = None if near is None else as_numbers(near, "near", real=True, ndim=0)
    tol = as_tol((1e-4 if is_double() else 1e-2) if tol is None else tol)
    problem = Stationary(model, None, None, tol, Plan(None, is_dense=False, calls_back=False))
    return _solve(problem, count, near, as_written_in(model))


class _Count(eqx.Module):
    k: int = eqx.field(static=True)


@solver
def _solve(
    problem: Stationary, count: _Count, near: Numbers | None, written: AsWritten | None
) -> DecayModes:
    liouvillian, k, tol = problem.liouvillian(), count.k, without_derivatives(problem.tol)
    xp, scale = namespace(liouvillian.scale), liouvillian.scale
    found = eigenmodes(liouvillian, written, None if near is None else near / scale, k)
    values, noise = (
        found.values[:k] * scale.astype(found.values.dtype),
        without_derivatives(found.noise[:k]) * scale,
    )
    right, left = _normalised(liouvillian, found, k)

    error = relative(noise, abs(without_derivatives(values).real)).max()
    error = xp.where(found.is_complete, error, 1)
    options = {Status.BAD_OPTION: (tol > 0) & all_finite((tol, near))}
    solved = {Status.INACCURATE: error <= tol, Status.STEP_LIMIT: all_finite(values)}
    status = in_sequence(worse(problem.status(), worst_failed(options)), worst_failed(solved))
    (liouvillian, found), watch = without_derivatives((liouvillian, found)), problem.watch()
    seen = None if watch is None else _seen(watch, liouvillian, found, k)
    status = with_checked_cutoff(problem, judged(status, seen), abs(found.right[:k]).max(0))
    values, right, left, noise, error = unless_failed(status, (values, right, left, noise, error))
    fields = values, right, left, noise, error, marked(status), problem.tol, found.is_complete
    return DecayModes(*fields, _seen=seen, _method="Shift-invert", _engine="host")


def _normalised(liouvillian: Liouvillian, found: Eigenmodes, k: int) -> tuple[Numbers, Numbers]:
    """The right modes and the left ones as matrices, with sizes and phases that change smoothly."""
    xp, right, left = namespace(liouvillian.scale), found.right[:k], found.left[:k]
    sizes = xp.sqrt((right * right.conj()).real.sum(1)).astype(right.dtype)
    traces = right[:, :: liouvillian.size + 1].sum(1)
    # The overlap with a fixed Hermitian matrix is made positive. That of a Hermitian mode is real.
    generic = np.random.default_rng(0).uniform(-1, 1, (liouvillian.size,) * 2)
    generic = liouvillian.as_vector((1 + 1j) * generic + (1 - 1j) * generic.T).astype(right.dtype)
    overlaps = (right * generic.conj()[None]).sum(1)
    units = xp.where(
        found.is_steady[:k], traces, sizes * overlaps / abs(overlaps).astype(right.dtype)
    )
    # A left vector l gives l · x, which is tr(L† X) for the matrix L of its conjugate.
    observables = liouvillian.as_matrix((left * units[:, None]).conj()).conj().swapaxes(1, 2)
    return liouvillian.as_matrix(right / units[:, None]), observables


def _seen(watch: Watch, liouvillian: Liouvillian, found: Eigenmodes, k: int) -> Seen:
    """The worst share at the top of a ladder: of a steady state, or of what makes up a rate.

    A rate that is very small may owe more to the top levels than their population suggests.
    """
    xp, terms = namespace(liouvillian.scale), liouvillian.terms()
    looks = []
    for j in range(k):
        mode = liouvillian.as_matrix(found.right[j])
        sizes = abs(mode)
        rows = xp.diag((sizes * sizes).sum(1)).astype(mode.dtype)
        readings = look(
            watch, xp.where(found.is_steady[j], mode, rows) if watch.grid is None else mode
        ).readings
        if watch.grid is None and watch.exits is not None:
            parts = (abs(found.left[j]) * terms(found.right[j])).reshape(mode.shape)
            roots = xp.sqrt(watch.exits)
            at_top = (parts[:, :, None] * roots[:, None] * roots[None]).sum((0, 1))
            share = relative(at_top, abs(found.values[j].real) + found.noise[j])
            readings = xp.maximum(readings, xp.where(found.is_steady[j], 0, share))
        looks.append(readings)
    return watch.seen(xp.stack(looks).max(0))
