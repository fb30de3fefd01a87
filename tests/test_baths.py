"""Spectra, correlation functions and their expansions in exponentials."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quantumdyn as qd
from quantumdyn.baths import (
    DrudeLorentz,
    Exponentials,
    Ohmic,
    Spectrum,
    Underdamped,
    correlation,
    expand,
)
from quantumdyn.baths.couplings import as_bath, as_couplings
from quantumdyn.operators.driven import as_time_operator

OMEGAS = np.array([[-3.0, -0.07, 0.0], [1e-3, 0.08, 2.0]])


@pytest.fixture
def qutip():
    return pytest.importorskip("qutip")


@pytest.mark.parametrize("temperature", [0.0, 0.5])
def test_named_spectra_are_those_of_qutip(qutip, temperature, compilations):
    pairs = [
        (DrudeLorentz(0.1, 2, temperature), qutip.DrudeLorentzEnvironment(temperature, 0.1, 2)),
        (
            Underdamped(0.1, 0.3, 1, temperature),
            qutip.UnderDampedEnvironment(temperature, 0.1, 0.3, 1),
        ),
        (Ohmic(0.1, 2, temperature), qutip.OhmicEnvironment(temperature, 0.1, 2, 1)),
        (Ohmic(0.1, 2, temperature, power=3), qutip.OhmicEnvironment(temperature, 0.1, 2, 3)),
    ]
    for bath, environment in pairs:
        for own in (bath, as_bath(environment)):
            assert type(own.spectrum(OMEGAS)) is np.ndarray
            np.testing.assert_allclose(
                own.spectrum(OMEGAS), environment.power_spectrum(OMEGAS), 1e-12
            )
        positive = OMEGAS[1]
        np.testing.assert_allclose(
            bath.spectral_density(positive), environment.spectral_density(positive)
        )
    assert not compilations


def test_qutips_other_environments_keep_their_spectra(qutip):
    fitted = qutip.ExponentialBosonicEnvironment([0.1, 0.1], [1 + 2j, 1 - 2j], [-0.05], [0.7])
    own = qutip.BosonicEnvironment.from_spectral_density(lambda w: w * np.exp(-w), T=0.5)
    for environment in (fitted, own):
        expected = environment.power_spectrum(OMEGAS[1])
        np.testing.assert_allclose(as_bath(environment).spectrum(OMEGAS[1]), expected, 1e-12)
    with pytest.raises(ValueError, match="no temperature"):
        as_bath(qutip.DrudeLorentzEnvironment(None, 0.1, 2))


def test_qutips_tables_are_neither_extrapolated_nor_transformed_without_end(qutip):
    grid, exact = np.linspace(0, 20, 400), Ohmic(0.1, 1, 0.5)
    density = qutip.BosonicEnvironment.from_spectral_density
    measured = as_bath(density(exact.spectral_density(grid), grid, T=0.5))
    np.testing.assert_allclose(measured.spectrum(OMEGAS), exact.spectrum(OMEGAS), 1e-3)
    assert not measured.spectrum([-100, 100]).any()

    mode = qutip.BosonicEnvironment.from_correlation_function(lambda t: np.exp(-t * t), tMax=60)
    found = as_bath(mode).spectrum([[0, 2, 1e6], [1, 0.5, 0]])
    np.testing.assert_allclose(
        found, np.pi**0.5 * np.exp([[0, -1, -99], [-1 / 4, -1 / 16, 0]]), atol=1e-6
    )


def test_derivatives_hold_through_zero_frequency_and_at_zero_temperature():
    def spectrum(omega, temperature):
        return DrudeLorentz(0.5, 1.0, temperature).spectrum(omega)

    slopes = jax.jit(jax.vmap(jax.grad(spectrum, (0, 1))))
    omegas = np.array([0, 1e-12, 0.0749, 0.0751, 1, -1, 0, 1e4])
    temperatures = np.array([0.5, 0.5, 0.5, 0.5, 0, 0, 0, 1e-3])
    by_omega, by_temperature = slopes(omegas, temperatures)
    central = (spectrum(omegas[:4] + 1e-6, 0.5) - spectrum(omegas[:4] - 1e-6, 0.5)) / 2e-6
    np.testing.assert_allclose(by_omega[:4], central, 1e-8)
    np.testing.assert_allclose(by_omega[4:], [0, 0, 1, -2e-8], atol=1e-14)
    np.testing.assert_allclose(by_temperature[np.r_[:2, 4:8]], [2, 2, 0, 0, 2, 0], atol=1e-14)


def test_a_sub_ohmic_spectrum_is_infinite_only_at_zero_and_when_warm():
    assert Ohmic(0.1, 1, 1, power=0.5).spectrum(0.0) == np.inf
    assert Ohmic(0.1, 1, 0, power=0.5).spectrum(0.0) == 0


def test_a_users_function_may_be_constant_branch_or_capture_a_tracer():
    assert Spectrum(lambda omega: 0.3).spectrum(OMEGAS).shape == OMEGAS.shape
    assert (Spectrum(lambda omega: 1 if omega > 0 else 0).spectrum(OMEGAS) == (OMEGAS > 0)).all()

    def total(rate):
        bath = Spectrum(lambda omega: rate * jnp.exp(omega))
        assert len(jax.tree.leaves(bath)) == 1
        return bath.spectrum(OMEGAS).sum()

    assert np.isclose(jax.jit(jax.grad(total))(1.0), np.exp(OMEGAS).sum())
    with pytest.raises(ValueError, match="traceable"):
        jax.jit(Spectrum(np.exp).spectrum)(1.0)
    with pytest.raises(ValueError, match="traceable"):
        jax.jit(lambda rate: Spectrum(lambda omega: rate * np.exp(omega)))(1.0)


def test_a_table_is_scipys_monotone_cubic_inside_and_zero_outside():
    from scipy.interpolate import PchipInterpolator

    nodes, values = np.array([-2, -1, 0.2, 0.5, 2, 3]), np.array([0, 0.1, 1, 4, 1, 0.5])
    table, inner = Spectrum.table(nodes, values), np.linspace(-1, 2, 31)
    np.testing.assert_allclose(
        table.spectrum(inner), PchipInterpolator(nodes, values)(inner), 1e-12
    )
    assert list(table.spectrum([-2.1, 3, 3.1])) == [0, 0.5, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DrudeLorentz(-1, 1, 1), "`coupling` must be finite and at least 0"),
        (lambda: DrudeLorentz(1, 0, 1), "`cutoff` must be finite and positive"),
        (lambda: Underdamped(1, 1, 1, np.nan), "`temperature` must be finite"),
        (lambda: Ohmic(1, 1, [1, 2]), "must be a scalar"),
        (lambda: Spectrum([1, 2]), "Spectrum.table"),
        (lambda: Spectrum.table([0, 0], [1, 1]), "strictly increasing"),
        (lambda: Spectrum.table([0, 1], [1, -1]), "at least 0"),
        (lambda: Spectrum(lambda w: 1j * w).spectrum(1.0), "must be real"),
        (lambda: Exponentials([1], [1j]), "positive real parts"),
        (lambda: expand(lambda w: 1.0 * (w > 0), 1, 1), "does not fall off"),
        (lambda: expand(lambda w: w / (1 + w * w), 1, 1), "must not be negative"),
        (lambda: expand(lambda w: 1 / abs(w), 1, 1), "more slowly than 1/ω"),
    ],
)
def test_bad_baths_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_bad_couplings_are_refused():
    H, bath = as_time_operator(qd.sigmaz(), "H"), Ohmic(0.1, 1, 1)
    for couplings, message in [
        ((qd.sigmax(), bath), r"as `\[\(A, bath\)\]`"),
        ([(bath, qd.sigmax())], "operator first"),
        ([(qd.destroy(2), bath)], "Hermitian"),
        ([(qd.number(3), bath)], "same dims"),
        ([(qd.sigmax(), 0.1)], "must be a bath"),
    ]:
        with pytest.raises(ValueError, match=message):
            as_couplings(couplings, H)


def ohmic_correlation(times, cutoff, temperature, power):
    """For α = π. Each term of the Bose function's series gives a Γ integral."""
    total = (1 / cutoff + 1j * times) ** -(power + 1)
    if temperature:
        z = 1 / cutoff + np.arange(1, 20001)[:, None] / temperature + 1j * times
        beyond = temperature / power * (z[-1] + 0.5 / temperature) ** -power
        total += 2 * ((z ** -(power + 1)).sum(0) + beyond).real
    return math.gamma(power + 1) * cutoff ** (1 - power) * total


