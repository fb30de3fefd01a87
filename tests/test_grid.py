import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import finite_difference, integrate, largest_error, random_ket
from scipy.integrate import simpson
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import grid as g
from quantumdyn import signals as s

LINE = g.Grid(x=(-10, 10, 64))


def harmonic(x, center=0.0):
    return (x - center) ** 2 / 2


def kinetic_matrix(lo, hi, n, mass=1.0):
    k = 2 * np.pi * np.fft.fftfreq(n, (hi - lo) / n)
    return np.fft.ifft(k[:, None] ** 2 / (2 * mass) * np.fft.fft(np.eye(n), axis=0), axis=0)


@pytest.mark.medium
@pytest.mark.parametrize("shape", [(7,), (4, 4, 5, 4)])
def test_a_hamiltonian_in_any_dimension_with_a_mass_for_each_axis(shape):
    rng, names = np.random.default_rng(len(shape)), "xyzw"[: len(shape)]
    axes = {name: (-1, 2 + i, n) for i, (name, n) in enumerate(zip(names, shape, strict=True))}
    masses, V = rng.uniform(1, 3, len(shape)), rng.normal(size=shape)
    expected = np.diag(V.ravel() + 0j)
    for i, axis in enumerate(axes.values()):
        before, after = (np.eye(np.prod(part, dtype=int)) for part in (shape[:i], shape[i + 1 :]))
        expected += np.kron(np.kron(before, kinetic_matrix(*axis, masses[i])), after)
    grid = g.Grid(**axes, edge_limit=2)
    H, ket = g.hamiltonian(grid, V, dict(zip(names, masses, strict=True))), random_ket(rng, V.size)
    assert H.hermitian and H.dims == grid.shape == shape
    assert_allclose(np.asarray(H), expected, atol=1e-12)
    assert_allclose(H @ ket, expected @ ket, atol=1e-12)
    result = qd.sesolve(H, ket, [0, 0.5])
    assert np.linalg.norm(result.final - expm(-0.5j * expected) @ ket) <= result.error <= 1e-8


