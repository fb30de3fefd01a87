"""Polish approximate eigenvectors by a Rayleigh-Ritz step, and estimate their errors.

An eigensolver rounds by the whole range of H. Low states feel only a small part of that range, so
diagonalising H again within their span resolves far smaller gaps. By first-order perturbation
theory, a state i then holds ⟨j|δH|i⟩ / (Eᵢ - Eⱼ) of each other level j, where δH is its residual
together with the rounding of H itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from .._arrays import namespace
from .._precision import roundoff
from .either import matmul

# Two levels count as one if each is within this many roundings, of the terms in its own energy,
# of their midpoint.
_CLOSE = 16
# An eigensolver's values are off by up to this many roundings of the range of H.
_ROUGH = 16
# Two wanted levels that agree to this share of their terms are a multiplet. If rounding mixes them
# by more than `tol`, they count as one level too.
_MULTIPLET = 1e-6
# The safety factor on error estimates that rest on a single sample of the rounding.
_SAFETY = 3

# Maps columns V to (HV, δHV), where δH is a sample of the rounding errors in the numbers of H.
NoisyAction = Callable[[Array], tuple[Array, Array]]


class Ritz(NamedTuple):
    """Approximate eigenpairs (E, ψ) of H, in ascending order."""

    values: Array  # `(m,)`
    vectors: Array  # `(n, m)`
    misses: Array  # `(n, m)`, the residual vectors Hψ - Eψ
    noise: Array  # `(n, m)`, δHψ for one sample δH of the rounding of H

    @property
    def residuals(self) -> Array:
        """‖Hψ - Eψ‖ for each state."""
        return namespace(self).linalg.norm(self.misses, axis=0)

    @property
    def terms(self) -> Array:
        """The size of the terms that each energy is summed from."""
        xp = namespace(self)
        return xp.maximum(xp.linalg.norm(self.noise, axis=0) / roundoff(), abs(self.values))

    @property
    def widths(self) -> Array:
        """How far rounding may have moved each energy."""
        return _CLOSE * roundoff() * (self.terms + namespace(self).ptp(self.values) / 4)


def rough_width(values: Array) -> Array:
    """How far rounding may have moved these eigenvalues, if they were not polished."""
    return _ROUGH * roundoff() * abs(values).max()


def same_level(values: Array, widths: Array) -> Array:
    """For each pair of states, whether they belong to one degenerate level."""
    return abs(values[:, None] - values[None]) <= widths[:, None] + widths[None]


def rayleigh_ritz(act: NoisyAction, values: Array, vectors: Array) -> Ritz:
    """Diagonalise H once more in the span of `vectors`."""
    xp = namespace(values, vectors)

    def measured(values: Array, vectors: Array) -> Ritz:
        acted, noise = act(vectors)
        return Ritz(values, vectors, acted - vectors * values.astype(acted.dtype)[None], noise)

    # Built from the residuals, it takes no error from columns that are not quite orthonormal.
    coupling = matmul(vectors.conj().T, measured(values, vectors).misses)
    above_lowest = xp.diag(values - values[0]).astype(coupling.dtype)
    shifts, rotation = xp.linalg.eigh(above_lowest + (coupling + coupling.conj().T) / 2)
    return measured(values[0] + shifts, matmul(vectors, rotation))


def errors(ritz: Ritz, wanted: int, tol: Array, rest: tuple[Array, Array] | None) -> Array:
    """For each of the first `wanted` states, an estimate of the norm of its part in other levels.

    `rest` holds the rough values and vectors of all higher levels, if those are known. If not,
    what the search left of them is for the caller to add.
    """
    xp = namespace(ritz)
    tiny = np.finfo(ritz.values.dtype).tiny
    values = ritz.values[:wanted]
    terms = ritz.terms[:wanted] + tiny

    def couplings(vectors: Array) -> tuple[Array, Array]:
        """|⟨j|δH|i⟩| of the residuals alone, and with the rounding."""
        found, sample = (
            abs(matmul(vectors.conj().T, x[:, :wanted])) for x in (ritz.misses, ritz.noise)
        )
        return found, xp.hypot(found, sample)

    def admixtures(found: Array, coupled: Array, gaps: Array, apart: Array) -> Array:
        """The amplitude of each level j in each wanted state i, to first order."""
        # Within a level any mixture will do, provided that it has the level's energy.
        return xp.where(apart, coupled / gaps, found / (terms[None] + xp.ptp(ritz.values) / 4))

    # A residual r moves an energy by up to r² over the distance to the levels that it lies in.
    headroom = ritz.values[-1] - ritz.values
    unsettled = ritz.residuals * (ritz.residuals / xp.maximum(headroom, ritz.residuals + tiny))

    found, coupled = couplings(ritz.vectors)
    # One element of the sample may be small by chance, but not all those of a state.
    typical = xp.linalg.norm(coupled / terms[None], axis=0) * terms / len(coupled) ** 0.5
    coupled = _SAFETY * xp.hypot(coupled, typical[None])
    gaps = abs(ritz.values[:, None] - values[None])
    apart = ~same_level(ritz.values, ritz.widths + unsettled)[:, :wanted]
    is_wanted = (np.arange(len(gaps)) < wanted)[:, None]
    apart &= ~(is_wanted & (gaps < _MULTIPLET * terms[None]) & (coupled > tol / 4 * gaps))
    inside = xp.linalg.norm(admixtures(found, coupled, gaps, apart), axis=0)

    if rest is not None:
        higher_values, higher_vectors = rest
        found, coupled = couplings(higher_vectors)
        gaps = higher_values[:, None] - values[None]
        apart = gaps > rough_width(xp.append(ritz.values, higher_values))
        outside = 2 * xp.linalg.norm(admixtures(found, coupled, gaps, apart), axis=0)
    else:
        outside = _SAFETY * typical / xp.where(apart[-1], headroom[:wanted], terms)
        if len(ritz.values) > 1:
            # A range so wide that the search cannot tell any low levels apart shows only here.
            outside += xp.minimum(unsettled[:wanted], abs(values)) / terms
    return inside + outside + 8 * roundoff()
