"""Any linear map of matrices, as an operator on the n² elements of the row-stacked `rho.ravel()`.

    (A ρ B).ravel() = (A ⊗ Bᵀ) ρ.ravel()

The Kronecker products stay in their factors, by the algebra of `structure.py`.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np

from .._arrays import Numbers, is_traced, without_derivatives
from .._pytree import Pytree
from ..linalg.split import Split
from ..signals import Signal
from . import structure
from .constant import Operator, identity
from .driven import Term, TimeOperator, bilinear
from .dropped import held_by
from .explicit import Dense
from .fourier import Fourier, is_on_grid
from .jumps import Jump
from .kernel import Entries, Kernel
from .ladders import read_tags
from .on_host import acted
from .symmetry import DOUBLE_ROUNDOFF
from .tags import NO_TAGS

# Up to this many levels, a concrete map is tried on a Hermitian matrix to see if it keeps it so.
_LARGEST_TRIED = 128
# The image may miss being Hermitian by this many roundings of its largest element.
_ROUNDINGS = 64
# A phase that no model is likely to share, so that the terms of `sides` do not cancel.
_GENERIC_PHASE = Split(np.cos(np.ones(())), np.sin(np.ones(())))

Sides = tuple[Operator, Operator]


class GeneralMap(Pytree):
    """ρ → Σ f(t) A ρ B, or a matrix with no such structure."""

    on_vectors: TimeOperator  # with no dims and no tags
    # Stand-ins for all the A and for all the B†, on n levels. They change the same quanta, so the
    # watch finds from them where a cut oscillator can be left.
    sides: Sides
    keeps_hermitian: bool = eqx.field(static=True)  # False means that it is not known
    # Whether a `RotatingFrame` dropped terms from an operator in it.
    is_approximate: bool = eqx.field(static=True)

    def __add__(self, other: "GeneralMap") -> "GeneralMap":
        left, right = map(_either, self.sides, other.sides)
        return _of_both(self.on_vectors + other.on_vectors, (left, right), self, other)

    def __matmul__(self, other: "GeneralMap") -> "GeneralMap":
        left, right = map(_in_turn, self.sides, other.sides)
        return _of_both(self.on_vectors @ other.on_vectors, (left, right), self, other)

    def scaled(self, factor: Signal | Numbers) -> "GeneralMap":
        is_real = factor.is_real if isinstance(factor, Signal) else factor.dtype.kind != "c"
        by_rule = self.keeps_hermitian and is_real
        return _new(self.on_vectors * factor, self.sides, by_rule, self.is_approximate)

    def dag(self) -> "GeneralMap":
        sides = self.sides[0].dag(), self.sides[1].dag()
        return dataclasses.replace(self, on_vectors=self.on_vectors.dag(), sides=sides)

    def at(self, t: Numbers) -> "GeneralMap":
        return dataclasses.replace(self, on_vectors=_constant(self.on_vectors(t)))


def sandwich(A: TimeOperator | None, B: TimeOperator | None) -> GeneralMap:
    """ρ → A ρ B, where None is the identity."""
    return _new(*_sandwich(A, B), False, any(held_by(x) for x in (A, B) if x is not None))


def identity_map(levels: int) -> GeneralMap:
    one = identity(levels, None)
    return GeneralMap(_constant(identity(levels**2, None)), (one, one), True, False)


def lindblad_map(H: TimeOperator | None, jumps: Sequence[Jump]) -> GeneralMap:
    """-i(Hρ - ρH†) + Σ rate · (LρL† - ½{L†L, ρ}), which must have a term."""
    parts: list[tuple[tuple[TimeOperator, Sides], Signal | Numbers]] = []
    if H is not None:
        parts += [(_sandwich(H, None), -1j), (_sandwich(None, H.dag()), 1j)]
    for L, rate in jumps:
        loss = L.dag() @ L
        halves = _sandwich(loss, None), _sandwich(None, loss)
        parts += [(_sandwich(L, L.dag()), rate), *((half, -0.5 * rate) for half in halves)]
    whole = functools.reduce(operator.add, (own * factor for (own, _), factor in parts))
    left, right = (functools.reduce(_either, (own[i] for (_, own), _ in parts)) for i in (0, 1))
    operators = [x for x in (H, *(L for L, _ in jumps)) if x is not None]
    return GeneralMap(whole, (left, right), True, any(map(held_by, operators)))


def explicit_map(kernel: Kernel, dims: tuple[int, ...] | None) -> GeneralMap:
    """From the elements of its matrix, in which the ladders of oscillators are then sought."""
    n = math.isqrt(kernel.size)
    rows, columns, values = without_derivatives(kernel).entries()
    (i, j), (k, l) = np.divmod(rows, n), np.divmod(columns, n)  # noqa: E741

    def read(entries: Entries) -> Operator:
        own = structure.from_entries(n, entries)
        return _side(Operator(own, _tags=read_tags(own, dims)))

    # What acts from one side shows in the partial trace over the other. A jump L shows in the
    # rates between populations, |L_ik|².
    rates = Entries(i, k, values).select((i == j) & (k == l) & (i != k))
    jumps = read(rates._replace(values=Split(rates.values.abs() ** 0.5)))
    left = _either(read(Entries(i, k, values).select(j == l)), jumps)
    right = _either(read(Entries(j, l, values).select(i == k)), jumps)
    return _new(_constant(Operator(kernel)), (left, right), False, False)


def restacked(matrix: Numbers) -> Numbers:
    """A map's `(..., n², n²)` matrix on row-stacked ρ from that on column-stacked ρ, or back."""
    n = math.isqrt(matrix.shape[-1])
    elements = matrix.reshape(*matrix.shape[:-2], n, n, n, n)
    return elements.swapaxes(-4, -3).swapaxes(-2, -1).reshape(matrix.shape)


