"""What a value with its gradient costs, in solves and in states."""

from functools import partial

import jax
import numpy as np

import quantumdyn as qd

from .measure import in_new_process, median_seconds, peak_megabytes, restart_the_peak, verdict
from .workloads.closed import FIELD, Chain
from .workloads.gradient import our_loss, random_pulse
from .workloads.lindblad import KerrGradient

TOL, MOST_STATES, SITES_FOR_MEMORY = 1e-7, 12, 20


def _chain(sites):
    """The final ⟨Z⟩ of one spin of `chain`, by the coupling and the field."""
    z, x = ([qd.embed(a, i, [2] * sites) for i in range(sites)] for a in (qd.sigmaz(), qd.sigmax()))
    bonds, flips = sum(z[i] @ z[i + 1] for i in range(sites - 1)), sum(x)
    options = {"observables": {"z": z[0]}, "tol": TOL, "save_states": False}

    def magnetisation(point, start):
        H = -point[0] * bonds - point[1] * flips
        return qd.sesolve(H, start, [0, Chain.duration], **options).expect["z"][-1]

    return magnetisation, np.array([1.0, FIELD]), jax.device_put(np.eye(1, 2**sites)[0] + 0j)


# Each gives a loss and its arguments, and has a most number of solves.
_PROBLEMS = {
    "gradient": (lambda: (our_loss(TOL), random_pulse()), 4),
    "kerr-gradient": (lambda: (KerrGradient().our_loss(TOL), KerrGradient.point), 4),
    "chain": (partial(_chain, Chain.sites), 5),
}


def _solves(name):
    build, most = _PROBLEMS[name]
    loss, *arguments = build()
    runs = [partial(jax.jit(f), *arguments) for f in (loss, jax.value_and_grad(loss))]
    jax.block_until_ready([run() for run in runs])
    solve, gradient = map(median_seconds, runs)
    row = {"problem": name, "solve s": solve, "gradient s": gradient, "solves": gradient / solve}
    return row | verdict(most, gradient <= most * solve)


def _states():
    """On a longer chain, whose states dwarf all else. The initial state counts too."""
    loss, point, start = _chain(SITES_FOR_MEMORY)
    compiled = jax.jit(jax.value_and_grad(loss)).lower(point, start).compile()
    restart_the_peak()
    baseline = peak_megabytes()
    jax.block_until_ready(compiled(point, start))
    states = 1 + (peak_megabytes() - baseline) / (start.nbytes / 1e6)
    row = {"problem": f"chain of {SITES_FOR_MEMORY}", "states": states}
    return row | verdict(MOST_STATES, states <= MOST_STATES)


def adjoints():
    return [*(in_new_process(_solves, name) for name in _PROBLEMS), in_new_process(_states)]
