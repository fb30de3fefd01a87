"""Large closed systems: memory, the growth of an action's time, many saves, and a split step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.linalg import expm

import quantumdyn as qd
from quantumdyn.linalg.bessel import orders_needed
from quantumdyn.operators.structure import centred
from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, median_seconds, peak_megabytes, verdict
from .workloads.closed import FIELD, Packet, henon_heiles, ising

SITES, MOST_VECTORS, MOST_TRANSFORMS = 24, 8, 1.3


def free_fermions(sites, t):
    """⟨σz⟩ of the first spin, from all up. It is one Majorana mode, which hops along a chain."""
    hops = np.diag(2 * np.resize([FIELD, 1.0], 2 * sites - 1), 1)
    return expm(t * (hops - hops.T))[0, 0]


def _quench():
    baseline, times = peak_megabytes(), [0, 0.5, 1.0]
    first = {"z": qd.embed(qd.sigmaz(), 0, [2] * SITES)}
    run = partial(qd.sesolve, ising(SITES), qd.basis(2**SITES, 0), times, observables=first)
    seconds, result = stopwatch(partial(run, save_states=False))
    vectors = (peak_megabytes() - baseline) / (result.final.nbytes / 1e6)
    error = float(
        np.abs(result.expect["z"] - np.array([free_fermions(SITES, t) for t in times])).max()
    )
    row = {"spins": SITES, "first call s": seconds, "error": error, "state vectors": vectors}
    return row | verdict(MOST_VECTORS, vectors <= MOST_VECTORS and error <= 2 * result.tol)


def quench_memory():
    return [in_new_process(_quench)]


@qd.engine("xla")
def _action(sites):
    """From the difference of two solves whose series differ by a known number of terms."""
    run = partial(qd.sesolve, ising(sites), qd.basis(2**sites, 0), save_states=False)
    bound = float(centred(ising(sites)._fused()._kernel)[0].bound())
    sizes = (4.0, 40.0 if sites > 18 else 380.0)
    terms = [int(orders_needed(jnp.array([x]), jnp.array([4.5e-9]))[0]) for x in sizes]
    stopwatch(partial(run, [0, sizes[0] / bound]))
    short, long = (median_seconds(partial(run, [0, x / bound]), 1.0) for x in sizes)
    seconds = (long - short) / (terms[1] - terms[0])
    return {
        "spins": sites,
        "action ms": 1e3 * seconds,
        "ns / (L 2^L)": 1e9 * seconds / sites / 2**sites,
    }


def chain_scaling():
    return [in_new_process(_action, sites) for sites in range(12, SITES + 1, 2)]


def _saves():
    H, up, rows = ising(16), qd.basis(2**16, 0), []
    seen = {"z": qd.embed(qd.sigmaz(), 8, [2] * 16)}
    for count in (2, 11, 101):
        run = partial(
            qd.sesolve, H, up, np.linspace(0, 20, count), observables=seen, save_states=False
        )
        stopwatch(run)
        rows.append({"save times": count, "repeat s": median_seconds(run)})
    return rows


def chain_saves():
    return in_new_process(_saves)


def _split_step(points):
    axis, steps = (*Packet.axis[:2], points), max(2**24 // points**2, 512)
    grid = qd.grid.Grid(x=axis, y=axis)
    H, psi = qd.grid.hamiltonian(grid, henon_heiles), qd.grid.gaussian(grid, (2, 0), 0.5**0.5)
    options = {"method": qd.methods.Split2(dt=1e-4), "tol": 1e-3, "save_states": False}

    @jax.jit
    def transforms(psi):
        return lax.fori_loop(0, steps, lambda i, y: jnp.fft.ifft2(jnp.fft.fft2(y)), psi)

    runs = [
        partial(qd.sesolve, H, psi, [0, 1e-4 * steps], **options),
        partial(transforms, psi.reshape(grid.shape)),
    ]
    for run in runs:
        stopwatch(run)
    # In turns, since the machine's speed drifts.
    seconds = [[stopwatch(run)[0] for run in runs] for _ in range(7)]
    ours, bare = map(float, 1e6 * np.median(seconds, axis=0) / steps)
    row = {"grid": f"{points}²", "step µs": ours, "two FFTs µs": bare, "ratio": ours / bare}
    return row | verdict(MOST_TRANSFORMS, ours <= MOST_TRANSFORMS * bare)


def split_step():
    return [in_new_process(_split_step, points) for points in (64, 128, 256, 512)]
