"""The two kernels' arithmetic rates, against that of a large matrix product.

Their data stay in cache, so arithmetic is the roof that applies, not bandwidth.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import quantumdyn as qd
from quantumdyn.methods.series import Expansion, Series, new_history, sum_series
from quantumdyn.operators.kernel import with_lane
from quantumdyn.performance.timer import stopwatch

from .measure import in_new_process, median_seconds


def _rate(f, *args, operations):
    run = partial(jax.jit(f), *args)
    stopwatch(run)
    return operations / median_seconds(run) / 1e9


def _qubit_step(lanes=512, steps=200):
    def solve(amplitude):
        H = qd.sigmaz() + qd.signals.Gaussian(amplitude, 5, 1.5) * qd.sigmax()
        method = qd.methods.Magnus6(dt=10 / steps)
        return qd.sesolve(H, [1, 0], [0, 10], method=method, save_states=False).final

    batched, amplitudes = jax.vmap(solve), np.linspace(0, 2, lanes)
    # XLA counts a loop's body once.
    operations = steps * jax.jit(batched).lower(amplitudes).compile().cost_analysis()["flops"]
    return _rate(batched, amplitudes, operations=operations)


def _series_term(levels=30, lanes=16, terms=40, steps=50):
    static, driven = (with_lane(a._kernel) for a in (qd.number(levels), qd.position(levels)))

    def run(numbers, y):
        expansion = Expansion(((numbers[0], static),), ((numbers, driven),))

        series = Series(expansion, jax.lax.optimization_barrier(jnp.full(lanes, terms, np.int32)))
        start = (y, new_history(y, expansion.degree, terms))

        def step(_, carry):
            return sum_series(series, *carry)[:2]

        return jax.lax.fori_loop(0, steps, step, start)[0]

    y = np.ones((levels, 2, 1, lanes))
    # For each real number: 11 coefficients, 3 diagonals, a weight and the sum.
    operations = steps * terms * y.size * (2 * 11 + 2 * 3 + 2)
    return _rate(run, np.full((11, lanes), 0.01), y, operations=operations)


def _measure():
    matrix = np.ones((1500, 1500))
    roof = _rate(jnp.matmul, matrix, matrix, operations=2 * 1500**3)
    rates = {
        "matrix product": roof,
        "qubit Magnus step": _qubit_step(),
        "Taylor term": _series_term(),
    }
    return [{"kernel": name, "GFLOP/s": rate, "share": rate / roof} for name, rate in rates.items()]


def roofline():
    return in_new_process(_measure)
