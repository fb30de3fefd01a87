"""What passes between the time loop and a method in each step."""

from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

# Pytrees of arrays that each method defines for itself, and that the loop only passes on.
Plan: TypeAlias = Any
State: TypeAlias = Any
Scratch: TypeAlias = Any

Tree = TypeVar("Tree")

# Dense output pays only where one step can serve at least this many save times.
FEWEST_SAVES_PASSED = 6


class Goal(NamedTuple):
    """The accuracy that the loop asks of a step."""

    per_time: Array  # the error that a unit of time may add
    tol: Array  # that of the whole solve
    derivatives: int  # the order of the derivatives that must also be within `tol`
    reverse: bool = False  # whether one of them is in reverse mode
    steps: Array | int = 1  # how many equal steps the interval stands for
    faint: Array | None = None  # the lanes in which elements far below the norm must be right too
    surveyed_turn: Array | float = 0.0  # how many time scales of users' functions the step covers


class Attempt(NamedTuple):
    """A planned step with its errors, each relative to the norm of the state and for each lane.

    Attributes:
        plan: What `Method.advance` needs. By default, the state after the step.
        error: The local error, which a shorter step would reduce.
        rounding: The error of the arithmetic. If it is not finite, the solve fails.
        trusted: Whether the step is short enough for `error` to mean anything.
        limit: The longest step that is likely to be trusted next.
        truncation: The error of cutting a series off, which the method keeps small by itself.
        other_ratio: Any further error over what is allowed for it. The loop keeps it below 1.
        time_rounding: The part of `rounding` that comes from taking signals at rounded times.
    """

    plan: Plan
    error: Array
    rounding: Array
    trusted: Array
    limit: Array
    truncation: Array | float = 0.0
    other_ratio: Array | float = 0.0
    time_rounding: Array | float = 0.0


def select(accepted: Array, new: Tree, old: Tree) -> Tree:
    """`new` in the accepted lanes and `old` in the others, for pytrees whose lanes come last."""

    def one(a: Array, b: Array) -> Array:
        return jnp.where(jnp.broadcast_to(accepted, b.shape), a, b)

    return jax.tree.map(one, new, old)


def added(a: Tree, b: Tree) -> Tree:
    """The sum of two pytrees, leaf by leaf."""
    return jax.tree.map(jnp.add, a, b)
