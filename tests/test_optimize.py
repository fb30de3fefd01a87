import pickle
import threading
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from references import X, Z
from threadpoolctl import threadpool_info, threadpool_limits

import quantumdyn as qd
from quantumdyn import control

pytestmark = pytest.mark.optimised


def rosenbrock(p):
    return (1 - p["x"]) ** 2 + 100 * (p["y"] - p["x"] ** 2) ** 2


START = {"x": -1.2, "y": 1, "name": "kept"}


@pytest.mark.slow
def test_a_complex_parameter_descends():
    a = qd.destroy(12)

    def loss(epsilon):
        H = epsilon * a.dag() + epsilon.conj() * a
        result = qd.sesolve(H, qd.basis(12, 0), [0, 1], observables={"a": a})
        return control.observable_error(result, "a", 0.3 + 0.4j)

    outcome = control.optimize(loss, 0j, optimizer=optax.adam(0.05), target=1e-14)
    assert outcome.reason == "target"
    assert_allclose(outcome.params, -0.4 + 0.3j, atol=1e-6)


def test_stopping_rules_history_and_resuming(compilations, capsys):
    whole = control.optimize(rosenbrock, START, progress=True)
    assert whole.reason == "stalled" and whole.params["name"] == "kept"
    assert_allclose([whole.params["x"], whole.params["y"]], 1, atol=1e-7)
    assert "loss" in capsys.readouterr().err

    first = control.optimize(rosenbrock, START, max_steps=10)
    compilations.clear()
    second = control.optimize(rosenbrock, first, max_steps=10)
    assert not compilations and first.reason == "max_steps" and whole.ok and not first.ok
    assert_allclose(second.history, whole.history[:20], rtol=1e-7)
    assert control.optimize(rosenbrock, START, target=1e-3).reason == "target"
    assert control.optimize(rosenbrock, START, max_seconds=1e-9).reason == "max_seconds"

    moved = control.optimize(lambda p: (p["x"] - 3) ** 2 + p["y"] ** 2 + 1, whole)
    assert_allclose([moved.params["x"], moved.loss], [3, 1], atol=1e-6)


def test_the_best_point_is_kept_when_the_optimiser_diverges():
    outcome = control.optimize(lambda x: x**2, 1.0, optimizer=optax.sgd(1.2), max_steps=20)
    assert outcome.params == 1 and outcome.loss == 1 and outcome.history[-1] > 100


def test_many_starts():
    outcome = control.optimize(lambda x: (x**2 - 1) ** 2 + 0.1 * x, [0.9, -0.9, 1.1], starts=3)
    assert np.sign(outcome.all_params).tolist() == [1, -1, 1]
    assert outcome.params < 0 and outcome.loss == outcome.losses.min() < -0.1


def test_a_loss_that_turns_nan_stops_with_its_cause():
    def loss(duration):
        return 1 + duration + 0 * qd.sesolve(X, [1, 0], [0, duration, 2]).final[0].real

    with pytest.warns(RuntimeWarning, match="`times` must be finite"):
        outcome = control.optimize(loss, 1.0, optimizer=optax.sgd(0.3))
    assert outcome.reason == "not finite"
    assert_allclose(outcome.params, 0.1)


def test_a_gradient_or_a_start_that_is_not_finite():
    with pytest.warns(RuntimeWarning, match="gradient is not finite"):
        assert control.optimize(jnp.sqrt, 0.0).loss == 0
    with pytest.raises(qd.BadValueError, match="nan"):
        control.optimize(jnp.sqrt, -1.0)
    with pytest.raises(ValueError, match="one real number"):
        control.optimize(lambda x: 1j * x, 1.0)


@pytest.mark.medium
def test_exploiting_the_integrator_is_caught():
    def flipped(amplitude, **options):
        H = Z + qd.signals.Cosine(amplitude, 2.0) * X
        return control.state_infidelity(qd.sesolve(H, [1, 0], [0, 6], **options), [0, 1])

    def loss(amplitude):
        return flipped(amplitude, method=qd.methods.Magnus4(dt=1.5), tol=100.0)

    with pytest.warns(qd.AccuracyWarning, match="more accurate solves"):
        outcome = control.optimize(loss, 0.5, max_steps=3, optimizer=optax.sgd(0.01))
    truth = flipped(outcome.params)
    assert abs(outcome.loss - truth) < 0.1 * abs(outcome.history.min() - truth)


