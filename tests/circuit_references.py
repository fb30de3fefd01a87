"""Circuits built twice, here and in Qiskit, and exact distributions by following every branch."""

from collections import Counter

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit.library import UnitaryGate, get_standard_gate_name_mapping
from qiskit.quantum_info import Operator, Statevector
from scipy.stats import chi2, unitary_group

from quantumdyn.circuits import Circuit, gates
from quantumdyn.circuits.library import GATES

QISKIT = get_standard_gate_name_mapping()
PUBLIC = [name for name in GATES if hasattr(gates, name) and name != "gphase"]


def random_ket(rng, qubits):
    ket = rng.normal(size=2**qubits) + 1j * rng.normal(size=2**qubits)
    return ket / np.linalg.norm(ket)


def state_of(theirs, psi0=None):
    """With qubit 0 most significant."""
    flipped = theirs.reverse_bits()
    return (Statevector(flipped) if psi0 is None else Statevector(psi0).evolve(flipped)).data


def random_pair(rng, qubits, count, *, odd=True, names=PUBLIC):
    """With `odd`, some gates are arbitrary, inverted, or under further controls."""
    ours, theirs = [], QuantumCircuit(qubits)
    for _ in range(count):
        order = rng.permutation(qubits).tolist()
        if odd and rng.random() < 0.2:
            size = int(rng.integers(1, min(qubits, 3) + 1))
            matrix = unitary_group.rvs(2**size, random_state=rng)
            gate, other = gates.unitary(matrix, order[:size][::-1]), matrix
        else:
            name = rng.choice([name for name in names if GATES[name].qubits <= qubits])
            size, angles = GATES[name].qubits, rng.uniform(-7, 7, GATES[name].angles)
            gate = getattr(gates, name)(*angles, *order[:size])
            other = Operator(QISKIT[name].base_class(*angles)).data
        if odd and rng.random() < 0.2:
            gate, other = gates.inverse(gate), other.conj().T
        if odd and rng.random() < 0.2:
            values = rng.integers(0, 2, rng.integers(0, min(qubits - size, 4) + 1)).tolist()
            gate = gates.controlled(gate, order[size : size + len(values)], values=values)
            first = sum(value << i for i, value in enumerate(values)) << size
            whole = np.eye(2 ** (size + len(values)), dtype=complex)
            whole[first : first + 2**size, first : first + 2**size] = other
            other, size = whole, size + len(values)
        ours.append(gate)
        theirs.append(UnitaryGate(other), order[:size])
    return Circuit(qubits, ours), theirs


def phase_layers(rng, qubits, layers):
    """Mostly diagonal gates, which are then merged."""
    ours, theirs = [], QuantumCircuit(qubits)
    for _ in range(layers):
        for names, count in ((["ry", "h"], qubits), (["cz", "cp", "crz", "rzz", "csdg", "t"], 30)):
            a, b = random_pair(rng, qubits, count, odd=False, names=names)
            ours.append(a)
            theirs.compose(b, inplace=True)
    return Circuit(qubits, ours), theirs


def distribution(theirs):
    """The probability of every string of a Qiskit circuit's bits, with bit 0 on the left."""

    def run(circuit, qubits, bits, branches):
        for item in circuit.data:
            on = [qubits[circuit.find_bit(q).index] for q in item.qubits]
            into = [bits[circuit.find_bit(c).index] for c in item.clbits]
            branches = [new for old in branches for new in act(circuit, bits, item, on, into, old)]
        return branches

    def act(circuit, bits, item, on, into, branch):
        (state, values), operation = branch, item.operation
        if operation.name == "if_else":
            tested, value = operation.condition
            tested = list(tested) if hasattr(tested, "size") else [tested]
            seen = sum(values[bits[circuit.find_bit(c).index]] << i for i, c in enumerate(tested))
            body = operation.params[int(seen != value)]
            return [branch] if body is None else run(body, on, into, [branch])
        if operation.name in ("measure", "reset"):
            outcomes = []
            for outcome in (0, 1):
                matrix = np.zeros((2, 2))
                matrix[outcome * bool(into), outcome] = 1
                part = state.evolve(Operator(matrix), on)
                new = [outcome if bit in into else value for bit, value in enumerate(values)]
                outcomes += [(part, new)] * bool(np.linalg.norm(part.data) > 1e-7)
            return outcomes
        return [branch if operation.name == "barrier" else (state.evolve(operation, on), values)]

    start = Statevector.from_int(0, 2**theirs.num_qubits), [0] * theirs.num_clbits
    chances = Counter()
    for state, values in run(theirs, range(theirs.num_qubits), range(theirs.num_clbits), [start]):
        chances["".join(map(str, values))] += np.linalg.norm(state.data) ** 2
    return chances


def assert_drawn_from(counts, chances):
    shots = sum(counts.values())
    assert set(counts) <= set(chances)
    rare = [bits for bits in chances if chances[bits] * shots < 10]
    bins = [[bits] for bits in chances if bits not in rare] + [rare] * bool(rare)
    expected = np.array([shots * sum(chances[bits] for bits in group) for group in bins])
    seen = np.array([sum(counts.get(bits, 0) for bits in group) for group in bins])
    assert ((seen - expected) ** 2 / np.maximum(expected, 1)).sum() < chi2.isf(1e-6, len(bins))


def assert_same_but_for_a_phase(a, b, atol=1e-12):
    overlap = np.vdot(a, b)
    np.testing.assert_allclose(np.asarray(a) * overlap / abs(overlap), b, atol=atol)
