import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import finite_difference, random_hermitian
from scipy import sparse
from test_many_body import ising, on_sites

import quantumdyn as qd


def ising_levels(count, field):
    """The lowest four, from the energies of the free fermions."""
    chain = field * np.eye(count) + np.eye(count, k=1)
    modes = np.sort(np.linalg.svd(chain, compute_uv=False))
    return np.sort([0, modes[0], modes[1], modes[2], modes[0] + modes[1]])[:4] * 2 - modes.sum()


@pytest.mark.medium
@pytest.mark.parametrize("count", [6, 11])
def test_ising_levels_and_their_derivatives(count):
    def energies(field):
        return qd.eigenstates(ising(count, field), 4).energies

    def exact(field):
        return ising_levels(count, field)

    fields = np.array([0.3, 1.4])
    assert_allclose(jax.vmap(energies)(fields), [exact(h) for h in fields], rtol=0, atol=1e-11)
    assert_allclose(jax.jacrev(energies)(1.4), finite_difference(exact, 1.4), atol=1e-8)
    curvature = jax.jit(jax.grad(jax.grad(lambda h: energies(h)[0])))(1.4)
    assert_allclose(
        curvature, finite_difference(lambda h: finite_difference(exact, h), 1.4)[0], atol=1e-6
    )


@pytest.mark.medium
@pytest.mark.parametrize("n", [40, 600])
def test_states_of_a_complex_matrix_and_their_derivatives(n):
    rng = np.random.default_rng(n)
    A, B, seen = (
        np.diag(np.arange(n) / 10) + random_hermitian(rng, n),
        *(random_hermitian(rng, n) for _ in "BC"),
    )
    found, (values, vectors) = qd.eigenstates(A, 3), np.linalg.eigh(A)
    higher = np.linalg.norm(vectors[:, 3:].conj().T @ found.states, axis=0)
    assert higher.max() <= found.error + 1e-14
    assert (abs(found.energies - values[:3]) <= found.residuals + 1e-13).all()
    assert_allclose(found.states.conj().T @ found.states, np.eye(3), atol=1e-12)

    def ours(c):
        return qd.expect(seen, qd.eigenstates(A + c * qd.asoperator(B), 3).states[:, 1])

    others, ket = np.delete(vectors, 1, axis=1), vectors[:, 1]
    moved = others @ (others.conj().T @ B @ ket / (values[1] - np.delete(values, 1)))
    assert_allclose(jax.grad(ours)(0.0), 2 * np.vdot(ket, seen @ moved).real, atol=1e-8)


@pytest.mark.medium
@pytest.mark.parametrize("k", [2, 13])
def test_a_level_that_is_more_degenerate_than_the_block_is_wide(k):
    H = sum(on_sites(qd.sigmax(), 11))
    levels = qd.eigenstates(H, k)
    assert_allclose(levels.energies, ([-11] + [-9] * 11 + [-7])[:k], rtol=0, atol=1e-11)
    assert_allclose(H @ levels.states, levels.states * levels.energies, atol=1e-8)
    assert_allclose(levels.states.conj().T @ levels.states, np.eye(k), atol=1e-12)
    assert_allclose(jax.grad(lambda c: qd.eigenstates(c * H, k).energies[1])(1.0), -9)


@pytest.mark.medium
def test_a_dense_band_far_above_an_isolated_level():
    n = 700
    H = sparse.diags([-np.ones(n - 1), -40 * np.eye(n)[0], -np.ones(n - 1)], [-1, 0, 1])
    assert_allclose(qd.eigenstates(H, 4).energies, np.linalg.eigvalsh(H.toarray())[:4], atol=1e-11)
    with pytest.warns(qd.AccuracyWarning, match="max_steps"):
        assert 50 <= qd.eigenstates(H, 4, max_steps=50).stats["steps"] < 150


@pytest.mark.medium
def test_a_cluster_wider_than_the_block_is_not_passed_off_as_resolved():
    H = qd.tensor(ising(5, 1.5), qd.eye([2] * 5)) + 1e-6 * sum(on_sites(qd.sigmax(), 10)[5:])
    with pytest.warns(qd.AccuracyWarning, match="ask for more"):
        qd.eigenstates(H, 1, tol=1e-4, max_steps=2000)


@pytest.mark.medium
@pytest.mark.parametrize("points", [512, 1024])
def test_a_gap_far_below_the_range_still_counts_in_single_precision(points):
    grid = qd.grid.Grid(x=(-8, 8, points))
    H, x = (
        qd.grid.hamiltonian(grid, lambda x: np.minimum((x**2 - 2.25) ** 2 / 2, 100)),
        qd.grid.position(grid),
    )

    def dipole(force):
        return qd.expect(x, qd.eigenstates(H - force * x, 1, tol=1e-2).states[:, 0])

    values, vectors = np.linalg.eigh(np.asarray(H).real)
    elements = vectors[:, 1:].T @ (grid.coords["x"] * vectors[:, 0])
    with qd.precision("single"):
        found = float(jax.grad(dipole)(0.0))
    assert_allclose(found, 2 * (elements**2 / (values[1:] - values[0])).sum(), rtol=0.05)


@pytest.mark.medium
def test_single_precision(single):
    assert_allclose(qd.eigenstates(ising(11), 4).energies, ising_levels(11, 0.9), atol=2e-5)


@pytest.mark.medium
def test_bad_input():
    with pytest.raises(ValueError, match="Hermitian"):
        qd.eigenstates(qd.destroy(3), 1)
    with pytest.raises(ValueError, match="from 1 to 3"):
        qd.eigenstates(qd.number(3), 4)
    with pytest.raises(ValueError, match=r"H\(t\)"):
        qd.eigenstates(qd.signals.Cosine(1, 1) * qd.sigmax(), 1)
    solve = jax.jit(lambda matrix: qd.eigenstates(matrix, 1))
    assert solve(jnp.triu(jnp.ones((3, 3)))).status == qd.Status.NOT_HERMITIAN
    failed = jax.jit(lambda h: qd.eigenstates(ising(11, h), 1))(np.nan)
    assert failed.status == qd.Status.BAD_OPERATOR and np.isnan(failed.energies).all()
