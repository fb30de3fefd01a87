"""Functions of an operator, and commutators.

A function is taken on the operator's *support* alone, the sites on which it is not the identity:
f(1 ⊗ A) = 1 ⊗ f(A). Groups of terms with disjoint supports commute, so the exponential of their sum
is the product of their exponentials. A diagonal operator, a function of a grid's momenta and a
Pauli string need no matrix at all.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, overload

import jax.numpy as jnp
import numpy as np

from .._arrays import Numbers, all_finite, is_traced, namespace, numpy_rules
from ..devices.resources import require_memory
from ..linalg import matrix_functions
from ..linalg.matrix_functions import ScalarFunction, mapped
from ..linalg.split import Split
from . import elements, structure
from .composite import Local
from .constant import Operator, OperatorLike, as_constant
from .driven import TimeOperator, TimeOperatorLike, as_time_operator, plus_hc, simplest
from .explicit import Banded
from .fourier import Fourier
from .fusion import expanded
from .kernel import Kernel
from .liouvillians import Superoperator, as_superoperator, assuperoperator
from .product_sums import unscaled
from .sites import placed
from .symmetry import acts_hermitian, seen_hermitian
from .tags import Tags

# The real numbers held for each element of a matrix while a function of it is taken.
_WORKING_NUMBERS = 16


@overload
def expm(A: Superoperator) -> Superoperator: ...
@overload
def expm(A: OperatorLike) -> Operator: ...
def expm(A: OperatorLike | Superoperator) -> Operator | Superoperator:
    """The exponential Σ Aᵏ/k! of a constant operator or superoperator.

    It forms matrices only on the sites that terms of `A` join. To evolve a state of a large,
    interacting system, use `sesolve`. A traced `A` with a norm above 1e9, or 1e4 in single
    precision, gives NaN.

    Returns:
        One of the same kind, shape and dims.

    Examples:
        >>> turn = qd.expm(-0.5j * qd.embed(qd.sigmax(), 7, (2,) * 24))
        >>> print(f"{turn[0, 0].real:.4f}")
        0.8776
    """
    if (S := as_superoperator(A)) is not None:
        matrix = S.to_dense() if is_traced(S) else np.asarray(S)
        return assuperoperator(matrix_functions.exponential(matrix), S._dims)
    A = _as_argument(A)

    def exp(values: Numbers) -> Numbers:
        return namespace(values).exp(values)

    def of_matrix(matrix: Numbers) -> Numbers:
        return matrix_functions.exponential(matrix)

    factors = (group.function(exp, of_matrix) for group in _groups(A._kernel, apart=True))
    return _as_result(functools.reduce(structure.matmul, factors), A, A.hermitian)


def funm(A: OperatorLike, f: ScalarFunction) -> Operator:
    """f(A) = Σ f(λ) |λ⟩⟨λ|, such as a square root or cos φ.

    First and second derivatives hold at degenerate eigenvalues too.

    Args:
        A: A Hermitian operator, or any concrete one that can be diagonalised. A traced one that
            is not Hermitian gives NaN.
        f: It maps an array of eigenvalues, each by itself. Under a transformation it must be
            written with `jax.numpy`.

    Returns:
        An operator with the shape and dims of `A`.

    Examples:
        >>> print(qd.funm(qd.number(3), np.sqrt).diagonal().round(3))
        [0.    1.    1.414]
    """
    A = _as_argument(A)
    if not callable(f):
        raise ValueError(f"`f` must be a function of the eigenvalues, got {type(f).__name__}")
    is_known = (A.hermitian and not A._asserted) or seen_hermitian(A._kernel)
    is_real = []

    def of_values(values: Numbers) -> Numbers:
        found = mapped(f, values.real if is_known else values)
        is_real.append(is_known and found.dtype.kind != "c")
        return found

    def of_matrix(matrix: Numbers) -> Numbers:
        if not is_known and not is_traced(matrix):
            return matrix_functions.of_general(f, np.asarray(matrix))
        found, stays_hermitian = matrix_functions.of_hermitian(f, matrix)
        is_real.append(stays_hermitian)
        if is_known:
            return found
        return found * jnp.where(acts_hermitian(A._kernel), 1, np.nan).astype(found.dtype)

    (whole,) = _groups(A._kernel, apart=False)
    return _as_result(whole.function(of_values, of_matrix), A, any(is_real))


def _as_argument(A: object) -> Operator:
    if isinstance(A, TimeOperator):
        raise ValueError(
            "`A` must be constant. Take it at one time as `A(t)`, or use `qd.propagator`"
        )
    operator = as_constant(A, "A")
    if not is_traced(operator) and not all_finite(operator):
        raise ValueError("`A` holds a NaN or an infinity")
    return operator


def _as_result(kernel: Kernel, A: Operator, hermitian: bool) -> Operator:
    """With the tags of `A`, widened: a function holds its powers, which move more quanta."""
    ladders = tuple(
        x._replace(least=min(x.least, -2) * (x.least < 0), most=max(x.most, 2) * (x.most > 0))
        for x in A._tags.ladders
    )
    tags: Tags = dataclasses.replace(A._tags, ladders=ladders)
    return Operator(kernel, A._dims, hermitian, hermitian and A._asserted, _tags=tags)


class _Group(NamedTuple):
    """A sum of terms, as a kernel on its support: those `sites` of a space with these `dims`."""

    kernel: Kernel
    sites: list[int]
    dims: tuple[int, ...]

    @numpy_rules()
    def function(self, f: ScalarFunction, of_matrix: Callable[[Numbers], Numbers]) -> Kernel:
        """f of it on the whole space, given f for an array of eigenvalues and for a matrix."""
        kernel, n = self.kernel, self.kernel.size
        scale, bare = unscaled(kernel)
        if n > structure.MULTIPLIED_OUT and _squares_to_one(bare):
            # Its eigenvalues are ±scale, with the projectors (1 ± P)/2.
            up, down = f(scale * np.array([1.0, -1.0]))
            parts = ((up + down) / 2, structure.identity(n)), ((up - down) / 2, bare)
            found = structure.add(*(structure.scale(Split.of(c), part) for c, part in parts))
        elif elements.is_diagonal(kernel):
            require_memory({f"a diagonal of {n} levels": 8 * n})
            found = Banded.of({0: Split.of(f(elements.diagonal(kernel)))})
        elif isinstance(kernel, Fourier):
            symbol = Split.of(f(kernel.symbol.join()))
            found = dataclasses.replace(kernel, symbol=symbol, degree=math.inf)
        else:
            what = f"a function of a matrix of {n} levels. To evolve a state, use `qd.sesolve`"
            require_memory({what: _WORKING_NUMBERS * n**2})
            found = structure.from_matrix(of_matrix(kernel.dense().join()))
        return placed(found, self.sites, self.dims)


def _squares_to_one(kernel: Kernel) -> bool:
    """Whether it is a product of small concrete factors that do so, as a Pauli string is."""
    if not isinstance(kernel, Local) or is_traced(kernel):
        return False
    if any(factor.size > structure.MULTIPLIED_OUT for factor in kernel.factors):
        return False
    matrices = (np.asarray(factor.dense().join()) for factor in kernel.factors)
    return all(np.array_equal(x @ x, np.eye(len(x))) for x in matrices)


def _groups(kernel: Kernel, *, apart: bool) -> list[_Group]:
    """Its terms on their joint support, or if `apart` in as many disjoint groups as there are."""
    whole = [_Group(kernel, [0], (kernel.size,))]
    terms = [unscaled(term) for term in expanded(kernel)]
    products = [bare for _, bare in terms if isinstance(bare, Local)]
    if len(products) < len(terms):
        return whole
    # Sites are the stretches between the ends of the factors.
    spans = [[(left, left * f.size) for left, f in bare.placed.items()] for bare in products]
    cuts = sorted({1, kernel.size, *(end for own in spans for span in own for end in span)})
    if not any(spans) or any(later % earlier for earlier, later in itertools.pairwise(cuts)):
        return whole
    dims = tuple(later // earlier for earlier, later in itertools.pairwise(cuts))
    supports = [{i for a, b in own for i in range(cuts.index(a), cuts.index(b))} for own in spans]

    joined: list[set[int]] = []
    for support in filter(None, supports):
        met = [other for other in joined if other & support or not apart]
        joined = [other for other in joined if other not in met] + [support.union(*met)]

    def group(support: set[int]) -> _Group:
        sites = sorted(support)
        left_of = {
            cuts[site]: math.prod(dims[i] for i in sites[:k]) for k, site in enumerate(sites)
        }
        size, members = math.prod(dims[site] for site in sites), []
        for (scale, _), bare, own in zip(terms, products, supports, strict=True):
            if own & support or not (own or apart):
                moved = Local.of(size, {left_of[left]: f for left, f in bare.placed.items()})
                members.append(structure.scale(Split.of(scale * np.ones(())), moved))
        return _Group(functools.reduce(structure.add, members), sites, dims)

    groups = list(map(group, joined))
    if apart and (offsets := [x for (x, _), own in zip(terms, supports, strict=True) if not own]):
        # A multiple of the identity is a group of its own, on any site.
        groups.append(_Group(Banded.of({0: Split.of(sum(offsets) * np.ones(dims[0]))}), [0], dims))
    return groups


def commutator(
    A: TimeOperatorLike, B: TimeOperatorLike, *, anti: bool = False
) -> Operator | TimeOperator:
    """AB - BA, or with `anti` AB + BA, of operators that may depend on time.

    Both are `(n, n)`, and so is the operator that it returns.

    Examples:
        >>> print(qd.commutator(qd.sigmax(), qd.sigmay())[0, 0].imag)  # [X, Y] = 2iZ
        2.0
    """
    A, B = as_time_operator(A, "A"), as_time_operator(B, "B")
    if anti and all(x.hermitian and not any(a._asserted for _, a in x._terms) for x in (A, B)):
        return plus_hc(A @ B)
    return simplest(A @ B + B @ A if anti else A @ B - B @ A)
