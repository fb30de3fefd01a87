"""Precision studies, convergence studies and the truncation check."""

import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import X, Z

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.verify import convergence_study, precision_study, truncation_check


@pytest.mark.medium
def test_phases_and_defects_follow_from_the_rounding_of_the_levels():
    # The times and the mean energy are exact, so only the outer levels round.
    levels, ket, times = np.array([-1.3, 0, 1.3]), np.array([0.8, 0.6, 0]), 512.0 * np.arange(5)
    study = precision_study(
        lambda: qd.sesolve(np.diag(levels), ket, times, observables={"x": np.eye(3, k=1)})
    )
    single, double = (np.asarray(study.values[run].states, complex) for run in ("single", "double"))
    assert_allclose(double, ket * np.exp(-1j * np.outer(times, levels)), atol=1e-11)
    assert study.values["single"].final.dtype == np.complex64

    slips, norms = np.angle(single[:, :2] / double[:, :2]), np.linalg.norm(single, axis=1)
    overlaps = (double.conj() * single).sum(1)
    expected = {
        "state": np.linalg.norm(single - double, axis=1),
        "relative_phase": np.ptp(slips, axis=1),
        "global_phase": np.abs(np.angle(overlaps)),
        "infidelity": 1 - np.abs(overlaps / norms / np.linalg.norm(double, axis=1)) ** 2,
        "norm": np.abs(norms - 1),
        "energy": np.abs(np.abs(single) ** 2 @ levels / norms**2 - ket**2 @ levels),
    }
    for name, values in expected.items():
        assert_allclose(study.differences[name].total, values, rtol=1e-3, atol=1e-11, err_msg=name)
    assert_allclose(study.differences["expect.x"].total[-1], 0.48 * np.ptp(slips[-1]), rtol=0.2)
    assert 1e-5 < study.difference < 1e-3 and study.ok == (study.difference <= study.tol)

    tol = expected["state"][2:4].mean()
    study = precision_study(lambda: qd.sesolve(np.diag(levels), ket, times), tol=tol)
    assert not study and study.trusted_until == 1024 and "up to t = 1024" in str(study)


@pytest.mark.medium
def test_the_matched_run_isolates_rounding_and_a_captured_function_is_rebuilt():
    H = Z + s.Function(lambda t: jnp.cos(1.7 * t), resolution=2.0) * X
    study = precision_study(
        lambda tol: qd.sesolve(H, [1, 0], [0, 20], tol=tol, method=qd.methods.Magnus4(dt=0.3)), 0.1
    )
    assert study.difference < 1e-5

    study = precision_study(lambda H: qd.mesolve(H, [1, 0], [0, 20], [0.1 * qd.sigmam()]), H)
    steps = {name: run.steps for name, run in study.runs.items()}
    assert study.ok and abs(steps["single"] - steps["matched"]) <= 1 < abs(
        steps["single"] - steps["double"]
    )
    assert {"trace", "energy", "infidelity", "relative_phase"} <= study.differences.keys()
    assert all(run.seconds < run.first_seconds for run in study.runs.values())


THIRD = None


def test_nothing_leaks_between_the_precisions(monkeypatch):
    third = jnp.asarray(1 / 3)
    monkeypatch.setitem(globals(), "THIRD", {"b": third, "a": 0})

    def helper():
        return THIRD["b"] + THIRD["b"]

    def fn(x, default=third):
        assert list(THIRD) == ["b", "a"]
        return {
            "x": x + x,
            "captured": third + third,
            "global": helper(),
            "default": default + default,
        }

    study = precision_study(fn, third)
    assert study.ok and third.dtype == THIRD["b"].dtype == np.float64
    assert all(d.total == pytest.approx(2.0**-25) for d in study.differences.values())

    study = precision_study(lambda x: x * 3, third.astype(np.float32))
    assert study.values["double"].dtype == np.float64 and "`args[0]` came in single" in str(study)

    settings = types.SimpleNamespace(third=third)
    assert precision_study(lambda: float(settings.third)).leaks == ["`settings.third`"]
    assert not precision_study(jax.jit(lambda: third + third))
    assert precision_study(lambda: jnp.ones(2, np.float32)).leaks == ["the output `value`"]


def test_a_function_whose_captured_value_has_changed_is_not_rebuilt():
    amplitude = [1.0]
    drive = s.Function(lambda t: amplitude[0] * t)
    amplitude[0] = 2.0
    assert "built in double" in precision_study(drive, 1.0).refusal


def test_a_refusal_is_a_finding_and_a_mistake_is_an_error():
    def late():
        return qd.sesolve(s.Piecewise([1e8 + 1, 1e8 + 21], [np.pi / 40]) * X, [1, 0], [0, 2e8])

    study = precision_study(late)
    assert not study and "cannot resolve the gap" in study.refusal
    assert json.loads(study.to_json())["difference"] is None
    with pytest.raises(ValueError, match="`psi0` must have shape"):
        precision_study(lambda: qd.sesolve(X, [1, 0, 0], [0, 1]))
    with pytest.raises(ValueError, match="nothing to compare"):
        precision_study(lambda: None)
    with pytest.raises(ValueError, match="outside `jit`"):
        jax.jit(lambda x: precision_study(jnp.sin, x))(1.0)


