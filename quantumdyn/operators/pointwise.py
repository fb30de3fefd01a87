"""An operator on a grid as a part diagonal in momentum plus a part diagonal in position.

The second may couple several copies of the grid, the *surfaces*, point by point.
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

_MOST_SURFACES = 32


class Parts(NamedTuple):
    momentum: Fourier | None
    position: Banded | None


def layouts(kernel: Kernel, left: int = 1) -> set[tuple[int, Layout]]:
    """The grids that it transforms, each with the number of levels before it."""
    if isinstance(kernel, Fourier):
        return {(left * kernel.size // kernel.layout.points, kernel.layout)}
    if isinstance(kernel, Local):
        return set().union(*(layouts(f, left * own) for own, f in kernel.placed.items()))
    inner = jax.tree.leaves(kernel, is_leaf=lambda k: isinstance(k, Kernel) and k is not kernel)
    return set().union(*(layouts(k, left) for k in inner if isinstance(k, Kernel)))


def separated(kernel: Kernel) -> Kernel | None:
    """At most one `Fourier` plus one `Banded` kernel, if it can be written so."""
    parts = parts_of(kernel)
    present = tuple(part for part in parts or () if part is not None)
    return Sum(kernel.size, present) if present else None


def parts_of(kernel: Kernel) -> Parts | None:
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
    """`Fourier` and `Banded` kernels that sum to this one."""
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
    n, matrix = kernel.size, kernel.dense()

    def band(offset: int) -> Split:
        widths = (max(-offset, 0), max(offset, 0))
        return matrix.map(lambda part: namespace(part).pad(part.diagonal(offset), widths))

    return Banded.of({offset: band(offset) for offset in range(1 - n, n)})


def _of_factors(kernel: Local) -> list[Kernel] | None:
    def unit(size: int) -> list[Kernel]:
        return [Banded.of({0: Split(np.ones(size))})]

    factors, covered = [], 1
    for left, factor in kernel.placed.items():
        factors += [unit(left // covered), _pieces(factor)]
        covered = left * factor.size
    result = unit(1)
    for pieces in factors + [unit(kernel.size // covered)] * (covered < kernel.size):
        products = [_kron(a, b) for a in result for b in pieces or ()]
        result = [product for product in products if product is not None]
        if not result or len(result) < len(products):
            return None
    return result


def _kron(a: Kernel, b: Kernel) -> Kernel | None:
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
