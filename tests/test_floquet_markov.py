import jax
import numpy as np
import pytest
import qutip
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn.bath_solvers.sidebands import modes_of
from quantumdyn.signals import Cosine, Phasor, Piecewise

X, Z, ONE = qd.sigmax(), qd.sigmaz(), qd.eye(2)
BATH = qd.baths.DrudeLorentz(0.01, 5.0, 0.3)
COLD = qd.baths.Spectrum(lambda omega: 0.01 * (omega > 0))
PERIOD, TIMES, UP = 2 * np.pi, np.linspace(1, 41, 6), np.array([1.0, 0])
MIXED = np.array([[0.6, 0.2], [0.2, 0.4]])
CIRCULAR = 0.65 * Z + qd.plus_hc(Phasor(0.2, -1.0) * qd.sigmap())


def hermitian(seed, n=3):
    a = np.random.default_rng(seed).normal(size=(n, n, 2)) @ [1, 1j]
    return (a + a.conj().T) / 4


def distance(a, b):
    return np.linalg.norm(np.asarray(a) - np.asarray(b), axis=(-2, -1)).max()


def test_a_circular_drive_settles_where_the_dressed_states_say():
    given = {"period": PERIOD, "observables": {"Z": Z}}
    steady = qd.fmmesolve(CIRCULAR, None, TIMES, [(X, COLD)], **given)
    assert steady.ok and np.abs(steady.expect["Z"] + 9 / 17).max() < 1e-10
    late = qd.fmmesolve(CIRCULAR, UP, np.append(0, TIMES + 2000 * PERIOD), [(X, COLD)], **given)
    assert late.ok and distance(late.states[1:], steady.states) < 1e-8


def test_the_whole_equation_under_a_circular_drive():
    # In the frame of the drive H is constant, and σ∓ see the spectrum shifted by ±Ω.
    E, U = np.linalg.eigh(np.asarray(0.15 * Z + 0.2 * X))
    down, up = (
        U
        @ (U.conj().T @ np.asarray(a) @ U * BATH.spectrum(E - E[:, None] + shift) / 2)
        @ U.conj().T
        for a, shift in ((qd.sigmam(), 1), (qd.sigmap(), -1))
    )
    in_the_frame = Phasor(1.0, -1.0) * down + Phasor(1.0, 1.0) * up
    turn = Phasor(1.0, -0.5) * np.diag([1, 0]) + Phasor(1.0, 0.5) * np.diag([0, 1])
    Lambda = turn @ in_the_frame @ turn.dag()
    L = qd.liouvillian(CIRCULAR) + qd.sprepost(Lambda, X) + qd.sprepost(X, Lambda.dag())
    L = L - qd.spre(X @ Lambda) - qd.spost(Lambda.dag() @ X)

    given = {"period": PERIOD, "secular": False}
    result = qd.fmmesolve(CIRCULAR, MIXED, TIMES, [(X, BATH)], **given)
    assert result.ok and distance(result.states, qd.mesolve(L, MIXED, TIMES).states) < 1e-8
    steady = qd.fmmesolve(CIRCULAR, None, TIMES, [(X, BATH)], **given)
    late = qd.mesolve(L, MIXED, np.append(0, TIMES + 1000 * PERIOD))
    assert steady.ok and distance(steady.states, late.states[1:]) < 1e-8


def test_the_rates_between_modes_agree_with_qutip():
    H, A, V = (qutip.Qobj(hermitian(seed)) for seed in range(3))
    times, tight = np.linspace(0, 30, 4), {"atol": 1e-13, "rtol": 1e-12}
    H_of_t = qutip.QobjEvo([H, [V, lambda t: 0.8 * np.cos(t)]])
    basis = qutip.FloquetBasis(H_of_t, PERIOD, options=tight)
    # QuTiP takes J(ω) = S(ω) / 2π at T = 0. Its coherences decay otherwise, so start in a mode.
    bath, start = qd.baths.Ohmic(0.005, 10.0, 0.0), basis.mode(0)[1]
    pairs = [(A, lambda w: bath.spectrum(w) / (2 * np.pi))]
    theirs = qutip.FMESolver(basis, pairs, kmax=16, nT=64, options=tight).run(start, times)
    driven = qd.asoperator(H) + Cosine(0.8, 1.0) * qd.asoperator(V)
    ours = qd.fmmesolve(driven, start, times, [(A, bath)], period=PERIOD)
    assert ours.ok and distance(ours.states, [state.full() for state in theirs.states]) < 1e-8


def test_the_secular_equation_is_the_limit_of_a_weak_coupling():
    H, rho0 = hermitian(0) + Cosine(0.8, 1.0) * hermitian(2), np.full((3, 3), 1 / 6) + np.eye(3) / 6
    for coupling in (1e-3, 1e-4):
        arguments = (
            H,
            rho0,
            [0, 0.3 / coupling],
            [(hermitian(1), qd.baths.Ohmic(coupling, 10, 0.5))],
        )
        secular, whole = (qd.fmmesolve(*arguments, period=PERIOD, secular=x) for x in (True, False))
        apart = distance(secular.final, whole.final)
        assert apart < secular.stats["secular_error"] < 100 * coupling


