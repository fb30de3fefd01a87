"""The infidelity that classical noise adds to a gate, as a term of a loss."""

from jax import Array
from jax.typing import ArrayLike

from ..noise.infidelities import Noises, infidelity
from ..operators.driven import TimeOperatorLike
from ..operators.inputs import NumbersLike
from .subspaces import Levels


def noise_infidelity(
    H: TimeOperatorLike,
    times: NumbersLike,
    noises: Noises,
    *,
    subspace: Levels | None = None,
    kets: NumbersLike | None = None,
    tol: ArrayLike | None = None,
    slices: int | None = None,
) -> Array:
    """The mean infidelity that weak noises add to the motion under `H`, from its filter functions.

    `noises` has a pair `(A, S)` for each independent term δ(t)A with the spectrum S. This is the
    `value` of `qd.noise.infidelity`, which describes the options. It knows no target, so add it to
    `gate_infidelity`. Sweeps and `optimize` see its status as they see that of a solve.

    Returns:
        The number Σ ∫ S(ω) F(ω) dω / 2π.

    Examples:
        >>> noises = [(qd.sigmaz() / 2, qd.noise.White(1e-3))]
        >>> print(f"{qd.control.noise_infidelity(qd.sigmax(), [0, 3], noises):.6f}")  # S · T / 6
        0.000500
    """
    return infidelity(H, times, noises, subspace=subspace, kets=kets, tol=tol, slices=slices).value
