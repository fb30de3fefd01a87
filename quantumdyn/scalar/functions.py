"""The enclosures of the elementary functions, by the names of JAX's primitives."""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .intervals import ComplexEnclosure, Curve, Enclosure, Interval, turn_in_tails

_constant = Enclosure.constant


def _exponential(x: Enclosure, values: Interval, derivative: Interval) -> Enclosure:
    result = x.chained(values, derivative, turn_in_tails(x.values))
    # Past the range of the numbers it is constant, whatever its argument does.
    is_saturated = x.values.magnitude().low > -np.log(jnp.finfo(values.low.dtype).tiny) + 4
    turn = jnp.where(is_saturated, 0, result.turn)
    return dataclasses.replace(result, turn=turn, is_exponential=True)


def exp(x: Enclosure) -> Enclosure:
    values = x.values.map(jnp.exp)
    return _exponential(x, values, values)


def sinh(x: Enclosure) -> Enclosure:
    return _exponential(x, x.values.map(jnp.sinh), x.values.magnitude().map(jnp.cosh))


def cosh(x: Enclosure) -> Enclosure:
    return _exponential(x, x.values.magnitude().map(jnp.cosh), x.values.map(jnp.sinh))


def _sigmoid(f: Curve, slope: Curve) -> Callable[[Enclosure], Enclosure]:
    """For a monotonic `f` whose slope is even, and decays on either side of zero."""
    return lambda x: _exponential(x, x.values.through(f), x.values.magnitude().through(slope))


def _bell(x: Array) -> Array:
    return 2 / np.sqrt(np.pi) * jnp.exp(-x * x)


def cos(x: Enclosure) -> Enclosure:
    return x.chained(x.values.cosine(), -x.values.cosine(np.pi / 2), x.values.width)


def sin(x: Enclosure) -> Enclosure:
    values = x.values.cosine(np.pi / 2)
    # Near a zero, the shifted cosine has lost the digits that the sine has.
    ends = x.values.through(jnp.sin)
    low = jnp.where(values.low == -1, -1, ends.low)
    values = Interval(low, jnp.where(values.high == 1, 1, ends.high))
    return x.chained(values, x.values.cosine(), x.values.width)


def reciprocal(x: Enclosure) -> Enclosure:
    if x.slopes is None:
        return _constant(1 / x.values.low)
    values = x.values.reciprocal()
    return x.chained(values, -values.magnitude().map(jnp.square), x.e_foldings())


def log(x: Enclosure) -> Enclosure:
    positive = x.values.map(lambda x: jnp.maximum(x, 0))
    return x.chained(positive.map(jnp.log), positive.reciprocal(), x.e_foldings())


def _powers(x: Interval, exponent: Array | float) -> Interval:
    """Its ends and zero, on either side, are the only places where a power can be extreme."""
    nearest = x.magnitude().low
    zeros = jnp.where(x.high > 0, nearest, x.high), jnp.where(x.low < 0, -nearest, x.low)
    return Interval.spanning(*(jnp.power(end, exponent) for end in (x.low, x.high, *zeros)))


def _turn_of_a_high_power(x: Enclosure, exponent: Array | float) -> Array:
    """A high power is a narrow peak wherever |x| has a maximum, as in cos(t)²⁰⁰."""
    size = x.values.magnitude()
    tail = 1 + jnp.abs(exponent * jnp.log(size.high)) / 4
    return exponent / 4 * size.width / size.high / tail


def as_a_peak(x: Enclosure) -> Enclosure:
    """The end of a chain of squares, which rises and falls as an exponential does."""
    x = dataclasses.replace(x, is_exponential=True)
    return dataclasses.replace(x, turn=jnp.fmax(x.turn, x.e_foldings()))


def integer_power(x: Enclosure, n: int) -> Enclosure:
    if n <= 0:
        return reciprocal(integer_power(x, -n)) if n else _constant(jnp.ones_like(x.values.low))

    def powers(k: int) -> Interval:
        return (x.values if k % 2 else x.values.magnitude()).map(lambda end: end**k)

    derivative = powers(n - 1).map(lambda end: n * end)
    result = x.chained(powers(n), derivative, _turn_of_a_high_power(x, n) if n > 8 else 0.0)
    return dataclasses.replace(result, turn=result.turn * n**0.5) if n <= 8 else result


