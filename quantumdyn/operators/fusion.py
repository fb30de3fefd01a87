"""Operator fusion: rewrite a large sum of few-site terms as a few passes over the state.

This is the gate fusion of circuit simulators, applied to a sum. The kernels are in `blocks.py`:

- Terms on neighbouring sites are summed into small dense blocks (`Blocks`).
- Couplings of distant sites that share a factor are applied together (`Stack`).
- Diagonal terms that lie in no block become one diagonal (`Diagonal`).

Nothing of the size of the full space is allocated.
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

# A block takes in neighbouring terms up to this dimension: four qubits, or three qutrits.
_BLOCK_LEVELS = 27
# The largest single factor that is made a dense block. A larger one keeps its own format.
_MOST_LEVELS = 36
# A product of two sums is never expanded into more terms than this.
_MOST_EXPANDED_TERMS = 1024


class Span(NamedTuple):
    """A run of neighbouring sites, as the middle axis of a ket shaped `(first, levels, -1)`."""

    first: int  # the dimension of the sites before the run
    end: int  # the dimension of those and of the run together

    @property
    def levels(self) -> int:
        return self.end // self.first

    def holds(self, other: "Span") -> bool:
        return self.first <= other.first and other.end <= self.end


# The results of `fused`, by the `id` of its argument, for as long as that lives.
_fused_by_id: dict[int, Kernel] = {}


class _Term(NamedTuple):
    """`coefficient` times the Kronecker product of `factors`."""

    coefficient: Split
    factors: dict[Span, Split]  # matrices, or the diagonals of a diagonal term
    kernel: Kernel  # as it was given

    @property
    def span(self) -> Span:
        """The run from its first site to its last."""
        return Span(min(self.factors).first, max(self.factors).end)


class _Classified(NamedTuple):
    """The terms of a sum, by how they are fused."""

    diagonal: list[_Term]
    short_range: list[_Term]  # those that fit in one block
    long_range: list[_Term]
    unfused: list[Kernel]


class _SharedFactors(NamedTuple):
    """Couplings A ⊗ B₁ + A ⊗ B₂ + …, to be applied as A ⊗ (B₁ + B₂ + …)."""

    leading: dict[Span, Split]  # the blocks of A
    last: Span
    trailing: list[Split]  # the matrices B on `last`


def fused(kernel: Kernel) -> Kernel:
    """The same operator in the form that acts fastest on kets."""
    if id(kernel) in _fused_by_id:
        return _fused_by_id[id(kernel)]
    result = _fused(kernel)
    # Cached, since fusing a spin chain takes as long as ten actions, and kernels never change.
    if isinstance(kernel, Sum) and result is not kernel and namespace(kernel, result) is np:
        _fused_by_id[id(kernel)] = result
        weakref.finalize(kernel, _fused_by_id.pop, id(kernel), None)
    return result


def _fused(kernel: Kernel) -> Kernel:
    if is_on_grid(kernel):
        return separated(kernel) or kernel
    if kernel.size <= structure.MULTIPLIED_OUT:
        return kernel
    size = kernel.size
    terms = expanded(kernel)
    if len(terms) == 1:
        _, local = _local(terms[0])
        if local is not None and len(local.factors) <= 1:
            return kernel
    diagonal, short, long, kept = _classified(terms)
    windows = _windows([term.span for term in short])
    inside = defaultdict(list)
    for term in short:
        inside[_window_of(term.span, windows)].append(term)
    outside = []
    for term in diagonal:
        if term.factors and (window := _window_of(term.span, windows)):
            factors = {span: _as_matrix(values) for span, values in term.factors.items()}
            inside[window].append(term._replace(factors=factors))
        else:
            outside.append(term)
    blocks = [
        _placed(size, {w: total([t.coefficient * _kron(t.factors, w) for t in inside[w]])})
        for w in windows
        if inside[w]
    ]
    if blocks:
        kept.append(Blocks(size, tuple(blocks)))
    if outside:
        kept.append(_one_diagonal(size, outside))
    kept += _stacks(size, long)
    return kept[0] if len(kept) == 1 else Sum(size, tuple(kept))


def _local(term: Kernel) -> tuple[Split, Local | None]:
    """A term's coefficient, and its Kronecker product, or None if it is something else."""
    factor = Split(np.ones(()))
    if isinstance(term, Scaled):
        factor, term = term.factor, term.kernel
    return factor, term if isinstance(term, Local) else None


def expanded(kernel: Kernel) -> list[Kernel]:
    """The terms of a kernel, with products of sums expanded where that gives few terms."""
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


def _classified(terms: list[Kernel]) -> _Classified:
    """Classify the terms. If they disagree on where the sites begin, none is fused."""
    diagonal, kept = [], []
    short: list[_Term] = []
    long: list[_Term] = []
    matrices: dict[int, Split] = {}
    for kernel in terms:
        coefficient, local = _local(kernel)
        placed = {} if local is None else local.placed
        factors = {Span(left, left * f.size): f for left, f in placed.items()}
        bands = {s: d for s, f in factors.items() if (d := _only_diagonal(f))}
        if local is not None and len(bands) == len(factors):
            diagonal.append(_Term(coefficient, bands, kernel))
        elif local is not None and all(f.size <= _MOST_LEVELS for f in factors.values()):
            matrices |= {id(f): f.dense() for f in factors.values() if id(f) not in matrices}
            dense = {span: matrices[id(f)] for span, f in factors.items()}
            term = _Term(coefficient, dense, kernel)
            if term.span.levels <= _BLOCK_LEVELS or len(factors) == 1:
                short.append(term)
            else:
                long.append(term)
        else:
            kept.append(_by_rows(kernel))
    cuts = sorted({cut for term in diagonal + short + long for s in term.factors for cut in s})
    if any(later % earlier for earlier, later in itertools.pairwise(cuts)):
        return _Classified([], [], [], terms)
    return _Classified(diagonal, short, long, kept)


