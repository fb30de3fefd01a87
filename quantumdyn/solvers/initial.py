"""Checks of an initial state as the user gave it."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import Numbers
from .._precision import is_double, real_dtype
from ..operators.rounding import is_rounded_to_single, rounded_parts

# A state that was computed in single precision is off by about this much, relative to its norm:
# eight roundings.
_SINGLE_ERROR = 8 * 2.0**-24
# How far a density matrix that was typed in or computed may be from what it should be.
_SLACK = 1e-4


def initial_rounding(given: object, state: Numbers) -> Numbers | None:
    """In a double solve, the relative error of a `state` that was made in single precision.

    Elements of a few digits, such as those of a basis state, are taken to be exact. None stands
    for a state that is known to have no such error.
    """
    if not is_double():
        return None
    is_single = getattr(given, "dtype", None) in (np.float32, np.complex64)
    if not isinstance(state, np.ndarray):
        if not is_single:
            return None
        parts = lax.stop_gradient(jnp.stack([state.real, state.imag])).astype(real_dtype())
    elif is_rounded_to_single(np.asarray(given) if is_single else state):
        parts = np.stack([state.real, state.imag])
    else:
        return None
    # By column, since each column of kets has an error of its own.
    rounded, whole = ((x**2).sum((0, 1)) for x in (rounded_parts(parts), parts))
    return _SINGLE_ERROR * (rounded / (whole + 1e-300)).max() ** 0.5


def refuse_density_matrix(state: Numbers, name: str, solver: str) -> None:
    """A Hermitian matrix with a trace of one and a purity of at most one is not meant as kets."""
    if not isinstance(state, np.ndarray) or state.shape != (len(state),) * 2 or len(state) == 1:
        return
    if abs(state.trace() - 1) > _SLACK or np.vdot(state, state).real > 1 + _SLACK:
        return
    if np.abs(state - state.conj().T).max() <= _SLACK:
        raise ValueError(
            f"`{name}` is a density matrix, and `{solver}` evolves kets. Use `qd.mesolve`, or pass "
            "a ket"
        )
