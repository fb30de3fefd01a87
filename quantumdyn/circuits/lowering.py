"""From a circuit's operations to elements, which the kernels know, and nodes, which are ordered.

A *wire* is where a qubit's value is held. A swap only exchanges two qubits' wires. Each measurement
in the midst of a circuit writes a *record* of its own, so that conditions never see one change.
"""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from .circuit import Operation, Structure
from .library import EXACT_KINDS, FIXED_PHASES, GATES, KINDS, Part

_KIND_NUMBERS = {name: number for number, name in enumerate(KINDS)}
_NodeKind = Literal["dense", "diagonal", "wide", "weigh"]
# Records, their values, and whether they are to have them.
_Test = tuple[tuple[int, ...], tuple[int, ...], bool]


class Element(NamedTuple):
    """A matrix on up to two wires under controls. Sets of wires are masks."""

    matrix: int = _KIND_NUMBERS["one"]  # in the table; or of a wide unitary, in its stack
    inverse: int = 0
    turns: int = 0
    low: int = 0
    high: int = 0
    mask: int = 0
    value: int = 0
    factor: int = 0  # 1 or 2 to apply the last measurement's factor for outcome 0 or 1
    angle: int = -1  # counted among its gate's
    scale: float = 0.0
    fixed_angle: float = 0.0
    roundings: float = 0.0


@dataclass(slots=True)
class Node:
    """Elements that are placed together. Nodes commute on a wire that is a control of both."""

    kind: _NodeKind
    targets: tuple[int, ...]
    controls: tuple[int, ...]
    target_mask: int
    mask: int
    elements: list[int]


class Lowered(NamedTuple):
    """`conditions` is `(condition, test, bit, 3)`: a record, its value, and the test's answer."""

    nodes: list[Node]
    elements: Element  # of arrays, with `angle` counted through the whole circuit
    condition_of: np.ndarray
    conditions: np.ndarray
    wires: tuple[int, ...]  # of each qubit, at the end
    records: int
    bit_records: tuple[int, ...]  # record 0 is never written, and reads 0
    bit_qubits: tuple[int, ...]  # of the final measurements, or -1


def _mask(wires: tuple[int, ...]) -> int:
    return sum(1 << wire for wire in wires)


def _control_masks(controls: tuple[tuple[int, int], ...]) -> tuple[int, int]:
    return sum(1 << wire for wire, _ in controls), sum(value << wire for wire, value in controls)


def _element(part: Part, operation: Operation) -> Element:
    wires, inverse = operation.qubits, part.inverse != operation.inverse
    own = (*((wires[q], 1) for q in part.ones), *((wires[q], 0) for q in part.zeros))
    mask, value = _control_masks(own + operation.controls)
    sign, turns = -1 if inverse else 1, part.angle is not None
    return Element(
        matrix=_KIND_NUMBERS[part.kind],
        inverse=inverse and not turns,
        turns=turns,
        low=0 if part.target is None else 1 << wires[part.target],
        mask=mask,
        value=value,
        angle=-1 if part.angle is None else part.angle,
        scale=sign * part.scale * turns,
        fixed_angle=sign * FIXED_PHASES.get(part.kind, 0.0),
        roundings=(part.kind not in EXACT_KINDS) * (0.5 if part.zeros else 1.0),
    )


@functools.lru_cache(maxsize=1 << 14)
def _standard(operation: Operation) -> tuple[list[Element], tuple[int, ...], tuple[int, ...]]:
    """Its elements, targets and controls."""
    parts = GATES[operation.name].parts[:: -1 if operation.inverse else 1]
    targets = {operation.qubits[part.target] for part in parts if part.target is not None}
    controls = tuple(wire for wire in operation.all_qubits if wire not in targets)
    return [_element(part, operation) for part in parts], tuple(targets), controls


def _final_measurements(operations: tuple[Operation, ...]) -> set[int]:
    """The places of those on which nothing later depends."""
    final: set[int] = set()
    used: set[int] = set()
    read: set[int] = set()
    depth = 0
    for place in reversed(range(len(operations))):
        operation = operations[place]
        depth += (operation.name == "end") - (operation.name == "if")
        is_measurement = operation.name == "measure" and depth == 0
        if is_measurement and operation.qubits[0] not in used and operation.bits[0] not in read:
            final.add(place)
        elif operation.name != "id":
            used.update(operation.all_qubits)
            # A measurement under a condition may leave its bit's earlier value standing.
            read.update(() if is_measurement else operation.bits)
    return final


