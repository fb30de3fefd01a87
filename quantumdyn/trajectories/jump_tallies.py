"""What jump trajectories note on their way, for the watch and for the standard errors."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import namespace
from ..engines.problem import COMMON_LOOKS
from ..linalg import planes
from ..watch.readings import Watch
from .conditioned import Form
from .ensembles import mean_readings


class Looks(NamedTuple):
    """The watch's readings of each trajectory, with lanes last."""

    held: Array  # `(looks, gauges)`: the last reading before each common time
    latest: Array
    jumped_in: Array  # the part of `latest` that jumps put there, as heating does
    pushed: Array  # the peak of the rest, or the integral of a rate

    @classmethod
    def of(cls, watch: Watch, y: Array) -> "Looks":
        readings = watch.read(y)
        none = jnp.zeros_like(readings)
        held = jnp.broadcast_to(readings, (COMMON_LOOKS, *readings.shape))
        return cls(held, readings, none, watch.updated(none, readings, none[0]))

    def after(self, watch: Watch, y: Array, h: Array, fraction: Array, jumped: Array) -> "Looks":
        """With a look at `y`, after a step `h` that ends at this `fraction` of the span."""
        readings = watch.read(y)
        common = ((np.arange(COMMON_LOOKS) + 1.001) / COMMON_LOOKS).astype(fraction.dtype)
        later = common[:, None, None] >= fraction[None, None]
        gained = jnp.where(jumped[None], jnp.maximum(readings - self.latest, 0), 0)
        jumped_in = jnp.minimum(self.jumped_in + gained, readings)
        pushed = watch.updated(self.pushed, readings - jumped_in, h)
        return Looks(jnp.where(later, readings[None], self.held), readings, jumped_in, pushed)


def ensemble_readings(watch: Watch, held: Array, pushed: Array) -> Array:
    """The `(gauges,)` readings of the ensemble, from those of `Looks` with trajectories first.

    A trajectory's own peak says little: in a warm bath each visits the top sooner or later. But an
    excursion between two common times counts if the motion takes half of the trajectories along.
    """
    limits = np.array([[gauge.limit for gauge in watch.gauges]], pushed.dtype)
    shared = 2 * (pushed > limits).sum(0) >= len(pushed)
    xp = namespace(pushed)
    peaks = xp.maximum(mean_readings(held), xp.where(shared, pushed.mean(0), 0))
    return xp.where(watch.adds_up, pushed.mean(0), peaks)


def changing_rates(form: Form, options: list[tuple[Array, Array]], y: Array) -> Array:
    """`(channels, lanes)` rates of the jumps that change `y`, from each rate and action Ly.

    That is rate · ‖(L - ⟨L⟩)y‖², which is zero for an eigenstate of L, such as a coherent state.
    For a matrix too it is the rate of the jumps, times the squared sine of the angle they turn.
    """
    norm = planes.sum_over_state(jnp.square(y))
    acted = jnp.concatenate([acted for _, acted in options], 2)
    change = acted
    for along in (y,) if form.is_matrix else (y, planes.times_i(y)):
        share = planes.column_products(jnp.broadcast_to(along, acted.shape), acted) / norm[None]
        change -= share[None, None] * along
    sines = planes.column_products(change, change)
    sines *= planes.reciprocal(planes.column_products(acted, acted))
    return sines * jnp.stack([rate * form.weight(x) / form.weight(y) for rate, x in options])
