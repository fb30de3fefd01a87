"""Small things that must not be taken for rounding, and arrays that must not pass for states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
from numpy.testing import assert_allclose
from references import X, Z, lowering, random_density, random_hermitian, random_ket
from scipy import sparse

import quantumdyn as qd


def test_a_small_loss_beside_a_large_energy(single):
    E = 1e5 - 0.01j
    result = qd.sesolve(jnp.array([[E, 1], [1, E]]), qd.basis(2, 0), [0, 5])
    assert result.ok
    assert_allclose(np.linalg.norm(result.final) ** 2, np.exp(-0.1), atol=1e-4)


@pytest.mark.parametrize("n", [2, 5, 100])
def test_what_counts_as_hermitian_in_single_precision(single, n):
    hopping, last = np.eye(n, k=1) + np.eye(n, k=-1), np.diag(np.arange(n) == n - 1)
    ladder = hopping + 1e5 * np.diag(np.arange(n))
    for matrix in (ladder - 0.01j * last, ladder + 0.01 * np.eye(n, k=n - 1)):
        assert not qd.asoperator(matrix.astype(np.complex64)).hermitian
        assert not qd.asoperator(sparse.csr_matrix(matrix.astype(np.complex64))).hermitian
    assert qd.asoperator(ladder.astype(np.complex64)).hermitian
    for seed in range(5):
        H = random_hermitian(np.random.default_rng(seed), n).astype(np.complex64)
        energies, vectors = np.linalg.eigh(H)
        assert qd.asoperator((vectors * energies) @ vectors.conj().T).hermitian
        assert n == 2 or qd.asoperator(vectors.conj().T @ H @ vectors).hermitian


@pytest.mark.medium
@pytest.mark.parametrize(("n", "share"), [(1024, 5e-3), (256, 3e-4)])
def test_a_little_white_noise_on_a_pure_state(single, n, share):
    ket = random_ket(np.random.default_rng(0), n)
    pure, white = np.outer(ket, ket.conj()), np.eye(n) / n
    small, large = share / n, 1 - share + share / n
    entropy = -large * np.log(large) - (n - 1) * small * np.log(small)
    # Each of the n small eigenvalues is off by up to a rounding of the large one.
    assert_allclose(qd.entropy((1 - share) * pure + share * white), entropy, atol=n * 2.0**-24)
    if n > 256:
        return
    assert abs(qd.entropy(pure)) < 2e-5
    slope = jax.grad(lambda p: qd.entropy((1 - p) * pure + p * white))(share)
    assert_allclose(slope, (1 - 1 / n) * np.log(large / small), rtol=1e-3)
    noisy = (1 - share) * pure + share * white
    exact = (np.sqrt(large) + (n - 1) * np.sqrt(small)) ** 2 / n
    assert_allclose(qd.fidelity(noisy, white), exact, rtol=1e-3)
    assert_allclose(qd.fidelity(noisy, noisy), 1, atol=1e-5)
    other = np.diag(np.arange(n) == 0)
    exact = np.abs(np.linalg.eigvalsh(noisy - other)).sum() / 2
    assert_allclose(qd.trace_distance(noisy, other), exact, atol=1e-5)


MEASURES = {
    "expect": lambda state: qd.expect(Z, state),
    "fidelity": lambda state: qd.fidelity(state, qd.basis(2, 0)),
    "purity": qd.purity,
    "entropy": qd.entropy,
    "ptrace": lambda state: qd.ptrace(state, 0, [2]),
    "trace_distance": lambda state: qd.trace_distance(qd.basis(2, 0), state),
    "wigner": lambda state: qd.wigner(state, [0.0], [0.0]),
}


@pytest.mark.parametrize("name", MEASURES)
def test_kets_at_two_times_are_not_a_density_matrix(name):
    measure, turned = MEASURES[name], np.array([[1, 0], [0.6, -0.8j]])
    for kets in (turned, np.eye(2), turned * [[1], [0.5]], np.diag([1, 0.5])):
        with pytest.raises(ValueError, match=r"look like kets.*jax\.vmap"):
            measure(jnp.asarray(kets))
    with pytest.raises(ValueError, match="look like kets"):
        jax.jit(lambda: measure(turned))()
    assert_allclose(jax.vmap(measure)(turned)[1], measure(turned[1]), atol=1e-14)
    assert_allclose(measure(np.diag([1 - 1e-14, 1e-14])), measure([1, 0]), atol=1e-12)


def test_matrices_that_are_not_states():
    kicked = lowering(2) @ random_density(np.random.default_rng(0), 2)
    assert_allclose(qd.expect(Z, kicked), np.trace(Z @ kicked))
    assert_allclose(qd.expect(X, qd.asoperator(X)), 2)
    with pytest.raises(ValueError, match="not Hermitian"):
        qd.purity(kicked)


def test_factors_that_do_not_fit():
    pair = qutip.basis([3, 2], [1, 0])
    for state in (pair, qd.asoperator(pair.proj())):
        with pytest.raises(ValueError, match=r"one oscillator.*ptrace"):
            qd.wigner(state, [0.0], [0.0])
        assert_allclose(qd.wigner(qd.ptrace(state, 0), [0.0], [0.0]), -1 / np.pi)
    with pytest.raises(ValueError, match="same dims"):
        qd.fidelity(pair, qutip.basis([2, 3], [1, 0]))


def test_measures_that_are_far_too_large():
    ket, line = np.full(2**20, 2.0**-10), np.zeros(10**6)
    for measure in (
        lambda: qd.ptrace(ket, range(19), [2] * 20),
        lambda: qd.wigner(ket, [0.0], [0.0]),
        lambda: qd.wigner([1, 0], line, line),
        lambda: qd.entropy(sparse.eye(2**20) / 2**20),
        lambda: qd.trace_distance(ket, sparse.eye(2**20) / 2**20),
    ):
        with pytest.raises(qd.TooLargeError):
            measure()
    assert_allclose(qd.trace_distance(ket, qd.basis(2**20, 0)), np.sqrt(1 - 2.0**-20))


def test_the_distance_of_kets():
    rng = np.random.default_rng(0)
    a, b = 2 * random_ket(rng, 5), random_ket(rng, 5)
    assert_allclose(qd.trace_distance(a, b), qd.trace_distance(a, np.outer(b, b.conj())))
    assert_allclose(qd.trace_distance([1, 0], [1, 1e-12]), 1e-12)
    assert qd.trace_distance(b, b) == 0
