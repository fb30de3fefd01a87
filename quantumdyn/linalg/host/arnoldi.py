"""Arnoldi's process, and GMRES on it.

After m steps the rows v_j of the basis are orthonormal, and A v_j = Σ_i H_ij v_i for j < m, with an
(m + 1) × m Hessenberg matrix H.
"""

from collections.abc import Callable

import numpy as np

Linear = Callable[[np.ndarray], np.ndarray]

ROUNDING = 2.0**-53


class Arnoldi:
    """The Krylov space of `apply` and `start`, of up to `most` dimensions."""

    def __init__(self, apply: Linear, start: np.ndarray, most: int) -> None:
        self._apply, self._most = apply, min(most, len(start))
        self._vectors = np.empty((self._most + 1, len(start)), start.dtype)
        self._hessenberg = np.zeros((self._most + 1, self._most), start.dtype)
        self.norm = float(np.linalg.norm(start))
        self._vectors[0] = start / self.norm
        self.size = 0
        self.is_invariant = False  # whether A maps it into itself, up to rounding

    @property
    def is_complete(self) -> bool:
        return self.is_invariant or self.size == self._most

    @property
    def basis(self) -> np.ndarray:
        """`(size, dimension)`."""
        return self._vectors[: self.size]

    @property
    def hessenberg(self) -> np.ndarray:
        """`(size + 1, size)`."""
        return self._hessenberg[: self.size + 1, : self.size]

    def extend(self) -> None:
        """Add one dimension, by classical Gram-Schmidt done twice."""
        m = self.size
        known, new = self._vectors[: m + 1], self._apply(self._vectors[m])
        before = np.linalg.norm(new)
        for _ in range(2):
            overlaps = (known @ new.conj()).conj()
            new = new - overlaps @ known
            self._hessenberg[: m + 1, m] += overlaps
        self._hessenberg[m + 1, m] = after = np.linalg.norm(new)
        self.size += 1
        self.is_invariant = not after > ROUNDING * before or self.size == len(new)
        self._vectors[m + 1] = 0 if self.is_invariant else new / after

    def grow_to(self, size: int) -> None:
        while self.size < size and not self.is_complete:
            self.extend()


def gmres(
    apply: Linear,
    b: np.ndarray,
    share: float,
    most: int,
    watch: Callable[[float], None] | None = None,
) -> tuple[np.ndarray, int]:
    """One cycle of GMRES from zero, until the residual is this `share` of b. Also its length.

    SciPy's orthogonalises only once, and then stalls well above rounding in a nearly singular
    equation, which a slow decay always gives. `watch` hears each residual, as a share of b.
    """
    space = Arnoldi(apply, b, most)
    # The residual is |b| / |w| for the vector w with w₀ = 1 and wᵀH = 0.
    null = np.ones(1, b.dtype)
    while not space.is_complete and np.linalg.norm(null) * share < 1:
        space.extend()
        column = space.hessenberg[:, -1]
        if not space.is_invariant:
            null = np.append(null, -(null @ column[:-1]) / column[-1])
        if watch is not None:
            watch(float(1 / np.linalg.norm(null)))
    if not np.isfinite(space.hessenberg).all():
        return b * np.nan, space.size
    target = np.eye(space.size + 1, 1)[:, 0] * space.norm
    weights = np.linalg.lstsq(space.hessenberg, target, rcond=ROUNDING)[0]
    return weights @ space.basis, space.size
