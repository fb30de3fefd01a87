"""The right-hand side of y' = -iH(t)y, as methods see it.

H(t) = Σ_d c_d(t) K_d is a sum of *drives*: real signals c_d times matrices K_d, the *kernels*.
Every leaf has a last axis of lanes, and signals are restricted to the current segment, in which
they are smooth. For a master equation y is the packed ρ, and -iH is the Lindbladian.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import is_double, roundoff
from ..linalg import chebyshev, planes
from ..linalg.elementary import computed_once, repeated
from ..linalg.split import total
from ..linalg.su2 import Components
from ..operators.kernel import Kernel
from ..signals import Signal
from ..signals.base import Combination, on_piece
from ..signals.pieces import Piece
from .step import Tree


class Interval(NamedTuple):
    """The step from `t + dt` to `t + dt + h`. A backward step has a negative `h`.

    `dt` holds the digits that `t` has no room for, so that a late, short pulse stays sharp.
    """

    t: Array
    dt: Array
    h: Array


class Drive(eqx.Module):
    """A real signal times a kernel."""

    signal: Signal | None  # None is the constant 1
    kernel: Kernel
    bound: Array  # on the kernel's 2-norm
    pauli: Components | None = None  # the kernel's, in a Hermitian two-level system
    is_rate: bool = eqx.field(static=True, default=False)  # whether the signal must not be negative

    @property
    def is_field(self) -> bool:
        """Whether its values have an axis of levels before that of the lanes."""
        return self.signal is not None and self.signal.is_field

    def at(self, t: Array, dt: Array) -> Array:
        """The signal's value at `t + dt`."""
        if self.signal is None:
            return jnp.ones_like(t)
        return on_lanes(lambda signal, t, dt: signal.value_at(t, dt), self.signal, t, dt)

    def level(self, t: Array) -> Array:
        """The value of a constant signal."""
        return self.at(t, jnp.zeros_like(t))

    def outline(self, interval: Interval, nodes: np.ndarray) -> chebyshev.Fit:
        """The signal's polynomial over the step. For a field, the largest sizes over its levels."""
        return chebyshev.fit(self.sample(interval, nodes)).largest()

    def sample(self, interval: Interval, nodes: np.ndarray) -> Array:
        """`(nodes, lanes)` values at these fractions of the step."""
        return at_nodes(lambda signal, t, dt: signal.value_at(t, dt), self.signal, interval, nodes)

    def sample_for_reverse_mode(self, interval: Interval, nodes: np.ndarray) -> Array:
        """`sample`, in a form whose transpose is fast."""

        def at_node(copies: tuple[Signal, Interval], x: Array) -> Array:
            signal, (t, dt, h) = copies
            return on_lanes(lambda signal, t, dt: signal.value_at(t, dt), signal, t, dt + h * x)

        copies = jax.tree.map(lambda x: repeated(x, len(nodes)), (self.signal, interval))
        return jax.vmap(at_node)(copies, jnp.asarray(nodes, interval.t.dtype))


def on_lanes(f: Callable[..., Tree], signal: Signal | None, *arrays: object) -> Tree:
    """`f(signal, *scalars)` for each lane. Each of the `arrays` may be a pytree of them."""
    leaves, structure = jax.tree.flatten(signal)
    axes = [None if leaf.shape[-1] == 1 else leaf.ndim - 1 for leaf in leaves]
    leaves = [leaf[..., 0] if leaf.shape[-1] == 1 else leaf for leaf in leaves]

    def one(leaves: list[Array], scalars: tuple[object, ...]) -> Tree:
        return f(jax.tree.unflatten(structure, leaves), *scalars)

    return jax.vmap(one, (axes, 0), -1)(leaves, arrays)


def at_nodes(
    f: Callable[..., Tree], signal: Signal | None, interval: Interval, nodes: np.ndarray
) -> Tree:
    """`f(signal, t, dt)` at these fractions of the step, along a new first axis."""
    t, dt, h = interval
    return jax.vmap(lambda x: on_lanes(f, signal, t, dt + h * x))(jnp.asarray(nodes, t.dtype))


