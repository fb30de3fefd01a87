"""How close two states are."""

from jax import Array

from .._arrays import Numbers, namespace, numpy_rules, without_derivatives
from ..linalg.either import safe_sqrt
from ..linalg.spectral import is_resolved
from .arguments import StateLike, as_pair
from .spectra import sum_over_eigenvalues, values_of_roots


@numpy_rules()
def fidelity(a: StateLike, b: StateLike) -> Array:
    """The squared fidelity (tr √(√a b √a))² of kets or density matrices; |⟨a|b⟩|² for kets.

    Either may be a result, which stands for each of its saved states.

    Returns:
        A number for `(n,)` kets and `(n, n)` matrices, and `(len(times),)` for a result.

    Examples:
        >>> result = qd.sesolve(qd.sigmax(), qd.basis(2, 0), [0, 0.5, 1])
        >>> print(qd.fidelity(result, qd.basis(2, 0)).round(3))
        [1.    0.77  0.292]
    """
    first, second = as_pair(a, b)
    x, y = first.values, second.values
    if not second.is_density:
        overlaps = (x.conj() * y).sum(-1)
        return first.shaped(overlaps.real**2 + overlaps.imag**2)
    if not first.is_density:
        return first.shaped((x.conj() * (y @ x[..., None])[..., 0]).sum(-1).real)
    return first.shaped(values_of_roots(x, y).sum(-1) ** 2)


@numpy_rules()
def trace_distance(a: StateLike, b: StateLike) -> Array:
    """tr|a - b| / 2, of kets or density matrices, or of the saved states of results.

    Returns:
        A number for `(n,)` kets and `(n, n)` matrices, and `(len(times),)` for a result.

    Examples:
        >>> print(f"{qd.trace_distance([1, 0], [0.6, 0.8]):.4f}")  # √(1 - |⟨a|b⟩|²) for kets
        0.8000
    """
    first, second = as_pair(a, b)
    if not second.is_density:
        return first.shaped(_distance_of_kets(first.values, second.values))
    return first.shaped(sum_over_eigenvalues(_magnitudes, first.as_matrices() - second.values) / 2)


def _distance_of_kets(a: Numbers, b: Numbers) -> Numbers:
    """In closed form, from the part of `b` across `a`, which keeps its digits for close kets."""

    def squared_norm(kets: Numbers) -> Numbers:
        return (kets.conj() * kets).real.sum(-1)

    first, step = squared_norm(a), b - a
    along = (a.conj() * step).sum(-1) / namespace(a).where(first > 0, first, 1)
    growth = (step.conj() * (a + b)).real.sum(-1)
    return safe_sqrt(growth**2 / 4 + first * squared_norm(step - along[:, None] * a))


def _magnitudes(values: Numbers) -> Numbers:
    """|values|, with no slope for those that are only rounding."""
    xp = namespace(values)
    signs = without_derivatives(xp.where(is_resolved(values), xp.sign(values), 0))
    return signs * values + without_derivatives(abs(values) - signs * values)
