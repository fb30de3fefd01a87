"""Named and random states, and measures of one state or of all those of a result."""

import jax
import numpy as np
import pytest
import qutip as qt
from numpy.testing import assert_allclose

import quantumdyn as qd

KEY = jax.random.key(3)


def ket(state):
    return state.full().ravel()


def test_named_states_agree_with_qutip(compilations):
    alpha = 1.2 - 0.7j
    for parity in (1, -1):
        cat = (qt.coherent(40, alpha) + parity * qt.coherent(40, -alpha)).unit()
        assert_allclose(qd.cat(40, alpha, parity), ket(cat), atol=1e-12)
    assert_allclose(qd.cat(4, 0.0, -1), [0, 1, 0, 0])
    squeezed = ket(qt.squeeze(120, 0.4 + 0.3j) * qt.basis(120, 0))
    assert_allclose(qd.squeezed(81, 0.4 + 0.3j), squeezed[:81], atol=1e-12)
    for theta in (0.0, 1.1, np.pi, -4.0):
        expected = ket(qt.spin_coherent(3.5, theta, 0.6))
        assert_allclose(qd.spin_coherent(3.5, theta, 0.6), expected, atol=1e-12)
    for which, code in {"phi+": "00", "phi-": "01", "psi+": "10", "psi-": "11"}.items():
        assert_allclose(qd.bell(which), ket(qt.bell_state(code)))
    assert_allclose(qd.ghz(4), ket(qt.ghz_state(4)))
    assert_allclose(qd.unit([3e200, 4e200j]), [0.6, 0.8j])
    assert_allclose(qd.unit(qd.number(3)), np.diag([0, 1, 2]) / 3)
    assert not compilations
    with pytest.warns(qd.AccuracyWarning, match="cat state does not fit"):
        qd.cat(8, 3.0)
    with pytest.raises(ValueError, match="not zero"):
        qd.unit([0, 0])


@pytest.mark.medium
def test_large_states():
    n = qd.number(1200)
    assert_allclose(qd.expect(n, qd.cat(1200, 30.0, -1)), 900, rtol=1e-12)
    assert_allclose(qd.variance(n, qd.coherent(1200, 30j)), 900, rtol=1e-10)
    peak = qd.qfunc(qd.cat(1200, 30.0), [30 * 2**0.5, 0.0], [0.0])
    assert_allclose(peak, [[1 / (4 * np.pi), 0]], atol=1e-12)
    spin = qd.spin_coherent(500, 1.0, 2.0)
    assert_allclose(qd.expect(qd.jmat(500, "y"), spin), 500 * np.sin(1) * np.sin(2), rtol=1e-12)
    assert_allclose(qd.variance(qd.jmat(500, "z"), spin), 250 * np.sin(1) ** 2, rtol=1e-10)
    ghz, dims = qd.ghz(24), (2,) * 24
    assert_allclose(qd.ptrace(ghz, (0, 23), dims), np.diag([0.5, 0, 0, 0.5]), atol=1e-15)


@pytest.mark.medium
def test_states_have_derivatives_at_their_special_points():
    def means(x):
        return [
            qd.expect(qd.jmat(20, "x"), qd.spin_coherent(20, x, 0.0)),
            qd.variance(qd.position(30), qd.squeezed(30, x)),
            qd.expect(qd.number(30), qd.cat(30, 1 + x)),
            qd.qfunc(qd.coherent(30, 0.5), x[None], [0.0])[0, 0],
        ]

    slopes = jax.jit(jax.jacrev(means))(0.0)
    of_cat = 2 * np.tanh(1) + 2 / np.cosh(1) ** 2
    assert_allclose(slopes, [20, -1, of_cat, np.exp(-0.25) / (2 * np.pi * 2**0.5)], rtol=1e-10)


