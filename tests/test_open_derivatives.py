"""Derivatives of the master equation, and objectives built on it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
from numpy.testing import assert_allclose
from references import (
    N,
    X,
    Z,
    finite_difference,
    gaussian,
    integrate_density,
    lindbladian,
    lowering,
    random_density,
    random_hermitian,
    random_matrix,
)
from scipy.linalg import expm, expm_frechet

import quantumdyn as qd
from quantumdyn import control
from quantumdyn import signals as s

pytestmark = [pytest.mark.optimised, pytest.mark.both_engines]

DOWN = lowering(2)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "n"), [(jax.jacfwd, 2), (jax.jacrev, 4)])
def test_by_every_kind_of_input(mode, n):
    rng, a = np.random.default_rng(0), lowering(n)
    static, seen, weights = (
        random_hermitian(rng, n),
        random_hermitian(rng, n),
        random_matrix(rng, n),
    )
    rho, other, b = random_density(rng, n), random_density(rng, n), random_matrix(rng, n) / n
    point = np.array([0.8, 1.5, 1.2, 0.6, 0.9, 0.4, 1.1, 2.5, 0.3])

    def ours(x):
        scale, height, center, rate, tilt, level, edge, end, mix = x
        H = scale * qd.asoperator(static) + s.Gaussian(height, center, 0.6) * (a + a.T)
        jumps, rates = [a + tilt * qd.asoperator(b), a.T], [rate, s.Piecewise([0, edge], [level])]
        options = {"rates": rates, "observables": {"seen": seen}, "tol": 1e-10}
        result = qd.mesolve(H, rho + mix * other, [0, 1, end], jumps, **options)
        return (weights * result.final).real.sum() + result.expect["seen"][1] ** 2

    def theirs(x):
        scale, height, center, rate, tilt, level, edge, end, mix = x

        def model(t):
            H = scale * static + gaussian(t, height, center, 0.6) * (a + a.T)
            return H, [np.sqrt(rate) * (a + tilt * b), np.sqrt(level * (t < edge)) * a.T]

        states = integrate_density(model, rho + mix * other, [0, 1, end], [edge])
        return (weights * states[2]).real.sum() + np.trace(seen @ states[1]).real ** 2

    expected = [finite_difference(lambda h, e=e: theirs(point + h * e), 0) for e in np.eye(9)]
    assert_allclose(jax.jit(mode(ours))(point), expected, atol=1e-9)


@pytest.mark.medium
def test_at_a_rate_of_zero_to_second_order():
    def excited(rate):
        return qd.mesolve(Z, [0, 1], [0, 2], [DOWN], rates=[rate]).final[1, 1].real

    first, second = jax.jit(lambda x: jax.jvp(jax.grad(excited), (x,), (1.0,)))(0.0)
    assert_allclose([first, second], [-2, 4], atol=1e-8)


def test_of_a_channel_over_short_and_squared_intervals():
    rng = np.random.default_rng(0)
    H, L, weights = random_hermitian(rng, 4), lowering(4), random_matrix(rng, 16)

    def value(rate, end):
        return (weights * qd.propagator(H, [0, end], [L], rates=[rate]).final).real.sum()

    ends, change = np.array([0.5, 300.0]), lindbladian(0 * H, [L])
    generator = lindbladian(H, [0.1 * L])
    exact = [(weights * expm_frechet(generator * t, change * t)[1]).real.sum() for t in ends]
    assert_allclose(jax.jit(jax.vmap(jax.grad(value), (None, 0)))(0.01, ends), exact, rtol=1e-8)


@pytest.mark.medium
def test_of_a_large_driven_model():
    # From 12 levels on, the drive is fitted with a lower degree.
    a = qd.destroy(24)

    def field(x):
        H = s.Cosine(x[0], x[1]) * (a + a.dag())
        return (
            qd.mesolve(H, qd.basis(24, 0), [0, 2], [a], observables={"a": a}).expect["a"][-1].imag
        )

    def exact(x):
        return -x[0] * ((jnp.exp(2j * x[1]) - np.exp(-1)) / (0.5 + 1j * x[1])).real

    for x in np.array([[0.6, 3.0], [0.0, 70.0]]):
        assert_allclose(jax.grad(field)(x), jax.grad(exact)(x), atol=1e-8)


@pytest.mark.medium
def test_channel_fidelities_agree_with_qutip_and_with_gates():
    rng = np.random.default_rng(0)
    H, L, target = random_hermitian(rng, 4), random_matrix(rng, 4) / 9, np.eye(4)[[0, 1, 3, 2]]
    channel = expm(lindbladian(H, [L]))
    theirs, gate = qutip.Qobj(channel, dims=[[[4], [4]]] * 2), qutip.Qobj(target)
    assert_allclose(
        1 - control.process_infidelity(channel, target), qutip.process_fidelity(theirs, gate)
    )
    assert_allclose(
        1 - control.channel_infidelity(channel, target), qutip.average_gate_fidelity(theirs, gate)
    )
    U = expm(-1j * H)
    for options in ({"subspace": [2, 0]}, {"local_z": True}):
        expected = control.gate_infidelity(U, X, **options)
        assert_allclose(control.channel_infidelity(np.kron(U.conj(), U), X, **options), expected)


def test_objectives_read_open_results_as_such():
    times = np.linspace(0, 1, 201)
    result = qd.mesolve(0 * Z, [0.6, 0.8], times, [DOWN])
    assert_allclose(control.state_infidelity(result, [1, 0]), 0.64 / np.e, atol=1e-8)
    assert_allclose(control.forbidden_population(result, [1]), 0.64 * (1 - 1 / np.e), atol=1e-5)
    channel = qd.propagator(0 * Z, [0, 1], [Z], rates=[0.1])
    assert_allclose(control.gate_infidelity(channel, np.eye(2)), (1 - np.exp(-0.2)) / 3, atol=1e-8)
    with pytest.raises(ValueError, match="must hold states"):
        control.state_infidelity(channel, np.eye(4))
    with pytest.raises(ValueError, match="propagator"):
        control.gate_infidelity(result, X)
    with pytest.raises(ValueError, match="with `jumps`"):
        control.process_infidelity(result, X)


def test_density_matrices_leave_a_rotating_frame():
    frame, rho = qd.RotatingFrame(qd.number(2), 3.0), random_density(np.random.default_rng(0), 2)
    turn = expm(-3j * 0.7 * N)
    assert_allclose(frame.to_lab(rho, 0.7, density=True), turn @ rho @ turn.conj().T)
