"""Gauss–Legendre panels on the axis of frequencies, for the integrals over a spectrum.

They are spaced evenly in log ω, since a bath's scales may lie decades apart. For a concrete bath,
a panel is halved until the polynomial through its nodes follows S(ω) and S(−ω).
"""

import numpy as np
from numpy.polynomial import legendre

from .._arrays import Numbers, fresh, namespace
from .base import Bath

NODES = 8
_POINTS, _WEIGHTS = legendre.leggauss(NODES)
_TO_SERIES = legendre.legvander(_POINTS, NODES - 1) * _WEIGHTS[:, None] * (np.arange(NODES) + 0.5)
# Noise in a user's function must not refine a panel for ever.
_MOST_HALVINGS, _MOST_PANELS = 30, 4000


def log_edges(lowest: Numbers, highest: Numbers, panels: int) -> Numbers:
    return lowest * (highest / lowest) ** np.linspace(0, 1, panels + 1)


def nodes_and_weights(edges: Numbers) -> tuple[Numbers, Numbers]:
    """Both have the shape `(panels, NODES)`."""
    half = namespace(edges).diff(edges)[:, None] / 2
    return edges[:-1, None] + half * (1 + _POINTS), half * fresh(_WEIGHTS)


def series(values: Numbers) -> Numbers:
    """The Legendre coefficients of each panel, from its values."""
    return values @ fresh(_TO_SERIES)


def unresolved(values: Numbers) -> Numbers:
    """For each panel, about how far the polynomial through its values is from the function."""
    return abs(series(values)[..., -2:]).sum(-1)


def refined(bath: Bath, edges: np.ndarray, accuracy: float) -> np.ndarray:
    """More edges, until each panel's error is below `accuracy` times the mean size of S."""
    corners = abs(bath._corners())
    edges = np.union1d(edges, corners[(corners > edges[0]) & (corners < edges[-1])])
    for _ in range(_MOST_HALVINGS):
        nodes, _ = nodes_and_weights(edges)
        values, spans = bath.spectrum(np.stack([nodes, -nodes])), np.diff(np.log(edges))
        size = abs(values).sum(0).mean(-1) @ spans / spans.sum()
        is_rough = unresolved(values).sum(0) * spans > accuracy * size
        if not is_rough.any() or len(edges) > _MOST_PANELS + len(corners):
            break
        edges = np.union1d(edges, (edges[:-1] + edges[1:])[is_rough] / 2)
    return edges


def mass_below(omegas: Numbers, values: Numbers) -> Numbers:
    """∫ S dω from 0 to the first of two frequencies, for the power law through their values.

    It is infinite if that law is about as steep as 1/ω.
    """
    xp = namespace(omegas, values)
    has_law = (values[0] > 0) & (values[1] > 0)
    ratio = xp.where(has_law, values[1], 1) / xp.where(has_law, values[0], 1)
    power = 1 + xp.log(ratio) / xp.log(omegas[1] / omegas[0])
    return xp.where(power > 0.02, omegas[0] * values[0] / xp.maximum(power, 0.02), np.inf)
