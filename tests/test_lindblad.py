"""The master equation, against closed forms, SciPy and QuTiP."""

import functools

import jax
import numpy as np
import pytest
import qutip
from numpy.testing import assert_allclose
from references import (
    N,
    X,
    Z,
    frobenius_error,
    gaussian,
    integrate_density,
    lindbladian,
    lowering,
    random_density,
    random_hermitian,
    random_matrix,
)
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import signals as s

pytestmark = [pytest.mark.optimised, pytest.mark.both_engines]

DOWN, TIMES = lowering(2), np.array([0, 0.4, 1.5, 3])


@pytest.mark.parametrize("n", [2, 5])
def test_random_models_agree_with_qutip(n):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        static, driven, seen = (random_hermitian(rng, n) for _ in range(3))
        jumps, rates = [random_matrix(rng, n) / n for _ in range(2)], rng.uniform(0, 2, 2)
        rho, height = random_density(rng, n), rng.uniform(0, 9)
        H, observables = (
            4 * static + s.Gaussian(height, 1, 0.5) * driven,
            {"a": seen, "b": jumps[0]},
        )
        ours = qd.mesolve(H, rho, TIMES, jumps, rates=rates, observables=observables)
        theirs = qutip.mesolve(
            [
                qutip.Qobj(4 * static),
                [qutip.Qobj(height * driven), lambda t: gaussian(t, 1, 1, 0.5)],
            ],
            qutip.Qobj(rho),
            TIMES,
            [qutip.Qobj(np.sqrt(rate) * L) for rate, L in zip(rates, jumps, strict=True)],
            options={"method": "vern9", "rtol": 1e-13, "atol": 1e-13, "normalize_output": False},
        )
        states = np.array([state.full() for state in theirs.states])
        assert frobenius_error(ours.states, states) <= ours.error * np.linalg.norm(rho) + 1e-12
        assert ours.error <= 1e-8 and ours.stats["trace_drift"] < 1e-13
        assert ours.expect["a"].dtype == float
        for name, A in observables.items():
            assert_allclose(ours.expect[name], np.einsum("ij,tji->t", A, states), atol=1e-8)


def test_a_damped_oscillator_stays_coherent_and_positive():
    a, times = qd.destroy(40), np.linspace(0, 4, 9)
    H, observables = 2 * qd.number(40) + 0.7 * (a + a.dag()), {"a": a}
    result = qd.mesolve(H, qd.coherent(40, 2j), times, [a], rates=[0.6], observables=observables)
    rest = -0.7j / (2j + 0.3)
    alpha = rest + (2j - rest) * np.exp(-(2j + 0.3) * times)
    assert_allclose(result.expect["a"], alpha, atol=1e-8)
    assert frobenius_error(result.final, qd.ket2dm(qd.coherent(40, alpha[-1]))) <= result.error
    assert np.linalg.eigvalsh(result.states).min() > -1e-8
    assert (result.states == result.states.conj().mT).all()


def test_resonance_fluorescence():
    rabi, times = 3.0, np.linspace(0, 6, 13)
    result = qd.mesolve(rabi * X / 2, [1, 0], times, [DOWN], observables={"n": N})
    mu = np.sqrt(rabi**2 - 1 / 16)
    ringing = np.exp(-0.75 * times) * (np.cos(mu * times) + 0.75 / mu * np.sin(mu * times))
    assert_allclose(result.expect["n"], rabi**2 / (1 + 2 * rabi**2) * (1 - ringing), atol=1e-8)


def test_signals_in_rates_and_jumps_and_a_general_operator():
    rng, a = np.random.default_rng(0), lowering(4)
    static, b, start = random_hermitian(rng, 4), random_matrix(rng, 4) / 3, random_matrix(rng, 4)

    def model(t):
        H = static + (0.3 + 0.2j) * np.exp(2j * t) * a
        jumps = [np.sqrt(1 + np.cos(t)) * a, np.sqrt(0.5 * (1 <= t < 2)) * a.T]
        return H, [*jumps, np.sqrt(0.7) * (a + np.exp(-3j * t) * b)]

    H = static + s.Phasor(0.3 + 0.2j, 2.0) * a
    jumps = [a, a.T, a + s.Phasor(1.0, -3.0) * b]
    rates = [1 + s.Cosine(1.0, 1.0), s.Piecewise([1, 2], [0.5]), 0.7]
    result = qd.mesolve(H, start, TIMES, jumps, rates=rates, observables={"h": static})
    states = integrate_density(model, start, TIMES, [1, 2])
    assert frobenius_error(result.states, states) <= result.error * np.linalg.norm(start)
    assert_allclose(result.expect["h"], np.einsum("ij,tji->t", static, states), atol=1e-8)


