"""What every engine promises: true error <= `error` <= `tol`, every status, and no batch effects.

The references are closed forms and SciPy. Problems of one test share their shapes, so that the XLA
engine compiles once for all their seeds.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import (
    frobenius_error,
    gaussian,
    integrate,
    largest_error,
    lindbladian,
    lowering,
    random_density,
    random_hermitian,
    random_ket,
    random_matrix,
)
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.sparse.linalg import expm_multiply

import quantumdyn as qd
from quantumdyn import signals as s

TIMES = np.array([0.0, 0.3, 0.3, 1.7, 4.0])
# What the references themselves may be off by.
SLACK = 2e-12


@pytest.fixture(params=["native", "xla"], autouse=True)
def engine(request):
    with qd.engine(request.param):
        yield request.param


def assert_honest(result, true_error):
    assert result.status == qd.Status.OK
    assert true_error - SLACK <= result.error <= result.tol


def seeded(count=6):
    """Generators, each with a `tol` and a scale for H."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        yield rng, 10.0 ** -(3 + seed % 7), 10 ** rng.uniform(-0.5, 1)


@pytest.mark.medium
@pytest.mark.parametrize(("n", "loss"), [(2, 0), (7, 0), (7, 0.2), (61, 0)])
def test_driven_kets(n, loss, engine):
    for rng, tol, scale in seeded(7):
        static = scale * random_hermitian(rng, n) + 1j * loss * random_hermitian(rng, n)
        driven, ket = random_hermitian(rng, n), random_ket(rng, n)
        pulse, omega = (
            (rng.uniform(1, 4), rng.uniform(1, 3), rng.uniform(0.2, 1)),
            rng.uniform(0, 6),
        )
        H = qd.exact_cut(static) + s.Gaussian(*pulse) * s.Cosine(1, omega) * driven
        result = qd.sesolve(H, ket, TIMES, observables={"A": driven}, tol=tol)

        def matrix(t, parts=(static, pulse, omega, driven)):
            return parts[0] + gaussian(t, *parts[1]) * np.cos(parts[2] * t) * parts[3]

        exact = integrate(matrix, ket, TIMES, max_step=0.2)
        errors = np.linalg.norm(result.states - exact, axis=1)
        assert_honest(result, (errors / np.maximum(np.linalg.norm(exact, axis=1), 1)).max())
        means = np.einsum("ti,ij,tj->t", exact.conj(), driven, exact)
        assert_allclose(result.expect["A"], means, rtol=0, atol=10 * tol)
        assert result.stats["engine"] == engine


@pytest.mark.medium
@pytest.mark.parametrize("n", [3, 19])
def test_density_matrices_with_dense_jumps(n):
    for rng, tol, scale in seeded():
        H, rho = scale * random_hermitian(rng, n), random_density(rng, n)
        jumps = [rng.uniform(0.05, 1) * random_matrix(rng, n) / n**0.5 for _ in range(2)]
        result = qd.mesolve(qd.exact_cut(H), rho, TIMES, jumps, tol=tol)
        generator = lindbladian(H, jumps)
        exact = np.array(
            [expm_multiply(t * generator, rho.T.ravel()).reshape(n, n).T for t in TIMES]
        )
        assert_honest(result, frobenius_error(result.states, exact) / np.linalg.norm(rho))
        assert result.stats["trace_drift"] < 1e-11


