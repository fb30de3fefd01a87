"""The rates ν_k for an expansion of C(t) in exponentials. A complex one comes with its conjugate.

They are poles of S(ω) at ω = −iν. A named bath has them in closed form, as those of J(ω) and of
Padé's approximant to the Bose function. For any bath they can be found by vector fitting, which
needs fewer, but runs only on the host.
"""

import functools

import numpy as np

from .._arrays import Numbers, namespace, without_derivatives
from .base import Bath
from .samples import Samples
from .thermal import DrudeLorentz, Underdamped

# Two rates that nearly meet have large coefficients that cancel, which a hierarchy pays for in
# depth. So neighbours keep the first of these ratios, or the second if the spectrum insists.
WIDE_RATIO, NARROW_RATIO = 1.25, 1.02
_ITERATIONS, _SETTLED = 10, 3e-2


def poles_of_density(bath: Bath) -> int | None:
    """How many of the rates come from J(ω), if the bath has them in closed form."""
    return 1 if isinstance(bath, DrudeLorentz) else 2 if isinstance(bath, Underdamped) else None


def pade_rates(bath: Bath, count: int, duration: Numbers) -> Numbers:
    """For a bath with `poles_of_density`, which `count` must reach."""
    assert isinstance(bath, DrudeLorentz | Underdamped)
    xp = namespace(bath, duration)
    own = xp.reshape(bath.cutoff, 1) if isinstance(bath, DrudeLorentz) else _resonance(bath)
    # A temperature below 1 / duration cannot be told from zero, at which all the poles would meet.
    temperature = xp.maximum(bath.temperature, 0.3 / duration)
    thermal = temperature * _bose_poles(count - len(own)).copy()
    for rate in own:
        is_near = abs(thermal - rate) < (NARROW_RATIO - 1) * abs(rate)
        apart = rate.real * NARROW_RATIO ** xp.where(thermal < rate.real, -1.0, 1.0)
        thermal = thermal + without_derivatives(xp.where(is_near, apart - thermal, 0))
    return xp.concatenate([own, thermal])


def _resonance(bath: Underdamped) -> Numbers:
    """Γ/2 ± √(Γ²/4 − ω₀²), held apart at critical damping."""
    xp, half = namespace(bath), bath.width / 2
    square, least = half**2 - bath.frequency**2, ((NARROW_RATIO - 1) * half / 2) ** 2
    square = square + without_derivatives(xp.where(abs(square) < least, -least - square, 0))
    root = xp.sqrt(abs(square)) * xp.where(square > 0, 1, 1j)
    return half + root * np.array([1, -1])


@functools.cache
def _bose_poles(count: int) -> np.ndarray:
    """Those of the [N/N] approximant, over T (Hu, Xu and Yan, J. Chem. Phys. 133, 101106)."""
    odd = 2.0 * np.arange(1, 2 * count + 2) + 1
    values = np.linalg.eigvalsh(np.diag((odd[:-1] * odd[1:]) ** -0.5, -1))
    return 2 / values[::-1][:count]


def fitted_rates(samples: Samples, count: int, ratio: float) -> np.ndarray:
    """By vector fitting (Gustavsen and Semlyen, IEEE Trans. Power Deliv. 14, 1052).

    S₊ and S₋/ω are rational in x = ω², with common poles at −ν². Each round solves the linear
    problem σ·f ≈ p, for a σ and p with the present poles, and takes the zeros of σ as the next.
    """
    samples = samples.thinned()
    (duration, unit, _), omegas = samples.window, samples.omegas
    # The rates start spread over the frequencies that count the most.
    sizes = (abs(samples.even) + abs(samples.odd))[samples.slow :]
    shares = np.cumsum(samples.weights * sizes**0.5)
    if count == 0 or not 0 < shares[-1] < np.inf:
        return _held_apart(np.geomspace(1 / duration, 2 * unit, count) + 0j, ratio).real
    start = np.interp((np.arange(count) + 0.5) / count, shares / shares[-1], omegas[samples.slow :])
    rates = _held_apart(start + 0j, ratio)
    for _ in range(_ITERATIONS):
        zeros = _zeros_of_sigma(samples, -((rates / unit) ** 2))
        # A pole at x > 0 would be an undamped mode, so it is mirrored.
        found = unit * np.sqrt(np.where(zeros.imag == 0, abs(zeros), -zeros))
        found = np.clip(found.real, 10 * omegas[0], omegas[-1] / 10) + 1j * found.imag
        rates, before = _held_apart(found, ratio), rates
        if (abs(rates - before) < _SETTLED * (ratio - 1) * rates.real).all():
            break
    return rates if rates.imag.any() else rates.real


def are_crowded(rates: np.ndarray) -> bool:
    """Whether `WIDE_RATIO` has held two of them apart."""
    real = rates.real[rates.imag == 0]
    return bool((real[1:] < 1.001 * WIDE_RATIO * real[:-1]).any())


def _zeros_of_sigma(samples: Samples, poles: np.ndarray) -> np.ndarray:
    """In units of Ω², and in real arithmetic, so that complex zeros come in exact pairs."""
    omegas = samples.omegas[:, None] / samples.window.frequency
    fractions = 1 / (omegas**2 - poles)
    basis = np.where(poles.imag < 0, fractions.imag, fractions.real)
    even = samples.even, np.column_stack([basis, np.ones_like(omegas)]), False
    blocks = []
    for values, numerator, odd in (even, (samples.odd, omegas * basis, True)):
        columns = np.column_stack([numerator, values[:, None] * basis, values])
        # The triangular factor eliminates p, and leaves the equations for σ.
        known = numerator.shape[1]
        triangle = np.asarray(np.linalg.qr(samples.rows(columns, odd=odd), mode="r"))
        blocks.append(triangle[known:, known:])
    equations = np.concatenate(blocks)
    norms = np.linalg.norm(equations[:, :-1], axis=0) + np.finfo(float).tiny
    residues = np.linalg.lstsq(equations[:, :-1] / norms, -equations[:, -1], rcond=1e-11)[0] / norms

    # σ − 1 = residuesᵀ (x − M)⁻¹ u, so its zeros are the eigenvalues of M − u residuesᵀ.
    matrix, u = np.diag(poles.real), np.ones(len(poles))
    for i in np.flatnonzero(poles.imag > 0):
        j = int(np.argmin(abs(poles - poles[i].conj())))
        matrix[i, j], matrix[j, i], u[j] = poles[i].imag, -poles[i].imag, 0
    return np.linalg.eigvals(matrix - np.outer(u, residues)) + 0j


def _held_apart(rates: np.ndarray, ratio: float) -> np.ndarray:
    """The real ones first, in order, and then the pairs. A pair that nearly meets becomes real."""
    gap = np.log(ratio)
    is_real = abs(rates.imag) < gap / 2 * rates.real
    logs = np.sort(np.log(rates.real[is_real])) - gap * np.arange(is_real.sum())
    # Halfway between pushing crowded rates up, and pushing them down.
    logs = (np.maximum.accumulate(logs) + np.minimum.accumulate(logs[::-1])[::-1]) / 2
    pairs = np.sort_complex(rates[~is_real & (rates.imag > 0)])
    real = np.exp(logs + gap * np.arange(len(logs)))
    return np.concatenate([real, np.stack([pairs, pairs.conj()], -1).ravel()])
