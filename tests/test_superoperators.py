"""The algebra of superoperators, against QuTiP's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
from references import X, Z, lindbladian, random_density, random_ket, random_matrix
from scipy import sparse

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.equations.generators import as_generator

DOWN = qd.destroy(2)


def random_expression(rng, n, depth):
    """One of our superoperators, and the matrix of the same from QuTiP."""
    A, B = (random_matrix(rng, n) * (rng.random((n, n)) < 0.5) / n for _ in range(2))
    a, b = qutip.Qobj(A), qutip.Qobj(B)
    if depth == 0:
        ours, theirs = [
            lambda: (qd.spre(A), qutip.spre(a)),
            lambda: (qd.spost(B), qutip.spost(b)),
            lambda: (qd.sprepost(A, B), qutip.sprepost(a, b)),
            lambda: (qd.liouvillian(A + A.conj().T, [B]), qutip.liouvillian(a + a.dag(), [b])),
            lambda: (qd.liouvillian(None, [A], rates=[2]), 2 * qutip.lindblad_dissipator(a)),
            lambda: (qd.assuperoperator(qutip.sprepost(a, b)), qutip.sprepost(a, b)),
        ][rng.integers(6)]()
        return ours, theirs.full()
    (S, M), (R, N) = (random_expression(rng, n, depth - 1) for _ in range(2))
    c, eye = rng.choice([0.7, -1.3, 0.4 - 0.2j]), np.eye(n**2)
    return [
        lambda: (S + c * R, M + c * N),
        lambda: (S - R / c, M - N / c),
        lambda: (S @ R, M @ N),
        lambda: (S.dag() + R, M.conj().T + N),
        lambda: (c - S**2, c * eye - M @ M),
        lambda: (sum([S, R**0, R**1]), M + eye + N),
    ][rng.integers(6)]()


@pytest.mark.parametrize("seed", range(12))
def test_any_expression_is_qutips_and_compiles_nothing(seed, compilations):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([2, 3, 7]))
    S, matrix = random_expression(rng, n, 2)
    rho, ket = random_matrix(rng, n), random_ket(rng, n)

    def image(x):
        return (matrix @ x.T.ravel()).reshape(n, n).T

    close = {"rtol": 0, "atol": 1e-13 * max(abs(matrix).max(), 1)}
    np.testing.assert_allclose(np.asarray(S), matrix, **close)
    np.testing.assert_allclose(S.to_dense(), matrix, **close)
    np.testing.assert_allclose(S @ rho, image(rho), **close)
    np.testing.assert_allclose(S @ ket, image(np.outer(ket, ket.conj())), **close)
    operator = S @ qd.asoperator(rho)
    assert isinstance(operator, qd.Operator)
    np.testing.assert_allclose(np.asarray(operator), image(rho), **close)
    assert compilations == []


def test_products_of_large_structured_operators_stay_small():
    a, b = (qd.embed(qd.destroy(20), site, (20, 20)) for site in (0, 1))
    L = qd.liouvillian(a.dag() @ b + b.dag() @ a, [a])
    S = (L @ L - 0.5j * qd.sprepost(a, b.dag())).dag() ** 2
    assert sum(np.size(x) for x in jax.tree.leaves(S)) < 400**2 and S.dims == (20, 20)
    rho = random_density(np.random.default_rng(0), 400)
    A, H = np.asarray(a), np.asarray(a.dag() @ b + b.dag() @ a)

    def rate(x):
        G = -1j * H - A.T @ A / 2
        return G @ x + x @ G.conj().T + A @ x @ A.T

    np.testing.assert_allclose((L @ L) @ rho, rate(rate(rho)), atol=1e-12)


def test_signals_and_a_hamiltonian_with_loss():
    pulse, turning = s.Gaussian(1.0, 0.0, 1.0), s.Phasor(1.0, 2.0)
    H, L = Z - 0.2j * X + pulse * X, np.asarray(DOWN) + turning * Z
    S = qd.liouvillian(H, [L], rates=[pulse]) + turning * qd.sprepost(pulse * X, Z)
    f, g = np.exp(-0.125), np.exp(1j)
    exact = lindbladian(Z - 0.2j * X + f * X, [f**0.5 * (np.asarray(DOWN) + g * Z)])
    exact = exact + g * f * np.kron(Z.T, X)
    np.testing.assert_allclose(np.asarray(S(0.5)), exact, atol=1e-14)
    assert repr(qd.liouvillian(H, [DOWN])) == (
        "Superoperator(dims=(2,), form=lindblad, jumps=1, signals=1)"
    )


def test_what_stays_in_lindblad_form():
    L, tone = qd.liouvillian(Z, [DOWN]), s.Cosine(1.0, 1.0)
    commutator, unknown = qd.liouvillian(X), s.Function(jnp.sin)
    kept = [L + L, 2 * L, L / 3, (1 + tone) * L, tone**2 * L, unknown**2 * L, -commutator]
    kept += [s.Gaussian(1, 0, 1).shift(2) * L, L + tone * commutator, commutator.dag()]
    lost = [-L, L - L, 1j * commutator, tone * L, (0.9 + tone) * L, unknown * L, L @ L, L.dag()]
    assert all(S._lindblad_form() for S in kept) and not any(S._lindblad_form() for S in lost)
    H, jumps = as_generator(L, [Z, L], [0.5, tone])
    assert len(jumps) == 3 and np.allclose(H(0.0), 2 * Z)
    assert isinstance(as_generator(Z, [qd.spre(X)], None), qd.Superoperator)


def test_conversions():
    rng = np.random.default_rng(1)
    kraus = [qutip.Qobj(random_matrix(rng, 4), dims=[[2, 2], [2, 2]]) for _ in range(2)]
    channel = qutip.kraus_to_super(kraus)
    for form in (channel, qutip.to_choi(channel), qutip.to_chi(channel)):
        S = qd.assuperoperator(form)
        assert S.dims == (2, 2) and np.allclose(S, channel.full())
    for matrix in (channel.full(), sparse.csr_array(channel.full())):
        assert np.allclose(qd.assuperoperator(matrix, (2, 2)) @ S, (channel @ channel).full())
    assert np.allclose((s.Constant(2.0) * channel)(0), 2 * channel.full())
    grid = qd.grid.Grid(x=(-3, 3, 8))
    p = qd.grid.momentum(grid)
    assert np.allclose(qd.sprepost(p, p), np.kron(np.asarray(p).T, np.asarray(p)))


@pytest.mark.medium
def test_transformations():
    rho = random_density(np.random.default_rng(2), 2)

    def read(g, S):
        return ((g * S + qd.sprepost(g * X, Z)) ** 2 @ rho)[0, 0].real

    L = qd.liouvillian(X, [DOWN])
    unit = np.linalg.matrix_power(np.asarray(L) + np.kron(Z, X), 2) @ rho.T.ravel()
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(read), (0, None)))(np.array([1.0, -2]), L)
    assert np.allclose([values, slopes], unit[0].real * np.array([[1, 4], [2, -4]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda L: L + qd.sigmaz(), "qd.liouvillian"),
        (lambda L: qd.sigmaz() + L, "qd.liouvillian"),
        (lambda L: L + qd.spre(qd.destroy(3)), "same dims"),
        (lambda L: L * L, "Use `@`"),
        (lambda L: qd.sigmaz() @ L, "qd.spre"),
        (lambda L: L @ np.ones(4), "Unstack"),
        (lambda L: (s.Cosine(1, 1) * L) @ Z, r"S\(t\) @ rho"),
        (lambda L: L**-1, "power"),
        (lambda L: qd.liouvillian(None), "at least one"),
        (lambda L: qd.liouvillian(None, DOWN), "list of operators"),
        (lambda L: qd.liouvillian(Z, [L, qd.destroy(3)]), r"jumps\[1\]"),
        (lambda L: qd.assuperoperator(np.eye(3)), "n²"),
        (lambda L: qd.assuperoperator(np.eye(4), dims=(4,)), "2 levels"),
        (lambda L: qd.Superoperator(np.eye(4)), "assuperoperator"),
        (lambda L: qd.sesolve(L, [1, 0], [0, 1]), "qd.mesolve"),
        (lambda L: qd.floquet(qutip.liouvillian(qutip.sigmaz()), 1.0), "qd.mesolve"),
        (lambda L: qd.mcsolve(Z, [1, 0], [0, 1], [L], key=jax.random.key(0), ntraj=2), "jump op"),
    ],
)
def test_bad_input_names_the_cure(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(qd.liouvillian(Z, [DOWN]))
