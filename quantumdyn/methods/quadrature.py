"""The gradient of a smoothly driven step, as an integral over it.

With y' = A(s)y and the cotangent λ carried back by λ' = -A(s)†λ, a change of A changes the loss by
∫⟨λ, δA y⟩ds. Both come from their power series, and the integral from Gauss's rule.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._precision import is_double
from ..linalg import planes
from ..linalg.split import Split
from .generator import Generator, Interval
from .series import Expansion, Series, constant_expansion, evaluate, sum_series


@functools.cache
def _rule(double: bool) -> tuple[np.ndarray, np.ndarray]:
    """Exact to rounding for what a step lets the state, the cotangent and a signal turn."""
    nodes, weights = np.polynomial.legendre.leggauss(14 if double else 8)
    return (nodes + 1) / 2, weights / 2


def nodes() -> np.ndarray:
    return _rule(is_double())[0]


def sampled(generator: Generator, interval: Interval) -> Expansion:
    """h·H, with `(nodes, lanes)` values in place of the polynomials."""
    values = ((d.sample(interval, nodes()), d.kernel) for d in generator.varying)
    varying = tuple((planes.scale(interval.h, c), kernel) for c, kernel in values)
    return constant_expansion(generator, interval)._replace(varying=varying)


def along_step(series: Series, y: Array, history: Array) -> tuple[Array, Array, Array]:
    """The state at the nodes, the state at the end, and the history to use again."""
    summed = sum_series(series, y, history, complete=True)
    states = evaluate(summed, series.expansion.degree, np.append(nodes(), 1))
    return states[:-1], states[-1], summed.history


def by_samples(samples: Expansion, states: Array, cotangents: Array, accepted: Array) -> Expansion:
    """The cotangent of `sampled`, from the state and its cotangent at the nodes."""
    weights = jnp.where(accepted[None], _rule(is_double())[1].astype(states.dtype)[:, None], 0)

    def integral(samples: Expansion) -> Array:
        def term(factor: Array, acted: Split) -> Array:
            overlaps = planes.sum_over_state(cotangents * planes.collapse_times_minus_i(acted))
            return (weights * factor * overlaps).sum()

        terms = [term(c[None], kernel.act(states, 1)) for c, kernel in samples.constant]
        for c, kernel in samples.varying:
            if c.ndim == 2:
                terms.append(term(c, kernel.act(states, 1)))
            else:
                terms.append(
                    term(jnp.ones_like(weights), kernel.act(c[:, :, None, None] * states, 1))
                )
        return functools.reduce(jnp.add, terms)

    return jax.grad(integral)(samples)
