"""Whether sampled noise reaches the frequencies of the transitions that it drives.

The elements of [H, A] are those of A times their transition frequencies ω. So on a generic ket,
‖[H, [H, A]]‖ / ‖[H, A]‖ is about the highest of those, and is not lowered by a part of A that
commutes with H. Only the constant, Hermitian terms count as H.
"""

from collections.abc import Sequence

import jax
import numpy as np

from .._arrays import Numbers, all_true, is_traced, numpy_rules, without_derivatives
from ..linalg import shards
from ..linalg.either import norm
from ..operators.driven import Term
from ..operators.kernel import Kernel
from ..operators.on_host import acted, applied
from ..signals.sampled import BandLimited

# Transitions that make up less than this share of A add under 1e-4 of its rates.
_LEAST_SHARE = 1e-2


def noise_reaches_its_transitions(terms: Sequence[Term]) -> Numbers:
    """False if a term's noise was cut off, by default, below a transition that it drives."""
    cut = [
        (node.bandwidth, a._kernel)
        for signal, a in terms
        for node in jax.tree.leaves(signal, is_leaf=lambda x: isinstance(x, BandLimited))
        if isinstance(node, BandLimited)
    ]
    if not cut or not (H := [a._kernel for signal, a in terms if signal is None and a.hermitian]):
        return np.True_
    H, cut = without_derivatives((H, cut))
    with shards.scope(None), numpy_rules():
        return all_true(~_is_beyond(H, A, bandwidth) for bandwidth, A in cut)


def _is_beyond(H: Sequence[Kernel], A: Kernel, bandwidth: Numbers) -> Numbers:
    act = applied if is_traced((H, A, bandwidth)) else acted

    def scaled(y: Numbers) -> Numbers:
        """H y, in units of the bandwidth."""
        return sum(act(kernel, y) for kernel in H) / bandwidth

    def commuted(y: Numbers) -> Numbers:
        return scaled(act(A, y)) - act(A, scaled(y))

    ket = np.random.default_rng(0).normal(size=(A.size, 1, 2)) @ np.array([1, 1j])
    image = commuted(ket)
    once, twice = norm(image), norm(scaled(image) - commuted(scaled(ket)))
    return (twice > once) & (once**2 > _LEAST_SHARE * twice * norm(act(A, ket)))
