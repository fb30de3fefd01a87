"""Stiff master equations, which the native engine hands to its implicit methods."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import lindbladian, lowering
from scipy.integrate import quad
from scipy.linalg import expm, expm_frechet

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.engines.implicit import blocks, krylov, radau, session

pytestmark = pytest.mark.optimised
DOWN = lowering(2)


@pytest.fixture
def used():
    """The names of the implicit methods that have run."""
    names = set()

    def noting(cls, method):
        own = getattr(cls, method)
        return mock.patch.object(cls, method, lambda *x: names.add(cls.__name__) or own(*x))

    with (
        noting(krylov.ShiftInvert, "step"),
        noting(radau.Radau, "step"),
        noting(blocks.Blocks, "advance"),
    ):
        yield names


def coherent(n, alpha):
    return np.cumprod([np.exp(-(abs(alpha) ** 2) / 2), *(alpha / np.sqrt(np.arange(1, n)))])


def cat(n, drive=0.1, size=4.0, fast=1.0):
    a = qd.destroy(n)
    return drive * (a + a.dag()), [a @ a - size, 0.1 * a], [fast, 1.0]


def dense(H, jumps, rates):
    return lindbladian(
        np.asarray(H), [r**0.5 * np.asarray(L) for r, L in zip(rates, jumps, strict=True)]
    )


def stacked(rho):
    return np.asarray(rho).T.ravel()


@pytest.fixture(scope="module")
def cat_of_24():
    """Its levels above 24 hold less than the tests can see, so it stands for any larger cut."""
    step, states = expm(5 * dense(*cat(24, size=1.5))), [np.eye(24**2)[0]]
    for _ in range(20):
        states.append(step @ states[-1])
    return np.array(states).reshape(-1, 24, 24).swapaxes(1, 2)


@pytest.mark.medium
@pytest.mark.parametrize("n", [32, 64])
def test_a_cat_from_the_vacuum(n, cat_of_24, used):
    H, jumps, _ = cat(n, size=1.5)
    seen = {"n": qd.number(n), "x": qd.position(n)}
    found = qd.mesolve(H, qd.basis(n, 0), np.linspace(0, 100, 21), jumps, observables=seen)
    errors = np.linalg.norm(found.states[:, :24, :24] - cat_of_24, axis=(1, 2))
    assert used == {"ShiftInvert"} and errors.max() <= found.error + 1e-11 <= 1e-8


def test_the_steps_do_not_grow_with_rate_times_time():
    H, jumps, _ = cat(48, drive=0.0)
    plus = coherent(48, 2.0)
    flip = qd.decay_modes(H, jumps, 2).rates[1]
    found = qd.mesolve(H, plus, [0, 200, 1e7], jumps, observables={"a": qd.destroy(48)}, tol=1e-4)
    assert found.stats["steps"] < 50
    assert_allclose(found.expect["a"][2] / found.expect["a"][1], np.exp(-1e7 * flip), atol=1e-5)


@pytest.mark.medium
def test_fast_phases_in_small_blocks(used):
    n, t, a = 64, 3.0, lowering(64)
    H = np.linalg.matrix_power(a.T, 3) @ np.linalg.matrix_power(a, 3)
    found = qd.mesolve(H, coherent(n, 1.0), [0, t], [0.1 * a])
    small, start = slice(22), np.outer(*[coherent(22, 1.0)] * 2)
    exact = expm(t * lindbladian(H[small, small], [0.1 * a[small, small]])) @ stacked(start)
    assert used == {"Blocks"}
    assert np.linalg.norm(stacked(found.final[small, small]) - exact) <= found.error + 1e-10 < 1e-8


def test_a_fast_oscillation_is_not_damped_away():
    """Beside a stiff decay, a faint coherence turns a hundred times."""
    dims = [2, 20]
    q, a = qd.embed(DOWN, 0, dims), qd.embed(qd.destroy(20), 1, dims)
    start = np.kron([1, 1e-4], coherent(20, 1.0))
    H = 3 * q.dag() @ q + 1e3 * (a + a.dag()) + 0.3 * qd.plus_hc(q)
    found = qd.mesolve(H, start, [0, 200], [a], rates=[2e3])
    qubit = expm(-200j * np.array([[0, 0.3], [0.3, 3]])) @ [1, 1e-4]
    exact = np.kron(qubit, coherent(20, -1j))
    assert np.linalg.norm(found.final - np.outer(exact, exact.conj())) <= found.error + 1e-8 < 3e-8


def ring_up(drive, kappa, t):
    """The amplitude of a damped cavity under the drive exp(-(t - 5)²/2)."""

    def integrand(u):
        return np.exp(-u - (t - 2 * u / kappa - 5) ** 2 / 2)

    return -2j * drive / kappa * quad(integrand, 0, 60, epsabs=0, epsrel=1e-13)[0]


@pytest.mark.parametrize("kappa", [1e5, 1e7])
def test_a_smooth_drive(kappa, used):
    a = qd.destroy(20)
    H = s.Gaussian(kappa / 2, 5.0, 1.0) * (a + a.dag())
    found = qd.mesolve(H, coherent(20, 0.3), [4, 4.5, 5.5], [a], rates=[kappa], tol=1e-6)
    exact = coherent(20, ring_up(kappa / 2, kappa, 5.5))
    assert "Radau" in used and found.stats["steps"] < 400
    assert np.linalg.norm(found.final - np.outer(exact, exact.conj())) <= found.error


def test_a_smooth_rate(used):
    """A strong measurement slows a qubit's flopping: z decays at 2Ω²/Γ(t), up to O(Ω²/Γ²)."""
    rate, rabi = 1e8 * (2 + s.Cosine(1.0, 1.0)), 1e4
    found = qd.mesolve(
        rabi * qd.sigmax() / 2, [1, 0], [0, np.pi], [qd.sigmaz()], rates=[rate], tol=1e-5
    )
    exact = np.exp(-(rabi**2) / 2e8 * np.pi / 3**0.5)
    assert used == {"Radau"} and abs(qd.expect(qd.sigmaz(), found.final) - exact) <= 2 * found.error


