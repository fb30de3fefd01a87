"""The algebra of kernels: choose a matrix's storage format, and keep it through sums and products.

Small operators are multiplied out into explicit kernels. Large ones stay as sums and products of
their factors. A format is chosen from sizes and from the positions of the elements, never from
traced values.
"""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, namespace
from .._precision import real_dtype
from ..linalg.split import Split
from .composite import Local, Product, Scaled, Sum
from .explicit import Banded, Dense, Sparse
from .fourier import Fourier, is_on_grid
from .kernel import Entries, Kernel, joined, scatter
from .origins import merged_from, multiplied_from

# Products are multiplied out up to this many levels. Above it they stay in factors, so that nothing
# of the full size is allocated.
MULTIPLIED_OUT = 1024
# Up to this many levels, a matrix that is not banded is stored dense, however few elements it has.
_ALWAYS_DENSE = 32
# The most diagonals that a new matrix is stored by. Each is a separate term in the traced action.
_MOST_BANDS = 32
# A larger matrix that is not banded is sparse if less than this share of its elements is nonzero.
_SPARSE_BELOW_FILL = 1 / 16
_EXPLICIT = (Banded, Dense, Sparse)


def identity(size: int) -> Kernel:
    return Local(size, (), ())


def from_matrix(matrix: Numbers) -> Kernel:
    """The cheapest explicit kernel for an `(n, n)` array. A traced array is always dense."""
    size = len(matrix)
    if namespace(matrix) is not np:
        return Dense(size, Split.of(matrix))
    if np.count_nonzero(matrix) > size * max(_MOST_BANDS, size * _SPARSE_BELOW_FILL):
        return Dense(size, Split.of(matrix))
    rows, columns = matrix.nonzero()
    offsets = sorted(set((columns - rows).tolist()))
    if offsets and _suits_bands(size, len(rows), len(offsets)):
        return Banded(size, tuple(offsets), tuple(_diagonal(matrix, o) for o in offsets))
    return from_entries(size, Entries(rows, columns, Split.of(matrix[rows, columns])))


def _diagonal(matrix: np.ndarray, offset: int) -> Split:
    """One diagonal as `Banded` stores it: indexed by row, and zero outside the matrix."""
    band = np.zeros(len(matrix), np.result_type(matrix, float))
    band[max(-offset, 0) : len(matrix) - max(offset, 0)] += matrix.diagonal(offset)
    return Split.of(band)


def _suits_bands(size: int, elements: int, bands: int) -> bool:
    """Whether a matrix with so many nonzero elements and diagonals is stored by diagonals.

    Three diagonals always are. More must be few, and, not counting four of them, at least an eighth
    full on average.
    """
    few = bands <= min(_MOST_BANDS, 0.75 * size)
    return bands <= 3 or (few and (bands - 4) * size <= 8 * elements)


def from_entries(size: int, entries: Entries) -> Kernel:
    """The cheapest explicit kernel for these elements."""
    if len(entries.rows) == 0:
        return Banded.of({0: Split(np.zeros(size))})
    entries = merged(size, entries)
    count = len(entries.rows)
    offset_of = entries.columns - entries.rows
    offsets = np.unique(offset_of)
    if _suits_bands(size, count, len(offsets)):
        bands = {int(offset): entries.select(offset_of == offset) for offset in offsets}
        return Banded.of({o: scatter((size,), b.rows, b.values).tidied() for o, b in bands.items()})
    if size <= _ALWAYS_DENSE or count >= _SPARSE_BELOW_FILL * size**2:
        return Dense(size, entries.dense(size).tidied())
    return Sparse.of(size, entries)


def nonzero(entries: Entries) -> Entries:
    """Without the elements that are zero, if they are on the host."""
    if not all(isinstance(part, np.ndarray) for part in entries.values.parts):
        return entries
    filled = entries.values.abs() != 0
    return entries if filled.all() else entries.select(filled)


def merged(size: int, entries: Entries) -> Entries:
    """The same matrix with repeated positions summed, sorted by row and then by column."""
    positions, slot = np.unique(
        entries.rows.astype(np.int64) * size + entries.columns, return_inverse=True
    )
    rows, columns = np.divmod(positions, size)
    return Entries(rows, columns, scatter(positions.shape, slot, entries.values).tidied())


