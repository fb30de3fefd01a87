"""The work of the native gate kernels, as their own scheduler counts it, and probes of each."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from .._precision import complex_dtype, get_precision
from ..circuits import Hybrid, gates, simulate
from ..circuits.circuit import Circuit, Gates
from ..circuits.hybrid import MOST_SWAPS
from ..circuits.native import calls
from ..circuits.native.description import entries_of, packed
from ..circuits.native.plain import natively_planned
from ..circuits.planning import planned
from ..circuits.values import prepared_in_double
from ..devices.naming import default_device
from ..devices.resources import usable_cores
from .roofline import Work

# The bytes of a tile, as in native/circuits/passes.h. A core works on one at a time.
TILE_BYTES = 1 << 19
# Real operations for each thing that a kernel counts. A complex product takes 6, or 8 with a sum.
_OPERATIONS = {
    "light sweeps": 6,
    "one-qubit matrices": 14,
    "two-qubit matrices": 30,
    "wide matrices": 8,
    "phase sweeps": 12,
    "mixed phase sweeps": 18,
    "phase tables": 6 * 256,
}
# About the scalar work for an element, and for a block, in operations at the vector rate.
_OPERATIONS_AN_ELEMENT, _OPERATIONS_A_BLOCK = 1e4, 1e7
# The allocator keeps smaller arrays for reuse. From here on each is mapped, and cleared, anew.
_SMALLEST_MAPPED = 1 << 25
_BEYOND_CACHES = 1 << 28


def works_of(counts: dict[str, float], size: float, cores: int) -> list[Work]:
    """Of `counted` work on a state of `size` bytes, of which each tile keeps one core busy."""
    idling, amplitude = max(1.0, cores / max(1.0, size / TILE_BYTES)), complex_dtype().itemsize
    # Each copy reads and writes the whole state once.
    copies = counts["tile copies"] * amplitude / size
    works = [Work("tile copies", 2 * size, size, launches=0, calls=copies * idling)]
    for kernel, operations in _OPERATIONS.items():
        each = idling * operations * counts[kernel]
        works.append(Work(kernel, 0, TILE_BYTES, each, launches=0, calls=each > 0))
    return [work for work in works if work.calls]


def placing(elements: int) -> Work:
    """Fusing and ordering the gates, and making their matrices, on one core."""
    return Work("gate matrices", 0, TILE_BYTES, _OPERATIONS_AN_ELEMENT, launches=0, calls=elements)


def handing_out(pieces: int) -> Work:
    """Python's part in one block of a hybrid run that is cut into so many `pieces`."""
    return Work("blocks", 0, TILE_BYTES, _OPERATIONS_A_BLOCK, launches=0, calls=1 + pieces / 32)


def fresh_pages(size: float) -> Work:
    """What a new state costs more than one that is already in memory."""
    return Work("fresh pages", size, size, launches=0)


def spare_bytes(cores: int, elements: int) -> float:
    """Beside the states: the tiles, the schedule, and the rounding to pages of 2 MB."""
    return cores * TILE_BYTES + 1000 * elements + (6 << 20)


KERNELS = (*_OPERATIONS, "tile copies", "fresh pages")


class GateProbe:
    """A `run` that is mostly the `work` of one kernel, and `besides` that of kernels before it."""

    def __init__(self, kernel: str, run: Callable[[], object], works: list[Work]) -> None:
        self.run, self.besides = run, [work for work in works if work.kernel != kernel]
        (self.work,) = (work for work in works if work.kernel == kernel)


def _on_a_state(kernel: str, state: np.ndarray, listed: object) -> GateProbe:
    """In place, or for the probe of fresh pages from all zeros into a new state."""
    circuit, is_fresh = Circuit(len(state).bit_length() - 1, listed), kernel == "fresh pages"
    plan = natively_planned(circuit._structure, is_fresh, get_precision())
    values = prepared_in_double(circuit, plan.circuit, 0).values
    numbers = values.angles, entries_of(values)

    def run() -> None:
        states = (None, calls.new_state(circuit.qubits)) if is_fresh else (state, state)
        calls.evolve(plan.words, numbers, packed(None), *states)

    works = [*works_of(plan.counts, state.nbytes, usable_cores()), placing(len(values.angles))]
    return GateProbe(kernel, run, works + [fresh_pages(state.nbytes)] * is_fresh)


