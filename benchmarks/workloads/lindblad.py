"""Master equations: a driven Kerr resonator, a spin chain, and a sweep of damped qubits."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from .base import Workload, dynamiqs_method, integrate, lowering, qutip_options
from .sweeps import CENTER, DURATION, SIGMA, envelope


def lindbladian(H, jumps):
    """For row-stacked density matrices."""
    eye = sparse.identity(len(H))
    G = sparse.csr_matrix(-1j * H - sum(L.conj().T @ L for L in jumps) / 2)
    recycled = sum(sparse.kron(L, L.conj(), "csr") for L in map(sparse.csr_matrix, jumps))
    return (sparse.kron(G, eye) + sparse.kron(eye, G.conj()) + recycled).tocsr()


class Constant(Workload):
    """From level 0, with one observable at each time. The error is that of the final state."""

    def __init__(self, H, jumps, observable, times):
        self.H, self.jumps, self.observable, self.times = H, jumps, observable, times
        self.initial = np.eye(len(H))[0]

    def contenders(self):
        return {
            "quantumdyn": self.ours,
            **{f"dynamiqs {name}": partial(self.dynamiqs, name) for name in ("Tsit5", "Dopri8")},
            **{f"QuTiP {name}": partial(self.qutip, name, False) for name in ("tsit5", "vern7")},
            "QuTiP vern7 matrix_form": partial(self.qutip, "vern7", True),
        }

    def reference(self):
        matrix, rho = lindbladian(self.H, self.jumps), np.outer(self.initial, self.initial)
        return integrate(lambda t, y: matrix @ y, rho.ravel(), self.times[-1])

    def ours(self, tol):
        import quantumdyn as qd

        H, seen, *jumps = map(qd.asoperator, (self.H, self.observable, *self.jumps))
        options = {"observables": {"seen": seen}, "tol": tol, "save_states": False}
        return lambda: qd.mesolve(H, self.initial, self.times, jumps, **options).final.ravel()

    def dynamiqs(self, name, tol):
        import dynamiqs as dq

        matrices = (self.H, self.observable, *self.jumps)
        H, seen, *jumps = (dq.asqarray(m + 0j, layout=dq.dia) for m in matrices)
        rho, times = dq.fock_dm(len(self.H), 0), jnp.asarray(self.times)
        options = {"exp_ops": [seen], "save_states": False, "progress_meter": False}
        run = partial(dq.mesolve, H, jumps, rho, times, method=dynamiqs_method(name, tol))
        return lambda: run(**options).final_state.to_jax().ravel()

    def qutip(self, name, matrix_form, tol):
        import qutip

        H, seen, *jumps = (qutip.Qobj(m).to("csr") for m in (self.H, self.observable, *self.jumps))
        options = qutip_options(name, tol) | {"store_final_state": True, "matrix_form": matrix_form}
        run = partial(qutip.mesolve, H, qutip.Qobj(self.initial), self.times, jumps, e_ops=[seen])
        return lambda: run(options=options).final_state.full().ravel()


class Kerr(Constant):
    target = 10.0

    def __init__(self, levels=50):
        a = lowering(levels)
        self.static, self.drive = 0.1 * a.T @ a + 0.025 * a.T @ a.T @ a @ a, a + a.T
        jumps = [np.sqrt(1.2) * a, np.sqrt(0.2) * a.T]
        super().__init__(self.static + 2 * self.drive, jumps, a.T @ a, np.linspace(0, 10, 100))


class Spins(Constant):
    target = 20.0

    def __init__(self, sites=7):
        def at(matrix, site):
            return reduce(np.kron, [matrix if i == site else np.eye(2) for i in range(sites)])

        z, x, down = (
            [at(np.array(matrix), site) for site in range(sites)]
            for matrix in ([[1.0, 0], [0, -1]], [[0, 1.0], [1, 0]], [[0, 0], [1.0, 0]])
        )
        H = 50 * sum(z) + 25 * sum(map(np.matmul, x[:-1], x[1:]))
        super().__init__(H, down, z[0], np.linspace(0, 1, 11))


class KerrGradient(Workload):
    """`kerr` with the drive 2 + Gaussian: the final ⟨n⟩ by the Gaussian's three parameters."""

    target = 15.0
    point = np.array([1.0, 8.0, 1.5])

    def __init__(self):
        self.kerr = Kerr()

    def contenders(self):
        peers = {f"dynamiqs {name}": partial(self.dynamiqs, name) for name in ("Tsit5", "Dopri8")}
        return {"quantumdyn": self.ours, **peers}

    def error(self, values, reference):
        return float(np.linalg.norm(values - reference) / np.linalg.norm(reference))

    def reference(self):
        kerr, (height, center, sigma) = self.kerr, self.point
        steady, driven = lindbladian(kerr.H, kerr.jumps), lindbladian(kerr.drive, [0 * kerr.H])

        def derivative(t, y):
            x = (t - center) / sigma
            pulse, pushed = height * np.exp(-(x**2) / 2), driven @ y
            slopes = pulse * np.array([0, 1 / height, x / sigma, x**2 / sigma])
            return steady @ y + pulse * pushed + np.outer(pushed[:, 0], slopes)

        initial = np.zeros((len(kerr.H) ** 2, 4))
        initial[0, 0] = 1
        return (kerr.observable.ravel() @ integrate(derivative, initial, 10)).real[1:]

    def _gradient(self, loss):
        run = partial(jax.jit(jax.value_and_grad(loss)), self.point)
        return lambda: run()[1]

    def ours(self, tol):
        return self._gradient(self.our_loss(tol))

    def our_loss(self, tol):
        import quantumdyn as qd

        kerr = self.kerr

        def photons(point):
            H = kerr.H + qd.signals.Gaussian(*point) * kerr.drive
            rho = qd.mesolve(H, kerr.initial, [0, 10], kerr.jumps, tol=tol, save_states=False).final
            return qd.expect(kerr.observable, rho)

        return photons

    def dynamiqs(self, name, tol):
        import dynamiqs as dq

        kerr, options = self.kerr, {"method": dynamiqs_method(name, tol), "progress_meter": False}
        matrices = (kerr.H, kerr.drive, kerr.observable, *kerr.jumps)
        steady, drive, seen, *jumps = (dq.asqarray(m + 0j, layout=dq.dia) for m in matrices)

        def photons(point):
            height, center, sigma = point
            pulse = dq.modulated(
                lambda t: height * jnp.exp(-(((t - center) / sigma) ** 2) / 2), drive
            )
            rho, times = dq.fock_dm(len(kerr.H), 0), jnp.array([0, 10.0])
            result = dq.mesolve(steady + pulse, jumps, rho, times, **options)
            return dq.expect(seen, result.final_state).real

        return self._gradient(photons)


