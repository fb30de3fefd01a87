"""Plain calls that NumPy serves: they compile nothing, and agree with XLA and with closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
from jax.scipy import special

import quantumdyn as qd
from quantumdyn import signals
from quantumdyn.engines.native.library import is_built

needs_native = pytest.mark.skipif(not is_built(), reason="the native engine is not built")


def every_operation(t, a):
    x = t / 10
    smooth = jnp.expm1(x) + jnp.log1p(x) * jnp.sinh(x) - jnp.cosh(x) / (2 + jnp.tanh(t)) + x**3
    inverse = jnp.arctan(t) + jnp.arcsin(x) + jnp.arcsinh(t) + (1 + x) ** a + jnp.log(2 + x)
    sigmoids = special.erf(t) + 2 * special.erfc(x) + jax.nn.sigmoid(t)
    steps = jnp.sign(t) + jnp.floor(t) + jnp.round(t) + t % 0.75 + jnp.clip(t, 0, 2) + (t <= 1)
    table = jnp.asarray(KNOTS)[t.astype(int) % 3] + jnp.where(t > 0, jnp.sqrt(t), abs(t))
    return smooth + inverse + sigmoids + steps + table + jnp.exp(1j * t)


KNOTS = np.array([0.0, 0.5, 2.0, 3.0])
LONG = np.linspace(0, 3, 5001)
SIGNALS = {
    "constant": lambda: signals.Constant(2.0),
    "pulses": lambda: signals.DRAG(1.0, 1.0, 0.5, 0.3) + signals.Sech(2.0, 0.5, 0.7).shift(1.0),
    "tones": lambda: signals.Chirp(1.0, 2.0, 0.3) * signals.Phasor(1j, 3.0, 0.2).conj().imag,
    "flat top": lambda: signals.FlatTop(1.0, 0.0, 3.0, 0.5) + signals.FlatTop(1.0, 1.0, 2.0, 0.0),
    "steps": lambda: signals.Piecewise(KNOTS, [1.0, 2j, 3.0]).shift(-0.5),
    "lines": lambda: signals.Linear(KNOTS, [1.0, 2.0, -1.0, 4.0]).shift(0.25),
    "spline": lambda: signals.Cubic(LONG, np.exp(1j * LONG)),
    "applied": lambda: signals.apply(jnp.cos, signals.Linear(KNOTS, [1.0, 2.0, -1.0, 4.0])),
    "function": lambda: signals.Function(every_operation, 0.3),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_values_of_signals_are_those_of_xla_on_edges_too(name, compilations):
    signal, times = SIGNALS[name](), np.arange(-6, 18).reshape(4, 6) / 4
    compilations.clear()
    found, one = signal(times), signal(3.0)
    assert not compilations
    with qd.engine("xla"):
        expected = signal(times)
    assert isinstance(found, jax.Array) and found.dtype == expected.dtype and one.shape == ()
    np.testing.assert_allclose(found, expected, rtol=1e-13, atol=1e-14)
    np.testing.assert_allclose(one, np.asarray(expected)[3, 0], rtol=1e-13, atol=1e-14)


@needs_native
def test_floquet_checks_the_period_of_a_function(compilations):
    drive = signals.Function(lambda t: 0.2 * jnp.exp(-1j * t))
    H = 0.65 * qd.sigmaz() + qd.plus_hc(drive * qd.sigmap())
    compilations.clear()
    found = qd.floquet(H, 2 * np.pi)
    with pytest.raises(qd.QuantumDynError) as refusal:
        qd.floquet(H, 6.0)
    assert not compilations
    assert refusal.value.status == qd.Status.NOT_PERIODIC
    np.testing.assert_allclose(found.quasienergies, [-0.25, 0.25], atol=1e-9)


@needs_native
@pytest.mark.parametrize("as_superoperator", [False, True])
def test_correlations_of_a_warm_cavity(as_superoperator, compilations):
    a, delays, times = qd.destroy(14), np.linspace(0, 2, 5), np.array([0.0, 0.7])
    H, jumps = 3 * a.dag() @ a, [1.1**0.5 * a, 0.1**0.5 * a.dag()]
    if as_superoperator:
        H, jumps = qd.assuperoperator(np.asarray(qd.liouvillian(H, jumps))), []
    turning = signals.Phasor(1.0, -3.0) * a.dag()
    compilations.clear()
    steady = qd.correlation(H, None, delays, jumps, a.dag(), a)
    pairs = qd.correlation(H, None, delays, jumps, a.dag() @ a, a, C=a.dag())
    cooling = qd.correlation(H, qd.basis(14, 1), delays, jumps, turning, a, times=times)
    assert not compilations
    assert steady.ok and pairs.ok and cooling.ok and isinstance(steady.values, jax.Array)
    np.testing.assert_allclose(steady.values, 0.1 * np.exp((3j - 0.5) * delays), atol=1e-8)
    np.testing.assert_allclose(pairs.values, 0.01 * (1 + np.exp(-delays)), atol=1e-8)
    at_t = (0.1 + 0.9 * np.exp(-times)) * np.exp(-3j * times)
    np.testing.assert_allclose(cooling.values, np.outer(at_t, np.exp(-delays / 2)), atol=1e-8)


@pytest.mark.parametrize("kind", ["cubic", "pchip", "b-spline", "repeated knots"])
def test_scipys_splines_are_coefficients(kind):
    knots = np.array([0.0, 0.3, 1.0, 1.2, 2.0, 3.0])
    b_spline = scipy.interpolate.make_interp_spline(knots, np.sin(knots))
    spline = {
        "cubic": scipy.interpolate.CubicSpline(knots, np.sin(knots) + 0j),
        "pchip": scipy.interpolate.PchipInterpolator(knots, np.sin(knots)),
        "b-spline": b_spline,
        "repeated knots": scipy.interpolate.PPoly.from_spline(b_spline),
    }[kind]
    result = qd.sesolve([[qd.sigmax(), spline]], qd.basis(2, 0), [0, 4])
    # Beyond its last knot it is held, as in QuTiP.
    angle = spline.integrate(0, 3) + spline(3.0)
    np.testing.assert_allclose(result.final, [np.cos(angle), -1j * np.sin(angle)], atol=1e-8)
