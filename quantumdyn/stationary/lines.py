"""The sharp lines of a spectrum, from whatever never decays. Only a limit from `rho0` has them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..equations.dissipation import Model
from ..linalg.spectral import matmul
from ..operators.superoperator import unpack
from .implicit_steps import conserved_part, slowest_rate
from .limit_derivatives import Parameters, limit
from .liouvillian import Liouvillian

# Without a matrix to square, the wait is this many doublings of a Taylor step of ‖h𝓛‖ = 3.
_STEP, _TERMS, _MOST_DOUBLINGS = 3.0, 24, 13
# With one, it is this many times the longest lifetime that a limit resolves.
_LIFETIMES = 10


class Lines(NamedTuple):
    """A correlation `reader` · exp(𝓛τ) `source`, split into its lines and the rest."""

    reader: Array
    source: Array
    at_zero: Array  # the weight of the line at ω = 0
    elsewhere: Array  # that of all the others, which stay in the rest


def _by_parts(f: Callable[[Array], tuple[Array, Array]], x: Array) -> Array:
    """The first result of the real-linear `f`, for a complex `x`."""
    real, imaginary = jax.vmap(f)(jnp.stack([x.real, x.imag]))[0]
    return lax.complex(real, imaginary)


def split_off_lines(
    model: Model,
    parameters: Parameters,
    liouvillian: Liouvillian,
    rho: Array,
    reader: Array,
    source: Array,
    tol: Array,
) -> Lines:
    # The second pass removes the rounding of the first, which the pole at ω = 0 would magnify.
    def remove(rest: Array, _: None) -> tuple[Array, Array]:
        lasting = _by_parts(
            lambda part: limit(liouvillian.plan, model, parameters, part, tol), rest
        )
        return rest - lasting, (reader * lasting).sum().real

    source, weights = lax.scan(remove, source, length=2)
    reader -= _by_parts(lambda x: conserved_part(liouvillian, x, tol, transposed=True), reader)
    frozen = lax.stop_gradient((liouvillian, rho, reader.conj(), tol))
    return Lines(reader, source, weights.sum(), _lasting_weight(*frozen))


def _lasting_weight(liouvillian: Liouvillian, rho: Array, observable: Array, tol: Array) -> Array:
    """⟨X†(t) X(t)⟩ at long times, or zero if that falls far below `tol` of its start.

    The Heisenberg motion of X never raises it, and keeps just the weight of the lines.
    """

    def weight(x: Array) -> Array:
        X = unpack(x)
        return (X.conj() * matmul(X, rho)).real.sum()

    def taylor_step(_: Array, x: Array) -> Array:
        def horner(i: Array, total: Array) -> Array:
            factor = (_STEP / (_TERMS - i).astype(tol.dtype)).astype(x.dtype)
            return x + factor * liouvillian(total, transposed=True)

        return lax.fori_loop(np.int32(0), np.int32(_TERMS), horner, x)

    power, most = None, jnp.int32(_MOST_DOUBLINGS)
    if liouvillian.plan.is_dense:
        # The Cayley transform, which neither damps nor amplifies an oscillation.
        half, eye = liouvillian.dense().T / 2, jnp.eye(len(observable), dtype=tol.dtype)
        power = jnp.linalg.solve(eye - half, eye + half)
        most = jnp.log2(_LIFETIMES / slowest_rate(liouvillian, tol)).astype(np.int32) + 1

    def double(carry: tuple[Array, Array, Array | None]) -> tuple[Array, Array, Array | None]:
        count, x, power = carry
        if power is None:
            return count + 1, lax.fori_loop(np.int32(0), 1 << count, taylor_step, x), None
        return count + 1, matmul(power.astype(x.dtype), x), matmul(power, power)

    def lasts(x: Array) -> Array:
        return weight(x) > tol / 100 * jnp.abs(weight(observable))

    start = (jnp.int32(0), observable, power)
    _, x, _ = lax.while_loop(lambda carry: (carry[0] < most) & lasts(carry[1]), double, start)
    return jnp.where(lasts(x), weight(x), 0)