@pytest.mark.medium
@pytest.mark.parametrize("n", [4, 17])
def test_a_matrix_that_is_not_hermitian_under_a_complex_drive_and_a_moving_rate(n):
    a, matrix = lowering(n), random_matrix(np.random.default_rng(n), n)
    cut = qd.exact_cut(a)
    H = 0.3 * qd.number(n) + qd.plus_hc(s.Phasor(0.4, 1.3) * cut)
    result = qd.mesolve(
        H, matrix, TIMES, [cut], rates=[s.Gaussian(0.5, 2, 1)], observables={"a": a}
    )

    def model(t):
        drive = 0.4 * np.exp(1.3j * t) * a
        return 0.3 * a.T @ a + drive + drive.conj().T, [np.sqrt(gaussian(t, 0.5, 2, 1)) * a]

    def slope(t, flat):
        (H, (L,)), y = model(t), flat.reshape(n, n)
        G = -1j * H - L.T @ L / 2
        return (G @ y + y @ G.conj().T + L @ y @ L.T).ravel()

    options = {"method": "DOP853", "rtol": 1e-13, "atol": 1e-14, "dense_output": True}
    exact = solve_ivp(slope, (0, 4), matrix.ravel(), **options).sol(TIMES).T.reshape(-1, n, n)
    assert_honest(result, frobenius_error(result.states, exact) / np.linalg.norm(matrix))
    assert_allclose(result.expect["a"], np.einsum("ij,tji->t", a, exact), atol=1e-6)


@pytest.mark.medium
def test_propagators_and_channels():
    rng = np.random.default_rng(0)
    H, jump = random_hermitian(rng, 3), 0.3 * random_matrix(rng, 3)
    closed, damped = qd.propagator(H, TIMES), qd.propagator(H, TIMES, [jump])
    assert_honest(closed, largest_error(closed.states, [expm(-1j * H * t) for t in TIMES]))
    exact = [expm(lindbladian(H, [jump]) * t) for t in TIMES]
    assert_honest(damped, largest_error(damped.states, exact))


@pytest.mark.medium
@pytest.mark.parametrize("dims", [(2,) * 11, (3, 5, 2, 7, 6)])
def test_chains_with_distant_and_complex_terms(dims):
    rng, size = np.random.default_rng(1), np.prod(dims)

    def placed(matrices):
        factors = [matrices.get(site, sparse.identity(n)) for site, n in enumerate(dims)]
        ours = [qd.embed(qd.exact_cut(a), site, dims) for site, a in matrices.items()]
        return functools.reduce(qd.Operator.__matmul__, ours), functools.reduce(
            sparse.kron, factors
        )

    last = len(dims) - 1
    groups = [*((i,) for i in range(last + 1)), (0, 1), (last - 1, last), (0, last), (1, 2, 3)]
    terms = [placed({i: random_hermitian(rng, dims[i]) for i in sites}) for sites in groups]
    terms += [placed({i: np.diag(rng.normal(size=dims[i])) for i in (1, last)})]
    H, matrix = (sum(part) for part in zip(*terms, strict=True))
    ket, seen = random_ket(rng, size), {"H": H, "echo": qd.Overlap(np.eye(1, size)[0])}
    for tol in (1e-4, 1e-9):
        result = qd.sesolve(H, ket, [0, 1, 12], observables=seen, tol=tol)
        exact = np.array([expm_multiply(-1j * t * matrix.tocsr(), ket) for t in (0, 1, 12)])
        assert_honest(result, largest_error(result.states, exact))
        assert_allclose(result.expect["H"], ket.conj() @ (matrix @ ket), atol=40 * tol)
        assert_allclose(result.expect["echo"], exact[:, 0], atol=tol)


def test_a_sparse_graph_with_several_kets():
    rng, n = np.random.default_rng(2), 700
    places = rng.integers(n, size=(2, 4 * n))
    half = sparse.coo_matrix((random_matrix(rng, 4 * n, 1)[:, 0], tuple(places)), (n, n))
    H, kets = (half + half.conj().T).tocsr(), random_matrix(rng, n, 2) * [1e-20, 1e5]
    result = qd.sesolve(H, kets, [0, 3])
    norms = np.linalg.norm(kets, axis=0)
    errors = np.linalg.norm(result.final / norms - expm_multiply(-3j * H, kets / norms), axis=0)
    assert_honest(result, errors.max())


