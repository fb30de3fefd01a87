"""Whether the light of a steady state is too dim for the smallest elements that are resolved."""

from jax import Array

from .._arrays import namespace
from .._precision import roundoff
from ..linalg.either import matmul
from .liouvillian import Liouvillian

# An element is at rest if its derivative is within this many roundings of its terms.
_AT_REST = 1000


def is_too_dim(
    liouvillian: Liouvillian, x: Array, floor: Array, tol: Array, is_limit: bool
) -> Array:
    """Whether an error of `floor` in the packed state `x` spoils the rate or the g² of a jump L.

    The rate rests on the levels that L acts on, and g² on those that L² acts on. A jump that does
    not fire at all is not dim.
    """
    xp = namespace(x)
    if is_limit:
        # Finitely many steps leave a trace of what decays, which is no light.
        at_rest = xp.abs(liouvillian(x)) <= _AT_REST * roundoff() * liouvillian.terms()(x)
        x = xp.where(at_rest, x, 0)
    sizes = xp.abs(liouvillian.as_matrix(xp.where(xp.abs(x) < floor, 0, x)))
    # A population that is lost still shows in its coherences, since ρᵢᵢ ≥ |ρᵢⱼ|². Roots of
    # populations are compared, which do not underflow.
    roots = xp.maximum(xp.sqrt(sizes.diagonal()), sizes.max(1))

    def fullest(operators: Array) -> tuple[Array, Array]:
        """The largest root among the levels that each acts on, and whether there are any."""
        strengths = xp.abs(operators).max(1)
        acts = strengths > roundoff() ** 0.5 * strengths.max(1, keepdims=True)
        return xp.where(acts, roots[None], 0).max(1), acts.any(1)

    jumps = liouvillian.jumps()
    (once, _), (twice, can_repeat) = fullest(jumps), fullest(matmul(jumps, jumps))
    resolved = xp.sqrt(floor / xp.sqrt(tol))
    # Pairs may be absent, as under a blockade, if that puts g² within `tol` of zero.
    lacks_pairs = can_repeat & (twice < resolved) & (once**2 < xp.sqrt(floor / tol))
    return ((once > 0) & ((once < resolved) | lacks_pairs)).any()
