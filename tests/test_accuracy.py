"""`error` bounds the true error, and both are within `tol`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from references import (
    X,
    Z,
    gaussian,
    integrate,
    largest_error,
    random_hermitian,
    random_ket,
)
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import signals as s

pytestmark = [pytest.mark.optimised, pytest.mark.both_engines]

REFERENCE_ERROR = 2e-12


def random_system(seed, n, loss=0.0):
    rng = np.random.default_rng([seed, n])
    static, a, b = (random_hermitian(rng, n) * 10 ** rng.uniform(-1, 0.7) for _ in range(3))
    static = static - 1j * loss * np.diag(rng.uniform(size=n))
    end = rng.uniform(2, 12)
    pulse = (1.0, rng.uniform(0, end), end * 10 ** rng.uniform(-1.7, -0.3))
    omega, phase = rng.uniform(0, 8), rng.uniform(0, 6)
    H = static + s.Gaussian(*pulse) * a + s.Cosine(1.0, omega, phase) * b
    ket, times = random_ket(rng, n), np.array([0, rng.uniform(0, end), end])

    def matrix(t):
        return static + gaussian(t, *pulse) * a + np.cos(omega * t + phase) * b

    return H, ket, times, integrate(matrix, ket, times, max_step=pulse[2])


@pytest.mark.medium
@pytest.mark.parametrize(
    ("n", "loss", "method", "seeds"),
    [
        (2, 0, None, 30),
        *((n, 0, None, 6) for n in (3, 4, 9, 20, 64)),
        (5, 0.5, None, 6),
        (2, 0, qd.methods.Magnus4(), 8),
        (4, 0, qd.methods.Magnus6(), 6),
    ],
)
def test_random_driven_systems(n, loss, method, seeds):
    for seed in range(seeds):
        H, ket, times, reference = random_system(seed, n, loss)
        for tol in 10.0 ** np.arange(-11, -3):
            result = qd.sesolve(H, ket, times, tol=tol, method=method)
            assert result.ok and result.error <= tol
            assert largest_error(result.states, reference) <= result.error + REFERENCE_ERROR


@pytest.mark.parametrize("n", [2, 6])
def test_random_driven_systems_in_single_precision(n, single):
    for seed in range(10):
        H, ket, times, reference = random_system(seed, n)
        for tol in (1e-2, 1e-4, 1e-7):
            result = jax.jit(qd.sesolve)(H, ket, times, tol=tol)
            assert largest_error(result.states, reference) <= result.error < max(tol, 3e-4)
            assert result.ok == (result.error <= np.float32(tol))


@pytest.mark.parametrize("precision", ["single", "double"])
@pytest.mark.parametrize("n", [2, 3])
def test_rounding_is_counted_over_many_identical_steps(precision, n):
    rng = np.random.default_rng(n)
    for end in (1.0, 100.0, 3000.0):
        H, ket = random_hermitian(rng, n), random_ket(rng, n)
        energies, vectors = np.linalg.eigh(H)
        exact = vectors @ (np.exp(-1j * energies * end) * (vectors.conj().T @ ket))
        with qd.precision(precision):
            driven = H / 2 + s.Cosine(0.5, 0.0) * H
            result = jax.jit(qd.sesolve)(driven, ket, np.array([0, end]), tol=1e-20)
        assert np.linalg.norm(np.asarray(result.final) - exact) <= result.error


@pytest.mark.medium
def test_a_sparse_graph():
    rng = np.random.default_rng(0)
    hops = scipy.sparse.random(200, 200, 0.01, random_state=rng, format="csr") * (1 + 0.5j)
    hops, sites, ket = hops + hops.conj().T, np.diag(rng.normal(size=200)), random_ket(rng, 200)
    result = qd.sesolve(hops + sites + s.Cosine(1, 2) * hops, ket, [0, 3], tol=1e-10)
    dense = hops.toarray()
    reference = integrate(lambda t: sites + (1 + np.cos(2 * t)) * dense, ket, [0, 3])
    assert largest_error(result.states, reference) <= result.error + REFERENCE_ERROR


@pytest.mark.medium
def test_a_jump_without_an_edge_is_found():
    H = Z + s.Function(lambda t: jnp.where(t < 1.2345, 0.0, 3.0)) * X
    exact = expm(-1j * (Z + 3 * X) * (3 - 1.2345)) @ expm(-1j * Z * 1.2345)
    for method in (qd.methods.Magnus6(), qd.methods.Taylor()):
        result = qd.propagator(H, [0, 3], method=method)
        assert largest_error(result.final[None], exact[None]) <= result.error <= 1e-8


def test_with_gain_the_error_is_relative_to_the_norm():
    H = X + 2j * Z
    result = qd.sesolve(H, [1, 0], [0, 20])
    exact = expm(-20j * H)[:, 0]
    assert np.linalg.norm(result.final - exact) <= result.error * np.linalg.norm(exact)


def test_gain_that_amplifies_only_the_errors_is_flagged():
    H = X + 2j * Z
    values, vectors = np.linalg.eig(H)
    with pytest.warns(qd.AccuracyWarning, match="gain"):
        result = qd.sesolve(H, vectors[:, np.argmin(values.imag)], [0, 20])
    assert result.error >= np.linalg.norm(result.final) > 1e-8


def test_balanced_gain_and_loss_is_not_flagged():
    result = qd.sesolve(X + 0.5j * Z, [1, 0], [0, 200])
    assert np.linalg.norm(result.final - expm(-200j * (X + 0.5j * Z))[:, 0]) <= 2 * result.error


@pytest.mark.medium
@pytest.mark.parametrize("method", [None, qd.methods.Taylor()])
def test_far_from_normal_matrices(method):
    # H² = 1, though the state passes through a norm of 2b.
    def solve(b):
        H = jnp.array([[b, b + 1], [1 - b, -b]])
        return qd.sesolve(H, [1, 0], [0, np.pi], method=method)

    result = jax.vmap(solve)(np.array([3.0, 30, 100, 300, 1000]))
    assert (np.linalg.norm(result.final - np.array([-1, 0]), axis=1) <= result.error).all()
    assert result.ok[0]


def test_near_an_exceptional_point():
    gain, end = 1 - 2.0**-13, 1e4
    H, rate = X + 1j * gain * Z, np.sqrt((1 - gain) * (1 + gain))
    exact = np.cos(rate * end) * np.array([1, 0]) - 1j * np.sin(rate * end) / rate * H[:, 0]
    result = jax.jit(qd.sesolve)(H, np.array([1, 0]), np.array([0, end]))
    assert np.linalg.norm(result.final - exact) <= result.error * max(1, np.linalg.norm(exact))


@pytest.mark.medium
@pytest.mark.parametrize("kind", [s.Cubic, s.Linear])
def test_weak_sampled_drives_on_a_qubit(kind):
    def solve(detuning, values, method, tol):
        H = detuning * qd.sigmaz() + kind([-3, -1, 1, 3], values) * X
        return qd.sesolve(H, [1, 0], [-3, 3], method=method, tol=tol)

    rng = np.random.default_rng(0)
    draws = rng.normal(size=(5, 3000)) * 10 ** rng.uniform(-2.5, 0, 3000)
    solve = jax.vmap(solve, (0, 1, None, None))
    # The series method shares nothing of the estimate under test.
    exact = solve(draws[0], draws[1:], qd.methods.Taylor(), 1e-13)
    for tol in (1e-5, 1e-8):
        result = solve(draws[0], draws[1:], None, tol)
        errors = np.linalg.norm(result.final - exact.final, axis=1)
        assert (errors <= result.error + exact.error).all()


@pytest.mark.medium
@pytest.mark.parametrize("power", [0.5, 1.0, 2.0])
@pytest.mark.parametrize("method", [None, qd.methods.Taylor()])
def test_kinks_and_cusps_without_an_edge(power, method):
    def solve(at, resolution, tol):
        kink = s.Function(lambda t, at: jnp.maximum(t - at, 0) ** power, at, resolution=resolution)
        return qd.sesolve(kink * X / 2, [1, 0], [0, 3], tol=tol, method=method)

    rng = np.random.default_rng(1)
    at = rng.uniform(0, 3, 500)
    result = jax.vmap(solve)(at, 10 ** rng.uniform(-2.5, 0, 500), 10 ** rng.uniform(-10, -4, 500))
    half_area = (3 - at) ** (power + 1) / (power + 1) / 2
    exact = np.stack([np.cos(half_area), -1j * np.sin(half_area)], axis=1)
    assert result.ok.all() and (np.linalg.norm(result.final - exact, axis=1) <= result.error).all()


def test_rounding_of_phases_and_delays_is_counted(single):
    for drive, phase in (
        (s.Cosine(1, 1, 31415.9), 31415.9),
        (s.Cosine(1, 1).shift(31415.9), -31415.9),
    ):
        result = jax.jit(qd.sesolve)(drive * X / 2, np.array([1, 0]), np.array([0, 3.0]))
        half_area = (np.sin(3 + phase) - np.sin(phase)) / 2
        assert abs(result.final[1] + 1j * np.sin(half_area)) <= result.error


def test_rounding_of_shifted_edges_is_counted():
    H = s.Piecewise([0, 1e-3], [np.pi / 1e-3]).shift(1e6) * X / 2
    with pytest.warns(qd.AccuracyWarning):
        result = qd.sesolve(H, [1, 0], [0, 1e6 + 1])
    assert np.linalg.norm(result.final - np.array([0, -1j])) <= result.error
