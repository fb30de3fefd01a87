"""Elementary functions written so that XLA vectorises them, and controls on XLA's fusion.

On the CPU, XLA calls the scalar maths library for cosines and for double-precision exponentials,
which would be most of the cost of a step on a two-level system. Here the argument is reduced by the
method of Cody and Waite (Software Manual for the Elementary Functions, 1980), and the rest is a
Taylor polynomial, shortened by Chebyshev economisation.
"""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, namespace
from . import platform, shards

# π and ln 2, each as head + tail. A head has few bits, so that its integer multiples are exact.
_PI_HEAD, _PI_TAIL = 3.140625, 9.67653589793238462643e-4
_LN2_HEAD, _LN2_TAIL = 0.6931471803691238, 1.9082149292705877e-10
# A little more than π/2 and ln(2)/2, the largest arguments that are left after the reduction.
_REDUCED_ANGLE = 1.6
_REDUCED_EXPONENT = 0.35
# exp(-x) is taken as zero beyond this. The smallest normal double is exp(-708.4).
_LARGEST_DECAY = 700.0

_plain = jax.make_user_context(False)


def plain_functions() -> AbstractContextManager[None]:
    """A scope in which these functions are JAX's own, which interval arithmetic can bound."""
    return _plain(True)


def horner(coefficients: Sequence[Numbers], x: Numbers) -> Numbers:
    """The polynomial with these coefficients, lowest power first."""
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def computed_once(x: Array) -> Array:
    """`x`, stored rather than recomputed by each kernel that reads it.

    XLA's CPU fusion copies cheap producers into every consumer, and drops optimisation barriers
    first; but it never copies a division. An infinity becomes a NaN.
    """
    one, zero = np.ones((), x.dtype), np.zeros((), x.dtype)
    return lax.div(x, lax.add(one, lax.mul(zero, lax.stop_gradient(x))))


def decided_once(flag: Array, like: Array) -> Array:
    """`computed_once` for a boolean array, which passes through the dtype of `like`."""
    return computed_once(flag.astype(like.dtype)) > 0


