"""What single precision keeps, and that it knows what it loses."""

import jax
import numpy as np
import pytest
import scipy.sparse
from references import X, Z, frobenius_error, largest_error, random_hermitian, random_ket
from test_methods import METHOD_NAMES

import quantumdyn as qd
from quantumdyn import signals as s
from quantumdyn.verify import closed_forms

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("single"), pytest.mark.both_engines]

NAMES = sorted(METHOD_NAMES - {"MixedPrecision"})
SPLIT = [name for name in NAMES if name.startswith("Split")]
DRIVEN = ["Magnus4", "Magnus6", "CommutatorFree4", "CommutatorFree6"]


def in_eigenbasis(H, ket, times):
    energies, vectors = np.linalg.eigh(np.asarray(H))
    return np.exp(-1j * np.outer(times, energies)) * (vectors.conj().T @ ket), vectors


def exact_states(H, ket, times):
    amplitudes, vectors = in_eigenbasis(H, ket, times)
    return amplitudes @ vectors.T


def assert_error_is_known(name, horizons):
    rng = np.random.default_rng(0)
    H = random_hermitian(rng, 3)
    if name in SPLIT:
        H = qd.grid.hamiltonian(qd.grid.Grid(x=(0, 6, 6), periodic="x", edge_limit=2), np.cos, 4.0)
    ket, period = random_ket(rng, H.shape[0]), 2 * np.pi / np.ptp(np.linalg.eigvalsh(np.asarray(H)))
    for periods in horizons:
        times, method = np.linspace(0, periods * period, 3), getattr(qd.methods, name)()
        tol = max(1e-4, 2e-5 * periods)
        result = qd.sesolve(H, ket, times, method=method, tol=tol, max_steps=10**8)
        assert largest_error(result.states, exact_states(H, ket, times)) <= result.error


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore::quantumdyn.AccuracyWarning")
@pytest.mark.parametrize("name", NAMES)
def test_the_error_is_known_up_to_a_thousand_periods(name):
    assert_error_is_known(name, [1, 10, 100, 1000])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::quantumdyn.AccuracyWarning")
@pytest.mark.parametrize("name", NAMES)
def test_the_error_is_known_up_to_a_hundred_thousand_periods(name):
    assert_error_is_known(name, [1e4, 1e5])


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore::quantumdyn.AccuracyWarning")
@pytest.mark.parametrize("name", [*DRIVEN, pytest.param("Taylor", marks=pytest.mark.slow)])
def test_a_long_drive_has_a_known_error_and_takes_no_needless_steps(name):
    motion = closed_forms.rabi(0.5, 0.01)
    for periods in (1, 30, 300, *([] if name.startswith("Commutator") else [3e3, 1e5])):
        times = closed_forms.over(periods)
        result = motion.solve(times, method=getattr(qd.methods, name)())
        assert largest_error(result.states, motion.exact(times)) <= result.error
        assert result.stats["steps"] <= 50 + 12 * periods


@pytest.mark.filterwarnings("ignore::quantumdyn.AccuracyWarning")
def test_the_noise_of_a_function_at_late_times_does_not_shrink_the_steps():
    drive = s.Function(lambda t: 0.1 * jax.numpy.cos(1.4 * t), resolution=1.0)
    result = qd.sesolve(drive * X, [1, 0], [0, 3000])
    area = 0.1 * np.sin(1.4 * 3000) / 1.4
    assert np.linalg.norm(result.final - np.array([np.cos(area), -1j * np.sin(area)])) < 1e-3
    assert result.stats["steps"] < 20_000


@pytest.mark.medium
@pytest.mark.parametrize("n", [2, 3, 8])
@pytest.mark.xla
def test_the_budget_predicts_the_phase_error(n):
    for seed in range(8):
        rng = np.random.default_rng([seed, n])
        H = 10 ** rng.uniform(-9, 9) * (random_hermitian(rng, n) + 1e3 * seed * np.eye(n))
        ket, spread = random_ket(rng, n), np.ptp(np.linalg.eigvalsh(H))
        for periods in (1, 300, 1e5):
            times = np.linspace(0, 2 * np.pi * periods / spread, 17)
            exact, vectors = in_eigenbasis(H, ket, times)
            ratios = np.asarray(qd.sesolve(H, ket, times, tol=1).states) @ vectors.conj() / exact
            bright = np.abs(exact[0]) > 0.05
            slips = np.angle(ratios[:, bright] / ratios[:, bright][:, :1])
            predicted = qd.verify.phase_budget(H, time=times[-1]).expected_phase_error["single"]
            assert 0.1 < np.ptp(slips, axis=1).max() / predicted < 10


