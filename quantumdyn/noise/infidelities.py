"""The mean infidelity of a gate under weak Gaussian noises, to second order in them.

    I = Σ ∫₀^∞ S(ω) F(ω) dω / π,  summed over independent noises.

Up to the bandwidth W this is a sum over the modes of `modes.py`. The weight that F has beyond W is
known from Parseval's theorem, ∫₀^∞ F dω / π = ∫ |r(t)|² dt. It is spread as 1/ω², which is the tail
that the two ends of the gate give. However it is really spread, S there lies between its extremes,
which bounds the error. So white noise has none from the bandwidth.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import Numbers, namespace, numpy_rules, without_derivatives
from .._precision import is_double
from ..operators.driven import TimeOperatorLike
from ..operators.inputs import NumbersLike
from ..solvers.arguments import as_tol
from ..solvers.result import Outcome
from .modes import modes_above_band, modes_in_band
from .response import DEFAULT_SLICES, Levels, Response, as_gate, finished, refined, responses
from .spectra import NoiseSpectrum, SpectrumLike, as_spectrum

Noises: TypeAlias = Sequence[tuple[TimeOperatorLike, SpectrumLike]]


class Infidelity(Outcome):
    """The outcome of `infidelity`. `stats` has the number of `"slices"`.

    Attributes:
        value: The mean infidelity, to second order in the noises.
        contributions: The part of it from each noise.
        error: An estimate, on the high side, of the relative error of `value`. A value below 1e-10,
            or 1e-6 in single precision, counts as that large. Higher orders in the noise are no
            part of it.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    value: Array
    contributions: Array
    error: Array
    status: Array
    tol: Array
    _slices: int = eqx.field(static=True)

    @property
    def _numbers(self) -> Mapping[str, Array | int]:
        return {**super()._numbers, "slices": self._slices}

    @property
    def _cure(self) -> str:
        rounding = ", double precision" if self.error.dtype == np.float32 else ""
        return (
            f"Use more than {self._slices} `slices`, so that π · slices / duration is well above "
            f"the frequencies of the motion{rounding} or a larger `tol`. A spectrum needs cut-offs "
            "where it diverges, and `edges` if it has many narrow lines"
        )

    @property
    def _contents(self) -> str:
        values = np.asarray(self.value)
        return f"value {values:.4g}" if values.ndim == 0 else f"value {values.shape}"


def infidelity(
    H: TimeOperatorLike,
    times: NumbersLike,
    noises: Noises,
    *,
    subspace: Levels | None = None,
    kets: NumbersLike | None = None,
    tol: ArrayLike | None = None,
    slices: int | None = None,
) -> Infidelity:
    """The mean infidelity that weak noises add to a gate: Σ ∫ S(ω) F(ω) dω / 2π over all ω.

    It is the average gate infidelity, with leakage, of H + Σ δ(t)A against H alone. It is of second
    order in the noises, so it holds while they turn the state by much less than a radian.

    Args:
        H: A Hermitian operator, or a sum of signal × operator.
        times: The gate runs from the first to the last.
        noises: A pair `(A, S)` for each independent noise: the Hermitian operator that it
            multiplies, constant or not, and its spectrum.
        subspace: The levels that the gate acts on, as indices or as labels such as (0, 1). For
            qubits the default is all, and otherwise they must be given.
        kets: In place of `subspace`, its orthonormal basis as columns. For a single ket, the
            infidelity is that of the state which begins as it.
        tol: The largest relative error. The default is 1e-3 in double precision and 1e-2 in single.
        slices: The resolution in time, for a bandwidth of π · slices / duration. By default a plain
            call takes as many as `tol` needs, and a traced one 256.

    Returns:
        An `Infidelity`, with the number in `value`, and `(len(noises),)` `contributions`.

    Examples:
        >>> noises = [(qd.sigmaz() / 2, qd.noise.White(1e-3))]
        >>> print(f"{qd.noise.infidelity(qd.sigmax(), [0, 3], noises).value:.6f}")  # S · T / 6
        0.000500
    """
    is_list = isinstance(noises, list | tuple) and len(noises) > 0
    if not is_list or not all(isinstance(x, list | tuple) and len(x) == 2 for x in noises):
        raise ValueError("`noises` must be a list of pairs (operator, spectrum), as in [(A, S)]")
    operators = {f"noises[{i}][0]": A for i, (A, _) in enumerate(noises)}
    spectra = {f"noises[{i}][1]": S for i, (_, S) in enumerate(noises)}
    converted = {name: as_spectrum(S, name) for name, S in spectra.items()}
    with numpy_rules():
        gate = as_gate(H, operators, times, subspace, kets)
    wanted = as_tol((1e-3 if is_double() else 1e-2) if tol is None else tol)

    @numpy_rules()
    def attempt(count: int) -> Infidelity:
        found, solved, status = responses(gate, count, wanted)
        integrals = [
            _overlap(response, S, gate.duration, name)
            for response, (name, S) in zip(found, converted.items(), strict=True)
        ]
        xp = namespace(integrals)
        parts, errors = (xp.stack(column) for column in zip(*integrals, strict=True))
        size = xp.maximum(without_derivatives(parts).sum(), 1e-10 if is_double() else 1e-6)
        (value, parts), error, status, tol = finished(
            [parts.sum(), parts], errors.sum() / size, wanted, status
        )
        return Infidelity(
            value,
            parts,
            error,
            status,
            tol,
            count,
            _seen=solved._seen,
            _method="Kronrod",
            _engine=solved._engine,
        )

    return refined(attempt, slices, DEFAULT_SLICES)


def _overlap(
    response: Response, S: NoiseSpectrum, duration: Numbers, name: str
) -> tuple[Numbers, Numbers]:
    """∫₀^∞ S F dω / π for one noise, and its absolute error."""
    modes = modes_in_band(S, duration, response.slices, name)
    above = modes_above_band(S, duration, response.slices, name)
    F, root_error = (x.reshape(modes.omegas.shape) for x in response.power(modes.omegas.ravel()))
    xp = namespace(F, modes, above)

    squares = (response.values**2).sum(1)
    total = (response.weights * squares).sum()
    remainder = total - (modes.weights * F).sum()
    # The shares of a tail 1/ω², written so that nothing overflows in single precision.
    bandwidth = np.pi / response.slice_width
    shares = (above.weights / above.omegas) * (bandwidth / above.omegas)
    tail_density = (shares * above.densities).sum() / shares.sum()
    value = (modes.variances * F).sum() + tail_density * remainder

    response, modes, above, F, squares, remainder, tail_density = without_derivatives(
        (response, modes, above, F, squares, remainder, tail_density)
    )
    least, largest = above.extremes
    from_tail = abs(remainder) * xp.maximum(largest - tail_density, tail_density - least)
    from_tail += largest * abs((response.error_weights * squares).sum())
    from_spectrum = (modes.uncertainties * F.max(1)).sum()

    # The root of the integral is a norm of r(t), so the errors of r add to it as norms do. An error
    # of r with a known size has at most its L¹ norm at each frequency, and its L² norm in all.
    wrong = response.relative_error * response.sizes
    at_each, in_all = (response.weights * wrong).sum(), (response.weights * wrong**2).sum()
    from_solve = xp.minimum(modes.variances.sum() * at_each**2, modes.extremes[1] * in_all)
    root = (modes.variances * root_error**2).sum() ** 0.5 + (from_solve + largest * in_all) ** 0.5
    from_response = root * (2 * abs(without_derivatives(value)) ** 0.5 + root)
    error = from_tail + from_spectrum + from_response
    return value, namespace(error, response).where(response.is_resolved, error, np.inf)