def power(x: Enclosure, exponent: Array | float, cusps: Array) -> Enclosure:
    """With a constant exponent. Only where `cusps` is true does a root turn near zero."""
    is_root = exponent != jnp.round(exponent)
    # The root of a number below zero has no value, and rounding must not make it seem to.
    base = x.values.map(lambda end: jnp.where(is_root, jnp.maximum(end, 0), end))
    derivative = _powers(base, exponent - 1) * Interval.spanning(jnp.asarray(exponent))
    near_zero = jnp.where((exponent < 0) | (is_root & cusps), x.e_foldings(), 0)
    turn = jnp.fmax(near_zero * jnp.maximum(-exponent, 0.5), _turn_of_a_high_power(x, exponent))
    return x.chained(_powers(base, exponent), derivative, turn)


def root(x: Enclosure, cusps: Array) -> Enclosure:
    values = x.values.map(lambda end: jnp.sqrt(jnp.maximum(end, 0)))
    derivative = values.reciprocal().map(lambda end: end / 2)
    return x.chained(values, derivative, jnp.where(cusps, x.e_foldings() / 2, 0))


def larger(a: Enclosure, b: Enclosure, difference: Interval) -> Enclosure:
    """max(a, b), given a - b."""
    p, q = a.slopes_or_zero, b.slopes_or_zero
    either = Enclosure(
        Interval(
            jnp.maximum(a.values.low, b.values.low), jnp.maximum(a.values.high, b.values.high)
        ),
        Interval(jnp.minimum(p.low, q.low), jnp.maximum(p.high, q.high)),
        jnp.maximum(a.turn, b.turn),
    )
    chosen = a.where(difference.low > 0, b.where(difference.high < 0, either))
    return dataclasses.replace(chosen, values=either.values)


def _slow(f: Curve, slope: Curve) -> Callable[[Enclosure], Enclosure]:
    """For `atan` and the like, which change on a scale of max(1, |x|)."""

    def enclose(x: Enclosure) -> Enclosure:
        turn = 2 * x.values.map(jnp.arcsinh).width
        return x.chained(x.values.through(f), x.values.magnitude().through(slope), turn)

    return enclose


def _inverse_sine(x: Enclosure) -> Enclosure:
    inside = x.values.map(lambda end: jnp.clip(end, -1, 1))
    derivative = inside.magnitude().map(lambda end: lax.rsqrt(1 - end * end))
    return x.chained(inside.map(jnp.arcsin), derivative, 0.0)


def _scaled_bessel(x: Enclosure) -> Enclosure:
    """exp(-|x|) I₀(x), of a Kaiser window. Its slope is at most 1."""
    size, one = x.values.magnitude(), jnp.ones_like(x.values.low)
    return x.chained(size.through(lax.bessel_i0e), Interval(-one, one), size.map(jnp.log1p).width)


