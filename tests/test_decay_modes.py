"""The slowest modes of a Liouvillian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import N, X, Z, lindbladian, lowering, random_hermitian, random_matrix
from scipy.linalg import eigvals, expm

import quantumdyn as qd
from quantumdyn.linalg.host import rightmost

DOWN = lowering(2)


def cat(n, size=4.0, loss=0.01):
    a = qd.destroy(n)
    return {"H": 0 * a, "jumps": [a @ a - size, a], "rates": [1.0, loss]}


def slowest(H, jumps, k):
    values = eigvals(lindbladian(np.asarray(H), [np.asarray(L) for L in jumps]))
    return values[np.lexsort((values.imag, -values.real.round(9)))][:k]


def test_the_bit_flip_of_a_cat(compilations):
    found = qd.decay_modes(k=4, **cat(40))
    assert not compilations
    assert_allclose(found.rates, [0, 4.93e-8, 0.07989, 0.07989], rtol=5e-4)
    steady = qd.steadystate(**cat(40)).state
    assert found.ok and found.rates[0] == 0 and np.allclose(found.modes[0], steady, atol=1e-10)
    # Without the cut, a larger one would change nothing.
    assert abs(qd.decay_modes(k=2, near=0.0, **cat(90)).rates[1] - found.rates[1]) <= found.noise[1]


def test_a_cut_that_spoils_a_small_rate_is_flagged():
    with pytest.warns(qd.AccuracyWarning, match="top of the 22 levels"):
        found = qd.decay_modes(k=2, **cat(22))
    assert found.rates[1] > 2 * 4.93e-8 and found.modes[0, -1, -1].real < 1e-8


def test_a_damped_oscillator_in_the_lab():
    a = qd.destroy(30)
    found = qd.decay_modes(1e4 * a.dag() @ a, [a, a.dag()], 6, rates=[1.1, 0.1])
    exact = [0, -0.5 - 1e4j, -0.5 + 1e4j, -1, -1 - 2e4j, -1 + 2e4j]
    assert (abs(found.eigenvalues - np.array(exact)) <= found.noise + 1e-12).all()


@pytest.mark.parametrize("seed", range(3))
def test_all_modes_give_the_motion(seed):
    rng = np.random.default_rng(seed)
    H, L, rho = random_hermitian(rng, 3), random_matrix(rng, 3), random_matrix(rng, 3)
    general = qd.liouvillian(H, [L]) + 0.3j * qd.sprepost(L, H)
    for generator in (qd.liouvillian(H, [L]), general):
        found = qd.decay_modes(generator, [], 9)
        weights = np.einsum("kij,ji->k", found.left_modes, rho) * np.exp(0.7 * found.eigenvalues)
        exact = (expm(0.7 * np.asarray(generator)) @ rho.T.ravel()).reshape(3, 3).T
        assert_allclose(np.einsum("k,kij->ij", weights, found.modes), exact, atol=1e-12)
        assert (np.diff(found.rates) > -1e-12).all()


@pytest.mark.parametrize("searches", [True, False])
def test_a_slow_mode_that_oscillates_is_not_missed(searches, monkeypatch):
    """A qubit's coherence lies far from zero, behind many faster modes of a driven cavity."""
    if searches:
        monkeypatch.setattr(rightmost, "_LARGEST_DENSE", 0)
    q, a = qd.embed(DOWN, 0, [2, 9]), qd.embed(qd.destroy(9), 1, [2, 9])
    H = 12 * q.dag() @ q + 0.3 * (a + a.dag()) + 0.4 * qd.plus_hc(q.dag() @ a)
    jumps = [a, 0.1 * q]
    found = qd.decay_modes(H, jumps, 4)
    assert_allclose(found.eigenvalues, slowest(H, jumps, 4), atol=1e-10)
    assert abs(found.eigenvalues[1].imag) > 10
    assert abs(qd.decay_modes(H, jumps, 4, near=0.0).eigenvalues.imag).max() < 1


