"""A signal with a value for each level, as a moving potential has for each point of a grid."""

from typing import Any

import equinox as eqx
import jax
from jax import Array

from .._arrays import Numbers
from .base import Combination
from .frozen import Frozen


class Field(Combination):
    """`f` of some fixed inputs and of the operands' values. It is real.

    In a term, it multiplies the state level by level, and must commute with the operator.
    """

    inputs: tuple[Numbers, ...]
    f: Frozen = eqx.field(static=True)

    def _at(self, t: Array, dt: Array) -> Array:
        values: list[Any] = [s._at(t, dt) for s in self.operands]
        return self.f(t, [*jax.tree.leaves(self.inputs), *values])

    @property
    def _is_real(self) -> bool:
        return True

    @property
    def _is_steady(self) -> bool:
        return False

    @property
    def _is_field(self) -> bool:
        return True
