"""The envelopes that a rotating-wave approximation took to be slow, for a solver to check."""

import jax.numpy as jnp
from jax import Array

from .._arrays import Numbers
from .._precision import real_dtype
from .base import Signal


class TakenAsSlow(Signal):
    """Zero at all times. It records an envelope of a term that was dropped for turning too fast.

    If the envelope itself turns about as fast, that term may be resonant. How fast it turns can
    depend on the times of a solve, so only a solver can tell.
    """

    envelope: Signal
    cutoff: Numbers  # huge where a traced frequency has kept the term

    def __repr__(self) -> str:
        return "0"

    def _at(self, t: Array, dt: Array) -> Array:
        return jnp.zeros((), real_dtype())

    @property
    def _is_real(self) -> bool:
        return True

    @property
    def _is_steady(self) -> bool:
        return True
