"""Master equations that are not in Lindblad form, and negative rates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
from references import (
    X,
    Z,
    frobenius_error,
    integrate,
    lindbladian,
    lowering,
    random_density,
    random_hermitian,
    random_matrix,
)
from scipy.linalg import expm, expm_frechet

import quantumdyn as qd
from quantumdyn import signals as s

DOWN, TIMES = qd.destroy(2), np.linspace(0, 2, 5)


def exponentiated(matrix, rho, times=TIMES):
    return np.array([(expm(matrix * t) @ rho.T.ravel()).reshape(rho.shape).T for t in times])


def by_hand(H, *jumps):
    """A Liouvillian that does not know that it is one."""
    S = -1j * (qd.spre(H) - qd.spost(H))
    for L in jumps:
        S += qd.sprepost(L, L.dag()) - (qd.spre(L.dag()) @ qd.spre(L) + qd.spost(L.dag() @ L)) / 2
    return S


def test_lindblad_form_goes_the_usual_way():
    H, options = Z + s.Cosine(1.0, 2.0) * X, {"observables": {"z": Z}}
    usual = qd.mesolve(H, [0, 1], TIMES, [DOWN, Z], rates=[0.5, 0.1], **options)
    decay = qd.liouvillian(None, [DOWN])
    for first, jumps in ((qd.liouvillian(H) + 0.5 * decay, [Z]), (H, [decay / 2, Z])):
        rates = [1, 0.1][-len(jumps) :]
        result = qd.mesolve(first, [0, 1], TIMES, jumps, rates=rates, **options)
        assert np.allclose(result.expect["z"], usual.expect["z"], rtol=0, atol=1e-13)
    closed = qd.propagator(qd.liouvillian(X), [0, 1]).final
    assert np.allclose(closed, expm(lindbladian(X, [0 * X])), rtol=0, atol=1e-8)


@pytest.mark.parametrize("seed", range(6))
def test_any_map_is_solved_within_its_error_and_compiles_nothing(seed, compilations):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([2, 3, 6]))
    A, B, C, rho = (random_matrix(rng, n) / n**0.5 for _ in range(4))
    S = qd.sprepost(A, B) + qd.spre(C) + qd.liouvillian(random_hermitian(rng, n), [B])
    result = qd.mesolve(S, rho, TIMES, observables={"z": np.diag(np.arange(n)), "A": A})
    exact = exponentiated(np.asarray(S), rho)
    sizes = np.maximum(np.linalg.norm(exact, axis=(1, 2)), np.linalg.norm(rho))
    misses = np.linalg.norm(np.asarray(result.states) - exact, axis=(1, 2)) / sizes
    channel = qd.propagator(S, TIMES, save_states=False)
    assert compilations == []
    assert misses.max() <= result.error + 1e-14 and result.ok and channel.ok
    assert np.allclose(result.expect["A"], np.trace(A @ exact, axis1=1, axis2=2))
    assert np.allclose(result.expect["z"], exact.diagonal(0, 1, 2) @ np.arange(n))
    assert np.allclose(channel.final, expm(2 * np.asarray(S)))


def test_a_counting_field_under_a_drive():
    L = lowering(2)
    S = qd.liouvillian(s.Cosine(1.0, 2.0) * X, [DOWN]) + (1j - 1) * qd.sprepost(DOWN, DOWN.dag())
    result = qd.mesolve(S, [0, 1], TIMES, observables={"one": np.eye(2)}, tol=1e-9)

    def generator(t):
        return 1j * (lindbladian(np.cos(2 * t) * X, [L]) + (1j - 1) * np.kron(L, L))

    exact = integrate(generator, [0, 0, 0, 1], TIMES).reshape(-1, 2, 2).swapaxes(1, 2)
    traces = np.trace(exact, axis1=1, axis2=2)
    assert frobenius_error(result.states, exact) < 1e-9 and abs(traces.imag).max() > 0.1
    assert np.allclose(result.expect["one"], traces, rtol=0, atol=2e-9)
    assert np.isclose(result.stats["trace_drift"], abs(traces - 1).max())


def test_values_are_real_where_that_is_known():
    theirs = qutip.liouvillian(qutip.sigmax(), [qutip.destroy(2)])
    usual = qd.mesolve(X, [0, 1], TIMES, [DOWN], observables={"z": Z}).expect["z"]
    for S in (theirs, by_hand(X, DOWN)):
        values = qd.mesolve(S, [0, 1], TIMES, observables={"z": Z}).expect["z"]
        assert values.dtype == float and np.allclose(values, usual, rtol=0, atol=3e-8)


def test_gain_that_amplifies_rounding_is_not_ok():
    # The state starts in the decaying mode alone, and rounding feeds the growing one.
    turn = expm(0.3j * X + 0.2j * Z)
    S = qd.spre(turn @ Z @ turn.conj().T)
    with pytest.warns(qd.AccuracyWarning):
        result = qd.mesolve(S, turn[:, 1], [0, 30])
    assert np.linalg.norm(result.final) <= result.error


def test_a_full_top_level_is_flagged_and_no_other():
    a, n = qd.destroy(8), qd.number(8)
    x, vacuum, top = a + a.dag(), qd.basis(8, 0), qd.basis(8, 7)
    q = qutip.destroy(8)
    usual = jax.jit(lambda: qd.mesolve(x, vacuum, [0, 1], [a]))()
    for S in (by_hand(x, a), qutip.liouvillian(q + q.dag(), [q])):
        with pytest.warns(qd.AccuracyWarning, match="8 levels of the oscillator"):
            result = qd.mesolve(S, vacuum, [0, 2])
        assert result.status == qd.Status.TRUNCATED
        share = qd.mesolve(S, vacuum, [0, 1]).stats["top_level"]
        assert np.isclose(share, usual.stats["top_level"], rtol=1e-3)
    for S in (by_hand(n, a.dag()), qutip.liouvillian(qutip.num(8), [q.dag()])):
        with pytest.warns(qd.AccuracyWarning, match="top"):
            qd.mesolve(S, vacuum, [0, 2])
    for S in (by_hand(n, a), qutip.liouvillian(qutip.num(8), [q]), by_hand(qd.exact_cut(x))):
        assert qd.mesolve(S, top, [0, 2]).ok
    assert qd.propagator(by_hand(0.1 * x, a), [0, 1]).ok


@pytest.mark.both_engines
def test_the_top_level_is_watched_between_save_times():
    a = qd.destroy(8)
    there_and_back = s.Piecewise([0, 1, 2], [2.0, -2.0]) * by_hand(a + a.dag()) - 0.01
    with pytest.warns(qd.AccuracyWarning, match="top"):
        result = qd.mesolve(there_and_back, qd.basis(8, 0), [0, 2], observables={"a": a @ a.dag()})
    assert np.isclose(result.expect["a"][-1], np.exp(-0.02))
    assert abs(result.final[7, 7]) < 1e-8


def test_derivatives_and_sweeps():
    a, rho = qd.destroy(6), np.diag(np.eye(6)[1])
    base, tilt = qd.liouvillian(0.1 * (a + a.dag()), [a]), qd.sprepost(a, a.dag())

    def photons(g):
        return qd.mesolve(base + g * tilt, rho, [0, 1], observables={"n": qd.number(6)}).expect["n"]

    change = expm_frechet(np.asarray(base - 0.3 * tilt), np.asarray(tilt))[1] @ rho.ravel()
    slope = jax.jit(jax.grad(lambda g: photons(g)[-1]))(-0.3)
    assert np.isclose(slope, change[::7].real @ np.arange(6), rtol=0, atol=1e-8)
    push = by_hand(a + a.dag())
    swept = qd.sweep(
        lambda g: qd.mesolve(g * push, rho, [0, 1]).final[0, 0], {"g": [0.1, 2, np.nan]}
    )
    assert swept.status.tolist() == [0, qd.Status.TRUNCATED, qd.Status.BAD_OPERATOR]


def test_correlation():
    rng = np.random.default_rng(0)
    A, B, C = (random_matrix(rng, 2) for _ in range(3))
    S, rho = by_hand(X, DOWN) + 0.3 * qd.sprepost(A, Z), random_density(rng, 2)
    found = qd.correlation(S, rho, TIMES, [], A, B, C=C, times=[0, 1])
    matrix = np.asarray(S)
    kicked = [exponentiated(matrix, B @ x @ C) for x in exponentiated(matrix, rho, [0, 1])]
    exact = np.trace(A @ np.array(kicked), axis1=2, axis2=3)
    assert found.ok and abs(found.values - exact).max() <= found.noise + 1e-13


@pytest.mark.both_engines
def test_eternal_non_markovianity():
    # With the rates 1, 1 and -tanh t, ⟨X⟩ = (1 + exp(-2t)) / 2 and ⟨Z⟩ = exp(-2t).
    jumps = [qd.sigmax(), qd.sigmay(), qd.sigmaz()]
    rates = [0.5, 0.5, s.Function(lambda t: -jnp.tanh(t) / 2)]
    rho, seen = (np.eye(2) + 0.6 * X + 0.8 * Z) / 2, {"x": X, "z": Z}
    result = qd.mesolve(
        0 * Z, rho, TIMES, jumps, rates=rates, negative_rates=True, observables=seen
    )
    decay = np.exp(-2 * TIMES)
    assert np.allclose(result.expect["x"], 0.3 * (1 + decay), rtol=0, atol=2e-8)
    assert np.allclose(result.expect["z"], 0.8 * decay, rtol=0, atol=2e-8)


def test_a_negative_rate_must_be_meant_and_its_gain_is_followed():
    for H, jumps, rates in (
        (Z, [DOWN], [-1.0]),
        (Z, [DOWN], [s.Cosine(1.0, 3.0)]),
        (qd.liouvillian(Z, [DOWN], rates=[-1.0]), [], None),
    ):
        with pytest.raises(qd.BadValueError, match="negative_rates=True"):
            qd.mesolve(H, [0, 1], TIMES, jumps, rates=rates)
    channel = qd.propagator(X, [0, 1], [DOWN], rates=[-1.0], negative_rates=True).final
    exact = expm(2 * lindbladian(X, [0 * X]) - lindbladian(X, [lowering(2)]))
    assert np.allclose(channel, exact, rtol=0, atol=3e-8)
    # Decay and its undoing, which brings back what rounding left of the start.
    undone, rho = s.Piecewise([0, 1, 2], [30.0, -30.0]), (np.eye(2) + 0.6 * Z) / 2
    with pytest.warns(qd.AccuracyWarning):
        result = qd.mesolve(0 * Z, rho, [0, 2], [X / 2**0.5], rates=[undone], negative_rates=True)
    assert np.linalg.norm(result.final - rho) <= result.error * np.linalg.norm(rho)


def test_what_could_not_be_watched_is_refused():
    grid = qd.grid.Grid(x=(-3, 3, 8))
    with pytest.raises(ValueError, match="on a grid"):
        qd.propagator(qd.spre(qd.grid.momentum(grid)), TIMES)
    N = qd.number(2)
    H = qd.RotatingFrame(N, 30).hamiltonian(30 * N + s.Cosine(0.1, 24) * X, cutoff=3)
    with pytest.raises(ValueError, match="`cutoff`"):
        qd.propagator(by_hand(H), TIMES)
    assert qd.mesolve(qd.liouvillian(H) - 0.1, [1, 0], [0, 100]).ok
    with pytest.warns(qd.AccuracyWarning, match="resonant"):
        qd.mesolve(qd.liouvillian(H - 6 * N) - 0.1, [1, 0], [0, 100])