@pytest.mark.medium
def test_what_a_budget_demands_and_allows():
    budget = qd.verify.phase_budget(5 * Z + 1e7 * np.eye(2), time=1e5, phase_error=0.01)
    assert budget.energy_accuracy == 1e-7 and budget.spread == pytest.approx(10)
    assert budget.longest_time["double"] / budget.longest_time["single"] == 2**29
    assert "double precision is enough" in str(budget)
    assert qd.verify.phase_budget(time=10).longest_time is None

    pulsed = Z + s.Piecewise([40, 40.001], [1e4]) * X
    assert qd.verify.phase_budget(pulsed, time=100).spread == pytest.approx(2.2)
    narrow = s.Gaussian(1e3, 5.0, 0.1).shift(300.0) * Z
    area = 2e2 * np.sqrt(2 * np.pi)
    assert qd.verify.phase_budget(narrow, time=1e5).spread == pytest.approx(area / 1e5, rel=0.1)
    spins = sum(qd.embed(qd.sigmax(), i, [2] * 11) for i in range(11)) + 50
    assert qd.verify.phase_budget(spins).spread == pytest.approx(22)
    for arguments, cause in (
        ({"H": pulsed}, "`time` must be given"),
        ({}, "needs `H`"),
        ({"H": np.nan * Z}, "finite"),
        ({"time": -1}, "`time` must be a positive"),
    ):
        with pytest.raises(ValueError, match=cause):
            qd.verify.phase_budget(**arguments)


OFFSET = 12345.678


def with_offset(form):
    rng = np.random.default_rng(0)
    if form == "chain":
        dims = [2] * 11
        H = sum(qd.embed(0.1 * X + 100 * np.eye(2), i, dims) for i in range(11))
        return H + (OFFSET - 1100), lambda ket, t: _flipped(ket, 0.1 * t)
    matrix = random_hermitian(rng, 5) if form == "dense" else np.diag([0.1, 0.2, 0.7])
    if form == "sparse":
        hops = scipy.sparse.random(80, 80, 0.02, random_state=rng).toarray()
        matrix = (hops + hops.T) / 3
    return matrix + OFFSET * np.eye(len(matrix)), lambda ket, t: exact_states(matrix, ket, [t])[0]


def _flipped(ket, angle):
    for site in range(11):
        unfolded = ket.reshape(2**site, 2, -1)
        ket = np.cos(angle) * unfolded - 1j * np.sin(angle) * unfolded[:, ::-1]
    return ket.ravel()


@pytest.mark.parametrize("form", ["banded", "dense", "sparse", "chain"])
def test_a_common_energy_costs_no_accuracy(form):
    H, evolved = with_offset(form)
    ket = random_ket(np.random.default_rng(1), H.shape[0])
    result = qd.sesolve(H, ket, [0.1, 7.3])
    exact = np.exp(-1j * OFFSET * 7.2) * evolved(ket, 7.2)
    assert np.linalg.norm(result.final - exact) <= result.error <= 1e-4


def test_a_common_energy_is_counted_where_it_cannot_be_removed():
    H, ket, times = np.diag([0.1, 0.2, 0.7]) + OFFSET * np.eye(3), np.ones(3) / 3**0.5, [0, 7.3]
    kets = exact_states(H, ket, times)
    result = jax.jit(lambda times: qd.sesolve(H, ket, times))(np.array(times))
    assert largest_error(result.states, kets) <= result.error and not result.ok

    exact = kets[:, :, None] * kets.conj()[:, None]
    result = qd.mesolve(H, ket, times)
    assert frobenius_error(result.states, exact) <= result.error <= 1e-4
    result = jax.jit(lambda H: qd.mesolve(H, ket, times))(qd.asoperator(H))
    assert 1e-4 < frobenius_error(result.states, exact) <= result.error
