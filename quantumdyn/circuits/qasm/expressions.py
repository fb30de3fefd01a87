"""The values of expressions: numbers, registers and conditions."""

import math
import operator
import warnings
from collections import ChainMap
from typing import Any, NamedTuple

import jax.numpy as jnp
from openqasm3 import ast

from ..._arrays import is_traced
from .parsing import Parsed
from .source import MOST_BITS, MOST_NESTING, QasmError

_CONSTANTS = {"pi": math.pi, "π": math.pi, "tau": math.tau, "τ": math.tau}
_CONSTANTS |= {"euler": math.e, "ℇ": math.e}
_FUNCTIONS = {name: name for name in ("sin", "cos", "tan", "exp", "log", "sqrt", "floor")}
_FUNCTIONS |= {f"{a}{f}": f"a{f}" for f in ("sin", "cos", "tan") for a in ("a", "arc")}
_FUNCTIONS |= {"ln": "log", "ceiling": "ceil"}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ARITHMETIC |= {"%": lambda a, b: abs(a) % abs(b) * (1 - 2 * (a < 0)), "**": operator.pow}


class Register(NamedTuple):
    """Qubits or bits by their numbers in the circuit. One that is `single` is no array."""

    kind: str
    members: tuple[int, ...]
    single: bool


class Test(NamedTuple):
    """That the bits have these values, or if `negated` that they have not."""

    values: dict[int, int]
    negated: bool = False

    def opposite(self) -> "Test":
        if len(self.values) == 1 and not self.negated:
            return Test({bit: 1 - value for bit, value in self.values.items()})
        return Test(self.values, not self.negated)


_NEVER = Test({}, negated=True)


def _literal(text: str) -> int | float:
    if text.isdigit():
        return int(text)
    return int(text, 0) if text[1:2] in tuple("xXbBoO") else float(text)


def _quotient(given: Parsed, a: int, b: int, whole: bool) -> int:
    if a % b and not whole:
        cause = f"{a}/{b} is a division of integers in OpenQASM 3. For a fraction, divide by {b}.0"
        if not all(isinstance(x, ast.IntegerLiteral) for x in (given.node.lhs, given.node.rhs)):
            # Qiskit writes the true quotient of a loop's variable so.
            raise given.error(f"{cause}, and for a whole number put that in `floor`")
        warnings.warn(str(given.error(cause)), stacklevel=2)
    return abs(a) // abs(b) * (1 if a * b >= 0 else -1)


