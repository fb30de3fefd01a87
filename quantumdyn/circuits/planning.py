"""A circuit as a table of steps, which one compiled loop works through at any depth.

The state is a real vector. The bits of its index are the local wires and one bit for the real or
imaginary part, in an order that each step may change and that is put right only at the end. The
other wires are *global*: they are the bits of the number of a device, or of a block.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from . import ordering
from .circuit import Structure
from .lowering import Lowered, Node, lowered

# Amplitudes whose indices differ in this bit or a higher one do not meet in a core's own cache.
_BEYOND_A_CACHE = 15
_IMAGINARY = -1
# Below this many local qubits a step takes less time than choosing it well.
_LARGE = 17
# A smaller state to start on is compiled only if it leaves at most this share of the work.
_WORTH_GROWING = 0.75
_MOST_LATECOMERS = 6


class Kind(NamedTuple):
    """What a step does. `sizes` are a wide unitary's qubits, or the global bits to exchange."""

    name: str
    sizes: tuple[int, ...] = ()


class Rows(NamedTuple):
    """Elements in the order of the steps. Masks are over the bits of the index at that step."""

    matrix: Any
    inverse: Any
    turns: Any
    low: Any
    high: Any
    mask: Any
    value: Any
    global_mask: Any
    global_value: Any
    condition: Any
    factor: Any


class Steps(eqx.Module):
    """For a state of one size. `sources` gives each bit's place before a step, `returns` after."""

    kind: Any
    sources: Any
    returns: Any
    start: Any
    stop: Any
    count: Any
    qubits: int = eqx.field(static=True)
    kinds: tuple[Kind, ...] = eqx.field(static=True)


class Program(eqx.Module):
    """Arrays are padded, so that circuits of about one size share a compilation."""

    segments: tuple[Steps, ...]
    rows: Any  # `(elements, fields of Rows)`
    conditions: Any
    last_sources: Any  # of the order in which the state is returned
    width: int = eqx.field(static=True)
    records: int = eqx.field(static=True)
    pairs: bool = eqx.field(static=True)  # whether an element has two targets
    words: Any = None  # its description for the native gate kernels, if those may serve


class Stage(NamedTuple):
    """The work on a block between two exchanges. Wires are listed from the lowest bit up."""

    elements: np.ndarray
    first_order: list[int]
    last_order: list[int]
    outer: list[int]
    measured: int | None  # the wire, if a measurement ends it


