"""The mean X-gate infidelity of a piecewise-constant transmon pulse, and its gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import expm, expm_frechet

from .base import Workload, lowering

DURATION, SLICES = 20.0, 100
DETUNINGS = 2 * np.pi * np.linspace(-0.005, 0.005, 64)
A, NUMBER = lowering(3), np.diag([0.0, 1, 2])
STATIC = -np.pi * 0.25 * (NUMBER @ NUMBER - NUMBER)
QUADRATURES = ((A + A.T) / 2, 1j * (A.T - A) / 2)


def random_pulse(slices=SLICES):
    return np.random.default_rng(0).normal(0.15, 0.05, (2, slices))


def infidelity(columns):
    return 1 - abs(columns[0, 1] + columns[1, 0]) ** 2 / 4


def ensemble_loss(columns):
    """The mean infidelity, from a function that evolves the two qubit levels."""
    return lambda pulse: jax.vmap(lambda d: infidelity(columns(pulse, d)))(DETUNINGS).mean()


def our_loss(tol):
    import quantumdyn as qd

    def columns(pulse, detuning):
        edges = np.linspace(0, DURATION, pulse.shape[1] + 1)
        H = STATIC + detuning * qd.number(3)
        for values, quadrature in zip(pulse, QUADRATURES, strict=True):
            H += qd.signals.Piecewise(edges, values) * quadrature
        return qd.sesolve(H, np.eye(3, 2), [0, DURATION], tol=tol, save_states=False).final

    return ensemble_loss(columns)


def _gradient(loss):
    run = partial(jax.jit(jax.value_and_grad(loss)), random_pulse())
    return lambda: run()[1]


class Gradient(Workload):
    target = 100.0

    def contenders(self):
        return {
            "quantumdyn": lambda tol: _gradient(our_loss(tol)),
            "dynamiqs Expm": self.dynamiqs,
        }

    def error(self, values, reference):
        return float(np.linalg.norm(values - reference) / np.linalg.norm(reference))

    def reference(self):
        pulse, step = random_pulse(), -1j * DURATION / SLICES
        flip, gradient = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 0]]), np.zeros((2, SLICES))
        for detuning in DETUNINGS:
            drives = np.einsum("qs,qij->sij", pulse, QUADRATURES)
            exponents = step * (STATIC + detuning * NUMBER + drives)
            before = [np.eye(3)]
            for exponent in exponents:
                before.append(expm(exponent) @ before[-1])
            overlap = np.trace(flip @ before[-1])
            for q, s in np.ndindex(gradient.shape):
                change = expm_frechet(exponents[s], step * QUADRATURES[q], compute_expm=False)
                after = before[-1] @ before[s + 1].conj().T
                slope = np.trace(flip @ after @ change @ before[s])
                gradient[q, s] -= (overlap.conjugate() * slope).real / 2
        return gradient / len(DETUNINGS)

    def dynamiqs(self, tol):
        import dynamiqs as dq

        method = dq.method.Expm()
        edges = jnp.linspace(0, DURATION, SLICES + 1)

        def columns(pulse, detuning):
            H = dq.constant(STATIC + detuning * NUMBER + 0j)
            for values, quadrature in zip(pulse, QUADRATURES, strict=True):
                H += dq.pwc(edges, values, quadrature + 0j)
            result = dq.sepropagator(H, edges[::SLICES], method=method, progress_meter=False)
            return result.final_propagator.to_jax()

        return _gradient(ensemble_loss(columns))
