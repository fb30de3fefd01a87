"""What a sweep returns."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from .._arrays import Numbers, is_traced
from ..errors import Status, failure, warn_inaccurate
from ..solvers.result import Result, tally

if TYPE_CHECKING:
    import xarray


class Swept(eqx.Module):
    """The outcome of a sweep, as NumPy arrays on the host.

    Attributes:
        values: What the function returned, with one leading axis for each axis of the sweep.
        coords: The values of each name.
        status: A `Status` code for each point: the worst of its solves.
    """

    values: Any
    _columns: tuple[Numbers, ...]
    status: Numbers
    _groups: tuple[tuple[str, ...], ...] = eqx.field(static=True)

    @property
    def coords(self) -> dict[str, Numbers]:
        names = [name for group in self._groups for name in group]
        return dict(zip(names, self._columns, strict=True))

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the leading axes. A zipped axis goes by its first name."""
        return tuple(group[0] for group in self._groups)

    @property
    def ok(self) -> Numbers:
        """For each point, whether its values are finite and all its solves within `tol`."""
        return self.status == 0

    def check(self) -> "Swept":
        """Raise if a point failed and warn if one is inaccurate, naming it. Returns the sweep."""
        worst = Status(np.max(self.status))
        if worst == Status.OK:
            return self
        places = np.argwhere(self.status == worst)
        point = zip(self._groups, places[0], strict=True)
        first = ", ".join(f"{name}={self.coords[name][i]}" for group, i in point for name in group)
        where = f"at {len(places)} of {self.status.size} points, first at {first}: "
        if worst != Status.INACCURATE:
            raise failure(worst, where)
        cure = "Use double precision or a larger `tol`, or a longer or finer grid."
        warn_inaccurate(f"{where}{worst.message}. {cure}")
        return self

    def __repr__(self) -> str:
        if is_traced(self) or getattr(self.status, "dtype", None) != np.int32:
            return super().__repr__()
        axes = ", ".join(f"{d}: {n}" for d, n in zip(self.dims, self.status.shape, strict=False))
        return f"Swept({axes}; {tally(np.asarray(self.status))})"

    def to_xarray(self) -> "xarray.Dataset":
        """A dataset with a variable for each array in `values`, and `status` and `ok`.

        Variables are named by their place in `values`, with dots between levels; a lone array is
        `value`. A result gives `final`, `states`, `error` and its observables, along `time`.
        """
        try:
            import xarray
        except ImportError as error:
            raise ImportError("`to_xarray` needs xarray: install the `xarray` extra") from error
        dataset = _Variables(self.dims)
        for group in self._groups:
            for name in group:
                dataset.add_coordinate(name, group[0], self.coords[name])
        dataset.add("status", self.status)
        dataset.add("ok", self.ok)
        nodes = jax.tree.leaves_with_path(self.values, is_leaf=lambda x: isinstance(x, Result))
        for path, node in nodes:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if isinstance(node, Result):
                dataset.add_result(f"{name}." if name else "", node)
            elif eqx.is_array(node):
                dataset.add(name if name[:1].isalpha() else f"value.{name}".rstrip("."), node)
        return xarray.Dataset(dataset.variables, dataset.coords)


class _Variables:
    def __init__(self, dims: tuple[str, ...]) -> None:
        self.dims = dims
        self.variables: dict[str, Any] = {}
        self.coords: dict[str, Any] = {}

    def _unused(self, name: str) -> str:
        while name in self.variables or name in self.coords or name in self.dims:
            name += "_"
        return name

    def add_coordinate(self, name: str, dim: str, values: Numbers) -> None:
        if not isinstance(values.dtype, np.dtype):
            values = jax.random.key_data(values)
        # Only a 1-d coordinate can share its axis's name.
        name = name if values.ndim == 1 else self._unused(name)
        inner = [f"{name}_axis{i}" for i in range(values.ndim - 1)]
        self.coords[name] = ((dim, *inner), np.asarray(values))

    def add(self, name: str, values: Numbers, known: tuple[str, ...] = ()) -> None:
        name, dims = self._unused(name), (*self.dims, *known)
        inner = [f"{name}_axis{i}" for i in range(values.ndim - len(dims))]
        self.variables[name] = ((*dims, *inner), np.asarray(values))

    def add_result(self, prefix: str, result: Result) -> None:
        batch = tuple(f"{prefix}member{i}" for i in range(result.status.ndim - len(self.dims)))
        time, level, column = (self._unused(prefix + n) for n in ("time", "level", "column"))
        times = np.asarray(result.times)
        first = times[(0,) * (times.ndim - 1)]
        if (times == first).all():
            self.coords[time] = ((time,), first)
        else:
            self.add(f"{prefix}times", times, (*batch, time))
        state = (level, column)[: result.final.ndim - result.status.ndim]
        self.add(f"{prefix}final", result.final, (*batch, *state))
        if result.states is not None:
            self.add(f"{prefix}states", result.states, (*batch, time, *state))
        self.add(f"{prefix}error", result.error, batch)
        columns = state[1:] if result._kind == "kets" else ()
        for name, values in result.expect.items():
            self.add(f"{prefix}{name}", values, (*batch, time, *columns))