def test_a_pulse_keeps_its_limits_and_its_fixed_numbers_in_si_units(single):
    shape = control.Slices(np.full(5, 1e8))
    pulse = control.Pulse(shape, 2e-8, bounds=(-3e8, 3e8))

    def loss(pulse):
        return -pulse.values.sum() * pulse.duration

    outcome = control.optimize(loss, pulse, optimizer=optax.adamw(0.05, weight_decay=1e-3))
    assert outcome.params.duration == 2e-8
    assert_allclose(outcome.params.values, 3e8, rtol=1e-4)
    assert (outcome.params.values <= 3e8).all()


def test_a_fit_has_the_errors_of_linear_regression():
    rng, x = np.random.default_rng(0), np.linspace(0, 1e-6, 30)
    data = 2 + 3e6 * x + rng.normal(0, 0.1, 30)
    expected, covariance = np.polyfit(x, data, 1, cov=True)
    fitted = control.fit(lambda p: p[0] * x + p[1], (1e6, 0.0), data)
    assert fitted.ok and fitted.dof == 28
    assert_allclose(fitted.params, expected, rtol=1e-8)
    assert_allclose(fitted.covariance, covariance, rtol=1e-8)
    assert_allclose(fitted.residuals, np.polyval(expected, x) - data, atol=1e-8)


@pytest.mark.medium
def test_standard_errors_of_a_hamiltonian_match_the_scatter_of_fits():
    rng, times = np.random.default_rng(1), np.linspace(0, 6, 30)

    def model(p):
        H = p[0] * qd.sigmaz() / 2 + p[1] * qd.sigmax() / 2
        return qd.sesolve(H, [1, 0], times, observables={"z": Z}).expect["z"]

    truth, rate = np.array([0.8, 2.0]), np.hypot(0.8, 2.0)
    exact = 1 - 2 * (2 / rate * np.sin(rate * times / 2)) ** 2
    fits = [
        control.fit(model, truth + 0.05, exact + rng.normal(0, 0.02, 30), sigma=0.02)
        for _ in range(60)
    ]
    pulls = np.array([(fit.params - truth) / fit.stderr for fit in fits])
    assert all(fit.ok for fit in fits)
    assert_allclose(pulls.std(0), 1, atol=0.3)
    assert_allclose(pulls.mean(0), 0, atol=0.4)


def test_complex_data_and_parameters_that_the_data_do_not_fix():
    x = np.linspace(0, 1, 9)
    with pytest.warns(RuntimeWarning, match="do not fix"):
        fitted = control.fit(
            lambda p: p[0] * x + p[1] + p[2], (1j, 1.0, 2.0), (2 - 1j) * x + 4, sigma=1
        )
    assert_allclose(fitted.params[0], 2 - 1j)
    assert np.isfinite(fitted.stderr[0]) and np.isinf(fitted.stderr[1:]).all() and not fitted.ok


def test_plain_numbers_and_fits_in_si_units(single):
    assert_allclose(
        control.optimize(lambda w: jnp.cos(w * 25e-9) ** 2, 5e7).params, 2e7 * np.pi, 1e-3
    )
    assert_allclose(
        control.optimize(lambda T: jnp.cos(3e7 * T) ** 2, 4e-8).params, np.pi / 6e7, 1e-3
    )
    t = np.linspace(0, 1, 30)
    data = 5e9 + 2e8 * t + np.random.default_rng(0).normal(0, 1e6, 30)
    fitted = control.fit(lambda p: p[0] * t + p[1], [0.0, 0.0], data)
    assert fitted.ok
    assert_allclose(fitted.params, np.polyfit(t, data, 1), rtol=1e-4)


def test_a_zero_start_moves_off_its_bound_and_the_line_is_not_optimised():
    class Line(eqx.Module):
        gain: jnp.ndarray

        def __call__(self, commands, width):
            return self.gain * commands

    pulse = control.Pulse(
        control.Slices(np.zeros(3)), 1.0, bounds=(0, 1), response=Line(jnp.array(0.5))
    )
    outcome = control.optimize(lambda p: ((p.values - 2) ** 2).sum(), pulse)
    assert_allclose(outcome.params.values, 0.5)


def test_an_outcome_pickles_and_resumes():
    first = pickle.loads(pickle.dumps(control.optimize(rosenbrock, START, max_steps=10)))
    assert control.optimize(rosenbrock, first).loss < 1e-12 < first.loss


