"""Tell when elements far below the norm of a state are likely to be what is asked for.

Under a drive of strength ε, g² is read from elements of size ε⁴. A series that ends once the norm
of its error is small leaves those out, so in such lanes it is summed further.
"""

import functools
import operator

import jax.numpy as jnp
from jax import Array, lax

from ...linalg import planes, su2
from ...operators.kernel import Kernel
from .problem import Amplitude, Problem

# A share of the population, or a ratio of two elements of a density matrix.
_FAINT = 1e-3
# The levels up to which an operator is stored whole.
_SMALL = 1024


def _reads_little(kernel: Kernel, y: Array, largest: Array) -> Array:
    """Whether it acts only on elements of the kets whose squares are far below the `largest`."""

    def largest_square(x: Array) -> Array:
        return planes.column_maxima(jnp.square(planes.collapse(kernel.act(x))))

    return (largest_square(y) < _FAINT**2 * largest * largest_square(jnp.ones_like(y))).all(0)


def has_faint_parts(problem: Problem, state: Array | su2.Components) -> Array:
    """For each lane, whether it is barely excited, or an observable reads only small elements."""
    if isinstance(state, tuple):  # a qubit's rotation so far
        return jnp.square(su2.flip(lax.stop_gradient(state))) < _FAINT
    generator = problem.generator
    y = lax.stop_gradient(state)[:, :, : generator.columns]
    squares = jnp.square(y) if generator.real else jnp.square(y).sum(1, keepdims=True)
    largest = planes.column_maxima(squares)
    in_one_level = largest > (1 - _FAINT) * planes.column_products(y, y)
    if not generator.real:
        # One column of a propagator may be dark, however strong the drive.
        # Only where an observable is one band of a small matrix is it cheap to act with it.
        cheap = [
            x.kernel
            for x in problem.observables
            if not isinstance(x, Amplitude) and x.kernel.size <= _SMALL and x.kernel.width == 1
        ]
        faint = [_reads_little(kernel, y, largest) for kernel in cheap]
        return functools.reduce(operator.or_, faint, in_one_level.all(0))
    # Of a channel's columns only the lowest stays in one level, since the others decay.
    read = (observable.largest_read(y) for observable in problem.observables)
    threshold = _FAINT * jnp.sqrt(largest.max(0))
    small = [size < threshold for size in read if size is not None]
    return functools.reduce(operator.or_, small, in_one_level.any(0))
