"""Long steps of a stiff master equation under a smooth drive, by scaling and squaring.

The propagator over a short time depends on when it starts as smoothly as the signals do, however
fast the decay. So it is held as a polynomial in its start, and each round joins two in a row.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.legendre import legvander

from .._precision import is_double
from ..linalg import planes, platform, shards
from ..linalg.batches import map_in_batches
from ..linalg.spectral import matmul
from .generator import Generator
from .quadrature import nodes
from .series import Expansion

# The size of the Lindbladian of 16 levels.
_LARGEST = 256
# Rounds come in groups, so that reverse mode stores few of them.
_GROUPS = 9
# The numbers in the propagators of the lanes that are squared side by side on an accelerator.
_NUMBERS_AT_ONCE = 1 << 24
# Those of the Bernstein ellipses on which `fit_error` tries its bound.
_RADII = np.array([3.0, 5, 8, 12, 20, 40])


def possible(generator: Generator) -> bool:
    suits = generator.real and generator.contracting and generator.size <= _LARGEST
    return suits and bool(generator.varying) and not shards.current()


def threshold(generator: Generator) -> float:
    """The ‖h H‖ above which squaring is cheaper than series."""
    return 1000 + generator.size**3 / 100


def fit_error(sizes: Array) -> Array:
    """A bound on what the polynomials miss, given ‖h H_j‖ <= `sizes[j]`.

    They hold the first order in the change of H exactly. The rest is bounded on ellipses.
    """
    farthest = (2 + _RADII + 1 / _RADII) / 4
    powers = farthest[:, None] ** np.arange(len(sizes)) * (np.arange(len(sizes)) > 0)
    half = jnp.minimum(planes.small_product(powers, sizes) / 2, 60)
    falls = (8 * _RADII ** -float(len(nodes()))).astype(sizes.dtype)[:, None]
    return functools.reduce(jnp.minimum, falls * half**2 * jnp.exp(half))


def at_nodes(expansion: Expansion) -> Expansion:
    """With values at the nodes in place of the polynomials."""
    powers = nodes()[:, None] ** np.arange(expansion.degree + 1)
    varying = tuple((planes.small_product(powers, c), kernel) for c, kernel in expansion.varying)
    return expansion._replace(varying=varying)


def advance(samples: Expansion, size: Array, y: Array) -> Array:
    """`y` after the step, in the lanes where `size`, a bound on ‖h H‖, is not zero."""

    @jax.checkpoint
    def one_lane(lane: Array) -> Array:
        def cut(x: Array) -> Array:
            return x if x.shape[-1] == 1 else lax.dynamic_slice_in_dim(x, lane, 1, -1)

        own = jax.tree.map(cut, (samples, size, y))
        return lax.cond(own[1][0] > 0, _advance_one, lambda *same: same[2], *own)[..., 0]

    # Only so many lanes at a time that a wide batch that never squares reserves little memory.
    # A CPU takes them singly, and so skips those that stay.
    lanes = jnp.arange(y.shape[-1], dtype=np.int32)
    if not platform.is_accelerator():
        return jnp.moveaxis(lax.map(one_lane, lanes), 0, -1)
    together = _NUMBERS_AT_ONCE // (len(nodes()) * (y.shape[0] * y.shape[1]) ** 2)
    return jnp.moveaxis(map_in_batches(one_lane, lanes, together), 0, -1)


def _advance_one(samples: Expansion, size: Array, y: Array) -> Array:
    identity = planes.identity(y.shape[0] * y.shape[1], 1)
    generators = sum(
        c[..., None] * planes.collapse_times_minus_i(kernel.act(identity))[None, :, 0, :, 0]
        for c, kernel in (*((c[None], k) for c, k in samples.constant), *samples.varying)
    )
    # So short a start that second order is exact to rounding.
    halvings = jnp.frexp(lax.stop_gradient(size[0]))[1] + (26 if is_double() else 12)
    halvings = jnp.minimum(halvings, _GROUPS**2)
    small = generators * jnp.ldexp(jnp.ones((), y.dtype), -halvings)
    shifts = jnp.asarray(_shifts(len(nodes())), y.dtype)

    # As in `planes.expm`, propagators are carried less the identity.
    def join(rest: Array, k: Array) -> Array:
        first, second = rest[:1] + jnp.tensordot(shifts[k], rest - rest[:1], 1, precision="highest")
        return first + second + matmul(second, first)

    @jax.checkpoint
    def one_round(rest: Array, k: Array) -> tuple[Array, None]:
        return lax.cond(k < halvings, join, lambda rest, _: rest, rest, k), None

    @jax.checkpoint
    def group(rest: Array, ks: Array) -> tuple[Array, None]:
        return lax.scan(one_round, rest, ks)[0], None

    rounds = np.arange(_GROUPS**2, dtype=np.int32)[::-1].reshape(_GROUPS, _GROUPS)
    rest = lax.scan(group, small + matmul(small, small) / 2, rounds)[0][0]
    return y + matmul(rest, y.reshape(len(rest), -1)).reshape(y.shape)


@functools.cache
def _shifts(count: int) -> np.ndarray:
    """For each k, the maps that give both halves of a propagator over 2⁻ᵏ of the step.

    A propagator's nodes are spread over the starts that keep it inside the step.
    """
    x = nodes()
    to_series = np.linalg.inv(legvander(2 * x - 1, count - 1))
    widths = (math.ldexp(1, -k - 1) for k in range(_GROUPS**2))
    starts = np.array([[(x * (1 - 2 * w) + late) / (1 - w) for late in (0, w)] for w in widths])
    return legvander(2 * starts - 1, count - 1) @ to_series
