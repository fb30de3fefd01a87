"""Elements, functions and rearrangements of operators, against dense matrices and QuTiP."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip as qt
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

import quantumdyn as qd

X, Y, Z = qd.sigmax(), qd.sigmay(), qd.sigmaz()
CHAIN = (2,) * 24


def random_matrix(n, seed=0):
    return np.random.default_rng(seed).normal(size=(n, n, 2)) @ np.array([1, 1j])


def as_sparse(A):
    return qd.to_qutip(A).data_as("csr_matrix")


def structures():
    dims, grid = (3, 20, 2, 10), qd.grid.Grid(x=(-4, 4, 16))
    a, b = qd.embed(qd.destroy(20), 1, dims), qd.embed(random_matrix(3), 0, dims)
    c = qd.embed(qd.tensor(Y, qd.position(10)), 2, dims)
    return {
        "banded": qd.position(9) + 2j * qd.number(9),
        "dense": qd.asoperator(random_matrix(7)),
        "sparse": qd.asoperator(scipy.sparse.random(200, 200, 0.02, random_state=1)),
        "sum": 0.5j * a.dag() @ a + b @ c + 3,
        "product": (a + b) @ (a.dag() + c + b) @ (b + 1),
        "grid": qd.grid.hamiltonian(grid, lambda x: x**2) @ qd.grid.position(grid, "x") ** 2,
    }


@pytest.mark.parametrize("name", list(structures()))
def test_elements_trace_and_norms_in_every_structure(name, compilations):
    A = structures()[name]
    M, n = np.asarray(A), A.shape[0]
    compilations.clear()
    close = functools.partial(assert_allclose, rtol=1e-12, atol=1e-13 * np.abs(M).max())
    close(A[1, 2], M[1, 2])
    close(A[-1, -2], M[-1, -2])
    close(A[:6, n // 2 :: 3], M[:6, n // 2 :: 3])
    close(A[3, :], M[3])
    close(A.diagonal(), M.diagonal())
    close(A.trace(), M.trace())
    close(A.norm("frobenius"), np.linalg.norm(M))
    if n <= 200:
        close([A.norm(), A.norm("spectral")], [qt.Qobj(M).norm(), np.linalg.norm(M, 2)])
    assert not compilations


@pytest.mark.medium
def test_a_chain_of_24_qubits_needs_no_matrix():
    z, x = ([qd.embed(A, i, CHAIN) for i in range(24)] for A in (Z, X))
    H = sum(z[i] @ z[i + 1] for i in range(23)) + 0.5 * sum(x) + 2
    assert H[0, 0] == 25 and H[(0,) * 24, (0,) * 23 + (1,)] == 0.5 and H[0, 3] == 0
    assert H.trace() == 2 * 2**24
    assert_allclose(H.norm("frobenius") ** 2, (23 + 24 / 4 + 4) * 2**24)
    assert_allclose(qd.expm(-0.3j * sum(x))[0, -1], (-1j * np.sin(0.3)) ** 24)
    assert_allclose(qd.expm(0.3j * z[0] @ x[23] + 1j)[0, 1], 1j * np.sin(0.3) * np.exp(1j))
    assert (
        qd.embed(qd.tensor(X, Z), 3, CHAIN) @ qd.embed(qd.tensor(Z, X), 4, CHAIN) @ x[3] @ x[5]
    ).trace() == 2**24
    string = qd.tensor(*[X] * 24)
    assert_allclose(qd.expm(0.3j * string)[0, -1], 1j * np.sin(0.3))
    assert_allclose(qd.funm(x[3] + z[20], np.abs)[0, 0], 1.0)
    assert_allclose(qd.expm(0.3j * string + 0.1)[0, 0], np.cos(0.3) * np.exp(0.1))
    # [ZZ, X] is 2i YZ or 2i ZY, for each of the 15 ends of bonds on the first eight sites.
    flips = qd.commutator(H, sum(x[:8]))
    assert_allclose(flips.norm("frobenius") ** 2, 4 * 15 * 2**24)
    assert flips[0, 2**23] == 2
    assert_allclose((H + 1e-9 * x[3] - H).norm("frobenius"), 1e-9 * 2**12, rtol=1e-6)
    with pytest.raises(qd.TooLargeError, match="sesolve"):
        qd.expm(1j * H)
    with pytest.raises(qd.TooLargeError, match="frobenius"):
        H.norm()


def test_bad_indices_are_named():
    A = qd.tensor(qd.number(3), X)
    for index, error in [(0, IndexError), ((6, 0), ValueError), (((0, 2), 0), ValueError)]:
        with pytest.raises(error):
            A[index]
    with pytest.raises(IndexError, match=r"dims \(3, 2\)"):
        A[(0, 0, 0), 0]
    with pytest.raises(TypeError):
        list(A)


def test_functions_of_operators(compilations):
    M = random_matrix(6)
    H, a = qd.asoperator(M + M.conj().T, dims=(2, 3)), qd.destroy(8)
    U = qd.expm(-0.3j * H)
    assert U.dims == (2, 3) and not U.hermitian and qd.expm(H).hermitian
    assert_allclose(U, scipy.linalg.expm(-0.3j * np.asarray(H)), atol=1e-13)
    assert_allclose(qd.expm(a), qt.destroy(8).expm().full(), atol=1e-13)
    assert_allclose(qd.funm(H, np.cos), scipy.linalg.cosm(np.asarray(H)), atol=1e-13)
    assert_allclose(qd.funm(U, np.log), -0.3j * np.asarray(H), atol=1e-12)
    assert_allclose(qd.funm(M, np.exp), scipy.linalg.expm(M), atol=1e-11)
    pure = qd.ket2dm(qd.coherent(12, 1 + 1j))
    assert_allclose(qd.funm(pure, np.sqrt), pure, atol=1e-13)
    assert "banded" in repr(qd.expm(1j * qd.number(900)))
    L = qd.liouvillian(X, [qd.sigmam()])
    channel = qd.propagator(X, [0, 0.7], [qd.sigmam()]).final
    assert_allclose(qd.expm(0.7 * L), channel, atol=1e-8)
    assert not compilations
    with pytest.raises(ValueError, match="eigenvectors"):
        qd.funm(a, np.exp)
    with pytest.raises(ValueError, match="finite at every eigenvalue"):
        qd.funm(Z, np.sqrt)
    with pytest.raises(ValueError, match=r"jax\.numpy"):
        jax.jit(lambda c: qd.funm(c * X, np.cos).trace())(1.0)


def test_a_function_of_a_quadrature_is_still_watched():
    with pytest.warns(qd.AccuracyWarning, match="top of the 10 levels"):
        qd.sesolve(qd.funm(qd.position(10), np.sin), qd.basis(10, 0), [0, 8])


@pytest.mark.medium
def test_two_derivatives_of_a_function_at_a_degeneracy():
    A, B = np.diag([1.0, 1.0, 2.0]), random_matrix(3) + random_matrix(3).conj().T
    weights = random_matrix(3, 1)

    def by_function(x):
        U = qd.funm(qd.asoperator(A) + x[0] * qd.asoperator(B), lambda e: jnp.exp(-1j * x[1] * e))
        return (U.to_dense() * weights).sum().real

    def by_exponential(x):
        U = qd.expm(-1j * x[1] * (qd.asoperator(A) + x[0] * qd.asoperator(B)))
        return (U.to_dense() * weights).sum().real

    x = np.array([0.0, 0.7])
    found, expected = (
        jax.jit(lambda x, f=f: (jax.grad(f)(x), jax.jacfwd(jax.grad(f))(x)))(x)
        for f in (by_function, by_exponential)
    )
    assert_allclose(found[0], expected[0], atol=1e-11)
    assert_allclose(found[1], expected[1], atol=1e-10)
    assert np.isnan(jax.jit(lambda M: qd.funm(M, jnp.cos)[0, 0])(weights))


@pytest.mark.parametrize("dims", [(2, 3, 4, 2), (4, 3, 30, 5, 2)])
@pytest.mark.parametrize("seed", range(4))
def test_embedding_on_any_sites_agrees_with_qutip(dims, seed):
    rng = np.random.default_rng(seed)
    sites = rng.permutation([i for i, n in enumerate(dims) if n < 10])[: 2 + seed % 2].tolist()
    own = [dims[i] for i in sites]
    matrix = random_matrix(np.prod(own), seed) * (rng.random((np.prod(own),) * 2) < 0.5)
    expected = qt.expand_operator(qt.Qobj(matrix, dims=[own, own]).to("csr"), list(dims), sites)
    A = qd.embed(matrix, sites, dims)
    assert A.dims == dims and abs(as_sparse(A) - expected.data_as("csr_matrix")).max() < 1e-14
    order = rng.permutation(len(dims)).tolist()
    difference = as_sparse(qd.permute(A, order)) - expected.permute(order).data_as("csr_matrix")
    assert abs(difference).max() < 1e-14


def test_embedding_keeps_products_signals_and_oscillators():
    far = qd.embed(qd.tensor(X, Z, Y), (20, 3, 11), CHAIN)
    assert far.hermitian and "local" in repr(far)
    assert (far - qd.embed(X, 20, CHAIN) @ qd.embed(Z, 3, CHAIN) @ qd.embed(Y, 11, CHAIN)).norm(
        "frobenius"
    ) < 1e-14 * 2**12
    drive = qd.signals.Constant(1.0) * qd.tensor(qd.position(8), Z)
    with pytest.warns(qd.AccuracyWarning, match=r"8 levels of factor 2"):
        qd.sesolve(qd.embed(drive, (2, 0), (2, 3, 8)), qd.basis(48, 0), [0, 5])
    M = random_matrix(4)
    traced = jax.jit(lambda M: qd.embed(M, (10, 1), (2,) * 11)[:4, 512:516])(M)
    assert_allclose(traced, qd.embed(M, (10, 1), (2,) * 11)[:4, 512:516])
    with pytest.raises(ValueError, match="repeat"):
        qd.embed(qd.tensor(X, X), (1, 1), (2, 2))
    with pytest.raises(ValueError, match=r"must have dims \(3, 2\)"):
        qd.embed(qd.tensor(X, qd.number(3)), (1, 0), (2, 3))


def test_commutators_and_fermions():
    assert_allclose(qd.commutator(X, Y), 2j * np.asarray(Z))
    pulse = qd.signals.Cosine(2.0, 1.0)
    assert_allclose(qd.commutator(pulse * X, X + Z, anti=True)(0.0), 4 * np.eye(2))
    for mode in range(4):
        assert_allclose(qd.fdestroy(4, mode), qt.fdestroy(4, mode).full())
    c, d = qd.fdestroy(24, 5), qd.fdestroy(24, 17)
    assert qd.commutator(c, d.dag(), anti=True).norm("frobenius") < 1e-14 * 2**12
    assert (qd.commutator(d, d.dag(), anti=True) - 1).norm("frobenius") < 1e-14 * 2**12


def test_the_full_spectrum_compiles_nothing(compilations):
    levels = qd.eigenstates(qd.jmat(200, "x"))
    assert levels.ok and not compilations
    assert_allclose(levels.energies, np.arange(-200, 201), atol=1e-10)
    assert_allclose(qd.expect(qd.jmat(200, "x"), levels), levels.energies, atol=1e-10)


def test_a_degenerate_level_at_zero_raises_no_alarm():
    assert qd.eigenstates(qd.tensor(qd.number(2), qd.jmat(2, "x"))).ok
    assert all(qd.eigenstates(qt.rand_herm(6, seed=seed)).ok for seed in range(20))


def test_a_small_operator_shows_its_matrix():
    assert repr(Y).endswith("[[0.+0.j 0.-1.j]\n [0.+1.j 0.+0.j]]")
    assert repr(1e-9 * Z).endswith("-1.e-09]]") and "\n" not in repr(qd.number(40))
    assert "\n" not in repr(jax.vmap(lambda c: c * X)(np.ones(3)))
