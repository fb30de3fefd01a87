"""Check a rotating-wave approximation, where the values, the times and the state are known.

A dropped term f(t) exp(iνt) adds up to at most the total variation of f over ν, by integration by
parts. So what counts is the rate at which f varies, relative to its size. A square pulse is slow
if it is long, however sharp its edges. A term with a slow envelope may still be resonant, or lend a
decay, which `operators/validity.py` judges.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays import Numbers, namespace
from ..._precision import complex_dtype, roundoff
from ...engines.xla.sampling import sampled
from ...errors import Status, worse
from ...linalg import planes
from ...operators.carriers import Terms
from ...operators.dropped import records_in
from ...operators.fourier import is_on_grid
from ...operators.superoperator import unpack
from ...operators.validity import approximation_fails
from ...signals import Signal
from ...signals.envelopes import Extent, Factor
from ..arguments import MAX_STEPS
from ..calling import compiled
from ..marks import marked
from .compiled import fails_when_run
from .packet_motion import drives_the_motion, within_reach

# From this many rises and falls, a variation about the mean is taken for a carrier.
_SWINGS = 6
_NODES, _WEIGHTS = (x / 2 for x in np.polynomial.legendre.leggauss(4))


def with_checked_envelopes(
    status: Array,
    model: object,
    times: Array,
    *,
    kets: Sequence[Array | None] = (),
    densities: Sequence[Array | None] = (),
) -> Array:
    """`status`, or `FAST_ENVELOPE` if an approximation behind the `model` does not hold.

    Args:
        status: That of the solve so far.
        model: Any pytree that holds the solve's operators, with H as the first.
        times: Those of the solve.
        kets: States that it went through, as planes `(..., n, 2, k)`.
        densities: Or packed density matrices, as planes. With neither, every level counts as full.
    """
    if not (records := records_in(model)):
        return status
    records, ends = lax.stop_gradient((records, jnp.stack([times[0], times[-1]])))
    kets, densities = lax.stop_gradient((kets, densities))
    occupied, fails = _magnitudes(kets, densities), jnp.bool_(False)
    for record in records:
        terms = Terms(jax.tree.map(lambda x: x, record), is_a_copy=True)
        extents, reached = _extents(_without_formulas(terms), ends), occupied
        if occupied is not None and is_on_grid(record):
            table, states = terms.table(extents, ends), _single_states(kets, densities)
            reached = within_reach(table, states, occupied)
            fails |= drives_the_motion(table, states)
        fails |= fails_when_run(record, extents, ends, reached)
    return marked(worse(status, fails.astype(np.int32) * np.int32(Status.FAST_ENVELOPE)))


def checked_on_host(
    kind: str, status: Numbers, model: object, times: Numbers, states: Sequence[Numbers | None]
) -> Numbers:
    """`with_checked_envelopes` for a plain solve on the host, which is not to wait for a compiler.

    Args:
        kind: That of the result: "kets", "density" or "channel".
        status: That of the solve so far.
        model: Any pytree that holds the solve's operators, with H as the first.
        times: Those of the solve.
        states: The initial state as the native engine takes it, the final one and the saved ones.
    """
    ends, occupied = np.asarray(times, float)[[0, -1]], None
    initial, *later = (np.asarray(x) for x in states if x is not None)
    if kind == "kets":
        columns = [abs(x).reshape(-1, len(initial), initial[0].size) for x in (initial, *later)]
        occupied = np.concatenate(columns).max((0, 2))
    elif kind == "density":
        matrices = [abs(initial).max(-1), *map(abs, later)]
        stack = np.concatenate([x.reshape(-1, len(initial), len(initial)) for x in matrices])
        occupied = _amplitudes_in(stack.max(0))
    for terms in map(Terms, records_in(model)):
        extents = []
        if unnamed := _without_formulas(terms):
            extents = jax.tree.map(np.asarray, _compiled_extents(unnamed, ends))
        with np.errstate(all="ignore"):
            if approximation_fails(terms, extents, ends, occupied):
                return worse(np.asarray(status), Status.FAST_ENVELOPE)
    return status


def _magnitudes(kets: Sequence[Array | None], densities: Sequence[Array | None]) -> Array | None:
    """The largest amplitude that each level has in any of these states."""
    found = []
    for y in kets:
        if y is not None:
            found.append(jnp.abs(y).reshape(-1, *y.shape[-3:]).max((0, 2, 3), initial=0))
    for y in densities:
        if y is not None:
            n = math.isqrt(y.shape[-3] * y.shape[-2])
            sizes = jnp.abs(y.reshape(-1, n * n, y.shape[-1])).max((0, 2), initial=0)
            found.append(_amplitudes_in(sizes.reshape(n, n)))
    return jnp.stack(found).max(0) if found else None


def _single_states(kets: Sequence[Array | None], densities: Sequence[Array | None]) -> list[Array]:
    """The last state of each of these stacks, as a complex array `(levels, columns)`."""
    stacks = [y.reshape(-1, *y.shape[-3:]) for y in kets if y is not None]
    states = [planes.to_complex(stack[-1]) for stack in stacks if len(stack)]
    for y in densities:
        if y is not None and y.size:
            stack = y.reshape(-1, y.shape[-3] * y.shape[-2], y.shape[-1])
            states.append(unpack(stack[-1, :, 0]))
    return states


def _amplitudes_in(sizes: Numbers) -> Numbers:
    """From the magnitudes of a matrix's elements. That of a correlation may have no diagonal."""
    xp = namespace(sizes)
    coherences = xp.maximum(sizes, sizes.T).max(0) / xp.sqrt(xp.maximum(sizes.max(), 1e-30))
    return xp.maximum(xp.sqrt(sizes.diagonal()), coherences)


