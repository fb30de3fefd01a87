import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
import scipy.sparse
from numpy.testing import assert_allclose
from references import X, Y, Z, lowering, random_hermitian, random_matrix

import quantumdyn as qd


def structure(operator):
    return repr(operator).split("structure=")[1].split(",")[0]


def one_of_each_structure(rng):
    """Operators on dims (6, 8), each with its matrix."""
    dense, local = random_matrix(rng, 48), random_matrix(rng, 6)
    sparse = scipy.sparse.random(48, 48, 0.03, random_state=rng) * (1 + 2j)
    diagonal, banded = np.diag(rng.normal(size=48)), lowering(48) + 2j * lowering(48).T
    return [
        *((qd.asoperator(m), m) for m in (diagonal, banded, dense)),
        (qd.asoperator(sparse), sparse.toarray()),
        (qd.tensor(local, qd.destroy(8)), np.kron(local, lowering(8))),
        (qd.embed(local, 0, (6, 8)) + dense, np.kron(local, np.eye(8)) + dense),
        (qd.eye((6, 8)), np.eye(48)),
    ]


def test_structure_is_found_and_kept():
    found = [structure(a) for a, _ in one_of_each_structure(np.random.default_rng(0))]
    assert found == ["banded", "banded", "dense", "sparse", "local", "sum", "local"]
    a = qd.destroy(5000)
    assert structure(a.dag() @ a @ a + 2 * a) == "banded"


@pytest.mark.medium
def test_algebra_agrees_with_numpy_for_every_pair_of_structures():
    rng = np.random.default_rng(1)
    pairs, columns = one_of_each_structure(rng), random_matrix(rng, 48, 3)
    for a, p in pairs:
        assert_allclose(a @ columns, p @ columns, atol=1e-12)
        assert_allclose(columns.T @ a, columns.T @ p, atol=1e-12)
        assert_allclose(((2 - 1j) * a.dag()).to_dense(), (2 - 1j) * p.conj().T, atol=1e-13)
        assert_allclose(np.asarray(a**2 / 4 - 1), p @ p / 4 - np.eye(48), atol=1e-11)
        assert a._kernel.bound() >= np.linalg.norm(p, 2) * (1 - 1e-12)
        for b, q in pairs:
            assert_allclose(np.asarray(a - b), p - q, atol=1e-13)
            assert_allclose(np.asarray(a @ b), p @ q, atol=1e-11)


def test_algebra_on_traced_operators():
    pairs = one_of_each_structure(np.random.default_rng(2))[1:6]

    def combined(c, ops):
        pairs = zip(ops, ops[1:] + ops[:1], strict=True)
        return sum((c * a) @ b + c * a for a, b in pairs)

    matrix = jax.jit(lambda c, ops: combined(c, ops).to_dense())(0.3 + 1j, [a for a, _ in pairs])
    assert_allclose(matrix, combined(0.3 + 1j, [p for _, p in pairs]), atol=1e-11)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((getattr(qd, f"sigma{k}")(), getattr(qutip, f"sigma{k}")()) for k in "xyzpm"),
        *((getattr(qd, k)(5), getattr(qutip, k)(5)) for k in ("destroy", "create", "position")),
        (qd.momentum(4), qutip.momentum(4)),
        (qd.number(4), qutip.num(4)),
        (qd.projection(4, 3, 1), qutip.projection(4, 3, 1)),
        *((qd.jmat(1.5, k), qutip.jmat(1.5, k)) for k in "xyz+-"),
    ],
)
def test_named_operators_are_qutips(ours, theirs):
    assert_allclose(np.asarray(ours), theirs.full(), atol=1e-15)
    assert ours.hermitian == theirs.isherm


def test_the_hermitian_flag_is_carried_and_never_wrong():
    a, dims = qd.destroy(4), (2,) * 40
    hop = qd.embed(qd.sigmap(), 3, dims) @ qd.embed(qd.sigmam(), 7, dims)
    known = [a + a.dag(), 1j * (a - a.dag()), a.dag() @ a, qd.tensor(Y, Z), hop + hop.dag()]
    assert all(op.hermitian for op in known)
    unknown = [a, 1j * qd.sigmax(), qd.sigmax() @ qd.sigmaz(), hop, hop + 2 * hop.dag()]
    assert not any(op.hermitian for op in [*unknown, qd.asoperator(1e-40 * (Z + 1e-9j * X))])

    @jax.jit
    def traced(x):
        z = x * qd.embed(Z, 0, dims)
        assert (x * qd.sigmax() + qd.sigmaz()).hermitian and qd.plus_hc(1j * x * a).hermitian
        assert (z @ qd.embed(X, 1, dims)).hermitian and not (z @ qd.embed(X, 0, dims)).hermitian
        assert not qd.asoperator(x * X).hermitian and not (1j * x * qd.sigmax()).hermitian

    traced(1.0)


def test_sixty_sites_can_be_stated():
    dims = (2,) * 60
    H = sum(
        qd.embed(Z, i, dims) @ qd.embed(Z, i + 1, dims) + qd.embed(X, i, dims) for i in range(59)
    )
    assert H.dims == dims and H.hermitian
    assert sum(leaf.size for leaf in jax.tree.leaves(H)) < 10_000