@pytest.mark.medium
def test_a_sweep_is_judged_by_its_worst_point():
    def run():
        return qd.sweep(
            lambda end: qd.sesolve(Z / 3, [0.6, 0.8], [0, end]), {"end": [1.0, 1e6 / 0.7]}
        )

    study = precision_study(run)
    assert not study and study.difference > 1e-3 and "the solver reports" in str(study)


@pytest.mark.slow
def test_trajectories_draw_the_same_numbers_in_both_precisions():
    def run():
        options = {"key": jax.random.key(0), "ntraj": 20, "observables": {"z": Z}, "tol": 1e-4}
        return qd.mcsolve(X, [1, 0], [0, 1, 2], [qd.sigmam()], **options)

    assert precision_study(run, tol=1e-3)


def test_reports_as_text_html_and_json():
    study = precision_study(lambda: {"<b>": jnp.sin(jnp.arange(3.0))})
    assert "Single precision serves" in repr(study)
    assert "<table>" in study._repr_html_() and "&lt;b&gt;" in study._repr_html_()
    stored = json.loads(study.to_json())
    assert stored["format_version"] == 1 and stored["report"] == "PrecisionStudy"
    assert stored["differences"]["<b>"]["total"] == study.difference and "values" not in stored


@pytest.mark.medium
def test_the_order_and_the_floor_in_the_step(single):
    H = Z + s.Cosine(1.0, 2.0) * X
    study = convergence_study(
        lambda dt: qd.sesolve(H, [1, 0], [0, 4], method=qd.methods.Magnus4(dt=dt)),
        {"dt": 0.4 / 2.0 ** np.arange(10)},
        tol=1e-4,
    )
    assert study.ok and study.order == pytest.approx(4, abs=0.2) and 3e-8 < study.floor < 1e-5
    assert study.sufficient in (0.1, 0.05) and "rounding" in str(study)


def test_uneven_settings_a_reference_and_an_answer_that_does_not_settle():
    steps = np.array([0.3, 0.2, 0.07, 0.05, 0.011])
    study = convergence_study(lambda h: 2 + 5 * h**3, {"h": steps})
    assert_allclose(study.orders[1:-1], 3, rtol=1e-8)
    assert study.floor is None and 2.5 * 0.011**3 <= study.error <= 5 * 0.05**3
    study = convergence_study(
        lambda points: [2 + points**-0.5], {"points": [10, 30]}, reference=[2]
    )
    assert study.order == pytest.approx(0.5) and study.error == pytest.approx(30**-0.5 / 2)

    for fn in (lambda h: np.log(h), lambda h: 1 / h, lambda h: np.sin(1 / h), lambda h: np.nan):
        study = convergence_study(fn, {"h": 0.1 / 2.0 ** np.arange(6)})
        assert not study and study.order is None and "does not settle" in str(study)
    for axis, cause in (
        ({"dt": [0.1, 0.2, 0.4]}, "coarse to fine"),
        ({"dt": [0.2, 0.1]}, "at least 3"),
        ({"a": [1], "b": [2]}, "one name"),
    ):
        with pytest.raises(ValueError, match=cause):
            convergence_study(lambda dt: dt, axis)


def test_the_error_follows_tol():
    H, area = s.Gaussian(1.0, 10.0, 1.0) * X + 0.0 * Z, np.sqrt(2 * np.pi)
    exact, tols = [np.cos(area), -1j * np.sin(area)], 10.0 ** -np.arange(3, 12, 2)
    study = convergence_study(
        lambda tol: qd.sesolve(H, [1, 0], [0, 20], tol=tol), {"tol": tols}, reference=exact
    )
    assert study.ok and (study.errors <= tols).all()


@pytest.mark.medium
def test_convergence_in_the_spacing_of_a_grid():
    def solve(points):
        grid = qd.grid.Grid(x=(-8, 8, points), edge_limit=1)
        H, x = qd.grid.hamiltonian(grid, lambda x: x**2 / 2), {"x": qd.grid.position(grid)}
        options = {"observables": x, "method": qd.methods.Exponential()}
        return qd.sesolve(H, qd.grid.gaussian(grid, 2, 0.5**0.5), [0, 1, 2], **options)

    study = convergence_study(solve, {"points": [20, 28, 48]})
    true = np.abs(study.values[1].expect["x"] - 2 * np.cos([0, 1, 2])).max() / 2
    assert study.ok and study.errors[1] == pytest.approx(true, rel=1e-3) and study.order > 8


def test_a_fock_cut_that_has_not_settled_to_rounding():
    def kerr(levels):
        n = qd.number(levels)
        return qd.sesolve(0.37 * n @ n, qd.coherent(levels, 2.0), [0, 1])

    study = qd.verify.convergence_study(kerr, {"levels": [10, 18, 26, 34]}, tol=1e-4)
    assert study.ok and study.sufficient == 26


