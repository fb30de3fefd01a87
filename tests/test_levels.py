"""The error of levels, the lowest level from any start, cuts, and levels that a change splits."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import X, Y, Z, random_hermitian
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import grid as g


def distances(states, exact):
    """The norm of what each state has in other levels."""
    states = np.asarray(states, complex)
    return np.linalg.norm(states - exact * (exact.conj() * states).sum(0), axis=0)


def quietly(H, k, **options):
    return jax.jit(lambda: qd.eigenstates(H, k, **options))()


def double_well(tilt, points=256):
    return g.hamiltonian(g.Grid(x=(-8, 8, points)), lambda x: (x**2 - 9) ** 2 / 8 + tilt * x)


@pytest.mark.medium
@pytest.mark.parametrize("tilt", [1e-3, 1e-4, 1e-5])
def test_a_small_gap_in_single_precision(tilt):
    H = double_well(tilt)
    energies, states = np.linalg.eigh(np.asarray(H))
    with qd.precision("single"):
        found = jax.tree.map(np.asarray, quietly(H, 2))
    # The manual promises 30 roundings of the energies. Only the widest gap resolves the states.
    assert_allclose(
        np.diff(found.energies), np.diff(energies[:2]), atol=30 * 2.0**-24 * energies[0]
    )
    assert tilt == 1e-3 or not found.ok
    assert distances(found.states, states[:, :2]).max() <= found.error
    assert_allclose(qd.eigenstates(H, 2).energies, energies[:2], atol=1e-11)


def random_spins(count, seed):
    rng, dims = np.random.default_rng(seed), [2] * count
    x, z = ([qd.embed(A, i, dims) for i in range(count)] for A in (X, Z))
    fields = sum(rng.normal() * a for a in x + z)
    return fields + sum(rng.normal() * z[i] @ z[i + 1] for i in range(count - 1))


@pytest.mark.medium
@pytest.mark.parametrize("count", [6, 10])
@pytest.mark.parametrize("k", [1, 4])
def test_the_error_covers_the_truth_in_single_precision(single, count, k):
    for seed in range(5):
        H = random_spins(count, seed)
        found = qd.eigenstates(H, k, tol=1e-2 if count == 6 else 1e-3)
        true = distances(found.states, np.linalg.eigh(np.asarray(H).real)[1][:, :k]).max()
        assert true <= found.error <= max(100 * true, 5e-4 * (count == 10))


def test_a_large_common_energy_in_single_precision(single):
    matrix = random_hermitian(np.random.default_rng(0), 8)
    found = qd.eigenstates(matrix + 1e6 * np.eye(8), 2)
    assert distances(found.states, np.linalg.eigh(matrix)[1][:, :2]).max() <= found.error


@pytest.mark.parametrize("precision", ["single", "double"])
def test_degenerate_levels_do_not_alarm(precision):
    energies = np.repeat([0.0, 1, 3], [8, 2, 10])
    for seed in range(6):
        turn = expm(3j * seed * random_hermitian(np.random.default_rng(seed), 20))
        H = (turn * energies) @ turn.conj().T
        for k in (1, 9, 20):
            with qd.precision(precision):
                found = np.asarray(qd.eigenstates((H + H.conj().T) / 2, k).energies)
            assert_allclose(found, energies[:k], atol=5e-6 if precision == "single" else 1e-14)


@pytest.mark.medium
@pytest.mark.parametrize("points", [256, 1024])
def test_a_wall_that_drowns_the_low_levels_is_right_or_flagged(points):
    grid = g.Grid(x=(-8, 8, points))
    H = g.hamiltonian(grid, lambda x: x**2 / 2 + 1e20 * (abs(x) > 7))
    found = quietly(H, 2, max_steps=500)
    assert found.error > 1e-3 or np.allclose(found.energies, [0.5, 1.5])


@pytest.mark.medium
@pytest.mark.parametrize("points", [128, 600])
def test_relaxation_leaves_the_wrong_well(points):
    grid = g.Grid(x=(-8, 8, points))
    H = g.hamiltonian(grid, lambda x: (x**2 - 16) ** 2 / 8 + 0.03 * x)
    start, exact = g.gaussian(grid, 4, 0.35), np.linalg.eigvalsh(np.asarray(H))
    assert_allclose(exact[:2], [1.866, 2.103], atol=1e-3)
    assert_allclose(g.relax(H, start).energy, exact[0], atol=1e-10)
    if points == 128:
        assert_allclose(g.relax(H, start, keep_sector=True).energy, exact[1], atol=1e-10)


def test_relaxation_from_another_symmetry_and_into_a_degenerate_level():
    grid = g.Grid(x=(-8, 8, 128))
    H, odd = g.hamiltonian(grid, lambda x: x**2 / 2), grid.coords["x"] * g.gaussian(grid, 0, 0.7)
    assert_allclose(g.relax(H, odd).energy, 0.5)
    H = g.hamiltonian(grid, lambda x: (x**2 - 25) ** 2 / 8)
    for side in (-5, 5):
        state = g.relax(H, g.gaussian(grid, side, 0.35)).state
        assert_allclose(qd.expect(g.position(grid), state), side, atol=0.05)


@pytest.mark.medium
def test_levels_that_reach_the_edge_of_a_grid():
    H = g.hamiltonian(grid := g.Grid(x=(-3, 3, 64)), lambda x: x**2 / 2)
    with pytest.warns(qd.AccuracyWarning, match="ends of the grid"):
        assert not qd.eigenstates(H, 8).ok
    with pytest.warns(qd.AccuracyWarning, match="ends of the grid"):
        assert not g.relax(H / 1, g.gaussian(grid, 0, 0.4)).ok
    H = g.hamiltonian(g.Grid(x=(-8, 8, 64)), lambda x: x**2 / 2)
    assert_allclose(qd.eigenstates(H, 8).energies, np.arange(8) + 0.5)


def test_levels_that_reach_the_top_of_an_oscillator():
    a, n = qd.destroy(12), qd.number(12)
    shifted = n + 0.5 * (a + a.dag())
    assert qd.eigenstates(shifted, 3).ok and qd.eigenstates(shifted, 12).ok
    for H, k in ((shifted, 11), (n + 3 * (a + a.dag()), 3), (n + 3 * (a + a.dag()), 12)):
        with pytest.warns(qd.AccuracyWarning, match="top of the 12 levels"):
            assert qd.eigenstates(H, k).status == qd.Status.TRUNCATED
    b, m = qd.destroy(5), qd.number(5)
    transmon = 5 * m - 0.15 * m @ (m - 1) + 0.02 * (b + b.dag())
    assert qd.eigenstates(transmon, 4).ok and qd.eigenstates(transmon, 5).ok


@pytest.mark.medium
def test_a_level_that_a_change_splits():
    static = np.kron(X, np.eye(2))

    def levels(x):
        H = x[0] * qd.asoperator(static) + x[1] * qd.asoperator(np.kron(np.eye(2), Z))
        return qd.eigenstates(H, 2)

    point = np.array([1.0, 0.0])
    slopes = jax.jit(jax.jacfwd(lambda x: levels(x).energies))(point)
    assert_allclose(slopes, [[-1, np.nan]] * 2)

    def losses(x):
        found = levels(x)
        spins = jax.vmap(lambda ket: qd.expect(np.kron(np.eye(2), Y + X), ket))(found.states.T)
        return jax.numpy.stack([found.energies[0], spins[0], found.energies.sum(), spins.sum()])

    slopes = jax.jit(jax.jacrev(losses))(point)
    assert_allclose(slopes, [[-1, np.nan], [0, np.nan], [-2, 0], [0, 0]], atol=1e-14)


@pytest.mark.medium
@pytest.mark.parametrize("precision", ["double", "single"])
def test_a_loss_that_is_stationary_in_a_symmetric_basis_has_no_derivative(precision):
    one = np.eye(2)
    change = (np.kron(one + X, X) + np.kron(X, one)).real
    flips, signs = np.kron(one, X), np.kron(one, Z) + 0.3 * np.kron(X, Z)

    def losses(field):
        states = qd.eigenstates(np.diag([0, 0, 1, 1.0]) + field * qd.asoperator(change), 2).states
        x, z = (jax.vmap(lambda ket, A=A: qd.expect(A, ket))(states.T) for A in (flips, signs))
        jumping = [
            z[0] - z[1],
            2 * z[0] + z[1],
            (z**2).sum(),
            (x**2).sum(),
            (abs(states) ** 4).sum(),
        ]
        # The last two are traces over the level, and the second is an element of its projector.
        return jax.numpy.stack([*jumping, z.sum(), (states[0] * states[2].conj()).sum().real])

    with qd.precision(precision):
        slopes = np.asarray(jax.jit(jax.jacrev(losses))(0.0))
    assert_allclose(slopes, [np.nan] * 5 + [0, -1], atol=1e-13 if precision == "double" else 1e-6)


@pytest.mark.medium
def test_reverse_mode_twice_does_not_take_a_split_level_for_its_mean():
    change = qd.asoperator(np.array([[0, 1, 1], [1, 0, 0], [1, 0, 0.0]]))

    def moment(x, power):
        return (qd.eigenstates(np.diag([0, 0, 1.0]) + x * change, 2).energies ** power).sum()

    curvature = jax.jit(jax.grad(jax.grad(moment)), static_argnums=1)
    assert np.isnan(curvature(0.0, 2))
    assert_allclose(curvature(0.0, 1), -2)


@pytest.mark.medium
def test_the_derivative_of_a_relaxation_into_a_degenerate_level():
    one, start = np.eye(2), np.array([1, 0.5, 0.2, 0.9])
    keeps, splits = (qd.asoperator(A.real) for A in (np.kron(X, one), np.kron(one, Z)))

    def population(x):
        H = np.diag([0, 0, 1, 1.0]) + x[0] * keeps + x[1] * splits
        return abs(g.relax(H, start + x[2] * np.eye(4)[0]).state[0]) ** 2

    # The state is along (s₀ - x s₂, s₁ - x s₃), to first order in the coupling x.
    exact = [2 * 0.5 * (0.9 - 0.5 * 0.2) / 1.25**2, np.nan, 2 * 0.5**2 / 1.25**2]
    assert_allclose(jax.jit(jax.grad(population))(np.zeros(3)), exact)


@pytest.mark.medium
def test_reverse_mode_judges_each_coefficient_as_it_was_written():
    x, y, z = ([qd.embed(A / 2, i, [2] * 3) for i in range(3)] for A in (X, Y, Z))

    def lowest(J, anisotropy, field):
        """Three spins in a ferromagnetic chain, whose lowest level has spin 3/2."""
        H = sum(J * s[i] @ s[i + 1] for s in (x, y, z) for i in range(2))
        H += anisotropy * z[0] @ z[1] - z[0] @ z[1] + field * sum(y)
        energies = qd.eigenstates(H, 4).energies
        return jax.numpy.stack([energies[0], (energies**2).sum()])

    slopes = jax.jit(jax.jacrev(lowest, (0, 1, 2)))(-1.0, 1.0, 0.0)
    assert_allclose(slopes, [[0.5, -2], [np.nan, -1 / 3], [np.nan, 0]], atol=1e-13)


@pytest.mark.medium
def test_one_member_of_a_traced_matrix_has_no_derivative():
    def losses(field):
        found = qd.eigenstates(field * Z.real + np.eye(2), 2)
        spin = qd.expect(Z, found.states[:, 0])
        return jax.numpy.stack([found.energies[0], spin, found.energies.sum()])

    assert_allclose(jax.jit(jax.jacrev(losses))(0.0), [np.nan, np.nan, 0])
    assert np.isnan(jax.jit(jax.hessian(lambda field: losses(field)[0]))(0.0))


@pytest.mark.medium
def test_a_split_above_leaves_the_ground_state_its_derivatives():
    def lowest(x):
        mixing = np.array([[0, 1, 0], [1, 1, 0], [0, 0, -1.0]])
        return qd.eigenstates(np.diag([0, 1, 1.0]) + x * qd.asoperator(mixing), 3).energies[0]

    assert_allclose(jax.jit(jax.hessian(lowest))(0.0), -2)
