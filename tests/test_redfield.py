import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn.bath_solvers.eigenbasis import eigenbasis, weighted
from quantumdyn.bath_solvers.signal_ranges import signal_range
from quantumdyn.signals import (
    DRAG,
    Chirp,
    Cosine,
    Cubic,
    FlatTop,
    Function,
    Gaussian,
    Linear,
    Phasor,
    Piecewise,
    Sech,
)

X, Z = qd.sigmax(), qd.sigmaz()
BATH = qd.baths.DrudeLorentz(0.02, 5.0, 0.3)
TIMES, UP = np.linspace(0, 10, 5), np.array([1.0, 0])
# A start of full rank stays positive under Redfield's equation.
MIXED = 0.5 * np.full((3, 3), 1 / 3) + 0.5 * np.eye(3) / 3
DEGENERATE = np.diag([0.0, 1, 1])
FORMS = [{}, {"secular": True}, {"universal": True}]


def hermitian(seed, n=3):
    a = np.random.default_rng(seed).normal(size=(n, n, 2)) @ [1, 1j]
    return (a + a.conj().T) / 4


H0, A, V = map(hermitian, range(3))


def distance(a, b):
    return np.linalg.norm(np.asarray(a) - np.asarray(b), axis=(-2, -1)).max()


def by_scipy(H, rho0, times, A, bath=BATH, universal=False):
    """For functions H(t) and A(t), diagonalising at every call. Edges must be among the times."""

    def motion(t, y):
        (E, U), a, rho = np.linalg.eigh(H(t)), A(t), y.reshape(rho0.shape)
        S = bath.spectrum(E - E[:, None])
        L = U @ (U.conj().T @ a @ U * (S**0.5 if universal else S / 2)) @ U.conj().T
        partner = L.conj().T / 2 if universal else a
        half = -1j * H(t) @ rho + L @ rho @ partner - partner @ L @ rho
        return (half + half.conj().T).ravel()

    states = [rho0.ravel() + 0j]
    for span in itertools.pairwise(times):
        states.append(
            solve_ivp(motion, span, states[-1], "DOP853", rtol=1e-12, atol=1e-13).y[:, -1]
        )
    return np.reshape(states, (-1, *rho0.shape))


@pytest.mark.parametrize("form", FORMS)
def test_a_qubit_relaxes_at_the_golden_rate(form):
    # This S is 0/0 at zero frequency, where X makes no transition.
    couplings = [(X, lambda w: 0.1 * w / (1 - np.exp(-2 * w)))]
    result = qd.brmesolve(Z / 2, UP, [0, 5], couplings, observables={"Z": Z}, **form)
    rest, rate = -np.tanh(1), 0.1 / np.tanh(1)
    assert result.ok and abs(result.expect["Z"][-1] - rest - (1 - rest) * np.exp(-5 * rate)) < 1e-8
    steady = qd.steadystate(qd.redfield(Z / 2, couplings, **form))
    assert steady.ok and distance(steady.state, np.diag([1 + rest, 1 - rest]) / 2) < 1e-10


@pytest.mark.parametrize("secular", [False, True, 0.4])
def test_it_agrees_with_qutip(secular):
    # Real matrices, since QuTiP's non-secular terms change with the phases of its eigenvectors.
    H, a, b, L = (qutip.Qobj(hermitian(seed, 4).real) for seed in range(4))
    rho0 = qutip.Qobj(np.full((4, 4), 1 / 8) + np.eye(4) / 8)
    couplings = [
        (a, qutip.DrudeLorentzEnvironment(T=0.3, lam=0.02, gamma=5)),
        (b, qutip.OhmicEnvironment(T=1.0, alpha=0.01, wc=4, s=1)),
    ]
    # QuTiP's cutoff is in units of the smallest gap.
    cutoff = {False: -1, True: 1e-8}.get(secular, secular / np.diff(H.eigenenergies()).min())
    options = {"atol": 1e-13, "rtol": 1e-12}
    theirs = qutip.brmesolve(
        H, rho0, TIMES, couplings, c_ops=[0.1 * L], sec_cutoff=cutoff, options=options
    )
    expected = [state.full() for state in theirs.states]
    given = {"jumps": [L], "rates": [0.01], "secular": secular}
    assert distance(qd.brmesolve(H, rho0, TIMES, couplings, **given).states, expected) < 1e-8
    R = qd.redfield(H, couplings, **given)
    assert distance(qd.mesolve(R, rho0, TIMES).states, expected) < 1e-8


