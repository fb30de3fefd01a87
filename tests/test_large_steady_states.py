"""Steady states and spectra by SciPy's sparse solvers, and the same without a host."""

import warnings
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import X, lindbladian, lowering, random_hermitian, random_matrix
from scipy.linalg import null_space
from scipy.special import gammaln

import quantumdyn as qd
from quantumdyn.linalg.host import shifted, sylvester

DOWN = lowering(2)


def kerr(n, detuning=-4.0, strength=0.05, drive=4.5):
    a = qd.destroy(n)
    return detuning * a.dag() @ a + strength * a.dag() ** 2 @ a**2 + drive * (a + a.dag()), [a]


def kerr_photons(detuning=-4.0, strength=0.05, drive=4.5):
    """By the exact solution of Drummond and Walls, a ratio of two hypergeometric series."""
    c, m = (detuning - 0.5j) / strength, np.arange(600)
    rising = np.append(0, np.cumsum(2 * np.log(abs(c + m[:-1]))))
    logs = m * np.log(2 * (drive / strength) ** 2) - gammaln(m + 1) - rising
    weights = np.exp(logs - logs.max())
    return weights @ m / weights.sum() / 2


def two_modes(levels=(24, 4), drive=2.0):
    a, b = (qd.embed(qd.destroy(n), i, levels) for i, n in enumerate(levels))
    return 2 * qd.plus_hc(a @ a @ b.dag()) + drive * (b + b.dag()), [8**0.5 * b, a]


def photons(steady, a):
    return np.trace(np.asarray(a.dag() @ a) @ np.asarray(steady.state)).real


def test_a_bistable_resonator(compilations):
    H, jumps = kerr(100)
    steady = qd.steadystate(H, jumps)
    assert not compilations and steady.stats["method"] == "LU"
    assert abs(photons(steady, *jumps) - kerr_photons()) <= 100 * steady.error


@pytest.mark.parametrize(
    "engine", ["host", pytest.param("xla", marks=[pytest.mark.xla, pytest.mark.slow])]
)
def test_its_slope_under_a_transform(engine):
    def solve(drive):
        steady = qd.steadystate(*kerr(60, -3.0, 0.08, drive))
        return qd.expect(qd.number(60), steady.state), steady

    (value, steady), slope = jax.jit(jax.value_and_grad(solve, has_aux=True))(2.6)
    below, at, above = (kerr_photons(-3.0, 0.08, x) for x in (2.59999, 2.6, 2.60001))
    assert steady.ok and steady.stats["engine"] == engine
    assert_allclose([value, slope], [at, (above - below) / 2e-5], rtol=1e-7)


@pytest.mark.parametrize("schur", [False, True])
def test_two_modes_by_both_solvers(schur, monkeypatch):
    monkeypatch.setattr(sylvester, "_WORST_CONDITION", 0 if schur else 1e5)
    H, jumps = two_modes()
    by_lu, by_gmres = (qd.steadystate(H, jumps, direct=x) for x in (True, False))
    assert np.linalg.norm(by_lu.state - by_gmres.state) <= by_lu.error + by_gmres.error
    assert_allclose(photons(by_gmres, jumps[1]), 0.642354433, atol=1e-9)


def test_gmres_that_fails_gives_way_to_a_factorisation():
    rng = np.random.default_rng(0)
    H, L = random_hermitian(rng, 25), random_matrix(rng, 25)
    exact = null_space(lindbladian(H, [L]))[:, 0].reshape(25, 25).T
    by_products = qd.steadystate(H, [L])
    with mock.patch.object(shifted, "gmres", lambda apply, b, *_: (0 * b, 1)):
        rescued = qd.steadystate(H, [L])
        with pytest.raises(qd.StepLimitError, match="did not converge"):
            qd.steadystate(H, [L], direct=False)
    assert [x.stats["method"] for x in (by_products, rescued)] == ["GMRES", "LU"]
    for found in (by_products, rescued):
        assert np.linalg.norm(found.state - exact / np.trace(exact)) <= found.error + 1e-14


@pytest.mark.parametrize("direct", [None, False])
def test_g2_of_two_weakly_driven_modes(direct):
    a, b = (qd.embed(qd.destroy(6), i, [6, 6]) for i in range(2))
    H = 0.3 * a.dag() @ a + qd.plus_hc(a.dag() @ b) + 1e-4 * (a + a.dag())
    rho = qd.steadystate(H, [a, 0.5 * b], direct=direct).state
    for c in (a, b):
        assert_allclose(
            qd.expect(c.dag() ** 2 @ c**2, rho) / qd.expect(c.dag() @ c, rho) ** 2, 1, rtol=1e-9
        )


def test_a_large_cat_is_unique_while_it_has_its_symmetry():
    a, q = qd.embed(qd.destroy(44), 0, [44, 2]), qd.embed(qd.sigmam(), 1, [44, 2])
    steady = qd.steadystate(0 * a, [a @ a - 8, 0.1 * a, q])
    assert steady.error < 1e-10 and abs(photons(steady, a) - 8) < 0.01
    a = qd.destroy(44)
    with pytest.warns(qd.AccuracyWarning, match="slowest decay"):
        qd.steadystate(1e-3 * (a + a.dag()), [a @ a - 7, 0.1 * a])