@pytest.mark.medium
def test_long_and_stiff_motions_take_few_steps():
    rng = np.random.default_rng(3)
    H, ket = random_hermitian(rng, 6), random_ket(rng, 6)
    energies, modes = np.linalg.eigh(H)
    long = qd.sesolve(qd.exact_cut(H), ket, [0, 1e6])
    assert (
        np.linalg.norm(long.final - modes @ (np.exp(-1e6j * energies) * (ket @ modes.conj())))
        < long.error
    )
    assert long.ok and long.stats["steps"] < 50

    # The excited level follows the drive, and has the population (Ω/γ)².
    drive = s.Gaussian(30.0, 5, 1) * qd.sigmax() / 2
    stiff = qd.mesolve(drive, [1, 0], [0, 5], [qd.destroy(2)], rates=[1e6], tol=1e-7)
    assert stiff.ok and stiff.stats["steps"] < 500
    assert_allclose(stiff.final[1, 1], (30 / 1e6) ** 2, rtol=1e-3)


NODES, WEIGHTS = np.polynomial.legendre.leggauss(10)
SIGNALS = {
    "shapes": s.DRAG(1, 5, 1.5, 0.3).imag + s.Sech(1, 4, 0.5) + s.FlatTop(0.5, 1, 8, 2).shift(0.5),
    "tones": (s.Phasor(1 + 1j, 2, 0.3) * s.Chirp(1, 1, 0.5).conj()).real + s.Cosine(1, 9) ** 2,
    "tables": s.Piecewise([1, 2, 5], [1, 2])
    + s.Linear([1, 2, 5], [1, 2, 0]) * s.Cubic([0.5, 2, 3, 5, 7], [1, 2, 0, 1, 3]),
    "narrow": s.Gaussian(50, 0, 0.002).shift(4) + s.FlatTop(30, 7, 7.01, 0),
}
FUNCTIONS = {
    "narrow": lambda t: jnp.where(abs(t - 4) < 0.005, 30.0, 0) + 9 * jnp.exp(-1e5 * (t - 7) ** 2),
    "switching": lambda t: (
        jnp.interp(t, jnp.array([0, 1, 4.0, 9]), jnp.array([0, 1, -1.0, 2])) + (t % 2) * jnp.tanh(t)
    ),
    "arrays": lambda t: (
        (jnp.array([1, 2j, 3]) @ jnp.exp(1j * jnp.arange(3) * t)).real + jnp.sinc(t - 5)
    ),
}


@pytest.mark.medium
@pytest.mark.parametrize("name", [*SIGNALS, *(f"Function, {name}" for name in FUNCTIONS)])
def test_no_signal_is_stepped_over(name):
    signal = SIGNALS.get(name) or s.Function(FUNCTIONS[name.partition(", ")[2]])
    # Every jump and kink lies at the end of a panel.
    middles, width = np.arange(4000) * 0.0025 + 0.00125, 0.00125
    angle = (np.asarray(signal(middles[:, None] + width * NODES)) * WEIGHTS).sum() * width / 2
    for tol in (1e-4, 1e-9):
        result = qd.sesolve(signal * qd.sigmax() / 2, qd.basis(2, 0), [0, 10], tol=tol)
        assert_honest(
            result, np.linalg.norm(result.final - np.array([np.cos(angle), -1j * np.sin(angle)]))
        )


@pytest.mark.medium
def test_single_precision(single):
    rng = np.random.default_rng(4)
    static, driven, ket = random_hermitian(rng, 4), random_hermitian(rng, 4), random_ket(rng, 4)
    scales = np.array([0.3, 1.1, 7.7])
    results = jax.vmap(
        lambda x: qd.sesolve(x * qd.asoperator(static) + s.Cosine(x, 2.1) * driven, ket, TIMES)
    )(scales)
    assert results.states.dtype == np.complex64 and results.ok.all()
    for x, states, error in zip(scales, results.states, results.error, strict=True):
        exact = integrate(lambda t, x=x: x * (static + np.cos(2.1 * t) * driven), ket, TIMES)
        assert largest_error(states, exact) <= error <= 1e-4


