"""The hot paths, each a real function of one array. No batch and no state has under 129 parts."""

import jax
import jax.numpy as jnp
import numpy as np

import quantumdyn as qd
from quantumdyn import circuits, grid, mps
from quantumdyn import signals as s

BATCH = 512


def _swept(f):
    return lambda points: jax.vmap(f)(points).mean(), np.ones(BATCH)


def sweep():
    a = qd.destroy(9)

    def excited(x):
        H = x * qd.number(9) + s.Gaussian(x, 5, 1) * (a + a.dag())
        return abs(qd.sesolve(H, qd.basis(9, 0), [0, 10], save_states=False).final[1]) ** 2

    return _swept(excited)


def _photons(n, x, drive):
    a, options = qd.destroy(n), {"observables": {"n": qd.number(n)}, "save_states": False}
    H = x * (a.dag() @ a.dag() @ a @ a) + drive * (a + a.dag())
    return H, qd.basis(n, 0), [0, 5, 10], [a], options


def master_equation():
    def photons(x):
        *problem, options = _photons(160, x[0], s.Gaussian(x[1], 5, 1))
        return qd.mesolve(*problem, **options).expect["n"][-1]

    return photons, np.ones(2)


def stiff_sweep():
    def photons(x):
        *problem, jumps, options = _photons(3, x, s.Gaussian(x, 5, 1))
        return qd.mesolve(*problem, [1e3 * x * jumps[0]], **options).expect["n"][-1]

    return _swept(photons)


def trajectories():
    def photons(x):
        *problem, options = _photons(160, x[0], x[1])
        del options["save_states"]
        # The default size of a chunk is that of the default device, which is no GPU here.
        options |= {"key": jax.random.key(0), "ntraj": BATCH, "chunk_size": BATCH}
        return qd.mcsolve(*problem, **options).expect["n"][-1]

    return photons, np.ones(2)


def _ising(sites, x):
    Z, X = ([qd.embed(A, i, [2] * sites) for i in range(sites)] for A in (qd.sigmaz(), qd.sigmax()))
    return sum(Z[i] @ Z[i + 1] for i in range(sites - 1)) + x * sum(X), Z[0]


def _magnetisation(sites, x):
    H, Z = _ising(sites, x)
    up = (jnp.arange(2**sites) == 0 * x).astype(complex)  # no constant, which XLA would work out
    return qd.sesolve(H, up, [0, 1], observables={"z": Z}, save_states=False).expect["z"][-1]


def chain():
    return lambda x: _magnetisation(24, x[0]), np.ones(1)


def sweep_of_chains():
    return _swept(lambda x: _magnetisation(12, x))


def packet():
    plane = grid.Grid(x=(-9, 9, 256), y=(-9, 9, 256))

    def overlap(x):
        H = grid.hamiltonian(
            plane, lambda p, q, a: (p - a) ** 2 + q**2, args=[x[0] * s.Cosine(1, 1)]
        )
        start = grid.gaussian(plane)
        return abs(jnp.vdot(start, qd.sesolve(H, start, [0, 1], save_states=False).final)) ** 2

    return overlap, np.ones(1)


def circuit():
    n, gates = 24, circuits.gates

    def probability(angles):
        layers = [
            [gates.ry(angles[i], range(n)), *(gates.cz(j, j + 1) for j in range(n - 1))]
            for i in range(4)
        ]
        return abs(circuits.simulate(circuits.Circuit(n, layers)).state[0]) ** 2

    return probability, np.ones(4)


def matrix_product_state():
    sites = 100

    def magnetisation(x):
        up, seen = mps.product_state([[1, 0]] * sites), {"z": mps.Local(qd.sigmaz())}
        found = mps.evolve(_ising(sites, x[0])[0], up, [0, 1], max_bond=16, observables=seen)
        return found.expect["z"][-1, 0]

    return magnetisation, np.ones(1)
