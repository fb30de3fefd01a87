"""The lowest energies and their states."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._arrays import (
    Numbers,
    all_finite,
    as_flag,
    as_integer,
    is_traced,
    namespace,
    numpy_rules,
    without_derivatives,
)
from .._precision import complex_dtype, is_double, roundoff
from .._staging import is_staging
from ..devices.resources import require_memory
from ..engines.choice import may_use_the_host
from ..engines.status import nan_where_failed
from ..errors import Status, failure, worse
from ..linalg.ritz import same_level
from ..linalg.spectral import matmul, with_fixed_phases
from ..measures.arguments import Held
from ..operators.coefficients import Written, as_written
from ..operators.constant import Operator, OperatorLike, as_constant, asoperator
from ..operators.driven import Term, TimeOperator, as_moving, simplest
from ..operators.fourier import is_on_grid
from ..operators.from_qutip import is_qutip_form
from ..operators.fusion import fused
from ..operators.offsets import without_offset
from ..operators.symmetry import seen_hermitian
from ..solvers.arguments import as_tol, terms_status, worst_failed
from ..solvers.calling import compiled, fetched, run_compiled
from ..solvers.dispatch import as_arrays
from ..solvers.marks import marked
from ..solvers.result import Outcome, StepCounts
from ..solvers.truncation import Seen, Watch, judged, watch_for
from ..states import require_dims, state_array
from .levels import MAX_ACTIONS, Eigenpairs, Request, find_levels, levels_in_numpy
from .splitting_levels import lowest_members

_LARGEST_DENSE, _FEWEST_GUARDS = 512, 4
_BLOCKS_HELD = 8


class Levels(Outcome):
    """An outcome of the search for levels."""

    error: Array
    status: Array
    tol: Array

    @property
    def _cure(self) -> str:
        return (
            "Levels lie too close for the range of `H`: ask for more of them, so that a gap "
            "follows the last, cap a high potential, "
            + ("" if self._method == "Dense" else "raise `max_steps`, ")
            + ("or use double precision" if self.error.dtype == np.float32 else "or raise `tol`")
        )


class Eigenstates(Levels):
    """What `eigenstates` returns. The `"method"` in `stats` is `"Dense"` or `"ChebyshevFilter"`.

    Its `"steps"` are the filter's actions of H on the block of states, and so 0 for `"Dense"`.

    Attributes:
        energies: `(k,)` values, lowest first, a degenerate level as often as it has states.
        states: `(n, k)` orthonormal columns. The largest element of each is real and positive.
        residuals: ‖Hψ - Eψ‖ for each. A true level lies at most this far from its energy.
        error: An estimate of how much of any state lies in other levels, as a norm.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    energies: Array
    states: Array
    residuals: Array

    def _held(self, name: str) -> Held:
        return Held(self.states, self.status.ndim, False, self._dims)

    @property
    def _contents(self) -> str:
        return f"states {self.states.shape}"


def eigenstates(
    H: OperatorLike,
    k: int | None = None,
    *,
    tol: ArrayLike | None = None,
    max_steps: int = MAX_ACTIONS,
) -> Eigenstates:
    """All levels of a constant Hermitian `H`, or the lowest `k`.

    For a few of more than 512 levels, no matrix is formed.

    The states are watched for the top of an oscillator and the edges of a grid. If `k` asks for
    every level, the upper ones are those of the cut model, and only the lowest is watched.

    Energies and states have derivatives, except for the members of a degenerate level that the
    change splits. Theirs are NaN. Reverse mode still gives that of a sum over the whole level.
    Under differentiation a degenerate level's basis is rotated by about √(machine epsilon).

    Args:
        H: An operator or a matrix.
        k: The number of states, by default all. A degenerate level counts as often as it has
            states.
        tol: The error of the states, as in `sesolve`. That of the energies is in `residuals`.
        max_steps: The most actions of `H` on the block of states.

    Returns:
        An `Eigenstates`, with `(k,)` `energies` E and `(n, k)` `states`, whose columns have Hψ =
            Eψ.

    Examples:
        >>> levels = qd.eigenstates(qd.number(8) + 0.5 * qd.position(8), 2)
        >>> print(f"{levels.energies[0]:.4f}")
        -0.1250
    """
    H = as_hermitian_operator(H)
    n = H.shape[0]
    k = n if k is None else as_integer(k, "k", least=1, below=n + 1)
    return _solve(H, _request(n, k), None, tol, max_steps)


