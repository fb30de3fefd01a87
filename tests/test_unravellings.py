"""Mixed starts, diffusing kets, heterodyne currents and imperfect counters, against physics.

Keys are fixed, so the statistical tests cannot flake. `test_native_trajectories.py` checks that XLA
draws the same trajectories.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import N, X, Z, integrate_density, lindbladian, lowering, random_matrix
from scipy import stats
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import signals as s

KEY, DOWN, TIMES = jax.random.key(0), lowering(2), np.linspace(0, 2, 5)


def assert_follows(result, name, A, states):
    expected = np.einsum("ij,tji->t", A, states)
    assert (abs(result.expect[name] - expected) <= 4 * result.stderr[name] + 1e-6).all()
    assert result.stderr[name].max() < 0.03


def test_jumps_from_a_density_matrix_follow_the_master_equation():
    root, a = random_matrix(np.random.default_rng(0), 3)[:, :2], lowering(3)
    rho, H = root @ root.conj().T, a + a.T
    options = {"key": KEY, "ntraj": 4000, "observables": {"a": a}, "save_states": True}
    result = qd.mcsolve(qd.exact_cut(H), rho, TIMES, [a], **options)
    rho /= rho.trace()
    assert_follows(result, "a", a, integrate_density(lambda t: (H, [a]), rho, TIMES))
    first = np.asarray(result.states[:, 0])
    assert_allclose(first.T @ first.conj() / 4000, rho, atol=0.02)


def test_a_diagonal_start_gives_its_levels_and_a_pure_one_its_ket():
    def starts(rho):
        return np.asarray(qd.mcsolve(0 * Z, rho, [0], [], key=KEY, ntraj=500).final)

    excited = starts(np.diag([0.7, 0.3]))[:, 1]
    assert (
        set(excited) == {0, 1} and stats.binomtest(int(excited.sum().real), 500, 0.3).pvalue > 0.01
    )
    assert_allclose(abs(starts(qd.ket2dm([0.6, 0.8j])) @ [0.6, -0.8j]), 1, atol=1e-14)


def test_a_start_too_rare_to_be_drawn_still_counts():
    options = {"key": KEY, "ntraj": 100, "observables": {"n": N}}
    result = qd.mcsolve(Z, np.diag([1 - 1e-4, 1e-4]), [0, 1], [], **options)
    assert not result.samples["n"].any()
    assert_allclose(result.stderr["n"], np.sqrt(1e-4 / 100), rtol=1e-6)


@pytest.mark.medium
def test_a_traced_density_matrix_is_checked_and_has_no_derivative():
    def solve(rho):
        return qd.mcsolve(X, rho, [0, 1], [DOWN], key=KEY, ntraj=8, observables={"n": N})

    batch = jax.jit(jax.vmap(solve))(np.array([np.diag([0.7, 0.3]), Z, DOWN + N]))
    assert batch.status.tolist() == [0, qd.Status.BAD_STATE, qd.Status.BAD_STATE]
    assert_allclose(batch.final[0], solve(np.diag([0.7, 0.3])).final, atol=1e-12)
    with pytest.raises(ValueError, match="by a density matrix"):
        jax.eval_shape(jax.grad(lambda x: solve(x * N + np.eye(2)).expect["n"][-1]), 1.0)


@pytest.mark.parametrize("heterodyne", [False, True])
def test_diffusing_kets_are_the_pure_states_of_the_master_equation(heterodyne):
    H, measured = s.Cosine(1, 1) * X, [DOWN, 0.3 * Z]
    options = {"measured": measured, "key": KEY, "heterodyne": heterodyne, "substeps": 40}
    kets = qd.ssesolve(H, [0, 2], TIMES, ntraj=600, observables={"n": N}, **options)
    states = integrate_density(lambda t: (np.cos(t) * X, measured), N, TIMES)
    assert_follows(kets, "n", N, states)
    matrices = qd.smesolve(H, [0, 1], TIMES, ntraj=40, **options)
    final = np.asarray(kets.final[:40])
    assert_allclose(final[:, :, None] * final[:, None].conj(), matrices.final, atol=1e-7)
    assert_allclose(kets.records[:40], matrices.records, atol=1e-6)
    assert_allclose(kets.error, matrices.error, rtol=0.01)


def test_a_heterodyne_record_is_the_field_in_white_noise_and_its_filter_gives_the_state():
    alpha, a = 0.8 * np.exp(1j), qd.destroy(14)
    model = (2 * qd.number(14), qd.coherent(14, alpha))
    options = {"measured": [a], "efficiency": 0.6, "heterodyne": True}
    result = qd.smesolve(*model, [0, 1], key=KEY, ntraj=400, substeps=20, **options)
    edges = np.asarray(result.record_times)
    field = 0.6**0.5 * alpha * np.exp(-(0.5 + 2j) * edges[:-1])
    noise = (np.asarray(result.records[..., 0]) - field[None]) * 0.05**0.5
    assert abs(np.mean(noise * field.conj()[None])) < 0.015 < 0.25 * np.mean(abs(field) ** 2) * 0.3
    assert_allclose([np.mean(abs(noise) ** 2), np.mean(noise**2)], [1, 0], atol=0.05)
    followed = qd.filter_record(*model, edges, record=result.records[5], **options)
    assert_allclose(followed.final, result.final[5], atol=1e-7)


def test_imperfect_counters_follow_the_master_equation_and_their_records_give_the_states():
    measured, shares, dark = [DOWN, 0.5 * X], [0.6, 0.9], [0.3, 0.0]
    options = {"measured": measured, "efficiency": shares, "dark_counts": dark, "tol": 1e-8}
    result = qd.jsmesolve(
        Z + X, N, TIMES, [Z], rates=[0.1], key=KEY, ntraj=2000, observables={"n": N}, **options
    )
    jumps = [*measured, 0.1**0.5 * Z]
    assert_follows(result, "n", N, integrate_density(lambda t: (Z + X, jumps), N, TIMES))

    clicks = [
        x * np.kron(L, L) + y * np.eye(4) for L, x, y in zip(measured, shares, dark, strict=True)
    ]
    between = lindbladian(Z + X, jumps) - sum(clicks)
    i = int(np.argmax(result.jump_counts))
    rho, before, count = N.ravel(), 0.0, int(result.jump_counts[i])
    for t, k in zip(
        np.array(result.jump_times)[i, :count], np.array(result.jump_channels)[i], strict=False
    ):
        rho, before = clicks[k] @ expm(between * (t - before)) @ rho, t
    rho = (expm(between * (2 - before)) @ rho).reshape(2, 2).T
    assert count > 4 and np.linalg.norm(result.final[i] - rho / rho.trace()) < 1e-8
    silent = (expm(2 * between) @ N.ravel())[::3].sum().real
    assert stats.binomtest(int((result.jump_counts == 0).sum()), 2000, silent).pvalue > 0.01


def test_perfect_counters_click_when_kets_jump():
    options = {"key": KEY, "ntraj": 20, "tol": 1e-9}
    kets = qd.mcsolve(X, [0, 1], [0, 5], [DOWN, Z / 2], **options)
    matrices = qd.jsmesolve(X, [0, 1], [0, 5], measured=[DOWN, Z / 2], **options)
    assert_allclose(matrices.jump_times, kets.jump_times, atol=1e-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"dark_counts": -1}, "at least 0"), ({"dark_counts": [0, 0]}, "one for each")],
)
def test_bad_arguments_of_counters(changes, message):
    with pytest.raises(ValueError, match=message):
        qd.jsmesolve(Z, N, [0, 1], measured=[DOWN], key=KEY, ntraj=2, **changes)


def counted(x, key):
    options = {"key": key, "ntraj": 400, "max_jumps": 12, "observables": {"n": N}}
    options |= {"measured": [x[1] * qd.destroy(2)], "efficiency": x[2], "dark_counts": x[3]}
    return qd.jsmesolve(x[0] * qd.sigmax(), N, [0, 1.5], **options).expect["n"][-1]


def mixed(x, key):
    options = {"key": key, "ntraj": 400, "max_jumps": 12, "observables": {"n": N}}
    rho, jumps = np.diag([0.3, 0.7]), [x[1] * qd.destroy(2)]
    return qd.mcsolve(x[0] * qd.sigmax(), rho, [0, 1.5], jumps, **options).expect["n"][-1]


def diffusing(x, key):
    options = {"key": key, "ntraj": 60, "substeps": 40, "observables": {"n": N}}
    options |= {"measured": [x[1] * qd.destroy(2)], "heterodyne": True}
    return qd.ssesolve(x[0] * qd.sigmax(), [0, 1], [0, 1.5], **options).expect["n"][-1]


@pytest.mark.slow
@pytest.mark.parametrize(("mean", "excited"), [(counted, 1), (mixed, 0.7), (diffusing, 1)])
def test_gradients_of_means_are_unbiased_and_see_the_plain_trajectories(mean, excited):
    def exact(x):
        generator = lindbladian(x[0] * X, [x[1] * DOWN])
        return (expm(1.5 * generator) @ [1 - excited, 0, 0, excited])[3].real

    # The slopes of diffusing trajectories scatter the most.
    keys = jax.random.split(KEY, 48 if mean is diffusing else 12)
    x = np.array([0.7, 0.9, 0.6, 0.3])
    both = jax.jit(jax.value_and_grad(mean))
    values, slopes = (np.array(y) for y in zip(*(both(x, key) for key in keys), strict=True))
    assert_allclose(values[0], mean(x, keys[0]), atol=1e-7)
    expected = [(exact(x + step) - exact(x - step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    errors = stats.sem(slopes)
    assert (abs(slopes.mean(0) - expected) <= 4 * errors).all() and errors.max() < 0.02
    if mean is counted:
        assert jnp.isnan(both(x * [1, 1, 1, 0], KEY)[1][3])


@pytest.mark.medium
@pytest.mark.parametrize("solver", [qd.ssesolve, qd.smesolve])
def test_steps_that_are_far_too_long_are_not_ok(solver):
    down, number, oscillator = qd.destroy(2), qd.number(2), qd.signals.Phasor(1.0, 1000.0)

    def drawn(H, L, end):
        options = {"key": jax.random.key(0), "ntraj": 200, "observables": {"n": number}}
        return solver(H, [0, 1], np.linspace(0, end, 9), measured=[L], **options)

    unresolved = (1000 * number, down), (1000 * qd.sigmax(), down), (0 * number, oscillator * down)
    for H, L in (*unresolved, (qd.sigmax(), 10 * qd.sigmaz())):
        with pytest.warns(qd.AccuracyWarning, match="substeps"):
            assert not drawn(H, L, 20).ok
    # A local oscillator mixes the signal down, and a term that commutes with it does no harm.
    mixed_down = drawn(1000 * number, oscillator * down, 1)
    assert mixed_down.ok and drawn(1000 * number, qd.sigmaz(), 1).ok
    assert abs(mixed_down.expect["n"][-1] - np.exp(-1)) < 4 * mixed_down.stderr["n"][-1]