def displaced(levels):
    a, n = qd.destroy(levels), {"n": qd.number(levels)}
    return qd.sesolve(a + a.dag(), qd.basis(levels, 0), [0, 4], observables=n)


def test_a_fock_cut_that_is_too_low():
    study = convergence_study(displaced, {"levels": [10, 60, 80]}, tol=1e-3)
    low, enough, _ = study.values
    assert low.status == qd.Status.TRUNCATED
    assert low.expect["n"][-1] == pytest.approx(5.61, abs=0.01)
    assert not truncation_check(low) and "Give mode 0 more levels" in str(truncation_check(low))
    assert truncation_check(enough) and enough.expect["n"][-1] == pytest.approx(16, abs=1e-8)
    assert study.sufficient == 60 and study.errors[0] > 1


def test_cuts_of_several_modes_in_batches_and_states():
    a = qd.destroy(8)
    ket = qd.tensor(qd.basis(2, 0), qd.basis(8, 0), qd.basis(3, 0))
    H = qd.embed(a + a.dag(), 1, (2, 8, 3))
    check = truncation_check(
        qd.sweep(lambda g: qd.sesolve(g * H, ket, [0, 1, 2]), {"g": [0.01, 1.0, 0.1]})
    )
    cavity, transmon = check.modes
    assert (cavity.mode, cavity.member, cavity.time) == (1, (1,), 2) and transmon.population == 0

    assert truncation_check(np.diag([0.5, 0.3, 0.2]), dims=3).population == pytest.approx(0.2)
    # Three photons at a time never reach the two highest of these levels.
    assert not truncation_check(np.arange(12) % 3 == 0, dims=12)
    assert not truncation_check([np.nan, 0, 0], dims=3)
    for arguments, cause in (
        ({}, "`dims` must give"),
        ({"dims": (2, 3)}, "multiply to 4"),
        ({"dims": (2, 2)}, "`modes` must list"),
    ):
        with pytest.raises(ValueError, match=cause):
            truncation_check([1, 0, 0, 0], **arguments)


def test_two_settings_that_make_the_same_run_prove_nothing():
    def capped(dt):
        H, times = Z + s.Cosine(3.0, 5.0) * X, np.linspace(0, 20, 201)
        return qd.sesolve(H, [1, 0], times, method=qd.methods.Magnus4(dt=dt))

    def squeezed(levels):
        return qd.sesolve(qd.plus_hc(qd.destroy(levels) ** 2), qd.basis(levels, 0), [0, 1])

    study = convergence_study(capped, {"dt": [0.5, 0.25, 0.125]}, tol=1e-8)
    assert not study and study.error > 4e-3
    assert not convergence_study(squeezed, {"levels": [6, 9, 10]})
    assert not convergence_study(lambda n: 1 + 1 / (n // 2), {"n": [4, 8, 9]})
    assert not convergence_study(lambda n: 1.0, {"n": [4, 8, 9]}, tol=0.1)
    assert not truncation_check(np.arange(9) % 5 == 0, dims=9)


@pytest.mark.medium
def test_observables_are_judged_in_their_own_units_where_states_are_not_saved():
    def damped(rate, times=(0, 2e4, 4e4, 2e6)):
        seen = {"x": 1e-9 * X, "one": np.eye(2), "none": 0 * Z}
        options = {"rates": [rate], "observables": seen, "save_states": False}
        return qd.mesolve(0.7 * Z, [0.6, 0.8], times, [qd.destroy(2)], **options)

    study = precision_study(damped, 2e-5, tol=1e-5)
    assert not study and study.differences["state"].total < 1e-5 and study.trusted_until == 0
    assert "`expect.none` vanishes" in str(study)
    study = convergence_study(
        lambda h: damped(1 + h, (0, 1, 2, 99)), {"h": [0.4, 0.2, 0.1]}, tol=1e-3
    )
    assert not study and study.error > 0.01


@pytest.mark.medium
def test_values_that_are_lost_or_pinned_to_a_precision_never_pass():
    def pinned():
        with qd.precision("double"):
            return float(qd.sesolve(0.7 * Z, [0.6, 0.8], [0, 1e6]).final[0].real)

    assert precision_study(pinned).leaks == ["a solve"]
    assert not precision_study(lambda: jnp.array([1, np.nan]))
    assert not convergence_study(lambda h: np.array([1 + h, np.nan]), {"h": [0.4, 0.2, 0.1]})


def test_a_phase_budget_finds_a_narrow_pulse_in_a_function():
    pulse = s.Function(lambda t: 1e5 * jnp.exp(-((jnp.sqrt(t + 1) - 200) ** 2) * 160_000))
    budget = qd.verify.phase_budget(pulse * Z, time=1e5)
    assert_allclose(budget.spread, 2 * np.sqrt(np.pi), rtol=0.05)
