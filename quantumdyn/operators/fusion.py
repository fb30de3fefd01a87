"""Rewrite a large sum of products on a few sites as a few passes over the state.

Neighbouring terms become one small dense block. Distant couplings that share a factor are applied
together. Diagonal terms that no block holds become one diagonal. Nothing of the full size is made.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from .._arrays import Numbers, namespace
from .._tracing import value_key
from ..linalg.split import Split, concatenate, total
from . import structure
from .blocks import Block, Blocks, Diagonal, Stack
from .composite import Local, Product, Scaled, Sum, terms_of
from .explicit import Banded, Rows, Sparse
from .fourier import is_on_grid
from .kernel import Kernel
from .pointwise import separated

# A block grows to four qubits or three qutrits, and a single term may need a few more levels.
_BLOCK_LEVELS, _MOST_LEVELS = 27, 36
_MOST_EXPANDED_TERMS = 1024

# The levels before a run of sites, and up to its end.
Span = tuple[int, int]

_known: dict[int, Kernel] = {}


class _Term(NamedTuple):
    coefficient: Split
    factors: dict[Span, Split]  # matrices, or the diagonals of a diagonal term
    kernel: Kernel  # as it was given

    @property
    def span(self) -> Span:
        return min(self.factors)[0], max(self.factors)[1]


def fused(kernel: Kernel) -> Kernel:
    """The same operator in the form that acts fastest on kets."""
    if id(kernel) in _known:
        return _known[id(kernel)]
    result = _fused(kernel)
    # For a chain of spins this takes as long as ten actions, and kernels never change.
    if isinstance(kernel, Sum) and result is not kernel and namespace(kernel, result) is np:
        _known[id(kernel)] = result
        weakref.finalize(kernel, _known.pop, id(kernel), None)
    return result


def _fused(kernel: Kernel) -> Kernel:
    if is_on_grid(kernel):
        return separated(kernel) or kernel
    if kernel.size <= structure.MULTIPLIED_OUT:
        return kernel
    size, terms = kernel.size, expanded(kernel)
    if len(terms) == 1 and (whole := _local(terms[0])[1]) and not whole.factors[1:]:
        return kernel
    diagonal, short, long, kept = _sorted_out(terms)
    windows = _windows([term.span for term in short])
    inside = defaultdict(list)
    for term in short:
        inside[_holder(term.span, windows)].append(term)
    outside = []
    for term in diagonal:
        if term.factors and (window := _holder(term.span, windows)):
            factors = {span: _as_matrix(values) for span, values in term.factors.items()}
            inside[window].append(term._replace(factors=factors))
        else:
            outside.append(term)
    blocks = [
        _placed(size, {w: total([t.coefficient * _kron(t.factors, w) for t in inside[w]])})
        for w in windows
        if inside[w]
    ]
    kept += [Blocks(size, tuple(blocks))] if blocks else []
    kept += [_one_diagonal(size, outside)] if outside else []
    kept += _stacks(size, long)
    return kept[0] if len(kept) == 1 else Sum(size, tuple(kept))


def _local(term: Kernel) -> tuple[Split, Local | None]:
    factor = Split(np.ones(()))
    if isinstance(term, Scaled):
        factor, term = term.factor, term.kernel
    return factor, term if isinstance(term, Local) else None


def expanded(kernel: Kernel) -> list[Kernel]:
    """The terms, with products of sums on sites multiplied out."""
    if isinstance(kernel, Sum):
        return [term for part in terms_of(kernel) for term in expanded(part)]
    if isinstance(kernel, Scaled) and isinstance(kernel.kernel, Product | Sum):
        return [structure.scale(kernel.factor, term) for term in expanded(kernel.kernel)]
    if not isinstance(kernel, Product):
        return [kernel]
    left, right = expanded(kernel.left), expanded(kernel.right)
    few = len(left) * len(right) <= min(_MOST_EXPANDED_TERMS, 4 * (len(left) + len(right)))
    if few and all(_local(term)[1] for term in left + right):
        return [structure.matmul(a, b) for a, b in itertools.product(left, right)]
    return [Product(kernel.size, fused(kernel.left), fused(kernel.right))]


def _sorted_out(terms: list[Kernel]) -> tuple[list[_Term], list[_Term], list[_Term], list[Kernel]]:
    """The diagonal terms, those on neighbouring sites, those on distant ones, and the rest."""
    diagonal, kept = [], []
    short: list[_Term] = []
    long: list[_Term] = []
    matrices: dict[int, Split] = {}
    for kernel in terms:
        coefficient, local = _local(kernel)
        placed = {} if local is None else local.placed
        factors = {(left, left * f.size): f for left, f in placed.items()}
        bands = {s: d for s, f in factors.items() if (d := _only_diagonal(f))}
        if local is not None and len(bands) == len(factors):
            diagonal.append(_Term(coefficient, bands, kernel))
        elif local is not None and all(f.size <= _MOST_LEVELS for f in factors.values()):
            matrices |= {id(f): f.dense() for f in factors.values() if id(f) not in matrices}
            dense = {span: matrices[id(f)] for span, f in factors.items()}
            term = _Term(coefficient, dense, kernel)
            first, end = term.span
            (short if end // first <= _BLOCK_LEVELS or len(factors) == 1 else long).append(term)
        else:
            kept.append(_by_rows(kernel))
    cuts = sorted({cut for term in diagonal + short + long for s in term.factors for cut in s})
    if any(later % earlier for earlier, later in itertools.pairwise(cuts)):
        return [], [], [], terms
    return diagonal, short, long, kept


def _only_diagonal(kernel: Kernel) -> Split | None:
    return kernel.bands[0] if isinstance(kernel, Banded) and kernel.offsets == (0,) else None


def _by_rows(kernel: Kernel) -> Kernel:
    """A sparse matrix with rows of like length as one that gathers, which beats scattering."""
    if isinstance(kernel, Scaled):
        return Scaled(kernel.size, kernel.factor, _by_rows(kernel.kernel))
    if type(kernel) is not Sparse:
        return kernel
    longest = max(np.bincount(where).max() for where in kernel.entries()[:2])
    return (
        Rows(kernel.size, kernel.pattern, kernel.values) if longest <= 4 * kernel.width else kernel
    )


def _holder(span: Span, windows: list[Span]) -> Span | None:
    return next((w for w in windows if w[0] <= span[0] and span[1] <= w[1]), None)


def _windows(spans: list[Span]) -> list[Span]:
    """Few runs of sites that hold all these, from the last to the first."""
    windows: list[Span] = []
    for span in sorted(set(spans), key=lambda span: (-span[1], span[0])):
        if _holder(span, windows):
            continue
        if windows and windows[-1][1] // span[0] <= _BLOCK_LEVELS:
            windows[-1] = (span[0], windows[-1][1])
        else:
            windows.append(span)
    return windows


def _as_matrix(values: Split) -> Split:
    return values.map(lambda part: namespace(part).diag(part))


def _kron(factors: dict[Span, Split], window: Span, *, ndim: int = 2) -> Split:
    """The matrix, or with `ndim` 1 the diagonal, of the factors that lie in the window."""

    def unit(size: int) -> Split:
        return Split(np.eye(size) if ndim == 2 else np.ones(size))

    def outer(a: Numbers, b: Numbers) -> Numbers:
        if ndim == 1:
            return (a[:, None] * b[None]).ravel()
        return (a[:, None, :, None] * b[None, :, None]).reshape(len(a) * len(b), -1)

    pieces, covered = [], window[0]
    for (first, end), factor in sorted(factors.items(), key=lambda item: item[0]):
        if _holder((first, end), [window]):
            pieces += [unit(first // covered)] * (first > covered) + [factor]
            covered = end
    result = unit(window[1] // covered)
    for piece in reversed(pieces):
        result = piece.bilinear(result, outer)
    return result


def _placed(size: int, matrices: dict[Span, Split]) -> Local:
    blocks = {first: Block(end // first, m) for (first, end), m in matrices.items()}
    return Local.of(size, dict(blocks))


def _one_diagonal(size: int, terms: list[_Term]) -> Kernel:
    spans = {span for term in terms for span in term.factors}
    cuts = {size, *itertools.chain(*spans)}
    # Between two ends, untouched sites can be cut anywhere.
    cuts |= {a << n for a in cuts | {1} for n in range(size.bit_length()) if size % (a << n) == 0}
    free = [c for c in cuts if all(c % end == 0 or first % c == 0 for first, end in spans)]
    cut = min(free, key=lambda c: (max(c, size // c), c))

    def stacked(rows: list[Split]) -> Split:
        return concatenate([row.map(lambda part: part[None]) for row in rows])

    first = stacked([t.coefficient * _kron(t.factors, (1, cut), ndim=1) for t in terms])
    return Diagonal(size, first, stacked([_kron(t.factors, (cut, size), ndim=1) for t in terms]))


def _stacks(size: int, terms: list[_Term]) -> list[Kernel]:
    """Distant couplings as products of blocks, summed where all blocks but the last agree."""
    spans = sorted({span for term in terms for span in term.factors})
    # Factors that overlap must share a block.
    runs: list[Span] = []
    for first, end in spans:
        if runs and first < runs[-1][1]:
            first, end = runs[-1][0], max(runs.pop()[1], end)
        runs.append((first, end))
    cells = _windows(runs)
    shared: dict[Hashable, tuple[dict[Span, Split], Span, list[Split]]] = {}
    if any(end // first > _MOST_LEVELS for first, end in cells):
        return [term.kernel for term in terms]
    for term in terms:
        *others, last = sorted({w for span in term.factors if (w := _holder(span, cells))})
        leading = {w: _kron(term.factors, w) for w in others}
        key: Hashable = (last, *others, value_key([(m.re, m.im) for m in leading.values()]))
        trailing = shared.setdefault(key, (leading, last, []))[2]
        trailing.append(term.coefficient * _kron(term.factors, last))
    alike = defaultdict(list)
    for leading, last, trailing in shared.values():
        product = _placed(size, leading | {last: total(trailing)})
        alike[jax.tree.structure(product)].append(product)
    return [
        Stack(size, jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *products))
        for products in alike.values()
    ]
