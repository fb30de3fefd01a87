"""The names and axes that a sweep's values get in a dataset."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._arrays import Numbers
from ..solvers.result import Result, StepCounts

# The names of an array's axes, and the array.
Variable = tuple[tuple[str, ...], np.ndarray]
# The save times of the result with this prefix, if all points share them.
SharedTimes = Callable[[str, Result], np.ndarray | None]


def times_if_equal(prefix: str, result: Result) -> np.ndarray | None:
    times = np.asarray(result.times)
    first = times[(0,) * (times.ndim - 1)]
    return first if (times == first).all() else None


def named_nodes(values: Any) -> list[tuple[str, Any]]:
    """Each result and array by its place, with dots between levels. A result's ends in a dot.

    Counts of steps are left out, as those of a `Result` are: they differ from engine to engine.
    """
    named = []
    nodes = jax.tree.leaves_with_path(values, is_leaf=lambda x: isinstance(x, Result | StepCounts))
    for path, node in nodes:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if isinstance(node, Result):
            named.append((f"{name}." if name else "", node))
        elif eqx.is_array(node):
            named.append((name if name[:1].isalpha() else f"value.{name}".rstrip("."), node))
    return named


class Dataset:
    """`variables`, with `status` and `ok` first, and `coords` by name, as xarray takes them.

    `answers` names the variables that are a plain array or an observable, and `estimates` those
    that are a result's `error`.
    """

    def __init__(
        self,
        groups: Sequence[tuple[str, ...]],
        coords: Mapping[str, Numbers],
        values: Any,
        status: Numbers,
        shared_times: SharedTimes = times_if_equal,
    ) -> None:
        self.dims = tuple(group[0] for group in groups)
        self.variables: dict[str, Variable] = {}
        self.coords: dict[str, Variable] = {}
        self.answers: list[str] = []
        self.estimates: list[str] = []
        for group in groups:
            for name in group:
                self._add_coordinate(name, group[0], coords[name])
        self.status_name = self._add("status", status)
        # A job lays out its store from one value, broadcast to a grid that no memory may hold.
        is_blank = isinstance(status, np.ndarray) and not any(status.strides)
        ok = np.broadcast_to(status.flat[0] == 0, status.shape) if is_blank else status == 0
        self._add("ok", ok)
        for name, node in named_nodes(values):
            if isinstance(node, Result):
                self._add_result(name, node, shared_times(name, node))
            else:
                self.answers.append(self._add(name, node))

    def _unused(self, name: str) -> str:
        while name in self.variables or name in self.coords or name in self.dims:
            name += "_"
        return name

    def add_axis(self, name: str, values: np.ndarray) -> str:
        """An axis within each point. It returns the name, which is changed if it was taken."""
        name = self._unused(name)
        self.coords[name] = ((name,), values)
        return name

    def _add_coordinate(self, name: str, dim: str, values: Numbers) -> None:
        if not isinstance(values.dtype, np.dtype):
            values = jax.random.key_data(values)
        # Only a 1-d coordinate can share its axis's name.
        name = name if values.ndim == 1 else self._unused(name)
        inner = [self._unused(f"{name}_axis{i}") for i in range(values.ndim - 1)]
        self.coords[name] = ((dim, *inner), np.asarray(values))

    def _add(self, name: str, values: Numbers, known: tuple[str, ...] = ()) -> str:
        name, dims = self._unused(name), (*self.dims, *known)
        inner = [self._unused(f"{name}_axis{i}") for i in range(values.ndim - len(dims))]
        self.variables[name] = ((*dims, *inner), np.asarray(values))
        return name

    def _add_result(self, prefix: str, result: Result, times: np.ndarray | None) -> None:
        members = range(result.status.ndim - len(self.dims))
        batch = tuple(self._unused(f"{prefix}member{i}") for i in members)
        time, level, column = (self._unused(prefix + n) for n in ("time", "level", "column"))
        if times is None:
            self._add(f"{prefix}times", result.times, (*batch, time))
        else:
            self.coords[time] = ((time,), times)
        # A matrix product state is its tensors.
        (final,), is_array = jax.tree.leaves(result.final), eqx.is_array(result.final)
        state = (level, column)[: is_array * (final.ndim - result.status.ndim)]
        self._add(f"{prefix}final", final, (*batch, *state))
        for states in jax.tree.leaves(result.states):
            self._add(f"{prefix}states", states, (*batch, time, *state))
        self.estimates.append(self._add(f"{prefix}error", result.error, batch))
        columns = state[1:] if result._kind == "kets" else ()
        for name, values in result.expect.items():
            self.answers.append(self._add(f"{prefix}{name}", values, (*batch, time, *columns)))
        if (likelihood := getattr(result, "log_likelihood", None)) is not None:
            self._add(f"{prefix}log_likelihood", likelihood, (*batch, time))
