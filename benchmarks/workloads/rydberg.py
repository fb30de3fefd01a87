"""An adiabatic sweep of 13 Rydberg atoms in a line, in rad/µs and µs."""

import itertools
from functools import partial

import numpy as np
from scipy import sparse

from .base import Workload, integrate, qutip_options

MHZ = 2 * np.pi
ATOMS, DURATION, INTERACTION = 13, 3.0, 24 * MHZ
# Ω rises over the first half microsecond and falls over the last. In between, Δ is swept.
CORNERS = np.array([0, 0.5, 2.5, DURATION])
RABI, DETUNING = MHZ * np.array([0, 2, 2, 0]), MHZ * np.array([-10, -10, 10, 10])
FLIP, EXCITED = np.array([[0, 1.0], [1, 0]]), np.diag([0, 1.0])


def parts(placed):
    """The interactions, and the operators that Ω and Δ multiply."""
    x, n = ([placed(a, atom) for atom in range(ATOMS)] for a in (FLIP, EXCITED))
    pairs = itertools.combinations(range(ATOMS), 2)
    return sum(INTERACTION / (j - i) ** 6 * (n[i] @ n[j]) for i, j in pairs), sum(x) / 2, -sum(n)


def matrices():
    def placed(a, atom):
        before, after = sparse.identity(2**atom), sparse.identity(2 ** (ATOMS - 1 - atom))
        return sparse.kron(sparse.kron(before, sparse.csr_matrix(a), "csr"), after, "csr")

    return parts(placed)


class Rydberg(Workload):
    target, allowed_error = 8.0, 1e-4
    initial = np.eye(1, 2**ATOMS)[0]

    def contenders(self):
        peers = {f"QuTiP {name}": partial(self.qutip, name) for name in ("adams", "vern7")}
        return {"quantumdyn": self.ours, **peers}

    def reference(self):
        static, driven, detuned = matrices()

        def derivative(t, y):
            rabi, detuning = (np.interp(t, CORNERS, values) for values in (RABI, DETUNING))
            return -1j * (static @ y + rabi * (driven @ y) + detuning * (detuned @ y))

        return integrate(derivative, self.initial, DURATION)

    def ours(self, tol):
        import quantumdyn as qd

        static, driven, detuned = parts(lambda a, atom: qd.embed(a, atom, [2] * ATOMS))
        rabi, detuning = (qd.signals.Linear(CORNERS, values) for values in (RABI, DETUNING))
        H = static + rabi * driven + detuning * detuned
        return lambda: qd.sesolve(H, self.initial, [0, DURATION], tol=tol, save_states=False).final

    def qutip(self, name, tol):
        import qutip

        static, driven, detuned = map(qutip.Qobj, matrices())
        rabi, detuning = (
            qutip.coefficient(values, tlist=CORNERS, order=1) for values in (RABI, DETUNING)
        )
        H = qutip.QobjEvo([static, [driven, rabi], [detuned, detuning]])
        run = partial(qutip.sesolve, H, qutip.Qobj(self.initial), CORNERS)
        return lambda: run(options=qutip_options(name, tol)).final_state.full().ravel()
