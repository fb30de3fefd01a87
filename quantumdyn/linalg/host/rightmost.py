"""The eigenvalues of one block of a sparse A that have the largest real parts, for ‖A‖ ≤ 1.

Shift-invert Arnoldi (ARPACK) finds those nearest to a shift, and so misses a slow mode that
oscillates quickly. To rule one out, a random vector is cleared of the modes that are known, and
then filtered again and again by the Cayley transforms

    (A + r + s)(A + r - s)⁻¹,    for a ladder of poles s,

which shrink every mode whose real part is below -r, and no other. If the vector dies away, nothing
was missed. If not, what is left of it shows where to look next.

A mode dies in about as many rounds as it oscillates before it decays. Where that takes too long,
the block is diagonalised as a dense matrix, if it is small enough.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import ArpackError, LinearOperator, eigs

from .arnoldi import Linear
from .shifted import ShiftedSystems

_ALWAYS_DENSE, _LARGEST_DENSE = 200, 6000
# The seconds that the search may take where nothing else can serve.
_MOST_SECONDS = 120
# A shift lies this far to the right of the axis, which keeps it off a steady state.
_OFF_THE_AXIS = 1e-9
_SPARE_MODES, _RATIO_OF_POLES, _ROUNDS = 4, 6, 8
# A mode holds far more than this of a random vector, in all but one case in ten thousand.
_DEAD = 1e-7


class Candidates(NamedTuple):
    values: np.ndarray  # the wanted ones, and some more
    is_complete: bool


class Block:
    """The equations of one block, on vectors of its own unknowns."""

    def __init__(self, systems: ShiftedSystems, indices: np.ndarray) -> None:
        self.systems, self.indices = systems, indices
        self.is_real = systems.matrix.dtype.kind != "c"

    def whole(self, x: np.ndarray) -> np.ndarray:
        """With zeros in the other blocks."""
        spread = np.zeros((*x.shape[:-1], len(self.systems.labels)), x.dtype)
        spread[..., self.indices] = x
        return spread

    def act(self, x: np.ndarray) -> np.ndarray:
        return (self.systems.matrix @ self.whole(x))[self.indices]

    def inverse(self, shift: complex, *, transposed: bool = False) -> Linear:
        inverse = self.systems.at(shift if shift.imag else shift.real)
        return lambda b: inverse.solve(self.whole(b), transposed=transposed)[self.indices]

    def random(self, *shape: int) -> np.ndarray:
        """The same at every call."""
        return np.random.default_rng(0).standard_normal((*shape, len(self.indices)))


class _OutOfTime(Exception):
    """The search has taken as long as it may."""


def candidates(block: Block, count: int, near: float | None) -> Candidates:
    """The `count` rightmost eigenvalues among others, or those nearest to i · `near`."""
    size, matrix = len(block.indices), block.systems.matrix
    can_be_dense = sparse.issparse(matrix) and size <= _LARGEST_DENSE
    dense_seconds = (4e-10 * size**3 + 3e-7 * size**2) * (1 if block.is_real else 3)
    search = _Search(block, dense_seconds / 2 if can_be_dense else _MOST_SECONDS)
    if not (can_be_dense and size <= max(_ALWAYS_DENSE, 4 * (count + _SPARE_MODES))):
        try:
            search.add_nearest(near or 0.0, count + _SPARE_MODES)
            while near is None and (frequency := search.missed_frequency(count)) is not None:
                search.add_nearest(frequency, _SPARE_MODES)
            return Candidates(search.values, True)
        except (_OutOfTime, ArpackError):
            if not can_be_dense:
                return Candidates(search.values, False)
    own = matrix[block.indices][:, block.indices].toarray()
    return Candidates(linalg.eigvals(own, overwrite_a=True), True)


class _Search:
    """It grows an orthonormal basis of an invariant subspace."""

    def __init__(self, block: Block, seconds: float) -> None:
        self._block, self._meter = block, block.systems.meter
        self._deadline = self._meter.seconds + seconds
        self._basis = np.zeros((0, len(block.indices)), float if block.is_real else complex)
        self.values = np.zeros(0, complex)
        self._radius = 0.0  # about zero, within which all eigenvalues are known

    def _cleared(self, x: np.ndarray) -> np.ndarray:
        return x - (x @ self._basis.conj().T) @ self._basis

    def _timed(self, solve: Linear) -> Callable[[np.ndarray], np.ndarray]:
        def cleared(x: np.ndarray) -> np.ndarray:
            found = solve(self._cleared(x))
            if self._meter.seconds > self._deadline or not np.isfinite(found).all():
                raise _OutOfTime
            return self._cleared(found)

        return cleared

    def add_nearest(self, frequency: float, count: int) -> None:
        shift, size = complex(_OFF_THE_AXIS, frequency), len(self._block.indices)
        dtype = complex if frequency else self._basis.dtype
        inverse = LinearOperator((size, size), self._timed(self._block.inverse(shift)), dtype=dtype)
        _, vectors = eigs(inverse, count, v0=self._block.random().astype(dtype), tol=1e-13)
        new = np.vstack([vectors.T.real, vectors.T.imag]) if self._block.is_real else vectors.T
        self._basis = np.vstack([self._basis, linalg.orth(self._cleared(new).T, 1e-7).T])
        self.values = self._ritz(self._basis)[0]
        self._radius = self._radius or float(np.abs(self.values).max())

    def _ritz(self, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A's eigenvalues in the span of these rows, and their residuals outside the known span."""
        acted = np.array([self._block.act(x) for x in basis])
        values, vectors = np.linalg.eig(basis.conj() @ acted.T)
        residuals = self._cleared(vectors.T @ acted) - values[:, None] * self._cleared(
            vectors.T @ basis
        )
        return values, np.linalg.norm(residuals, axis=1)

    def missed_frequency(self, count: int) -> float | None:
        """That of a mode which may be among the `count` slowest, or None if there is none."""
        rate = np.sort(-self.values.real)[min(count, len(self.values)) - 1]
        lowest = max(2 * abs(rate), self._radius / 2, _OFF_THE_AXIS)
        poles = lowest * float(_RATIO_OF_POLES) ** np.arange(
            max(np.log(2 / lowest) / np.log(_RATIO_OF_POLES), 1)
        )
        solves = [self._timed(self._block.inverse(complex(pole - rate))) for pole in poles]
        x = self._cleared(self._block.random())
        least = _DEAD * np.linalg.norm(x)
        while True:
            latest = []
            for _ in range(_ROUNDS):
                for pole, solve in zip(poles, solves, strict=True):
                    x = x - 2 * pole * solve(x)
                if np.linalg.norm(x) < least:
                    return None
                latest.append(x / np.linalg.norm(x))
                if len(latest) == 1:
                    before = np.linalg.norm(x)
            if np.linalg.norm(x) > before / 3:
                values, residuals = self._ritz(linalg.orth(np.array(latest).T, 1e-6).T)
                return float(values[np.argmin(residuals / (abs(values) + self._radius))].imag)
