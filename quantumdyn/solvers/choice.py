"""The default method, from static facts alone."""

from collections.abc import Iterable

import jax

from .._precision import is_double
from ..methods import (
    Arnoldi,
    Chebyshev,
    CommutatorFree6,
    Exponential,
    Lanczos,
    Magnus6,
    Method,
    Split6,
    SplitOrChebyshev,
    Taylor,
)
from ..methods.splitting import can_split
from ..methods.taylor import LARGEST_SQUARED
from ..operators.driven import TimeOperator
from ..operators.explicit import Banded, Dense
from ..operators.fourier import is_on_grid
from ..signals import Signal

# Real numbers in a state: a Krylov space of more, or Taylor's history, takes gigabytes.
_MOST_FOR_KRYLOV, _MOST_FOR_TAYLOR = 1 << 21, 1 << 23
_LONG_LADDER, _MOST_BANDS_OF_A_LADDER = 64, 9
# The products for each element from which an action costs more than keeping vectors orthogonal.
_COSTLY_ACTION = 256


def _are_piecewise_constant(signals: Iterable[Signal | None]) -> bool:
    return all(signal is None or signal.is_piecewise_constant for signal in signals)


def general_method(signals: Iterable[Signal | None]) -> Method:
    return Exponential() if _are_piecewise_constant(signals) else Taylor()


def method_for_kets(H: TimeOperator, columns: int, *, split: bool = False) -> Method:
    n, signals = H.shape[0], [signal for signal, _ in H._terms]
    few, steady, numbers = 4 * columns <= n, _are_piecewise_constant(signals), 2 * n * columns
    kernels = [(a._kernel, not _are_piecewise_constant([signal])) for signal, a in H._terms]
    on_grid = is_on_grid(H)
    if on_grid and few and can_split(kernels, coupled=False):
        # In single precision a series would round by the whole range of H.
        return SplitOrChebyshev() if steady and H.hermitian and is_double() else Split6()
    if not steady:
        if H.hermitian and n == 2 and not split:
            return Magnus6()
        huge = H.hermitian and numbers > _MOST_FOR_TAYLOR and not on_grid
        return CommutatorFree6() if huge else Taylor()
    if n <= LARGEST_SQUARED and not (on_grid and H.hermitian):
        return Exponential()
    krylov = few and numbers <= _MOST_FOR_KRYLOV and not on_grid
    if H.hermitian:
        return Lanczos() if krylov and _has_a_loose_bound(H) else Chebyshev()
    costly = sum(kernel.width for kernel, _ in kernels) >= _COSTLY_ACTION
    return Arnoldi() if krylov and costly else Exponential()


def _has_a_loose_bound(H: TimeOperator) -> bool:
    """Whether a state is likely to have far lower energies than the bound on H allows.

    A dense matrix is hard to bound, and an oscillator is cut far above the levels that it fills.
    """

    nodes = jax.tree.leaves(H, is_leaf=lambda node: isinstance(node, Banded | Dense))
    large = [k for k in nodes if isinstance(k, Banded | Dense) and k.size >= _LONG_LADDER]
    return any(isinstance(k, Dense) or k.width <= _MOST_BANDS_OF_A_LADDER for k in large)
