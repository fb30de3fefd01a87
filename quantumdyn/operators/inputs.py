"""The types of what a user may pass for an array or a matrix."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from jax.typing import ArrayLike

# What a user may pass for an array: a number, an array, or nested lists of those.
NumbersLike: TypeAlias = ArrayLike | Sequence[ArrayLike] | Sequence[Sequence[ArrayLike]]


class QutipObject(Protocol):
    """A `qutip.Qobj`, described by a method so that QuTiP need not be installed."""

    def full(self) -> np.ndarray: ...


class ScipySparse(Protocol):
    """A SciPy sparse matrix or array, in any format."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def tocoo(self) -> Any: ...