class _Lowering:
    def __init__(self, structure: Structure, from_zero: bool) -> None:
        self.classical = structure.qubits  # a wire that orders measurements and what reads them
        self.wires = list(range(structure.qubits))
        self.fresh = set(self.wires if from_zero else ())
        self.nodes: list[Node] = []
        self.last: dict[int, Node] = {}
        self.elements: list[Element] = []
        self.origins: list[tuple[int, int]] = []  # each element's first angle and its condition
        self.angles = self.records = 0
        self.bit_records, self.bit_qubits = [0] * structure.bits, [-1] * structure.bits
        self.tests: list[_Test] = []
        self.conditions: dict[tuple[_Test, ...], int] = {(): 0}
        sizes = [len(op.qubits) for op in structure.operations if op.name == "unitary"]
        self.next_matrix = dict.fromkeys(sizes, 0) | {1: len(KINDS), 2: len(KINDS) + sizes.count(1)}

    def add(
        self,
        kind: _NodeKind,
        elements: list[Element],
        targets: tuple[int, ...],
        controls: tuple[int, ...],
    ) -> None:
        condition = self.conditions.setdefault(tuple(self.tests), len(self.conditions))
        numbers = range(len(self.elements), len(self.elements) + len(elements))
        self.elements += elements
        self.origins += [(self.angles, condition)] * len(elements)
        self.fresh.difference_update(targets)
        target_mask = _mask(targets)
        mask = target_mask | _mask(controls)
        if kind == "weigh":
            targets += (self.classical,)
        elif condition or elements[0].factor:
            controls += (self.classical,)
        node = Node(kind, targets, controls, target_mask, mask, list(numbers))
        wires = targets + controls
        before = self.last.get(wires[0]) if len(wires) == 1 else None
        if before and kind != "weigh" and len(before.targets + before.controls) == 1:
            before.elements += numbers
            if targets:
                before.kind, before.targets, before.controls = "dense", targets, ()
                before.target_mask = target_mask
        else:
            self.nodes.append(node)
            self.last.update(dict.fromkeys(wires, node))

    def on_wires(self, operation: Operation) -> Operation:
        wires = self.wires
        controls = tuple((wires[q], value) for q, value in operation.controls)
        qubits = tuple(wires[q] for q in operation.qubits)
        return Operation(operation.name, qubits, controls, operation.inverse)

    def gate(self, operation: Operation) -> None:
        if operation.name == "swap" and not operation.controls and not self.tests:
            a, b = operation.qubits
            self.wires[a], self.wires[b] = self.wires[b], self.wires[a]
        elif operation.name == "unitary":
            self.unitary(self.on_wires(operation))
        elif operation.name != "id":
            elements, targets, controls = _standard(self.on_wires(operation))
            diagonal = not targets and len(controls) <= 2
            self.add("diagonal" if diagonal else "dense", elements, targets, controls)
            self.angles += operation.angle_count

    def unitary(self, operation: Operation) -> None:
        size, (mask, value) = len(operation.qubits), _control_masks(operation.controls)
        element = Element(self.next_matrix[size], operation.inverse, mask=mask, value=value)
        self.next_matrix[size] += 1
        if size <= 2:
            high = _mask(operation.qubits[:-1])
            element = element._replace(low=1 << operation.qubits[-1], high=high)
        element = element._replace(roundings=size)
        controls = tuple(wire for wire, _ in operation.controls)
        self.add("dense" if size <= 2 else "wide", [element], operation.qubits, controls)

    def measure(self, wire: int, otherwise: int) -> int:
        """The new record, which copies `otherwise` if a condition skips the measurement."""
        self.records += 1
        bit = 1 << wire
        # The two records stand in place of the targets.
        weigh = Element(low=self.records, high=otherwise, mask=bit, value=bit, roundings=4)
        self.add("weigh", [weigh], (), (wire,))
        projections = [Element(mask=bit, factor=1), Element(mask=bit, value=bit, factor=2)]
        self.add("dense", projections, (), (wire,))
        return self.records

    def reset(self, wire: int) -> None:
        if wire not in self.fresh:
            self.tests.append(((self.measure(wire, 0),), (1,), True))
            self.add("dense", *_standard(Operation("x", (wire,))))
            self.tests.pop()
            self.fresh.update(() if self.tests else (wire,))

    def operation(self, operation: Operation, is_final: bool) -> None:
        if operation.is_gate:
            self.gate(operation)
        elif operation.name == "measure":
            (qubit,), (bit,) = operation.qubits, operation.bits
            self.bit_qubits[bit] = qubit if is_final else -1
            if not is_final:
                self.bit_records[bit] = self.measure(self.wires[qubit], self.bit_records[bit])
        elif operation.name == "reset":
            self.reset(self.wires[operation.qubits[0]])
        elif operation.name == "if":
            records = tuple(self.bit_records[bit] for bit in operation.bits)
            self.tests.append((records, operation.values, not operation.inverse))
        else:
            records, values, answer = self.tests.pop()
            self.tests += [(records, values, not answer)] if operation.name == "else" else []

    def condition_table(self) -> np.ndarray:
        depth = max(map(len, self.conditions))
        width = max((len(test[0]) for tests in self.conditions for test in tests), default=0)
        table = np.zeros((len(self.conditions), depth, max(width, 1), 3), np.int32)
        table[..., 2] = 1
        for rows, tests in zip(table, self.conditions, strict=True):
            for row, (records, values, answer) in zip(rows, tests, strict=False):
                row[: len(records), 0], row[: len(records), 1], row[:, 2] = records, values, answer
        return table

    def finished(self) -> Lowered:
        # A last element that does nothing serves as padding.
        distinct: dict[Element, int] = {}
        rows = [distinct.setdefault(e, len(distinct)) for e in [*self.elements, Element()]]
        columns: list[Any] = [np.array(column)[rows] for column in zip(*distinct, strict=True)]
        table: Any = Element(*columns)
        first_angle, condition_of = np.array([*self.origins, (0, 0)]).T
        angle = np.where(table.angle < 0, self.angles, first_angle + table.angle)
        return Lowered(
            self.nodes,
            table._replace(angle=angle),
            condition_of,
            self.condition_table(),
            tuple(self.wires),
            self.records,
            tuple(self.bit_records),
            tuple(self.bit_qubits),
        )


@functools.lru_cache(maxsize=16)
def lowered(structure: Structure, from_zero: bool) -> Lowered:
    """If it starts `from_zero`, a reset of an untouched qubit is left out."""
    lowering = _Lowering(structure, from_zero)
    final = _final_measurements(structure.operations) if structure.measures else ()
    for place, operation in enumerate(structure.operations):
        lowering.operation(operation, place in final)
    return lowering.finished()
