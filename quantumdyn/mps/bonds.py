"""A chain's Hamiltonian as a matrix on each bond, and the gates of a splitting."""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._precision import complex_dtype, real_dtype, roundoff
from ..linalg import chebyshev
from ..linalg.elementary import phase_factor
from ..signals import Signal
from .contractions import dag, einsum
from .layers import product
from .terms import Terms

_GAUSS = 0.5 + np.array([-1, 1]) * math.sqrt(3) / 6
_DEGREE, _SQUARINGS, _FIT_DEGREE = 7, 7, 10
# The first halves of the fractions of a step on even and on odd bonds. Order 4 is S₆ of Blanes and
# Moan, J. Comput. Appl. Math. 142, 313 (2002).
_EVEN = [0.0792036964311957, 0.353172906049774, -0.0420650803577195]
_ODD = [0.209515106613362, -0.143851773179818]
_ODD.append(0.5 - sum(_ODD))
_FRACTIONS = {
    2: ([0.5, 0.5], [1.0]),
    4: ([*_EVEN, 1 - 2 * sum(_EVEN), *_EVEN[::-1]], [*_ODD, *_ODD[::-1]]),
}
ORDERS = tuple(_FRACTIONS)


@functools.cache
def stretches(order: int, steps: int) -> np.ndarray:
    """`(layers, 2)`: the part of a run that each layer covers. Even and odd bonds take turns.

    Each kind has a clock of its own, so a drive keeps the order.
    """
    even, odd = (np.cumsum([0, *own]) for own in _FRACTIONS[order])
    ticks = [[0.0], [0.0]]
    for step in range(steps):
        ticks[0] += list(step + even[1:-1])
        ticks[1] += list(step + odd[1:])
    ticks[0].append(steps)
    rows = range(len(ticks[0]) + len(ticks[1]) - 2)
    return np.array([ticks[row % 2][row // 2 : row // 2 + 2] for row in rows]) / steps


class Outline(NamedTuple):
    """Of H over an interval."""

    rate: Array  # a bound on any one bond's norm
    shift: Array  # and on the sum of their mean energies
    lasting_rate: Array  # the part of `rate` that stays to the segment's end
    unseen: Array  # on what a user's function may do to one bond between samples
    is_hermitian: Array


class Bonds(eqx.Module):
    """H is the sum of real `signals` times `(signals, bonds, d², d²)` matrices, and of `means`."""

    signals: tuple[Signal | None, ...]
    matrices: Array
    means: Array
    dims: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, parts: list[tuple[Signal | None, Terms]], dims: tuple[int, ...]) -> "Bonds":
        signals, stack = list[Signal | None](), []
        for signal, terms in parts:
            own = _on_bonds(terms, len(dims), max(dims))
            signals.append(None if signal is None else signal.real)
            stack.append(own)
            if signal is not None and not signal.is_real:
                signals.append(signal.imag)
                stack.append(1j * own)
        exists = existing_pairs(dims)
        matrices = jnp.where((exists[:, :, None] & exists[:, None])[None], jnp.stack(stack), 0)
        means = einsum("kbxx->kb", matrices).real / exists.sum(1).astype(real_dtype())[None]
        unit = (exists[:, None] * np.eye(exists.shape[1])).astype(matrices.dtype)[None]
        return cls(
            tuple(signals), matrices - means[..., None, None].astype(unit.dtype) * unit, means, dims
        )

    @property
    def _varying(self) -> list[Signal]:
        return [s for s in self.signals if s is not None and not s.is_piecewise_constant]

    def _values(self, t: Array, offsets: Array) -> Array:
        """`(offsets, signals)`."""

        def at(dt: Array) -> Array:
            own = (1 if s is None else s.value_at(t, dt) for s in self.signals)
            return jnp.stack([jnp.asarray(x, real_dtype()) for x in own])

        return jax.vmap(at)(offsets)

    def time_scale(self, t: Array, span: Array) -> Array:
        scales = [jnp.asarray(s.time_scale(t, span), t.dtype) for s in self._varying]
        return functools.reduce(jnp.minimum, scales, jnp.asarray(jnp.finfo(t.dtype).max / 1024))

    def change(self, before: Array, after: Array) -> Array:
        """About the norm of the change of H from one time to another."""
        values = jax.vmap(self._values, (0, None))(jnp.stack([before, after]), 0 * before[None])
        sizes = jnp.linalg.norm(jnp.abs(self.matrices).sum(-1).max(-1), axis=1)
        return (jnp.abs(values[1, 0] - values[0, 0]) * (sizes + abs(self.means).sum(1))).sum()

    def outline(self, t: Array, offset: Array, length: Array) -> Outline:
        nodes = chebyshev.nodes(_FIT_DEGREE) if self._varying else np.zeros(1)
        values = self._values(t, offset + length * nodes.astype(t.dtype))
        sums = einsum("jk,kbxy->jbxy", values.astype(self.matrices.dtype), self.matrices)
        rate, shifts = (
            jnp.abs(sums).sum(-1).max(),
            einsum("jk,kb->jb", abs(values), abs(self.means)),
        )
        sizes, unseen = jnp.abs(self.matrices).sum(-1).max((1, 2)), jnp.zeros_like(t)
        if any(signal.is_opaque for signal in self._varying):
            misfits = chebyshev.fit(values).fit_error - 64 * roundoff() * abs(values).max(0)
            unseen = (jnp.maximum(misfits, 0) * sizes).sum()
        allowed = 256 * roundoff() * ((abs(values).max(0) * sizes).sum() + shifts.max())
        constant = sum(x for x, s in zip(sizes, self.signals, strict=True) if s is None)
        lasting = jnp.minimum(rate, constant) if self._varying else rate
        is_hermitian = ~(abs(sums - dag(sums)).max() > allowed)
        return Outline(rate, shifts.sum(1).max(), lasting, unseen, is_hermitian)

    def gates(
        self,
        t: Array,
        ends: Array,
        first: Array,
        *,
        stir: Array | None = None,
        cooling: bool = False,
    ) -> Array:
        """For the bonds from `first` on, between two offsets from `t`, to fourth order.

        `stir` adds so much of a generic term. With `cooling`, time is imaginary.
        """
        chosen = jnp.minimum(first + 2 * jnp.arange(len(self.dims) // 2), len(self.dims) - 2)
        length, nodes = ends[1] - ends[0], _GAUSS if self._varying else np.array([0.5])
        values = length * self._values(t, ends[0] + length * nodes.astype(t.dtype))
        turns = einsum("jk,kbxy->jbxy", values.astype(complex_dtype()), self.matrices[:, chosen])
        exponents = (-1 if cooling else -1j) * turns.mean(0)
        if self._varying:
            exponents += math.sqrt(3) / 12 * (product(*turns) - product(*turns[::-1]))
        if stir is not None:
            exponents -= 1j * stir.astype(exponents.dtype) * _generic(self.dims, chosen)
        if cooling:
            # Or rounding in a padded level might grow.
            exists = jnp.asarray(existing_pairs(self.dims))[chosen]
            return jnp.where(exists[:, :, None], _exponential(exponents), 0)
        phases = phase_factor(-einsum("k,kb->b", values.mean(0), self.means[:, chosen]))
        return phases[:, None, None] * _exponential(exponents)


def _on_bonds(terms: Terms, sites: int, levels: int) -> Array:
    """A site's term is shared between its bonds."""
    matrices = jnp.zeros((sites - 1, levels**2, levels**2), complex_dtype())
    if terms.singles is not None:
        shares = np.r_[1, [0.5] * (sites - 2), 1][:, None, None].astype(matrices.dtype)
        own, unit = shares * terms.singles.in_order(sites), jnp.eye(levels, dtype=matrices.dtype)
        matrices += jnp.kron(own[:-1], unit[None]) + jnp.kron(unit[None], own[1:])
    return matrices if terms.pairs is None else matrices + terms.pairs.in_order(sites - 1)


def existing_pairs(dims: tuple[int, ...]) -> np.ndarray:
    """`(bonds, d²)`: whether neither level of a pair is padding."""
    exists = np.arange(max(dims)) < np.array(dims)[:, None]
    return (exists[:-1, :, None] & exists[1:, None]).reshape(len(dims) - 1, -1)


def _generic(dims: tuple[int, ...], bonds: Array) -> Array:
    """A Hermitian matrix of about unit norm, on the levels that each of these bonds has."""
    levels = max(dims)
    real, imaginary = np.random.default_rng(0).normal(size=(2, levels**2, levels**2))
    matrix = real + real.T + 1j * (imaginary - imaginary.T)
    pairs = jnp.asarray(existing_pairs(dims))[bonds]
    unit = (matrix / np.linalg.norm(matrix, 2)).astype(complex_dtype())
    return jnp.where(pairs[:, :, None] & pairs[:, None], unit[None], 0)


def _exponential(exponents: Array) -> Array:
    """For norms up to about 4. It squares exp − 1, whose rounding then does not grow."""
    small = exponents / 2**_SQUARINGS

    def term(rest: Array, power: Array) -> tuple[Array, None]:
        return (small + product(small, rest)) / power, None

    def squared(rest: Array, _: None) -> tuple[Array, None]:
        return 2 * rest + product(rest, rest), None

    rest = lax.scan(term, 0 * small, jnp.arange(_DEGREE, 0, -1).astype(small.dtype))[0]
    rest = lax.scan(squared, rest, length=_SQUARINGS)[0]
    return rest + jnp.eye(rest.shape[-1], dtype=rest.dtype)[None]