def test_correlation_functions_match_closed_forms():
    times = np.array([0, 0.1, 2, 30, -2])
    for power, temperature in [(1, 0.5), (0.3, 0.5), (3, 0)]:
        found = correlation(Ohmic(np.pi, 2, temperature, power=power), times)
        np.testing.assert_allclose(
            found, ohmic_correlation(times, 2, temperature, power), atol=1e-9
        )
    found, t = correlation(DrudeLorentz(0.1, 2, 0.5), times[:4]), times[1:4]
    nus = np.pi * np.arange(1, 200)
    matsubara = 0.4 * np.exp(-np.outer(t, nus)) @ (nus / (nus**2 - 4))
    assert found[0] == np.inf
    expected = 0.2 * (1 / np.tan(2) - 1j) * np.exp(-2 * t) + matsubara
    np.testing.assert_allclose(found[1:], expected, atol=1e-11)
    # Im C of a damped mode does not depend on the temperature.
    root = np.sqrt(1 - 1e-6 / 4)
    expected = -np.exp(-1e-3 * abs(times) / 2) * np.sin(root * times) / (2 * root)
    np.testing.assert_allclose(
        correlation(Underdamped(1, 1e-3, 1, 2), times).imag, expected, atol=1e-9
    )


def test_a_correlation_function_has_derivatives_and_knows_when_it_is_unresolved():
    slope = jax.jit(jax.jacfwd(lambda cutoff: correlation(Ohmic(np.pi, cutoff, 0), 2.0)))(1.0)
    assert abs(slope - 2 / (1 + 2j) ** 3) < 1e-9
    assert np.isnan(jax.jit(lambda width: correlation(Underdamped(1, width, 1, 0), 2.0))(1e-3))


