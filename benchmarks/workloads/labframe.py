"""The propagator of two coupled transmons under a 5 GHz drive, in rad/ns and ns."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .base import Workload, dynamiqs_method, integrate, lowering, qutip_options

GHZ = 2 * np.pi
DURATION, AMPLITUDE, CENTER, SIGMA, CARRIER = 100.0, 0.05 * GHZ, 50.0, 15.0, 5.0 * GHZ

A, B = np.kron(lowering(3), np.eye(3)), np.kron(np.eye(3), lowering(3))
DRIVEN = A + A.T
STATIC = GHZ * (
    sum(f * m.T @ m - 0.15 * m.T @ m.T @ m @ m for f, m in ((5.1, A), (5.0, B)))
    + 0.004 * DRIVEN @ (B + B.T)
)


def drive(t, xp=np):
    return AMPLITUDE * xp.exp(-((t - CENTER) ** 2) / (2 * SIGMA**2)) * xp.cos(CARRIER * t)


class LabFrame(Workload):
    target = 50.0

    def contenders(self):
        return {
            "quantumdyn": self.ours,
            "dynamiqs Dopri8": self.dynamiqs,
            "QuTiP vern9": self.qutip,
        }

    def reference(self):
        # In the frame of the diagonal, where the integrator's own error is far smaller.
        energies = np.diag(STATIC)
        coupling, gaps = STATIC - np.diag(energies), energies[:, None] - energies

        def derivative(t, u):
            return -1j * ((coupling + drive(t) * DRIVEN) * np.exp(1j * gaps * t)) @ u

        rotating = integrate(derivative, np.eye(9), DURATION)
        return np.exp(-1j * energies * DURATION)[:, None] * rotating

    def error(self, values, reference):
        return super().error(values.T, reference.T)

    def ours(self, tol):
        import quantumdyn as qd

        pulse = qd.signals.Gaussian(AMPLITUDE, CENTER, SIGMA) * qd.signals.Cosine(1.0, CARRIER)
        H = STATIC + pulse * DRIVEN
        return lambda: qd.propagator(H, [0, DURATION], tol=tol, save_states=False).final

    def dynamiqs(self, tol):
        import dynamiqs as dq

        static, driven = (dq.asqarray(m + 0j, layout=dq.dia) for m in (STATIC, DRIVEN))
        H = static + dq.modulated(lambda t: drive(t, jnp), driven)
        options = {"method": dynamiqs_method("Dopri8", tol), "progress_meter": False}

        def final(times):
            return dq.sepropagator(H, times, **options).final_propagator.to_jax()

        return partial(jax.jit(final), jnp.array([0, DURATION]))

    def qutip(self, tol):
        import qutip

        H = qutip.QobjEvo([qutip.Qobj(STATIC), [qutip.Qobj(DRIVEN), lambda t: drive(t)]])
        return lambda: qutip.propagator(H, DURATION, options=qutip_options("vern9", tol)).full()