REAL: dict[str, Callable[..., Enclosure]] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "div": lambda a, b: a * reciprocal(b),
    "square": lambda x: integer_power(x, 2),
    "exp": exp,
    "exp2": lambda x: exp(x * _constant(np.log(2).item())),
    "expm1": lambda x: dataclasses.replace(exp(x), values=x.values.map(jnp.expm1)),
    "log": log,
    "log2": lambda x: log(x) * _constant(1 / np.log(2).item()),
    "log1p": lambda x: log(x + _constant(1.0)),
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) * reciprocal(cos(x)),
    "sinh": sinh,
    "cosh": cosh,
    "tanh": _sigmoid(jnp.tanh, lambda x: 1 / jnp.cosh(x) ** 2),
    "logistic": _sigmoid(lax.logistic, lambda x: lax.logistic(x) * lax.logistic(-x)),
    "erf": _sigmoid(lax.erf, _bell),
    "erfc": _sigmoid(lax.erfc, lambda x: -_bell(x)),
    "atan": _slow(jnp.arctan, lambda x: 1 / (1 + x * x)),
    "asinh": _slow(jnp.arcsinh, lambda x: lax.rsqrt(1 + x * x)),
    "asin": _inverse_sine,
    "acos": lambda x: _constant(np.pi / 2) - _inverse_sine(x),
    "atanh": lambda x: (log(_constant(1.0) + x) - log(_constant(1.0) - x)) * _constant(0.5),
    "bessel_i0e": _scaled_bessel,
}
# These have a cusp at zero, and take `cusps` too.
ROOTS: dict[str, Callable[[Enclosure, Array], Enclosure]] = {
    "sqrt": root,
    "rsqrt": lambda x, cusps: reciprocal(root(x, cusps)),
    "acosh": lambda x, cusps: log(x + root(integer_power(x, 2) - _constant(1.0), cusps)),
    "cbrt": lambda x, cusps: x.chained(
        x.values.map(jnp.cbrt),
        x.values.magnitude().through(lambda end: end ** (-2 / 3) / 3),
        jnp.where(cusps, x.e_foldings() / 2, 0),
    ),
}


def squared_modulus(z: ComplexEnclosure) -> Enclosure:
    return integer_power(z.real, 2) + integer_power(z.imag, 2)


def complex_exp(z: ComplexEnclosure) -> ComplexEnclosure:
    size = exp(z.real)
    cosine, sine = (f(z.imag).silenced(size.has_underflowed) for f in (cos, sin))
    return ComplexEnclosure(cosine, sine).scaled(size)


def complex_reciprocal(z: ComplexEnclosure) -> ComplexEnclosure:
    return z.conj().scaled(reciprocal(squared_modulus(z)))


def complex_log(z: ComplexEnclosure) -> ComplexEnclosure:
    """A step that meets the branch cut from below turns without limit, so the jump is found."""
    (x, y), size = (z.real.values, z.imag.values), squared_modulus(z)
    angles = Interval.spanning(
        *(jnp.arctan2(b, a) for a in (x.low, x.high) for b in (y.low, y.high))
    )
    inverse = size.values.reciprocal()
    slopes = (x * z.imag.slopes_or_zero + -(y * z.real.slopes_or_zero)) * inverse
    is_cut = (x.low < 0) & (y.low < 0) & (y.high >= 0)
    turn = jnp.where(is_cut, np.inf, jnp.fmax(z.turn, size.e_foldings() / 2))
    return ComplexEnclosure(log(size) * _constant(0.5), Enclosure(angles, slopes, turn))


def complex_power(z: ComplexEnclosure, n: int) -> ComplexEnclosure:
    one = ComplexEnclosure(_constant(1.0), _constant(0.0))
    product = functools.reduce(operator.mul, [z] * abs(n), one)
    return product if n >= 0 else complex_reciprocal(product)


def _complex_cosh(z: ComplexEnclosure) -> ComplexEnclosure:
    return ComplexEnclosure(cosh(z.real) * cos(z.imag), sinh(z.real) * sin(z.imag))


def _complex_sinh(z: ComplexEnclosure) -> ComplexEnclosure:
    return ComplexEnclosure(sinh(z.real) * cos(z.imag), cosh(z.real) * sin(z.imag))


def _times_i(z: ComplexEnclosure) -> ComplexEnclosure:
    return ComplexEnclosure(-z.imag, z.real)


COMPLEX: dict[str, Callable[..., ComplexEnclosure | Enclosure]] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "div": lambda a, b: a * complex_reciprocal(b),
    "square": lambda z: z * z,
    "conj": ComplexEnclosure.conj,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "exp": complex_exp,
    "log": complex_log,
    "pow": lambda z, w: complex_exp(w * complex_log(z)),
    "sqrt": lambda z: complex_exp(complex_log(z).scaled(_constant(0.5))),
    "cosh": _complex_cosh,
    "sinh": _complex_sinh,
    "cos": lambda z: _complex_cosh(_times_i(z)),
    "sin": lambda z: -_times_i(_complex_sinh(_times_i(z))),
}