@pytest.mark.medium
def test_faint_moments_keep_their_digits(used):
    a, times = qd.destroy(36), np.array([0, 300.0, 3e3])
    pairs = {"pairs": a.dag() @ a.dag() @ a @ a}
    found = qd.mesolve(
        1e-8 * (a + a.dag()),
        coherent(36, 0.5),
        times,
        [a, a @ a],
        rates=[0.1, 1e3],
        observables=pairs,
    )
    # Two photons leave at 2e3 + 0.2, and so their amplitude follows that of one.
    one = 1e-8 / 0.05
    assert "Radau" in used
    assert_allclose(
        found.expect["pairs"][-1], 2 * (2**0.5 * 1e-8 * one / (1e3 + 0.1)) ** 2, rtol=1e-6
    )


def test_a_cut_that_fills_between_the_saves_is_flagged():
    a = qd.destroy(40)
    drive = s.Piecewise([0, 1e3], [30.0]) * (a + a.dag())
    with pytest.warns(qd.AccuracyWarning, match="top of the 40 levels"):
        qd.mesolve(drive, qd.basis(40, 0), [0, 1e5], [a, 0.1 * a @ a], tol=1e-6)


def test_gain_and_a_general_superoperator(used):
    """Counting photons with a field s gives the generating function exp(κ|α|²t(eˢ - 1))."""
    a, kappa, field, t = qd.destroy(30), 1e4, 1e-6, 100.0
    L = qd.liouvillian(kappa / 2 * (a + a.dag()), [a], rates=[kappa])
    L += kappa * np.expm1(field) * qd.sprepost(a, a.dag())
    found = qd.mesolve(L, coherent(30, -1j), np.linspace(0, t, 4), tol=1e-6)
    exact = np.exp(kappa * t * np.expm1(field))
    assert "ShiftInvert" in used and abs(np.trace(found.final) - exact) <= found.error * exact