def _multiplied_out(kernel: Kernel) -> Kernel:
    """A small Kronecker product as an explicit kernel, where that acts no slower."""
    if not isinstance(kernel, Local) or kernel.size > MULTIPLIED_OUT:
        return kernel
    if namespace(kernel) is np and all(
        isinstance(f, Banded) and f.width == 1 for f in kernel.factors
    ):
        return _one_band(kernel)
    tiny = kernel.size <= _ALWAYS_DENSE and not is_on_grid(kernel)
    if tiny or all(isinstance(f, Banded) for f in kernel.factors):
        return merged_from(from_entries(kernel.size, kernel.entries()), "sum", kernel)
    return kernel


def _one_band(product: Local) -> Banded:
    """Multiply out a Kronecker product of single bands, such as a† ⊗ σ₋, which is one band.

    Most operators of a model are of this kind, so it is worth avoiding the list of their elements.
    """
    offset = 0
    values = Split(np.ones(product.size))
    for left, factor in product.placed.items():
        assert isinstance(factor, Banded)
        stride = product.size // (left * factor.size)
        offset += factor.offsets[0] * stride
        levels = np.arange(product.size) // stride % factor.size
        values = values * factor.diagonals[0].map(operator.itemgetter(levels))
    return Banded(product.size, (offset,), (values.tidied(),))


def scale(factor: Split, kernel: Kernel) -> Kernel:
    """The kernel times a scalar."""
    kernel = _multiplied_out(kernel)
    if isinstance(kernel, Sum):
        return Sum(kernel.size, tuple(scale(factor, term) for term in kernel.terms))
    if isinstance(kernel, Scaled):
        product = multiplied_from(factor * kernel.factor, factor, kernel.factor)
        return Scaled(kernel.size, product, kernel.kernel)
    if isinstance(kernel, Fourier):
        return merged_from(kernel.with_symbol(factor * kernel.symbol), "sum", kernel, factor=factor)
    # A traced factor may be batched. If it is kept apart, the whole batch shares one matrix.
    shareable = namespace(factor) is not np and kernel.size > 4 and not isinstance(kernel, Banded)
    if shareable or not isinstance(kernel, _EXPLICIT):
        return Scaled(kernel.size, factor, kernel)
    if isinstance(kernel, Banded):
        scaled: Kernel = Banded(
            kernel.size, kernel.offsets, tuple(factor * d for d in kernel.diagonals)
        )
    else:
        scaled = jax.tree.map(lambda values: factor * values, kernel, is_leaf=_is_split)
    return merged_from(scaled, "sum", kernel, factor=factor)


def _is_split(node: object) -> bool:
    return isinstance(node, Split)


def add(a: Kernel, b: Kernel) -> Kernel:
    """A + B. Explicit terms of the same format are merged, and the others listed in a `Sum`."""
    terms = _terms(a)
    for term in _terms(b):
        alike = (i for i, other in enumerate(terms) if type(other) is type(term))
        if isinstance(term, _EXPLICIT) and (i := next(alike, None)) is not None:
            terms[i] = merged_from(_add_alike(terms[i], term), "sum", terms[i], term)
        else:
            terms.append(term)
    return terms[0] if len(terms) == 1 else Sum(a.size, tuple(terms))


def _terms(kernel: Kernel) -> list[Kernel]:
    return list(kernel.terms) if isinstance(kernel, Sum) else [_multiplied_out(kernel)]


def _add_alike(a: Kernel, b: Kernel) -> Kernel:
    """The sum of two explicit kernels of the same format, as one explicit kernel."""
    if isinstance(a, Banded) and isinstance(b, Banded):
        p, q = a.bands, b.bands
        return Banded.of(p | q | {offset: p[offset] + q[offset] for offset in p.keys() & q})
    if isinstance(a, Dense):
        return Dense(a.size, a.dense() + b.dense())
    return from_entries(a.size, joined([a.entries(), b.entries()]))