class DampedQubits(Workload):
    """`sweep` on 100 × 100 points, with decay at the rate 0.1 and dephasing at 0.05."""

    target = 40.0
    x, z = np.array([[0, 1.0], [1, 0]]), np.diag([1.0, -1])
    jumps = (np.sqrt(0.1) * lowering(2), np.sqrt(0.025) * z)

    def __init__(self):
        self.axes = {"detuning": np.linspace(-3, 3, 100), "amplitude": np.linspace(0, 4, 100)}
        self.points = [x.ravel() for x in np.meshgrid(*self.axes.values(), indexing="ij")]

    def contenders(self):
        peers = {f"dynamiqs {name}": partial(self.dynamiqs, name) for name in ("Tsit5", "Dopri8")}
        return {"quantumdyn qd.sweep": self.swept, "quantumdyn jit(vmap)": self.ours, **peers}

    def reference(self):
        (detuning, amplitude), none = self.points, [0 * self.z]
        damping = lindbladian(none[0], self.jumps)
        detuned, driven = (lindbladian(m / 2, none) for m in (self.z, self.x))

        def derivative(t, y):
            return damping @ y + detuning * (detuned @ y) + amplitude * envelope(t) * (driven @ y)

        return integrate(derivative, np.outer([1, 0, 0, 0], np.ones(len(detuning))), DURATION).T

    def point(self, tol):
        import quantumdyn as qd

        jumps = [qd.asoperator(L) for L in self.jumps]

        def final(detuning, amplitude):
            H = detuning * qd.sigmaz() / 2
            H += qd.signals.Gaussian(amplitude, CENTER, SIGMA) * qd.sigmax() / 2
            options = {"tol": tol, "save_states": False}
            return qd.mesolve(H, [1, 0], [0, DURATION], jumps, **options).final.ravel()

        return final

    def ours(self, tol):
        return partial(jax.jit(jax.vmap(self.point(tol))), *self.points)

    def swept(self, tol):
        import quantumdyn as qd

        final = self.point(tol)
        return lambda: qd.sweep(final, self.axes).values.reshape(-1, 4)

    def dynamiqs(self, name, tol):
        import dynamiqs as dq

        x, z, *jumps = (dq.asqarray(m + 0j, layout=dq.dia) for m in (self.x, self.z, *self.jumps))
        options = {"method": dynamiqs_method(name, tol), "progress_meter": False}

        def final(detuning, amplitude):
            H = detuning * z / 2 + dq.modulated(lambda t: amplitude * envelope(t, jnp), x / 2)
            result = dq.mesolve(H, jumps, dq.fock_dm(2, 0), jnp.array([0, DURATION]), **options)
            return result.final_state.to_jax().ravel()

        return partial(jax.jit(jax.vmap(final)), *self.points)