@pytest.mark.medium
def test_each_member_of_a_batch_chooses_for_itself(used):
    def photons(fast):
        H, jumps, rates = cat(34, size=1.5, fast=fast)
        return qd.mesolve(H, coherent(34, 1.0), [0, 5], jumps, rates=rates)

    found = jax.vmap(photons)(np.array([1e-2, 1e3]))
    assert used == {"ShiftInvert"} and found.ok.all()
    for fast, state, error in zip([1e-2, 1e3], found.final, found.error, strict=True):
        exact = expm(5 * dense(*cat(22, size=1.5, fast=fast))) @ stacked(
            np.outer(*[coherent(22, 1.0)] * 2)
        )
        assert np.linalg.norm(stacked(state[:22, :22]) - exact) <= error + 1e-7


@pytest.mark.medium
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.grad])
def test_derivatives_under_a_constant_generator(derivative, used):
    """By a drive of zero, which breaks a symmetry; by the stiff term; and by the time."""

    def loss(x):
        H, jumps, rates = cat(34, drive=x[0], size=x[1], fast=x[2])
        A = {"A": qd.number(34) + qd.momentum(34)}
        return (
            qd.mesolve(
                H, qd.basis(34, 0), jnp.array([0, 10, x[3]]), jumps, rates=rates, observables=A
            )
            .expect["A"]
            .sum()
        )

    point, n = np.array([0.0, 1.0, 3.0, 40.0]), 18
    generator, reader = (
        dense(*cat(n, *point[:3])),
        np.asarray(qd.number(n) + qd.momentum(n)).ravel(),
    )
    exact = []
    for nudge in np.eye(3) / 2:
        change = dense(*cat(n, *(point[:3] + nudge))) - dense(*cat(n, *(point[:3] - nudge)))
        exact.append(
            sum(reader @ expm_frechet(t * generator, t * change)[1][:, 0] for t in (10, 40))
        )
    exact.append(reader @ generator @ expm(40 * generator)[:, 0])
    assert_allclose(derivative(loss)(point), np.real(exact), atol=1e-7)
    assert "ShiftInvert" in used


@pytest.mark.medium
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.grad])
def test_derivatives_under_a_smooth_drive(derivative, used):
    a, kappa = qd.destroy(17), 1e5

    def field(x):
        H = s.Gaussian(x[0] * kappa, x[1], 1.0) * (a + a.dag())
        rho = qd.mesolve(H, coherent(17, 0.3), [4, 5.5], [a], rates=[x[2] * kappa], tol=1e-7).final
        return qd.expect(a, rho).imag

    def exact(x):
        return ring_up(x[0] * kappa, x[2] * kappa, 10.5 - x[1]).imag

    point = np.array([0.3, 5.0, 1.0])
    slopes = [(exact(point + h) - exact(point - h)) / 2e-5 for h in 1e-5 * np.eye(3)]
    assert_allclose(derivative(field)(point), slopes, atol=1e-7)
    assert "Radau" in used


@pytest.mark.medium
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.grad])
def test_derivatives_in_small_blocks(derivative, used):
    """A Kerr oscillator's ⟨a⟩ has a closed form, with loss too."""
    a = qd.destroy(36)

    def field(x):
        rho = qd.mesolve(
            x[0] * a.dag() ** 2 @ a**2, coherent(36, 1.0), [0, 5], [a], rates=[x[1]]
        ).final
        return qd.expect(a, rho).real

    def exact(x):
        z = x[1] + 2j * x[0]
        return jnp.exp(-5 * x[1] / 2 + 2j * x[0] / z * jnp.expm1(-5 * z)).real

    point = np.array([20.0, 0.1])
    assert_allclose(derivative(field)(point), jax.grad(exact)(point), atol=1e-7)
    assert "Blocks" in used


def test_an_exception_in_a_step_reaches_the_caller():
    H, jumps, _ = cat(40)
    with (
        mock.patch.object(session.Session, "step", side_effect=KeyError("lost")),
        pytest.raises(ValueError, match="implicit step failed with KeyError"),
    ):
        qd.mesolve(H, qd.basis(40, 0), [0, 1e3], jumps)