@pytest.mark.parametrize("universal", [False, True])
def test_complex_operators_with_a_moving_coupling(universal):
    H, a, b = (hermitian(seed, 7) for seed in range(3))
    rho0, couplings = np.eye(7) / 7, [(a + Cosine(0.5, 0.3) * b, BATH)]
    expected = by_scipy(
        lambda t: H, rho0, TIMES, lambda t: a + 0.5 * np.cos(0.3 * t) * b, BATH, universal
    )
    assert (
        distance(qd.brmesolve(H, rho0, TIMES, couplings, universal=universal).states, expected)
        < 1e-8
    )
    R = qd.redfield(H, couplings, universal=universal)
    assert distance(qd.mesolve(R, rho0, TIMES).states, expected) < 1e-8


@pytest.mark.medium
@pytest.mark.parametrize(("coupling", "is_stable"), [(0.02, True), (1.0, False)])
def test_error_holds_on_many_levels_with_and_without_gain(coupling, is_stable):
    H, a, start = hermitian(0, 16), hermitian(1, 16), np.eye(16)[0]
    couplings = [(a, qd.baths.Underdamped(coupling, 0.1, 1.0, 0.0))]
    result = qd.brmesolve(H, start, [0, 10], couplings, tol=1e-5, max_negativity=np.inf)
    tensor = np.asarray(qd.redfield(H, couplings))
    expected = expm(10 * tensor)[:, 0].reshape(16, 16).T
    assert (np.linalg.eigvals(tensor).real.max() < 1e-3) == is_stable
    assert result.ok and distance(result.final, expected) < result.error * max(
        np.linalg.norm(expected), 1
    )


@pytest.mark.parametrize("universal", [False, True])
def test_it_meets_the_hierarchy_at_weak_coupling(universal):
    # Populations, which the Lamb shift leaves alone. They differ by about a rate over a frequency.
    couplings, times = [(X, qd.baths.DrudeLorentz(0.002, 2.0, 2.0))], np.linspace(0, 100, 5)
    exact = qd.heomsolve(Z / 2, UP, times, couplings, tol=1e-3)
    result = qd.brmesolve(Z / 2, UP, times, couplings, universal=universal)
    assert result.final[0, 0] < 0.6 and distance(result.states, exact.states) < 5e-3


def test_a_secular_oscillator_is_the_thermal_lindblad_equation():
    a, start = qd.destroy(24), qd.coherent(24, 1.2)
    observables = {"a": a, "n": a.dag() @ a}
    expected = qd.mesolve(
        a.dag() @ a,
        start,
        TIMES,
        [a, a.dag()],
        rates=BATH.spectrum([1, -1]),
        observables=observables,
    )
    result = qd.brmesolve(
        a.dag() @ a,
        start,
        TIMES,
        [(a + a.dag(), BATH)],
        secular=True,
        observables=observables,
        save_states=False,
    )
    assert result.states is None and distance(result.final, expected.final) < 1e-8
    for name, values in expected.expect.items():
        assert result.expect[name].dtype == values.dtype
        assert np.abs(result.expect[name] - values).max() < 1e-7


@pytest.mark.parametrize("form", FORMS)
def test_a_singlet_is_dark_to_a_common_bath_in_any_basis(form):
    U = np.linalg.eigh(hermitian(5, 4))[1]
    H, a = (
        U @ np.asarray(qd.tensor(x, qd.eye(2)) + qd.tensor(qd.eye(2), x)) @ U.conj().T
        for x in (Z, X)
    )
    singlet = U @ np.array([0, 1, -1, 0]) / 2**0.5
    result = qd.brmesolve(H, singlet, [0, 100], [(a, lambda w: 0.1 * (w > 0))], **form)
    assert result.ok and distance(result.final, np.outer(singlet, singlet.conj())) < 1e-8


