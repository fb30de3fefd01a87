"""Relaxation of a state to the lowest level, in imaginary time."""

from typing import Any

from jax import Array

from ..measures.arguments import Held
from ..stationary.eigen import Levels, lowest_from
from ..stationary.levels import MAX_ACTIONS


class Relaxed(Levels):
    """What `relax` returns. Its `stats` are those of `eigenstates`.

    Attributes:
        energy: The level's energy E.
        state: The normalised ket ψ.
        residual: ‖Hψ - Eψ‖. A true level lies at most this far from `energy`.
        error: An estimate of how much of the state lies in other levels, as a norm.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    energy: Array
    state: Array
    residual: Array

    def _held(self, name: str) -> Held:
        return Held(self.state, self.status.ndim, False, self._dims)

    @property
    def _contents(self) -> str:
        return f"state {self.state.shape}"


def relax(
    H: Any, psi0: Any, *, keep_sector: bool = False, tol: Any = None, max_steps: int = MAX_ACTIONS
) -> Relaxed:
    """The ground state of `H`. If that level is degenerate, it is the part of `psi0` in it.

    Polynomials of H stand in for the exponential exp(-τH) of imaginary time. The watch on the
    grid's edges and the derivatives are as in `eigenstates`.

    Args:
        H: A constant Hermitian operator, so one with no absorber.
        psi0: The ket to start from.
        keep_sector: Whether to follow `psi0` alone, to the lowest state that it has a fair part
            in. A start in another well, or of another symmetry, may then stay there.
        tol: The error of the state, as in `eigenstates`.
        max_steps: The most actions of `H`.

    Returns:
        A `Relaxed`, with the `energy`, and the `state` as an `(n,)` ket like `psi0`.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> H = qd.grid.hamiltonian(grid, lambda x: x**2 / 2)
        >>> print(f"{qd.grid.relax(H, qd.grid.gaussian(grid, center=1)).energy:.4f}")
        0.5000
    """
    found = lowest_from(H, psi0, keep_sector, tol, max_steps)
    first = (found.energies[0], found.states[:, 0], found.residuals[0])
    return Relaxed(
        found.error,
        found.status,
        found.tol,
        *first,
        _seen=found._seen,
        _step_counts=found._step_counts,
        _method=found._method,
        _dims=found._dims,
    )