def not_before(x: Array, earlier: Array) -> Array:
    """`x`, whose last axis is the lanes, once the finite `(lanes,)` numbers `earlier` are known.

    XLA starts all work as early as it can, even outside a loop, and holds the results meanwhile.
    """
    one = 1 + 0 * lax.stop_gradient(earlier).astype(x.dtype)
    return x * lax.expand_dims(one, range(x.ndim - 1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def repeated(x: Array, count: int) -> Array:
    """`x` broadcast along a new first axis, with a cotangent that is summed term by term.

    XLA hands a reduction, with all that feeds it, to a library that is slow on small arrays.
    """
    return lax.broadcast(x, (count,))


@repeated.defjvp
def _repeated_jvp(count: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return repeated(*primals, count), jnp.stack(tangents * count)


@functools.cache
def chebyshev_monomials(count: int, low: float, high: float) -> np.ndarray:
    """The first Chebyshev polynomials on [low, high], as columns of monomial coefficients."""
    slope, offset = 2 / (high - low), -(high + low) / (high - low)
    columns = np.zeros((count, count))
    # T₀ = 1, T₁ = u and T_j = 2u T_{j-1} - T_{j-2}, with u = offset + slope · x.
    columns[0, 0] = 1
    columns[:2, 1] = offset, slope
    for j in range(2, count):
        last = columns[:, j - 1]
        columns[:, j] = 2 * (offset * last + slope * np.roll(last, 1)) - columns[:, j - 2]
    return columns


@functools.cache
def _economised(
    coefficients: tuple[float, ...], low: float, high: float, error: float
) -> list[float]:
    """Chebyshev economisation: drop top Chebyshev terms on [low, high] of size up to `error`."""
    shorter = np.array(coefficients)
    while True:
        top = chebyshev_monomials(len(coefficients), low, high)[: len(shorter), len(shorter) - 1]
        weight = shorter[-1] / top[-1]
        if abs(weight) > error:
            return shorter.tolist()
        shorter = (shorter - weight * top)[:-1]


def _series(coefficients: Sequence[float], x: Array) -> Array:
    """A polynomial by Estrin's scheme, whose tree keeps a processor busier than Horner's chain."""
    # `lax` traces several times faster than the operators do, which a first call notices.
    level: list[Numbers]
    first, *level = (np.asarray(c, x.dtype) for c in coefficients)
    power = x
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        odd_one = level[len(level) // 2 * 2 :]
        level = [*(lax.add(a, lax.mul(b, power)) for a, b in pairs), *odd_one]
        power = lax.mul(power, power)
    return lax.add(first, lax.mul(x, level[0]))


def cos_and_sinc(square: Array, radius: float) -> tuple[Array, Array]:
    """cos x and sin(x)/x from x², to rounding for |x| <= `radius`."""
    error = float(jnp.finfo(square.dtype).eps) / 16

    def series(odd: int) -> Array:
        # Only what follows the leading 1 is shortened, so that small angles stay exact.
        rest = tuple((-1) ** k / math.factorial(2 * k + odd) for k in range(1, 16))
        return _series([1.0, *_economised(rest, 0.0, radius**2, error)], square)

    return series(0), series(1)


def within_a_turn(x: Array) -> Array:
    """The angle reduced to [-π, π]."""
    if _plain.value:
        return x
    halves = 2 * jnp.floor(x * (0.5 / math.pi) + 0.5)
    return x - halves * _PI_HEAD - halves * _PI_TAIL


@jax.custom_jvp
def cos_and_sin(x: Array) -> tuple[Array, Array]:
    """cos x and sin x, with an absolute error of a rounding of max(1, |x|)."""
    if _plain.value:
        return jnp.cos(x), jnp.sin(x)
    # x = half_turns · π + rest, and each half turn changes the sign of both functions.
    half_turns = jnp.floor(x * (1 / math.pi) + 0.5)
    rest = jnp.clip(
        x - half_turns * _PI_HEAD - half_turns * _PI_TAIL, -_REDUCED_ANGLE, _REDUCED_ANGLE
    )
    sign = 1 - 2 * (half_turns - 2 * jnp.floor(half_turns * 0.5))
    cosine, sinc = cos_and_sinc(rest * rest, _REDUCED_ANGLE)
    return sign * cosine, sign * rest * sinc


@cos_and_sin.defjvp
def _cos_and_sin_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    cosine, sine = cos_and_sin(*primals)
    return (cosine, sine), (-sine * tangents[0], cosine * tangents[0])


@overload
def phase_factor(x: Array) -> Array: ...
@overload
def phase_factor(x: Numbers) -> Numbers: ...
def phase_factor(x: Numbers) -> Numbers:
    """exp(ix). Numbers on the host stay there."""
    return np.exp(1j * x) if namespace(x) is np else lax.complex(*cos_and_sin(x))


@jax.custom_jvp
def decay(x: Array) -> Array:
    """exp(-x) for x >= 0."""
    if x.dtype != np.float64 or _plain.value:
        return jnp.exp(-x)
    # exp(-x) = 2^twos · exp(rest)
    power = -x
    twos = jnp.floor(power * (1 / math.log(2)) + 0.5)
    rest = power - twos * _LN2_HEAD - twos * _LN2_TAIL
    # Adding 2⁵² puts the biased exponent in the low bits, from where a shift makes it 2^twos.
    bits = lax.bitcast_convert_type(twos + (2.0**52 + 1023), np.int64) << 52
    taylor = tuple(1 / math.factorial(k) for k in range(15))
    series = _series(_economised(taylor, -_REDUCED_EXPONENT, _REDUCED_EXPONENT, 2e-17), rest)
    return jnp.where(x > _LARGEST_DECAY, 0.0, series * lax.bitcast_convert_type(bits, np.float64))


@decay.defjvp
def _decay_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = decay(*primals)
    return value, -value * tangents[0]


def rough_power(x: Array, exponent: Numbers) -> Array:
    """x**exponent for x >= 0, to single precision, which is ample for choosing a step."""
    logarithm = jnp.log(jnp.clip(x, 1e-30, 1e30).astype(np.float32))
    return jnp.exp(logarithm * jnp.asarray(exponent, np.float32)).astype(x.dtype)


def transposed_apart(x: Array, axis: int) -> Array:
    """`x` with `axis` and the next, of the same length, swapped by a separate XLA kernel.

    A transposition that is fused with its producer or consumer stops them from being vectorised.
    XLA fuses nothing across a `cond`, so this uses one whose two branches are the same.
    """
    if shards.current():
        return shards.split(jnp.swapaxes(shards.split(x, axis), axis, axis + 1), axis)
    if platform.is_accelerator():  # where a `cond` would wait for the host
        return jnp.swapaxes(x, axis, axis + 1)

    def swap(x: Array) -> Array:
        # Flat, or XLA would only relabel the axes.
        return jnp.swapaxes(x, axis, axis + 1).ravel()

    return lax.cond(lax.optimization_barrier(np.True_), swap, swap, x).reshape(x.shape)
