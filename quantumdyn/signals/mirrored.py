"""A signal with the direction of time reversed, for a motion that runs backward."""

from collections.abc import Iterator
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import Numbers, namespace
from ..scalar.bounds import Survey
from ..scalar.running import Crossing
from .base import Combination, Edges, Signal
from .pieces import Look, Piece


def mirrored_edges(edges: Numbers, sign: Numbers) -> Numbers:
    """The sorted times at which `sign` · t passes these sorted edges."""
    return namespace(edges, sign).where(sign > 0, edges, -edges[::-1])


class Mirrored(Combination):
    """One operand at the time `sign` · t. The sign is 1 or -1, and may be traced."""

    sign: Numbers

    def value_at(self, t: Array, dt: Array) -> Array:
        return self.operands[0].value_at(self.sign * t, self.sign * dt)

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return self.operands[0].time_scale(self.sign * t, span)

    def edge_sets(self) -> list[Edges]:
        return [e._replace(times=mirrored_edges(e.times, self.sign)) for e in super().edge_sets()]

    def restricted(self, pieces: Iterator[Array]) -> Signal:
        """Backward, its pieces are counted from the other end."""
        (operand,) = self.operands
        own = [
            jnp.where(self.sign > 0, piece, np.int32(len(edges.times)) - piece)
            for edges, piece in zip(operand.edge_sets(), pieces, strict=False)
        ]
        return eqx.tree_at(lambda s: s.operands, self, (operand.restricted(iter(own)),))

    def probes(self, t: Array, dt: Array) -> list[Array]:
        return super().probes(self.sign * t, self.sign * dt)

    def survey(self, look: Look) -> Survey:
        return super().survey(look._replace(start=self.sign * look.start, end=self.sign * look.end))

    def pinned(self, piece: Piece) -> Self:
        first, last, before, after = (self.sign * t for t in piece[:4])
        ends = jnp.minimum(first, last), jnp.maximum(first, last)
        return super().pinned(Piece(*ends, before, after, piece.crossed))

    def crossings(self, t: Array, dt: Array) -> list[Crossing]:
        return super().crossings(self.sign * t, self.sign * dt)
