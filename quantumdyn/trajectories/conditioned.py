"""The state of a trajectory, which is a ket or a density matrix, and the states it may start from.

Its *weight* is the squared norm of the one, or the trace of the other. A trajectory's is one.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from .._arrays import Numbers, all_finite, is_traced, namespace, without_derivatives
from .._precision import complex_dtype, default_tol, real_dtype
from ..engines.xla.problem import Observable
from ..equations.densities import Start, as_start, traces_of
from ..equations.dissipation import Model
from ..errors import BadValueError, Status
from ..linalg import planes
from ..linalg.elementary import phase_factor
from ..operators.driven import TimeOperator
from ..operators.dropped import records_in
from ..operators.superoperator import pack, plane_shape, unpack
from ..solvers.arguments import Observables, worst_failed
from ..solvers.calling import compiled
from ..solvers.cutoff.envelopes import with_checked_envelopes
from ..solvers.initial import initial_rounding
from ..solvers.prepare import Equation
from ..states import require_dims, state_array
from .draws import uniform

# How far below zero a density matrix that was typed in or computed may reach, of its trace.
_SLACK = 1e-5


@dataclasses.dataclass(frozen=True)
class Form:
    """How XLA holds such a state: as planes with one column, packed if it is a matrix."""

    is_matrix: bool

    def as_planes(self, states: Array) -> Array:
        """From the columns of `Starts`."""
        if not self.is_matrix:
            return planes.from_complex(jnp.asarray(states, complex_dtype()))
        return jnp.asarray(states, real_dtype()).reshape(*plane_shape(math.isqrt(len(states))), -1)

    def in_lanes(self, states: Array, which: Array) -> Array:
        """`as_planes`, with one of the columns in each lane."""
        return self.as_planes(states)[:, :, None, which]

    def as_complex(self, y: Array, angle: Array) -> Array:
        """From planes without lanes. A ket is turned by the `angle` that its equation left out."""
        if self.is_matrix:
            return unpack(y.reshape(*y.shape[:-3], -1))
        kets = planes.to_complex(y)[..., 0]
        return jnp.broadcast_to(phase_factor(angle)[..., None], kets.shape) * kets

    def weight(self, y: Array) -> Array:
        """That of each lane."""
        if not self.is_matrix:
            return planes.sum_over_state(jnp.square(y))
        n = math.isqrt(y.shape[0] * y.shape[1])
        return y.reshape(n**2, -1)[:: n + 1].sum(0)

    def slope_of_weight(self, y: Array, slope: Array) -> Array:
        return self.weight(slope) if self.is_matrix else 2 * planes.sum_over_state(y * slope)

    def normalised(self, y: Array, weight: Array) -> Array:
        return planes.scale(1 / weight if self.is_matrix else lax.rsqrt(weight), y)

    def measured(self, observables: Observables) -> Sequence[Observable]:
        if self.is_matrix:
            return traces_of(observables)
        return [Observable(a._kernel, a.hermitian) for _, a in observables.terms]

    def equation(self, model: Model, status: Array) -> Equation:
        return model.master_equation(status) if self.is_matrix else model.between_jumps(status)


class Starts(NamedTuple):
    """The states of weight one that a trajectory may start from."""

    states: Numbers  # as columns: complex kets, or packed matrices
    status: Numbers
    rounding: Numbers | None  # their error from single precision, if they may have one
    shares: Numbers | None = None  # with several, the chance of each or of an earlier one

    def drawn(self, keys: Array) -> Array:
        """Which one the trajectory of each key takes."""
        first = jnp.zeros(len(keys), np.int32)
        if self.shares is None:
            return first
        return (self.shares[None, :-1] < uniform(keys, first)[:, None]).sum(1, dtype=np.int32)


def _unit_columns(kets: Numbers) -> Numbers:
    """A column of zeros becomes NaN, which is a bad state."""
    xp = namespace(kets)
    with np.errstate(all="ignore"):
        kets = kets / xp.abs(without_derivatives(kets)).max(0, keepdims=True)
        return kets / xp.sqrt((kets * kets.conj()).real.sum(0, keepdims=True))


def ket_start(psi0: ArrayLike, H: TimeOperator, *, mixed: bool = False) -> Starts:
    """From a ket, or if `mixed` from a density matrix too."""
    n = H.shape[0]
    require_dims(psi0, "psi0", H)
    array = state_array(psi0, "psi0")
    if array.shape in ((n,), (n, 1)):
        return Starts(
            _unit_columns(array.reshape(n, 1)), np.int32(0), initial_rounding(psi0, array)
        )
    if array.shape != (n, n):
        shapes = f"({n},), or a density matrix of shape ({n}, {n})," if mixed else f"({n},)"
        raise ValueError(f"`psi0` must be a ket of shape {shapes} to match `H`, got {array.shape}")
    if not mixed:
        raise ValueError(
            "`psi0` must be a ket, got a matrix. Use `qd.smesolve` for a density matrix"
        )
    return _mixture(as_start(psi0, H, hermitian=True, name="psi0"))


def _mixture(start: Start) -> Starts:
    """ρ = Σ √ρ|j⟩⟨j|√ρ, where term j has the chance ⟨j|ρ|j⟩.

    Unlike eigenvectors, those kets are unique and change smoothly with ρ. For a diagonal ρ they are
    the levels, and for a pure one its ket.
    """
    rho, xp = start.matrix(), namespace(start.array)
    is_finite, identity = all_finite(rho), xp.eye(len(rho), dtype=rho.dtype)
    chances, vectors = xp.linalg.eigh(xp.where(is_finite, rho, identity))
    is_valid = is_finite & (chances[-1] > 0) & (chances[0] >= -_SLACK * chances.sum())
    if not is_traced(is_valid) and not is_valid:
        raise BadValueError(
            "`psi0` must be a ket or a density matrix, which is finite and positive",
            Status.BAD_STATE,
        )
    # The root would magnify what rounding has left in the place of zeros.
    is_resolved = chances > 4 * np.finfo(chances.dtype).eps * chances[-1]
    roots = xp.sqrt(xp.where(is_resolved, chances / chances[-1], 0)).astype(vectors.dtype)
    options = {} if xp is np else {"precision": "highest"}
    kets = xp.matmul(vectors * roots[None], vectors.conj().T, **options)
    weights = (kets * kets.conj()).real.sum(0)
    shares = without_derivatives(xp.cumsum(weights))
    checks = {Status.NOT_HERMITIAN: start.is_hermitian(default_tol()), Status.BAD_STATE: is_valid}
    kets = _unit_columns(xp.where(weights[None] > 0, kets, identity))
    return Starts(kets, worst_failed(checks), start.rounding, shares / shares[-1])


def matrix_start(rho0: ArrayLike, H: TimeOperator) -> Starts:
    """From a ket or a density matrix."""
    start = as_start(rho0, H, hermitian=True)
    packed = start.columns()[:, 0, :1]
    trace = packed[:: H.shape[0] + 1].sum()
    checks = {Status.NOT_HERMITIAN: start.is_hermitian(default_tol()), Status.BAD_STATE: trace > 0}
    with np.errstate(all="ignore"):
        return Starts(packed / trace, worst_failed(checks), start.rounding)


def with_checked_frames(
    status: Numbers,
    operators: object,
    times: Numbers,
    starts: Starts,
    visited: list[Numbers | None],
) -> Numbers:
    """`with_checked_envelopes`, for the final states of trajectories and those that were saved."""
    if not records_in(operators):
        return status
    return _checked(status, operators, times, starts.states, visited)


@compiled
def _checked(
    status: Array, operators: object, times: Array, starts: Array, visited: list[Array | None]
) -> Array:
    final, *_ = states = [x for x in visited if x is not None]
    if final.ndim == 3:
        packed = [starts[:, None], *(pack(x)[..., None, None] for x in states)]
        return with_checked_envelopes(status, operators, times, densities=packed)
    # Of several starts, many may be too rare to count.
    columns = [x[..., None] for x in states] + [starts.astype(final.dtype)] * (starts.shape[1] == 1)
    kets = [planes.from_complex(x) for x in columns]
    return with_checked_envelopes(status, operators, times, kets=kets)
