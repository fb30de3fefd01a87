"""Write qasm-exports.json: what Qiskit, Cirq, Braket and pytket export, with their own results.

Run it in an environment of its own. It needs no account and no network:

    pip install qiskit qiskit-aer cirq-core amazon-braket-sdk pytket pytket-pecos
    python tests/data/make_qasm_exports.py

With a file's name and a number it writes that many times more, which the tests read from
QUANTUMDYN_QASM_EXPORTS. A `state` is the tool's unitary applied to `start(qubits)`, with qubit 0
most significant. `counts` are from the tool's simulator, with the first declared bit on the left.
"""

import inspect
import json
import re
import sys
import warnings
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import numpy as np
from scipy.stats import unitary_group

STORED = Path(__file__).with_name("qasm-exports.json")
SHOTS = 2000
PACKAGES = ("qiskit", "qiskit-aer", "cirq-core", "amazon-braket-sdk", "pytket", "pytket-pecos")


def start(qubits):
    k = np.arange(1, 2**qubits + 1)
    return k * np.exp(1j * k**2) / np.linalg.norm(k)


def unitary(name, text, matrix, *, phase=False, inputs=None):
    """Only Braket's exports keep the global `phase`."""
    state = matrix @ start(len(matrix).bit_length() - 1)
    parts = [state.real.round(12).tolist(), state.imag.round(12).tolist()]
    return {"name": name, "text": text, "state": parts, "phase": phase, "inputs": inputs}


def sampled(name, text, strings):
    return {"name": name, "text": text, "counts": dict(sorted(Counter(strings).items()))}


def pick(rng, options):
    return options[rng.integers(len(options))]


def angles(rng, count):
    return rng.uniform(-7, 7, count).round(2).tolist()


def some(rng, qubits, count):
    return rng.permutation(qubits)[:count].tolist()


def of_qiskit(rng):
    from qiskit import QuantumCircuit, qasm2, qasm3
    from qiskit.circuit import Gate, Parameter, library
    from qiskit.quantum_info import Operator

    def matrix(circuit):
        return Operator(circuit.reverse_bits()).data

    gates = QuantumCircuit(4)
    for gate in library.get_standard_gate_name_mapping().values():
        if isinstance(gate, Gate):
            gate = gate.base_class(*angles(rng, len(gate.params)))
            gates.append(gate, some(rng, 4, gate.num_qubits))
    gates.append(library.RYGate(0.3).control(2, ctrl_state=1, annotated=False), some(rng, 4, 3))
    gates.append(library.SXGate().power(0.3).inverse(), some(rng, 4, 1))
    gates.unitary(unitary_group.rvs(4, random_state=rng), some(rng, 4, 2))
    yield unitary("qiskit 3 gates", qasm3.dumps(gates), matrix(gates))
    gates.data = [item for item in gates.data if item.qubits]
    yield unitary("qiskit 2 gates", qasm2.dumps(gates), matrix(gates))

    a, b, free = Parameter("a"), Parameter("b"), QuantumCircuit(2)
    functions = [abs(a), a.sign(), a.conjugate(), a**2, 2**a, a.arcsin(), a.arccos(), a.arctan()]
    for angle in [*functions, abs(b).log(), a.exp(), a.tan(), 1 / b, (a + 1) / 2 - b, (-a) ** 3]:
        free.crx(angle, *some(rng, 2, 2))
    inputs = {"a": round(rng.uniform(-1, 1), 3), "b": -2}
    bound = free.assign_parameters(inputs)
    yield unitary("qiskit 3 inputs", qasm3.dumps(free), matrix(bound), inputs=inputs)


