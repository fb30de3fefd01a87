"""The kernels that `fusion.py` makes of a large sum of few-site terms."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers
from ..linalg import planes
from ..linalg.batches import in_turn_on_a_cpu
from ..linalg.spectral import matmul
from ..linalg.split import Split
from .composite import Local, Sum
from .explicit import Dense
from .kernel import LARGE_STATE, Kernel

# A block A on the last sites is applied as A ⊗ 1 if that has at most this many rows, since a matrix
# product with short rows is slow.
_WIDEST = 64
# On a CPU, a large state is taken in chunks of at most this many levels, which stay in the cache.
# One complex column of a chunk is 512 KiB in double precision.
_CHUNK_LEVELS = 1 << 15
# The largest dimension of the sites that one group of blocks covers, unless they are the last
# sites. The rest of a chunk is left for contiguous levels to their right.
_CHUNK_SPAN = 1 << 10

_eigenvalues = in_turn_on_a_cpu(functools.partial(jnp.linalg.eigvalsh, symmetrize_input=True))


class Block(Dense):
    """A small dense matrix on the middle axis of a large state. It never transposes the state."""

    def act(self, y: Array, axis: int = 0) -> Split:
        before, after = math.prod(y.shape[:axis]), math.prod(y.shape[axis + 1 :])

        def product(part: Array) -> Array:
            if part.shape[-1] > 1:  # each lane has its own matrix
                return planes.real_product(part, y, axis)
            matrix = part[..., 0]
            if self.size * after <= _WIDEST:
                wide = jnp.kron(matrix.T, jnp.eye(after, dtype=y.dtype))
                return matmul(y.reshape(before, -1), wide).reshape(y.shape)
            copies = jnp.broadcast_to(matrix, (before, *matrix.shape))
            rows = y.reshape(before, self.size, after)
            return matmul(copies, rows).reshape(y.shape)

        return self.matrix.map(product)

    def dag(self) -> "Block":
        return Block(self.size, super().dag().matrix)

    def _hermitian_parts(self) -> list[Array]:
        """The eigenvalues of (A + A†)/2 and of (A - A†)/2i."""
        matrix = lax.stop_gradient(jnp.asarray(self.matrix.join()) + 0j)
        return [_eigenvalues(matrix), _eigenvalues(-1j * matrix)]

    def bound(self) -> Array:
        # ‖A‖ ≤ ‖(A + A†)/2‖ + ‖(A - A†)/2i‖
        return jnp.add(*(jnp.abs(values).max() for values in self._hermitian_parts()))

    def centred(self) -> tuple[Kernel, Numbers]:
        energies, _ = self._hermitian_parts()
        _, shift = Split(energies).centred()
        moved = self.matrix + Split(-shift * jnp.eye(self.size, dtype=shift.dtype))
        return Block(self.size, moved), shift

    def split_diagonal(self) -> tuple[Split | None, Kernel | None]:
        return None, self


class Blocks(Sum):
    """A sum of blocks, each a `Local` of one `Block`, from the last sites to the first."""

    def split_diagonal(self) -> tuple[Split | None, Kernel | None]:
        return None, self

    def added_to(self, target: Array, y: Array, finish: Callable[[Split], Array]) -> Array:
        if y.size < LARGE_STATE:
            return super().added_to(target, y, finish)
        # Chunks suit a CPU's cache. On a GPU each would be a launch of its own.
        whole = functools.partial(self._added_in_turn, finish=finish)
        in_chunks = functools.partial(self._added_by_groups, finish=finish)
        return lax.platform_dependent(target, y, cpu=in_chunks, default=whole)

    def _added_in_turn(self, target: Array, y: Array, finish: Callable[[Split], Array]) -> Array:
        """Add one block after another, each applied to the whole state."""
        for term in self.terms:
            # Otherwise XLA would hold the products of all the terms at once.
            target, y = lax.optimization_barrier((term.added_to(target, y, finish), y))
        return target

    def _added_by_groups(self, target: Array, y: Array, finish: Callable[[Split], Array]) -> Array:
        """Cache blocking: add groups of neighbouring blocks, with one pass over the state each."""
        groups: list[list[Local]] = []
        for term in self.terms:
            assert isinstance(term, Local)
            if groups and self._fit_in_a_chunk([*groups[-1], term]):
                groups[-1].append(term)
            else:
                groups.append([term])
        for group in groups:
            target = _added_in_chunks(group, target, y, finish)
        return target

    def _fit_in_a_chunk(self, terms: list[Local]) -> bool:
        first, end = _extent(terms)
        return end / first <= (_CHUNK_LEVELS if end == self.size else _CHUNK_SPAN)


def _extent(terms: list[Local]) -> tuple[int, int]:
    """The dimension before the first site that the terms touch, and that up to their last."""
    ends = (term.lefts[0] * term.factors[0].size for term in terms)
    return math.gcd(*(term.lefts[0] for term in terms)), math.lcm(*ends)


def _largest_divisor(n: int, most: int) -> int:
    return next(d for d in range(max(min(n, most), 1), 0, -1) if n % d == 0)


def _added_in_chunks(
    terms: list[Local], target: Array, y: Array, finish: Callable[[Split], Array]
) -> Array:
    """`target + finish(Σ terms · y)`, in chunks that stay in the cache while all the terms act.

    The levels are viewed as `(first, span, right)`, where the terms act on the middle axis. A chunk
    is a `(rows, span, columns)` slice of that, and `target` is updated in place.
    """
    size = terms[0].size
    first, end = _extent(terms)
    span, right = end // first, size // end
    columns = _largest_divisor(right, _CHUNK_LEVELS // span)
    rows = _largest_divisor(first, _CHUNK_LEVELS // (span * columns))
    levels = rows * span * columns
    numbers_per_level = math.prod(y.shape[1:])
    moved = (Local(levels, (rows * t.lefts[0] // first,), t.factors) for t in terms)
    kernel = Sum(levels, tuple(moved))
    row_length = columns * numbers_per_level
    shape = (rows, span, row_length)
    source = y.reshape(first, span, -1)

    def add_chunk(i: Array, whole: Array) -> Array:
        row, column = divmod(i, right // columns)
        corner = (row * rows, 0 * i, column * row_length)
        chunk = lax.dynamic_slice(source, corner, shape).reshape(levels, *y.shape[1:])
        added = lax.dynamic_slice(whole, corner, shape) + finish(kernel.act(chunk)).reshape(shape)
        return lax.dynamic_update_slice(whole, added, corner)

    count = np.int32(size // levels)
    result = lax.fori_loop(np.int32(0), count, add_chunk, target.reshape(source.shape))
    return result.reshape(y.shape)


class Stack(Kernel):
    """A sum of kernels of one pytree structure, with their leaves stacked on a first axis.

    It acts by a `lax.scan`, so it takes as long to compile as one of its terms.
    """

    kernels: Kernel

    def act(self, y: Array, axis: int = 0) -> Split:
        def add(total: Split, kernel: Kernel) -> tuple[Split, None]:
            return total + kernel.act(y, axis), None

        first = jax.tree.map(lambda leaf: leaf[0], self.kernels)
        shapes = jax.eval_shape(functools.partial(first.act, axis=axis), y)
        zero = shapes.map(lambda part: jnp.zeros(part.shape, part.dtype))
        result, _ = lax.scan(add, zero, self.kernels)
        return result

    def dag(self) -> "Stack":
        return Stack(self.size, jax.vmap(lambda kernel: kernel.dag())(self.kernels))

    def bound(self) -> Array:
        return jax.vmap(lambda kernel: kernel.bound())(self.kernels).sum()

    @property
    def width(self) -> int:
        return len(jax.tree.leaves(self.kernels)[0]) * self.kernels.width


class Diagonal(Kernel):
    """Σ_t diag(`first[t]`) ⊗ diag(`second[t]`), whose factors are far shorter than a state."""

    first: Split  # (terms, m)
    second: Split  # (terms, size / m)

    def _values(self) -> Split:
        """The whole diagonal, of shape `(size,)` or `(size, lanes)`."""

        def outer(a: Array, b: Array) -> Array:
            # XLA would take minutes to work out the product of two constants as it compiles.
            a = lax.optimization_barrier(jnp.asarray(a))
            summed = jnp.einsum("ti...,tj...->ij...", a, b, precision="highest")
            return summed.reshape(self.size, *summed.shape[2:])

        return self.first.bilinear(self.second, outer)

    def act(self, y: Array, axis: int = 0) -> Split:
        return self._values().map(lambda part: planes.along(part, y, axis) * y)

    def dag(self) -> "Diagonal":
        return Diagonal(self.size, self.first.conj(), self.second.conj())

    def bound(self) -> Array:
        return self._values().abs().max()

    def split_diagonal(self) -> tuple[Split | None, Kernel | None]:
        return self._values(), None

    @property
    def width(self) -> int:
        return 1
