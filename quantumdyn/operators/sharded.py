"""Kernels that act on a ket which is split over devices.

`for_shards` rewrites each tensor factor of an operator as the cheapest exchange that suits it:
shifts of rows (`Neighbours`), an all-to-all transposition (`Factor`), a parallel FFT (`Waves`), or
passing all shards round a ring (`Ring`). The exchanges are in `linalg/shards.py`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from equinox import field
from jax import Array, lax

from ..devices.meshes import AXIS
from ..linalg import planes, shards
from ..linalg.split import Split, total
from .blocks import Diagonal, Stack
from .composite import Local, Product, Scaled, Sum
from .explicit import Banded, Dense, Sparse
from .fourier import Fourier
from .kernel import Kernel, levels_first


def for_shards(kernel: Kernel) -> Kernel:
    """The kernel rewritten for a split state, if there is one. It can only `act` and `dag`."""
    return kernel if shards.current() is None else _placed(kernel, 1, kernel.size)


def _placed(kernel: Kernel, left: int, size: int) -> Kernel:
    """`kernel` as a tensor factor of a split state of `size` levels, after the dimension `left`."""
    within = functools.partial(_placed, left=left, size=size)
    match kernel:
        case Sum():
            return Sum(size, tuple(map(within, kernel.terms)))
        case Scaled():
            return Scaled(size, kernel.factor, within(kernel.kernel))
        case Product():
            return Product(size, within(kernel.left), within(kernel.right))
        case Stack():
            return Stack(size, jax.vmap(within)(kernel.kernels))
        case Local():
            factors = [_placed(f, left * own, size) for own, f in kernel.placed.items()]
            return functools.reduce(
                functools.partial(Product, size), factors or [Local(size, (), ())]
            )
        case Diagonal():
            return within(Banded.of({0: kernel._values()}))
        case Banded() | Fourier() if kernel.size == size:
            return kernel
        case Banded() if left % shards.device_count():
            return Neighbours(size, left, shards.whole(kernel))
        case Fourier():
            return Waves(size, left, kernel)
    if shards.has_room(size, left, kernel.size):
        return Factor(size, left, shards.whole(kernel))
    entries = Local(size, (left,), (shards.whole(kernel),)).entries()
    assert isinstance(kernel, Dense | Sparse)
    return Ring(size, shards.whole(Sparse.of(size, entries)))


class Factor(Kernel):
    """A kernel on one tensor factor. If that lies across devices, the state is transposed first."""

    left: int = field(static=True)
    kernel: Kernel

    def act(self, y: Array, axis: int = 0) -> Split:
        return levels_first(self._act, y, axis)

    def _act(self, y: Array) -> Split:
        def act(view: Array, kernel: Kernel) -> Split:
            return kernel.act(view, 1)

        return shards.along_factor(act, y, self.left, self.kernel.size, self.kernel)

    def dag(self) -> "Factor":
        return type(self)(self.size, self.left, self.kernel.dag())

    @property
    def width(self) -> int:
        return self.kernel.width


class Neighbours(Factor):
    """A banded factor that lies across devices. Each band is one shift of the state's rows."""

    def _act(self, y: Array) -> Split:
        assert isinstance(self.kernel, Banded)
        size = self.kernel.size
        right = self.size // (self.left * size)

        def product(source: Array, band: Split) -> Split:
            places = shards.own_levels(len(source)) // right % size
            return band.map(lambda part: planes.along(part[places], source) * source)

        bands = self.kernel.bands.items()
        return total([shards.on_shards(product, shards.shifted(y, o * right), d) for o, d in bands])


class Waves(Factor):
    """A function of the momenta of a grid that is one tensor factor."""

    def _act(self, y: Array) -> Split:
        assert isinstance(self.kernel, Fourier)
        size = self.kernel.size
        right = self.size // (self.left * size)

        def on_levels(like: Array, part: Array) -> Array:
            return part[shards.own_levels(len(like)) // right % size]

        symbol = self.kernel.symbol.map(lambda part: shards.on_shards(on_levels, y, part))
        return self.kernel.on_shards(y, self.left, symbol)


class Ring(Kernel):
    """A matrix with no structure to use. Every device sees each shard in turn, one at a time."""

    matrix: Sparse

    def act(self, y: Array, axis: int = 0) -> Split:
        return levels_first(self._act, y, axis)

    def _act(self, y: Array) -> Split:
        count = shards.device_count()
        rows, columns, values = self.matrix.entries()
        length = self.size // count
        # The matrix has a block for each pair of devices. `slots[block]` lists the indices of its
        # elements, padded with the index of a zero that is appended to the values.
        blocks = rows.astype(np.int64) // length * count + columns // length
        order = np.argsort(blocks, kind="stable")
        places = np.arange(len(order)) - np.searchsorted(blocks[order], blocks[order])
        slots = np.full((count * count, places.max(initial=0) + 1), len(order), np.int32)
        slots[blocks[order], places] = order
        local_rows, local_columns = (
            np.append(index % length, 0).astype(np.int32)[slots] for index in (rows, columns)
        )
        tables = (slots, local_rows, local_columns)

        def local(y: Array, values: Split) -> Split:
            padded = values.map(lambda part: jnp.pad(part, ((0, 1), (0, 0))))

            def add(so_far: Split, shard: Array, owner: Array) -> Split:
                block = lax.axis_index(AXIS) * count + owner
                slot, row, column = (jnp.asarray(table)[block] for table in tables)
                products = padded.map(
                    lambda x: planes.along(x[slot], shard[column]) * shard[column]
                )
                return so_far + products.map(lambda x: jax.ops.segment_sum(x, row, length))

            def zeros(part: Array) -> Array:
                return jnp.zeros((*y.shape[:-1], max(y.shape[-1], part.shape[-1])), y.dtype)

            return shards.round_the_ring(add, values.map(zeros), y)

        return shards.on_shards(local, y, values)

    def dag(self) -> "Ring":
        return Ring(self.size, self.matrix.dag())

    @property
    def width(self) -> int:
        return self.matrix.width
