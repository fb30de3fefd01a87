"""The response r · (z - 𝓛)⁻¹ s at many shifts z, of which a spectrum is made.

XLA solves for each shift. SciPy lets neighbouring shifts share one factorisation: Arnoldi's process
on R = (c - 𝓛)⁻¹ from Rs gives V and H, and then

    (z - 𝓛)⁻¹ s ≈ |Rs| V (1 + (z - c) H)⁻¹ e₁

for every z near the centre c. Each such answer is judged by its own residual, and a shift that no
centre serves is solved by itself.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from .._arrays import Numbers, without_derivatives
from .._precision import roundoff
from ..devices.blas import one_blas_thread
from ..linalg.batches import map_in_batches
from ..linalg.either import matmul, norm
from ..linalg.host.arnoldi import Arnoldi
from .liouvillian import AIM, Linear, Liouvillian
from .resolvent import ROUGHLY, Resolvent, on_host_if_planned

_DIMENSION = 48
# The centre lies off the axis by this share of the range, so that no line dominates its space.
_OFF_THE_AXIS = 0.02
# The shares of `tol` of the largest value, and of √`tol` of its own, that a shared answer may miss.
_OF_THE_LARGEST, _OF_ITS_OWN = 0.1, 1e-3
_NUMBERS_AT_ONCE = 1 << 21


class Probe(NamedTuple):
    source: Numbers
    source_errors: Numbers  # samples of them, one to a row
    reader: Numbers
    depth: Numbers
    pin: Numbers
    tol: Numbers


class Responses(NamedTuple):
    """One for each shift."""

    values: Numbers
    gains: Numbers  # how much the source is amplified
    misses: Numbers  # the error of solving
    inherited: Numbers  # the error that the source brings


def responses(liouvillian: Liouvillian, probe: Probe, shifts: Numbers) -> Responses:
    if liouvillian.on_host or not liouvillian.plan.calls_back:
        return _find(liouvillian, probe, shifts)
    return _by_callback(liouvillian, probe, shifts)


@jax.custom_jvp
def _by_callback(liouvillian: Liouvillian, probe: Probe, shifts: Numbers) -> Responses:
    types = Responses(shifts, *[shifts.real] * 3)
    return on_host_if_planned(_find, types, liouvillian, probe, shifts)


@_by_callback.defjvp
def _jvp(
    primals: tuple[Numbers, ...], tangents: tuple[Numbers, ...]
) -> tuple[Responses, Responses]:
    return jax.jvp(_find, primals, tangents)


def _find(liouvillian: Liouvillian, probe: Probe, shifts: Numbers) -> Responses:
    at = functools.partial(_at_one_shift, liouvillian, probe)
    if not liouvillian.on_host:
        return map_in_batches(at, shifts, max(2**16 // liouvillian.size**4, 1))
    found = Responses(np.zeros_like(shifts), *np.zeros((3, len(shifts))))
    if not (np.isfinite(probe.source).all() and np.isfinite(shifts).all()):
        return Responses(*(x * np.nan for x in found))
    for i in _share_solves(liouvillian, probe, shifts, found) if probe.source.any() else ():
        for target, value in zip(found, at(shifts[i]), strict=True):
            target[i] = value
    return found


def _at_one_shift(liouvillian: Liouvillian, probe: Probe, shift: Numbers) -> Responses:
    # The border rests on the trace being kept.
    resolvent = Resolvent(liouvillian, shift, bordered=liouvillian.is_lindblad)
    pin = probe.pin if liouvillian.is_lindblad else None
    answer = resolvent.solve(probe.source, probe.depth, pin=pin)
    value = (probe.reader * answer).sum()
    gain = norm(answer) / norm(probe.source).clip(1)
    miss = roundoff() * (2 + (4 if liouvillian.factorises else AIM) * gain) * abs(value)
    # An error in an equation reaches the value through the adjoint solution, which a narrow line
    # may amplify even where the source hardly excites it.
    frozen, x, reader, z = without_derivatives((liouvillian, answer, probe.reader, shift))
    adjoint = without_derivatives(resolvent.solve(reader, ROUGHLY, pin=pin, transposed=True))
    miss += 2 * roundoff() * (abs(adjoint) * (frozen.terms()(x) + abs(z * x))).sum()
    return Responses(value, *without_derivatives((gain, miss, _inherited(probe, adjoint[None])[0])))


def _inherited(probe: Probe, adjoints: Numbers) -> Numbers:
    return abs(matmul(adjoints, probe.source_errors.T)).sum(-1)


@one_blas_thread()
def _share_solves(
    liouvillian: Liouvillian, probe: Probe, shifts: np.ndarray, found: Responses
) -> list[int]:
    """Fills in what shared spaces give, and returns the places that are left."""
    cost = liouvillian.matrices.systems.cost_of(probe.source)
    # A space is worth building for as many shifts as could be solved in the same time.
    fewest = 1 + cost.of(2 * _DIMENSION) / cost.of(6) if liouvillian.factorises else _DIMENSION
    ranges, left = [np.argsort(shifts.imag)], []
    while ranges:
        places = ranges.pop()
        if len(places) < fewest:
            left += places.tolist()
            continue
        own, middle = shifts[places], shifts[places[len(places) // 2]]
        centre = middle + _OFF_THE_AXIS * max(np.ptp(own.imag), liouvillian.typical_rate())
        shared = _around(liouvillian, probe, centre, own)
        heights = abs(shared.values.real)
        is_good = shared.misses <= _OF_ITS_OWN * np.sqrt(probe.tol) * heights
        largest = max(heights[is_good].max(initial=0), abs(found.values.real).max())
        is_good &= shared.misses <= _OF_THE_LARGEST * probe.tol * largest
        for target, source in zip(found, shared, strict=True):
            target[places[is_good]] = source[is_good]
        if not is_good.any():
            left += places.tolist()
            continue
        is_below = own.imag < middle.imag
        ranges += [places[~is_good & side] for side in (is_below, ~is_below)]
    return left


class _Shared:
    """The solutions for one right-hand side at all shifts near a centre."""

    def __init__(self, solve: Linear, b: np.ndarray, centre: complex) -> None:
        self.space, self._centre = Arnoldi(solve, solve(b), _DIMENSION), centre
        self.space.grow_to(_DIMENSION)

    def weights(self, shifts: np.ndarray) -> np.ndarray:
        """`(shifts, dimension)`: those of the space's basis."""
        unit = np.eye(self.space.size)
        matrices = unit + (shifts - self._centre)[:, None, None] * self.space.hessenberg[:-1]
        try:
            return np.linalg.solve(matrices, self.space.norm * unit[None, :, :1])[..., 0]
        except np.linalg.LinAlgError:
            return np.full(matrices.shape[:2], np.nan)


