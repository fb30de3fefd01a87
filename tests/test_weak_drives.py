"""What a weak drive excites is right relative to its own size, or flagged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import X, lindbladian, lowering
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import quantumdyn as qd

LEVELS, DELAYS = 6, np.linspace(0, 6, 7)
a, n = qd.destroy(LEVELS), qd.number(LEVELS)
pairs = a.dag() @ a.dag() @ a @ a
DOWN = lowering(2)


def cavity(drive, kerr):
    return 0.3 * n + kerr * pairs + drive * (a + a.dag())


def rescaled_reference(drive, kerr):
    """ρ and g²(τ), from equations in ρ_jk / drive^(j + k), whose elements are all of size one."""
    scales = np.kron(*[drive ** np.arange(LEVELS)] * 2)
    A, N = lowering(LEVELS), np.diag(np.arange(LEVELS))
    generator = lindbladian(np.asarray(cavity(drive, kerr)), [A]) * scales[None] / scales[:, None]
    scaled = np.append(1, np.linalg.solve(generator[1:, 1:], -generator[1:, 0]))
    rho = (scales * scaled).reshape(LEVELS, LEVELS).T
    rho /= np.trace(rho)
    kicked = (A @ rho @ A.T).T.ravel() / scales
    later = [N.ravel() @ (scales * (expm(t * generator) @ kicked)) for t in DELAYS]
    return rho, np.real(later) / np.trace(N @ rho).real ** 2


def g2_at_zero(drive, kerr, **options):
    rho = qd.steadystate(cavity(drive, kerr), [a], **options).state
    return qd.expect(pairs, rho) / qd.expect(n, rho) ** 2


def rescaled_motion(drive, kerr, envelope, times):
    """⟨n⟩ and ⟨a†a†aa⟩ from the vacuum, by the same equations."""
    scales, A = np.kron(*[drive ** np.arange(LEVELS)] * 2), lowering(LEVELS)
    rest, driven = (
        generator * scales[None] / scales[:, None]
        for generator in (
            lindbladian(np.asarray(cavity(0.0, kerr)), [A]),
            lindbladian(drive * (A + A.T), []),
        )
    )
    options = {"method": "DOP853", "t_eval": times, "rtol": 1e-11, "atol": 1e-30}
    scaled = solve_ivp(
        lambda t, y: rest @ y + envelope(t) * (driven @ y),
        (0, times[-1]),
        np.eye(LEVELS**2, dtype=complex)[0],
        first_step=1e-6,
        **options,
    ).y
    populations = (scales * scaled.T)[1:, :: LEVELS + 1].real
    return [populations @ np.asarray(x).diagonal().real for x in (n, pairs)]


@pytest.mark.both_engines
@pytest.mark.parametrize("pulsed", [False, True])
def test_the_moments_of_a_weakly_driven_motion(pulsed):
    times = np.array([0, 0.01, 4, 8, 12])

    def envelope(t):
        return np.exp(-((t - 4) ** 2) / 2) if pulsed else 1

    for drive in (1e-3, 1e-6, 1e-10):
        H = cavity(qd.signals.Gaussian(drive, center=4.0, sigma=1.0) if pulsed else drive, 0.7)
        found = qd.mesolve(H, np.eye(LEVELS)[0], times, [a], observables={"n": n, "pairs": pairs})
        moments = [found.expect[name][1:] for name in ("n", "pairs")]
        assert_allclose(moments, rescaled_motion(drive, 0.7, envelope, times), rtol=1e-7)


@pytest.mark.both_engines
def test_a_weakly_driven_cavity_beside_a_bright_qubit():
    dims, times = [2, 4], np.array([0, 0.01, 2, 9])
    b, flip = qd.embed(qd.destroy(4), 1, dims), qd.embed(X, 0, dims)
    H = 0.2 * flip + 3 * b.dag() @ b + 1e-6 * (b + b.dag())
    seen = {"pairs": b.dag() @ b.dag() @ b @ b}
    found = qd.mesolve(H, np.kron([0.6, 0.8], np.eye(4)[0]), times, [b], observables=seen)
    pole = 0.5 + 3j
    exact = abs(1e-6 * np.expm1(-pole * times) / pole) ** 4
    assert_allclose(found.expect["pairs"], exact, rtol=1e-8)


@pytest.mark.both_engines
def test_a_weakly_pulsed_cavity_beside_a_bright_qubit_as_a_ket():
    b, flip = qd.embed(qd.destroy(4), 1, [2, 4]), qd.embed(X, 0, [2, 4])
    H = 0.2 * flip + 3 * b.dag() @ b + qd.signals.Gaussian(1e-6, 8.0, 1.0) * (b + b.dag())
    seen = {"pairs": b.dag() @ b.dag() @ b @ b}
    found = qd.sesolve(H, np.kron([0.6, 0.8], np.eye(4)[0]), [0, 16], observables=seen)
    assert_allclose(found.expect["pairs"][-1], (2e-12 * np.pi * np.exp(-9)) ** 2, rtol=1e-7)


@pytest.mark.medium
@pytest.mark.xla
@pytest.mark.parametrize("name", ["Lanczos", "Exponential", "Chebyshev", "MixedPrecision"])
def test_a_weakly_displaced_ket(name):
    times, method = np.array([0, 1e-6, 0.01, 4, 12]), getattr(qd.methods, name)()
    for drive in (1e-6, 1e-10):
        options = {"observables": {"pairs": pairs}, "method": method}
        found = qd.sesolve(cavity(drive, 0.0), np.eye(LEVELS)[0], times, **options)
        exact = abs(drive * np.expm1(-0.3j * times) / 0.3) ** 4
        assert_allclose(found.expect["pairs"], exact, rtol=1e-8)


@pytest.mark.both_engines
@pytest.mark.parametrize("drive", [1e-6, 1e-10])
def test_a_weakly_pulsed_qubit(drive):
    H = qd.sigmaz() + qd.signals.Gaussian(drive, center=8.0, sigma=1.0) * X
    found = qd.sesolve(H, [1, 0], [0, 16])
    rho = qd.mesolve(H, [1, 0], [0, 16], [0 * X]).final
    exact = 2 * np.pi * drive**2 * np.exp(-4)
    assert_allclose(rho[1, 1].real, exact, rtol=1e-6)
    assert_allclose(abs(found.final[1]) ** 2, exact, rtol=1e-6)


@pytest.mark.medium
@pytest.mark.xla
def test_a_qubit_under_a_weak_function_and_under_one_that_rounds():
    def pulse(t, drive, noise):
        return drive * jnp.exp(-((t - 8) ** 2) / 2) + noise * (jnp.tanh(t - 30) + 1)

    def solve(drive, noise):
        return qd.sesolve(
            qd.sigmaz() + qd.signals.Function(pulse, drive, noise) * X, [1, 0], [0, 16]
        )

    assert_allclose(abs(solve(1e-10, 0.0).final[1]) ** 2, 2e-20 * np.pi * np.exp(-4), rtol=1e-6)
    assert solve(0.0, 1.0).stats["steps"] < 100


@pytest.mark.medium
@pytest.mark.xla
@pytest.mark.parametrize("method", [qd.methods.Magnus4(), qd.methods.CommutatorFree6()])
def test_a_weakly_pulsed_oscillator(method):
    H = 2 * n + qd.signals.Gaussian(1e-10, center=8.0, sigma=1.0) * (a + a.dag())
    found = qd.sesolve(H, np.eye(LEVELS)[0], [0, 16], method=method)
    photons = 2e-20 * np.pi * np.exp(-4)
    assert_allclose(abs(found.final[1:3]) ** 2, [photons, photons**2 / 2], rtol=1e-5)


@pytest.mark.both_engines
def test_the_gradient_of_a_faint_moment_just_after_the_start():
    def moment(drive):
        seen = {"pairs": pairs}
        found = qd.mesolve(cavity(drive, 0.0), np.eye(LEVELS)[0], [0, 1e-4], [a], observables=seen)
        return found.expect["pairs"][-1]

    pole = 0.5 + 0.3j
    exact = 4 * 1e-18 * abs(np.expm1(-pole * 1e-4) / pole) ** 4
    assert_allclose(jax.jit(jax.grad(moment))(1e-6), exact, rtol=1e-8)


@pytest.mark.parametrize("kerr", [0.0, 2.0])
@pytest.mark.parametrize("drive", [3e-2, 1e-5, 1e-8])
def test_every_element_of_a_steady_state(drive, kerr):
    found = qd.steadystate(cavity(drive, kerr), [a])
    assert_allclose(found.state, rescaled_reference(drive, kerr)[0], rtol=1e-11, atol=1e-93)


@pytest.mark.medium
@pytest.mark.parametrize("options", [{"direct": False}, {"rho0": np.eye(LEVELS)[1]}])
def test_g2_from_the_other_solvers(options):
    for drive in (1e-3, 1e-5, 1e-9):
        exact = rescaled_reference(drive, 2.0)[1][0]
        assert_allclose(g2_at_zero(drive, 2.0, **options), exact, rtol=1e-8)


def test_g2_in_single_precision(single):
    for drive in (1e-2, 1e-4):
        assert_allclose(g2_at_zero(drive, 2.0), rescaled_reference(drive, 2.0)[1][0], rtol=1e-4)


@pytest.mark.medium
def test_the_slope_of_g2():
    def exact(kerr):
        return 0.34 / ((0.3 + kerr) ** 2 + 0.25)

    slope = jax.jit(jax.grad(lambda kerr: g2_at_zero(1e-8, kerr)))(0.7)
    assert_allclose(slope, jax.grad(exact)(0.7), rtol=1e-9)


@pytest.mark.parametrize("kerr", [0.0, 2.0])
@pytest.mark.parametrize("drive", [3e-2, 1e-3, 1e-5, 1e-7])
def test_g2_at_all_delays(drive, kerr):
    rho, exact = rescaled_reference(drive, kerr)
    found = qd.correlation(cavity(drive, kerr), None, DELAYS, [a], n, a, C=a.dag())
    square = (np.arange(LEVELS) @ rho.diagonal().real) ** 2
    assert_allclose(found.values / square, exact, rtol=0, atol=1e-8)
    assert abs(found.values - square * exact).max() <= found.noise + 1e-14 * square


@pytest.mark.medium
def test_g2_from_the_vacuum_is_right_or_flagged():
    @jax.vmap
    def solve(drive):
        options = {"C": a.dag(), "times": [0, 2.0]}
        return qd.correlation(cavity(drive, 0.0), np.eye(LEVELS)[0], DELAYS, [a], n, a, **options)

    drives = np.array([2e-2, 1e-4, 1e-6, 1e-10, 0])
    found, pole = solve(drives), 0.5 + 0.3j
    photons = abs(drives[:, None] * (1 - np.exp(-pole * (2 + DELAYS))) / pole) ** 2
    assert found.ok.tolist() == [True, False, False, False, True]
    assert_allclose(found.values[0, 1], photons[0, 0] * photons[0], rtol=1e-8)
    with pytest.warns(qd.AccuracyWarning, match="noise of up to.*stronger drive"):
        found.check()


def test_correlations_that_vanish_do_not_alarm():
    for drive, B, C in ((0.0, a, a.dag()), (0.0, n, n)):
        assert not qd.correlation(cavity(drive, 0.0), None, DELAYS, [a], n, B, C=C).values.any()
    thermal = {"jumps": [DOWN, DOWN.T], "rates": [1, 0.1], "A": DOWN, "B": DOWN}
    assert not qd.correlation(np.diag([0.0, 1]), None, DELAYS, **thermal).values.any()


def fluorescence(rabi, omegas):
    excited, w2 = rabi**2 / (1 + 2 * rabi**2), np.square(omegas)
    poles = (w2 + 1 / 4) * ((1 / 2 + rabi**2 - w2) ** 2 + 9 * w2 / 4)
    return excited * rabi**2 * (w2 + rabi**2 / 2 + 1) / poles


@pytest.mark.medium
@pytest.mark.parametrize(("precision", "weakest"), [("single", 1.0), ("double", 2e-3)])
@pytest.mark.parametrize("omegas", [[2.0] * 5, [-8.0, -1.0, 0.0, 2.0, 5.0]])
def test_weak_fluorescence_is_right_or_flagged(precision, weakest, omegas):
    rabis = np.array([5, 1, 0.5, 0.1, 2e-2, 2e-3, 1e-4, 1e-6, 1e-9])
    with qd.precision(precision):
        solve = jax.vmap(lambda rabi: qd.spectrum(rabi * qd.sigmax() / 2, omegas, [DOWN], DOWN))
        found = jax.tree.map(np.asarray, solve(rabis))
    exact = fluorescence(rabis[:, None], omegas)
    assert found.ok[rabis >= weakest].all() and not found.ok[rabis <= weakest / 100].any()
    assert (abs(found.values - exact).max(1) <= found.error * exact.max(1))[found.ok].all()
    assert (abs(found.values - exact) <= found.noise)[:-1].all()
    with pytest.warns(qd.AccuracyWarning, match="nearly cancel"):
        found.check()


def test_a_dim_thermal_line_and_no_light_at_all():
    omegas = np.array([0.0, 1.0, 30.0])
    for up in (1e-12, 1e-40, 0.0):
        found = qd.spectrum(np.diag([0.0, 1]), omegas, [DOWN, DOWN.T], DOWN, rates=[1, up])
        assert_allclose(found.values, up / ((omegas - 1) ** 2 + 0.25), rtol=1e-10)


def test_a_thermal_qubit_in_si_units(single):
    for frequency, down, up in ((5e9, 1.05e4, 500), (4e14, 21.0, 1.0)):
        H = 2 * np.pi * frequency * qd.number(2)
        steady = qd.steadystate(H, [DOWN, DOWN.T], rates=[down, up])
        assert abs(steady.state[1, 1] - 1 / 22) <= steady.error < 1e-5


@pytest.mark.medium
def test_a_traced_loss_beside_a_large_energy_is_not_dropped(single):
    solve = jax.jit(lambda H: qd.steadystate(H, [DOWN, DOWN.T], rates=[1.05e4, 500]))
    assert solve(np.diag([0, 3e10 + 0j])).ok
    assert not solve(np.diag([0, 3e10 - 1e3j])).ok


@pytest.mark.medium
def test_a_cut_that_matters_is_flagged():
    b = qd.destroy(10)
    H, omegas = 2 * (b + b.dag()), [0.0]
    with pytest.warns(qd.AccuracyWarning, match="top of the 10 levels"):
        assert qd.steadystate(H, [b]).status == qd.Status.TRUNCATED
    assert qd.steadystate(H / 10, [b]).ok
    for drive, status in ((2.0, qd.Status.TRUNCATED), (0.1, qd.Status.OK)):
        H = cavity(drive, 0.1)
        spectrum = jax.jit(lambda H: qd.spectrum(H, omegas, [a], a))(H)
        g2 = jax.jit(lambda H: qd.correlation(H, None, DELAYS, [a], n, a, C=a.dag()))(H)
        assert spectrum.status == status and g2.status == status


def test_a_closed_qubit_has_no_unique_steady_state():
    with pytest.raises(qd.BadValueError, match=r"not unique.*`rho0`.*rotating frame"):
        qd.steadystate(X, [])


@pytest.mark.medium
def test_light_too_dim_for_the_precision_is_flagged(single):
    a = qd.destroy(5)
    steady = jax.jit(lambda drive: qd.steadystate(drive * (a + a.dag()), [a]))
    assert steady(0.0).ok and steady(1e-6).ok
    assert float(steady(1e-6).state[2, 2].real) == pytest.approx(8e-24, rel=1e-4, abs=0)
    for drive in (1e-8, 1e-10, 1e-20):
        with pytest.warns(qd.AccuracyWarning, match="too small to resolve.*double"):
            assert not steady(drive).check().ok


@pytest.mark.parametrize("solver", ["sesolve", "mesolve"])
@pytest.mark.parametrize("bright", [0.0, 0.8])
def test_derivatives_of_a_dim_modes_moments(solver, bright):
    """A linear mode stays coherent, with |β|² = (2 drive sin(Δt/2) / Δ)²."""
    b = qd.embed(a, 1, [3, LEVELS])
    other = qd.embed(qd.exact_cut(qd.number(3)), 0, [3, LEVELS])
    start = np.kron(qd.coherent(3, bright, exact_cut=True), qd.basis(LEVELS, 0))

    def log_moment(x):
        H = other + x[0] * (b.dag() @ b) + x[1] * (b + b.dag())
        found = getattr(qd, solver)(H, start, [0, 0.1], observables={"m": b.dag() ** 4 @ b**4})
        return jnp.log(found.expect["m"][-1].real)

    point = np.array([0.5, 1e-3])
    exact = [8 * (0.05 / np.tan(0.025) - 2), 8 / point[1]]
    for derivative in jax.grad, jax.jacfwd:
        assert_allclose(derivative(log_moment)(point), exact, rtol=1e-4)
    assert_allclose(jax.vmap(jax.grad(log_moment))(np.stack([point] * 16))[3], exact, rtol=1e-4)
