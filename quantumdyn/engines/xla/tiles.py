"""Run a wide batch as tiles of lanes that each stay in the CPU's cache.

A tile steps until its slowest lane is done, so lanes of like effort are put together.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...methods.generator import Interval
from ...methods.taylor import LARGEST_SQUARED
from .problem import Problem

# The widest tile of qubits, and of anything else.
_QUBIT_LANES, _MOST_LANES = 512, 256
# The real numbers in the states of a tile: 16 kB, so that a few of them fit the nearest cache.
_NUMBERS_IN_A_TILE = 2048
# Under a smooth drive each term reads up to 11 before it, which should stay in the nearest cache.
_NUMBERS_IN_A_DRIVEN_TILE = 512
# Tiles are a multiple of the widest vector register.
_VECTOR = 8
# A state of this many numbers is vectorised along its own levels.
_FILLS_A_TILE = 1 << 14


def tile_width(problem: Problem, lanes: int, plain: bool) -> int:
    """Lanes in a tile, for a `plain` solve or for a derivative."""
    # A smooth drive's derivative keeps the history of a tangent or a cotangent too.
    state = problem.generator.numbers * (2 if problem.generator.varying and not plain else 1)
    qubit = problem.generator.is_qubit
    large_ket = not problem.generator.real and problem.generator.size > LARGEST_SQUARED
    if state >= _FILLS_A_TILE or large_ket or (problem.watch and problem.watch.paces_a_packet):
        return 1
    room = _NUMBERS_IN_A_DRIVEN_TILE if problem.generator.varying and plain else _NUMBERS_IN_A_TILE
    widest = _QUBIT_LANES if qubit else min(max(room // state, 16), _MOST_LANES)
    even = -(-lanes // -(-lanes // widest))
    return min(lanes, -(-even // _VECTOR) * _VECTOR)


def by_effort(problem: Problem, lanes: int) -> Array:
    """The lanes in order of a rough guess at their number of steps, from the longest segment."""
    start, end = problem.segments.rows[:2]
    local = problem.at(jnp.argmax((end - start)[:, 0]).astype(np.int32))
    start, end = (jnp.broadcast_to(t, (lanes,)) for t in local.segment[:2])
    whole, generator = Interval(start, jnp.zeros_like(start), end - start), local.generator
    rate = generator.constant_norm(start)
    for drive in generator.varying:
        sizes = sum(jnp.abs(drive.sample(whole, np.array([0.3, 0.5, 0.7])))) / 3
        rate += drive.bound * (jnp.max(sizes, 0) if drive.is_field else sizes)
    # One sort of integers is several times faster than an argsort: the low bits hold the lane.
    low = np.int32(2 ** (lanes - 1).bit_length() - 1)
    effort = lax.bitcast_convert_type((rate * generator.span).astype(np.float32), np.int32)
    return lax.sort(effort & ~low | jnp.arange(lanes, dtype=np.int32), is_stable=False) & low


def map_tiles(
    f: Callable[[list[Array], Array], Sequence[Array]],
    operands: Sequence[Array],
    output_types: Sequence[jax.ShapeDtypeStruct],
    order: Array,
    width: int,
) -> list[Array]:
    """`f(operands, fresh)` on each tile of `order`. Outputs of one lane are summed over tiles.

    The last tile overlaps the one before it; `fresh` marks the lanes not seen before.
    """
    lanes = len(order)

    def one_tile(i: Array, outputs: list[Array]) -> list[Array]:
        start = jnp.minimum(i * width, lanes - width)
        fresh = start + jnp.arange(width, dtype=start.dtype) >= i * width
        members = lax.dynamic_slice_in_dim(order, start, width)

        def cut(x: Array) -> Array:
            return x if x.shape[-1] == 1 else x.at[..., members].get(mode="promise_in_bounds")

        def put(whole: Array, part: Array) -> Array:
            if whole.shape[0] == 1:
                return whole + jnp.moveaxis(part, -1, 0)
            return whole.at[jnp.where(fresh, members, lanes)].set(
                jnp.moveaxis(part, -1, 0), mode="drop"
            )

        return list(map(put, outputs, f([cut(x) for x in operands], fresh)))

    # Lanes first, since XLA would otherwise transpose the whole output for each tile.
    blank = [jnp.zeros((t.shape[-1], *t.shape[:-1]), t.dtype) for t in output_types]
    outputs = lax.fori_loop(np.int32(0), np.int32(-(-lanes // width)), one_tile, blank)
    return [jnp.moveaxis(x, 0, -1) for x in outputs]
