"""The named axes of a sweep."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._arrays import Numbers, as_numbers, is_qutip, is_traced, kept_integers, namespace
from .._precision import get_precision
from .._tracing import digest
from ..devices.resources import require_memory
from ..states import state_array
from .rounding import require_resolved


class Axes:
    """A grid of points. Each axis has one name, or several that are zipped."""

    def __init__(self, axes: Mapping[str | tuple[str, ...], Any]) -> None:
        if not isinstance(axes, Mapping) or not axes:
            raise ValueError(f"`axes` must be a dict of names and values, not empty, got {axes!r}")
        self.coords: dict[str, Numbers] = {}
        self.groups: list[tuple[str, ...]] = []
        self._given_in_single: set[str] = set()
        for key, values in axes.items():
            names, columns = (key, values) if isinstance(key, tuple) else ((key,), (values,))
            if not names or not hasattr(columns, "__len__") or len(names) != len(columns):
                raise ValueError(f"the zipped axis {key} must have one array for each name")
            for name, column in zip(names, columns, strict=True):
                if not isinstance(name, str) or name in self.coords:
                    raise ValueError(f"the names in `axes` must be distinct strings, got {name!r}")
                self.coords[name] = _column(name, column)
                if str(getattr(column, "dtype", "")) in ("float32", "complex64"):
                    self._given_in_single.add(name)
            lengths = [len(self.coords[name]) for name in names]
            if len(set(lengths)) > 1:
                raise ValueError(f"the zipped axis {key} must have equal lengths, got {lengths}")
            self.groups.append(names)
        self.shape = tuple(len(self.coords[names[0]]) for names in self.groups)
        self.size = math.prod(self.shape)

    def points(self, numbers: Numbers) -> dict[str, Numbers]:
        """The values at these positions of the flattened grid."""
        xp = namespace(numbers, self.coords)
        places = zip(self.groups, xp.unravel_index(numbers, self.shape), strict=True)
        return {name: xp.asarray(self.coords[name])[i] for names, i in places for name in names}

    def only(self, numbers: np.ndarray) -> "Axes":
        """These points, as one zipped axis."""
        points = self.points(numbers)
        return Axes({tuple(points): tuple(points.values())})

    def require_representable(self, used_as_floats: Collection[str]) -> None:
        """In the precision in force, which for a job may not be the one it was defined in."""
        if get_precision() == "double":
            return
        for names in self.groups:
            for name in names:
                column = self.coords[name]
                if is_traced(column) or not isinstance(column.dtype, np.dtype):
                    continue
                if column.dtype.kind in "iu":
                    kept_integers(column, f"axes[{name!r}]")
                if column.dtype.kind in "fc" or name in used_as_floats:
                    was_single = name in self._given_in_single
                    require_resolved(name, column, zipped=len(names) > 1, was_single=was_single)

    def digest(self) -> str:
        return digest(repr(self.groups), self.coords.values())


def _column(name: str, values: Any) -> Numbers:
    if isinstance(values, range | np.ndarray):
        # A range or a broadcast array takes no memory until it is copied.
        count = len(values) if isinstance(values, range) else values.size
        require_memory({f"the {count:,} values of `axes[{name!r}]`. Use fewer": count})
    if isinstance(values, list | tuple) and any(map(is_qutip, values)):
        values = [state_array(value, name) for value in values]
    if hasattr(values, "dtype") and (is_traced(values) or not isinstance(values.dtype, np.dtype)):
        column = values  # a tracer, or random keys
    else:
        column = as_numbers(values, f"axes[{name!r}]")
        if not is_traced(column) and np.asarray(values).dtype.kind in "biu":
            column = kept_integers(values, f"axes[{name!r}]")
    if column.ndim == 0 or len(column) == 0:
        raise ValueError(f"`axes[{name!r}]` must list at least one value, got shape {column.shape}")
    return column
