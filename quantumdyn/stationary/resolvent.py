"""Linear equations in a constant Lindbladian 𝓛, on packed matrices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve
from jax.scipy.sparse.linalg import gmres

from .._precision import complex_dtype, roundoff
from ..linalg import planes
from ..linalg.refinement import deepest, refined
from ..linalg.spectral import matmul
from ..linalg.split import Split
from ..linalg.sylvester import sylvester_solver
from ..operators.composite import Sum, terms_of
from ..operators.explicit import Banded
from ..operators.kernel import Kernel, with_lane
from ..operators.superoperator import Superoperator, pack, pack_general, unpack

_MOST_CYCLES = 12
# What GMRES aims for and what it must reach, in roundings of the largest term of the equation.
AIM, _ACCEPTED = 30, 3000
# The depth of refinement, in roundings, that one solve by GMRES reaches.
SHALLOWEST = 2 * AIM

Linear = Callable[[Array], Array]


def norm(x: Array) -> Array:
    return jnp.sqrt((x * x.conj()).real.sum())


def restart_length(n: int) -> int:
    return min(n**2, 100 if n <= 256 else 40)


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

    def _energies_and_rest(self) -> tuple[Array, Kernel]:
        """The real diagonal of the effective Hamiltonian, and all the rest of it."""
        diagonal, rest = self.kernel.hamiltonian.split_diagonal()
        zero = jnp.zeros(self.size, self.scale.dtype)
        energies, losses = (None, None) if diagonal is None else (diagonal.re, diagonal.im)
        loss = Banded.of({0: Split(None, zero if losses is None else losses)})
        rest = loss if rest is None else Sum(self.size, (loss, *terms_of(rest)))
        return zero if energies is None else energies, rest

    def __call__(self, x: Array, *, transposed: bool = False) -> Array:
        if jnp.iscomplexobj(x):
            return lax.complex(*(self(part, transposed=transposed) for part in (x.real, x.imag)))
        # Energies enter as differences, so that a population feels none of their rounding.
        energies, rest = self._energies_and_rest()
        turning = (energies[:, None] - energies[None]) * x.reshape(self.size, self.size).T
        kernel = Superoperator(self.kernel.size, rest, self.kernel.sandwiches)
        kernel = with_lane(kernel.dag() if transposed else kernel)
        acted = planes.collapse_times_minus_i(kernel.act(x.reshape(-1, 1, 1, 1))).ravel()
        return (acted - turning.ravel()) / (-self.scale if transposed else self.scale)

    def jumps(self) -> Array:
        """The `(jumps, n, n)` matrices √rate · L, in these units. A rate has no derivative here."""
        matrices = [
            jnp.sqrt(lax.stop_gradient(weight) / self.scale).astype(complex_dtype())
            * jump.dense().map(lambda part: part.astype(complex_dtype())).join()
            for weight, jump, _ in self.kernel.sandwiches
        ]
        shape = (0, self.size, self.size)
        return jnp.stack(matrices) if matrices else jnp.zeros(shape, complex_dtype())

    def terms(self, *, transposed: bool = False) -> Linear:
        """|𝓛||x|: the sum of the magnitudes of the terms in each element of 𝓛x."""
        energies, rest = self._energies_and_rest()
        energies = jnp.abs(energies) / self.scale
        turning = (energies[:, None] + energies[None]) * (1 - self.identity.reshape(self.size, -1))
        rest, jumps = rest.dense().abs() / self.scale, jnp.abs(self.jumps())
        if transposed:
            rest, jumps = rest.T, jumps.mT

        def magnitudes(x: Array) -> Array:
            sizes = jnp.abs(x).reshape(self.size, self.size)
            sizes = jnp.maximum(sizes, sizes.T)
            drift = matmul(rest, sizes)
            fed = matmul(matmul(jumps, sizes[None]), jumps.mT).sum(0)
            return (turning * sizes + drift + drift.T + fed).ravel()

        return magnitudes

    def mean_loss(self) -> Array:
        """The mean rate at which jumps leave a level."""
        diagonal = lax.stop_gradient(self.kernel.hamiltonian).split_diagonal()[0]
        if diagonal is None or diagonal.im is None:
            return jnp.zeros_like(self.scale)
        return -2 * diagonal.im.mean() / self.scale

    def typical_rate(self) -> Array:
        """About that of the slower jumps."""
        return jnp.maximum(self.mean_loss() / self.size, roundoff() ** 0.5)

    def depth(self, x: Array, tol: Array) -> Array | float:
        """How far to refine a state that is about `x`, as a share of its largest element.

        With a factorisation another round costs little. GMRES goes on only if some jump is dim:
        if it fires with a share p of its full rate, its g² is a matter of p².
        """
        if self.matrix is not None:
            return deepest()
        leaving = jnp.square(jnp.abs(lax.stop_gradient(self).jumps())).sum(1)
        populations = jnp.abs(lax.stop_gradient(x)[:: self.size + 1])
        fullest = leaving.max(1) * populations.max()
        shares = jnp.where(fullest > 0, (leaving * populations[None]).sum(1) / fullest, 1)
        return (tol * shares.min(initial=1) ** 3).clip(deepest(), SHALLOWEST * roundoff())

    def preconditioner(self, shift: Array, transposed: bool) -> Linear:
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


class Resolvent:
    """Solves (shift - 𝓛)x = b for any b, where the shift is real or complex like b.

    With a `border`, a multiple of tr x is added to the populations' equations, so that a unique
    steady state leaves them regular at no shift. A `pin` puts all of that in the equation of one
    level, a full one, so that the rounding of the trace stays out of the small populations.
    """

    def __init__(self, liouvillian: Liouvillian, shift: Array, *, bordered: bool) -> None:
        self.liouvillian, self.shift = liouvillian, shift
        self._frozen, self._fixed = frozen, fixed = lax.stop_gradient((liouvillian, shift))
        self._eye = eye = liouvillian.identity.astype(shift.dtype)
        self._spread = eye / liouvillian.size
        rate = frozen.typical_rate()
        if frozen.matrix is not None:
            rate = jnp.where(frozen.mean_loss() > 0, frozen.mean_loss(), rate)
        self.border = (bordered * rate).astype(shift.dtype)

        # The size of each equation. Dividing by it keeps a slow decay apart from a fast phase.
        self.row_sizes = jnp.ones_like(liouvillian.identity)
        if frozen.matrix is not None:
            matrix = self.border * self._spread[:, None] * eye[None]
            matrix += fixed * jnp.eye(len(eye), dtype=eye.dtype) - frozen.matrix.astype(eye.dtype)
            sizes = jnp.abs(matrix).sum(1)
            self.row_sizes = jnp.where(sizes > 0, sizes, 1)
            self._factors = lu_factor(matrix / self.row_sizes.astype(eye.dtype)[:, None])

    def _applied(
        self, liouvillian: Liouvillian, shift: Array, x: Array, pin: Array, transposed: bool
    ) -> Array:
        reads, feeds = (pin, self._eye) if transposed else (self._eye, pin)
        bordered = self.border * (reads * x).sum() * feeds
        return shift * x - liouvillian(x, transposed=transposed) + bordered

    def apply(self, x: Array, *, transposed: bool = False) -> Array:
        """The left-hand side with no pin, and no derivative by 𝓛."""
        return self._applied(self._frozen, self._fixed, x, self._spread, transposed)

    def attempt(self, b: Array, *, transposed: bool = False) -> tuple[Array, Array]:
        """One solve with no pin and no derivative, and whether it converged."""
        if self._frozen.matrix is None:
            inverse = self._frozen.preconditioner(self._fixed, transposed)
            apply = functools.partial(self.apply, transposed=transposed)
            return _iterate(apply, inverse, b, restart_length(self._frozen.size))
        sizes = self.row_sizes.astype(b.dtype)
        if transposed:
            return lu_solve(self._factors, b, trans=1) / sizes, jnp.bool_(True)
        return lu_solve(self._factors, b / sizes), jnp.bool_(True)

    def _inverse(self, b: Array, pin: Array | None, transposed: bool) -> Array:
        """`attempt`, corrected for the pin by the Sherman-Morrison formula. NaN if it fails."""
        if pin is not None:
            moved = self.border / (self._fixed + self.border) * (pin - self._spread)
            b = b if transposed else b - (self._eye * b).sum() * moved
        x, converged = self.attempt(b, transposed=transposed)
        if pin is not None and transposed:
            x -= (moved * x).sum() * self._eye
        return jnp.where(converged, x, np.nan)

    def solve(
        self,
        b: Array,
        depth: Array | float,
        *,
        pin: Array | None = None,
        guess: Linear | None = None,
        transposed: bool = False,
    ) -> Array:
        """x, refined to this `depth` and differentiated implicitly. NaN if GMRES fails.

        `guess` maps a right-hand side to a start.
        """
        pin = None if pin is None else pin.astype(b.dtype)
        target = self._spread if pin is None else pin

        def solved(b: Array, flipped: bool) -> Array:
            magnitudes = self._frozen.terms(transposed=flipped)
            reads, feeds = (target, self._eye) if flipped else (self._eye, target)

            def terms(x: Array) -> Array:
                bordered = jnp.abs(reads * x).sum() * jnp.abs(self.border * feeds)
                return magnitudes(x) + jnp.abs(self._fixed * x) + bordered

            return refined(
                lambda x: self._applied(self._frozen, self._fixed, x, target, flipped),
                terms,
                lambda residual: self._inverse(residual, pin, flipped),
                b,
                guess(b) if guess and flipped == transposed else jnp.zeros_like(b),
                depth,
            )

        return lax.custom_linear_solve(
            lambda x: self._applied(self.liouvillian, self.shift, x, target, transposed),
            b,
            lambda _, b: solved(b, transposed),
            lambda _, b: solved(b, not transposed),
        )


def fullest_level(x: Array) -> Array:
    """The packed projector on the level that holds most of `x`, as a `pin`."""
    n = math.isqrt(len(x))
    level = jnp.argmax(jnp.abs(lax.stop_gradient(x)[:: n + 1]))
    return (jnp.arange(n**2, dtype=level.dtype) == level * (n + 1)).astype(x.dtype)


def _iterate(apply: Linear, inverse: Linear, b: Array, restart: int) -> tuple[Array, Array]:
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

    start = (np.int32(0), jnp.zeros_like(b), b, norm(b) + np.inf)
    _, x, residual, _ = lax.while_loop(going, cycle, start)
    return x, norm(residual) <= _ACCEPTED * floor(x)


def _opaque(f: Linear) -> Linear:
    """`f` in a form that `gmres` can transpose, as it does in advance though nothing needs it."""
    return lambda x: lax.custom_linear_solve(lambda y: y, x, lambda _, y: f(y), symmetric=True)
