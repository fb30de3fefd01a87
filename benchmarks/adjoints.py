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


def _packet(points, absorbed=False, by_the_trap=False):
    """The final ⟨x⟩ in an anharmonic trap, by the height and the frequency of a pulsed force."""
    line = qd.grid.Grid(x=(-12, 12, points))
    x = qd.grid.potential(line, lambda x: x)
    options = {"observables": {"x": x}, "tol": TOL, "save_states": False}

    def position(point, start):
        stiffness = point[1] if by_the_trap else 1
        trap = qd.grid.hamiltonian(line, lambda x: stiffness * x**2 / 2 + 0.01 * x**4)
        if absorbed:
            trap += qd.grid.absorber(line, 4, 5.0)
        force = qd.signals.Gaussian(point[0], 5, 2) * qd.signals.Cosine(1, point[1])
        return qd.sesolve(trap + force * x, start, [0, 10], **options).expect["x"][-1]

    return position, np.array([0.3, 1.0]), jax.device_put(qd.grid.gaussian(line, 1.0, 0.7))


# Each gives a loss and its arguments, and has a most number of solves.
_PROBLEMS = {
    "gradient": (lambda: (our_loss(TOL), random_pulse()), 4),
    "kerr-gradient": (lambda: (KerrGradient().our_loss(TOL), KerrGradient.point), 4),
    "chain": (partial(_chain, Chain.sites), 5),
} | {f"packet of {n}": (partial(_packet, n), 5) for n in (256, 1024, 4096)}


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


def _states_of_a_packet(points=4096):
    """Those in XLA's buffers, since they are too small to show in the memory of the process."""
    loss, point, start = _packet(points)
    buffers = jax.jit(jax.value_and_grad(loss)).lower(point, start).compile().memory_analysis()
    states = 1 + buffers.temp_size_in_bytes / start.nbytes
    row = {"problem": f"packet of {points}", "states": states}
    return row | verdict(MOST_STATES, states <= MOST_STATES)


def _harder_packet(name, options, points=4096):
    """The costs of a gradient that has no target."""
    loss, *arguments = _packet(points, **options)
    programs = [jax.jit(f).lower(*arguments).compile() for f in (loss, jax.value_and_grad(loss))]
    solve, gradient = (median_seconds(partial(program, *arguments)) for program in programs)
    states = 1 + programs[1].memory_analysis().temp_size_in_bytes / arguments[1].nbytes
    row = {"problem": f"packet of {points}, {name}", "solve s": solve, "gradient s": gradient}
    return row | {"solves": gradient / solve, "states": states}


def adjoints():
    times = [in_new_process(_solves, name) for name in _PROBLEMS]
    states = [in_new_process(_states), in_new_process(_states_of_a_packet)]
    harder = {"with an absorber": {"absorbed": True}, "by its potential": {"by_the_trap": True}}
    return [*times, *states, *(in_new_process(_harder_packet, *case) for case in harder.items())]