def of_qiskit_with_conditions(rng):
    from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister, qasm3
    from qiskit.circuit.classical import expr
    from qiskit_aer import AerSimulator

    c, d = ClassicalRegister(2, "c"), ClassicalRegister(2, "d")

    def word(depth):
        if depth == 0:
            return expr.lift(pick(rng, words))
        # Aer runs no shifts, indices, variables or arithmetic.
        if rng.integers(4) == 0:
            return expr.bit_not(word(depth - 1))
        other = pick(rng, [word(0), int(rng.integers(4))])
        return pick(rng, [expr.bit_and, expr.bit_or, expr.bit_xor])(word(depth - 1), other)

    def truth(depth):
        if depth == 0:
            return expr.lift(pick(rng, [*c, *d]))
        if (kind := rng.integers(5)) == 0:
            return pick(rng, [expr.logic_not, expr.bit_not])(truth(depth - 1))
        if kind == 1:
            # Not a cast to `bool`, which Aer makes false for 2.
            return expr.not_equal(word(depth - 1), 0)
        if kind == 2:
            compare = [expr.equal, expr.not_equal, expr.less, expr.less_equal, expr.greater]
            return pick(rng, compare)(word(depth - 1), pick(rng, [word(0), int(rng.integers(4))]))
        join = [expr.logic_and, expr.logic_or, expr.bit_xor, expr.bit_and, expr.equal]
        return pick(rng, join)(truth(depth - 1), truth(depth - 1))

    def body():
        circuit.ry(*angles(rng, 1), qubit := int(rng.integers(3)))
        if rng.random() < 0.5:
            circuit.measure(qubit, pick(rng, [*c, *d]))

    for kind in ("conditions", "switch", "older switch", "loops"):
        circuit, words = QuantumCircuit(QuantumRegister(3, "q"), c, d), [c, d]
        circuit.h(range(3))
        circuit.measure(range(3), range(3))
        for _ in range(1 if kind == "loops" else 3):
            if "switch" in kind:
                with circuit.switch(pick(rng, words)) as case:
                    first, second, third = some(rng, 4, 3)
                    for labels in ((first, second), (third,), (case.DEFAULT,)):
                        with case(*labels):
                            body()
            elif kind == "loops":
                with circuit.for_loop(range(3)):
                    for jump in (circuit.continue_loop, circuit.break_loop):
                        body()
                        with circuit.if_test(truth(1)):
                            jump()
                    circuit.rx(1.0, 2)
            else:
                with circuit.if_test(truth(2)) as otherwise:
                    body()
                with otherwise:
                    body()
        circuit.measure([0, 2], d)
        counts = AerSimulator().run(circuit, shots=SHOTS, seed_simulator=1).result().get_counts()
        older = qasm3.ExperimentalFeatures.SWITCH_CASE_V1
        text = qasm3.dumps(circuit, **({"experimental": older} if "older" in kind else {}))
        yield sampled(
            f"qiskit 3 {kind}", text, {k.replace(" ", "")[::-1]: n for k, n in counts.items()}
        )


def of_cirq(rng):
    import cirq

    q, (a, b, c) = cirq.LineQubit.range(3), angles(rng, 3)
    powers = [cirq.X, cirq.Y, cirq.Z, cirq.H, cirq.CZ, cirq.CX, cirq.SWAP, cirq.ISWAP, cirq.XX]
    powers += [cirq.YY, cirq.ZZ, cirq.CCX, cirq.CCZ]
    gates = [*powers, *(gate ** pick(rng, [0.5, -0.5, 0.25, a]) for gate in powers), cirq.I]
    gates += [cirq.S, cirq.T**-1, cirq.CSWAP, cirq.rx(a), cirq.ry(b), cirq.rz(c), cirq.ms(a)]
    gates += [cirq.PhasedXPowGate(phase_exponent=a, exponent=b), cirq.FSimGate(a, b)]
    gates += [cirq.PhasedXZGate(x_exponent=a, z_exponent=b, axis_phase_exponent=c)]
    gates += [cirq.MatrixGate(unitary_group.rvs(2, random_state=rng)), cirq.H.controlled()]
    gates += [cirq.Y.controlled(control_values=[0])]
    circuit = cirq.Circuit(g(*(q[i] for i in some(rng, 3, cirq.num_qubits(g)))) for g in gates)

    first, second = some(rng, 3, 2)
    measuring = cirq.Circuit(
        [cirq.ry(angle)(qubit) for angle, qubit in zip(angles(rng, 3), q, strict=True)],
        cirq.measure(q[first], key="a", invert_mask=(True,)),
        cirq.X(q[second]).with_classical_controls("a"),
        cirq.measure(q[second], q[first], key="b"),
        cirq.reset(q[first]),
    )
    for number in ("2.0", "3.0"):
        name = f"cirq {number[0]}"
        yield unitary(f"{name} gates", circuit.to_qasm(version=number), circuit.unitary())
        # Only version 3 has several conditions, or one on several bits.
        keys = ["a", "b"] if number == "3.0" else ["a"]
        whole = measuring + cirq.H(q[first]).with_classical_controls(*keys)
        whole += cirq.measure(*q, key="c")
        text = whole.to_qasm(version=number)
        records = cirq.Simulator(seed=1).run(whole, repetitions=SHOTS).measurements
        order = re.findall(r"^(?:creg|bit\[\d+\]) m_(\w)", text, re.MULTILINE)
        rows = np.hstack([records[key] for key in order])
        yield sampled(f"{name} conditions", text, ("".join(map(str, row)) for row in rows))


