"""A circuit's elements as the integers that the gate kernels read (native/circuits/circuit.cpp).

There a wire is numbered by the bit of an amplitude's index that holds it at the start.
"""

import enum
from collections.abc import Sequence

import numpy as np

from ..._arrays import Numbers, namespace
from ..elements import Record, Values
from ..library import KINDS
from ..lowering import Lowered

_FORMAT = 1
# The entries that the table keeps for a matrix on up to two qubits.
_SMALL_ENTRIES = 16


class Task(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    COUNT = 2
    PAULI_SUM = 3
    MARGINAL = 4
    SAMPLE = 5


def as_words(*parts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Integers of 64 bits as pairs of words, which JAX leaves whole in single precision too."""
    return np.concatenate([np.asarray(part, np.int64).ravel() for part in parts]).view(np.int32)


def heading(task: Task, qubits: int) -> np.ndarray:
    """The first words of every description."""
    return as_words([_FORMAT, task, qubits])


def described(circuit: Lowered, rows: np.ndarray) -> np.ndarray:
    """A whole circuit, of which element i finds its angle in `rows[i]`."""
    first_order = range(len(circuit.wires))[::-1]
    elements = np.arange(len(circuit.condition_of) - 1)
    return described_part(circuit, rows, elements, first_order, circuit.wires[::-1])


def on_bits(masks: np.ndarray, wires: Sequence[int]) -> np.ndarray:
    """Masks of wires as masks of bits, where bit i holds `wires[i]`. Other wires are left out."""
    return ((masks[:, None] >> np.array(wires, np.int64) & 1) << np.arange(len(wires))).sum(1)


def described_part(
    circuit: Lowered,
    rows: np.ndarray,
    chosen: np.ndarray,
    first_order: Sequence[int],
    last_order: Sequence[int],
) -> np.ndarray:
    """The `chosen` elements. The orders list wires from the least significant bit up.

    Controls on other wires are left out, so the caller must have checked them.
    """
    e, bit_of = circuit.elements, np.zeros(len(circuit.wires), np.int64)
    bit_of[list(first_order)] = range(len(first_order))

    def column(values: Numbers) -> np.ndarray:
        return np.array(np.asarray(values)[chosen], np.int64)

    # A measurement holds its two records in place of targets.
    measures = np.isin(chosen, [n.elements[0] for n in circuit.nodes if n.kind == "weigh"])
    records = column(e.low) * measures, column(e.high) * measures
    masks = np.column_stack([column(e.low), column(e.high)]) * ~measures[:, None]
    targets = bit_of[np.bitwise_count(np.maximum(masks, 1) - 1)].ravel().tolist()
    first_target, target_count = 2 * np.arange(len(chosen)), (masks > 0).sum(1)
    matrix = _SMALL_ENTRIES * column(e.matrix)
    is_leaf = column(e.matrix) >= len(KINDS)
    wide = _wide_unitaries(circuit)
    for i in np.flatnonzero(np.isin(chosen, list(wide))):
        matrix[i], wires = wide[chosen[i]]
        first_target[i], target_count[i], is_leaf[i] = len(targets), len(wires), True
        targets += bit_of[list(wires)].tolist()
    flags = measures, column(e.inverse), column(e.turns), is_leaf, column(e.factor)
    numbers = matrix, column(rows), column(circuit.condition_of), *records
    controls = (on_bits(column(x), first_order) for x in (e.mask, e.value))
    placing = *controls, first_target, target_count
    return as_words(
        [list(last_order).index(wire) for wire in first_order],
        [circuit.records, *circuit.conditions.shape[:3]],
        circuit.conditions,
        [len(targets), *targets, len(chosen)],
        np.column_stack([*flags, *numbers, *placing]),
    )


def _wide_unitaries(circuit: Lowered) -> dict[int, tuple[int, tuple[int, ...]]]:
    """By element, its first place among the `entries_of` all matrices, and its targets."""
    wide = sorted(
        (len(n.targets), n.elements[0], n.targets) for n in circuit.nodes if n.kind == "wide"
    )
    is_small = np.ones(len(circuit.condition_of), bool)
    is_small[[element for _, element, _ in wide]] = False
    small_count = max(len(KINDS), np.asarray(circuit.elements.matrix)[is_small].max() + 1)
    place, found = _SMALL_ENTRIES * int(small_count), {}
    for size, element, targets in wide:
        found[element], place = (place, targets[::-1]), place + 4**size
    return found


def entries_of(values: Values) -> Numbers:
    """Those of all matrices in one vector: the table's, and then the wide ones' by size."""
    stacks = [values.table, *(values.wide[size] for size in sorted(values.wide))]
    return namespace(stacks).concatenate([stack.ravel() for stack in stacks])


def with_entries(like: Values, angles: Numbers, entries: Numbers) -> Values:
    """The inverse of `entries_of`. Only the shapes of `like` count."""
    stacks, start = {}, like.table.size
    for size, stack in sorted(like.wide.items()):
        stacks[size], start = (
            entries[start : start + stack.size].reshape(stack.shape),
            start + stack.size,
        )
    return Values(angles, entries[: like.table.size].reshape(like.table.shape), stacks)


def packed(record: Record | None) -> Numbers:
    """As one real vector."""
    if record is None:
        return np.array([0.0, 0, 0, 1, 1, 1])
    return namespace(record).concatenate([x.astype(record.draws.dtype) for x in record])


def unpacked(vector: Numbers) -> Record:
    draws, chances, outcomes = vector[:-3].reshape(3, -1)
    return Record(draws, chances, outcomes.astype(np.int32), vector[-3:])
