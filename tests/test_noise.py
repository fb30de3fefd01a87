"""Spectra, sampled noise and filter functions, against closed forms."""

from unittest import mock

import jax
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.linalg import expm
from scipy.special import sici

import quantumdyn as qd
from quantumdyn.noise import (
    OneOverF,
    OrnsteinUhlenbeck,
    Spectrum,
    Table,
    White,
    filter_function,
    infidelity,
    sample,
    sampling,
)
from quantumdyn.signals import Gaussian, Piecewise

X, Y, Z = qd.sigmax(), qd.sigmay(), qd.sigmaz()
IDLE, PLUS, KEY = 0 * X, np.array([1, 1]) / 2**0.5, jax.random.key(0)
ECHO = Piecewise([1 - 1e-9, 1 + 1e-9], [np.pi / 2e-9]) * X / 2


def ou_phase_variance(tau, t):
    """⟨(∫δ dt)²⟩ for σ = 1."""
    return 2 * tau**2 * (t / tau + np.expm1(-t / tau))


def pink_phase_variance(low, high, t):
    """The same for S = 1/ω, from the primitive of 2(1 − cos ωt) / πω³."""

    def primitive(w):
        x = w * t
        return t**2 / np.pi * (sici(x)[1] - np.sin(x) / x - 2 * np.sin(x / 2) ** 2 / x**2)

    return primitive(high) - primitive(low)


def line(omega, width):
    """A Lorentzian at ±37 with unit variance."""
    return sum(width / (width**2 + (omega - center) ** 2) for center in (-37, 37))


def agrees(found, exact):
    return bool(found.ok) and abs(found.value / exact - 1) <= found.error


def test_spectra_follow_the_convention():
    S = OrnsteinUhlenbeck(0.7, 3.0)
    correlation = quad(lambda w: float(S(w)) / np.pi, 0, np.inf, weight="cos", wvar=2.0)[0]
    assert np.isclose(correlation, 0.49 * np.exp(-2 / 3))
    omegas = np.array([-4.0, 0.0, 0.5, 2.0, 9.0])
    pink = [0.75, 0, 0, 1.5, 0]
    assert np.allclose(OneOverF(3.0, 1.0, 8.0)(omegas), pink)
    assert np.allclose(Table([1.0, 8.0], [3.0, 3 / 8])(omegas), pink)
    assert np.allclose(Table([0, 8], [0, 8], log=False)(omegas), [4, 0, 0.5, 2, 0])
    both = sum([2 * White(0.5), Spectrum(lambda w, c: c * w, 2.0)])
    assert np.allclose(both(omegas), 1 + 2 * abs(omegas))


def variances_of(S, duration, weights, **options):
    """The exact variance of each row of `weights` @ values, which is linear in the draws."""
    with mock.patch.object(sampling, "_normal", side_effect=lambda _, n: np.zeros(n)) as draw:
        sample(S, KEY, duration, **options)

    def sums(normals):
        with mock.patch.object(sampling, "_normal", return_value=normals):
            return weights @ sample(S, KEY, duration, **options).values

    slopes = jax.jit(jax.jacrev(sums))(np.zeros(draw.call_args.args[1]))
    return np.square(slopes).sum(1)


@pytest.mark.parametrize(
    ("S", "variance", "rtol"),
    [
        (OrnsteinUhlenbeck(1.0, 1.0), lambda t: ou_phase_variance(1.0, t), 1e-5),
        (OrnsteinUhlenbeck(1.0, 1e-5), lambda t: ou_phase_variance(1e-5, t), 1e-3),
        (White(0.3), lambda t: 0.3 * t, 1e-3),
        (OneOverF(1.0, 1e-12, 1e6), lambda t: pink_phase_variance(1e-12, 1e6, t), 2e-5),
        (OneOverF(1.0, 0.4, 7.0), lambda t: pink_phase_variance(0.4, 7.0, t), 4e-5),
    ],
    ids=["slow", "fast", "white", "pink", "narrow"],
)
def test_samples_give_the_free_decay_and_the_echo(S, variance, rtol):
    # A sudden start or flip also meets the images of the slices, which add about (ωh)²/6 to a mode.
    free, echo = variances_of(S, 2.0, np.stack([np.ones(1024), np.repeat([1, -1], 512)]) / 512)
    assert np.isclose(free, variance(2.0), rtol=rtol, atol=0)
    assert np.isclose(echo, 4 * variance(1.0) - variance(2.0), rtol=rtol, atol=0)


