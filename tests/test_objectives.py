import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import N, X, random_hermitian
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import control


def z_rotations(angles):
    return functools.reduce(np.kron, [np.diag([1, np.exp(1j * angle)]) for angle in angles])


def test_gate_infidelity_is_the_average_over_states_leakage_included():
    rng, levels = np.random.default_rng(0), [2, 0]
    U, target = expm(-1j * random_hermitian(rng, 3)), expm(-1j * random_hermitian(rng, 2))
    # The six poles of the Bloch sphere average a fidelity exactly.
    poles = [
        np.array(v) / np.linalg.norm(v)
        for v in ([1, 0], [0, 1], [1, 1], [1, -1], [1, 1j], [1, -1j])
    ]
    block = U[np.ix_(levels, levels)]
    expected = 1 - np.mean([abs(np.vdot(target @ v, block @ v)) ** 2 for v in poles])
    for given in (U, U[:, levels]):
        assert_allclose(control.gate_infidelity(given, target, subspace=levels), expected)


@pytest.mark.parametrize("qubits", [1, 2, 3])
def test_local_z_rotations_cost_nothing(qubits):
    rng = np.random.default_rng(qubits)
    infidelity = jax.jit(functools.partial(control.gate_infidelity, local_z=True))
    for mixing in np.geomspace(1e-4, 10, 60):
        target = expm(-1j * mixing * random_hermitian(rng, 2**qubits))
        before, after = (z_rotations(rng.uniform(0, 7, qubits)) for _ in range(2))
        assert abs(infidelity(after @ target @ before, target)) < 1e-12


def test_local_z_does_not_make_an_entangling_phase():
    cz = np.diag([1, 1, 1, -1])
    assert_allclose(control.gate_infidelity(np.eye(4), cz, local_z=True), 1 - 12 / 20)
    assert_allclose(
        control.gate_infidelity(z_rotations([np.pi] * 2) @ cz, cz, local_z=True), 0, atol=1e-14
    )


def test_terms_on_a_rabi_flop():
    times = np.linspace(0, 2, 401)
    result = qd.sesolve(X / 2, [1, 0], times, observables={"n": N})
    assert_allclose(control.state_infidelity(result, [0, 1]), np.cos(1) ** 2)
    assert_allclose(control.observable_error(result, "n", 1.0), np.cos(1) ** 4)
    for mean in (control.time_average(result, "n"), control.forbidden_population(result, [1])):
        assert_allclose(mean, 0.5 - np.sin(2) / 4, atol=1e-6)


def test_power_and_roughness():
    pulse = control.Pulse(control.Fourier([3.0]), 2.0, slices=4000)
    assert_allclose(control.power(pulse), 9, rtol=1e-3)
    assert_allclose(control.roughness(pulse), 9 * (np.pi / 2) ** 2, rtol=1e-3)


def test_ensembles():
    def product(detuning, gain):
        return detuning * gain

    axes = {"detuning": [1.0, 2.0], "gain": [1.0, 3.0]}
    assert control.mean_over(product, axes) == 3 and control.worst_over(product, axes) == 6
    assert_allclose(control.mean_over(product, axes, weights=[[0, 1], [3, 0]]), 9 / 4)
    assert_allclose(control.worst_over(product, axes, norm=2), np.sqrt(50))
    slope = jax.grad(lambda x: control.worst_over(lambda **p: x * product(**p), axes, norm=2))(2.0)
    assert_allclose(slope, np.sqrt(50))


def test_mistakes_do_not_give_plausible_numbers():
    with pytest.raises(ValueError, match="normalised"):
        control.gate_infidelity(np.eye(2), [[1, 1], [1, -1]])
    assert np.isnan(control.worst_over(lambda x: -x, {"x": [0.5, 0.99]}, norm=8))


CZ, QUBITS = np.diag([1, 1, 1, -1]), [0, 1, 3, 4]
CONDITIONAL = np.pi * qd.tensor(qd.projection(3, 1, 1), qd.projection(3, 1, 1))