def _only_diagonal(kernel: Kernel) -> Split | None:
    """The diagonal of a kernel that is stored as just that, and otherwise None."""
    return kernel.bands[0] if isinstance(kernel, Banded) and kernel.offsets == (0,) else None


def _by_rows(kernel: Kernel) -> Kernel:
    """A sparse kernel as `Rows`, if its rows are of similar length. Gathers beat scatters."""
    if isinstance(kernel, Scaled):
        return Scaled(kernel.size, kernel.factor, _by_rows(kernel.kernel))
    if type(kernel) is not Sparse:
        return kernel
    # Columns count too, since they are the rows of the adjoint.
    pattern = kernel.pattern
    longest = max(np.bincount(where).max() for where in (pattern.rows, pattern.columns))
    return Rows(kernel.size, pattern, kernel.values) if longest <= 4 * kernel.width else kernel


def _window_of(span: Span, windows: list[Span]) -> Span | None:
    """The first of the windows that holds `span`, if any does."""
    return next((w for w in windows if w.holds(span)), None)


def _windows(spans: list[Span]) -> list[Span]:
    """A greedy cover of the spans by runs of sites, one for each block, last sites first."""
    windows: list[Span] = []
    for span in sorted(set(spans), key=lambda span: (-span.end, span.first)):
        if _window_of(span, windows):
            continue
        if windows and windows[-1].end // span.first <= _BLOCK_LEVELS:
            windows[-1] = Span(span.first, windows[-1].end)
        else:
            windows.append(span)
    return windows


def _as_matrix(values: Split) -> Split:
    return values.map(lambda part: namespace(part).diag(part))


def _kron(factors: dict[Span, Split], window: Span, *, ndim: int = 2) -> Split:
    """The Kronecker product of the factors that lie in the window, with identities between them.

    With `ndim=1`, the factors and the result are diagonals.
    """

    def unit(size: int) -> Split:
        return Split(np.eye(size) if ndim == 2 else np.ones(size))

    def outer(a: Numbers, b: Numbers) -> Numbers:
        if ndim == 1:
            return (a[:, None] * b[None]).ravel()
        return (a[:, None, :, None] * b[None, :, None]).reshape(len(a) * len(b), -1)

    pieces = []
    covered = window.first
    for span in sorted(factors):
        if window.holds(span):
            if span.first > covered:
                pieces.append(unit(span.first // covered))
            pieces.append(factors[span])
            covered = span.end
    result = unit(window.end // covered)
    for piece in reversed(pieces):
        result = piece.bilinear(result, outer)
    return result


def _placed(size: int, matrices: dict[Span, Split]) -> Local:
    """The Kronecker product of these matrices, each as a dense block on its span."""
    blocks = {span.first: Block(span.levels, matrix) for span, matrix in matrices.items()}
    return Local.of(size, dict(blocks))


def _one_diagonal(size: int, terms: list[_Term]) -> Kernel:
    """Diagonal terms as one `Diagonal`, cut between sites into halves of about √size levels."""
    spans = {span for term in terms for span in term.factors}
    cuts = {size, *itertools.chain(*spans)}
    # Between two ends, untouched sites can be cut anywhere.
    cuts |= {a << n for a in cuts | {1} for n in range(size.bit_length()) if size % (a << n) == 0}
    free = [c for c in cuts if all(c % end == 0 or first % c == 0 for first, end in spans)]
    cut = min(free, key=lambda c: (max(c, size // c), c))

    def stacked(rows: list[Split]) -> Split:
        return concatenate([row.map(lambda part: part[None]) for row in rows])

    first = stacked([t.coefficient * _kron(t.factors, Span(1, cut), ndim=1) for t in terms])
    return Diagonal(
        size, first, stacked([_kron(t.factors, Span(cut, size), ndim=1) for t in terms])
    )


def _stacks(size: int, terms: list[_Term]) -> list[Kernel]:
    """Distant couplings as products of blocks, summed where all blocks but the last agree."""
    spans = sorted({span for term in terms for span in term.factors})
    # Factors that overlap must share a block.
    runs: list[Span] = []
    for first, end in spans:
        if runs and first < runs[-1].end:
            previous = runs.pop()
            runs.append(Span(previous.first, max(previous.end, end)))
        else:
            runs.append(Span(first, end))
    cells = _windows(runs)
    if any(cell.levels > _MOST_LEVELS for cell in cells):
        return [term.kernel for term in terms]
    shared: dict[Hashable, _SharedFactors] = {}
    for term in terms:
        *others, last = sorted({w for span in term.factors if (w := _window_of(span, cells))})
        leading = {w: _kron(term.factors, w) for w in others}
        key: Hashable = (last, *others, value_key([(m.re, m.im) for m in leading.values()]))
        trailing = shared.setdefault(key, _SharedFactors(leading, last, [])).trailing
        trailing.append(term.coefficient * _kron(term.factors, last))
    # Products of one pytree structure share a `Stack`, and so one compiled loop body.
    alike = defaultdict(list)
    for leading, last, trailing in shared.values():
        product = _placed(size, leading | {last: total(trailing)})
        alike[jax.tree.structure(product)].append(product)
    return [
        Stack(size, jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *products))
        for products in alike.values()
    ]
