"""Elements, the trace and norms of a kernel, read from its structure without forming its matrix.

Concrete kernels are read by NumPy, and traced ones by JAX.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from .._arrays import Numbers, as_integer, namespace, numpy_rules
from ..devices.resources import require_memory
from ..linalg.either import safe_sqrt
from . import structure
from .composite import Local, Product, Scaled, Sum
from .explicit import Banded, Dense, Sparse
from .fourier import Fourier
from .kernel import Kernel
from .on_host import acted_soonest
from .product_sums import listed, multiplied_out, norm_of_products

# A row or a column by its number, or by a label with a level for each factor; or a range of them.
Index: TypeAlias = int | Sequence[int] | slice


def as_indices(index: Index, dims: tuple[int, ...]) -> np.ndarray:
    """The positions that a user's index stands for: one alone, or a vector for a slice."""
    size = math.prod(dims)
    if size >= 2**62:
        raise IndexError(f"a space of {len(dims)} factors is too large to be indexed")
    if isinstance(index, slice):
        chosen = range(size)[index]
        require_memory({f"{len(chosen)} elements": 8 * len(chosen)})
        return np.arange(chosen.start, chosen.stop, chosen.step)
    if not isinstance(index, tuple):
        return np.array(as_integer(index, "an index", least=-size, below=size) % size)
    if len(index) != len(dims):
        raise IndexError(f"a label needs a level for each of the dims {dims}, got {index}")
    place = 0
    for level, levels in zip(index, dims, strict=True):
        place = place * levels + as_integer(level, "a label", below=levels)
    return np.array(place)


@numpy_rules()
def at(kernel: Kernel, rows: np.ndarray, columns: np.ndarray) -> Numbers:
    """The elements at these pairs of positions."""
    match kernel:
        case Sum():
            return sum(at(term, rows, columns) for term in kernel.terms)
        case Scaled():
            return kernel.factor.join() * at(kernel.kernel, rows, columns)
        case Dense():
            return kernel.matrix.join()[rows, columns]
        case Banded():
            bands = kernel.bands.items()
            return sum(band.join()[rows] * (columns - rows == offset) for offset, band in bands)
        case Local():
            values: Numbers = 1.0
            for left, factor in kernel.placed.items():
                stride = kernel.size // (left * factor.size)
                i, j = rows // stride % factor.size, columns // stride % factor.size
                values = values * at(factor, i, j)
                rows, columns = rows - i * stride, columns - j * stride
            # What is left of the positions belongs to the identities.
            return values * (rows == columns)
        case Sparse():
            entries = structure.merged(kernel.size, kernel.entries())
            present, wanted = (
                entries.rows * kernel.size + entries.columns,
                rows * kernel.size + columns,
            )
            places = np.minimum(np.searchsorted(present, wanted), len(present) - 1)
            return entries.values.join()[places] * (present[places] == wanted)
        case Product() if (terms := multiplied_out(kernel)) is not None:
            return sum(at(term, rows, columns) for term in terms)
    # Any other product, or a Fourier transform, shows its columns by acting on basis states.
    needed, places = np.unique(columns, return_inverse=True)
    require_memory({f"{len(needed)} columns of a product": 6 * kernel.size * len(needed)})
    return acted_soonest(kernel, 1.0 * (np.arange(kernel.size)[:, None] == needed))[rows, places]


@numpy_rules()
def diagonal(kernel: Kernel) -> Numbers:
    """The `(size,)` elements of the diagonal."""
    match kernel:
        case Sum():
            return sum(map(diagonal, kernel.terms))
        case Scaled():
            return kernel.factor.join() * diagonal(kernel.kernel)
        case Local():
            values: Numbers = np.ones(kernel.size)
            for left, factor in kernel.placed.items():
                values = (values.reshape(left, factor.size, -1) * diagonal(factor)[:, None]).ravel()
            return values
        case Fourier():
            points = kernel.layout.points
            return kernel.symbol.join().reshape(-1, points).mean(1).repeat(points)
        case Product() if (terms := multiplied_out(kernel)) is not None:
            return sum(map(diagonal, terms))
        case Product():
            kernel = listed(kernel)
    return at(kernel, np.arange(kernel.size), np.arange(kernel.size))


def is_diagonal(kernel: Kernel) -> bool:
    """Whether its format shows that it is."""
    match kernel:
        case Sum():
            return all(map(is_diagonal, kernel.terms))
        case Scaled():
            return is_diagonal(kernel.kernel)
        case Local():
            return all(map(is_diagonal, kernel.factors))
        case Product():
            return is_diagonal(kernel.left) and is_diagonal(kernel.right)
    return isinstance(kernel, Banded) and kernel.offsets == (0,)


@numpy_rules()
def trace(kernel: Kernel) -> Numbers:
    """That of a Kronecker product is the product of those of its factors."""
    match kernel:
        case Sum():
            return sum(map(trace, kernel.terms))
        case Scaled():
            return kernel.factor.join() * trace(kernel.kernel)
        case Local():
            identities = np.float64(kernel.size // math.prod(f.size for f in kernel.factors))
            return functools.reduce(operator.mul, map(trace, kernel.factors), identities)
        case Product() if (terms := multiplied_out(kernel)) is not None:
            return sum(map(trace, terms))
    return diagonal(kernel).sum()


@numpy_rules()
def frobenius_norm(kernel: Kernel) -> Numbers:
    """√tr(A†A): from its terms if it is large, and from its elements if those are few."""
    if kernel.size > structure.MULTIPLIED_OUT and (norm := norm_of_products(kernel)) is not None:
        return np.float64(norm)
    if kernel.size * kernel.width <= structure.MULTIPLIED_OUT**2 * 4:
        kernel = listed(kernel)
    if not isinstance(kernel, Banded | Dense | Sparse):
        square = trace(Product(kernel.size, kernel.dag(), kernel)).real
        return safe_sqrt(namespace(square).maximum(square, 0))
    return safe_sqrt(sum((part**2).sum() for part in kernel.entries().values.parts))


def singular_values(kernel: Kernel) -> Numbers:
    n = kernel.size
    cure = "Its `norm('frobenius')` needs no matrix"
    if is_diagonal(kernel):
        require_memory({f"a diagonal of {n} levels. {cure}": 8 * n})
        return abs(diagonal(kernel))
    require_memory({f"the singular values of {n} levels. {cure}": 8 * n**2})
    matrix = kernel.dense().join()
    return namespace(matrix).linalg.svd(matrix, compute_uv=False)
