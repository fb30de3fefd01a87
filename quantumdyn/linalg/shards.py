"""Arrays whose first axis is split over devices, and the exchanges that act across it.

XLA splits elementwise work and sums by itself. For anything else it would gather the array, so
those exchanges are written out here.
"""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..devices.meshes import AXIS, PARTS, WHOLE, on_parts

# Pytrees of arrays.
_Tree = TypeVar("_Tree")
_Shared = TypeVar("_Shared")
_Result = TypeVar("_Result")


class Sharding(NamedTuple):
    """A state with this many `levels`, split into equal contiguous shards over the mesh."""

    mesh: Mesh
    levels: int

    def along(self, axis: int) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, AXIS))


# A user context is part of the key of every compiled program.
_current = jax.make_user_context(None)


def scope(sharding: Sharding | None) -> AbstractContextManager[object]:
    """A context in which states are split in this way, or with None are not split."""
    return _current(sharding)


def current() -> Sharding | None:
    """The sharding of the enclosing `scope`, or None if states are not split."""
    return _current.value


def _mesh() -> Mesh:
    sharding = current()
    assert sharding is not None
    return sharding.mesh


def device_count() -> int:
    return _mesh().size


def split(x: Array, axis: int = 0) -> Array:
    """`x`, constrained to be split along `axis`. Outside a sharded `scope` it does nothing."""
    sharding = current()
    return x if sharding is None else lax.with_sharding_constraint(x, sharding.along(axis))


def whole(tree: _Tree) -> _Tree:
    """`tree`, constrained to be replicated on every device. Outside a `scope` it does nothing."""
    if (sharding := current()) is None:
        return tree
    return lax.with_sharding_constraint(tree, NamedSharding(sharding.mesh, WHOLE))


def on_shards(f: Callable[..., _Result], x: object, shared: object = None) -> _Result:
    """Run `f(shard of x, shared)` on each device, and join the results along their first axis.

    `shared` is replicated. Inside `f`, `current()` is None, so kernels act as on a whole state.
    """

    def local(x: object, shared: object) -> _Result:
        with scope(None):
            return f(x, shared)

    return on_parts(local, _mesh(), (PARTS, WHOLE), PARTS)(x, shared)


def shifted(x: Array, by: int) -> Array:
    """`result[i] = x[i + by]`, and zero past the ends. Only the rows that cross are sent."""
    count = device_count()

    def taken(rows: Array, ahead: int) -> Array:
        """These rows from the device that is `ahead` places on, or zeros if there is none."""
        pairs = [(d + ahead, d) for d in range(count) if 0 <= d + ahead < count]
        if ahead == 0 or rows.size == 0:
            return rows
        return lax.ppermute(rows, AXIS, pairs) if pairs else jnp.zeros_like(rows)

    def local(x: Array, _: None) -> Array:
        ahead, rest = divmod(by, len(x))
        return jnp.concatenate([taken(x[rest:], ahead), taken(x[:rest], ahead + 1)])

    return on_shards(local, x) if by else x


def _columns(levels: int, left: int, size: int) -> int:
    """The longest row into which the levels can be cut for an all-to-all exchange.

    Each device must hold whole rows, and each row must lie within one level of the factor.
    """
    count = device_count()
    return levels // math.lcm(left * size, count)


def has_room(levels: int, left: int, size: int) -> bool:
    """Whether `along_factor` can give each device whole copies of this factor."""
    return max(left, _columns(levels, left, size)) >= device_count()


def along_factor(
    f: Callable[[Array, _Shared], _Result], x: Array, left: int, size: int, shared: _Shared
) -> _Result:
    """Apply `f(view, shared)` along one tensor factor of a split state.

    The factor has `size` levels and the dimension `left` before it, and is axis 1 of the view. If
    it lies across devices, an all-to-all transposition first gives each device whole copies of it,
    as in the pencil decomposition of a parallel FFT.
    """
    count = device_count()
    levels, rest = len(x), x.shape[1:]
    right = levels // (left * size)
    columns = _columns(levels, left, size)

    def flat(outputs: _Result) -> _Result:
        return jax.tree.map(lambda y: y.reshape(-1, *y.shape[y.ndim - len(rest) :]), outputs)

    def in_place(x: Array, shared: _Shared) -> _Result:
        return flat(f(x.reshape(-1, size, right, *rest), shared))

    def transposed(x: Array, shared: _Shared) -> _Result:
        widths = [(0, 0), (0, -columns % count), *[(0, 0)] * len(rest)]
        rows = jnp.pad(x.reshape(-1, columns, *rest), widths)
        pencils = lax.all_to_all(rows, AXIS, 1, 0, tiled=True)

        def back(y: Array) -> Array:
            y = y.reshape(*pencils.shape[:2], *y.shape[3:])
            return lax.all_to_all(y, AXIS, 0, 1, tiled=True)[:, :columns]

        return flat(jax.tree.map(back, f(pencils.reshape(left, size, -1, *rest), shared)))

    if left % count == 0:
        return on_shards(in_place, x, shared)
    if columns >= count and (columns % count == 0 or left < count**2):
        return on_shards(transposed, x, shared)
    # Pad `left` to a multiple of the devices, so that no copy of the factor lies across two.
    padded = split(jnp.pad(x, [(0, -left % count * size * right), *[(0, 0)] * len(rest)]))
    return jax.tree.map(lambda y: split(y[:levels]), on_shards(in_place, padded, shared))


