"""The hierarchy, against pure dephasing, a damped mode, Gibbs states and QuTiP."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quantumdyn as qd
from quantumdyn.bath_solvers.heom import heom_steadystate
from quantumdyn.baths import DrudeLorentz, Exponentials, Ohmic, Spectrum, Underdamped

X, Z = qd.sigmax(), qd.sigmaz()
UP, PLUS = np.eye(2)[0], np.ones(2) / np.sqrt(2)
H0, TIMES, BATH = 0.25 * Z + 0.5 * X, np.linspace(0, 8, 5), DrudeLorentz(0.05, 0.7, 0.6)
EXCITED = np.diag([0.0, 1.0])


def distance(a, b):
    return np.linalg.norm(np.asarray(a) - np.asarray(b), axis=(-2, -1)).max()


def assert_honest(result, exact):
    assert result.ok and distance(result.states, exact) <= result.error <= result.tol


def dephased(bath, times):
    """ρ from |+⟩ for A = |1⟩⟨1|, by the line-shape function ∫ S (1 − e^−iωt − iωt) / ω² dω/2π."""
    points, weights = np.polynomial.legendre.leggauss(24)
    edges = np.r_[np.geomspace(1e-24, 0.5, 80), 0.51:2:0.01, 2:500:0.5, np.geomspace(500, 1e9, 40)]
    half = np.diff(edges)[:, None] / 2
    omegas, weights = (edges[:-1, None] + half * (1 + points)).ravel(), (half * weights).ravel()
    emitted, absorbed, x = bath.spectrum(omegas), bath.spectrum(-omegas), np.outer(times, omegas)
    parts = (emitted + absorbed) * 2 * np.sin(x / 2) ** 2 + 1j * (emitted - absorbed) * (
        np.sin(x) - x
    )
    coherence = np.exp(-parts @ (weights / omegas**2) / (2 * np.pi))
    one = np.ones_like(coherence)
    return np.moveaxis([[one, coherence.conj()], [coherence, one]], -1, 0) / 2


@pytest.mark.parametrize(
    ("bath", "coherence"),
    [
        (DrudeLorentz(0.025, 0.05, 1 / 0.95), 0.0440737),
        (Underdamped(0.1, 0.05, 1, 1 / 0.95), 0.4769714),
    ],
)
def test_published_dephasing_with_no_compiling(bath, coherence, compilations):
    result = qd.heomsolve(0 * Z, PLUS, [0, 5], [(Z, bath)], tol=1e-6, observables={"x": X})
    assert not compilations
    assert result.ok and abs(abs(np.asarray(result.final)[0, 1]) - coherence) < 1e-6
    assert result.expect["x"].dtype == float


@pytest.mark.medium
@pytest.mark.parametrize(
    "bath",
    [
        DrudeLorentz(0.3, 0.3, 2),
        DrudeLorentz(0.1, 2, 0),
        DrudeLorentz(0.1, 0.4 * np.pi, 0.2),
        Underdamped(0.5, 0.05, 1, 0),
        Underdamped(0.3, 2, 1, 1),
        Ohmic(0.1, 30, 0.5),
        Ohmic(0.03, 2, 0.3, power=0.5),
        Ohmic(0.05, 2, 0, power=3),
    ],
    ids=repr,
)
def test_pure_dephasing_has_the_right_decay_and_phase(bath):
    exact = dephased(bath, TIMES)
    for tol in (1e-2, 3e-4):
        assert_honest(qd.heomsolve(0 * Z, PLUS, TIMES, [(EXCITED, bath)], tol=tol), exact)


@pytest.mark.medium
def test_a_table_with_corners_is_accurate_as_far_as_its_error_says():
    bath = Spectrum.table([-1, 0, 0.5, 2, 4], [0, 0.05, 0.2, 0.1, 0])
    arguments, exact = (0 * Z, PLUS, TIMES, [(EXCITED, bath)]), dephased(bath, TIMES)
    assert_honest(qd.heomsolve(*arguments, tol=1e-2), exact)
    with pytest.warns(qd.AccuracyWarning, match="out of reach"):
        result = qd.heomsolve(*arguments, tol=1e-7, max_auxiliaries=500)
    assert distance(result.states, exact) <= result.error


def with_a_damped_mode(H, A, jumps, rates, times, levels=14):
    """C(t) = g² exp(−(κ/2 + iω)t) is that of a damped mode, here g = 0.3, κ = 0.8 and ω = 1."""
    a, one = qd.destroy(levels), qd.eye(levels)
    whole = qd.tensor(H, one) + qd.tensor(qd.eye(2), a.dag() @ a) + 0.3 * qd.tensor(A, a + a.dag())
    jumps = [qd.tensor(qd.eye(2), a), *(qd.tensor(L, one) for L in jumps)]
    start = np.kron(UP, np.eye(levels)[0])
    states = qd.mesolve(whole, start, times, jumps, rates=[0.8, *rates]).states
    return np.einsum("tiaja->tij", np.asarray(states).reshape(-1, 2, levels, 2, levels))


MODE = Exponentials([0.09], [0.4 + 1j])


@pytest.mark.parametrize("saves", [2, 400])
def test_a_drive_a_modulated_coupling_and_jumps_beside_a_bath(saves):
    H = 0.5 * Z + qd.signals.Cosine(0.6, 1.1) * qd.sigmay()
    A, times = X + qd.signals.Gaussian(0.5, 4.0, 1.0) * Z, np.linspace(0, 10, saves)
    jumps, rates = [qd.destroy(2)], [qd.signals.Gaussian(0.2, 5.0, 2.0)]
    result = qd.heomsolve(H, UP, times, [(A, MODE)], jumps=jumps, rates=rates, tol=1e-6)
    assert_honest(result, with_a_damped_mode(H, A, jumps, rates, times))


@pytest.mark.slow
@pytest.mark.xla
def test_on_xla_with_too_many_times_to_save_the_stack():
    H, times = 0.5 * Z + qd.signals.Cosine(0.6, 1.1) * X, np.linspace(0, 4, 3000)
    result = qd.heomsolve(H, UP, times, [(X, MODE)], depth=6, tol=1e-3)
    assert result.stats["engine"] == "xla"
    with qd.engine("native"):
        assert_honest(result, with_a_damped_mode(H, X, [], [], times))


def test_two_baths_and_their_auxiliary_operators_are_those_of_qutip():
    qutip = pytest.importorskip("qutip")
    from qutip.solver.heom import BosonicBath, HEOMSolver

    terms = [([c, 0.01], [1.0, 4.0], [-0.02], [1.0]) for c in (0.08, 0.04)]
    environments = [qutip.ExponentialBosonicEnvironment(*own) for own in terms]
    H, operators = 0.5 * qutip.sigmaz() + 0.2 * qutip.sigmax(), [qutip.sigmax(), qutip.sigmaz()]
    rho0 = qutip.Qobj([[0.7, 0.4j], [0.1, 0.3]])
    options = {
        "progress_bar": "",
        "atol": 1e-11,
        "rtol": 1e-10,
        "store_ados": True,
        "nsteps": 10**5,
    }
    solver = HEOMSolver(H, list(zip(environments, operators, strict=True)), 8, options=options)
    theirs = solver.run(rho0, TIMES)
    couplings = [(operators[0], environments[0]), BosonicBath(operators[1], *terms[1])]
    ours = qd.heomsolve(H, rho0, TIMES, couplings, tol=1e-6, save_auxiliaries=True)
    assert distance(ours.states, [x.full() for x in theirs.states]) < 1e-6
    quanta, operators = np.asarray(ours.auxiliaries.quanta), np.asarray(ours.auxiliaries.operators)
    assert len(quanta) == ours.stats["auxiliaries"] + 1 and (quanta.sum(1) == 1).sum() == 4
    for place in np.flatnonzero(quanta.sum(1) <= 2):
        expected = theirs.ado_states[-1].extract(tuple(quanta[place].tolist())).full()
        assert distance(operators[-1, place], expected) < 1e-5 * max(abs(expected).max(), 0.1)


@pytest.mark.parametrize("frequency", [1, 60])
def test_many_saves_are_interpolated_only_where_that_is_accurate(frequency):
    times, bath = np.linspace(0, 8, 600), Exponentials([0.09], [0.4 + 1j * frequency])
    result = qd.heomsolve(0 * Z, PLUS, times, [(EXCITED, bath)], tol=1e-6)
    x = bath.rates[0] * times
    coherence = np.exp(-0.09 * (x + np.expm1(-x)) / bath.rates[0] ** 2) / 2
    assert result.ok and abs(np.asarray(result.states)[:, 1, 0] - coherence).max() <= result.error
    assert (result.stats["steps"] < 200) == (frequency == 1)


def test_a_large_stack_is_measured_in_place_of_saved():
    sites, times = [np.diag(x) for x in np.eye(4)], np.linspace(0, 2, 120)
    H = np.diag(np.ones(3), 1) + np.diag(np.ones(3), -1)
    arguments = H, np.eye(4)[0], times, [(A, Exponentials([0.1 - 0.05j], [1.0])) for A in sites]
    whole = qd.heomsolve(*arguments, depth=6, save_auxiliaries=True)
    read = qd.heomsolve(*arguments, depth=6, save_states=False, observables={"first": sites[0]})
    assert read.states is None and distance(read.final, whole.final) < 1e-5
    np.testing.assert_allclose(read.expect["first"], np.asarray(whole.states)[:, 0, 0], atol=1e-5)


def with_a_spectator(A):
    """On eight levels, whose stack is laid out operator by operator."""
    return qd.tensor(A, qd.eye(4))


@pytest.mark.parametrize("saves", [5, 120])
def test_a_spectator_changes_nothing(saves):
    drive, times = qd.signals.Cosine(0.3, 1.1) * qd.sigmay(), np.linspace(0, 4, saves)
    spectator, options = np.array([0.6, 0, 0.8j, 0]), {"depth": 8, "save_auxiliaries": saves == 5}
    alone = qd.heomsolve(H0 + drive, UP, times, [(X, MODE)], **options)
    arguments = with_a_spectator(H0 + drive), np.kron(UP, spectator), times
    both = qd.heomsolve(*arguments, [(with_a_spectator(X), MODE)], **options)
    rho = np.outer(spectator, spectator.conj())
    assert distance(both.states, np.kron(np.asarray(alone.states), rho)) < 1e-5
    if saves == 5:
        expected = np.kron(np.asarray(alone.auxiliaries.operators), rho)
        assert distance(both.auxiliaries.operators, expected) < 1e-5


def test_measures_know_the_factors_of_a_steady_state():
    alone = heom_steadystate(H0, [(Z, MODE)], depth=5)
    jumps = [qd.tensor(qd.eye(2), np.eye(4, k=1))]
    H = np.asarray(with_a_spectator(H0))
    both = heom_steadystate(H, [(with_a_spectator(Z), MODE)], jumps=jumps, depth=5)
    assert distance(qd.ptrace(both, 0), alone.state) < 1e-6


def test_white_noise_and_no_bath_are_lindblad_equations():
    exact = qd.mesolve(H0, UP, TIMES, [Z], rates=[0.1]).states
    for couplings, jumps in [([(Z, lambda omega: 0.1)], []), ([], [np.sqrt(0.1) * Z])]:
        result = qd.heomsolve(H0, UP, TIMES, couplings, jumps=jumps)
        assert result.ok and result.stats["auxiliaries"] == 0
        assert distance(result.states, exact) < 1e-5
    assert distance(qd.heomsolve(H0, UP, [1.0], [(Z, BATH)]).final, np.outer(UP, UP)) < 1e-14


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 2}, "`depth` = 2: raise that"),
        ({"exponents": 1}, r"`exponents` = \[1\]: raise that"),
        ({"max_auxiliaries": 5}, "out of reach"),
    ],
)
def test_a_short_hierarchy_is_flagged_with_its_cause(options, message, compilations):
    with pytest.warns(qd.AccuracyWarning, match=message):
        result = qd.heomsolve(H0, UP, TIMES, [(Z, BATH)], **options)
    assert not compilations
    exact = qd.heomsolve(H0, UP, TIMES, [(Z, BATH)], tol=1e-6).states
    assert not result.ok and result.tol < distance(result.states, exact) <= result.error


@pytest.mark.medium
def test_what_cannot_fit_or_converge_ends_at_once():
    sites = [(np.diag(x), DrudeLorentz(5, 0.1, 10)) for x in np.eye(7)]
    H = np.diag(np.ones(6), 1) + np.diag(np.ones(6), -1)
    with pytest.raises(qd.TooLargeError, match="depth 60"):
        qd.heomsolve(H, np.eye(7)[0], [0, 1], sites, depth=60)
    with pytest.warns(qd.AccuracyWarning, match="out of reach"):
        result = qd.heomsolve(H, np.eye(7)[0], [0, 0.3], sites, max_auxiliaries=3000)
    assert result.stats["auxiliaries"] < 1000


def test_a_run_that_fails_in_the_search_raises():
    H, times = X + qd.signals.Cosine(1.0, 50.0) * Z, np.linspace(0, 9, 400)
    with pytest.raises(qd.StepLimitError):
        qd.heomsolve(H, UP, times, [(Z, BATH)], max_steps=3)


def test_units_do_not_matter():
    expected = qd.heomsolve(H0, UP, TIMES, [(Z, BATH)]).states
    for energy, size in [(1e13, 1), (1e-9, 1e12)]:
        bath = DrudeLorentz(0.05 * energy / size**2, 0.7 * energy, 0.6 * energy)
        result = qd.heomsolve(energy * H0, UP, TIMES / energy, [(size * Z, bath)])
        assert result.ok and distance(result.states, expected) < 1e-6


def test_an_oscillator_that_a_bath_heats_to_its_top_is_flagged():
    a = qd.destroy(5)
    with pytest.warns(qd.AccuracyWarning, match="top of the 5 levels"):
        qd.heomsolve(qd.number(5), qd.basis(5, 0), [0, 5], [(a + a.dag(), lambda omega: 0.3)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"H": qd.destroy(2)}, "Hermitian"),
        ({"H": np.nan * Z}, "NaN|Hermitian"),
        ({"rho0": [np.nan, 0]}, "initial state"),
        ({"times": [1, 0]}, "sorted"),
        ({"depth": 0}, "`depth` must be an integer"),
        ({"exponents": [1, 2]}, "one for each of the 1 baths"),
        ({"tol": np.inf}, "positive and finite"),
        ({"save_auxiliaries": 1}, "True or False"),
        ({"couplings": [(Z, lambda omega: 1.0 * (omega > 0))]}, r"couplings\[0\]\[1\].*cutoff"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        qd.heomsolve(**{"H": H0, "rho0": UP, "times": TIMES, "couplings": [(Z, BATH)]} | changes)


POINT = np.array([0.25, 0.05, 0.7, 0.6])


def solved(p, times=TIMES, **options):
    couplings = [(Z, DrudeLorentz(p[1], p[2], p[3]))]
    return qd.heomsolve(p[0] * Z + 0.5 * X, UP, times, couplings, observables={"z": Z}, **options)


def polarisation(p, **options):
    return solved(p, **options).expect["z"][-1]


def differences(f, point, step=1e-3):
    shifts = step * np.eye(len(point))
    return np.array([float(f(point + h)) - float(f(point - h)) for h in shifts]) / (2 * step)


@pytest.mark.medium
def test_a_plain_gradient_searches_as_a_plain_call_does():
    many = {"times": np.linspace(0, 8, 400)}
    value, gradient = jax.value_and_grad(lambda p: polarisation(p, **many))(POINT)
    assert abs(value - polarisation(POINT, **many)) < 1e-6
    expected = differences(lambda p: polarisation(p, tol=1e-6), POINT)
    np.testing.assert_allclose(gradient, expected, 2e-3)


@pytest.mark.slow
def test_the_derivative_by_a_coupling_of_zero():
    point, step = POINT * [1, 0, 1, 1], np.array([0, 1e-5, 0, 0])
    expected = (polarisation(point + step, tol=1e-9) - polarisation(point, tol=1e-9)) / 1e-5
    assert abs(jax.grad(polarisation)(point)[1] / expected - 1) < 2e-3


@pytest.mark.slow
def test_the_derivative_by_an_exponent_of_no_strength():
    def population(strength, **options):
        bath = Exponentials(jnp.array([0.2, strength]), [0.5, 0.1 + 1.1j])
        return qd.heomsolve(H0, UP, TIMES, [(Z, bath)], **options).final[0, 0].real

    expected = (population(1e-5, tol=1e-8) - population(0.0, tol=1e-8)) / 1e-5
    assert abs(jax.jvp(population, (0.0,), (1.0,))[1] / expected - 1) < 2e-3


@pytest.mark.medium
def test_a_traced_batch_takes_defaults_and_judges_each_member():
    points = POINT * np.array([[1, 1, 1, 1], [1, 1, 1, 0.1], [1, -1, 1, 1]])
    results = jax.jit(jax.vmap(solved))(points)
    assert list(results.status) == [qd.Status.OK, qd.Status.INACCURATE, qd.Status.BAD_RATE]
    for i in range(2):
        exact = solved(points[i], tol=1e-5).states
        assert distance(results.states[i], exact) <= results.error[i]
    assert np.isnan(results.final[2]).all()
    with pytest.raises(qd.BadValueError, match="bath's parameter"):
        results.check()


def test_a_sweep_of_h_takes_its_depth_from_the_concrete_bath():
    strong = [(Z, DrudeLorentz(0.3, 0.3, 2))]

    def final(bias):
        return qd.heomsolve(bias * Z + 0.5 * X, UP, [0, 4], strong, tol=1e-3).final

    swept = qd.sweep(final, {"bias": np.array([0.0, 1.0])})
    assert swept.ok.all() and distance(swept.values[1], final(1.0)) < 1e-3


@pytest.mark.slow
def test_compiled_gradients_by_the_bath_and_h():
    gradient = jax.jit(jax.grad(polarisation))(POINT)
    expected = differences(lambda p: polarisation(p, tol=1e-6), POINT)
    np.testing.assert_allclose(gradient, expected, 1e-3)


@pytest.mark.slow
@pytest.mark.both_engines
def test_the_gradient_by_a_drive():
    def excited(amplitude):
        H = 0.5 * Z + qd.signals.Gaussian(amplitude, 2.0, 0.7) * X
        return qd.heomsolve(H, UP, [0, 4], [(X, MODE)], depth=5, tol=1e-3).final[1, 1].real

    gradient = jax.jit(jax.grad(excited))(0.6)
    with qd.engine("native"):
        assert abs(gradient - differences(lambda p: excited(p[0]), np.array([0.6]), 1e-2)[0]) < 1e-3


def test_single_precision(single):
    result = qd.heomsolve(0 * Z, PLUS, TIMES, [(EXCITED, BATH)])
    assert result.final.dtype == np.complex64 and result.tol == np.float32(1e-3)
    assert_honest(result, dephased(BATH, TIMES))


@pytest.mark.medium
def test_a_steady_state_is_the_limit_of_the_motion(compilations):
    steady = heom_steadystate(H0, [(Z, BATH)], tol=1e-5, save_auxiliaries=True)
    late = qd.heomsolve(H0, UP, [0, 300], [(Z, BATH)], tol=1e-5)
    assert not compilations
    assert steady.ok and distance(steady.state, late.final) < steady.error + late.error
    assert steady.auxiliaries.operators.shape[1:] == (2, 2)


def test_a_weak_bath_leaves_the_gibbs_state_and_a_mode_that_of_its_master_equation():
    weak = heom_steadystate(Z / 2, [(X, Ohmic(1e-6, 3, 0.5))], tol=1e-3)
    assert weak.ok and distance(weak.state, np.diag(1 + np.tanh([-1, 1])) / 2) < weak.error + 1e-5
    steady = heom_steadystate(H0, [(Z, MODE)], tol=1e-6)
    assert distance(steady.state, with_a_damped_mode(H0, Z, [], [], [0, 400])[-1]) < 1e-6


def test_a_steady_state_must_be_unique_and_constant():
    with pytest.raises(qd.BadValueError, match="not unique"):
        heom_steadystate(Z, [(Z, BATH)])
    with pytest.raises(ValueError, match="constant"):
        heom_steadystate(qd.signals.Cosine(1.0, 1.0) * Z, [(X, BATH)])


@pytest.mark.slow
def test_the_gradient_of_a_steady_state():
    def population(p):
        couplings = [(Z, DrudeLorentz(p[1], p[2], p[3]))]
        return heom_steadystate(p[0] * Z + 0.5 * X, couplings).state[0, 0].real

    gradient = jax.jit(jax.grad(population))(POINT)
    np.testing.assert_allclose(gradient, differences(population, POINT), atol=1e-4)


@pytest.mark.slow
def test_the_second_derivative_of_a_steady_state():
    def population(bias):
        H = bias * Z + 0.5 * X
        return heom_steadystate(H, [(Z, MODE)], depth=3, tol=0.1).state[0, 0].real

    expected = np.diff([float(population(0.25 + h)) for h in (-1e-3, 0, 1e-3)], 2) / 1e-6
    np.testing.assert_allclose(jax.jit(jax.hessian(population))(0.25), expected[0], 1e-3)


def test_the_first_tier_gives_the_energy_of_the_coupling():
    bath = DrudeLorentz(0.05, 0.7, 0.6)
    result = qd.heomsolve(0 * Z, UP, TIMES, [(Z, bath)], save_auxiliaries=True, tol=1e-6)
    saved = result.auxiliaries
    operators, quanta, (expansion,) = saved.operators, saved.quanta, saved.expansions
    first = np.asarray(operators)[:, np.asarray(quanta).sum(1) == 1].sum(1)
    energy = first[:, 0, 0] - first[:, 1, 1] + 2 * expansion.remainder.imag
    # The bath relaxes around the fixed level, and gives up twice the reorganisation energy.
    np.testing.assert_allclose(energy[1:], 2 * 0.05 * np.expm1(-0.7 * TIMES[1:]), atol=1e-6)


@pytest.mark.medium
def test_a_fit_has_no_negative_white_noise_that_would_make_the_hierarchy_diverge():
    # For this strong bath the best remainder is positive beside five exponents, and not beside six.
    def solve(exponents):
        times, couplings = np.linspace(0, 470, 11), [(Z, Ohmic(3.25, 1.0, 0.5))]
        with pytest.warns(qd.AccuracyWarning):
            return qd.heomsolve(0.1 * X, UP, times, couplings, depth=5, exponents=exponents)

    five, six = solve(5), solve(6)
    assert distance(six.states, five.states) < 0.01 and six.error < 1


@pytest.mark.slow
def test_a_strong_ohmic_bath_moves_a_spin_as_in_qutip_with_its_own_fit_at_the_same_depth():
    qutip = pytest.importorskip("qutip")
    from qutip.solver.heom import HEOMSolver

    times, environment = np.linspace(0, 470, 11), qutip.OhmicEnvironment(0.5, 3.25, 1.0, 1)
    fit, _ = environment.approximate("sd", np.linspace(0, 25, 500), Nmax=3, Nk=1, target_rmse=None)
    options = {"progress_bar": False, "nsteps": 10**6}
    solver = HEOMSolver(0.1 * qutip.sigmax(), (fit, qutip.sigmaz()), 5, options=options)
    expected = [state.full() for state in solver.run(qutip.fock_dm(2, 0), times).states]

    couplings = [(Z, Ohmic(3.25, 1.0, 0.5))]
    with pytest.warns(qd.AccuracyWarning):
        result = qd.heomsolve(0.1 * X, UP, times, couplings, depth=5, exponents=6)
    assert distance(result.states, expected) < 0.01
