"""Relaxation of a state to the lowest level, in imaginary time."""

from typing import Any

from jax import Array

from ..solvers.eigen import MAX_ACTIONS, Levels, lowest_from


class Relaxed(Levels):
    """What `relax` returns.

    Attributes:
        energy: The level's energy E.
        state: The normalised ket ψ.
        residual: ‖Hψ - Eψ‖. A true level lies at most this far from `energy`.
        error: An estimate of how much of the state lies in higher levels, as a norm.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    energy: Array
    state: Array
    residual: Array

    @property
    def _contents(self) -> str:
        return f"state {self.state.shape}"


def relax(H: Any, psi0: Any, *, tol: Any = None, max_steps: int = MAX_ACTIONS) -> Relaxed:
    """The eigenstate that exp(-τH) `psi0` settles in, as the imaginary time τ grows.

    It is the ground state if `psi0` has a fair part in that. A start in another well, or of
    another symmetry, may settle in the lowest state there; `eigenstates` needs no start.
    Polynomials of H stand in for the exponential. Derivatives are as in `eigenstates`.

    Args:
        H: A constant Hermitian operator, so one with no absorber.
        psi0: The ket to start from.
        tol: The error of the state, as in `eigenstates`.
        max_steps: The most actions of `H`.
    """
    found = lowest_from(H, psi0, tol, max_steps)
    first = (found.energies[0], found.states[:, 0], found.residuals[0])
    return Relaxed(found.error, found.status, found.tol, *first)
