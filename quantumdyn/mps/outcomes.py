"""What evolutions and ground states share: their arguments, and how they are judged."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, all_finite, as_integer
from .._precision import is_double
from ..errors import BadValueError, Status, StepLimitError, failure
from ..operators.driven import as_time_operator
from ..signals import Signal
from ..signals.checks import positive
from ..solvers.arguments import worst_failed
from ..solvers.marks import marked
from ..solvers.truncation import Seen
from .contractions import inner
from .observables import status_of
from .reach import guarded
from .state import MPS, full_bond
from .terms import Terms, as_local_terms, require_dims

Hamiltonian = tuple[tuple[Signal | None, ...], tuple[Terms, ...]]


def as_hamiltonian(H: Any, dims: tuple[int, ...]) -> Hamiltonian:
    H = as_time_operator(H, "H")
    require_dims(H, dims, "H", local=True)
    signals, operators = zip(*H._terms, strict=True)
    return signals, tuple(guarded(*as_local_terms(A, dims, "H")) for A in operators)


def as_bond(max_bond: Any, state: MPS) -> int:
    return min(as_integer(max_bond, "max_bond", least=1), full_bond(state.dims))


def as_tol(tol: Any) -> Numbers:
    return positive((1e-4 if is_double() else 1e-2) if tol is None else tol, "tol")


def as_limit(max_steps: Any) -> int:
    return as_integer(max_steps, "max_steps", least=1, below=2**24)


def input_status(H: Hamiltonian, state: MPS, options: list[Array]) -> Array:
    weight = inner(state.tensors, state.tensors).real
    checks = {
        Status.BAD_STATE: all_finite((state, weight)) & (weight > 0),
        Status.BAD_OPTION: jnp.all(jnp.isfinite(jnp.stack(options)) & (jnp.stack(options) > 0)),
    }
    return jnp.maximum(status_of(*H), worst_failed(checks))


def judged(
    status: Array,
    error: Array,
    truncation: Array,
    tol: Array,
    seen: Seen | None,
    in_doubt: Numbers = np.False_,
) -> tuple[Array, Array, Array]:
    """The error, the status, and a factor that makes a failure's values and derivatives NaN."""
    blame = jnp.where(
        2 * truncation > error, np.int32(Status.BOND_LIMIT), np.int32(Status.INACCURATE)
    )
    factor = jnp.where(status > 0, np.nan, 1).astype(error.dtype)
    verdict = jnp.where(error <= tol, np.int32(Status.INACCURATE) * in_doubt, blame)
    verdict = verdict if seen is None else seen.judged(verdict)
    return factor * error, marked(jnp.where(status > 0, status, verdict)), factor


def bond_cure(bond: int) -> str:
    return f"Most of it was cut off at `max_bond` = {bond}: raise that, or use a larger `tol`"


def chain_failure(status: Status, where: str) -> Exception:
    if status == Status.NOT_HERMITIAN:
        message = "`H` must be Hermitian for `qd.mps`. Write A + A† as `qd.plus_hc(A)`."
        return BadValueError(where + message, status)
    if status == Status.BAD_STATE:
        message = "`psi0` must have a norm that is finite and not zero. Normalise each site's ket."
        return BadValueError(where + message, status)
    if status == Status.STEP_LIMIT:
        message = (
            "the evolution needs more than `max_steps` steps. Check the units of `H` and `times`, "
            "write `H` in a frame without its fast phases, or raise `tol` or `max_steps`."
        )
        return StepLimitError(where + message, status)
    return failure(status, where)
