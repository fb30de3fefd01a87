"""What is watched on a grid beyond a ket's edges: open systems, potentials and absorbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
import scipy.stats
from numpy.testing import assert_allclose

import quantumdyn as qd
from quantumdyn import grid as g
from quantumdyn.errors import Status
from quantumdyn.scalar.bounds import BoundOptions
from quantumdyn.signals.pieces import Look
from quantumdyn.solvers.truncation import watch_for

LINE, SHORT = g.Grid(x=(-60, 60, 512)), g.Grid(x=(-10, 10, 64))

ignore_warnings = pytest.mark.filterwarnings("ignore::quantumdyn.AccuracyWarning")


def test_operators_of_different_grids_do_not_mix():
    narrow, wide = g.Grid(x=(-10, 10, 128)), g.Grid(x=(-20, 20, 128))
    T, V, psi = g.kinetic(narrow), g.potential(wide, lambda x: x**2 / 2), g.gaussian(narrow)
    moving = g.potential(wide, lambda x, c: c * x, args=[qd.signals.Cosine(1.0, 1.0)])
    for mix in (
        lambda: T + V,
        lambda: 2 * T @ g.position(wide),
        lambda: T + g.absorber(wide, 5, 1),
        lambda: T + moving,
        lambda: qd.tensor(qd.sigmax(), T) + qd.tensor(qd.eye(2), V),
        lambda: qd.sesolve(T, psi, [0, 1], observables={"x": g.position(wide)}),
        lambda: qd.mesolve(T, psi, [0, 1], [g.position(wide)]),
        lambda: qd.mesolve(np.eye(128), psi, [0, 1], [g.position(narrow), g.position(wide)]),
    ):
        with pytest.raises(ValueError, match="same grid") as refusal:
            mix()
        assert repr(narrow) in str(refusal.value) and repr(wide) in str(refusal.value)


def test_grids_with_the_same_points_do_mix():
    narrow, wide = g.Grid(x=(-10, 10, 16)), g.Grid(x=(-20, 20, 16))
    plane = g.Grid(x=(-10, 10, 16), y=(-20, 20, 16), edge_limit=1e-3)
    product = qd.tensor(g.position(narrow), g.position(wide))
    assert not np.asarray(product - g.potential(plane, lambda x, y: x * y)).any()


@pytest.mark.medium
def test_a_master_equation_sees_a_packet_wrap_around():
    psi, T = g.gaussian(SHORT, momentum=3), g.kinetic(SHORT)
    with pytest.warns(qd.AccuracyWarning, match="ends of the grid"):
        assert qd.mesolve(T, psi, [0, 5]).status == Status.INACCURATE
    assert qd.mesolve(T, psi, [0, 0.5]).ok
    fastest = np.exp(1j * SHORT.momenta["x"][-1] * SHORT.coords["x"]) / 8
    with pytest.warns(qd.AccuracyWarning, match="highest momenta"):
        assert_allclose(qd.mesolve(T, fastest, [0, 0.1]).stats["momentum_edge"], 1)


@pytest.mark.slow
def test_jump_trajectories_see_a_packet_wrap_around():
    def solve(end):
        psi, jumps = g.gaussian(SHORT, momentum=3), [0.1 * g.position(SHORT)]
        return qd.mcsolve(g.kinetic(SHORT), psi, [0, end], jumps, key=jax.random.key(0), ntraj=4)

    assert solve(0.5).ok
    with pytest.warns(qd.AccuracyWarning, match="ends of the grid"):
        solve(5.0)


@pytest.mark.medium
@pytest.mark.parametrize("form", ["separable", "before a qubit"])
def test_a_small_fast_part_is_seen_along_the_shorter_axis_of_any_hamiltonian(form):
    """It goes round three times. The first form is paced by marginals, the other by actions."""
    plane = g.Grid(x=(-30, 30, 150), y=(-20, 20, 125))
    H = g.kinetic(plane, mass=[1e4, 100])
    psi = g.gaussian(plane, sigma=2) + 0.01 * g.gaussian(plane, sigma=2, momentum=[0, 7])
    if form == "before a qubit":
        H, psi = qd.tensor(H, qd.eye(2)), np.kron(psi, [1, 0])
    with pytest.warns(qd.AccuracyWarning, match="ends of the grid"):
        result = qd.sesolve(H, psi, [0, 3 * 40 / 0.07], tol=1e-4)
    assert result.stats["position_edge"] < 1e-4 and result.stats["momentum_edge"] < 1e-9


@pytest.mark.medium
@pytest.mark.parametrize("with_a_spin", [False, True])
def test_a_small_part_that_a_cross_term_carries_round_is_seen(with_a_spin):
    """Under pₓp_y the speed along x is p_y, which the marginal of pₓ does not show."""
    strip = g.Grid(x=(-20, 20, 64), y=(0, 2 * np.pi, 16), periodic="y")
    x, y = np.meshgrid(*(np.ravel(strip.coords[axis]) for axis in "xy"), indexing="ij")
    psi = (np.exp(-(x**2) / 16) * (1 + 0.01 * np.exp(5j * y))).ravel()
    H = g.kinetic(strip, 1e5) + g.momentum(strip, "x") @ g.momentum(strip, "y")
    if with_a_spin:
        H, psi = qd.tensor(H, qd.eye(2)), np.kron(psi, [1, 0])
    with pytest.warns(qd.AccuracyWarning, match="ends of the grid"):
        qd.sesolve(H, psi / np.linalg.norm(psi), [0, 24.0], tol=1e-4)


def scatter(potential, center=-15.0):
    return qd.sesolve(g.hamiltonian(LINE, potential), g.gaussian(LINE, center, 2, 2), [0, 14])


@pytest.mark.parametrize("center", [-15.0, -13.0, -11.0])
def test_a_barrier_between_two_points_is_flagged(center):
    with pytest.warns(qd.AccuracyWarning, match="does not resolve the potential"):
        result = scatter(lambda x: 20.0 * (abs(x - 0.12) < 0.1), center)
    # The phase that is missed is the barrier's area over the speed.
    assert result.status == Status.INACCURATE
    assert_allclose(result.stats["unresolved"], 20 * 0.2 / 2, rtol=0.25)


@pytest.mark.parametrize(
    "potential",
    [
        lambda x: 2 / np.cosh(x) ** 2,
        lambda x: 2 * np.exp(-((x / 0.3) ** 2)),
        lambda x: -1 / np.sqrt(x**2 + 1),
        lambda x: 0.1 * abs(x),
        lambda x: 1e3 * (abs(x) > 55),
        lambda x: 0.01 * LINE.coords["x"] + 0 * x,
    ],
    ids=["eckart", "narrow", "soft core", "kink", "distant wall", "table"],
)
def test_a_potential_that_is_resolved_where_the_packet_goes_is_quiet(potential):
    assert scatter(potential).ok


@pytest.mark.slow
def test_a_barrier_that_is_raised_during_the_solve_is_watched():
    height = qd.signals.Linear([0, 1, 14], [0, 20, 20])
    H = g.hamiltonian(LINE, lambda x, h: h * (abs(x - 0.12) < 0.1), args=[height])
    with pytest.warns(qd.AccuracyWarning, match="does not resolve the potential"):
        qd.sesolve(H, g.gaussian(LINE, -15, 2, 2), [0, 14], tol=1e-4)
    with pytest.warns(qd.AccuracyWarning, match="does not resolve the potential"):
        qd.sesolve(H(5.0), g.gaussian(LINE, -15, 2, 2), [0, 14], tol=1e-4)


@pytest.mark.slow
def test_a_barrier_that_is_there_only_for_a_while_is_watched():
    def barrier(x):
        return 20.0 * (abs(x - 0.12) < 0.1)

    clock = qd.signals.Linear([0, 14], [0, 14])
    pulsed = qd.signals.Gaussian(1, 7.43, 0.02) * g.potential(LINE, barrier)
    midway = g.potential(LINE, lambda x, t: barrier(x) * jnp.exp(-((t - 7) ** 2)), args=[clock])
    for V in (pulsed, midway, (1 - 1j) * g.potential(LINE, barrier)):
        with pytest.warns(qd.AccuracyWarning, match="does not resolve the potential"):
            qd.sesolve(g.kinetic(LINE) + V, g.gaussian(LINE, -15, 2, 2), [0, 14], tol=1e-4)


def between_points(x):
    return 20.0 * (abs(x - 0.12) < 0.1)


@pytest.mark.medium
@ignore_warnings
def test_a_brief_barrier_is_watched_whenever_it_comes():
    clock, psi = qd.signals.Linear([0, 14], [0, 14]), g.gaussian(LINE, -15, 2, 2)

    def pulsed(x, t, height, when, width):
        return height * jnp.exp(-(((x - 0.12) / 0.01) ** 2) - ((t - when) / width) ** 2)

    for when, width in [(8.6, 0.05), (6.1, 0.3), (0.5, 0.05)]:
        V = g.potential(LINE, pulsed, args=[clock, 500.0, when, width])
        result = qd.sesolve(g.kinetic(LINE) - 2 * V, psi, [0, 14], tol=1e-4)
        # The phase that is missed is the barrier's integral over x and t, times the density there.
        variance = 4 + (when / 4) ** 2
        density = scipy.stats.norm.pdf(0.12, -15 + 2 * when, np.sqrt(variance))
        phase = 1000 * np.pi * 0.01 * width * density
        assert phase / 2 - 1e-6 < result.stats["unresolved"] < 2 * phase + 1e-6
        assert result.ok == (phase < 0.01)


@pytest.mark.medium
@ignore_warnings
def test_a_barrier_from_a_joint_comparison_of_position_and_time_is_watched():
    clock, psi = qd.signals.Linear([0, 14], [0, 14]), g.gaussian(LINE, -15, 2, 2)

    def disc(x, t, when, radius):
        return jnp.where((x - 0.12) ** 2 + (t - when) ** 2 < radius**2, 200.0, 0)

    for when, radius in [(7.43, 0.08), (7.1, 0.03), (0.5, 0.08)]:
        H = g.hamiltonian(LINE, disc, args=[clock, when, radius])
        result = qd.sesolve(H, psi, [0, 14], tol=1e-4)
        density = scipy.stats.norm.pdf(0.12, -15 + 2 * when, np.sqrt(4 + (when / 4) ** 2))
        phase = 200 * np.pi * radius**2 * density
        assert_allclose(result.stats["unresolved"], phase, rtol=0.15, atol=1e-6)
        assert result.ok == (phase < 0.01)


@pytest.mark.medium
def test_a_brief_kink_on_a_few_points_is_not_taken_for_one_that_travels():
    def may_switch(V, start, end):
        field = g.potential(LINE, V, args=[qd.signals.Function(lambda t: t)])._terms[0].signal
        look = Look(jnp.asarray(start), jnp.asarray(end), BoundOptions(jnp.asarray(False), False))
        return jax.jit(lambda field: field.survey(look).may_switch)(field)

    def tent(x, t):
        return jnp.maximum(1 - x**2 - 1e4 * (t - 7) ** 2, 0)

    assert may_switch(tent, 6.5, 7.5) and may_switch(tent, 6.5, 7.0)
    assert not may_switch(lambda x, t: jnp.minimum((x - t) ** 2, 400), 6.5, 7.5)


def test_a_dot_between_the_lines_of_points_is_seen():
    plane = g.Grid(x=(-8, 8, 32), y=(-8, 8, 32))
    V = g.potential(plane, lambda x, y: np.exp(-((x - 0.25) ** 2 + (y - 0.25) ** 2) / 0.08**2))
    assert_allclose(V._aliased.bands[0].re.sum() * 0.5**2, np.pi * 0.08**2, rtol=0.01)


def test_a_function_that_scales_a_barrier_counts_at_its_peak():
    def missed(signal):
        H = g.kinetic(LINE) + signal * g.potential(LINE, between_points)
        return jax.jit(lambda H: watch_for(H, duration=14.0).resolution.aliased)(H)

    pulse = qd.signals.Function(lambda t: jnp.exp(-(((3 * t - 22.3) / 0.01) ** 2)))
    assert_allclose(missed(pulse), missed(qd.signals.Constant(1.0)), rtol=0.1)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_function_that_holds_a_table_is_checked_between_the_points(xp):
    table = np.random.default_rng(0).normal(size=512)

    def missed(potential):
        return np.asarray(g.potential(LINE, potential)._aliased.bands[0].re)

    expected = missed(between_points)
    assert_allclose(expected.sum() * LINE.spacing["x"], 20 * 0.2, rtol=0.05)
    assert_allclose(missed(lambda x: table + between_points(x)), expected, atol=1e-12)
    assert not missed(lambda x: table * x).any()

    def traced(c):
        return g.potential(LINE, lambda x: c * (table + between_points(xp.abs(x) * xp.sign(x))))

    assert_allclose(jax.jit(traced)(1.0)._aliased.bands[0].re, expected, atol=1e-12)


def test_an_interpolant_that_ends_at_the_last_point_is_checked():
    line = scipy.interpolate.interp1d(LINE.coords["x"], 0.001 * LINE.coords["x"])
    assert scatter(line).ok
    with pytest.warns(qd.AccuracyWarning, match="does not resolve the potential"):
        scatter(lambda x: line(x) + between_points(x))


@pytest.mark.slow
def test_more_points_and_rounded_steps_cure_the_barrier():
    grid = g.Grid(x=(-30, 30, 4096))

    def barrier(x):
        return 10 * (np.tanh((x - 0.02) / 0.02) - np.tanh((x - 0.22) / 0.02))

    H, psi = g.hamiltonian(grid, barrier), g.gaussian(grid, -10, 2, 2)
    result = qd.sesolve(H, psi, [0, 7], tol=1e-3)
    # Of the transmission through a square barrier, 0.14, at the time when most of it is through.
    passed = (abs(result.final[grid.coords["x"] > 0.22]) ** 2).sum()
    assert result.ok and 0.12 < passed < 0.16


@pytest.mark.medium
def test_a_traced_and_scaled_barrier_is_watched():
    def status(height, width):
        barrier = g.potential(LINE, lambda x: jnp.exp(-(((x - 0.12) / width) ** 2)))
        H, psi = g.kinetic(LINE) + height * barrier, g.gaussian(LINE, -15, 2, 2)
        return qd.sesolve(H, psi, [0, 14]).status

    solve = jax.jit(status)
    assert [solve(20.0, 0.03), solve(0.0, 0.03), solve(2.0, 1.0)] == [Status.INACCURATE, 0, 0]


@pytest.mark.medium
@ignore_warnings
@pytest.mark.parametrize(
    ("width", "strength", "p", "sigma"), [(5, 50, 0.7, 5), (15, 5, 0.7, 5), (15, 5, 2, 2)]
)
def test_what_an_absorber_reflects_is_estimated(width, strength, p, sigma):
    H = g.kinetic(LINE) + g.absorber(LINE, width, strength)
    result = qd.sesolve(H, g.gaussian(LINE, 0, sigma, p), [0, 85 / p], tol=1e-5)
    returning = (np.abs(np.fft.fft(result.final)[257:]) ** 2).sum() / 512
    assert_allclose(result.stats["reflected"], returning, rtol=0.25, atol=1e-6)
    assert result.ok == (returning < 1e-3)


@pytest.mark.medium
@ignore_warnings
def test_a_loss_under_a_complex_signal_is_watched():
    wall = g.potential(LINE, lambda x: 2 * np.maximum(abs(x) - 55, 0) ** 2)
    H = g.kinetic(LINE) + qd.signals.Constant(-1j) * wall
    result = qd.sesolve(H, g.gaussian(LINE, 0, 5, 0.7), [0, 120], tol=1e-4)
    returning = (np.abs(np.fft.fft(result.final)[257:]) ** 2).sum() / 512
    assert_allclose(result.stats["reflected"], returning, rtol=0.25)
    assert result.status == Status.INACCURATE


def test_a_loss_counts_at_its_peak_and_not_against_its_conjugate():
    def layers(V):
        watched = jax.jit(lambda H: watch_for(H, duration=10.0).resolution.absorbers[0].layers)
        return watched(g.kinetic(SHORT) + V)

    absorber, turning = g.absorber(SHORT, 3, 1), qd.signals.Phasor(1.0, 2.0, 1.0)
    assert_allclose(layers(turning * absorber), layers(absorber), rtol=0.05)
    wall = 1j * absorber
    assert_allclose(layers(turning * wall + turning.conj() * wall), 0, atol=1e-14)


def absorbed(loss, potential=0.0, center=0, sigma=5, p=0.7, end=120):
    H = g.kinetic(LINE) + g.potential(LINE, potential + 1 - 1j * loss)
    return qd.sesolve(H, g.gaussian(LINE, center, sigma, p), np.linspace(0, end, 61), tol=1e-5)


@pytest.mark.medium
@ignore_warnings
def test_an_absorber_with_no_flat_middle_is_watched():
    x = LINE.coords["x"]
    steep = 5 * (np.maximum(abs(x) - 55, 0) / 2) ** 2
    for loss in (0.01 * x**2, 1e-4 * x**2, 3e-5 * x**4, 1e-6 * x**4, steep + 1e-7 * x**2):
        result = absorbed(loss)
        returning = (np.abs(np.fft.fft(result.states)[:, 257:]) ** 2).sum(1).max() / 512
        assert_allclose(result.stats["reflected"], returning, rtol=0.4, atol=1e-5)
        assert result.ok == (returning < 1e-3)


def test_a_sloped_loss_is_not_blamed_for_what_the_potential_turns_back():
    x = LINE.coords["x"]
    assert absorbed(1e-6 * x**4, 2 / np.cosh(x) ** 2, center=-15, sigma=2, p=2, end=40).ok
    assert absorbed(0.05 * x**2, np.minimum(x**2 / 2, 200), center=2, sigma=0.7, p=0, end=20).ok


@pytest.mark.slow
def test_the_advised_absorber_returns_nothing():
    wide, wavelength = g.Grid(x=(-100, 100, 512)), 2 * np.pi / 0.7
    H = g.kinetic(wide) + g.absorber(wide, 5 * wavelength, 3 * 0.7**2 / 2)
    result = qd.sesolve(H, g.gaussian(wide, 0, 5, 0.7), [0, 250], tol=1e-5)
    assert result.ok and np.linalg.norm(result.final) ** 2 < 1e-2


@ignore_warnings
@pytest.mark.slow
def test_a_density_matrix_shows_the_same_reflection():
    grid = g.Grid(x=(-20, 20, 64))
    H, psi = g.kinetic(grid) + g.absorber(grid, 4, 20), g.gaussian(grid, 0, 2, 1.5)
    ket, matrix = (solve(H, psi, [0, 18], tol=1e-5) for solve in (qd.sesolve, qd.mesolve))
    assert_allclose(matrix.stats["reflected"], ket.stats["reflected"], rtol=0.1)
