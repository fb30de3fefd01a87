"""Ground states by imaginary time."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers
from .._precision import real_dtype
from ..devices.resources import require_memory
from ..errors import Status
from ..operators.constant import Operator, as_constant
from ..solvers.calling import compiled, run_compiled
from ..solvers.marks import refused
from ..solvers.result import Outcome
from .bonds import Bonds
from .contractions import Surroundings, distance
from .evolution import WORKING_STATES
from .gauge import canonical
from .layers import Chain, resized
from .observables import expectation, needs_a_ket
from .outcomes import (
    Hamiltonian,
    as_bond,
    as_hamiltonian,
    as_limit,
    as_tol,
    bond_cure,
    chain_failure,
    input_status,
    judged,
)
from .runs import rounding_of_a_stride, splitting_error, two_runs
from .state import MPS, as_state

_ORDER, _PATIENCE = 4, 10
# Of a bond's norm: in the longest stride, and in the excitations that an error makes.
_MOST_RADIANS, _EXCITATION = 1.5, 4.0


class GroundState(Outcome):
    """What `ground_state` returns.

    Attributes:
        state: A normalised `MPS`.
        energy: Its ⟨H⟩, which is never below the true ground state's.
        residual: An estimate of ‖Hψ − Eψ‖, on the high side.
        error: The `residual`, in units of the largest term on one bond.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    state: MPS
    energy: Array
    residual: Array
    error: Array
    status: Array
    tol: Array
    _steps: Array

    @property
    def stats(self) -> dict[str, Array]:
        """The number of `"steps"`."""
        return {"steps": self._steps}

    def _shortfall(self, missed: np.ndarray) -> str:
        if (np.asarray(self.status)[missed] == Status.BOND_LIMIT).all():
            return f"{self._excess(missed)}. {bond_cure(self.state.bond)}."
        precise = "double precision" if self.error.dtype == np.float32 else "a larger `tol`"
        return f"{self._excess(missed)}. Go on from `state`, raise `max_steps`, or use {precise}."

    def _failure(self, status: Status, where: str) -> Exception:
        return chain_failure(status, where)

    @property
    def _contents(self) -> str:
        return f"state {self.state}"


class _Options(eqx.Module):
    tol: Numbers
    max_bond: int = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)


def ground_state(
    H: Any, psi0: MPS, *, max_bond: int, tol: Any = None, max_steps: int = 2000
) -> GroundState:
    """The lowest level of a constant chain that `psi0` has a part in, by imaginary time.

    The `energy` has a first derivative, and the state none.

    Args:
        H: A Hermitian operator with terms on one site and on two neighbours.
        psi0: The `MPS` to start from. The closer it is, the sooner this ends.
        max_bond: The largest bond dimension.
        tol: The largest ‖Hψ − Eψ‖, in units of the largest term on one bond. The default is 1e-4
            in double precision and 1e-2 in single.
        max_steps: The most steps in imaginary time.
    """
    state = as_state(psi0, "psi0")
    bond, dims = as_bond(max_bond, state), state.dims
    numbers = 2 * len(dims) * max(dims) * bond**2
    require_memory({f"tensors of bond dimension {bond}": WORKING_STATES * numbers})
    options = _Options(as_tol(tol), bond, as_limit(max_steps))
    H = as_constant(H, "H")
    whole = H if needs_a_ket(H) else None
    return run_compiled(_found, as_hamiltonian(H, dims), whole, state, options)


class _Descent(NamedTuple):
    chain: Chain
    radians: Array  # of the next stride
    error: Array
    truncation: Array  # its share of `error`
    least_motion: Array
    idle: Array  # strides since that, and since their length changed
    steps: Array


def _cooled(
    bonds: Bonds, rate: Array, tensors: Array, status: Array, options: _Options
) -> _Descent:
    zero, rounding = 0 * rate, rounding_of_a_stride(_ORDER, len(tensors))

    def stride(now: _Descent) -> _Descent:
        def gates_of(part: Array, first: Array) -> Array:
            return bonds.gates(zero, part * now.radians / rate, first, cooling=True)

        runs, losses = two_runs(gates_of, _ORDER, now.chain)
        runs = lax.map(canonical, runs.tensors)
        chain = jax.tree.map(lambda x: x[1], runs)
        apart, motion = lax.map(
            lambda x: distance(chain, x), jnp.stack([runs.tensors[0], now.chain.tensors])
        )
        # At rest, what each stride adds to a level is what it takes away from it.
        weight, splitting = _EXCITATION + 1 / now.radians, splitting_error(_ORDER, apart)
        lost = losses.truncation[1]
        sure = splitting_error(_ORDER, jnp.maximum(apart - losses.truncation.sum() - rounding, 0))
        shortens = sure > jnp.maximum(0.3 * options.tol / weight, motion)
        gains = motion < 0.99 * now.least_motion
        return _Descent(
            chain=chain,
            radians=jnp.where(shortens, 0.6, 1) * now.radians,
            error=weight * (motion + splitting + lost + rounding),
            truncation=weight * lost,
            least_motion=jnp.where(shortens, np.inf, jnp.where(gains, motion, now.least_motion)),
            idle=jnp.where(
                shortens | (motion > lost + rounding) | (gains & (motion > 1e-3 * lost)),
                0,
                now.idle + 1,
            ),
            steps=now.steps + 2,
        )

    def goes_on(now: _Descent) -> Array:
        unfinished = (now.error > options.tol) & (now.idle < _PATIENCE)
        return unfinished & (now.steps < options.max_steps) & (status == 0)

    none, chain = jnp.int32(0), canonical(resized(tensors, options.max_bond))
    first = _Descent(chain, zero + _MOST_RADIANS, zero + np.inf, zero, zero + np.inf, none, none)
    return lax.while_loop(goes_on, stride, first)


@jax.custom_jvp
def _found_for(tensors: Array, energy: Array) -> Array:
    """The tensors, which refuse a derivative if their `energy` has one."""
    return tensors


@_found_for.defjvp
def _found_for_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    why = "of `qd.mps.ground_state`, only the `energy` has a derivative"
    return primals[0], jnp.broadcast_to(
        refused(tangents[1], why).astype(primals[0].dtype), primals[0].shape
    )


@compiled
def _found(H: Hamiltonian, whole: Operator | None, state: MPS, options: _Options) -> GroundState:
    (_, (terms,)), state, options = lax.stop_gradient((H, state, options))
    bonds, zero = Bonds.of([(None, terms)], state.dims), jnp.zeros((), real_dtype())
    outline = bonds.outline(zero, zero, zero)
    status = input_status(((None,), (terms,)), state, [options.tol])
    status = jnp.maximum(status, np.int32(Status.NOT_HERMITIAN) * ~outline.is_hermitian)
    rate = jnp.where(outline.rate > 0, outline.rate, 1)
    found = _cooled(bonds, rate, state.tensors, status, options)
    status = jnp.where(
        (status == 0) & ~jnp.isfinite(found.error), np.int32(Status.NOT_FINITE), status
    )
    error, status, factor = judged(status, found.error, found.truncation, options.tol)
    tensors = found.chain.tensors * factor.astype(found.chain.tensors.dtype)
    # By Hellmann and Feynman, the state need not move.
    energy = expectation(whole or H[1][0], Surroundings.of(tensors), state.dims).real
    lowest = MPS(_found_for(tensors, energy), state.dims)
    return GroundState(
        lowest, energy, error * outline.rate, error, status, options.tol, found.steps
    )
