"""A user's list `[(A, bath), ...]`, checked. Each pair adds A ⊗ B for a bath of its own."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jax.typing import ArrayLike

from .._arrays import is_traced
from ..operators.constant import Operator, asoperator, common_dims
from ..operators.driven import TimeOperator, TimeOperatorLike, as_time_operator
from ..operators.symmetry import seen_hermitian
from .base import Bath
from .custom import Exponentials, Spectrum
from .thermal import DrudeLorentz, Ohmic, Underdamped

# A bath, a function S(ω), or one of QuTiP's bosonic environments.
BathLike: TypeAlias = Bath | Callable[..., ArrayLike] | object
CouplingsLike: TypeAlias = Sequence[tuple[TimeOperatorLike, BathLike]]

# The largest ω·tMax to which QuTiP transforms a correlation function. Its FFT has 2.5 times as
# many points.
_MOST_PHASE = 4e4


class Coupling(NamedTuple):
    """A Hermitian operator of the system, and the bath that it couples to."""

    operator: TimeOperator
    bath: Bath


def as_couplings(couplings: CouplingsLike, H: TimeOperator) -> tuple[Coupling, ...]:
    """A traced operator is asserted to be Hermitian, which `terms_status` then checks."""
    if not isinstance(couplings, list | tuple):
        raise ValueError(
            f"`couplings` must be a list of pairs `(A, bath)`, got {type(couplings).__name__}"
        )
    pairs = [_with_its_operator(x) for x in couplings]
    if len(pairs) == 2 and any(map(_is_bath, pairs)):
        raise ValueError("`couplings` must be a list of pairs. Write one as `[(A, bath)]`")
    return tuple(_as_coupling(pair, f"couplings[{i}]", H) for i, pair in enumerate(pairs))


def _with_its_operator(x: tuple[TimeOperatorLike, BathLike]) -> tuple[TimeOperatorLike, BathLike]:
    """A `BosonicBath` of QuTiP's hierarchy holds its operator, and so stands for a pair."""
    heom = sys.modules.get("qutip.solver.heom")
    return (x.exponents[0].Q, x) if heom is not None and isinstance(x, heom.BosonicBath) else x


def _as_coupling(pair: tuple[TimeOperatorLike, BathLike], name: str, H: TimeOperator) -> Coupling:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ValueError(f"`{name}` must be a pair `(A, bath)`, got {type(pair).__name__}")
    if _is_bath(pair[0]):
        raise ValueError(f"`{name}` must be `(A, bath)`, with the operator first")
    A = as_time_operator(pair[0], f"{name}[0]")
    common_dims(H, A, f"`H` and `{name}[0]`")
    for signal, a in A._terms:
        is_hermitian = a.hermitian or is_traced(a) or seen_hermitian(a._kernel)
        if not is_hermitian or not (signal is None or signal.is_real):
            raise ValueError(
                f"`{name}[0]` must be Hermitian, term by term. For an exchange of quanta through "
                "`a`, couple to `a + a.dag()`, or under a complex signal to `qd.plus_hc(signal * "
                "a)`"
            )
    return Coupling(A._map(_as_hermitian), as_bath(pair[1], f"{name}[1]"))


def _as_hermitian(a: Operator) -> Operator:
    return asoperator(a, hermitian=True) if is_traced(a) else dataclasses.replace(a, hermitian=True)


def _is_bath(x: object) -> bool:
    qutip = sys.modules.get("qutip")
    return isinstance(x, Bath) or (qutip is not None and isinstance(x, qutip.BosonicEnvironment))


def as_bath(x: BathLike, name: str = "bath") -> Bath:
    """A bath from one of ours, from a function S(ω), or from one of QuTiP's environments."""
    if isinstance(x, Bath):
        return x
    if _is_bath(x):
        return _from_qutip(x, name)
    if (qutip := sys.modules.get("qutip")) is not None and isinstance(x, qutip.Coefficient):
        # Called as S(ω), it would take the frequency for its time.
        raise ValueError(
            f"`{name}` is a QuTiP `Coefficient`, which is a function of time. Pass "
            "`lambda w: c(0, w=w).real`, or for an array `qd.baths.Spectrum.table`"
        )
    if callable(x) and not hasattr(x, "shape"):
        return Spectrum(x)
    raise ValueError(
        f"`{name}` must be a bath from `qd.baths`, a function S(omega) or one of QuTiP's bosonic "
        f"environments, got {type(x).__name__}"
    )


def _from_qutip(environment: object, name: str) -> Bath:
    qutip, given = sys.modules["qutip"], vars(environment)
    if isinstance(environment, qutip.ExponentialBosonicEnvironment):
        terms = np.array([(own.coefficient, own.exponent) for own in given["exponents"]], complex)
        return Exponentials(*terms.reshape(-1, 2).T)
    named = qutip.DrudeLorentzEnvironment, qutip.UnderDampedEnvironment, qutip.OhmicEnvironment
    if isinstance(environment, named) and given["T"] is None:
        raise ValueError(f"`{name}` has no temperature. Give the environment its `T`")
    if isinstance(environment, qutip.DrudeLorentzEnvironment):
        return DrudeLorentz(given["lam"], given["gamma"], given["T"])
    if isinstance(environment, qutip.UnderDampedEnvironment):
        return Underdamped(abs(given["lam"]), given["gamma"], given["w0"], given["T"])
    if isinstance(environment, qutip.OhmicEnvironment):
        return Ohmic(given["alpha"], given["wc"], given["T"], power=given["s"])
    assert isinstance(environment, qutip.BosonicEnvironment)
    if given.get("tMax"):
        return Spectrum(_Within(environment.power_spectrum, _MOST_PHASE / given["tMax"]))
    # A table is held as one of SciPy's splines.
    if given.get("wMax") and any(hasattr(x, "extrapolate") for x in given.values()):
        return Spectrum(_Within(environment.power_spectrum, given["wMax"]))
    return Spectrum(environment.power_spectrum)


@dataclasses.dataclass(frozen=True)
class _Within:
    """A spectrum of QuTiP's, and zero beyond the frequency up to which that means something.

    QuTiP extrapolates a table as a cubic. It transforms a correlation function on a grid that
    reaches the last frequency that it is given, so the highest one is always put there.
    """

    spectrum: Callable[[np.ndarray], np.ndarray]
    highest: float

    def __call__(self, omega: np.ndarray) -> np.ndarray:
        omega = np.asarray(omega)
        values = self.spectrum(np.append(omega.clip(-self.highest, self.highest), self.highest))
        return np.where(abs(omega) <= self.highest, values[:-1].reshape(omega.shape), 0)