def _constant(a: Operator) -> TimeOperator:
    return TimeOperator((Term(None, a),))


def _new(on_vectors: TimeOperator, sides: Sides, by_rule: bool, is_approximate: bool) -> GeneralMap:
    """`by_rule` says whether the algebra shows that it keeps ρ Hermitian. Else its values may."""
    return GeneralMap(on_vectors, sides, by_rule or _seen_to_keep(on_vectors), is_approximate)


def _of_both(on_vectors: TimeOperator, sides: Sides, a: GeneralMap, b: GeneralMap) -> GeneralMap:
    by_rule = a.keeps_hermitian and b.keeps_hermitian
    return _new(on_vectors, sides, by_rule, a.is_approximate or b.is_approximate)


def _seen_to_keep(on_vectors: TimeOperator) -> bool:
    """Whether each term turns one generic Hermitian matrix into another."""
    n, terms = math.isqrt(on_vectors.shape[0]), on_vectors._terms
    if n > _LARGEST_TRIED or any(is_traced(a) or (s and not s.is_real) for s, a in terms):
        return False
    packed = np.random.default_rng(0).uniform(-1, 1, (n, n))
    probe = ((packed + packed.T) + 1j * (packed - packed.T)).reshape(-1, 1)
    with np.errstate(all="ignore"):
        images = [acted(a._kernel, probe).reshape(n, n) for _, a in terms]
        allowed = _ROUNDINGS * DOUBLE_ROUNDOFF
        return all(abs(x - x.conj().T).max() <= allowed * abs(x).max() for x in images)


def _sandwich(A: TimeOperator | None, B: TimeOperator | None) -> tuple[TimeOperator, Sides]:
    given = A or B
    assert given is not None
    one = _constant(identity(given.shape[0], None))
    A, B = A or one, B or one

    def product(a: Operator, b: Operator) -> Operator:
        transposed = _conjugate(_explicit(b._kernel).dag())
        return Operator(structure.kron([_explicit(a._kernel), transposed]))

    left = functools.reduce(_either, (_side(a) for _, a in A._terms))
    right = functools.reduce(_either, (_side(b).dag() for _, b in B._terms))
    return bilinear(product, A, B), (left, right)


def _explicit(kernel: Kernel) -> Kernel:
    """With matrices in place of Fourier transforms, whose symbols do not transpose as elements."""
    if not is_on_grid(kernel):
        return kernel

    def is_a_transform(node: object) -> bool:
        return isinstance(node, Fourier)

    def matrix(node: Kernel) -> Kernel:
        return Dense(node.size, node.dense()) if is_a_transform(node) else node

    return jax.tree.map(matrix, kernel, is_leaf=is_a_transform)


def _conjugate(kernel: Kernel) -> Kernel:
    return jax.tree.map(Split.conj, kernel, is_leaf=lambda node: isinstance(node, Split))


def _side(a: Operator) -> Operator:
    """An operator with no tags moves nothing that is watched, just as the identity does not."""
    if a._tags == NO_TAGS:
        return identity(a.shape[0], None)
    return Operator(without_derivatives(a._kernel), _tags=a._tags)


def _either(a: Operator, b: Operator) -> Operator:
    """The side of a sum."""
    if a._tags == b._tags == NO_TAGS:
        return a
    a._tags.require_same_grid(b._tags, "superoperators")
    kernel = structure.add(structure.scale(_GENERIC_PHASE, a._kernel), b._kernel)
    return Operator(kernel, _tags=a._tags.plus(b._tags))


def _in_turn(a: Operator, b: Operator) -> Operator:
    """The side of a composition."""
    a._tags.require_same_grid(b._tags, "superoperators")
    return _side(Operator(structure.matmul(a._kernel, b._kernel), _tags=a._tags.times(b._tags)))