def faulty(energy, sigma, end, tol, amplitude, rate, drive, steps):
    a = qd.destroy(6)
    H = energy * qd.number(6) + s.Gaussian(drive, 1, sigma) * (a + a.dag())
    ket = amplitude * qd.basis(6, 0)
    return qd.mesolve(H, ket, [0, end], [a], rates=[rate], tol=tol, max_steps=steps)


@pytest.mark.medium
def test_each_member_has_its_own_status_and_the_values_that_it_has_alone():
    good = {"energy": 1, "sigma": 1, "end": 3, "tol": 1e-8, "amplitude": 1, "rate": 0.1}
    good |= {"drive": 0.1, "steps": 1000}
    cases = [
        (qd.Status.OK, {}),
        (qd.Status.INACCURATE, {"tol": 1e-17}),
        (qd.Status.STEP_LIMIT, {"steps": 1, "energy": 10}),
        (qd.Status.BAD_SIGNAL, {"sigma": -1}),
        (qd.Status.BAD_OPERATOR, {"energy": np.nan}),
        (qd.Status.BAD_STATE, {"amplitude": np.inf}),
        (qd.Status.BAD_TIMES, {"end": -1}),
        (qd.Status.BAD_OPTION, {"tol": 0}),
        (qd.Status.BAD_RATE, {"rate": -1}),
        (qd.Status.TRUNCATED, {"drive": 2}),
        (qd.Status.OK, {"energy": 5}),
    ]
    columns = {name: np.array([(good | case)[name] for _, case in cases], float) for name in good}
    solve = jax.jit(jax.vmap(lambda point: faulty(**point)))
    results = solve(columns)
    assert results.status.tolist() == [status for status, _ in cases]
    assert np.isfinite(results.final).all((1, 2)).tolist() == [x.has_values for x, _ in cases]
    for member in (0, len(cases) - 1):
        alone = solve({name: np.full(len(cases), x[member]) for name, x in columns.items()})
        assert_array_equal(alone.final[3], results.final[member])
        assert alone.stats["steps"][3] == results.stats["steps"][member]


@pytest.mark.medium
def test_a_signal_that_turns_nan_or_a_rate_that_turns_negative_is_named():
    with pytest.raises(qd.BadValueError, match="NaN or an infinity arose"):
        qd.sesolve(s.Function(lambda t: jnp.log(1.5 - t)) * qd.sigmax(), [1, 0], [0, 2])
    with pytest.raises(qd.BadValueError, match="a rate is negative"):
        qd.mesolve(qd.sigmax(), [1, 0], [0, 2], [qd.sigmam()], rates=[s.Cosine(1, 1)])


@pytest.mark.medium
def test_gain_on_a_faint_part_of_the_state():
    seeded_mode = qd.sesolve(np.diag([0, 1j]), [1, 1e-16], np.linspace(0, -np.log(1e-16), 30))
    assert_honest(seeded_mode, np.linalg.norm(seeded_mode.final - np.ones(2)) / 2**0.5)
    # The gain sits at the far end of a chain, which the state reaches only by its tail.
    H = np.eye(20, k=1) + np.eye(20, k=-1) + np.diag(10j * (np.arange(20) == 19))
    far, exact = qd.sesolve(H, np.eye(20)[0], [0, 4]), np.eye(20)[0]
    for _ in range(400):
        exact = expm(-0.01j * H) @ exact
    assert_honest(far, np.linalg.norm(far.final - exact) / np.linalg.norm(exact))


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore::quantumdyn.AccuracyWarning")
@pytest.mark.parametrize(("length", "saves"), [(100, 2), (400, 801), (800, 1601)])
def test_deep_loss_that_gain_undoes_is_right_or_flagged(length, saves):
    H = s.Piecewise([0, length, 2 * length], [1, -1]) * np.array([[-1j, 0.3], [0.3, -1j]])
    result = qd.sesolve(H, [1, 0], np.linspace(0, 2 * length, saves))
    assert np.linalg.norm(result.final - np.array([1, 0])) <= result.error
