"""Iterative refinement that makes each element of a solution right relative to its own size.

One solve of Ax = b leaves the same absolute error in every element, which swamps the small ones.
But each row of the residual b - Ax is computed to the rounding of that row's own terms, so solving
for the residual repairs them (Skeel's refinement in working precision). Rows that are already at
their rounding are left out of the next solve, or their noise would swamp the small rows again.

See Skeel, Math. Comp. 35, 817 (1980).
"""

from collections.abc import Callable

import numpy as np

from .._arrays import Numbers, namespace
from .._precision import roundoff
from .either import while_loop

# The limit on the rounds of refinement. Each gains at least three digits, unless the equation is so
# ill-conditioned that it is flagged anyway.
_MOST_ROUNDS = 24
# A row is done within this many roundings of its terms, times the rounds so far, so that one row
# whose rounding is unlucky cannot hold up the rest.
_ROUNDINGS_OF_A_ROW = 2


def deepest() -> float:
    """The smallest element that refinement resolves, relative to the largest.

    In single precision it is raised to stay clear of underflow.
    """
    return max(roundoff() ** 6, 1e-32 if roundoff() > 1e-10 else 0)


def refined(
    apply: Callable[[Numbers], Numbers],
    terms: Callable[[Numbers], Numbers],
    inverse: Callable[[Numbers], Numbers],
    b: Numbers,
    guess: Numbers,
    depth: Numbers | float,
) -> Numbers:
    """The x with `apply(x) = b`, or NaN if `inverse` gives that.

    Args:
        apply: The action of A.
        terms: |A||x|, the sum of the magnitudes of the terms in each row.
        inverse: An action of A⁻¹ whose error is small beside the norm of its answer.
        b: The right-hand side.
        guess: Where to start.
        depth: A residual of this share of the largest element is not worth another round.
    """
    xp = namespace(b, guess)

    def significant_residual(x: Numbers, rounds: Numbers) -> Numbers:
        """b - Ax, with zero in the rows where it is no more than rounding."""
        residual = b - apply(x)
        allowed = (_ROUNDINGS_OF_A_ROW * roundoff()) * (terms(x) + xp.abs(b))
        return xp.where(
            xp.abs(residual) <= allowed * xp.asarray(rounds, allowed.dtype), 0, residual
        )

    def unfinished(carry: tuple[Numbers, Numbers, Numbers]) -> Numbers:
        rounds, x, residual = carry
        largest = xp.maximum(xp.abs(x).max(), xp.abs(b).max())
        return (rounds < _MOST_ROUNDS) & (xp.abs(residual).max() > depth * largest)

    def improve(carry: tuple[Numbers, Numbers, Numbers]) -> tuple[Numbers, Numbers, Numbers]:
        rounds, x, residual = carry
        # At unit size, so that no square underflows on the way.
        size = xp.abs(residual).max().astype(x.dtype)
        x = x + size * inverse(residual / size)
        return rounds + 1, x, significant_residual(x, rounds + 1)

    start = (np.int32(0), guess, significant_residual(guess, np.int32(1)))
    _, x, residual = while_loop(unfinished, improve, start)
    return xp.where(xp.isfinite(residual).all(), x, np.nan)