def _without_formulas(terms: Terms) -> list[Factor]:
    extents = terms.extents_by_formula(np.zeros(2))
    return [factor for factor, found in zip(terms.factors, extents, strict=True) if found is None]


def _extents(factors: Sequence[Factor], ends: Array) -> list[Extent]:
    """Between two times, from samples."""
    # One signal comes in several terms. Those of one structure share a loop, to compile only one.
    alike: dict[Hashable, list[int]] = {}
    for i, factor in enumerate(factors):
        leaves, structure = jax.tree.flatten(factor)
        alike.setdefault((structure, *map(jax.typeof, leaves)), []).append(i)

    def extent(factor: Factor) -> Extent:
        delay = sum(factor.delays)
        return _sampled_extent(factor.signal, ends - delay).later_by(delay)

    extents = dict[int, Extent]()
    for places in alike.values():
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *(factors[i] for i in places))
        _, found = lax.scan(lambda _, x: (None, extent(x)), None, stacked, len(places))
        extents |= {i: Extent(*own) for i, *own in zip(places, *found, strict=True)}
    return [extents[i] for i in range(len(factors))]


_compiled_extents = compiled(_extents)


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


def _sampled_extent(signal: Signal, ends: Array) -> Extent:
    def after_a_step(sums: _Sums, local: Signal, t: Array, length: Array) -> _Sums:
        offsets = length * (_NODES + 0.5).astype(t.dtype)
        values = jax.vmap(lambda dt: jnp.asarray(local.value_at(t, dt), complex_dtype()))(offsets)
        return sums.after(values, length)

    zero, pair = jnp.zeros_like(ends[0]), jnp.zeros_like(ends)
    sums = _Sums(zero.astype(complex_dtype()), zero, pair, zero, pair + np.inf, pair - np.inf, zero)
    sums = sampled(signal, ends, after_a_step, sums, MAX_STEPS)
    if signal.is_real:
        return Extent(sums.lowest[0], sums.highest[0], ends[0], ends[1], sums.rate)
    peak = jnp.linalg.norm(jnp.maximum(sums.highest, -sums.lowest))
    return Extent(-peak, peak, ends[0], ends[1], sums.rate)
