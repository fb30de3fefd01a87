"""Times that fall, and functions of signals, on both engines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad

import quantumdyn as qd
from quantumdyn import signals

X, Y, Z = qd.sigmax(), qd.sigmay(), qd.sigmaz()


def driven(edge=1.0):
    steps = signals.Piecewise([-1.0, edge, 2.5], [0.5, -1.0]).shift(0.25)
    jump = signals.Function(lambda t, edge: jnp.where(t < 2 * edge, 0.3, jnp.sin(t)), edge)
    return Z + steps * X + qd.plus_hc(signals.DRAG(1.0, 1.0, 0.7, 0.3) * qd.sigmap()) + jump * Y


@pytest.mark.both_engines
def test_falling_times_undo_the_motion():
    times, observables = np.array([0.0, 0.5, 1.25, 3.0]), {"A": signals.Cosine(1.0, 1.0, 0.3) * X}
    forth = qd.sesolve(driven(), qd.basis(2, 0), times, observables=observables)
    back = qd.sesolve(driven(), forth.final, times[::-1], observables=observables)
    assert_allclose(back.times, times[::-1])
    assert_allclose(back.states, forth.states[::-1], atol=2e-8)
    assert_allclose(back.expect["A"], forth.expect["A"][::-1], atol=4e-8)


def test_the_direction_of_traced_times_and_their_derivatives():
    def element(edge, start, end):
        U = qd.propagator(driven(edge), jnp.stack([start, end]), tol=1e-10).final
        # It is the same for U and for its adjoint.
        return (U[0, 1] + U[1, 0] + 1j * U[0, 0] * jnp.sign(end - start)).real

    def forward_only(edge, start, end):
        U = qd.propagator(driven(edge), jnp.stack([end, start]), tol=1e-10).final.conj().T
        return (U[0, 1] + U[1, 0] - 1j * U[0, 0]).real

    points = np.ones(2), np.array([3.0, 0.1]), np.array([0.1, 3.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(element, (0, 1, 2))))(*points)
    assert_allclose(values, forward_only(1.0, 3.0, 0.1), atol=1e-9)
    for i, step in enumerate(1e-4 * np.eye(3)):
        ahead, behind = (forward_only(*(np.array([1.0, 3.0, 0.1]) + s)) for s in (step, -step))
        assert_allclose([slopes[i][0], slopes[[0, 2, 1][i]][1]], (ahead - behind) / 2e-4, atol=3e-6)


@pytest.mark.both_engines
def test_a_closed_density_matrix_runs_backward():
    H, rho = signals.Gaussian(1.0, 1.0, 0.5) * X + Z, np.diag([0.8, 0.2])
    U = np.asarray(qd.propagator(H, [0, 2]).final)
    assert_allclose(qd.mesolve(H, U @ rho @ U.conj().T, [2, 0]).final, rho, atol=3e-8)


def test_what_cannot_run_backward_is_refused():
    with pytest.raises(qd.BadValueError, match="sorted"):
        qd.sesolve(X, qd.basis(2, 0), [2, 0, 1])
    with pytest.raises(qd.BadValueError, match="Only `sesolve`"):
        qd.mesolve(X, qd.basis(2, 0), [1, 0], [Z])
    with pytest.raises(ValueError, match="must rise"):
        qd.sesolve(signals.Cosine(1, 1) * X, qd.basis(2, 0), [1, 0], period=2 * np.pi)


def test_backward_in_single_precision_keeps_a_common_energy(single):
    with qd.engine("xla"):
        final = qd.sesolve(1000.0 + X, qd.basis(2, 0), [1.0, 0.0]).final
    assert_allclose(final, np.exp(1000j) * np.array([np.cos(1), 1j * np.sin(1)]), atol=1e-4)


def area_of(signal, end):
    """∫ signal dt, from the phase that it gives."""
    return -jnp.angle(qd.sesolve(signal * (0.1 * Z), qd.basis(2, 0), [0, end]).final[0]) / 0.1


@pytest.mark.both_engines
def test_a_function_of_signals_keeps_their_edges_and_finds_its_own_kinks():
    pulse, narrow = signals.FlatTop(9.0, 500.0, 503.0, 1.0), signals.Gaussian(1.0, 100.0, 0.01)
    mixed = signals.apply(lambda a, b: jnp.sin(a) ** 2 + jnp.minimum(b, 0.5), pulse, narrow)
    ramp = quad(lambda t: np.sin(9 * np.sin(np.pi * t / 2) ** 2) ** 2, 0, 1)[0]
    kink = (2 * np.log(2)) ** 0.5
    clipped = 0.01 * (kink + 2 * quad(lambda x: np.exp(-(x**2) / 2), kink, 20)[0])
    assert_allclose(area_of(mixed, 1e3), 2 * ramp + np.sin(9) ** 2 + clipped, atol=1e-7)


def test_steps_stay_steps_and_complex_signals_pass():
    steps = signals.apply(jnp.abs, signals.Piecewise([0, 1, 3], [3 + 4j, -1]))
    assert steps.is_real and steps.is_piecewise_constant
    assert_allclose(area_of(steps, 4.0), 7, atol=1e-7)
    turning = signals.apply(lambda x, c: c * jnp.exp(1j * x), signals.Linear([0, 2], [0, 2]), 2.0)
    assert not turning.is_real
    assert_allclose(turning([1.0, 3.0]), [2 * np.exp(1j), 2])
    with pytest.raises(ValueError, match="traceable"):
        signals.apply(np.cos, steps)


def test_derivatives_move_the_edges_and_the_jumps_of_a_function_of_signals():
    def area(stop, level, height):
        ramp = signals.Linear(jnp.stack([0.0, stop]), [0.0, 1.0])
        return area_of(signals.apply(lambda x: jnp.where(x > level, height * x, 0), ramp), 5.0)

    # The area is height · stop · (1 - level²)/2.
    slopes = jax.jit(jax.grad(area, (0, 1, 2)))(2.0, 0.3, 1.5)
    assert_allclose(slopes, [1.5 * 0.91 / 2, -0.9, 0.91], atol=1e-6)


def test_a_function_of_a_tone_is_periodic():
    flux = signals.apply(lambda x: jnp.cos(0.5 + x), signals.Cosine(0.8, 3.0))
    H, period = flux * Z + 0.3 * X, 2 * np.pi / 3
    long = qd.propagator(H, [0, 20_000 * period], tol=1e-6)
    one = np.asarray(qd.propagator(H, [0, period], tol=1e-12).final)
    assert long.stats["method"] == "Powers"
    assert_allclose(long.final, np.linalg.matrix_power(one, 20_000), atol=1e-6)