def _around(
    liouvillian: Liouvillian, probe: Probe, centre: complex, shifts: np.ndarray
) -> Responses:
    """A miss is NaN or large where the space does not serve."""
    solve = liouvillian.matrices.systems.at(centre).solve
    state = _Shared(solve, probe.source, centre)
    adjoint = _Shared(functools.partial(solve, transposed=True), probe.reader, centre)
    basis = state.space.basis
    acted = np.array([liouvillian(vector) for vector in basis])

    def of_some(own: np.ndarray) -> Responses:
        weights = state.weights(own)
        residuals = probe.source - (own[:, None] * weights) @ basis + weights @ acted
        sizes = np.linalg.norm(weights, axis=1)
        left = np.linalg.norm(residuals, axis=1) + roundoff() * (sizes + norm(probe.source))
        gains = sizes / max(norm(probe.source), 1)
        # The adjoint's space may not serve these shifts, so it is amplified at least like the
        # state.
        adjoints = adjoint.weights(own) @ adjoint.space.basis
        reach = np.maximum(np.linalg.norm(adjoints, axis=1), gains * norm(probe.reader))
        inherited = _inherited(probe, adjoints)
        return Responses(weights @ (basis @ probe.reader), gains, reach * left, inherited)

    count = -(-len(shifts) * max(basis.shape[1], _DIMENSION**2) // _NUMBERS_AT_ONCE)
    found = map(of_some, np.array_split(shifts, count))
    return Responses(*map(np.concatenate, zip(*found, strict=True)))
