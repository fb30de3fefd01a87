"""The values of expressions: numbers, registers and conditions."""

import math
import warnings
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
from openqasm3 import ast

from .arithmetic import COMPARISONS, Arithmetic, require_bits
from .decisions import FALSE, TRUE, Condition
from .parsing import Parsed
from .recording import Recording, Variable
from .source import MOST_BITS, MOST_NESTING, QasmError, Unreadable
from .values import (
    FUNCTIONS_OF_A_NUMBER,
    MACHINE_SIZE,
    MOST_INTEGER_BITS,
    ON_NUMBERS,
    Real,
    Type,
    Value,
    Word,
    as_number,
    as_real,
    boolean,
    combined,
    function_of,
    is_angle,
    quotient,
)

_CONSTANTS = {"pi": math.pi, "π": math.pi, "tau": math.tau, "τ": math.tau}
_CONSTANTS |= {"euler": math.e, "ℇ": math.e}
# `parsing` renames the function `pow`, which is a keyword.
_AS_OPERATORS = {"mod": "%", "power": "**"}
_ARGUMENT_COUNTS = dict.fromkeys([*FUNCTIONS_OF_A_NUMBER, "popcount"], 1)
_ARGUMENT_COUNTS |= dict.fromkeys([*_AS_OPERATORS, "rotl", "rotr"], 2)

Index: TypeAlias = ast.DiscreteSet | list[ast.Expression | ast.RangeDefinition]
Tree: TypeAlias = Parsed[ast.QASMNode]
Result = TypeVar("Result")


class Register(NamedTuple):
    """Qubits or bits by their numbers in the circuit. One that is `single` is no array."""

    kind: str
    members: tuple[int, ...]
    single: bool


# None stands for what has no value while reading: a duration, or a parameter before its call.
Meaning: TypeAlias = Value | Register | Variable | None


def _literal(text: str) -> int | float:
    if text.isdigit():
        return int(text)
    return int(text, 0) if text[1:2] in tuple("xXbBoO") else float(text)


def is_integer(value: Meaning) -> bool:
    value = value.value if isinstance(value, Variable) else value
    return isinstance(value, int | Word) and not is_angle(value)


def refusal(given: Tree, error: Exception) -> QasmError:
    """For what went wrong in evaluating `given`."""
    if isinstance(error, QasmError):
        return error
    if isinstance(error, Unreadable):
        return given.error(str(error))
    if isinstance(error, RecursionError):
        return given.error(f"an expression nests too deeply, as past {MOST_NESTING}")
    return given.error(f"an expression has no finite real value: {error}")


