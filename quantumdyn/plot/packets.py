"""Densities of wave packets on a grid."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays import as_numbers
from .._reports import positive_number, require_values
from ..grid import distributions
from ..grid.layout import Grid, as_grid, chosen_axes
from ..solvers.result import Outcome
from .canvas import Axes, axes_for, legend, mesh, styled
from .saved import saved_states
from .text import readable

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation

_LABEL = "probability density"


def _densities(
    grid: Grid, kets: np.ndarray, axes: Any, momentum: bool
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The mean over the first axis of `kets`, summed over all but `axes`; and their points."""
    names = [
        a.name for a in chosen_axes(grid, as_grid(grid).names if axes is None else axes, "axes")
    ]
    of = distributions.momentum_density if momentum else distributions.density
    points = grid.momenta if momentum else grid.coords
    labelled = {f"momentum along {name}" if momentum else name: points[name] for name in names}
    return np.asarray(of(grid, kets, names)).mean(0), labelled


def _saved_kets(result: Any, column: int | None) -> np.ndarray:
    kets, are_densities = saved_states(result, column)
    if are_densities:
        raise ValueError("`result` must hold kets, and it holds density matrices")
    return kets


def _draw(
    ax: Axes | None, values: np.ndarray, points: dict[str, np.ndarray], style: dict[str, Any]
) -> tuple[Axes, Any]:
    if len(points) > 2:
        raise ValueError(f"a picture has two axes at most, got {list(points)}. Name fewer `axes`")
    ax, (labels, lines) = axes_for(ax), zip(*points.items(), strict=True)
    if len(points) == 2:
        limits = {} if "norm" in style else {"vmin": 0}
        drawn = mesh(ax, lines[0], lines[1], values.T, _LABEL, {"cmap": "magma"} | limits | style)
    else:
        (drawn,) = ax.plot(lines[0], values, **styled(style))
        legend(ax)
    ax.set(xlabel=readable(labels[0]), ylabel=readable((*labels, _LABEL)[1]))
    return ax, drawn


def density(
    grid: Grid,
    psi: Any,
    axes: str | Sequence[str] | None = None,
    *,
    momentum: bool = False,
    column: int | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A ket's density along one or two axes, or a result's along one axis and time.

    Args:
        grid: The grid that the states live on.
        psi: One ket, or a result with saved kets.
        axes: The names of the axes to keep. The others, and the surfaces, are summed over.
        momentum: Draw the density of momenta.
        column: Which ket, if the result has several.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> x, values = qd.plot.density(grid, qd.grid.gaussian(grid, center=2)).lines[0].get_data()
        >>> print(x[values.argmax()])
        2.0
    """
    if isinstance(psi, Outcome):
        values, points = _densities(grid, _saved_kets(psi, column), axes, momentum)
        points = {"time": np.asarray(psi.times)} | points  # type: ignore[attr-defined]
    else:
        require_values(psi, "qd.plot")
        ket = np.asarray(as_numbers(psi, "psi", ndim=1))
        values, points = _densities(grid, ket[None], axes, momentum)
    return _draw(ax, values, points, style)[0]


def animate(
    grid: Grid,
    result: Any,
    axes: str | Sequence[str] | None = None,
    *,
    momentum: bool = False,
    column: int | None = None,
    fps: float = 20,
    ax: Axes | None = None,
    **style: Any,
) -> "FuncAnimation":
    """`density` with a frame for each save time, on one scale.

    It returns matplotlib's animation: use `.save("packet.gif")`, or in a notebook
    `IPython.display.HTML(animation.to_jshtml())`. What is on `ax` already stays in view.

    Args:
        grid: The grid that the states live on.
        result: One result with saved kets.
        axes: The names of one or two axes to keep.
        momentum: Draw the density of momenta.
        column: Which ket, if the result has several.
        fps: Frames a second.

    Examples:
        >>> grid = qd.grid.Grid(x=(-8, 8, 64))
        >>> H = qd.grid.hamiltonian(grid, lambda x: x**2 / 2)
        >>> result = qd.sesolve(H, qd.grid.gaussian(grid, center=1), [0, np.pi])
        >>> qd.plot.animate(grid, result).save("packet.gif", writer="pillow", dpi=40)
    """
    interval = 1000 / positive_number(fps, "fps")
    frames, points = _densities(grid, _saved_kets(result, column), axes, momentum)
    times, peak = np.asarray(result.times), np.nanmax(frames, initial=0)
    is_map, is_new = len(points) == 2, ax is None
    limits = {"vmax": peak} if is_map and "norm" not in style else {}
    canvas, drawn = _draw(ax, frames[0], points, limits | style)
    if not is_map:
        low, high = (0, 0) if is_new else canvas.get_ylim()
        canvas.set_ylim(low, max(high, 1.05 * peak))

    def show(i: int) -> list[Any]:
        drawn.set_array(frames[i].T) if is_map else drawn.set_ydata(frames[i])
        return [drawn, canvas.set_title(f"time = {times[i]:.4g}")]

    from matplotlib.animation import FuncAnimation

    show(0)
    return FuncAnimation(canvas.figure, show, len(times), interval=interval)  # type: ignore[arg-type]
