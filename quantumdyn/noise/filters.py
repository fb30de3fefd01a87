"""The filter function of a gate: how much each frequency of a noise harms it.

    F(ω) = |∫ r(t) exp(iωt) dt|²,  so that the mean infidelity is ∫ S(ω) F(ω) dω / 2π.

r(t) is the response of `response.py`. It is real, so F is even.
"""

import math
from collections.abc import Mapping

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import (
    Numbers,
    all_finite,
    as_numbers,
    is_traced,
    namespace,
    numpy_rules,
    without_derivatives,
)
from .._precision import is_double
from ..errors import Status, in_sequence
from ..operators.driven import TimeOperatorLike
from ..operators.inputs import NumbersLike
from ..solvers.arguments import as_tol, worst_failed
from ..solvers.result import Outcome
from .response import (
    DEFAULT_SLICES,
    MOST_SLICES,
    Levels,
    Response,
    as_gate,
    finished,
    refined,
    responses,
)
from .spectra import as_real


class FilterFunction(Outcome):
    """The outcome of `filter_function`. `stats` has the number of `"slices"`.

    Attributes:
        omegas: The angular frequencies.
        values: F at each, with a first axis for the operators if a list of them was given.
        error: An estimate, on the high side, of the largest error of √F. It is relative to the
            bound ∫ ‖A‖ dt / √d on √F, with the Frobenius norm and d levels in the subspace.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    omegas: Array
    values: Array
    error: Array
    status: Array
    tol: Array
    _slices: int = eqx.field(static=True)

    @property
    def _numbers(self) -> Mapping[str, Array | int]:
        return {**super()._numbers, "slices": self._slices}

    @property
    def _cure(self) -> str:
        return (
            f"Use more than {self._slices} `slices`, so that π · slices / duration is well above "
            "`omegas` and the frequencies of the motion, or a larger `tol`"
        )

    @property
    def _contents(self) -> str:
        return f"values {self.values.shape}"


def filter_function(
    H: TimeOperatorLike,
    times: NumbersLike,
    A: TimeOperatorLike | list[TimeOperatorLike],
    omegas: NumbersLike,
    *,
    subspace: Levels | None = None,
    kets: NumbersLike | None = None,
    tol: ArrayLike | None = None,
    slices: int | None = None,
) -> FilterFunction:
    """F(ω), such that a weak noise δ(t) in H + δ(t)A costs the infidelity ∫ S(ω) F(ω) dω / 2π.

    That is the average gate infidelity, with leakage, against the motion without noise.

    On d levels with no leakage, F(ω) = ‖∫ B(t) exp(iωt) dt‖² / (d + 1) in the Frobenius norm, where
    B is the traceless part of U†AU, and U the propagator of `H`.

    Args:
        H: A Hermitian operator, or a sum of signal × operator.
        times: The gate runs from the first to the last.
        A: The Hermitian operator that the noise multiplies, constant or not, or a list of them.
        omegas: A vector of angular frequencies.
        subspace: The levels that the gate acts on, as indices or as labels such as (0, 1). For
            qubits the default is all, and otherwise they must be given.
        kets: In place of `subspace`, its orthonormal basis as columns. For a single ket, the
            infidelity is that of the state which begins as it.
        tol: The largest error of √F, relative to its bound. The default is 1e-5 in double
            precision and 1e-3 in single.
        slices: The resolution in time. Frequencies above π · slices / duration are out of reach.
            By default a plain call takes as many as `tol` needs. A traced one takes 256, or more
            if concrete `omegas` and `times` call for them, and is NaN beyond their reach.

    Returns:
        A `FilterFunction`, whose `values` are `(len(omegas),)`, or for a list
            `(len(A), len(omegas))`.

    Examples:
        >>> found = qd.noise.filter_function(0 * qd.sigmax(), [0, 3], qd.sigmaz() / 2, [0.0])
        >>> print(f"{found.values[0]:.4f}")  # T² / 6
        1.5000
    """
    operators = _by_name(A)
    with numpy_rules():
        gate = as_gate(H, operators, times, subspace, kets)
    frequencies = as_numbers(omegas, "omegas", real=True, ndim=1)
    if len(frequencies) == 0 or not (is_traced(frequencies) or np.isfinite(frequencies).all()):
        raise ValueError(f"`omegas` must be one or more finite frequencies, got {frequencies}")
    wanted = as_tol((1e-5 if is_double() else 1e-3) if tol is None else tol)

    # The slices that bring the highest frequency into the band.
    needed, first = abs(frequencies).max() * (gate.duration / np.pi), DEFAULT_SLICES
    if not is_traced(needed):
        if needed > (MOST_SLICES if slices is None else slices):
            raise ValueError(
                f"`omegas` up to {abs(frequencies).max():.3g} need `slices` of at least "
                f"{math.ceil(needed)} for this duration"
            )
        first = min(max(first, math.ceil(4 * needed)), MOST_SLICES)

    @numpy_rules()
    def attempt(count: int) -> FilterFunction:
        found, solved, status = responses(gate, count, wanted)
        # Only traced frequencies can lie beyond the band.
        in_band = abs(frequencies) * (gate.duration / np.pi) <= count
        reached = namespace(in_band).where(in_band, frequencies, 0.0)
        powers, errors = zip(*(_power(response, reached) for response in found), strict=True)
        xp = namespace(powers, errors)
        error = xp.where(in_band.all(), xp.stack(errors).max(), np.inf)
        is_finite = worst_failed({Status.BAD_OPTION: all_finite(frequencies)})
        values = powers[0] if "A" in operators else xp.stack(powers)
        (values,), error, status, tol = finished(
            [values], error, wanted, in_sequence(is_finite, status)
        )
        if is_traced(in_band):
            values = values * xp.where(in_band, 1.0, np.nan)
        return FilterFunction(
            as_real(frequencies),
            values,
            error,
            status,
            tol,
            count,
            _seen=solved._seen,
            _method="Kronrod",
            _engine=solved._engine,
        )

    return refined(attempt, slices, first)


def _power(response: Response, omegas: Numbers) -> tuple[Numbers, Numbers]:
    """F for one operator, and the error of √F against its bound."""
    F, root_error = response.power(omegas)
    xp = namespace(root_error, response)
    bound = without_derivatives(response.weights * response.sizes).sum()
    error = root_error.max() / xp.where(bound > 0, bound, 1.0) + response.relative_error
    return F, xp.where(response.is_resolved, error, np.inf)


def _by_name(A: TimeOperatorLike | list[TimeOperatorLike]) -> Mapping[str, object]:
    """One operator as "A", or each of several by its place."""
    if not isinstance(A, list | tuple):
        return {"A": A}
    if len(A) == 0:
        raise ValueError("`A` must be an operator or a list of them, got an empty list")
    holds_rows = isinstance(A[0], list | tuple | np.ndarray) and np.ndim(A[0]) == 1
    return {"A": A} if holds_rows else {f"A[{i}]": a for i, a in enumerate(A)}
