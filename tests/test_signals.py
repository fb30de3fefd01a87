import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import X, Z, gaussian, integrate, largest_error, lowering
from scipy.interpolate import CubicSpline

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.linalg.elementary import cos_and_sin, decay

pytestmark = pytest.mark.both_engines

KNOTS = np.array([0.5, 1.0, 2.2, 2.9, 4.0, 5.5])
VALUES = np.array([0.3, 1.0, -0.4, 0.8, 0.1, 0.6])


def within_knots(f):
    return lambda t: np.where((t >= KNOTS[0]) & (t <= KNOTS[-1]), f(t), 0)


def flat_top(t):
    return 1.5 * np.sin(np.pi / 2 * np.clip(np.minimum(t - 1, 5 - t) / 0.8, 0, 1)) ** 2


def steps(t):
    return np.append(VALUES[:-1], 0)[np.searchsorted(KNOTS, t, "right") - 1]


CASES = {
    "constant": (lambda: s.Constant(0.5 - 1j), lambda t: 0 * t + 0.5 - 1j, ()),
    "gaussian": (lambda: s.Gaussian(2, 3, 0.7), lambda t: gaussian(t, 2, 3, 0.7), ()),
    "drag": (
        lambda: s.DRAG(2, 3, 0.7, 0.2),
        lambda t: gaussian(t, 2, 3, 0.7) * (1 - 0.2j * (t - 3) / 0.49),
        (),
    ),
    "sech": (lambda: s.Sech(1.2, 2, 0.3), lambda t: 1.2 / np.cosh((t - 2) / 0.3), ()),
    "flat top": (lambda: s.FlatTop(1.5, 1, 5, 0.8), flat_top, (1, 1.8, 4.2, 5)),
    "chirp": (lambda: s.Chirp(1, 2, 1.5, 0.3), lambda t: np.cos(2 * t + 0.75 * t**2 + 0.3), ()),
    "piecewise": (lambda: s.Piecewise(KNOTS, VALUES[:-1]), steps, KNOTS),
    "linear": (
        lambda: s.Linear(KNOTS, VALUES),
        within_knots(lambda t: np.interp(t, KNOTS, VALUES)),
        KNOTS,
    ),
    "cubic": (
        lambda: s.Cubic(KNOTS, VALUES * 1j + KNOTS / 9),
        within_knots(CubicSpline(KNOTS, VALUES * 1j + KNOTS / 9)),
        KNOTS,
    ),
    "function": (
        lambda: s.Function(lambda t, a: jnp.where(t < 2, a * t, -1), 0.4, edges=[2]),
        lambda t: np.where(t < 2, 0.4 * t, -1),
        (2,),
    ),
    "combination": (
        lambda: (
            (1 - s.Piecewise(KNOTS, VALUES[:-1]) * s.Phasor(2, 3, 1).conj()).shift(0.25) / 2
            + s.Cosine(1, 4, 0.5)
        ),
        lambda t: (
            (1 - steps(t - 0.25) * 2 * np.exp(-1j * (3 * t + 0.25))) / 2 + np.cos(4 * t + 0.5)
        ),
        KNOTS + 0.25,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_the_motion_they_drive(name):
    build, formula, edges = CASES[name]
    t = np.concatenate([np.linspace(-1, 7, 50), KNOTS]).reshape(2, -1)
    assert_allclose(build()(t), formula(t), atol=1e-13)

    a, times = lowering(2), [0, 2.2, 6]
    result = qd.sesolve(Z / 3 + qd.plus_hc(build() * a), [1, 0], times, tol=1e-10)
    reference = integrate(
        lambda t: Z / 3 + formula(t) * a + np.conj(formula(t)) * a.T, [1, 0], times, edges
    )
    assert largest_error(result.states, reference) <= result.error + 2e-12


@pytest.mark.parametrize("count", [2, 3, 4])
def test_short_splines(count):
    t = np.linspace(KNOTS[0], KNOTS[count - 1], 9)
    samples = KNOTS[:count], VALUES[:count]
    assert_allclose(s.Cubic(*samples)(t), CubicSpline(*samples)(t), atol=1e-14)


def test_vectorised_elementary_functions_are_accurate():
    x = np.concatenate([np.linspace(0, 50, 5001), np.geomspace(1e-12, 1e6, 500)])
    assert_allclose(decay(x), np.exp(-x), rtol=1e-15, atol=1e-300)
    assert decay(np.inf) == 0 and np.isnan(decay(np.nan))
    for ours, exact in zip(cos_and_sin(-x), (np.cos(x), -np.sin(x)), strict=True):
        assert (np.abs(ours - exact) <= 5e-16 + 1e-17 * x).all()


def test_a_function_is_frozen_when_it_is_built():
    table = np.array([1.0, 2.0])
    before = s.Function(lambda t: jnp.polyval(table, t))
    table[:] = 0
    assert before(3.0) == 5


def test_a_function_may_capture_a_traced_value():
    def flipped(amplitude):
        H = s.Function(lambda t: amplitude * t) * X / 2
        return abs(qd.sesolve(H, [1, 0], [0, 1]).final[1]) ** 2

    amplitudes = np.array([1.0, 2.0])
    assert_allclose(jax.vmap(flipped)(amplitudes), np.sin(amplitudes / 4) ** 2, atol=1e-8)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: s.Gaussian(1, 0, 0), "`sigma` must be positive"),
        (lambda: s.Gaussian([1, 2], 0, 1), "`amplitude` must be a scalar.*vmap"),
        (lambda: s.Cosine(1, 1j), "`omega` must be real"),
        (lambda: s.FlatTop(1, 0, 1, 0.6), "`ramp`"),
        (lambda: s.Piecewise([0, 1], [1, 2]), "one more entry"),
        (lambda: s.Piecewise([0, 2, 1], [1, 2]), "`edges` must be sorted"),
        (lambda: s.Linear([0, 0], [1, 2]), "strictly increasing"),
        (lambda: s.Function(lambda t: math.sin(t)), "jax.numpy"),
        (lambda: s.Function(lambda t: jnp.ones(2) * t), "scalar"),
    ],
)
def test_bad_parameters_are_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_a_function_refuses_another_precision():
    with qd.precision("single"):
        signal = s.Function(jnp.sin)
    with pytest.raises(ValueError, match="built in single precision"):
        signal(1.0)


class Lorentzian(qd.signals.Signal):
    width: float

    def value_at(self, t, dt):
        return 1 / (1 + ((t - 50 + dt) / self.width) ** 2)

    def time_scale(self, t, span):
        return jnp.maximum(self.width, abs(t - 50) / 5)


class Flat(qd.signals.Gaussian):
    def value_at(self, t, dt):
        return self.amplitude


@pytest.mark.parametrize(
    ("signal", "area"), [(Lorentzian(0.2), 0.4 * np.arctan(250)), (Flat(0.01, 50, 1), 1.0)]
)
def test_a_users_own_signal(signal, area):
    final = qd.sesolve(signal * qd.sigmax(), [1, 0], [0, 100]).final
    assert abs(final[0] - np.cos(area)) < 1e-8


def test_a_users_own_signal_must_have_a_time_scale():
    class Vague(qd.signals.Signal):
        def value_at(self, t, dt):
            return t + dt

    with pytest.raises(TypeError, match="Vague must define `time_scale`"):
        qd.sesolve(Vague() * qd.sigmax(), [1, 0], [0, 1])