def of_braket(rng):
    from braket.circuits import Circuit, FreeParameter, Gate, Instruction, Observable
    from braket.devices import LocalSimulator
    from braket.experimental_capabilities import EnableExperimentalCapability

    def text(circuit):
        return circuit.to_ir("OPENQASM").source

    kinds = [kind for kind in vars(Gate).values() if inspect.isclass(kind)]
    kinds = [kind for kind in kinds if kind.__name__ not in ("Unitary", "PulseGate", "GPhase")]
    for name in ("gates", "modifiers"):
        circuit = Circuit().h(range(4)).gphase(0.3).gphase(0.4, control=[1, 3], control_state="01")
        for kind in kinds:
            gate = kind(*angles(rng, len(inspect.signature(kind).parameters)))
            order, size, options = some(rng, 4, 4), gate.qubit_count, {}
            if name == "modifiers":
                control = order[size : size + rng.integers(3)]
                # `to_unitary` takes the values of controls in reverse, so they are made alike.
                state = [int(rng.integers(2))] * len(control)
                options = {"control": control, "control_state": state}
                # Where an eigenvalue is −1 but for rounding, Braket's root is either of the two.
                eigenvalues = np.linalg.eigvals(gate.to_matrix())
                is_unsure = np.abs(eigenvalues + 1).min() < 1e-9 and gate.to_matrix().imag.any()
                options["power"] = pick(rng, [2, -1, -3] if is_unsure else [2, -1, 0.5, -0.3, 1.7])
            circuit.add(Instruction(gate, order[:size], **options))
        circuit.unitary(some(rng, 4, 2), unitary_group.rvs(4, random_state=rng))
        circuit.state_vector().expectation(Observable.X() @ Observable.Z(), [0, 1])
        yield unitary(f"braket {name}", text(circuit), circuit.to_unitary(), phase=True)

    theta, inputs = FreeParameter("theta"), {"theta": angles(rng, 1)[0]}
    native = Circuit().prx(0, (theta + 1) / 2, 2 * theta / 3).ms(1, 0, theta**2, 0.2, -theta)
    circuit = Circuit().add_verbatim_box(native.gpi2(1, 0.5))
    matrix = circuit.make_bound_circuit(inputs).to_unitary()
    yield unitary("braket verbatim", text(circuit), matrix, phase=True, inputs=inputs)

    with EnableExperimentalCapability():
        circuit = Circuit().prx(0, *angles(rng, 2)).measure_ff(0, 7).cc_prx(1, *angles(rng, 2), 7)
        circuit.prx(0, *angles(rng, 2))
        counts = LocalSimulator().run(circuit, shots=SHOTS).result().measurement_counts
    yield sampled("braket feedback", text(circuit), counts)


