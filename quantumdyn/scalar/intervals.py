"""Interval arithmetic, with slopes (Moore, Kearfott and Cloud, Introduction to Interval Analysis).

An `Enclosure` holds all that a quantity and its slope can be during a step. It also counts the
quantity's *turn*: how many of its own time scales the step covers. A sine turns by its radians, an
exponential by its e-foldings, and 1/x by the logarithm of the change in x. A turn never depends on
an amplitude, so a weak pulse beside a strong drive counts as much as a strong one. While the turn
is a few at most, samples of the step cannot miss a feature.

Ends are not rounded outward: they choose steps, and need not be right to the last digit.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

Curve = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Interval:
    low: Array
    high: Array

    @classmethod
    def spanning(cls, *values: Array) -> "Interval":
        """The least that holds these values, NaNs apart."""
        return cls(functools.reduce(jnp.fmin, values), functools.reduce(jnp.fmax, values))

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __mul__(self, other: "Interval") -> "Interval":
        corners = [a * b for a in self._ends for b in other._ends]
        # An end that has overflowed, times zero, is zero.
        return Interval.spanning(*(jnp.where(jnp.isnan(x), 0, x) for x in corners))

    @property
    def _ends(self) -> tuple[Array, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    @property
    def width(self) -> Array:
        return self.high - self.low

    @property
    def is_zero(self) -> Array:
        return (self.low == 0) & (self.high == 0)

    @property
    def straddles_zero(self) -> Array:
        return (self.low < 0) & (self.high > 0)

    def magnitude(self) -> "Interval":
        nearest = jnp.maximum(jnp.maximum(self.low, -self.high), 0)
        return Interval(nearest, jnp.maximum(self.high, -self.low))

    def through(self, f: Curve) -> "Interval":
        """Its image under a monotonic function."""
        return Interval.spanning(f(self.low), f(self.high))

    def map(self, f: Curve) -> "Interval":
        """Its image under a function that never decreases."""
        return Interval(f(self.low), f(self.high))

    def reciprocal(self) -> "Interval":
        low = jnp.where((self.low < 0) & (self.high >= 0), -np.inf, 1 / self.high)
        return Interval(low, jnp.where((self.low <= 0) & (self.high > 0), np.inf, 1 / self.low))

    def cosine(self, shift: float = 0.0) -> "Interval":
        """Of itself less `shift`."""
        ends = Interval.spanning(jnp.cos(self.low - shift), jnp.cos(self.high - shift))

        def reaches(angle: float) -> Array:
            cycles = self.map(lambda x: (x - (angle + shift)) / (2 * np.pi))
            return jnp.floor(cycles.high) >= cycles.low

        return Interval(
            jnp.where(reaches(np.pi), -1, ends.low), jnp.where(reaches(0.0), 1, ends.high)
        )

    def where(self, condition: Array, other: "Interval") -> "Interval":
        """Itself where the condition holds, and `other` elsewhere."""
        return Interval(
            jnp.where(condition, self.low, other.low), jnp.where(condition, self.high, other.high)
        )


@dataclasses.dataclass(frozen=True)
class Enclosure:
    """A real quantity during a step. Slopes are by the fraction of the step."""

    values: Interval
    slopes: Interval | None  # None for a constant
    turn: Array | float = 0.0
    # Whether it comes from an exponential, whose tails may then span hundreds of e-foldings.
    is_exponential: bool = False

    @classmethod
    def constant(cls, value: Array | float) -> "Enclosure":
        array = jnp.asarray(value)
        return cls(Interval(array, array), None)

    @property
    def slopes_or_zero(self) -> Interval:
        zero = jnp.zeros_like(self.values.low)
        return self.slopes or Interval(zero, zero)

    def __add__(self, other: "Enclosure") -> "Enclosure":
        return Enclosure(
            self.values + other.values,
            _sum(self.slopes, other.slopes),
            jnp.maximum(self.turn, other.turn),
            self.is_exponential or other.is_exponential,
        )

    def __neg__(self) -> "Enclosure":
        return dataclasses.replace(self, values=-self.values, slopes=self.slopes and -self.slopes)

    def __sub__(self, other: "Enclosure") -> "Enclosure":
        return self + -other

    def __mul__(self, other: "Enclosure") -> "Enclosure":
        return Enclosure(
            self.values * other.values,
            _sum(
                self.slopes and self.slopes * other.values,
                other.slopes and other.slopes * self.values,
            ),
            self.turn + other.turn,  # Bandwidths add.
            self.is_exponential or other.is_exponential,
        )

    def chained(self, values: Interval, derivative: Interval, turn: Array | float) -> "Enclosure":
        """A function of it, which has these values, this derivative and this turn of its own."""
        turn = jnp.fmax(self.turn, turn)
        return Enclosure(
            values, self.slopes and derivative * self.slopes, turn, self.is_exponential
        )

    def where(self, condition: Array, other: "Enclosure") -> "Enclosure":
        """Itself where the condition holds, and `other` elsewhere."""
        return Enclosure(
            self.values.where(condition, other.values),
            self.slopes_or_zero.where(condition, other.slopes_or_zero),
            jnp.where(condition, self.turn, other.turn),
            self.is_exponential or other.is_exponential,
        )

    @property
    def has_underflowed(self) -> Array:
        """Whether it is zero in the far tail of a pulse, and so for all nearby parameters too."""
        return self.values.is_zero & (self.turn == 0) & self.is_exponential

    def silenced(self, condition: Array) -> "Enclosure":
        """With no turn where the condition holds."""
        return dataclasses.replace(self, turn=jnp.where(condition, 0, self.turn))

    def tightened(self, first: Array, last: Array) -> "Enclosure":
        """Given its values at the ends of the step, by the mean value theorem.

        That is exact if it is monotonic, however often a variable occurs in its formula.
        """
        if self.slopes is None:
            return self
        fall, rise = jnp.minimum(self.slopes.low, 0), jnp.maximum(self.slopes.high, 0)
        low = jnp.fmax(self.values.low, jnp.maximum(first + fall, last - rise))
        high = jnp.fmin(self.values.high, jnp.minimum(first + rise, last - fall))
        ends = Interval.spanning(first, last)
        values = Interval(jnp.fmin(low, ends.low), jnp.fmax(high, ends.high))
        return dataclasses.replace(self, values=values)

    def e_foldings(self) -> Array:
        """The turn of 1/x and of log x: how far log |x| changes."""
        limits = jnp.finfo(self.values.low.dtype)
        logs = self.values.magnitude().map(lambda x: jnp.log(x.clip(limits.tiny, limits.max)))
        return turn_in_tails(logs) if self.is_exponential else logs.width


def _sum(first: Interval | None, second: Interval | None) -> Interval | None:
    return first + second if first and second else first or second


def turn_in_tails(exponent: Interval) -> Array:
    """The turn of exp, tanh and the like. Far out in a tail, the exponent may double in a step."""
    return exponent.width / (1 + exponent.magnitude().low / 4)


@dataclasses.dataclass(frozen=True)
class ComplexEnclosure:
    """A rectangle in the complex plane."""

    real: Enclosure
    imag: Enclosure

    def __add__(self, other: "ComplexEnclosure") -> "ComplexEnclosure":
        return ComplexEnclosure(self.real + other.real, self.imag + other.imag)

    def __neg__(self) -> "ComplexEnclosure":
        return ComplexEnclosure(-self.real, -self.imag)

    def __sub__(self, other: "ComplexEnclosure") -> "ComplexEnclosure":
        return self + -other

    def __mul__(self, other: "ComplexEnclosure") -> "ComplexEnclosure":
        (a, b), (c, d) = (self.real, self.imag), (other.real, other.imag)
        return ComplexEnclosure(a * c - b * d, a * d + b * c)

    @property
    def turn(self) -> Array:
        return jnp.maximum(self.real.turn, self.imag.turn)

    def conj(self) -> "ComplexEnclosure":
        return ComplexEnclosure(self.real, -self.imag)

    def scaled(self, factor: Enclosure) -> "ComplexEnclosure":
        return ComplexEnclosure(self.real * factor, self.imag * factor)
