"""Jump and diffusive trajectories. Keys are fixed, so the statistical tests cannot flake."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import N, X, Z, gaussian, integrate, integrate_density, lowering
from scipy import stats
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import signals as s

pytestmark = [pytest.mark.optimised, pytest.mark.both_engines]

KEY, DOWN = jax.random.key(0), lowering(2)


def assert_within_errors(result, name, expected):
    assert (abs(result.expect[name] - expected) <= 4 * result.stderr[name] + 1e-6).all()


@pytest.mark.medium
def test_means_follow_the_master_equation_and_records_give_the_states():
    a, times = lowering(4), np.linspace(0, 3, 7)

    def model(t):
        H = 0.5 * a.T @ a + gaussian(t, 2, 1, 0.5) * (a + a.T)
        return H, [
            np.sqrt(1 + np.cos(t)) * a,
            np.sqrt(0.6 * (0.7 <= t < 2)) * (a.T + np.cos(t) * a),
        ]

    H = 0.5 * qd.number(4) + s.Gaussian(2, 1, 0.5) * (a + a.T)
    rates = [1 + s.Cosine(1, 1), s.Piecewise([0.7, 2], [0.6])]
    options = {"rates": rates, "observables": {"n": a.T @ a, "a": a}, "save_states": True}
    jumps = [a, a.T + s.Cosine(1, 1) * a]
    result = qd.mcsolve(H, [0, 2, 0, 0], times, jumps, key=KEY, ntraj=1500, tol=1e-8, **options)
    states = integrate_density(model, np.diag([0.0, 1, 0, 0]), times, [0.7, 2])
    for name, A in options["observables"].items():
        assert_within_errors(result, name, np.einsum("ij,tji->t", A, states))
    assert_allclose(result.stderr["n"], stats.sem(result.samples["n"]), atol=1e-12)
    assert_allclose(result.states[:, -1], result.final, rtol=0, atol=1e-15)

    def effective(t):
        H, jumps = model(t)
        return H - 0.5j * sum(L.T @ L for L in jumps)

    i = int(np.argmax(result.jump_counts))
    ket, before, count = np.eye(4)[1], 0.0, result.jump_counts[i]
    for t, k in zip(
        np.array(result.jump_times[i, :count]), result.jump_channels[i, :count], strict=True
    ):
        ket, before = model(t)[1][k] @ integrate(effective, ket, [before, t], [0.7, 2])[-1], t
    ket = integrate(effective, ket, [before, 3], [0.7, 2])[-1]
    assert count > 5 and np.linalg.norm(result.final[i] - ket / np.linalg.norm(ket)) < 1e-8


def fluorescence(ntraj, **options):
    return qd.mcsolve(
        1.5 * X, [1, 0], [0, 40], [DOWN, DOWN], rates=[0.25, 0.75], key=KEY, ntraj=ntraj, **options
    )


def survival(t):
    return np.array([np.linalg.norm(expm((-1.5j * X - N / 2) * x)[:, 0]) ** 2 for x in t])


@pytest.mark.medium
def test_waiting_times_and_channels_in_resonance_fluorescence():
    result = fluorescence(1000, tol=1e-9)
    waits = np.diff(result.jump_times[:, :3], prepend=0.0, axis=1)
    assert stats.kstest(waits.ravel(), lambda t: 1 - survival(t)).pvalue > 0.01
    assert abs(np.corrcoef(waits.T)[0, 1]) < 0.1
    channels = np.asarray(result.jump_channels)
    assert stats.binomtest((channels == 0).sum(), (channels >= 0).sum(), 0.25).pvalue > 0.01
    assert_array_equal((channels >= 0).sum(1), result.jump_counts)
    assert result.stats["steps"] > result.jump_counts.max()  # Every jump ends a step.

    # With the same random numbers, pure decay tells the thresholds that located these jumps.
    decay = qd.mcsolve(
        0 * X, [0, 1], [0, 40], [DOWN, DOWN], rates=[0.25, 0.75], key=KEY, ntraj=1000, tol=1e-9
    )
    assert_allclose(survival(waits[:, 0]), np.exp(-decay.jump_times[:, 0]), rtol=2e-9)

    fewer = fluorescence(10, tol=1e-9, chunk_size=3, max_jumps=5)
    assert_allclose(fewer.final, result.final[:10], atol=1e-12)
    with pytest.warns(RuntimeWarning, match="`max_jumps`"):
        assert_allclose(fewer.jump_times, result.jump_times[:10, :5], rtol=1e-12)


def excited(x, **changes):
    H, options = x[0] * qd.sigmax() / 2, {"key": KEY, "ntraj": 3000, "max_jumps": 10} | changes
    return qd.mcsolve(H, [0, 1], [0, 1, 2], [DOWN], rates=[x[1]], observables={"n": N}, **options)


@pytest.mark.xla
@pytest.mark.slow
def test_the_gradient_of_a_mean_is_unbiased():
    def exact(x):
        return (
            qd.mesolve(x[0] * qd.sigmax() / 2, [0, 1], [0, 2], [DOWN], rates=[x[1]])
            .final[1, 1]
            .real
        )

    gradient = jax.jit(jax.grad(lambda x, key: excited(x, key=key, ntraj=400).expect["n"][-1]))
    x = np.array([1.3, 0.8])
    slopes = np.array([gradient(x, key) for key in jax.random.split(KEY, 20)])
    errors = stats.sem(slopes)
    assert (abs(slopes.mean(0) - jax.jacfwd(exact)(x)) < 4 * errors).all() and errors.max() < 0.01
    assert np.isnan(gradient(np.array([1.3, 0.0]), KEY)[1])


@pytest.mark.parametrize(
    ("derivative", "message"),
    [
        (jax.hessian(lambda x: excited([x, 1.0]).expect["n"][-1]), "first derivatives only"),
        (jax.grad(lambda x: excited([x, 1.0]).samples["n"][0, -1]), "only `expect`"),
        (
            jax.grad(
                lambda x: (
                    qd.mcsolve(x * X, [0, 1], [0, 1], [DOWN], key=KEY, ntraj=2).final[0, 0].real
                )
            ),
            "only `expect`",
        ),
        (jax.grad(lambda x: excited([1.0, s.Cosine(x, 0.1)]).expect["n"][-1]), "by a signal"),
    ],
)
def test_biased_derivatives_are_refused(derivative, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(derivative, 1.0)


def test_a_sweep_finds_the_status_of_trajectories():
    swept = qd.sweep(lambda rate: excited([0.0, rate]).expect["n"][-1], {"rate": [0.5, -1.0]})
    assert swept.status.tolist() == [0, qd.Status.BAD_RATE]
    assert_allclose(swept.values, [np.exp(-1), np.nan], atol=0.035)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"H": -1j * N}, "must be Hermitian"),
        ({"psi0": np.ones((2, 3))}, "must be a ket"),
        ({"psi0": DOWN}, "`psi0` must be a ket or a density matrix, but it is not Hermitian"),
        ({"psi0": Z}, "finite and positive"),
        ({"psi0": [0, 0]}, "initial state"),
        ({"key": 0}, "`key`"),
        ({"ntraj": 0}, "`ntraj`"),
        ({"ntraj": 10**12}, "GB of memory"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"H": Z, "psi0": [0, 1], "times": [0, 1], "jumps": [DOWN], "key": KEY, "ntraj": 2}
    with pytest.raises(ValueError, match=message):
        qd.mcsolve(**arguments | changes)


@pytest.mark.medium
def test_homodyne_means_records_and_their_filter():
    times, H = np.linspace(0, 2, 5), s.Cosine(1.0, 1.0) * X
    options = {"measured": [1j * DOWN], "efficiency": 0.6, "rates": [0.2], "observables": {"n": N}}
    result = qd.smesolve(H, [0, 1], times, [Z], key=KEY, ntraj=600, substeps=20, **options)
    states = integrate_density(
        lambda t: (np.cos(t) * X, [DOWN, 0.2**0.5 * Z]), N, result.record_times.tolist()
    )
    assert_within_errors(result, "n", states[::20, 1, 1].real)
    assert np.linalg.eigvalsh(result.final).min() > -1e-8 and 1e-4 < result.error < 0.05

    currents = 0.6**0.5 * 2 * (1j * states[:-1, 1, 0]).real
    innovations = (result.records[..., 0] - currents[None]).reshape(600, 4, 20).mean(2)
    assert (
        abs(currents).max() > 0.25 and (abs(innovations.mean(0)) < 4 * stats.sem(innovations)).all()
    )
    assert_allclose(result.records.var() * 0.025, 1, atol=0.03)

    filtered = qd.filter_record(
        H, [0, 1], result.record_times, [Z], record=result.records[7], **options
    )
    assert_allclose(filtered.expect["n"][::20], result.samples["n"][7], atol=1e-7)
    assert_allclose(filtered.final, result.final[7], atol=1e-7)


@pytest.mark.medium
def test_the_filter_of_a_dispersive_readout_is_bayes_rule():
    times, record = np.linspace(0, 2, 41), np.random.default_rng(0).normal(0.5, 20**0.5, 40)

    def ours(strength):
        measured = [strength * qd.sigmaz()]
        result = qd.filter_record(
            0 * Z, [0.6, 0.8], times, measured=measured, record=record, efficiency=0.7
        )
        return result.log_likelihood[-1] + result.final[0, 0].real + result.final[0, 1].real

    def exact(strength):
        mean, area = 2 * 0.7**0.5 * strength, record.sum() * 0.05
        up, down = (p * jnp.exp(m * area - m**2) for p, m in ((0.36, mean), (0.64, -mean)))
        coherence = jnp.sqrt(up * down) * jnp.exp(-4 * 0.3 * strength**2)
        return jnp.log(up + down) + (up + coherence) / (up + down)

    assert_allclose(jax.value_and_grad(ours)(0.8), jax.value_and_grad(exact)(0.8), atol=1e-7)


def test_the_error_of_a_filter_covers_what_an_unlikely_record_magnifies():
    miss, times = 1e-6, np.append(0, np.linspace(1, 11, 21))
    H = qd.signals.Piecewise([0, 1], [np.pi - 2 * miss]) * qd.sigmax() / 2
    measured = [qd.signals.Piecewise([1, 12], [1.0]) * qd.sigmaz()]
    with pytest.warns(qd.AccuracyWarning):
        result = qd.filter_record(H, [1, 0], times, measured=measured, record=[0] + [2] * 20)
    growth = np.exp(2 * (times[1:] - 1))
    kets = np.stack([np.sin(miss) * growth, -1j * np.cos(miss) / growth], axis=1)
    exact = [np.outer(ket, ket.conj()) / np.vdot(ket, ket) for ket in kets]
    assert np.linalg.norm(result.states[1:] - np.array(exact), axis=(1, 2)).max() <= result.error


def test_homodyne_steps_that_are_too_long_are_flagged():
    with pytest.warns(qd.AccuracyWarning, match="`substeps`"):
        qd.smesolve(X, [1, 0], [0, 5], measured=[Z], key=KEY, ntraj=20, substeps=4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"efficiency": 1.1}, "between 0 and 1"),
        ({"efficiency": [1, 1]}, "one for each"),
        ({"measured": []}, "at least one"),
        ({"record": np.zeros(3)}, r"`record` must have shape \(2, 1\)"),
        ({"rho0": DOWN}, "not Hermitian"),
    ],
)
def test_bad_arguments_of_a_filter(changes, message):
    arguments = {"H": Z, "rho0": N, "times": [0, 1, 2], "measured": [Z], "record": np.zeros(2)}
    with pytest.raises(ValueError, match=message):
        qd.filter_record(**arguments | changes)
