"""Problems with closed forms or published figures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import N, X, Z, largest_error, random_hermitian

import quantumdyn as qd
from quantumdyn import signals as s

pytestmark = [pytest.mark.optimised, pytest.mark.both_engines]


def test_rabi_with_a_circular_drive():
    qubit, detuning, rabi = 7.0, 0.6, 1.3
    H = qubit * Z / 2 + qd.plus_hc(s.Phasor(rabi / 2, -(qubit + detuning)) * qd.sigmap())
    times, rate = np.linspace(0, 20, 41), np.hypot(rabi, detuning)
    result = qd.sesolve(H, qd.basis(2, 0), times, observables={"flipped": N}, tol=1e-10)
    expected = (rabi / rate * np.sin(rate * times / 2)) ** 2
    assert_allclose(result.expect["flipped"], expected, atol=2e-10)


def test_landau_zener():
    def stays_diabatic(gap, speed=1.0, end=150.0):
        def lower(t):
            # The adiabatic state with its first correction: what is left falls as 1/t⁵.
            turning = gap * speed / (gap**2 + (speed * t) ** 2)
            field = speed * t * Z + gap * X + turning * np.array([[0, -1j], [1j, 0]])
            return jnp.linalg.eigh(field)[1][:, 0]

        H = s.Linear([-end, end], [-speed * end, speed * end]) * Z / 2 + gap * qd.sigmax() / 2
        return 1 - qd.fidelity(lower(end), qd.sesolve(H, lower(-end), [-end, end]).final)

    gaps = np.array([0.3, 0.8, 1.5])
    assert_allclose(jax.vmap(stays_diabatic)(gaps), np.exp(-np.pi * gaps**2 / 2), atol=2e-8)


def test_rosen_zener():
    width = 0.8

    def flipped(detuning, rabi):
        H = (detuning * qd.sigmaz() + s.Sech(rabi, 0, width) * X) / 2
        return abs(qd.sesolve(H, [1, 0], [-30, 30], tol=1e-10).final[1]) ** 2

    detuning, rabi = np.linspace(-2, 2, 5), np.linspace(0, 5, 6)
    swept = qd.sweep(flipped, {"detuning": detuning, "rabi": rabi})
    expected = (
        np.sin(np.pi * rabi * width / 2) / np.cosh(np.pi * detuning[:, None] * width / 2)
    ) ** 2
    assert swept.ok.all()
    assert_allclose(swept.values, expected, atol=2e-10)


def test_time_optimal_rydberg_gate():
    duration, detuning, depth = 7.61141034, 0.07884777, 0.61765787
    frequency = 2 * np.pi * (1 + np.tanh(1.83253308) / 2) / duration
    laser = s.Function(lambda t: jnp.exp(1j * depth * jnp.sin(frequency * (t - duration / 2))))

    def returned(atoms):
        H = qd.plus_hc(np.sqrt(atoms) / 2 * laser * qd.projection(2, 0, 1)) - detuning * N
        return complex(qd.sesolve(H, [1, 0], [0, duration], tol=1e-12).final[0])

    one, two = returned(1), returned(2)
    turn = one.conjugate() / abs(one)
    diagonal = np.array([1, one * turn, one * turn, -two * turn**2])
    infidelity = 1 - (abs(diagonal.sum()) ** 2 + (abs(diagonal) ** 2).sum()) / 20
    assert 0 <= infidelity < 2e-11


def test_jaynes_cummings():
    a, lower = qd.tensor(qd.destroy(6), qd.eye(2)), qd.tensor(qd.eye(6), qd.destroy(2))
    H = 5 * (a.dag() @ a + lower.dag() @ lower) + 0.4 * qd.plus_hc(a.dag() @ lower)
    times = np.linspace(0, 10, 21)
    observables = {"excited": lower.dag() @ lower}
    result = qd.sesolve(H, qd.basis((6, 2), (3, 1)), times, observables=observables)
    assert_allclose(result.expect["excited"], np.cos(0.8 * times) ** 2, atol=1e-12)


def test_a_driven_oscillator_stays_coherent():
    a, times = qd.destroy(40), np.linspace(0, 6, 7)
    H = 2 * qd.number(40) + qd.plus_hc(s.Phasor(0.3, -2.0) * a.dag())
    result = qd.sesolve(H, qd.basis(40, 0), times, observables={"a": a}, save_states=False)
    assert result.states is None
    assert_allclose(result.expect["a"], -0.3j * times * np.exp(-2j * times), atol=1e-8)


def test_constant_propagators_are_exact_over_short_and_long_times():
    H, times = random_hermitian(np.random.default_rng(0), 12), np.array([0, 1e-3, 2, 40, 1e5])
    energies, vectors = np.linalg.eigh(H)
    exact = (vectors * np.exp(-1j * energies * times[:, None, None])) @ vectors.conj().T
    result = qd.propagator(H, times)
    assert largest_error(result.states[:4], exact[:4]) < 1e-13
    assert largest_error(result.states, exact) <= result.error < 1e-9
    assert result.stats["steps"] < 10


def test_a_spin_chain_too_large_for_a_matrix():
    # Uncoupled spins, each with its own field: the state stays a product.
    dims, fields, area = (2,) * 11, np.linspace(0.2, 1.2, 11), np.sqrt(2 * np.pi) * 0.2
    H = s.Gaussian(1, 2, 0.2) * sum(f * qd.embed(X, i, dims) for i, f in enumerate(fields))
    result = qd.sesolve(H, qd.basis(2048, 0), [0, 4], save_states=False)
    expected = qd.tensor(*([np.cos(f * area), -1j * np.sin(f * area)] for f in fields))
    assert np.linalg.norm(result.final - expected) <= result.error