def test_random_states(compilations):
    compilations.clear()
    psi, rho, U = qd.random_ket(KEY, 20_000), qd.random_dm(KEY, (5, 8)), qd.random_unitary(KEY, 60)
    psi, M = np.asarray(psi), np.asarray(U)
    assert not compilations
    assert_allclose([(abs(psi) ** 2).sum(), 20_000 * (abs(psi) ** 4).sum()], [1, 2], rtol=0.03)
    assert abs((psi**2).sum()) < 0.03 and abs(np.vdot(psi[1:], psi[:-1])) < 0.03
    assert_allclose(qd.purity(rho), 80 / 1601, rtol=0.05)
    assert_allclose(M @ M.conj().T, np.eye(60), atol=1e-13)

    def draws(key):
        return (
            qd.random_ket(key, 3),
            qd.random_dm(key, 3, rank=2),
            qd.random_unitary(key, 3).trace(),
        )

    keys = jax.random.split(KEY, 2000)
    batch = jax.jit(jax.vmap(draws))(keys)
    for drawn, plain in zip(batch, draws(keys[7]), strict=True):
        assert_allclose(drawn[7], plain, atol=1e-12)
    # Under the Haar measure tr U has a mean of zero and a mean square of one.
    assert abs(np.mean(batch[2])) < 0.07 and abs(np.mean(np.abs(batch[2]) ** 2) - 1) < 0.08


@pytest.mark.parametrize("rank", [1, 2, 4])
def test_entanglement_agrees_with_qutip(rank):
    rho = np.asarray(qd.random_dm(KEY, 4, rank=rank))
    state = qd.to_qutip(rho, (2, 2))
    assert_allclose(qd.concurrence(rho), qt.concurrence(state), atol=1e-7)
    assert_allclose(qd.negativity(state, 1), qt.negativity(state, 1), atol=1e-7)
    assert_allclose(qd.mutual_information(state, 0, 1), qt.entropy_mutual(state, 0, 1), atol=1e-10)
    A = qt.tensor(qt.sigmax(), qt.sigmaz()) + qt.tensor(qt.qeye(2), qt.sigmay())
    assert_allclose(qd.variance(A, state), qt.variance(A, state))


def test_kets_and_their_matrices_agree():
    dims = (2, 3, 2)
    psi, pair = qd.random_ket(KEY, dims), qd.random_ket(KEY, 4)
    rho, state = qd.ket2dm(psi), qd.to_qutip(psi, dims)
    assert_allclose(qd.concurrence(pair), qd.concurrence(qd.ket2dm(pair)))
    assert_allclose(qd.negativity(psi, (0, 2), dims), qd.negativity(rho, (0, 2), dims))
    information = [qd.mutual_information(x, 2, 1, dims) for x in (psi, rho)]
    assert_allclose(information, qt.entropy_mutual(state.ptrace([1, 2]), 0, 1))
    assert_allclose(qd.permute(psi, (1, 2, 0), dims), ket(state.permute([1, 2, 0])))
    assert_allclose(qd.permute(rho, (1, 2, 0), dims), state.proj().permute([1, 2, 0]).full())
    x, p = np.linspace(-7, 7, 41), np.linspace(-6, 6, 31)
    expected = qt.qfunc(qt.Qobj(np.asarray(psi)), x, p)
    assert_allclose([qd.qfunc(psi, x, p), qd.qfunc(rho, x, p)], [expected] * 2, atol=1e-14)


def test_derivatives_of_entanglement_in_a_state_of_low_rank():
    def measures(angle, weight):
        psi = jax.numpy.array([jax.numpy.cos(angle), 0, 0, jax.numpy.sin(angle)])
        rho = weight * qd.ket2dm(psi) + (1 - weight) * np.diag([0, 1, 0, 0])
        return qd.concurrence(rho), qd.negativity(qd.ket2dm(psi), 0, (2, 2)), qd.concurrence(psi)

    slopes = jax.jit(jax.jacrev(measures, (0, 1)))(0.3, 0.8)
    expected = [[1.6 * np.cos(0.6), np.sin(0.6)], [np.cos(0.6), 0], [2 * np.cos(0.6), 0]]
    assert_allclose(slopes, expected, atol=1e-9)