def test_a_gate_on_two_transmons_is_judged_on_their_qubits():
    whole = qd.propagator(CONDITIONAL, [0, 1])
    columns = qd.sesolve(CONDITIONAL, np.eye(9)[:, QUBITS], [0, 1])
    for given in (whole, columns, qd.asoperator(whole.final, dims=(3, 3))):
        assert_allclose(control.gate_infidelity(given, CZ), 0, atol=1e-8)
    assert_allclose(jax.jit(control.gate_infidelity)(columns, CZ), 0, atol=1e-8)
    labels = [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert_allclose(control.gate_infidelity(whole, CZ, subspace=labels), 0, atol=1e-8)
    assert_allclose(control.gate_infidelity(whole, CZ, subspace=range(4)), 0.6)
    with pytest.raises(ValueError, match=r"`subspace`: \[0, 1, 3, 4\] for dims \(3, 3\)"):
        control.gate_infidelity(whole.final, CZ)
    with pytest.raises(ValueError, match="not clear"):
        control.gate_infidelity(whole, X)
    with pytest.raises(ValueError, match="began from the first 4 levels"):
        control.gate_infidelity(qd.sesolve(CONDITIONAL, np.eye(9, 4), [0, 1]), CZ)


@pytest.mark.parametrize(
    ("dims", "kept"), [((2, 4), (2, 2)), ((3, 2, 3), (2, 2, 2)), ((4, 3), (3, 2)), ((5,), (3,))]
)
def test_the_default_subspace_is_the_lowest_levels_of_each_factor(dims, kept):
    gate = expm(1j * random_hermitian(np.random.default_rng(0), np.prod(kept)))
    isometry = functools.reduce(np.kron, map(np.eye, dims, kept))
    U = qd.asoperator(isometry @ gate @ isometry.T, dims=dims)
    assert_allclose(control.gate_infidelity(U, qd.asoperator(gate, dims=kept)), 0, atol=1e-13)


@pytest.mark.medium
def test_channels_and_states_of_two_transmons():
    # Only the second excited level decays.
    decay = [qd.embed(qd.projection(3, 1, 2), 0, (3, 3))]
    channel = qd.propagator(CONDITIONAL, [0, 1], decay)
    for objective in (control.gate_infidelity, control.process_infidelity):
        assert_allclose(objective(channel, CZ), 0, atol=1e-8)
    with pytest.raises(ValueError, match="`subspace`"):
        control.channel_infidelity(channel.final, CZ)
    start, wanted = np.eye(9)[QUBITS].sum(0) / 2, np.array([1, 1, 1, -1]) / 2
    closed = qd.sesolve(CONDITIONAL, start, [0, 0.5, 1])
    opened = qd.mesolve(CONDITIONAL, start, [0, 0.5, 1], decay)
    for result, target in ((closed, wanted), (opened, wanted), (opened, np.outer(wanted, wanted))):
        assert_allclose(control.state_infidelity(result, target), 0, atol=1e-7)
        assert_allclose(control.forbidden_population(result, [(1, 0), (2, 0)]), 0.25, atol=1e-8)
    with pytest.raises(ValueError, match="`subspace`"):
        control.state_infidelity(closed.final, wanted)


def test_an_open_systems_array_is_not_read_as_kets():
    rho, damping = np.diag([0.7, 0.3]), np.diag([1, 0.8, 0.8, 0.64]) + 0.36 * np.eye(4, k=3)
    for call, cure in [
        (lambda: control.state_infidelity(rho, np.eye(2)), "qd.fidelity"),
        (lambda: control.state_infidelity(rho, [1, 0]), "qd.fidelity"),
        (lambda: control.gate_infidelity(rho, X), "density matrix"),
        (lambda: control.gate_infidelity(damping, X), "channel_infidelity"),
        (lambda: control.gate_infidelity(damping, CZ), "channel_infidelity"),
        (lambda: control.gate_infidelity(np.kron(X, X), X), "channel_infidelity"),
        (lambda: control.channel_infidelity(np.diag([1, 1j, 1, 1]), X), "gate_infidelity"),
    ]:
        with pytest.raises(ValueError, match=cure):
            call()
    swap = np.eye(4)[[0, 2, 1, 3]]
    for gate in (swap, np.kron(X, X), np.eye(4), np.diag([1, 1, -1])):
        assert_allclose(control.gate_infidelity(gate, gate), 0, atol=1e-15)
