"""Derivatives by terms beyond neighbours whose coefficient is zero: right, or refused."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chains import X, Z, all_up, neighbours, on_sites, random_chain
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import mps
from quantumdyn.operators import origins

NEAR, FAR = np.kron(np.kron(Z, Z), np.eye(2)), np.kron(np.kron(Z, np.eye(2)), Z)


def chain(sites):
    return -neighbours(Z, sites) - 0.9 * sum(on_sites(X, sites))


def final_z(H):
    sites = len(H.dims)
    seen = {"z": mps.Local(Z)}
    result = mps.evolve(H, all_up(sites), [0, 1], max_bond=4, tol=1e-6, observables=seen)
    return result.expect["z"][-1, 1]


def exact_slope(H, V):
    def value(p):
        ket = expm(-1j * np.array(H + p * V))[:, 0]
        return np.vdot(ket, np.array(on_sites(Z, len(H.dims))[1]) @ ket).real

    return (value(1e-5) - value(-1e-5)) / 2e-5


def block(matrix, sites):
    return qd.embed(qd.asoperator(matrix, dims=[2] * 3), 0, [2] * sites)


z, up = on_sites(Z, 6), on_sites(qd.sigmap(), 6)
DISTANT = {
    "a sum": lambda J: chain(6) + J * sum(z[i] @ z[i + 2] for i in range(4)),
    "a product": lambda J: chain(6) + J * z[0] @ z[2],
    "an adjoint": lambda J: chain(6) + qd.plus_hc(J * up[0] @ up[3].dag()),
    "a drive": lambda J: chain(6) + qd.signals.Cosine(1.0, 2.0) * (J * z[0] @ z[1] @ z[2]),
    "a block of a long chain": lambda J: chain(12) + qd.embed(J * qd.tensor(Z, X, Z), 0, [2] * 12),
}


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("name", DISTANT)
def test_a_distant_term_has_no_derivative_at_zero(name, derivative):
    with pytest.raises(ValueError, match="beyond two neighbouring sites"):
        jax.jit(derivative(lambda J: final_z(DISTANT[name](J))))(0.0)


@pytest.mark.medium
def test_neighbours_keep_their_derivative_at_zero():
    z, up = on_sites(Z, 4), on_sites(qd.sigmap(), 4)
    turn = qd.tensor(*[(X + Z) / 2**0.5] * 4)

    def terms(p, passed):
        field = qd.embed(jnp.array([[0, p[2]], [p[2], 0]]), 1, [2] * 4)
        hop, turned = qd.plus_hc(p[1] * up[1] @ up[2].dag()), turn @ (p[3] * z[1]) @ turn
        return [p[0] * z[0] @ z[1], hop, field @ z[2], turned, p[4] * passed[1] @ passed[2]]

    slopes = jax.jit(jax.grad(lambda p, passed: final_z(chain(4) + sum(terms(p, passed)))))
    wanted = [exact_slope(chain(4), V) for V in terms(np.ones(5), z)]
    np.testing.assert_allclose(slopes(np.zeros(5), z), wanted, atol=1e-5)


@pytest.mark.medium
def test_a_users_own_traced_matrix():
    def value(p):
        return final_z(chain(4) + block(p[0] * NEAR + p[1] * FAR, 4))

    near, far = jax.jit(jax.jacfwd(value))(np.zeros(2))
    assert near == pytest.approx(exact_slope(chain(4), block(NEAR, 4)), abs=1e-5) and np.isnan(far)
    with pytest.raises(ValueError, match="traced matrix on three or more sites"):
        jax.make_jaxpr(jax.grad(value))(np.zeros(2))


@pytest.mark.medium
def test_the_energy_of_a_long_chain_responds_to_a_distant_term():
    H = -neighbours(Z, 11) - 2.0 * sum(on_sites(X, 11))
    ket = qd.eigenstates(H, 1).states[:, 0]

    def energy(p):
        own = block(p[0] * FAR, 11) + qd.embed(p[1] * qd.tensor(Z, qd.eye(2), Z), 0, [2] * 11)
        return mps.ground_state(H + own, all_up(11), max_bond=12, tol=1e-3).energy

    slopes = jax.jit(jax.grad(energy))(np.zeros(2))
    np.testing.assert_allclose(slopes, qd.expect(block(FAR, 11), ket), atol=1e-4)


@pytest.mark.slow
def test_a_start_whose_rank_rises_has_the_right_derivative_or_nan():
    H = random_chain(np.random.default_rng(0), (2,) * 4)[0]
    turn, A = expm(-0.5j * np.array(H)), on_sites(Z, 4)[1]

    def value(tensors):
        result = mps.evolve(H, mps.MPS(tensors, [2] * 4), [0, 0.5], max_bond=4)
        return mps.expect(A, result.final)

    # |0000⟩ + ε|1111⟩ at ε = 0, with ε on the first site and then on the last.
    ghz, gradient = np.zeros((4, 2, 2, 2)), jax.jit(jax.grad(value))
    places = (0, 0, 1, 1), (1, 1, 1, 1), (2, 1, 1, 1), (3, 1, 1, 0)
    ghz[:, 0, 0, 0] = ghz[tuple(np.transpose(places))] = 1
    first, last = (gradient(jnp.asarray(ghz).at[x].set(0))[x] for x in places[::3])
    assert first == pytest.approx(2 * (turn.conj().T @ np.array(A) @ turn)[0, -1].real, abs=1e-4)
    assert np.isnan(last)


@pytest.mark.medium
def test_the_record_of_a_sum_ends_with_it():
    gc.collect()
    before = len(origins._origins)
    with jax.checking_leaks():
        jax.make_jaxpr(lambda J: sum(J * A for A in z).to_dense())(1.0)
    gc.collect()
    assert len(origins._origins) <= before