def test_the_two_ends_of_a_sample_are_correlated_as_the_spectrum_says():
    # A line far narrower than 1 / duration, which no edge announces.
    first, last = np.eye(1024)[[0, -1]]
    plus, minus = variances_of(Spectrum(line, 1e-4), 2.0, np.stack([first + last, first - last]))
    lag, holding = 2 * 1023 / 1024, np.sinc(37 / 1024 / np.pi) ** 2
    assert np.isclose(holding * (plus - minus) / 4, np.cos(37 * lag) * np.exp(-1e-4 * lag), 1e-6)


def test_white_noise_keeps_its_power_up_to_the_bandwidth():
    # The transform of the held signal under a smooth window, at 90% of the bandwidth.
    t, omega = (np.arange(256) + 0.5) / 256, 0.9 * 256 * np.pi
    window = np.sin(np.pi * t) ** 2
    wave = window * np.exp(1j * omega * t) * np.sinc(omega / 512 / np.pi) / 256
    power = variances_of(White(1.0), 1.0, np.stack([wave.real, wave.imag]), bandwidth=256 * np.pi)
    assert np.isclose(power.sum(), np.mean(window**2), rtol=1e-4)


@pytest.mark.medium
@pytest.mark.optimised
def test_a_sweep_over_keys_gives_the_coherence_and_its_slope():
    def coherence(sigma, key):
        H = sample(OrnsteinUhlenbeck(sigma, 1.0), key, 2.0) * Z / 2
        return qd.sesolve(H, PLUS, [0, 2], observables={"x": X}).expect["x"][-1]

    keys = jax.random.split(KEY, 600)
    with qd.engine("native"):
        swept = qd.sweep(lambda key: jax.value_and_grad(coherence)(1.0, key), {"key": keys})
    values, slopes = swept.check().values
    exact = 0.32131437
    for found, mean in ((values, exact), (slopes, 2 * exact * np.log(exact))):
        assert abs(found.mean() - mean) < 3 * found.std() / 600**0.5
    assert np.isclose(coherence(1.0, keys[5]), values[5], rtol=0, atol=1e-9)


def test_a_sample_has_no_derivative_by_a_strength_of_zero():
    def value(x):
        S = qd.noise.OneOverF(x[0], 0.1, 5.0) + qd.noise.OrnsteinUhlenbeck(x[1], 1.0)
        return sample(S, KEY, 2.0, slices=4).values[1]

    # Beyond the cut-off there is no noise, whatever the first strength is.
    gradient = jax.jit(jax.grad(value))
    found = gradient(np.array([1.0, 0]))
    assert np.isclose(found[0], value([1.0, 0]) / 2) and np.isnan(found[1])
    assert np.isnan(gradient(np.zeros(2))).all() and np.isfinite(gradient(np.array([0, 1.0]))).all()


def test_a_traced_sample_is_the_plain_one_or_nan():
    def draw(width, duration):
        return sample(Spectrum(line, width) + OneOverF(1.0, 1e-3, 20.0), KEY, duration, slices=63)

    traced = jax.jit(jax.vmap(draw))(np.array([1e-3, -1.0, 1.0]), np.array([2.0, 2.0, -2.0]))
    assert np.allclose(traced.values[0], draw(1e-3, 2.0).values, rtol=0, atol=1e-8)
    assert np.isnan(traced.values[1:]).all()


def test_the_reference_coherences_follow_from_the_filter_function(compilations):
    for H, coherence in ((IDLE, 0.32131437), (ECHO, 0.71449271)):
        found = infidelity(H, [0, 2], [(Z / 2, OrnsteinUhlenbeck(1.0, 1.0))], kets=PLUS)
        assert abs(np.exp(-2 * float(found.value)) - coherence) < 1e-8
    assert found.stats["engine"] == "native" and not compilations


@pytest.mark.parametrize(
    ("S", "variance"),
    [
        (White(0.3), lambda t: 0.3 * t),
        (OrnsteinUhlenbeck(1.0, 1e-3), lambda t: ou_phase_variance(1e-3, t)),
        (OneOverF(1.0, 1e-10, 1e7), lambda t: pink_phase_variance(1e-10, 1e7, t)),
        (Table([0.4, 7.0], [2.5, 1 / 7]), lambda t: pink_phase_variance(0.4, 7.0, t)),
        (lambda w: (w > 0.4) * (w < 7) / w, lambda t: pink_phase_variance(0.4, 7.0, t)),
    ],
    ids=["white", "fast", "pink", "table", "jumps"],
)
def test_the_error_covers_the_truth(S, variance):
    assert agrees(infidelity(IDLE, [5, 7], [(Z / 2, S)]), variance(2.0) / 6)
    assert agrees(infidelity(ECHO, [0, 2], [(Z / 2, S)]), (4 * variance(1.0) - variance(2.0)) / 6)