@pytest.mark.parametrize(
    ("bath", "most"),
    [
        (DrudeLorentz(0.1, 0.5, 1), 3),
        (DrudeLorentz(0.1, 0.5, 0), 7),
        (DrudeLorentz(0.1, 0.4 * np.pi, 0.2), 5),  # the cutoff meets a Matsubara frequency
        (Underdamped(0.1, 1e-4, 1, 0), 2),
        (Underdamped(0.3, 2, 1, 1), 3),  # critical damping
        (Ohmic(0.1, 2, 0.5, power=0.5), 9),
        (Spectrum(lambda omega: 0.1), 0),
    ],
)
def test_an_expansion_is_short_and_has_the_spectrum_of_its_bath(bath, most, compilations):
    duration, tol, omegas = 20.0, 1e-3, np.r_[-1.5:-0.3:8j, 0.3:1.5:8j]
    expansion = expand(bath, duration, 1.5, tol=tol)
    assert expansion.error <= tol and len(expansion.rates) <= most and not compilations
    assert abs(expansion.spectrum(omegas) - bath.spectrum(omegas)).max() * duration / 2 < 2 * tol


@pytest.mark.medium
@pytest.mark.parametrize("kind", [DrudeLorentz, Ohmic])
def test_a_traced_expansion_has_the_derivatives_of_its_bath(kind):
    omegas, parameters = np.array([-1.0, 0.4, 1.0]), np.array([0.1, 1.5, 0.6])

    def fitted(p):
        return expand(kind(*p), 10.0, 1.5, exponents=8).spectrum(omegas)

    steps = 1e-6 * np.eye(3)
    spectra = [[kind(*parameters + s * h).spectrum(omegas) for h in steps] for s in (1, -1)]
    expected = np.subtract(*spectra).T / 2e-6
    np.testing.assert_allclose(jax.jit(jax.jacfwd(fitted))(parameters), expected, atol=3e-4)


@pytest.mark.slow
def test_fitted_rates_follow_a_resonance_to_second_order(monkeypatch):
    monkeypatch.setattr("quantumdyn.baths.expansion.poles_of_density", lambda bath: None)
    omegas = np.array([-1.0, 0.4, 1.0])

    def fitted(frequency):
        return expand(Underdamped(0.2, 0.3, frequency, 0.3), 8.0, 1.4, exponents=4).spectrum(omegas)

    def slope(f):
        return lambda x: jax.jvp(f, (x,), (1.0,))[1]

    spectra = [Underdamped(0.2, 0.3, 1 + h, 0.3).spectrum(omegas) for h in (-1e-4, 0, 1e-4)]
    expected = np.diff(spectra, 2, axis=0)[0] / 1e-8
    np.testing.assert_allclose(jax.jit(slope(slope(fitted)))(1.0), expected, 1e-4)


@pytest.mark.slow
def test_the_derivative_by_the_height_of_an_absent_peak_is_nan():
    def spectrum(omega, heights):
        return heights[0] / (1 + omega**2) + heights[1] * 0.01 / ((omega - 1.1) ** 2 + 0.01)

    def fitted(heights):
        return expand(Spectrum(spectrum, heights), 8.0, 1.4, exponents=3).spectrum(1.1)

    slopes = jax.jit(jax.grad(fitted))
    np.testing.assert_allclose(slopes(np.array([0.1, 0.0])), [1 / 2.21, np.nan], 1e-3)
    np.testing.assert_allclose(slopes(np.array([0.1, 0.05])), [1 / 2.21, 1], 1e-3)