def test_a_fit_that_misses_its_data_is_not_ok():
    t = np.linspace(0, 10, 50)
    with pytest.warns(RuntimeWarning, match="chi2"):
        assert not control.fit(lambda w: jnp.cos(w * t), 3.0, np.cos(t), sigma=0.01).ok
    with pytest.raises(ValueError, match="masked"):
        control.fit(lambda w: w * t, 1.0, np.ma.masked_greater(t, 5))


def test_a_start_walks_as_it_would_alone_and_can_be_resumed_twice():
    points = [START | {"x": x} for x in (-1.2, 0.3, 2.0)]
    together = control.optimize(rosenbrock, points, starts=3, max_steps=8)
    alone = control.optimize(rosenbrock, points[2], max_steps=8)
    assert_allclose(together.histories[2], alone.history, rtol=1e-8)
    once, again = (control.optimize(rosenbrock, together, max_steps=5) for _ in range(2))
    assert_allclose(once.histories, again.histories, rtol=0)
    assert (np.diff(once.histories) <= 0).all()


@pytest.mark.parametrize("seed", range(3))
def test_an_ill_conditioned_bowl_takes_few_steps(seed):
    rng = np.random.default_rng(seed)
    A = np.geomspace(1, 100, 12)[:, None] * np.linalg.qr(rng.normal(size=(12, 12)))[0]
    bottom = rng.normal(size=12)
    outcome = control.optimize(lambda x: ((A @ (x - bottom)) ** 2).sum(), np.ones(12), target=1e-18)
    assert outcome.reason == "target" and len(outcome.history) < 100
    assert_allclose(outcome.params, bottom, atol=1e-9)


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["default", "optax"])
def test_a_line_search_backs_away_from_nan(optimizer):
    outcome = control.optimize(lambda x: x - 0.01 * jnp.log(x), 0.5, optimizer=optimizer)
    assert outcome.ok and not outcome.message
    assert_allclose(outcome.params, 0.01, rtol=1e-6)


def test_an_interrupt_keeps_the_best_point(monkeypatch):
    samples, calls = control.descent.Landscape.samples, iter(range(100))

    def interrupted(*args):
        if next(calls) == 9:
            raise KeyboardInterrupt
        return samples(*args)

    monkeypatch.setattr(control.descent.Landscape, "samples", interrupted)
    outcome = control.optimize(rosenbrock, START)
    assert outcome.reason == "interrupted" and outcome.loss == outcome.history[-1] < 5


def bowl(center):
    return lambda p: 1 - jnp.exp(-((p["a"] - center) ** 2) - (p["b"] - 2) ** 2)


@pytest.mark.parametrize("precision", ["single", "double"])
@pytest.mark.parametrize(
    ("loss", "start", "best"),
    [
        (bowl(1), {"a": 1e-12, "b": 2.5}, [1, 2]),
        (
            lambda q: bowl(1)({"a": (q[0] - 5e9) / 1e9, "b": q[1] / 1e-8}),
            np.array([5.5e9, 2.5e-8]),
            [6e9, 2e-8],
        ),
        (lambda x: (1 - jnp.exp(-((x / 1e-9 - 1) ** 2))).sum(), np.zeros(2), [1e-9, 1e-9]),
        (lambda x: ((x / 1e9 - 1) ** 2).sum(), np.zeros(20), [1e9] * 20),
    ],
)
def test_a_misleading_first_size_freezes_nothing(loss, start, best, precision):
    with qd.precision(precision):
        outcome = control.optimize(loss, start)
    found = np.hstack(jax.tree.leaves(jax.device_get(outcome.params)))
    assert outcome.ok
    assert_allclose(found, best, rtol=1e-3 if precision == "single" else 1e-7)


def test_each_start_has_its_own_units_and_an_offset_hides_no_progress():
    outcome = control.optimize(lambda x: jnp.log(x) ** 2, [1e-6, 1e6], starts=2)
    assert_allclose(outcome.all_params, 1, atol=1e-7)
    raised = control.optimize(lambda p: 1e9 + rosenbrock(p), START)
    assert_allclose([raised.params["x"], raised.params["y"]], 1, atol=3e-3)


def test_starts_that_differ_in_more_than_arrays_are_refused():
    def pulse(gain):
        return control.Pulse(control.Slices(np.ones(2)), 1.0, transform=lambda x: gain * x)

    def loss(pulse):
        return ((pulse.values - 1) ** 2).sum()

    assert control.optimize(loss, [pulse(2), pulse(2)], starts=2).loss < 1e-20
    for points in ([pulse(2), pulse(3)], [START, START | {"name": "other"}], [1j, np.ones(2)]):
        with pytest.raises(ValueError, match="differ in their arrays alone"):
            control.optimize(loss, points, starts=2)