@pytest.mark.medium
def test_a_free_packet_spreads_as_it_should():
    grid, times = g.Grid(x=(-30, 30, 128), y=(-20, 20, 48)), np.linspace(0, 4, 5)
    psi = g.gaussian(grid, center={"x": -5}, sigma=(1, 1.5), momentum=(2, 0))
    x, p = g.position(grid, "x"), g.momentum(grid, "x")
    seen = {"x": x, "p2": p**2, "xp": x @ p + p @ x}
    result = qd.sesolve(g.hamiltonian(grid, mass=(2, 1)), psi, times, observables=seen)
    found, mean = g.moments(grid, result.states), times - 5
    assert_allclose([found.position["x"], result.expect["x"]], [mean, mean], atol=1e-7)
    assert_allclose(found.position_variance["y"], 2.25 + (times / 3) ** 2, atol=1e-7)
    assert_allclose(found.momentum["x"], 2, atol=1e-7)
    assert_allclose(found.momentum_variance["x"] + 4, result.expect["p2"], atol=1e-7)
    assert_allclose(result.expect["xp"], 4 * mean + times / 4, atol=1e-6)

    def normal(x, mean, variance):
        return np.exp(-((x - mean) ** 2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)

    along_x = normal(grid.coords["x"], -1, 2)
    assert_allclose(g.density(grid, result.final, "x"), along_x, atol=1e-7)
    assert_allclose(g.density(grid, result.final, ("y", "x")), g.density(grid, result.final).T)
    in_momenta = np.outer(normal(grid.momenta["x"], 2, 0.25), normal(grid.momenta["y"], 0, 1 / 9))
    assert_allclose(g.momentum_density(grid, result.states)[-1], in_momenta, atol=1e-7)


@pytest.mark.medium
@pytest.mark.parametrize("method", [None, qd.methods.Split4(), qd.methods.Split2()])
def test_the_error_is_known_for_a_rough_potential_under_a_laser(method):
    grid = g.Grid(x=(-10, 10, 48), edge_limit=2)
    x, field = grid.coords["x"], s.Cosine(0.4, 1.1)
    V, psi = np.where(abs(x - 1) < 1, 6.0, 0) + x**2 / 8, g.gaussian(grid, -2, 1, 1)
    H, T = g.hamiltonian(grid, V) + field * g.position(grid), kinetic_matrix(-10, 10, 48)
    exact = integrate(lambda t: T + np.diag(V + 0.4 * np.cos(1.1 * t) * x), psi, [0, 1, 4])
    for tol in (1e-2, 1e-4, 1e-6):
        result = qd.sesolve(H, psi, [0, 1, 4], tol=tol, method=method)
        assert largest_error(result.states, exact) <= result.error <= tol


def test_the_error_is_known_for_a_potential_that_the_grid_does_not_resolve():
    rng, ring = np.random.default_rng(2), g.Grid(x=(0, 12, 4), periodic="x", edge_limit=2)
    H, ket = g.hamiltonian(ring, rng.uniform(-3, 3, 4)), random_ket(rng, 4)
    for tol in (1e-5, 1e-8, 1e-11):
        result = qd.sesolve(H, ket, [0, 4], tol=tol, method=qd.methods.Split6())
        assert np.linalg.norm(result.final - expm(-4j * np.asarray(H)) @ ket) <= result.error


def transported(distance, duration=4.0):
    path = s.Linear([0, duration], [0, distance])
    H = g.hamiltonian(LINE, harmonic, args=[path])
    psi = g.gaussian(LINE, sigma=0.5**0.5)
    return qd.sesolve(H, psi, [0, duration], observables={"x": g.position(LINE)})


@pytest.mark.slow
def test_a_moving_trap_drags_the_packet_in_every_derivative_mode():
    lag = 1 - np.sin(4.0) / 4

    def place(distance):
        return transported(distance).expect["x"][-1]

    swept = qd.sweep(place, {"distance": np.array([-1.0, 0.5, 2.0])})
    assert swept.ok.all()
    assert_allclose(swept.values, lag * np.array([-1, 0.5, 2]), atol=1e-7)
    assert_allclose([jax.jit(jax.grad(place))(2.0), jax.jacfwd(place)(2.0)], lag, atol=1e-7)
    by_duration = jax.grad(lambda T: transported(2.0, T).expect["x"][-1])(4.0)
    assert_allclose(by_duration, 2 * (np.sin(4) / 16 - np.cos(4) / 4), atol=1e-7)


@pytest.mark.medium
def test_derivatives_by_mass_potential_packet_and_absorber():
    def ours(c):
        H = g.hamiltonian(LINE, lambda x: c * harmonic(x), mass=1 + c) + g.absorber(LINE, 8, c)
        psi = g.gaussian(LINE, center=c, sigma=c, momentum=c)
        return qd.sesolve(H, psi, [0, 2], observables={"x": g.position(LINE)}).expect["x"][-1]

    def exact(c):
        x = LINE.coords["x"]
        V = c * x**2 / 2 - 1j * c * (np.maximum(abs(x) - 2, 0) / 8) ** 2
        psi = np.exp(-((x - c) ** 2) / (4 * c**2) + 1j * c * x)
        after = expm(-2j * (kinetic_matrix(-10, 10, 64, 1 + c) + np.diag(V))) @ psi
        return x @ abs(after) ** 2 / np.vdot(psi, psi).real

    expected = exact(0.8), finite_difference(exact, 0.8)
    assert_allclose(jax.jit(jax.value_and_grad(ours))(0.8), expected, atol=1e-7)


@pytest.mark.slow
def test_surfaces_coupled_by_a_pulse_in_either_spelling():
    grid = g.Grid(x=(-8, 8, 32), surfaces=2, edge_limit=1e-3)
    x, pulse, psi = grid.coords["x"], s.Gaussian(1.0, 1.0, 0.5), g.gaussian(grid, sigma=0.8)

    def V(x, field):
        coupling = field * np.e ** (0.3j * x)
        return [[harmonic(x), coupling], [coupling.conj(), harmonic(x, 1.0) + 0.5]]

    def matrix(t):
        blocks = [[np.diag(v) for v in row] for row in V(x, np.exp(-2 * (t - 1) ** 2))]
        return np.kron(np.eye(2), kinetic_matrix(-8, 8, 32)) + np.block(blocks)

    still, moved = g.hamiltonian(grid, V, args=[0.0]), g.hamiltonian(grid, V, args=[1.0])
    coupling = g.potential(grid, lambda x: np.array(V(x, 1.0)) - np.array(V(x, 0.0)))
    assert_allclose(np.asarray(still + coupling), np.asarray(moved), atol=1e-13)
    exact = integrate(matrix, psi, [0, 2])
    general = g.hamiltonian(grid, V, args=[pulse])
    assert_allclose(np.asarray(general(0.7)), matrix(0.7), atol=1e-12)
    for H, method in ((general, None), (still + pulse * coupling, qd.methods.Split6())):
        result = qd.sesolve(H, psi, [0, 2], method=method)
        assert largest_error(result.states, exact) <= result.error <= 1e-8


@pytest.mark.medium
def test_the_flux_into_a_region_is_what_it_gains():
    grid, times = g.Grid(x=(-12, 12, 48), y=(-12, 12, 48)), np.linspace(0, 2, 41)

    def disc(x, y):
        return (x - 2) ** 2 + y**2 < 9

    seen = {"flux": g.flux(grid, disc, mass=2), "inside": g.potential(grid, disc)}
    psi = g.gaussian(grid, (-2, 0), 1, (2, 0))
    result = qd.sesolve(g.hamiltonian(grid, mass=2), psi, times, observables=seen)
    gain = result.expect["inside"][-1] - result.expect["inside"][0]
    assert gain > 0.3 and abs(simpson(result.expect["flux"], x=times) - gain) < 1e-6


@pytest.mark.medium
def test_the_spectrum_of_a_coherent_state_is_poissonian():
    psi, times = g.gaussian(LINE, 2, 0.5**0.5), np.linspace(0, 20 * np.pi, 401)
    H, seen = g.hamiltonian(LINE, harmonic), {"c": qd.Overlap(psi)}
    c = qd.sesolve(H, psi, times, observables=seen, save_states=False).expect["c"]
    assert_allclose(c, np.exp(-0.5j * times + 2 * (np.exp(-1j * times) - 1)), atol=1e-8)
    areas = g.energy_spectrum(times, c, np.arange(0.005, 4, 0.01)).reshape(4, -1).sum(1) * 0.01
    assert_allclose(areas, np.exp(-2) * np.array([1, 2, 2, 4 / 3]), atol=2e-4)
    with pytest.raises(ValueError, match="closely spaced"):
        g.energy_spectrum(times, c, [0, 50])


@pytest.mark.medium
def test_relaxation_finds_the_ground_state():
    H, psi = g.hamiltonian(LINE, harmonic), g.gaussian(LINE, 1, 1.3, 0.5)
    ground = g.relax(H, psi)
    assert np.linalg.norm(ground.state - g.gaussian(LINE, sigma=0.5**0.5)) < 1e-8
    assert abs(ground.energy - 0.5) <= ground.residual + 1e-14
    slope = jax.grad(lambda m: g.relax(g.hamiltonian(LINE, harmonic, m), psi).energy)(4.0)
    assert_allclose(slope, -1 / 32, atol=1e-8)
    cooled = qd.sesolve(-1j * H, psi, [0, 1]).final
    assert_allclose(cooled, expm(-np.asarray(H)) @ psi, atol=1e-8)


@pytest.mark.medium
def test_single_precision(single):
    result = transported(2.0)
    assert result.ok and result.final.dtype == np.complex64
    assert_allclose(result.expect["x"][-1], 2 - np.sin(4) / 2, atol=2e-4)


@pytest.mark.medium
def test_a_packet_too_fast_for_the_grid_is_refused():
    grid = g.Grid(x=(-40, 40, 256))
    with pytest.raises(ValueError, match="more points"):
        g.gaussian(grid, momentum=14)
    traced = jax.jit(lambda k: qd.sesolve(g.kinetic(grid), g.gaussian(grid, momentum=k), [0, 2]))
    assert traced(14.0).status == qd.Status.BAD_STATE and traced(5.0).ok


@pytest.mark.medium
@pytest.mark.parametrize("method", [None, qd.methods.Split2(), qd.methods.Chebyshev()])
def test_a_packet_that_wraps_around_between_saves_is_flagged(method):
    grid = g.Grid(x=(-40, 40, 256))
    H, psi = g.hamiltonian(grid), g.gaussian(grid, momentum=5)
    assert qd.sesolve(H, psi, [0, 4], method=method).ok
    with pytest.warns(qd.AccuracyWarning, match="ends of the grid.*absorber"):
        result = qd.sesolve(H, psi, [0, 12], method=method)
    assert not result.ok and result.stats["position_edge"] > 1e-2


@pytest.mark.medium
def test_a_small_fast_part_that_wraps_around_is_flagged():
    grid = g.Grid(x=(-60, 60, 1024))
    bound = 1 / np.cosh(grid.coords["x"])
    psi = bound / np.linalg.norm(bound) + 0.01 * g.gaussian(grid, 0, 2, 20)
    with pytest.warns(qd.AccuracyWarning, match="ends of the grid"):
        qd.sesolve(g.hamiltonian(grid, -(bound**2)), psi, [0, 5])


@pytest.mark.slow
def test_a_frame_keeps_the_grid():
    grid = g.Grid(x=(-10, 10, 48), surfaces=2)
    upper, flip = (g.potential(grid, V) for V in ([[0, 0], [0, 1]], [[0, 1], [1, 0]]))
    H = g.hamiltonian(grid, harmonic) + 20 * upper + s.Cosine(1.0, 20.0) * flip
    frame, psi = qd.RotatingFrame(upper, 20.0), g.gaussian(grid, 1)
    turned = qd.sesolve(frame.hamiltonian(H), psi, [0, 1])
    assert_allclose(frame.to_lab(turned.final, 1.0), qd.sesolve(H, psi, [0, 1]).final, atol=2e-8)
    slow = qd.sesolve(frame.hamiltonian(H, cutoff=20), psi, [0, 1], observables={"up": upper})
    assert_allclose(slow.expect["up"][-1], np.sin(0.5) ** 2, atol=2e-8)
    assert "position_edge" in turned.stats and "position_edge" in slow.stats


@pytest.mark.medium
def test_a_moving_potential_that_makes_a_dropped_coupling_resonant_is_flagged():
    grid = g.Grid(x=(-6, 6, 24), surfaces=2)
    upper, flip = (g.potential(grid, V) for V in ([[0, 0], [0, 1]], [[0, 1], [1, 0]]))
    H, psi = g.hamiltonian(grid, harmonic) + 20 * upper + 0.3 * flip, g.gaussian(grid, sigma=0.7)
    slow = qd.RotatingFrame(upper, 20.0).hamiltonian(H, cutoff=10)

    def solve(H, shift, force):
        args = [s.Gaussian(shift, 1.0, 1e4), s.Gaussian(force, 1.0, 1.0)]
        V = g.potential(grid, lambda x, d, f: [[f * x, 0], [0, f * x + d]], args=args)
        return qd.sesolve(H + V, psi, [0, 2], observables={"up": upper}, tol=1e-5)

    with pytest.warns(qd.AccuracyWarning, match="`cutoff`"):
        assert solve(slow, -20.0, 0.0).status == qd.Status.FAST_ENVELOPE
    # Neither a small shift nor a force on both surfaces brings the coupling into resonance.
    assert solve(slow, -2.0, 0.0).ok and solve(slow, 0.0, 0.3).ok
    assert_allclose(solve(H, -20.0, 0.0).expect["up"][-1], np.sin(0.6) ** 2, atol=1e-4)


@pytest.mark.medium
@pytest.mark.parametrize("solve", [qd.sesolve, qd.mesolve])
def test_a_dropped_force_in_tune_with_the_trap_is_flagged(solve):
    grid = g.Grid(x=(-4, 4, 32))
    x, psi = g.potential(grid, lambda x: x), g.gaussian(grid, sigma=6**-0.5)
    trap, frame = g.hamiltonian(grid, lambda x: 4.5 * x**2), qd.RotatingFrame(qd.eye(32), 0.0)

    def driven_at(frequency):
        return solve(frame.hamiltonian(trap + s.Cosine(0.1, frequency) * x, cutoff=2), psi, [0, 9])

    with pytest.warns(qd.AccuracyWarning, match="`cutoff`"):
        assert driven_at(3.0).status == qd.Status.FAST_ENVELOPE
    assert driven_at(30.0).ok


@pytest.mark.medium
def test_a_dropped_resonance_that_the_packet_crosses_between_saves_is_flagged():
    grid = g.Grid(x=(-10, 10, 128), surfaces=2)
    upper, flip = (g.potential(grid, V) for V in ([[0, 0], [0, 1]], [[0, 1], [1, 0]]))
    # The surfaces touch at x = 0, and are 60 apart at the turning points.
    dip = g.potential(grid, lambda x: [[0, 0], [0, 60 * (1 - np.exp(-(x**2) / 2))]])
    H = g.hamiltonian(grid, harmonic) + dip + 0.3 * flip
    slow = qd.RotatingFrame(upper, 60.0).hamiltonian(H, cutoff=10)
    psi = g.gaussian(grid, 5.5, sigma=0.5**0.5)
    with pytest.warns(qd.AccuracyWarning, match="`cutoff`"):
        assert qd.sesolve(slow, psi, [0, np.pi], tol=1e-5).status == qd.Status.FAST_ENVELOPE
    assert qd.expect(upper, qd.sesolve(H, psi, [0, np.pi], tol=1e-5).final) > 2e-3


@pytest.mark.medium
def test_strang_steps_are_not_fooled_by_a_revival():
    ring = g.Grid(x=(0, 2 * np.pi, 8), periodic="x")
    H, psi = g.hamiltonian(ring, lambda x: 0.002 * np.cos(x)), np.ones(8) / 8**0.5
    result = qd.sesolve(H, psi, [0, 8 * np.pi], method=qd.methods.Split2(), tol=1e-6)
    assert np.linalg.norm(result.final - expm(-8j * np.pi * np.asarray(H)) @ psi) <= result.error
    with pytest.warns(qd.AccuracyWarning, match="`dt`"):
        qd.sesolve(H, psi, [0, 8 * np.pi], method=qd.methods.Split2(dt=30.0), tol=1e-6)


@pytest.mark.medium
def test_a_moving_potential_need_not_be_finite_before_the_solve():
    width = s.Linear([1, 3], [1, 2])
    H = g.hamiltonian(LINE, lambda x, w: -jnp.exp(-((x / w) ** 2)), args=[width])
    assert qd.sesolve(H, g.gaussian(LINE), [1, 1.2]).ok


def test_relaxation_does_not_stop_in_one_well_of_two():
    grid = g.Grid(x=(-8, 8, 64))
    H = g.hamiltonian(grid, lambda x: np.minimum((x**2 - 2.2**2) ** 2 / 2, 60))
    ground = g.relax(H, g.gaussian(grid, 2.2, 0.5), tol=1e-4, max_steps=10**6)
    assert abs(qd.expect(g.position(grid), ground.state)) < 1e-3


@pytest.mark.medium
def test_an_absorber_or_a_periodic_axis_is_the_cure():
    grid = g.Grid(x=(-40, 40, 256))
    psi = g.gaussian(grid, momentum=5)
    absorbed = qd.sesolve(g.hamiltonian(grid) + g.absorber(grid, 12, 15), psi, [0, 16], tol=1e-6)
    assert absorbed.ok and np.linalg.norm(absorbed.final) ** 2 < 1e-6
    ring = g.Grid(x=(-40, 40, 256), periodic="x")
    assert qd.sesolve(g.hamiltonian(ring), psi, [0, 12]).ok
    across = g.gaussian(ring, center=40, momentum=5)
    assert_allclose(across, np.roll(psi, 128), atol=1e-12)


@pytest.mark.medium
def test_a_packet_accelerated_past_the_highest_momentum_is_flagged():
    grid = g.Grid(x=(-40, 40, 128))
    with pytest.warns(qd.AccuracyWarning, match="highest momenta.*more points"):
        qd.sesolve(g.hamiltonian(grid, lambda x: -5 * x), g.gaussian(grid), [0, 2])


PLANE = g.Grid(x=(-2, 2, 8), y=(0, 4, 8))
PAIR = g.Grid(x=(-2, 2, 8), surfaces=2)
RAMP = s.Linear([0, 1], [0, 1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: g.hamiltonian(PLANE, lambda x, y: 1 / np.hypot(x, y - 1)), "inf at x = 0, y = 1"),
        (lambda: jax.jit(lambda: g.potential(LINE, jnp.sqrt))(), "nan at x = -10"),
        (lambda: g.potential(PAIR, lambda x: [[0, 0], [0, 1 / x]]), r"element \[1\]\[1\]"),
        (lambda: g.potential(LINE, lambda x, a: (1 + a) / x, args=[RAMP]), "at x = 0"),
        (lambda: g.potential(LINE, lambda x, a: 1j * a * x, args=[RAMP]), "must be real"),
        (lambda: g.potential(PAIR, lambda x, a: [[0, a], [0, 0]], args=[RAMP]), "Hermitian"),
        (lambda: g.potential(LINE, lambda x, a: np.exp(a * x), args=[RAMP]), "jax.numpy"),
        (lambda: g.potential(LINE, lambda x: [[x, 0], [0, x]]), "surfaces=2"),
        (lambda: g.potential(PLANE, np.ones(8)), "shape"),
        (lambda: g.hamiltonian(PLANE, mass=[1, 0]), "positive"),
        (lambda: g.hamiltonian(PLANE, mass={"x": 1}), "name each"),
        (lambda: g.position(PLANE), "one of"),
        (lambda: g.gaussian(LINE, center=8), "longer"),
        (lambda: g.gaussian(LINE, sigma=0.05), "more points"),
        (lambda: g.absorber(LINE, 11, 1), "half of the axis"),
        (lambda: g.absorber(g.Grid(x=(0, 9, 8), periodic="x"), {"x": 1}, 1), "`x` is `periodic`"),
        (lambda: g.flux(LINE, lambda x: x - 5), "true or false"),
        (lambda: qd.RotatingFrame(g.position(LINE)).hamiltonian(g.kinetic(LINE)), "surfaces"),
        (lambda: g.absorber(LINE, 1, -1), "at least 0"),
        (lambda: g.density(LINE, np.ones(5)), "64 elements"),
        (lambda: g.Grid(x=(1, 0, 8)), "lo < hi"),
        (lambda: g.Grid(x=(0, 1, 8.5)), "integer"),
        (lambda: g.Grid(x=(0, 1, 8), periodic="y"), "name axes"),
        (lambda: qd.mesolve(g.potential(LINE, harmonic, args=[RAMP]), np.ones(64), [0]), "sesolve"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.medium
@pytest.mark.parametrize("shape", [(6, 5), (96, 96)])
def test_a_series_on_a_grid_for_a_batch_of_masses_with_columns_and_a_stepped_force(shape):
    """The motion separates, so each axis has its own small exponential."""
    rng, (nx, ny) = np.random.default_rng(0), shape
    grid = g.Grid(x=(-9, 9, nx), y=(-8, 8, ny), edge_limit=np.inf)
    x, y = (np.linspace(-end, end, n, endpoint=False) for end, n in zip((9, 8), shape, strict=True))
    kets = np.stack([random_ket(rng, nx * ny) for _ in range(2)], 1)
    force = s.Piecewise([0, 0.1, 0.3], [2.0, -1.0]) * g.position(grid, "x")

    def final(mass):
        H = g.hamiltonian(grid, lambda x, y: x**2 / 2 + np.cos(y), mass) + force
        return qd.sesolve(H, kets, [0, 0.3], method=qd.methods.Chebyshev(), tol=1e-11).final

    masses = np.array([0.7, 3.0])
    for mass, found in zip(masses, jax.vmap(final)(masses), strict=True):
        along = kinetic_matrix(-9, 9, nx, mass) + np.diag(x**2 / 2)
        ux = expm(-0.2j * (along - np.diag(x))) @ expm(-0.1j * (along + 2 * np.diag(x)))
        uy = expm(-0.3j * (kinetic_matrix(-8, 8, ny, mass) + np.diag(np.cos(y))))
        exact = np.einsum("ai,bj,ijk->abk", ux, uy, kets.reshape(nx, ny, 2), optimize=True)
        assert np.linalg.norm(found - exact.reshape(-1, 2), axis=0).max() < 1e-11


@pytest.mark.medium
def test_a_series_on_a_grid_in_single_precision(single):
    x, ket = np.linspace(-10, 10, 64, endpoint=False), random_ket(np.random.default_rng(0), 64)
    H = g.hamiltonian(g.Grid(x=(-10, 10, 64), edge_limit=np.inf), harmonic)
    result = qd.sesolve(H, ket, [0, 0.5], method=qd.methods.Chebyshev())
    exact = expm(-0.5j * (kinetic_matrix(-10, 10, 64) + np.diag(harmonic(x)))) @ ket
    assert result.final.dtype == np.complex64
    assert np.linalg.norm(np.asarray(result.final) - exact) <= result.error <= 1e-4
