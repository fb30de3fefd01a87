"""The equation of one step: dy/dt = A(t) y, with A(t) = Σ_j c_j(t) M_j and polynomials c_j."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import sparse
from scipy.linalg import norm

from ...linalg.host.arnoldi import ROUNDING
from ...linalg.host.ordering import Square
from ...linalg.host.shifted import Cost, Meter, ShiftedSystems

# About how many solves each factorisation serves.
SOLVES_OF_A_SHIFT = 40


class Solve(Protocol):
    def __call__(self, b: np.ndarray, *, share: float = ...) -> np.ndarray:
        """(σ - A)⁻¹ b, with a residual of this share of b or of rounding."""


@dataclasses.dataclass(frozen=True, eq=False)
class Matrices:
    """The M_j, and how their unknowns form a matrix."""

    each: Sequence[sparse.csr_array]
    square: Square | None
    meter: Meter

    @functools.cached_property
    def magnitudes(self) -> list[sparse.csr_array]:
        return [abs(matrix) for matrix in self.each]

    @functools.cached_property
    def transposed(self) -> "Matrices":
        return Matrices([matrix.T.tocsr() for matrix in self.each], self.square, self.meter)


@dataclasses.dataclass(frozen=True, eq=False)
class Motion:
    """States are the rows of arrays. A state has `parts`, each with an error of its own."""

    matrices: Matrices
    powers: np.ndarray  # `(matrices, powers)`: c_j as a polynomial in t / duration
    duration: float
    is_constant: bool
    is_reversed: bool = False  # whether t runs from the end of the polynomials to their start
    direct: bool | None = None

    parts = 1

    def coefficients(self, times: np.ndarray) -> np.ndarray:
        """`(matrices, times)`."""
        shares = times * 0 if self.is_constant else times / self.duration
        return polyval(
            1 - shares if self.is_reversed and not self.is_constant else shares, self.powers.T
        )

    def continues(self, other: "Motion") -> bool:
        """Whether both are the same constant generator."""
        mine, its = self.powers[:, 0], other.powers[:, 0]
        is_alike = self.matrices is other.matrices and self.direct == other.direct
        are_constant = self.is_constant and other.is_constant
        return (
            is_alike and are_constant and bool((abs(mine - its) <= 4 * ROUNDING * abs(its)).all())
        )

    def adjoint(self) -> "Motion":
        """That of the adjoint state, which runs backward under Aᵀ."""
        return dataclasses.replace(self, matrices=self.matrices.transposed, is_reversed=True)

    def act(self, times: np.ndarray, states: np.ndarray) -> np.ndarray:
        return self._summed(self.matrices.each, self.coefficients(times), states)

    def terms(self, t: float, y: np.ndarray) -> np.ndarray:
        """|A||y|, to which the rounding of Ay is proportional."""
        sizes = np.abs(self.coefficients(np.array([t])))
        return self._summed(self.matrices.magnitudes, sizes, np.abs(y)[None])[0]

    def _summed(
        self, matrices: Sequence[sparse.csr_array], coefficients: np.ndarray, states: np.ndarray
    ) -> np.ndarray:
        total = np.zeros_like(states)
        for matrix, own in zip(matrices, coefficients, strict=True):
            if own.any():
                total += own[:, None] * (matrix @ states.T).T
                self.matrices.meter.seconds += 2e-5 + 1e-9 * matrix.nnz * len(states)
        return total

    def matrix(self, t: float) -> sparse.csr_array:
        first, *others = (
            c * matrix
            for c, matrix in zip(
                self.coefficients(np.array([t]))[:, 0], self.matrices.each, strict=True
            )
        )
        return sum(others, first)

    @functools.cached_property
    def _systems(self) -> dict[float, ShiftedSystems]:
        return {}

    def systems(self, t: float) -> ShiftedSystems:
        """Those of A(t). The last ones are kept."""
        t = 0.0 if self.is_constant else t
        if t not in self._systems:
            self._systems.clear()
            square, meter = self.matrices.square, self.matrices.meter
            self._systems[t] = ShiftedSystems(
                self.matrix(t), square, direct=self.direct, solves=SOLVES_OF_A_SHIFT, meter=meter
            )
        return self._systems[t]

    def inverse(self, t: float, shift: complex) -> Solve:
        return self.systems(t).at(shift).solve

    def cost(self, y: np.ndarray) -> Cost:
        return self.systems(self.duration / 2).cost_of(y)

    def sizes(self, y: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """For each element, the size of its part, to which errors are relative."""
        return np.full(len(y), norm(y, check_finite=False))


@dataclasses.dataclass(frozen=True, eq=False)
class TangentMotion:
    """A state and its tangent in one array, under the generator [[A, 0], [dA, A]]."""

    motion: Motion
    change: Motion

    parts = 2

    @property
    def matrices(self) -> Matrices:
        return self.motion.matrices

    @property
    def is_constant(self) -> bool:
        return self.motion.is_constant

    @property
    def direct(self) -> bool | None:
        return self.motion.direct

    def act(self, times: np.ndarray, states: np.ndarray) -> np.ndarray:
        y, tangent = np.split(states, 2, axis=1)
        moved = self.motion.act(times, tangent) + self.change.act(times, y)
        return np.hstack([self.motion.act(times, y), moved])

    def terms(self, t: float, y: np.ndarray) -> np.ndarray:
        state, tangent = np.split(y, 2)
        of_tangent = self.motion.terms(t, tangent) + self.change.terms(t, state)
        return np.concatenate([self.motion.terms(t, state), of_tangent])

    def matrix(self, t: float) -> sparse.csr_array:
        own = self.motion.matrix(t)
        return sparse.block_array([[own, None], [self.change.matrix(t), own]], format="csr")

    def inverse(self, t: float, shift: complex) -> Solve:
        solve, change = self.motion.inverse(t, shift), self.change.matrix(t)

        def solve_both(b: np.ndarray, *, share: float = 0.0) -> np.ndarray:
            first, second = np.split(b, 2)
            state = solve(first, share=share)
            return np.concatenate([state, solve(second + change @ state, share=share)])

        return solve_both

    def cost(self, y: np.ndarray) -> Cost:
        setup, solve = self.motion.cost(np.abs(y).reshape(2, -1).sum(0))
        return Cost(setup, 2 * solve)

    def sizes(self, y: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """A tangent that is nothing but `noise` is not blown up to the size of the state."""
        state, tangent = (norm(part, check_finite=False) for part in np.split(y, 2))
        tangent = max(tangent, 1e13 * norm(noise[len(y) // 2 :], check_finite=False))
        return np.repeat([state or tangent, tangent or state], len(y) // 2)


AnyMotion = Motion | TangentMotion


def time_scale(motion: AnyMotion, t: float, y: np.ndarray) -> float:
    """(|y| / |A³y|)^⅓, about that of the fastest motion that the state holds."""
    acted, times = y[None] / np.abs(y).max(), np.array([t])
    before = np.linalg.norm(acted)
    for _ in range(3):
        acted = motion.act(times, acted)
    return float((before / np.linalg.norm(acted)) ** (1 / 3))
