import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from circuit_references import (
    PUBLIC,
    QISKIT,
    assert_drawn_from,
    distribution,
    phase_layers,
    random_ket,
    random_pair,
    state_of,
)
from numpy.testing import assert_allclose
from qiskit import QuantumCircuit
from qiskit.quantum_info import Pauli

import quantumdyn as qd
from quantumdyn.circuits import Circuit, simulate
from quantumdyn.circuits import gates as g
from quantumdyn.circuits.library import GATES

pytestmark = pytest.mark.both_engines
KEY = jax.random.key(0)


def test_every_standard_gate_is_qiskits():
    rng = np.random.default_rng(0)
    for name in PUBLIC:
        angles, qubits = rng.uniform(-7, 7, GATES[name].angles), [2, 0, 1][: GATES[name].qubits]
        theirs, psi0 = QuantumCircuit(3), random_ket(rng, 3)
        theirs.append(QISKIT[name].base_class(*angles), qubits)
        state = simulate(Circuit(3, getattr(g, name)(*angles, *qubits)), psi0).state
        assert_allclose(state, state_of(theirs, psi0), atol=1e-15, err_msg=name)


@pytest.mark.parametrize(
    ("qubits", "fusion"),
    [(1, None), (6, 2), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(5, None), (10, 4)])],
)
def test_random_circuits_are_within_their_error(qubits, fusion):
    rng = np.random.default_rng(qubits)
    for _ in range(3):
        (ours, theirs), psi0 = random_pair(rng, qubits, 60), random_ket(rng, qubits)
        result = simulate(ours, psi0, fusion=fusion)
        assert np.linalg.norm(result.state - state_of(theirs, psi0)) < result.error < 1e-12


