"""Loops and products that run at once on NumPy's arrays, and are traced for JAX's.

With these, one algorithm serves a plain call, which then compiles nothing, and a GPU.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import lax

from .._arrays import Numbers, namespace, scrambled
from . import spectral

Carry = TypeVar("Carry")
Output = TypeVar("Output")


def matmul(a: Numbers, b: Numbers) -> Numbers:
    return a @ b if namespace(a, b) is np else spectral.matmul(a, b)


def norm(x: Numbers) -> Numbers:
    return namespace(x).sqrt((x * x.conj()).real.sum())


def generic_like(x: Numbers) -> Numbers:
    """Fixed values in [-1, 1) that no symmetry shares, with the length and the type of a vector."""
    if namespace(x) is np:
        return np.random.default_rng(0).uniform(-1, 1, len(x)).astype(x.dtype)
    return scrambled(len(x)).astype(x.dtype)


def while_loop(
    goes_on: Callable[[Carry], Numbers], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    if namespace(carry) is not np:
        return lax.while_loop(goes_on, body, carry)
    while goes_on(carry):
        carry = body(carry)
    return carry


def scan(
    body: Callable[[Carry, Numbers], tuple[Carry, Output]], carry: Carry, steps: np.ndarray
) -> tuple[Carry, Output]:
    if namespace(carry) is not np:
        return lax.scan(body, carry, steps)
    outputs = []
    for step in steps:
        carry, output = body(carry, step)
        outputs.append(output)
    return carry, jax.tree.map(lambda *each: np.stack(each), *outputs)


def vmap(f: Callable[..., Output]) -> Callable[..., Output]:
    """`f` along the first axis of each of its arguments, which must not be empty."""

    def mapped(*arrays: Numbers) -> Output:
        if namespace(arrays) is not np:
            return jax.vmap(f)(*arrays)
        outputs = [f(*members) for members in zip(*arrays, strict=True)]
        return jax.tree.map(lambda *each: np.stack(each), *outputs)

    return mapped


def safe_sqrt(x: Numbers) -> Numbers:
    """√x, with a derivative of zero at zero, where a norm has its least value."""
    xp = namespace(x)
    return xp.where(x == 0, 0, xp.sqrt(xp.where(x == 0, 1, x)))


def scaled_powers(base: Numbers, exponents: np.ndarray) -> tuple[Numbers, Numbers]:
    """(m, l) with baseᵏ = m · exp(l) along a new last axis of exponents k, where l is real.

    So a high power neither overflows nor vanishes. The first two factors stay outside the
    logarithm, which keeps two derivatives at zero.
    """
    xp, base = namespace(base), base[..., None]
    is_zero, more = base == 0, np.maximum(exponents - 2, 0)
    safe = xp.where(is_zero, 1, base)
    low = xp.where(exponents > 0, base, 1) * xp.where(exponents > 1, base, 1)
    if base.dtype.kind == "c":
        turn = xp.exp(1j * more * xp.angle(safe))
    else:
        turn = xp.where((safe < 0) & (more % 2 == 1), -1, 1)
    return low * turn, xp.where(is_zero & (more > 0), -np.inf, more * xp.log(abs(safe)))
