"""How time and memory grow with the size of a job."""

from functools import partial

import jax

import quantumdyn as qd
from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, median_seconds, peak_megabytes
from .workloads.gradient import our_loss, random_pulse
from .workloads.sweeps import Ladder, Qubit


def _sweep(side):
    workload = Qubit(side)
    point, baseline = workload.point(1e-7), peak_megabytes()

    def run():
        return qd.sweep(point, workload.axes, progress=False).check().values

    first, _ = stopwatch(run)
    seconds = median_seconds(run)
    return {
        "points": side**2,
        "first call s": first,
        "repeat s": seconds,
        "µs a point": 1e6 * seconds / side**2,
        "memory MB": peak_megabytes() - baseline,
        "with imports MB": peak_megabytes(),
    }


def sweep_scaling():
    return [in_new_process(_sweep, side) for side in (100, 316, 1000)]


@qd.engine("xla")
def _gradient(slices):
    pulse, loss, baseline = random_pulse(slices), our_loss(1e-7), peak_megabytes()
    backward = jax.jit(jax.value_and_grad(loss)).lower(pulse).compile()
    gradient_seconds = median_seconds(lambda: backward(pulse))
    memory = peak_megabytes() - baseline
    forward = jax.jit(loss).lower(pulse).compile()
    forward_seconds = median_seconds(lambda: forward(pulse))
    return {
        "slices": slices,
        "solve s": forward_seconds,
        "gradient s": gradient_seconds,
        "gradient / solve": gradient_seconds / forward_seconds,
        "memory MB": memory,
        "XLA buffers MB": backward.memory_analysis().temp_size_in_bytes / 1e6,
    }


def gradient_scaling():
    return [in_new_process(_gradient, slices) for slices in (100, 1000, 10_000)]


@qd.engine("xla")
def _smooth(levels):
    workload = Qubit() if levels == 2 else Ladder(levels)
    final = workload.point(1e-7)

    def flipped(detuning, amplitude):
        return abs(final(detuning, amplitude)[1]) ** 2

    forward, backward = (jax.jit(jax.vmap(f)) for f in (flipped, jax.value_and_grad(flipped, 1)))
    runs = [partial(f, *workload.points) for f in (forward, backward)]
    jax.block_until_ready([run() for run in runs])
    solve, gradient = map(median_seconds, runs)
    return {
        "levels": levels,
        "solve s": solve,
        "gradient s": gradient,
        "gradient / solve": gradient / solve,
    }


def smooth_gradients():
    return [in_new_process(_smooth, levels) for levels in (2, 3, 9)]
