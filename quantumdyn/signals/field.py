"""A signal with a value for each level, as a moving potential has for each point of a grid."""

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import Numbers
from ..scalar import bounds
from .applied import Applied
from .base import Signal, shortest_scale
from .frozen import Frozen
from .pieces import Look

# A kink that travels over a grid, as that of a capped wall does, meets point after point. Steps
# need not stop at each, but must not let it sweep over more than this share of them unseen.
_PASSED_KINKS = 1 / 32


class Field(Applied):
    """`f` of the operands' values, with a real value for each level.

    In a term, it multiplies the state level by level, and must commute with the operator.
    """

    resolution: Numbers | None = None
    missed: Frozen | None = None  # like `f`, for what the samples miss: see `grid/aliasing.py`

    def _options_for(self, look: Look) -> bounds.BoundOptions:
        return look.options._replace(
            passed_kinks=0.0 if look.options.derivatives else _PASSED_KINKS
        )

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return jnp.minimum(super().time_scale(t, span), shortest_scale(self.resolution))

    @property
    def is_opaque(self) -> bool:
        return self._sources.is_opaque

    @property
    def is_field(self) -> bool:
        return True


def missed_by(signal: Signal | None) -> Signal | None:
    """`signal` with its field replaced by what that field's samples miss, if it holds that."""
    nodes, structure = jax.tree.flatten(signal, is_leaf=lambda node: isinstance(node, Field))
    for i, node in enumerate(nodes):
        if isinstance(node, Field) and node.missed is not None:
            nodes[i] = Field(node.operands, node.missed)
            return jax.tree.unflatten(structure, nodes)
    return None