H = qd.tensor(qd.sigmax(), qd.sigmax()) + 0.3 * qd.tensor(qd.sigmaz(), qd.eye(2))
A, JUMP = qd.embed(qd.sigmaz(), 0, (2, 2)), 0.5 * qd.embed(qd.sigmam(), 1, (2, 2))
TIMES, START = np.linspace(0, 2, 4), qd.basis(4, 0)
MEASURES = [
    lambda x, dims: qd.expect(A, x),
    lambda x, dims: qd.variance(A, x),
    lambda x, dims: qd.fidelity(x, np.eye(4) / 4),
    lambda x, dims: qd.fidelity(qd.bell(), x),
    lambda x, dims: qd.trace_distance(x, qd.bell()),
    lambda x, dims: qd.purity(x),
    lambda x, dims: qd.entropy(x),
    lambda x, dims: qd.concurrence(x),
    lambda x, dims: qd.ptrace(x, 1, dims),
    lambda x, dims: qd.negativity(x, 0, dims),
    lambda x, dims: qd.mutual_information(x, 0, 1, dims),
]


@pytest.mark.parametrize("is_open", [False, True])
def test_measures_at_every_saved_time(is_open, compilations):
    """There are as many times as levels, which a bare array could not tell from a matrix."""
    result = qd.mesolve(H, START, TIMES, [JUMP]) if is_open else qd.sesolve(H, START, TIMES)
    plain = [f(result, None) for f in MEASURES]
    assert not compilations
    traced = jax.jit(lambda result: [f(result, None) for f in MEASURES])(result)
    for f, at_once, compiled in zip(MEASURES, plain, traced, strict=True):
        assert_allclose(at_once, [f(x, (2, 2)) for x in np.asarray(result.states)], atol=1e-12)
        assert_allclose(compiled, at_once, atol=1e-7)


def test_measures_follow_the_axes_of_any_result():
    observables = {"A": qd.signals.Cosine(1.0, 2.0) * A}
    columns = qd.sesolve(H, np.eye(4, 3), TIMES, observables=observables)
    assert_allclose(qd.expect(observables["A"], columns), columns.expect["A"], atol=1e-12)
    drawn = qd.mcsolve(
        H, START, TIMES, [JUMP], key=KEY, ntraj=5, observables=observables, save_states=True
    )
    assert_allclose(qd.expect(observables["A"], drawn), drawn.samples["A"], atol=1e-12)
    assert qd.ptrace(drawn, 0).shape == (5, 4, 2, 2)
    halves = qd.ptrace(drawn, 0)
    assert_allclose(2 * qd.entropy(halves), qd.mutual_information(drawn, 0, 1), atol=1e-10)
    assert_allclose(qd.purity(qd.to_qutip(halves)[2]), qd.purity(halves)[2])
    with pytest.raises(ValueError, match="look like kets"):
        qd.expect(A, drawn.states)
    steady = qd.steadystate(H, [JUMP, A])
    assert_allclose(qd.ptrace(steady, 1), qd.ptrace(steady.state, 1, (2, 2)))
    # The second member fails, and leaves the first alone.
    batch = jax.vmap(lambda c: qd.mesolve(c * H, START, TIMES, [JUMP]))(np.array([1.0, np.nan]))
    entropies = np.asarray(qd.entropy(batch))
    assert_allclose(entropies[0], qd.entropy(qd.mesolve(H, START, TIMES, [JUMP])), atol=1e-7)
    assert np.isnan(entropies[1]).all()
    moving = qd.sesolve(qd.number(20), qd.coherent(20, 1.0), [0, np.pi / 2])
    assert_allclose(qd.wigner(moving, [0.0], [-(2**0.5)])[1], [[1 / np.pi]], atol=1e-7)


def test_results_that_hold_no_states_are_named():
    for result, cause in [
        (qd.sesolve(H, START, TIMES, save_states=False), "save_states=True"),
        (qd.propagator(H, TIMES, [JUMP]), "channels"),
        (qd.spectrum(H, [0.0], [JUMP, A], A), "Spectrum"),
    ]:
        with pytest.raises(ValueError, match=cause):
            qd.purity(result)
    with pytest.raises(ValueError, match="equally many"):
        qd.fidelity(qd.sesolve(H, START, TIMES), qd.sesolve(H, START, [0, 1]))
