"""Steady states, correlations, spectra and Floquet modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import (
    N,
    X,
    Z,
    frobenius_error,
    integrate,
    integrate_density,
    lindbladian,
    lowering,
    random_density,
    random_hermitian,
    random_matrix,
)
from scipy.linalg import expm, null_space

import quantumdyn as qd
from quantumdyn import signals as s

DOWN = lowering(2)
BOTH_SOLVERS = pytest.mark.parametrize("direct", [True, False])


@pytest.mark.medium
@BOTH_SOLVERS
@pytest.mark.parametrize("engine", ["host", pytest.param("xla", marks=pytest.mark.xla)])
def test_random_steady_states(direct, engine):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        H, L, unit = (
            random_hermitian(rng, 6),
            random_matrix(rng, 6) / 10 ** rng.uniform(0, 2),
            1e3**seed,
        )
        steady = qd.steadystate(unit * H, [L], rates=[unit], direct=direct)
        expected = null_space(lindbladian(H, [L]))[:, 0].reshape(6, 6).T
        assert frobenius_error(steady.state, expected / np.trace(expected)) <= steady.error + 1e-13
        assert steady.residual < 1e-13 * unit and steady.stats["engine"] == engine


def test_a_slow_mode_that_a_symmetry_leaves_empty_does_not_alarm():
    a = lowering(30)
    H = -a.T @ a.T @ a @ a + 6 * (a @ a + a.T @ a.T)
    steady = qd.steadystate(H, [0.1 * a])
    # Tunnelling between the two coherent states changes only elements of mixed parity.
    even = (np.add.outer(np.arange(30), np.arange(30)) % 2 == 0).ravel()
    equations, exact = lindbladian(H, [0.1 * a])[even][:, even], np.zeros(900, complex)
    equations[0] = np.eye(30).ravel()[even]
    exact[even] = np.linalg.solve(equations, np.eye(len(equations))[0])
    assert steady.ok and np.linalg.norm(steady.state - exact.reshape(30, 30).T) <= steady.error


@pytest.mark.medium
@pytest.mark.xla
def test_a_large_steady_state_needs_no_superoperator():
    a = qd.destroy(42)
    H, rates = 0.5 * qd.number(42) + (a + a.dag()), [1.5, 0.5]
    solve = (
        jax.jit(lambda H: qd.steadystate(H, [a, a.dag()], rates=rates, direct=False))
        .lower(H)
        .compile()
    )
    steady, turn = solve(H), expm(np.asarray((-1 - 1j) * a.dag() - (-1 + 1j) * a))
    assert steady.ok and solve.memory_analysis().temp_size_in_bytes < 16 * 42**4 / 10
    assert frobenius_error(steady.state, turn @ qd.thermal_dm(42, 0.5) @ turn.conj().T) < 1e-6
    assert_allclose(qd.expect(a, steady.state), -1 - 1j, atol=1e-8)


@pytest.mark.medium
@BOTH_SOLVERS
def test_implicit_derivatives(direct):
    def ours(x):
        H = x[0] * qd.sigmax() / 2
        return qd.steadystate(H, [DOWN, Z], rates=x[1:], direct=direct).state[1, 1].real

    def exact(x):
        return x[0] ** 2 / (x[1] * (x[1] + 4 * x[2]) + 2 * x[0] ** 2)

    x, derivative = np.array([1.3, 0.7, 0.0]), jax.hessian if direct else jax.grad
    assert_allclose(jax.jit(derivative(ours))(x), derivative(exact)(x), atol=1e-9)


@pytest.mark.slow
@BOTH_SOLVERS
def test_a_steady_state_that_is_not_unique(direct):
    J = np.kron(DOWN, np.eye(2)) + np.kron(np.eye(2), DOWN)
    rho0 = random_density(np.random.default_rng(0), 4)
    with pytest.raises(qd.BadValueError, match=r"not unique.*`rho0`"):
        qd.steadystate((J + J.T) / 2, [J], direct=direct)

    def limit(rabi):
        return (expm(60 * lindbladian(rabi * (J + J.T) / 2, [J])) @ rho0.T.ravel()).reshape(4, 4).T

    def ours(rabi):
        steady = qd.steadystate(rabi * qd.asoperator(J + J.T) / 2, [J], rho0=rho0, direct=direct)
        return steady.state, steady

    _, slope, steady = jax.jit(lambda x: jax.jvp(ours, (x,), (1.0,), has_aux=True))(1.0)
    assert steady.ok and frobenius_error(steady.state, limit(1.0)) <= steady.error
    assert_allclose(slope, (limit(1 + 1e-5) - limit(1 - 1e-5)) / 2e-5, atol=1e-7)


@pytest.mark.medium
def test_a_short_sweep_leaves_its_solves_to_scipy_and_a_long_one_compiles_them():
    def driven(rabi):
        return qd.steadystate(rabi * qd.sigmax() / 2, [qd.destroy(2)])

    rabi = np.linspace(0.1, 3, 257)
    for points, engine in ((3, "host"), (257, "xla")):
        steady = qd.sweep(driven, {"rabi": rabi[:points]}).check().values
        assert steady.stats["engine"] == engine
        assert_allclose(steady.state[:, 1, 1], (rabi**2 / (1 + 2 * rabi**2))[:points], atol=1e-14)


@pytest.mark.medium
def test_a_sweep_of_steady_states_flags_the_bad_ones():
    def excited(rate):
        return qd.steadystate(X / 2, [DOWN], rates=[rate]).state[1, 1].real

    swept = qd.sweep(excited, {"rate": [1.0, 0.0, -1.0, 1e-11]})
    names = [qd.Status(code).name for code in swept.status]
    assert names == ["OK", "NOT_UNIQUE", "BAD_RATE", "INACCURATE"]
    assert_allclose(swept.values[:3], [1 / 3, np.nan, np.nan])


def test_a_steady_state_needs_a_constant_hermitian_model():
    with pytest.raises(ValueError, match="must be constant"):
        qd.steadystate(s.Cosine(1, 1) * X, [DOWN])
    with pytest.raises(ValueError, match="must be Hermitian"):
        qd.steadystate(1j * N, [DOWN])
    with pytest.raises(qd.TooLargeError, match="direct=False"), qd.engine("xla"):
        qd.steadystate(qd.number(3000), [qd.destroy(3000)], direct=True)


@BOTH_SOLVERS
def test_the_mollow_triplet(direct):
    rabi, omegas = 8.0, np.linspace(-12, 12, 25)
    found = qd.spectrum(rabi * X / 2, omegas, [DOWN], DOWN, direct=direct)
    excited, w2 = rabi**2 / (1 + 2 * rabi**2), omegas**2
    poles = (w2 + 1 / 4) * ((1 / 2 + rabi**2 - w2) ** 2 + 9 * w2 / 4)
    assert_allclose(found.values, excited * rabi**2 * (w2 + rabi**2 / 2 + 1) / poles, rtol=1e-9)
    assert_allclose(found.coherent, excited / (1 + 2 * rabi**2))
    assert found.values[4] > 5 * found.values[8] and found.values[12] > 2.9 * found.values[4]


@pytest.mark.slow
def test_a_thermal_line_and_its_slope_by_the_frequency():
    a, omegas = qd.destroy(24), np.array([-2.0, 2.0, 2.3])

    def ours(center):
        return qd.spectrum(center * qd.number(24), omegas, [a, a.dag()], a, rates=[1.2, 0.2]).values

    def exact(center):
        return 0.2 / ((omegas - center) ** 2 + 0.25)

    slopes = [
        jax.jit(jax.value_and_grad(lambda x, f=f: f(x) @ jnp.arange(1.0, 4)))(2.0)
        for f in (ours, exact)
    ]
    assert_allclose(*slopes, atol=1e-8)


def test_antibunching_in_the_steady_state():
    delays, mu = np.linspace(0, 5, 11), np.sqrt(9 - 1 / 16)
    found = qd.correlation(1.5 * X, None, delays, [DOWN], N, DOWN, C=DOWN.T)
    g2 = 1 - np.exp(-0.75 * delays) * (np.cos(mu * delays) + 0.75 / mu * np.sin(mu * delays))
    assert_allclose(found.values, (9 / 19) ** 2 * g2, atol=1e-8)


def test_two_times_under_a_drive():
    rng, times, delays = np.random.default_rng(0), [0.0, 0.7, 1.1], np.array([0.2, 1.0])
    A, B, rho = random_matrix(rng, 2), random_matrix(rng, 2), random_density(rng, 2)
    found = qd.correlation(Z + s.Cosine(1, 2) * X, rho, delays, [DOWN], A, B, times=times)

    def model(t):
        return Z + np.cos(2 * t) * X, [DOWN]

    for t, state, values in zip(
        times, integrate_density(model, rho, times), found.values, strict=True
    ):
        later = integrate_density(model, B @ state, [t, *(t + delays)])[1:]
        assert_allclose(values, np.einsum("ij,tji->t", A, later), atol=1e-8)
    with pytest.raises(ValueError, match="`delays` must be sorted and at least 0"):
        qd.correlation(Z, rho, [-1, 0], [DOWN], A, B)


@pytest.mark.medium
def test_a_sweep_judges_a_correlation_by_its_tol_and_not_by_that_of_its_tighter_solves():
    # From the ground state the values start at zero, so the solves aim at their rounding.
    times, delays = np.linspace(0, 2, 21), np.linspace(0, 5, 21)

    def pairs(tol):
        return qd.correlation(
            2 * X, [1, 0], delays, [DOWN], N, DOWN, C=DOWN.T, times=times, tol=tol
        )

    swept = qd.sweep(lambda tol: pairs(tol).values, {"tol": [1e-8, 1e-15]})
    assert swept.status.tolist() == [qd.Status.OK, qd.Status.INACCURATE]
    # Each photon leaves the qubit in its ground state, from which it starts again.
    first, second = (
        np.array(integrate_density(lambda t: (2 * X, [DOWN]), np.diag([1, 0j]), ts))[:, 1, 1]
        for ts in (times, delays)
    )
    assert_allclose(swept.values[0], np.outer(first, second), atol=1e-8)


@pytest.mark.medium
def test_a_sweep_judges_floquet_modes_by_their_tol_and_not_by_that_of_their_tighter_solve():
    def modes(tol):
        return qd.floquet(Z / 2 + s.Cosine(4.0, 0.05) * X, 2 * np.pi / 0.05, tol=tol)

    swept = qd.sweep(lambda tol: modes(tol).quasienergies, {"tol": [1e-10, 1e-14]})
    assert swept.status.tolist() == [qd.Status.OK, qd.Status.INACCURATE]
    assert_allclose(swept.values[0], modes(1e-10).quasienergies, atol=1e-10)


def test_floquet_modes_solve_the_equation_even_when_degenerate():
    rng, period, times = np.random.default_rng(0), 2 * np.pi / 3, np.array([5.0, 0.0, 0.4])
    static, driven = (np.kron(random_hermitian(rng, 3), np.eye(2)) for _ in range(2))
    found = qd.floquet(2 * static + s.Cosine(2, 3) * driven, period, times=times)
    energies, modes = np.asarray(found.quasienergies), np.asarray(found.modes)
    assert (np.diff(energies) >= 0).all() and abs(energies).max() <= 1.5
    assert_allclose(modes[1].conj().T @ modes[1], np.eye(6), atol=1e-12)
    states = integrate(lambda t: 2 * static + 2 * np.cos(3 * t) * driven, modes[1], [0, 0.4, 5])
    assert_allclose(
        states[[2, 0, 1]], modes * np.exp(-1j * np.outer(times, energies))[:, None], atol=1e-7
    )


@pytest.mark.medium
def test_the_quasienergies_of_a_circular_drive_and_their_slope():
    def ours(rabi):
        H = 1.2 * qd.sigmaz() / 2 + qd.plus_hc(s.Phasor(rabi / 2, -1.0) * qd.sigmap())
        return qd.floquet(H, 2 * np.pi).quasienergies[1]

    rate = np.hypot(0.3, 0.2)
    assert_allclose(jax.value_and_grad(ours)(0.3), [(1 - rate) / 2, -0.15 / rate], atol=1e-8)


@pytest.mark.medium
def test_degenerate_quasienergies_that_a_drive_splits():
    def losses(x):
        H = qd.sigmaz() / 2 + x[0] * np.eye(2) + s.Cosine(x[1], 1.0) * qd.sigmax()
        found = qd.floquet(H + 0.1 * np.eye(2), 2 * np.pi)
        return jnp.stack(
            [found.quasienergies[0], abs(found.modes[0, 0]) ** 2, found.quasienergies.sum()]
        )

    point = np.zeros(2)
    slopes = jax.jit(jax.jacrev(losses))(point)
    assert np.isnan(slopes[:2, 1]).all()
    assert_allclose(slopes[2], [2, 0], atol=1e-7)


@pytest.mark.medium
def test_a_decay_too_slow_to_see_is_not_taken_for_a_conservation_law():
    for rate, population in ((1e-10, 1e-6), (1e-14, 1e-2)):
        with pytest.warns(qd.AccuracyWarning, match="slowest decay"):
            qd.steadystate(N, [DOWN], rates=[rate], rho0=np.diag([1 - population, population]))


def test_frequencies_that_do_not_fill_their_last_batch():
    # A remainder that ran beside the other batches could deadlock in LAPACK.
    a, omegas = qd.destroy(8), np.linspace(0, 2, 21)
    for _ in range(20):
        line = qd.spectrum(qd.number(8), omegas, [1.01**0.5 * a, 0.1 * a.dag()], a)
    assert_allclose(line.values, 0.01 / ((omegas - 1) ** 2 + 0.25), rtol=1e-8)
