"""A model of many sites as small clusters, in which its rotating-wave approximation is checked.

The check's tables have a row for each level, which a long chain could not hold. A dropped term's
cluster holds the sites that it acts on, and those of the terms that touch them. Every term within
the cluster is taken exactly. One that reaches out of it shifts a level by at most its norm, so the
levels are widened by the sum of those norms.

The code runs on NumPy's arrays as well as JAX's.
"""

import bisect
import functools
import itertools
import math
import operator
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .._arrays import Numbers, namespace
from ..linalg.split import Split
from .carriers import Table
from .composite import Local, Product, Scaled, Sum
from .couplings import entries_of
from .kernel import Kernel
from .lookups import gathered, rows

# A model of up to this many levels is checked whole.
ALWAYS_WHOLE = 4096
# A cluster takes in no more neighbours than fit in this many levels.
_LARGEST_CLUSTER = 1024
# A model with a larger factor than that is checked whole up to this size, since bounds on such a
# factor are loose. No cluster is larger either, unless one matrix of the model is.
_LARGEST_TABLE = 1 << 18


class Cluster(NamedTuple):
    """A model restricted to a few sites."""

    table: Table
    occupied: Numbers | None  # `(levels,)`, the state's amplitude in each level, if it is known
    slack: Numbers  # by how much the terms that it lacks can shift a level


class _Monomial(NamedTuple):
    """A product of scalars and matrices. Each matrix has the dimension `left` before its sites."""

    scales: tuple[Split, ...]
    factors: tuple[tuple[int, Kernel], ...]  # (left, matrix)

    def __matmul__(self, other: "_Monomial") -> "_Monomial":
        return _Monomial(self.scales + other.scales, self.factors + other.factors)

    def norm(self) -> Numbers:
        """An upper bound on its 2-norm."""
        norms = [scale.abs() for scale in self.scales] + [_norm(a) for _, a in self.factors]
        return math.prod(norms)


class _Piece(NamedTuple):
    """One monomial of a term of the model, with the sites that it acts on."""

    term: int  # its index in the table
    sites: frozenset[int]
    monomial: _Monomial


