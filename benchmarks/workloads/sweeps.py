"""A Gaussian pulse swept over detuning and amplitude."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .base import Workload, dynamiqs_method, integrate, lowering, qutip_options

DURATION, CENTER, SIGMA = 10.0, 5.0, 1.5


def envelope(t, xp=np):
    return xp.exp(-((t - CENTER) ** 2) / (2 * SIGMA**2))


class Sweep(Workload):
    """H = static + detuning · detuned + amplitude · envelope(t) · driven, from level 0."""

    def __init__(self, static, detuned, driven, side):
        self.static, self.detuned, self.driven = static, detuned, driven
        self.axes = {"detuning": np.linspace(-3, 3, side), "amplitude": np.linspace(0, 4, side)}
        self.points = [x.ravel() for x in np.meshgrid(*self.axes.values(), indexing="ij")]
        self.initial = np.eye(len(static))[0]

    def contenders(self):
        return {
            "quantumdyn jit(vmap)": self.batched,
            "quantumdyn qd.sweep": self.swept,
            "dynamiqs Dopri8": partial(self.dynamiqs, "Dopri8"),
            "dynamiqs Tsit5": partial(self.dynamiqs, "Tsit5"),
            "QuTiP vern9": partial(self.qutip, "vern9"),
        }

    def share(self, contender):
        return len(self.points[0]) // 16 - 1 if contender.startswith("QuTiP") else 1

    def reference(self):
        detuning, amplitude = (x[:, None] for x in self.points)

        def derivative(t, y):
            drive = amplitude * envelope(t) * (y @ self.driven.T)
            return -1j * (y @ self.static.T + detuning * (y @ self.detuned.T) + drive)

        return integrate(derivative, np.tile(self.initial, (len(detuning), 1)), DURATION)

    def point(self, tol):
        import quantumdyn as qd

        static, detuned, driven = map(qd.asoperator, (self.static, self.detuned, self.driven))

        def final(detuning, amplitude):
            H = static + detuning * detuned + qd.signals.Gaussian(amplitude, CENTER, SIGMA) * driven
            return qd.sesolve(H, self.initial, [0, DURATION], tol=tol, save_states=False).final

        return final

    def batched(self, tol):
        return partial(jax.jit(jax.vmap(self.point(tol))), *self.points)

    def swept(self, tol):
        import quantumdyn as qd

        final = self.point(tol)
        return lambda: qd.sweep(final, self.axes).values.reshape(-1, len(self.initial))

    def dynamiqs(self, name, tol):
        import dynamiqs as dq

        detuned, driven = (dq.asqarray(m + 0j, layout=dq.dia) for m in (self.detuned, self.driven))
        static = dq.asqarray(self.static + 0j, layout=dq.dia) if self.static.any() else 0 * detuned
        options = {"method": dynamiqs_method(name, tol), "progress_meter": False}

        def final(detuning, amplitude):
            drive = dq.modulated(lambda t: amplitude * envelope(t, jnp), driven)
            H, times = static + detuning * detuned + drive, jnp.array([0, DURATION])
            result = dq.sesolve(H, dq.basis(len(self.initial), 0), times, **options)
            return result.final_state.to_jax()[:, 0]

        return partial(jax.jit(jax.vmap(final)), *self.points)

    def qutip(self, name, tol):
        import qutip

        static, detuned, driven = map(qutip.Qobj, (self.static, self.detuned, self.driven))
        initial, stride = qutip.Qobj(self.initial), self.share("QuTiP")

        def final(detuning, amplitude):
            H = [static + detuning * detuned, [amplitude * driven, lambda t: envelope(t)]]
            result = qutip.sesolve(H, initial, [0, DURATION], options=qutip_options(name, tol))
            return result.final_state.full()[:, 0]

        return lambda: np.array(list(map(final, *(x[::stride] for x in self.points))))


class Qubit(Sweep):
    target = 40.0

    def __init__(self, side=64):
        x, z = np.array([[0, 1.0], [1, 0]]), np.diag([1.0, -1])
        super().__init__(np.zeros((2, 2)), z / 2, x / 2, side)


class Ladder(Sweep):
    """An oscillator of anharmonicity -0.3."""

    def __init__(self, levels):
        a, n = lowering(levels), np.diag(np.arange(float(levels)))
        super().__init__(-0.15 * (n @ n - n), n, (a + a.T) / 2, side=32 if levels < 9 else 16)
        self.target = 15.0 if levels < 9 else 25.0

    def contenders(self):
        return {
            name: run
            for name, run in super().contenders().items()
            if "quantumdyn" in name or "Dopri8" in name
        }
