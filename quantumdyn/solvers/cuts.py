"""Where a state is about to leave a cut oscillator: the weights that the watch sums it with.

If an operator raises level N - 1 - k to the top level N - 1, then without the cut it would raise
the top k levels out of the space. Those are the *exits*. They are found for each state of the other
factors, so |N - 1, g⟩ of the Jaynes-Cummings model is none, and from the operators' values, so a
coupling of zero makes none.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, namespace
from .._precision import real_dtype
from ..linalg import planes, shards
from ..linalg.elementary import computed_once
from ..operators.composite import Product, Sum
from ..operators.constant import Operator
from ..operators.driven import TimeOperator
from ..operators.explicit import Banded, Dense
from ..operators.fourier import is_on_grid
from ..operators.kernel import Kernel, with_lane
from ..operators.ladders import are_ladders, possible_ladders
from ..operators.sharded import for_shards
from ..operators.structure import MULTIPLIED_OUT
from ..operators.tags import MOST_QUANTA, Factor, Tags, factors_of
from ..signals import Signal, base
from .calling import compiled

# A band that raises by more quanta than the strongest one counts if it is at least this strong
# beside it. So a†² makes two exits, and the weak a†⁴ in x⁴ adds none to those.
_WEAKEST_BAND = 0.4
# What a traced matrix is taken to raise by.
_UNREAD_QUANTA = 2
# The levels up to which NumPy finds the exits of concrete operators, with nothing to compile.
_LARGEST_ON_THE_HOST = 1 << 14


class RaisingTerm(NamedTuple):
    """A part of the equation of motion that may raise a ladder."""

    kernel: Kernel
    tags: Tags
    # Times a matrix element, this bounds the amplitude that it moves in the duration T. It is T
    # for H, √(γT) for a jump L, γT/2 for L†L, and infinite under a signal.
    exposure: Numbers

    def quanta(self, factor: Factor) -> int:
        """The most that it may raise this factor by."""
        known = next((x.most for x in self.tags.ladders if x.factor == factor), 0)
        unread = any(outer.holds(factor) for outer in self.tags.unread)
        return min(max(known, _UNREAD_QUANTA * unread), MOST_QUANTA)


def raising_terms(
    H: TimeOperator, jumps: Sequence[tuple[TimeOperator, Signal | Numbers]], duration: Numbers
) -> list[RaisingTerm]:
    """The terms of H, each jump L, and each L†L: that of L = a² - α² is what raises a cat."""

    def times(size: Numbers, signal: Signal | None) -> Numbers:
        # How large a signal gets is not known here, only whether it is there at all.
        if signal is None:
            return size
        is_on = (size > 0) & _is_on(signal)
        return namespace(is_on).where(is_on, np.inf, 0)

    terms = [
        RaisingTerm(a._kernel, a._tags, times(duration, s)) for s, a in H._terms if _moves(a._tags)
    ]
    for L, rate in jumps:
        if not _moves(tags := L._tags):
            continue
        if isinstance(rate, Signal):
            decay = times(duration, rate)
        else:
            decay = namespace(rate, duration).where(rate > 0, rate * duration, 0)
        terms += [RaisingTerm(a._kernel, a._tags, times(decay**0.5, s)) for s, a in L._terms]
        whole = Sum(L.shape[0], tuple(a._kernel for _, a in L._terms))
        exposure = _largest([times(decay / 2, s) for s, _ in L._terms])
        terms.append(
            RaisingTerm(Product(whole.size, whole.dag(), whole), tags.dag().times(tags), exposure)
        )
    return terms


def _largest(arrays: Sequence[Numbers]) -> Numbers:
    """Element by element, and on the host if they all are."""
    return functools.reduce(namespace(arrays).maximum, arrays)


def _moves(tags: Tags) -> bool:
    return bool(tags.ladders or tags.unread)


def _is_on(signal: Signal) -> Numbers:
    """False if its parameters show it to be zero at all times."""
    if isinstance(signal, base.Product):
        return functools.reduce(operator.and_, map(_is_on, signal.operands))
    if isinstance(signal, base.Sum | base.Mapped | base.Shifted):
        return functools.reduce(operator.or_, map(_is_on, signal.operands))
    sizes = [getattr(signal, x) for x in ("amplitude", "value", "values") if hasattr(signal, x)]
    return (sizes[0] != 0).any() if sizes else np.True_


def watched_factors(
    operators: Sequence[Operator], terms: Sequence[RaisingTerm], dims: tuple[int, ...]
) -> tuple[list[Factor], list[Factor]]:
    """The ladders that something may raise, and the factors of traced matrices that may be such."""
    tags = functools.reduce(Tags.plus, [a._tags for a in operators])
    tagged = sorted({ladder.factor for a in operators for ladder in a._tags.ladders})
    taken = [*tagged, *tags.exact, *(axis.factor for axis in tags.axes)]
    size = operators[0].shape[0]
    possible = {
        factor
        for unread in tags.unread
        for factor in (possible_ladders(unread) if _is_searched_whole(size, tags) else [unread])
        if any(site.holds(factor) for site in factors_of(dims))
        and all(map(factor.is_apart_from, taken))
    }
    known = [
        factor
        for factor in tagged
        if any(term.quanta(factor) > 0 for term in terms)
        and not any(exact.holds(factor) for exact in tags.exact)
    ]
    return known, sorted(possible)


def _is_searched_whole(size: int, tags: Tags) -> bool:
    """The matrix of a large product is never formed. Its traced factors are searched one by one."""
    return size <= MULTIPLIED_OUT or all(unread.levels == size for unread in tags.unread)


def _are_present(operators: Sequence[Operator], possible: Sequence[Factor]) -> Array:
    """At run time, whether each of these factors of traced matrices is a ladder."""
    unread = [a for a in operators if a._tags.unread]
    kernels = [a._kernel for a in unread]
    if _is_searched_whole(kernels[0].size, functools.reduce(Tags.plus, [a._tags for a in unread])):
        return are_ladders(kernels, possible)
    nodes = jax.tree.leaves(kernels, is_leaf=lambda node: isinstance(node, Dense))

    def is_a_ladder(levels: int) -> Array:
        own = [node for node in nodes if isinstance(node, Dense) and node.size == levels]
        return are_ladders(own, [Factor(1, levels)])[0] if own else jnp.bool_(False)

    return jnp.stack([is_a_ladder(factor.levels) for factor in possible])


def exit_weights(
    operators: Sequence[Operator],
    terms: Sequence[RaisingTerm],
    known: Sequence[Factor],
    possible: Sequence[Factor],
) -> Numbers:
    """`(levels, factors)` weights: one at an exit, or less if too little can leave in the time."""
    size, factors = operators[0].shape[0], [*known, *possible]
    present: Numbers = np.ones(len(known), bool)
    if possible:
        present = jnp.append(present, _are_present(operators, possible))

    by_factor: dict[Factor, list[Numbers]] = {factor: [] for factor in factors}
    for term in terms:
        if raised := [factor for factor in factors if term.quanta(factor) > 0]:
            for factor, couplings in zip(raised, _to_the_top(term.kernel, raised), strict=True):
                by_factor[factor].append(_exits(couplings, factor, term))
    xp = namespace(present, list(by_factor.values()))
    once = computed_once if xp is jnp else np.asarray
    weights = xp.stack([_largest(by_factor[factor]) for factor in factors], 1)
    weights = once(xp.where(present[None], weights, 0)) if possible else once(weights)

    # At the top of two ladders at once, the cut of one hides that a†b† would raise the other. So
    # the top levels of each take on the exits of those below. A second round is for a†b†c†.
    for _ in range(min(len(factors) - 1, 2)):
        from_below = [
            xp.where(
                (present[i] & (_levels(factor, size) >= factor.levels - k))[:, None],
                _shifted(weights, -k * factor.stride(size)),
                0,
            )
            for i, factor in enumerate(factors)
            for k in range(1, 1 + max(term.quanta(factor) for term in terms))
        ]
        weights = once(_largest([weights, *from_below]))
    return weights


def _is_for_the_host(size: int) -> bool:
    return size <= _LARGEST_ON_THE_HOST and not shards.current()


def _levels(factor: Factor, size: int) -> Numbers:
    """The factor's level in each element of a ket."""
    index = np.arange(size) if _is_for_the_host(size) else shards.split(jnp.arange(size))
    return index // factor.stride(size) % factor.levels