def test_rounding_does_not_choose_the_side_of_a_step_in_the_spectrum():
    U = np.linalg.eigh(V)[1]
    cold = qd.baths.Spectrum(lambda w: 0.1 * (w > 0))
    plain = qd.brmesolve(DEGENERATE, MIXED, TIMES, [(A, cold)], universal=True).final
    H, rho0, a = (U @ x @ U.conj().T for x in (DEGENERATE, MIXED, A))
    turned = qd.brmesolve(H, rho0, TIMES, [(a, cold)], universal=True).final
    assert distance(turned, U @ plain @ U.conj().T) < 1e-8


def test_the_secular_steady_state_is_gibbs():
    E, U = np.linalg.eigh(H0)
    gibbs = U * np.exp(-E / 0.3) @ U.conj().T
    steady = qd.steadystate(qd.redfield(H0, [(A, BATH)], secular=True))
    assert distance(steady.state, gibbs / np.trace(gibbs)) < 1e-10


def gaussian(t):
    return 0.5 * np.exp(-((t - 5) ** 2) / 2)


@pytest.mark.parametrize("universal", [False, True])
def test_a_driven_hamiltonian_has_its_instantaneous_eigenbasis(universal):
    H = H0 + Gaussian(0.5, 5.0, 1.0) * V + Piecewise([0, 5], [0.2]) * A
    result = qd.brmesolve(H, MIXED, TIMES, [(A + Cosine(0.2, 1.0) * V, BATH)], universal=universal)
    expected = by_scipy(
        lambda t: H0 + gaussian(t) * V + 0.2 * (t < 5) * A,
        MIXED,
        TIMES,
        lambda t: A + 0.2 * np.cos(t) * V,
        universal=universal,
    )
    assert result.ok and result.stats["engine"] == "native"
    assert distance(result.states, expected) < result.error


def test_a_secular_sweep_through_an_avoided_crossing_agrees_with_qutip():
    H = 0.5 * X + Linear([0, 10], [-2, 2]) * Z
    result = qd.brmesolve(H, UP, TIMES, [(Z, BATH)], secular=True)
    theirs = qutip.brmesolve(
        qutip.QobjEvo([0.5 * qutip.sigmax(), [qutip.sigmaz(), lambda t: 0.4 * t - 2]]),
        qutip.basis(2, 0),
        TIMES,
        [(qutip.sigmaz(), qutip.DrudeLorentzEnvironment(T=0.3, lam=0.02, gamma=5))],
        sec_cutoff=1e-8,
        options={"atol": 1e-13, "rtol": 1e-12},
    )
    assert result.ok and distance(result.states, [x.full() for x in theirs.states]) < 1e-8


def test_error_covers_an_interpolation_that_falls_short():
    H = H0 + Gaussian(0.5, 5.0, 1.0) * V
    with pytest.warns(qd.AccuracyWarning, match="higher `degree`"):
        result = qd.brmesolve(H, MIXED, TIMES, [(A, BATH)], degree=2)
    expected = by_scipy(lambda t: H0 + gaussian(t) * V, MIXED, TIMES, lambda t: A)
    assert 1e-8 < distance(result.states, expected) < result.error

    # Levels cross, and at T = 0 the spectrum has a kink there.
    cold, z, x = qd.baths.Ohmic(0.01, 5.0, 0.0), np.asarray(Z), np.asarray(X)
    with pytest.warns(qd.AccuracyWarning, match="kink"):
        result = qd.brmesolve(Linear([0, 10], [-1, 1]) * Z, np.eye(2) / 2, TIMES, [(X, cold)])
    expected = by_scipy(lambda t: (t / 5 - 1) * z, np.eye(2) / 2, TIMES, lambda t: x, cold)
    assert distance(result.states, expected) < result.error < 1e-2


