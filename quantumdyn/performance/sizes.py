"""A workload known only by its sizes."""

import dataclasses
from typing import Any

import numpy as np

from .._arrays import as_integer
from ..circuits import Circuit, gates
from ..circuits.arguments import require_countable
from ..equations.lindblad import mesolve
from ..equations.schrodinger import sesolve
from ..operators.library import destroy, number
from ..signals import Cosine


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    """`qubits` and `depth` for a circuit, or `dimension` and `steps` for a solve.

    The circuit has `depth` layers of two rotations on each qubit and a row of `cz` on neighbours.
    The solve is that of a driven oscillator, as a ket, or if `open` as a density matrix with decay.

    Examples:
        >>> machine = qd.performance.Machine.preset("H100")
        >>> found = qd.performance.predict(qd.performance.Sizes(qubits=30, depth=10), machine)
        >>> print(found.peak_bytes >= 16 * 2**30)  # an amplitude takes 16 bytes
        True
    """

    qubits: int | None = None
    depth: int | None = None
    dimension: int | None = None
    steps: int | None = None
    open: bool = False

    def __post_init__(self) -> None:
        given = [name for name, x in dataclasses.asdict(self).items() if x is not None]
        if given[:-1] not in (["qubits", "depth"], ["dimension", "steps"]) or (
            self.open and self.qubits is not None
        ):
            raise ValueError("give `qubits` and `depth`, or `dimension`, `steps` and maybe `open`")
        for name in given[:-1]:
            as_integer(getattr(self, name), name, least=2 if name == "dimension" else 1)

    def _example(self) -> Any:
        if self.qubits is None or self.depth is None:
            return self._solve
        require_countable(self.qubits)
        every = range(self.qubits)
        turns = [gates.rx(1.0, every), gates.rz(1.0, every)]
        rows = [[gates.cz(q, q + 1) for q in every[first:-1:2]] for first in range(2)]
        return Circuit(self.qubits, [[turns, rows[layer % 2]] for layer in range(self.depth)])

    @property
    def _levels(self) -> int:
        """Those of the example, which must be small enough to inspect on any machine."""
        return min(self.dimension or 1, 512 if self.open else 1 << 17)

    @property
    def _scale(self) -> float:
        return ((self.dimension or 1) / self._levels) ** (1 + self.open)

    def _solve(self, detuning: Any) -> Any:
        n = self._levels
        a, start = destroy(n), np.eye(1, n)[0]
        H = (1 + detuning) * number(n) / n + Cosine(n**-0.5, 1.0) * (a + a.dag())
        if self.open:
            return mesolve(H, start, [0, 100], [a], rates=[0.1 / n], save_states=False).final
        return sesolve(H, start, [0, 100], save_states=False).final