@pytest.mark.parametrize("form", ["embedded", "sparse jump"])
def test_structured_operators_act_like_their_matrices(form):
    dims, rng = [2] * 6, np.random.default_rng(0)
    x, y, z, down = (
        [qd.embed(a, i, dims) for i in range(6)]
        for a in (qd.sigmax(), qd.sigmay(), qd.sigmaz(), qd.sigmam())
    )
    H = sum(z[i] + x[i] @ y[i + 1] + 0.3 * x[i] for i in range(5))
    jumps = down[:2] if form == "embedded" else [sum(x[i] @ y[i + 1] for i in range(5)) / 3]
    rho = random_density(rng, 64)
    result = qd.mesolve(H, rho, [0, 0.3], jumps, save_states=False)
    H, *jumps = (qutip.Qobj(np.asarray(a)).to("csr") for a in (H, *jumps))
    options = {"rtol": 1e-12, "atol": 1e-14, "method": "vern9"}
    theirs = qutip.mesolve(H, qutip.Qobj(rho), [0, 0.3], jumps, options=options).final_state
    assert frobenius_error(result.final, theirs.full()) < 1e-8 * np.linalg.norm(rho)


@pytest.mark.parametrize("n", [2, 4])
def test_the_propagator_acts_on_stacked_columns(n):
    rng = np.random.default_rng(n)
    H, L = random_hermitian(rng, n), random_matrix(rng, n) / n
    result = qd.propagator(H, [0, 0.5, 2000], [L], rates=[0.01])
    generator = qutip.liouvillian(qutip.Qobj(H), [qutip.Qobj(0.1 * L)]).full()
    assert_allclose(lindbladian(H, [0.1 * L]), generator, atol=1e-15)
    for t, channel in zip(result.times, result.states, strict=True):
        assert np.linalg.norm(channel - expm(generator * float(t)), axis=0).max() <= result.error


def test_loss_in_the_hamiltonian_is_not_hidden():
    result = qd.mesolve(-0.5j * N, [0, 1], [0, 1])
    assert_allclose(result.final[1, 1], np.exp(-1), atol=1e-9)
    assert_allclose(result.stats["trace_drift"], 1 - np.exp(-1), atol=1e-9)


def test_a_huge_exponent():
    result = qd.propagator(0 * N, [0, 1], [DOWN], rates=[1e6])
    assert result.ok and result.stats["steps"] == 1
    assert_allclose(result.final @ N.ravel(), [1, 0, 0, 0], atol=1e-9)


@pytest.mark.slow
def test_stiff_decay_under_a_smooth_drive_takes_few_steps():
    a, fast = lowering(3), np.outer([1, 0, 0], [0, 0, 1])

    def ours(height, rate):
        H = 0.3 * a.T @ a + s.Gaussian(height, 5, 1.5) * (a + a.T)
        return qd.mesolve(H, [0, 1, 0], [0, 10], [fast, a], rates=[rate, 0.1], tol=1e-7)

    def theirs(height, rate):
        steady = lindbladian(0.3 * a.T @ a, [np.sqrt(rate) * fast, np.sqrt(0.1) * a])
        driven = lindbladian(a + a.T, [])

        def matrix(t, y=None):
            return steady + gaussian(t, height, 5, 1.5) * driven

        options = {"method": "BDF", "jac": matrix, "rtol": 1e-12, "atol": 1e-14}
        solution = solve_ivp(lambda t, y: matrix(t) @ y, (0, 10), np.eye(9)[4] + 0j, **options)
        return solution.y[:, -1].reshape(3, 3).T

    # The first member takes series while the others leap.
    rates = np.array([5.0, 1e3, 1e6])
    results = jax.vmap(ours, (None, 0))(1.0, rates)
    steps = np.asarray(results.stats["steps"])
    # On the native engine a leap costs as much as twenty series, so the second takes series too.
    is_native = results.stats["engine"] == "native"
    assert results.ok.all() and (steps < [50, 20 * 50 if is_native else 50, 50]).all()
    for final, error, rate in zip(results.final, results.error, rates, strict=True):
        assert frobenius_error(final, theirs(1.0, rate)) <= error
    slope = jax.grad(lambda height: ours(height, 1e6).final[1, 1].real)(1.0)
    assert_allclose(slope, (theirs(1.0001, 1e6) - theirs(0.9999, 1e6))[1, 1].real / 2e-4, rtol=1e-6)


