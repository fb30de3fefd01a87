import functools
import re
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import (
    X,
    Z,
    finite_difference,
    integrate,
    largest_error,
    random_hermitian,
    random_ket,
    random_matrix,
)
from scipy import sparse
from scipy.linalg import expm
from scipy.sparse.linalg import expm_multiply

import quantumdyn as qd
from quantumdyn import methods as m
from quantumdyn import signals as s
from quantumdyn.operators import blocks, composite

pytestmark = pytest.mark.both_engines


def on_sites(A, count):
    return [qd.embed(A, i, [2] * count) for i in range(count)]


def ising(count, field=0.9):
    z, x = on_sites(qd.sigmaz(), count), on_sites(qd.sigmax(), count)
    return -sum(z[i] @ z[i + 1] for i in range(count - 1)) - field * sum(x)


def product(dims, placed):
    factors = [sparse.csr_matrix(placed.get(i, np.eye(d))) for i, d in enumerate(dims)]
    return sparse.csr_matrix(
        functools.reduce(functools.partial(sparse.kron, format="csr"), factors)
    )


def ising_parts(count):
    dims = [2] * count
    bonds = sum(product(dims, {i: Z, i + 1: Z}) for i in range(count - 1))
    return -bonds, -sum(product(dims, {i: X}) for i in range(count))


def first_spin(count, field, t):
    """⟨σz⟩ of the first spin from all up, which is one Majorana mode of the free fermions."""
    hops = np.diag(2 * np.resize([field, 1.0], 2 * count - 1), 1)
    return expm(t * (hops - hops.T))[0, 0]


def random_sum(rng, dims, terms):
    ours, theirs = 0, 0
    for _ in range(terms):
        first, reach = rng.integers(len(dims)), rng.choice([2, len(dims)])
        sites = {first, *((first + rng.integers(reach, size=rng.integers(3))) % len(dims))}
        diagonal = rng.random() < 0.3
        placed = {int(i): random_matrix(rng, dims[i]) for i in sites}
        placed = {i: np.diag(a.diagonal()) if diagonal else a for i, a in placed.items()}
        c, factors = rng.normal(), (qd.embed(a, i, dims) for i, a in placed.items())
        ours += c * functools.reduce(lambda a, b: a @ b, factors)
        theirs += c * product(dims, placed)
    return ours, theirs


@pytest.mark.medium
@pytest.mark.parametrize("seed", range(3))
def test_random_sums_of_products_act_as_their_matrices(seed):
    rng, dims = np.random.default_rng(seed), []
    while np.prod(dims) <= 1024:
        dims.append(int(rng.choice([2, 2, 3, 5, 7] if seed else [2, 40])))
    (ours, theirs), kets = random_sum(rng, dims, 14), random_matrix(rng, np.prod(dims), 2)
    assert_allclose(ours @ kets, theirs @ kets, atol=1e-11)
    assert_allclose(kets.T @ (ours @ ours), kets.T @ theirs @ theirs, atol=1e-9)
    H, ket = qd.plus_hc(ours) / 20, kets[:, 0] / np.linalg.norm(kets[:, 0])
    result = qd.sesolve(H, ket, [0, 1])
    exact = expm_multiply(-1j * (theirs + theirs.conj().T) / 20, ket)
    assert np.linalg.norm(result.final - exact) <= result.error <= 1e-8


@pytest.mark.xla
def test_no_blocks_are_factorised_as_a_batch():
    # On a CPU, such batches can deadlock when they run side by side.
    x = [qd.embed(qd.sigmax(), i, [2] * 11) for i in range(11)]

    def solve(g):
        H = g * sum(x) + g * x[0] @ x[5] + g * x[1] @ x[9]
        return qd.sesolve(H, qd.basis(2**11, 0), [0, 1]).final

    text = jax.jit(jax.vmap(solve)).lower(np.ones(3)).as_text()
    assert set(re.findall(r'num_batch_dims = "(\d+)"', text)) == {"0"}


