"""A traced function as a flat list of instructions, which holds none of its numbers.

Values live in numbered *slots*. The first hold the variables, such as time, the next the
parameters, and the rest what the instructions compute, in order.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from .._tracing import Fingerprint, equation_key, value_key

# These make a value that is constant until their argument passes a threshold.
JUMPS = frozenset({"lt", "le", "gt", "ge", "lt_to", "le_to", "sign", "floor", "ceil", "round"})
# These go over from one operand to another, so that only the slope jumps.
KINKS = frozenset({"abs", "max", "min"})
# Two operations of our own. The first has a user's function as its operands twice: called with
# its own derivative rule, and written out. The second turns a real number into an integer.
WITH_RULE, TRUNCATE = "with_rule", "truncate"


class Instruction(NamedTuple):
    """One operation, named as JAX names its primitive."""

    operation: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    apply: Callable[..., Sequence[Array]]
    equation: core.JaxprEqn | None = None  # the one that it stands for, if any

    @property
    def key(self) -> Hashable:
        options = self.equation and equation_key(self.equation)
        return self.operation, self.operands, self.results, options


class Switch(NamedTuple):
    """An instruction at which the function may jump or have a kink, as the variables change."""

    first_rank: int  # The elements of all switches are numbered in order, from 0.
    size: int
    is_kink: bool
    # False under `stop_gradient` or a derivative rule, where the user has said what the slope is.
    is_differentiated: bool


class Program:
    """Equal to any other that computes the same from its slots, whatever numbers those hold.

    Attributes:
        types: The shape and dtype of each slot.
        variable_count: The number of variables.
        fixed: By slot, the constants that cannot be parameters: infinities, NaNs and random keys.
        is_nan: The slots that hold only NaN.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        types: Sequence[jax.ShapeDtypeStruct],
        variable_count: int,
        parameters: Sequence[int],
        fixed: dict[int, np.ndarray | Array],
        is_nan: set[int],
        output: int,
    ) -> None:
        self.instructions, self.types, self.output = tuple(instructions), tuple(types), output
        self.variable_count, self.parameters = variable_count, tuple(parameters)
        self.fixed, self.is_nan = fixed, is_nan
        self._key = Fingerprint(
            tuple(instruction.key for instruction in instructions),
            tuple((t.shape, t.dtype) for t in types),
            (variable_count, self.parameters, output),
            value_key(fixed),
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def is_inexact(self, slot: int) -> bool:
        return bool(jnp.issubdtype(self.types[slot].dtype, jnp.inexact))

    def is_complex(self, slot: int) -> bool:
        return bool(jnp.issubdtype(self.types[slot].dtype, jnp.complexfloating))

    def sources(self, instruction: Instruction) -> tuple[int, ...]:
        """The operands that a valid value of the instruction comes from."""
        if instruction.operation == WITH_RULE:
            return instruction.operands[1:]
        if instruction.operation == "select_n":
            # A choice between a value and NaN only checks that the value is valid.
            valid = tuple(slot for slot in instruction.operands[1:] if slot not in self.is_nan)
            return valid if len(valid) == 1 else instruction.operands
        return instruction.operands

    def ancestors(
        self, slots: Sequence[int], operands_of: Callable[[Instruction], Sequence[int]]
    ) -> set[int]:
        """These slots, and all that they are computed from by way of `operands_of`."""
        found = set(slots)
        for instruction in reversed(self.instructions):
            if found.intersection(instruction.results):
                found.update(operands_of(instruction))
        return found

    @functools.cached_property
    def smooth(self) -> frozenset[int]:
        """The slots that change with the variables between switches, and that the output needs."""
        found = set(range(self.variable_count))
        needed = self.ancestors([self.output], self.sources)
        for instruction in self.instructions:
            is_stepwise = instruction.operation in JUMPS or instruction.operation == TRUNCATE
            if found.intersection(self.sources(instruction)) and not is_stepwise:
                found.update(s for s in instruction.results if s in needed and self.is_inexact(s))
        return frozenset(found)

    def moving(self) -> Iterator[tuple[int, Instruction]]:
        """With their numbers, the instructions on `smooth` slots that the output needs."""
        needed = self.ancestors([self.output], self.sources)
        for number, instruction in enumerate(self.instructions):
            if needed.intersection(instruction.results) and self.smooth.intersection(
                self.sources(instruction)
            ):
                yield number, instruction

    @functools.cached_property
    def degrees(self) -> dict[int, int]:
        """For each smooth slot, the degree that products and powers have built up in it."""
        found = dict.fromkeys(self.smooth, 1)
        for _, (operation, operands, results, _, equation) in self.moving():
            own = [found.get(slot, 0) for slot in operands]
            degree = sum(own) if operation == "mul" else max(own)
            if operation == "square":
                degree *= 2
            elif operation == "integer_pow" and equation is not None:
                degree *= abs(equation.params["y"])
            found |= {slot: degree for slot in results if slot in found}
        return found

    @functools.cached_property
    def switches(self) -> dict[int, Switch]:
        """By the number of their instruction."""

        def passes_derivatives(instruction: Instruction) -> Sequence[int]:
            if instruction.operation == WITH_RULE:
                return instruction.operands[:1]
            return () if instruction.operation == "stop_gradient" else instruction.operands

        differentiated = self.ancestors([self.output], passes_derivatives)
        found, rank = {}, 0
        for number, (operation, operands, (result, *_), _, _) in self.moving():
            is_switch = operation in JUMPS or operation in KINKS or operation in (TRUNCATE, "rem")
            if is_switch and not self.is_complex(operands[0]):
                size, is_kink = int(np.prod(self.types[result].shape)), operation in KINKS
                found[number] = Switch(rank, size, is_kink, is_kink or result in differentiated)
                rank += size
        return found

    @property
    def switch_count(self) -> int:
        """The number of elements in all `switches`."""
        return sum(switch.size for switch in self.switches.values())

    @property
    def has_jumps(self) -> bool:
        """Whether a first derivative can move one of the `switches`."""
        return any(own.is_differentiated and not own.is_kink for own in self.switches.values())
