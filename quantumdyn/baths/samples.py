"""A spectrum at the nodes of a quadrature, weighted by how much a system can notice of it.

With Re C = Σ a_k exp(−ν_k t) and Im C = Σ b_k exp(−ν_k t), the even and odd parts of S(ω) are

    S₊ = Σ a_k · 2ν_k / (ν_k² + ω²),        S₋ = Σ b_k · (−2ω) / (ν_k² + ω²).

An error δS at one of the system's frequencies changes ρ by about δS · t / 2 in a time t, for a
coupling operator whose eigenvalues span 1. Beyond the system's highest frequency Ω, that falls as
Ω/ω. Below 1/t only a few moments of S count. `Samples.rows` applies these weights.
"""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._arrays import Numbers, fresh, is_traced, namespace, without_derivatives
from .._pytree import Pytree
from . import panels
from .base import Bath, ThermalBath

# The range of ω·t in which only moments count, and the panels that it starts with.
_LOWEST, _SLOW_BELOW, _SLOW_PANELS = 1e-6, 2.0, 32
_MOMENTS = 4
# The panels above that range, which end at this multiple of Ω.
_PANELS, _HIGHEST = 128, 1e6
_ACCURACY = 1e-6


class Window(NamedTuple):
    """What a system sees of a bath."""

    duration: Numbers
    frequency: Numbers  # Ω, the highest of its own
    span: Numbers = 1.0  # of the eigenvalues of its coupling operator


class Samples(Pytree):
    """All arrays have the shape `(nodes,)`. The first node stands for all that lies below it."""

    omegas: Numbers
    widths: Numbers
    even: Numbers
    odd: Numbers
    window: Window
    slow: int = eqx.field(static=True)  # the number of nodes at which only moments count

    @property
    def weights(self) -> Numbers:
        """Those of the nodes that are not slow, for a root mean square over log ω."""
        (t, highest, _), omegas = self.window, self.omegas[self.slow :]
        return t / 2 * (self.widths[self.slow :] / omegas / (1 + (omegas / highest) ** 2)) ** 0.5

    def rows(self, values: Numbers, *, odd: bool) -> Numbers:
        """The effects on ρ of `(nodes, k)` even or odd spectra, whose squares add."""
        xp, t, slow = namespace(self, values), self.window.duration, self.slow
        # The terms in the series of (1 − cos ωt) / ω², or of (ωt − sin ωt) / ω².
        powers = range(odd, 2 * _MOMENTS, 2)
        terms = [(self.omegas[:slow] * t) ** p / math.factorial(p + 2) for p in powers]
        moments = xp.stack(terms) * (self.widths[:slow] * t * t / np.pi)
        return xp.concatenate([moments @ values[:slow], self.weights[:, None] * values[slow:]])

    def both_rows(self, even: Numbers, odd: Numbers) -> Numbers:
        rows = self.rows(even, odd=False), self.rows(odd, odd=True)
        return namespace(rows).concatenate(rows)

    def thinned(self) -> "Samples":
        """With two nodes in each panel that is not slow, which is enough to find poles from."""
        step, slow = panels.NODES // 2, self.slow
        kept = np.r_[:slow, slow + step // 2 : len(self.omegas) : step]
        widths = np.r_[self.widths[:slow], self.widths[slow:].reshape(-1, step).sum(1)]
        parts = self.even[kept], self.odd[kept]
        return Samples(self.omegas[kept], widths, *parts, self.window, slow)

    def of(self, bath: Bath) -> "Samples":
        """Another bath at the same nodes."""
        omegas = self.omegas
        emitted, absorbed = bath.spectrum(namespace(omegas).stack([omegas, -omegas]))
        even, odd = (emitted + absorbed) / 2, (emitted - absorbed) / 2
        two = np.array([0, panels.NODES])
        below = panels.mass_below(omegas[two], even[two]) / omegas[0]
        even = namespace(even).concatenate([below[None], even[1:]])
        return dataclasses.replace(self, even=even, odd=odd)

    def effect(self, even: Numbers, odd: Numbers) -> Numbers:
        """About how much a spectrum with these parts changes ρ."""
        return (abs(self.both_rows(even[:, None], odd[:, None])) ** 2).sum() ** 0.5

    def shapes(self, rates: Numbers) -> tuple[Numbers, Numbers]:
        """The `(nodes, k)` even and odd spectra of exponentials with these rates."""
        omegas = self.omegas[:, None]
        lorentzians = 2 / (rates**2 + omegas**2)
        return rates * lorentzians, -omegas * lorentzians

    @property
    def typical_frequency(self) -> Numbers:
        """That below which three quarters of the reorganisation energy lie."""
        xp = namespace(self)
        energies = xp.cumsum(self.widths * abs(self.odd) / self.omegas)
        return xp.asarray(self.omegas)[xp.argmax(energies >= 0.75 * energies[-1])]

    @property
    def decays(self) -> Numbers:
        """Whether J(ω) has fallen off by the last node. If not, the bath shifts levels for ever."""
        return abs(self.odd[-1]) <= 0.05 * abs(self.odd).max() + 1e-5 * abs(self.even[-1])

    @property
    def is_positive(self) -> Numbers:
        """Whether S is a rate at both signs of ω, but for the ripples of a numerical transform."""
        even, odd = self.even[1:], abs(self.odd[1:])
        return (even - odd).min() >= -0.01 * (abs(even) + odd).max()


def sampled(bath: Bath, window: Window) -> Samples:
    """The nodes follow the spectrum if its values are known, as they are under `grad` alone."""
    window = without_derivatives(window)
    xp, lowest, border = namespace(window), *(x / window.duration for x in (_LOWEST, _SLOW_BELOW))
    highest = _HIGHEST * xp.maximum(window.frequency, border)
    slow = panels.log_edges(lowest, border, _SLOW_PANELS)
    fast = panels.log_edges(border, highest, _PANELS)
    if not is_traced((concrete := without_derivatives(bath), window)):
        slow, fast = (panels.refined(concrete, edges, _ACCURACY) for edges in (slow, fast))
    omegas, widths = (
        xp.concatenate([xp.reshape(lowest, 1), own.ravel()])
        for own in panels.nodes_and_weights(xp.concatenate([slow[:-1], fast]))
    )
    count = 1 + panels.NODES * (len(slow) - 1)
    nodes = Samples(omegas, widths, None, None, window, count)
    # One program compiles sooner than its many operations. A user's function may be new each time.
    is_compiled = is_traced((bath, window)) and isinstance(bath, ThermalBath)
    return _compiled_samples(*fresh((nodes, bath))) if is_compiled else nodes.of(bath)


_compiled_samples = jax.jit(Samples.of)
