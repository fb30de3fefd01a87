"""Operators and casts, on values that may depend on measurements.

Comparisons, sums and bitwise operators work bit by bit, as an adder does. Everything else is
evaluated for each value that its operands can take.
"""

import itertools
import operator
from collections.abc import Callable, Sequence

import jax

from .decisions import FALSE, TRUE, Condition, Decisions
from .source import Unreadable
from .values import (
    MACHINE_SIZE,
    MOST_INTEGER_BITS,
    ON_NUMBERS,
    Cases,
    Kind,
    Number,
    TracedAngle,
    Type,
    Value,
    Word,
    as_angle,
    as_number,
    as_real,
    boolean,
    combined,
    is_angle,
    quotient,
)

COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_BITWISE = ("&", "|", "^")
_MOST_CASES = 1024

Bits = tuple[Condition, ...]


def _as_word(value: int | Word) -> Word:
    return value if isinstance(value, Word) else Word.of(value)


def _aligned(a: Word, b: Word) -> tuple[Bits, Bits]:
    """In two's complement, with room for the sign and for the carry of a sum."""
    size = max(len(a.bits), len(b.bits)) + 2
    return a.resized(size), b.resized(size)


def _shortest(bits: Bits) -> int | Word:
    """The integer of these bits in two's complement."""
    size = len(bits)
    while size > 1 and bits[size - 1] == bits[size - 2]:
        size -= 1
    word = Word("int", bits[:size])
    return word.integer if word.is_known else word


def _unsigned_type(*operands: int | Word) -> tuple[Kind, int] | None:
    """The type that unsigned operands share. A plain integer takes it if it fits."""
    words = [x for x in operands if isinstance(x, Word)]
    if not words or any(word.kind == "int" for word in words):
        return None
    widest = max(words, key=lambda word: (len(word.bits), word.kind != "bool"))
    size = len(widest.bits)
    return None if any(isinstance(x, int) and x >> size for x in operands) else (widest.kind, size)


def require_bits(value: Value, what: str) -> Word:
    if not isinstance(value, int | Word):
        raise Unreadable(f"{what} needs bits, an integer, or an `angle` that is not traced")
    return _as_word(value)


