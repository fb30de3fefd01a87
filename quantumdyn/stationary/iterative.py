"""GMRES for (shift - 𝓛)x = b in JAX, for a GPU or wherever else SciPy is out of reach.

If the operators are narrow bands, as those of one mode are, the preconditioner is a factorisation
of the whole of 𝓛. Otherwise it is the inverse of the motion between jumps. Both add a little decay.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import gmres

from .._precision import complex_dtype, roundoff
from ..linalg.block_tridiagonal import block_places, block_solver
from ..linalg.either import norm
from ..linalg.sylvester import sylvester_solver
from ..operators.kernel import joined, scatter
from .liouvillian import AIM, Linear, Liouvillian

_MOST_CYCLES = 12
# What GMRES must reach, in roundings of the largest term of the equation.
_ACCEPTED = 3000
# For a factorisation: the most levels that an operator may change by, and the most numbers.
_WIDEST_BAND, _MOST_NUMBERS = 4, 1 << 24


def restart_length(n: int) -> int:
    return min(n**2, 100 if n <= 256 else 40)


def preconditioner(liouvillian: Liouvillian, shift: Array, transposed: bool) -> Linear:
    solve = _by_bands(liouvillian, shift, transposed) or _between_jumps(
        liouvillian, shift, transposed
    )
    is_hermitian = not jnp.iscomplexobj(shift)

    def inverse(x: Array) -> Array:
        # A transposed 𝓛 is the adjoint map on packed matrices, and that conjugated on others.
        if transposed and not liouvillian.is_lindblad:
            return solve(liouvillian.as_matrix(x.conj())).conj().ravel()
        return liouvillian.as_vector(solve(liouvillian.as_matrix(x)), is_hermitian=is_hermitian)

    return inverse


def _shift_of(liouvillian: Liouvillian, shift: Array, transposed: bool) -> Array:
    shift = shift.astype(complex_dtype())
    return shift.conj() if transposed and not liouvillian.is_lindblad else shift


def _by_bands(liouvillian: Liouvillian, shift: Array, transposed: bool) -> Linear | None:
    n = liouvillian.size
    if liouvillian.plan.direct is False or not liouvillian.is_narrow(_WIDEST_BAND):
        return None
    rows, columns, values = joined(liouvillian.elements())
    if transposed:
        rows, columns, values = columns, rows, values.conj()
    reach = max(np.abs(rows // n - columns // n).max(), 1)
    if reach > _WIDEST_BAND or reach * n**3 > _MOST_NUMBERS:
        return None
    width = int(reach) * n
    shape = (-(-n * n // width), 3, width, width)
    blocks = scatter(shape, block_places(rows, columns, width), values)
    blocks = -blocks.map(lambda part: (part / liouvillian.scale).astype(complex_dtype())).join()
    diagonal = (
        _shift_of(liouvillian, shift, transposed)
        + (liouvillian.typical_rate() / 1000).astype(blocks.dtype)
    ) * jnp.eye(width, dtype=blocks.dtype)
    solve = block_solver(jnp.stack([blocks[:, 0], blocks[:, 1] + diagonal[None], blocks[:, 2]], 1))
    return lambda matrix: solve(matrix.ravel()).reshape(n, n)


def _between_jumps(liouvillian: Liouvillian, shift: Array, transposed: bool) -> Linear:
    n, dtype, margin = liouvillian.size, complex_dtype(), liouvillian.typical_rate() / 10
    if liouvillian.is_lindblad:
        left = liouvillian.drift()
        right = left.conj().T
    else:
        # The G and K for which GX + XK agrees with 𝓛 on the first column and the first row of X.
        def side(places: np.ndarray) -> Array:
            units = (np.arange(n * n) == places[:, None]).astype(dtype)
            acted = jax.vmap(liouvillian)(jnp.asarray(units))[:, places]
            return acted - acted[0, 0] / 2 * jnp.eye(n, dtype=dtype)

        left, right = side(np.arange(n) * n).T, side(np.arange(n))
    if transposed:
        left, right = left.conj().T, right.conj().T
    moved = (
        (_shift_of(liouvillian, shift, transposed) + margin.astype(dtype))
        / 2
        * jnp.eye(n, dtype=dtype)
    )
    return sylvester_solver(left - moved, right - moved, (1 + jnp.abs(shift)) / 2, margin / 2)


def iterate(apply: Linear, inverse: Linear, b: Array, restart: int) -> tuple[Array, Array]:
    """Cycles of GMRES, preconditioned on the right, and whether they converged."""

    def floor(x: Array) -> Array:
        return roundoff() * (norm(x) + norm(b))

    def going(carry: tuple[Array, ...]) -> Array:
        cycles, x, residual, before = carry
        size = norm(residual)
        return (cycles < _MOST_CYCLES) & (size > AIM * floor(x)) & (size < 0.9 * before)

    def cycle(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        cycles, x, residual, _ = carry
        size = norm(residual)
        tol = jnp.maximum(AIM / 3 * floor(x) / size, roundoff() ** 0.75)
        unit, both = residual / size.astype(b.dtype), opaque(lambda y: apply(inverse(y)))
        step, _ = gmres(both, unit, tol=tol, restart=restart, maxiter=1, solve_method="incremental")
        x += inverse(step) * size.astype(b.dtype)
        return cycles + 1, x, b - apply(x), size

    start: tuple[Array, ...] = (jnp.int32(0), jnp.zeros_like(b), b, norm(b) + np.inf)
    _, x, residual, _ = lax.while_loop(going, cycle, start)
    return x, norm(residual) <= _ACCEPTED * floor(x)


def opaque(f: Linear) -> Linear:
    """`f` in a form that `gmres` can transpose, as it does in advance though nothing needs it."""
    return lambda x: lax.custom_linear_solve(lambda y: y, x, lambda _, y: f(y), symmetric=True)
