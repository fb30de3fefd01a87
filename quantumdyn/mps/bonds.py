"""A chain's Hamiltonian as a matrix on each bond, and the gates that it generates.

H(t) = Σₖ cₖ(t) Σᵢ (hₖᵢ + mₖᵢ), with real signals cₖ, traceless matrices hₖᵢ on the bonds i, and
their mean energies mₖᵢ, which only give a phase. A gate over a time τ is exp(Ω), with the Magnus
expansion of fourth order at two Gauss nodes, Ω = −iτ(h₁ + h₂)/2 + √3 τ² [h₁, h₂]/12. See Blanes,
Casas, Oteo and Ros, Phys. Rep. 470, 151 (2009).
"""

import functools
import math
from collections.abc import Sequence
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
from .contractions import batch_matmul, dag, einsum
from .terms import Terms

# The two Gauss–Legendre nodes on [0, 1].
_GAUSS_NODES = 0.5 + np.array([-1, 1]) * math.sqrt(3) / 6
# `_exponential` sums a Taylor series of this degree, and squares it so many times.
_TAYLOR_DEGREE, _SQUARINGS = 7, 7
# The degree of the Chebyshev polynomial at whose nodes `Bonds.bounds` samples the signals.
_FIT_DEGREE = 10


class Bounds(NamedTuple):
    """The size of H over an interval, from samples of its signals. All are scalars."""

    bond_norm: Array  # bounds the norm of any one bond
    mean_energy: Array  # bounds the sum of the bonds' mean energies
    lasting_norm: Array  # the part of `bond_norm` that stays to the segment's end
    fit_error: Array  # what a user's function may add to one bond between the samples
    is_hermitian: Array