class Arithmetic:
    """The operators of one program.

    Attributes:
        path: The condition under which the present statement runs.
        unmeasured: The contents of bits at the start. They are 0, but a plain test of one stays in
            the circuit, which may be put after another that measures into it.
        narrow: Whether a result keeps the size of its unsigned operands, as in Qiskit, or is
            promoted to `int`, as in the specification and in C.
        overflowed: Set when that made a difference on the way.
    """

    def __init__(self) -> None:
        self.decisions = Decisions()
        self.path: Condition = TRUE
        self.unmeasured: set[Condition] = set()
        self.narrow = self.overflowed = False

    def settled(self, word: Word) -> Word:
        """With 0 for the bits that were never measured."""
        bits = tuple(bit & 1 if bit & ~1 in self.unmeasured else bit for bit in word.bits)
        return Word(word.kind, bits, word.constant)

    def is_possible(self, condition: Condition) -> bool:
        return self.decisions.both(condition, self.path) != FALSE

    def truth(self, value: Value) -> Condition:
        if isinstance(value, Word):
            return self.decisions.any_of(value.bits)
        if isinstance(value, jax.Array | TracedAngle):
            raise Unreadable("a condition cannot depend on an input that is traced")
        if isinstance(value, Cases):
            return self.decisions.any_of(case for case, x in value.values if self.truth(x))
        return TRUE if value else FALSE

    def _cases_of(self, value: Value) -> Sequence[tuple[Condition, Number]]:
        if isinstance(value, Cases):
            return value.values
        if not isinstance(value, Word) or value.is_known:
            return [(TRUE, as_number(value))]
        found: list[tuple[Condition, Bits]] = [(TRUE, ())]
        for bit in self.settled(value).bits:
            split = [
                (self.decisions.both(case, bit ^ 1 ^ digit), (*digits, digit))
                for case, digits in found
                for digit in (0, 1)
            ]
            found = [pair for pair in split if self.is_possible(pair[0])]
            self._require_few(len(found))
        return [(case, as_number(Word(value.kind, digits))) for case, digits in found]

    def _require_few(self, count: int) -> None:
        if count > _MOST_CASES:
            raise Unreadable(
                f"this depends on too many measured bits: its operands are past the limit of "
                f"{_MOST_CASES:,} values"
            )

    def cases(self, values: Sequence[Value]) -> list[tuple[Condition, tuple[Number, ...]]]:
        """Every way in which the values can come out together, with its condition."""
        found: list[tuple[Condition, tuple[Number, ...]]] = [(TRUE, ())]
        for value in values:
            pairs, found = itertools.product(found, self._cases_of(value)), []
            for (earlier, numbers), (own, number) in pairs:
                if self.is_possible(case := self.decisions.both(earlier, own)):
                    found.append((case, (*numbers, number)))
                    self._require_few(len(found))
        return found

    def case_by_case(self, function: Callable[..., Value], *values: Value) -> Value:
        """A function of plain numbers, at any values."""
        if not any(isinstance(value, Word | Cases) for value in values):
            return function(*map(as_number, values))
        return self.joined([(case, function(*numbers)) for case, numbers in self.cases(values)])

    def joined(self, options: list[tuple[Condition, Value]]) -> Value:
        """The value that is each option under its condition. These exclude each other."""
        if len(options) == 1:
            return options[0][1]
        both = self.decisions.both
        words = [self.settled(_as_word(x)) for _, x in options if isinstance(x, int | Word)]
        if len(words) < len(options):
            return self._listed(options)
        size, kind = max(len(word.bits) for word in words), words[0].kind
        if any(word.kind != kind for word in words):
            size, kind = size + 1, "int"
        conditions = [condition for condition, _ in options]
        columns = zip(*(word.resized(size) for word in words), strict=True)
        return Word(kind, tuple(self.decisions.any_of(map(both, conditions, c)) for c in columns))

    def _listed(self, options: list[tuple[Condition, Value]]) -> Cases:
        if any(isinstance(value, TracedAngle) for _, value in options):
            raise Unreadable("an `angle` cannot depend on both a measurement and a traced input")
        logic, found = self.decisions, dict[object, tuple[Condition, Number]]()
        for outer, value in options:
            for inner, number in self._cases_of(value):
                # Equal numbers make one case. Traced ones cannot be compared.
                key = (id(number),) if isinstance(number, jax.Array) else number
                earlier = found[key][0] if key in found else FALSE
                found[key] = (logic.either(earlier, logic.both(outer, inner)), number)
        self._require_few(len(found))
        return Cases(tuple(found.values()))

    def cast(self, value: Value, to: Type) -> Value:
        """As in C, an integer wraps to its size and a float loses its fraction."""
        kind, size = to
        if kind == "bool":
            return boolean(self.truth(value))
        if kind == "complex":
            return self.case_by_case(lambda x: x + 0j, value)
        if kind == "float":
            return self.case_by_case(as_real, value)
        if kind == "angle":
            return self._as_angle(value, size or MACHINE_SIZE)
        if isinstance(value, jax.Array | TracedAngle):
            raise Unreadable(f"an input that is traced cannot be converted to `{kind}`")
        if is_angle(value) and kind != "bit":
            raise Unreadable(
                f"an `angle` cannot be converted to `{kind}`. Convert it to bits first"
            )
        if not isinstance(value, int | Word):
            if kind == "bit":
                raise Unreadable("a `float` cannot be converted to bits")
            value = self.case_by_case(lambda x: int(as_real(x)), value)
        bits = require_bits(value, "a cast").resized(size or MACHINE_SIZE)
        return Word(kind, bits) if size else _shortest(bits + (FALSE,) * (kind == "uint"))

    def _as_angle(self, value: Value, size: int) -> Value:
        if not isinstance(value, Word) or value.kind not in ("angle", "bit"):
            return self.case_by_case(lambda x: as_angle(as_real(x), size), value)
        bits, extra = value.bits, len(value.bits) - size
        if value.kind == "bit" and extra:
            raise Unreadable(f"{len(bits)} bits cannot be converted to an `angle` of {size}")
        if extra <= 0:
            return Word("angle", (FALSE,) * -extra + bits)
        # Round up past a half, and at a half if that makes the last bit even.
        logic, kept = self.decisions, bits[extra:]
        up = logic.both(bits[extra - 1], logic.any_of((*bits[: extra - 1], kept[0])))
        return Word("angle", self._sum(kept, (FALSE,) * size, up))

    def _sum(self, a: Bits, b: Bits, carry: Condition = FALSE) -> Bits:
        """By a ripple-carry adder."""
        logic, bits = self.decisions, []
        for x, y in zip(a, b, strict=True):
            odd = logic.differ(x, y)
            bits.append(logic.differ(odd, carry))
            carry = logic.choice(odd, carry, x)
        return tuple(bits)

    def unary(self, symbol: str, value: Value) -> Value:
        if symbol == "!":
            return boolean(self.truth(value) ^ 1)
        if symbol == "-":
            if isinstance(value, Word | TracedAngle):
                return self.binary("-", 0, value)
            return self.case_by_case(operator.neg, value)
        word = require_bits(value, "`~`")
        # Qiskit writes a number of a few bits as a bare literal, whose size is then lost.
        self.overflowed |= isinstance(value, int)
        inverted = tuple(bit ^ 1 for bit in word.bits)
        return _shortest(inverted) if word.kind == "int" else Word(word.kind, inverted)

    def binary(self, symbol: str, a: Value, b: Value) -> Value:
        """Any operator but `&&` and `||`. Integers are divided as integers."""
        if symbol in ("<<", ">>"):
            return self.case_by_case(lambda distance: self._shifted(symbol, a, distance), b)
        if is_angle(a) or is_angle(b):
            return self._of_angles(symbol, a, b)
        if isinstance(a, int | Word) and isinstance(b, int | Word):
            return self._of_integers(symbol, a, b)
        return self._of_numbers(symbol, a, b)

    def _of_numbers(self, symbol: str, a: Value, b: Value) -> Value:
        def compared(x: Number, y: Number) -> Word:
            return boolean(self.truth(getattr(operator, COMPARISONS[symbol])(x, y)))

        if symbol in COMPARISONS:
            return self.case_by_case(compared, a, b)
        if symbol not in ON_NUMBERS:
            raise Unreadable(f"`{symbol}` needs bits or integers")
        return self.case_by_case(lambda x, y: combined(symbol, x, y), a, b)

    def _shifted(self, symbol: str, value: Value, distance: Number) -> Value:
        word = require_bits(value, f"`{symbol}`")
        if not isinstance(distance, int) or not 0 <= distance <= MOST_INTEGER_BITS:
            raise Unreadable(f"a shift must be by 0 to {MOST_INTEGER_BITS:,} places")
        is_sized = word.kind not in ("int", "bool")
        size = len(word.bits) if is_sized else len(word.bits) + distance + 1
        bits = word.resized(size + distance)
        bits = ((FALSE,) * distance + bits)[:size] if symbol == "<<" else bits[distance:]
        if is_sized:
            return Word(word.kind, bits)
        self.overflowed |= isinstance(value, int) and symbol == "<<"
        return self._bounded(_shortest(bits))

    def _bounded(self, value: int | Word) -> int | Word:
        if len(_as_word(value).bits) > MOST_INTEGER_BITS:
            raise OverflowError("it overflows")
        return value

    def _of_integers(self, symbol: str, a: int | Word, b: int | Word) -> Value:
        if self.narrow:
            a, b = self._narrowed(a, b), self._narrowed(b, a)
        x, y = _as_word(a), _as_word(b)
        is_plain_test = symbol in ("==", "!=") and (x.is_known or y.is_known)
        if not is_plain_test and symbol not in ("&", "|"):
            x, y = self.settled(x), self.settled(y)
        if symbol in COMPARISONS:
            return boolean(self._compared(symbol, x, y))
        unsigned = _unsigned_type(a, b)
        if symbol in _BITWISE:
            logic = self.decisions
            gate = {"&": logic.both, "|": logic.either, "^": logic.differ}[symbol]
            bits = tuple(map(gate, *_aligned(x, y)))
            return Word(unsigned[0], bits[: unsigned[1]]) if unsigned else _shortest(bits)
        exact = self._exact(symbol, x, y)
        if not unsigned or unsigned[0] == "bool" or x.constant or y.constant:
            return exact
        if not isinstance(exact, int | Word):
            return exact
        (kind, size), word = unsigned, _as_word(exact)
        overflows = self.is_possible(
            self.decisions.any_of(word.resized(len(word.bits) + size)[size:])
        )
        self.overflowed |= overflows
        return exact if overflows and not self.narrow else Word(kind, word.resized(size))

    def _narrowed(self, value: int | Word, other: int | Word) -> int | Word:
        """An integer in the size of the unsigned operand that it meets."""
        is_unsigned = isinstance(other, Word) and other.kind in ("bit", "uint")
        if not is_unsigned or _as_word(other).constant or _as_word(value).kind != "int":
            return value
        return Word("uint", _as_word(value).resized(len(_as_word(other).bits)))

    def _compared(self, symbol: str, a: Word, b: Word) -> Condition:
        logic, (x, y) = self.decisions, _aligned(*((b, a) if symbol in (">", "<=") else (a, b)))
        if symbol in ("==", "!="):
            return logic.any_of(map(logic.differ, x, y)) ^ (symbol == "==")
        # x < y if x − y is negative. The highest bit in which they differ decides.
        less = FALSE
        for left, right in zip((*x[:-1], y[-1]), (*y[:-1], x[-1]), strict=True):
            less = logic.choice(logic.differ(left, right), right, less)
        return less ^ (symbol in ("<=", ">="))

    def _exact(self, symbol: str, a: Word, b: Word) -> Value:
        """Arithmetic on integers of unlimited size."""
        if symbol in ("+", "-"):
            (x, y), minus = _aligned(a, b), int(symbol == "-")
            # −y is its inverted bits plus one.
            return self._bounded(_shortest(self._sum(x, tuple(bit ^ minus for bit in y), minus)))
        if symbol == "/":
            return self.case_by_case(quotient, a, b)
        return self._of_numbers(symbol, a, b)

    def _of_angles(self, symbol: str, a: Value, b: Value) -> Value:
        """Angles add as unsigned integers do, and so they wrap."""
        sizes = [
            x.size if isinstance(x, TracedAngle) else len(require_bits(x, "an angle").bits)
            for x in (a, b)
            if is_angle(x)
        ]
        size, (angle, other) = max(sizes), (a, b) if is_angle(a) else (b, a)
        scales = len(sizes) == 1 and isinstance(other, int | Word)
        scales &= symbol == "*" or (symbol == "/" and angle is a)
        divides = symbol == "/" and len(sizes) == 2
        if not (scales or divides or symbol in ("+", "-", *COMPARISONS, *_BITWISE)):
            # The specification leaves these undefined, and the angle counts as its radians.
            return self._of_numbers(symbol, a, b)
        a, b = (angle, other) if scales else (self._as_angle(a, size), self._as_angle(b, size))
        if not isinstance(a, Word) or not isinstance(b, int | Word):
            value = self._of_numbers(symbol, a, b)
            return self.cast(value, Type("uint") if divides else Type("angle", size))
        result = self._of_integers(symbol, _shortest((*a.bits, FALSE)), self._units(b))
        if divides:
            return self.cast(result, Type("uint", size))
        is_test = symbol in COMPARISONS
        return result if is_test else Word("angle", require_bits(result, symbol).resized(size))

    def _units(self, value: int | Word) -> int | Word:
        word = _as_word(value)
        return _shortest(word.resized(len(word.bits) + 1))

    def of_bits(self, name: str, value: Value, *distance: Value) -> Value:
        """`popcount`, `rotl` or `rotr`."""
        word = require_bits(value, f"`{name}`")
        if name == "popcount":
            count: Value = 0
            for bit in word.resized(MACHINE_SIZE) if word.kind == "int" else word.bits:
                count = self.binary("+", count, boolean(bit)) if bit else count
            return count
        if word.kind == "int":
            raise Unreadable(f"`{name}` needs an unsigned value with a size, such as a `uint[8]`")

        def rotated(places: Number) -> Word:
            cut = operator.index(places) * (-1 if name == "rotl" else 1) % len(word.bits)  # type: ignore[arg-type]
            return Word(word.kind, word.bits[cut:] + word.bits[:cut])

        return self.case_by_case(rotated, *distance)
