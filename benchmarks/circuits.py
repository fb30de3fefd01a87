"""Circuits against other simulators, each at its best setting. A gate is (name, angles, qubits)."""

import os
from functools import partial

import jax
import numpy as np

import quantumdyn as qd
from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, median_seconds, verdict

OVER_QULACS, OVER_QSIM = 5, 1.2


def brick_gates(qubits, layers, turns=("rx", "rz")):
    rng = np.random.default_rng(0)
    for layer in range(layers):
        for qubit in range(qubits):
            yield from ((name, (rng.uniform(0, 2 * np.pi),), (qubit,)) for name in turns)
        yield from (("cz", (), (q, q + 1)) for q in range(layer % 2, qubits - 1, 2))


def fourier_gates(qubits):
    """On an entangled state, so that no simulator gains from qubits that are still 0."""
    yield from (("ry", (1 + qubit / 10,), (qubit,)) for qubit in range(qubits))
    yield from (("cz", (), (q, q + 1)) for q in range(qubits - 1))
    for j in range(qubits):
        yield "h", (), (j,)
        yield from (("cp", (np.pi / 2 ** (k - j),), (k, j)) for k in range(j + 1, qubits))
    yield from (("swap", (), (j, qubits - 1 - j)) for j in range(qubits // 2))


def as_circuit(qubits, gates):
    make = partial(getattr, qd.circuits.gates)
    return qd.circuits.Circuit(qubits, [make(name)(*angles, *on) for name, angles, on in gates])


def _ours(precision, given_state, qubits, gates):
    qd.set_precision(precision)
    # A copy, since untouched pages of zeros are quicker to read than a real ket.
    psi0 = jax.device_put(np.array(qd.basis(2**qubits, 0))) if given_state else None
    circuit = as_circuit(qubits, gates)
    return {"default": lambda: qd.circuits.simulate(circuit, psi0).state}


def _qulacs(qubits, gates):
    import qulacs
    from qulacs.circuit import QuantumCircuitOptimizer

    def gate(name, angles, on):
        on = [qubits - 1 - q for q in on]
        if name == "cp":
            phase = qulacs.gate.DenseMatrix(on[1], np.diag([1, np.exp(1j * angles[0])]))
            phase.add_control_qubit(on[0], 1)
            return phase
        return getattr(qulacs.gate, name.upper().replace("R", "Rot"))(*on, *angles)

    def fused(width):
        circuit = qulacs.QuantumCircuit(qubits)
        for one in gates:
            circuit.add_gate(gate(*one))
        if width:
            QuantumCircuitOptimizer().optimize(circuit, width)

        def run():
            state = qulacs.QuantumState(qubits)
            circuit.update_quantum_state(state)
            return state.get_vector()

        return run

    return {f"fusion {width}": fused(width) for width in (0, 2, 3)}


def _aer(qubits, gates):
    from qiskit import QuantumCircuit
    from qiskit_aer import AerSimulator

    circuit = QuantumCircuit(qubits)
    for name, angles, on in gates:
        getattr(circuit, name)(*angles, *(qubits - 1 - q for q in on))
    circuit.save_statevector()

    def run(width):
        simulator = AerSimulator(method="statevector", fusion_max_qubit=width)
        return simulator.run(circuit, shots=1).result().get_statevector().data

    return {f"fusion {width}": partial(run, width) for width in (2, 3, 5)}


def _qsim(qubits, gates):
    import cirq
    import qsimcirq

    makers = {"rx": cirq.rx, "ry": cirq.ry, "rz": cirq.rz, "cp": cirq.cphase}
    fixed, line = {"cz": cirq.CZ, "h": cirq.H, "swap": cirq.SWAP}, cirq.LineQubit.range(qubits)
    circuit = cirq.Circuit(
        (makers[name](*angles) if angles else fixed[name])(*(line[q] for q in on))
        for name, angles, on in gates
    )

    def with_fusion(width):
        options = qsimcirq.QSimOptions(max_fused_gate_size=width, cpu_threads=os.cpu_count())
        simulator = qsimcirq.QSimSimulator(options, circuit_memoization_size=1)
        return lambda: simulator.simulate(circuit).final_state_vector

    return {f"fusion {width}": with_fusion(width) for width in (2, 3, 4)}


SIMULATORS = {
    "Aer": _aer,
    "Qulacs": _qulacs,
    "quantumdyn": partial(_ours, "double", False),
    "quantumdyn, from a given ket": partial(_ours, "double", True),
    "qsim, single": _qsim,
    "quantumdyn, single": partial(_ours, "single", False),
    "quantumdyn, single, from a given ket": partial(_ours, "single", True),
}


def _at_its_best(name, qubits, gates):
    runs = SIMULATORS[name](qubits, gates)
    firsts = {setting: stopwatch(run)[0] for setting, run in runs.items()}
    close = [setting for setting in runs if firsts[setting] < 1.5 * min(firsts.values())]
    seconds, setting = min((median_seconds(runs[setting], 2.0), setting) for setting in close)
    row = {"simulator": name, "setting": setting, "first s": firsts[setting], "seconds": seconds}
    return row, np.asarray(runs[setting]())


def _compared(qubits, gates, names, reference=None):
    """The error is the distance from the `reference`, or else from the first one's state."""
    rows = {}
    for name in names:
        row, state = in_new_process(_at_its_best, name, qubits, list(gates))
        reference = state if reference is None else reference
        rows[name] = row | {"error": float(np.linalg.norm(state - reference))}
    return rows


def _beside_numpy(qubits, gates):
    """Ours alone on `brick_gates`, checked by plain arithmetic on halves of the state."""
    state = np.eye(1, 2**qubits, dtype=complex)[0]
    for name, angles, on in gates:
        if name == "cz":
            state.reshape(2 ** on[0], 4, -1)[:, 3] *= -1
            continue
        low, high = state.reshape(2 ** on[0], 2, -1).swapaxes(0, 1)
        turn = np.exp(0.5j * angles[0])
        if name == "rz":
            low *= turn.conjugate()
            high *= turn
        else:
            c, s = turn.real, -1j * turn.imag
            low[:], high[:] = c * low + s * high, s * low + c * high
    rows = _compared(qubits, gates, ("quantumdyn", "quantumdyn, single"), state).values()
    limits = zip(rows, (1e-12, 1e-4), strict=True)
    return [row | verdict(f"error {most:g}", row["error"] <= most) for row, most in limits]


def brickwork(alone=False):
    if alone:
        return _beside_numpy(22, list(brick_gates(22, 10)))
    rows = _compared(22, list(brick_gates(22, 10)), SIMULATORS)
    for name, row in rows.items():
        if name.startswith("quantumdyn"):
            peer, least = (
                ("qsim, single", OVER_QSIM) if "single" in name else ("Qulacs", OVER_QULACS)
            )
            # Our first call is set against the peer's later ones.
            row["speed-up"] = rows[peer]["seconds"] / row["seconds"]
            row["first call's"] = rows[peer]["seconds"] / row["first s"]
            if "given" in name:
                row |= verdict(least, min(row["speed-up"], row["first call's"]) >= least)
    return list(rows.values())


def fourier_transform():
    names = [name for name in SIMULATORS if "given" not in name]
    return list(_compared(24, list(fourier_gates(24)), names).values())


def _our_energy(qubits, gates):
    circuit = as_circuit(qubits, gates)
    ising = {f"Z{q} Z{q + 1}": -1.0 for q in range(qubits - 1)}
    ising |= {f"X{q}": -0.9 for q in range(qubits)}

    def energy(angles):
        result = qd.circuits.simulate(circuit.with_angles(angles), observables={"H": ising})
        return result.expect["H"]

    return jax.jit(energy), jax.jit(jax.value_and_grad(energy))


def _lightning_energy(qubits, gates):
    import pennylane as qml

    terms = [qml.Z(q) @ qml.Z(q + 1) for q in range(qubits - 1)] + [qml.X(q) for q in range(qubits)]
    ising = qml.Hamiltonian([-1.0] * (qubits - 1) + [-0.9] * qubits, terms)

    @qml.qnode(qml.device("lightning.qubit", wires=qubits), diff_method="adjoint")
    def energy(angles):
        left = iter(angles)
        for name, own, on in gates:
            getattr(qml, name.upper())(*(next(left) for _ in own), wires=on)
        return qml.expval(ising)

    def both(angles):
        gradient = qml.grad(energy)
        slopes = gradient(qml.numpy.array(angles, requires_grad=True))
        return float(gradient.forward), np.asarray(slopes)

    return energy, both


def _energy_times(make, qubits, gates):
    angles = np.array([angle for _, own, _ in gates for angle in own])
    value, both = (partial(f, angles) for f in make(qubits, gates))
    first, (_, slopes) = stopwatch(both)
    value()
    times = {"energy s": median_seconds(value), "with gradient s": median_seconds(both)}
    return {"first s": first} | times, np.asarray(slopes)


def variational():
    """An Ising chain's energy on 20 qubits after 10 layers of ry, rz and cz: 400 angles."""
    gates = list(brick_gates(20, 10, ("ry", "rz")))
    peer, expected = in_new_process(_energy_times, _lightning_energy, 20, gates)
    ours, slopes = in_new_process(_energy_times, _our_energy, 20, gates)
    error = float(np.linalg.norm(slopes - expected) / np.linalg.norm(expected))
    ours |= {"error": error, "speed-up": peer["with gradient s"] / ours["with gradient s"]}
    return [{"simulator": "Lightning"} | peer, {"simulator": "quantumdyn"} | ours]
