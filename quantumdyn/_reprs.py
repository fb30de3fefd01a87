"""Short descriptions that show numbers, where Equinox would show only their types."""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np

from ._arrays import is_traced

_MOST_NUMBERS = 4


def brief(value: Any) -> str:
    if not eqx.is_array(value) or not isinstance(value.dtype, np.dtype):
        return f"{value:.6g}" if isinstance(value, float) else repr(value)
    if is_traced(value) or value.size > _MOST_NUMBERS:
        return f"<{'traced' if is_traced(value) else 'array'} {value.shape}>"
    if value.ndim:
        return f"[{', '.join(map(brief, np.asarray(value)))}]"
    return f"{value.item():.6g}"


def call(name: str, *values: Any, **options: Any) -> str:
    """As if `name` were called with these. Options that are None are left out."""
    named = (f"{key}={brief(value)}" for key, value in options.items() if value is not None)
    return f"{name}({', '.join([*map(brief, values), *named])})"


def public_fields(module: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(module))
    return {name: getattr(module, name) for name in names if not name.startswith("_")}


def matrix_text(matrix: np.ndarray) -> str:
    """With four digits of its largest element, and without imaginary parts if it has none."""
    largest = np.abs(matrix[np.isfinite(matrix)]).max(initial=0)
    is_real = not np.abs(matrix.imag).max() > 1e-15 * largest
    shown = (matrix.real if is_real else matrix) + 0.0  # which turns -0.0 into 0.0
    # Fixed decimals may hide rounding, but no element that is meant.
    least = np.abs(shown)[np.abs(shown) > 1e-13 * largest].min(initial=1)
    return np.array2string(
        shown, 160, precision=4, suppress_small=bool(least > 1e-3 and largest < 1e5)
    )
