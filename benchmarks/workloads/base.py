"""What a workload provides."""

import numpy as np
from scipy.integrate import solve_ivp


class Workload:
    """A problem, a reference from SciPy alone, and contenders.

    A contender maps a tolerance to a function of no arguments that solves the problem.
    """

    target = 1.0
    allowed_error = 1e-7

    def contenders(self):
        raise NotImplementedError

    def reference(self):
        raise NotImplementedError

    def share(self, contender):
        """The stride through the points, for a contender too slow to run them all."""
        return 1

    def error(self, values, reference):
        """The largest 2-norm over the last axis."""
        return float(np.linalg.norm(values - reference, axis=-1).max())


def integrate(derivative, initial, duration):
    def flat(t, y):
        return derivative(t, y.reshape(initial.shape)).ravel()

    options = {"method": "DOP853", "rtol": 3e-14, "atol": 1e-14, "t_eval": [duration]}
    solution = solve_ivp(flat, (0, duration), initial.ravel().astype(complex), **options)
    return solution.y[:, -1].reshape(initial.shape)


def lowering(levels):
    return np.diag(np.sqrt(np.arange(1.0, levels)), 1)


def dynamiqs_method(name, tol):
    import dynamiqs as dq

    return getattr(dq.method, name)(rtol=tol, atol=tol, max_steps=10**7)


def qutip_options(name, tol):
    return {"method": name, "rtol": tol, "atol": tol, "nsteps": 10**8}
