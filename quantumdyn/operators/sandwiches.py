"""Sums of products w · A R B†, for a real matrix R and kernels A and B.

These are the terms of a master equation on a packed density matrix R. If A and B are banded, with
the diagonals a_p and b_q, the product is a stencil, which XLA fuses into one pass over R:

    (A R B†)[j, k] = Σ_pq a_p[j] R[j + p, k + q] b_q[k]*.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from ..linalg import planes, shards
from ..linalg.elementary import computed_once, transposed_apart
from ..linalg.split import Split
from .composite import terms_of
from .explicit import Banded, Sparse
from .kernel import Kernel, levels_first
from .sharded import Factor

# The most pairs of bands in a stencil. With more, A and B are applied one after the other.
_LARGEST_STENCIL = 64

# (w, A, B), where None is the identity.
SandwichTerm = tuple[Split, Kernel | None, Kernel | None]


def sandwiched(terms: Sequence[SandwichTerm], square: Array, axis: int) -> tuple[Split, Split]:
    """P and Q with P + Qᵀ = Σ weight · A R B†. A missing kernel is the identity.

    The rows of R, `square`, lie along `axis`, and its columns along the next.
    """
    if shards.current():
        return levels_first(functools.partial(_on_shards, terms), square, axis), Split(None)
    stencils = [(a, b) for _, a, b in terms if _is_stencil((a, b))]
    shifted = _Shifts(
        square, axis, [k for sides in stencils for k in sides if isinstance(k, Banded)]
    )
    flipped = functools.cache(lambda: transposed_apart(square, axis))
    direct = mirrored = Split(None)

    for weight, a, b in terms:
        if _is_stencil((a, b)):
            direct += shifted.between(weight, a, b)
            continue
        if isinstance(b, Sparse):
            # Gathering columns is slow, so they are turned into rows.
            product = b.act(flipped(), axis).conj()
            if a is None:
                mirrored += weight.bilinear(product, planes.scale)
                continue
            product = a.act_on_parts(product.map(lambda x: transposed_apart(x, axis)), axis)
        else:
            product = Split(square) if b is None else b.act(square, axis + 1).conj()
            product = product if a is None else a.act_on_parts(product, axis)
        direct += weight.bilinear(product, planes.scale)
    return direct, mirrored


def _on_shards(terms: Sequence[SandwichTerm], square: Array) -> Split:
    """The sum for an R that is split by rows, where only the kernels A need exchanges."""
    n = len(square)
    so_far = Split(None)
    for weight, a, b in terms:
        for left in [None] if a is None else _in_pieces(a, n):
            # This waits for the term before, or XLA would hold all their exchanges at once.
            waiting = sum(0 * lax.stop_gradient(part) for part in so_far.parts)
            product = Split(square + waiting)
            if left is not None:
                product = _from_the_left(left, product)
            if b is not None:
                product = shards.on_shards(_from_the_right, product, b)
            so_far = (so_far + weight.bilinear(product, planes.scale)).map(computed_once)
    return so_far


def _in_pieces(kernel: Kernel, n: int) -> list[Kernel]:
    """The kernel as a list of terms that each take one exchange between devices."""
    pieces: list[Kernel] = []
    for term in terms_of(kernel):
        if isinstance(term, Banded):
            pieces += [Banded(n, (offset,), (band,)) for offset, band in term.bands.items()]
        else:
            pieces.append(Factor(n * n, 1, term))
    return pieces


def _from_the_right(rows: Split, kernel: Kernel) -> Split:
    """`rows` · B†, on one device's rows."""
    return kernel.act_on_parts(rows.conj(), 1).conj()


def _from_the_left(kernel: Kernel, product: Split) -> Split:
    """A · `product`, for a piece A of `_in_pieces`."""
    shape = product.shape
    acted = kernel.act_on_parts(product.map(lambda x: x.reshape(kernel.size, -1, *x.shape[2:])))
    return acted.map(lambda x: x.reshape(*shape[:-1], -1))


def _is_stencil(sides: Sequence[Kernel | None]) -> bool:
    """Whether both sides are banded or absent, with few enough pairs of bands."""
    kernels = [kernel for kernel in sides if kernel is not None]
    banded = all(isinstance(kernel, Banded) for kernel in kernels)
    return banded and math.prod(kernel.width for kernel in kernels) <= _LARGEST_STENCIL


class _Shifts:
    """Shifted views of a matrix, from one copy with a border of zeros."""

    def __init__(self, square: Array, axis: int, kernels: Sequence[Banded]) -> None:
        self.square, self.axis = square, axis
        offsets = [0, *(offset for kernel in kernels for offset in kernel.offsets)]
        self.before = -min(offsets)
        widths = [(0, 0, 0)] * square.ndim
        widths[axis : axis + 2] = [(self.before, max(offsets), 0)] * 2
        self.padded = lax.pad(square, np.zeros((), square.dtype), widths)

    def _view(self, *offsets: int) -> Array:
        """R[j + p, k + q] for the offsets (p, q), and zero outside R."""
        if not any(offsets):
            return self.square
        view, size = self.padded, self.square.shape[self.axis]
        for axis, offset in enumerate(offsets, self.axis):
            start = self.before + offset
            view = lax.slice_in_dim(view, start, start + size, axis=axis)
        return view

    def _bands(self, kernel: Kernel | None, axis: int) -> list[tuple[int, Split | None]]:
        """The offsets and diagonals, shaped to multiply along `axis`. None stands for ones."""
        if kernel is None:
            return [(0, None)]
        assert isinstance(kernel, Banded)
        spread = functools.partial(planes.along, y=self.square, axis=axis)
        return [(offset, diagonal.map(spread)) for offset, diagonal in kernel.bands.items()]

    def between(self, weight: Split, left: Kernel | None, right: Kernel | None) -> Split:
        """weight · left R right†, as a stencil."""
        total = Split(None)
        weight = weight.map(lambda w: lax.expand_dims(w, range(self.square.ndim - 1)))
        for (p, a), (q, b) in itertools.product(
            self._bands(left, self.axis), self._bands(right, self.axis + 1)
        ):
            # In this order, lest XLA store the outer product of the two bands.
            term = (weight if a is None else weight * a) * Split(self._view(p, q))
            total += term if b is None else term * b.conj()
        return total