class Scope(NamedTuple):
    """What names mean in a block.

    Attributes:
        fractions: Whether a quotient of integers in an angle is the true one, as in version 2.
        in_a_gate: Whether this is a gate's body. It is evaluated after all else, so it cannot
            read what changes.
    """

    names: ChainMap[str, Meaning]
    version: int
    recording: Recording
    fractions: bool = False
    in_a_gate: bool = False

    @property
    def arithmetic(self) -> Arithmetic:
        return self.recording.arithmetic

    def within(self, names: dict[str, Meaning]) -> "Scope":
        return Scope(self.names.new_child(names), *self[1:])

    def evaluated(self, given: Tree, convert: Callable[[Value], Result], *, whole: bool) -> Result:
        """`convert` of the value. Unless a `whole` number is wanted, `1/2` is likely a slip."""
        try:
            return convert(self._value(given, given.node, whole))
        except (ArithmeticError, ValueError, TypeError, RecursionError) as error:
            raise refusal(given, error) from None

    def unambiguous(self, given: Tree, convert: Callable[[Value], Result]) -> Result:
        """The same for a whole number that must not depend on how unsigned values overflow."""
        arithmetic = self.arithmetic
        arithmetic.overflowed = False
        result = self.evaluated(given, convert, whole=True)
        if arithmetic.overflowed and self.version == 3:
            arithmetic.narrow = True
            narrow = self.evaluated(given, convert, whole=True)
            arithmetic.narrow = False
            if narrow != result:
                raise given.error(
                    "a value here can overflow its size, where Qiskit's types wrap and those of "
                    "the specification widen. Cast the operands to `int`, or the result to its size"
                )
        return result

    def _value(self, given: Tree, node: ast.QASMNode, whole: bool) -> Value:
        match node:
            case ast.IntegerLiteral(place) if 1 <= place <= len(given.numbers):
                return _literal(given.numbers[place - 1])
            case ast.Identifier(name):
                return self._named(given, name)
            case ast.BinaryExpression():
                return self._binary(given, node, whole)
            case ast.UnaryExpression(op, operand):
                value = self._value(given, operand, whole)
                if op.name == "-" and isinstance(value, int | float):
                    return -value
                return self.arithmetic.unary(op.name, value)
            case ast.FunctionCall(ast.Identifier(name), arguments):
                return self._call(given, name, arguments, whole)
            case ast.Cast(kind, argument):
                to = self.type(given.at(kind))
                is_whole = to.kind not in ("float", "complex", "angle")
                return self.arithmetic.cast(self._value(given, argument, is_whole), to)
            case ast.IndexExpression(collection, index):
                return self._bits_of(given, collection, index)
            case ast.IndexedIdentifier(collection, [index]):
                return self._bits_of(given, collection, index)
            case ast.BooleanLiteral(truth):
                return boolean(int(truth))
            case ast.BitstringLiteral(digits, size):
                return Word.of(digits, "bit", size)
            case ast.ImaginaryLiteral(place) if 1 <= place <= len(given.numbers):
                return 1j * _literal(given.numbers[int(place) - 1])
        raise Unreadable("expressions with durations, arrays or `sizeof` are not supported")

    def _named(self, given: Tree, name: str) -> Value:
        meaning = self.names.get(name, _CONSTANTS.get(name))
        if isinstance(meaning, Register) and meaning.kind == "bit" and not self.in_a_gate:
            return self._contents(meaning)
        if isinstance(meaning, Variable) and not (self.in_a_gate and meaning.is_assigned):
            return self._as_operand(meaning.value)
        if meaning is None or isinstance(meaning, Register | Variable):
            fault = "is not known before the run" if name in self.names else "is not defined"
            raise given.error(f"`{name}` {fault}, where a number is needed")
        return meaning

    def _contents(self, register: Register) -> Value:
        bits = tuple(map(self.recording.read, register.members))
        return self._as_operand(Word("bool" if register.single else "bit", bits))

    def _as_operand(self, value: Value) -> Value:
        # In pytket's version 2 a register is an integer, which only an assignment cuts to size.
        if self.version == 2 and isinstance(value, Word) and value.kind == "bit":
            return Word("int", (*value.bits, FALSE))
        return value

    def _bits_of(self, given: Tree, collection: ast.Expression, index: Index) -> Value:
        name = collection.name if isinstance(collection, ast.Identifier) else "this value"
        meaning = self.names.get(name)
        if isinstance(meaning, Register) and meaning.kind == "bit" and not self.in_a_gate:
            # Only the bits that are asked for are read, since a register may be long.
            if meaning.single:
                raise given.error(f"`{name}` has no index")
            size, bit = len(meaning.members), lambda i: self.recording.read(meaning.members[i])
        else:
            value = self._value(given, collection, whole=True)
            word, kind = require_bits(value, "an index"), getattr(meaning, "type", Type("int"))
            is_unsized = word.kind == "int" and (isinstance(value, int) or self.version == 2)
            bits = word.resized(kind.size or MACHINE_SIZE) if is_unsized else word.bits
            size, bit = len(bits), bits.__getitem__
        match index:
            case [ast.Expression() as place]:
                # The index may itself depend on measurements.
                return self.arithmetic.case_by_case(
                    lambda i: boolean(bit(self._in_range(given, name, i, size))),
                    self._value(given, place, whole=True),
                )
        return Word("bit", tuple(map(bit, self.places(given, name, size, index)[0])))

    def _binary(self, given: Tree, node: ast.BinaryExpression, whole: bool) -> Value:
        symbol, arithmetic = node.op.name, self.arithmetic
        a = self._value(given, node.lhs, whole)
        if symbol in ("&&", "||"):
            # a || b is not (not a and not b). The right side is skipped if the left one decides.
            flip = symbol == "||"
            if (both := arithmetic.truth(a) ^ flip) != FALSE:
                right = arithmetic.truth(self._value(given, node.rhs, whole)) ^ flip
                both = arithmetic.decisions.both(both, right)
            return boolean(both ^ flip)
        b = self._value(given, node.rhs, whole)
        if symbol == "/" and not whole and is_integer(a) and is_integer(b):
            return arithmetic.case_by_case(lambda x, y: self._quotient(given.at(node), x, y), a, b)
        if isinstance(a, int | float) and isinstance(b, int | float) and symbol in ON_NUMBERS:
            if symbol == "/" and isinstance(a, int) and isinstance(b, int):
                return quotient(a, b)
            return combined(symbol, a, b)
        if symbol in COMPARISONS:
            _point_out_a_sign(given, node.lhs, a, b)
            _point_out_a_sign(given, node.rhs, b, a)
        return arithmetic.binary(symbol, a, b)

    def _quotient(self, given: Parsed[ast.BinaryExpression], a: int, b: int) -> float:
        """a/b in an angle, where tools disagree on whether integers divide with a remainder."""
        if self.fractions or b == 0:
            return a / b
        if a % b:
            cause = (
                f"{a}/{b} is a division of integers in OpenQASM 3. For a fraction, divide by {b}.0"
            )
            if not all(isinstance(x, ast.IntegerLiteral) for x in (given.node.lhs, given.node.rhs)):
                # Qiskit writes the true quotient of a loop's variable so.
                raise given.error(f"{cause}, and for a whole number put that in `floor`")
            warnings.warn(str(given.error(cause)), stacklevel=2)
        return quotient(a, b)

    def _call(self, given: Tree, name: str, arguments: list[ast.Expression], whole: bool) -> Value:
        if name not in _ARGUMENT_COUNTS:
            raise given.error(f"`{name}` is not a known function")
        if len(arguments) != _ARGUMENT_COUNTS[name]:
            counts = f"{_ARGUMENT_COUNTS[name]} arguments, got {len(arguments)}"
            raise given.error(f"`{name.replace('power', 'pow')}` takes {counts}")
        rounds = name in ("floor", "ceiling")
        # In an angle, floor(i/2) rounds the true quotient. Qiskit and the specification then agree.
        scope = self._replace(fractions=True) if name == "floor" else self
        values = [scope._value(given, argument, whole) for argument in arguments]
        if name in _AS_OPERATORS:
            return self.arithmetic.binary(_AS_OPERATORS[name], *values)
        if name not in FUNCTIONS_OF_A_NUMBER:
            return self.arithmetic.of_bits(name, *values)
        factor = 1.0 if rounds and not whole else 1
        return self.arithmetic.case_by_case(lambda x: function_of(name, x) * factor, *values)

    def value(self, given: Tree) -> Value:
        """Of a gate's argument."""
        return self.evaluated(given, lambda value: value, whole=False)

    def angle(self, given: Tree) -> Real:
        return self.evaluated(given, finite_angle, whole=False)

    def integer(self, given: Tree) -> int:
        value = self.evaluated(given, as_number, whole=True)
        if not isinstance(value, int):
            raise given.error(f"a whole number is needed here, got {value}")
        return value

    def test(self, given: Tree) -> Condition:
        """`TRUE` or `FALSE` if the conditions around this one decide it."""
        return self.unambiguous(given, lambda value: self.decided(self.arithmetic.truth(value)))

    def decided(self, condition: Condition) -> Condition:
        if not self.arithmetic.is_possible(condition):
            return FALSE
        return condition if self.arithmetic.is_possible(condition ^ 1) else TRUE

    def type(self, given: Tree) -> Type:
        node = given.node
        written = getattr(node, "size", None)
        size = None if written is None else self.integer(given.at(written))
        most = MOST_BITS if isinstance(node, ast.BitType) else MOST_INTEGER_BITS - 24
        if size is not None and not 1 <= size <= most:
            raise given.error(f"the size of this type must be from 1 to {most:,}")
        match node:
            case ast.IntType() | ast.UintType():
                return Type("int" if isinstance(node, ast.IntType) else "uint", size)
            case ast.BitType() | ast.BoolType():
                return Type("bit", size) if size else Type("bool")
            case ast.AngleType():
                return Type("angle", size)
            case ast.FloatType() | ast.ComplexType():
                return Type("float" if isinstance(node, ast.FloatType) else "complex")
        raise given.error("arrays, and casts to durations, are not supported")

    def converted(self, given: Tree, to: Type, *, exact: bool = False) -> Value:
        """The value as a variable of that type holds it."""
        convert = self.fitted if exact else self.arithmetic.cast
        if to.kind in ("float", "complex", "angle"):
            return self.evaluated(given, lambda value: convert(value, to), whole=False)
        return self.unambiguous(given, lambda value: convert(value, to))

    def fitted(self, value: Value, to: Type) -> Value:
        """A cast that must not change an integer."""
        if to.kind not in ("int", "uint", "bit"):
            return self.arithmetic.cast(value, to)
        if isinstance(value, jax.Array | complex) or (isinstance(value, float) and value % 1):
            raise Unreadable(f"a whole number is needed for a value of type `{to.kind}`")
        value = int(value) if isinstance(value, float) else value  # An input may be 3.0.
        held = self.arithmetic.cast(value, to)
        if isinstance(value, int) and as_number(held) != value:
            raise Unreadable(f"this value does not fit its type of {to.size or MACHINE_SIZE} bits")
        return held

    def integers(self, given: Tree, size: int | None = None) -> range | list[int]:
        """Of a range, with both its ends, or of a set. A `size` supplies missing ends."""
        node = given.node
        if isinstance(node, ast.DiscreteSet):
            return [self.integer(given.at(value)) for value in node.values]
        if not isinstance(node, ast.RangeDefinition) or not (size or (node.start and node.end)):
            raise given.error("a range with both its ends, or a set, is needed here")
        step = self.integer(given.at(node.step)) if node.step else 1
        if step == 0:
            raise given.error("a range's step must not be 0")
        ends = zip((node.start, node.end), (0, -1)[:: 1 if step > 0 else -1], strict=True)
        first, last = (self.integer(given.at(end)) if end else default for end, default in ends)
        if size:
            first, last = (end + size if -size <= end < 0 else end for end in (first, last))
        return range(first, last + (1 if step > 0 else -1), step)

    def _in_range(self, given: Tree, name: str, place: object, size: int) -> int:
        if not isinstance(place, int):
            raise given.error(f"a whole number is needed here, got {place}")
        if not (-size if self.version == 3 else 0) <= place < size:
            shown = place if abs(place) < 1e30 else "…"
            raise given.error(f"`{name}[{shown}]` is out of range: `{name}` has size {size}")
        return place % size

    def places(self, given: Tree, name: str, size: int, index: Index) -> tuple[Sequence[int], bool]:
        """Those that an index picks of `size`, and whether it is a single number."""
        if isinstance(index, list) and len(index) != 1:
            raise given.error(f"`{name}` has only one index")
        node = index[0] if isinstance(index, list) else index
        if not isinstance(node, ast.RangeDefinition | ast.DiscreteSet):
            return [self._in_range(given, name, self.integer(given.at(node)), size)], True
        if not (places := self.integers(given.at(node), size)):
            raise given.error(f"this slice of `{name}` is empty")
        return [self._in_range(given, name, place, size) for place in places], False

    def register(self, given: Tree, kind: str | None) -> Register:
        """Of that `kind`, "qubit" or "bit", or of either."""
        match given.node:
            case ast.Identifier(name):
                return self._declared(given, name, kind)
            case ast.IndexedIdentifier(ast.Identifier(name), [index]):
                return self._indexed(given, self._declared(given, name, kind), name, index)
            case ast.IndexExpression(ast.Identifier(name), index):
                return self._indexed(given, self._declared(given, name, kind), name, index)
            case ast.Concatenation(left, right):
                first = self.register(given.at(left), kind)
                members = first.members + self.register(given.at(right), first.kind).members
                if len(members) > MOST_BITS:
                    raise given.error(f"an alias is past the limit of {MOST_BITS:,} members")
                return Register(first.kind, members, single=False)
        raise given.error(f"a {kind or 'qubit'}, or a register of them, is needed here")

    def _declared(self, given: Tree, name: str, kind: str | None) -> Register:
        register = self.names.get(name)
        if register is None:
            raise given.error(f"the register `{name}` is not declared")
        if not isinstance(register, Register) or kind not in (None, register.kind):
            raise given.error(f"`{name}` is not a register of {kind or 'qubit'}s")
        return register

    def _indexed(self, given: Tree, register: Register, name: str, index: Index) -> Register:
        if register.single:
            raise given.error(f"`{name}` has no index")
        places, single = self.places(given, name, len(register.members), index)
        return Register(register.kind, tuple(register.members[p] for p in places), single)


def finite_angle(value: Value) -> Real:
    radians = value if type(value) is float else as_real(value)
    if isinstance(radians, float) and not abs(radians) < 1e300:
        raise Unreadable("an angle is not finite")
    return radians


def _point_out_a_sign(given: Tree, node: ast.Expression, value: Value, other: Value) -> None:
    """Examples in the specification itself test `int[2](c) == 3`, and mean `uint`."""
    is_signed = isinstance(node, ast.Cast) and isinstance(value, Word) and value.kind == "int"
    if is_signed and isinstance(value, Word) and isinstance(other, int):
        size = len(value.bits)
        if getattr(getattr(node, "type", None), "size", None) and other >> (size - 1) == 1:
            cause = f"an `int[{size}]` is signed, and never reaches {other}. A `uint[{size}]` does"
            warnings.warn(str(given.error(cause)), stacklevel=2)