@pytest.mark.parametrize("secular", [True, False])
@pytest.mark.parametrize("levels", [[0, 0.7, 0.7], [0, 1, 2], [0, 0.5, 35.5], [0, 0.25, 19 * 33]])
def test_with_no_drive_it_is_brmesolve_however_the_quasienergies_fold(levels, secular):
    U = np.linalg.eigh(hermitian(0))[1]
    H, rho0 = U * levels @ U.conj().T, np.full((3, 3), 1 / 6) + np.eye(3) / 6
    couplings, times = [(hermitian(1), COLD), (hermitian(2), BATH)], [0.5, 4, 9]
    expected = qd.brmesolve(H, rho0, times, couplings, secular=secular)
    result = qd.fmmesolve(H, rho0, times, couplings, period=PERIOD, secular=secular)
    assert result.ok and distance(result.states, expected.states) < 1e-8


def test_it_meets_the_hierarchy_where_the_instantaneous_eigenbasis_fails():
    # The drive is fast and strong, and the spectrum differs much between its sidebands.
    H, times = 0.5 * Z + Cosine(2.4, 4.0) * Z, np.linspace(0, 200, 4)
    couplings = [(X, qd.baths.DrudeLorentz(0.002, 1.0, 1.0))]
    exact = qd.heomsolve(H, UP, times, couplings, tol=1e-3).states
    assert distance(qd.fmmesolve(H, UP, times, couplings, period=np.pi / 2).states, exact) < 5e-3
    assert distance(qd.brmesolve(H, UP, times, couplings, tol=1e-3).states, exact) > 0.1


def both(A):
    return qd.tensor(A, ONE) + qd.tensor(ONE, A)


def test_a_singlet_stays_dark_though_its_quasienergy_is_degenerate():
    singlet = np.array([0, 1, -1, 0]) / 2**0.5
    H, start = both(0.6 * Z + Cosine(0.7, 1.0) * X), np.array([0, 1.0, 0, 0])
    result = qd.fmmesolve(H, start, TIMES * 10, [(both(X), COLD)], period=PERIOD)
    assert result.ok and np.abs(singlet @ np.asarray(result.states) @ singlet - 0.5).max() < 1e-8
    with pytest.raises(qd.BadValueError, match=r"not unique.*given `rho0`"):
        qd.fmmesolve(H, None, [0], [(both(X), COLD)], period=PERIOD)


def test_nearly_equal_frequencies_are_flagged_unless_all_terms_are_kept():
    H = both(0.6 * Z + Cosine(0.7, 1.0) * X) + 1e-4 * qd.tensor(Z, ONE)
    arguments = H, np.diag([0.1, 0.7, 0.1, 0.1]), TIMES * 10, [(both(X), COLD)]
    with pytest.warns(qd.AccuracyWarning, match="secular=False"):
        secular = qd.fmmesolve(*arguments, period=PERIOD)
    whole = qd.fmmesolve(*arguments, period=PERIOD, secular=False)
    assert (
        whole.ok
        and 0.1 < distance(secular.states, whole.states) < 3 * secular.stats["secular_error"]
    )


def test_a_square_wave_gets_the_sidebands_that_it_needs():
    wave = Piecewise([0, np.pi, PERIOD], [0.3, -0.3])
    arguments = 0.4 * Z + wave * X, MIXED, TIMES, [(Z, BATH)]
    best = qd.fmmesolve(*arguments, period=PERIOD)
    rough = qd.fmmesolve(*arguments, period=PERIOD, tol=1e-4)
    assert best.ok and rough.ok and best.stats["sidebands"] > rough.stats["sidebands"]
    assert distance(rough.states, best.states) < rough.error
    with pytest.warns(qd.AccuracyWarning, match="more `sidebands`"):
        few = qd.fmmesolve(*arguments, period=PERIOD, sidebands=4)
    assert 1e-6 < distance(few.states, best.states) < few.error

    # With no coupling it is the unitary motion, in which the wave repeats.
    step = expm(-1j * np.pi * np.asarray(0.4 * Z - 0.3 * X)) @ expm(
        -1j * np.pi * np.asarray(0.4 * Z + 0.3 * X)
    )
    free = qd.fmmesolve(arguments[0], MIXED, [0, 2 * PERIOD], [(0 * Z, BATH)], period=PERIOD)
    assert distance(free.final, step @ step @ MIXED @ (step @ step).conj().T) < 1e-8


@pytest.mark.parametrize("gap", [60.4, 19 * 33 + 0.4])
def test_a_far_sideband_is_found_or_flagged_though_the_near_ones_have_no_rate(gap):
    band = [(X, lambda omega: 0.01 * (abs(omega - gap) < 1))]
    arguments = gap * Z / 2, UP, [0, 50], band
    result = qd.fmmesolve(*arguments, period=PERIOD)
    assert result.ok and abs(result.final[0, 0] - np.exp(-0.5)) < 1e-8
    with pytest.warns(qd.AccuracyWarning, match="more `sidebands`"):
        few = qd.fmmesolve(*arguments, period=PERIOD, sidebands=16)
    assert distance(few.final, result.final) < few.error