def _filled(size: int) -> np.ndarray:
    state = calls.new_state((size // complex_dtype().itemsize).bit_length() - 1)
    state[:] = 1
    return state


def probes(memory: float) -> Iterator[GateProbe]:
    """For the precision in force, on a CPU with this `memory`."""
    small = Circuit(6, [[gates.ry(0.1, range(6)), gates.cz(range(5), range(1, 6))]] * 600)
    elements = len(natively_planned(small._structure, True, get_precision()).circuit.condition_of)
    run = functools.partial(simulate, small, tol=1.0)
    yield GateProbe("gate matrices", run, [placing(elements)])
    team, narrow = Hybrid([default_device()], block_qubits=4), Circuit(10, gates.h(range(10)))
    stages = planned(narrow._structure, True, 4, 6, MOST_SWAPS).stages
    run = functools.partial(simulate, narrow, devices=team)
    yield GateProbe("blocks", run, [handing_out(8).times(64 * len(stages))])
    # Enough tiles for every core. The arithmetic is timed on qubits that one tile holds.
    state = _filled(8 * TILE_BYTES << (usable_cores() - 1).bit_length())
    top = len(state).bit_length() - 2
    inner, every = [top - bit for bit in range(4, 14)] * 6, range(top + 1)

    def others(qubit: int) -> list[int]:
        return [other for other in every if other != qubit]

    def far_gate(state: np.ndarray) -> list[Gates]:
        """It makes a tile of many short runs, as in most passes, and acts on few amplitudes."""
        qubits = len(state).bit_length() - 1
        idle = range(qubits - 10, qubits - 4)
        return [gates.controlled(gates.x(q), idle) for q in range(min(9, qubits - 10))]

    largest = min(_BEYOND_CACHES, 1 << int(memory / 8).bit_length() - 1)
    sizes = sorted({state.nbytes, _SMALLEST_MAPPED // 2, _SMALLEST_MAPPED, largest})
    states = [_filled(size) for size in sizes]
    yield from (_on_a_state("tile copies", own, far_gate(own)) for own in states)
    yield from (_on_a_state("fresh pages", own, far_gate(own)) for own in states)
    mixed = [[gates.h(q), gates.cp(0.1, q, others(q))] for q in inner[:20]]
    every_pair = [gates.cp(0.1, q, range(q + 1, top + 1)) for q in every[:-1]]
    for kernel, listed in {
        "light sweeps": [gates.ccz(top, top - 1, top - 2)] * 100,
        "one-qubit matrices": [gates.ch(top, q) for q in inner],
        "two-qubit matrices": [gates.unitary(np.eye(4), inner[i : i + 2]) for i in range(40)],
        "wide matrices": [gates.unitary(np.eye(8), inner[i : i + 3]) for i in range(15)],
        "phase sweeps": [
            [gates.h(q), gates.cz(q, [top, top - 1, top - 2])] for q in inner[:1] * 25
        ],
        "mixed phase sweeps": mixed,
        "phase tables": every_pair * 10,
    }.items():
        yield _on_a_state(kernel, state, listed)


def mixture() -> tuple[Callable[[], object], list[Work]]:
    """A run with every kind of gate on scattered qubits, and its work.

    It lasts much longer than a probe, and so tells the sustained speed, by which all are scaled.
    """
    qubits = (_SMALLEST_MAPPED // complex_dtype().itemsize).bit_length() - 1
    qubits += (usable_cores() // 4).bit_length()
    rng, listed = np.random.default_rng(0), []
    for _ in range(40):
        a, b, c, *others = rng.permutation(qubits).tolist()
        listed += [
            gates.u(1, 2, 3, [a, b]),
            gates.ecr(a, b),
            gates.h(c),
            gates.cp(1, c, others[:4]),
        ]
    circuit, size = Circuit(qubits, listed), complex_dtype().itemsize << qubits
    plan = natively_planned(circuit._structure, True, get_precision())
    works = works_of(plan.counts, size, usable_cores())
    works += [placing(len(plan.circuit.condition_of)), fresh_pages(size)]
    return functools.partial(simulate, circuit, tol=1.0), works
