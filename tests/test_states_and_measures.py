import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
from numpy.testing import assert_allclose
from references import Z, random_ket, random_matrix

import quantumdyn as qd


def random_dm(rng, n, rank=None):
    root = random_matrix(rng, n, rank)
    return root @ root.conj().T / np.linalg.norm(root) ** 2


def test_named_states_are_qutips():
    assert_allclose(qd.basis((2, 3), (1, 2)), qutip.basis([2, 3], [1, 2]).full()[:, 0])
    assert_allclose(qd.tensor(qd.basis(2, 1), qutip.basis(3, 0)), np.eye(6)[3])
    cut = qd.thermal_dm(6, 0.7, exact_cut=True)
    assert_allclose(cut, qutip.thermal_dm(6, 0.7).full(), atol=1e-15)
    for alpha in (0.3j, -2 + 1j):
        expected = qutip.coherent(40, alpha, method="analytic").full()[:, 0]
        assert_allclose(qd.coherent(40, alpha), expected, atol=1e-14)
    assert_allclose(qd.coherent(3, 0), [1, 0, 0])
    assert_allclose(qd.expect(qd.number(3000), qd.coherent(3000, 45.0)), 45**2, rtol=1e-11)


def test_a_level_out_of_range_is_never_a_state():
    with pytest.raises(ValueError, match="`k`"):
        qd.basis(3, 3)
    kets = jax.vmap(lambda k: qd.basis(2, k))(np.array([1, 2]))
    assert_allclose(kets[0], [0, 1])
    assert np.isnan(kets[1]).all()


def test_expect():
    rng = np.random.default_rng(0)
    a, ket, rho = random_matrix(rng, 4), random_ket(rng, 4), random_dm(rng, 4)
    for state in (ket, ket[:, None], qutip.Qobj(ket), qd.ket2dm(ket)):
        assert_allclose(qd.expect(a, state), ket.conj() @ a @ ket)
    assert_allclose(qd.expect(a, rho), np.trace(a @ rho))
    assert qd.expect(Z, [1, 0]).dtype == np.float64
    assert np.isnan(qd.expect(qd.asoperator(a, hermitian=True), ket))
    with pytest.raises(ValueError, match="`state`"):
        qd.expect(a, np.ones((4, 3)))


def test_fidelity_is_the_square_of_qutips():
    rng = np.random.default_rng(1)
    states = [random_ket(rng, 5), random_ket(rng, 5), random_dm(rng, 5), random_dm(rng, 5)]
    for a in states:
        for b in states:
            expected = qutip.fidelity(qutip.Qobj(a), qutip.Qobj(b)) ** 2
            assert_allclose(qd.fidelity(a, b), expected, atol=1e-7)
    assert_allclose(qd.fidelity(qd.ket2dm(states[0]), states[2]), qd.fidelity(*states[::2]), 1e-13)


def test_fidelity_of_a_pure_state_with_itself_in_single_precision(single):
    rho = qd.ket2dm(random_ket(np.random.default_rng(2), 64))
    assert abs(qd.fidelity(rho, rho) - 1) < 2e-6


@pytest.mark.medium
def test_derivative_of_the_fidelity_at_rank_one():
    def fidelity(theta):
        return qd.fidelity(
            qd.ket2dm(jnp.array([jnp.cos(theta), jnp.sin(theta)])), np.diag([0.7, 0.3])
        )

    thetas = np.linspace(0, np.pi, 41)
    assert_allclose(jax.vmap(jax.grad(fidelity))(thetas), -0.4 * np.sin(2 * thetas), atol=1e-13)


def test_partial_trace_keeps_the_order_asked_for():
    rng = np.random.default_rng(3)
    a, b, c = (random_dm(rng, n) for n in (2, 3, 4))
    assert_allclose(qd.ptrace(qd.tensor(a, b, c), (2, 1), (2, 3, 4)), np.kron(c, b), atol=1e-15)
    ket = qutip.Qobj(random_ket(rng, 24), dims=[[2, 3, 4], [1]])
    assert_allclose(qd.ptrace(ket, [0, 2]), ket.ptrace([0, 2]).full(), atol=1e-15)
    with pytest.raises(ValueError, match="`keep`"):
        qd.ptrace(ket, [0, 0])


def test_a_square_stack_of_kets_does_not_pass_for_a_density_matrix():
    with pytest.raises(ValueError, match="rows look like kets"):
        qd.expect(Z, [[1, 0], [0.6, 0.8j]])