def clusters_of(table: Table, occupied: Numbers | None) -> list[Cluster] | None:
    """Clusters that cover the dropped terms. A small model is one cluster.

    None if a dropped term acts on so many sites at once that it cannot be checked.
    """
    whole = [Cluster(table, occupied, 0.0)]
    if table.size <= ALWAYS_WHOLE:
        return whole
    monomials = [(i, own) for i, a in enumerate(table.kernels) for own in _monomials(a, 1)]
    spans = {(left, left * a.size) for _, own in monomials for left, a in own.factors}
    largest = max((end // left for left, end in spans), default=1)
    if largest > _LARGEST_CLUSTER and table.size <= _LARGEST_TABLE:
        return whole
    sites = _Sites(spans, table.size)
    pieces = [_Piece(i, sites.under(own), own) for i, own in monomials]
    touching = defaultdict[int, list[int]](list)
    for number, piece in enumerate(pieces):
        for site in piece.sites:
            touching[site].append(number)

    def near(members: frozenset[int]) -> list[_Piece]:
        return [pieces[i] for i in sorted({i for site in members for i in touching[site]})]

    chosen = list[frozenset[int]]()
    cores = dict.fromkeys(x.sites for x in pieces if x.sites and table.roles[x.term].is_dropped)
    for members in cores:
        if sites.levels(members) > max(_LARGEST_TABLE, largest):
            return None
        for piece in near(members):
            if sites.levels(members | piece.sites) <= _LARGEST_CLUSTER:
                members |= piece.sites
        if not any(members <= other for other in chosen):
            chosen = [other for other in chosen if not other <= members] + [members]
    return [_cluster(table, occupied, sites, members, near(members)) for members in chosen]


class _Sites:
    """The finest tensor factors that the matrices of a model tell apart."""

    def __init__(self, spans: set[tuple[int, int]], size: int) -> None:
        cuts = {1, size, *itertools.chain(*spans)}
        self.lefts = sorted(a for a in cuts if all(max(a, b) % min(a, b) == 0 for b in cuts))
        self.dims = [end // left for left, end in itertools.pairwise(self.lefts)]

    def under(self, monomial: _Monomial) -> frozenset[int]:
        """The sites that a monomial acts on."""
        return frozenset(
            site
            for left, a in monomial.factors
            for site in range(self._site_at(left), bisect.bisect_left(self.lefts, left * a.size))
        )

    def _site_at(self, left: int) -> int:
        return bisect.bisect_right(self.lefts, left) - 1

    def levels(self, members: frozenset[int]) -> int:
        """The dimension of the space of these sites."""
        return math.prod(self.dims[site] for site in members)

    def restricted(self, monomial: _Monomial, members: frozenset[int]) -> Kernel:
        """The monomial as a kernel on these sites alone."""
        size = self.levels(members)
        factors: list[Kernel] = []
        for left, a in monomial.factors:
            site = self._site_at(left)
            before = math.prod(self.dims[other] for other in members if other < site)
            factors.append(Local(size, (before * left // self.lefts[site],), (a,)))
        product = functools.reduce(lambda a, b: Product(size, a, b), factors)
        return functools.reduce(lambda a, scale: Scaled(size, scale, a), monomial.scales, product)


def _cluster(
    table: Table,
    occupied: Numbers | None,
    sites: _Sites,
    members: frozenset[int],
    touching: list[_Piece],
) -> Cluster:
    """The model on the sites `members`, from the pieces that touch them."""
    within = defaultdict[int, list[Kernel]](list)
    slack = 0 * table.tones.rate[0]
    for term, own, monomial in touching:
        role = table.roles[term]
        if own <= members:
            within[term].append(sites.restricted(monomial, members))
        elif not (role.is_a_jump or role.is_dropped):
            tones = table.tones_of(term)
            peak = (abs(rows(table.constants, tones)) * table.tones.at(tones).peak).sum()
            slack = slack + peak * monomial.norm()
    size = sites.levels(members)
    kernels: dict[int, Kernel] = {term: Sum(size, tuple(own)) for term, own in within.items()}
    if occupied is not None:
        # The norm over the other sites. The state's many small amplitudes add up there.
        others = tuple(site for site in range(len(sites.dims)) if site not in members)
        occupied = (occupied.reshape(sites.dims) ** 2).sum(others).ravel() ** 0.5
    return Cluster(table.with_only(kernels), occupied, slack)


def _monomials(kernel: Kernel, left: int) -> list[_Monomial]:
    """A kernel, which has the dimension `left` before it, expanded into a sum of monomials."""
    match kernel:
        case Sum():
            return [own for term in kernel.terms for own in _monomials(term, left)]
        case Scaled():
            parts = [[_Monomial((kernel.factor,), ())], _monomials(kernel.kernel, left)]
        case Local():
            parts = [_monomials(factor, left * own) for own, factor in kernel.placed.items()]
        case Product():
            parts = [_monomials(kernel.left, left), _monomials(kernel.right, left)]
        case _:
            return [_Monomial((), ((left, kernel),))]
    one = _Monomial((), ())
    return [functools.reduce(operator.matmul, own, one) for own in itertools.product(*parts)]


def _norm(kernel: Kernel) -> Numbers:
    """Schur's bound, the geometric mean of the largest sums along a row and along a column."""
    if (entries := entries_of(kernel)) is None:
        return 0.0
    sizes = entries.values.abs()
    zeros = namespace(sizes).zeros(kernel.size, sizes.dtype)
    row_sum = gathered(np.add, zeros, entries.rows, sizes).max()
    column_sum = gathered(np.add, zeros, entries.columns, sizes).max()
    return (row_sum * column_sum) ** 0.5