@pytest.mark.medium
@pytest.mark.parametrize("traced", [False, True])
def test_a_second_steady_state_in_another_block_is_found(traced):
    """σx is conserved, and has no populations. Nor does a loop of jumps rule that out."""
    solve = jax.jit(qd.steadystate) if traced else qd.steadystate
    a = qd.destroy(2)
    for H, jumps in ((0 * a, [qd.sigmax()]), (0 * qd.tensor(a, a), [qd.embed(a, 0, [2, 2])])):
        with pytest.raises(qd.BadValueError, match="not unique"):
            solve(H, jumps).check()
    assert solve(0 * a, [a, a.dag()]).ok


def test_a_spectrum_shares_its_factorisations():
    a, omegas = qd.destroy(30), np.linspace(-3, 7, 301)
    with mock.patch.object(shifted, "splu", wraps=shifted.splu) as factorise:
        found = qd.spectrum(
            2 * a.dag() @ a + 0.5 * (a + a.dag()), omegas, [a, a.dag()], a, rates=[1.2, 0.2]
        )
    assert factorise.call_count < 6
    assert (abs(found.values - 0.2 / ((omegas - 2) ** 2 + 0.25)) <= found.noise).all()


@pytest.mark.parametrize("traced", [False, True])
def test_a_superoperator_of_any_kind(traced):
    """A change of basis that is not unitary keeps neither the trace nor Hermiticity."""
    qutip = pytest.importorskip("qutip")
    exact = np.asarray(qd.steadystate(X, [DOWN]).state)
    theirs = qd.assuperoperator(qutip.liouvillian(qutip.sigmax(), [qutip.destroy(2)]))
    turn = np.array([[1, 0.3j], [0.2, 2]])
    skewed = qd.spre(turn) @ qd.liouvillian(X, [DOWN]) @ qd.spre(np.linalg.inv(turn))
    solve = jax.jit(qd.steadystate) if traced else qd.steadystate
    assert_allclose(solve(theirs).state, exact, atol=1e-14)
    assert_allclose(solve(skewed).state, turn @ exact / np.trace(turn @ exact), atol=1e-14)
    with pytest.raises(qd.BadValueError, match="may have no steady state"):
        solve(theirs + 0.1 * qd.sprepost(DOWN, DOWN.T)).check()


def test_the_light_of_a_qutip_liouvillian():
    qutip = pytest.importorskip("qutip")
    a = qutip.destroy(20)
    H, omegas = 0.3 * a.dag() ** 2 * a**2 + 0.5 * (a + a.dag()), np.linspace(-2, 2, 5)
    L = qutip.liouvillian(H, [a])
    assert_allclose(
        qd.spectrum(L, omegas, [], a).values, qd.spectrum(H, omegas, [a], a).values, rtol=1e-9
    )
    ours, exact = (
        qd.correlation(x, None, [0, 1.0], J, a.dag(), a).values for x, J in ((L, []), (H, [a]))
    )
    assert_allclose(ours, exact, atol=1e-8)
    with pytest.raises(ValueError, match="must be in Lindblad form"):
        qd.steadystate(L, rho0=qd.basis(20, 0))


def test_many_dark_levels_are_not_unique():
    """Their equations are empty, and the factorisation must not be tried."""
    e = np.eye(8)
    H, jumps = np.outer(e[0], e[1]) + np.outer(e[1], e[0]), [np.outer(to, e[0]) for to in e[1:]]
    for _ in range(20):
        with pytest.raises(qd.BadValueError, match="not unique"):
            qd.steadystate(H, jumps)


@pytest.mark.parametrize("drive, rate", [(0.1, 1e-4), (0.2, 1e-5), (0.3, 1e-3)])
def test_the_noise_covers_a_line_from_subradiant_states(drive, rate):
    atoms = [np.asarray(qd.embed(qd.destroy(2), i, [2] * 4)) for i in range(4)]
    A = sum(atoms)
    H, jumps = drive * (A + A.T), [A, *(rate**0.5 * atom for atom in atoms)]
    with warnings.catch_warnings(action="ignore", category=qd.AccuracyWarning):
        found = qd.spectrum(H, [0.0], jumps, A)

    # The reference is refined in extended precision.
    eye = np.eye(16, dtype=np.clongdouble)
    L = -1j * (np.kron(H, eye) - np.kron(eye, H.T))
    for jump in (eye @ jump for jump in jumps):
        L += np.kron(jump, jump) - (np.kron(jump.T @ jump, eye) + np.kron(eye, jump.T @ jump)) / 2
    ground = np.outer(eye[0], eye[0])
    bordered = np.outer(ground, eye) - L

    def solve(b):
        x = 0 * b.ravel()
        for _ in range(4):
            x += np.linalg.solve(
                bordered.astype(complex), (b.ravel() - bordered @ x).astype(complex)
            )
        return x.reshape(16, 16)

    rho = solve(ground)
    fluctuation = A - np.trace(A @ rho) * eye
    right = 2 * float(np.vdot(fluctuation, solve(fluctuation @ rho)).real)
    assert abs(found.values[0] - right) < found.noise[0] < 1e-7 * right
