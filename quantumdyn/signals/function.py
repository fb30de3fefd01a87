"""A user's own function as a signal."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, as_numbers, is_traced, kept_integers, scrambled, without_derivatives
from .._precision import roundoff
from .._reprs import call
from ..scalar import bounds
from ..scalar.intervals import Enclosure, Interval
from ..scalar.running import Crossing
from .base import Edges, Signal, Table, shortest_scale
from .checks import positive, require_resolved
from .frozen import Frozen, freeze
from .pieces import Look, Piece


class Function(Signal):
    """`f(t, *args)`, for any `f` that JAX can trace and that returns a scalar.

    Solvers bound `f` on each step, so they miss no pulse, however narrow. They also locate its
    jumps and kinks, and derivatives move those. `f` is traced now: the numbers that it captured
    are frozen, but they are data like `args`, so that a new value compiles nothing.

    Args:
        f: The function, written with `jax.numpy`.
        *args: Its arguments after the time.
        resolution: The duration of the narrowest feature; samples are never further apart. It is
            needed only if time passes through an operation with no known bound, such as a callback.
        edges: Times at which steps are to end. They are needed only for the derivative of a jump
            inside such an operation.

    Examples:
        >>> pulse = qd.signals.Function(lambda t: jnp.where(abs(t - 7e5) < 0.5, jnp.pi, 0))
        >>> final = qd.sesolve(pulse * qd.sigmax() / 2, qd.basis(2, 0), [0, 1e6]).final
        >>> print(f"{abs(final[1]) ** 2:.6f}")
        1.000000
    """

    args: tuple[Any, ...]
    resolution: Numbers | None
    edges: Numbers | None
    _window: Table | None
    _piece: Piece | None
    _f: Frozen

    def __init__(
        self, f: Callable[..., Any], *args: Any, resolution: Any = None, edges: Any = ()
    ) -> None:
        if not callable(f):
            raise ValueError(f"`f` must be a function f(t, *args), got {type(f).__name__}")
        numeric, other = eqx.partition(args, eqx.is_array_like)
        self.args = jax.tree.map(_as_argument, numeric)
        leaves, structure = jax.tree.flatten(self.args)

        def flat(t: Array, *leaves: Array) -> Any:
            return f(t, *eqx.combine(jax.tree.unflatten(structure, leaves), other))

        name, time = getattr(f, "__name__", type(f).__name__), np.zeros(())
        self._f = freeze(name, flat, [time], leaves)
        if resolution is None:
            self._f.require_bounds("`f`")
        self.resolution = None if resolution is None else positive(resolution, "resolution")
        self.edges = _sorted_edges(edges)
        self._window = self._piece = None

    def __repr__(self) -> str:
        return call("Function", self._f, *self.args, resolution=self.resolution, edges=self.edges)

    def value_at(self, t: Array, dt: Array) -> Array:
        t, f, inputs = t + dt, self._f, jax.tree.leaves(self.args)
        if self._window is not None:
            # Off the edges, where `f` may take the value of the other side.
            t += lax.stop_gradient(jnp.clip(t, *self._window.rows) - t)
        if self.edges is None:
            f, inputs = f.with_fixed_jumps(inputs)
        return self._value(f, t, inputs)

    def _value(self, f: Frozen, t: Array, inputs: list[Numbers]) -> Array:
        if self._piece is None:
            return f([t], inputs)
        return f.on_piece(self._piece, [self._piece.inside(t)], lambda t: [t], inputs)[0]

    def time_scale(self, t: Array, span: Array) -> Numbers:
        return shortest_scale(self.resolution)

    @property
    def needs_survey(self) -> bool:
        return bounds.needs_survey(self._f.program)

    def survey(self, look: Look) -> bounds.Survey:
        length = look.end - look.start
        time = Enclosure(Interval.spanning(look.start, look.end), Interval(length, length))
        points = [[t] for t in look.times]
        return self._f.survey([time], points, jax.tree.leaves(self.args), look.options)

    @property
    def switch_count(self) -> int:
        return self._f.program.switch_count

    @property
    def has_jumps(self) -> bool:
        return self._f.program.has_jumps

    def pinned(self, piece: Piece) -> Signal:
        return eqx.tree_at(lambda s: s._piece, self, piece, is_leaf=lambda x: x is None)

    def crossings(self, t: Array, dt: Array) -> list[Crossing]:
        assert self._piece is not None
        return self._f.on_piece(self._piece, [t + dt], lambda t: [t], jax.tree.leaves(self.args))[1]

    @property
    def is_real(self) -> bool:
        return self._f.is_real

    @property
    def rounds_time(self) -> bool:
        return True

    @property
    def is_opaque(self) -> bool:
        return True

    def is_valid(self) -> Numbers:
        return np.True_ if self.resolution is None else without_derivatives(self.resolution) > 0

    def edge_sets(self) -> list[Edges]:
        return [] if self.edges is None else [Edges(self.edges)]

    def restricted(self, pieces: Iterator[Array]) -> Signal:
        if self.edges is None:
            return self
        piece, edges = next(pieces), lax.stop_gradient(self.edges)
        if not bounds.unbounded(self._f.program):
            return self
        limits = jnp.finfo(edges.dtype)
        margin = 8 * roundoff() * jnp.abs(edges) + limits.tiny / limits.eps
        earliest = jnp.pad(edges + margin, (1, 0), constant_values=-limits.max)[piece]
        latest = jnp.pad(edges - margin, (0, 1), constant_values=limits.max)[piece]
        window = Table((earliest, latest))
        return eqx.tree_at(lambda s: s._window, self, window, is_leaf=lambda x: x is None)

    def probes(self, t: Array, dt: Array) -> list[Array]:
        """Its value, and its slope by each of its arguments."""
        inputs, structure = jax.tree.flatten((self.args, self._f.tracers))

        def value(i: int, x: Array) -> Array:
            args, tracers = jax.tree.unflatten(structure, [*inputs[:i], x, *inputs[i + 1 :]])
            f = dataclasses.replace(self._f, tracers=tracers)
            return self._value(f, t + dt, jax.tree.leaves(args))

        def slope(i: int, x: Array) -> Array:
            direction = (1.5 + scrambled(x.size)).reshape(x.shape).astype(x.dtype)
            return jax.jvp(functools.partial(value, i), (x,), (direction,))[1]

        slopes = [slope(i, x) for i, x in enumerate(inputs) if eqx.is_inexact_array(x)]
        return [self.value_at(t, dt), *slopes]


def _as_argument(x: Any) -> Numbers:
    if jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        return as_numbers(x, "args")
    return x if isinstance(x, jax.Array) else kept_integers(x, "args")


def _sorted_edges(edges: Any) -> Numbers | None:
    times = as_numbers(edges, "edges", real=True).ravel()
    if times.size == 0:
        return None
    if is_traced(times):
        return jnp.sort(times)
    require_resolved(np.sort(times), "edges")
    return np.sort(times)
