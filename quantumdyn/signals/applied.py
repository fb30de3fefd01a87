"""A function of the values of other signals."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._reprs import call
from ..scalar import bounds
from ..scalar.running import Crossing
from .base import Combination, Constant, Signal
from .frozen import Frozen, freeze
from .pieces import Look, Piece


def apply(f: Callable[..., ArrayLike], *signals: Signal | ArrayLike) -> Signal:
    """The signal f(s₁(t), s₂(t), …), which keeps the edges and the time scales of the `signals`.

    Solvers bound `f` on each step and locate its kinks and jumps, as they do for a `Function`. Of
    signals that are constant between their edges, the result is so too.

    Args:
        f: A function of one scalar for each of the `signals`, written with `jax.numpy`.
        *signals: Real or complex signals. A number stands for a constant one.

    Examples:
        >>> flux = qd.signals.FlatTop(0.25, 0.0, 30.0, 4.0)
        >>> tuning = qd.signals.apply(lambda x: jnp.cos(jnp.pi * x), flux)
        >>> print(tuning([-1.0, 15.0]).round(4))
        [1.     0.7071]
    """
    if not callable(f) or isinstance(f, Signal) or not signals:
        raise ValueError("`apply` takes a function and then its signals, as in `apply(jnp.cos, s)`")
    given = [x if isinstance(x, Signal) else Constant(x) for x in signals]
    # A complex signal enters as its two real parts.
    parts = tuple(part for s in given for part in ((s,) if s.is_real else (s.real, s.imag)))
    are_real = [s.is_real for s in given]

    def of_parts(*values: Array) -> ArrayLike:
        each = iter(values)
        return f(
            *(next(each) if real else lax.complex(next(each), next(each)) for real in are_real)
        )

    frozen = freeze(getattr(f, "__name__", type(f).__name__), of_parts, [np.zeros(())] * len(parts))
    if all(part.is_piecewise_constant for part in parts):
        return Stepped(parts, frozen)
    if names := sorted({own.operation for own in bounds.unbounded(frozen.program)}):
        raise ValueError(
            f"`f` passes a signal through `{'`, `'.join(names)}`, for which no bound is known, so "
            "a narrow feature could be missed. Write it as a `Function` of time with a `resolution`"
        )
    return Applied(parts, frozen)


class OfValues(Combination):
    """`f` of the operands' values."""

    f: Frozen

    def __repr__(self) -> str:
        return call("apply", self.f, *self.operands)

    @property
    def is_real(self) -> bool:
        return self.f.is_real


class Stepped(OfValues):
    """Its operands are constant between their edges, so nothing in `f` switches inside a step."""

    def value_at(self, t: Array, dt: Array) -> Array:
        return self.f([jnp.asarray(s.value_at(t, dt)) for s in self.operands], ())


class Applied(OfValues):
    """Its operands change with time, so `f` is surveyed on each step, and its switches are held."""

    piece: Piece | None = None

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
        points = [[v[i] for v in values] for i in range(3)]
        return found.joined(self.f.survey(enclosures, points, (), self._options_for(look)))

    @property
    def needs_survey(self) -> bool:
        return super().needs_survey or bounds.needs_survey(self.f.program)

    @property
    def switch_count(self) -> int:
        return super().switch_count + self.f.program.switch_count

    @property
    def has_jumps(self) -> bool:
        return super().has_jumps or self.f.program.has_jumps

    def _options_for(self, look: Look) -> bounds.BoundOptions:
        return look.options

    @property
    def is_piecewise_constant(self) -> bool:
        return False

    @property
    def is_opaque(self) -> bool:
        return True