def test_the_memory_saving_form_of_an_action_is_the_same(monkeypatch):
    for module in (blocks, composite, m.polynomial):
        monkeypatch.setattr(module, "LARGE_STATE", 1)
    monkeypatch.setattr(blocks, "_CHUNK_LEVELS", 256)
    monkeypatch.setattr(blocks, "_CHUNK_SPAN", 32)
    rng = np.random.default_rng(0)
    (ours, theirs), ket = random_sum(rng, [3, 2, 2, 3, 2, 2, 2, 3, 2], 20), random_ket(rng, 1728)
    exact = expm_multiply(-0.1j * (theirs + theirs.conj().T), ket)
    assert np.linalg.norm(qd.sesolve(qd.plus_hc(ours), ket, [0, 0.1]).final - exact) < 1e-8


def test_all_pairs_of_a_long_range_model():
    count, dims = 11, [2] * 11
    up, z = on_sites(qd.sigmap(), count), on_sites(qd.sigmaz(), count)
    pairs = [(i, j, abs(i - j) ** -1.5) for i in range(count) for j in range(i)]
    H = sum(c * (qd.plus_hc(up[i] @ up[j].dag()) + z[i] @ z[j] / 2) for i, j, c in pairs)
    raising = np.array([[0, 1.0], [0, 0]])
    hops = sum(c * product(dims, {i: raising, j: raising.T}) for i, j, c in pairs)
    matrix = hops + hops.T + sum(c / 2 * product(dims, {i: Z, j: Z}) for i, j, c in pairs)
    ket = random_ket(np.random.default_rng(0), 2**count)
    assert (
        np.linalg.norm(qd.sesolve(H, ket, [0, 1]).final - expm_multiply(-1j * matrix, ket)) < 1e-8
    )