def test_a_pulse_that_samples_miss_is_flagged():
    def spike(t):
        return jnp.where(abs(t - 3.00012) < 1e-4, 100.0, 0.0)

    expected = qd.brmesolve(
        H0 + Piecewise([3.00002, 3.00022], [100.0]) * np.eye(3), MIXED, TIMES, [(A, BATH)]
    )
    with pytest.warns(qd.AccuracyWarning, match="narrow pulse"):
        qd.brmesolve(H0 + Function(spike) * np.eye(3), MIXED, TIMES, [(A, BATH)])
    H = H0 + Function(spike, edges=[3.00002, 3.00022]) * np.eye(3)
    assert distance(qd.brmesolve(H, MIXED, TIMES, [(A, BATH)]).states, expected.states) < 1e-8


def test_ranges_hold_the_signals_and_little_more():
    signals = [
        Gaussian(-2.0, 3.0, 0.5) + Sech(1.0, 8.0, 0.2),
        (DRAG(1.0, 5.0, 1.0, 3.0) * Phasor(1.0, 20.0)).real,
        DRAG(1.0, 5.0, 1.0, 3.0).conj().imag,
        FlatTop(2.0, 1.0, 4.0, 1.0).shift(3.0) * Chirp(1.0, 5.0, 1.0),
        Cubic([0, 1, 2, 6, 10], [5, 6, 5, 5, 6]),
        3 + Linear([1, 2], [1, 2]),
    ]
    times = np.linspace(0, 10, 4001)
    for signal, values in zip(
        signals, jax.jit(lambda s: [f(times) for f in s])(signals), strict=True
    ):
        centre, radius, is_sampled = signal_range(signal, 0.0, 10.0)
        assert not is_sampled and np.abs(np.asarray(values) - centre).max() <= radius + 1e-12
        assert radius < 1.1 * np.ptp(np.asarray(values))


def test_a_loss_of_positivity_is_flagged():
    arguments = (
        Z / 2,
        np.array([0.6, 0.8]),
        np.linspace(0, 2, 21),
        [(X + Z, qd.baths.Ohmic(0.05, 9, 0))],
    )
    with pytest.warns(qd.AccuracyWarning, match="universal=True"):
        result = qd.brmesolve(*arguments)
    lowest = np.linalg.eigvalsh(result.states).min()
    assert result.status == qd.Status.INACCURATE and result.error < result.tol
    assert lowest < -1e-3 and np.isclose(result.stats["negativity"], -lowest)
    with pytest.warns(qd.AccuracyWarning, match="eigenvalue"):
        assert np.isclose(qd.brmesolve(*arguments, save_states=False).stats["negativity"], -lowest)
    assert qd.brmesolve(*arguments, max_negativity=0.1).ok
    assert qd.brmesolve(*arguments, universal=True).ok
    # Other matrices have no positivity to lose.
    assert qd.brmesolve(arguments[0], np.array([[0, 1.0], [0, 0]]), *arguments[2:]).ok


