"""Hard limits on a pulse's values, `(slices, controls)`. They all hold at once."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, as_integer, as_numbers
from ..linalg.spectral import matmul
from .bases import modes

# The share of each half of a range in which values pass unchanged.
_STRAIGHT = 0.8
_BENT = 1 - _STRAIGHT
# The share of the duration over which a smooth shape is drawn to zero at each end.
_END_RAMP = 0.1


@jax.jit
def fold(x: Numbers, low: Numbers, high: Numbers) -> Array:
    """A smooth map into [low, high]: unchanged in the middle, and turning back at the limits.

    Unlike tanh it reaches the limits, and unlike clipping it has a slope past them.
    """
    middle, half = (high + low) / 2, (high - low) / 2
    z, turn = (x - middle) / half, _STRAIGHT + _BENT * np.pi / 2
    turns = jnp.round(z / (2 * turn))
    z = (z - 2 * turn * turns) * (1 - 2 * (turns % 2))
    bent = jnp.sign(z) * (_STRAIGHT + _BENT * jnp.sin((jnp.abs(z) - _STRAIGHT) / _BENT))
    folded = jnp.clip(middle + half * jnp.where(jnp.abs(z) <= _STRAIGHT, z, bent), low, high)
    return jnp.where(jnp.abs(x - middle) <= _STRAIGHT * half, x, folded)


def unfold(value: float, low: float, high: float) -> float:
    """The x that `fold` takes to `value`."""
    middle, half = (high + low) / 2, (high - low) / 2
    excess = abs(value - middle) / half - _STRAIGHT
    if excess <= 0:
        return value
    return middle + np.sign(value - middle) * half * (_STRAIGHT + _BENT * np.arcsin(excess / _BENT))


class Limits(eqx.Module):
    bounds: tuple[tuple[float, float], ...] = eqx.field(static=True)
    moduli: tuple[tuple[int, int, float], ...] = eqx.field(static=True)
    zero_ends: bool = eqx.field(static=True)
    # The highest k of the sin(kπx) or cos(kπx) that the pulse may contain.
    highest_mode: int | None = eqx.field(static=True)

    __getattribute__ = object.__getattribute__  # as in `Signal`

    def __check_init__(self) -> None:
        if self.highest_mode is not None and not all(low < 0 < high for low, high in self.bounds):
            raise ValueError(f"with `band_limit`, `bounds` must surround zero, got {self.bounds}")
        paired = [control for *pair, _ in self.moduli for control in pair]
        shrunk = self.bounds if self.zero_ends else [self.bounds[i] for i in paired]
        if not all(low <= 0 <= high for low, high in shrunk):
            raise ValueError(
                f"with `zero_ends` or `modulus`, `bounds` must include zero, got {self.bounds}"
            )

    def parts(self) -> tuple["Kinds", np.ndarray]:
        """Which limits there are, and their numbers, as `within` takes them."""
        is_bounded = tuple(math.isfinite(low) for low, _ in self.bounds)
        pairs = tuple((i, q) for i, q, _ in self.moduli)
        moduli = {i: limit for i, _, limit in self.moduli}
        numbers = [(*pair, moduli.get(i, math.inf)) for i, pair in enumerate(self.bounds)]
        return Kinds(is_bounded, pairs, self.zero_ends, self.highest_mode), np.array(numbers)


class Kinds(NamedTuple):
    """`Limits` without their numbers, which may then change with no compiling."""

    is_bounded: tuple[bool, ...]
    pairs: tuple[tuple[int, int], ...]
    zero_ends: bool
    highest_mode: int | None


def within(values: Array, kinds: Kinds, numbers: Array, smooth: bool) -> Array:
    """The `values` brought within the limits.

    Args:
        values: `(slices, controls)` samples.
        kinds: Which limits there are.
        numbers: For each control, its low and high bound, and the modulus of the pair it leads.
        smooth: Whether to keep the values so, by ramps where they must end at zero.
    """
    x = np.linspace(0, 1, len(values))
    if kinds.zero_ends and smooth:
        ramp = np.cos(np.pi / 2 * np.minimum(x / _END_RAMP, 1))[:, None] ** 2
        values = values - values[:1] * ramp - values[-1:] * ramp[::-1]
    if kinds.highest_mode is None:
        values = _folded(values, kinds, numbers)
    if kinds.zero_ends:
        values = values * ((x > 0) & (x < 1)).astype(float)[:, None]
    if kinds.highest_mode is None:
        return values
    if kinds.highest_mode < len(x) - 1:
        kind = "sine" if kinds.zero_ends else "cosine"
        allowed = modes(x, kinds.highest_mode + (not kinds.zero_ends), kind)
        weights = matmul(np.linalg.pinv(allowed), values)
        values = matmul(allowed, weights)
    return _shrunk(values, kinds, numbers)


def _folded(values: Array, kinds: Kinds, numbers: Array) -> Array:
    """Bend each value into the limits. That makes harmonics."""
    if any(kinds.is_bounded):
        low, high, is_bounded = (
            numbers[None, :, 0],
            numbers[None, :, 1],
            np.array([kinds.is_bounded]),
        )
        if is_bounded.all():
            values = fold(values, low, high)
        else:
            folded = fold(values, jnp.where(is_bounded, low, -1), jnp.where(is_bounded, high, 1))
            values = jnp.where(is_bounded, folded, values)
    if not kinds.pairs:
        return values
    columns = list(values.T)
    for i, q in kinds.pairs:
        limit = numbers[i, 2]
        size = jnp.maximum(_modulus(columns[i] / limit, columns[q] / limit), _STRAIGHT / 2)
        factor = jnp.abs(fold(size, -1, 1)) / size
        columns[i], columns[q] = (_inside(factor * columns[k]) for k in (i, q))
    return jnp.stack(columns, axis=1)


def _shrunk(values: Array, kinds: Kinds, numbers: Array) -> Array:
    """Scale whole controls into the limits, which keeps their spectra."""
    low, high = numbers[None, :, 0], numbers[None, :, 1]
    excess = list(jnp.maximum(values / high, values / low).max(0))
    for i, q in kinds.pairs:
        limit = numbers[i, 2]
        largest = _modulus(values[:, i] / limit, values[:, q] / limit).max()
        excess[i] = excess[q] = jnp.maximum(largest, jnp.maximum(excess[i], excess[q]))
    return _inside(values / jnp.maximum(jnp.stack(excess), 1)[None])


def _modulus(i: Array, q: Array) -> Array:
    """|i + iq|, with a finite slope at zero."""
    square = i * i + q * q
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)


def _inside(values: Array) -> Array:
    """A few roundings smaller, so that a limit holds to the last digit."""
    return values * (1 - 4 * jnp.finfo(values.dtype).eps)


def as_bounds(bounds: Any, controls: int) -> tuple[tuple[float, float], ...]:
    given = as_numbers((-np.inf, np.inf) if bounds is None else bounds, "bounds", real=True)
    if given.shape not in ((2,), (controls, 2)):
        raise ValueError(
            f"`bounds` must be (low, high), or one such pair for each of the {controls} "
            f"controls, got shape {given.shape}"
        )
    pairs = [given.tolist()] * controls if given.ndim == 1 else given.tolist()
    if not all(low < high and math.isfinite(low) == math.isfinite(high) for low, high in pairs):
        raise ValueError(f"`bounds` must have low < high, both finite or neither, got {bounds}")
    return tuple((float(low), float(high)) for low, high in pairs)


def as_moduli(modulus: Any, controls: int) -> tuple[tuple[int, int, float], ...]:
    if modulus is None:
        return ()
    if not isinstance(modulus, Mapping):
        if controls % 2:
            raise ValueError(f"`modulus` needs controls in (I, Q) pairs, got {controls} controls")
        modulus = {(i, i + 1): modulus for i in range(0, controls, 2)}
    paired = [as_integer(k, "modulus", below=controls) for pair in modulus for k in np.ravel(pair)]
    if len(set(paired)) != 2 * len(modulus) or not all(0 < x < np.inf for x in modulus.values()):
        raise ValueError(f"`modulus` must give separate pairs positive limits, got {modulus}")
    return tuple((int(i), int(q), float(limit)) for (i, q), limit in modulus.items())
