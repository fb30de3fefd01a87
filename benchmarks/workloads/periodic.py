"""A weakly damped transmon under a resonant tone, for ten thousand periods in the lab's frame."""

from functools import partial

import numpy as np
from scipy.integrate import solve_ivp

from .base import Workload, lowering, qutip_options
from .lindblad import lindbladian

LEVELS, AMPLITUDE, PERIOD = 9, 0.02, 2 * np.pi
# They fall on 99 different phases of the drive.
TIMES = np.linspace(0, 1e4 * PERIOD, 100)

A = lowering(LEVELS)
STATIC, DRIVEN, JUMP = A.T @ A - 0.02 * A.T @ A.T @ A @ A, A + A.T, 0.01 * A


class Periodic(Workload):
    """From the vacuum. The error is that of the state, at the worst of the times."""

    target = 100.0
    allowed_error = 1e-6

    def contenders(self):
        peers = {f"QuTiP {name}": partial(self.qutip, name) for name in ("vern7", "vern9")}
        return {"quantumdyn": self.ours, **peers}

    def reference(self):
        # SciPy's maps over one period, applied period after period.
        steady, driven = lindbladian(STATIC, [JUMP]), lindbladian(DRIVEN, [0 * JUMP])
        whole, rest = np.divmod(TIMES, PERIOD)
        saves, size = np.unique([*rest, PERIOD]), LEVELS**2

        def derivative(t, y):
            y = y.reshape(size, size)
            return (steady @ y + AMPLITUDE * np.cos(t) * (driven @ y)).ravel()

        options = {"method": "DOP853", "rtol": 3e-14, "atol": 1e-15, "t_eval": saves}
        solution = solve_ivp(derivative, (0, PERIOD), np.eye(size).ravel() + 0j, **options)
        maps = solution.y.T.reshape(-1, size, size)
        state, states = np.eye(size)[0], []
        for periods, within in zip(np.diff(whole, prepend=0), rest, strict=True):
            for _ in range(int(periods)):
                state = maps[-1] @ state
            states.append(maps[np.searchsorted(saves, within)] @ state)
        return np.array(states)

    def ours(self, tol):
        import quantumdyn as qd

        H, jumps = STATIC + qd.signals.Cosine(AMPLITUDE, 1.0) * DRIVEN, [qd.asoperator(JUMP)]
        run = partial(qd.mesolve, H, np.eye(LEVELS)[0], TIMES, jumps, tol=tol)
        return lambda: np.asarray(run().states).reshape(len(TIMES), -1)

    def qutip(self, name, tol):
        import qutip

        static, driven, jump = (qutip.Qobj(m).to("csr") for m in (STATIC, DRIVEN, JUMP))
        H = qutip.QobjEvo([static, [AMPLITUDE * driven, lambda t: np.cos(t)]])
        run = partial(qutip.mesolve, H, qutip.basis(LEVELS, 0), TIMES, [jump])
        return lambda: [x.full().ravel() for x in run(options=qutip_options(name, tol)).states]
