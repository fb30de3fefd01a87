"""Binary powering: Mᵏ y from the squares P_j = M^(2^j), for a different k in each column of y.

If the map of period k is M + kN (see `drift.py`), then 2^j periods from the m-th on are P_j + m Q_j
to first order in N, with

    P_(j+1) = (P_j + 2^j Q_j) P_j,    Q_(j+1) = Q_j P_j + P_j Q_j,    P_0 = M,    Q_0 = N.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays import Numbers, namespace, without_derivatives

# Rounds of the power method for a norm, which bring it well within a factor of two.
_ROUNDS = 6


class _Powers(NamedTuple):
    square: Numbers
    drift: Numbers | None
    y: Numbers


def spectral_norm(matrices: Numbers) -> Numbers:
    """An estimate for each of `(..., n, n)` matrices, by the power method on A†A."""
    matrices, xp = without_derivatives(matrices), namespace(matrices)

    def unit(x: Numbers) -> tuple[Numbers, Numbers]:
        size = xp.linalg.norm(x, axis=(-2, -1), keepdims=True)
        return x / xp.where(size > 0, size, 1), size

    generic = np.random.default_rng(0).normal(size=(matrices.shape[-1], 1))
    x = xp.asarray(generic, matrices.dtype)
    for _ in range(_ROUNDS):
        image, _ = unit(matrices @ x)
        x, size = unit((image.conj().swapaxes(-2, -1) @ matrices).conj().swapaxes(-2, -1))
    return size[..., 0, 0]


def powered(
    matrix: Numbers, drift: Numbers | None, y: Numbers, counts: Numbers, bits: int, *, norms: bool
) -> tuple[Numbers, Numbers]:
    """Each column of y after its count of periods, and with `norms` ‖P_j‖ for j from 1 to `bits`.

    A square that no count needs is not formed, and repeats the last norm.
    """
    xp = namespace(matrix, y, counts)

    def doubled(powers: _Powers, stride: Numbers) -> _Powers:
        square, drift, y = powers
        takes = xp.floor(counts / stride) % 2 == 1
        if xp is np:
            y[:, takes] = square @ y[:, takes]
            return _Powers(square @ square, None, y)
        if drift is None:
            return _Powers(square @ square, None, jnp.where(takes[None], square @ y, y))
        moved = square @ y + (counts % stride)[None] * (drift @ y)
        later = (square + stride * drift) @ square
        return _Powers(later, drift @ square + square @ drift, jnp.where(takes[None], moved, y))

    def norm_of(powers: _Powers) -> Numbers:
        return spectral_norm(powers.square) if norms else xp.ones((), counts.dtype)

    strides, powers = 2.0 ** np.arange(bits), _Powers(matrix, drift, y + 0)
    if xp is np:
        found = []
        for stride in strides:
            powers = doubled(powers, stride)
            found.append(norm_of(powers))
        return powers.y, np.array(found)

    def step(powers: _Powers, stride: Numbers) -> tuple[_Powers, Numbers]:
        powers = lax.cond(stride <= counts.max(), doubled, lambda x, _: x, powers, stride)
        return powers, norm_of(powers)

    powers, sizes = lax.scan(step, powers, strides.astype(counts.dtype))
    return powers.y, sizes