def test_real_and_integer_inputs_in_a_sweep_with_bad_members():
    def excited(rate):
        H, rho, jump = np.zeros((2, 2), int), [[0, 0], [0, 1]], [[0, 1], [0, 0]]
        return qd.mesolve(H, rho, [0, 1], [jump], rates=[rate], observables={"n": N})

    swept = qd.sweep(excited, {"rate": [0.0, -1.0, np.nan, 2.0]})
    assert_allclose(swept.to_xarray()["n"].sel(time=1), [1, np.nan, np.nan, np.exp(-2)], atol=1e-9)
    assert swept.status.tolist() == [0, qd.Status.BAD_RATE, qd.Status.BAD_RATE, 0]


def test_a_rate_that_turns_negative_is_refused():
    with pytest.raises(qd.BadValueError, match="rate is negative"):
        qd.mesolve(Z, [0, 1], [0, 3], [DOWN], rates=[s.Cosine(1.0, 1.0)])
    result = qd.mesolve(Z, [0, 1], [0, 1.5], [DOWN], rates=[s.Cosine(1.0, 1.0)])
    assert_allclose(result.final[1, 1], np.exp(-np.sin(1.5)), atol=1e-8)


@pytest.mark.medium
def test_a_traced_matrix_must_be_hermitian_for_a_real_expectation():
    solve = jax.vmap(lambda rho: qd.mesolve(Z, rho, [0, 1], [DOWN], observables={"n": N}))
    result = solve(np.array([N, DOWN]))
    assert result.status.tolist() == [0, qd.Status.NOT_HERMITIAN]
    assert_allclose(result.expect["n"][0], [1, np.exp(-1)], atol=1e-9)


def test_a_dense_model_needs_the_memory_of_a_few_matrices():
    rng = np.random.default_rng(0)
    H, L = random_hermitian(rng, 60), random_matrix(rng, 60)
    solve = jax.jit(lambda H, L: qd.mesolve(H, qd.basis(60, 0), [0, 1], [L]).final)
    memory = solve.lower(*map(qd.asoperator, (H, L))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 25 * H.nbytes


def test_single_precision(single):
    a = qd.destroy(12)
    H = s.Cosine(0.5, 1.0) * qd.number(12)
    result = qd.mesolve(H, qd.basis(12, 3), [0, 2], [a], observables={"n": qd.number(12)})
    assert result.final.dtype == np.complex64
    assert_allclose(result.expect["n"][-1], 3 * np.exp(-2), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rates": [-1.0]}, r"`rates\[0\]` must not be negative"),
        ({"rates": [1.0, 2.0]}, "one rate for each"),
        ({"rates": 1.0}, "one rate for each"),
        ({"rates": [1j]}, "must be real"),
        ({"rates": [np.sin]}, "Function"),
        ({"jumps": qd.destroy(2)}, "list of operators"),
        ({"jumps": [qd.destroy(3)]}, r"`jumps\[0\]` must have the same dims"),
        ({"rho0": np.eye(3)}, "`rho0` must have shape"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        qd.mesolve(**{"H": Z, "rho0": N, "times": [0, 1], "jumps": [DOWN]} | changes)


def test_too_large_for_memory():
    def down(sites):
        return qd.embed(qd.sigmam(), 0, [2] * sites)

    with pytest.raises(qd.TooLargeError, match=r"GB.*density matrices of 1048576 levels"):
        qd.mesolve(0 * down(20), np.zeros(2**20), [0, 1], [down(20)])
    with pytest.raises(qd.TooLargeError, match="side by side"):
        qd.propagator(0 * down(10), [0, 1], [down(10)])
    with pytest.raises(qd.TooLargeError, match="save_states=False"):
        qd.mesolve(0 * down(10), np.zeros(2**10), np.arange(1e6), [down(10)])


def test_the_lean_paths_of_a_large_state():
    # 512 levels keep a ring of terms and gather one place at a time. The spins are independent.
    dims, times = [2] * 9, [0, 0.15]
    x, down = ([qd.embed(a, i, dims) for i in range(9)] for a in (qd.sigmax(), qd.destroy(2)))
    H, options = s.Cosine(1.0, 2.0) * sum(x), {"tol": 1e-6, "save_states": False}
    final = qd.mesolve(H, qd.basis(512, 511), times, down[:1], **options).final

    def alone(rate):
        return integrate_density(lambda t: (np.cos(2 * t) * X, [rate * DOWN]), N, times)[-1]

    assert frobenius_error(final, functools.reduce(np.kron, [alone(1)] + [alone(0)] * 8)) < 1e-6