def test_a_search_that_cannot_finish_says_so(monkeypatch):
    monkeypatch.setattr(rightmost, "_LARGEST_DENSE", 0)
    monkeypatch.setattr(rightmost, "_MOST_SECONDS", 0.1)
    a = qd.destroy(20)
    with pytest.warns(qd.AccuracyWarning, match="could not be ruled out"):
        qd.decay_modes(a.dag() ** 2 @ a**2 + 0.5 * (a + a.dag()), [1e-3 * a], 2)


def test_what_is_conserved_or_too_slow_is_flagged():
    with pytest.warns(qd.AccuracyWarning, match="conserved, or is lost"):
        found = qd.decay_modes(0 * X, [X], 3)
    assert_allclose(found.eigenvalues, [0, 0, -2], atol=1e-14)
    assert_allclose(qd.decay_modes(Z, [Z], 3).eigenvalues, [0, 0, -2 - 2j], rtol=1e-14)


def test_an_exceptional_point_has_an_honest_noise():
    found = qd.decay_modes(X / 8, [DOWN], 4)
    assert (abs(found.eigenvalues - np.array([0, -0.5, -0.75, -0.75])) <= found.noise + 1e-15).all()


def test_bad_input():
    for k in (0, 5, 1.5):
        with pytest.raises(ValueError, match="`k` must be an integer from 1 to 4"):
            qd.decay_modes(Z, [DOWN], k)
    with pytest.raises(ValueError, match="must be constant"):
        qd.decay_modes(qd.signals.Cosine(1, 1) * X, [DOWN], 2)
    swept = qd.sweep(
        lambda rate: qd.decay_modes(Z, [DOWN], 2, rates=[rate]).rates[1], {"rate": [2.0, -1.0]}
    )
    assert swept.status.tolist() == [0, qd.Status.BAD_RATE]
    assert_allclose(swept.values, [1, np.nan])


@pytest.mark.medium
def test_the_slope_of_a_tiny_rate():
    def log_rate(size):
        return jnp.log(qd.decay_modes(k=2, **cat(30, size)).rates[1])

    difference = (log_rate(3.001) - log_rate(2.999)) / 0.002
    assert_allclose(jax.jit(jax.grad(log_rate))(3.0), difference, rtol=1e-5)


@pytest.mark.medium
@pytest.mark.parametrize(
    "derivative", [jax.jacrev, pytest.param(jax.hessian, marks=pytest.mark.slow)]
)
def test_derivatives_of_values_and_modes(derivative):
    def loss(x):
        found = qd.decay_modes(x * qd.sigmax() + 0.4 * qd.sigmaz(), [DOWN], 3)
        parts = (
            found.eigenvalues[2],
            found.modes[1, 0, 1],
            found.left_modes[2, 1, 0],
            found.modes[0, 1, 1],
        )
        return jnp.stack([part for z in parts for part in (z.real, z.imag)])

    below, at, above = (loss(x) for x in (0.6999, 0.7, 0.7001))
    exact = (above - below) / 2e-4 if derivative is jax.jacrev else (above - 2 * at + below) / 1e-8
    assert_allclose(jax.jit(derivative(loss))(0.7), exact, atol=1e-5)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.grad])
def test_a_degenerate_rate_has_a_derivative_unless_it_splits(derivative):
    def coherence(decay, detuning):
        return qd.decay_modes(detuning * qd.asoperator(N), [DOWN], 2, rates=[decay]).rates[1]

    assert_allclose(jax.jit(derivative(coherence, (0, 1)))(1.0, 0.0), [0.5, np.nan])


@pytest.mark.parametrize("lifetime", [1e-3, 1.0])
def test_a_cavity_in_the_lab_frame_and_in_seconds(lifetime):
    omega = 2 * np.pi * 5e9
    found = qd.decay_modes(omega * qd.number(20), [qd.destroy(20)], 4, rates=[1 / lifetime])
    assert found.ok
    assert_allclose(found.rates * lifetime, [0, 0.5, 0.5, 1], rtol=1e-4)
    assert_allclose(abs(found.eigenvalues.imag), [0, omega, omega, 0], rtol=1e-12, atol=1e-4)
