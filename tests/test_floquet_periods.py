"""`floquet` refuses a period in which a lasting tone does not repeat."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn import signals as s

pytestmark = pytest.mark.both_engines

X = qd.sigmax()


@pytest.mark.medium
def test_a_period_of_one_over_omega_is_refused():
    H = qd.sigmaz() / 2 + s.Cosine(0.1, 3.0) * X
    with pytest.raises(qd.BadValueError, match="does not repeat after `period`"):
        qd.floquet(H, 1 / 3)
    periods = np.array([1, 2 * np.pi, 4 * np.pi, 6.28, 1e-3]) / 3
    result = jax.vmap(lambda period: qd.floquet(H, period))(periods)
    assert result.ok.tolist() == [False, True, True, False, False]
    assert np.isnan(result.quasienergies[0]).all()


def test_a_weak_second_tone_inside_a_function_is_refused():
    drive = s.Function(lambda t: jnp.cos(2 * np.pi * t) + 1e-3 * jnp.cos(7 * t))
    with pytest.raises(qd.BadValueError, match="does not repeat"):
        qd.floquet(drive * X, 1.0)


def test_a_tone_under_a_long_gate_must_repeat_too():
    @jax.jit
    def is_accepted(period):
        drive = s.Piecewise([0, 50], [0.1]) * s.Cosine(1, 3.0)
        return qd.floquet(drive * X, period).ok

    assert is_accepted(2 * np.pi / 3) and not is_accepted(1 / 3) and not is_accepted(2.0)


def test_kicks_ramps_and_gated_tones_stay_valid():
    kick = s.Gaussian(1, 0.5, 0.05) * s.Cosine(1, 1, -0.5)
    gated = s.Cosine(0.2, 1) * s.Piecewise([0, 1], [1])
    drive = kick + gated + s.Function(lambda t: 0.1 * t) + s.Cosine(1, 2 * np.pi)
    area = 0.05 * np.sqrt(2 * np.pi) * np.exp(-(0.05**2) / 2) + 0.2 * np.sin(1) + 0.05
    assert_allclose(qd.floquet(drive * X, 1.0).quasienergies, [-area, area], atol=1e-8)


@pytest.mark.medium
def test_in_single_precision(single):
    solve = jax.vmap(lambda period: qd.floquet(s.Cosine(0.1, 3.0) * X, period).ok)
    assert solve(np.array([2 * np.pi, 20 * np.pi, 6.2]) / 3).tolist() == [True, True, False]


@pytest.mark.parametrize("traced", [False, True])
def test_modes_near_a_crossing_are_right_or_flagged(traced):
    def solve(gap):
        # The drive only renormalises the gap, and at t = 0 the modes are those of σx.
        return qd.floquet(gap / 2 * qd.sigmax() + s.Cosine(1.3, 1.0) * qd.sigmaz(), 2 * np.pi)

    solve = jax.jit(solve) if traced else solve
    found = solve(1e-7)
    assert found.ok and solve(0.0).ok
    assert_allclose(abs(found.modes) ** 2, 0.5, atol=1e-5)
    with pytest.warns(qd.AccuracyWarning, match="modes may be mixed"):
        assert not solve(1e-10).check().ok


def test_distant_levels_that_cross_do_not_alarm(single):
    a, n = qd.exact_cut(qd.destroy(30)), qd.number(30)
    assert qd.floquet(1.1 * n - 0.013 * n @ n + s.Cosine(0.05, 1.0) * (a + a.dag()), 2 * np.pi).ok