def _shifted(values: Numbers, by: int) -> Numbers:
    """`result[i] = values[i + by]`, and zero past the ends."""
    if shards.current():
        return shards.shifted(values, by)
    if isinstance(values, np.ndarray):
        result = np.roll(values, -by, 0)
        result[slice(-by, None) if by > 0 else slice(-by)] = 0
        return result
    return lax.pad(
        values, np.zeros((), values.dtype), [(-by, by, 0)] + [(0, 0, 0)] * (values.ndim - 1)
    )


def _probe(index: Numbers, stride: Numbers, levels: Numbers) -> Numbers:
    """It fills the top level of a factor, unevenly so that nothing cancels."""
    uneven = 1 + (index % 61 * 38 % 61).astype(real_dtype()) / 61
    return namespace(index, stride).where(index // stride % levels == levels - 1, uneven, 0)


def _to_the_top(kernel: Kernel, factors: Sequence[Factor]) -> Numbers:
    """`(factors, levels)`: about how strongly each level is coupled to the top of each factor.

    It is the adjoint's action on a probe, as far as that is read: below the top.
    """
    size = kernel.size
    shapes = np.array([(factor.stride(size), factor.levels) for factor in factors], np.int32)
    if isinstance(kernel, Banded):
        # A traced detuning then leaves the rest concrete.
        kernel = kernel.split_diagonal()[1] or kernel
    if namespace(kernel) is not np or not _is_for_the_host(size) or is_on_grid(kernel):
        return _probed(kernel, shapes) if shards.current() else _probed_at_once(kernel, shapes)
    rows, columns, values = kernel.entries()

    def probed(shape: np.ndarray) -> np.ndarray:
        probe = _probe(rows, *shape)
        return values.map(lambda part: np.bincount(columns, part * probe, size)).abs()

    return np.stack([probed(shape) for shape in shapes])


def _probed(kernel: Kernel, shapes: Numbers) -> Array:
    adjoint = with_lane(for_shards(kernel.dag()))

    def probed(shape: Array) -> Array:
        probe = _probe(shards.split(jnp.arange(kernel.size)), *shape)
        acted = planes.collapse(adjoint.act(jnp.stack([probe, 0 * probe], 1)[..., None, None]))
        return jnp.hypot(acted[:, 0, 0, 0], acted[:, 1, 0, 0])

    return probed(shapes[0])[None] if len(shapes) == 1 else lax.map(probed, shapes)


_probed_at_once = compiled(_probed)


def _exits(couplings: Numbers, factor: Factor, term: RaisingTerm) -> Numbers:
    size, own, xp = len(couplings), namespace(couplings), namespace(couplings, term.exposure)
    stride, at_top = factor.stride(size), _levels(factor, size) == factor.levels - 1
    # At each element of the top level, the couplings from 1, 2, ... levels below it.
    steps = range(1, term.quanta(factor) + 1)
    bands = [own.where(at_top, _shifted(couplings, -k * stride), 0) for k in steps]
    strongest = _largest(bands)
    weights: Numbers = 0
    leaving: Numbers = 0
    for k, band in reversed(list(zip(steps, bands, strict=True))):
        counts = (band > 0) & (band >= _WEAKEST_BAND * strongest)
        moved = xp.minimum(own.where(counts, band, 1) * term.exposure, 1)
        leaving = xp.maximum(leaving, xp.where(counts, moved**2, 0))
        weights = weights + (leaving if k == 1 else _shifted(leaving, (k - 1) * stride))
    return weights
