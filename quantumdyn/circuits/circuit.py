"""A circuit: which gates act where is static, and their angles and matrices are leaves."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from .._arrays import Numbers, as_integer, as_numbers, fresh, is_traced, namespace
from .library import GATES


class Operation(NamedTuple):
    """A standard gate, `unitary`, `measure`, `reset`, or one of the marks `if`, `else`, `end`.

    An `if` holds when `bits` have the `values`, or with `inverse` when they have not.
    """

    name: str
    qubits: tuple[int, ...] = ()
    controls: tuple[tuple[int, int], ...] = ()  # each a qubit and its value
    inverse: bool = False
    bits: tuple[int, ...] = ()
    values: tuple[int, ...] = ()

    @property
    def is_gate(self) -> bool:
        return self.name in GATES or self.name == "unitary"

    @property
    def angle_count(self) -> int:
        return GATES[self.name].angles if self.name in GATES else 0

    @property
    def all_qubits(self) -> tuple[int, ...]:
        return (*self.qubits, *(q for q, _ in self.controls)) if self.controls else self.qubits


@dataclass(eq=False)
class Gates:
    """Operations for a `Circuit`, with runs of their angles and stacks of their matrices."""

    operations: Sequence[Operation]
    angles: Sequence[Numbers] = ()
    matrices: Sequence[Numbers] = ()

    def __repr__(self) -> str:
        return f"Gates({_by_name(self.operations)})"

    def all_angles(self) -> Numbers:
        # Concrete runs are joined first, so that they add nothing to a traced program.
        """Every gate's angles, in the order of the gates, as one vector."""
        runs = itertools.groupby(self.angles, lambda run: isinstance(run, np.ndarray))
        return _joined([_joined(list(group)) for _, group in runs] or [np.zeros(0)])

    def stacks(self) -> tuple[Numbers, ...]:
        """The arbitrary unitaries, as one stack for each size, the smallest first."""
        sizes = sorted({stack.shape[-1] for stack in self.matrices})
        return tuple(_joined([m for m in self.matrices if m.shape[-1] == size]) for size in sizes)


def _by_name(operations: Sequence[Operation]) -> dict[str, int]:
    return dict(Counter(op.name for op in operations if op.name not in ("else", "end")))


def _joined(arrays: list[Numbers]) -> Numbers:
    return arrays[0] if len(arrays) == 1 else namespace(arrays).concatenate(fresh(arrays))


def as_indices(given: Any, name: str) -> tuple[int, ...]:
    """From one qubit or bit, or a sequence of them."""
    if type(given) is int and given >= 0:
        return (given,)
    listed = given if not is_traced(given) and np.ndim(given) == 1 else [given]
    return tuple(as_integer(index, name) for index in listed)


def as_gates(given: Any, name: str = "gates") -> Gates:
    """From gates, circuits, and lists of those to any depth."""
    operations: list[Operation] = []
    angles: list[Numbers] = []
    matrices: list[Numbers] = []

    def add(item: Any) -> None:
        if isinstance(item, Gates):
            operations.extend(item.operations)
            angles.extend(item.angles)
            matrices.extend(item.matrices)
        elif isinstance(item, Circuit):
            add(Gates(item._structure.operations, [item.angles], item.matrices))
        elif isinstance(item, Iterable) and not isinstance(item, str | set | dict):
            for inner in item:
                add(inner)
        else:
            raise ValueError(
                f"`{name}` must list gates like `qd.circuits.gates.h(0)`, or circuits, got {item!r}"
            )

    add(given)
    return Gates(operations, angles, matrices)


class Structure:
    """All that is static in a circuit, hashed only once."""

    def __init__(self, qubits: int, bits: int, operations: Sequence[Operation]) -> None:
        self.qubits, self.bits, self.operations = qubits, bits, tuple(operations)
        self._key = (qubits, bits, self.operations)
        self._hash = hash(self._key)
        self.angle_count = sum(operation.angle_count for operation in operations)
        self.measures = any(operation.name == "measure" for operation in operations)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._key == other._key

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process hashes strings differently.
        return Structure, self._key

    def __repr__(self) -> str:
        return f"{self.qubits} qubits, {self.bits} bits, {len(self.operations)} operations"


class Circuit(eqx.Module):
    """`gates` on a number of `qubits`, of which qubit 0 is the most significant.

    It is a pytree of `angles` and `matrices`, so new values compile nothing. Give an optimiser only
    the angles, or it would vary the matrices too.

    Args:
        qubits: The number of qubits.
        gates: Those of `qd.circuits.gates`, other circuits, and lists of either.
        bits: The number of classical bits, by default enough for those that the gates use.

    Attributes:
        angles: Every gate's angles, in the order of the gates, as one vector.
        matrices: The arbitrary unitaries, as one stack for each size, the smallest first.

    Examples:
        >>> g = qd.circuits.gates
        >>> qd.circuits.Circuit(2, [g.ry(0.5, 0), g.cx(0, 1)])
        Circuit(2 qubits, 0 bits, 2 operations)
    """

    angles: Numbers
    matrices: tuple[Numbers, ...]
    _structure: Structure = eqx.field(static=True)

    def __init__(self, qubits: int, gates: Any = (), *, bits: int | None = None) -> None:
        qubits, joined = as_integer(qubits, "qubits", least=1), as_gates(gates)
        distinct = set(joined.operations)
        for operation in distinct:
            if (highest := max(operation.all_qubits, default=0)) >= qubits:
                raise ValueError(
                    f"`{operation.name}` acts on qubit {highest}, but the circuit's qubits are "
                    f"0 to {qubits - 1}"
                )
        used = 1 + max((bit for operation in distinct for bit in operation.bits), default=-1)
        bits = used if bits is None else as_integer(bits, "bits", least=used)
        self.angles, self.matrices = joined.all_angles(), joined.stacks()
        self._structure = Structure(qubits, bits, joined.operations)

    @property
    def qubits(self) -> int:
        """The number of qubits."""
        return self._structure.qubits

    @property
    def bits(self) -> int:
        """The number of classical bits."""
        return self._structure.bits

    def gate_counts(self) -> dict[str, int]:
        """How many operations there are of each name. `to_qasm` lists them in order."""
        return _by_name(self._structure.operations)

    def with_angles(self, angles: Any) -> "Circuit":
        """The same gates with other angles. This costs the same at any depth."""
        angles = as_numbers(angles, "angles", real=True, ndim=1)
        if angles.shape != self.angles.shape:
            raise ValueError(
                f"`angles` must have the circuit's shape {self.angles.shape}, got {angles.shape}"
            )
        return eqx.tree_at(lambda circuit: circuit.angles, self, angles)

    def __repr__(self) -> str:
        return f"Circuit({self._structure!r})"


def as_circuit(circuit: Any) -> Circuit:
    """The argument of that name, with the leaves of one circuit."""
    if not isinstance(circuit, Circuit):
        raise ValueError(
            f"`circuit` must be a `qd.circuits.Circuit`, got {type(circuit).__name__}. OpenQASM "
            "is read by `qd.circuits.from_qasm`"
        )
    expected = circuit._structure.angle_count
    if np.shape(circuit.angles) != (expected,):
        raise ValueError(
            f"`circuit` must hold {expected} angles, got shape {np.shape(circuit.angles)}. To "
            "batch, use `jax.vmap` or `qd.sweep`"
        )
    return circuit
