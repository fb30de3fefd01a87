"""A signal with a value for each level, as a moving potential has for each point of a grid."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers
from ..scalar import bounds
from ..scalar.running import Crossing
from .base import Combination, Signal, shortest_scale
from .frozen import Frozen
from .pieces import Look, Piece

# A kink that travels over a grid, as that of a capped wall does, meets point after point. Steps
# need not stop at each, but must not let it sweep over more than this share of them unseen.
_PASSED_KINKS = 1 / 32


class Field(Combination):
    """`f` of the operands' values. It is real.

    In a term, it multiplies the state level by level, and must commute with the operator.
    """

    f: Frozen
    resolution: Numbers | None = None
    piece: Piece | None = None
    missed: Frozen | None = None  # like `f`, for what the samples miss: see `grid/aliasing.py`

    @property
    def _sources(self) -> Combination:
        return Combination(self.operands)

    def _values(self, piece: Piece | None, t: Array, dt: Array) -> list[Array]:
        sources = self._sources if piece is None else self._sources.pinned(piece)
        return [jnp.asarray(s.value_at(t, dt)) for s in sources.operands]

    def _held(self, piece: Piece, t: Array, dt: Array) -> tuple[Array, list[Crossing]]:
        anywhere = piece._replace(earliest=piece.earliest - np.inf, latest=piece.latest + np.inf)
        return self.f.on_piece(
            piece.past(self._sources.switch_count),
            self._values(piece, t, dt),
            lambda t: self._values(anywhere, t, jnp.zeros_like(t)),
            (),
        )

    def value_at(self, t: Array, dt: Array) -> Array:
        if self.piece is None:
            return self.f(self._values(None, t, dt), ())
        if self.f.program.switches:
            dt += lax.stop_gradient(self.piece.inside(t + dt) - (t + dt))
        return self._held(self.piece, t, dt)[0]

    def pinned(self, piece: Piece) -> Self:
        return dataclasses.replace(self, piece=piece)

    def crossings(self, t: Array, dt: Array) -> list[Crossing]:
        assert self.piece is not None
        earlier = self._sources.pinned(self.piece).crossings(t, dt)
        return earlier + self._held(self.piece, t, dt)[1]

    def survey(self, look: Look) -> bounds.Survey:
        found = self._sources.survey(look)
        if not bounds.needs_survey(self.f.program):
            return found
        piece = Piece.between(look.start, look.end)

        def with_slopes(t: Array) -> tuple[list[Array], list[Array]]:
            zero = jnp.zeros_like(t)
            return jax.jvp(lambda dt: self._values(piece, t, dt), (zero,), (look.end - look.start,))

        # The operands' own time scales limit the step, so three samples tell their range.
        values, slopes = jax.vmap(with_slopes)(jnp.stack(look.times))
        enclosures = [bounds.sampled(list(v), list(s)) for v, s in zip(values, slopes, strict=True)]
        passed = 0.0 if look.options.derivatives else _PASSED_KINKS
        points = [[v[i] for v in values] for i in range(3)]
        options = look.options._replace(passed_kinks=passed)
        return found.joined(self.f.survey(enclosures, points, (), options))

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return jnp.minimum(super().time_scale(t, span), shortest_scale(self.resolution))

    @property
    def needs_survey(self) -> bool:
        return super().needs_survey or bounds.needs_survey(self.f.program)

    @property
    def switch_count(self) -> int:
        return super().switch_count + self.f.program.switch_count

    @property
    def has_jumps(self) -> bool:
        return super().has_jumps or self.f.program.has_jumps

    @property
    def is_real(self) -> bool:
        return True

    @property
    def is_piecewise_constant(self) -> bool:
        return False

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
