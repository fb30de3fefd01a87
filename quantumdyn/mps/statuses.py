"""The statuses of evolutions and ground states, and their messages."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, all_finite
from ..errors import BadValueError, Status, StepLimitError, failure, worse
from ..solvers.arguments import worst_failed
from ..solvers.marks import marked
from ..solvers.truncation import Seen, judged
from .arguments import Hamiltonian
from .contractions import inner
from .observables import operator_status
from .state import MPS


def input_status(H: Hamiltonian, state: MPS, options: list[Array]) -> Array:
    """Check the inputs' values, which may be traced. Each of the `options` must be positive."""
    weight = inner(state.tensors, state.tensors).real
    checks = {
        Status.BAD_STATE: all_finite((state, weight)) & (weight > 0),
        Status.BAD_OPTION: jnp.all(jnp.isfinite(jnp.stack(options)) & (jnp.stack(options) > 0)),
    }
    return worse(operator_status(H.signals, H.terms), worst_failed(checks))


class FinalStatus(NamedTuple):
    error: Array  # NaN after a failure
    status: Array
    nan_mask: Array  # 1, or NaN after a failure: a factor for the values, and so their derivatives


def final_status(
    status: Array,
    error: Array,
    truncation: Array,
    tol: Array,
    seen: Seen | None,
    in_doubt: Numbers = np.False_,
) -> FinalStatus:
    """Keep the `status` of a failure, or else judge the `error` and what the watch has `seen`.

    An error above `tol` is `BOND_LIMIT` if most of it is `truncation`. Otherwise it is
    `INACCURATE`, as is a result within `tol` that is `in_doubt`.
    """
    if_missed = jnp.where(
        2 * truncation > error, np.int32(Status.BOND_LIMIT), np.int32(Status.INACCURATE)
    )
    nan_mask = jnp.where(status > 0, np.nan, 1).astype(error.dtype)
    accuracy = jnp.where(error <= tol, np.int32(Status.INACCURATE) * in_doubt, if_missed)
    return FinalStatus(nan_mask * error, marked(judged(worse(status, accuracy), seen)), nan_mask)


def bond_cure(bond: int) -> str:
    return f"Most of it was cut off at `max_bond` = {bond}: raise that, or use a larger `tol`"


def chain_failure(status: Status, where: str) -> Exception:
    """Return the exception for a status, with a chain's own advice where it has some."""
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
