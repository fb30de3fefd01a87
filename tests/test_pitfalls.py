"""Inputs that solvers of this kind have been seen to get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import N, X, Z, lowering, random_hermitian

import quantumdyn as qd
from quantumdyn import signals as s

pytestmark = pytest.mark.both_engines

HBAR = 1.054571817e-34


def flipped(rabi, end, **options):
    return abs(qd.sesolve(rabi * X / 2, [1, 0], [0, end], **options).final[1]) ** 2


@pytest.mark.parametrize("method", [None, qd.methods.Taylor()])
@pytest.mark.parametrize("bare", [False, True])
def test_no_pulse_is_stepped_over(bare, method):
    height = np.pi / (0.5 * np.sqrt(2 * np.pi))

    def population(center):
        pulse = s.Function(lambda t, c: height * jnp.exp(-2 * (t - c) ** 2), center)
        return flipped(pulse if bare else s.Gaussian(height, center, 0.5), 100, method=method)

    assert_allclose(jax.vmap(population)(np.arange(10.0, 91)), 1, atol=2e-8)


@pytest.mark.parametrize("method", [None, qd.methods.Taylor()])
def test_a_bare_box_a_thousandth_of_the_span_wide_is_found(method):
    def population(start):
        box = s.Function(lambda t, a: jnp.where((t > a) & (t < a + 0.1), 5 * np.pi, 0), start)
        return flipped(box, 100, method=method)

    starts = np.random.default_rng(0).uniform(1, 99, 40)
    assert_allclose(jax.vmap(population)(starts), 0.5, atol=1e-8)


def test_edges_are_not_ignored():
    assert_allclose(flipped(s.Piecewise([40, 40.5], [2 * np.pi]), 100), 1, atol=1e-14)


@pytest.mark.xla
def test_a_long_coherent_run():
    result = qd.sesolve(5 * np.pi * Z, np.ones(2) / np.sqrt(2), [0, 1000], observables={"x": X})
    assert result.ok and abs(result.expect["x"][-1] - 1) < 1e-12


def test_a_late_short_pulse():
    assert_allclose(flipped(s.Piecewise([1e8, 1e8 + 20], [np.pi / 20]), 1e8 + 20), 1, atol=1e-12)
    half_turn = s.Gaussian(np.sqrt(np.pi / 8), 1e8, 1.0)
    assert_allclose(flipped(half_turn, 1e8 + 20), 0.5, atol=1e-8)


@pytest.mark.medium
@pytest.mark.xla
def test_a_late_short_pulse_in_single_precision_is_refused_or_flagged(single):
    with pytest.raises(ValueError, match="single precision cannot resolve"):
        s.Piecewise([1e8, 1e8 + 20], [np.pi / 20])
    for pulse in (s.Piecewise([1e6, 1e6 + 20.03], [np.pi / 20]), s.Gaussian(1.0, 1e8, 1.0)):
        with pytest.warns(qd.AccuracyWarning, match="double"):
            flipped(pulse, 2e8)


@pytest.mark.parametrize(("precision", "rtol"), [("double", 1e-12), ("single", 1e-5)])
def test_si_magnitudes(precision, rtol):
    mass, omega = 1.44e-25, 2 * np.pi * 1e5
    x = np.sqrt(HBAR / (mass * omega)) * qd.position(8)
    p = np.sqrt(HBAR * mass * omega) * qd.momentum(8)
    H = p @ p / (2 * mass) + mass * omega**2 * x @ x / 2
    with qd.precision(precision):
        assert_allclose(qd.expect(H, qd.basis(8, 0)), HBAR * omega / 2, rtol)
        result = qd.sesolve(H / HBAR, qd.basis(8, 0), [0, 1e-5], observables={"energy": H})
        assert_allclose(result.expect["energy"], HBAR * omega / 2, rtol)
        assert_allclose(result.final[0], -1, 10 * rtol)


@pytest.mark.parametrize("n", [2, 3])
def test_units_change_nothing(n):
    def solve(unit):
        a = qd.destroy(n)
        H = qd.number(n) / unit + s.Gaussian(2 / unit, 3 * unit, unit) * (a + a.dag())
        return qd.sesolve(H, 1e-30 * qd.basis(n, 0), [0, 6 * unit])

    plain = solve(1.0)
    for scaled in (solve(2.0**-30), solve(2.0**40)):
        assert scaled.stats["steps"] == plain.stats["steps"]
        assert_allclose(scaled.final, plain.final, rtol=1e-13)


def test_a_closure_is_never_stale():
    settings = {"amplitude": 1.0}

    def drive(t):
        return settings["amplitude"]

    first = s.Function(drive)
    settings["amplitude"] = 2.0
    assert_allclose(flipped(s.Function(drive), 1), np.sin(1) ** 2, atol=1e-8)
    assert_allclose(flipped(first, 1), np.sin(0.5) ** 2, atol=1e-8)


@pytest.mark.medium
@pytest.mark.xla
def test_new_values_do_not_recompile(compilations):
    def solve(amplitude, end):
        pulse = s.Function(lambda t, a: a * jax.nn.relu(jnp.sin(t)), amplitude)
        H = amplitude * qd.sigmaz() + pulse * X + s.Gaussian(amplitude, end, 1) * qd.sigmay()
        return qd.sesolve(H, [1, 0], [0, end], tol=1e-8 * end)

    solve(1.0, 1)
    assert compilations
    compilations.clear()
    solve(0.0, 2.5)
    solve(np.float32(3), 3)
    assert not compilations


def test_one_bad_member_spoils_no_other():
    def solve(rabi):
        return qd.sesolve(s.Cosine(rabi, 0.0) * X / 2, [1, 0], [0, 1], observables={"n": N})

    result = jax.vmap(solve)(np.array([1, np.nan, 2]))
    assert result.status.tolist() == [0, qd.Status.BAD_SIGNAL, 0]
    assert_allclose(
        result.expect["n"][:, -1], [np.sin(0.5) ** 2, np.nan, np.sin(1) ** 2], atol=1e-8
    )
    with pytest.raises(qd.BadValueError, match=r"1 of 3 members, first at \(1,\)"):
        result.check()


def test_odd_save_times():
    H = s.Cosine(0.5, 0.0) * X
    for times in ([0, 1, 1, 2], [0, 0], [3], [-2, -2, 0, 0]):
        result = qd.sesolve(H, [1, 0], times)
        assert_allclose(result.states[:, 0], np.cos((np.array(times) - times[0]) / 2), atol=1e-8)
    with pytest.raises(ValueError, match="`times`"):
        qd.sesolve(H, [1, 0], [0, 2, 1, 3])


@pytest.mark.parametrize("dtype", [int, np.float32, float, complex])
def test_real_and_integer_inputs(dtype):
    result = qd.sesolve(X.real.astype(dtype), np.array([1, 0], dtype), np.arange(3))
    assert_allclose(result.final, [np.cos(2), -1j * np.sin(2)], atol=1e-14)


def test_loss_is_not_hidden():
    assert_allclose(abs(qd.sesolve(-0.5j * N, [0, 1], [0, 1]).final[1]) ** 2, 1 / np.e, atol=1e-14)


def test_a_huge_exponent():
    # Classical decay from level 1 to level 0, written as a Hamiltonian.
    result = qd.propagator(1j * np.array([[0, 1], [0, -1]]), [0, 1e6])
    assert_allclose(result.final, [[1, 1], [0, 0]], atol=1e-12)


def test_a_dense_problem_needs_no_more_than_a_few_matrices():
    H = random_hermitian(np.random.default_rng(0), 60) + s.Cosine(1, 1) * lowering(60)
    compiled = jax.jit(qd.sesolve).lower(H, qd.basis(60, 0), np.arange(2.0)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * 60 * 60 * 16
