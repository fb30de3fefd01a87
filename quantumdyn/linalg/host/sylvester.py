"""The inverse of X → σX - GX - XK for any shift σ, from one decomposition of G and of K.

With G = UΛU⁻¹ and K = WMW⁻¹ it is four products,

    X = U [(U⁻¹ B W) / (σ - Λ_j - M_k)] W⁻¹.

For a master equation this is the motion between jumps, and a good preconditioner for the whole.
Eigenvectors that are nearly parallel give way to Schur forms, and LAPACK's triangular solver.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

# The largest condition number of an eigenvalue. The products lose its square.
_WORST_CONDITION = 1e5
# A dark state would make the equation singular, so this share of a typical decay is added to σ.
_MARGIN = 1e-3
# LAPACK solves triangular equations of up to this size. Larger ones are halved.
_LARGEST_WHOLE = 24
# Seconds, roughly, for each cubed level: of a decomposition, and of a solve.
PER_DECOMPOSITION, PER_SOLVE = 2e-8, 1e-9


class _Decomposed(NamedTuple):
    """A matrix as `vectors` · `middle` · `inverse`. The middle is diagonal or upper triangular."""

    vectors: np.ndarray
    middle: np.ndarray
    inverse: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.middle if self.middle.ndim == 1 else self.middle.diagonal()

    def dag(self) -> "_Decomposed":
        """With the modes in reverse, which keeps the middle upper triangular."""
        vectors, middle, inverse = (x.conj().T for x in (self.inverse, self.middle, self.vectors))
        return _Decomposed(vectors[:, ::-1].copy(), np.flip(middle).copy(), inverse[::-1].copy())


def _diagonalised(matrix: np.ndarray) -> _Decomposed | None:
    """Block by block, which is quicker and keeps the zeros of a symmetry exact."""
    count, labels = connected_components(sparse.csr_array(matrix != 0), directed=False)
    values = np.empty(len(matrix), complex)
    vectors, inverse = np.zeros((2, *matrix.shape), complex)
    for label in range(count):
        (own,) = np.nonzero(labels == label)
        block = np.ix_(own, own)
        try:
            values[own], vectors[block] = np.linalg.eig(matrix[block])
            inverse[block] = np.linalg.inv(vectors[block])
        except np.linalg.LinAlgError:
            return None
    is_sound = np.linalg.norm(inverse, axis=1).max() < _WORST_CONDITION
    return _Decomposed(vectors, values, inverse) if is_sound else None


def _triangular(matrix: np.ndarray) -> _Decomposed:
    middle, vectors = linalg.schur(matrix, output="complex")
    return _Decomposed(vectors, middle, vectors.conj().T)


class Sylvester:
    """`right` is K†, and None if that is G."""

    def __init__(self, left: np.ndarray, right: np.ndarray | None) -> None:
        matrices = [left] if right is None else [left, right]
        found = [x for x in map(_diagonalised, matrices) if x is not None]
        found = found if len(found) == len(matrices) else list(map(_triangular, matrices))
        self._sides = {False: (found[0], found[-1].dag()), True: (found[0].dag(), found[-1])}
        self._sums = {
            key: a.values[:, None] + b.values[None] for key, (a, b) in self._sides.items()
        }
        decay, largest = np.median(abs(self._sums[False].real)), abs(self._sums[False]).max()
        self._margin = max(_MARGIN * decay, 1e-12 * largest) or 1.0

    def solve(self, b: np.ndarray, shift: complex, *, adjoint: bool = False) -> np.ndarray:
        """X, or with `adjoint` that of the adjoint map."""
        left, right = self._sides[adjoint]
        x, shift = (
            left.inverse @ b @ right.vectors,
            (np.conj(shift) if adjoint else shift) + self._margin,
        )
        if left.middle.ndim == 1:
            x /= shift - self._sums[adjoint]
        else:
            _solve_triangular(shift * np.eye(len(x)) - left.middle, right.middle, x)
        return left.vectors @ x @ right.inverse


def _solve_triangular(a: np.ndarray, b: np.ndarray, x: np.ndarray) -> None:
    """Replace x by the X with aX - Xb = x. Halving turns most of the work into matrix products."""
    rows, columns = x.shape
    if max(rows, columns) <= _LARGEST_WHOLE:
        found, scale, _ = linalg.lapack.ztrsyl(a, b, x, isgn=-1)
        x[:] = found / scale
    elif rows >= columns:
        half = rows // 2
        _solve_triangular(a[half:, half:], b, x[half:])
        x[:half] -= a[:half, half:] @ x[half:]
        _solve_triangular(a[:half, :half], b, x[:half])
    else:
        half = columns // 2
        _solve_triangular(a, b[:half, :half], x[:, :half])
        x[:, half:] += x[:, :half] @ b[:half, half:]
        _solve_triangular(a, b[half:, half:], x[:, half:])
