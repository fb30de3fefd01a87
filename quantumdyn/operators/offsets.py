"""Subtract a common energy from an operator while it is still in double precision, on the host.

Rounding E + δ to single precision would cost the level differences δ about log₁₀(E/δ) digits.
"""

import numpy as np

from .._arrays import namespace
from ..linalg.split import Split
from .composite import Local, Scaled, Sum
from .explicit import Banded, Dense, Sparse
from .kernel import Kernel


def without_offset(kernel: Kernel) -> tuple[Kernel, float]:
    """`(A - E·1, E)` for a real E, with the kernel in the same format.

    Each diagonal that lies to one side of zero is shifted until it touches zero.
    """
    moved, offset = _moved(kernel)
    return (moved, offset) if offset and np.isfinite(offset) else (kernel, 0.0)


def _nearest_zero(diagonal: np.ndarray) -> float:
    """The point of the diagonal's range that is nearest zero, or zero if that is not finite."""
    value = float(np.clip(0, diagonal.min(), diagonal.max()))
    return value if np.isfinite(value) else 0.0


def _on_host(values: Split | None) -> bool:
    """Whether the values are NumPy arrays and have a real part."""
    return values is not None and values.re is not None and namespace(values) is np


def _moved(kernel: Kernel) -> tuple[Kernel, float]:
    """`without_offset` for each format, before the check that the offset is finite."""
    size = kernel.size
    match kernel:
        case Sum():
            terms, offsets = zip(*map(without_offset, kernel.terms), strict=True)
            return type(kernel)(size, terms), sum(offsets)
        case Local(factors=(only,)):
            only, offset = without_offset(only)
            return Local(size, kernel.lefts, (only,)), offset
        case Scaled(factor=Split(re=np.ndarray() | np.floating() as factor, im=None)):
            if isinstance(kernel.kernel, Local) and not kernel.kernel.factors:
                return Scaled(size, Split(np.zeros(())), kernel.kernel), float(factor)
            inner, offset = without_offset(kernel.kernel)
            return Scaled(size, kernel.factor, inner), float(factor) * offset
        case Banded() if _on_host(diagonal := kernel.bands.get(0)):
            assert diagonal is not None
            offset = _nearest_zero(np.asarray(diagonal.re))
            return Banded.of(kernel.bands | {0: diagonal + Split(-offset)}), offset
        case Dense() if _on_host(kernel.matrix):
            offset = _nearest_zero(np.asarray(kernel.matrix.re).diagonal())
            moved = kernel.matrix + Split(-offset * np.eye(size)) if offset else kernel.matrix
            return Dense(size, moved), offset
        case Sparse() if _on_host(kernel.values):
            on_diagonal = kernel.pattern.rows == kernel.pattern.columns
            if np.array_equal(kernel.pattern.rows[on_diagonal], np.arange(size)):
                offset = _nearest_zero(np.asarray(kernel.values.re)[on_diagonal])
                values = kernel.values + Split(-offset * on_diagonal)
                return type(kernel)(size, kernel.pattern, values), offset
    return kernel, 0.0
