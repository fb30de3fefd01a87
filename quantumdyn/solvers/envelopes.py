"""Check that the envelopes in a rotating-wave approximation are slow.

A dropped term f(t) exp(iνt) adds up to at most the total variation of f over ν, by integration by
parts. So what counts is the rate at which f varies, relative to its size. A square pulse is slow
if it is long, however sharp its edges.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import complex_dtype, roundoff
from ..errors import Status, worse
from ..signals import Signal
from ..signals.base import Mapped, Product, Shifted
from ..signals.envelopes import TakenAsSlow
from ..signals.shapes import FlatTop, Gaussian, Sech, Sweep
from .arguments import MAX_STEPS
from .marks import marked
from .sampling import sampled

# The share of `cutoff` from which a rate is too fast. A cosine has 1.27 times its frequency as its
# rate, and a Gaussian 0.56 / sigma.
_TOO_FAST = 0.5
# From this many rises and falls, a variation about the mean is taken for a carrier.
_SWINGS = 6
_NODES, _WEIGHTS = (x / 2 for x in np.polynomial.legendre.leggauss(4))


def with_checked_envelopes(status: Array, model: object, times: Array) -> Array:
    """`status`, or `FAST_ENVELOPE` if an approximation behind the `model` does not hold.

    The model is any pytree that holds the solve's signals, such as its H.
    """
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, TakenAsSlow))
    if not (records := [node for node in nodes if isinstance(node, TakenAsSlow)]):
        return status
    records, ends = lax.stop_gradient((records, jnp.stack([times[0], times[-1]])))
    # Over a short span, any signal that passes through zero seems to vary this fast.
    apparent = 2 / (ends[1] - ends[0])
    is_fast = functools.reduce(
        jnp.logical_or, (_rate(x.envelope, ends) - apparent > _TOO_FAST * x.cutoff for x in records)
    )
    return marked(worse(status, is_fast.astype(np.int32) * np.int32(Status.FAST_ENVELOPE)))


def _rate(signal: Signal, ends: Array) -> Array | float:
    """How fast it varies between these two times: by a formula, or else from samples."""
    if signal._is_steady and not signal._edge_sets():
        return 0.0
    match signal:
        case Product():
            return functools.reduce(jnp.add, (_rate(s, ends) for s in signal.operands))
        case Mapped():
            return _rate(signal.operands[0], ends)
        case Shifted():
            return _rate(signal.operands[0], ends - signal.delay)
        case Gaussian():
            return 0.56 / signal.sigma
        case Sech():
            return 0.5 / signal.width
        case FlatTop():
            return 1 / (signal.stop - signal.start - signal.ramp)
        case Sweep():
            return jnp.abs(signal.rate * ends).max()
    return _sampled_rate(signal, ends)


class _Sums(NamedTuple):
    """The running total variation and moments of f. Ranges hold its real and imaginary parts."""

    latest: Array
    variation: Array
    integral: Array
    integral_of_square: Array
    lowest: Array
    highest: Array
    duration: Array

    def after(self, values: Array, length: Array) -> "_Sums":
        """With those at the Gauss nodes of one more step."""
        weights = length * _WEIGHTS.astype(length.dtype)
        parts = jnp.stack([values.real, values.imag])
        before = jnp.where(self.duration > 0, self.latest, values[0])
        return _Sums(
            values[-1],
            self.variation + jnp.abs(jnp.diff(values, prepend=before[None])).sum(),
            self.integral + (parts * weights[None]).sum(1),
            self.integral_of_square + (jnp.square(parts) * weights[None]).sum(),
            jnp.minimum(self.lowest, parts.min(1)),
            jnp.maximum(self.highest, parts.max(1)),
            self.duration + length,
        )

    @property
    def rate(self) -> Array:
        """The total variation, times the size of f, over twice the integral of |f|²."""
        size, swing = (
            jnp.maximum(self.highest, -self.lowest).max(),
            (self.highest - self.lowest).max(),
        )
        as_pulses = self.variation * size / (2 * self.integral_of_square)
        # A weak carrier on a strong, constant bias shows only about the mean.
        variance = self.integral_of_square - jnp.square(self.integral).sum() / self.duration
        variance = jnp.maximum(variance, 64 * roundoff() * self.integral_of_square)
        as_carrier = self.variation * swing / (2 * variance)
        return jnp.where(
            self.variation > _SWINGS * swing, jnp.fmax(as_pulses, as_carrier), as_pulses
        )


def _sampled_rate(signal: Signal, ends: Array) -> Array:
    def after_a_step(sums: _Sums, local: Signal, t: Array, length: Array) -> _Sums:
        offsets = length * (_NODES + 0.5).astype(t.dtype)
        values = jax.vmap(lambda dt: jnp.asarray(local._at(t, dt), complex_dtype()))(offsets)
        return sums.after(values, length)

    zero, pair = jnp.zeros_like(ends[0]), jnp.zeros_like(ends)
    sums = _Sums(zero.astype(complex_dtype()), zero, pair, zero, pair + np.inf, pair - np.inf, zero)
    return sampled(signal, ends, after_a_step, sums, MAX_STEPS).rate
