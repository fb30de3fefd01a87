"""What the model finds of functions: counts against closed forms and real runs, and no times."""

import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chains import all_up, ising
from test_performance import H100, cpus

import quantumdyn as qd
from quantumdyn._precision import dry_run
from quantumdyn.devices.resources import usable_cores
from quantumdyn.engines.native import library
from quantumdyn.parallel.axes import Axes
from quantumdyn.parallel.program import swept_program
from quantumdyn.performance import Sizes, predict, rates
from quantumdyn.performance.function_runs import _sample
from quantumdyn.performance.rehearsal import rehearsed
from quantumdyn.performance.short_runs import Budget
from quantumdyn.performance.windows import Runs, Window, by_double_steps, by_growing_windows

native = pytest.mark.skipif(not library.is_built(), reason="the native engine is not built")
a, n, VACUUM = qd.destroy(8), qd.number(8), qd.basis(8, 0)
FIELD = sum(qd.embed(qd.sigmax(), i, [2] * 12) for i in range(12))


@pytest.fixture(autouse=True)
def _short_budget(monkeypatch):
    monkeypatch.setattr("quantumdyn.performance.short_runs._MOST_SECONDS", 0.2)


def part(prediction, kernel):
    return next(own for own in prediction.breakdown if own.kernel == kernel)


def finding(f):
    (solve,) = rehearsed(f).solves
    return solve.finding


def quench(duration, strength=1.0):
    return qd.sesolve(strength * FIELD, qd.basis(2**12, 0), [0, duration], save_states=False)


def driven(amplitude, **options):
    H = n + qd.signals.Gaussian(amplitude, 7.0, 2.0) * (a + a.dag())
    return qd.sesolve(H, VACUUM, [0, 15], **options)


@native
def test_a_solve_too_long_to_run_is_predicted_and_nothing_is_compiled(compilations):
    predict(lambda: quench(1.0), cpus())
    compilations.clear()
    # A Chebyshev series has a little over one term for each radian of ‖H‖ = 12.
    work = part(predict(lambda: quench(1e6), cpus()), "large system")
    assert 12e6 < work.calls < 1.3 * 12e6 and not compilations
    assert work.flops / work.calls == pytest.approx(2 * 2**12 * (2 * 12 + 6))


@native
def test_the_steps_are_those_of_the_engine_that_runs_and_known_steps_count():
    assert finding(lambda: driven(0.3)).steps == driven(0.3).stats["steps"]
    short, long = (predict(Sizes(dimension=20, steps=x, open=True), H100) for x in (1000, 9000))
    assert part(long, "step control").calls == pytest.approx(9000)
    assert part(short, "step control").calls == pytest.approx(1000)
    assert "max_steps" in str(predict(lambda: driven(0.3, max_steps=3), cpus()))


@native
def test_a_late_pulse_is_seen(monkeypatch):
    # Time for the later starts, even on a busy machine.
    monkeypatch.setattr("quantumdyn.performance.short_runs._MOST_SECONDS", 1.5)

    def pulsed(on):
        edges, values = [0, on * 1e5, 1e5], [0.0, 1.0]
        H = 1e-3 * FIELD + qd.signals.Piecewise(edges, values) * FIELD
        return lambda: qd.sesolve(H, qd.basis(2**12, 0), [0, 1e5], save_states=False)

    # Half of the time has ‖H‖ = 12, and the start has a thousandth of that.
    assert 0.3 * 12e5 < finding(pulsed(0.5)).works[0].calls < 0.9 * 12e5


@native
@pytest.mark.slow
def test_saved_states_count_and_the_solves_of_a_loop_add_up():
    def saving():
        return qd.sesolve(qd.number(400), np.ones(400), np.linspace(0, 1, 8000))

    assert predict(saving, cpus()).peak_bytes > 16 * 400 * 8000
    huge = Sizes(dimension=10**5, steps=10, open=True)
    assert predict(huge, cpus(memory=4e13)).fits and not predict(huge, cpus(memory=1e11)).fits

    def looped():
        return jax.lax.map(lambda x: driven(x).final, jnp.full(9, 0.3))

    once, nine = (predict(f, H100) for f in (lambda: driven(0.3), looped))
    assert part(nine, "step control").calls == pytest.approx(9 * part(once, "step control").calls)


@native
def test_a_long_periodic_run_is_rehearsed_by_powers():
    H = qd.sigmaz() + qd.signals.Cosine(0.3, 1.0) * qd.sigmax()
    solves = rehearsed(lambda: qd.sesolve(H, [1, 0], [0, 1e6])).solves
    assert 0 < sum(solve.finding.steps for solve in solves) < 1000


@pytest.mark.medium
@native
def test_trajectories_cost_their_number():
    def jumping(count):
        return qd.mcsolve(a + a.dag(), VACUUM, [0, 3], [2 * a], key=jax.random.key(0), ntraj=count)

    def diffusing(count):
        options = {"measured": [2 * a], "substeps": 40, "key": jax.random.key(0)}
        return qd.ssesolve(a + a.dag(), VACUUM, [0, 1], ntraj=count, **options)

    for solve in (jumping, diffusing):
        few, many = (predict(lambda f=solve, x=x: f(x), cpus()) for x in (800, 8000))
        ratio = part(many, "small systems").flops / part(few, "small systems").flops
        assert ratio == pytest.approx(10, rel=0.35)