def test_a_jump_is_found_wherever_it_lies():
    for high in np.linspace(4.0, 10.0, 13):
        found = infidelity(IDLE, [0, 1], [(Z / 2, lambda w, high=high: (w > 1) * (w < high) / w)])
        assert agrees(found, pink_phase_variance(1.0, high, 1.0) / 6)


def test_a_fast_qubit_gets_more_slices_or_is_flagged():
    # ∫∫ exp(−|t − s|) cos ω(t − s) over the unit square, for ω = 3000.
    rate = 1 + 3000j
    exact = 2 * ((rate + np.expm1(-rate)) / rate**2).real * 2 / 3
    arguments = 1500 * Z, [0, 1], [(X, OrnsteinUhlenbeck(1.0, 1.0))]
    found = infidelity(*arguments)
    assert agrees(found, exact) and found.stats["slices"] > 1000
    with pytest.warns(qd.AccuracyWarning, match="more than 256 `slices`"):
        assert not infidelity(*arguments, slices=256).ok


def test_a_divergent_spectrum_and_a_missed_pulse_are_flagged():
    with pytest.warns(qd.AccuracyWarning, match="cut-offs"):
        infidelity(IDLE, [0, 1], [(Z, lambda w: 1 / w)], slices=64)
    with pytest.warns(qd.AccuracyWarning, match="slices"):
        infidelity(IDLE, [0, 1], [(Gaussian(1.0, 0.3, 1e-6) * Z, White(1.0))], slices=64)


def test_the_filter_functions_of_a_rabi_drive():
    omegas, rabi = np.linspace(-40, 40, 81), 5.0
    H = Piecewise([0, 3], [rabi]) * X / 2
    found = filter_function(H, [0, 4], [H, Piecewise([0, 3], [1.0]) * Z / 2], omegas)
    box = lambda w: (3 * np.sinc(3 * w / (2 * np.pi))) ** 2  # noqa: E731
    exact = np.stack([rabi**2 * box(omegas) / 6, (box(omegas - rabi) + box(omegas + rabi)) / 12])
    bounds = np.array([[1.5 * rabi], [1.5]])
    assert found.ok and (abs(found.values**0.5 - exact**0.5) <= found.error * bounds).all()


def test_static_noise_costs_a_subspace_what_the_gate_infidelity_says():
    rng = np.random.default_rng(1)
    H, A = (m + m.conj().T for m in rng.normal(size=(2, 6, 6)) + 1j * rng.normal(size=(2, 6, 6)))
    levels = [0, 1, 3, 4]
    change = [expm(1j * H) @ expm(-1j * (H + delta * A)) for delta in (-1e-4, 1e-4)]
    costs = [qd.control.gate_infidelity(U, np.eye(4), subspace=levels) for U in change]
    H, labels = qd.asoperator(H, dims=(2, 3)), [(0, 0), (0, 1), (1, 0), (1, 1)]
    found = filter_function(H, [0, 1], A, [0.0], subspace=labels)
    assert np.isclose(found.values[0], np.mean(costs) / 1e-8, rtol=1e-5)
    mixed = np.eye(6)[:, levels] @ expm(1j * A[:4, :4])
    assert np.isclose(filter_function(H, [0, 1], A, [0.0], kets=mixed).values[0], found.values[0])


@pytest.mark.medium
def test_derivatives_by_the_pulse_its_duration_and_the_spectrum():
    def cost(p):
        H = Piecewise(p[0] * np.linspace(0, 1, 3), [p[1], 2.0]) * X / 2 + Y
        noises = [(Z / 2, OneOverF(p[2], p[3], p[4])), (H, OrnsteinUhlenbeck(0.1, p[5]))]
        return qd.control.noise_infidelity(H, [0, p[0]], noises, slices=64)

    p = np.array([2.0, 3.0, 0.1, np.pi, 4 * np.pi, 0.5])
    differences = [(float(cost(p + h)) - float(cost(p - h))) / 2e-5 for h in 1e-5 * np.eye(6)]
    assert np.allclose(jax.jit(jax.grad(cost))(p), differences, rtol=1e-5, atol=0)


