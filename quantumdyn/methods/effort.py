"""What a method is told of a solve that has not run, and how it states the work that it expects.

A method restates its step control as a density of steps in time. Where that control looks at the
state, the initial state stands in for all later ones. `qd.performance` turns the counts into time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._arrays import Numbers
from ..linalg import planes
from ..operators.kernel import Kernel

# Step control aims this far below its limits.
CAUTION = 1.15
# How far the energies of later states reach, in spreads of the first one's. Like the methods' own
# constants of this kind it follows from no theory, but from the counts of 32 small problems.
REACHED = 2.5


class Effort(NamedTuple):
    """The work that a method expects of a whole solve, with a count for each lane.

    Attributes:
        steps: The steps that are accepted.
        actions: The actions of H on the state, in all those steps, apart from the following.
        terms: The terms of power series, each an action and a sum over earlier terms.
        stages: The kicks and drifts of splitting, in pairs.
        squarings: The products of whole matrices.
        rejected: The steps that are tried in vain.
    """

    steps: Numbers
    actions: Numbers = 0.0
    terms: Numbers = 0.0
    stages: Numbers = 0.0
    squarings: Numbers = 0.0
    rejected: Numbers = 0.0


class Scales(NamedTuple):
    """The sizes in an equation, as `(segments, slices, lanes)` values on slices of each segment.

    Attributes:
        length: That of the slice.
        time_scale: The shortest time over which a signal's shape changes by a radian.
        constant: A bound on the norm of the drives that are constant on a segment.
        driven: The same for the other drives.
        constant_spread: The spread of the constant drives' energies in the initial state.
        driven_spread: The same for the other drives.
        initial: The initial state, as planes.
        time_count: The number of save times.
    """

    length: Array
    time_scale: Array
    constant: Array
    driven: Array
    constant_spread: Array
    driven_spread: Array
    initial: Array
    time_count: int

    @property
    def rate(self) -> Array:
        """A bound on the norm of H."""
        return self.constant + self.driven

    def steps(self, density: Array) -> Array:
        """`(segments, lanes)` whole steps, at this many in a unit of time."""
        return jnp.ceil((density * self.length).sum(1) * (1 - 1e-6))


def spread(kernel: Kernel, y: Array, *, real: bool) -> Array:
    """‖Ky‖/‖y‖, for kets without the mean, which only turns their phase."""
    image = planes.collapse_times_minus_i(kernel.act(y))
    weight, square = planes.sum_over_state(y * y), planes.sum_over_state(image * image)
    mean = 0 if real else planes.sum_over_state(image * planes.times_i(y)) / weight
    return jnp.sqrt(jnp.nan_to_num(jnp.maximum(square / weight - mean**2, 0)))


def as_lanes(f: Callable[..., Array], *arrays: Array) -> Array:
    """`f`, which takes lanes, on arrays of any one shape."""
    arrays = tuple(jnp.broadcast_arrays(*arrays))
    return f(*(x.ravel() for x in arrays)).reshape(arrays[0].shape)