class Bonds(eqx.Module):
    """H as a sum over signals and bonds."""

    signals: tuple[Signal | None, ...]  # real, or None for a constant 1
    matrices: Array  # (signals, bonds, d², d²), traceless, and zero on padded levels
    means: Array  # (signals, bonds)
    dims: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, parts: Sequence[tuple[Signal | None, Terms]], dims: tuple[int, ...]) -> "Bonds":
        """Sum the terms of each bond. A complex signal becomes two real ones."""
        signals, stack = list[Signal | None](), []
        for signal, terms in parts:
            on_bonds = _bond_matrices(terms, len(dims), max(dims))
            signals.append(None if signal is None else signal.real)
            stack.append(on_bonds)
            if signal is not None and not signal.is_real:
                signals.append(signal.imag)
                stack.append(1j * on_bonds)
        exists = existing_pairs(dims)
        matrices = jnp.where((exists[:, :, None] & exists[:, None])[None], jnp.stack(stack), 0)
        means = einsum("kbxx->kb", matrices).real / exists.sum(1).astype(real_dtype())[None]
        identity = (exists[:, None] * np.eye(exists.shape[1])).astype(matrices.dtype)[None]
        traceless = matrices - means[..., None, None].astype(identity.dtype) * identity
        return cls(tuple(signals), traceless, means, dims)

    @property
    def _varying(self) -> list[Signal]:
        """The signals that change within a segment."""
        return [s for s in self.signals if s is not None and not s.is_piecewise_constant]

    def _values(self, t: Array, offsets: Array) -> Array:
        """Return the signals at the times `t + offsets`, as `(offsets, signals)`."""

        def at(dt: Array) -> Array:
            values = (1 if s is None else s.value_at(t, dt) for s in self.signals)
            return jnp.stack([jnp.asarray(x, real_dtype()) for x in values])

        return jax.vmap(at)(offsets)

    def time_scale(self, t: Array, span: Array) -> Array:
        """Return the signals' shortest time scale at `t`, which is huge if none varies."""
        scales = [jnp.asarray(s.time_scale(t, span), t.dtype) for s in self._varying]
        return functools.reduce(jnp.minimum, scales, jnp.asarray(jnp.finfo(t.dtype).max / 1024))

    def change(self, before: Array, after: Array) -> Array:
        """Estimate ‖H(after) − H(before)‖. The bonds add as squares."""
        values = jax.vmap(self._values, (0, None))(jnp.stack([before, after]), 0 * before[None])
        norms = jnp.linalg.norm(jnp.abs(self.matrices).sum(-1).max(-1), axis=1)
        return (jnp.abs(values[1, 0] - values[0, 0]) * (norms + abs(self.means).sum(1))).sum()

    def bounds(self, t: Array, offset: Array, length: Array) -> Bounds:
        """Bound H over a `length` of time from `t + offset`. Norms are largest row sums."""
        nodes = chebyshev.nodes(_FIT_DEGREE) if self._varying else np.zeros(1)
        values = self._values(t, offset + length * nodes.astype(t.dtype))
        samples = einsum("jk,kbxy->jbxy", values.astype(self.matrices.dtype), self.matrices)
        bond_norm = jnp.abs(samples).sum(-1).max()
        means = einsum("jk,kb->jb", abs(values), abs(self.means))
        norms = jnp.abs(self.matrices).sum(-1).max((1, 2))  # for each signal

        fit_error = jnp.zeros_like(t)
        if any(signal.is_opaque for signal in self._varying):
            errors = chebyshev.fit(values).fit_error - 64 * roundoff() * abs(values).max(0)
            fit_error = (jnp.maximum(errors, 0) * norms).sum()

        constant_norm = sum(x for x, s in zip(norms, self.signals, strict=True) if s is None)
        lasting_norm = jnp.minimum(bond_norm, constant_norm) if self._varying else bond_norm
        rounding = 256 * roundoff() * ((abs(values).max(0) * norms).sum() + means.max())
        is_hermitian = ~(abs(samples - dag(samples)).max() > rounding)
        return Bounds(bond_norm, means.sum(1).max(), lasting_norm, fit_error, is_hermitian)

    def gates(
        self,
        t: Array,
        offsets: Array,
        first: Array,
        *,
        perturbation: Array | None = None,
        imaginary_time: bool = False,
    ) -> Array:
        """Return the `(sites // 2, d², d²)` gates for every other bond from the bond `first` on.

        They lead from `t + offsets[0]` to `t + offsets[1]`. `perturbation` is the angle of a
        generic Hermitian term that is added to each: see `derivatives.py`.
        """
        bonds = jnp.minimum(first + 2 * jnp.arange(len(self.dims) // 2), len(self.dims) - 2)
        length = offsets[1] - offsets[0]
        nodes = _GAUSS_NODES if self._varying else np.array([0.5])
        areas = length * self._values(t, offsets[0] + length * nodes.astype(t.dtype))
        # τh at each node.
        samples = einsum("jk,kbxy->jbxy", areas.astype(complex_dtype()), self.matrices[:, bonds])
        exponents = (-1 if imaginary_time else -1j) * samples.mean(0)
        if self._varying:
            commutator = batch_matmul(*samples) - batch_matmul(*samples[::-1])
            exponents += math.sqrt(3) / 12 * commutator
        if perturbation is not None:
            angle = perturbation.astype(exponents.dtype)
            exponents -= 1j * angle * _generic_term(self.dims, bonds)
        if imaginary_time:
            # Padded levels are projected out, or rounding in them might grow.
            exists = jnp.asarray(existing_pairs(self.dims))[bonds]
            return jnp.where(exists[:, :, None], _exponential(exponents), 0)
        phases = phase_factor(-einsum("k,kb->b", areas.mean(0), self.means[:, bonds]))
        return phases[:, None, None] * _exponential(exponents)


def _bond_matrices(terms: Terms, sites: int, levels: int) -> Array:
    """Sum the terms as `(bonds, d², d²)`. A site's term is shared equally between its bonds."""
    matrices = jnp.zeros((sites - 1, levels**2, levels**2), complex_dtype())
    if terms.singles is not None:
        shares = np.r_[1, [0.5] * (sites - 2), 1][:, None, None].astype(matrices.dtype)
        on_sites = shares * terms.singles.summed_by_site(sites)
        identity = jnp.eye(levels, dtype=matrices.dtype)
        matrices += jnp.kron(on_sites[:-1], identity[None]) + jnp.kron(identity[None], on_sites[1:])
    return matrices if terms.pairs is None else matrices + terms.pairs.summed_by_site(sites - 1)


def existing_pairs(dims: tuple[int, ...]) -> np.ndarray:
    """Return a `(bonds, d²)` mask of the two-site states in which neither level is padding."""
    exists = np.arange(max(dims)) < np.array(dims)[:, None]
    return (exists[:-1, :, None] & exists[1:, None]).reshape(len(dims) - 1, -1)


def _generic_term(dims: tuple[int, ...], bonds: Array) -> Array:
    """Return a fixed random Hermitian matrix of about unit norm, on the levels of each bond."""
    levels = max(dims)
    real, imaginary = np.random.default_rng(0).normal(size=(2, levels**2, levels**2))
    matrix = real + real.T + 1j * (imaginary - imaginary.T)
    exists = jnp.asarray(existing_pairs(dims))[bonds]
    normalised = (matrix / np.linalg.norm(matrix, 2)).astype(complex_dtype())
    return jnp.where(exists[:, :, None] & exists[:, None], normalised[None], 0)


def _exponential(exponents: Array) -> Array:
    """Exponentiate a stack of matrices with norms up to about 4, by scaling and squaring.

    It carries exp − 1, whose rounding does not grow in the squarings.
    """
    scaled = exponents / 2**_SQUARINGS

    def horner_step(expm1: Array, power: Array) -> tuple[Array, None]:
        return (scaled + batch_matmul(scaled, expm1)) / power, None

    def square(expm1: Array, _: None) -> tuple[Array, None]:
        return 2 * expm1 + batch_matmul(expm1, expm1), None

    powers = jnp.arange(_TAYLOR_DEGREE, 0, -1).astype(scaled.dtype)
    expm1, _ = lax.scan(horner_step, 0 * scaled, powers)
    expm1, _ = lax.scan(square, expm1, length=_SQUARINGS)
    return expm1 + jnp.eye(expm1.shape[-1], dtype=expm1.dtype)[None]
