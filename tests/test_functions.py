"""A user's function hides no pulse, and its switches are located and moved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from scipy import special
from scipy.integrate import quad
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn import grid as g
from quantumdyn import mps
from quantumdyn import signals as s

pytestmark = [pytest.mark.optimised, pytest.mark.both_engines]
X, Z = qd.sigmax(), qd.sigmaz()
BOTH_MODES = pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
ROOT_PI, TABLE = np.sqrt(np.pi), np.array([-1.0, -0.2, 0.5, 2.0])


def turned(drive, times, **options):
    """The area under a drive, up to 2π, from the angle by which it turns a qubit."""
    result = qd.sesolve(drive * X / 2, [1, 0], times, **options)
    return 2 * jnp.arctan2(-result.final[1].imag, result.final[0].real), result


def area_under(drive, end):
    return turned(drive, [0, end])[0]


def bump(x):
    return jnp.where(abs(x) < 1, jnp.exp(-1 / (1 - x * x)), 0)


# Each is a pulse about x = 0, with its area.
PULSES = {
    "gaussian": (lambda x: jnp.exp(-x * x), ROOT_PI),
    "box": (lambda x: (x > -0.5) & (x < 0.5), 1),
    "weak beside a strong drive": (lambda x: 1e-5 * (1 + jnp.exp(-(x**2))), 1e-5 * ROOT_PI + 1),
    "sech": (lambda x: 1 / jnp.cosh(x), np.pi),
    "lorentzian squared": (lambda x: (1 + x**2) ** -2, np.pi / 2),
    "two tanh": (lambda x: jnp.tanh(x + 0.5) - jnp.tanh(x - 0.5), 2),
    "two erf": (lambda x: lax.erf(x + 0.5) - lax.erf(x - 0.5), 2),
    "logistic by hand": (lambda x: 1 / (1 + jnp.exp(x)) / (1 + jnp.exp(-x)), 1),
    "super-gaussian": (lambda x: jnp.exp(-(abs(x) ** 12.0)), 2 * special.gamma(1 + 1 / 12)),
    "triangle": (lambda x: jnp.maximum(1 - abs(x), 0), 1),
    "half circle": (lambda x: jnp.sqrt(jax.nn.relu(1 - x**2)), np.pi / 2),
    "hann": (lambda x: jnp.cos(jnp.clip(x, -np.pi / 2, np.pi / 2)) ** 2, np.pi / 2),
    "bump": (bump, quad(lambda x: np.exp(-1 / (1 - x * x)), -1, 1, epsabs=1e-13)[0]),
    "interpolated": (lambda x: jnp.interp(x, TABLE, np.array([0, 1.0, 2, 0])), 2.95),
    "looked up": (lambda x: jnp.array([0, 1, 2, 0])[jnp.clip(x + 1, 0, 3).astype(int)], 3),
    "branch": (lambda x: lax.cond(x * x < 1, lambda: 1 - x * x, lambda: 0.0), 4 / 3),
    "selected": (lambda x: jnp.select([x < -1, x < 0, x < 2], [0.0, 1 + x, 0.5]), 1.5),
    "train": (lambda x: TABLE @ jnp.exp(-((x - 100 * TABLE) ** 2)), 1.3 * ROOT_PI),
    "loop": (lambda x: lax.fori_loop(0, 3, lambda i, y: y + (abs(x - 9 * i) < 0.5), 0.0), 3),
    "repeated squares": (
        lambda x: lax.fori_loop(0, 14, lambda _, y: y * y, 1 - (x / 7e4) ** 2) / 700,
        100 * special.beta(0.5, 2**14 + 1),
    ),
    "complex": (lambda x: jnp.exp(-x * x + 1j * x).real, ROOT_PI * np.exp(-0.25)),
    "named signals": (
        lambda x: s.Gaussian(1, 0, 0.5**0.5)(x) + s.FlatTop(1, 50, 52, 0.5)(x),
        ROOT_PI + 1.5,
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (i > 3)) for i, name in enumerate(PULSES)],
)
def test_a_pulse_is_found_anywhere_in_a_long_span(name):
    shape, area = PULSES[name]

    def solve(center):
        return turned(s.Function(lambda t: shape(t - center)), [0, 1e5])

    angles, result = jax.vmap(solve)(np.random.default_rng(0).uniform(3e3, 9.7e4, 24))
    assert result.ok.all() and result.stats["steps"].max() < 2000
    assert (abs(angles - area) <= 2 * result.error + 1e-9).all()


@pytest.mark.parametrize("span", [1e5, 1e6])
def test_a_gaussian_pi_pulse_flips_a_qubit_at_forty_places(span):
    for center in np.linspace(0.01, 0.99, 40) * span:
        height = np.pi / (5 * np.sqrt(2 * np.pi))
        pulse = s.Function(lambda t, c=center, h=height: h * jnp.exp(-((t - c) ** 2) / 50))
        assert abs(qd.sesolve(pulse * X / 2, [1, 0], [0, span]).final[1]) ** 2 > 1 - 2e-8


def narrow(t):
    return ROOT_PI / 2 * jnp.exp(-((t - 7e4) ** 2)) + np.pi / 2 * (abs(t - 2e4) < 0.5)


@pytest.mark.medium
@pytest.mark.parametrize("solver", ["mesolve", "mcsolve", "chain"])
def test_every_kind_of_loop_finds_the_pulses(solver):
    drive, times, seen = s.Function(narrow) / 2, [0, 1e5], {"z": Z}
    if solver == "mesolve":
        z = qd.mesolve(drive * X, [1, 0], times, [1e-9 * Z], observables=seen).expect["z"]
    elif solver == "mcsolve":
        options = {"key": jax.random.key(0), "ntraj": 2, "observables": seen, "tol": 1e-7}
        z = qd.mcsolve(drive * X, [1, 0], times, [1e-9 * Z], **options).expect["z"]
    else:
        H, up = drive * qd.embed(X, 0, [2, 2]), mps.product_state([[1, 0]] * 2)
        z = mps.evolve(H, up, times, max_bond=1, observables={"z": mps.Local(Z)}).expect["z"][:, 0]
    assert_allclose(z[-1], -1, atol=1e-7)


def test_jumps_at_random_times_cut_no_trajectory_off_from_a_switch():
    # Dephasing along the drive's axis leaves each trajectory's ⟨Z⟩ at ±cos(area).
    drive = s.Function(lambda t: jnp.mod(t, 1) < 0.25) / 2
    options = {"key": jax.random.key(0), "ntraj": 32, "observables": {"z": Z}, "tol": 1e-7}
    result = qd.mcsolve(drive * X, [1, 0], [0, 4], [2 * X], **options)
    assert_allclose(abs(result.samples["z"][:, -1]), np.cos(1), atol=1e-6)


def test_a_square_wave_costs_a_step_for_each_switch():
    angle, result = turned(
        s.Function(lambda t: 0.01 * jnp.sign(jnp.sin(t)) + 0.001), [0, 200 * np.pi]
    )
    assert abs(angle - 0.2 * np.pi) <= 2 * result.error and result.stats["steps"] < 900


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "area"),
    [
        (lambda t: jnp.sinc(t - 1), (special.sici(np.pi)[0] + special.sici(2 * np.pi)[0]) / np.pi),
        (lambda t: jnp.maximum(jnp.sin(t), jnp.sin(t)), 1 - np.cos(3)),
        (lambda t: jnp.sin(t) + jnp.cos(t) < np.sqrt(2), 3),
        (lambda t: jnp.sqrt(1 - jnp.cos(t) ** 2), 1 - np.cos(3)),
        (lambda t: jnp.where(t > 1, jnp.log(t), jnp.sqrt(1 - t)), 3 * np.log(3) - 4 / 3),
        (lambda t: jnp.arctan2(jnp.sin(2 * t), jnp.cos(2 * t)), 9 - 2 * np.pi * (3 - np.pi / 2)),
    ],
)
def test_removable_poles_and_touching_comparisons_do_not_stall(f, area):
    angle, result = turned(s.Function(f), [0, 3], tol=1e-6)
    assert abs(angle - area) <= 2e-6 and result.stats["steps"] < 1000


def test_a_pulse_too_narrow_for_single_precision_is_flagged(single):
    pulse = s.Function(lambda t: 100 * jnp.exp(-(((t - 65536) / 0.002) ** 2)))
    with pytest.warns(qd.AccuracyWarning):
        assert not turned(pulse, [0, 1e5])[1].ok


@pytest.mark.medium
def test_an_operation_with_no_bound_needs_a_resolution():
    def f(t):
        return jnp.where(jax.scipy.special.gammaln(t + 2) > np.log(2), 1.0, 0.0)

    with pytest.raises(ValueError, match=r"`lgamma`.*`resolution`"):
        s.Function(f)
    assert_allclose(area_under(s.Function(f, resolution=0.5), 3), 2, atol=1e-8)


@BOTH_MODES
def test_a_jump_moves_though_the_edge_is_elsewhere(mode):
    def population(e):
        box = s.Function(lambda t, e: jnp.where(t < 2 * e, 1.0, 0.0), e, edges=[e])
        return abs(qd.sesolve(box * X / 2, [1, 0], [0, 3]).final[1]) ** 2

    assert_allclose(mode(population)(0.5), np.sin(1), atol=1e-8)


def two_pulses(x, solver):
    """A pulse along X that ends at x[0], then one along Y from x[1], delayed by x[2]."""
    first = s.Function(lambda t: 1.0 * (t < x[0]) + 0.5 * (t >= x[1]))
    second = s.Function(lambda t: jnp.where(t > 0.5, t, 0)).shift(x[2])
    H, times = first * X / 2 + second * X / 2, [0, 1, x[3]]
    if solver == "sesolve":
        return qd.sesolve(H, [1, 0], times, observables={"z": Z}).expect["z"][-1]
    if solver == "mesolve":
        return qd.mesolve(H, [1, 0], times, [0.3 * X], observables={"z": Z}).expect["z"][-1]
    chain, seen = mps.product_state([[1, 0]] * 2), {"z": mps.Local(Z)}
    options = {"max_bond": 2, "observables": seen, "tol": 1e-7}
    return mps.evolve(qd.embed(H, 0, [2, 2]), chain, times, **options).expect["z"][-1, 0]


@pytest.mark.parametrize(
    ("solver", "mode"),
    [
        ("sesolve", jax.jacrev),
        ("mesolve", jax.jacrev),
        pytest.param("sesolve", jax.jacfwd, marks=pytest.mark.slow),
        pytest.param("chain", jax.jacrev, marks=pytest.mark.slow),
        pytest.param("chain", jax.jacfwd, marks=pytest.mark.slow),
    ],
)
def test_switches_that_coincide_with_each_other_and_with_a_save_time(solver, mode):
    def exact(x):
        area = x[0] + 0.5 * (x[3] - x[1]) + ((x[3] - x[2]) ** 2 - 0.25) / 2
        return jnp.cos(area) * jnp.exp(-0.18 * x[3] * (solver == "mesolve"))

    derivative = jax.jit(mode(lambda x: two_pulses(x, solver)))
    for x in ([1, 1, 0.5, 2.0], [0.1 + 0.2, 0.3, 0.9, 2.5], [0.7, 1.6, 0.1, 2.0]):
        assert_allclose(derivative(np.array(x)), jax.grad(exact)(np.array(x)), atol=1e-6)


def test_the_period_of_a_square_wave_moves_every_switch():
    def area(period):
        return area_under(s.Function(lambda t: 0.1 * (jnp.mod(t, period) < 0.3 * period)), 10.5)

    assert_allclose(jax.value_and_grad(area)(1.0), (0.33, 0.33), atol=1e-8)


@pytest.mark.slow
def test_second_derivatives_move_jumps_and_kinks():
    def area(a):
        return area_under(s.Function(lambda t: jnp.maximum(t - a, 0) + t * (t * t < a)), 4)

    # The area is (4 - a)²/2 + a/2.
    assert_allclose(jax.jacfwd(jax.value_and_grad(area))(2.0), (-1.5, 1), atol=1e-7)


@pytest.mark.medium
def test_a_function_of_a_flat_top_has_a_gradient_by_its_length():
    def area(length):
        def f(t, length):
            return s.FlatTop(1.0, 0.5, 0.5 + length, 0.25)(t)

        edges = [0.5, 0.75, 0.25 + length, 0.5 + length]
        return area_under(s.Function(f, length, edges=edges), 3)

    assert_allclose(jax.value_and_grad(area)(1.5), (1.25, 1), atol=1e-8)


def test_the_gradient_at_zero_amplitude_sees_a_narrow_pulse():
    def area(height):
        return area_under(s.Function(lambda t: height * jnp.exp(-((t - 7e4) ** 2))), 1e5)

    assert_allclose(jax.grad(area)(0.0), ROOT_PI, atol=1e-7)


def quantiser(slope):
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvps(lambda tangent, *_: slope * tangent)
    return rounded


@pytest.mark.medium
def test_rules_from_one_factory_are_told_apart_and_replace_the_moving_jumps():
    def slope_with(rounded):
        return jax.grad(lambda a: area_under(s.Function(lambda t, a: rounded(a * t) / 4, a), 2))(
            1.0
        )

    assert_allclose([slope_with(quantiser(slope)) for slope in (1, 3)], [0.5, 1.5], atol=1e-8)


@pytest.mark.parametrize("solver", ["sesolve", pytest.param("chain", marks=pytest.mark.slow)])
def test_the_derivative_by_the_place_of_a_sharp_edge_is_right_or_refused(solver):
    def area(place, width):
        # No floating-point time lies exactly at the edge.
        edge = s.Function(lambda t: 0.4 * (1 + jnp.tanh((t - place - 3e-17) / width)) / 2)
        if solver == "sesolve":
            return area_under(edge, 2)
        H, up = edge * qd.embed(X / 2, 0, [2, 2]), mps.product_state([[1, 0]] * 2)
        found = mps.evolve(H, up, [0, 2], max_bond=2, observables={"z": mps.Local(Z)}, tol=1e-8)
        return jnp.arccos(found.expect["z"][-1, 0])

    slope = jax.jit(jax.grad(area))
    for width in (1e-4, 1e-6, 1e-9):
        assert_allclose(slope(0.7, width), -0.4, atol=1e-8 if solver == "sesolve" else 1e-5)
    for width in (1e-14, 1e-16, 1e-18, 1e-30):
        assert np.isnan(slope(0.7, width))


def test_a_jump_that_cannot_be_located_has_no_derivative():
    def area(end):
        def f(t):
            return lax.while_loop(lambda n: n * end < t, lambda n: n + 1, 0.0)

        return area_under(s.Function(f, resolution=0.5), 2)

    with pytest.raises(ValueError, match="cannot be located"):
        jax.jacfwd(area)(1.5)


def test_captured_numbers_compile_nothing(compilations):
    def area(height, count, table):
        def f(t):
            return jnp.where(t < count, height, 0) + jnp.interp(t, TABLE + 1, table)

        return qd.sesolve(s.Function(f) * X / 2, [1, 0], [0, 3]).final

    area(0.5, 1, np.zeros(4))
    compilations.clear()
    final = area(0.25, 2, np.ones(4) / 3)
    assert not compilations
    assert_allclose(final, expm(-0.75j * np.asarray(X))[:, 0], atol=1e-8)


@pytest.mark.medium
def test_time_inside_a_potential_hides_no_kick():
    # A momentary force displaces an oscillator's ground state by its area in momentum.
    grid = g.Grid(x=(-8, 8, 64))

    def momentum(center, end):
        def potential(x, t):
            force = 100 * jnp.exp(-(((t - center) / 1e-3) ** 2)) + 0.5 * (t > end)
            return x**2 / 2 - force * x

        H = g.hamiltonian(grid, potential, args=[s.Linear([0, 10], [0, 10])])
        start, seen = g.gaussian(grid, sigma=0.5**0.5), {"p": g.momentum(grid)}
        return qd.sesolve(H, start, [0, 10], observables=seen, tol=1e-6).expect["p"][-1]

    def exact(center, end):
        return 0.1 * ROOT_PI * jnp.cos(10 - center) + 0.5 * jnp.sin(10 - end)

    assert_allclose(momentum(3.21, 8.5), exact(3.21, 8.5), atol=1e-5)
    assert_allclose(jax.jacfwd(momentum, 1)(3.21, 8.5), jax.grad(exact, 1)(3.21, 8.5), atol=1e-5)


@pytest.mark.parametrize("search", ["argmax", "argmin"])
def test_a_search_takes_the_first_nan_as_numpy_does(search):
    def entries(t, xp):
        return xp.array([t - 2, xp.sqrt(t - 1), xp.sqrt(t - 3)])

    times = np.array([0.5, 2.0, 5.0])
    with np.errstate(invalid="ignore"):
        expected = getattr(np, search)(entries(times, np), axis=0)
    assert_allclose(s.Function(lambda t: getattr(jnp, search)(entries(t, jnp)))(times), expected)
