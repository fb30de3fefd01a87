"""Steady states under a periodic drive."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import X, Z, frobenius_error, integrate, lindbladian, lowering
from scipy.linalg import null_space

import quantumdyn as qd
from quantumdyn import signals as s

DOWN, TURN = qd.destroy(2), 2 * np.pi


def fluorescence(omega, rabi, rate, **options):
    H = -Z / 2 + qd.plus_hc(s.Phasor(rabi / 2, -omega) * DOWN.dag())
    return qd.steadystate(H, [DOWN], rates=[rate], period=TURN / omega, **options)


def excited(omega, rabi, rate):
    return rabi**2 / (4 * (omega - 1) ** 2 + rate**2 + 2 * rabi**2)


def test_a_driven_qubit_compiles_nothing(compilations):
    times = np.array([7.0, -1.0, 2.0])
    H, L = Z / 2 + s.Cosine(0.1, 1.0) * X, np.sqrt(0.05) * lowering(2).T
    steady = qd.steadystate(H, [L], period=TURN, times=times)
    assert compilations == [] and steady.ok and steady.stats["method"] == "LU"
    assert np.isclose(steady.state[0, 0], 0.4452097, rtol=0, atol=1e-7)

    def generator(t):
        return 1j * lindbladian(Z / 2 + 0.1 * np.cos(t) * X, [L])

    # The trapezoid rule converges exponentially for a smooth periodic function.
    even = np.linspace(0, TURN, 17)
    saves = np.unique([*even, *(times % TURN)])
    maps = integrate(generator, np.eye(4), saves)
    fixed = null_space(maps[-1] - np.eye(4), 1e-9)[:, 0]
    orbit = (maps @ fixed / fixed[::3].sum()).reshape(-1, 2, 2).swapaxes(1, 2)
    assert frobenius_error(steady.states, orbit[np.searchsorted(saves, times % TURN)]) < 1e-10
    assert frobenius_error(steady.mean, orbit[np.searchsorted(saves, even[1:])].mean(0)) < 1e-10


def test_the_error_includes_the_slowest_decay():
    with pytest.warns(qd.AccuracyWarning, match="slowest decay"):
        slow = fluorescence(1.0, 1e-9, 1e-9)
    for steady in (slow, fluorescence(1.0, 1e-4, 1e-4)):
        assert abs(steady.state[1, 1] - 1 / 3) <= steady.error


def test_a_train_of_pulses_and_a_superoperator():
    # A sudden flip once in a period, and decay: p = (1 - p) exp(-γT) just before each flip.
    flip = s.Piecewise([0, 1e-9], [np.pi / 2e-9]) * (-1j * (qd.spre(X) - qd.spost(X)))
    steady = qd.steadystate(flip, [DOWN], period=1.0)
    before = 1 / (1 + np.e)
    assert np.isclose(steady.state[1, 1], before) and steady.states.shape == (33, 2, 2)
    assert np.isclose(steady.mean[1, 1], (1 - before) * (1 - 1 / np.e))


@pytest.mark.medium
@pytest.mark.parametrize("direct", [True, False])
def test_derivatives_and_statuses(direct):
    def solve(x):
        steady = fluorescence(*x, direct=direct)
        return (steady.state[1, 1] + steady.mean[1, 1]).real / 2, steady.status

    points = np.array([[0.9, 0.3, 0.2], [0.9, 0.3, 0.0], [0.9, 0.3, -1.0]])
    (values, statuses), slopes = jax.jit(jax.vmap(jax.value_and_grad(solve, has_aux=True)))(points)
    assert statuses.tolist() == [0, qd.Status.NOT_UNIQUE, qd.Status.BAD_RATE]
    assert np.isclose(values[0], excited(*points[0]), rtol=0, atol=1e-8)
    assert np.allclose(slopes[0], jax.grad(lambda x: excited(*x))(points[0]), rtol=0, atol=1e-7)
    assert jnp.isnan(values[1:]).all()


def test_the_watch_and_bad_input():
    a = qd.destroy(6)
    H = qd.number(6) + s.Cosine(1.0, 1.0) * (a + a.dag())
    with pytest.warns(qd.AccuracyWarning, match="top"):
        qd.steadystate(H, [a], rates=[0.5], period=TURN)
    for arguments, options, message in (
        ((Z + s.Cosine(1, 1) * Z, [Z]), {"period": TURN}, "not unique"),
        ((H, [a]), {"period": 6.0}, "does not repeat"),
        ((H, [a]), {"period": -1.0}, "positive"),
        ((H, [a]), {"period": TURN, "times": [np.nan]}, "finite"),
        ((H + a, [a]), {"period": TURN}, "Hermitian"),
    ):
        with pytest.raises(ValueError, match=message):
            qd.steadystate(*arguments, **options)


def test_a_product_of_tones_has_a_shorter_period_than_its_factors():
    def steady(drive):
        return qd.steadystate(Z / 2 + drive * X, [DOWN], rates=[0.05], period=TURN)

    squared, expanded = steady(s.Cosine(0.1, 0.5) * s.Cosine(1, 0.5)), s.Cosine(0.05, 1.0) + 0.05
    assert squared.ok and np.allclose(squared.state, steady(expanded).state, rtol=0, atol=1e-9)


@pytest.mark.parametrize("omega", [1e-4, 1e-7, 1e-12])
def test_a_very_slow_tone_does_not_repeat(omega):
    H = Z / 2 + s.Cosine(0.1, 1.0) * X + s.Cosine(0.2, omega) * Z
    with pytest.raises(ValueError, match="does not repeat"):
        qd.steadystate(H, [DOWN], rates=[0.05], period=TURN)


def test_faint_light_stays_coherent():
    a = qd.destroy(8)
    H = qd.number(8) + qd.plus_hc(s.Phasor(1e-5, 1.0) * a)
    steady, n = qd.steadystate(H, [a], rates=[0.1], period=TURN), np.arange(8)
    populations = np.diag(steady.state).real
    assert steady.ok and np.isclose(populations @ n, 4e-8, rtol=1e-6, atol=0)
    assert np.isclose(populations @ (n * (n - 1)), 4e-8**2, rtol=1e-4, atol=0)