@pytest.mark.medium
@pytest.mark.parametrize(
    "dephasing", [s.Piecewise([0, 1e4], [1e3]), s.Linear([0, 9e3, 1e4], [1e3, 1e3, 0])]
)
def test_a_frozen_qubit_moves_again_when_the_dephasing_ends(dephasing, used):
    """Two-photon loss leaves two levels, and the drive then turns them freely."""
    a, drive, omega = qd.destroy(24), 1e-5, 5e-6
    H, start = s.Cosine(drive, omega) * (a + a.dag()), np.diag([1.0, *np.zeros(23)])
    times, jumps = np.linspace(0, 2e4, 21), [a @ a, qd.number(24)]
    result = qd.mesolve(H, start, times, jumps, rates=[1.0, dephasing], tol=1e-3)
    angle = 2 * drive * (np.sin(omega * 2e4) - np.sin(omega * 1e4)) / omega
    assert abs(result.final[0, 1].imag - np.sin(angle) / 2) < 1e-4
    assert "Radau" in used


@pytest.mark.parametrize("thermal", [1e-6, 1e-10])
def test_what_is_left_of_a_bright_cavity_is_thermal(thermal):
    a = qd.destroy(40)
    seen = {"n": a.dag() @ a, "pairs": a.dag() ** 2 @ a**2}
    options = {"rates": [1 + thermal, thermal], "observables": seen}
    found = qd.mesolve(0 * a, coherent(40, 1.5), [0, 1000], [a, a.dag()], **options).expect
    assert_allclose([found["n"][-1], found["pairs"][-1]], [thermal, 2 * thermal**2], rtol=1e-9)


def test_a_state_that_decays_to_nothing():
    a = qd.destroy(40)
    H, times = -0.5j * qd.number(40) - 0.1j * qd.eye(40), np.linspace(0, 4000, 41)
    result = qd.mesolve(H, coherent(40, 1.0), times, [a @ a])
    assert result.ok and abs(result.final).max() < 1e-50


@pytest.mark.slow
def test_an_adjoint_that_decays_to_nothing():
    a, omega = qd.destroy(24), 5e-6

    def turned(drive):
        H, start = s.Cosine(drive, omega) * (a + a.dag()), np.diag([0.7, 0.3, *np.zeros(22)])
        options = {"rates": [1.0, s.Piecewise([0, 1e4], [1e3])], "tol": 1e-4}
        times = np.linspace(0, 2e4, 21)
        return qd.mesolve(H, start, times, [a @ a, qd.number(24)], **options).final[0, 1].imag

    area = (np.sin(omega * 2e4) - np.sin(omega * 1e4)) / omega
    assert np.isclose(jax.grad(turned)(0.0), 0.4 * area, rtol=1e-5)


@pytest.mark.slow
def test_a_nearly_empty_buffer_keeps_long_steps_and_its_digits():
    a, b = (qd.embed(qd.destroy(n), i, (16, 5)) for i, n in enumerate((16, 5)))
    H, jumps = qd.plus_hc((a @ a - 2) @ b.dag()), [8**0.5 * b, 0.03 * a]
    start, seen = np.kron(coherent(16, 2**0.5), np.eye(5)[0]), {"buffer": b.dag() @ b}
    result = qd.mesolve(H, start, [0, 1e5], jumps, observables=seen, tol=1e-6)
    steady = qd.expect(seen["buffer"], qd.steadystate(H, jumps).state)
    assert np.isclose(result.expect["buffer"][-1], steady, rtol=1e-6, atol=0)
    assert steady < 1e-6 and result.stats["steps"] < 20_000


@pytest.mark.slow
def test_series_bridge_the_ringing_in_a_gradient():
    a, qubit = (qd.embed(qd.destroy(n), i, (20, 2)) for i, n in enumerate((20, 2)))
    bare = 30 * a.dag() @ a + qd.plus_hc(0.3 * a.dag() @ qubit + 0.1 * a)
    start, seen = np.kron(coherent(20, 1.0), [0.6, 0.8]), {"up": qubit.dag() @ qubit}

    def excited(drive):
        H, jumps = bare + drive * qd.plus_hc(qubit), [2 * a, 0.01 * qubit]
        return qd.mesolve(H, start, [0, 1e4], jumps, observables=seen, tol=1e-7).expect["up"][-1]

    slope = (excited(1e-3 + 1e-6) - excited(1e-3 - 1e-6)) / 2e-6
    assert np.isclose(jax.grad(excited)(1e-3), slope, rtol=1e-4)
