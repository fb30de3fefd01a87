"""The product of a kernel and an array: in NumPy, for calls that are to compile nothing, or JAX."""

import numpy as np
from jax import Array

from .._arrays import Numbers, is_traced
from .._precision import complex_dtype
from .._programs import bounded_jit
from .._staging import LARGEST_CONSTANT, is_staging
from ..linalg import planes
from .composite import Local, Product, Scaled, Sum
from .explicit import Banded, Dense
from .fourier import Fourier
from .fusion import fused
from .kernel import Kernel, with_lane

# NumPy passes over the state once for each term. Above this many levels, compiling the few passes
# of a fused sum is quicker.
_LARGEST_SUM_IN_NUMPY = 1 << 14


@bounded_jit
def applied(kernel: Kernel, state: Array) -> Array:
    """The product of a kernel and a complex state of shape `(n,)` or `(n, k)`."""
    columns = planes.from_complex(state.astype(complex_dtype()).reshape(len(state), -1))
    product = planes.collapse(with_lane(kernel).act(columns[..., None]))
    return planes.to_complex(product[..., 0]).reshape(state.shape)


def acted_soonest(kernel: Kernel, y: Numbers) -> Numbers:
    """`acted`, except by JAX for a large sum, and for a large state in a program being recorded."""
    is_large_sum = isinstance(kernel, Sum | Product) and kernel.size > _LARGEST_SUM_IN_NUMPY
    if is_large_sum or (y.size > LARGEST_CONSTANT and is_staging()):
        return applied(fused(kernel), y)
    return acted(kernel, y)


def acted(kernel: Kernel, y: Numbers) -> Numbers:
    """A y for `(size, k)` columns: by NumPy if they are NumPy's and A is concrete, else by JAX."""
    if isinstance(y, np.ndarray) and not is_traced(kernel):
        return _acted(kernel, y.astype(complex, copy=False))
    return applied(fused(kernel), y)


def _acted(kernel: Kernel, y: np.ndarray) -> np.ndarray:
    match kernel:
        case Sum():
            return sum((_acted(term, y) for term in kernel.terms), np.zeros_like(y))
        case Scaled():
            return np.asarray(kernel.factor.join()) * _acted(kernel.kernel, y)
        case Product():
            return _acted(kernel.left, _acted(kernel.right, y))
        case Local():
            for left, factor in kernel.placed.items():
                moved = y.reshape(left, factor.size, -1).swapaxes(0, 1)
                product = _acted(factor, moved.reshape(factor.size, -1))
                y = product.reshape(moved.shape).swapaxes(0, 1).reshape(y.shape)
            return y
        case Dense():
            return np.asarray(kernel.matrix.join()) @ y
        case Banded():
            # A diagonal is zero where it runs out of the matrix, so nothing wraps around.
            bands = kernel.bands.items()
            terms = (np.asarray(d.join())[:, None] * np.roll(y, -offset, 0) for offset, d in bands)
            return sum(terms, np.zeros_like(y))
        case Fourier():
            waves = kernel.layout.transform(y.T) * np.asarray(kernel.symbol.join())
            return kernel.layout.transform(waves, inverse=True).T
    rows, columns, values = kernel.entries()
    product = np.zeros_like(y)
    np.add.at(product, rows, np.asarray(values.join())[:, None] * y[columns])
    return product
