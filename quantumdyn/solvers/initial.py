"""Checks of an initial state as the user gave it."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, is_traced, namespace
from .._precision import complex_dtype, is_double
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
    is_single = isinstance(given, np.ndarray | Array) and given.dtype in (np.float32, np.complex64)
    if isinstance(state, np.ndarray):
        if not is_rounded_to_single(np.asarray(given) if is_single else state):
            return None
    elif is_single:
        state = lax.stop_gradient(jnp.asarray(state, complex_dtype()))
    else:
        return None
    parts = namespace(state).stack([state.real, state.imag])
    # By column, since each column of kets has an error of its own.
    rounded, whole = ((x**2).sum((0, 1)) for x in (rounded_parts(parts), parts))
    return _SINGLE_ERROR * (rounded / (whole + 1e-300)).max() ** 0.5


def refuse_density_matrix(state: Numbers, name: str, solver: str) -> None:
    """A Hermitian matrix with a trace of one and a purity of at most one is not meant as kets."""
    at_hand = not is_traced(state) and getattr(state, "is_fully_addressable", True)
    if not at_hand or state.shape != (len(state),) * 2 or len(state) == 1:
        return
    state = np.asarray(state)
    if abs(state.trace() - 1) > _SLACK or np.vdot(state, state).real > 1 + _SLACK:
        return
    if np.abs(state - state.conj().T).max() <= _SLACK:
        raise ValueError(
            f"`{name}` must be a ket for `{solver}`, got a density matrix. Use `qd.mesolve` for it"
        )