class Generator(eqx.Module):
    """H(t) - shift, as drives that are constant on a segment and drives that are not."""

    constant: tuple[Drive, ...]
    varying: tuple[Drive, ...]
    shift: Array  # the mean energy, whose phase is put back after the solve
    span: Array  # the duration of the whole solve
    last_time: Array
    clock_offset: Array  # the largest `Signal.clock_offset`
    shape: tuple[int, int, int] = eqx.field(static=True)  # that of one lane of the state
    hermitian: bool = eqx.field(static=True)
    contracting: bool = eqx.field(static=True)  # whether the motion is known to have no gain
    real: bool = eqx.field(static=True)  # whether -iH is, so that planes have no imaginary part
    # For each of `varying`, the size of each of its probes over the whole span.
    probe_sizes: tuple[list[Array], ...] = ()
    is_repeat: Array | None = None  # whether this run only measures rounding, if any run does

    @property
    def drives(self) -> tuple[Drive, ...]:
        return (*self.constant, *self.varying)

    @property
    def size(self) -> int:
        return self.drives[0].kernel.size

    @property
    def columns(self) -> int:
        return self.shape[2]

    @property
    def parts(self) -> int:
        """How many real numbers an element of -iH has."""
        return 1 if self.real else 2

    @property
    def numbers(self) -> int:
        """How many real numbers one lane of the state has."""
        return math.prod(self.shape)

    @property
    def is_qubit(self) -> bool:
        """Whether the drives have Pauli components, so that a step is a rotation."""
        return self.drives[0].pauli is not None

    @property
    def surveyed(self) -> Combination | None:
        """The signals that only a survey can vouch for, as one."""
        return Combination.of_surveyed(drive.signal for drive in self.varying)

    def on_piece(self, piece: Piece) -> "Generator":
        """With the switches of the `surveyed` signals held as the piece says."""
        pairs = zip(self.varying, on_piece((d.signal for d in self.varying), piece), strict=True)
        drives = tuple(dataclasses.replace(drive, signal=signal) for drive, signal in pairs)
        return dataclasses.replace(self, varying=drives)

    def with_drives(self, change: Callable[[Drive], Drive]) -> "Generator":
        constant, varying = (tuple(map(change, own)) for own in (self.constant, self.varying))
        return dataclasses.replace(self, constant=constant, varying=varying)

    def without_pauli(self) -> "Generator":
        """With a qubit treated like any other system. Its Pauli components have no derivatives."""
        return self.with_drives(lambda drive: dataclasses.replace(drive, pauli=None))

    @property
    def has_opaque_signals(self) -> bool:
        """Whether a signal is a user's function, which may be rougher than its time scale says."""
        return any(drive.signal.is_opaque for drive in self.varying if drive.signal)

    @property
    def rounds_time(self) -> bool:
        """Whether the rounding of t reaches a signal, directly or through its parameters."""
        return any(not is_double() or d.signal.rounds_time for d in self.varying if d.signal)

    def act(self, t: Array, dt: Array, y: Array) -> Array:
        """-iH y, with H at the time `t + dt`."""
        terms = [drive.kernel.act(planes.weighted(drive.at(t, dt), y)) for drive in self.drives]
        return planes.collapse_times_minus_i(total(terms))

    def constant_norm(self, t: Array) -> Array:
        """A bound on the norm of the constant drives."""
        return lax.stop_gradient(
            sum((jnp.abs(d.level(t)) * d.bound for d in self.constant), jnp.zeros_like(t))
        )

    def time_scale(self, t: Array) -> Array:
        """The shortest time near `t` over which a signal's shape changes by a radian."""

        def scale(signal: Signal, t: Array, span: Array) -> Array:
            return jnp.asarray(signal.time_scale(t, span), t.dtype)

        span = jnp.broadcast_to(self.span, t.shape)
        scales = [on_lanes(scale, d.signal, t, span) for d in self.varying]
        # Finite, since XLA in JAX 0.12 can turn a division by an infinite scale into NaN.
        endless = jnp.full_like(t, jnp.finfo(t.dtype).max / 1024)
        return lax.stop_gradient(functools.reduce(jnp.minimum, scales, endless))

    def has_negative_rate(self, interval: Interval, tol: Array) -> Array:
        """Whether a rate is below zero in the step, by more than rounding would explain."""
        found = jnp.zeros(interval.h.shape, bool)
        for drive in self.drives:
            if drive.is_rate:
                values = drive.sample(interval, np.linspace(0, 1, 13))
                lowest = values.min(0) + 64 * roundoff() * values.max(0)
                found |= lowest * drive.bound * self.span < -0.01 * tol
        return found

    def _clock(self, interval: Interval) -> Array:
        """The size of the times that the signals round."""
        return jnp.abs(interval.t) + jnp.abs(interval.h) + self.clock_offset

    def beyond_noise(self, interval: Interval, fit_error: Array, swing: Array) -> Array:
        """The error of a signal's fit times the step, less a user's function's rounding noise.

        No shorter step would cure that part, and `rate_and_rounding` counts it.
        """
        missed = jnp.abs(interval.h) * fit_error
        if not self.has_opaque_signals:
            return missed
        return jnp.maximum(missed - 3 * roundoff() * self._clock(interval) * swing, 0)

    def rate_and_rounding(
        self, interval: Interval, outlines: list[tuple[Array, Array]]
    ) -> tuple[Array, Array]:
        """About the largest ‖H‖ over a step, and the error that rounding adds to any such step.

        `outlines` has each varying signal's mean over the step, and how far it strays from that.
        """
        t, _, h = interval = lax.stop_gradient(interval)
        rate = self.constant_norm(t)
        for drive, (mean, swing) in zip(self.varying, lax.stop_gradient(outlines), strict=True):
            rate += drive.bound * (jnp.abs(mean) + swing)
        arithmetic = roundoff() * (2 + 3 * jnp.abs(h) * (rate + jnp.abs(self.shift)))
        return rate, computed_once(arithmetic + self.rounding_of_times(interval, outlines))

    def rounding_of_times(
        self, interval: Interval, outlines: list[tuple[Array, Array]]
    ) -> Array | float:
        """The error that a step gets from the signals' being taken at rounded times."""
        if not self.rounds_time:
            return 0.0
        pairs = zip(self.varying, lax.stop_gradient(outlines), strict=True)
        variation = sum(drive.bound * 2 * swing for drive, (_, swing) in pairs)
        return 2 * roundoff() * self._clock(lax.stop_gradient(interval)) * variation
