"""Shapes of pulses: linear combinations of fixed functions on [0, 1]."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, as_integer, as_numbers, namespace
from .._precision import drawn_dtype, real_dtype
from .._reprs import call, public_fields
from ..linalg.spectral import matmul
from ..signals.checks import positive
from .parameters import Fixed


class Basis(eqx.Module):
    """Real coefficients, `(functions, controls)` or `(functions,)` for one control.

    They are kept as multiples of `scale`, so that an optimiser sees numbers of order one in any
    units. The default is the largest coefficient, or 1 if all are zero.
    """

    _weights: Numbers
    _scale: Fixed

    _fewest: ClassVar[int] = 1
    __getattribute__ = object.__getattribute__  # as in `Signal`

    def __init__(self, coefficients: Any, *, scale: Any = None) -> None:
        values = as_numbers(coefficients, "coefficients", real=True)
        if values.ndim not in (1, 2) or values.size == 0 or len(values) < self._fewest:
            raise ValueError(
                "`coefficients` must have shape (functions, controls), with at least "
                f"{self._fewest} functions, got shape {values.shape}"
            )
        if scale is None:
            largest = abs(values).max()
            scale = namespace(values).where(largest > 0, largest, 1.0)
        self._scale = Fixed(positive(scale, "scale"))
        self._weights = values.reshape(len(values), -1) / self._scale.value

    @classmethod
    def random(
        cls, key: Array, count: int, controls: int = 1, *, scale: Any, **options: Any
    ) -> Self:
        """`count` functions with random coefficients, such that controls are of about `scale`."""
        shape = (as_integer(count, "count", least=1), as_integer(controls, "controls", least=1))
        draws = jax.random.normal(key, shape, drawn_dtype()).astype(real_dtype())
        return cls(scale * cls._spread(count) * draws, scale=scale, **options)

    @staticmethod
    def _spread(count: int) -> float:
        return 1.0

    @property
    def coefficients(self) -> Numbers:
        """`(functions, controls)`, in the pulse's units."""
        return self._weights * self._scale.value

    @property
    def scale(self) -> Numbers:
        """The unit in which optimisers see the coefficients."""
        return self._scale.value

    def __repr__(self) -> str:
        return call(type(self).__name__, self.coefficients, scale=self.scale, **public_fields(self))

    def _matrix(self, x: np.ndarray) -> np.ndarray:
        """Each function's values, as columns."""
        raise NotImplementedError

    def _values(self, x: np.ndarray) -> Array:
        return matmul(self._matrix(x), self.coefficients)


class Slices(Basis):
    """One value for each of some equal slices, as in GRAPE.

    Args:
        coefficients: Real values, `(slices, controls)`, or `(slices,)` for one control.
        scale: The unit in which optimisers see them. The default is the largest, or 1 if all are 0.

    Examples:
        >>> pulse = qd.control.Pulse(qd.control.Slices([1.0, 2.0]), 10.0)
        >>> print(pulse.edges, pulse.values[:, 0])
        [ 0.  5. 10.] [1. 2.]
    """

    def _values(self, x: np.ndarray) -> Array:
        if len(x) % len(self._weights):
            raise ValueError(
                f"`slices` must be a multiple of the {len(self._weights)} values, got {len(x)}"
            )
        values, repeats = jnp.asarray(self.coefficients), len(x) // len(self._weights)
        return values if repeats == 1 else jnp.repeat(values, repeats, axis=0)


class Fourier(Basis):
    """sin(kπx) for k = 1, 2, ..., which vanish at both ends; or cos(kπx) for k = 0, 1, ...

    A control is the sum of these times its coefficients, as x runs from 0 to 1 along the pulse.

    Args:
        coefficients: Real numbers, `(functions, controls)`, or `(functions,)` for one control.
        scale: The unit in which optimisers see them. The default is the largest, or 1 if all are 0.
        kind: `"sine"` or `"cosine"`.

    Examples:
        >>> arch = qd.control.Pulse(qd.control.Fourier([2.0]), 10.0, slices=5)  # 2 sin πx
        >>> print(arch.values[:, 0].round(3))
        [0.    1.414 2.    1.414 0.   ]
    """

    kind: str = eqx.field(static=True)

    def __init__(self, coefficients: Any, *, scale: Any = None, kind: str = "sine") -> None:
        if kind not in ("sine", "cosine"):
            raise ValueError(f"`kind` must be 'sine' or 'cosine', got {kind!r}")
        super().__init__(coefficients, scale=scale)
        self.kind = kind

    @staticmethod
    def _spread(count: int) -> float:
        return (2 / count) ** 0.5

    def _matrix(self, x: np.ndarray) -> np.ndarray:
        return modes(x, len(self._weights), self.kind)


def modes(x: np.ndarray, count: int, kind: str) -> np.ndarray:
    angles = np.pi * np.outer(x, np.arange(count) + (kind == "sine"))
    return np.sin(angles) * (x < 1)[:, None] if kind == "sine" else np.cos(angles)


class Spline(Basis):
    """Cubic B-splines on equal intervals. The first and last coefficients are the end values.

    A control is Σ c_k B_k(x), as x runs from 0 to 1 along the pulse. It stays within the range of
    its coefficients c_k.

    Args:
        coefficients: Real numbers, `(functions, controls)`, or `(functions,)` for one control.
            There are at least four functions.
        scale: The unit in which optimisers see them. The default is the largest, or 1 if all are 0.

    Examples:
        >>> ramp = qd.control.Pulse(qd.control.Spline([0, 0, 1, 1]), 10.0, slices=5)  # 3x² - 2x³
        >>> print(ramp.values[:, 0].round(3))
        [0.    0.156 0.5   0.844 1.   ]
    """

    _fewest = 4

    def _matrix(self, x: np.ndarray) -> np.ndarray:
        from scipy.interpolate import BSpline

        knots = np.pad(np.linspace(0, 1, len(self._weights) - 2), 3, mode="edge")
        return BSpline.design_matrix(x, knots, 3).toarray()
