"""Coupling operators between Floquet modes, as Fourier series, and the dissipators that follow.

By Floquet's theorem U(t) = P(t) exp(-iεt) P(0)†, with periodic modes P(t). For Ω = 2π/period,

    P(t)† A P(t) = Σ_k A^k exp(-ikΩt),    Λ^k_mn = A^k_mn S(ε_n - ε_m + kΩ) / 2.

So each transition has *sidebands* k, which exchange k quanta with the drive. They come from
samples of P over one period. A second, coarser grid shows the error. The two have coprime sizes
and no point in common, so that they never agree on a sideband that they alias.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import Numbers, namespace, without_derivatives
from .._precision import roundoff
from ..baths.couplings import Coupling
from ..engines.xla.problem import replace
from ..equations.schrodinger import kets_of
from ..errors import has_failed
from ..linalg.either import matmul, norm
from ..operators.driven import TimeOperator
from ..solvers.arguments import Observables, Options
from ..solvers.result import Result
from .dissipators import bound, completed, matrix_of, mismatches
from .eigenbasis import Eigenbasis, dagger, eigenbasis, weighted
from .markov_results import on_host

# A propagator's error returns in every period, so it is solved to this many roundings.
_ROUNDINGS_OF_A_PERIOD = 16
# The coarse grid begins at this irrational share of its spacing.
_OFFSET = (3 - math.sqrt(5)) / 2


class Modes(NamedTuple):
    """The Floquet modes at t = 0, as an eigenbasis whose energies are the quasienergies."""

    basis: Eigenbasis
    period: Numbers
    error: Numbers  # that of a column of the propagator

    @property
    def omega(self) -> Numbers:
        return 2 * np.pi / self.period

    def at(self, times: Numbers, propagators: Numbers) -> Numbers:
        """P(t) = U(t) P(0) exp(iεt), for times within the first period."""
        energies, vectors, splitting, _ = self.basis
        xp = namespace(energies, times)
        modes = matmul(propagators, vectors) * xp.exp(1j * times[:, None, None] * energies)
        if splitting is None:
            return modes
        return modes + 1j * times[:, None, None] * matmul(modes, splitting)


def propagated(H: TimeOperator, times: Numbers, options: Options) -> Result:
    """With U at each of these `times` as its `states`. They need not be sorted."""
    xp = namespace(times)
    order = xp.argsort(times)
    saves = xp.concatenate([np.zeros(1), times[order]])
    tol = np.asarray(_ROUNDINGS_OF_A_PERIOD * roundoff())
    if options.method is not None:
        tol = namespace(options.tol).asarray(
            namespace(options.tol).maximum(tol, 1e-4 * without_derivatives(options.tol))
        )
    own = replace(options, times=saves, tol=tol, save_states=True, initial_rounding=None)
    result = on_host(kets_of(H, None, Observables(), own))
    states = namespace(result.states, order).asarray(result.states)
    # Only a failure counts, since the caller judges the error and watches the state itself.
    status = namespace(result.status).where(has_failed(result.status), result.status, 0)
    return replace(result, states=states[1:][xp.argsort(order)], status=status)


def modes_of(U: Numbers, period: Numbers, error: Numbers) -> Modes:
    """From the propagator over one period.

    Its Cayley transform is Hermitian, with the eigenvalues tan((εT + φ)/2). The phase φ puts the
    edge of the Brillouin zone in a wide gap, so that no degenerate level straddles it.
    """
    xp, eye = namespace(U), np.eye(len(U))
    U = xp.where(xp.isfinite(U).all(), U, eye)  # The caller's status reports a failed solve.
    fixed, error = without_derivatives((U, error))
    # The angles are among these, which a Hermitian eigensolver can find on any device.
    angles = xp.arccos(xp.linalg.eigvalsh((fixed + dagger(fixed)) / 2).clip(-1, 1))
    angles = xp.sort(xp.concatenate([angles, -angles]))
    gaps = xp.diff(angles, append=angles[:1] + 2 * np.pi)
    phase = angles[xp.argmax(gaps)] + gaps.max() / 2 - np.pi
    turned = U * xp.exp(-1j * phase)
    cayley = -1j * xp.linalg.solve(eye + turned, eye - turned)
    # The offset gives the thresholds of `eigenbasis` a scale even if all eigenvalues are near zero.
    offset = 1 + xp.abs(without_derivatives(cayley)).sum(0).max()
    hermitian = (cayley + dagger(cayley)) / 2 + offset * eye
    tangents, vectors, splitting, noise = eigenbasis(hermitian, to_first_order=True)
    tangents = tangents - offset
    energies = (2 * xp.arctan(tangents) - phase) / period
    if splitting is not None:
        splitting = splitting * 2 / (1 + tangents[:, None] * tangents).clip(1) / period
    noise = (2 * noise + 4 * error) / without_derivatives(period)
    return Modes(Eigenbasis(energies, vectors, splitting, noise), period, error)


def grids(sidebands: int) -> tuple[np.ndarray, np.ndarray]:
    """The fine grid and the coarse one: odd numbers of even times, as shares of the period."""
    fine, coarse = 2 * sidebands + 1, 2 * (2 * sidebands // 3) + 1
    while math.gcd(fine, coarse) > 1:
        coarse -= 2
    return np.arange(fine) / fine, (np.arange(coarse) + _OFFSET) / coarse


def _orders(grid: np.ndarray) -> np.ndarray:
    """The k from -K to K that its 2K + 1 times resolve, along the first of three axes."""
    return (np.arange(len(grid)) - len(grid) // 2)[:, None, None]


def _series(samples: Numbers, grid: np.ndarray) -> Numbers:
    """The X^k, given Σ X^k exp(-ikΩt) on the grid."""
    fft, delay = namespace(samples).fft, np.exp(2j * np.pi * grid[0] * _orders(grid))
    return fft.fftshift(fft.ifft(samples, axis=0), axes=0) * delay


def _sampled(terms: Numbers, grid: np.ndarray) -> Numbers:
    """The inverse of `_series`."""
    fft, delay = namespace(terms).fft, np.exp(2j * np.pi * grid[0] * _orders(grid))
    return fft.fft(fft.ifftshift(terms / delay, axes=0), axis=0)


def padded(terms: Numbers, size: int) -> Numbers:
    """A series with zeros for further orders."""
    more = (size - len(terms)) // 2
    return namespace(terms).pad(terms, [(more, more)] + [(0, 0)] * (terms.ndim - 1))


class Sidebands(NamedTuple):
    """Of each coupling, from one grid."""

    grid: np.ndarray
    samples: Numbers  # P(t)
    As: list[Numbers]  # `(2K + 1, n, n)`
    Lambdas: list[Numbers]

    @classmethod
    def of(
        cls, modes: Modes, grid: np.ndarray, propagators: Numbers, couplings: Sequence[Coupling]
    ) -> "Sidebands":
        P, shifts = modes.at(modes.period * grid, propagators), _orders(grid) * modes.omega
        operators = [sum(matrix_of(a) for _, a in A._terms) for A, _ in couplings]
        As = [_series(matmul(dagger(P), matmul(A, P)), grid) for A in operators]
        Lambdas = [
            weighted(modes.basis, A, bath, shifts=shifts)
            for A, (_, bath) in zip(As, couplings, strict=True)
        ]
        return cls(grid, P, As, Lambdas)

    def in_the_lab(self) -> list[Numbers]:
        """For each coupling, the series of Λ(t) = P(t) Σ Λ^k exp(-ikΩt) P(t)†."""
        grid, P = self.grid, self.samples
        inside = [_sampled(own, grid) for own in self.Lambdas]
        return [_series(matmul(P, matmul(own, dagger(P))), grid) for own in inside]

    def slowest_terms(self, modes: Modes) -> tuple[Numbers, Numbers]:
        """The Redfield tensor R_abcd of the terms that turn most slowly, and their frequencies.

        In the interaction picture, Λ^k_ac conj(A^(k+q)_bd) turns at ε_c - ε_a - ε_d + ε_b - qΩ. All
        quasienergies lie in one zone, so the slowest has |q| ≤ 2.
        """
        xp, n = namespace(self, modes), self.samples.shape[-1]
        apart, omega = mismatches(modes.basis), without_derivatives(modes.omega)
        quanta, gain = xp.round(apart / omega), np.zeros((n,) * 4)
        size = len(self.samples)
        for q in range(-2, 3) if self.As else ():
            lefts = xp.concatenate(self.Lambdas).reshape(-1, n**2)
            rights = xp.concatenate([padded(A, size + 4)[2 + q : 2 + q + size] for A in self.As])
            sums = matmul(lefts.T, rights.reshape(-1, n**2).conj())
            gain = xp.where(quanta == q, sums.reshape((n,) * 4).swapaxes(1, 2), gain)
        return completed(gain), abs(apart - quanta * omega)


def unresolved(fine: Sidebands, coarse: Sidebands) -> Numbers:
    """The largest share of a coupling's weight Σ|A^k|² that the grids put in different sidebands.

    The rates alone may not show it: they agree where the spectrum is flat or zero, while the true
    frequency may meet a peak.
    """
    xp, shares = namespace(fine, coarse), []
    for A, rough in zip(*without_derivatives((fine.As, coarse.As)), strict=True):
        shares.append(norm(A - padded(rough, len(A))) / xp.where(norm(A) > 0, norm(A), 1))
    return xp.stack(shares).max() ** 2


def mixing(modes: Modes, populations: Numbers, width: Numbers) -> Numbers:
    """The error of ρ from modes that the propagator's error mixes, at a small gap between them."""
    basis, period = without_derivatives((modes.basis, modes.period))
    xp, gaps = namespace(basis, populations), abs(basis.frequencies)
    # Modes on different basis states have not mixed, however close they are.
    shared = matmul(abs(basis.vectors).T, abs(basis.vectors))
    angles = xp.minimum(modes.error / (period * xp.where(gaps > width, gaps, np.inf)), shared)
    return 2 * (angles * xp.sqrt(populations)).max()


def largest_rate(sidebands: Sidebands) -> Numbers:
    """A bound on the dissipator's norm."""
    pairs = zip(sidebands.As, sidebands.Lambdas, strict=True)
    return sum((4 * (bound(A) * bound(Lambda)).sum() for A, Lambda in pairs), np.zeros(()))
