"""Large closed systems: a quench of an Ising chain, and a packet in the Hénon–Heiles potential."""

import math
from functools import partial

import numpy as np
from scipy import fft, sparse
from scipy.sparse.linalg import expm_multiply

from .base import Workload, integrate, qutip_options

FIELD, COUPLING = 0.9, math.sqrt(0.0125)


def ising(sites):
    import quantumdyn as qd

    dims = [2] * sites
    z, x = ([qd.embed(a, i, dims) for i in range(sites)] for a in (qd.sigmaz(), qd.sigmax()))
    return -sum(z[i] @ z[i + 1] for i in range(sites - 1)) - FIELD * sum(x)


class Chain(Workload):
    target, sites, duration = 15.0, 16, 5.0

    def contenders(self):
        return {
            "quantumdyn": self.ours,
            "SciPy expm_multiply": self.scipy,
            "QuSpin expm_multiply_parallel": self.quspin_exponential,
            "QuSpin evolve": self.quspin_evolve,
            "QuTiP vern9": self.qutip,
        }

    @property
    def initial(self):
        return np.eye(1, 2**self.sites, dtype=complex)[0]

    def matrix(self):
        def placed(a, site):
            after = 2**self.sites // (2**site * len(a))
            return sparse.kron(sparse.kron(sparse.identity(2**site), a), sparse.identity(after))

        bonds = sum(placed(np.diag([1.0, -1, -1, 1]), i) for i in range(self.sites - 1))
        flips = sum(placed(np.array([[0, 1.0], [1, 0]]), i) for i in range(self.sites))
        matrix = sparse.csr_matrix(-bonds - FIELD * flips)
        matrix.eliminate_zeros()
        return matrix

    def reference(self):
        generator = -1j * self.matrix()
        return integrate(lambda t, y: generator @ y, self.initial, self.duration)

    def ours(self, tol):
        import quantumdyn as qd

        run = partial(qd.sesolve, ising(self.sites), self.initial, [0, self.duration], tol=tol)
        return lambda: run(save_states=False).final

    def scipy(self, tol):
        return partial(expm_multiply, -1j * self.duration * self.matrix(), self.initial)

    def _quspin(self):
        from quspin.operators import hamiltonian

        bonds = [[-1.0, i, i + 1] for i in range(self.sites - 1)]
        terms = [["zz", bonds], ["x", [[-FIELD, i] for i in range(self.sites)]]]
        unchecked = {"check_herm": False, "check_symm": False, "check_pcon": False}
        return hamiltonian(terms, [], N=self.sites, dtype=np.float64, **unchecked)

    def quspin_exponential(self, tol):
        from quspin.tools.evolution import expm_multiply_parallel

        propagator = expm_multiply_parallel(self._quspin().tocsr(), a=-1j * self.duration)
        return partial(propagator.dot, self.initial)

    def quspin_evolve(self, tol):
        return partial(self._quspin().evolve, self.initial, 0, self.duration, rtol=tol, atol=tol)

    def qutip(self, tol):
        import qutip

        H, psi = qutip.Qobj(self.matrix()).to("dia"), qutip.Qobj(self.initial)
        run = partial(
            qutip.sesolve, H, psi, [0, self.duration], options=qutip_options("vern9", tol)
        )
        return lambda: run().final_state.full().ravel()


def henon_heiles(x, y):
    return (x**2 + y**2) / 2 + COUPLING * x * (y**2 - x**2 / 3)


class Packet(Workload):
    target, axis, duration = 10.0, (-10.0, 10.0, 128), 10.0

    def contenders(self):
        return {
            "quantumdyn": self.ours,
            "SciPy Strang": self.strang,
            "wavepacket Chebychev": self.wavepacket,
        }

    def arrays(self):
        """The kinetic energy, the potential and the packet."""
        lo, hi, n = self.axis
        x, k = np.linspace(lo, hi, n, endpoint=False), 2 * np.pi * fft.fftfreq(n, (hi - lo) / n)
        psi = np.exp(-((x[:, None] - 2) ** 2 + x**2) / 2) + 0j
        return (k[:, None] ** 2 + k**2) / 2, henon_heiles(x[:, None], x), psi / np.linalg.norm(psi)

    def reference(self):
        T, V, psi = self.arrays()
        slope = lambda t, y: -1j * (fft.ifft2(T * fft.fft2(y)) + V * y)  # noqa: E731
        return integrate(slope, psi, self.duration).ravel()

    def ours(self, tol):
        import quantumdyn as qd

        H = qd.grid.hamiltonian(qd.grid.Grid(x=self.axis, y=self.axis), henon_heiles)
        run = partial(qd.sesolve, H, self.arrays()[2].ravel(), [0, self.duration], tol=tol)
        return lambda: run(save_states=False).final

    def strang(self, tol):
        T, V, initial = self.arrays()
        steps = math.ceil(self.duration / math.sqrt(tol))
        drift, half = (np.exp(-1j * self.duration / steps * energy) for energy in (T, V / 2))

        def run():
            psi, kick = initial / half, half**2
            for _ in range(steps):
                psi *= kick
                psi = fft.fft2(psi, overwrite_x=True)
                psi *= drift
                psi = fft.ifft2(psi, overwrite_x=True)
            return (half * psi).ravel()

        return run

    def wavepacket(self, tol):
        import wavepacket as wp

        T, V, psi = self.arrays()
        grid = wp.grid.Grid([wp.grid.PlaneWaveDof(*self.axis) for _ in range(2)])
        kinetic = [wp.operator.CartesianKineticEnergy(grid, axis, 1.0) for axis in range(2)]
        along = partial(wp.operator.Potential1D, grid)
        H = kinetic[0] + kinetic[1] + along(0, lambda x: henon_heiles(x, 0))
        H = H + along(0, lambda x: 0.5 + COUPLING * x) * along(1, np.square)
        steps, equation = 10, wp.expression.SchroedingerEquation(H)
        bounds = (V.min(), V.max() + T.max())
        solver = wp.solver.ChebychevSolver(equation, self.duration / steps, bounds)

        def run():
            state = wp.grid.State(grid, psi)
            for _ in range(steps):
                state = solver.step(state, 0.0)
            return state.data.ravel()

        return run
