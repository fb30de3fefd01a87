"""What `simulate` returns."""

from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from .._arrays import is_traced
from ..errors import BadValueError, Status, has_failed
from ..solvers.by_name import ByName
from ..solvers.result import Outcome

# The Frobenius norm of U†U − 1 beyond which a matrix is not taken for a gate.
MOST_DEFECT = 0.1

_CAUSES = {
    Status.BAD_OPERATOR: (
        "an angle, a matrix or an observable's weight is not finite, or a gate's matrix is far "
        f"from unitary, with ‖U†U − 1‖ above {MOST_DEFECT}"
    ),
    Status.BAD_STATE: "`psi0` is zero, or its norm is not finite or too extreme to square",
    Status.BAD_OPTION: "`tol` must be positive and finite",
}


def refusal(status: Status, where: str = "", cause: str | None = None) -> BadValueError:
    return BadValueError(f"{where}{cause or _CAUSES.get(status, status.message)}.", status)


class Simulation(Outcome):
    """The outcome of a circuit. Under `vmap` or in a sweep, every array gains the batch axes.

    If the circuit measures on the way, `state` is that of the first shot, and `expect` and
    `marginals` are means over the shots.

    Attributes:
        state: The ket before the final measurements.
        expect: Each observable's value, by name.
        marginals: The probabilities of each list of qubits, by name, the first most significant.
        bits: `(shots, bits)` classical bits, or None without shots. A failed member's are −1.
        error: An estimate, on the high side, of the state's error from rounding and from
            matrices that are not quite unitary. With measurements on the way it is the root mean
            square over the shots.
        status: A `Status` code.
        tol: The error that was asked for.
    """

    state: Array
    expect: dict[Any, Array] = eqx.field(converter=ByName)
    marginals: dict[Any, Array] = eqx.field(converter=ByName)
    bits: Array | None
    error: Array
    status: Array
    tol: Array
    _stats: tuple[tuple[str, Any], ...] = eqx.field(static=True, kw_only=True)

    @property
    def stats(self) -> dict[str, Any]:
        """The `"passes"` over the state, and the `"swaps"` of a local qubit with a global one.

        They follow the `"engine"` and the `"method"`. A hybrid run adds, by device, its `"shares"`
        of the work and the most bytes it `"held"` between stages.
        """
        counts = {name: dict(x) if isinstance(x, tuple) else x for name, x in self._stats}
        return super().stats | counts

    def counts(self) -> dict[str, int]:
        """How often each string of bits came, with bit 0 on the left."""
        if self.bits is None:
            raise ValueError("there are no counts without `shots`. Pass it to `simulate`")
        if is_traced(self.bits) or self.bits.ndim != 2:
            raise ValueError("`counts` needs the values of one run. Under a transform, use `bits`")
        if has_failed(np.asarray(self.status)):
            self.check()
        digits = np.ascontiguousarray(np.asarray(self.bits) + np.int8(ord("0")))
        strings, counts = np.unique(digits.view(f"S{digits.shape[1]}"), return_counts=True)
        return {string.decode(): int(n) for string, n in zip(strings, counts, strict=True)}

    def _failure(self, status: Status, where: str) -> Exception:
        return refusal(status, where)

    @property
    def _cure(self) -> str:
        double = "`qd.set_precision('double')` or " * (self.error.dtype == np.float32)
        return (
            "It counts every gate's rounding, how far arbitrary matrices are from unitary, and the "
            f"rounding of a `psi0` that was made in single precision: use {double}a larger `tol`"
        )

    @property
    def _contents(self) -> str:
        shots = "no shots" if self.bits is None else f"bits {self.bits.shape}"
        return f"state {self.state.shape}, {shots}, expect {list(self.expect)}"