def test_products_on_a_large_space_act_without_a_matrix():
    rng, dims = np.random.default_rng(3), (3, 2, 8, 5, 6)
    a, b, c = random_matrix(rng, 2), random_matrix(rng, 5), random_matrix(rng, 16)
    left = qd.embed(a, 1, dims) @ qd.embed(b, 3, dims) + 2 * qd.embed(qd.destroy(6), 4, dims)
    product = left @ qd.embed(qd.asoperator(c, dims=(2, 8)), 1, dims)

    def kron(*factors):
        return functools.reduce(np.kron, [np.eye(f) if np.isscalar(f) else f for f in factors])

    ket = random_matrix(rng, 1440, 1)[:, 0]
    expected = (kron(3, a, 8, b, 6) + 2 * kron(240, lowering(6))) @ (kron(3, c, 30) @ ket)
    assert_allclose(product @ ket, expected, atol=1e-11)


@pytest.mark.parametrize(
    "convert", [np.array, np.ndarray.tolist, jnp.array, scipy.sparse.csr_array, qutip.Qobj]
)
def test_foreign_matrices_go_in_as_they_are(convert):
    matrix, pulse = convert(np.array([[1, 2], [2, 0]])), qd.signals.Constant(3.0)
    expected = np.array([[1, 2], [2, 0]])
    assert qd.asoperator(matrix).hermitian
    for total in (qd.sigmay() + matrix, matrix + qd.sigmay()):
        assert_allclose(np.asarray(total), Y + expected)
    for driven in (pulse * matrix, matrix * pulse, matrix + 2 * pulse * matrix / 3):
        assert_allclose(np.asarray(driven(0.0)), 3 * expected)


def test_dims_are_checked():
    ab, ba = qd.tensor(qd.eye(2), qd.destroy(3)), qd.tensor(qd.destroy(3), qd.eye(2))
    assert (ab + np.eye(6)).dims == (2, 3)
    assert qd.asoperator(qutip.tensor(qutip.num(3), qutip.sigmax())).dims == (3, 2)
    for wrong in (lambda: ab + ba, lambda: ab @ ba, lambda: ab + qd.signals.Constant(1) * ba):
        with pytest.raises(ValueError, match=r"\(2, 3\)"):
            wrong()
    with pytest.raises(ValueError, match=r"dims \(3,\).*site 1"):
        qd.embed(qd.sigmax(), 1, (2, 3))
    with pytest.raises(ValueError, match="square"):
        qd.asoperator(np.ones((2, 3)))
    with pytest.raises(TypeError, match="@"):
        ab * ab


def test_time_dependent_algebra():
    rng = np.random.default_rng(4)
    a, b, c = random_matrix(rng, 3), random_hermitian(rng, 3), random_matrix(rng, 2)
    H = b + qd.signals.Phasor(2.0, 3.0) * a
    G = qd.signals.Cosine(1.0, 2.0) * c - 1
    h, g = b + 2 * np.exp(2.1j) * a, np.cos(1.4) * c - np.eye(2)
    cases = [
        (2j * H - H.dag() / 3, 2j * h - h.conj().T / 3),
        (qd.tensor(H, X, G), np.kron(np.kron(h, X), g)),
        (qd.embed(G, 1, (3, 2)), np.kron(np.eye(3), g)),
        (H @ H.dag() @ b, h @ h.conj().T @ b),
        (qd.signals.Cosine(1.0, 2.0) * H, np.cos(1.4) * h),
        (qd.plus_hc(H), h + h.conj().T),
    ]
    for driven, expected in cases:
        assert_allclose(np.asarray(driven(0.7)), expected, atol=1e-13)
    assert qd.plus_hc(H).hermitian and (G + G.dag()).hermitian and not H.hermitian


@pytest.mark.parametrize("name", ["displace", "squeeze"])
@pytest.mark.parametrize(("n", "amount"), [(1, 0.5), (12, 0.0), (30, 0.3 + 1j), (60, 5.0)])
def test_displacing_and_squeezing_match_qutip(name, n, amount):
    def made(amount):
        return getattr(qd, name)(n, amount, exact_cut=True)

    expected = getattr(qutip, name)(n, amount).full() if n > 1 else np.eye(1)
    assert made(amount).dims == (n,)
    assert_allclose(np.asarray(made(amount)), expected, atol=1e-12)
    assert_allclose(jax.jit(made)(amount).to_dense(), expected, atol=1e-12)


@pytest.mark.medium
def test_the_displaced_parity_of_the_vacuum_has_its_curvature_at_the_origin():
    def wigner(alpha):
        return qd.expect(qd.parity(20), qd.displace(20, alpha) @ qd.basis(20, 0))

    assert_allclose(wigner(0.6j), np.exp(-0.72), atol=1e-13)
    assert_allclose(jax.hessian(wigner)(0.0), -4, atol=1e-12)
    with pytest.raises(ValueError, match="`alpha` must be finite"):
        wigner(np.nan)


def test_the_type_points_to_its_constructor():
    with pytest.raises(ValueError, match="asoperator"):
        qd.Operator(np.eye(2))


@pytest.mark.medium
def test_a_batch_of_displacements_in_single_precision(single):
    alphas = np.array([0, 0.5j, 2 - 1j], np.complex64)
    found = jax.vmap(lambda alpha: qd.displace(30, alpha).to_dense())(alphas)
    assert found.dtype == np.complex64
    assert_allclose(found, [qutip.displace(30, complex(x)).full() for x in alphas], atol=1e-5)
