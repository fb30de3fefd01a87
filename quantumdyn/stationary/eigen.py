"""The lowest energies and their states."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, all_finite, as_integer, is_traced
from .._precision import complex_dtype, is_double, roundoff
from ..devices.resources import require_memory
from ..engines.status import nan_where_failed
from ..errors import Status, worse
from ..linalg.ritz import same_level
from ..linalg.spectral import matmul, with_fixed_phases
from ..operators.coefficients import Written, as_written
from ..operators.constant import Operator, as_constant, asoperator
from ..operators.driven import Term, TimeOperator
from ..operators.fusion import fused
from ..operators.offsets import without_offset
from ..operators.symmetry import seen_hermitian
from ..solvers.arguments import as_tol, terms_status, worst_failed
from ..solvers.calling import compiled, run_compiled
from ..solvers.marks import marked
from ..solvers.result import Outcome, StepCounts
from ..solvers.truncation import judged, watch_for
from ..states import require_dims, state_array
from .levels import MAX_ACTIONS, Eigenpairs, Request, find_levels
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
            "follows the last, cap a high potential, raise `max_steps`, or use "
            + ("double precision" if self.error.dtype == np.float32 else "a larger `tol`")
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

    @property
    def _contents(self) -> str:
        return f"states {self.states.shape}"


def eigenstates(H: Any, k: int, *, tol: Any = None, max_steps: int = MAX_ACTIONS) -> Eigenstates:
    """The lowest `k` levels of a constant Hermitian `H`. Above 512 levels no matrix is formed.

    The states are watched for the top of an oscillator and the edges of a grid. If `k` asks for
    every level, the upper ones are those of the cut model, and only the lowest is watched.

    Energies and states have derivatives, except for the members of a degenerate level that the
    change splits. Theirs are NaN. Reverse mode still gives that of a sum over the whole level.
    Under differentiation the basis of a degenerate level is turned by the root of a rounding.

    Args:
        H: An operator or a matrix.
        k: The number of states. A degenerate level counts as often as it has states.
        tol: The error of the states, as in `sesolve`. That of the energies is in `residuals`.
        max_steps: The most actions of `H` on the block of states.

    Examples:
        >>> levels = qd.eigenstates(qd.number(8) + 0.5 * qd.position(8), 2)
        >>> print(f"{levels.energies[0]:.4f}")
        -0.1250
    """
    H = _as_hermitian(H)
    n = H.shape[0]
    return _solve(H, _request(n, as_integer(k, "k", least=1, below=n + 1)), None, tol, max_steps)


def _request(n: int, k: int) -> Request:
    # Guards above the wanted levels speed up the last of those.
    width = k + max(_FEWEST_GUARDS, k // 3)
    width += width % 2
    return Request(k, min(width, n), n <= max(_LARGEST_DENSE, 4 * width))


def lowest_from(H: Any, psi0: Any, keep_sector: bool, tol: Any, max_steps: int) -> Eigenstates:
    """The state of the lowest level that is nearest `psi0`.

    With `keep_sector`, only the levels count that `psi0` has a part in.
    """
    if not isinstance(keep_sector, bool | np.bool_):
        raise ValueError(f"`keep_sector` must be True or False, got {keep_sector!r}")
    H = _as_hermitian(H)
    require_dims(psi0, "psi0", H)
    psi0, n = state_array(psi0, "psi0"), H.shape[0]
    if psi0.shape not in ((n,), (n, 1)):
        raise ValueError(f"`psi0` must have shape ({n},) to match `H`, got {psi0.shape}")
    if not is_traced(psi0) and not psi0.any():
        raise ValueError("`psi0` must not be zero")
    request = Request(1, 1, False) if keep_sector else _request(n, 1)
    return _solve(H, request, psi0.reshape(n, 1), tol, max_steps)


def _as_hermitian(H: Any) -> Operator:
    if isinstance(H, TimeOperator):
        raise ValueError("`H` must be constant to have levels. Take it at one time, as `H(t)`")
    H = as_constant(H, "H")
    if not (H.hermitian or is_traced(H) or seen_hermitian(H._kernel)):
        raise ValueError(
            "`H` must be finite and Hermitian to have levels. Leave out an absorber, and write "
            "A + A† as `qd.plus_hc(A)`"
        )
    return asoperator(H, hermitian=True)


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
    written = as_written([H._kernel]) if request.by_matrix else as_written([H._kernel], fused)
    if not is_double():
        kernel, offset = without_offset(H._kernel)
        H = dataclasses.replace(H, _kernel=kernel)
    most = np.int32(min(as_integer(max_steps, "max_steps", least=1), 2**29))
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
    error, residuals = lax.stop_gradient((found.error, found.residuals))

    checks = {Status.INACCURATE: error <= tol, Status.NOT_FINITE: all_finite(values)}
    checks |= {Status.BAD_STATE: all_finite(start), Status.BAD_OPTION: (tol > 0) & (tol < np.inf)}
    status = worse(terms_status([Term(None, H)]), worst_failed(lax.stop_gradient(checks)))
    vectors = with_fixed_phases(vectors.astype(complex_dtype()))
    watch = watch_for(H)
    watched = vectors if request.wanted < H.shape[0] else vectors[:, 0]
    seen = None if watch is None else watch.look(watched)
    values, vectors = nan_where_failed(status[None], (values + problem.offset, vectors))
    status = marked(judged(status, seen))
    method = "Dense" if request.by_matrix else "ChebyshevFilter"
    fields = error, status, tol, values, vectors, residuals
    counts = StepCounts(found.actions.astype(np.int32))
    return Eigenstates(*fields, _seen=seen, _step_counts=counts, _method=method)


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
