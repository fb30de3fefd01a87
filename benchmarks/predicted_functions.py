"""The functions on which the performance model is judged. None played a part in building it.

Each maker gives a function, and the axes of its sweep or None.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import quantumdyn as qd
from quantumdyn.signals import Cosine, Gaussian, Piecewise


def _on_sites(A, sites):
    return [qd.embed(A, i, [A.shape[0]] * sites) for i in range(sites)]


def _xxz(sites, anisotropy=0.6):
    x, y, z = (_on_sites(A(), sites) for A in (qd.sigmax, qd.sigmay, qd.sigmaz))
    pairs = [(i, i + 1) for i in range(sites - 1)]
    return sum(x[i] @ x[j] + y[i] @ y[j] + anisotropy * z[i] @ z[j] for i, j in pairs), z


def _neel(sites):
    return qd.basis(2**sites, int("01" * sites, 2) >> sites)


def _two_modes(first, second):
    return (qd.embed(qd.destroy(n), i, [first, second]) for i, n in enumerate((first, second)))


def interferometry():
    def excited(bias, swing):
        H = 0.4 * qd.sigmax() + (bias + Cosine(swing, 1.0)) * qd.sigmaz()
        return abs(qd.sesolve(H, qd.basis(2, 0), [0, 40], save_states=False).final[1]) ** 2

    return excited, {"bias": np.linspace(-4, 4, 260), "swing": np.linspace(0, 5, 200)}


def stirap():
    def hop(i, j):
        return qd.asoperator(np.outer(np.eye(3)[i], np.eye(3)[j]))

    def transferred(delay, peak):
        pump, stokes = (Gaussian(peak, 20 + sign * delay, 4.0) for sign in (1, -1))
        H = pump * (hop(0, 1) + hop(1, 0)) + stokes * (hop(1, 2) + hop(2, 1))
        result = qd.mesolve(H, qd.basis(3, 0), [0, 40], [0.5 * hop(0, 1)], save_states=False)
        return result.final[2, 2].real

    return transferred, {"delay": np.linspace(-5, 5, 200), "peak": np.linspace(0.2, 5, 150)}


def melting(sites, duration):
    H, z = _xxz(sites)
    options = {"observables": {"z": z[sites // 2]}, "save_states": False}
    return partial(qd.sesolve, H, _neel(sites), np.linspace(0, duration, 6), **options), None


def annealing():
    sites, duration = 16, 30.0
    x, z = _on_sites(qd.sigmax(), sites), _on_sites(qd.sigmaz(), sites)
    bonds = np.random.default_rng(3).normal(size=sites)
    problem = sum(J * z[i] @ z[(i + 5) % sites] for i, J in enumerate(bonds))
    H = qd.signals.Function(lambda t: t / duration - 1) * sum(x)
    H += qd.signals.Function(lambda t: t / duration) * problem
    return partial(qd.sesolve, H, np.ones(2**sites) / 2 ** (sites / 2), [0, duration]), None


def optomechanics():
    a, b = _two_modes(6, 24)
    H = a.dag() @ a + b.dag() @ b + 0.2 * a.dag() @ a @ (b + b.dag()) + 0.3 * (a + a.dag())
    start, jumps = qd.basis(144, 3), [0.6 * a, 0.1 * b, 0.05 * b.dag()]
    options = {"observables": {"phonons": b.dag() @ b}, "save_states": False}
    return partial(qd.mesolve, H, start, np.linspace(0, 200, 101), jumps, **options), None


def readout():
    a, q = _two_modes(40, 3)
    tone = Piecewise([0, 30, 90, 150], [0.0, 0.9, 0.0])
    H = 0.15 * a.dag() @ a @ q.dag() @ q + Gaussian(0.3, 12.0, 2.0) * (q + q.dag())
    H += tone * (a + a.dag()) - 0.8 * q.dag() @ q.dag() @ q @ q
    return partial(qd.mesolve, H, qd.basis(120, 0), np.linspace(0, 150, 801), [0.7 * a]), None


def dephasing_chain():
    H, z = _xxz(10)
    options = {"rates": [0.05] * 10, "save_states": False}
    return partial(qd.mesolve, H, _neel(10), [0, 4], z, **options), None


def cross_resonance():
    a, b = _two_modes(6, 6)
    H = 1.1 * a.dag() @ a + 0.04 * (a.dag() @ b + b.dag() @ a)
    H -= sum(0.9 * x.dag() @ x.dag() @ x @ x for x in (a, b))
    return partial(qd.propagator, H + Gaussian(0.3, 2e3, 700.0) * (a + a.dag()), [0, 4e3]), None


def superradiance():
    sites = 8
    lower, x = _on_sites(qd.sigmam(), sites), _on_sites(qd.sigmax(), sites)
    jumps = [0.4 * sum(lower), *(0.2 * own for own in lower)]
    options = {"key": jax.random.key(5), "ntraj": 1000, "observables": {"x": x[0]}}
    times = np.linspace(0, 15, 31)
    return partial(qd.mcsolve, 0.5 * sum(x), qd.basis(256, 0), times, jumps, **options), None


def cat_homodyne():
    a = qd.destroy(24)
    H = 0.1 * a.dag() @ a.dag() @ a @ a - 0.3 * (a @ a + a.dag() @ a.dag())
    options = {"measured": [0.5 * a], "key": jax.random.key(6), "ntraj": 1200, "substeps": 40}
    return partial(qd.ssesolve, H, qd.basis(24, 0), np.linspace(0, 8, 41), **options), None


def parametric_oscillator():
    a = qd.destroy(330)
    H = 0.2 * (a @ a + a.dag() @ a.dag()) + 0.1 * (a + a.dag())
    return partial(qd.steadystate, H, [0.1 * a @ a, a]), None


def coupled_cavities():
    a, b = _two_modes(10, 10)
    H = 0.8 * (a.dag() @ b + b.dag() @ a) + 0.8 * (a + a.dag()) + 0.2 * b.dag() @ b.dag() @ b @ b
    return partial(qd.steadystate, H, [a, 0.7 * b]), None


def _gradient(loss, at):
    return partial(jax.jit(jax.grad(loss)), jnp.asarray(at)), None


def disorder_gradient():
    H, z = _xxz(20)

    def imbalance(field):
        options = {"observables": {"z": z[9]}, "save_states": False}
        result = qd.sesolve(H + field * (z[9] - z[4]), _neel(20), [0, 0.8], **options)
        return result.expect["z"][-1].real

    return _gradient(imbalance, 0.4)


def pulse_gradient():
    a, q = _two_modes(12, 2)
    edges = np.linspace(0, 600, 301)

    def photons(values):
        H = 0.3 * (a.dag() @ q + q.dag() @ a) + Piecewise(edges, values) * (q + q.dag())
        options = {"observables": {"n": a.dag() @ a}, "save_states": False}
        result = qd.mesolve(H + 2 * a.dag() @ a, qd.basis(24, 0), [0, 600], [0.1 * a], **options)
        return result.expect["n"][-1].real

    return _gradient(photons, np.random.default_rng(1).normal(size=300))


def double_well():
    axis = (-8.0, 8.0, 160)
    x = np.linspace(*axis, endpoint=False)
    psi = np.exp(-((x[:, None] - 2) ** 2 + (x - 0.5) ** 2)).ravel()
    H = qd.grid.hamiltonian(qd.grid.Grid(x=axis, y=axis), lambda x, y: (x**2 - 4) ** 2 / 16 + y**2)
    return partial(qd.sesolve, H, psi / np.linalg.norm(psi), [0, 20], save_states=False), None


def domain_wall():
    sites = 32
    start = qd.mps.product_state([np.eye(2)[i // 16] for i in range(sites)])
    options = {"max_bond": 24, "dt": 0.1, "tol": 0.1, "save_states": False}
    return partial(qd.mps.evolve, _xxz(sites)[0], start, [0, 4], **options), None


MAKERS = {
    "sweep: interferometry of a qubit": interferometry,
    "sweep: STIRAP with loss": stirap,
    "ket: XXZ chain, 18 spins": partial(melting, 18, 20),
    "ket: XXZ chain, 21 spins": partial(melting, 21, 1.0),
    "ket: annealing, 16 spins": annealing,
    "ρ: optomechanics, 144 levels": optomechanics,
    "ρ: pulsed readout, 801 saves": readout,
    "ρ: dephasing, 10 spins": dephasing_chain,
    "propagator: cross resonance": cross_resonance,
    "jumps: superradiance": superradiance,
    "diffusion: cat state": cat_homodyne,
    "steady: parametric oscillator": parametric_oscillator,
    "steady: coupled cavities": coupled_cavities,
    "gradient: by a field, 20 spins": disorder_gradient,
    "gradient: by 300 slices, open": pulse_gradient,
    "grid: double well, 160²": double_well,
    "chain: domain wall, 32 sites": domain_wall,
}