def of_pytket(rng):
    from pytket import Circuit, OpType
    from pytket.circuit import logic_exp as logic
    from pytket.qasm import circuit_to_qasm_str
    from pytket_pecos import Emulator

    # By their numbers of angles and of qubits.
    kinds = {
        (0, 1): "X Y Z H S Sdg T Tdg SX SXdg V Vdg noop",
        (1, 1): "Rx Ry Rz U1",
        (2, 1): "U2",
        (3, 1): "U3 TK1",
        (0, 2): "CX CY CZ CH CSX CSXdg CV CVdg CS CSdg SWAP ECR ZZMax ISWAPMax",
        (1, 2): "CRx CRy CRz CU1 XXPhase YYPhase ZZPhase ISWAP ESWAP",
        (2, 2): "FSim PhasedISWAP",
        (3, 2): "CU3 TK2",
        (0, 3): "CCX CSWAP BRIDGE",
        (1, 3): "XXPhase3",
        (0, 4): "CnX",
    }
    for header in ("qelib1", "hqslib1"):
        circuit = Circuit(4)
        for (count, size), names in kinds.items():
            for name in names.split():
                circuit.add_gate(getattr(OpType, name), angles(rng, count), some(rng, 4, size))
        if header == "hqslib1":
            circuit.PhasedX(*angles(rng, 2), 0)
        text = circuit_to_qasm_str(circuit, header=header)
        yield unitary(f"pytket {header} gates", text, circuit.get_unitary())

    for kind in ("conditions", "assignments"):
        circuit = Circuit(3)
        a, b, c = (circuit.add_c_register(name, 2) for name in "abc")
        for qubit, bit in zip([0, 1, 2, 0], [*a, *b], strict=True):
            circuit.H(qubit).Measure(circuit.qubits[qubit], bit)
        # The emulator's registers have one bit more than was declared, so overflows are masked.
        words = [a ^ b, a & b, a | b, b >> 1, *(x & 3 for x in (a + b, a - b, a * b, a << 1))]
        value = int(rng.integers(1, 3))
        comparisons = [logic.reg_eq, logic.reg_neq, logic.reg_lt, logic.reg_geq]
        conditions = [a[0] ^ b[1], logic.if_not_bit(a[0] & (a[1] | b[0])), b[0]]
        conditions += [pick(rng, comparisons)(x, value) for x in (a, b, pick(rng, words))]
        for condition in conditions:
            circuit.Ry(*angles(rng, 1), int(rng.integers(3)), condition=condition)
            if kind == "assignments":
                target, result = pick(rng, [a, b]).to_list(), pick(rng, words)
                circuit.add_clexpr_from_logicexp(result, target, condition=pick(rng, [*a, *b]))
        if kind == "assignments":
            circuit.add_c_xor(a[0], b[0], a[1]).add_c_setbits([True], [b[1]])
        circuit.Measure(circuit.qubits[1], c[0]).Measure(circuit.qubits[2], c[1])
        text = circuit_to_qasm_str(circuit, header="hqslib1")
        emulator = Emulator(circuit, qsim="state-vector", seed=1)
        found = emulator.engine.run(emulator.phir, shots=SHOTS // 4)
        registers = ([f"{int(x, 2) & 3:02b}"[::-1] for x in found[name]] for name in "abc")
        yield sampled(f"pytket {kind}", text, map("".join, zip(*registers, strict=True)))


def main(path=STORED, rounds=1):
    warnings.simplefilter("ignore")
    makers = (of_qiskit, of_qiskit_with_conditions, of_cirq, of_braket, of_pytket)
    exports = [
        export
        for seed in range(int(rounds))
        for make in makers
        for export in make(np.random.default_rng(seed))
    ]
    versions = json.dumps({name: version(name) for name in PACKAGES})
    rows = ",\n".join(map(json.dumps, exports))
    Path(path).write_text(f'{{"versions": {versions}, "exports": [\n{rows}\n]}}\n')


if __name__ == "__main__":
    main(*sys.argv[1:])