def test_a_sweep_sees_the_status_of_a_bare_number():
    def cost(omega, tau):
        return qd.control.noise_infidelity(omega * Z, [0, 1], [(X, OrnsteinUhlenbeck(1.0, tau))])

    swept = qd.sweep(cost, {("omega", "tau"): ([1.0, 1500.0, 1.0], [1.0, 1.0, -1.0])})
    assert swept.status.tolist() == [qd.Status.OK, qd.Status.INACCURATE, qd.Status.NOT_FINITE]
    assert np.isclose(swept.values[0], cost(1.0, 1.0))


def test_a_traced_frequency_beyond_the_band_is_nan():
    found = jax.jit(lambda w: filter_function(IDLE, [0, 3], Z / 2, w))(np.array([0.0, 1e4]))
    assert np.isclose(found.values[0], 1.5) and np.isnan(found.values[1]) and not found.ok


@pytest.mark.medium
def test_single_precision_in_si_units(single):
    def run(strength, duration):
        S = OneOverF(strength, 1e-2, 1e12) + OrnsteinUhlenbeck(1e4, 1e-7)
        found = infidelity(IDLE, [0, duration], [(Z / 2, S)])
        return found.value, (found, sample(S, KEY, duration).values)

    (_, (found, values)), slopes = jax.jit(jax.value_and_grad(run, (0, 1), has_aux=True))(1e9, 5e-8)
    pink = pink_phase_variance(1e-2, 1e12, 5e-8)
    assert agrees(found, (1e9 * pink + 1e8 * ou_phase_variance(1e-7, 5e-8)) / 6)
    assert np.isclose(slopes[0], pink / 6, rtol=1e-4, atol=0) and np.isfinite(slopes[1])
    plain = run(1e9, 5e-8)[1][1]
    assert values.dtype == np.float32 and abs(values - plain).max() < 1e-3 * abs(plain).max()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: White(-1.0), "`level` must be finite and at least 0"),
        (lambda: OneOverF(1.0, 0.0, 1.0), "`low` must be finite and positive"),
        (lambda: OneOverF(1.0, 2.0, 1.0), "`low` must be below `high`"),
        (lambda: Table([0, 1], [1, 1]), "log=False"),
        (lambda: Table([2, 1], [1, 1]), "increasing"),
        (lambda: sample(1.0, KEY, 1.0), "`S` must be a spectrum"),
        (lambda: sample(White(1.0), 0, 1.0), "one random key"),
        (lambda: sample(White(1.0), KEY, 0.0), "`duration` must be positive"),
        (lambda: sample(lambda w: 1 - w, KEY, 1.0), "at least 0"),
        (lambda: sample(lambda w: 1 / w, KEY, 1.0), "diverges at zero"),
        (lambda: sample(OneOverF(1.0, 1e5, 1e6), KEY, 1.0), "beyond the default bandwidth"),
        (lambda: jax.jit(lambda t: sample(White(1.0), KEY, t, bandwidth=9))(1.0), "`slices`"),
        (lambda: infidelity(X, [0, 1], (Z, White(1.0))), "list of pairs"),
        (lambda: infidelity(X, [1, 0], [(Z, White(1.0))]), "`times` must rise"),
        (lambda: infidelity(X, [0, 1], [(qd.destroy(2), White(1.0))]), "must be Hermitian"),
        (lambda: filter_function(1j * X, [0, 1], Z, [0]), "`H` must be Hermitian"),
        (lambda: filter_function(qd.number(3), [0, 1], qd.number(3), [0]), "`subspace`"),
        (lambda: filter_function(X, [0, 1], Z, [0], kets=[1, 1]), "normalised"),
        (lambda: filter_function(X, [0, 1], Z, [1e9]), "need `slices`"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.both_engines
def test_a_transition_above_the_default_bandwidth_is_refused():
    white = qd.noise.White(0.01)

    def solve(omega, A=X, S=white, **band):
        return qd.sesolve(omega * Z / 2 + sample(S, KEY, 1.0, **band) * A, [1, 0], [0, 1])

    for A in (X, Z + 0.1 * X):
        with pytest.raises(qd.BadValueError, match="default bandwidth"):
            solve(1e4, A)
    assert solve(1e4, Z).ok and solve(1e4, S=OneOverF(1e-3, 0.1, 100.0)).ok
    assert solve(1e4, bandwidth=1.2e4).ok
    statuses = jax.jit(jax.vmap(lambda omega: solve(omega).status))(np.array([100.0, 1e4]))
    assert statuses.tolist() == [0, qd.Status.BAD_SIGNAL]
