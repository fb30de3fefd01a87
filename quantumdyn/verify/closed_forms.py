"""Motions whose states are known at all times. The answers are NumPy's, in double precision."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from .. import grid
from ..equations.lindblad import mesolve
from ..equations.schrodinger import sesolve
from ..operators.library import destroy, jmat, number
from ..operators.tensor import embed
from ..signals import Cosine
from ..solvers.result import Result

SAVES = 17
# Values that no precision holds exactly, so that none is lucky.
_LARMOR, _RABI, _CARRIER, _TILT, _EXCHANGE = 1.1, 0.37, 0.9, 0.7, 0.43
_SPINS, _LEVELS = 12, 24


class Motion(NamedTuple):
    """`solve(times, **options)`, and the `(times, ...)` states that it should give."""

    solve: Callable[..., Result]
    exact: Callable[[np.ndarray], np.ndarray]


def over(periods: float) -> np.ndarray:
    return np.linspace(0, 2 * np.pi * periods / _LARMOR, SAVES)


def _turned(j: float, field: Any, times: Any) -> np.ndarray:
    """`(times, n, n)` propagators of a spin in a constant field along x and z."""
    energies, basis = np.linalg.eigh(
        field[0] * np.asarray(jmat(j, "x")) + field[1] * np.asarray(jmat(j, "z"))
    )
    return (basis * np.exp(-1j * np.multiply.outer(times, energies))[:, None]) @ basis.conj().T


def _up(j: float) -> np.ndarray:
    return np.eye(1, round(2 * j + 1))[0]


def rabi(j: float, amplitude: Any = _RABI) -> Motion:
    """A spin in a rotating field, which stands still in the frame that turns with it."""

    def solve(times: np.ndarray, **options: Any) -> Result:
        H = _LARMOR * jmat(j, "z") + Cosine(amplitude, _CARRIER) * jmat(j, "x")
        H += Cosine(amplitude, _CARRIER, -np.pi / 2) * jmat(j, "y")
        return sesolve(H, _up(j), times, **options)

    def exact(times: np.ndarray) -> np.ndarray:
        slow = _turned(j, (amplitude, _LARMOR - _CARRIER), times)
        return _turned(j, (0, _CARRIER), times) @ slow @ _up(j)

    return Motion(solve, exact)


def precession(j: float) -> Motion:
    field = _LARMOR * np.array([math.sin(_TILT), math.cos(_TILT)])
    H = field[0] * jmat(j, "x") + field[1] * jmat(j, "z")
    return Motion(functools.partial(sesolve, H, _up(j)), lambda t: _turned(j, field, t) @ _up(j))


def _coherent(alpha: np.ndarray) -> np.ndarray:
    n = np.arange(_LEVELS)
    return alpha[:, None] ** n * np.exp(-(np.abs(alpha[:, None]) ** 2) / 2 - gammaln(n + 1) / 2)


def cavity() -> Motion:
    """A damped oscillator, in which a coherent state stays one."""
    loss, start = 0.13, np.array([0.6 + 0.5j])

    def solve(times: np.ndarray, **options: Any) -> Result:
        H, jumps = _LARMOR * number(_LEVELS), [destroy(_LEVELS)]
        return mesolve(H, _coherent(start)[0], times, jumps, rates=[loss], **options)

    def exact(times: np.ndarray) -> np.ndarray:
        kets = _coherent(start * np.exp(-(1j * _LARMOR + loss / 2) * times))
        return kets[:, :, None] * kets.conj()[:, None]

    return Motion(solve, exact)


def magnon() -> Motion:
    """One flipped spin hops along a Heisenberg chain, while a tilted field turns all of them."""
    dims, field = [2] * _SPINS, _LARMOR * np.array([math.sin(_TILT), math.cos(_TILT)])
    x, y, z = ([embed(jmat(0.5, axis), i, dims) for i in range(_SPINS)] for axis in "xyz")
    bonds = sum(s[i] @ s[i + 1] for s in (x, y, z) for i in range(_SPINS - 1))
    H = _EXCHANGE * bonds + field[0] * sum(x) + field[1] * sum(z)
    flipped, first = 2 ** np.arange(_SPINS)[::-1], 2

    def exact(times: np.ndarray) -> np.ndarray:
        k = np.pi * np.arange(_SPINS) / _SPINS
        modes = np.cos(np.outer(np.arange(_SPINS) + 0.5, k))
        modes /= np.linalg.norm(modes, axis=0)
        energies = _EXCHANGE * ((_SPINS - 1) / 4 - 1 + np.cos(k))
        states = np.zeros((len(times), 2**_SPINS), complex)
        states[:, flipped] = np.exp(-1j * np.outer(times, energies)) * modes[first] @ modes.T
        for site in range(_SPINS):
            unfolded = states.reshape(len(times), 2**site, 2, -1)
            states = np.einsum("tab,tibj->tiaj", _turned(0.5, field, times), unfolded)
        return states.reshape(len(times), -1)

    return Motion(functools.partial(sesolve, H, np.eye(1, 2**_SPINS, flipped[first])[0]), exact)


def packet() -> Motion:
    """A displaced ground state swings in a harmonic trap, and keeps its shape."""
    line, start = grid.Grid(x=(-10, 10, 96)), 1.3
    x = line.coords["x"]

    def exact(times: np.ndarray) -> np.ndarray:
        angle = _LARMOR * times[:, None]
        q, p = start * np.cos(angle), -_LARMOR * start * np.sin(angle)
        waves = np.exp(-_LARMOR * (x - q) ** 2 / 2 + 1j * (p * (x - q / 2) - angle / 2))
        return waves / np.linalg.norm(waves, axis=1, keepdims=True)

    H = grid.hamiltonian(line, (_LARMOR * x) ** 2 / 2)
    return Motion(functools.partial(sesolve, H, exact(np.zeros(1))[0]), exact)