def test_a_run_that_diverges_says_so_and_a_pickled_one_needs_its_optimiser():
    with pytest.warns(RuntimeWarning, match="learning rate"):
        outcome = control.optimize(lambda x: x**2, 1.0, optimizer=optax.sgd(1.1))
    assert outcome.reason == "diverged" and not outcome.ok and outcome.params == 1
    with pytest.raises(ValueError, match="pass `optimizer` again"):
        control.optimize(lambda x: x**2, pickle.loads(pickle.dumps(outcome)))


@pytest.mark.parametrize(("tracing", "steps"), [(0, 8), (5, 3), (20, 1)])
def test_max_seconds_counts_from_the_start_of_the_call(monkeypatch, tracing, steps):
    # On this clock, tracing takes `tracing` seconds and each evaluation one.
    clock, samples = SimpleNamespace(now=0), control.descent.Landscape.samples

    def loss(x):
        clock.now += tracing
        return x**2

    def slow(*args):
        clock.now += 1
        return samples(*args)

    monkeypatch.setattr(control.descent.Landscape, "samples", slow)
    monkeypatch.setattr(
        control.optimization, "time", SimpleNamespace(perf_counter=lambda: clock.now)
    )
    outcome = control.optimize(loss, 1.0, optimizer=optax.sgd(0.1), max_seconds=10.5)
    assert outcome.reason == "max_seconds" and len(outcome.history) == steps
    assert clock.now <= max(10.5, tracing + 2)
    assert outcome.loss == pytest.approx(0.64 ** (steps - 1))


def test_no_thread_outlives_a_call_and_blas_keeps_its_own(monkeypatch):
    def failing(*args):
        if next(calls) == 5:
            raise MemoryError
        return samples(*args)

    samples, calls = control.descent.Landscape.samples, iter(range(100))
    with threadpool_limits(2, "blas"):
        before = set(threading.enumerate()), threadpool_info()
        control.optimize(
            rosenbrock, [START, START | {"x": 1.1}], starts=2, target=1e-3, progress=False
        )
        monkeypatch.setattr(control.descent.Landscape, "samples", failing)
        with pytest.raises(MemoryError):
            control.optimize(rosenbrock, START, progress=False)
        assert set(threading.enumerate()) <= before[0] and threadpool_info() == before[1]


@pytest.mark.parametrize("starts", [1, 2])
def test_the_loss_has_all_blas_threads_and_one_start_needs_no_thread(monkeypatch, starts):
    def watched(*args):
        seen.append((threadpool_info(), len(set(threading.enumerate()) - threads)))
        return samples(*args)

    samples, seen, threads = control.descent.Landscape.samples, [], set(threading.enumerate())
    monkeypatch.setattr(control.descent.Landscape, "samples", watched)
    with threadpool_limits(2, "blas"):
        control.optimize(rosenbrock, [START] * starts, starts=starts, max_steps=3, progress=False)
        assert all(pools == threadpool_info() for pools, _ in seen)
    assert max(count for _, count in seen) == (0 if starts == 1 else starts)


def test_a_run_too_long_to_replay_resumes_afresh(monkeypatch):
    monkeypatch.setattr(control.lbfgs, "_MOST_ANSWERS", 5)
    first = control.optimize(rosenbrock, START, max_steps=10)
    assert_allclose(first.history, control.optimize(rosenbrock, START).history[:10])
    assert control.optimize(rosenbrock, first).loss < 1e-12


def test_a_fit_that_a_negative_rate_stops_names_it():
    times = np.linspace(0, 4, 40)

    def model(p):
        H = p["detuning"] * Z / 2 + p["rabi"] * X / 2
        options = {"rates": [p["rate"]], "observables": {"z": Z}}
        return qd.mesolve(H, [1, 0], times, [qd.destroy(2)], **options).expect["z"]

    data = model({"detuning": 1.0, "rabi": 4.0, "rate": 0.0})
    data += np.random.default_rng(1).normal(0, 0.02, 40)
    with pytest.warns(RuntimeWarning, match="a solve in `model` fails.*rate"):
        found = control.fit(model, {"detuning": 0.8, "rabi": 4.1, "rate": 0.2}, data, sigma=0.02)
    assert not found.ok