def test_sixty_sites_can_be_stated_and_are_refused_only_when_needed():
    tracemalloc.start()
    H = ising(60) + s.Cosine(1.0, 2.0) * sum(on_sites(qd.sigmay(), 60))
    squared = H(0.0) @ H(0.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert H.hermitian and squared.shape == (2**60, 2**60) and peak < 2e7
    for build in (
        lambda: qd.eigenstates(H(0.0), 1),
        lambda: qd.basis([2] * 60, [0] * 60),
        lambda: qd.tensor(*[qd.basis(2, 0)] * 60),
        squared.to_dense,
    ):
        with pytest.raises(qd.TooLargeError):
            build()


@pytest.mark.medium
@pytest.mark.parametrize("method", [None, m.Lanczos(), m.Arnoldi(), m.Taylor()])
@pytest.mark.xla
def test_a_quench_follows_free_fermions_and_saves_share_steps(method):
    times, seen = np.linspace(0, 3, 151), {"z": on_sites(qd.sigmaz(), 12)[0]}
    result = qd.sesolve(ising(12), qd.basis(2**12, 0), times, observables=seen, method=method)
    assert_allclose(result.expect["z"], [first_spin(12, 0.9, t) for t in times], atol=2e-8)
    assert result.stats["steps"] <= 25 and result.stats["method"] in (
        "Chebyshev",
        type(method).__name__,
    )


@pytest.mark.medium
@pytest.mark.parametrize("method", [None, m.Lanczos(), m.CommutatorFree6()])
def test_states_at_uneven_saves_across_the_edges_of_a_pulse(method):
    bonds, flips = ising_parts(10)
    times, ket = np.array([0, 0, *np.linspace(0.1, 1.5, 15), 1.5, 2]), qd.basis(2**10, 5)
    H = ising(10, 0.0) - s.Piecewise([0, 0.45, 1, 3], [1, -0.5, 2]) * sum(on_sites(X, 10))
    exact = integrate(
        lambda t: bonds + (1 if t < 0.45 else -0.5 if t < 1 else 2) * flips, ket, times, [0.45, 1]
    )
    result = qd.sesolve(H, ket, times, method=method)
    assert largest_error(result.states, exact) <= result.error <= 1e-8


@pytest.mark.medium
@pytest.mark.parametrize("method", [None, m.CommutatorFree4(), m.CommutatorFree6()])
def test_a_driven_chain(method):
    bonds, flips = ising_parts(11)
    H, times = ising(11, 0.0) - s.Cosine(1.0, 2.0) * sum(on_sites(X, 11)), np.linspace(0, 1, 9)
    exact = integrate(lambda t: bonds + np.cos(2 * t) * flips, qd.basis(2**11, 0), times)
    result = qd.sesolve(H, qd.basis(2**11, 0), times, method=method, tol=1e-7)
    assert largest_error(result.states, exact) <= result.error <= 1e-7


def test_sweeps_and_derivatives_of_a_chain():
    def final(field):
        seen = {"z": on_sites(qd.sigmaz(), 11)[0]}
        return qd.sesolve(ising(11, field), qd.basis(2**11, 0), [0, 1], observables=seen).expect[
            "z"
        ][-1]

    def exact(field):
        return first_spin(11, field, 1.0)

    fields = np.array([0.0, 0.6, 1.4])
    values, slopes = qd.sweep(
        lambda field: jax.value_and_grad(final)(field), {"field": fields}
    ).values
    assert_allclose(values, [exact(h) for h in fields], atol=2e-8)
    assert_allclose(slopes, [finite_difference(exact, h) for h in fields], atol=2e-8)
    assert_allclose(jax.jit(jax.jacfwd(final))(0.6), slopes[1], atol=2e-8)


def test_the_gradient_of_a_long_driven_chain_compiles_without_a_fold_to_transpose():
    """With one, compiling for twenty spins does not end."""

    def final(field, ket):
        H, seen = s.Cosine(field, 1.0) * ising(20), {"z": on_sites(qd.sigmaz(), 20)[0]}
        return qd.sesolve(H, ket, [0, 1], observables=seen).expect["z"][-1]

    lowered = jax.jit(jax.grad(final)).lower(0.9, jax.ShapeDtypeStruct((2**20,), complex))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 260 * 16 * 2**20


@pytest.mark.parametrize("hub", [False, True])
def test_a_walk_on_a_graph_stays_sparse(hub):
    rng, n = np.random.default_rng(1), 20_000
    rows, columns = rng.integers(n, size=(2, 3 * n))
    rows[: 500 * hub] = 0
    hops = sparse.csr_matrix((np.exp(1j * rng.normal(size=3 * n)), (rows, columns)), (n, n))
    H, ket = hops + hops.conj().T, qd.basis(n, 0)
    assert sum(np.size(leaf) for leaf in jax.tree.leaves(qd.asoperator(H))) < 20 * n
    result = qd.sesolve(H, ket, [0, 0.5])
    assert np.linalg.norm(result.final - expm_multiply(-0.5j * H, np.asarray(ket))) <= result.error


@pytest.mark.medium
@pytest.mark.xla
def test_the_default_for_large_kets_follows_the_structure():
    def chosen(H):
        ket = jax.ShapeDtypeStruct(H.shape[:1], complex)
        solve = functools.partial(qd.sesolve, H, times=[0, 1], save_states=False)
        return jax.eval_shape(solve, ket).stats["method"]

    dense, drive = random_hermitian(np.random.default_rng(0), 600), s.Cosine(1.0, 1.0)
    assert chosen(ising(12)) == "Chebyshev"
    assert chosen(qd.number(2000) + qd.position(2000)) == chosen(dense) == "Lanczos"
    assert chosen(dense - 0.1j * np.eye(600)) == "Arnoldi"
    assert chosen(drive * ising(12)) == "Taylor"
    assert chosen(drive * ising(23)) == "CommutatorFree6"
    with pytest.raises(ValueError, match="Hermitian"):
        qd.sesolve(qd.destroy(3), [1, 0, 0], [0, 1], method=m.Chebyshev())


@pytest.mark.medium
@pytest.mark.parametrize("loss", [0.0, 0.3, -0.3])
@pytest.mark.xla
def test_krylov_methods_on_columns_with_an_eigenstate_and_a_zero_among_them(loss):
    rng = np.random.default_rng(2)
    H = 8 * random_hermitian(rng, 600) - 1j * loss * np.diag(rng.random(600))
    H[0, 1:] = H[1:, 0] = 0
    kets = np.stack([random_ket(rng, 600), np.eye(600)[0], np.zeros(600)], axis=1)
    result = qd.sesolve(H, kets, [0, 5])
    assert largest_error(result.final[None], expm(-5j * H) @ kets) <= 3 * result.error
    assert result.ok and result.stats["method"] == ("Arnoldi" if loss else "Lanczos")


@pytest.mark.medium
def test_a_chain_in_single_precision(single):
    seen = {"z": on_sites(qd.sigmaz(), 12)[0]}
    for method in (None, m.Lanczos()):
        result = qd.sesolve(ising(12), qd.basis(2**12, 0), [0, 3], observables=seen, method=method)
        assert abs(result.expect["z"][-1] - first_spin(12, 0.9, 3)) <= 2 * result.error <= 2e-4
