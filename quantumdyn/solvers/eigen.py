"""The lowest energies and their states."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from .._arrays import Numbers, all_finite, as_integer, is_traced, scrambled
from .._precision import complex_dtype, real_dtype, roundoff
from ..devices.resources import require_memory
from ..errors import Status
from ..linalg import planes, spectral, subspace
from ..linalg.spectral import matmul
from ..operators import structure
from ..operators.constant import Operator, as_constant, asoperator
from ..operators.driven import Term, TimeOperator
from ..operators.kernel import Kernel, with_lane
from ..operators.symmetry import seen_hermitian
from ..states import require_dims, state_array
from .arguments import as_tol, terms_status, worst_failed
from .calling import compiled, run_compiled
from .marks import marked
from .result import Outcome
from .verdicts import spoil

MAX_ACTIONS = 20_000
_LARGEST_DENSE, _FEWEST_GUARDS = 512, 4
_BLOCKS_HELD = 8
# Levels within this many roundings of the range of H count as one.
_CLOSE = 16.0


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
    """What `eigenstates` returns.

    Attributes:
        energies: `(k,)` values, lowest first, a degenerate level as often as it has states.
        states: `(n, k)` orthonormal columns. The largest element of each is real and positive.
        residuals: ‖Hψ - Eψ‖ for each. A true level lies at most this far from its energy.
        error: An estimate of how much of any state lies in higher levels, as a norm.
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

    Energies and states have derivatives. In a degenerate level that a change splits, only the sum
    of the level's energies has one.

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
    k = as_integer(k, "k", least=1, below=n + 1)
    # Guards above the wanted levels speed up the last of those.
    width = k + max(_FEWEST_GUARDS, k // 3)
    width += width % 2
    if n <= max(_LARGEST_DENSE, 4 * width):
        require_memory({f"the matrix of {n} levels. Lower `k`": 8 * n * n})
        return run_compiled(_by_matrix, H, np.zeros(k), as_tol(tol))
    return _search(H, np.zeros((0, width)), k, tol, max_steps)


def lowest_from(H: Any, psi0: Any, tol: Any, max_steps: int) -> Eigenstates:
    """The lowest state that has a part in `psi0`."""
    H = _as_hermitian(H)
    require_dims(psi0, "psi0", H)
    psi0, n = state_array(psi0, "psi0"), H.shape[0]
    if psi0.shape not in ((n,), (n, 1)):
        raise ValueError(f"`psi0` must have shape ({n},) to match `H`, got {psi0.shape}")
    if not is_traced(psi0) and not psi0.any():
        raise ValueError("`psi0` must not be zero")
    return _search(H, psi0.reshape(n, 1), 1, tol, max_steps)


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


def _search(H: Operator, start: Numbers, k: int, tol: Any, max_steps: int) -> Eigenstates:
    numbers = 2 * _BLOCKS_HELD * H.shape[0] * start.shape[1]
    require_memory({f"{start.shape[1]} states of {H.shape[0]} levels": numbers})
    most = np.int32(min(as_integer(max_steps, "max_steps", least=1), 2**29))
    return run_compiled(_by_actions, H._fused(), start, np.zeros(k), as_tol(tol), most)


def _outcome(
    H: Operator, start: Any, values: Array, vectors: Array, misses: Array, error: Array, tol: Array
) -> Eigenstates:
    found = {Status.INACCURATE: error <= tol, Status.NOT_FINITE: all_finite(values)}
    found |= {Status.BAD_STATE: all_finite(start), Status.BAD_OPTION: (tol > 0) & (tol < np.inf)}
    status = jnp.maximum(terms_status([Term(None, H)]), worst_failed(lax.stop_gradient(found)))
    vectors = spectral.with_fixed_phases(vectors.astype(complex_dtype()))
    values, vectors = spoil(status[None], (values, vectors))
    error, misses = lax.stop_gradient((error, misses))
    return Eigenstates(error, marked(status), tol, values, vectors, misses)


@compiled
def _by_matrix(H: Operator, wanted: Array, tol: Array) -> Eigenstates:
    matrix = jnp.asarray(H._kernel.dense().join())
    matrix = matrix.astype(complex_dtype() if jnp.iscomplexobj(matrix) else real_dtype())
    values, vectors = spectral.eigh(matrix, _CLOSE)
    lowest, ours = values[: len(wanted)], vectors[:, : len(wanted)]
    misses = lax.stop_gradient(matmul(matrix, ours) - ours * lowest.astype(ours.dtype)[None])
    # First-order perturbation theory, for what rounding mixed in from clearly higher levels.
    gaps = values[len(wanted) :, None] - lowest[None]
    mixed = jnp.abs(matmul(vectors[:, len(wanted) :].conj().T, misses))
    shares = jnp.where(gaps > _CLOSE * roundoff() * jnp.abs(values).max(), mixed / gaps, 0)
    error = jnp.linalg.norm(lax.stop_gradient(shares), axis=0).max() + 8 * roundoff()
    return _outcome(H, (), lowest, ours, jnp.linalg.norm(misses, axis=0), error, tol)


@compiled
def _by_actions(H: Operator, start: Array, wanted: Array, tol: Array, most: Array) -> Eigenstates:
    """An empty `start` stands for as many generic columns."""
    kernel, shift = structure.centred(H._kernel)
    n, k, width = kernel.size, len(wanted), start.shape[1]
    columns = lax.stop_gradient(start).astype(complex_dtype())
    if len(start) == 0:
        probe = jax.ShapeDtypeStruct((n, 2, 1, 1), real_dtype())
        real = jax.eval_shape(lambda y: with_lane(kernel).act(y), probe).im is None
        generic = scrambled(n * width * (2 - real)).reshape(n, -1, width)
        columns = generic[:, 0] if real else planes.to_complex(generic)
    (values, vectors, misses), error = _levels(k, kernel, columns, lax.stop_gradient(tol), most)
    return _outcome(H, start, values[:k] + shift, vectors[:, :k], misses[:k], error, tol)


def _act(kernel: Kernel, columns: Array) -> Array:
    if jnp.iscomplexobj(columns):
        acted = with_lane(kernel).act(planes.from_complex(columns)[..., None])
        return planes.to_complex(planes.collapse(acted)[..., 0])
    # A real matrix takes two real columns as the parts of a complex one.
    acted = with_lane(kernel).act(columns.reshape(len(columns), 2, -1, 1))
    return jnp.asarray(acted.re).reshape(columns.shape)


def _scale(kernel: Kernel) -> Array:
    bound = lax.stop_gradient(kernel).bound()
    return jnp.where(bound == 0, 1, 1.01 * bound)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _levels(
    k: int, kernel: Kernel, start: Array, tol: Array, most: Array
) -> tuple[subspace.Block, Array]:
    scale = _scale(kernel)
    inverse = (1 / scale).astype(start.dtype)
    search = subspace.lowest(lambda x: inverse * _act(kernel, x), start, k, tol, most)
    values, vectors, misses = search.block
    return subspace.Block(scale * values, vectors, scale * misses), search.error


@_levels.defjvp
def _levels_jvp(k: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    kernel, scale = primals[0], _scale(primals[0])
    (values, vectors, misses), error = found = _levels(k, *primals)
    # An energy is off by the square of its residual over the gap.
    dtype, close = vectors.dtype, _CLOSE * roundoff() * scale + 2 * error * misses[:k].max()
    # A guard that is degenerate with a wanted level has converged with it, and belongs to it.
    vectors *= (values <= values[k - 1] + close).astype(dtype)[None]
    changed = jax.jvp(lambda kernel: _act(kernel, vectors), (kernel,), (tangents[0],))[1]
    mixing, gaps = matmul(vectors.conj().T, changed), values[None] - values[:, None]
    apart = jnp.abs(gaps) > close
    within = mixing * jnp.where(apart, 1 / jnp.where(apart, gaps, 1), 0).astype(dtype)

    def outside(x: Array) -> Array:
        return x - matmul(vectors, matmul(vectors.conj().T, x))

    def above(x: Array) -> Array:
        """(H - E)/‖H‖ outside the wanted levels, and the identity within them."""
        out, energies = outside(x), jnp.minimum(values, values[k - 1]).astype(dtype)
        return outside(_act(kernel, out) - out * energies[None]) / scale.astype(dtype) + (x - out)

    beyond = _solved(above, -outside(changed) / scale.astype(dtype))
    moved = subspace.Block(mixing.diagonal().real, matmul(vectors, within) + beyond, 0 * misses)
    return found, (moved, jnp.zeros_like(error))


def _solved(act: subspace.Action, b: Array) -> Array:
    """x with `act(x) = b`, for a positive `act`, or NaN. It is linear in `b` for JAX."""
    if jnp.iscomplexobj(b):
        parts = _solved(
            lambda x: planes.from_complex(act(planes.to_complex(x))), planes.from_complex(b)
        )
        return planes.to_complex(parts)
    aim = roundoff() ** 0.7

    def solve(act: subspace.Action, b: Array) -> Array:
        x = cg(act, b, tol=aim, maxiter=MAX_ACTIONS)[0]
        allowed = 10 * aim * jnp.linalg.norm(b) + 64 * roundoff() * jnp.linalg.norm(x)
        return jnp.where(jnp.linalg.norm(act(x) - b) <= allowed, x, np.nan)

    return lax.custom_linear_solve(act, b, solve, symmetric=True)
