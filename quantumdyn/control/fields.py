"""The fields of a pulse file, read one at a time, so that a fault is reported by its name."""

import reprlib
import sys
from collections.abc import Collection

import numpy as np


class Field:
    """A value from JSON, and the path that leads to it, such as `shape.weights`."""

    def __init__(self, value: object, name: str = "") -> None:
        self.value, self.name = value, name

    def fault(self, expected: str) -> ValueError:
        return ValueError(f"`{self.name}` must be {expected}, got {reprlib.repr(self.value)}")

    @property
    def is_null(self) -> bool:
        return self.value is None

    def __getitem__(self, key: str) -> "Field":
        if not isinstance(self.value, dict):
            raise self.fault("an object")
        name = f"{self.name}.{key}".lstrip(".")
        if key not in self.value:
            raise ValueError(f"it lacks the field `{name}`")
        return Field(self.value[key], name)

    def entries(self, expected: str = "a list", count: int | None = None) -> list["Field"]:
        if not isinstance(self.value, list) or count not in (None, len(self.value)):
            raise self.fault(expected)
        return [Field(entry, f"{self.name}[{i}]") for i, entry in enumerate(self.value)]

    def choice(self, choices: Collection[str]) -> str:
        if not isinstance(self.value, str) or self.value not in choices:
            raise self.fault(f"one of {list(choices)}")
        return self.value

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.fault("true or false")
        return self.value

    def number(self, *, positive: bool = False) -> float:
        value = self.value
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self.fault("a number")
        if not abs(value) <= sys.float_info.max:
            raise self.fault("a finite number")
        if positive and value <= 0:
            raise self.fault("a positive number")
        return float(value)

    def integer(self, least: int, most: int) -> int:
        """Other programs may write 8 as 8.0."""
        if not (self.number().is_integer() and least <= self.number() <= most):
            raise self.fault(f"an integer from {least} to {most}")
        return int(self.number())

    def array(self, ndim: int) -> np.ndarray:
        """Finite numbers, in a list or in lists of one length."""
        expected = "a list of " + "equally long lists of " * (ndim - 1) + "finite numbers"
        try:
            array = np.array(self.value)
        except ValueError:
            raise self.fault(expected) from None
        is_numeric = array.dtype.kind in "iuf" and array.ndim == ndim and array.size > 0
        if not (is_numeric and np.isfinite(array).all()):
            raise self.fault(expected)
        return array.astype(float)
