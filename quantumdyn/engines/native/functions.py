"""A user's function as nodes of the engine's program.

Each slot of its `Program` becomes a NumPy array of nodes, or a `Split` of two for complex numbers.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..._arrays import Numbers
from ..._precision import get_precision
from ...errors import Status
from ...linalg.split import Split
from ...scalar import bounds
from ...scalar.program import WITH_RULE, Instruction
from ...signals.frozen import Frozen
from ..problem import NotNative
from .expressions import Node, Operation, Writer
from .operations import REARRANGING, Options, apply, chosen, of_complex, of_real, rearranged


class _Table(NamedTuple):
    """A parameter that has not been split into nodes, so that it can be read at a moving index."""

    numbers: Numbers
    status: Status


_UNCHANGED = frozenset({"copy", "name", "pvary", "stop_gradient", "optimization_barrier"})
# An element of a computed array is picked by comparing the index with each place, up to this many.
_MOST_CHOICES = 64


def is_differentiable(frozen: Frozen) -> bool:
    """Whether its derivative is that of its nodes, whose switches the engine can all locate."""
    program = frozen.program
    has_own_rule = any(x.operation in (WITH_RULE, "stop_gradient") for x in program.instructions)
    return not (has_own_rule or bounds.unbounded(program))


def write_function(
    writer: Writer, frozen: Frozen, variables: Sequence[Node], inputs: Sequence[Numbers] = ()
) -> Split:
    """The nodes of `frozen(variables, inputs)`."""
    if frozen._traced.precision != get_precision():
        raise NotNative("a `Function` was built in another precision")
    program = frozen.program
    slots = _Slots(writer, program.types)
    slots.values |= {slot: Split(np.array(node)) for slot, node in enumerate(variables)}

    scalars = iter(range(len(frozen._scalars)))
    given = [*frozen._others, *frozen.tracers, *inputs]
    for slot, numbers in zip(program.parameters, given, strict=True):
        if numbers is None:
            view = writer.arrays.add_real(frozen._scalars, Status.BAD_SIGNAL)
            slots.values[slot] = Split(np.array(writer.element(view, next(scalars))))
        else:
            slots.values[slot] = _Table(numbers, Status.BAD_SIGNAL)
    slots.values |= {slot: _Table(numbers, Status.OK) for slot, numbers in program.fixed.items()}

    def operands_of(instruction: Instruction) -> tuple[int, ...]:
        """Of a function with a derivative rule of its own, only the written-out form is needed."""
        return instruction.operands[instruction.operation == WITH_RULE :]

    needed, peaks = program.ancestors([program.output], operands_of), bounds.peaks(program)
    for instruction in program.instructions:
        if needed.intersection(instruction.results):
            if instruction.operation == WITH_RULE:
                instruction = instruction._replace(
                    operation="copy", operands=operands_of(instruction)
                )
            slots.write(instruction)
            if (result := instruction.results[0]) in peaks:
                slots.values[result] = slots.read(result).map(
                    functools.partial(apply, Operation.PEAK)
                )
    return slots.read(program.output).map(lambda part: part[()])


class _Slots:
    def __init__(self, writer: Writer, types: tuple[jax.ShapeDtypeStruct, ...]) -> None:
        self._writer, self._types = writer, types
        self.values: dict[int, Split | _Table] = {}

    def read(self, slot: int) -> Split:
        value, shape = self.values[slot], self._types[slot].shape
        if isinstance(value, _Table):
            indices = np.arange(math.prod(shape)).reshape(shape)
            element = np.frompyfunc(self._writer.element, 2, 1)
            value = self._views(value).map(lambda view: element(view, indices))
        return value.map(lambda part: np.asarray(part, object))

    def _views(self, table: _Table) -> Split:
        if not np.size(table.numbers) or jax.dtypes.issubdtype(
            table.numbers.dtype, jax.dtypes.extended
        ):
            raise NotNative("a `Function` holds an empty array or a random key")
        return self._writer.arrays.add(table.numbers, table.status)

    def write(self, instruction: Instruction) -> None:
        name, operands, results = instruction[:3]
        options = instruction.equation.params if instruction.equation else {}
        kinds = [self._types[slot].dtype.kind for slot in (*operands[:1], results[0])]
        is_conversion = name == "convert_element_type"
        if name in _UNCHANGED or (is_conversion and (kinds[0] == kinds[1] or kinds[1] in "fc")):
            if kinds != ["c", "f"]:
                self.values |= {a: self.values[b] for a, b in zip(results, operands, strict=True)}
                return
            name = "real"
        if name in ("unstack", "split"):
            self._write_pieces(instruction, options)
            return
        if name == "dynamic_slice":
            self.values[results[0]] = self._looked_up(operands, self._types[results[0]].shape)
            return
        given = [self.read(slot) for slot in operands]
        value = self._result(name, options, self._types[results[0]], given)
        shape = self._types[results[0]].shape
        self.values[results[0]] = value.map(lambda x: np.broadcast_to(np.asarray(x, object), shape))

    def _write_pieces(self, instruction: Instruction, options: Options) -> None:
        whole, axis, start = self.read(instruction.operands[0]), options["axis"], 0
        for slot in instruction.results:
            shape = self._types[slot].shape
            stop = start + (shape[axis] if instruction.operation == "split" else 1)
            taken = whole.map(operator.methodcaller("take", range(start, stop), axis))
            self.values[slot], start = taken.map(operator.methodcaller("reshape", shape)), stop

    def _looked_up(self, operands: tuple[int, ...], shape: tuple[int, ...]) -> Split:
        """A slice of an array, whose start is moved inside it as JAX does."""
        table, whole = self.values[operands[0]], self._types[operands[0]].shape
        if not isinstance(table, _Table) and math.prod(whole) > _MOST_CHOICES:
            raise NotNative("a `Function` indexes a long array that it has computed")
        first: Numbers = 0.0
        for slot, size, length in zip(operands[1:], whole, shape, strict=True):
            start = apply(Operation.MAX, self.read(slot).re, 0.0)
            first = first * size + apply(Operation.MIN, start, size - length)
        indices = np.ravel_multi_index(tuple(np.indices(shape)), whole).astype(object) + first
        if not isinstance(table, _Table):
            return self.read(operands[0]).map(lambda part: chosen(indices, *part.ravel()))

        def look_up(view: int, index: Node) -> Node:
            return self._writer.node(Operation.LOOK_UP, index, then=(view,))

        return self._views(table).map(lambda view: np.frompyfunc(look_up, 2, 1)(view, indices))

    def _zeros(self, like: Split) -> Numbers:
        return np.full(np.shape(like.parts[0]), self._writer.literal(0.0), object)

    def _by_part(self, f: Callable[..., Numbers], given: list[Split]) -> Split:
        """A real-linear function of several arrays."""

        def of_one(parts: list[Numbers | None]) -> Numbers | None:
            if all(part is None for part in parts):
                return None
            return f(
                *(self._zeros(x) if p is None else p for p, x in zip(parts, given, strict=True))
            )

        return Split(of_one([x.re for x in given]), of_one([x.im for x in given]))

    def _result(
        self, name: str, options: Options, like: jax.ShapeDtypeStruct, given: list[Split]
    ) -> Split:
        if name == "iota":
            numbers = np.indices(like.shape, float)[options["dimension"]]
            return Split(np.frompyfunc(self._writer.literal, 1, 1)(numbers))
        if name in REARRANGING:
            return self._by_part(functools.partial(rearranged, name, options, like.shape), given)
        x = given[0]
        match name:
            case "add" | "add_any":
                return x + given[1]
            case "sub":
                return self._by_part(operator.sub, given)
            case "neg":
                return x.map(operator.neg)
            case "mul":
                return x * given[1]
            case "square":
                return x * x
            case "integer_pow":
                return self._power(x, options["y"])
            case "dot_general" if not any(options["dimension_numbers"][1]):
                axes = options["dimension_numbers"][0]
                return x.bilinear(given[1], functools.partial(np.tensordot, axes=axes))
            case "select_n":
                return self._by_part(functools.partial(chosen, x.re), given[1:])
            case "complex":
                return Split(x.re, given[1].re)
            case "real" | "imag":
                part = x.re if name == "real" else x.im
                return Split(self._zeros(x) if part is None else part)
            case "conj":
                return x.conj()
        if any(operand.im is not None for operand in given) or like.dtype.kind == "c":
            return of_complex(name, given)
        return Split(of_real(name, options, like.dtype.kind, [operand.re for operand in given]))

    def _power(self, x: Split, exponent: int) -> Split:
        if x.im is None and exponent != 2:
            write = functools.partial(self._writer.node, Operation.INTEGER_POWER, then=(exponent,))
            return Split(np.frompyfunc(write, 1, 1)(x.parts[0]))
        if exponent < 1:
            raise NotNative("a `Function` takes a negative power of a complex number")
        return functools.reduce(operator.mul, [x] * exponent)
