"""A sweep's values over its axes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import Status
from ..parallel.datasets import Dataset, Variable
from ..parallel.swept import Swept
from ..stationary.correlations import Correlation
from ..stationary.spectra import Spectrum
from .canvas import Axes, axes_for, colours, legend, mesh, require, styled
from .text import readable


def sweep(
    swept: Swept,
    value: Any = None,
    *,
    at: Mapping[str, Any] | None = None,
    label: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A curve over one axis of a sweep, or a map over two, with the first across.

    Failed points are grey or left out, and inaccurate ones are marked. An axis whose values grow
    by a constant factor is logarithmic.

    A spectrum adds the axis `"omega"`, and a correlation `"delay"`, after `"time"` if it has
    `times`. A name that the sweep has taken gets an underscore, as in `"omega_"`. Frequencies or
    times that differ between the points in the picture are drawn by their index.

    Args:
        swept: What `qd.sweep` returned.
        value: The name of a variable as in `swept.to_xarray()`, or an array that begins with the
            sweep's axes. It may be left out if the sweep has only one real value or observable,
            or is of a spectrum.
        at: A coordinate for each axis that is not to be drawn, as in `{"time": 10.0}`. The nearest
            is taken, and named in the title. An axis without numbers takes an index.
        label: For the values, on their axis or colour bar and in a legend. By default their name.

    Examples:
        >>> swept = qd.sweep(lambda detuning: 1 / (1 + detuning**2), {"detuning": [-1.0, 0.0, 1.0]})
        >>> ax = qd.plot.sweep(swept, label="contrast")
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('detuning', 'contrast')
    """
    require(swept, Swept, "swept", "what `qd.sweep` returns")
    data = Dataset(swept._groups, swept.coords, swept.values, swept.status)
    if value is None and isinstance(swept.values, Spectrum | Correlation):
        value = "values"
    name, (dims, values) = _chosen(data, value, np.shape(swept.status))
    own_axes = _own_axes(swept, data, at or {})
    if own_axes and values.shape[len(swept.dims) :] == tuple(map(len, own_axes.values())):
        dims = (*swept.dims, *(data.add_axis(*axis) for axis in own_axes.items()))
    extra = (1,) * (values.ndim - len(swept.dims))
    status = np.broadcast_to(np.reshape(swept.status, swept.status.shape + extra), values.shape)
    coords = {dim: _numbers(data, dim, n) for dim, n in zip(dims, values.shape, strict=True)}
    places = _places(coords, at or {})
    drawn = [dim for dim in dims if dim not in places]
    if len(drawn) not in (1, 2):
        raise ValueError(
            f"a picture needs one or two axes, and {name!r} has {drawn} left. Fix others with "
            f"`at`, as in `at={{{dims[-1]!r}: {coords[dims[-1]][-1]:.4g}}}`"
        )
    index = tuple(places.get(dim, slice(None)) for dim in dims)
    orders = [np.argsort(coords[dim], kind="stable") for dim in drawn]
    values, status = (x[index][np.ix_(*orders)] for x in (values, status))
    lines = [coords[dim][order] for dim, order in zip(drawn, orders, strict=True)]
    has_values = np.isin(status, [code for code in Status if code.has_values])
    values, ax = np.where(has_values, values, np.nan), axes_for(ax)
    label = name if label is None else label
    title = ", ".join(f"{readable(dim)} = {coords[dim][i]:.4g}" for dim, i in places.items())

    scales = ["log" if _is_geometric(line) else "linear" for line in lines]
    marked = np.nonzero(has_values & (status != Status.OK))
    if len(drawn) == 1:
        ax.plot(lines[0], values, **styled(style, label=label))
        ax.set(ylabel=readable(label))
        points = lines[0][marked], values[marked]
    else:
        edges = [_edges(line, scale) for line, scale in zip(lines, scales, strict=True)]
        mesh(ax, edges[0], edges[1], values.T, label, colours(values, style) | {"shading": "flat"})
        ax.set(ylabel=readable(drawn[1]), yscale=scales[1])
        points = lines[0][marked[0]], lines[1][marked[1]]
    ax.set(xlabel=readable(drawn[0]), xscale=scales[0], **({"title": title} if title else {}))
    if marked[0].size:
        ax.plot(*points, "X", color="k", mec="w", mew=0.4, markersize=5, label="inaccurate")
    if not has_values.all():
        ax.plot([], [], "s", color="0.6", label="failed")
    if not (status == Status.OK).all():
        legend(ax)
    return ax


