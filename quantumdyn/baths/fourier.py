"""The correlation function C(t) = ∫ S(ω) exp(−iωt) dω / 2π, by Filon's method.

On each panel S is a Legendre series, and ∫ P_n(x) exp(−iκx) dx over [−1, 1] is 2 (−i)ⁿ j_n(κ). So
the panels need to follow only the spectrum, however fast the exponential turns.
"""

import numpy as np
from jax.typing import ArrayLike

from .._arrays import Numbers, as_numbers, is_traced, namespace, without_derivatives
from .._precision import roundoff
from . import panels
from .couplings import BathLike, as_bath
from .custom import Exponentials

# The range of ω·t that is covered, for the longest and for the shortest time.
_LOWEST, _HIGHEST = 1e-7, 1e12
_PANELS_IN_A_DECADE = 16
_ACCURACY = 1e-11
# Panels cannot be refined under `jit`. A result that they miss by more than this share is NaN.
_LARGEST_MISS = 1e-4
_TIMES_AT_ONCE = 256


def correlation(bath: BathLike, times: ArrayLike) -> Numbers:
    """C(t) = ⟨B(t) B(0)⟩ = ∫ S(ω) exp(−iωt) dω / 2π, with C(−t) = C(t)*.

    C(0) is infinite if S falls no faster than 1/ω, as a Drude–Lorentz bath's does. The bath may be
    traced. Under `jit` or `vmap` the quadrature cannot follow a narrow resonance, and gives NaN.

    Args:
        bath: Any bath.
        times: Concrete times, in any shape.

    Returns:
        Complex numbers in the shape of `times`.

    Examples:
        >>> cold = qd.baths.Ohmic(np.pi, 1.0, 0.0)  # C = 1 / (1 + it)²
        >>> print(f"{qd.baths.correlation(cold, 2.0):.4f}")
        -0.1200-0.1600j
    """
    bath, times = as_bath(bath)._fetched(), as_numbers(times, "times", real=True)
    if is_traced(times) or not np.isfinite(times).all():
        raise ValueError("`times` must be concrete and finite, since they fix the quadrature")
    if isinstance(bath, Exponentials):
        xp = namespace(bath)
        values = (bath.coefficients * xp.exp(-bath.rates * abs(times)[..., None])).sum(-1)
        return xp.where(times < 0, values.conj(), values) + 0j

    spans = abs(times[times != 0]) if times.any() else np.ones(1)
    lowest, highest = _LOWEST / spans.max(), _HIGHEST / spans.min()
    edges = panels.log_edges(lowest, highest, int(_PANELS_IN_A_DECADE * np.log10(highest / lowest)))
    if not is_traced(concrete := without_derivatives(bath)):
        edges = panels.refined(concrete, edges, _ACCURACY)
    nodes, weights = panels.nodes_and_weights(edges)
    values = bath.spectrum(np.stack([nodes, -nodes]))
    xp, ends = namespace(values), np.array([lowest, 10 * lowest, highest])
    at_ends = bath.spectrum(np.stack([ends, -ends]))

    flat, series = times.ravel(), panels.series(values).reshape(2, -1)
    parts = []
    for chunk in np.array_split(flat, len(flat) // _TIMES_AT_ONCE + 1):
        kernel = _transforms(edges, chunk)
        # Beyond the last edge S hardly changes in a period, so one integration by parts is enough.
        beyond = np.exp(-1j * highest * chunk) / np.where(chunk == 0, np.inf, chunk) * -1j
        emitted, absorbed = (kernel @ series[i] + beyond * at_ends[i, 2] for i in (0, 1))
        parts.append(emitted + absorbed.conj())
    total = xp.concatenate(parts) + panels.mass_below(ends, at_ends.sum(0))

    masses = (abs(values) * weights).sum((0, 2))
    diverges = masses[-_PANELS_IN_A_DECADE:].sum() > 1e-6 * masses.sum()
    total = xp.where((flat == 0) & diverges, np.inf, total / (2 * np.pi))
    if is_traced(concrete):
        missed = panels.unresolved(values).sum(0).max() / _LARGEST_MISS
        total = total * xp.where(missed > abs(values).max() + roundoff() ** 2, np.nan, 1)
    return total.reshape(times.shape)[()]


def _transforms(edges: np.ndarray, times: np.ndarray) -> np.ndarray:
    """∫ P_n exp(−iωt) dω over each panel, as `(times, panels · NODES)`."""
    from scipy.special import spherical_jn

    half, middle, orders = np.diff(edges) / 2, (edges[:-1] + edges[1:]) / 2, np.arange(panels.NODES)
    t = times[:, None]
    bessel = (
        spherical_jn(orders, abs(t * half)[..., None]) * (-1j * np.sign(t))[..., None] ** orders
    )
    phases = 2 * half * np.exp(-1j * middle * t)
    return (phases[..., None] * bessel).reshape(len(times), len(half) * panels.NODES)
