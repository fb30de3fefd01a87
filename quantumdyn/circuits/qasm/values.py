"""The classical values of OpenQASM 3, and the operations on plain numbers."""

import cmath
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from .decisions import TRUE, Condition
from .source import Unreadable

Kind: TypeAlias = Literal["bool", "bit", "uint", "int", "angle"]
# A JAX array stands for an input that is being traced.
Real: TypeAlias = float | jax.Array
Number: TypeAlias = int | complex | Real

MACHINE_SIZE = 64  # of an `int`, a `uint` or an `angle` that is declared without one
MOST_INTEGER_BITS = 1024


class Type(NamedTuple):
    """A single `bit` is a "bool", and "bit" is a register."""

    kind: Kind | Literal["float", "complex"]
    size: int | None = None


@dataclass(frozen=True, slots=True)
class Word:
    """A value that is held in bits, the lowest first. Each is the condition under which it is 1.

    An "int" is in two's complement, and an "angle" of n bits counts units of 2π/2ⁿ, so that its
    arithmetic is exact and wraps by itself. `constant` marks a `const` or a loop's variable.
    """

    kind: Kind
    bits: tuple[Condition, ...]
    constant: bool = False

    @classmethod
    def of(cls, value: int, kind: Kind = "int", size: int | None = None) -> "Word":
        size = value.bit_length() + 1 if size is None else size
        return cls(kind, tuple(value >> place & 1 for place in range(size)))

    @property
    def is_known(self) -> bool:
        return max(self.bits, default=0) <= TRUE

    @property
    def integer(self) -> int:
        """Of one that is known."""
        unsigned = sum(bit << place for place, bit in enumerate(self.bits))
        return unsigned - (self.bits[-1] << len(self.bits) if self.kind == "int" else 0)

    def resized(self, size: int) -> tuple[Condition, ...]:
        """The lowest bits, padded so that the integer stays the same."""
        padding = self.bits[-1] if self.kind == "int" else 0
        return self.bits[:size] + (padding,) * (size - len(self.bits))


@dataclass(frozen=True, slots=True, eq=False)
class TracedAngle:
    """An `angle` whose bits are not known, since it comes from a traced input."""

    radians: jax.Array
    size: int

    @classmethod
    def of(cls, radians: Real, size: int) -> "TracedAngle":
        exact, unit = jnp.asarray(radians), math.tau / 2**size
        if unit > jnp.finfo(exact.dtype).eps:
            # The derivative is that of the angle before rounding, and not the staircase's 0.
            rounded = jax.lax.stop_gradient(jnp.round(exact / unit) % 2.0**size * unit)
            return cls(rounded + (exact - jax.lax.stop_gradient(exact)), size)
        return cls(exact % math.tau, size)


@dataclass(frozen=True, slots=True, eq=False)
class Cases:
    """A real number that depends on measurements, as its value under each condition."""

    values: tuple[tuple[Condition, Number], ...]


Value: TypeAlias = Number | Word | TracedAngle | Cases


def boolean(condition: Condition) -> Word:
    return Word("bool", (condition,))


def is_angle(value: Value) -> bool:
    return isinstance(value, TracedAngle) or (isinstance(value, Word) and value.kind == "angle")


def as_number(value: Value) -> Number:
    """Of a value that is known while reading. An angle is in radians."""
    if isinstance(value, TracedAngle):
        return value.radians
    if isinstance(value, Cases) or (isinstance(value, Word) and not value.is_known):
        raise Unreadable("a value that depends on a measurement cannot be used here")
    if isinstance(value, Word):
        is_whole = value.kind != "angle"
        return value.integer if is_whole else value.integer / 2 ** len(value.bits) * math.tau
    return value


def as_real(value: Value) -> Real:
    number = as_number(value)
    if isinstance(number, complex):
        raise Unreadable("a real number is needed here, got a complex one")
    return number if isinstance(number, jax.Array) else float(number)


def as_angle(radians: Real, size: int) -> Word | TracedAngle:
    """The nearest angle modulo 2π, with ties to an even last bit, as the specification asks."""
    if isinstance(radians, jax.Array):
        return TracedAngle.of(radians, size)
    return Word.of(round(math.fmod(radians, math.tau) / math.tau * 2**size), "angle", size)


def _remainder(a: Number, b: Number) -> Number:
    # As in C, it has the sign of `a`.
    return operator.mod(abs(a), abs(b)) * (1 - 2 * (as_real(a) < 0))


def _power(a: Number, b: Number) -> Number:
    if not (isinstance(a, int | float) and isinstance(b, int | float)):
        return operator.pow(a, b)
    # This fails at once where exact integers would grow without end.
    power = math.pow(a, b)
    return a**b if isinstance(a, int) and isinstance(b, int) and b >= 0 else power


def quotient(a: int, b: int) -> int:
    """Rounded towards 0, as in C."""
    if b == 0:
        raise ZeroDivisionError("division by zero")
    return abs(a) // abs(b) * (1 if a * b >= 0 else -1)


ON_NUMBERS: dict[str, Callable[[Number, Number], Number]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": _remainder,
    "**": _power,
}


def combined(symbol: str, a: Number, b: Number) -> Number:
    value = ON_NUMBERS[symbol](a, b)
    if isinstance(value, int | float) and not math.isfinite(value):
        raise OverflowError("it overflows")
    return value


# By their names in the specification and in what Qiskit and Braket write, and then in `math`.
_ANALYTIC = {name: name for name in ("sin", "cos", "tan", "exp", "log", "sqrt")} | {"ln": "log"}
_ANALYTIC |= {f"{a}{f}": f"a{f}" for f in ("sin", "cos", "tan") for a in ("a", "arc")}
_ROUNDING = {"floor": "floor", "ceiling": "ceil"}
_OTHERS: dict[str, Callable[[Number], Number]] = {
    **dict.fromkeys(("abs", "Abs"), operator.methodcaller("__abs__")),
    "sign": lambda x: 1.0 * (as_real(x) > 0) - 1.0 * (as_real(x) < 0),
    "conj": operator.methodcaller("conjugate"),
    "real": lambda x: x.real * 1.0,
    "imag": lambda x: x.imag * 1.0,
}
FUNCTIONS_OF_A_NUMBER = {*_ANALYTIC, *_ROUNDING, *_OTHERS}


def function_of(name: str, x: Number) -> Number:
    if name in _OTHERS:
        return _OTHERS[name](x)
    library = jnp if isinstance(x, jax.Array) else cmath if isinstance(x, complex) else math
    if name in _ROUNDING:
        return getattr(library, _ROUNDING[name])(as_real(x))
    return getattr(library, _ANALYTIC[name])(x)
