"""Whether a circuit's values can be run, and whether its error is within `tol`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, namespace
from .._precision import real_dtype
from ..errors import Status, has_failed
from ..solvers.arguments import worst_failed
from ..solvers.calling import compiled
from ..solvers.marks import marked
from .circuit import Circuit
from .kernels import squares
from .readout import Readout
from .result import refusal
from .runs import Found
from .values import bad_leaf


def has_usable_norm(squared_norm: Numbers, amplitudes: int) -> Numbers:
    """Whether the working precision holds the probabilities of a ket.

    One that underflows is flushed to zero. All those together must stay below the rounding.
    """
    limits = np.finfo(real_dtype())
    least = amplitudes * float(limits.tiny / limits.eps)
    return (least <= squared_norm) & (squared_norm <= float(limits.max))


def status_of(
    readout: Readout, is_ket_fit: Numbers, error: Numbers, fit: Numbers, tol: Numbers
) -> Numbers:
    """`is_ket_fit` is from `has_usable_norm`, and `fit` is that of `Prepared`."""
    xp = namespace(is_ket_fit, tol)
    return worst_failed(
        {
            Status.INACCURATE: error <= tol,
            Status.BAD_OPERATOR: fit & readout.is_finite,
            Status.BAD_STATE: is_ket_fit,
            Status.BAD_OPTION: xp.isfinite(tol) & (tol > 0),
        }
    )


@compiled
def judged(
    readout: Readout, psi0: Array | None, error: Array, fit: Array, tol: Array
) -> tuple[Array, Array, Array]:
    """The error, the status and `tol`."""
    readout, psi0, tol = lax.stop_gradient((readout, psi0, tol))
    is_ket_fit = np.True_ if psi0 is None else has_usable_norm(squares(psi0).sum(), len(psi0))
    status = status_of(readout, is_ket_fit, error, fit, tol)
    return jnp.where(has_failed(status), np.nan, error), marked(status), tol


def refuse_if_failed(status: Numbers, circuit: Circuit, readout: Readout) -> None:
    """In a plain call, before any work."""
    if is_traced(status) or not has_failed(np.asarray(status)):
        return
    cause = None
    if not is_traced((circuit, readout)):
        cause = bad_leaf(circuit) or (None if readout.is_finite else "`observables` are not finite")
    raise refusal(Status(int(status)), cause=cause)


def voided(status: Array, found: Found) -> Found:
    """With NaN for a failed member. It is a factor, so that its derivatives are NaN too."""
    (*numbers, bits), failed = found, has_failed(status)
    state, seen = jax.tree.map(
        lambda x: x * jnp.where(failed, np.nan, 1).astype(x.real.dtype), numbers
    )
    return state, seen, None if bits is None else jnp.where(failed, -1, bits)
