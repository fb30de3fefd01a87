"""Linear equations in a constant Lindbladian 𝓛, on packed matrices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve
from jax.scipy.sparse.linalg import gmres

from .._precision import complex_dtype, roundoff
from ..linalg import planes
from ..linalg.sylvester import sylvester_solver
from ..operators.kernel import with_lane
from ..operators.superoperator import Superoperator, pack, pack_general, unpack

_MOST_CYCLES = 12
# What GMRES aims for and what it must reach, in roundings of the largest term of the equation.
AIM, _ACCEPTED = 30, 3000

Linear = Callable[[Array], Array]


def norm(x: Array) -> Array:
    return jnp.sqrt((x * x.conj()).real.sum())


def restart_length(n: int) -> int:
    return min(n**2, 100 if n <= 256 else 40)


class Solver(NamedTuple):
    """Solves one equation for any right-hand side."""

    apply: Linear
    attempt: Callable[[Array], Array]  # with no derivative, and perhaps far from the solution
    solve: Linear  # differentiated implicitly; NaN where it does not converge


class Liouvillian(eqx.Module):
    """𝓛 in units of a bound on its norm, `scale`."""

    kernel: Superoperator
    scale: Array
    matrix: Array | None  # if equations are solved directly

    def __init__(self, kernel: Superoperator, direct: bool) -> None:
        bound = lax.stop_gradient(kernel).bound()
        self.kernel, self.scale = kernel, jnp.where(bound > 0, bound, 1)
        self.matrix = lax.stop_gradient(kernel).dense().parts[0] / self.scale if direct else None

    @property
    def size(self) -> int:
        return self.kernel.hamiltonian.size

    @property
    def identity(self) -> Array:
        return jnp.eye(self.size, dtype=self.scale.dtype).ravel()

    def __call__(self, x: Array, *, transposed: bool = False) -> Array:
        if jnp.iscomplexobj(x):
            return lax.complex(*(self(part, transposed=transposed) for part in (x.real, x.imag)))
        kernel = with_lane(self.kernel.dag() if transposed else self.kernel)
        acted = planes.collapse_times_minus_i(kernel.act(x.reshape(-1, 1, 1, 1)))
        return acted.ravel() / (-self.scale if transposed else self.scale)

    def typical_rate(self) -> Array:
        """About that of the slower jumps."""
        diagonal = lax.stop_gradient(self.kernel.hamiltonian).dense().map(jnp.diagonal)
        loss = 0.0 if diagonal.im is None else -2 * diagonal.im.mean()
        return jnp.maximum(loss / self.size / self.scale, roundoff() ** 0.5)

    def solver(self, shift: Array, *, bordered: bool, near: bool = False) -> Solver:
        """For (shift - 𝓛)x = b, where the shift is real or complex like b.

        If `bordered`, a multiple of tr x is added on the diagonal, so that a unique steady state
        leaves the equation regular at no shift. If `near`, x is about b / shift.
        """
        eye = self.identity.astype(shift.dtype)
        border = (bordered * self.typical_rate() / self.size).astype(shift.dtype)

        def applied(me: Liouvillian, shift: Array, x: Array, transposed: bool = False) -> Array:
            return shift * x - me(x, transposed=transposed) + border * (eye * x).sum() * eye

        frozen, fixed = lax.stop_gradient((self, shift))
        if frozen.matrix is not None:
            matrix = border * eye[:, None] * eye[None] - frozen.matrix.astype(eye.dtype)
            factors = lu_factor(matrix + fixed * jnp.eye(len(eye), dtype=eye.dtype))

        def attempt(b: Array, transposed: bool = False) -> tuple[Array, Array]:
            if frozen.matrix is not None:
                return lu_solve(factors, b, trans=int(transposed)), jnp.bool_(True)
            inverse = frozen._preconditioner(fixed, transposed)
            guess = b / fixed if near else jnp.zeros_like(b)
            restart = restart_length(self.size)
            return _iterate(
                lambda x: applied(frozen, fixed, x, transposed), inverse, b, guess, restart
            )

        def checked(b: Array, transposed: bool) -> Array:
            x, converged = attempt(b, transposed)
            return jnp.where(converged, x, np.nan)

        def solve(b: Array) -> Array:
            return lax.custom_linear_solve(
                lambda x: applied(self, shift, x),
                b,
                lambda _, b: checked(b, False),
                lambda _, b: checked(b, True),
            )

        return Solver(lambda x: applied(self, shift, x), lambda b: attempt(b)[0], solve)

    def _preconditioner(self, shift: Array, transposed: bool) -> Linear:
        """The inverse of all but the jumps themselves, with a little more decay."""
        dtype, margin = complex_dtype(), self.typical_rate() / 10
        matrix = self.kernel.hamiltonian.dense().map(lambda x: (x / self.scale).astype(dtype))
        drift = -1j * matrix.join()
        drift = drift.conj().T if transposed else drift
        moved = (shift.astype(dtype) + margin.astype(dtype)) / 2 * jnp.eye(self.size, dtype=dtype)
        size = (1 + jnp.abs(shift)) / 2
        solve = sylvester_solver(drift - moved, drift.conj().T - moved, size, margin / 2)
        packed = pack_general if jnp.iscomplexobj(shift) else pack
        return lambda x: packed(solve(unpack(x)))


def _iterate(
    apply: Linear, inverse: Linear, b: Array, guess: Array, restart: int
) -> tuple[Array, Array]:
    """Cycles of GMRES, preconditioned on the right, and whether they converged."""

    def floor(x: Array) -> Array:
        return roundoff() * (norm(x) + norm(b))

    def going(carry: tuple[Any, ...]) -> Array:
        cycles, x, residual, before = carry
        size = norm(residual)
        return (cycles < _MOST_CYCLES) & (size > AIM * floor(x)) & (size < 0.9 * before)

    def cycle(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        cycles, x, residual, _ = carry
        size = norm(residual)
        tol = jnp.maximum(AIM / 3 * floor(x) / size, roundoff() ** 0.75)
        options: dict[str, Any] = {"restart": restart, "maxiter": 1, "solve_method": "incremental"}
        unit = residual / size.astype(b.dtype)
        step, _ = gmres(_opaque(lambda y: apply(inverse(y))), unit, tol=tol, **options)
        x += inverse(step) * size.astype(b.dtype)
        return cycles + 1, x, b - apply(x), size

    start = (np.int32(0), guess, b - apply(guess), norm(b) + np.inf)
    _, x, residual, _ = lax.while_loop(going, cycle, start)
    return x, norm(residual) <= _ACCEPTED * floor(x)


def _opaque(f: Linear) -> Linear:
    """`f` in a form that `gmres` can transpose, as it does in advance though nothing needs it."""
    return lambda x: lax.custom_linear_solve(lambda y: y, x, lambda _, y: f(y), symmetric=True)
