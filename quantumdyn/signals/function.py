"""A user's own function as a signal."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import Numbers, as_numbers, is_traced, kept_integers, scrambled
from .._precision import roundoff
from .._reprs import call
from .base import Edges, Signal, Table
from .checks import positive, require_resolved
from .frozen import Frozen, freeze

_DEFAULT_FEATURES_IN_A_SPAN = 1000
# Methods sample at most half a time scale apart, which this makes less than `resolution`.
_TIME_SCALE_IN_RESOLUTIONS = 1.8


class Function(Signal):
    """`f(t, *args)`, for any `f` that JAX can trace and that returns a scalar.

    `f` is traced now, so what it captured is frozen. Pass what changes as `args`: they are
    leaves, and a new value does not recompile.

    Args:
        f: The function, written with `jax.numpy`.
        *args: Its arguments after the time.
        resolution: The width of the narrowest feature; samples are never further apart. The
            default is a thousandth of the solve's span, so a narrower pulse can be missed.
        edges: The times at which `f` or its slope jumps. Steps end there.
    """

    args: tuple[Any, ...]
    _captured: tuple[Numbers, ...]
    resolution: Numbers | None
    edges: Numbers | None
    _window: Table | None
    _f: Frozen = eqx.field(static=True)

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

        self._f, self._captured = freeze(getattr(f, "__name__", type(f).__name__), flat, leaves)
        self.resolution = None if resolution is None else positive(resolution, "resolution")
        self.edges = _sorted_edges(edges)
        self._window = None

    def __repr__(self) -> str:
        return call("Function", self._f, *self.args, resolution=self.resolution, edges=self.edges)

    @property
    def _inputs(self) -> list[Numbers]:
        return jax.tree.leaves((self._captured, self.args))

    def _inside(self, t: Array) -> Array:
        """`t`, kept off the edges, where `f` may take the value of the other side."""
        if self._window is None:
            return t
        return t + lax.stop_gradient(jnp.clip(t, *self._window.rows) - t)

    def _at(self, t: Array, dt: Array) -> Array:
        return self._f(self._inside(t + dt), self._inputs)

    def _time_scale(self, t: Array, span: Array) -> Numbers:
        default = span / _DEFAULT_FEATURES_IN_A_SPAN
        return _TIME_SCALE_IN_RESOLUTIONS * (
            default if self.resolution is None else self.resolution
        )

    @property
    def _is_real(self) -> bool:
        return self._f.is_real

    @property
    def _rounds_time(self) -> bool:
        return True

    @property
    def _is_opaque(self) -> bool:
        return True

    def _is_valid(self) -> Numbers:
        return np.True_ if self.resolution is None else self.resolution > 0

    def _edge_sets(self) -> list[Edges]:
        return [] if self.edges is None else [Edges(self.edges)]

    def _restrict(self, pieces: Iterator[Array]) -> Signal:
        if self.edges is None:
            return self
        piece, edges = next(pieces), lax.stop_gradient(self.edges)
        limits = jnp.finfo(edges.dtype)
        margin = 8 * roundoff() * jnp.abs(edges) + limits.tiny / limits.eps
        earliest = jnp.pad(edges + margin, (1, 0), constant_values=-limits.max)[piece]
        latest = jnp.pad(edges - margin, (0, 1), constant_values=limits.max)[piece]
        window = Table((earliest, latest))
        return eqx.tree_at(lambda s: s._window, self, window, is_leaf=lambda x: x is None)

    def _probes(self, t: Array, dt: Array) -> list[Array]:
        t, inputs = t + dt, self._inputs

        def slope(i: int) -> Array:
            x = inputs[i]
            direction = (1.5 + scrambled(x.size)).reshape(x.shape).astype(x.dtype)
            return jax.jvp(
                lambda x: self._f(t, [*inputs[:i], x, *inputs[i + 1 :]]), (x,), (direction,)
            )[1]

        slopes = [slope(i) for i, x in enumerate(inputs) if eqx.is_inexact_array(x)]
        return [self._f(t, inputs), *slopes]

    def _moves_hidden_jump(self, moves: Any, delayed: bool, order: int) -> bool:
        listed = 0 if self.edges is None else len(self.edges)
        by_arguments = self._f.moving_breaks(moves._inputs, False, order)
        if by_arguments > (listed if moves.edges else 0):
            return True
        return delayed and self._f.moving_breaks(moves._inputs, True, order) > listed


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
