"""Run a program, either as it was written or with its switches held in given states.

A switch has an *argument*, such as a − b for a < b, and a *state* that is a monotonic function of
that. With the states held, the function is smooth, also a little beyond the point of switching.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .lowering import with_value_of
from .program import KINKS, Instruction, Program, Switch

# Given a switch, and its argument and its state at each point, the state to hold it in.
Decide = Callable[[Switch, list[Array], list[Array]], Array]


class Crossing(NamedTuple):
    """The elements of one switch."""

    argument: Array
    is_crossed: Array
    switch: Switch


def argument_of(instruction: Instruction, operands: Sequence[Array]) -> Array:
    if len(operands) == 1:
        return operands[0]
    return (jnp.divide if instruction.operation == "rem" else jnp.subtract)(*operands)


def state_of(instruction: Instruction, argument: Array) -> Array:
    argument = lax.stop_gradient(argument)
    if instruction.operation in KINKS:
        return jnp.sign(argument)
    if instruction.operation == "rem":
        return jnp.trunc(argument)
    zeros = [jnp.zeros_like(argument)] * (len(instruction.operands) - 1)
    return instruction.apply(argument, *zeros)[0]


def _held(instruction: Instruction, operands: Sequence[Array], state: Array) -> Array:
    """The result of a kink or a remainder in this state."""
    if instruction.operation == "rem":
        return operands[0] - state * operands[1]
    first, second = operands if len(operands) == 2 else (operands[0], -operands[0])
    if instruction.operation == "min":
        first, second = second, first
    # A kink's value is continuous, so only its derivative need be held.
    (value,) = instruction.apply(*operands)
    return with_value_of(value, jnp.where(state > 0, first, jnp.where(state < 0, second, value)))


def run(
    program: Program,
    points: Sequence[Sequence[Array]],
    parameters: Sequence[Array],
    decide: Decide | None = None,
) -> dict[int, list[Array]]:
    """Each slot's value at each of the `points`, which list the variables.

    What does not depend on the variables is computed once for all points.
    """
    constants = program.fixed | {
        slot: jnp.asarray(x).astype(program.types[slot].dtype)
        for slot, x in zip(program.parameters, parameters, strict=True)
    }
    values = {slot: [jnp.asarray(x)] * len(points) for slot, x in constants.items()}
    values |= {slot: [point[slot] for point in points] for slot in range(program.variable_count)}
    for number, instruction in enumerate(program.instructions):
        operands = [[values[s][i] for s in instruction.operands] for i in range(len(points))]
        results: list[Sequence[Array]]
        if decide is not None and (switch := program.switches.get(number)):
            arguments = [argument_of(instruction, own) for own in operands]
            state = decide(switch, arguments, [state_of(instruction, x) for x in arguments])
            is_smooth = instruction.results[0] in program.smooth
            results = [[_held(instruction, own, state) if is_smooth else state] for own in operands]
        elif all(a is b for own in operands for a, b in zip(own, operands[0], strict=True)):
            results = [instruction.apply(*operands[0])] * len(points)
        else:
            results = [instruction.apply(*own) for own in operands]
        for i, slot in enumerate(instruction.results):
            values[slot] = [own[i] for own in results]
    return values


def as_at_the_last(switch: Switch, arguments: list[Array], states: list[Array]) -> Array:
    """Hold every switch as it is at the last point."""
    return states[-1]


def part_way(
    program: Program, points: Sequence[Sequence[Array]], parameters: Sequence[Array], last: Array
) -> tuple[Array, list[Crossing]]:
    """The value at the first of three points, part of the way from the second to the third.

    The switches up to the rank `last` are held as at the third point, and the others as at the
    second. So switches that coincide can be passed one at a time.
    """
    crossings = []

    def decide(switch: Switch, arguments: list[Array], states: list[Array]) -> Array:
        _, before, after = states
        if switch.is_kink:
            # At the kink itself, the function still has the slope that it came with.
            before = jnp.where(before == 0, -after, before)
        is_crossed = (before != after) & jnp.isfinite(arguments[1] - arguments[2])
        crossings.append(Crossing(arguments[0].ravel(), is_crossed.ravel(), switch))
        ranks = switch.first_rank + np.arange(switch.size, dtype=np.int32).reshape(after.shape)
        return jnp.where(ranks <= last, after, before)

    return run(program, points, parameters, decide)[program.output][0], crossings
