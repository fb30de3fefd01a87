"""Write an operator on a grid as T(p) + V(x), as a split-operator method needs.

T is diagonal in momentum. V is diagonal in position, but may couple several copies of the grid, the
*surfaces*, point by point.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from .._arrays import Numbers, namespace
from ..linalg.split import Split
from .composite import Local, Product, Scaled, Sum, terms_of
from .explicit import Banded, Dense, Sparse
from .fourier import Fourier, Layout
from .kernel import Kernel
from .structure import add, matmul, scale

# The largest dense or sparse factor that is rewritten as bands, of which n levels make 2n - 1.
_MOST_SURFACES = 32


class Parts(NamedTuple):
    """T(p) and V(x), with None for one that is absent."""

    momentum: Fourier | None
    position: Banded | None


def layouts(kernel: Kernel, left: int = 1) -> set[tuple[int, Layout]]:
    """The grids that a kernel Fourier-transforms, each with the dimension before it."""
    if isinstance(kernel, Fourier):
        return {(left * kernel.size // kernel.layout.points, kernel.layout)}
    if isinstance(kernel, Local):
        return set().union(*(layouts(f, left * own) for own, f in kernel.placed.items()))
    inner = jax.tree.leaves(kernel, is_leaf=lambda k: isinstance(k, Kernel) and k is not kernel)
    return set().union(*(layouts(k, left) for k in inner if isinstance(k, Kernel)))


def separated(kernel: Kernel) -> Kernel | None:
    """The kernel as a sum of at most one `Fourier` and one `Banded`, or None if it is not one."""
    parts = parts_of(kernel)
    present = tuple(part for part in parts or () if part is not None)
    return Sum(kernel.size, present) if present else None


def parts_of(kernel: Kernel) -> Parts | None:
    """T(p) and V(x), or None if the kernel is not such a sum on one grid."""
    pieces = _pieces(kernel)
    if pieces is None:
        return None
    waves = [piece for piece in pieces if isinstance(piece, Fourier)]
    bands: list[Kernel] = [piece for piece in pieces if isinstance(piece, Banded)]
    if len({wave.layout for wave in waves}) > 1:
        return None
    position = functools.reduce(add, bands) if bands else None
    assert position is None or isinstance(position, Banded)
    return Parts(functools.reduce(Fourier.plus, waves) if waves else None, position)


def _pieces(kernel: Kernel) -> list[Kernel] | None:
    """`Fourier` and `Banded` kernels that sum to this one, or None if there are none."""
    if isinstance(kernel, Fourier | Banded):
        return [kernel]
    if isinstance(kernel, Dense | Sparse) and kernel.size <= _MOST_SURFACES:
        return [_as_bands(kernel)]
    if isinstance(kernel, Sum):
        nested = [_pieces(term) for term in terms_of(kernel)]
        return None if None in nested else [p for pieces in nested for p in pieces or ()]
    if isinstance(kernel, Scaled) and (pieces := _pieces(kernel.kernel)):
        return [scale(kernel.factor, piece) for piece in pieces]
    if isinstance(kernel, Product):
        left, right = _pieces(kernel.left), _pieces(kernel.right)
        products = [matmul(a, b) for a in left or () for b in right or ()]
        simple = products and all(isinstance(p, Fourier | Banded) for p in products)
        return products if simple else None
    return _of_factors(kernel) if isinstance(kernel, Local) else None


def _as_bands(kernel: Kernel) -> Banded:
    """A small matrix stored by all of its diagonals."""
    n = kernel.size
    matrix = kernel.dense()

    def band(offset: int) -> Split:
        widths = (max(-offset, 0), max(offset, 0))
        return matrix.map(lambda part: namespace(part).pad(part.diagonal(offset), widths))

    return Banded.of({offset: band(offset) for offset in range(1 - n, n)})


def _of_factors(kernel: Local) -> list[Kernel] | None:
    """`_pieces` of a Kronecker product, by multiplying out those of its factors."""

    def unit(size: int) -> list[Kernel]:
        return [Banded.of({0: Split(np.ones(size))})]

    factors = []
    covered = 1
    for left, factor in kernel.placed.items():
        factors += [unit(left // covered), _pieces(factor)]
        covered = left * factor.size
    if covered < kernel.size:
        factors.append(unit(kernel.size // covered))
    result = unit(1)
    for pieces in factors:
        products = [_kron(a, b) for a in result for b in pieces or ()]
        result = [product for product in products if product is not None]
        if not result or len(result) < len(products):
            return None
    return result


def _kron(a: Kernel, b: Kernel) -> Kernel | None:
    """a ⊗ b as one `Banded` or `Fourier` kernel, or None if it is neither."""

    def outer(p: Numbers, q: Numbers) -> Numbers:
        return (p[:, None] * q[None]).ravel()

    if not isinstance(a, Banded):
        return None
    if isinstance(b, Fourier):
        return b.with_symbol(a.bands[0].bilinear(b.symbol, outer)) if a.offsets == (0,) else None
    assert isinstance(b, Banded)
    bands: list[Kernel] = [
        Banded.of({i * b.size + j: p.bilinear(q, outer)})
        for i, p in a.bands.items()
        for j, q in b.bands.items()
    ]
    return functools.reduce(add, bands)