@pytest.mark.parametrize("form", FORMS)
def test_a_bath_that_heats_an_oscillator_to_its_top_is_flagged(form):
    a = qd.destroy(6)
    H, hot = a.dag() @ a, [(a + a.dag(), qd.baths.Ohmic(0.01, 10.0, 3.0))]
    with pytest.warns(qd.AccuracyWarning, match="top of the 6 levels"):
        assert qd.brmesolve(H, qd.basis(6, 0), [0, 100], hot, **form).status == qd.Status.TRUNCATED
    with pytest.warns(qd.AccuracyWarning, match="top of the 6 levels"):
        qd.steadystate(qd.redfield(H, hot, **form))
    assert qd.brmesolve(qd.exact_cut(H), qd.basis(6, 0), [0, 100], hot, **form).ok


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"H": qd.destroy(2)}, "must be Hermitian"),
        ({"H": np.nan * Z}, "Hermitian|NaN"),
        ({"times": [1, 0]}, "sorted"),
        ({"times": [1, 0], "secular": True}, "sorted"),
        ({"secular": -1.0}, "`secular` must be at least 0"),
        ({"universal": "yes"}, "True or False"),
        ({"degree": 0}, "`degree`"),
        ({"jumps": [X], "rates": [-1]}, "negative"),
        ({"couplings": [(Z, qd.baths.Ohmic(0.1, 1.0, 1.0, power=0.5))]}, "sub-Ohmic"),
        ({"couplings": [(X, lambda w: w + 1.9)], "universal": True}, "S ≥ 0"),
        ({"couplings": [(X, lambda w: w)], "secular": True}, "negative frequencies"),
        ({"couplings": [(X, qutip.coefficient(lambda t, w: w, args={"w": 0}))]}, "of time"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        qd.brmesolve(**{"H": Z, "rho0": UP, "times": [0, 1], "couplings": [(X, BATH)]} | changes)


def test_a_fitted_spectrum_may_dip_below_zero():
    assert qd.brmesolve(Z, np.eye(2) / 2, [0, 0.1], [(X, lambda w: w + 1.9)]).ok


def test_signals_on_one_operator_count_once():
    pulses = [Gaussian(0.3, 1.0 + i, 0.3) for i in range(8)]
    apart, summed = H0 + sum(pulse * V for pulse in pulses), H0 + sum(pulses) * V
    first, second = (qd.brmesolve(H, MIXED, TIMES, [(A, BATH)]).states for H in (apart, summed))
    assert distance(first, second) < 1e-8
    with pytest.raises(ValueError, match="8 signals"):
        H = sum(pulse * hermitian(i) for i, pulse in enumerate(pulses))
        qd.brmesolve(H, MIXED, TIMES, [(A, BATH)])


def test_a_superoperator_needs_a_constant_hamiltonian():
    with pytest.raises(ValueError, match="must be constant"):
        qd.redfield(Z + Cosine(1.0, 1.0) * X, [(X, BATH)])


@pytest.mark.parametrize("form", FORMS)
def test_a_plain_call_compiles_nothing(form, compilations):
    for H in (H0, H0 + Gaussian(0.1, 5.0, 1.0) * V):
        qd.brmesolve(H, MIXED, np.linspace(0, 9, 7), [(A, BATH)], observables={"V": V}, **form)
    qd.steadystate(qd.redfield(H0, [(A, BATH)], **form))
    assert not compilations


def slopes(f, x, h=1e-3):
    """By differences of fourth order, from plain calls."""
    steps = np.eye(len(x)) * h
    return [(8 * (f(x + d) - f(x - d)) - f(x + 2 * d) + f(x - 2 * d)) / (12 * h) for d in steps]


@pytest.mark.medium
def test_the_derivative_of_lambda_holds_at_and_near_a_degeneracy():
    def overlap(x, gap):
        basis = eigenbasis(DEGENERATE + gap * np.diag([0, 0, 1]) + x[0] * V)
        return (basis.outside(weighted(basis, basis.inside(A), BATH)) * H0).sum().real

    gradient = jax.jit(jax.grad(overlap))
    for gap in (0, 1e-14, 1e-9, 1e-8, 2e-8, 1e-6, 1e-2):
        expected = slopes(lambda x, gap=gap: overlap(x, gap), np.zeros(1))
        assert np.abs(gradient(np.zeros(1), gap) - expected[0]) < 1e-9


@pytest.mark.medium
@pytest.mark.parametrize("root", [False, True])
def test_second_derivatives_hold_at_a_degeneracy_and_are_nan_just_beside_it(root):
    def overlap(x, gap=0.0):
        basis = eigenbasis(DEGENERATE + gap * np.diag([0, 0, 1]) + x[0] * V + x[1] * H0)
        bath = qd.baths.Spectrum(lambda w, b: 0.1 * (2 + b * w + w**2) ** 2, 1 + x[1])
        X = weighted(basis, basis.inside(A), bath, root=root)
        return (basis.outside(X) * H0).sum().real

    hessian, x = jax.jit(jax.hessian(overlap)), np.zeros(2)
    expected = slopes(lambda x: np.array(slopes(overlap, x)), x)
    assert np.abs(hessian(x, 0.0) - np.array(expected)).max() < 1e-8
    assert np.isnan(hessian(x, 1e-7)).all()


def test_a_universal_jump_has_no_derivative_by_a_coupling_of_zero():
    def rate(x):
        basis = eigenbasis(np.diag([0.0, 1]))
        L = weighted(basis, np.asarray(X).real, qd.baths.DrudeLorentz(*x), root=True)
        return (L**2).sum()

    gradient = jax.jit(jax.grad(rate))
    assert np.array_equal(gradient(np.array([0, 1, 0.5])), [np.nan, 0, 0], equal_nan=True)
    # At T = 0 the upward rate is zero for all nearby parameters.
    assert np.allclose(gradient(np.array([0.1, 1, 0])), [2, 0, 0])


@pytest.mark.medium
@pytest.mark.parametrize(
    ("form", "grouped"),
    [({}, {}), ({"secular": True}, {"secular": 0.1}), ({"universal": True}, {})],
)
def test_gradients_hold_where_a_level_splits(form, grouped):
    def loss(x, **more):
        H, bath = DEGENERATE + x[0] * qd.asoperator(V), qd.baths.DrudeLorentz(0.02, 5.0, x[1])
        result = qd.brmesolve(H, MIXED, TIMES, [(A, bath)], tol=1e-11, **form | more)
        return (result.final * H0).sum().real

    x = np.array([0, 0.3])
    expected = slopes(lambda x: float(loss(x, **grouped)), x)
    assert np.abs(jax.grad(loss)(x) - np.array(expected)).max() < 1e-7


@pytest.mark.medium
def test_the_gradient_by_a_pulse_holds_even_at_zero_height():
    def loss(x):
        H = DEGENERATE + Gaussian(x[0], 5.0, x[1]) * V
        result = qd.brmesolve(H, MIXED, TIMES, [(A, BATH)], tol=1e-11)
        return (result.final * H0).sum().real, result.ok

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    for x in np.array([[0, 1.0], [0.5, 1.0]]):
        found, ok = gradient(x)
        assert ok and np.abs(found - np.array(slopes(lambda x: float(loss(x)[0]), x))).max() < 1e-7


def test_a_sweep_reports_each_member():
    def final(temperature):
        couplings = [(X + Z, qd.baths.Ohmic(0.05, 9.0, temperature))]
        return qd.brmesolve(Z / 2, np.array([0.6, 0.8]), [0, 0.5], couplings).final

    swept = qd.sweep(final, {"temperature": [2.0, 0.0, -1.0]})
    assert swept.status.tolist() == [qd.Status.OK, qd.Status.INACCURATE, qd.Status.BAD_RATE]
    assert distance(swept.values[0], final(2.0)) < 1e-8 and np.isnan(swept.values[2]).all()


@pytest.mark.parametrize("form", FORMS)
def test_single_precision(form):
    for H in (H0, H0 + Gaussian(0.2, 5.0, 1.0) * V):
        expected = np.asarray(qd.brmesolve(H, MIXED, TIMES, [(A, BATH)], **form).states)
        with qd.precision("single"):
            result = qd.brmesolve(H, MIXED, TIMES, [(A, BATH)], **form)
            assert result.ok and result.states.dtype == np.complex64
            assert distance(result.states, expected) < 1e-4


@pytest.mark.slow
def test_the_engines_agree():
    arguments = H0 + Gaussian(0.05, 5.0, 1.0) * V, MIXED, TIMES, [(A, BATH)]
    with qd.engine("xla"):
        result = qd.brmesolve(*arguments)
    assert result.ok and result.stats["engine"] == "xla"
    assert distance(result.states, qd.brmesolve(*arguments).states) < 1e-8