def fourier(qubits):
    def turns(j):
        return [g.cp(np.pi / 2 ** (k - j), k, j) for k in range(qubits - 1, j, -1)]

    swaps = [g.swap(j, qubits - 1 - j) for j in range(qubits // 2)]
    return Circuit(qubits, [[[g.h(j), turns(j)] for j in range(qubits)], swaps])


def test_diagonal_gates_are_merged_and_swaps_are_free():
    psi0 = random_ket(np.random.default_rng(0), 16)
    result = simulate(fourier(16), psi0)
    assert_allclose(result.state, np.fft.ifft(psi0, norm="ortho"), atol=1e-15)
    assert result.stats["passes"] <= 7


@pytest.mark.slow
def test_single_precision_is_within_its_error(single):
    rng = np.random.default_rng(1)
    repeated, other = Circuit(9, [[g.rx(0.1, 0), g.h(1), g.t(1)]] * 300), QuantumCircuit(9)
    for _ in range(300):
        other.rx(0.1, 0), other.h(1), other.t(1)
    for ours, theirs in (random_pair(rng, 9, 100), phase_layers(rng, 9, 3), (repeated, other)):
        for run in (simulate, jax.jit(simulate)):
            result = run(ours)
            assert result.state.dtype == np.complex64 and result.ok
            assert np.linalg.norm(result.state - state_of(theirs)) < result.error
    with pytest.warns(qd.AccuracyWarning, match="double"):
        simulate(Circuit(9, [repeated] * 10))


@pytest.mark.slow
def test_a_trace_in_single_precision_leaves_nothing_behind():
    flip = [[0, 1], [1, 0]]
    start = Circuit(1, [g.h(0), g.t(0), g.rx(0.1, 0), g.unitary(flip, 0)])

    def state(x):
        return simulate(Circuit(1, [start, g.ry(x, 0), g.unitary(np.array(flip) + 0 * x, 0)])).state

    with qd.precision("single"):
        kept = jax.jit(state).lower(0.3)
    assert kept.out_info.dtype == np.complex64
    assert_allclose(jax.jit(state)(0.3), state(0.3), atol=1e-15)


def ladder(qubits, layers):
    rows = [g.cz(range(i % 2, qubits - 1, 2), range(i % 2 + 1, qubits, 2)) for i in range(layers)]
    return Circuit(qubits, [[g.ry(0.0, range(qubits)), row] for row in rows])


@pytest.mark.slow
def test_a_state_that_starts_small():
    circuit, theirs = ladder(17, 3), QuantumCircuit(17)
    angles = np.random.default_rng(0).normal(size=51)
    for layer in range(3):
        for qubit in range(17):
            theirs.ry(angles[17 * layer + qubit], qubit)
        theirs.cz(range(layer % 2, 16, 2), range(layer % 2 + 1, 17, 2))

    def value(angles, psi0):
        result = simulate(circuit.with_angles(angles), psi0, observables={"a": "X1 Z9 X16"})
        return result.expect["a"], result.state

    slopes, state = jax.grad(value, has_aux=True)(angles, None)
    assert_allclose(state, state_of(theirs), atol=1e-14)
    assert_allclose(
        slopes, jax.grad(value, has_aux=True)(angles, qd.basis(2**17, 0))[0], atol=1e-14
    )


@pytest.mark.medium
@pytest.mark.xla
def test_depth_and_new_angles_add_nothing_to_compile(compilations):
    def program(circuit):
        def value(angles):
            return simulate(circuit.with_angles(angles), observables={"z": "Z0"}).expect["z"]

        return jax.jit(jax.grad(value)).lower(circuit.angles).as_text().count("\n")

    shallow, deep = ladder(10, 7), ladder(10, 700)
    assert program(deep) < 1.01 * program(shallow)
    simulate(shallow)
    compilations.clear()
    simulate(shallow.with_angles(np.ones(70))), simulate(ladder(10, 8))
    assert not compilations


def test_readouts():
    rng = np.random.default_rng(2)
    psi = random_ket(rng, 5)
    strings = {"".join(rng.choice(list("IXYZ"), 5)): rng.normal() for _ in range(40)}
    strings |= {"".join(rng.choice(list("IZ"), 5)): rng.normal() for _ in range(40)}
    observables = {"sum": strings, "one": "Y1 X4", "dense": qd.embed(qd.sigmay(), 1, [2] * 5)}
    result = simulate(
        Circuit(5), psi, observables=observables, marginals={"m": [3, 0, 1]}, shots=20000, key=KEY
    )

    def mean(string):
        return np.vdot(psi, Pauli(string).to_matrix() @ psi).real

    expected = sum(weight * mean(string) for string, weight in strings.items())
    found = [result.expect[name] for name in observables]
    assert_allclose(found, [expected, mean("IYIIX"), mean("IYIII")], atol=1e-14)
    chances = abs(psi) ** 2
    marginal = np.einsum("abcde->dab", chances.reshape([2] * 5))
    assert_allclose(result.marginals["m"], marginal.ravel(), atol=1e-15)
    assert_drawn_from(result.counts(), {f"{i:05b}": p for i, p in enumerate(chances)})


def test_teleportation():
    sent = [g.ry(0.7, 0), g.h(1), g.cx(1, 2), g.cx(0, 1), g.h(0), g.measure([0, 1])]
    circuit = Circuit(3, [sent, g.when(1, g.x(2)), g.when(0, g.z(2)), g.measure(2)])
    result = simulate(circuit, observables={"x": "X2"}, shots=3000, key=KEY)
    assert_allclose(result.expect["x"], np.sin(0.7), atol=1e-14)
    ket = np.array([np.cos(0.35), np.sin(0.35)])
    assert_allclose(result.state.reshape(2, 2, 2)[tuple(result.bits[0, :2])], ket, atol=1e-15)
    assert_drawn_from(result.counts(), {f"{i:03b}": ket[i % 2] ** 2 / 4 for i in range(8)})


@pytest.mark.slow
def test_conditions_nest_and_outlast_a_change_of_their_bits():
    inner = [g.measure(1, 0), g.ry(1.0, 2), g.when(0, [g.swap(0, 2), g.reset(1)], values=[0])]
    start = [g.ry([1.0, 2.0, 0.5], range(3)), g.cx(0, 1), g.measure(0, 0)]
    end = [g.measure(2, 1), g.h(2), g.measure(range(3), [2, 3, 4])]
    ours = Circuit(3, [start, g.when(0, inner, otherwise=[g.h(1), g.measure(1, 1)]), end])
    theirs = QuantumCircuit(3, 5)
    theirs.ry(1, 0), theirs.ry(2, 1), theirs.ry(0.5, 2), theirs.cx(0, 1), theirs.measure(0, 0)
    with theirs.if_test((0, 1)) as otherwise:
        theirs.measure(1, 0), theirs.ry(1, 2)
        with theirs.if_test((0, 0)):
            theirs.swap(0, 2), theirs.reset(1)
    with otherwise:
        theirs.h(1), theirs.measure(1, 1)
    theirs.measure(2, 1), theirs.h(2), theirs.measure(range(3), [2, 3, 4])
    for fusion in (None, 2):
        counts = simulate(ours, shots=20000, key=KEY, fusion=fusion).counts()
        assert_drawn_from(counts, distribution(theirs))


def central_difference(f, x, direction, step=1e-5):
    ahead, behind = (jax.tree.map(lambda a, b: a + s * b, x, direction) for s in (step, -step))  # noqa: B023
    return (f(ahead) - f(behind)) / (2 * step)


@pytest.mark.medium
@pytest.mark.parametrize("fusion", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_the_adjoint_gradient_of_every_leaf(fusion):
    rng = np.random.default_rng(3)
    circuit = Circuit(5, [random_pair(rng, 5, 40)[0], phase_layers(rng, 5, 1)[0]])
    inputs, target = (circuit, random_ket(rng, 5), 0.3), random_ket(rng, 5)

    def value(inputs):
        circuit, psi0, weight = inputs
        observables = {"h": {"X0 Y3": weight, "Z1": 1.0, "Y2 Y4": -2.0}}
        result = simulate(circuit, psi0, observables=observables, fusion=fusion, tol=1.0)
        return result.expect["h"] + jnp.vdot(target, result.state).imag

    slopes = jax.tree.leaves(jax.grad(value)(inputs))
    leaves, structure = jax.tree.flatten(inputs)
    for i, leaf in enumerate(leaves):
        change = rng.normal(size=np.shape(leaf)) * (1 + 2j if np.iscomplexobj(leaf) else 1)
        direction = structure.unflatten([change if j == i else 0 for j in range(len(leaves))])
        expected = central_difference(value, inputs, direction, 1e-6)
        assert_allclose((slopes[i] * change).sum().real, expected, atol=1e-8)


def pair_energy(angles):
    circuit = Circuit(2, [g.ry(angles[0], 0), g.rx(angles[1], 1), g.cx(0, 1)])
    return simulate(circuit, observables={"z": "IZ"}).expect["z"]


@pytest.mark.slow
def test_modes_and_orders_of_derivatives():
    def exact(angles):
        return jnp.cos(angles).prod()

    angles = np.array([[0.3, 1.1], [0.0, 2.0], [4.0, -1.0]])
    for transform in (
        lambda f: jax.vmap(jax.jacfwd(f)),
        lambda f: jax.jit(jax.vmap(jax.hessian(f))),
        lambda f: jax.vmap(jax.jacfwd(jax.jacfwd(f))),
        lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
        lambda f: jax.jacrev(lambda x: jax.vmap(lambda y: f(jnp.stack([x[0, 0], y])))(x[:, 1])),
    ):
        assert_allclose(transform(pair_energy)(angles), transform(exact)(angles), atol=1e-14)


@pytest.mark.slow
def test_gradient_memory_does_not_grow_with_depth():
    def states(circuit):
        def value(angles):
            return simulate(circuit.with_angles(angles), observables={"z": "Z0"}).expect["z"]

        compiled = jax.jit(jax.grad(value)).lower(circuit.angles).compile()
        return compiled.memory_analysis().temp_size_in_bytes / (16 * 2**20)

    assert states(ladder(20, 300)) < states(ladder(20, 30)) + 0.1 < 6


def test_a_sweep_keeps_a_bad_point_apart():
    swept = qd.sweep(lambda a: pair_energy([a, 0.5]), {"a": [0.1, np.nan, 2.0]})
    assert swept.status.tolist() == [0, qd.Status.BAD_OPERATOR, 0]
    assert_allclose(swept.values, np.cos([0.1, np.nan, 2.0]) * np.cos(0.5), atol=1e-15)


@pytest.mark.slow
def test_shots_under_vmap():
    def ones(angle, key):
        circuit = Circuit(1, [g.rx(angle, 0), g.measure(0, 0), g.x(0), g.measure(0, 1)])
        return simulate(circuit, shots=1000, key=key).bits

    keys = jax.random.split(KEY, 3)
    bits = jax.vmap(ones)(np.array([1.0, np.nan, 2.0]), keys)
    assert (bits[1] == -1).all() and (bits[0].sum(1) == 1).all()
    assert (bits[2] == ones(2.0, keys[2])).all()


@pytest.mark.slow
def test_a_pulses_propagator_is_a_gate():
    def flipped(rabi):
        pulse = qd.propagator(rabi * qd.sigmax() / 2, [0, 1]).final
        circuit = Circuit(2, [g.x(0), g.controlled(g.unitary(pulse, 1), 0)])
        return simulate(circuit, marginals={"p": 1}).marginals["p"][1]

    expected = np.sin(0.4) ** 2, np.sin(0.8) / 2
    assert_allclose(jax.value_and_grad(flipped)(0.8), expected, atol=1e-8)


@pytest.mark.medium
def test_values_and_gradients_export_with_no_tf32(single):
    from test_export import assert_exports

    rng = np.random.default_rng(4)
    circuit = Circuit(9, [random_pair(rng, 9, 40)[0], phase_layers(rng, 9, 2)[0]])

    def value(x):
        turned = circuit.with_angles(x * circuit.angles.astype(np.float32))
        return simulate(turned, observables={"a": {"X0 Y1": x}}).expect["a"]

    assert_exports(value)


def test_a_circuit_is_a_pytree_that_pickles():
    circuit = Circuit(2, [g.u([1, 2], 3, [4, 5], [0, 1]), g.unitary(np.eye(2), 0)])
    assert circuit.angles.tolist() == [1, 3, 4, 2, 3, 5]
    assert [np.shape(leaf) for leaf in jax.tree.leaves(circuit)] == [(6,), (1, 2, 2)]
    assert jax.tree.structure(pickle.loads(pickle.dumps(circuit))) == jax.tree.structure(circuit)
    assert Circuit(2, g.inverse(circuit)).angles.tolist() == [2, 3, 5, 1, 3, 4]


MEASURING = Circuit(1, [g.rx(1.0, 0), g.measure(0), g.h(0)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: g.cx(1, 1), "must differ"),
        (lambda: g.rx(0, 0.5), "must be an integer"),
        (lambda: g.h(-1), "at least 0"),
        (lambda: g.rx([1, 2], 0), "vmap"),
        (lambda: g.cx([0, 1], [2, 3, 4]), "equally many"),
        (lambda: g.unitary(np.eye(3), 0), r"shape \(2, 2\)"),
        (lambda: g.controlled(g.x(0), 0), "must differ"),
        (lambda: g.inverse(g.measure(0)), "cannot be inverted"),
        (lambda: g.when([0, 1], g.x(0), values=2), "a 0 or 1 for each"),
        (lambda: Circuit(2, g.h(2)), "qubits are 0 to 1"),
        (lambda: Circuit(2, [g.h]), "must list gates"),
        (lambda: Circuit(2, g.rx(1, 0)).with_angles([1, 2]), r"shape \(1,\)"),
        (lambda: simulate("qreg q[1];"), "from_qasm"),
        (lambda: simulate(Circuit(1, g.rx(np.inf, 0))), r"angles\[0\]` is inf"),
        (lambda: simulate(Circuit(1), observables={"a": {"X": np.nan}}), "`observables` are not"),
        (lambda: simulate(Circuit(1), shots=0, key=KEY), "`shots` must be an integer"),
        (lambda: simulate(Circuit(1, g.unitary([[1, 1], [0, 1]], 0))), "far from unitary"),
        (lambda: simulate(Circuit(2), [1, 0]), "`psi0` must be a ket of 2"),
        (lambda: simulate(Circuit(1), [0, 0]), "`psi0` is zero"),
        (lambda: simulate(Circuit(2), observables={"a": "Z"}), "each of the 2 qubits"),
        (lambda: simulate(Circuit(2), observables={"a": "Z0 X0"}), "each once"),
        (lambda: simulate(Circuit(2), marginals={"a": [2]}), "0 to 1"),
        (lambda: simulate(Circuit(2), shots=5), "`key` is needed"),
        (lambda: simulate(MEASURING), "on the way, so `key`"),
        (lambda: simulate(MEASURING, key=KEY, observables={"z": "Z"}), "means over `shots`"),
        (
            lambda: jax.grad(lambda c: simulate(c, key=KEY).state.real[0])(MEASURING),
            "no derivative",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_weight_has_no_derivative_through_a_measurement_either():
    def value(weight):
        return simulate(MEASURING, observables={"z": {"Z": weight}}, shots=9, key=KEY).expect["z"]

    with pytest.raises(ValueError, match="no derivative"):
        jax.grad(value)(1.0)


def test_gates_take_keywords_and_can_be_counted():
    circuit = Circuit(3, [g.crx(target=2, control=1, theta=0.5), g.when([0, 1], g.h(0), values=0)])
    assert circuit.gate_counts() == {"crx": 1, "if": 1, "h": 1}
    assert "crx(0.5) q[1], q[2];" in qd.circuits.to_qasm(circuit)
    with pytest.raises(TypeError, match=r"takes \(theta, qubit\)"):
        g.rx(0)


@pytest.mark.parametrize("devices", [None, jax.devices()[:2], jax.devices()[:3]])
def test_bits_that_were_never_measured_into_are_zero(devices):
    def z(angle):
        chosen = g.when(0, g.x(0), otherwise=[g.ry(angle, 0), g.when(1, g.h(0), values=1)])
        circuit = Circuit(4, [chosen, g.measure(0)])
        return simulate(circuit, observables={"z": {"Z0": 1 + 0j}}, devices=devices).expect["z"]

    assert_allclose(z(0.7), np.cos(0.7), atol=1e-15)
    if devices is None:
        assert_allclose(jax.grad(z)(0.7), -np.sin(0.7), atol=1e-15)


def test_large_angles_beside_a_traced_one_count_in_the_error(single):
    result = jax.jit(lambda x: simulate(Circuit(1, [g.ry(x, 0), g.ry(1000.1, 0)])))(0.5)
    assert np.linalg.norm(result.state - np.array([np.cos(500.3), np.sin(500.3)])) < result.error


def test_a_leaky_gate_counts_in_the_error():
    with pytest.warns(qd.AccuracyWarning, match="unitary"):
        result = simulate(Circuit(1, g.unitary(np.diag([0.999, 1]), 0)))
    assert not result.ok and 0.00099 < result.error < 0.002


@pytest.mark.parametrize("qubits", [45, 5000])
def test_too_many_qubits_are_refused_before_planning(qubits, monkeypatch):
    monkeypatch.setattr("quantumdyn.circuits.simulation.planned", None)
    with pytest.raises(qd.TooLargeError, match=f"{qubits} qubits"):
        simulate(Circuit(qubits, g.h(range(qubits))))
