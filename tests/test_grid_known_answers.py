"""Molecular problems with published or closed-form answers, in atomic units."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.constants import physical_constants

import quantumdyn as qd
from quantumdyn import grid as g
from quantumdyn import signals as s

pytestmark = pytest.mark.optimised

ELECTRON_VOLT = 1 / physical_constants["Hartree energy in eV"][0]
FEMTOSECOND = 1e-15 / physical_constants["atomic unit of time"][0]
WAVENUMBER = 100 / physical_constants["hartree-inverse meter relationship"][0]
MEGAVOLT_PER_CM = 1e8 / physical_constants["atomic unit of electric field"][0]


@pytest.mark.medium
def test_transmission_through_the_eckart_barrier():
    height, a, mass = 0.425 * ELECTRON_VOLT, 0.734, 1060

    def transmission(k):
        sinh = np.sinh(np.pi * k * a) ** 2
        return sinh / (sinh + np.cosh(np.pi / 2 * np.sqrt(8 * mass * height * a**2 - 1)) ** 2)

    k0 = np.sqrt(2 * mass * height)
    assert_allclose(transmission(k0), 0.54652, atol=1e-5)
    grid, times = g.Grid(x=(-30, 30, 256)), np.linspace(0, 9000, 91)
    H = g.hamiltonian(grid, lambda x: height / np.cosh(x / a) ** 2, mass)
    psi, past = g.gaussian(grid, -10, 1, k0), {"flux": g.flux(grid, lambda x: x > 4, mass)}
    H += g.absorber(grid, 12, 1.5 * height)
    flux = qd.sesolve(H, psi, times, observables=past, tol=1e-6).expect["flux"]
    k = np.linspace(k0 - 4, k0 + 4, 401)
    expected = np.average(transmission(k), weights=np.exp(-2 * (k - k0) ** 2))
    assert_allclose(np.trapezoid(flux, times), expected, atol=1e-5)


@pytest.mark.medium
def test_the_levels_of_henon_and_heiles():
    def V(x, y):
        return (x**2 + y**2) / 2 + np.sqrt(0.0125) * x * (y**2 - x**2 / 3)

    levels = qd.eigenstates(g.hamiltonian(g.Grid(x=(-7, 7, 40), y=(-7, 7, 40)), V), 10)
    distinct = [0.998594773, 1.990076760, 2.956242989, 2.985326428, 3.925963721, 3.982417283]
    expected = np.repeat([*distinct, 3.985760926], [1, 2, 1, 2, 2, 1, 1])
    assert_allclose(levels.energies, expected, rtol=0, atol=1e-9)


@pytest.mark.medium
def test_soft_coulomb_hydrogen():
    grid = g.Grid(x=(-60, 60, 1024))
    H = g.hamiltonian(grid, lambda x: -1 / np.sqrt(1 + x**2))
    energies = qd.eigenstates(H, 1).energies[0], g.relax(H, g.gaussian(grid)).energy
    assert_allclose(energies, -0.6697771382138, rtol=0, atol=1e-12)


@pytest.mark.slow
def test_a_laser_climbs_the_morse_ladder_of_oh():
    grid = g.Grid(r=(0.7, 10, 256), edge_limit=1e-4)
    H = g.hamiltonian(grid, lambda r: 0.1994 * (1 - np.exp(-1.189 * (r - 1.821))) ** 2, 1728.539)
    levels = qd.eigenstates(H, 6)
    assert_allclose(levels.energies[:3], [0.00892781, 0.02617003, 0.04259437], rtol=0, atol=1e-8)
    dipole = g.potential(grid, lambda r: 1.634326 * r * np.exp(-r / 1.133838))
    envelope = s.Cosine(1.0, np.pi / (1000 * FEMTOSECOND), -np.pi / 2) ** 2
    field = envelope * s.Cosine(328.5 * MEGAVOLT_PER_CM, 3424.19 * WAVENUMBER)
    times = np.array([0, 400, 1000]) * FEMTOSECOND
    result = qd.sesolve(H - field * dipole, levels.states[:, 0], times, tol=1e-5)
    populations = abs(result.states @ levels.states.conj()) ** 2
    assert_allclose(populations[1, 0], 0.705, atol=5e-4)
    assert_allclose([populations[1, 1], populations[2, 5]], [0.1706, 0.9999], atol=1e-4)


def simple_crossing(x):
    diagonal, coupling = 0.01 * np.sign(x) * (1 - np.exp(-1.6 * abs(x))), 0.005 * np.exp(-(x**2))
    return [[diagonal, coupling], [coupling, -diagonal]]


def extended_coupling(x):
    tail = np.exp(-0.9 * abs(x))
    coupling = 0.1 * np.where(x < 0, tail, 2 - tail)
    return [[6e-4, coupling], [coupling, -6e-4]]


@pytest.mark.medium
@pytest.mark.parametrize(
    ("V", "k", "expected"),
    [
        (simple_crossing, 10, {(1, +1): 0.15547}),
        (simple_crossing, 20, {(1, +1): 0.49321}),
        (extended_coupling, 10, {(0, +1): 0.70016, (0, -1): 0.08993, (1, -1): 0.20991}),
    ],
)
def test_tullys_crossings(V, k, expected):
    """A packet this narrow in momentum differs from a fixed k by a few parts in 10⁴."""
    grid, mass = g.Grid(x=(-120, 300, 4608), surfaces=2), 2000
    surfaces = [g.adiabatic(grid, V, i) for i in range(2)]
    psi = surfaces[0] @ sum(g.gaussian(grid, -50, 7, k, surface=i) for i in range(2))
    H = g.hamiltonian(grid, V, mass)
    final = qd.sesolve(H, psi / np.linalg.norm(psi), [0, 100 * mass / k], tol=1e-5).final
    for (surface, side), probability in expected.items():
        there = side * grid.coords["x"] > 0
        found = g.density(grid, surfaces[surface] @ final, "x") @ there * grid.spacing["x"]
        assert_allclose(found, probability, atol=5e-4)


@pytest.mark.slow
def test_an_optimised_trap_carries_a_packet_in_less_than_a_period():
    grid, distance, duration = g.Grid(x=(-6, 10, 48)), 4.0, 6.0

    def tweezer(x, center):
        return -25 * jnp.exp(-((x - center) ** 2) / 50)

    start, goal = (
        qd.eigenstates(g.hamiltonian(grid, tweezer, args=[center]), 1).states[:, 0]
        for center in (0.0, distance)
    )
    knots = np.linspace(0, duration, 9)

    def infidelity(inner):
        path = s.Cubic(knots, jnp.concatenate([jnp.zeros(1), inner, jnp.full(1, distance)]))
        H = g.hamiltonian(grid, tweezer, args=[path])
        return 1 - qd.fidelity(qd.sesolve(H, start, [0, duration], tol=1e-7).final, goal)

    straight = distance * knots[1:-1] / duration
    best = qd.control.optimize(infidelity, straight, max_steps=40, target=2e-5)
    assert infidelity(straight) > 1e-2 and infidelity(best.params) < 1e-4