@pytest.mark.parametrize(
    ("rho0", "secular"), [(qd.basis(6, 0), True), (qd.basis(6, 0), False), (None, True)]
)
def test_an_oscillator_that_is_driven_to_its_top_is_flagged(rho0, secular):
    a = qd.destroy(6)
    H = 1.27 * a.dag() @ a + Cosine(0.8, 1.0) * (a + a.dag())
    with pytest.warns(qd.AccuracyWarning, match="top of the 6 levels"):
        result = qd.fmmesolve(
            H, rho0, [0, 30], [(a + a.dag(), BATH)], period=PERIOD, secular=secular
        )
    assert result.status == qd.Status.TRUNCATED


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"period": 5.0}, "does not repeat"),
        ({"period": -1.0}, "`period`"),
        ({"times": [1, 0]}, "sorted"),
        ({"secular": 0.1}, "True or False"),
        ({"sidebands": 0}, "`sidebands`"),
        ({"couplings": []}, "empty"),
        ({"couplings": [(Cosine(1.0, 1.0) * X, BATH)]}, "must be constant"),
        ({"couplings": [(Z, qd.baths.Ohmic(0.1, 1.0, 1.0, power=0.5))]}, "sub-Ohmic"),
    ],
)
def test_bad_input_is_named(changes, message):
    given = {"H": CIRCULAR, "rho0": UP, "times": [0, 1], "couplings": [(X, BATH)], "period": PERIOD}
    with pytest.raises(ValueError, match=message):
        qd.fmmesolve(**given | changes)


@pytest.mark.parametrize("rho0", [MIXED, None])
@pytest.mark.parametrize("secular", [True, False])
def test_a_plain_call_compiles_nothing_in_either_precision(rho0, secular, compilations):
    def solve():
        couplings = [(X, qd.baths.DrudeLorentz(0.03, 5.0, 0.3))]
        return qd.fmmesolve(
            CIRCULAR, rho0, TIMES, couplings, period=PERIOD, secular=secular, observables={"Z": Z}
        )

    expected = np.asarray(solve().states)
    with qd.precision("single"):
        result = solve()
        assert not compilations
        assert (
            result.states.dtype == np.complex64 and distance(result.states, expected) < result.error
        )


def slopes(f, x, h=1e-3):
    steps = np.eye(len(x)) * h
    return [(8 * (f(x + d) - f(x - d)) - f(x + 2 * d) + f(x - 2 * d)) / (12 * h) for d in steps]


def test_a_second_derivative_is_nan_at_degenerate_quasienergies():
    def overlap(x, gap):
        U = np.diag(np.exp(-1j * np.array([0, 1, 1]))) + np.diag([0, 0, 1j]) * gap
        modes = modes_of(U + 1j * x * np.ones((3, 3)), np.ones(()), np.zeros(()))
        return modes.basis.outside(modes.basis.hamiltonian).sum().real

    curvature = jax.jit(jax.jacfwd(jax.jacfwd(overlap)))
    assert np.isnan(curvature(0.0, 0.0)) and np.isfinite(curvature(0.0, 0.1))


@pytest.mark.medium
def test_gradients_hold_even_at_degenerate_quasienergies():
    H, A, V = np.diag([0, 0.7, 1.7]), hermitian(1), qd.asoperator(hermitian(2))
    start, times = np.ones(3) / 3**0.5, [0, 8.0]

    def loss(x):
        shift, amplitude, omega, temperature = x
        couplings = [(A, qd.baths.DrudeLorentz(0.01, 5.0, temperature))]
        driven = H + shift * V + Cosine(amplitude, omega) * V
        final = qd.fmmesolve(driven, start, times, couplings, period=PERIOD / omega).final
        return (final * A).sum().real

    gradient = jax.grad(loss)
    x = np.array([0.1, 0.5, 1.0, 0.3])
    assert np.abs(gradient(x) - np.array(slopes(lambda x: float(loss(x)), x))).max() < 1e-7

    def undriven(x):
        final = qd.brmesolve(H + x[0] * V, start, times, [(A, BATH)], secular=0.1).final
        return float((final * A).sum().real)

    assert abs(gradient(np.array([0, 0, 1, 0.3]))[0] - slopes(undriven, np.zeros(1))[0]) < 1e-7


@pytest.mark.slow
def test_a_sweep_sees_the_status_of_the_whole_and_the_engines_agree():
    def final(amplitude):
        H = 0.4 * Z + Cosine(amplitude, 1.0) * X
        return qd.fmmesolve(H, UP, TIMES, [(Z, COLD)], period=PERIOD).final

    swept = qd.sweep(final, {"amplitude": [0.5, 40.0]})
    assert swept.status.tolist() == [qd.Status.OK, qd.Status.INACCURATE]
    with qd.engine("xla"):
        assert distance(swept.values[0], final(0.5)) < 1e-8
