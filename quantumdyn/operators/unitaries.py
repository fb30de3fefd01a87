"""Displacement and squeezing operators, as exponentials of their truncated generators."""

import dataclasses

from jax.typing import ArrayLike

from .._arrays import as_finite, as_integer
from ..devices.resources import require_memory
from ..linalg.matrix_functions import exponential
from .constant import Operator, asoperator
from .library import create, destroy
from .tags import ladder_tags
from .tails import coherent_tail, if_it_fits, squeezed_tail

# A traced generator with a 1-norm above 2 to this power gives NaN.
_MOST_SQUARINGS = 16


def displace(n: int, alpha: ArrayLike, *, exact_cut: bool = False) -> Operator:
    """exp(αa† − α*a) on `n` levels. It is unitary, and right for states well inside the cut.

    If even the displaced vacuum does not fit, that is treated as in `coherent`.

    Returns:
        An `(n, n)` operator.

    Examples:
        >>> moved = qd.displace(30, 1 + 2j) @ qd.basis(30, 0)
        >>> print(f"{qd.expect(qd.destroy(30), moved):.4f}")  # ⟨a⟩ = α
        1.0000+2.0000j
    """
    n = _levels(n)
    amplitude = as_finite(alpha, "alpha")
    if not exact_cut:
        amplitude = if_it_fits(amplitude, n, coherent_tail, amplitude, "the displaced vacuum")
    return _exponential(amplitude * create(n))


def squeeze(n: int, z: ArrayLike, *, exact_cut: bool = False) -> Operator:
    """exp((z*a² − za†²)/2) on `n` levels. A real z > 0 narrows `position` by exp(−z).

    If even the squeezed vacuum does not fit, that is treated as in `coherent`.

    Returns:
        An `(n, n)` operator.

    Examples:
        >>> narrow = qd.squeeze(30, 0.5) @ qd.basis(30, 0)
        >>> print(f"{qd.variance(qd.position(30), narrow):.4f}")  # exp(−2z) / 2
        0.1839
    """
    n = _levels(n)
    squeezing = as_finite(z, "z")
    if not exact_cut:
        squeezing = if_it_fits(squeezing, n, squeezed_tail, squeezing, "the squeezed vacuum")
    return _exponential(squeezing.conj() / 2 * destroy(n) ** 2)


def _levels(n: int) -> int:
    n = as_integer(n, "n", least=1)
    require_memory({f"the exponential of a matrix of {n} levels": 16 * n**2})
    return n


def _exponential(half: Operator) -> Operator:
    """exp(half − half†)."""
    matrix = exponential((half - half.dag())._matrix().join(), _MOST_SQUARINGS)
    tags = ladder_tags(half.shape[0], -2, 2)
    return dataclasses.replace(asoperator(matrix), _dims=half.dims, _tags=tags)
