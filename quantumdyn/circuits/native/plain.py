"""A circuit with concrete values on the gate kernels: its runs, its shots and its readout."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from ..._precision import Precision
from ...measures.moments import expect
from ..circuit import Structure
from ..elements import Record, Values
from ..lowering import Lowered, lowered
from ..paulis import PauliSum
from ..readout import Readout, Seen
from ..shots import Shots
from . import calls
from .description import described, entries_of, packed, unpacked

# Shots are drawn so many random numbers at a time, or one for every 64 amplitudes if that is more.
_DRAWS_AT_A_TIME = 1 << 18


@dataclasses.dataclass(frozen=True, eq=False)
class NativePlan:
    """The kernels fuse and order the gates themselves, so there is little to plan here."""

    circuit: Lowered
    words: np.ndarray
    counts: dict[str, float]
    roundings: float


@functools.lru_cache(maxsize=16)
def natively_planned(structure: Structure, from_zero: bool, precision: Precision) -> NativePlan:
    """The `precision` must be that in force. It sets the size of a tile."""
    circuit = lowered(structure, from_zero)
    words = described(circuit, np.arange(len(circuit.condition_of)))
    counts = calls.counted(words, structure.qubits, from_zero=from_zero)
    # A matrix's own rounding may repeat, gate after gate. That of the arithmetic is random.
    terms = sum(len(node.elements) * (1 + 2 ** len(node.targets)) for node in circuit.nodes)
    roundings = np.sum(circuit.elements.roundings) + 4 * np.sqrt(1 + terms)
    return NativePlan(circuit, words, counts, float(roundings))


def _read(readout: Readout, state: np.ndarray) -> Seen:
    def value(observable: object) -> np.ndarray:
        if isinstance(observable, PauliSum):
            return calls.expectation(observable, state)
        return np.asarray(expect(observable, jax.device_put(state, may_alias=True)))  # type: ignore[arg-type]

    return (
        {name: value(observable) for name, observable in readout.observables.items()},
        {name: calls.marginal(state, kept) for name, kept in readout.marginals},
    )


def _chunks(shots: Shots) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The numbers of some shots, their draws for the records, and those for the final sample."""
    size = max(1, max(_DRAWS_AT_A_TIME, 2**shots.qubits // 64) // shots.draws_for_each)
    for first in range(0, shots.count, size):
        numbers = np.arange(first, min(first + size, shots.count))
        yield numbers, *shots.draws(numbers)


def _shared_runs(
    run: Callable[[np.ndarray], tuple[np.ndarray, Record]], draws: np.ndarray
) -> Iterator[tuple[np.ndarray, Record, np.ndarray]]:
    """For each different course of the measurements, its state, its record and its shots."""
    groups = [np.arange(len(draws))]
    while groups:
        group = groups.pop()
        state, record = run(draws[group[0]])
        outcomes = draws[group] < record.chances
        # Record 0 is never written, so 0 stands for a shot that takes the same course.
        parting = (outcomes != outcomes[0]).argmax(1)
        yield state, record, group[parting == 0]
        del state
        groups += [group[parting == where] for where in set(parting.tolist()) - {0}]


def run_plainly(
    plan: NativePlan, values: Values, psi0: np.ndarray | None, readout: Readout, shots: Shots | None
) -> tuple[np.ndarray, Seen, np.ndarray | None]:
    """The first shot's state, the readout's mean over the shots, and their bits."""
    numbers = values.angles, entries_of(values)

    def run(draws: np.ndarray) -> tuple[np.ndarray, Record]:
        state, zeros = calls.new_state(len(plan.circuit.wires)), np.zeros(len(draws))
        record = packed(Record(draws.astype(float), zeros, zeros, np.ones(3)))
        return state, unpacked(calls.evolve(plan.words, numbers, record, psi0, state))

    if shots is not None and shots.records:
        return _with_measurements(run, readout, shots)
    state, record = run(np.zeros(1))
    if shots is None:
        return state, _read(readout, state), None
    bits = np.empty((shots.count, len(shots.sources)), np.int8)
    for chosen, _, draws in _chunks(shots):
        bits[chosen] = shots.bits(calls.samples(state, draws), record.outcomes)
    return state, _read(readout, state), bits


def _with_measurements(
    run: Callable[[np.ndarray], tuple[np.ndarray, Record]], readout: Readout, shots: Shots
) -> tuple[np.ndarray, Seen, np.ndarray]:
    bits = np.empty((shots.count, len(shots.sources)), np.int8)
    first_state: np.ndarray | None = None
    totals: Seen = {}, {}
    for numbers, of_records, of_samples in _chunks(shots):
        for state, record, own in _shared_runs(run, of_records):
            first_state = state if first_state is None else first_state
            bits[numbers[own]] = shots.bits(calls.samples(state, of_samples[own]), record.outcomes)
            for total, seen in zip(totals, _read(readout, state), strict=True):
                for name, value in seen.items():
                    total[name] = total.get(name, 0) + value * (len(own) / shots.count)
            del state
    assert first_state is not None
    return first_state, totals, bits