@dataclass(frozen=True, eq=False)
class Plan:
    """A `circuit` as a `program`.

    Attributes:
        elements: The element in each row of the program, or −1 for padding.
        in_phases: For each row, whether it is part of a pass of phases.
        roundings: The error of the final state, in units of the roundoff.
        stages: Those of a run in blocks.
    """

    circuit: Lowered
    program: Program
    elements: np.ndarray
    in_phases: np.ndarray
    roundings: float
    stages: tuple[Stage, ...]

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The row of each element."""
        rows = np.zeros(len(self.circuit.condition_of), int)
        rows[self.elements] = np.arange(len(self.elements))
        return rows

    def tally(self) -> dict[str, int]:
        """The passes over the state, and the swaps of a local qubit with a global one."""
        kinds = [s.kinds[k] for s in self.program.segments for k in s.kind[: s.count]]
        swaps = [len(kind.sizes) for kind in kinds if kind.name == "exchange"]
        return {"passes": len(kinds) - len(swaps), "swaps": sum(swaps)}


class _Step(NamedTuple):
    kind: Kind
    sources: list[int]
    order: list[int]
    outer: list[int]
    elements: list[int]


def _targets(node: Node) -> int:
    return node.target_mask


def _all_wires(node: Node) -> int:
    return node.mask


def _mask(wires: list[int]) -> int:
    return sum(1 << wire for wire in wires if wire >= 0)


def _wires_in(order: list[int]) -> list[int]:
    return [wire for wire in order if wire != _IMAGINARY]


class _Planner:
    def __init__(self, circuit: Lowered, width: int, most_swaps: int) -> None:
        self.circuit, self.width, self.most_swaps = circuit, width, most_swaps
        # Blocks pass between the engines, so between stages they lie as complex numbers do.
        self.is_in_blocks = most_swaps > 1
        self.wires, self.pending = len(circuit.wires), circuit.nodes[::-1]
        self.segments: list[list[_Step]] = [[]]
        self.sizes: list[int] = []
        # Both list wires from the least significant bit up.
        self.order: list[int] = []
        self.outer: list[int] = []
        self.first_order: list[int] = []

    def begin(self, absent: list[int]) -> None:
        self.order = [wire for wire in reversed(range(self.wires)) if wire not in absent]
        self.sizes.append(len(self.order))
        self.first_order = list(self.order)
        self.order.insert(self.width, _IMAGINARY)

    def emit(self, kind: Kind, elements: list[int], order: list[int] | None = None) -> None:
        order = order or self.order
        sources = [self.order.index(wire) for wire in order]
        self.order = order
        self.segments[-1].append(_Step(kind, sources, order, self.outer, elements))

    def with_lowest(self, wires: list[int]) -> list[int]:
        return [*wires, _IMAGINARY, *(w for w in self.order if w >= 0 and w not in wires)]

    def arrange(self, leaving: list[int]) -> list[int]:
        """Put the `leaving` wires on top, and return the order of the others."""
        staying = [wire for wire in self.order if wire not in leaving]
        if self.is_in_blocks:
            staying = [_IMAGINARY, *sorted(_wires_in(staying), reverse=True)]
        if staying + leaving != self.order:
            self.emit(Kind("arrange"), [], staying + leaving)
        return staying

    def fuse(self, block: int, elements: list[int], name: str = "fused") -> None:
        present = _wires_in(self.order)
        spare = [wire for wire in present if not block >> wire & 1]
        block |= _mask(spare[: self.width - block.bit_count()])
        self.emit(Kind(name), elements, self.with_lowest([w for w in present if block >> w & 1]))

    def alone(self, node: Node) -> None:
        if node.kind == "weigh":
            self.arrange([])
            self.emit(Kind("weigh"), node.elements)
        elif node.kind == "wide":
            order = self.with_lowest(list(node.targets[::-1]))
            self.emit(Kind("wide", (len(node.targets),)), node.elements, order)
        else:
            for element in node.elements:
                self.fuse(node.target_mask, [element], "controlled")

    def run(self, pending: list[Node]) -> None:
        """Steps for nodes whose targets are all local."""
        local = _mask(self.order)
        while pending:
            if ordering.stands_alone(pending[-1], local, self.width):
                self.alone(pending.pop())
                continue
            block, nodes = ordering.next_group(
                pending, local, self.width, self.wires, thorough=local.bit_count() >= _LARGE
            )
            elements = [element for node in nodes for element in node.elements]
            if block is not None:
                self.fuse(block, elements)
                continue
            if self.order[self.width] != _IMAGINARY:
                self.fuse(0, [])
            self.emit(Kind("phases"), elements)

    def start_small(self) -> bool:
        """From zero, first do all that some wires have no part in, on a state without them."""
        count = min(_MOST_LATECOMERS, self.wires - self.width - 1)
        options = ordering.least_needed(self.pending, _all_wires, count, list(range(self.wires)))
        total = ordering.total_worth(self.pending)
        costs = [total - early * (1 - 0.5 ** (i + 1)) for i, (_, early) in enumerate(options)]
        if min(costs, default=total) > _WORTH_GROWING * total:
            return False
        late = [wire for wire, _ in options[: 1 + int(np.argmin(costs))]]
        self.begin(late)
        self.run(ordering.served(self.pending, _all_wires, _mask(late), self.wires))
        self.order = self.order + late
        self.segments.append([])
        self.sizes.append(self.wires)
        return True

    def swap(self, slots: list[int], wires: list[int]) -> None:
        """Put each of these local wires in the global bit of that number."""
        for first in range(0, len(slots), self.most_swaps):
            some, leaving = (x[first : first + self.most_swaps] for x in (slots, wires))
            staying = self.arrange(leaving)
            self.emit(Kind("exchange", tuple(some)), [])
            self.order = staying + [self.outer[slot] for slot in some]
            moved = dict(zip(some, leaving, strict=True))
            self.outer = [moved.get(slot, wire) for slot, wire in enumerate(self.outer)]

    def next_outer(self, last: list[int]) -> list[int]:
        """The global wires of the next stage, as far as possible where they are or will end."""
        preferred = list(dict.fromkeys([*self.outer, *last, *range(self.wires)]))
        options = ordering.least_needed(self.pending, _targets, len(last), preferred)
        chosen = [wire for wire, _ in options]
        outer = [wire if wire in chosen else None for wire in self.outer or last]
        for slot, wire in enumerate(last):
            if outer[slot] is None and wire in chosen and wire not in outer:
                outer[slot] = wire
        others = (wire for wire in chosen if wire not in outer)
        return [next(others) if wire is None else wire for wire in list(outer)]

    def move_to(self, outer: list[int]) -> None:
        while wrong := [slot for slot, wire in enumerate(outer) if self.outer[slot] != wire]:
            if slots := [slot for slot in wrong if outer[slot] in self.order]:
                self.swap(slots, [outer[slot] for slot in slots])
            else:
                # The wires only stand in each other's places, so one has to make room.
                self.swap(wrong[:1], [next(w for w in reversed(self.order) if w >= 0)])

    def in_stages(self, count: int, from_zero: bool) -> None:
        last = list(self.circuit.wires[:count][::-1])
        # The state of all zeros is the same in any order.
        first = self.next_outer(last) if self.pending else last
        self.outer = first if from_zero else list(reversed(range(count)))
        self.begin(self.outer)
        while self.pending:
            if self.pending[-1].target_mask & _mask(self.outer):
                self.move_to(self.next_outer(last))
            self.run(ordering.served(self.pending, _targets, _mask(self.outer), self.wires))
        self.move_to(last)

    def on_one_device(self, from_zero: bool) -> None:
        may_grow = from_zero and self.wires >= _LARGE and not self.is_in_blocks
        if not (may_grow and self.pending and self.start_small()):
            self.begin([])
        self.run(self.pending)

    def ease_into(self, last: list[int]) -> None:
        """A gather that takes one number from each cache line is slower than two that take all."""
        if min(map(last.index, self.order[:3])) >= _BEYOND_A_CACHE:
            self.fuse(_mask(last[: self.width]), [])


def _stages(planner: _Planner, last_order: list[int]) -> tuple[Stage, ...]:
    stages, elements, order = [], list[int](), planner.first_order
    for step in planner.segments[0]:
        if step.kind.name not in ("weigh", "exchange"):
            elements += step.elements
            continue
        masks = [int(np.asarray(planner.circuit.elements.mask)[e]) for e in step.elements]
        measured, end = masks[0].bit_length() - 1 if masks else None, _wires_in(step.order)
        stages.append(Stage(np.sort(np.array(elements, int)), order, end, step.outer, measured))
        arriving = [step.outer[slot] for slot in step.kind.sizes]
        elements, order = [], end[: len(end) - len(arriving)] + arriving
    last = np.sort(np.array(elements, int)), order, _wires_in(last_order), planner.outer, None
    return (*stages, Stage(*last))


def padded_length(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())


def _table(steps: list[_Step], qubits: int, first_row: int) -> Steps:
    kinds = tuple(sorted({step.kind for step in steps}))
    padding = padded_length(len(steps) + 1, 64) - len(steps)
    sources = np.array([s.sources for s in steps] + [range(qubits + 1)] * padding, np.int32)
    ends = first_row + np.cumsum([0] + [len(s.elements) for s in steps] + [0] * padding)
    return Steps(
        kind=np.array([kinds.index(step.kind) for step in steps] + [-1] * padding, np.int32),
        sources=sources,
        returns=np.argsort(sources, 1).astype(np.int32),
        start=ends[:-1].astype(np.int32),
        stop=ends[1:].astype(np.int32),
        count=np.int32(len(steps)),
        qubits=qubits,
        kinds=kinds,
    )


def _rows(circuit: Lowered, steps: list[_Step], chosen: np.ndarray, step_of: np.ndarray) -> Rows:
    wires = len(circuit.wires)
    places = np.zeros((2, wires + 1, len(steps) + 1), np.int64)
    for number, step in enumerate(steps):
        places[0, step.order, number] = 1 << np.arange(len(step.order))
        places[1, step.outer, number] = 1 << np.arange(len(step.outer))

    def placed(masks: Any, side: int = 0) -> Any:
        return sum((masks >> wire & 1) * places[side, wire, step_of] for wire in range(wires))

    e = Rows(
        *(
            np.asarray(getattr(circuit.elements, f, circuit.condition_of))[chosen]
            for f in Rows._fields
        )
    )
    weighs = np.array([step.kind.name == "weigh" for step in steps] + [False])[step_of]
    return e._replace(
        low=np.where(weighs, e.low, placed(e.low)),
        high=np.where(weighs, e.high, placed(e.high)),
        mask=placed(e.mask),
        value=placed(e.value),
        global_mask=placed(e.mask, 1),
        global_value=placed(e.value, 1),
    )


@functools.lru_cache(maxsize=16)
def planned(
    structure: Structure, from_zero: bool, width: int, global_qubits: int, most_swaps: int
) -> Plan:
    """Fused gates span `width` qubits, and an exchange swaps at most `most_swaps`.

    That is 1 on a mesh, and more for a run in blocks.
    """
    circuit = lowered(structure, from_zero)
    planner = _Planner(circuit, width, most_swaps)
    if global_qubits:
        planner.in_stages(global_qubits, from_zero)
    else:
        planner.on_one_device(from_zero)
    last_order = list(circuit.wires[global_qubits:][::-1])
    last_order.insert(width, _IMAGINARY)
    planner.ease_into(last_order)
    steps = [step for segment in planner.segments for step in segment]
    elements = [element for step in steps for element in step.elements]
    padding = padded_length(len(elements) + 1, 256) - len(elements)
    chosen = np.array(elements + [-1] * padding)
    step_of = np.repeat(np.arange(len(steps) + 1), [*(len(s.elements) for s in steps), padding])
    firsts = np.cumsum([0] + [sum(len(s.elements) for s in part) for part in planner.segments])
    program = Program(
        segments=tuple(map(_table, planner.segments, planner.sizes, firsts)),
        rows=np.stack(_rows(circuit, steps, chosen, step_of), 1),
        conditions=circuit.conditions,
        last_sources=np.array([planner.order.index(wire) for wire in last_order], np.int32),
        width=width,
        records=circuit.records,
        pairs=any(op.name == "unitary" and len(op.qubits) == 2 for op in structure.operations),
    )
    own = np.asarray(circuit.elements.roundings)[chosen]
    in_phases = np.array([step.kind.name == "phases" for step in steps] + [False])[step_of]
    # A matrix's own rounding may repeat, gate after gate. That of the arithmetic is random.
    roundings = own.sum() + 4 * np.sqrt(1 + len(elements) + 2**width * len(steps))
    stages = _stages(planner, last_order) if planner.is_in_blocks else ()
    return Plan(circuit, program, chosen, in_phases, roundings, stages)
