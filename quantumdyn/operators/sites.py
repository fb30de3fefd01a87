"""Put the tensor factors of a kernel on other sites, in any order and with gaps between them.

A sum or a product keeps its form. An explicit matrix has its rows and columns renumbered. In a
large space, one that spans a gap is first split there, as A = Σ_k L_k ⊗ R_k.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from .._arrays import as_integer, namespace
from ..linalg.split import Split
from . import structure
from .composite import Local, Product, Scaled, Sum
from .kernel import Entries, Kernel
from .tags import Factor, Tags, factors_of

# What a user may pass for one tensor factor or several.
Sites: TypeAlias = int | Sequence[int]
Dims: TypeAlias = tuple[int, ...]

# Two blocks are multiples of each other if their scaled elements agree to this many decimals.
_DECIMALS = 15


def as_sites(sites: Sites, name: str, dims: Dims, *, least: int = 1) -> tuple[int, ...]:
    """A user's sites, checked to be at least so many different factors of `dims`."""
    listed = tuple(as_integer(site, name, below=len(dims)) for site in np.atleast_1d(sites))
    if len(set(listed)) != len(listed):
        raise ValueError(f"`{name}` must not repeat a site, got {sites}")
    if len(listed) < least:
        raise ValueError(f"`{name}` must list at least {least} of the sites of dims {dims}")
    return listed


def is_a_run(sites: Sequence[int]) -> bool:
    """Whether they are neighbours, in rising order."""
    return list(sites) == list(range(sites[0], sites[0] + len(sites)))


def placed(kernel: Kernel, sites: Sequence[int], dims: Dims) -> Kernel:
    """The kernel on a space with these `dims`, with its factor i on `sites[i]`."""
    if is_a_run(sites):
        before, after = math.prod(dims[: sites[0]]), math.prod(dims[sites[-1] + 1 :])
        return structure.kron([structure.identity(before), kernel, structure.identity(after)])
    own, size = tuple(dims[site] for site in sites), math.prod(dims)
    match kernel:
        case Sum():
            return functools.reduce(structure.add, (placed(x, sites, dims) for x in kernel.terms))
        case Scaled():
            return structure.scale(kernel.factor, placed(kernel.kernel, sites, dims))
        case Product():
            return structure.matmul(*(placed(x, sites, dims) for x in (kernel.left, kernel.right)))
        case Local() if (runs := _runs_of_factors(kernel, own)) is not None:
            factors = (
                placed(x, sites[run], dims) for x, run in zip(kernel.factors, runs, strict=True)
            )
            return functools.reduce(structure.matmul, factors, structure.identity(size))
    if size <= structure.MULTIPLIED_OUT:
        others = [site for site in range(len(dims)) if site not in sites]
        kernel = structure.kron([kernel, structure.identity(size // kernel.size)])
        sites = [*sites, *others]
    in_order, entries = sorted(sites), _sorted_by_site(kernel.entries(), sites, dims)
    if is_a_run(in_order):
        return placed(structure.from_entries(kernel.size, entries), in_order, dims)
    gap = next(i for i in range(len(sites)) if not is_a_run(in_order[: i + 1]))
    first = math.prod(dims[site] for site in in_order[:gap])
    terms = (
        structure.matmul(placed(left, in_order[:gap], dims), placed(right, in_order[gap:], dims))
        for left, right in _kronecker_terms(entries, first, kernel.size // first)
    )
    return functools.reduce(structure.add, terms)


def _runs_of_factors(kernel: Local, dims: Dims) -> list[slice] | None:
    """The sites that each factor covers, or None if one ends inside a site."""
    site_after = {math.prod(dims[:site]): site for site in range(len(dims) + 1)}
    ends = [(left, left * factor.size) for left, factor in kernel.placed.items()]
    if not all(end in site_after for pair in ends for end in pair):
        return None
    return [slice(site_after[start], site_after[stop]) for start, stop in ends]


def _sorted_by_site(entries: Entries, sites: Sequence[int], dims: Dims) -> Entries:
    """The same matrix with its factors in the rising order of their `sites`."""
    own, order = [dims[site] for site in sites], np.argsort(sites)
    old_numbers = np.arange(math.prod(own)).reshape(own).transpose(order).ravel()
    new_numbers = np.argsort(old_numbers)
    return Entries(new_numbers[entries.rows], new_numbers[entries.columns], entries.values)


def _kronecker_terms(entries: Entries, first: int, second: int) -> Iterator[tuple[Kernel, Kernel]]:
    """Pairs (L, R) of these sizes with A = Σ L ⊗ R.

    A is Σ |i⟩⟨j| ⊗ A_ij. Concrete blocks A_ij that are multiples of each other share a term, so a
    product such as X ⊗ Z stays one.
    """
    entries = structure.nonzero(structure.merged(first * second, entries))
    if len(entries.rows) == 0:
        yield structure.from_entries(first, entries), structure.identity(second)
    (i, rows), (j, columns) = np.divmod(entries.rows, second), np.divmod(entries.columns, second)
    inner, block_of = Entries(rows, columns, entries.values), i * first + j
    terms: dict[object, tuple[Entries, dict[int, complex]]] = {}
    for number in np.unique(block_of).tolist():
        block, key, weight = inner.select(block_of == number), number, 1.0
        if namespace(block.values) is np:
            values = block.values.join()
            weight = values[np.abs(values).argmax()]
            block = block._replace(values=Split.of(values / weight))
            scaled = np.round(values / weight, _DECIMALS) + 0j
            key = block.rows.tobytes(), block.columns.tobytes(), (scaled + 0.0).tobytes()
        terms.setdefault(key, (block, {}))[1][number] = weight
    for block, weights in terms.values():
        positions = np.divmod(np.array(list(weights)), first)
        left = Entries(*positions, Split.of(np.array(list(weights.values()))))
        yield structure.from_entries(first, left), structure.from_entries(second, block)


def placed_tags(tags: Tags, sites: Sequence[int], dims: Dims) -> Tags:
    """The tags of what `placed` gives."""
    whole = factors_of(dims)
    pairs = list(
        zip(factors_of(tuple(dims[i] for i in sites)), (whole[i] for i in sites), strict=True)
    )

    def moved(factor: Factor) -> list[Factor]:
        """One within a site moves with it. One that spans several sites stands for each."""
        for old, new in pairs:
            if old.holds(factor):
                return [Factor(new.before * (factor.before // old.before), factor.levels)]
        return [new for old, new in pairs if factor.holds(old)]

    ladders = (x._replace(factor=new) for x in tags.ladders for new in moved(x.factor))
    unread, exact = (
        sorted({new for x in own for new in moved(x)}) for own in (tags.unread, tags.exact)
    )
    return Tags(tuple(sorted(ladders)), tuple(unread), tuple(exact))
