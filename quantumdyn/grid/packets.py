"""States on a grid."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc

from .._arrays import Numbers, as_integer, is_traced, namespace
from .._precision import complex_dtype, real_dtype
from .layout import Axis, Grid, allowed_only, as_grid


def gaussian(
    grid: Grid, center: Any = 0.0, sigma: Any = 1.0, momentum: Any = 0.0, *, surface: int = 0
) -> Array:
    """The normalised packet ∝ exp(-(x - center)²/4σ² + i · momentum · (x - center)).

    `center`, `sigma` and `momentum` are each one number for all axes, or a list or a dict of one
    for each. A packet that the grid cannot hold is refused, or is NaN if traced.

    Args:
        grid: A `Grid`.
        center: The mean position.
        sigma: The standard deviation of |ψ|².
        momentum: The mean momentum.
        surface: The surface that the packet is on.

    Returns:
        A flat `(grid.size,)` ket, with Σ|ψ|² = 1.

    Examples:
        >>> grid = qd.grid.Grid(x=(-20, 20, 128))
        >>> psi = qd.grid.gaussian(grid, center=-5, momentum=2)
        >>> print(f"{qd.expect(qd.grid.momentum(grid), psi):.3f}")
        2.000
    """
    surface = as_integer(surface, "surface", below=as_grid(grid).surfaces)
    shapes = zip(
        grid._axes,
        grid._each(center, "center", default=0.0),
        grid._each(sigma, "sigma", default=1.0),
        grid._each(momentum, "momentum", default=0.0),
        strict=True,
    )
    factors = [np.eye(grid.surfaces)[surface]]
    factors += [_along_axis(*shape, grid.edge_limit) for shape in shapes]
    return functools.reduce(jnp.kron, [jnp.asarray(x, complex_dtype()) for x in factors])


def _beyond(distances: list[Numbers], deviation: Numbers) -> Numbers:
    """The probability past two limits at these distances on either side of a normal mean."""
    scores = [d / deviation / math.sqrt(2) for d in distances]
    return sum(erfc(z) if is_traced(z) else math.erfc(z) for z in scores) / 2


def _along_axis(axis: Axis, center: Numbers, sigma: Numbers, k: Numbers, limit: float) -> Numbers:
    xp, length, fastest = namespace(center, sigma, k), axis.hi - axis.lo, np.pi / axis.spacing
    dtype = float if xp is np else real_dtype()
    sigma = allowed_only(sigma, sigma > 0, f"`sigma` must be positive, got {sigma}")
    k = allowed_only(
        k,
        _beyond([fastest - k, fastest + k], 0.5 / sigma) <= limit,
        f"the packet has momenta of {k} ± {0.5 / sigma} along `{axis.name}`, and the grid holds "
        f"them only up to {fastest:.3g}. Use more points, for a finer spacing",
    )
    if axis.periodic:
        center = axis.lo + (center - axis.lo) % length
        refusal = f"`sigma` must be at most the length of `{axis.name}`, got {sigma}"
        sigma, images = allowed_only(sigma, sigma <= length, refusal), np.arange(-13.0, 14.0)
    else:
        refusal = (
            f"the packet lies at {center} ± {sigma} along `{axis.name}`, and reaches past the "
            f"grid's ends at {axis.lo:g} and {axis.hi:g}. Make the grid longer"
        )
        fits = _beyond([center - axis.lo, axis.hi - center], sigma) <= limit
        center, images = allowed_only(center, fits, refusal), np.zeros(1)
    x = xp.asarray(axis.coords[None] + length * images[:, None], dtype) - center
    size = xp.exp(-((x / sigma) ** 2) / 4)
    parts = xp.stack([(size * xp.cos(k * x)).sum(0), (size * xp.sin(k * x)).sum(0)])
    re, im = parts / xp.sqrt((parts**2).sum())
    return re + 1j * im if xp is np else jax.lax.complex(re, im)
