"""A large kernel as a sum of Kronecker products, and the Frobenius norm of such a sum."""

import collections
import itertools
import math
from collections.abc import Sequence

import numpy as np

from .._arrays import Numbers, is_traced
from ..devices.resources import require_memory
from . import structure
from .composite import Local, Product, Scaled, Sum
from .kernel import Kernel

# A run of neighbouring sites, by the dimension before it and the dimension up to its end.
Run = tuple[int, int]

# A factor's part outside the span of the earlier ones is rounding below this share of its norm.
_IN_THE_SPAN = 1e-14
_MOST_STRINGS = 1 << 20


def unscaled(kernel: Kernel) -> tuple[Numbers, Kernel]:
    """Its coefficient, and the rest."""
    return (kernel.factor.join(), kernel.kernel) if isinstance(kernel, Scaled) else (1.0, kernel)


def listed(kernel: Kernel) -> Kernel:
    """As an explicit kernel."""
    require_memory({f"the elements of {kernel.size} levels": 8 * kernel.size * kernel.width})
    return structure.from_entries(kernel.size, kernel.entries())


def multiplied_out(kernel: Kernel) -> list[Kernel] | None:
    """Its terms, with every product of sums expanded. None if a product stays in its factors."""
    match kernel:
        case Sum():
            each = list(map(multiplied_out, kernel.terms))
            return None if any(x is None for x in each) else [t for x in each for t in x or ()]
        case Scaled():
            terms = multiplied_out(kernel.kernel)
            return terms and [structure.scale(kernel.factor, term) for term in terms]
        case Product():
            left, right = multiplied_out(kernel.left), multiplied_out(kernel.right)
            terms = [_product(*pair) for pair in itertools.product(left or (), right or ())]
            is_left = any(isinstance(unscaled(term)[1], Product) for term in terms)
            return terms if terms and not is_left else None
    return [kernel]


def _product(a: Kernel, b: Kernel) -> Kernel:
    """`structure.matmul`, which multiplies Kronecker products out where their factors overlap."""
    whole = structure.matmul(a, b)
    product = unscaled(whole)[1]
    if not isinstance(product, Product):
        return whole
    if not (isinstance(product.left, Local) and isinstance(product.right, Local)):
        return whole
    runs = _common_runs([product.left, product.right])
    merged = structure.matmul(_on_runs(product.left, runs), _on_runs(product.right, runs))
    return structure.scale(whole.factor, merged) if isinstance(whole, Scaled) else merged


def _common_runs(products: Sequence[Local]) -> list[Run]:
    """The shortest disjoint runs such that each factor lies within one."""
    runs: list[Run] = []
    for start, end in sorted({(x, x * f.size) for k in products for x, f in k.placed.items()}):
        if runs and start < runs[-1][1]:
            runs[-1] = math.gcd(runs[-1][0], start), math.lcm(runs[-1][1], end)
        else:
            runs.append((start, end))
    return runs


def _on_runs(product: Local, runs: Sequence[Run]) -> Local:
    """With one factor for each run on which it acts."""
    merged = {}
    for start, end in runs:
        inner = {x // start: f for x, f in product.placed.items() if start <= x < end}
        if len(inner) == 1 and 1 in inner and inner[1].size == end // start:
            merged[start] = inner[1]
        elif inner:
            merged[start] = listed(Local.of(end // start, inner))
    return Local.of(product.size, merged)


def norm_of_products(kernel: Kernel) -> float | None:
    """The Frobenius norm of a concrete sum of products of small factors, or else None.

    Each factor is expanded in orthonormal matrices of its run, which Gram and Schmidt's process
    builds from the identity on. Products of those are orthonormal too, as Pauli strings are. Like
    terms cancel before they are squared, so a small difference keeps its digits.
    """
    if is_traced(kernel) or (expansion := multiplied_out(kernel)) is None:
        return None
    terms = list(map(unscaled, expansion))
    products = [bare for _, bare in terms if isinstance(bare, Local)]
    runs = _common_runs(products)
    if len(products) < len(terms) or any(b // a > structure.MULTIPLIED_OUT for a, b in runs):
        return None
    bases = {a: [np.eye(b // a).ravel() / math.sqrt(b // a)] for a, b in runs}

    def parts(start: int, factor: Kernel) -> list[tuple[tuple[int, int], complex]]:
        """The place of each basis matrix that it holds, with its weight."""
        rest, basis = (
            np.asarray(factor.dense().join()).ravel() / math.sqrt(factor.size),
            bases[start],
        )
        least, weights = _IN_THE_SPAN * np.linalg.norm(rest), []
        for matrix in basis:
            weights.append(np.vdot(matrix, rest))
            rest = rest - weights[-1] * matrix
        if (size := np.linalg.norm(rest)) > least:
            basis.append(rest / size)
            weights.append(size)
        return [((start, i), x) for i, x in enumerate(weights) if not abs(x) <= least]

    strings: dict[tuple[tuple[int, int], ...], complex] = collections.defaultdict(complex)
    for (scale, _), product in zip(terms, products, strict=True):
        choices = [parts(*pair) for pair in _on_runs(product, runs).placed.items()]
        if len(strings) + math.prod(map(len, choices)) > _MOST_STRINGS:
            return None
        for choice in itertools.product(*choices):
            string = tuple(place for place, _ in choice if place[1] > 0)
            strings[string] += complex(scale) * math.prod(weight for _, weight in choice)
    return math.sqrt(kernel.size) * float(np.linalg.norm(list(strings.values())))