def transform(z: Array, left: int, points: int, *, inverse: bool = False) -> Array:
    """The discrete Fourier transform along the factor of `points` after `left` levels."""
    fft = functools.partial(jnp.fft.ifft if inverse else jnp.fft.fft, axis=1)
    if current() is None:
        return fft(z.reshape(left, points, -1)).reshape(z.shape)
    count = device_count()
    small = [d for d in range(2, math.isqrt(points) + 1) if points % d == 0]
    divisors = small + [points // d for d in small]
    if has_room(len(z), left, points) or not divisors:
        return along_factor(lambda view, _: fft(view), z, left, points, None)

    # Cooley-Tukey: with points = rows · columns, transform along the rows' index, multiply by the
    # twiddle factors, transform along the columns' index, and transpose. The best split is one that
    # the devices divide, and then the squarest.
    rows = min(
        divisors, key=lambda d: (bool(left * d % count), bool(points // d % count), d + points // d)
    )
    columns = points // rows
    right = len(z) // (left * points)
    place = split(jnp.arange(len(z))) // right % points
    turns = (place // columns * (place % columns)).astype(z.real.dtype) / points
    twiddles = jnp.exp((2j if inverse else -2j) * np.pi * turns.astype(z.dtype))
    z = transform(z, left, rows, inverse=inverse) * lax.expand_dims(twiddles, range(1, z.ndim))
    z = transform(z, left * rows, columns, inverse=inverse)
    return _swapped(z, left, rows, columns)


def _swapped(z: Array, left: int, rows: int, columns: int) -> Array:
    """`z` with the middle axes of its `(left, rows, columns, -1)` levels exchanged.

    That is one all-to-all if the devices divide both. Otherwise the shards go round a ring.
    """
    count = device_count()
    right = len(z) // (left * rows * columns)
    if left == 1 and rows % count == 0 and columns % count == 0:

        def local(z: Array, _: None) -> Array:
            pencils = lax.all_to_all(z.reshape(rows // count, columns, -1), AXIS, 1, 0, tiled=True)
            return pencils.swapaxes(0, 1).reshape(z.shape)

        return on_shards(local, z)

    def sources(place: Array) -> Array:
        copy, column, row, inner = jnp.unravel_index(place, (left, columns, rows, right))
        return ((copy * rows + row) * columns + column) * right + inner

    def by_ring(z: Array, _: None) -> Array:
        owners, places = divmod(sources(own_levels(len(z))), len(z))

        def add(total: Array, piece: Array, owner: Array) -> Array:
            return jnp.where(
                lax.expand_dims(owners == owner, range(1, z.ndim)), piece[places], total
            )

        return round_the_ring(add, z, z)

    return on_shards(by_ring, z)


def own_levels(length: int) -> Array:
    """Inside `on_shards`, the indices in the whole state of this device's `length` levels."""
    places = jnp.arange(length)
    return lax.axis_index(AXIS).astype(places.dtype) * length + places


def round_the_ring(
    add: Callable[[_Tree, Array, Array], _Tree], start: _Tree, shard: Array
) -> _Tree:
    """Inside `on_shards`, fold `add(total, shard, owner)` over every device's shard in turn."""
    count, own = lax.axis_size(AXIS), lax.axis_index(AXIS)

    def turn(carry: tuple[_Tree, Array], ahead: Array) -> tuple[tuple[_Tree, Array], None]:
        total, held = carry
        passed = lax.ppermute(held, AXIS, [((d + 1) % count, d) for d in range(count)])
        return (add(total, passed, (own + ahead) % count), passed), None

    turns = jnp.arange(1, count, dtype=np.int32)
    (total, _), _ = lax.scan(turn, (add(start, shard, own), shard), turns)
    return total