def _request(n: int, k: int) -> Request:
    # Guards above the wanted levels speed up the last of those.
    width = k + max(_FEWEST_GUARDS, k // 3)
    width += width % 2
    return Request(k, min(width, n), n <= max(_LARGEST_DENSE, 4 * width))


def lowest_from(H: Any, psi0: Any, keep_sector: bool, tol: Any, max_steps: int) -> Eigenstates:
    """The state of the lowest level that is nearest `psi0`.

    With `keep_sector`, only the levels count that `psi0` has a part in.
    """
    keep_sector = as_flag(keep_sector, "keep_sector")
    H = as_hermitian_operator(H)
    require_dims(psi0, "psi0", H)
    psi0, n = state_array(psi0, "psi0"), H.shape[0]
    if psi0.shape not in ((n,), (n, 1)):
        raise ValueError(f"`psi0` must have shape ({n},) to match `H`, got {psi0.shape}")
    if not is_traced(psi0) and not psi0.any():
        raise ValueError("`psi0` must not be zero")
    request = Request(1, 1, False) if keep_sector else _request(n, 1)
    return _solve(H, request, psi0.reshape(n, 1), tol, max_steps)


def as_hermitian_operator(H: Any) -> Operator:
    if isinstance(H, TimeOperator):
        raise ValueError("`H` must be constant to have levels. Take it at one time, as `H(t)`")
    H = as_constant(simplest(as_moving(H, "H")), "H") if is_qutip_form(H) else as_constant(H, "H")
    if not (H.hermitian or is_traced(H) or seen_hermitian(H._kernel)):
        raise ValueError(
            "`H` must be finite and Hermitian to have levels. Leave out an absorber, and write "
            "A + A† as `qd.plus_hc(A)`"
        )
    return asoperator(H, hermitian=True) if is_traced(H) else dataclasses.replace(H, hermitian=True)


class _Problem(eqx.Module):
    H: Operator
    written: Written
    offset: Numbers  # a common energy that `H` lacks
    start: Numbers | None
    tol: Numbers
    most_actions: Numbers
    request: Request = eqx.field(static=True)


def _solve(
    H: Operator, request: Request, start: Numbers | None, tol: Any, max_steps: int
) -> Eigenstates:
    n, offset = H.shape[0], 0.0
    if request.by_matrix:
        require_memory({f"the matrix of {n} levels. Lower `k`": 8 * n * n})
    else:
        numbers = 2 * _BLOCKS_HELD * n * request.width
        require_memory({f"{request.width} states of {n} levels": numbers})
    most = np.int32(min(as_integer(max_steps, "max_steps", least=1), 2**29))
    given = H._kernel
    if not is_double():
        kernel, offset = without_offset(H._kernel)
        H = dataclasses.replace(H, _kernel=kernel)
    is_plain = not is_traced((H, tol)) and not is_staging() and may_use_the_host()
    if is_plain and request.by_matrix and start is None and not (is_on_grid(H) or H._asserted):
        return run_compiled(_in_numpy, fetched(H), offset, request, as_tol(tol))
    written = as_written([given]) if request.by_matrix else as_written([given], fused)
    H = H if request.by_matrix else H._fused()
    problem = _Problem(H, written, np.float64(offset), start, as_tol(tol), most, request)
    return run_compiled(_search, problem)


@compiled
def _search(problem: _Problem) -> Eigenstates:
    H, request, tol = problem.H, problem.request, problem.tol
    start = None if problem.start is None else problem.start.astype(complex_dtype())
    # A start would hold the search in its own sector, or its own well, so it is left out of it
    # unless that is wanted.
    first = start if request.width == 1 else None
    found = find_levels(request, H._kernel, first, tol, problem.most_actions)
    if start is None or request.width == 1:
        values, vectors = lowest_members(request.wanted, False, H._kernel, problem.written, found)
    else:
        values, vectors = _nearest(problem, found, start)
    status = worst_failed({Status.BAD_STATE: all_finite(lax.stop_gradient(start))})
    vectors = vectors.astype(complex_dtype())
    return _outcome(
        H, found._replace(values=values + problem.offset, vectors=vectors), status, request, tol
    )


@numpy_rules()
def _in_numpy(H: Operator, offset: float, request: Request, tol: Numbers) -> Eigenstates:
    if not all_finite(H):
        raise failure(Status.BAD_OPERATOR)
    found, k = levels_in_numpy(request, H._kernel, tol), request.wanted
    found = found._replace(values=found.values[:k] + offset, vectors=found.vectors[:, :k] + 0j)
    return as_arrays(_outcome(H, found, np.int32(0), request, tol))


def _outcome(
    H: Operator, found: Eigenpairs, status: Numbers, request: Request, tol: Numbers
) -> Eigenstates:
    """Of the wanted levels alone, on NumPy's arrays or on JAX's."""
    error, residuals = without_derivatives((found.error, found.residuals))
    checks = {Status.INACCURATE: error <= tol, Status.NOT_FINITE: all_finite(found.values)}
    checks[Status.BAD_OPTION] = (tol > 0) & (tol < np.inf)
    status = worse(
        worse(status, terms_status([Term(None, H)])), worst_failed(without_derivatives(checks))
    )
    vectors, watch = with_fixed_phases(found.vectors), watch_for(H)
    seen = look_at_kets(watch, vectors if request.wanted < H.shape[0] else vectors[:, :1])
    values, on_host = found.values, namespace(vectors) is np
    if not on_host:
        values, vectors = nan_where_failed(status[None], (values, vectors))
    fields = error, marked(judged(status, seen)), tol, values, vectors, residuals
    return Eigenstates(
        *fields,
        _seen=seen,
        _step_counts=StepCounts(found.actions.astype(np.int32)),
        _method="Dense" if request.by_matrix else "ChebyshevFilter",
        _engine="host" if on_host else "xla",
        _dims=H._dims,
    )


def look_at_kets(watch: Watch | None, kets: Numbers) -> Seen | None:
    """What the watch, if there is one, sees in the worst of these normalised columns."""
    if watch is None:
        return None
    if namespace(kets, watch) is not np or watch.grid is not None or watch.exits is None:
        return watch.look(kets)
    return watch.seen((watch.exits.T @ abs(kets) ** 2).max(1))


def _nearest(problem: _Problem, found: Eigenpairs, start: Array) -> tuple[Array, Array]:
    """The lowest energy, and the part of `start` in its level. Without one, any of its states."""
    width = problem.request.width
    values, vectors = lowest_members(width, True, problem.H._kernel, problem.written, found)
    members = same_level(found.values, found.widths)[0, :width]
    vectors = jnp.where(members[None], vectors, 0).astype(start.dtype)
    largest = jnp.abs(lax.stop_gradient(start)).max().astype(start.dtype)
    parts = matmul(vectors.conj().T, start / largest)
    # A level of one state does not depend on the start, however little of it that has.
    matters = (members.sum() > 1) & (jnp.linalg.norm(parts) > roundoff() ** 0.5)
    parts = jnp.where(matters, parts, np.eye(width, 1))
    return values[:1], matmul(vectors, parts / jnp.linalg.norm(parts).astype(parts.dtype))
