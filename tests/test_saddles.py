"""`optimize` and `fit` from maxima and saddles, and with solves that are not `ok`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn import control

X, Y, Z = qd.sigmax(), qd.sigmay(), qd.sigmaz()
OPTIMIZERS = {"default": None, "adam": optax.adam(0.05), "lbfgs": optax.lbfgs()}


def x_gate(pulse):
    H = Z / 2 * (6 / pulse.duration) + pulse.drive(X)
    return control.gate_infidelity(qd.propagator(H, pulse.times), X)


@pytest.mark.parametrize(("name", "duration"), [("default", 6.0), ("default", 6e-9), ("adam", 6.0)])
def test_a_gate_from_a_pulse_of_zeros(name, duration):
    zeros = control.Pulse(control.Slices(np.zeros(20)), duration)
    once, again = (
        control.optimize(x_gate, zeros, optimizer=OPTIMIZERS[name], target=1e-9) for _ in range(2)
    )
    assert once.ok and once.loss < 1e-8 and once.history[0] == pytest.approx(2 / 3)
    assert (once.history == again.history).all()


def trough(p):
    """A descent along y = 0 ends on a saddle. The minima are -1/4, at y² = 1/2."""
    return 50 * (p[0] - 1) ** 2 - p[1] ** 2 + p[1] ** 4


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_start_leaves_the_saddle_that_it_slides_into(name):
    starts = [np.array([x, 0.0]) for x in (1.0, 2.0, -1.0)]
    outcome = control.optimize(trough, starts, starts=3, optimizer=OPTIMIZERS[name], max_steps=3000)
    assert outcome.ok
    assert_allclose(outcome.losses, -0.25, atol=1e-6)


@pytest.mark.parametrize("precision", ["single", "double"])
def test_one_weak_way_down_among_many_ways_up(precision):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        axes, stiffness = np.linalg.qr(rng.normal(size=(40, 40)))[0], rng.uniform(0.5, 20, 39)

        def loss(x, axes=axes, stiffness=stiffness):
            y = axes @ x
            return (stiffness * y[1:] ** 2).sum() + (y[0] ** 2 - 0.25) ** 2

        with qd.precision(precision):
            assert control.optimize(loss, np.zeros(40)).loss < 1e-6


@pytest.mark.parametrize(
    ("loss", "lowest"),
    [
        (lambda p: p[0] ** 2 + (p[1] ** 4 - 1) ** 2, 0),
        (lambda p: (p[0] * p[1] * p[2] - 1) ** 2, 0),
        (lambda p: p[0] ** 2 + p[1] ** 3 + p[1] ** 4, -27 / 256),
    ],
)
def test_a_start_that_is_flat_to_second_order(loss, lowest):
    assert control.optimize(loss, np.zeros(3)).loss == pytest.approx(lowest, abs=1e-9)


def test_frozen_numbers_stay_frozen():
    def loss(p):
        return (p["free"] ** 2 - 1) ** 2 + (p["held"] ** 2 - 1) ** 2

    start, labels = {"free": 0.0, "held": 0.0}, {"free": "free", "held": "held"}
    partly = optax.multi_transform({"free": optax.sgd(0.05), "held": optax.set_to_zero()}, labels)
    for outcome in (
        control.optimize(loss, start, optimizer=partly),
        control.optimize(lambda p: loss(p | {"held": lax.stop_gradient(p["held"])}), start),
    ):
        assert outcome.params["held"] == 0 and outcome.loss == pytest.approx(1)


def test_a_minimum_costs_few_more_evaluations(monkeypatch):
    def evaluations():
        calls.clear()
        assert control.optimize(lambda p: trough(p[:2]) + (p[2:] ** 2).sum(), np.ones(50)).ok
        return len(calls)

    def no_search(here, *_):
        return here
        yield

    samples, calls = control.descent.Landscape.samples, []
    monkeypatch.setattr(
        control.descent.Landscape, "samples", lambda *args: calls.append(0) or samples(*args)
    )
    searched = evaluations()
    monkeypatch.setattr(control.descent, "way_down", no_search)
    assert 0 < searched - evaluations() <= 12


TIMES = np.linspace(0, 2, 30)


def test_a_fit_leaves_a_maximum_of_chi2():
    times = np.arange(32) * np.pi / 16
    fitted = control.fit(lambda phase: jnp.cos(times + phase), 0.0, -np.cos(times))
    assert fitted.ok and np.cos(fitted.params) == pytest.approx(-1)


def test_a_fit_starts_from_a_drive_of_zero():
    def model(rabi):
        return qd.sesolve(rabi * X / 2, [1, 0], TIMES, observables={"z": Z}).expect["z"]

    fitted = control.fit(model, 0.0, np.cos(0.8 * TIMES), sigma=0.01)
    assert fitted.ok and abs(fitted.params) == pytest.approx(0.8, abs=1e-7)


def test_a_wrong_minimum_is_seen_without_sigma_and_plain_noise_is_not():
    rng, times = np.random.default_rng(0), np.linspace(0, 10, 50)

    def model(frequency):
        return jnp.cos(frequency * times)

    with pytest.warns(RuntimeWarning, match="follow a pattern"):
        assert not control.fit(model, 3.0, np.cos(times)).ok
    for _ in range(20):
        assert control.fit(model, 1.0, np.cos(times) + rng.normal(size=50)).ok


def flipped(amplitude, **options):
    H = Z + qd.signals.Cosine(amplitude, 2.0) * X
    return control.state_infidelity(qd.sesolve(H, [1, 0], [0, 6], **options), [0, 1])


def coarse(amplitude):
    return flipped(amplitude, method=qd.methods.Magnus4(dt=1.5))


NESTED = {
    "scan": lambda f, x: lax.scan(lambda total, _: (total + f(x), None), 0.0, length=1)[0],
    "cond": lambda f, x: lax.cond(x > -10, f, lambda _: 0.0, x),
    "while": lambda f, x: lax.while_loop(lambda c: c[0] < 1, lambda c: (1, f(x)), (0, 0.0))[1],
}


@pytest.mark.medium
@pytest.mark.parametrize("name", ["scan", pytest.param("cond", marks=pytest.mark.slow)])
def test_optimize_sees_a_solve_in_a_loop_or_a_branch(name):
    with pytest.warns(qd.AccuracyWarning) as caught:
        outcome = control.optimize(lambda x: NESTED[name](coarse, x), 0.5, target=2.0)
    assert outcome.status == qd.Status.INACCURATE and not outcome.ok
    assert "INACCURATE" in str(caught[0].message)
    # The check at a tighter `tol` has reached the solve.
    assert abs(outcome.loss - flipped(0.5)) < 0.1 * abs(outcome.history[0] - flipped(0.5))


@pytest.mark.medium
def test_fit_sees_a_solve_in_a_while_loop():
    with pytest.warns(qd.AccuracyWarning, match="INACCURATE"):
        fitted = control.fit(lambda x: NESTED["while"](coarse, x)[None], 0.4, [0.3], sigma=0.1)
    assert not fitted.ok


@pytest.mark.medium
def test_a_cut_ladder_is_reported_by_name():
    a = qd.destroy(6)

    def photons(drive):
        result = qd.sesolve(drive * (a + a.dag()), qd.basis(6, 0), [0, 1])
        return qd.expect(qd.number(6), result.final)

    with pytest.warns(qd.AccuracyWarning, match="TRUNCATED.*more levels") as caught:
        outcome = control.optimize(lambda drive: (photons(drive) - 2.5) ** 2, 1.0)
    assert outcome.status == qd.Status.TRUNCATED and not outcome.ok
    assert len(caught) == 1 and "`tol`" not in str(caught[0].message)
    with pytest.warns(qd.AccuracyWarning, match="TRUNCATED"):
        assert not control.fit(lambda drive: photons(drive)[None], 1.0, [2.5], sigma=0.1).ok


@pytest.mark.slow
def test_the_edge_of_a_grid_is_reported_by_name():
    grid = qd.grid.Grid(x=(-10, 10, 64))
    start = qd.grid.gaussian(grid, center=0.0, sigma=1.0, momentum=3.0)

    def loss(end):
        return jnp.abs(qd.sesolve(qd.grid.kinetic(grid), start, [0, end]).final[0]) ** 2

    with pytest.warns(qd.AccuracyWarning, match="INACCURATE.*grid's edge"):
        assert not control.optimize(loss, 5.0, target=1.0).ok


def quantiser(slope):
    rounded = jax.custom_jvp(lambda x: jnp.round(1e6 * x) / 1e6)
    rounded.defjvp(lambda primals, tangents: (rounded(*primals), slope * tangents[0]))
    return rounded


def test_each_loss_gets_its_own_custom_rule():
    for own in (1.0, 3.0, 1.0):
        step = control.optimize(quantiser(own), 1.0, optimizer=optax.sgd(0.1), max_steps=2)
        assert step.params == pytest.approx(1 - 0.1 * own)
        line = quantiser(own)
        fitted = control.fit(lambda x, line=line: line(x) * np.ones(4), 1.0, np.ones(4), sigma=2.0)
        assert fitted.stderr == pytest.approx(1 / own)


def test_a_healthy_solve_in_a_loop_does_not_alarm():
    def loss(rabi):
        def twice(ket, _):
            return qd.sesolve(rabi * X / 2, ket, [0, 1]).final, None

        return control.state_infidelity(lax.scan(twice, qd.basis(2, 0), length=2)[0], [0, 1])

    outcome = control.optimize(loss, 1.0)
    assert outcome.ok and outcome.params == pytest.approx(np.pi / 2, abs=1e-5)
