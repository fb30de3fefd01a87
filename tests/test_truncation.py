"""The watch on an oscillator's cut: what it recognises, where it looks, and what it lets be."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qutip
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn.errors import Status
from quantumdyn.solvers.arguments import as_like
from quantumdyn.solvers.truncation import seen_on_sites, watch_for, watched_sites

pytestmark = pytest.mark.both_engines

N = 10
a, n, vacuum = qd.destroy(N), qd.number(N), np.eye(N)[0]
x = a + a.dag()
LOWER = np.array([[0, 1.0], [0, 0]])
KEY = jax.random.key(0)

ignore_warnings = pytest.mark.filterwarnings("ignore::quantumdyn.AccuracyWarning")


def ladder(levels):
    return np.diag(np.sqrt(np.arange(1.0, levels)), 1)


def found(matrix):
    return [tuple(ladder.factor) for ladder in qd.asoperator(matrix)._tags.ladders]


def exits(H, jumps=(), **options):
    """The levels from which the state would leave."""
    moving = qd.signals.Constant(1.0) * H
    jumps = [(as_like(L, "jump", moving), rate) for L, rate in jumps]
    watch = watch_for(H, jumps, **options)
    return [] if watch is None else np.flatnonzero(watch.exits.max(1) > 1e-3).tolist()


def test_a_displacement_past_the_cut_is_flagged_and_the_suggested_size_cures_it():
    def solve(levels):
        a, seen = qd.destroy(levels), {"n": qd.number(levels)}
        return qd.sesolve(a + a.dag(), qd.basis(levels, 0), [0, 4], observables=seen)

    with pytest.warns(qd.AccuracyWarning, match="top of the 10 levels of the oscillator") as caught:
        result = solve(N)
    assert result.status == Status.TRUNCATED
    assert_allclose(result.final, scipy.linalg.expm(-4j * np.asarray(x))[:, 0], atol=1e-8)
    cured = solve(int(re.search(r"Try (\d+) levels", str(caught[0].message))[1]))
    assert cured.ok
    assert_allclose(cured.expect["n"][-1], 16, rtol=1e-4)


@ignore_warnings
@pytest.mark.parametrize(
    ("method", "periods"),
    [
        (None, 1),
        (None, 2**20),
        (qd.methods.Chebyshev(), 1),
        (qd.methods.Lanczos(), 1),
        pytest.param(qd.methods.Magnus6(), 1, marks=pytest.mark.slow),
    ],
)
def test_an_excursion_between_two_save_times_is_seen(method, periods):
    # The state goes out to |α| = 2 · drive, and is the vacuum again after each period.
    far, near = (
        qd.sesolve(n + drive * x, vacuum, [0, 2 * np.pi * periods], method=method, tol=1e-6)
        for drive in (1.0, 0.3)
    )
    assert far.status == Status.TRUNCATED and near.ok and near.stats["steps"] < 20
    if periods == 1:
        assert abs(far.final[-1]) ** 2 < 1e-3


@ignore_warnings
def test_a_pulse_that_takes_the_state_out_and_back_is_seen():
    pulse = qd.signals.Piecewise([1e3, 1e3 + 1, 1e3 + 2], [3.0, -3.0])
    result = qd.sesolve(pulse * x, vacuum, [0, 1e4])
    assert result.status == Status.TRUNCATED
    assert_allclose(result.final, vacuum, atol=1e-8)


@pytest.mark.parametrize("seed", range(20))
def test_a_ladder_is_found_in_a_bare_product(seed):
    rng = np.random.default_rng(seed)
    before, levels, after = rng.integers(1, 4), rng.integers(6, 13), rng.integers(1, 4)
    A = ladder(levels)
    raising = [A.T, A.T @ A.T, A.T @ A.T @ A, np.linalg.matrix_power(A + A.T, 3)][seed % 4]
    left, right = (rng.normal(size=(k, k)) + 1j * rng.normal(size=(k, k)) for k in (before, after))
    H = np.kron(np.kron(left, raising), right)
    H = 10.0 ** rng.integers(-9, 10) * (H + H.conj().T + np.diag(rng.normal(size=len(H))))
    for given in (H, scipy.sparse.csr_array(H), qutip.Qobj(H), H.astype(np.complex64)):
        assert found(given) == [(before, levels)]


def test_ladders_are_found_in_the_usual_models():
    A, B = ladder(8), ladder(6)
    driven = np.kron(A, LOWER.T) + np.kron(np.eye(8), LOWER)
    assert found(driven + driven.T) == [(1, 8)]
    assert found(np.kron(A, B.T) + np.kron(A.T, B)) == [(1, 8), (8, 6)]
    assert found(np.kron(A.T @ A, B + B.T)) == [(8, 6)]
    assert found(qutip.tensor(qutip.sigmax(), qutip.position(7) ** 4)) == [(2, 7)]
    assert found(np.kron(LOWER, scipy.linalg.expm(0.2j * np.asarray(x)))) == [(2, N)]


def test_spins_chains_and_few_levels_are_no_ladders():
    spins = [qd.jmat(j, "x") ** power for j in (2, 4.5, 200) for power in (1, 2)]
    others = [np.eye(12, k=1), np.random.default_rng(0).normal(size=(30, 30)), ladder(4)]
    for matrix in [*map(np.asarray, spins), *others, np.kron(ladder(3), ladder(4).T)]:
        assert found(matrix) == []
    assert watch_for(qd.position(4)) is None and watch_for(qd.jmat(5, "x")) is None


def test_the_exits_are_the_levels_that_would_be_raised_out():
    assert exits(x) == [9]
    assert exits(a @ a + a.dag() @ a.dag()) == exits(x**4) == [8, 9]
    assert exits(n, [(a @ a - 4, 1.0)]) == [8, 9]  # L†L is what raises a cat
    assert exits(n, [(a, 1.0), (a.dag(), 0.1)]) == [9]
    # Of the Jaynes-Cummings model only |9, e⟩, and of two squeezed modes the corner too.
    assert exits(qd.plus_hc(qd.tensor(a.dag(), LOWER))) == [19]
    assert 99 in exits(qd.plus_hc(qd.tensor(a, a)))
    assert 90 not in exits(qd.plus_hc(qd.tensor(a, a.dag())))


def test_a_top_level_that_nothing_raises_has_no_exit():
    assert watch_for(a.dag() @ a, [(as_like(a, "jump", qd.signals.Constant(1.0) * a), 1.0)]) is None
    assert exits(n + 0.0 * x) == exits(n, [(a.dag(), 0.0)]) == []
    assert exits(n + qd.signals.Cosine(0.0, 1.0) * x) == []
    assert exits(n, [(a.dag(), 1e-9)], duration=10.0) == []


def test_a_cut_that_is_meant_survives_algebra_and_marks_its_own_factor():
    meant = qd.embed(qd.exact_cut(a), 0, (N, N))
    free = qd.embed(a, 1, (N, N))
    assert watch_for(qd.signals.Cosine(1.0, 1.0) * (meant + meant.dag()) ** 2) is None
    H = qd.plus_hc(meant @ free.dag())
    assert [gauge.place for gauge in watch_for(H).gauges] == ["factor 1 of dims (10, 10)"]
    assert watch_for(qd.exact_cut(H, sites=1)) is None
    assert watch_for(qd.exact_cut(np.asarray(H))) is None
    assert qd.sesolve(qd.exact_cut(x), vacuum, [0, 4]).ok


def test_traced_coefficients_and_matrices_are_watched():
    drives = jnp.array([0.0, 0.1, 1.0])
    flagged = [0, 0, Status.TRUNCATED]
    scaled = jax.vmap(lambda c, H: qd.sesolve(c * H, vacuum, [0, 4]), (0, None))
    assert jax.jit(scaled)(drives, x).status.tolist() == flagged

    bare = jax.jit(lambda H: qd.sesolve(H, np.eye(2 * N)[0], [0, 4]))
    product = np.kron(np.asarray(x), np.eye(2))
    assert [bare(c * product).status for c in np.asarray(drives)] == flagged
    assert bare(np.asarray(qd.jmat(9.5, "x"))).ok
    with pytest.warns(qd.AccuracyWarning, match=re.escape("factor 0 of dims (10, 2)")):
        bare(product).check()


def test_new_values_compile_nothing(compilations):
    qd.sesolve(0.5 * n + 0.1 * x, vacuum, [0, 4])
    compilations.clear()
    qd.sesolve(0.7 * a.dag() @ a + 0.0 * x, vacuum, [0, 4])
    assert not compilations


@ignore_warnings
def test_master_equations_are_watched():
    def solve(drive, heating, start):
        return qd.mesolve(drive * x, start, [0, 30], [a, a.dag()], rates=[1 + heating, heating])

    assert solve(2.0, 0.0, vacuum).status == solve(0.0, 2.0, vacuum).status == Status.TRUNCATED
    assert solve(0.3, 0.1, vacuum).ok and solve(0.0, 0.0, np.eye(N)[-1]).ok
    thermal = (2 / 3) ** np.arange(N)
    assert_allclose(solve(0.0, 2.0, vacuum).stats["top_level"], thermal[-1] / thermal.sum(), 1e-6)


@ignore_warnings
def test_a_propagator_is_judged_by_its_low_columns():
    assert qd.propagator(x, [0, 0.5]).ok and qd.sesolve(x, np.eye(N), [0, 0.5]).ok
    assert qd.propagator(x, [0, 4]).status == Status.TRUNCATED
    b = qd.destroy(5)
    transmon = -0.6 * b.dag() @ b.dag() @ b @ b + 0.08 * (b + b.dag())
    assert qd.propagator(transmon, [0, 20], [b], rates=[1e-4]).ok
    assert qd.propagator(transmon + 2 * (b + b.dag()), [0, 20], [b], rates=[1e-4]).status == (
        Status.TRUNCATED
    )


@ignore_warnings
def test_jump_trajectories_are_judged_by_their_mean():
    def solve(drive, heating, end):
        rates = [1 + heating, heating]
        return qd.mcsolve(drive * x, vacuum, [0, end], [a, a.dag()], rates=rates, key=KEY, ntraj=64)

    assert solve(2.0, 0.0, 4).status == solve(0.0, 2.0, 30).status == Status.TRUNCATED
    # The top holds 3e-5 on average, though single trajectories visit it.
    assert solve(0.3, 0.0, 4).ok and solve(0.0, 0.5, 500).ok


@ignore_warnings
@pytest.mark.slow
def test_homodyne_trajectories_and_filters_are_watched():
    for drive, status in ((2.0, Status.TRUNCATED), (0.3, Status.OK)):
        drawn = qd.smesolve(drive * x, vacuum, [0, 2], measured=[a], key=KEY, ntraj=4, substeps=100)
        times, record = drawn.record_times, drawn.records[0]
        filtered = qd.filter_record(drive * x, vacuum, times, measured=[a], record=record)
        assert drawn.status == filtered.status == status


@ignore_warnings
@pytest.mark.slow
def test_a_large_product_is_watched_factor_by_factor():
    dims = (6, 5, 8, 7)
    modes = [qd.embed(qd.destroy(levels), site, dims) for site, levels in enumerate(dims)]
    H = qd.plus_hc(modes[2] + 0.01 * modes[0] @ modes[3].dag())
    with pytest.warns(qd.AccuracyWarning, match="8 levels of factor 2") as caught:
        qd.sesolve(H, qd.basis(dims, (1, 0, 0, 0)), [0, 3])
    assert "Also" not in str(caught[0].message)


@ignore_warnings
@pytest.mark.slow
def test_a_frame_single_precision_and_a_split_state_keep_the_watch(single):
    H = qd.RotatingFrame(n, 5.0).hamiltonian(5 * n + qd.signals.Cosine(2.0, 5.0) * x)
    assert qd.sesolve(H, vacuum, [0, 4]).status == Status.TRUNCATED
    two = jax.devices()[:2]
    assert qd.sesolve(x, vacuum, [0, 4], devices=two).status == Status.TRUNCATED
    assert qd.mesolve(x, vacuum, [0, 4], [0.1 * a], devices=two).status == Status.TRUNCATED


@pytest.mark.medium
def test_a_look_at_plain_states_and_at_a_chain():
    watch, ket = watch_for(x), 3 * np.sqrt([0.9, *[0] * 8, 0.1]) * 1j
    assert_allclose(watch.look(ket).readings, [0.1])
    assert_allclose(watch.look(np.outer(ket, ket.conj()), density=True).readings, [0.1])
    assert watch.look(vacuum).judged() == 0
    assert watch.look(ket).judged(Status.BAD_STATE) == Status.BAD_STATE

    dims = (2, N) * 20
    H = qd.embed(x, 3, dims) + qd.embed(x @ x, 5, dims) + qd.embed(n, 7, dims)
    assert watched_sites(H, dims) == ((3, 5), ())
    (fault,) = seen_on_sites(np.array([0, 0.1]), [3, 5], dims).faults(np.array(True))
    assert "site 5" in fault


@pytest.mark.parametrize(
    ("make", "levels", "value", "mean"),
    [
        (qd.coherent, 10, 4.0, 16),
        (qd.thermal_dm, 10, 20.0, 20),
        (lambda *args, **kw: qd.displace(*args, **kw).to_dense()[:, 0], 10, 4.0, 16),
        (lambda *args, **kw: qd.squeeze(*args, **kw).to_dense()[:, 0], 20, 1.5, np.sinh(1.5) ** 2),
    ],
    ids=["coherent", "thermal", "displace", "squeeze"],
)
def test_a_state_that_does_not_fit_is_told_a_size_that_does(make, levels, value, mean):
    with pytest.warns(qd.AccuracyWarning, match=f"does not fit into {levels} levels") as caught:
        cut = make(levels, value)
    assert_allclose(make(levels, value, exact_cut=True), cut)
    enough = int(re.search(r"Use (\d+) levels", str(caught[0].message))[1])
    assert_allclose(qd.expect(qd.number(enough), make(enough, value)), mean, rtol=1e-4)
    fitting, too_large = jax.jit(jax.vmap(lambda value: make(levels, value)))(
        np.array([0.3, value])
    )
    assert_allclose(fitting, make(levels, 0.3), atol=1e-12)
    assert np.isnan(too_large).any()
    assert np.isfinite(make(2, value)).all()


def test_a_cut_that_is_meant_survives_a_frame():
    lower = qd.exact_cut(qd.destroy(5))
    H = 5 * lower.dag() @ lower + qd.signals.Cosine(2.0, 5.0) * (lower + lower.dag())
    rotating = qd.RotatingFrame(qd.number(5), 5.0).hamiltonian(H, cutoff=5.0)
    result = qd.sesolve(rotating, qd.basis(5, 0), [0, 2])
    assert result.ok and abs(result.final[-1]) > 0.3


def test_random_matrices_hold_no_ladder():
    rng = np.random.default_rng(0)
    for n in [30, 60, 100, 200] * 10:
        matrix = rng.normal(size=(n, n)) + 1j * rng.normal(size=(n, n))
        assert watch_for(qd.asoperator(matrix + matrix.conj().T)) is None


def test_a_function_of_x_is_an_oscillator():
    def fluxonium(levels):
        phase = 2 * np.asarray(qd.position(levels)).real
        return 2 * np.diag(np.arange(levels)) + 6 * scipy.linalg.cosm(phase)

    with pytest.warns(qd.AccuracyWarning, match="top of the 10 levels"):
        qd.eigenstates(fluxonium(10), 4)
    assert_allclose(np.diff(qd.eigenstates(fluxonium(60), 3).energies), [0.0790, 5.254], rtol=1e-3)
    spin = np.asarray(qd.jmat(3, "x")).real
    assert watch_for(qd.asoperator(scipy.linalg.cosm(spin))) is None


@pytest.mark.parametrize("levels", [20, 300])
def test_a_matrix_with_no_zeros_is_searched_at_any_size(levels):
    def function_of(matrix, f):
        values, vectors = np.linalg.eigh(matrix)
        return (vectors * f(values)) @ vectors.conj().T

    lower, number = ladder(levels), np.diag(np.arange(levels))
    noise = 1e-14 * np.random.default_rng(0).normal(size=(levels, levels))
    for turned in (lower, 1j * lower, np.exp(0.4j) * lower):
        quadrature = turned + turned.conj().T
        assert found(number + quadrature + noise) == [(1, levels)]
        assert found(number + function_of(quadrature, np.cos) + noise) == [(1, levels)]
    spin = np.asarray(qd.jmat((levels - 1) / 2, "x"))
    apart = np.subtract.outer(np.arange(levels), np.arange(levels))
    for matrix in (noise, spin + noise, spin @ spin, function_of(spin, np.cos), 1 / (1 + apart**2)):
        assert found(matrix) == []


def test_a_large_full_matrix_that_is_driven_past_its_cut_is_flagged():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(300, 300)))[0]
    drive = rotation.T @ (rotation @ (ladder(300) + ladder(300).T))
    with pytest.warns(qd.AccuracyWarning, match="top of the 300 levels"):
        qd.sesolve((drive + drive.T) / 2, qd.basis(300, 0), [0, 20], tol=1e-4)
