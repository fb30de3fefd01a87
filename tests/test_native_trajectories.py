"""Trajectories on the native engine: that they are XLA's, and depend on the key and i alone."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import N, X, Z, lindbladian, lowering, random_hermitian, random_ket, random_matrix
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.engines import primitive
from quantumdyn.engines.native import library
from quantumdyn.solvers import dispatch

KEY, TIMES, DOWN = jax.random.key(3), np.array([0, 0.4, 0.4, 1]), lowering(2)
MIXED = np.array([[0.4, 0.2j], [-0.2j, 0.6]])
SEEN = {"observables": {"z": Z, "down": DOWN}, "save_states": True}


def mixed_jumps(x=1.0, ntraj=11, **options):
    options = {"key": KEY, "ntraj": ntraj, "tol": 1e-9, "rates": [2.0, 0.5]} | SEEN | options
    return qd.mcsolve(x * X + 3 * np.eye(2), MIXED, TIMES, [DOWN, Z], **options)


def clicks(x=1.0, ntraj=11, **options):
    options = {"key": KEY, "ntraj": ntraj, "tol": 1e-9, "efficiency": 0.7} | SEEN | options
    measured = [DOWN + s.Piecewise([0.2, 0.7], [0.5j]) * Z]
    return qd.jsmesolve(x * X, MIXED, TIMES, [Z / 2], measured=measured, dark_counts=1, **options)


def diffusing_kets(x=1.0, ntraj=11, **options):
    options = {"key": KEY, "ntraj": ntraj, "heterodyne": True} | SEEN | options
    return qd.ssesolve(x * X + 3 * np.eye(2), [0, 1], TIMES, measured=[DOWN / 2], **options)


def diffusing_matrices(x=1.0, ntraj=11, **options):
    options = {"key": KEY, "ntraj": ntraj, "efficiency": [0.7, 1]} | SEEN | options
    measured = [s.Phasor(0.5, 2.0) * DOWN, Z / 4]
    return qd.smesolve(x * X, MIXED, TIMES, [Z / 2], measured=measured, **options)


def filtered(x=1.0, **options):
    options = {"record": [1, 2j, -1], "heterodyne": True, "efficiency": 0.7} | SEEN | options
    return qd.filter_record(x * X, MIXED, TIMES, [Z / 2], measured=[DOWN], **options)


ENSEMBLES = [mixed_jumps, clicks, diffusing_kets, diffusing_matrices]


def public(result):
    names = ["states", "final", "expect", "stderr", "samples", "jump_times", "jump_channels"]
    names += ["records", "record_times", "log_likelihood", "status"]
    return {name: getattr(result, name) for name in names if hasattr(result, name)}


def assert_agree(found, expected, atol):
    def check(a, b):
        assert a.dtype == b.dtype and a.shape == b.shape
        assert_allclose(a, b, rtol=0, atol=atol)

    jax.tree.map(check, public(found), public(expected))


@pytest.mark.medium
@pytest.mark.parametrize(
    "solve",
    [
        *ENSEMBLES[:3],
        *(pytest.param(x, marks=pytest.mark.slow) for x in (diffusing_matrices, filtered)),
    ],
)
def test_the_same_trajectories_are_drawn_on_xla(solve):
    with qd.engine("native"):
        found = solve()
    with qd.engine("xla"):
        expected = solve()
    assert_agree(found, expected, 1e-7)
    assert_allclose(found.error, expected.error, rtol=0.01, atol=1e-8)


def test_a_plain_call_compiles_nothing_for_any_number_of_trajectories(compilations):
    a, vacuum = qd.destroy(9), qd.basis(9, 0)
    H, options = s.Cosine(0.3, 1) * (a + a.dag()), {"key": KEY, "observables": {"a": a}}
    for ntraj in (1, 5, 40):
        results = [solve(ntraj=ntraj) for solve in ENSEMBLES]
        results.append(qd.mcsolve(H, vacuum, TIMES, [1e-3 * a], ntraj=ntraj, **options))
        results.append(qd.smesolve(H, vacuum, TIMES, measured=[a], ntraj=ntraj, **options))
        assert all(isinstance(x.final, jax.Array) and len(x.final) == ntraj for x in results)
    assert filtered().stats["engine"] == "native" and not compilations


@pytest.mark.parametrize("solve", ENSEMBLES)
def test_a_trajectory_depends_on_neither_ntraj_nor_threads(solve):
    whole = solve(ntraj=70)
    with ThreadPoolExecutor(2) as pool:
        few, again = pool.map(lambda ntraj: solve(ntraj=ntraj), (3, 70))
    assert_array_equal(few.states, whole.states[:3])
    assert_agree(again, whole, 0)
    assert not np.allclose(solve(key=jax.random.key(4), ntraj=70).final, whole.final)


@pytest.mark.parametrize("solve", [mixed_jumps, diffusing_matrices, filtered])
def test_a_traced_batch_is_one_call_and_has_the_plain_trajectories(solve):
    lowered = jax.jit(jax.vmap(solve)).lower(np.array([0.3, np.nan, 2.0]))
    assert lowered.as_text().count(f"@{library.TARGET}") == 1
    batch = lowered.compile()(np.array([0.3, np.nan, 2.0]))
    assert_agree(jax.tree.map(lambda x: x[2], batch), solve(2.0), 1e-8)
    assert batch.ok.tolist() == [True, False, True] and np.isnan(batch.final[1]).all()


def test_every_kind_of_key_serves_and_single_precision_draws_the_same():
    expected = mixed_jumps(tol=1e-4)
    assert_agree(mixed_jumps(key=jax.random.PRNGKey(3), tol=1e-4), expected, 0)
    assert mixed_jumps(key=jax.random.key(3, impl="rbg")).ok
    with qd.precision("single"):
        traced = jax.jit(lambda key: mixed_jumps(key=key, tol=1e-4).final)(KEY)
    assert traced.dtype == np.complex64
    assert_allclose(traced, expected.final, atol=1e-3)


def replayed(H, jumps, ket, result, i):
    """The final ket that the record of trajectory i implies."""
    effective, before = H - 0.5j * sum(L.conj().T @ L for L in jumps), 0.0
    count = int(result.jump_counts[i])
    for t, k in zip(
        np.array(result.jump_times)[i, :count], np.array(result.jump_channels)[i], strict=False
    ):
        ket, before = jumps[k] @ expm(-1j * effective * (t - before)) @ ket, t
        ket /= np.linalg.norm(ket)
    ket = expm(-1j * effective * (float(result.times[-1]) - before)) @ ket
    return ket / np.linalg.norm(ket)


@pytest.mark.medium
def test_seeded_models_of_every_size_jump_as_their_records_say():
    for seed in range(24):
        rng = np.random.default_rng(seed)
        n, tol = int(rng.integers(1, 20)), 10 ** rng.uniform(-9, -4)
        a, ket = lowering(n), random_ket(rng, n)
        H = 10 ** rng.uniform(-1, 1.5) * (a.T @ a + random_hermitian(rng, n))
        jumps = [10 ** rng.uniform(-2, 0.3) * x for x in (a, random_matrix(rng, n) / n)]
        result = qd.mcsolve(qd.exact_cut(H), ket, [0, 0.5, 2], jumps, key=KEY, ntraj=3, tol=tol)
        for i in range(3):
            assert np.linalg.norm(result.final[i] - replayed(H, jumps, ket, result, i)) < tol


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_stiff_decay_takes_few_steps_between_its_jumps(is_watched):
    # A cavity leaks through a qubit that decays a million times faster.
    a, b = qd.tensor(qd.destroy(6), qd.eye(2)), qd.tensor(qd.eye(6), qd.sigmam())
    H, jumps = 500 * (a.dag() @ b + b.dag() @ a) + a.dag() @ a, [1e3 * b, 0.5 * a]
    ket = np.kron([0.5, 0.5, 0.5, 0.5j, 0, 0], [0.6, 0.8])
    dense, matrices = np.asarray(H.to_dense()), [np.asarray(L.to_dense()) for L in jumps]
    options = {"key": KEY, "ntraj": 300, "max_steps": 300, "tol": 1e-7}
    options["observables"] = {"n": a.dag() @ a}
    H = H if is_watched else qd.exact_cut(H)
    result = qd.mcsolve(H, ket, TIMES, jumps, **options)
    for i in range(12):
        assert np.linalg.norm(result.final[i] - replayed(dense, matrices, ket, result, i)) < 1e-7
    rho = expm(lindbladian(dense, matrices)) @ np.kron(ket.conj(), ket)
    exact = np.repeat(np.arange(6), 2) @ rho[::13].real
    assert abs(result.expect["n"][-1] - exact) < 4 * result.stderr["n"][-1] < 0.2

    few = qd.mcsolve(H, ket, TIMES, jumps, **options | {"ntraj": 3})
    assert_array_equal(few.final, result.final[:3])
    matrices = qd.jsmesolve(H, ket, TIMES, measured=jumps, **options | {"ntraj": 3})
    assert_allclose(matrices.jump_times, few.jump_times, atol=1e-6)


def test_a_stiff_decay_waits_as_long_as_its_norm_says():
    H, L = 50 * X, 100 * DOWN
    options = {"key": KEY, "ntraj": 4, "observables": {"n": N}, "tol": 1e-8, "max_steps": 500}
    result = qd.mcsolve(H, [1, 0], [0, 30], [L], **options)
    # A slow decay at the same rate draws the same hazards, and so shows them.
    slow = qd.mcsolve(0 * Z, [1, 0], [0, 30], [np.eye(2)], key=KEY, ntraj=4, tol=1e-9)
    waits, hazards = (np.diff(x.jump_times[:, :10], prepend=0).ravel() for x in (result, slow))
    kets = np.array([expm((-1j * H - L.T @ L / 2) * t)[:, 0] for t in waits])
    assert_allclose(-2 * np.log(np.linalg.norm(kets, axis=1)), hazards, atol=1e-7)


def test_drawn_currents_follow_their_means_without_lag():
    # A coherent state stays one, so its mean current is known whatever the noise.
    times, options = np.array([0, 1, 2.5, 2.5, 3]), {"key": KEY, "ntraj": 1, "substeps": 40}

    def miss(signal, shape):
        a, start = qd.destroy(16), qd.coherent(16, 1.0)
        result = qd.ssesolve(2 * qd.number(16), start, times, measured=[signal * a], **options)
        noise = qd.ssesolve(0 * Z, [1, 0], times, measured=[0 * Z], **options).records
        edges = np.asarray(result.record_times)
        means = (result.records - noise)[0, :, 0] - 2 * shape((edges[1:] + edges[:-1]) / 2).real
        return abs(means[np.diff(edges) > 0])

    # The values at the bins' starts are off by up to 0.05.
    assert miss(1.0, lambda t: np.exp(-(0.5 + 2j) * t))[1:].max() < 0.02
    assert np.median(miss(s.Phasor(1.0, 0.0), lambda t: np.exp(-(0.5 + 2j) * t))) < 0.003
    # A detector that is switched on must not overshoot.
    switched = miss(s.Piecewise([1, 4], [1.0]), lambda t: (t > 1) * np.exp((1 - t) / 2 - 2j * t))
    assert switched.max() < 0.09


@pytest.mark.parametrize("levels", [(13, 1), (7, 2), (2, 9)])
def test_banded_and_scattered_operators_give_the_exponentials_of_their_records(levels):
    n, rng = np.prod(levels), np.random.default_rng(0)
    a, b = np.kron(lowering(levels[0]), np.eye(levels[1])), np.kron(*map(lowering, levels))
    sparse = random_matrix(rng, n) * (rng.random((n, n)) < 0.1)
    H, L, loss = a.T @ a + 1j * (a - a.T) + b + b.T, (0.3 + 0.1j) * a, 0.3 * sparse
    ket, one, options = random_ket(rng, n), np.eye(n), {"key": KEY, "ntraj": 1, "substeps": 2}
    options |= {"measured": [L], "tol": 1.0}
    for jumps in ([], [loss]):
        solve = functools.partial(qd.smesolve, jumps=jumps) if jumps else qd.ssesolve
        result, rho = solve(qd.exact_cut(H), ket, [0, 0.1], **options), np.kron(ket.conj(), ket)
        for current in np.asarray(result.records)[0, :, 0]:
            K = current * L - (L.conj().T @ L + L @ L) / 2
            kick = np.kron(one, K) + np.kron(K.conj(), one)
            rho = expm(0.05 * (lindbladian(H, [0 * L, *jumps]) + kick)) @ rho
        rho, final = rho.reshape(n, n).T, result.final[0]
        assert_allclose(final if jumps else qd.ket2dm(final), rho / rho.trace(), atol=2e-8)


@pytest.mark.parametrize("solver", ["mcsolve", "ssesolve", "jsmesolve", "smesolve"])
def test_a_state_too_large_for_the_lanes_does_as_its_small_factor(solver):
    def solve(idle):
        def big(a):
            return qd.tensor(a, qd.eye(idle))

        start = np.kron([0.6, 0.8], np.eye(1, idle)[0])
        H, seen = s.Cosine(2, 1) * big(X) + big(Z + 1), {"down": big(DOWN)}
        options = {"jumps" if solver == "mcsolve" else "measured": [big(DOWN)], "observables": seen}
        options |= {"tol": 1e-9} if solver in ("mcsolve", "jsmesolve") else {"substeps": 40}
        return getattr(qd, solver)(H, start, [0, 1, 3], key=KEY, ntraj=3, **options)

    idle = 1100 if solver in ("mcsolve", "ssesolve") else 35
    large, small = solve(idle), solve(2)
    assert_allclose(large.samples["down"], small.samples["down"], atol=1e-7)
    assert_allclose(large.stderr["down"], small.stderr["down"], atol=1e-4)
    first = (slice(None), *[slice(None, None, idle)] * (large.final.ndim - 1))
    second = (slice(None), *[slice(None, None, 2)] * (large.final.ndim - 1))
    assert_allclose(large.final[first], small.final[second], atol=1e-7)


@pytest.mark.parametrize(("levels", "rate"), [(3, 1.0), (3, 1e4), (20, 1.0)])
def test_a_filter_is_a_product_of_exponentials(levels, rate):
    rng = np.random.default_rng(levels)
    H, L = random_hermitian(rng, levels), random_matrix(rng, levels) / levels**0.5
    loss, ket, record = rate**0.5 * lowering(levels), random_ket(rng, levels), rng.normal(0, 2, 4)
    result = qd.filter_record(
        qd.exact_cut(H), ket, np.linspace(0, 1, 5), [loss], measured=[L], record=record
    )
    rho, one = np.kron(ket.conj(), ket), np.eye(levels)
    for current in record:
        K = current * L - (L.conj().T @ L + L @ L) / 2
        rho = expm((lindbladian(H, [loss]) + np.kron(one, K) + np.kron(K.conj(), one)) / 4) @ rho
    rho = rho.reshape(levels, levels).T
    assert np.linalg.norm(result.final - rho / rho.trace()) <= result.error + 1e-13
    assert result.ok and abs(result.log_likelihood[-1] - np.log(rho.trace())) < 1e-9


@pytest.mark.medium
def test_failures_have_their_statuses():
    with pytest.raises(qd.StepLimitError):
        mixed_jumps(rates=[1.0, 1e4], max_steps=100)
    with pytest.raises(qd.BadValueError, match="negative"):
        mixed_jumps(rates=[s.Cosine(1, 5), 1.0])
    with pytest.raises(qd.BadValueError, match="`record` must be finite"):
        filtered(record=[1, np.nan, 0])
    with pytest.raises(qd.BadValueError, match="raise `substeps`"):
        qd.ssesolve(0 * Z, [1, 1], [0, 100], measured=[30 * Z], key=KEY, ntraj=3)
    efficiencies = np.array([-0.1, 0.5, 1.1])
    assert jax.vmap(lambda x: clicks(efficiency=x).ok)(efficiencies).tolist() == [0, 1, 0]
    with qd.engine("native"), pytest.raises(ValueError, match="`devices`"):
        mixed_jumps(devices=jax.devices()[:2])


@pytest.mark.parametrize("solve", [clicks, diffusing_matrices, filtered])
def test_a_damaged_description_of_trajectories_never_crashes(solve, monkeypatch):
    caught = []
    monkeypatch.setattr(
        dispatch, "solve_plainly", lambda x: caught.append(x) or primitive.solve_plainly(x)
    )
    solve(max_steps=30, **({} if solve is filtered else {"ntraj": 2}))
    rng, words = np.random.default_rng(0), np.frombuffer(caught[0].description, np.int32)
    refusals = []
    for place in [*range(0, len(words), 2), *range(len(words) - 60, len(words))]:
        damaged = words.copy()
        damaged[place] = rng.choice([-1, 0, 1, 2, 3, words[place] + 1, 2**31 - 1])
        try:
            primitive.solve_plainly(caught[0]._replace(description=damaged.tobytes()))
        except ValueError as error:
            refusals.append(str(error))
    assert refusals and all("the description has a wrong" in message for message in refusals)
