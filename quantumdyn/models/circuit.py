"""What the superconducting circuits share: their lowest levels in a basis that has converged.

A circuit is diagonalised in a large basis, which grows until its lowest states have died away at
the ends of that. Traced parameters cannot size an array, so they get one generous basis, and NaN if
it does not suffice.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import Numbers, as_integer, as_numbers, is_traced, namespace, without_derivatives
from .._precision import roundoff
from .._pytree import Pytree
from .._reprs import call
from ..errors import warn_inaccurate
from ..linalg import spectral
from ..linalg.split import Split
from ..operators import structure
from ..operators.constant import Operator, as_constant
from ..operators.driven import TimeOperator
from ..operators.explicit import Banded
from ..operators.kernel import Kernel
from ..operators.tags import Factor, Tags
from ..signals import Signal
from ..signals.peaks import extremes
from ..signals.sampled import Piecewise, Samples
from ..signals.signs import value_range

_LARGEST_BASIS = 3000
# A traced lowest transition must be this many roundings of the whole Hamiltonian.
_ROUNDINGS_IN_A_GAP = 100
# At another flux, the share of a transition's frequency that the cut may lose before a warning.
# Traced numbers cannot warn, and become NaN at a higher limit.
_MOST_SHIFT, _MOST_TRACED_SHIFT = 1e-3, 1e-2


class Circuit(Pytree):
    """The lowest levels of a circuit, as operators in its eigenbasis.

    The cut is meant, so solvers do not flag a state that reaches the top level.
    """

    H: Operator
    """The diagonal Hamiltonian, with the ground state at zero."""
    n: Operator
    """The number of Cooper pairs on the island, through which it couples to a voltage."""

    @property
    def energies(self) -> Array:
        """The `(levels,)` energies, measured from the ground state."""
        return self.H.diagonal()

    def __repr__(self) -> str:
        return call(type(self).__name__, levels=self.H.shape[0])


class Basis(NamedTuple):
    """A circuit in a basis of some size."""

    hamiltonian: Numbers  # a real, symmetric matrix
    coordinate: Numbers  # the charge or the phase of each basis state
    # The largest amplitude that some eigenvectors have at the edges of the basis.
    at_the_edges: Callable[[Numbers], Numbers]


def as_parameter(value: ArrayLike, name: str, *, above: float = -np.inf) -> Numbers:
    x = as_numbers(value, name, real=True, ndim=0)
    if not is_traced(x) and not above < x < np.inf:
        kind = "finite" if above == -np.inf else "positive and finite"
        raise ValueError(f"`{name}` must be {kind}, got {x}")
    return x


def lowest_levels(
    basis_of: Callable[[int], Basis], levels: int, size: int, given: int | None
) -> tuple[Numbers, Numbers, Basis]:
    """The energies above the ground state, their real eigenvectors, and the basis that held them.

    It starts from `size` states, unless the user has `given` a number.
    """
    size = size if given is None else as_integer(given, "basis", least=levels)
    while size <= _LARGEST_BASIS or given is not None:
        basis = basis_of(size)
        is_concrete = not is_traced(basis.hamiltonian)
        values, vectors = (np.linalg if is_concrete else spectral).eigh(basis.hamiltonian)
        values, vectors = values[:levels] - values[0], vectors[:, :levels]
        # An energy is off by about the square of that amplitude.
        least = (2.0**-53 if is_concrete else roundoff()) ** 0.45
        has_converged = basis.at_the_edges(without_derivatives(vectors)) <= least
        if not is_concrete:
            # Single precision can lose the splitting of a deep double well.
            noise = _ROUNDINGS_IN_A_GAP * roundoff() * abs(basis.hamiltonian).sum(0).max()
            mask = jnp.where(has_converged & (values[1:2] > noise).all(), 1, np.nan).astype(
                values.dtype
            )
            return values * mask, _with_fixed_signs(vectors, basis.coordinate) * mask, basis
        if has_converged:
            return values, _with_fixed_signs(vectors, basis.coordinate), basis
        size += size // 2 + 2
        given = None
    raise ValueError(
        f"{levels} levels of this circuit need more than {_LARGEST_BASIS} basis states. Check that "
        "its energies are in the same unit"
    )


def _with_fixed_signs(vectors: Numbers, coordinate: Numbers) -> Numbers:
    """So that ⟨k|coordinate|k + 1⟩ is positive, and matrix elements vary smoothly in a sweep."""
    xp = namespace(vectors)
    elements = without_derivatives(vectors[:, :-1] * coordinate[:, None] * vectors[:, 1:]).sum(0)
    return vectors * xp.cumprod(xp.concatenate([np.ones(1), xp.where(elements < 0, -1.0, 1.0)]))


def as_operator(matrix: Numbers) -> Operator:
    """A matrix that is Hermitian but for rounding, or a diagonal, with its cut marked as meant."""
    if matrix.ndim == 1:
        kernel: Kernel = Banded.of({0: Split(matrix)})
    else:
        matrix = (matrix + matrix.conj().T) / 2
        if not is_traced(matrix):
            # What a selection rule forbids would otherwise be left as a coupling of rounding size.
            matrix = np.where(abs(matrix) > 1e-13 * abs(matrix).max(), matrix, 0)
        kernel = structure.from_matrix(matrix)
    return Operator(kernel, (len(matrix),), True, _tags=Tags(exact=(Factor(1, len(matrix)),)))


def at_flux(
    in_the_cut: Callable[[Signal | Numbers], Operator | TimeOperator],
    exact: Callable[..., Circuit],
    flux: Signal | ArrayLike,
) -> Operator | TimeOperator:
    """`in_the_cut(flux)`, checked against the `exact` circuit where that is hardest."""
    if isinstance(flux, Signal) and not flux.is_real:
        raise ValueError("`flux` must be real, got a complex signal")
    given = flux if isinstance(flux, Signal) else as_parameter(flux, "flux")
    H, fluxes = in_the_cut(given), without_derivatives(_hardest(given))

    def shifts(flux: Numbers) -> Numbers:
        """The error of the two lowest transitions, and the larger of their frequencies."""
        cut = as_constant(in_the_cut(flux), "H")._matrix().join()
        cut, true = without_derivatives((cut, exact(flux=flux).H._matrix().join().diagonal()))
        xp = namespace(cut, true)
        found, true = xp.diff(xp.linalg.eigvalsh(cut)[:3]), xp.diff(true[:3])
        return abs(found - true).max(initial=0), true.max(initial=0)

    if is_traced((H, fluxes)):
        errors, frequencies = jax.vmap(shifts)(jnp.asarray(fluxes))
        return H * jnp.where((errors > _MOST_TRACED_SHIFT * frequencies).any(), np.nan, 1)
    for extreme in np.unique(fluxes):
        error, frequency = shifts(extreme)
        if error > _MOST_SHIFT * frequency:
            warn_inaccurate(
                f"at a flux of {extreme:.4g}, the lowest transitions are off by {error:.2g}, since "
                "its states need higher levels of the idle circuit. Use more `levels`. If that "
                "flux is not meant, write the pulse as the idle flux plus a signal."
            )
            break
    return H


def _hardest(flux: Signal | Numbers) -> Numbers:
    """The ends of its range, and the point in between that is nearest to half a flux quantum."""
    if not isinstance(flux, Signal):
        return flux[None]
    if isinstance(flux, Piecewise | Samples):
        # They are zero outside their times, where a solve is not meant to go.
        ends = namespace(flux.values).stack([flux.values.min(), flux.values.max()])
    elif not np.isfinite(ends := np.array(value_range(flux))).all():
        ends = extremes(flux)
    xp = namespace(ends)
    return xp.append(ends, xp.clip(xp.floor(ends.mean()) + 0.5, ends[0], ends[1]))