def matmul(a: Kernel, b: Kernel) -> Kernel:
    """The product A B: multiplied out if it is small or banded, and otherwise left in factors."""
    if isinstance(a, Scaled):
        return scale(a.factor, matmul(a.kernel, b))
    if isinstance(b, Scaled):
        return scale(b.factor, matmul(a, b.kernel))
    if isinstance(a, Local) and not a.factors:
        return b
    if isinstance(b, Local) and not b.factors:
        return a
    if isinstance(a, Local) and isinstance(b, Local) and _aligned(a, b):
        p, q = a.placed, b.placed
        return Local.of(a.size, p | q | {left: matmul(p[left], q[left]) for left in p.keys() & q})
    if isinstance(a, Banded) and isinstance(b, Banded) and a.width == b.width == 1:
        return merged_from(a.times_band(b), "product", a, b)
    if isinstance(a, Fourier) and isinstance(b, Fourier) and a.layout == b.layout:
        return a.times(b)
    product = Product(a.size, a, b)
    banded = isinstance(a, Banded) and isinstance(b, Banded)
    if not banded and (a.size > MULTIPLIED_OUT or is_on_grid(a, b)):
        return product
    return merged_from(from_entries(a.size, product.entries()), "product", a, b)


def _aligned(a: Local, b: Local) -> bool:
    """Whether any two of their factors act on the same axis of the state, or on disjoint ones."""
    spans = {(left, left * f.size) for k in (a, b) for left, f in k.placed.items()}
    neighbours = itertools.pairwise(sorted(spans))
    return all(next_left % end == 0 for (_, end), (next_left, _) in neighbours)


def evidently_commute(a: Kernel, b: Kernel) -> bool:
    """Whether their formats alone show that AB = BA. False means that it is not known."""
    if isinstance(a, Scaled):
        return evidently_commute(a.kernel, b)
    if isinstance(b, Scaled):
        return evidently_commute(a, b.kernel)
    if isinstance(a, Local) and isinstance(b, Local):
        return _aligned(a, b) and not set(a.lefts) & set(b.lefts)
    if isinstance(a, Fourier) and isinstance(b, Fourier):
        return a.layout == b.layout
    return a is b or all(isinstance(k, Banded) and k.offsets == (0,) for k in (a, b))


def kron(kernels: list[Kernel]) -> Kernel:
    """The Kronecker product, with the first kernel the most significant."""
    placed: dict[int, Kernel] = {}
    factors: list[Split] = []
    size = 1
    for kernel in kernels:
        if isinstance(kernel, Scaled):
            factors.append(kernel.factor)
            kernel = kernel.kernel
        if isinstance(kernel, Local):
            placed |= {size * left: factor for left, factor in kernel.placed.items()}
        elif kernel.size == 1:
            factors.append(kernel.dense().map(lambda part: part[0, 0]))
        else:
            placed[size] = kernel
        size *= kernel.size
    result = _multiplied_out(Local.of(size, placed)) if placed else identity(size)
    for factor in factors:
        result = scale(factor, result)
    return result


def with_one_diagonal(kernel: Kernel) -> Kernel:
    """A large kernel with its diagonal terms summed once, so that no action has to sum them."""
    if kernel.size <= MULTIPLIED_OUT:
        return kernel
    diagonal, rest = kernel.split_diagonal()
    if diagonal is None:
        return kernel
    band = Banded.of({0: diagonal})
    return band if rest is None else Sum(kernel.size, (band, rest))


def centred(kernel: Kernel) -> tuple[Kernel, Array]:
    """`(A - s·1, s)` for a real shift s that centres the diagonal on zero, to lower the norm.

    Any shift is exact once the phase exp(-ist) is put back, so s needs no derivative.
    """
    diagonal, rest = kernel.split_diagonal()
    terms: list[Kernel] = []
    shift = jnp.zeros((), real_dtype())
    if diagonal is not None:
        diagonal, middle = diagonal.centred()
        terms.append(Banded.of({0: diagonal}))
        shift = shift + middle
    if rest is not None:
        rest, middle = rest.centred()
        terms.append(rest)
        shift = shift + middle
    # Kept as a sum, whose bound is the sum of the two bounds.
    return terms[0] if len(terms) == 1 else Sum(kernel.size, tuple(terms)), shift


def touching_zero(kernel: Kernel) -> tuple[Kernel, Array]:
    """`(A - s·1, s)` for the smallest real shift s that brings zero into the diagonal's range.

    Unlike with `centred`, the low levels of an oscillator keep their small energies, and so their
    small rounding errors.
    """
    diagonal, rest = kernel.split_diagonal()
    if diagonal is None or diagonal.re is None:
        return centred(kernel)
    shift = jax.lax.stop_gradient(jnp.clip(0, diagonal.re.min(), diagonal.re.max()))
    lowered = Banded.of({0: Split(diagonal.re - shift, diagonal.im)})
    return lowered if rest is None else Sum(kernel.size, (lowered, rest)), shift
