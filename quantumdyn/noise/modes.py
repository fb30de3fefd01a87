"""A spectrum as discrete modes: a quadrature of the integrals over frequency.

    ∫ S(ω) g(ω) dω / π ≈ Σ_k v_k g(ω_k),  from ω = 0 to the bandwidth π · slices / T.

The variance v_k of a mode is S(ω_k) / π times a Gauss–Legendre weight. g is a transform over times
of up to T, such as cos ωt, so panels of width 2π/T resolve it. Below 2π/T they shrink
geometrically, to follow a spectrum that rises towards zero frequency. Panels also break at the
spectrum's edges, and for a user's function they are subdivided where a second rule disagrees.
Every size is fixed by `slices` and the kind of spectrum, so all of this can be traced.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from .._arrays import Numbers, is_traced, namespace, without_derivatives
from .._precision import roundoff
from ..linalg import either
from .spectra import NoiseSpectrum, density, edges_of, is_opaque

# Eight nodes integrate one period of a cosine to 2e-10, and 1/ω over a factor of three to 1e-9.
_NODES = 8
_RATIO = 3.0
_PANELS_BELOW = 36  # down to 3e-17 / T
_PANELS_ABOVE = 20  # up to 3e9 bandwidths
# An even grid is moved by this part of its step, so that it does not meet a user's round numbers.
# A derivative that moves one of two equal breaks could be taken on the wrong side of the other.
OFFSET = (math.sqrt(5) - 1) / 2

# Each round of the search cuts the worst panels in four. Twelve place a jump to 6e-8 of a panel.
_ROUNDS, _PANELS_IN_A_ROUND = 12, 16
_SMOOTH = 1e-5  # the relative difference of the two rules below which a panel is left whole


class Modes(NamedTuple):
    """The nodes of a quadrature, in rising order, with a row for each panel."""

    omegas: Numbers  # (panels, nodes)
    weights: Numbers  # of ∫ dω / π
    densities: Numbers  # S(ω)
    uncertainties: Numbers  # (panels,): the estimated error of each panel's variance

    @property
    def variances(self) -> Numbers:
        return self.weights * self.densities

    @property
    def extremes(self) -> tuple[Numbers, Numbers]:
        """The least and the largest value of S."""
        xp, counts = namespace(self), self.weights > 0
        least = xp.where(counts, self.densities, np.inf).min()
        return least, xp.where(counts, self.densities, 0.0).max()


def modes_in_band(S: NoiseSpectrum, duration: Numbers, slices: int, name: str) -> Modes:
    """The modes from zero to the bandwidth."""
    panels = math.ceil(slices / 2)
    slow = _RATIO ** np.arange(-_PANELS_BELOW, 0)
    grid = np.concatenate([[0.0], OFFSET * slow, OFFSET + np.arange(panels), [panels]]) / panels
    return _modes(S, grid * (np.pi * slices / duration), name)


def modes_above_band(S: NoiseSpectrum, duration: Numbers, slices: int, name: str) -> Modes:
    """The modes beyond the bandwidth. They serve only a g that is smooth in log ω."""
    return _modes(S, _RATIO ** np.arange(_PANELS_ABOVE + 1) * (np.pi * slices / duration), name)


def _modes(S: NoiseSpectrum, grid: Numbers, name: str) -> Modes:
    def with_edges(edges: list[Numbers]) -> Numbers:
        # An edge outside the grid gives a panel of no width.
        xp = namespace(grid, edges)
        inner = [xp.where((x > grid[0]) & (x < grid[-1]), x, grid[-1]) for x in edges]
        return xp.sort(xp.concatenate([grid, *inner]))

    breaks = with_edges(edges_of(S))
    if is_opaque(S):
        breaks = with_edges([*edges_of(S), _subdivisions(*without_derivatives((S, breaks)))])
    modes = _on_panels(S, breaks[:-1], breaks[1:])
    if not is_traced(modes) and (bad := ~np.isfinite(modes.densities)).any():
        raise ValueError(
            f"`{name}` must be finite and at least 0, and is not at the frequency "
            f"{modes.omegas[bad][0]:.3g}"
        )
    return modes


def _on_panels(S: NoiseSpectrum, lower: Numbers, upper: Numbers) -> Modes:
    """Gauss's rule on each panel, checked by Lobatto's with one more node.

    The two interlace, so wherever S jumps they differ, by at least half of the error.
    """
    lower, upper = lower[:, None], upper[:, None]
    half = (upper - lower) / 2
    nodes, weights = legendre.leggauss(_NODES)
    omegas, weights = lower + half * (1 + nodes), half * weights / np.pi
    densities = density(S, omegas)

    S, lower, upper, half = without_derivatives((S, lower, upper, half))
    xp = namespace(lower)
    polynomial = legendre.Legendre.basis(_NODES)
    nodes = np.concatenate([[-1.0], polynomial.deriv().roots().real, [1.0]])
    lobatto_weights = 2 / (_NODES * (_NODES + 1) * polynomial(nodes) ** 2)
    # The ends move just inside, since S may jump at them, or diverge at zero.
    first = xp.where(lower > 0, lower * (1 + 8 * roundoff()), 1e-3 * upper)
    inside = xp.clip(lower + half * (1 + nodes), first, upper * (1 - 8 * roundoff()))
    lobatto = (half * lobatto_weights / np.pi * density(S, inside)).sum(1)
    difference = without_derivatives(lobatto - (weights * densities).sum(1))
    return Modes(omegas, weights, densities, 2 * abs(difference))


def _subdivisions(S: NoiseSpectrum, breaks: Numbers) -> Numbers:
    """Further breaks that close in on jumps and narrow lines. Spare ones lie at the last break."""

    def worst(lower: Numbers, upper: Numbers) -> Numbers:
        """The ends of the panels that most need cutting, in two columns."""
        modes = _on_panels(S, lower, upper)
        xp = namespace(modes)
        rough = modes.uncertainties > _SMOOTH * without_derivatives(modes.variances).sum(1)
        order = xp.argsort(xp.where(rough, -modes.uncertainties, 0.0))[:_PANELS_IN_A_ROUND]
        ends = xp.stack([lower, upper], axis=1)
        return xp.where(rough[:, None], ends, breaks[-1])[order]

    def cut(panels: Numbers, _: Numbers) -> tuple[Numbers, Numbers]:
        lower, upper = panels[:, :1], panels[:, 1:]
        inner = lower + (upper - lower) * np.array([0.25, 0.5, 0.75])
        ends = namespace(panels).concatenate([lower, inner, upper], axis=1)
        return worst(ends[:, :-1].ravel(), ends[:, 1:].ravel()), inner

    return either.scan(cut, worst(breaks[:-1], breaks[1:]), np.arange(_ROUNDS))[1].ravel()