@pytest.mark.medium
@native
def test_a_derivative_is_a_solve_of_its_own():
    def overlap(strength):
        return quench(3.0, strength).final[0].real

    value, slope = (predict(lambda f=f: f(1.0), cpus()) for f in (overlap, jax.grad(overlap)))
    assert part(slope, "large system").calls == pytest.approx(
        4.5 * part(value, "large system").calls
    )
    gradient = jax.jit(jax.grad(lambda x: driven(x).final[0].real))
    assert len(rehearsed(lambda: gradient(0.3)).solves) == 2
    # The program of the dry run must not serve a real call.
    difference = (driven(0.3001).final[0].real - driven(0.2999).final[0].real) / 2e-4
    assert float(gradient(0.3)) == pytest.approx(float(difference), rel=1e-4)


@native
def test_a_dry_run_leaves_other_threads_and_later_calls_alone():
    found = []

    def solve():
        found.append(qd.sesolve(qd.sigmax(), [1, 0], [0, 1]).final[0])

    def with_a_neighbour():
        thread = threading.Thread(target=solve)
        thread.start()
        thread.join()
        return driven(0.3)

    predict(with_a_neighbour, cpus())
    solve()
    assert found == pytest.approx([np.cos(1)] * len(found))


@native
def test_a_result_that_the_function_keeps_is_no_stand_in():
    kept = {}
    predict(lambda: kept.update(result=driven(0.3)), cpus())
    with pytest.raises(jax.errors.TracerArrayConversionError):
        np.asarray(kept["result"].final)


@pytest.mark.slow
def test_a_dry_run_does_not_hide_a_factorisation_from_a_later_sweep():
    # Chunks that call LAPACK must take turns, and the Lanczos method diagonalises.
    def final(x):
        return qd.sesolve(x * (a + a.dag()), VACUUM, [0, 1], method=qd.methods.Lanczos()).final

    grid, cpu = Axes({"x": [1.0]}), jax.devices("cpu")[0]

    def factorises():
        return swept_program(final, grid).compiled(grid.points(np.zeros(1, int)), cpu)[1]

    with dry_run(True):
        assert not factorises()
    assert factorises()


@pytest.mark.parametrize("direct", [True, False])
def test_a_large_steady_state_is_not_solved(direct, monkeypatch):
    from quantumdyn.linalg.host import shifted

    sizes, splu = [], shifted.splu
    monkeypatch.setattr(shifted, "splu", lambda A, **x: sizes.append(A.shape[0]) or splu(A, **x))
    b = qd.destroy(160)
    found = predict(lambda: qd.steadystate(2 * (b + b.dag()), [b], direct=direct), cpus())
    assert part(found, "sparse solves").seconds > 0 and max(sizes, default=0) < 160**2
    assert bool(sizes) == direct and found.peak_bytes > 8 * 160**2 * 40


@native
def test_another_processor_goes_by_the_measured_rates():
    def device(model, **fields):
        return cpus(model=model, source="measured", **fields).hosts[0].devices[0]

    this = device(rates.model_of(jax.devices()[0]), cores=usable_cores())
    slower = device("other", native={"large system": rates._rate("large system") / 3})
    assert rates.slowness("large system", this) == 1
    assert rates.slowness("large system", slower) == pytest.approx(3)
    assert rates.slowness("chain", slower) is None
    assert rates.slowness("chain", dataclasses.replace(this, source="given")) is None


@pytest.mark.parametrize("points", [1, 7, 64, 1000, 40_001])
def test_any_stretch_of_a_sample_is_spread_over_the_grid(points):
    numbers = _sample(points, min(points, 512))
    assert len(numbers) == min(points, 512) and 0 <= numbers.min() <= numbers.max() < points
    if points >= 1000:
        assert len(set(numbers)) > 500 and abs(numbers[100:300].mean() / points - 0.5) < 0.05


@pytest.mark.parametrize("seconds", [0.01, 0.5, 20.0, 1e5])
@pytest.mark.parametrize("varies", [False, True])
def test_windows_find_the_whole_within_their_budget(seconds, varies):
    def cost_until(share):
        return seconds * (share**2 + share) / 2 if varies else seconds * share

    def run(start, width):
        return Window(1e-4 + 1e-4 * (width > 0) + cost_until(start + width) - cost_until(start), 0)

    runs = Runs(run)
    assert by_growing_windows(runs, Budget(1, 1), varies=varies).seconds == pytest.approx(
        seconds, rel=0.05
    )
    assert runs.spent < max(0.1, seconds / 20)


def test_a_chain_with_few_steps_goes_by_its_own_count():
    runs = Runs(lambda _, width: Window(0.1 + np.ceil(9 * width), 2 * np.ceil(9 * width)))
    assert by_double_steps(runs, Budget(1, 1), expected=9) == pytest.approx((9.1, 18))
    assert runs.spent == pytest.approx(1.2)


@pytest.mark.slow
def test_xla_runs_a_method_or_a_chain_itself():
    def fixed():
        H = qd.sigmaz() + qd.signals.Gaussian(0.3, 7.0, 2.0) * qd.sigmax()
        return qd.sesolve(H, [1, 0], [0, 1e3], method=qd.methods.Magnus4(dt=0.01), max_steps=10**6)

    assert part(predict(fixed, H100), "step control").calls == pytest.approx(1e5, rel=0.1)
    with qd.engine("xla"):
        slope = jax.grad(lambda x: qd.sesolve(x * qd.sigmax(), [1, 0], [0, 1]).final[0].real)
        assert len(rehearsed(lambda: slope(1.0)).solves) == 2
    found = predict(lambda: qd.mps.evolve(ising(6), all_up(6), [0, 50], max_bond=4, dt=0.05), H100)
    assert part(found, "step control").calls == pytest.approx(1000, rel=0.15)
    assert "max_bond" in str(found)