class Scope(NamedTuple):
    """`names` holds numbers and registers."""

    names: ChainMap[str, Any]
    version: int

    def within(self, names: dict[str, Any]) -> "Scope":
        return Scope(self.names.new_child(names), self.version)

    def number(self, given: Parsed, *, whole: bool = False) -> Any:
        """An int, a float, or a traced input."""
        try:
            return self._number(given, given.node, whole)
        except QasmError:
            raise
        except (ArithmeticError, ValueError) as error:
            raise given.error(f"an expression has no finite real value: {error}") from None
        except RecursionError:
            raise given.error(f"an expression nests too deeply, as past {MOST_NESTING}") from None

    def _number(self, given: Parsed, node: Any, whole: bool) -> Any:
        match node:
            case ast.IntegerLiteral(place) if 1 <= place <= len(given.numbers):
                return _literal(given.numbers[place - 1])
            case ast.BooleanLiteral(digits) | ast.BitstringLiteral(digits):
                return int(digits)
            case ast.Identifier(name):
                value = self.names.get(name, _CONSTANTS.get(name))
                if value is None or isinstance(value, Register):
                    fault = (
                        "is not known before the run" if name in self.names else "is not defined"
                    )
                    raise given.error(f"`{name}` {fault}, where a number is needed")
                return value
            case ast.UnaryExpression(op, operand) if op.name == "-":
                return -self._number(given, operand, whole)
            case ast.BinaryExpression(op, left, right) if op.name in _ARITHMETIC:
                a, b = self._number(given, left, whole), self._number(given, right, whole)
                if op.name == "/" and type(a) is type(b) is int and self.version == 3 and b:
                    return _quotient(given.at(node), a, b, whole)
                return self._combined(op.name, a, b)
            case ast.FunctionCall(ast.Identifier(name), [argument]) if name in _FUNCTIONS:
                x = self._number(given, argument, whole)
                value = getattr(jnp if is_traced(x) else math, _FUNCTIONS[name])(x)
                return value if whole else value * 1.0
            case ast.FunctionCall(ast.Identifier(name)):
                raise given.error(f"`{name}` is not a known function of one number")
        raise given.error(
            "this expression is not supported. Numbers, + - * / % and powers are, and the usual "
            "functions"
        )

    def _combined(self, symbol: str, a: Any, b: Any) -> Any:
        are_integers = type(a) is type(b) is int
        if symbol == "**" and not is_traced((a, b)):
            # This fails at once where exact integers would grow without end.
            power = math.pow(a, b)
            return a**b if are_integers and b >= 0 else power
        value = _ARITHMETIC[symbol](a, b)
        if type(value) in (int, float) and not math.isfinite(value):
            raise OverflowError("it overflows")
        return value

    def angle(self, given: Parsed) -> Any:
        value = self.number(given)
        if type(value) not in (int, float):
            return value
        if not abs(value) < 1e300:
            raise given.error("an angle is not finite")
        return float(value)

    def integer(self, given: Parsed) -> int:
        value = self.number(given, whole=True)
        if type(value) is not int:
            raise given.error(f"a whole number is needed here, got {value}")
        return value

    def typed(self, given: Parsed, kind: Any, value: Any) -> Any:
        """`value` as a variable of that type holds it."""
        size = self.integer(given.at(kind.size)) if getattr(kind, "size", None) else 64
        size = min(max(size, 1), 64)
        if isinstance(kind, ast.FloatType):
            return value * 1.0
        if isinstance(kind, ast.AngleType):
            unit = math.tau / 2**size
            return (value if size > 52 else (value / unit + 0.5) // 1 * unit) % math.tau
        least = -(2 ** (size - 1)) if isinstance(kind, ast.IntType) else 0
        if not isinstance(kind, ast.IntType | ast.UintType) or type(value) is not int:
            raise given.error("a value must be a whole `int`, a `float` or an `angle`")
        if not least <= value < least + 2**size:
            raise given.error(f"this value does not fit its type of {size} bits")
        return value

    def integers(self, given: Parsed, size: int | None = None) -> range | list[int]:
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

    def register(self, given: Parsed, kind: str | None) -> Register:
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

    def _declared(self, given: Parsed, name: str, kind: str | None) -> Register:
        register = self.names.get(name)
        if register is None:
            raise given.error(f"the register `{name}` is not declared")
        if not isinstance(register, Register) or kind not in (None, register.kind):
            raise given.error(f"`{name}` is not a register of {kind or 'qubit'}s")
        return register

    def _indexed(self, given: Parsed, register: Register, name: str, index: Any) -> Register:
        size = len(register.members)
        if register.single or (isinstance(index, list) and len(index) != 1):
            raise given.error(f"`{name}` has {'no' if register.single else 'only one'} index")
        node = index[0] if isinstance(index, list) else index
        single = not isinstance(node, ast.RangeDefinition | ast.DiscreteSet)
        places = [self.integer(given.at(node))] if single else self.integers(given.at(node), size)
        for place in places:
            if not (-size if self.version == 3 else 0) <= place < size:
                shown = place if abs(place) < 1e30 else "…"
                raise given.error(f"`{name}[{shown}]` is out of range: `{name}` has size {size}")
        if not places:
            raise given.error(f"this slice of `{name}` is empty")
        return Register(register.kind, tuple(register.members[p] for p in places), single)

    def test(self, given: Parsed) -> Test:
        match given.node:
            case ast.UnaryExpression(op, operand) if op.name == "!" or (
                op.name == "~" and self.register(given.at(operand), "bit").single
            ):
                return self.test(given.at(operand)).opposite()
            case ast.BinaryExpression(op, left, right) if op.name in ("==", "!="):
                test = self._equality(given.at(left), given.at(right))
                return test if op.name == "==" else test.opposite()
            case ast.BinaryExpression(op, left, right) if op.name in ("&&", "||") or (
                op.name in ("&", "|")
                and all(self.register(given.at(x), "bit").single for x in (left, right))
            ):
                a, b = self.test(given.at(left)), self.test(given.at(right))
                a, b = (a, b) if "&" in op.name else (a.opposite(), b.opposite())
                if not a.negated and not b.negated:
                    agree = a.values | b.values == b.values | a.values
                    both = Test(a.values | b.values) if agree else _NEVER
                    return both if "&" in op.name else both.opposite()
            case ast.BooleanLiteral(value):
                return Test({}, negated=not value)
            case ast.Identifier() | ast.IndexExpression() | ast.IndexedIdentifier():
                return Test(dict.fromkeys(self.register(given, "bit").members, 0)).opposite()
        raise given.error(
            "this condition is not supported. A bit, `!`, `==` and `!=` with a number are, as are "
            "`&&` of equalities and `||` of bits or inequalities"
        )

    def _equality(self, left: Parsed, right: Parsed) -> Test:
        if isinstance(left.node, ast.IntegerLiteral | ast.BooleanLiteral | ast.BitstringLiteral):
            left, right = right, left
        bits, value = self.register(left, "bit").members, self.integer(right)
        if len(set(bits)) < len(bits):
            raise left.error("a condition must test different bits")
        if value < 0 or value >> len(bits):
            return _NEVER
        return Test({bit: value >> place & 1 for place, bit in enumerate(bits)})