def _chosen(data: Dataset, value: Any, shape: tuple[int, ...]) -> tuple[str, Variable]:
    if value is None:
        if len(data.answers) != 1:
            raise ValueError(f"`value` must be an array or name one of {list(data.variables)}")
        value = data.answers[0]
    if isinstance(value, str):
        if value not in data.variables:
            raise ValueError(f"`value` must be one of {list(data.variables)}, got {value!r}")
        name, (dims, values) = value, data.variables[value]
    else:
        name, values = "value", np.asarray(value)
        if values.shape[: len(shape)] != shape:
            raise ValueError(f"`value` must begin with the sweep's {shape}, got {values.shape}")
        rest = [f"value_axis{i}" for i in range(values.ndim - len(shape))]
        if rest and values.shape[len(shape)] == len(data.coords.get("time", ((), ()))[1]):
            rest[0] = "time"
        dims = (*data.dims, *rest)
    if np.iscomplexobj(values):
        raise ValueError(f"{name!r} is complex. Pass its real part or its modulus as `value`")
    return name, (dims, values.astype(float))


def _own_axes(swept: Swept, data: Dataset, at: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A spectrum's frequencies or a correlation's times, if all drawn points share them."""
    outcome, count = swept.values, len(swept.dims)
    if isinstance(outcome, Spectrum):
        axes = {"omega": outcome.omegas}
    elif isinstance(outcome, Correlation):
        has_times = outcome.values.ndim == count + 2
        axes = ({"time": outcome.times} if has_times else {}) | {"delay": outcome.delays}
    else:
        return {}
    grid = {d: _numbers(data, d, n) for d, n in zip(swept.dims, swept.status.shape, strict=True)}
    places = _places(grid, {dim: at[dim] for dim in at if dim in grid})
    point = tuple(places.get(dim, 0) for dim in grid)
    drawn = tuple(places.get(dim, slice(None)) for dim in grid)
    first = {name: np.asarray(lines)[point] for name, lines in axes.items()}
    are_shared = all(
        line.ndim == 1 and (np.asarray(axes[name])[drawn] == line).all()
        for name, line in first.items()
    )
    return first if are_shared else {}


def _numbers(data: Dataset, dim: str, size: int) -> np.ndarray:
    """An axis's coordinates, or indices where its entries are not real numbers."""
    dims, values = data.coords.get(dim, ((), np.empty(0)))
    return values.astype(float) if dims == (dim,) and np.isrealobj(values) else np.arange(size)


def _places(coords: dict[str, np.ndarray], at: Mapping[str, Any]) -> dict[str, int]:
    if not set(at) <= set(coords):
        raise ValueError(f"`at` must name axes among {list(coords)}, got {list(at)}")
    places = {dim: int(np.nanargmin(np.abs(coords[dim] - at[dim]))) for dim in at}
    lone = {dim: 0 for dim, line in coords.items() if len(line) == 1 and dim not in at}
    return places | (lone if len(places | lone) < len(coords) else {})


def _is_geometric(line: np.ndarray) -> bool:
    if len(line) < 3 or line[0] <= 0 or line[-1] < 10 * line[0]:
        return False
    return bool(np.allclose(line[1:] / line[:-1], line[1] / line[0], rtol=1e-3))


def _edges(line: np.ndarray, scale: str) -> np.ndarray:
    if scale == "log":
        return np.exp(_edges(np.log(line), "linear"))
    if len(line) == 1:
        return line + np.array([-0.5, 0.5])
    middles = (line[1:] + line[:-1]) / 2
    return np.array([2 * line[0] - middles[0], *middles, 2 * line[-1] - middles[-1]])
