"""Look at the state inside a step that is taken by scaling and squaring.

Squaring passes through the propagators of 1/2, 1/4, ... of the step. Each is applied a few times
to a copy of the state, which is thus seen at geometrically spread times with no more squaring.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...linalg import planes
from ...methods import Exponential
from ...methods.exponential import can_square, exponent_matrix
from ...methods.series import sum_then_branch
from ...methods.step import select
from ...methods.taylor import LEAST_SQUARED_SIZE, SeriesPlan
from ...watch.readings import Watch
from .problem import Problem

# The looks in each doubling of the time. It is a power of two.
_LOOKS_IN_A_ROUND = 4
# Rounds whose propagators turn the state too little to be worth a look.
_UNSEEN_ROUNDS = 2


def is_watched_inside(local: Problem, plan: object, state: Array) -> bool:
    """Whether the step may be taken by squaring. A packet on a grid caps its steps instead."""
    may_square = isinstance(local.method, Exponential) and isinstance(plan, SeriesPlan)
    is_paced = local.watch is None or local.watch.paces_a_packet
    return may_square and not is_paced and can_square(state.shape)


def advance_watched(
    watch: Watch, plan: SeriesPlan, state: Array, scratch: Array | None, accepted: Array
) -> tuple[Array, Array | None, Array]:
    """What `Exponential` makes of a plan, and the highest readings inside the step."""
    squared = accepted & (plan.size > LEAST_SQUARED_SIZE)
    nothing = jnp.zeros((len(watch.gauges), len(accepted)), state.dtype)

    def square(y: Array) -> tuple[Array, Array]:
        matrix = exponent_matrix(plan.series.expansion, squared, y.shape)
        norm = jnp.where(squared & jnp.isfinite(plan.size), plan.size, 0)
        propagator, readings = _squared(watch, matrix, norm, watch.chosen(y), nothing)
        return select(squared, planes.matmul(propagator, y), y), readings

    (state, readings), scratch = sum_then_branch(
        plan.series.where(accepted), state, scratch, squared.any(), square, lambda y: (y, nothing)
    )
    return state, scratch, readings


def _squared(watch: Watch, a: Array, norm: Array, y: Array, readings: Array) -> tuple[Array, Array]:
    """exp(a) as `planes.expm` finds it, and the highest readings of exp(sa) y for s up to one."""
    rest, halvings = planes.scaled_expm1(a, norm)
    # A round doubles the time that `y` has reached, so the last ones would pass the step's end.
    last_seen = halvings - _LOOKS_IN_A_ROUND.bit_length()

    def square(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rest, y, readings = carry
        seen = (i >= _UNSEEN_ROUNDS) & (i <= last_seen)

        def look(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            y = select(seen, carry[0] + planes.matmul(rest, carry[0]), carry[0])
            return y, jnp.maximum(carry[1], jnp.where(seen[None], watch.read_chosen(y), 0))

        # The first of these rounds has no earlier ones to start from.
        looks = _LOOKS_IN_A_ROUND * jnp.where(i == _UNSEEN_ROUNDS, 2, 1) * seen.any()
        y, readings = lax.fori_loop(np.int32(0), looks.astype(np.int32), look, (y, readings))
        return planes.squared_expm1(rest, i < halvings), y, readings

    first = jnp.zeros((), halvings.dtype)
    rest, _, readings = lax.fori_loop(first, halvings.max(), square, (rest, y, readings))
    return planes.identity(*a.shape[:2]) + rest, readings
